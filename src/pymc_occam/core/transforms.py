"""Folds the real line onto each side of a box.

Under a logit or a logarithm a bound lies at infinity, where slopes vanish: a maximum there is
never reached and a false one is never left. Under sin² and sinh² a maximum on a bound is an
ordinary smooth maximum, and a false one is a saddle that the curvature shows.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from pymc_occam.core.space import ParameterSpace

_TINY = 1e-150


class FoldingTransform:
    """The map from free coordinates `u` to the box, one coordinate at a time."""

    def __init__(self, lower: np.ndarray, upper: np.ndarray) -> None:
        has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)
        self.lower, self.upper = lower, upper
        self.folded = has_lower | has_upper
        self.interval = np.flatnonzero(has_lower & has_upper)
        self.ray = np.flatnonzero(has_lower ^ has_upper)
        from_upper = has_upper & (~has_lower | (np.abs(upper) < np.abs(lower)))
        self._base = np.where(from_upper, upper, lower)
        self._span = np.where(from_upper, -1.0, 1.0)
        self._span[self.interval] *= (upper - lower)[self.interval]
        # Measuring from the point nearest zero keeps full precision inside very wide bounds.
        self._anchor = np.clip(0.0, lower, upper)
        self._phase = self._angle(self._anchor[None])[0]
        self._inside = (
            np.where(lower == 0, _TINY, np.nextafter(lower, upper)),
            np.where(upper == 0, -_TINY, np.nextafter(upper, lower)),
        )

    def to_box(self, u: np.ndarray) -> np.ndarray:
        if not self.folded.any():
            return u
        theta = u.copy()
        for index, wave in ((self.interval, np.sin), (self.ray, np.sinh)):
            if index.size:
                part = u[:, index]
                with np.errstate(over="ignore"):
                    rise = wave(part) * wave(part + 2 * self._phase[index])
                theta[:, index] = self._anchor[index] + self._span[index] * rise
        return theta.clip(*self._inside)

    def slope(self, u: np.ndarray) -> np.ndarray:
        """The first derivative of `to_box`."""
        return self._derivative(u, np.sin, np.sinh, straight=1.0)

    def bend(self, u: np.ndarray) -> np.ndarray:
        """The second derivative of `to_box`."""
        return 2 * self._derivative(u, np.cos, np.cosh, straight=0.0)

    def orientation(self, u: np.ndarray) -> np.ndarray:
        """-1 where `u` runs against the branch that `from_box` returns, and 1 elsewhere."""
        return np.where(self.folded & (self.slope(u) * self._span < 0), -1.0, 1.0)

    def from_box(self, theta: np.ndarray) -> np.ndarray:
        u = np.where(self.folded, self._angle(theta) - self._phase, theta)
        if self._phase.any():
            # The subtraction loses what lies near the anchor; a step of Newton's restores it.
            with np.errstate(all="ignore"):
                lost = (theta - self.to_box(u)) / self.slope(u)
            u = u + np.where(np.abs(lost) < 1e-12, lost, 0.0)
        return u

    def _derivative(
        self, u: np.ndarray, on_interval: np.ufunc, on_ray: np.ufunc, straight: float
    ) -> np.ndarray:
        result = np.full_like(u, straight)
        for index, wave in ((self.interval, on_interval), (self.ray, on_ray)):
            if index.size:
                result[:, index] = self._span[index] * wave(2 * (u[:, index] + self._phase[index]))
        return result

    def _angle(self, theta: np.ndarray) -> np.ndarray:
        angle = np.zeros_like(theta)
        for index, inverse, most in ((self.interval, np.arcsin, 1), (self.ray, np.arcsinh, None)):
            share = (theta[:, index] - self._base[index]) / self._span[index]
            angle[:, index] = inverse(np.sqrt(np.clip(share, 0, most)))
        return angle


class UnconstrainingTransform:
    """The map from z to the box: a probit on an interval, a logarithm on a ray.

    A ray ends at `reach` on either side of the start.
    """

    def __init__(self, space: ParameterSpace, reach: float = 26.0) -> None:
        has_lower, has_upper = np.isfinite(space.lower), np.isfinite(space.upper)
        self.bounded = has_lower | has_upper
        self.interval, self.ray = has_lower & has_upper, has_lower ^ has_upper
        self._base = np.where(has_lower, space.lower, np.where(has_upper, space.upper, 0.0))
        self._span = np.where(self.ray & has_upper, -1.0, 1.0)
        self._span[self.interval] = (space.upper - space.lower)[self.interval]
        # Far along a ray nothing changes any more, but arithmetic and samplers fail.
        self._reach = self.from_box(space.start)[self.ray] + np.array([[-reach], [reach]])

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

    def log_jacobian(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-determinant of `to_box`, and its gradient."""
        gradient = np.where(self.interval, -z, 1.0 * self.ray)
        return np.log(np.abs(self.slope(z))).sum(axis=-1), gradient

    def inside(self, z: np.ndarray) -> np.ndarray:
        """Points of the box at which to start an ascent: on a face, it might stop falsely."""
        return self.to_box(np.where(self.interval, np.clip(z, -3.5, 3.5), z))


def spread_over_box(space: ParameterSpace, count: int) -> np.ndarray:
    """Fixed points that reach far from the start, and near to every face."""
    transform = UnconstrainingTransform(space)
    z = 3 * np.random.default_rng(0).standard_normal((count, space.size))
    return transform.inside(z + transform.from_box(space.start))
