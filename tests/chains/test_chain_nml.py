"""The normaliser of a chain, against published values and a sum over every sequence."""

import itertools
from collections import Counter

import numpy as np
import pytest

import pymc_occam as oc


def cycle(steps, states, order=1):
    return oc.markov_chain(np.arange(steps + order) % states, order)


def by_listing(sequences, order, given, states):
    total, lengths = 0.0, [len(s) - given for s in sequences]
    for drawn in map(iter, itertools.product(states, repeat=sum(lengths))):
        whole = [
            s[:given] + "".join(itertools.islice(drawn, n))
            for s, n in zip(sequences, lengths, strict=True)
        ]
        cells = Counter(s[t - order : t + 1] for s in whole for t in range(given, len(s)))
        rows = Counter(cell[:-1] for cell in cells.elements())
        total += np.prod([(count / rows[cell[:-1]]) ** count for cell, count in cells.items()])
    return np.log(total)


@pytest.mark.parametrize(
    ("steps", "states", "value"), [(10, 2, 2.259621), (1000, 2, 6.410485), (11, 3, 5.143902)]
)
def test_known_values(steps, states, value):
    exact = oc.complexity(cycle(steps, states))
    assert (exact.value, exact.method) == (pytest.approx(value, abs=1e-6), "exact")
    drawn = oc.complexity(cycle(steps, states), method="monte-carlo", random_seed=0)
    assert (drawn.value, drawn.method) == (pytest.approx(value, abs=4 * drawn.mcse), "monte-carlo")
    assert 0 < drawn.mcse <= 0.02


@pytest.mark.parametrize(
    ("sequences", "states"),
    [(["abbabaabba"], "ab"), (["abca", "ccab", "bab"], "abc"), (["aab", "bab", "aaa"], "ab")],
)
def test_every_order_sums_over_the_steps_that_are_compared(sequences, states):
    chains = {order: oc.markov_chain(sequences, order, states=states) for order in range(3)}
    penalties = oc.compare(chains, penalty="nml", draws=10).table["penalty"]
    for order in chains:
        assert penalties[order] == pytest.approx(by_listing(sequences, order, 2, states))
    drawn = oc.complexity(chains[2], method="monte-carlo", random_seed=0)
    assert drawn.value == pytest.approx(penalties[2], abs=4 * drawn.mcse + 1e-12)


def test_a_long_chain_is_finished_in_one_leap():
    exact = oc.complexity(cycle(6000, 2))
    drawn = oc.complexity(cycle(6000, 2), method="monte-carlo", random_seed=1)
    assert exact.method == "exact"
    assert drawn.value == pytest.approx(exact.value, abs=4 * drawn.mcse)


def test_fia_is_the_asymptote():
    assert oc.complexity(cycle(10, 2, order=0), method="fia").value == pytest.approx(
        1.37708, abs=1e-5
    )
    # For two states, the root determinant of the information integrates to 4 Catalan's constants.
    found = oc.complexity(cycle(1000, 2), method="fia", random_seed=0)
    assert found.value == pytest.approx(
        np.log(1000 / (2 * np.pi) * 4 * 0.9159656), abs=4 * found.mcse
    )


def test_categorical_is_the_multinomial():
    model = oc.categorical(np.arange(500) % 7, states=range(10_000))
    assert oc.complexity(model).value == pytest.approx(1533.378640, abs=1e-6)


def test_work_past_the_limits_is_refused():
    with pytest.raises(oc.UnsupportedModelError, match="monte-carlo"):
        oc.complexity(cycle(5000, 4, 2), method="exact")
    with pytest.raises(oc.UnsupportedModelError, match="limits"):
        oc.complexity(cycle(5000, 100))
