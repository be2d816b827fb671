"""The order in which to eliminate effects, planned once for all matrices of a pattern.

Effects that do not meet are eliminated together, so a round is a few operations on arrays.
Groups and nested groups need a round for each effect in a row. Crossed effects leave a dense core.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from pymc_occam.likelihood.marginal.arrays import ranks_within
from pymc_occam.likelihood.marginal.pattern import Pattern

# The cost of one indexed update, and of a round's calls, in operations of dense algebra.
_UPDATE, _ROUND = 200, 5e5
_MOST_WORK = 1e10


@dataclass(frozen=True)
class Round:
    """Pivots that do not meet, and their edges to the effects that remain.

    Attributes
    ----------
    owner, other, entry
        By edge: its pivot's position in `pivots`, its other end, and where it is held.
    first, second, fill
        Each two edges of one pivot, and the entry that joins their other ends.
    """

    pivots: np.ndarray
    owner: np.ndarray
    other: np.ndarray
    entry: np.ndarray
    first: np.ndarray
    second: np.ndarray
    fill: np.ndarray


@dataclass(frozen=True)
class Plan:
    """Rounds, then `leaves` that do not meet, then the dense `core`.

    Attributes
    ----------
    entries
        How many are held: the pattern's, and then those that fill in.
    across, within
        The entries between leaves and core, and within the core.
    """

    rounds: list[Round]
    entries: int
    leaves: np.ndarray
    core: np.ndarray
    across: np.ndarray
    within: np.ndarray


def plan_elimination(pattern: Pattern) -> Plan | None:
    """None if the factor would be too dense to compute many times."""
    size, (low, high) = pattern.size, pattern.ends
    keys = low * size + high
    alive, rounds, work = np.ones(size, dtype=bool), [], 0.0
    while True:
        low, high = np.divmod(keys, size)
        edges = np.flatnonzero((low != high) & alive[low] & alive[high])
        own, other = np.hstack([[low[edges], high[edges]], [high[edges], low[edges]]])
        degree = np.bincount(own, minlength=size)
        chosen = alive & _least_connected(degree, own, other)
        count, rest = int(chosen.sum()), int(alive.sum() - chosen.sum())
        sparse = _ROUND + _UPDATE * float(np.sum((degree[chosen] + 2.0) ** 2)) / 2
        dense = 3 * count * rest * (rest + _UPDATE / 10)
        work += sparse if sparse < dense else dense + rest**3
        if work > _MOST_WORK:
            return None
        pivots, alive = np.flatnonzero(chosen), alive & ~chosen
        if dense <= sparse:
            break
        leaving = np.flatnonzero(chosen[own])
        leaving = leaving[np.argsort(own[leaving], kind="stable")]
        owner, other = np.searchsorted(pivots, own[leaving]), other[leaving]
        first, second = _pairs_within(owner)
        joined = np.minimum(other[first], other[second]) * size
        joined += np.maximum(other[first], other[second])
        keys = np.concatenate([keys, np.setdiff1d(joined, keys)])
        order = np.argsort(keys)
        fill = order[np.searchsorted(keys, joined, sorter=order)]
        entry = np.tile(edges, 2)[leaving]
        rounds.append(Round(pivots, owner, other, entry, first, second, fill))

    # Counted from one, so that an element that is not held comes out as -1.
    places = csr_array((np.arange(1, len(keys) + 1), (low, high)), shape=(size, size))
    core = np.flatnonzero(alive)
    places = places.maximum(places.T)[:, core]
    across, within = ((places[rows].toarray() - 1) % (len(keys) + 1) for rows in (pivots, core))
    return Plan(rounds, len(keys), pivots, core, across, within)


def _least_connected(degree: np.ndarray, own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Mask of the effects with fewer edges than any neighbour; ties are broken irregularly."""
    priority = degree + (np.arange(len(degree)) * 0.6180339887498949) % 1
    return np.bincount(own, priority[other] < priority[own], len(degree)) == 0


def _pairs_within(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All pairs of positions that hold the same label, for labels in order."""
    earlier = ranks_within(labels)
    second = np.repeat(np.arange(len(labels)), earlier)
    return second - 1 - ranks_within(second), second
