"""Fits one model to each of many groups: in a batch, and one by one where that leaves a doubt."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from pymc_occam.core.differences import forward_jacobian
from pymc_occam.core.groups import GroupBatch, GroupedModel
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.numerics import unit_length
from pymc_occam.core.space import Grid
from pymc_occam.errors import FitError, UnsupportedModelError
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.maximise import maximise
from pymc_occam.optimize.multistart import MOST_ROUNDS, TIE, Multistart, Starts
from pymc_occam.optimize.newton import ScoringSearch
from pymc_occam.optimize.optimum import Optimum, find_optimum
from pymc_occam.optimize.polish import reached_limit
from pymc_occam.optimize.singularities import SpikeTest
from pymc_occam.optimize.starts import with_values
from pymc_occam.optimize.status import Status
from pymc_occam.runtime import Runner

# Five or six agreeing starts confirm a maximum. Half of them are the best of so many prior draws.
_CONFIDENCE, _POOL, _STARTS_A_ROUND = 0.995, 16, 3
_SEARCHING, _FINISHING = AscentSettings(1e-6, passes=50), AscentSettings(1e-9, passes=60)
# A singular value of the scaled slopes is real above the first, and rounding below the second.
_REAL, _ROUNDING = 1e-4, 3e-6
# An estimate is at a limit if it is this share of the start's distance from a bound, or if its
# standard error is so many times its own size.
_AT_THE_BOUND, _FLAT = 1e-6, 100.0
# The batch has missed a maximum that is higher by this many nats.
_MISSED = 1e-3

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GroupFits:
    """`theta` is a point of the whole model. The rest are by group, with why any fit failed."""

    theta: np.ndarray
    k: np.ndarray
    status: np.ndarray
    reasons: np.ndarray


def fit_groups(model: GroupedModel, count: int, runner: Runner) -> GroupFits:
    """One group is also fitted alone, as `fit` would, to show whether the batch can be trusted."""
    whole = model.whole
    texts = np.full((2, count), "", dtype=object)
    fits = GroupFits(whole.space.start.copy(), np.zeros(count, dtype=int), *texts)
    doubtful, batches = np.ones(count, dtype=bool), list(model.batches())
    first = model.one(0, fits.theta)[0]
    if not (_needs_own_search(whole) or _needs_own_search(first)):
        grids = first.space.locations
        found = runner.map(partial(_fit_batch, grids), model, batches, description="Fitting")
        for batch, (theta, ranks, at_limit, sure) in zip(batches, found, strict=True):
            fits.theta[batch.coordinates], fits.k[batch.groups] = theta, ranks
            fits.status[batch.groups] = np.where(at_limit, Status.BOUNDARY, Status.OK)
            doubtful[batch.groups] = ~sure
        if grids:
            doubtful |= _unlike_the_first(model, count)
        if not np.isfinite(whole.log_likelihood(fits.theta[None])[0]):
            doubtful |= _is_invalid(model, fits.theta, count)

    for group in np.flatnonzero(~doubtful)[:1]:
        alone = model.one(group, fits.theta)[0] if group else first
        theta = fits.theta[model.of_coordinate == group]
        try:
            optimum = find_optimum(alone)
            gain = np.diff(alone.log_likelihood(np.array([theta, optimum.theta])))[0]
            trusted = gain < _MISSED and optimum.k == fits.k[group] and not _needs_own_search(alone)
        except FitError:
            trusted = False
        doubtful |= not trusted
    sizes = np.bincount(model.of_coordinate + 1, minlength=count + 1)[1:]
    # Parameters that the slopes do not tell apart are counted alone, unless all groups have them.
    doubtful |= (sizes - fits.k) != (sizes - fits.k)[np.argmin(doubtful)]

    groups = np.flatnonzero(doubtful)
    _log.info("%d of %d groups are fitted one by one.", len(groups), count)
    task = partial(_fit_alone, fits.theta.copy())
    for group, result in zip(
        groups, runner.map(task, model, groups, description="Fitting"), strict=True
    ):
        own = model.of_coordinate == group
        if isinstance(result, str):
            fits.theta[own] = whole.space.start[own]
            fits.status[group], fits.reasons[group] = Status.FAILED, result
        else:
            fits.theta[own], fits.k[group], fits.status[group] = result
    return fits


def _needs_own_search(likelihood: Likelihood) -> bool:
    """Whether it has maxima that only fine grids or clusterings find, or poles that are none."""
    space, limits = likelihood.space, likelihood.constraints
    special = space.choices or space.breakpoints or space.complete_grids
    return bool(special or likelihood.hints.mixture or (limits and limits.edges))


def _unlike_the_first(model: GroupedModel, count: int) -> np.ndarray:
    """Mask of the groups that may have other covariates than the first, and so other grids."""
    try:
        designs = model.designs()
    except UnsupportedModelError:
        return np.arange(count) > 0
    return np.array([design != designs[0] for design in designs])


def _fit_alone(
    theta: np.ndarray, model: GroupedModel, group: int
) -> tuple[np.ndarray, int, Status] | str:
    alone, start = model.one(group, theta)
    found: list[Optimum] = []
    for point in dict.fromkeys(map(tuple, (alone.space.start, start))):
        try:
            found.append(find_optimum(alone, np.array(point), explore=not found))
        except FitError as error:
            if not found:
                return error.reason
    heights = alone.log_likelihood(np.array([x.theta for x in found]))
    best = (
        found[-1]
        if heights[-1] > heights[0] + TIE and found[0].status != Status.LOCAL
        else found[0]
    )
    return best.theta, best.k, best.status


def _is_invalid(model: GroupedModel, theta: np.ndarray, count: int) -> np.ndarray:
    """Mask of the groups at whose estimate PyMC's own checks fail."""
    whole = model.whole
    points = (np.where(model.of_coordinate == g, theta, whole.space.start) for g in range(count))
    return np.array([not np.isfinite(whole.log_likelihood(x[None])[0]) for x in points])


@np.errstate(all="ignore")
def _fit_batch(
    grids: Mapping[int, Grid], model: GroupedModel, batch: GroupBatch
) -> tuple[np.ndarray, ...]:
    """By group: the estimate, its rank, and whether it is at a limit, and is beyond doubt.

    `grids` has further starts for some of a group's coordinates, such as a threshold.
    """
    whole, space, rng = model.whole, batch.space, np.random.default_rng(0)
    observed, everyone = whole.observed, np.arange(len(batch.groups))
    weights, data = observed.counts[batch.places] * batch.used, (everyone,)
    start = whole.space.start[batch.coordinates]
    if not space.size:
        return start, 0 * everyone, everyone < 0, np.isfinite(batch.value(start, weights, data))

    def generate(members: np.ndarray) -> Starts:
        count, first = len(members), not search.tops
        own, points = np.tile(members, _POOL), []
        for turn in range(1 if whole.hints.unimodal else _STARTS_A_ROUND):
            pool = whole.prior_draws(_POOL, rng)[:, batch.coordinates[members]]
            values = batch.value(pool.reshape(-1, space.size), weights[own], (own,)).reshape(
                _POOL, count
            )
            # A start need only be valid, if it is not to be the best.
            merits = np.isfinite(values) if (turn + len(search.tops)) % 2 else values
            points.append(
                start[members] if first and not turn else pool[merits.argmax(0), range(count)]
            )
        return Starts(np.vstack(points), np.tile(members, len(points)), independent=True)

    search = Multistart(batch, weights, data, _SEARCHING, 3 * _SEARCHING.passes)
    cells = all(outcome.trials is not None for outcome in observed.outcomes)
    if cells and batch.hints.smooth and not batch.constraints:
        widths = np.concatenate(
            [
                np.full(x.trials.size, len(x.term_keys) // x.trials.size)
                for x in observed.outcomes
                if x.trials is not None
            ]
        )
        trials = np.repeat(np.add.reduceat(observed.counts, np.cumsum(widths) - widths), widths)
        search = ScoringSearch(
            batch, weights, data, _SEARCHING, search.passes, trials[batch.places] * batch.used
        )
    confidence = 0.0 if whole.hints.unimodal else _CONFIDENCE
    for index, grid in grids.items() if 0 in batch.groups else ():
        points = np.vstack([with_values(point, index, grid.values) for point in start])
        search.climb(Starts(points, everyone.repeat(len(grid.values))))
    search.run([generate], confidence, MOST_ROUNDS)

    before = search.ends[search.leaders]
    best = maximise(batch, before.theta, weights, data=data, settings=_FINISHING)
    gain = best.value - before.value
    theta = np.where((gain >= 0)[:, None], best.theta, before.theta)
    nearest = np.where(theta - space.lower < space.upper - theta, space.lower, space.upper)
    on_bound = np.abs(theta - nearest) < _AT_THE_BOUND * np.abs(start - nearest)
    ranks, clear = _ranks(batch, [start, (start + theta) / 2], rng)
    errors = np.nan_to_num(best.basis / (1 + np.abs(theta))[:, :, None])
    # Redundant parameters leave directions that are flat everywhere, and not only at a limit.
    flat = np.sum(np.linalg.svdvals(errors) > _FLAT, axis=1) > space.size - ranks
    at_limit = on_bound.any(axis=1) | flat | best.constrained | ~best.converged

    ceiling = np.broadcast_to(SpikeTest.of(whole).ceiling, observed.counts.shape)[batch.places]
    sure = np.isfinite(search.top) & (search.confidence >= confidence)
    sure &= (best.converged | reached_limit(gain, at_limit)) & (gain > -_MISSED)
    sure &= ~((batch.terms(theta, data) > ceiling) & batch.used).any(axis=1)
    return theta, ranks, at_limit, sure & clear


def _ranks(
    batch: GroupBatch, centres: list[np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The greatest rank of each group's slopes at a few points, and whether it is clear."""
    space, everyone, singular = batch.space, np.arange(len(batch.groups)), []
    terms = partial(batch.terms, data=(np.repeat(everyone, space.size + 1),))
    for centre in centres:
        nearby = 0.8 * centre + 0.2 * space.generic_points([0.9] * len(everyone), rng)
        slopes = unit_length(forward_jacobian(terms, nearby, space)[1], 2)
        singular.append(np.linalg.svd(slopes, compute_uv=False))
    values = np.max(singular, axis=0)
    return np.sum(values > _REAL, axis=1), ~((values > _ROUNDING) & (values <= _REAL)).any(axis=1)
