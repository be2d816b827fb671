"""A base measure as weighted nodes, laid out as whole data sets that a likelihood can score."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit
from scipy.stats import qmc

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.likelihood.measure import BaseMeasure

MOST_NODES = 50_000_000
_AFFORDABLE = 1_000_000
_SAMPLED = 2**17
_FARTHEST = 1e-60


@dataclass(frozen=True)
class Nodes:
    """Outcomes for every unit of several data sets.

    Attributes
    ----------
    values
        (data sets, units, numbers in a unit).
    weights
        (data sets, units), adding up to one.
    rougher
        Other such weights, whose results scatter about this one as its error does.
    sampled
        Whether the nodes are random, and so say nothing of the far tails.
    """

    values: np.ndarray
    weights: np.ndarray
    rougher: tuple[np.ndarray, ...] = ()
    sampled: bool = False

    def error(self, scores: np.ndarray) -> float:
        """The error of the weighted mean of `scores`, (data sets, units)."""
        if not self.rougher:
            return 0.0
        scores = np.where(self.weights > 0, scores, 0.0)
        shifts = [np.sum((weights - self.weights) * scores) for weights in self.rougher]
        return float(np.sqrt(np.mean(np.square(shifts)) / max(len(shifts) - 1, 1)))


def make_nodes(base: BaseMeasure, units: int, exchangeable: bool) -> Nodes:
    """An exact sum over a finite measure; else quadrature, quasi-Monte Carlo or Monte Carlo.

    If units are `exchangeable`, each node is scored by one of them; otherwise by every one.
    """
    each = _AFFORDABLE // (1 if exchangeable else units)
    if (atoms := _listed(base, each)) is not None:
        return _laid_out(*atoms, (), units, exchangeable)
    if base.exact and not base.shape and each >= 65:
        return _laid_out(
            *_tanh_sinh(base, 2 ** int(np.log2(min(each, 4096))) + 1), units, exchangeable
        )

    rng = np.random.default_rng(0)
    count = 8 * int(np.ceil(_SAMPLED / units / 8))
    by_row = None if exchangeable else base.data_sets(count, units, rng)
    if by_row is not None:
        values = by_row
    elif base.exact and not base.shape:
        # Eight independent scrambles, so that their scatter measures the error.
        levels = [qmc.Halton(1, rng=rng).random(count // 8 * units) for _ in range(8)]
        values = _inside(base, base.quantile(np.clip(np.concatenate(levels), 1e-15, 1 - 1e-15)))
    else:
        values = base.sample(count * units, rng)
    weights = np.full((count, units), 1 / (count * units))
    eighth = np.arange(count)[:, None] * 8 // count
    rougher = tuple(8 * weights * (eighth == i) for i in range(8))
    return Nodes(np.reshape(values, (count, units, -1)), weights, rougher, sampled=True)


def tail_points(base: BaseMeasure) -> tuple[np.ndarray, np.ndarray]:
    """Quantiles far out and much farther out (rows), on each side, and their tail masses."""
    masses = np.array([np.sqrt(_reach(base)), _reach(base)])
    points = np.stack([base.quantile(masses), base.upper_quantile(masses)], axis=1)
    return _inside(base, points), masses


def _reach(base: BaseMeasure) -> float:
    return max(_FARTHEST, base.resolution)


def _listed(base: BaseMeasure, affordable: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The atoms of a finite measure, or of counts whose tails hold nothing that matters."""
    if base.atoms is not None:
        return base.atoms
    if not (base.discrete and base.exact) or base.shape:
        return None
    mass = max(1e-18, base.resolution)
    first, last = float(base.quantile(mass)), float(base.upper_quantile(mass))
    if not last - first < min(max(affordable, 200), 100_000):
        return None
    values = np.arange(first, last + 1)
    below, above = (
        base.cdf(np.append(first - 1, values)),
        base.survival(np.append(first - 1, values)),
    )
    masses = np.where(below[1:] < 0.5, np.diff(below), -np.diff(above))
    return values[masses > 0], masses[masses > 0] / masses.sum()


def _tanh_sinh(base: BaseMeasure, count: int) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray]]:
    """Double-exponential quadrature over probability, which reaches far into both tails."""
    end = np.arcsinh(-np.log(_reach(base)) / np.pi)
    t = np.linspace(-end, end, count)
    tail = expit(-np.pi * np.abs(np.sinh(t)))
    values = np.where(t < 0, base.quantile(tail), base.upper_quantile(tail))
    weights = np.cosh(t) * tail * (1 - tail)
    coarse = weights * (np.arange(count) % 2 == 0)
    return _inside(base, values), weights / weights.sum(), (coarse / coarse.sum(),)


def _inside(base: BaseMeasure, points: np.ndarray) -> np.ndarray:
    """A quantile may round to the end of the support, where a density is 0 or infinite."""
    if base.discrete:
        return np.clip(points, -(2.0**62), 2.0**62)
    lower, upper = base.support
    return np.clip(
        points, max(np.nextafter(lower, upper), lower + 1e-300), np.nextafter(upper, lower)
    )


def _laid_out(
    values: np.ndarray,
    weights: np.ndarray,
    rougher: tuple[np.ndarray, ...],
    units: int,
    exchangeable: bool,
) -> Nodes:
    values = np.asarray(values, dtype=float).reshape(len(weights), -1)
    if exchangeable:
        slots = np.arange(-(-len(weights) // units) * units).reshape(-1, units)
        index, share = np.minimum(slots, len(weights) - 1), (slots < len(weights)).astype(float)
    elif len(weights) * units > MOST_NODES:
        raise UnsupportedModelError(
            f"The base has {len(weights):,} atoms for each of {units:,} rows, past the limit of "
            f"{MOST_NODES:,} in all. Use a base with fewer atoms."
        )
    else:
        index = np.broadcast_to(np.arange(len(weights))[:, None], (len(weights), units))
        share = np.full(index.shape, 1 / units)
    return Nodes(values[index], weights[index] * share, tuple(w[index] * share for w in rougher))
