"""Orders 0 to 3 of a four-state chain of 1,000,000 steps by BIC, beside counting with NumPy.

Run with ``python benchmarks/chains.py``. Our time includes building the four PyMC models and
drawing the uncertainty. The target is to be within 25 times the counting.
"""

import numpy as np
from harness import report, timed
from scipy.special import xlogy

import pymc_occam as oc

STEPS, STATES, ORDERS = 1_000_000, 4, range(4)


def make_sequence():
    """A random walk round the states, which is a chain of order 1."""
    moves = np.random.default_rng(0).choice(STATES, STEPS, p=[0.5, 0.3, 0.15, 0.05])
    return np.cumsum(moves) % STATES


def by_counting(sequence):
    cells, utilities = 0, []
    for order in ORDERS:
        cells = cells + sequence[ORDERS[-1] - order : STEPS - order] * STATES**order
        counts = np.bincount(cells, minlength=STATES ** (order + 1)).reshape(-1, STATES)
        fit = xlogy(counts, counts / counts.sum(axis=1, keepdims=True)).sum()
        utilities.append(fit - len(counts) * (STATES - 1) / 2 * np.log(len(cells)))
    return utilities


def by_occam(sequence):
    chains = {order: oc.markov_chain(sequence, order) for order in ORDERS}
    return oc.compare(chains, penalty="bic", random_seed=1).table["utility"].sort_index()


if __name__ == "__main__":
    sequence = make_sequence()
    np.testing.assert_allclose(by_occam(sequence), by_counting(sequence))
    ours, theirs = (timed(lambda job=job: job(sequence), 5) for job in (by_occam, by_counting))
    report("orders 0 to 3, 1,000,000 steps", ours, "counting with NumPy", theirs, 1 / 25)
