"""What kind of maximum a point is, judged by probing the likelihood around it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.numerics import EPS
from pymc_occam.optimize.bfgs import NO_RIDGE, AscentSettings
from pymc_occam.optimize.curvature import conditional_errors, error_inflation
from pymc_occam.optimize.maximise import Maxima, maximise
from pymc_occam.optimize.objective import Objective
from pymc_occam.optimize.rounding import NOISE_MARGIN, rounding_error

# A fall of fewer nats than this, beyond the rounding error, is none.
_LEVEL = 1e-8
# The step across a bound, as a share of the start's distance from it.
_BEYOND = 1e-6
# A coordinate is at a bound if no more than this share of its distance from it is left.
_AT_THE_BOUND = 1e-6
# A fall, in nats, over a long way towards infinity, that is none.
_LEVEL_FAR = 1e-6
# The probes of the curvature, in standard errors: the usual one, and one for a curved valley.
_PROBE, _SHORT_PROBE = 1e-3, 1e-5
_LONG_PROBE = 0.1
# A probe is made long enough to fall by so many times the rounding error.
_SIGNAL_TO_NOISE = 1e3
# Falls, over what the curvature implies. One below the first is flat. One above the second is a
# wall, or above the third a corner, which passes for a parabola only at one scale.
_FLAT, _WALL, _CORNER = 0.1, 2e5, 3.0
# A misfit of the fall above this would put a standard error out by a tenth.
_MOST_MISFIT = 0.2
# A folded coordinate with such a standard error would pass back through its bound in one probe.
# Above the second number, which is a factor of 400 on a ray, it may be on a ridge.
_FOLDS_BACK, _VAGUE_FOLD = 100.0, 3.0
# Infinity is looked for at the first number times the way that was come, and the second further.
_ONWARD, _FURTHER = 3.0, 10.0
# A coordinate whose standard error is below this share of the way it came is well determined.
_DETERMINED = 0.3
# Where the curvature has failed its check, so mild an inflation may already hide a ridge.
_MILDLY_COLLINEAR = 2.0
# A profile is taken at least this share of a standard error away, or of the way that was come.
_LEAST_REACH = 0.1
# A move of fewer standard errors than this is within an ascent's tolerance.
_STILL = 1e-4
# A coordinate is collinear with others if they multiply its standard error by more than the first
# number. Below the second, the curvature is known well enough to prove full rank.
COLLINEAR, _WELL_CONDITIONED = 10.0, 100.0
# Once redundant coordinates are held, no direction needs damping.
POLISHING = AscentSettings(ridge=NO_RIDGE)


class Diagnosis(NamedTuple):
    """Masks over all coordinates.

    Attributes
    ----------
    theta_hat
        The point with each coordinate of `on_bound` exactly on its bound.
    on_bound
        A bound is as good as the estimate.
    diverging
        The likelihood never falls as the coordinate goes to infinity.
    kinked
        The likelihood has a corner or a flat top here.
    noise
        The rounding error of the log-likelihood.
    non_quadratic
        The maximum is smooth, but the curvature that was measured does not describe it well.
    """

    theta_hat: np.ndarray
    on_bound: np.ndarray
    diverging: np.ndarray
    kinked: np.ndarray
    noise: float
    non_quadratic: bool = False


def diagnose(
    likelihood: Likelihood, objective: Objective, basis: np.ndarray, constrained: bool
) -> Diagnosis:
    """Probe the maximum `objective.pinned`, whose curvature is `basis`."""
    theta, free, space = objective.pinned[0], objective.free, likelihood.space
    u = objective.to_free(theta[None])[0]

    def height(points: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return objective.value(points, np.zeros(len(points), dtype=int))

    top = height(u[None])[0]
    smooth = likelihood.hints.smooth and not constrained
    noise = float(rounding_error(likelihood, theta[None], smooth)[0])
    theta_hat, on_bound = _bounds(likelihood, objective, top - _LEVEL - noise)

    odd, non_quadratic = np.zeros(space.size, dtype=bool), False
    if not constrained:
        falls = _falls(height, u, top, basis, noise, _PROBE)
        steepest = _WALL if likelihood.hints.smooth else _CORNER
        odd[free] = ~((falls.min(axis=0) > _FLAT) & (falls.max(axis=0) < steepest))
        odd[free] |= objective.transform.folded & (np.linalg.norm(basis, axis=1) > _FOLDS_BACK)
        regular = ~(odd | on_bound)[free]
        if not _is_parabola(falls[:, regular]):
            # A curved valley is a parabola only very near its top.
            falls = _falls(height, u, top, basis, noise, _SHORT_PROBE)
            non_quadratic = not _is_parabola(falls[:, regular])
        if likelihood.hints.black_box:
            # It may hide a corner, from which the likelihood falls ever less than a parabola does.
            falls = _falls(height, u, top, basis, noise, _LONG_PROBE)[:, regular]
            non_quadratic |= bool((falls < _FLAT).any())
    odd &= ~on_bound
    if smooth and (odd.any() or not non_quadratic):
        return Diagnosis(theta_hat, on_bound, odd, np.zeros_like(odd), noise, non_quadratic)

    # Where the curvature means nothing, as at a kink, look along the way that was come.
    travelled = u - objective.to_free(space.start[None])[0]
    far = _ONWARD * travelled + _FURTHER * np.sign(travelled)
    reached = height(u + np.vstack([np.diag(far), _ONWARD * travelled])) > top - _LEVEL_FAR
    diverging = np.zeros_like(odd)
    diverging[free] = (reached[:-1] | (reached[-1] & (np.abs(travelled) > 1))) & (travelled != 0)
    diverging &= ~on_bound & ~(np.isfinite(space.lower) & np.isfinite(space.upper))
    return Diagnosis(theta_hat, on_bound, diverging, odd & ~diverging, noise, non_quadratic)


def _bounds(
    likelihood: Likelihood, objective: Objective, floor: float
) -> tuple[np.ndarray, np.ndarray]:
    theta = objective.pinned[0]
    lower, upper = likelihood.space.lower, likelihood.space.upper
    nearest = np.where(theta - lower <= upper - theta, lower, upper)
    bounded = np.flatnonzero(np.isfinite(nearest) & likelihood.space.continuous)
    if likelihood.hints.black_box:
        # A solver is slow at absurd values, so those are tried only if the way there is level.
        halfway = theta + np.diag(np.where(np.isfinite(nearest), nearest - theta, 0.0))[bounded] / 2
        bounded = bounded[likelihood.log_likelihood(halfway) >= floor - 1]
    points = np.tile(theta, (len(bounded), 1))
    points[np.arange(len(bounded)), bounded] += (1 - _AT_THE_BOUND) * (nearest - theta)[bounded]
    on_bound = np.isin(np.arange(len(theta)), bounded[likelihood.log_likelihood(points) >= floor])
    # A redundant coordinate is level everywhere: it is on a bound only if it was driven there.
    driven = np.abs(theta - nearest) < _AT_THE_BOUND * np.abs(likelihood.space.start - nearest)
    on_bound &= objective.free | driven
    # A variance is zero in any units, however far from its start the data's scale has taken it.
    driven[list(likelihood.space.variances)] = True
    theta_hat = np.where(on_bound & driven, nearest, theta)
    level = likelihood.log_likelihood(theta_hat[None])[0] >= floor
    return theta_hat if level else theta, on_bound


def held_by_prior(likelihood: Likelihood, found: Diagnosis) -> np.ndarray:
    """Mask of the coordinates on a bound that a wider prior would free: all is valid beyond it."""
    space, theta = likelihood.space, found.theta_hat
    held = found.on_bound & ~space.joint
    if (index := np.flatnonzero(held)).size:
        below = (theta - space.lower <= space.upper - theta)[index]
        bound = np.where(below, space.lower[index], space.upper[index])
        points = np.tile(theta, (len(index), 1))
        beyond = _BEYOND * np.where(below, -1, 1) * np.abs(space.start[index] - bound)
        points[np.arange(len(index)), index] = bound + beyond
        held[index] = np.isfinite(likelihood.log_likelihood(points))
    return held


def _is_parabola(falls: np.ndarray) -> bool:
    return bool(np.all(np.abs(falls.mean(axis=0) - 1) < _MOST_MISFIT))


def _falls(
    height: Callable[[np.ndarray], np.ndarray],
    u: np.ndarray,
    top: float,
    basis: np.ndarray,
    noise: float,
    least: float,
) -> np.ndarray:
    """The fall on each side along each coordinate's profile, over what the curvature implies."""
    reach = np.clip(np.sqrt(_SIGNAL_TO_NOISE * (noise + EPS / 2 * abs(top))), least, 1.0)
    profiles = basis @ basis.T / np.linalg.norm(basis, axis=1)[:, None]
    falls = top - np.stack([height(u + side * reach * profiles) for side in (1, -1)])
    return falls / (reach**2 / 2)


def objective_at(likelihood: Likelihood, theta: np.ndarray, free: np.ndarray) -> Objective:
    return Objective(likelihood, theta[None], free, likelihood.observed.counts[None])


def is_regular(best: Maxima, diagnosis: Diagnosis) -> bool:
    """An interior, well-conditioned maximum proves that every parameter is identified."""
    flagged = diagnosis.on_bound | diagnosis.diverging | diagnosis.kinked
    if flagged.any() or best.constrained[0] or not best.converged[0]:
        return False
    return bool(error_inflation(best.basis[0]).max() < _WELL_CONDITIONED)


def profile_ridge(
    likelihood: Likelihood, best: Maxima, free: np.ndarray, found: Diagnosis
) -> Diagnosis:
    """Tell a narrow maximum from a curved ridge to infinity, by the profile likelihood."""
    basis, objective = best.basis[0], objective_at(likelihood, best.theta[0], free)
    flagged = (found.diverging | found.kinked).any()
    # A concave likelihood has straight ridges, which only a folded coordinate can bend.
    straight = (likelihood.hints.unimodal or found.on_bound.any()) and not found.non_quadratic
    if straight or best.constrained[0] or not free.any() or flagged:
        return found
    u, errors = objective.to_free(best.theta)[0], np.linalg.norm(basis, axis=1)
    travelled = u - objective.to_free(likelihood.space.start[None])[0]
    # A curvature that has failed its check cannot rule a ridge out.
    suspect = error_inflation(basis) > (_MILDLY_COLLINEAR if found.non_quadratic else COLLINEAR)
    suspect |= objective.transform.folded & (errors > _VAGUE_FOLD)
    suspect &= ~found.on_bound[free]
    suspect &= ~np.isfinite(objective.transform.upper - objective.transform.lower)
    relative_error = np.where(suspect, errors / (np.abs(travelled) + np.finfo(float).tiny), 0.0)
    if relative_error.max() <= (0.0 if found.non_quadratic else _DETERMINED):
        return found
    index = np.argmax(relative_error)
    error, way = errors[index], abs(travelled[index])
    reaches = [max(min(error, way), _LEAST_REACH * max(error, way))]
    if found.non_quadratic and way > conditional_errors(basis)[index]:
        # The basis then points the way only for a short distance.
        reaches.append(_LEAST_REACH * way)
    ahead = u + np.sign(travelled[index]) * np.outer(reaches, basis @ basis[index]) / error**2
    held = free & (np.cumsum(free) - 1 != index)
    points = np.vstack([ahead, np.where(held[free], u, ahead)])
    starts = objective.to_box(points, np.zeros(len(points), dtype=int))
    profile = maximise(likelihood, starts, likelihood.counts(), free=held, settings=POLISHING)
    if profile.value.max() < best.value[0] - _LEVEL_FAR - NOISE_MARGIN * found.noise:
        return found
    diverging = np.zeros_like(free)
    # Coordinates that merely correlate with the ridge have hardly moved along it.
    moved = np.abs(objective.to_free(profile.theta[[np.argmax(profile.value)]])[0] - u)
    diverging[free] = suspect & (moved > _STILL * errors)
    return found._replace(diverging=diverging)
