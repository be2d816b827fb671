"""Quadrature rules for a base measure, laid out as whole data sets that a likelihood can score."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from pymc_occam.core.base_measure import BaseMeasure
from pymc_occam.errors import UnsupportedModelError

# Nodes over all units: the most for an exact sum, and the numbers aimed at by the other rules.
_MAX_NODES, _NODE_BUDGET, _MONTE_CARLO_NODES = 50_000_000, 2**20, 2**17
# Independent Monte Carlo rules, whose scatter gives the error.
_REPLICATES = 8
# Tanh-sinh nodes for one unit: the fewest worth using, the range for smooth scores, and the most.
_MIN_POINTS, _SMOOTH_POINTS, _MAX_POINTS = 32, (64, 256), 4096
# Counts are summed over if this many at most hold all but a mass that is lost to rounding. The
# first number is allowed whatever the budget.
_SUMMED_COUNTS = (200, 100_000)
# How far into a tail the nodes reach, and the largest count that is safe as a 64-bit integer.
_LEAST_TAIL_MASS, _LARGEST_COUNT = 1e-60, 2.0**62


@dataclass(frozen=True)
class UnitLayout:
    """The units that the base gives outcomes to.

    Attributes
    ----------
    shares
        Each unit's share of the observations.
    rows, row_count
        Each unit's position among all rows, missing ones included, and the number of those.
    limits
        (2, units): where each unit's outcome is censored.
    exchangeable
        Whether all units are scored alike, so that any one of them can score a node.
    smooth
        Whether scores are smooth in the outcome, so that few nodes are enough.
    """

    shares: np.ndarray
    rows: np.ndarray
    row_count: int
    limits: np.ndarray
    exchangeable: bool
    smooth: bool


@dataclass(frozen=True)
class Nodes:
    """Outcomes for every unit of several data sets.

    Attributes
    ----------
    values
        (data sets, units, numbers in a unit).
    weights
        (data sets, units), adding up to one.
    error_weights
        Weights of a coarser rule, or of each replicate, from which the error is estimated.
    sampled
        Whether the nodes are random, and so say nothing of the far tails.
    """

    values: np.ndarray
    weights: np.ndarray
    error_weights: tuple[np.ndarray, ...] = ()
    sampled: bool = False


def make_nodes(base: BaseMeasure, layout: UnitLayout, budget: int | None = None) -> Nodes:
    """An exact sum over a finite measure; else quadrature, quasi-Monte Carlo or Monte Carlo.

    With a `budget`, accuracy gives way so that there are about that many nodes at most.
    """
    units = len(layout.shares)
    distinct_units = 1 if layout.exchangeable else units
    each = min(budget or _NODE_BUDGET, _NODE_BUDGET) // distinct_units
    atoms = base.likely_atoms(int(np.clip(each, *_SUMMED_COUNTS))) if base.exact else base.atoms
    if atoms is not None and not (budget and len(atoms[1]) > max(each, _REPLICATES)):
        if len(atoms[1]) * distinct_units > _MAX_NODES:
            raise UnsupportedModelError(
                f"The base has {len(atoms[1]):,} atoms for each of {units:,} rows, past the limit "
                f"of {_MAX_NODES:,} in all. Use a base with fewer atoms."
            )
        values = np.asarray(atoms[0], dtype=float).reshape(len(atoms[1]), 1, -1)
        return _as_data_sets(values, [atoms[1][:, None]], layout)
    if atoms is None and base.exact and not base.shape and each >= _MIN_POINTS:
        few = layout.smooth and not layout.exchangeable and not base.discrete
        wanted = int(np.clip(_MONTE_CARLO_NODES // units, *_SMOOTH_POINTS)) if few else _MAX_POINTS
        count = 2 ** int(np.log2(min(each, wanted))) + 1
        limits, kind = np.unique(layout.limits[:, :distinct_units], axis=1, return_inverse=True)
        values, *weights = (x[:, kind.ravel()] for x in _tanh_sinh(base, count, *limits))
        return _as_data_sets(values[..., None], weights, layout)
    return _monte_carlo(base, layout, min(budget or _MONTE_CARLO_NODES, _MONTE_CARLO_NODES))


def row_draws(
    base: BaseMeasure, count: int, rows: np.ndarray, row_count: int, rng: np.random.Generator
) -> np.ndarray | None:
    """Draws (count, rows, ...) of each row's own law, if the base has one for each."""
    if (drawn := base.data_sets(count, row_count, rng)) is not None:
        return drawn[:, rows]
    return base.data_sets(count, len(rows), rng)


def tail_points(base: BaseMeasure) -> tuple[np.ndarray, np.ndarray]:
    """Quantiles far out and much farther out (rows), on each side, and their tail masses."""
    masses = np.array([np.sqrt(_least_tail(base)), _least_tail(base)])
    points = np.stack([base.quantile(masses), base.upper_quantile(masses)], axis=1)
    masses = np.repeat(masses[:, None], 2, axis=1)
    if base.discrete and points[1, 1] > _LARGEST_COUNT:
        points[:, 1] = np.sqrt(_LARGEST_COUNT), _LARGEST_COUNT
        masses[:, 1] = base.survival(points[:, 1])
    return _clip_to_support(base, points), masses


def _least_tail(base: BaseMeasure) -> float:
    return max(_LEAST_TAIL_MASS, base.resolution)


def _tanh_sinh(
    base: BaseMeasure, count: int, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes, their weights and coarser ones, each (nodes, pairs of censoring limits).

    The tanh-sinh rule is applied to the quantile function, and reaches far into the tails. The mass
    at or beyond each limit gets a node of its own, as the score jumps there.
    """
    lower, upper = np.maximum(lower, base.support[0]), np.minimum(upper, base.support[1])
    with np.errstate(invalid="ignore"):
        below = np.where(np.isfinite(lower), base.cdf(lower), 0.0)
        above = np.where(upper < base.support[1], base.survival(upper), _top_atom(base))
    between = np.maximum(1 - below - above, 0)
    end = np.arcsinh(-np.log(_least_tail(base)) / np.pi)
    t = np.linspace(-end, end, count)[:, None]
    tail, left = expit(-np.pi * np.abs(np.sinh(t))), t[:, 0] < 0
    values = np.vstack(
        [
            base.quantile(np.minimum(below + between * tail[left], 1)),
            base.upper_quantile(np.minimum(above + between * tail[~left], 1)),
        ]
    )
    if not base.discrete:
        values = np.clip(values, _next_inside(lower, upper), _next_inside(upper, lower))
    values = np.vstack([_clip_to_support(base, values), lower, upper])
    fine = np.cosh(t) * tail * (1 - tail)
    coarse = fine * (np.arange(count)[:, None] % 2 == 0)
    weights, error_weights = (
        np.vstack([w / w.sum() * between, below, above]) for w in (fine, coarse)
    )
    used = weights.any(axis=1)
    return (
        np.where(weights > 0, values, values[count // 2])[used],
        weights[used],
        error_weights[used],
    )


def _top_atom(base: BaseMeasure) -> float:
    """The mass on the upper end of the support, such as a censored base has."""
    top = base.support[1]
    if not np.isfinite(top):
        return 0.0
    near, nearest = base.survival(top - np.array([1e3, 1]) * np.spacing(max(abs(top), 1.0)))
    return float(nearest) if nearest > (1 - 1e-6) * near else 0.0


def _next_inside(bound: np.ndarray | float, towards: np.ndarray | float) -> np.ndarray:
    """The nearest point inside a bound at which a density can still be computed."""
    return np.where(bound == 0, np.copysign(1e-300, towards), np.nextafter(bound, towards))


def _clip_to_support(base: BaseMeasure, points: np.ndarray) -> np.ndarray:
    """A quantile may round to the end of the support, where a density is 0 or infinite."""
    if base.discrete:
        return np.clip(points, -_LARGEST_COUNT, _LARGEST_COUNT)
    lower, upper = base.support
    return np.clip(points, _next_inside(lower, upper), _next_inside(upper, lower))


def _monte_carlo(base: BaseMeasure, layout: UnitLayout, size: int) -> Nodes:
    """Replicates of a scrambled Halton sequence if the base has a formula, else of plain draws."""
    from scipy.stats import qmc

    units, rng = len(layout.shares), np.random.default_rng(0)
    replicates = (
        int(np.clip(size // units, 2, _REPLICATES)) if size < _MONTE_CARLO_NODES else _REPLICATES
    )
    count = replicates * -(-size // (units * replicates))
    values = None
    if not layout.exchangeable:
        values = row_draws(base, count, layout.rows, layout.row_count, rng)
    if values is None:
        dimension, each = int(np.prod(base.shape)), count // replicates * units
        # Shuffled, or the sequence's periods would fall in step with those of a covariate.
        levels = [
            rng.permutation(qmc.Halton(dimension, rng=rng).random(each)) for _ in range(replicates)
        ]
        values = base.from_uniform(np.clip(np.concatenate(levels), 1e-15, 1 - 1e-15))
    if values is None:
        values = base.sample(count * units, rng)
    shares = np.full(units, 1 / units) if layout.exchangeable else layout.shares
    weights = np.tile(shares / count, (count, 1))
    replicate = np.arange(count)[:, None] * replicates // count
    error_weights = tuple(replicates * weights * (replicate == i) for i in range(replicates))
    return Nodes(np.reshape(values, (count, units, -1)).astype(float), weights, error_weights, True)


def _as_data_sets(values: np.ndarray, weights: list[np.ndarray], layout: UnitLayout) -> Nodes:
    """Spread nodes (count, 1 or units, numbers) over the units. The first weights are the main."""
    count, units = len(values), len(layout.shares)
    if layout.exchangeable:
        places = np.arange(-(-count // units) * units).reshape(-1, units)
        index = np.minimum(places, count - 1)
        values, weights = values[index, 0], [w[index, 0] * (places < count) for w in weights]
    else:
        values = np.broadcast_to(values, (count, units, values.shape[-1]))
        weights = [w * layout.shares for w in weights]
    return Nodes(values, weights[0], tuple(weights[1:]))
