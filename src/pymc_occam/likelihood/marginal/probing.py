"""Finds which effects each term depends on, by moving them and watching."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

MOST_COLOURS = 400


def probe(
    function: Callable[[np.ndarray], np.ndarray], z: np.ndarray, used: np.ndarray, step: float
) -> csr_array | None:
    """The incidence of the `used` terms (rows) on the effects; None if it is too dense to find.

    Ranges of effects are halved level by level. Ranges that share no term are moved together, so
    the number of evaluations grows only with the logarithm of the number of effects.
    """
    size, base = len(z), function(z)
    moves = step * np.random.default_rng(0).uniform(0.5, 1.0, size)
    terms = np.flatnonzero(used)
    ranges = np.zeros(len(terms), dtype=int)
    for shift in reversed(range(max(1, (size - 1).bit_length()))):
        halves = np.arange(size) >> shift
        colours = colour(_incidence(terms, ranges, (len(used), halves[-1] // 2 + 1)))
        if colours.max() >= MOST_COLOURS:
            return None
        trials = 2 * colours[halves // 2] + halves % 2
        changed = np.array(
            [
                ~np.isclose(function(z + moves * (trials == trial)), base, rtol=1e-14, atol=0)
                for trial in range(2 * colours.max() + 2)
            ]
        )
        side, pair = np.nonzero(changed[2 * colours[ranges] + [[0], [1]], terms])
        terms, ranges = terms[pair], 2 * ranges[pair] + side
    return _incidence(terms, ranges, (len(used), size))


def colour(incidence: csr_array) -> np.ndarray:
    """A colour for each column, such that no row meets a colour twice."""
    size = incidence.shape[1]
    if np.diff(incidence.indptr).max() == size:
        return np.arange(size)
    graph = (incidence.T @ incidence).tocsr()
    neighbours, ends = graph.indices.tolist(), graph.indptr.tolist()
    colours = [-1] * size
    for column in range(size):
        taken = {colours[other] for other in neighbours[ends[column] : ends[column + 1]]}
        colours[column] = next(c for c in range(len(taken) + 1) if c not in taken)
    return np.array(colours)


def _incidence(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    return csr_array((np.ones(len(rows), dtype=bool), (rows, columns)), shape=shape)
