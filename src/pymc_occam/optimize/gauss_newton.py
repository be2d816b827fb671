"""The generalised Gauss-Newton method, for terms that are a cheap function of a costly one.

The costly function is linearised by forward differences. The gradient and the Hessian of the cheap
one then need no further call of it, so a step costs one call for each parameter that it takes.
"""

from dataclasses import dataclass, field

import numpy as np

from pymc_occam.core.differentiable import Composition, select, select_data, weighted_sum
from pymc_occam.core.numerics import chunks
from pymc_occam.optimize.bfgs import Ascent
from pymc_occam.optimize.objective import Objective

# The relative step of a difference. An adaptive solver is smooth but for small jumps where it
# changes its steps, and so short a move seldom meets one.
_STEP = 1e-6
# A coordinate that passes near zero is taken to be at least this share of its start, or of one.
_LEAST_SIZE = 1e-2
# After a step that gains fewer nats, the BFGS update is kept.
_LARGE_GAIN = 0.1


@dataclass(frozen=True)
class GaussNewtonObjective(Objective):
    """The same values, with the gradient and the Hessian of the linearised model."""

    composition: Composition = field(kw_only=True)

    def __call__(
        self, u: np.ndarray, members: np.ndarray, floor: np.ndarray | float = -np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        theta = self.to_box(u, members)
        joint = self._joint(theta, members)
        value, slopes = self._outer(joint, members)
        gradient, i = np.zeros(u.shape), np.flatnonzero(value > floor)
        if i.size:
            gradient[i] = np.matvec(self._jacobian(joint[i], members[i])[0], slopes[i])
        return value, gradient * self.transform.slope(u)

    def _hessian_in_box(self, theta: np.ndarray, members: np.ndarray) -> np.ndarray:
        joint = self._joint(theta, members)
        jacobian, steps = self._jacobian(joint, members)
        moves = np.concatenate([np.zeros_like(joint[:, None]), jacobian * steps[..., None]], axis=1)
        points = (joint[:, None] + moves).reshape(-1, joint.shape[1])
        slopes = self._outer(points, np.repeat(members, moves.shape[1]))[1].reshape(moves.shape)
        changes, size = (slopes[:, 1:] - slopes[:, :1]) / steps[..., None], theta.shape[1]
        # A scale's cross terms change sign with the residuals. Fisher's scoring drops them, as
        # their mean is zero; and far from the top they would make a saddle of every point.
        signs = np.sign(changes[..., size:] * slopes[:, :1, size:])
        costly = jacobian[..., size:].any(axis=2)
        scales = ~costly & (np.ptp(signs, axis=2) < 2)
        crossed = scales[:, None] & costly[:, :, None]
        return np.where(crossed | crossed.mT, 0.0, jacobian @ changes.mT)

    def _joint(self, theta: np.ndarray, members: np.ndarray) -> np.ndarray:
        return np.hstack([theta, self.composition.inner(theta, select_data(self.data, members))])

    def _jacobian(self, joint: np.ndarray, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slopes of the outer function's input, (members, free, input); and the steps."""
        space = self.problem.space
        theta, least = joint[:, : space.size], np.where(space.start == 0, 1.0, np.abs(space.start))
        steps = max(_STEP, self.least_step) * np.maximum(np.abs(theta), _LEAST_SIZE * least)
        steps = np.where(theta + steps < space.upper, steps, -steps)[:, self.free]
        points = theta[:, None] + steps[..., None] * np.eye(space.size)[self.free]
        moved = self._joint(points.reshape(-1, space.size), np.repeat(members, steps.shape[1]))
        return (moved.reshape(*steps.shape, -1) - joint[:, None]) / steps[..., None], steps

    def _outer(self, joint: np.ndarray, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, slopes = np.empty(len(joint)), np.empty(joint.shape)
        for part in chunks(len(joint), self.problem.width):
            weights = select(self.weights, members[part])
            data = select_data(self.data, members[part])
            terms, slopes[part] = self.composition.outer.pullback(joint[part], weights, data)
            value[part] = weighted_sum(terms, weights)
        return value, slopes


class GaussNewtonAscent(Ascent):
    """Takes Gauss-Newton steps while they gain much, and then learns what that Hessian lacks."""

    def _is_due(self, i: np.ndarray, rise: np.ndarray) -> np.ndarray:
        return rise > _LARGE_GAIN
