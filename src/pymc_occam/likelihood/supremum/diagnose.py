"""What kind of maximum a point is, judged by probing the likelihood around it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_occam.likelihood.local.objective import Objective
from pymc_occam.likelihood.supremum.rounding import rounding_error

_LEVEL = 1e-8


@dataclass(frozen=True)
class Diagnosis:
    """Masks over all coordinates.

    Attributes
    ----------
    snapped
        The point with each coordinate of `on_bound` exactly on its bound.
    on_bound
        A bound is as good as the estimate.
    runaway
        The likelihood never falls as the coordinate goes to infinity.
    kinked
        The likelihood has a corner or a flat top here.
    noise
        The rounding error of the log-likelihood.
    vague
        The maximum is smooth, but the curvature that was measured does not describe it well.
    """

    snapped: np.ndarray
    on_bound: np.ndarray
    runaway: np.ndarray
    kinked: np.ndarray
    noise: float
    vague: bool = False


def diagnose(objective: Objective, basis: np.ndarray, walled: bool) -> Diagnosis:
    """Probe the maximum `objective.pinned`, whose curvature is `basis`."""
    theta, free, space = objective.pinned[0], objective.free, objective.likelihood.space
    u = objective.to_free(theta[None])[0]

    def height(points: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return objective.value(points, np.zeros(len(points), dtype=int))

    top = height(u[None])[0]
    likelihood = objective.likelihood
    noise = float(rounding_error(likelihood, theta[None], likelihood.smooth and not walled)[0])
    snapped, on_bound = _bounds(objective, top - _LEVEL - noise)

    odd, vague = np.zeros(space.size, dtype=bool), False
    if not walled:
        falls = _falls(height, u, top, basis, noise, 1e-3)
        # A corner passes for a parabola only at one scale, so the limit there is much tighter.
        steepest = 2e5 if likelihood.smooth else 3.0
        odd[free] = ~((falls.min(axis=0) > 0.1) & (falls.max(axis=0) < steepest))
        # A step that long would fold back through the bound and return to the same height.
        odd[free] |= objective.chart.folded & (np.linalg.norm(basis, axis=1) > 100)
        regular = ~(odd | on_bound)[free]
        if not _is_parabola(falls[:, regular]):
            # A curved valley is a parabola only very near its top.
            vague = not _is_parabola(_falls(height, u, top, basis, noise, 1e-5)[:, regular])
    odd &= ~on_bound
    if likelihood.smooth and not walled:
        return Diagnosis(snapped, on_bound, odd, np.zeros_like(odd), noise, vague)

    # The curvature means nothing at a kink or a wall, so look along the way that was come.
    travelled = u - objective.to_free(space.start[None])[0]
    far = 3 * travelled + 10 * np.sign(travelled)
    reached = height(u + np.vstack([np.diag(far), 3 * travelled])) > top - 1e-6
    runaway = np.zeros_like(odd)
    runaway[free] = (reached[:-1] | (reached[-1] & (np.abs(travelled) > 1))) & (travelled != 0)
    runaway &= ~on_bound & ~(np.isfinite(space.lower) & np.isfinite(space.upper))
    return Diagnosis(snapped, on_bound, runaway, odd & ~runaway, noise, vague)


def _bounds(objective: Objective, floor: float) -> tuple[np.ndarray, np.ndarray]:
    likelihood, theta = objective.likelihood, objective.pinned[0]
    lower, upper = likelihood.space.lower, likelihood.space.upper
    nearest = np.where(theta - lower <= upper - theta, lower, upper)
    bounded = np.flatnonzero(np.isfinite(nearest) & likelihood.space.continuous)
    points = np.tile(theta, (len(bounded), 1))
    points[np.arange(len(bounded)), bounded] += (1 - 1e-6) * (nearest - theta)[bounded]
    on_bound = np.isin(np.arange(len(theta)), bounded[likelihood.log_likelihood(points) >= floor])
    # A redundant coordinate is level everywhere: it is on a bound only if it was driven there.
    driven = np.abs(theta - nearest) < 1e-6 * np.abs(likelihood.space.start - nearest)
    on_bound &= objective.free | driven
    snapped = np.where(on_bound & driven, nearest, theta)
    return (snapped if likelihood.log_likelihood(snapped[None])[0] >= floor else theta), on_bound


def _is_parabola(falls: np.ndarray) -> bool:
    return bool(np.all(np.abs(falls.mean(axis=0) - 1) < 0.2))


def _falls(
    height: Callable[[np.ndarray], np.ndarray],
    u: np.ndarray,
    top: float,
    basis: np.ndarray,
    noise: float,
    least: float,
) -> np.ndarray:
    """The fall on each side along each coordinate's profile, over what the curvature implies."""
    reach = np.clip(np.sqrt(1e3 * (noise + 1e-16 * abs(top))), least, 1.0)
    profiles = basis @ basis.T / np.linalg.norm(basis, axis=1)[:, None]
    falls = top - np.stack([height(u + side * reach * profiles) for side in (1, -1)])
    return falls / (reach**2 / 2)
