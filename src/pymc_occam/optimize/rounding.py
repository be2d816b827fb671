"""Measures the rounding error of a log-likelihood, which an ascent may climb as if it were real."""

import numpy as np

from pymc_occam.core.differentiable import DataSets
from pymc_occam.core.likelihood import Likelihood

# The highest of many rounding errors may be so many times a typical one.
NOISE_MARGIN = 10
# Relative moves: of a few rounding errors, and one that crosses the steps of ``1 - cdf``.
_LAST_DIGITS, _LONGER_MOVE = 1e-15, 1e-4
# Noise is read from differences of this order, whose standard deviation is `_GAIN` times its own.
_ORDER, _GAIN = 6, np.sqrt(924)


def rounding_error(
    likelihood: Likelihood, theta: np.ndarray, between_ulps: bool, sets: DataSets | None = None
) -> np.ndarray:
    """For each point, the noise that the likelihood states; or if it states none, the measured."""
    if likelihood.hints.noise:
        return np.full(len(theta), likelihood.hints.noise)
    return measured_rounding(likelihood, theta, between_ulps, sets)


def measured_rounding(
    likelihood: Likelihood, theta: np.ndarray, between_ulps: bool, sets: DataSets | None = None
) -> np.ndarray:
    """For each point, how far the value jumps when the coordinates move in their last digits.

    A quantity such as ``1 - cdf`` changes only in rare, large steps. With `between_ulps`, which
    needs a smooth likelihood, those are found too, by differencing away the trend of a longer move.
    `sets` has a data set for each point, in place of the observed one.
    """
    space, sets = likelihood.space, DataSets(likelihood.counts()) if sets is None else sets
    pattern = np.sin(np.outer(np.arange(4), np.arange(1, space.size + 1))) * space.continuous
    if not likelihood.hints.smooth:
        # A change point or a period may be best at a true jump.
        pattern[:, [*space.breakpoints, *space.locations]] = 0.0
    values = _values(likelihood, sets, theta[:, None] * (1 + _LAST_DIGITS * pattern))
    with np.errstate(invalid="ignore"):
        jumps = [np.abs(values[:, 1:] - values[:, :1])]
        if between_ulps and np.isfinite(space.lower).any():
            room = np.where(np.isfinite(space.lower), theta - space.lower, 0.0) * space.continuous
            # So long a move in a frequency would be no small one.
            room[:, list(space.locations)] = 0.0
            steps = _LONGER_MOVE * np.arange(_ORDER + 2)[:, None] * (0.5 + np.abs(pattern[1]) / 2)
            values = _values(likelihood, sets, theta[:, None] - steps * room[:, None])
            # The trend may be so steep that its own last digits are what is left.
            floor = _LONGER_MOVE * np.ptp(values, axis=1, keepdims=True)
            rough = np.abs(np.diff(values, _ORDER)) / _GAIN
            jumps.append(np.where(rough > floor, rough, 0.0))
    return np.nan_to_num(np.hstack(jumps), posinf=0.0).max(axis=1)


def _values(likelihood: Likelihood, sets: DataSets, points: np.ndarray) -> np.ndarray:
    flat = points.reshape(len(points) * points.shape[1], -1 if points.size else 0)
    each = sets.repeated(points.shape[1])
    return likelihood.value(flat, each.weights, each.data).reshape(points.shape[:2])
