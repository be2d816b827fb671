"""Seed sequences and their independent substreams, and limits on the number of draws."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np

type Seed = np.random.SeedSequence
type RandomSeed = (
    int | Sequence[int] | np.ndarray | np.random.Generator | np.random.RandomState | Seed | None
)

MAX_DRAWS = 10_000_000
# Four gigabytes of results.
MAX_NUMBERS = 500_000_000
_ENTROPY_BYTES = 16


def seed_sequence(random_seed: RandomSeed) -> Seed:
    """Turn anything PyMC takes as `random_seed` into a fresh seed sequence.

    A generator is advanced, as by any other draw; a seed sequence is left as it was.
    """
    if isinstance(random_seed, np.random.Generator | np.random.RandomState):
        return _from_bytes(random_seed.bytes(_ENTROPY_BYTES))
    if isinstance(random_seed, np.random.SeedSequence):
        fresh = np.random.SeedSequence(random_seed.entropy)
        if np.array_equal(fresh.pool, random_seed.pool):
            return fresh
        # A spawned child shares its parent's entropy, so it needs one of its own.
        return _from_bytes(random_seed.generate_state(_ENTROPY_BYTES // 4).astype("<u4").tobytes())
    if random_seed is None:
        return np.random.SeedSequence()

    words = np.asarray(random_seed, dtype=object)
    if words.size == 0 or not all(_is_integer(word) for word in words.flat):
        raise TypeError(
            "random_seed must be None, an integer, a sequence of integers or a NumPy generator, "
            f"not {random_seed!r}."
        )
    entropy = [int(word) for word in words.flat]
    if min(entropy) < 0:
        raise ValueError(f"random_seed must not be negative, but is {random_seed!r}.")
    return np.random.SeedSequence(entropy if words.ndim else entropy[0])


def plain_seed(seed: Seed) -> int | list[int]:
    """The plain numbers from which `seed_sequence` makes this sequence again."""
    return np.asarray(seed.entropy, dtype=object).tolist()


def substream(seed: Seed, *key: int) -> np.random.Generator:
    """Give the independent generator that `key` names, whoever asks and in whatever order."""
    child = np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, *key))
    return np.random.Generator(np.random.SFC64(child))


def check_draws(draws: int) -> int:
    """Return `draws` as an int, or refuse a number that is not between 1 and `MAX_DRAWS`."""
    if not _is_integer(draws):
        raise TypeError(f"draws must be an integer, such as 4000, not {draws!r}.")
    if draws < 1:
        raise ValueError(f"draws must be at least 1, not {draws}.")
    if draws > MAX_DRAWS:
        raise ValueError(
            f"draws={draws:,} is past the limit of {MAX_DRAWS:,}. Ask for fewer: 4,000 draws "
            "already give any probability with a standard error below 0.01."
        )
    return int(draws)


def check_numbers(draws: int, each: int, what: str) -> None:
    """Refuse a result too large to hold. `what` names the thing that sets `each`."""
    if draws * each > MAX_NUMBERS:
        raise ValueError(
            f"{draws:,} draws of {each:,} numbers each are past the limit of {MAX_NUMBERS:,}. Ask "
            f"for fewer draws, or fewer {what}."
        )


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _from_bytes(entropy: bytes) -> Seed:
    return np.random.SeedSequence(int.from_bytes(entropy, "little"))
