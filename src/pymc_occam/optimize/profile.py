"""Profile-likelihood intervals, for all ends of all elements in one batch.

The maximum of the log-likelihood less a quadratic penalty on one element lies exactly on that
element's profile, and the penalty's pull there is the profile's slope. So any function of the
parameters is profiled as a coordinate is, and Newton's method finds where the profile has fallen
by the chi-squared quantile.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import ndtri

from pymc_occam.core.differences import central_differences, central_jacobian
from pymc_occam.core.likelihood import Likelihood, Penalised
from pymc_occam.core.numerics import IN_MEMORY, chunks
from pymc_occam.core.observed import Data
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.maximise import maximise
from pymc_occam.optimize.optimum import Optimum
from pymc_occam.optimize.refit import Refitter
from pymc_occam.optimize.status import Status
from pymc_occam.runtime import Runner

_CLIMB = AscentSettings(tolerance=1e-8, passes=150)
# The penalty's curvature over that of a parabola which falls to the cutoff in the distance left.
_STIFFNESS = 10.0
# An end is found when the root of the deviance is this near its quantile; one Newton step follows.
_NEAR, _MOST_ROUNDS = 2e-3, 80
# A trial is at most so many times as far from the estimate as the last.
_GROWTH = 4.0
# An element that has gone so many of its first scales is free to go on; one that yields by less
# than this share of the way to its target is at a bound.
_OPEN, _HELD = 1e6, 1e-5
# A bracket this narrow holds a jump of the profile past its cutoff.
_CLOSED = 1e-10
# Up to so many parameters the curvature is measured afresh. Beyond, it is the fit's, with slopes
# over this many standard errors.
_FEW, _SHORT_STEP = 12, 1e-3
# The elements that one evaluation of all the ends may touch.
_MOST_WORK = 2e9
# The points at which derived elements are probed; and the most steps in a search for a scale.
_PROBES, _MOST_STEPS = 128, 30


@dataclass(frozen=True)
class _Quantities:
    """The squares of elements of the named variables, measured in `scales` from `centres`."""

    likelihood: Likelihood
    names: tuple[str, ...]
    chosen: np.ndarray
    centres: np.ndarray | float = 0.0
    scales: np.ndarray | float = 1.0
    has_gradient: bool = True

    def values(self, theta: np.ndarray) -> np.ndarray:
        parts = self.likelihood.natural(theta, self.names).values()
        flat = np.hstack([x.reshape(len(theta), -1) for x in parts])
        return (flat[:, self.chosen] - self.centres) / self.scales

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        return self.values(theta) ** 2

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """By differences, which cost little beside the likelihood's terms."""
        values = self.values(theta)
        slopes = central_jacobian(self.values, theta, self.likelihood.space)
        return values**2, np.matvec(slopes, 2 * weights * values)


def profile_intervals(
    optimum: Optimum,
    names: tuple[str, ...],
    chosen: np.ndarray,
    errors: np.ndarray,
    prob: float,
    runner: Runner,
) -> np.ndarray:
    """The lower and upper ends, (2, chosen), of some elements of the named variables.

    `errors` are their standard errors, where they have any. An end that was not found is NaN.
    """
    likelihood, size = optimum.likelihood, optimum.likelihood.space.size
    each = max(likelihood.width, size**2)
    if 2 * len(chosen) * each > _MOST_WORK:
        raise UnsupportedModelError(
            f"Profiles of {len(chosen):,} elements, each over {size:,} parameters, would take too "
            "long. Choose a few with `var_names`."
        )
    elements, quantile = _Quantities(likelihood, names, chosen), float(ndtri((1 + prob) / 2))
    origins = _origins(optimum, quantile)
    centres = elements.values(origins[:1])[0]
    scales, inside = _scales(optimum, elements, origins[0], errors)
    probes = origins[:1]
    if any(v.derived and v.name in names for v in likelihood.space.variables):
        _refuse_steps(elements)
        probes = np.vstack([probes, _within_cutoff(optimum, quantile)])
    values = elements.values(probes)
    # An element that is stationary at the estimate has a standard error of about zero.
    scales = np.fmax(scales, np.median(np.abs(values - centres), axis=0) / 10)

    def search(members: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """`members` counts through the lower ends and then the upper."""
        own, signed = np.tile(chosen, 2)[members], np.append(-scales, scales)[members]
        jobs = [(own[x], signed[x], starts[x]) for x in chunks(len(own), each, 4 * IN_MEMORY)]
        shared = (optimum, names, quantile, inside)
        return np.concatenate(runner.map(_ends, shared, jobs, description="Profiling"))

    signs, count = np.repeat([-1.0, 1.0], len(chosen)), 2 * len(chosen)
    found = search(np.tile(np.arange(count), len(origins)), np.repeat(origins, count, axis=0))
    ends = (signs * found.reshape(-1, count)).max(axis=0)
    # A probe beyond an end shows that the search stopped at a local extreme of the element.
    outward = np.fmax(signs * np.tile(values, 2), -np.inf)
    if (missed := np.flatnonzero(outward.max(axis=0) > ends + 0.01 * np.tile(scales, 2))).size:
        ends[missed] = signs[missed] * search(missed, probes[outward.argmax(axis=0)[missed]])
    if likelihood.space.choices:
        edges = elements.values(_plateau_edges(likelihood, origins))
        ends = np.maximum(ends, np.fmax.reduce(signs * np.tile(edges, 2)))
    return (signs * ends).reshape(2, -1)


def finite_estimate(optimum: Optimum) -> np.ndarray:
    """The estimate, with infinite coordinates brought as far back as costs under half a nat."""
    likelihood, theta, diverging = optimum.likelihood, optimum.theta, optimum.diagnosis.diverging
    if not diverging.any():
        return theta
    start, shares = likelihood.space.start, np.geomspace(1, 1e-18, 120)[:, None]
    points = np.where(diverging, start + shares * (theta - start), theta)
    points[0] = theta
    return nearly_as_likely(likelihood, points, 0.5)[-1]


def nearly_as_likely(likelihood: Likelihood, points: np.ndarray, nats: float) -> np.ndarray:
    """The first point, and the others that meet the constraints and lie within `nats` of it."""
    heights = likelihood.log_likelihood(points)
    kept = (heights > heights[0] - nats) & likelihood.is_feasible(points)
    return np.vstack([points[0], points[1:][kept[1:]]])


def _scales(
    optimum: Optimum, elements: _Quantities, origin: np.ndarray, errors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each element's standard error or a stand-in; and a point about that far from any bound."""
    if (errors > 0).all() and optimum.status != Status.BOUNDARY:
        return errors, origin
    moved = _along_axes(optimum, origin)
    inside = origin + (moved - origin).sum(axis=0) * optimum.diagnosis.on_bound
    centres, there, *others = elements.values(np.vstack([origin, inside, moved]))
    spans = np.fmax.reduce(np.abs(others - centres))
    # Curvature says nothing of an element that a bound holds.
    regular = (errors > 0) & (np.abs(there - centres) < spans / 2)
    rough = np.where((spans > 0) & (spans < np.inf), spans, 0.1 * np.maximum(np.abs(centres), 1))
    return np.where(regular, errors, rough), inside


def _along_axes(optimum: Optimum, origin: np.ndarray) -> np.ndarray:
    """Each coordinate moved alone, each way, until the likelihood falls by about half a nat."""
    likelihood, space = optimum.likelihood, optimum.likelihood.space
    sizes = np.abs(origin - space.start * optimum.diagnosis.on_bound)
    first = np.diag(0.1 * np.where(sizes, sizes, 1.0) * space.continuous)
    first, floor = np.vstack([first, -first]), likelihood.log_likelihood(origin[None]) - 0.5

    def moved(steps: np.ndarray) -> np.ndarray:
        return np.clip(origin + steps, space.lower, space.upper)

    steps, i = first.copy(), np.flatnonzero((moved(first) != origin).any(axis=1))
    short = likelihood.log_likelihood(moved(first)) > floor
    for _ in range(_MOST_STEPS):
        if not i.size:
            break
        steps[i] *= np.where(short[i], 8.0, 1 / 8)[:, None]
        i = i[(likelihood.log_likelihood(moved(steps[i])) > floor) == short[i]]
    steps[short] /= 8
    steps[i] = first[i] * short[i, None]
    return moved(steps)


def _plateau_edges(likelihood: Likelihood, origins: np.ndarray) -> np.ndarray:
    """A change point is tried once between two rows, but is as likely anywhere between them.

    Each enumerated coordinate is moved outward, by bisection, until the likelihood changes.
    """
    space, pairs = likelihood.space, []
    for i, values in space.choices.items():
        limits = np.sort(np.append(values, [space.lower[i], space.upper[i]]))
        for point, way in (
            (origins[origins[:, i].argmin()], -1),
            (origins[origins[:, i].argmax()], 1),
        ):
            beyond = limits[np.isfinite(limits) & (way * (limits - point[i]) > 0)][::way]
            pairs.append([point, point.copy()])
            pairs[-1][1][i] = beyond[0] if beyond.size else point[i]
    near, far = np.swapaxes(pairs, 0, 1)
    heights = likelihood.log_likelihood(near)
    for _ in range(_MOST_STEPS):
        middle = (near + far) / 2
        level = (np.abs(likelihood.log_likelihood(middle) - heights) < 1e-9)[:, None]
        near, far = np.where(level, middle, near), np.where(level, far, middle)
    return near


def _within_cutoff(optimum: Optimum, quantile: float) -> np.ndarray:
    """Points about the estimate that the test would not reject, mostly near the limit."""
    likelihood, rng = optimum.likelihood, np.random.default_rng(0)
    if not optimum.has_curvature or not 0 < len(optimum.basis) <= _FEW:
        return optimum.theta[None]
    steps = rng.standard_normal((_PROBES, len(optimum.basis)))
    steps *= quantile * rng.uniform(0.6, 1.1, (_PROBES, 1)) / np.linalg.norm(steps, axis=1)[:, None]
    points = np.vstack([optimum.theta, optimum.displaced(steps)])
    return nearly_as_likely(likelihood, points, quantile**2 / 2)


def _refuse_steps(elements: _Quantities) -> None:
    """An element that changes only by jumps has no slope for a search to follow."""
    likelihood = elements.likelihood
    space = elements.likelihood.space
    rng = np.random.default_rng(0)
    points = space.generic_points(np.geomspace(0.1, 10, _PROBES), rng)
    points = np.where(space.continuous, points, space.start)
    nearby = points + 1e-7 * (np.roll(points, 1, axis=0) - points)
    for name in elements.names:
        here, there = (likelihood.natural(x, (name,))[name] for x in (points, nearby))
        if np.isfinite(here).all() and (here == there).all() and (here != here[0]).any():
            raise UnsupportedModelError(
                f"{name!r} changes only by jumps, so its profile cannot be followed. Take the "
                "interval of the quantity that it rounds or compares."
            )


def _origins(optimum: Optimum, quantile: float) -> np.ndarray:
    """The maximum, and any others within the cutoff. A mixture's would only mix up its labels."""
    likelihood, space = optimum.likelihood, optimum.likelihood.space
    broken = space.choices or space.breakpoints or space.locations
    first = finite_estimate(optimum)[None]
    if not broken and (likelihood.hints.mixture or likelihood.hints.noise):
        return first
    points = np.vstack([optimum.theta, Refitter.of(optimum, new_data=True).rivals])
    return np.vstack([first, nearly_as_likely(likelihood, points, quantile**2 / 2)[1:]])


@np.errstate(all="ignore")
def _ends(
    shared: tuple[Optimum, tuple[str, ...], float, np.ndarray],
    job: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> np.ndarray:
    """Each member moves one element one way, and measures its distance in that one's scale."""
    (optimum, names, quantile, off_bounds), (chosen, scales, origins) = shared, job
    likelihood, count = optimum.likelihood, len(chosen)
    centres = _Quantities(likelihood, names, chosen).values(origins).diagonal()
    top = likelihood.log_likelihood(optimum.theta[None])
    theta, ends, i = origins.copy(), np.full(count, np.nan), np.arange(count)
    # The farthest distance known to lie within the interval, and the nearest known to lie outside.
    within, outside = np.zeros(count), np.full(count, np.inf)
    aim, pull = np.full(count, quantile), np.full(count, quantile)
    for _ in range(_MOST_ROUNDS):
        # The profile may be far steeper here than a parabola from the estimate would be.
        reach = np.minimum.reduce(
            [aim[i], 2 * (outside[i] - within[i]), 2 * quantile**2 / np.abs(pull[i])]
        )
        stiffness = _STIFFNESS * (quantile / reach) ** 2
        target = aim[i] + np.minimum(pull[i] / stiffness, reach)
        elements = _Quantities(
            likelihood, names, chosen[i], centres[i] + scales[i] * target, scales[i]
        )
        points = _penalised_maxima(optimum, elements, stiffness, theta[i], off_bounds)
        short, fall = -elements.values(points).diagonal(), top - likelihood.log_likelihood(points)
        distance = target - short
        root = np.sqrt(2 * np.maximum(fall, 0))
        pull[i] = stiffness * short
        newton = distance + (quantile - root) * root / pull[i]

        inside, near = root < quantile, np.abs(root - quantile) < _NEAR
        held = inside & (distance - within[i] < _HELD * (target - within[i])) & np.isinf(outside[i])
        within[i] = np.where(inside, np.maximum(distance, within[i]), within[i])
        outside[i] = np.where(inside, outside[i], np.minimum(distance, outside[i]))
        theta[i[inside]] = points[inside]
        closed = outside[i] - within[i] < _CLOSED * within[i]
        found = np.select([near, closed, within[i] > _OPEN], [newton, within[i], np.inf], np.nan)
        bound = _Quantities(likelihood, names, chosen[i]).values(
            likelihood.space.onto_bounds(points)
        )
        ends[i] = np.where(held & ~near, bound.diagonal(), centres[i] + scales[i] * found)

        farthest = np.minimum(outside[i], _GROWTH * np.maximum(within[i], aim[i]))
        usable = (newton > within[i]) & (newton < farthest) & (root > _NEAR)
        halfway = np.where(np.isinf(outside[i]), farthest, (within[i] + outside[i]) / 2)
        aim[i] = np.where(usable, newton, halfway)
        # A point far above the maximum is a spike, past which a profile means nothing.
        ends[i[fall < -0.1]] = np.nan
        if not (i := i[np.isnan(ends[i]) & (fall > -0.1)]).size:
            break
    return ends


def _penalised_maxima(
    optimum: Optimum,
    elements: _Quantities,
    stiffness: np.ndarray,
    starts: np.ndarray,
    off_bounds: np.ndarray,
) -> np.ndarray:
    """For each of the elements, the maximum with a penalty on its distance from its centre."""
    likelihood, space = optimum.likelihood, optimum.likelihood.space
    weights = np.hstack(
        [np.repeat(likelihood.counts(), len(starts), axis=0), np.diag(-stiffness / 2)]
    )
    penalised = Penalised(likelihood, elements, len(starts))
    climb = partial(maximise, penalised, weights=weights, settings=_CLIMB)
    regular = (
        optimum.status == Status.OK and optimum.has_curvature and optimum.identification.free.all()
    )
    if regular and space.size > _FEW:
        return climb(
            starts,
            basis=_bases(optimum, elements, stiffness),
            settings=replace(_CLIMB, verify=False),
        ).theta
    found = climb(starts)
    if optimum.status != Status.BOUNDARY:
        return found.theta
    # On a bound or a plateau there is no slope to lead back inside.
    fresh = climb(np.where(space.continuous, off_bounds, starts))
    return np.where((fresh.value > found.value + 1e-6)[:, None], fresh.theta, found.theta)


def _bases(optimum: Optimum, elements: _Quantities, stiffness: np.ndarray) -> np.ndarray:
    """The fit's basis, shortened along each element's gradient by the penalty's curvature."""
    steps = _SHORT_STEP * np.eye(len(optimum.basis))
    rises = central_differences(lambda x: elements.values(optimum.displaced(x)), np.zeros(1), steps)
    slopes = rises.T / _SHORT_STEP
    root = np.sqrt(1 + stiffness * np.vecdot(slopes, slopes))
    shrunk = (slopes @ optimum.basis.T) * (stiffness / (root * (1 + root)))[:, None]
    return optimum.basis - shrunk[:, :, None] * slopes[:, None]
