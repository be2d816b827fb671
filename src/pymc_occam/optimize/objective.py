"""The functions that the ascent climbs: a batch of problems in free coordinates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_occam.core.differences import RELATIVE_STEP
from pymc_occam.core.differentiable import select, select_data, weighted_sum
from pymc_occam.core.likelihood import Problem
from pymc_occam.core.observed import Data
from pymc_occam.core.transforms import FoldingTransform


@dataclass(frozen=True, eq=False)
class Objective:
    """A weighted log-likelihood for each member of a batch.

    Attributes
    ----------
    pinned
        (members, p): the value of each coordinate that is not `free`.
    barrier
        The weight of a logarithmic barrier at the inequality constraints.
    """

    problem: Problem
    pinned: np.ndarray
    free: np.ndarray
    weights: np.ndarray
    data: Data | None = None
    barrier: float = 0.0

    @cached_property
    def transform(self) -> FoldingTransform:
        space = self.problem.space
        return FoldingTransform(space.lower[self.free], space.upper[self.free])

    @property
    def least_step(self) -> float:
        """The relative step below which a difference would show only noise."""
        return min(self.problem.hints.noise**0.5 / 10, 1e-2)

    def to_free(self, theta: np.ndarray) -> np.ndarray:
        return self.transform.from_box(theta[:, self.free])

    def to_box(self, u: np.ndarray, members: np.ndarray) -> np.ndarray:
        if self.free.all():
            return self.transform.to_box(u)
        theta = self.pinned[members]
        theta[:, self.free] = self.transform.to_box(u)
        return theta

    def value(self, u: np.ndarray, members: np.ndarray) -> np.ndarray:
        return self._in_chunks(u, members, with_gradient=False)[0]

    def __call__(
        self, u: np.ndarray, members: np.ndarray, floor: np.ndarray | float = -np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Value and gradient at each row of `u`, for the member named beside it.

        Where the value is not above `floor`, a gradient that would cost more may be given as zero.
        """
        if not self.problem.terms.has_gradient:
            value, gradient = self.value(u, members), np.zeros(u.shape)
            if (i := np.flatnonzero(value > floor)).size:
                gradient[i] = self._differences(u[i], members[i], value[i])
            return value, gradient
        value, gradient = self._in_chunks(u, members, with_gradient=True)
        return value, gradient[:, self.free] * self.transform.slope(u)

    def hessian(
        self, u: np.ndarray, members: np.ndarray, gradient: np.ndarray
    ) -> np.ndarray | None:
        """The likelihood's own Hessian in free coordinates, if it has one."""
        hessian = None if self.barrier else self._hessian_in_box(self.to_box(u, members), members)
        if hessian is None:
            return None
        slope, diagonal = self.transform.slope(u), np.arange(u.shape[1])
        hessian = hessian * slope[:, :, None] * slope[:, None, :]
        hessian[:, diagonal, diagonal] += gradient / slope * self.transform.bend(u)
        return hessian

    def _hessian_in_box(self, theta: np.ndarray, members: np.ndarray) -> np.ndarray | None:
        weights, data = select(self.weights, members), select_data(self.data, members)
        hessian = self.problem.hessian(theta, weights, data)
        return (
            hessian if hessian is None or self.free.all() else hessian[:, self.free][..., self.free]
        )

    def _in_chunks(
        self, u: np.ndarray, members: np.ndarray, with_gradient: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        theta = self.to_box(u, members)
        value, gradient = np.empty(len(u)), np.zeros(theta.shape)
        for part in self.problem.chunks(len(u)):
            value[part], gradient[part] = self._in_box(theta[part], members[part], with_gradient)
        return value, gradient

    def _in_box(
        self, theta: np.ndarray, members: np.ndarray, with_gradient: bool
    ) -> tuple[np.ndarray, np.ndarray | float]:
        weights, data = select(self.weights, members), select_data(self.data, members)
        gradient: np.ndarray | float = 0.0
        if with_gradient:
            terms, gradient = self.problem.terms.pullback(theta, weights, data)
        else:
            terms = self.problem.terms(theta, data)
        value = weighted_sum(terms, weights)
        if self.barrier and (constraints := self.problem.constraints):
            # A slack of exactly zero is a probability that is fixed or has rounded to its limit.
            slack = constraints.slack(theta, data)
            slack = np.where(slack == 0, np.inf, slack)
            push = np.where(slack > 0, np.log1p(1 / slack), np.inf)
            value = value - self.barrier * push.sum(axis=1)
            if with_gradient:
                pull = self.barrier / (slack * (1 + slack))
                gradient = gradient + constraints.slack.pullback(theta, pull, data)[1]
        return value, gradient

    def _differences(self, u: np.ndarray, members: np.ndarray, value: np.ndarray) -> np.ndarray:
        """Central differences, each shortened until it spans a small part of a standard error."""
        gradient = np.empty_like(u)
        steps = max(RELATIVE_STEP, self.least_step) * np.maximum(np.abs(u), 1.0)
        allowed = 1e-6 + 100 * self.problem.hints.noise + 1e-12 * np.abs(value)
        rows, axes = np.nonzero(np.ones_like(u, dtype=bool))
        for _ in range(6):
            step = steps[rows, axes]
            shift = np.eye(u.shape[1])[axes] * step[:, None]
            ahead, behind = (self.value(u[rows] + side * shift, members[rows]) for side in (1, -1))
            gradient[rows, axes] = (ahead - behind) / (2 * step)
            bend = np.abs(ahead + behind - 2 * value[rows]) / allowed[rows]
            too_long = ~(bend < 1) & np.isfinite(value[rows])
            steps[rows, axes] *= np.fmax(0.1 / np.sqrt(bend), 1e-3)
            rows, axes = rows[too_long], axes[too_long]
            if not rows.size:
                break
        return gradient


@dataclass(frozen=True)
class FeasibilityObjective(Objective):
    """Minus the squared distance by which a point's slacks fall short of `clearance`."""

    clearance: np.ndarray | None = None

    def hessian(self, u: np.ndarray, members: np.ndarray, gradient: np.ndarray) -> None:
        return None

    def _in_box(
        self, theta: np.ndarray, members: np.ndarray, with_gradient: bool
    ) -> tuple[np.ndarray, np.ndarray | float]:
        constraints, data = self.problem.constraints, select_data(self.data, members)
        assert constraints is not None
        assert self.clearance is not None
        clearance = self.clearance[members, None]
        slack = constraints.slack(theta, data)
        short = np.where(slack == 0, 0.0, np.maximum(1 - slack / clearance, 0))
        value = np.nan_to_num(-0.5 * np.sum(short**2, axis=1), nan=-np.inf)
        if not with_gradient:
            return value, 0.0
        return value, constraints.slack.pullback(theta, short / clearance, data)[1]
