"""Sparse Cholesky factors of a batch of matrices with one pattern.

Effects that do not meet are eliminated together, as in multiple minimum degree, so that a round is
a few operations on arrays. Groups need a round for each effect in a row, and a series a number
that grows with the logarithm of its length. Crossed effects and maps leave a dense core.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg
from scipy.linalg import blas, lapack
from scipy.sparse import csr_array

from pymc_occam.core.numerics import EPS
from pymc_occam.core.sparse import pairs_within, sum_by
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.marginal import TOO_DENSE

# The cost of one indexed update, and of a round's calls, in operations of dense algebra.
_UPDATE, _ROUND = 400, 2e6
# A core of this order takes 0.2 GB a copy and seconds to invert; so many updates take as much.
_LARGEST_CORE, _MOST_UPDATES = 5000, 3e7
# Up to this order, one call for a batch of matrices beats a LAPACK call for each.
_SMALL = 24
# The error of a log-determinant, from pivots that have cancelled, at which it is of no use.
_MOST_ROUNDING = 3e-3


class Pattern:
    """Where a symmetric matrix over the effects may be non-zero.

    Such a matrix is held as a vector of *entries*: its diagonal, and then one number for each two
    effects that meet.

    Attributes
    ----------
    ends
        The row and the column of each entry.
    constraints
        Orthonormal rows, each of which the effects are conditioned to be orthogonal to.
    """

    def __init__(self, size: int, meetings: np.ndarray, constraints: np.ndarray) -> None:
        low, high = np.minimum(*meetings), np.maximum(*meetings)
        self.size, self._keys = size, _distinct((low * size + high)[low != high])
        self.ends = np.hstack([np.tile(np.arange(size), (2, 1)), np.divmod(self._keys, size)])
        self.entries = self.ends.shape[1]
        factor = np.linalg.cholesky(constraints @ constraints.T)
        self.constraints = scipy.linalg.solve_triangular(factor, constraints, lower=True)
        self.plan = _plan_elimination(self)

    def entry(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Where each element of the matrix is held; nothing if it is always zero."""
        low, high = np.minimum(rows, columns), np.maximum(rows, columns)
        keys = low * self.size + high
        places = np.searchsorted(self._keys, keys)
        held = np.append(self._keys, -1)[places] == keys
        found = np.where(low == high, low, np.where(held, self.size + places, self.entries))
        return np.where(high < self.size, found, self.entries)


@dataclass(frozen=True)
class _Round:
    """Pivots that do not meet, and their edges to the effects that remain.

    Attributes
    ----------
    owner, other, entry
        By edge: its pivot's position in `pivots`, its other end, and where it is held.
    first, second, fill
        Each two edges of one pivot, and which of `targets` joins their other ends.
    """

    pivots: np.ndarray
    owner: np.ndarray
    other: np.ndarray
    entry: np.ndarray
    first: np.ndarray
    second: np.ndarray
    fill: np.ndarray
    targets: np.ndarray


@dataclass(frozen=True)
class _Plan:
    """Rounds, then `leaves` that do not meet, then the dense `core`.

    Attributes
    ----------
    entries
        How many are held: the pattern's, and then those that fill in.
    across, within
        The entries between leaves and core, and within the core.
    inner
        Each entry that is held within the core, and its flat position there.
    """

    rounds: list[_Round]
    entries: int
    leaves: np.ndarray
    core: np.ndarray
    across: np.ndarray
    within: np.ndarray
    inner: tuple[np.ndarray, np.ndarray]


def _plan_elimination(pattern: Pattern) -> _Plan:
    size, count, updates = pattern.size, pattern.entries, 0.0
    # The edges between the effects that remain, in order of their keys, and where they are held.
    (low, high), held = pattern.ends[:, size:], np.arange(size, count)
    alive, rounds = np.ones(size, dtype=bool), []
    while True:
        own, other = np.concatenate([low, high]), np.concatenate([high, low])
        degree = np.bincount(own, minlength=size)
        # Degrees seldom fall, so this is about the least that a core of the largest order costs.
        needed = np.sort(degree[alive])[:-_LARGEST_CORE].astype(float)
        if updates + needed @ needed > _MOST_UPDATES:
            raise UnsupportedModelError(TOO_DENSE)
        chosen = _least_connected(alive, degree, own, other)
        pivots, alive = np.flatnonzero(chosen), alive & ~chosen
        pairs, rest = np.sum((degree[chosen] + 2.0) ** 2) / 2, int(alive.sum())
        dense = 3.0 * len(pivots) * rest * (rest + _UPDATE / 10)
        if dense <= _ROUND + _UPDATE * pairs and rest <= _LARGEST_CORE:
            break
        leaving = np.flatnonzero(chosen[own])
        leaving = leaving[np.argsort(own[leaving], kind="stable")]
        owner, other = np.searchsorted(pivots, own[leaving]), other[leaving]
        entry, staying = np.tile(held, 2)[leaving], alive[low] & alive[high]
        first, second = (x[np.not_equal(*both)] for both in [pairs_within(owner)] for x in both)
        ends = other[first], other[second]
        joined, fill = np.unique(np.minimum(*ends) * size + np.maximum(*ends), return_inverse=True)
        keys, held = (low * size + high)[staying], held[staying]
        new = joined[np.append(keys, -1)[np.searchsorted(keys, joined)] != joined]
        places = np.searchsorted(keys, new)
        keys = np.insert(keys, places, new)
        held = np.insert(held, places, count + np.arange(len(new)))
        targets = held[np.searchsorted(keys, joined)]
        rounds.append(_Round(pivots, owner, other, entry, first, second, fill, targets))
        (low, high), count, updates = np.divmod(keys, size), count + len(new), updates + pairs

    # Counted from one, so that an element that is not held comes out as -1.
    core = np.flatnonzero(alive)
    ends = np.concatenate([own, core]), np.concatenate([other, core])
    places = csr_array((np.concatenate([held, held, core]) + 1, ends), shape=(size, size))[:, core]
    across, within = ((places[rows].toarray() - 1) % (count + 1) for rows in (pivots, core))
    flat = np.flatnonzero(np.triu(within < count))
    return _Plan(rounds, count, pivots, core, across, within, (within.ravel()[flat], flat))


def _least_connected(
    alive: np.ndarray, degree: np.ndarray, own: np.ndarray, other: np.ndarray
) -> np.ndarray:
    """Mask of effects that do not meet: those with fewer edges than any neighbour, and then such
    of the less connected half as still fit. Ties are broken irregularly."""
    priority = degree + (np.arange(len(degree)) * 0.6180339887498949) % 1
    chosen, open_, low = np.zeros_like(alive), alive, degree <= np.median(degree[alive])
    for _ in range(3):
        beaten = np.bincount(own[priority[other] < priority[own]], minlength=len(degree)) > 0
        chosen |= open_ & ~beaten
        open_ = open_ & low & ~chosen & (np.bincount(own[chosen[other]], minlength=len(low)) == 0)
        own, other = (x[both] for both in [open_[own] & open_[other]] for x in (own, other))
    return chosen


class Factor:
    """LDL' of matrices given by their entries, on the subspace that the constraints allow.

    A matrix that is not positive definite is replaced by one that is, so that Newton's step
    still climbs. Vectors are (batch, vectors, effects).

    Attributes
    ----------
    log_pivots
        By effect. Their sum over effects that meet no others is those effects' log-determinant.
    definite
        Mask of the matrices that needed no replacing, and are not singular but for rounding.
    """

    def __init__(self, pattern: Pattern, entries: np.ndarray) -> None:
        self.pattern, self.plan, size, plan = pattern, pattern.plan, pattern.size, pattern.plan
        held = np.zeros((len(entries), plan.entries + 1))
        held[:, : pattern.entries] = entries
        self._ratios = []
        for step in plan.rounds:
            pivots = positive(held.take(step.pivots, axis=1))
            edges = held.take(step.entry, axis=1)
            self._ratios.append(ratios := edges / pivots.take(step.owner, axis=1))
            held[:, :size] -= sum_by(step.other, ratios * edges, size)
            if step.fill.size:
                updates = ratios.take(step.first, axis=1) * edges.take(step.second, axis=1)
                held[:, step.targets] -= sum_by(step.fill, updates, len(step.targets))
        edges = held.take(plan.across, axis=1)
        self._across = edges / positive(held[:, plan.leaves])[..., None]
        core = held.take(plan.within, axis=1)
        core -= edges.mT @ self._across
        self._core = _DenseFactor(core)
        held[:, plan.core] = self._core.pivots
        self._pivots = positive(held[:, :size])
        rounding = EPS * np.sum(np.abs(entries[:, :size]) / self._pivots, axis=1)
        self.definite = (held[:, :size] > 0).all(axis=1) & (rounding < _MOST_ROUNDING)
        self.log_pivots = np.log(self._pivots)

        if len(constraints := pattern.constraints):
            reactions = self._solve(np.tile(constraints, (len(entries), 1, 1)))
            small = _DenseFactor(reactions @ constraints.T)
            pivots, limits = small.pivots, np.broadcast_to(constraints, reactions.shape)
            self._reactions, self._limits = (small.solve(x.mT).mT for x in (reactions, limits))
            self.log_pivots += sum_by(np.abs(constraints).argmax(1), np.log(np.abs(pivots)), size)

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        """The covariance times each vector."""
        return self._constrained(self._solve(vectors.copy()))

    def colour(self, noise: np.ndarray) -> np.ndarray:
        """Vectors with the covariance, from standard Normal ones."""
        scales = self._pivots[:, None] ** -0.5
        scales[..., self.plan.core] = 1.0
        return self._constrained(self._backward(noise * scales))

    @cached_property
    def covariance(self) -> np.ndarray:
        """The inverse at the pattern's entries alone, by Takahashi's recurrence."""
        pattern, plan = self.pattern, self.plan
        held = np.zeros((len(self._pivots), plan.entries + 1))
        core = self._core.inverse()
        core = np.where(np.tri(len(plan.core), dtype=bool), core, core.mT)
        across = -self._across @ core
        held[:, plan.across] = across
        held[:, plan.inner[0]] = core.reshape(len(core), -1).take(plan.inner[1], axis=1)
        held[:, plan.leaves] = 1 / self._pivots[:, plan.leaves] - np.vecdot(across, self._across)
        for step, ratios in zip(plan.rounds[::-1], self._ratios[::-1], strict=True):
            edges = -held.take(step.other, axis=1) * ratios
            if step.fill.size:
                between = held.take(step.targets, axis=1).take(step.fill, axis=1)
                for one, another in ((step.first, step.second), (step.second, step.first)):
                    edges -= sum_by(one, between * ratios.take(another, axis=1), len(step.entry))
            held[:, step.entry] = edges
            own = sum_by(step.owner, edges * ratios, len(step.pivots))
            held[:, step.pivots] = 1 / self._pivots[:, step.pivots] - own
        entries = held[:, : pattern.entries]
        for reaction in self._reactions.swapaxes(0, 1) if len(pattern.constraints) else ():
            entries -= reaction.take(pattern.ends, axis=1).prod(axis=1)
        return entries

    def _constrained(self, x: np.ndarray) -> np.ndarray:
        """Conditioning by kriging."""
        return x - x @ self._limits.mT @ self._reactions if len(self.pattern.constraints) else x

    def _solve(self, x: np.ndarray) -> np.ndarray:
        """Without the constraints, in place."""
        plan = self.plan
        for step, ratios in zip(plan.rounds, self._ratios, strict=True):
            own = x.take(step.pivots[step.owner], axis=-1)
            x -= sum_by(step.other, ratios[:, None] * own, x.shape[-1])
        core = self._core.solve(x[..., plan.core] - x[..., plan.leaves] @ self._across)
        x /= self._pivots[:, None]
        x[..., plan.core] = core
        return self._backward(x)

    def _backward(self, x: np.ndarray) -> np.ndarray:
        plan = self.plan
        core = x[..., plan.core] = self._core.solve(x[..., plan.core], transposed=True)
        x[..., plan.leaves] -= core @ self._across.mT
        for step, ratios in zip(plan.rounds[::-1], self._ratios[::-1], strict=True):
            known = ratios[:, None] * x.take(step.other, axis=-1)
            x[..., step.pivots] -= sum_by(step.owner, known, len(step.pivots))
        return x


# The prior's own precision is about one. Where the integrand is not concave, it has at least this.
_LEAST_PIVOT = 1e-4


def positive(pivots: np.ndarray) -> np.ndarray:
    return np.where(pivots > 0, pivots, _LEAST_PIVOT - pivots)


class _DenseFactor:
    """The Cholesky factors L of dense matrices. `pivots` are negated if a matrix was replaced."""

    def __init__(self, matrices: np.ndarray) -> None:
        self.small = matrices.shape[1] <= _SMALL
        self.lower, signs = self._factorise(matrices)
        self.pivots = signs * np.diagonal(self.lower, axis1=1, axis2=2) ** 2

    def solve(self, rows: np.ndarray, transposed: bool = False) -> np.ndarray:
        """The inverse of L, or of its transpose, times each row."""
        if self.small:
            return rows @ (self._inverse_factor if transposed else self._inverse_factor.mT)
        pairs = zip(self.lower, rows, strict=True)
        return np.array([blas.dtrsm(1.0, a.T, b.T, trans_a=not transposed).T for a, b in pairs])

    def inverse(self) -> np.ndarray:
        """Of the matrices; right only on the diagonal and below it."""
        if self.small:
            return self._inverse_factor.mT @ self._inverse_factor
        return np.array([lapack.dpotri(lower.T)[0].T for lower in self.lower])

    @cached_property
    def _inverse_factor(self) -> np.ndarray:
        return np.linalg.inv(self.lower)

    def _factorise(self, matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        signs = np.ones((len(matrices), 1))
        if self.small and np.isfinite(matrices).all():
            with suppress(np.linalg.LinAlgError):
                return np.linalg.cholesky(matrices), signs
        factors = np.empty(matrices.shape)
        for member, matrix in enumerate(matrices):
            finite = np.isfinite(matrix.sum())
            upper, failed = lapack.dpotrf(matrix.T) if finite else (matrix, True)
            if failed and finite:
                values, vectors = np.linalg.eigh(matrix)
                upper, failed = lapack.dpotrf(vectors * positive(values) @ vectors.T)
                signs[member] = -1
            factors[member] = np.eye(len(matrix)) if failed else upper.T
            signs[member] *= np.nan if failed else 1
        return factors, signs


def _distinct(keys: np.ndarray) -> np.ndarray:
    keys = np.sort(keys)
    return keys[np.diff(keys, prepend=-1) != 0]
