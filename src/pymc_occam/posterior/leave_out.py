"""Exact leave-one-out and WAIC from weighted draws, with their Monte Carlo errors.

A unit's leave-one-out density is the ratio of the posterior's integrals with and without it.
Reweighting the draws gives that, unless the unit is influential. It is then refitted: the draws
are moved by an affine map onto the posterior without it; or failing that, new ones are made.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pymc_occam.core.numerics import IN_CACHE, chunks
from pymc_occam.core.student_mixture import log_sum_exp, systematic_sample
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.posterior.affine import Whitened, regression_size
from pymc_occam.posterior.density import Draws, PosteriorDensity
from pymc_occam.posterior.importance import adaptive_sample
from pymc_occam.posterior.pointwise import Pointwise
from pymc_occam.posterior.propriety import is_improper
from pymc_occam.posterior.psis import UnitScores, smooth_weights
from pymc_occam.posterior.tempering import POPULATIONS, Annealer, slope_of

# Draws with less than this share of the greatest weight would only lose digits.
_LEAST_WEIGHT = 1e-20
# So much of the posterior may lie where a unit's score cannot be computed.
_MOST_LOST = 2e-3
# The tail of the ratios is examined for so many units, and for any whose ratios vary by this much.
# Those are also refitted by a map if they can be: with a higher limit, the units that escaped it
# would be just those whose tail the draws had missed, and they would all be flattered.
_EXAMINED, _NOTABLE_VARIANCE = 20, 0.25
# A unit must be refitted past this Pareto k; and past this variance it is worth a new sample.
_MOST_PARETO_K, _WORTH_A_SAMPLE = 0.65, 2.0
# Below this Pareto k ratios need no smoothing, nor if no weight grows by this factor.
_FINITE_VARIANCE, _LOPSIDED = 0.5, 5.0
# The elements that all refits may evaluate, which take about a minute.
_MOST_WORK = 2e9
# The most coordinates for a map, whose rounds each take an eigendecomposition.
_MOST_MAPPED = 150
# If all the draws would cost it more than so many elements, it is tried on one in so many. Those
# must be so many at least, and leave so small an error in nats.
_MAP_WORK, _SHARED_AMONG, _LEAST_MAPPED, _SMALL_ERROR = 5e5, 16, 500, 0.01
_REFIT_DRAWS = 3000
# So many draws are moved out, up to so many times as far, to meet the limits that the data set.
_PROBES, _WIDEST_PROBE = 400, 30
# Annealing: the particles in each population, and about how often each is evaluated.
_PARTICLES, _EVALUATIONS = 64, 150
# An annealed unit whose error is above this has not been refitted.
_MOST_ERROR = 0.5


class _Ratio(NamedTuple):
    """The log of the integral without a unit over that with it.

    Its error is the sum of each draw's `influence`, and an independent `error`.
    """

    value: float
    pareto_k: float
    influence: np.ndarray
    error: float = 0.0


def leave_out(
    density: PosteriorDensity,
    draws: Draws,
    pointwise: Pointwise,
    copies: np.ndarray,
    flat: np.ndarray,
    rng: np.random.Generator,
) -> UnitScores:
    """`copies` is the number of units alike that each of `pointwise`'s scores stands for.

    `flat` masks the coordinates whose prior is improper. A unit without which the posterior is
    improper too has a predictive density of zero.
    """
    draws = draws.where(draws.weights > _LEAST_WEIGHT * draws.weights.max())
    weights, theta = draws.weights, density.to_box(draws.u)
    [centre] = pointwise.scores(theta[[np.argmax(draws.heights)]])
    # About the best draw, single precision is enough, and halves the memory.
    matrix = np.empty((len(theta), len(centre)), dtype=np.float32)
    for part in density.chunks(len(theta)):
        matrix[part] = pointwise.scores(theta[part]) - centre
    lost = np.isnan(matrix).any(axis=1)
    if weights[lost].sum() > _MOST_LOST:
        raise UnsupportedModelError(
            "A row's density given the others fails in a part of the posterior."
        )
    matrix[lost] = 0.0

    lppd, ratios, variance, p_waic = np.empty((4, len(centre)))
    of_loo, of_waic = np.zeros((2, len(theta)))
    for part in chunks(len(centre), len(theta), 4 * IN_CACHE):
        logs = np.clip(matrix[:, part], -300, 300, dtype=float)
        rises = np.exp(logs)
        falls, mean = 1 / rises, weights @ rises
        falls /= (total := weights @ falls)
        squares = np.square(logs - weights @ logs, out=logs)
        lppd[part], ratios[part], p_waic[part] = np.log(mean), np.log(total), weights @ squares
        of_waic += rises @ (copies[part] / mean) - squares @ copies[part]
        falls -= 1
        of_loo += falls @ copies[part]
        variance[part] = weights**2 @ np.square(falls, out=falls)
    of_loo, of_waic = weights * of_loo, weights * (of_waic - weights @ of_waic)

    variance /= weights @ weights
    order = np.argsort(-variance)
    examined = order[: max(_EXAMINED, np.sum(variance > _NOTABLE_VARIANCE))]
    pareto_k, errors = np.full(len(centre), np.nan), np.zeros(len(centre))
    refitter = _Refitter(density, draws, pointwise, rng)
    for unit in examined[variance[examined] > 0]:
        plain = _reweighted(weights, -matrix[:, unit].astype(float))
        found = plain
        needed = plain.pareto_k > _MOST_PARETO_K or unit in refitter.bounding
        influential = needed or variance[unit] > _NOTABLE_VARIANCE
        if influential and flat.any() and is_improper(refitter.without(unit), flat, draws, rng):
            found = _Ratio(np.inf, np.nan, np.zeros(len(weights)))
        elif refit := refitter(unit, needed, variance[unit]):
            found = refit._replace(value=refit.value + centre[unit])
        elif unit in refitter.bounding:
            found = plain._replace(pareto_k=np.inf)
        ratios[unit], pareto_k[unit], errors[unit] = found.value, found.pareto_k, found.error
        of_loo += copies[unit] * (found.influence - plain.influence)
    error = float(np.hypot(draws.error(of_loo), np.linalg.norm(copies * errors)))
    lppd, p_loo = lppd + centre + pointwise.offsets, lppd + ratios
    return UnitScores(lppd, p_loo, pareto_k, p_waic, error, draws.error(of_waic))


def _reweighted(weights: np.ndarray, log_ratios: np.ndarray) -> _Ratio:
    logs = np.fmax(np.log(weights) + log_ratios, -np.inf)
    smoothed, shape = smooth_weights(logs)
    shares = softmax(logs)
    shape = shape if shares.max() > _LOPSIDED * weights.max() else np.fmin(shape, _FINITE_VARIANCE)
    return _Ratio(
        float(log_sum_exp(smoothed if shape > _FINITE_VARIANCE else logs, 0)),
        shape,
        shares - weights,
    )


@dataclass
class _Refitter:
    """Gives a unit's `_Ratio` by the cheapest method that passes its check, while work is left."""

    density: PosteriorDensity
    draws: Draws
    pointwise: Pointwise
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self.left, self.bounding = _MOST_WORK / self.density.cost, self._bounding_units()

    def __call__(self, unit: int, needed: bool, variance: float) -> _Ratio | None:
        """Unless a refit is `needed`, it is made only if the precision is worth its cost."""
        if self.left <= 0 or not (needed or variance > _NOTABLE_VARIANCE):
            return None
        other, mappable = self.without(unit), unit not in self.bounding and self._is_smooth
        if mappable and (found := self._mapped(variance, other)):
            return found
        worthwhile = self.draws.proposal and not mappable and variance > _WORTH_A_SAMPLE
        return self._resampled(other) if needed or worthwhile else None

    def _bounding_units(self) -> set[int]:
        """Those that alone forbid some parameters, which no draw given them can show."""
        likelihood = self.density.likelihood
        if not (likelihood and likelihood.constraints and likelihood.constraints.edges):
            return set()
        centre = self.draws.weights @ self.draws.u
        u = self.draws.equally_weighted(_PROBES, self.rng)
        spread = centre + (u - centre) * np.geomspace(1, _WIDEST_PROBE, len(u))[:, None]
        forbids = self.pointwise.scores(self.density.to_box(spread)) == -np.inf
        return set(np.argmax(forbids[forbids.sum(axis=1) == 1], axis=1).tolist())

    def without(self, unit: int) -> PosteriorDensity:
        if (members := self.pointwise.members) is not None:
            return self.density.without(members[[unit]].toarray())
        return self.density.without(lambda theta: self.pointwise.scores(theta)[:, unit])

    @cached_property
    def _is_smooth(self) -> bool:
        """Whether maps can be used. Draws that are moved from a wall would leave a gap at it."""
        density, u = self.density, self._some_draws()
        if self.pointwise.members is None or density.prior.discrete or u.shape[1] > _MOST_MAPPED:
            return False
        return density.terms.has_gradient and all(np.isfinite(density(2 * u - u.mean(axis=0))))

    @cached_property
    def _whitened(self) -> Whitened:
        return Whitened.of(self.density, self._some_draws())

    def _some_draws(self) -> np.ndarray:
        return self.draws.equally_weighted(regression_size(self.density.space.size), self.rng)

    def _mapped(self, variance: float, other: PosteriorDensity) -> _Ratio | None:
        """By moving the draws onto the other density, if that halves the ratios' `variance`."""
        draws, own, whole = self.draws, self._whitened, len(self.draws.u)
        shift, root = own.onto(other)
        linear = root @ np.linalg.inv(own.root)
        self.left -= 4 * len(own.x)
        # The ratios now hardly vary, so a share of the draws will often do. Each unit has its own.
        few = max(int(_MAP_WORK / self.density.cost), whole // _SHARED_AMONG, _LEAST_MAPPED)
        for count in sorted({min(few, whole), whole}):
            some = draws.where(i := self.rng.choice(whole, count, replace=False))
            heights = other(shift + (some.u - own.centre) @ linear.T) + np.linalg.slogdet(linear)[1]
            self.left -= count
            weights = some.weights / some.weights.sum()
            found = _reweighted(weights, heights - some.heights)
            error = np.linalg.norm(found.influence)
            passes = found.pareto_k < _MOST_PARETO_K and error**2 < variance / 2 * weights @ weights
            if passes and (count == whole or error < _SMALL_ERROR):
                return found._replace(influence=np.bincount(i, found.influence, whole))
        return None

    def _resampled(self, other: PosteriorDensity) -> _Ratio | None:
        """By an importance sample of its own, if the draws are one and it passes its checks."""
        if not (self.draws.proposal and self.draws.log_mass):
            return self._annealed(other)
        count = min(len(self.draws.u), _REFIT_DRAWS)
        self.left -= 4 * count
        if (
            found := adaptive_sample(other, self.draws.proposal, self.rng, count)
        ) and found.log_mass:
            value = found.log_mass.value - self.draws.log_mass.value
            return _Ratio(value, np.nan, -self.draws.weights, found.log_mass.mcse)
        return self._annealed(other)

    def _annealed(self, other: PosteriorDensity) -> _Ratio | None:
        """By tempering. Each population starts from its own stretch of the draws."""
        draws, count = self.draws, POPULATIONS * _PARTICLES
        order = np.argsort(draws.batches, kind="stable")
        u = draws.u[order[systematic_sample(draws.weights[order], count, self.rng)]]
        self.left -= _EVALUATIONS * count
        smooth = other.terms.has_gradient
        annealer = Annealer(slope_of(self.density), slope_of(other), u, smooth, self.rng)
        if annealer.run() and (found := annealer.estimate()).mcse < _MOST_ERROR:
            return _Ratio(found.value, np.nan, np.zeros(len(order)), found.mcse)
        return None
