import numpy as np
import pytest

from pymc_occam.runtime import check_draws, seed_sequence, substream


def state(random_seed):
    return tuple(seed_sequence(random_seed).generate_state(4))


@pytest.mark.parametrize(
    "random_seed",
    [
        None,
        0,
        2**200,
        np.int32(7),
        [1, 2],
        np.array([1, 2]),
        np.random.default_rng(1),
        np.random.RandomState(1),
        np.random.SeedSequence(1),
        np.random.SeedSequence(1).spawn(1)[0],
        np.random.SeedSequence(1, pool_size=8),
    ],
)
def test_entropy_reproduces_the_sequence(random_seed):
    seed = seed_sequence(random_seed)
    assert state(seed.entropy) == state(seed) == tuple(seed.generate_state(4))


def test_different_seeds_differ():
    parent, rng = np.random.SeedSequence(1), np.random.default_rng(1)
    seeds = [parent, *parent.spawn(2), rng, rng, None, None, 2]
    assert len({state(seed) for seed in seeds}) == len(seeds)


def test_a_seed_sequence_is_not_used_up():
    seed = np.random.SeedSequence(1)
    seed_sequence(seed).spawn(3)
    assert seed.n_children_spawned == 0
    assert substream(seed, 5).random() == substream(seed, 5).random() != substream(seed, 6).random()


@pytest.mark.parametrize("random_seed", [1.5, "1", True, [], [1, None], -1, [1, -1]])
def test_bad_seeds(random_seed):
    with pytest.raises((TypeError, ValueError), match="random_seed"):
        seed_sequence(random_seed)


def test_check_draws():
    assert type(check_draws(np.int64(5))) is int
    for draws in 10.0, None, True:
        with pytest.raises(TypeError, match="integer"):
            check_draws(draws)
    with pytest.raises(ValueError, match="at least 1"):
        check_draws(0)
    with pytest.raises(ValueError, match="limit of 10,000,000"):
        check_draws(10**9)
