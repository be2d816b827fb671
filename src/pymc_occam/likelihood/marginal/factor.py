"""Sparse factors of a batch of precision matrices: solves, determinants and covariances."""

import numpy as np
from scipy.linalg import lapack

from pymc_occam.likelihood.marginal.arrays import look_up, sum_by
from pymc_occam.likelihood.marginal.elimination import Plan
from pymc_occam.likelihood.marginal.pattern import Pattern

# The prior's own precision is one. Away from a mode, less than this is raised to it.
LEAST_PIVOT = 1e-4


class Factor:
    """LDL' of matrices given by their entries, on the subspace that the constraints allow.

    A matrix that is not positive definite is replaced by one that is, so that Newton's step
    still climbs.

    Attributes
    ----------
    log_determinant
        By component.
    """

    def __init__(self, pattern: Pattern, plan: Plan, entries: np.ndarray) -> None:
        self.pattern, self.plan = pattern, plan
        held = np.zeros((len(entries), plan.entries))
        held[:, : pattern.entries] = entries
        self._pivots, self._ratios = np.empty((len(entries), pattern.size)), []
        for step in plan.rounds:
            pivots = self._pivots[:, step.pivots] = positive(held[:, step.pivots])
            edges = held.take(step.entry, axis=1)
            self._ratios.append(ratios := edges / pivots.take(step.owner, axis=1))
            held[:, : pattern.size] -= sum_by(step.other, ratios * edges, pattern.size)
            if step.fill.size:
                updates = ratios.take(step.first, axis=1) * edges.take(step.second, axis=1)
                held -= sum_by(step.fill, updates, plan.entries)
        pivots = self._pivots[:, plan.leaves] = positive(held[:, plan.leaves])
        edges = look_up(plan.across, held)
        self._across = edges / pivots[..., None]
        core = look_up(plan.within, held) - edges.mT @ self._across
        self._core, self._pivots[:, plan.core] = _invert(core)
        self.log_determinant = pattern.sum_effects(np.log(self._pivots))

        if len(constraints := pattern.constraints):
            self._reactions = self._solve(np.tile(constraints, (len(entries), 1, 1)))
            inverse, pivots = _invert(self._reactions @ constraints.T)
            self._corrections = inverse @ self._reactions
            self.log_determinant += sum_by(
                pattern.of_constraint, np.log(pivots), pattern.components
            )

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        """The covariance times a vector for each matrix."""
        solved = self._solve(vectors[:, None].copy())[:, 0]
        if len(self.pattern.constraints):
            solved -= np.vecmat(np.matvec(self._reactions, vectors), self._corrections)
        return solved

    def covariance(self) -> np.ndarray:
        """The inverse at the pattern's entries alone, by Takahashi's recurrence."""
        pattern, plan = self.pattern, self.plan
        held = np.zeros((len(self._pivots), plan.entries + 1))
        across = -self._across @ self._core
        held[:, plan.within], held[:, plan.across] = self._core, across
        held[:, plan.leaves] = 1 / self._pivots[:, plan.leaves] - np.vecdot(across, self._across)
        for step, ratios in zip(plan.rounds[::-1], self._ratios[::-1], strict=True):
            edges = -held.take(step.other, axis=1) * ratios
            if step.fill.size:
                between = held.take(step.fill, axis=1)
                for one, another in ((step.first, step.second), (step.second, step.first)):
                    edges -= sum_by(one, between * ratios.take(another, axis=1), len(step.entry))
            held[:, step.entry] = edges
            own = sum_by(step.owner, edges * ratios, len(step.pivots))
            held[:, step.pivots] = 1 / self._pivots[:, step.pivots] - own
        entries = held[:, : pattern.entries]
        if len(pattern.constraints):
            rows, columns = pattern.ends
            entries -= np.sum(self._reactions[..., rows] * self._corrections[..., columns], axis=1)
        return entries

    def _solve(self, x: np.ndarray) -> np.ndarray:
        """Without the constraints, in place, for (batch, vectors, effects)."""
        plan, pivots = self.plan, self._pivots[:, None]
        steps = list(zip(plan.rounds, (ratios[:, None] for ratios in self._ratios), strict=True))
        for step, ratios in steps:
            x -= sum_by(step.other, ratios * x[..., step.pivots[step.owner]], x.shape[-1])
        leaves = x[..., plan.leaves]
        core = x[..., plan.core] = (x[..., plan.core] - leaves @ self._across) @ self._core
        x[..., plan.leaves] = leaves / pivots[..., plan.leaves] - core @ self._across.mT
        for step, ratios in reversed(steps):
            known = sum_by(step.owner, ratios * x[..., step.other], len(step.pivots))
            x[..., step.pivots] = x[..., step.pivots] / pivots[..., step.pivots] - known
        return x


def positive(pivots: np.ndarray) -> np.ndarray:
    return np.maximum(np.abs(pivots), LEAST_PIVOT)


def _invert(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inverses of dense symmetric matrices, and their pivots."""
    inverses, pivots = np.full(matrices.shape, np.nan), np.full(matrices.shape[:2], np.nan)
    if not matrices.size:
        return inverses, pivots
    for member in np.flatnonzero(np.isfinite(matrices).all(axis=(1, 2))):
        factor, failed = lapack.dpotrf(matrices[member], lower=True)
        if failed:
            values, vectors = np.linalg.eigh(matrices[member])
            factor, failed = lapack.dpotrf(vectors * positive(values) @ vectors.T, lower=True)
        if not failed:
            lower = lapack.dpotri(factor, lower=True)[0]
            inverses[member], pivots[member] = lower + np.tril(lower, -1).T, factor.diagonal() ** 2
    return inverses, pivots
