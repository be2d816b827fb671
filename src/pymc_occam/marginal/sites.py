"""Gathers the terms into *sites*: sets of terms that depend on the same few predictors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from pymc_occam.core.hashing import combine
from pymc_occam.core.incidence import components, greedy_colours, incidence_matrix, linked
from pymc_occam.core.sparse import ParametricMatrix, ranks_within
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.marginal import TOO_DENSE

# A probe that needs more evaluations than twice this for each halving has found a dense graph.
_MOST_COLOURS = 64


@dataclass(frozen=True)
class Sites:
    """Each site has `depth` predictors, of which the last may be empty.

    Attributes
    ----------
    of_term
        Each term's site. They are numbered in the terms' order.
    matrix
        From the effects to the predictors, with its rows laid out as (depth, count).
    places
        For each row of the matrix that was given, the row of `matrix` that equals it, or nothing.
    """

    count: int
    depth: int
    of_term: np.ndarray
    matrix: ParametricMatrix
    places: np.ndarray


def gather_sites(incidence: csr_array, matrix: ParametricMatrix, used: np.ndarray) -> Sites:
    """From the incidence of the terms on the rows of a matrix. Terms not `used` depend on none."""
    terms, rows = incidence.nonzero()
    kept = used[terms] & (matrix.lengths > 0)[rows]
    terms, rows = terms[kept], rows[kept]
    # Terms that share a row cannot be moved apart. Those whose rows are equal need not be.
    tied = components(terms, len(used) + rows, len(used) + matrix.height)[: len(used)]
    parts = combine(matrix.columns, matrix.sources, matrix.values.view(np.int64))
    distinct, example, kind = np.unique(
        _hash_sums(matrix.rows, parts, matrix.height), return_index=True, return_inverse=True
    )
    group, kinds = np.divmod(np.unique(tied[terms] * len(distinct) + kind[rows]), len(distinct))
    signature = _hash_sums(group, combine(kinds), len(used))
    signature = np.where(signature == 0, combine(-1 - np.arange(len(used))), signature)[tied]
    _, first, site = np.unique(signature, return_index=True, return_inverse=True)
    of_term, count = np.argsort(np.argsort(first))[site], len(first)

    keys, slot = np.unique(of_term[terms] * len(distinct) + kind[rows], return_inverse=True)
    site, kinds = np.divmod(keys, len(distinct))
    positions = ranks_within(site) * count + site
    depth = int(positions.max(initial=0)) // count + 1
    chosen = np.full(depth * count, matrix.height)
    chosen[positions] = example[kinds]
    # A row that only a check of validity reads takes the value of any that equals it.
    anywhere = np.full(len(distinct), len(chosen))
    anywhere[kinds] = positions
    places = anywhere[kind]
    places[rows] = positions[slot]
    return Sites(count, depth, of_term, matrix.take(chosen), places)


def probe_incidence(
    values: Callable[[np.ndarray], np.ndarray], x: np.ndarray, most: int = 0
) -> csr_array:
    """Which of a function's values (rows) change with each element of `x`, near that point.

    Ranges of elements are halved level by level. Ranges that share no value are moved together,
    so the number of evaluations grows only with the logarithm of the number of elements.
    A few more often show at once that some value changes with more than `most`, which is refused.
    """
    size, base = len(x), values(x)
    moves = np.random.default_rng(0).uniform(0.01, 0.02, size)

    def changes(trials: np.ndarray, count: int) -> np.ndarray:
        moved = (values(x + moves * (trials == i)) for i in range(count))
        return np.array([np.abs(y - base) > 1e-14 * np.abs(base) for y in moved])

    if most and changes(np.arange(size) % (most + 1), most + 1).all(axis=0).any():
        raise UnsupportedModelError(TOO_DENSE)
    terms, ranges = np.arange(len(base)), np.zeros(len(base), dtype=int)
    for shift in reversed(range(max(1, (size - 1).bit_length()))):
        halves = np.arange(size) >> shift
        colours = colour(incidence_matrix(terms, ranges, (len(base), halves[-1] // 2 + 1)))
        changed = changes(2 * colours[halves // 2] + halves % 2, 2 * colours.max() + 2)
        side, pair = np.nonzero(changed[2 * colours[ranges] + [[0], [1]], terms])
        terms, ranges = terms[pair], 2 * ranges[pair] + side
    return incidence_matrix(terms, ranges, (len(base), size))


def colour(incidence: csr_array) -> np.ndarray:
    """A colour for each column: its rank among those to which rows tie it."""
    if np.diff(incidence.indptr).max() > _MOST_COLOURS:
        raise UnsupportedModelError(TOO_DENSE)
    colours = ranks_within(linked(incidence)[1])
    # Ranges that only overlap at their ends make long chains, for which a greedy choice is better.
    return colours if colours.max() <= _MOST_COLOURS else greedy_colours(incidence)


def _hash_sums(index: np.ndarray, hashes: np.ndarray, size: int) -> np.ndarray:
    sums = np.zeros(size, dtype=np.uint64)
    np.add.at(sums, index, hashes)
    return sums
