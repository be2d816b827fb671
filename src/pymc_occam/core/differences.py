"""Derivatives by finite differences, of functions that take a batch of points."""

from collections.abc import Callable

import numpy as np

from pymc_occam.core.numerics import EPS
from pymc_occam.core.space import ParameterSpace

type Batched = Callable[[np.ndarray], np.ndarray]

# The relative steps at which truncation and rounding errors are about equal.
RELATIVE_STEP, FORWARD_STEP = EPS ** (1 / 3), 1e-7
# A step of so many rounding errors of its origin keeps five digits.
_LEAST_ULPS = 1e5


def difference_step(x: np.ndarray, unit: np.ndarray, least: np.ndarray | float) -> np.ndarray:
    """The step from `x` for a finite difference, in multiples of `unit`, elementwise.

    It is `least`, or longer if so short a step would be lost in the rounding of `x`.
    """
    with np.errstate(all="ignore"):
        return np.fmax(least, _LEAST_ULPS * EPS * np.abs(x / unit))


def central_differences(function: Batched, x: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The derivative at `x` along each row of `steps`, per whole step."""
    with np.errstate(invalid="ignore"):
        return (function(x + steps) - function(x - steps).astype(float)) / 2


def forward_jacobian(
    function: Batched, theta: np.ndarray, space: ParameterSpace
) -> tuple[np.ndarray, np.ndarray]:
    """The values (points, m) and their slopes (points, p, m), by steps into the box."""
    count, size = theta.shape
    below, above, magnitude = theta - space.lower, space.upper - theta, np.abs(theta)
    unit = np.clip(np.minimum(below, above), 1e-3 * (1e-2 + magnitude), 1 + magnitude)
    moved = theta + FORWARD_STEP * np.where(below < above, unit, -unit)
    points = np.repeat(theta[:, None, :], size + 1, axis=1)
    points[:, np.arange(1, size + 1), np.arange(size)] = moved
    values = function(points.reshape(-1, size)).reshape(count, size + 1, -1)
    return values[:, 0], _slopes(values[:, 1:] - values[:, :1], moved - theta)


def central_jacobian(function: Batched, theta: np.ndarray, space: ParameterSpace) -> np.ndarray:
    """The slopes (points, p, m) to twice the digits. The steps stay in the box."""
    room = np.minimum(theta - space.lower, space.upper - theta)
    least = RELATIVE_STEP * np.minimum(np.maximum(np.abs(theta), 1e-3), room)
    steps = difference_step(theta, np.ones(1), least)[:, :, None] * np.diag(space.continuous)
    ends = (np.clip(theta[:, None] + x, space.lower, space.upper) for x in (steps, -steps))
    ahead, behind = (x.reshape(-1, space.size) for x in ends)
    rises = (function(ahead) - function(behind)).reshape(*theta.shape, -1)
    return _slopes(rises, (ahead - behind).sum(axis=1).reshape(theta.shape))


def generic_direction(size: int) -> np.ndarray:
    """A fixed direction that is parallel to no axis, and to no constraint of a model."""
    return np.sin(np.arange(1, size + 1))


def _slopes(rises: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Zero where a step has no length, or meets an invalid point."""
    with np.errstate(all="ignore"):
        slopes = rises / lengths[:, :, None]
    slopes[~np.isfinite(slopes)] = 0
    return slopes
