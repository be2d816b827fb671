"""Measures the rounding error of a log-likelihood, which an ascent would gladly climb."""

import numpy as np

from pymc_occam.likelihood.protocol import Likelihood

_ORDER = 6
# The standard deviation of a sixth difference of independent errors.
_GAIN = np.sqrt(924)


def rounding_error(likelihood: Likelihood, theta: np.ndarray, between_ulps: bool) -> np.ndarray:
    """For each point, how far the value jumps when the coordinates move in their last digits.

    A quantity such as ``1 - cdf`` changes only in rare, large steps. With `between_ulps`, which
    needs a smooth likelihood, those are found too, by differencing away the trend of a longer move.
    """
    space = likelihood.space
    pattern = np.sin(np.outer(np.arange(4), np.arange(1, space.size + 1))) * space.continuous
    values = _values(likelihood, theta[:, None] * (1 + 1e-15 * pattern))
    with np.errstate(invalid="ignore"):
        jumps = [np.abs(values[:, 1:] - values[:, :1])]
        if between_ulps and np.isfinite(space.lower).any():
            room = np.where(np.isfinite(space.lower), theta - space.lower, 0.0) * space.continuous
            steps = 1e-4 * np.arange(_ORDER + 2)[:, None] * (0.5 + np.abs(pattern[1]) / 2)
            values = _values(likelihood, theta[:, None] - steps * room[:, None])
            # The trend may be so steep that its own last digits are what is left.
            floor = 1e-4 * np.ptp(values, axis=1, keepdims=True)
            rough = np.abs(np.diff(values, _ORDER)) / _GAIN
            jumps.append(np.where(rough > floor, rough, 0.0))
    return np.nan_to_num(np.hstack(jumps), posinf=0.0).max(axis=1)


def _values(likelihood: Likelihood, points: np.ndarray) -> np.ndarray:
    flat = points.reshape(len(points) * points.shape[1], -1 if points.size else 0)
    return likelihood.log_likelihood(flat).reshape(points.shape[:2])
