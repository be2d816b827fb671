"""Stretches the box over all of space, where Gaussian shapes fit best."""

import numpy as np
from scipy.special import ndtr, ndtri

from pymc_occam.likelihood.space import ParameterSpace


class Warp:
    """The map from z to the box: a probit on an interval, a logarithm on a ray."""

    def __init__(self, space: ParameterSpace) -> None:
        has_lower, has_upper = np.isfinite(space.lower), np.isfinite(space.upper)
        self.bounded = has_lower | has_upper
        self.interval, self.ray = has_lower & has_upper, has_lower ^ has_upper
        self._base = np.where(has_lower, space.lower, np.where(has_upper, space.upper, 0.0))
        self._span = np.where(self.ray & has_upper, -1.0, 1.0)
        self._span[self.interval] = (space.upper - space.lower)[self.interval]
        self.widths = np.where(self.interval, self._span, 0.0)
        # Far along a ray nothing changes any more, but arithmetic and samplers fail.
        self._reach = self.from_box(space.start)[self.ray] + np.array([[-26], [26]])

    def to_box(self, z: np.ndarray) -> np.ndarray:
        if self.interval.all():
            return self._base + self._span * ndtr(np.clip(z, -8, 8))
        shares = z.copy()
        shares[..., self.interval] = ndtr(np.clip(z[..., self.interval], -8, 8))
        shares[..., self.ray] = np.exp(np.clip(z[..., self.ray], *self._reach))
        return self._base + self._span * shares

    def from_box(self, theta: np.ndarray) -> np.ndarray:
        z = (theta - self._base) / self._span
        z[..., self.interval] = ndtri(np.clip(z[..., self.interval], 1e-15, 1 - 1e-15))
        z[..., self.ray] = np.log(np.maximum(z[..., self.ray], 1e-80))
        return z

    def slope(self, z: np.ndarray) -> np.ndarray:
        """The derivative of `to_box`, which is flat where that is clipped."""
        slope, inner, outer = np.ones(z.shape), z[..., self.interval], z[..., self.ray]
        within = np.clip(outer, *self._reach)
        slope[..., self.interval] = np.exp(-(inner**2) / 2) / np.sqrt(2 * np.pi) * (abs(inner) < 8)
        slope[..., self.ray] = np.exp(within) * (within == outer)
        return self._span * slope

    def inside(self, z: np.ndarray) -> np.ndarray:
        """Points of the box at which to start an ascent: on a face, it might stop falsely."""
        return self.to_box(np.where(self.interval, np.clip(z, -3.5, 3.5), z))
