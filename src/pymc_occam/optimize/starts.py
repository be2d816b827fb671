"""Generators of starts for a search. Most are scaled by the data, so the priors barely matter."""

import itertools
from dataclasses import replace

import numpy as np

from pymc_occam.core.differentiable import DataSets, select_data
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.numerics import chunks
from pymc_occam.core.space import Grid, ParameterSpace
from pymc_occam.core.transforms import FoldingTransform
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.curvature import conditional_errors, error_inflation
from pymc_occam.optimize.maximise import Maxima, maximise
from pymc_occam.optimize.multistart import Starts

# For an ascent whose end is only a start for another.
ROUGHLY = AscentSettings(tolerance=1e-3, verify=False, kinks=False, passes=60)
_MAGNITUDES = 10.0 ** np.delete(np.arange(-12, 13), 12)
# A coordinate is on a plateau if a third off its value changes the likelihood by fewer nats.
_FLAT = 1e-7
# The points that are drawn for each start that is chosen among them.
SCREENING = 8


def finite_start(likelihood: Likelihood, start: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The start, or if the likelihood is not finite there, the best of some points where it is."""
    if np.isfinite(likelihood.log_likelihood(start[None])[0]) or not start.size:
        return start
    space = likelihood.space
    points = np.vstack([start, likelihood.prior_draws(15, rng)])
    scaled = np.vstack([points * factor for factor in (1, 1e-2, 1e-5, 1e-9, 1e2)])
    scaled = np.where((scaled > space.lower) & (scaled < space.upper), scaled, start)
    scaled[:, ~space.continuous] = np.tile(points, (5, 1))[:, ~space.continuous]
    values = likelihood.log_likelihood(scaled)
    return scaled[np.argmax(values)] if np.isfinite(values).any() else start


def with_values(point: np.ndarray, index: int | list[int], values: np.ndarray) -> np.ndarray:
    """A copy of the point for each of the values of some coordinates."""
    points = np.tile(point, (len(values), 1))
    points[:, index] = values
    return points


def from_choices(space: ParameterSpace, point: np.ndarray) -> Starts:
    """The point under every combination of the enumerated coordinates."""
    grid = np.array(list(itertools.product(*space.choices.values())))
    return Starts(with_values(point, list(space.choices), grid), independent=len(grid) == 1)


def further_out(likelihood: Likelihood, start: np.ndarray, best: Maxima) -> Starts:
    """Multiples of the way that was come, in coefficients whose common size is barely determined.

    Large coefficients turn a smooth link into a step, and each row that it cuts off adds a maximum.
    """
    space, way = likelihood.space, best.theta[0] - start
    vague = space.continuous & np.isinf(space.lower) & np.isinf(space.upper)
    errors, basis = np.zeros(space.size), best.basis[0]
    errors[space.continuous] = np.linalg.norm(basis, axis=1)
    vague &= (errors > np.abs(way) / 2) & (np.abs(way) > 10 * (1 + np.abs(start)))
    vague[space.continuous] &= error_inflation(basis) > 10
    return Starts(best.theta + np.outer([10, 100] if vague.any() else [], way * vague))


def on_plateau(likelihood: Likelihood, best: Maxima, flat: float = _FLAT) -> np.ndarray:
    """Mask of the coordinates that make no difference, of `flat` nats, at a maximum."""
    space, theta = likelihood.space, best.theta[0]
    with np.errstate(invalid="ignore"):
        change = likelihood.log_likelihood(theta * (1 - np.eye(space.size) / 3)) - best.value[0]
    return (np.abs(change) < flat) & space.continuous


def plateau_grids(likelihood: Likelihood, start: np.ndarray, best: Maxima) -> dict[int, Grid]:
    """Every order of magnitude, for the first coordinates that make no difference at a maximum.

    A rate or a scale that is far off for its covariate's units leaves the likelihood flat.
    """
    space, flat = likelihood.space, np.flatnonzero(on_plateau(likelihood, best) & (start != 0))[:3]
    grids = {int(i): start[i] * _MAGNITUDES for i in flat}
    return {i: Grid(x[(x > space.lower[i]) & (x < space.upper[i])]) for i, x in grids.items()}


def scatter(
    likelihood: Likelihood, around: Maxima, spread: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Points about a maximum, `spread` standard errors of a single observation away.

    That scale follows the data, so it does not depend on the units of any covariate. With a
    maximum for each spread, the first one's curvature serves for all.
    """
    space, free = likelihood.space, likelihood.space.continuous
    transform = FoldingTransform(space.lower[free], space.upper[free])
    u = transform.from_box(around.theta[:, free])
    with np.errstate(all="ignore"):
        scale = conditional_errors(np.nan_to_num(around.basis))[0] * np.sqrt(likelihood.observed.n)
    limit = np.where(transform.folded, 0.5, 1e3 * (1 + np.abs(u)))
    scale = np.where((scale > 0) & (scale < limit), scale, np.where(transform.folded, 0.5, 1.0))
    points = np.broadcast_to(around.theta, (len(spread), space.size)).copy()
    shifts = spread[:, None] * scale * rng.standard_normal((len(spread), free.sum()))
    points[:, free] = transform.to_box(
        u + np.where(transform.folded, np.clip(shifts, -2, 2), shifts)
    )
    return points


def fitted_to_subsets(
    likelihood: Likelihood,
    sets: DataSets,
    anchors: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> Starts:
    """Fits to a few rows of each set, which reach the maxima that clusters and outliers make."""
    members = np.repeat(np.arange(len(anchors)), count)
    if not members.size:
        return Starts(anchors[members], members)
    weights = (0.02 * sets.weights / sets.weights.sum(axis=1, keepdims=True))[members]
    # The worst fitted observations are the likeliest to belong to another maximum.
    terms = likelihood.terms_at(anchors, sets.data)
    order = np.argsort(np.where(sets.weights > 0, terms, np.inf))
    for turn, (member, row) in enumerate(zip(members, weights, strict=True)):
        pool = order[member, : max(1, np.count_nonzero(row) // (1 if turn % 2 else 4))]
        row[rng.choice(pool, likelihood.space.size + 1)] = 1.0
    settings = replace(ROUGHLY, passes=10 if likelihood.hints.black_box else 25)
    data = select_data(sets.data, members)
    found = maximise(likelihood, anchors[members], weights, data=data, settings=settings)
    return Starts(found.theta, members)


def from_priors(
    likelihood: Likelihood,
    sets: DataSets,
    anchors: np.ndarray,
    held: np.ndarray,
    count: int,
    screening: int,
    rng: np.random.Generator,
) -> Starts:
    """Each set's anchor with some coordinates redrawn: `count` of `screening` times as many."""
    if not count:
        return Starts(anchors[:0])
    draws = likelihood.prior_draws(len(anchors) * count * screening, rng)
    # Redrawing a few coordinates finds, say, a peak's centre while its height stays right.
    kept = rng.random(draws.shape) < rng.choice([0.0, 0.5, 0.8], (len(draws), 1))
    kept[np.arange(len(draws)), rng.integers(draws.shape[1], size=len(draws))] = False
    draws = np.where(kept | held, np.repeat(anchors, count * screening, axis=0), draws)
    return screened(likelihood, sets, draws.reshape(len(anchors), -1, draws.shape[1]), count)


def of_every_kind(
    likelihood: Likelihood, sets: DataSets, best: Maxima, rng: np.random.Generator
) -> Starts:
    """Two starts of each of five kinds for each set, given its best point so far."""
    held, own = ~likelihood.space.continuous, np.tile(np.arange(len(sets)), 2)
    anchors = np.where(held, best.theta, likelihood.space.start)
    around, spreads = replace(best, theta=best.theta[own]), np.repeat([1.0, 3.0], len(sets))
    return Starts.joined(
        [
            fitted_to_subsets(likelihood, sets, anchors, 2, rng),
            from_priors(likelihood, sets, anchors, held, 2, SCREENING, rng),
            from_priors(likelihood, sets, best.theta, held, 2, SCREENING, rng),
            Starts(np.where(held, around.theta, likelihood.prior_draws(len(own), rng)), own),
            Starts(scatter(likelihood, around, spreads, rng), own),
        ]
    )


def screened(likelihood: Likelihood, sets: DataSets, points: np.ndarray, count: int) -> Starts:
    """So many of each set's points, (sets, points, p), at which its likelihood is finite."""
    length, size = points.shape[1:]
    values = np.empty(points.shape[:2])
    for part in chunks(len(points), length * likelihood.width):
        own = sets[part].repeated(length)
        flat = likelihood.value(points[part].reshape(-1, size), own.weights, own.data)
        values[part] = flat.reshape(-1, length)
    # The best would all share one basin, so every other start is taken as it comes.
    best = np.argsort(-values)[:, : (count + 1) // 2]
    unused = np.isfinite(values)
    np.put_along_axis(unused, best, False, axis=1)
    members, others = np.nonzero(unused & (unused.cumsum(axis=1) <= count // 2))
    members = np.append(np.repeat(np.arange(len(best)), best.shape[1]), members)
    return Starts(points[members, np.append(best, others)], members)
