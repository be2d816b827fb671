"""Importance weights whose mean is the normaliser.

Draw θ from a proposal π, and data y from f(· | θ). Then C = E[max f(y | ·) / m(y)], where m is the
marginal likelihood under π. m(y) is estimated by importance sampling around the posterior mode,
with the θ that made y among the points. That makes the reciprocal of the estimate unbiased,
provided that the other points are placed by y alone.

A table with nearly as many parameters as cells is better served by counts that are drawn without
regard to the model. Their probability is known, and the weights are bounded.
"""

from dataclasses import dataclass, replace

import numpy as np

from pymc_occam.core.differentiable import DataSets
from pymc_occam.core.likelihood import Problem, SearchHints
from pymc_occam.core.numerics import scaled_eigenvectors
from pymc_occam.core.observed import Data
from pymc_occam.core.space import ParameterSpace
from pymc_occam.core.student_mixture import (
    StudentMixture,
    log_sum_exp,
    student_draws,
    student_log_density,
)
from pymc_occam.core.transforms import UnconstrainingTransform
from pymc_occam.errors import FitError
from pymc_occam.nml.experiment import Experiment, shortfalls, with_unit_weight
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.curvature import scaled_to_fall
from pymc_occam.optimize.maximise import Maxima, maximise
from pymc_occam.optimize.multistart import Multistart
from pymc_occam.optimize.newton import Quadratics, newton, score

# The tails of the points about a mode: heavier than a posterior's usually are.
_FREEDOM = 7.0
_ROUGHLY = AscentSettings(tolerance=2e-2, kinks=False, ridge=1e-8, passes=60)
_KEPT_POINTS = 4
# Points that are scored against every saturated draw to find it a start.
_POOL = 1024
# Six agreeing starts. Plans with fewer are those that a pilot has shown to be enough.
_CONFIDENCE = 0.999


@dataclass(frozen=True)
class SamplingPlan:
    """The proposal, the points for each marginal likelihood, and the most starts for each fit.

    A data set whose greatest log-likelihood is above `ceiling` is counted elsewhere, and gets no
    weight. If the data are `saturated` draws, the proposal only supplies starts.
    """

    proposal: StudentMixture
    points: int
    starts: int
    tolerance: float
    ceiling: float = np.inf
    saturated: bool = False


@dataclass(frozen=True)
class Weights:
    """By data set.

    Attributes
    ----------
    by_start
        The log weight after each start, (starts, sets).
    tries
        The draws of θ that it took to find a possible one. The others have weight zero.
    unsettled
        What the best ascent was still gaining when it was stopped.
    ess
        The effective number of points behind the marginal likelihood.
    posterior
        A few draws in z from each data set's posterior.
    """

    by_start: np.ndarray
    tries: np.ndarray
    unsettled: np.ndarray
    ess: np.ndarray
    posterior: np.ndarray

    @property
    def logs(self) -> np.ndarray:
        return self.by_start[-1]

    @classmethod
    def joined(cls, parts: list["Weights"]) -> "Weights":
        by_start, *rest = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(np.hstack(by_start), *map(np.concatenate, rest))


def draw_weights(
    experiment: Experiment, plan: SamplingPlan, count: int, rng: np.random.Generator
) -> Weights:
    if plan.saturated and (drawn := experiment.draw_saturated(count, rng)):
        return _saturated_weights(experiment, plan, *drawn, rng)
    proposal, transform, size = plan.proposal, experiment.transform, experiment.size
    origin, tries = experiment.possible_draws(proposal, count, rng)
    sets = experiment.draw(transform.to_box(origin), rng)

    centre, root = _laplace(experiment, proposal, sets, rng)
    steps = student_draws((count, plan.points, size), _FREEDOM, rng)
    steps[:, 0] = np.linalg.solve(root, (origin - centre)[..., None])[..., 0]
    z = centre[:, None] + steps @ root.mT
    z[:, 0] = origin
    theta = transform.to_box(z)
    scores = experiment.scores(theta, sets)
    if not np.isfinite(scores[:, 0]).all():
        raise FitError(
            f"At some values of {experiment.names}, the data that the model draws round to values "
            "that it cannot score. Keep its scales and shapes further from zero."
        )
    ratios = scores + proposal.log_density(z.reshape(-1, size)).reshape(scores.shape)
    ratios -= student_log_density(np.vecdot(steps, steps), size, _FREEDOM)
    total = log_sum_exp(ratios, axis=1)
    log_marginal = total + np.linalg.slogdet(root)[1] - np.log(plan.points)

    merit, everyone = scores + experiment.log_luckiness(theta), np.arange(count)
    first = z[everyone, merit.argmax(axis=1)]
    tops, search = _suprema(experiment, plan, sets, first, rng)
    tops = np.maximum(tops, merit.max(axis=1))
    by_start = np.where(tops > plan.ceiling, -np.inf, tops - log_marginal)

    shares = np.exp(ratios - total[:, None])
    marks = (np.arange(_KEPT_POINTS) + rng.random((count, 1))) / _KEPT_POINTS
    picked = (np.cumsum(shares, axis=1)[:, None, :-1] < marks[:, :, None]).sum(axis=-1)
    ess = 1 / np.vecdot(shares, shares)
    return Weights(by_start, tries, shortfalls(search), ess, z[everyone[:, None], picked])


def _saturated_weights(
    experiment: Experiment,
    plan: SamplingPlan,
    sets: DataSets,
    log_probability: np.ndarray,
    rng: np.random.Generator,
) -> Weights:
    pool, ones = experiment.possible_draws(plan.proposal, _POOL, rng)[0], np.ones(len(sets))
    best, merit = experiment.best_of(experiment.transform.to_box(pool), sets)
    tops, search = _suprema(experiment, plan, sets, pool[best], rng)
    maxima = experiment.transform.from_box(search.ends.theta[search.leaders])
    by_start = np.maximum(tops, merit) - log_probability
    return Weights(by_start, ones, shortfalls(search), ones, maxima[:, None])


def _suprema(
    experiment: Experiment,
    plan: SamplingPlan,
    sets: DataSets,
    first: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, Multistart]:
    """The greatest likelihoods after each of the plan's starts, and the search that found them."""
    search = experiment.suprema(
        sets,
        first,
        plan.proposal,
        rng,
        tolerance=plan.tolerance,
        confidence=_CONFIDENCE,
        starts=plan.starts,
    )
    return np.pad(search.tops, [(0, plan.starts - len(search.tops)), (0, 0)], mode="edge"), search


def _laplace(
    experiment: Experiment, proposal: StudentMixture, sets: DataSets, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each posterior's mode and the root of its covariance. A poor answer costs only variance."""
    pool = experiment.possible_draws(proposal, 256 if sets.data is None else 24, rng)[0]
    merit = experiment.shared_scores(experiment.transform.to_box(pool), sets)
    starts = pool[np.argmax(merit + proposal.log_density(pool), axis=1)]
    posterior = _Posterior(experiment.likelihood, experiment.transform, proposal)
    weights = with_unit_weight(sets.weights)
    if (trials := experiment.scoring_trials) is None:
        found = maximise(posterior, starts, weights=weights, data=sets.data, settings=_ROUGHLY)
    else:
        found = posterior.by_scoring(starts, sets.weights, trials)
    # No direction may be much wider than the proposal itself, however flat it is at the mode.
    basis = np.where(np.isfinite(found.basis), found.basis, 0.0)
    stiffness = basis.mT @ proposal.stiffness(found.theta) @ basis
    values, vectors = np.linalg.eigh(stiffness)
    root = basis @ (vectors / np.sqrt(np.maximum(values / 2, 1.0))[:, None, :])
    lost = ~(np.linalg.slogdet(root)[1] > -np.inf) | ~np.isfinite(found.value)
    root[lost] = proposal.roots[0]
    if (rough := ~found.converged | (not experiment.likelihood.hints.smooth)).any():

        def height(z: np.ndarray) -> np.ndarray:
            scores = experiment.scores(experiment.transform.to_box(z), sets[rough])
            return scores + proposal.log_density(z.reshape(-1, z.shape[2])).reshape(scores.shape)

        root[rough] = scaled_to_fall(height, found.theta[rough], root[rough])
    return found.theta, root


class _Posterior(Problem):
    """The likelihood times a prior density, in the unconstrained coordinates z."""

    def __init__(
        self, base: Problem, transform: UnconstrainingTransform, prior: StudentMixture
    ) -> None:
        self.base, self.transform, self.prior, self.terms = base, transform, prior, self
        self.width, self.has_gradient = base.width, base.terms.has_gradient
        self.hints, self.constraints = SearchHints(smooth=True, unimodal=False), None
        infinity = np.full(base.space.size, np.inf)
        self.space = ParameterSpace(-infinity, infinity, prior.centres[0], base.space.labels)

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        terms = self.base.terms(self.transform.to_box(theta), data)
        return np.column_stack([terms, self.prior.log_density(theta)])

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        terms, gradient = self.base.terms.pullback(
            self.transform.to_box(theta), weights[:, :-1], data
        )
        density, pull = self.prior.slope(theta)
        return np.column_stack([terms, density]), gradient * self.transform.slope(theta) + pull

    def by_scoring(self, starts: np.ndarray, counts: np.ndarray, trials: np.ndarray) -> Maxima:
        """The modes for some tables of counts, with the information as their curvature."""

        def measure(z: np.ndarray, i: np.ndarray) -> Quadratics:
            value, gradient, bend = score(self.base, self.transform.to_box(z), counts[i], trials)
            slope, (density, pull) = self.transform.slope(z), self.prior.slope(z)
            bend = bend * slope[:, :, None] * slope[:, None, :] + self.prior.stiffness(z)
            return value + density, gradient * slope + pull, bend

        found = newton(measure, starts, self.space, _ROUGHLY)
        bend = np.nan_to_num(measure(found.theta, np.arange(len(starts)))[2], posinf=0, neginf=0)
        values, vectors = scaled_eigenvectors(bend)
        return replace(found, basis=vectors / np.sqrt(np.maximum(values, 1e-12))[:, None])

    def hessian(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None
    ) -> np.ndarray | None:
        if self.transform.bounded.any():
            return None
        hessian = self.base.hessian(theta, weights[:, :-1], data)
        return None if hessian is None else hessian - self.prior.stiffness(theta)
