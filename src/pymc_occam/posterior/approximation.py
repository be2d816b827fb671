"""One reading of a model, its posterior by a method that suits it, and what that gives."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import ObservedData
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.marginal.conditional import with_counts
from pymc_occam.marginal.integral import Integral, group_rows
from pymc_occam.marginal.integrator import WarmStart
from pymc_occam.marginal.likelihood import MarginalLikelihood
from pymc_occam.marginal.rules import fine_enough
from pymc_occam.posterior.density import Draws, Estimate, PosteriorDensity
from pymc_occam.posterior.evidence import improper_coordinates, log_prior_mass, vagueness
from pymc_occam.posterior.importance import adapt, bridge_sample, importance_sample
from pymc_occam.posterior.leave_out import leave_out
from pymc_occam.posterior.modes import find_modes
from pymc_occam.posterior.pointwise import Partition, Pointwise, read_pointwise
from pymc_occam.posterior.propriety import is_improper
from pymc_occam.posterior.psis import STRETCHES, UnitScores
from pymc_occam.posterior.tempering import temper
from pymc_occam.pymc_model.prior import Prior
from pymc_occam.pymc_model.read import conditional

_log = logging.getLogger(__name__)

EXACT, IMPORTANCE, TEMPERING = "exact", "importance sampling", "tempering"
# The Monte Carlo errors that are asked by default, in nats.
LOO_MCSE, EVIDENCE_MCSE = 0.08, 0.02
# No Student mixture follows a posterior in more coordinates than this, or more discrete ones.
_MOST_COORDINATES, _MOST_DISCRETE = 120, 3
# A first sample evaluates about so many elements, between these numbers of draws.
_FIRST_WORK, _FIRST_DRAWS = 2e6, (1000, 8000)
# A default error is pursued up to so many elements, which take a few seconds; and any error up
# to so many draws, and so many numbers in a matrix of draws by units.
_DEFAULT_WORK, _MOST_DRAWS, _MOST_NUMBERS = 1e8, 2_000_000, 1e9
# Tempering is quicker than compiling and sampling up to so many coordinates and elements.
_FEW_COORDINATES, _FEW_ELEMENTS = 16, 2500
_TEMPERED_DRAWS = 2000
# The draws at which an integral's error is measured; and those that give a posterior mean.
_PROBES, _AVERAGED = 16, 2000
# The share of draws at which an integral may fail, since tails have huge spreads in them.
_MOST_FAILED = 0.05
# An iterated integral's error is about the square of this.
_PRECISION = 2e-4


class Evidence(NamedTuple):
    """The log marginal likelihood; and the posterior mean of each of `observed`'s terms."""

    estimate: Estimate
    terms: np.ndarray
    observed: ObservedData
    vagueness: dict[str, float]


class Approximation:
    """The posterior of a likelihood's parameters, given the entries that are in some unit.

    Attributes
    ----------
    rows
        The likelihood given any latent variables.
    error
        In nats, that of the integral over those.
    separated
        Whether there may be separate modes, which chains would not weigh rightly.
    improper
        The variables with improper priors, if the posterior has been found to be improper too.
    """

    draws: Draws
    improper: str = ""

    def __init__(self, likelihood: Likelihood, units: Partition, mcse: float | None) -> None:
        self.units, self.mcse, self.rows = units, mcse, conditional(likelihood)
        self.method, self.error, concave = "", 0.0, likelihood.hints.unimodal
        if (extra := self.rows.observed.scored & (units.of_entry < 0)).any():
            self.rows = self.rows.with_observed(self.rows.observed.conditioned_on(extra))
        parameters = self.rows.layout.parameters
        if isinstance(likelihood, MarginalLikelihood):
            # A prior is on a scale, and not on the variance that a fit climbs.
            joint = replace(likelihood.joint, squared=np.zeros(likelihood.space.size, dtype=bool))
            integrator, concave = (
                with_counts(likelihood.first, self.rows.observed.counts),
                likelihood.hints.linear,
            )
            parameters = [p for p in parameters if p.span.start >= joint.size]
            integrator = integrator.roughly(_PRECISION)
            integrator.model.observed = self.rows.observed
            grouped = group_rows(integrator.model, likelihood.observed.dependence)
            likelihood = Integral(joint, integrator, *grouped)
        else:
            likelihood = self.rows
        self.separated = likelihood.hints.mixture or bool(likelihood.hints.structural_starts)
        prior = Prior(self.rows, parameters)
        self.density = PosteriorDensity(prior, likelihood, concave and not self.rows.potentials)

    @property
    def likelihood(self) -> Likelihood:
        return cast(Likelihood, self.density.likelihood)

    @cached_property
    def pointwise(self) -> Pointwise:
        return read_pointwise(self.likelihood, self.rows, self.units)

    def by_importance(self, rng: np.random.Generator) -> bool:
        """Whether an importance sample from the modes passes its checks."""
        if not (size := self.density.space.size):
            self._refine(u := np.zeros((1, 0)))
            heights, only = self.density(u), np.zeros(1, dtype=int)
            self.draws = Draws(u, np.ones(1), heights, only, Estimate(float(heights[0]), 0.0))
            self.method = EXACT
            return True
        if size > _MOST_COORDINATES or len(self.density.prior.discrete) > _MOST_DISCRETE:
            return False
        warm = self.likelihood.integrator.start if self._is_integral else WarmStart()  # type: ignore[attr-defined]
        warm.follows = True
        mixture, complete = find_modes(self.density, rng)
        warm.follows, self.separated = False, self.separated or len(mixture.shares) > 1
        if not complete:
            return False
        self._refine(
            np.vstack([mixture.centres[np.argmax(mixture.shares)], mixture.draw(_PROBES, rng)])
        )
        if (proposal := adapt(self.density, mixture, rng)) is None:
            return False
        count = int(np.clip(_FIRST_WORK / self.density.cost, *_FIRST_DRAWS))
        draws = importance_sample(self.density, proposal, max(count, 50 * size), rng)
        if draws.fault:
            _log.info("Importance sampling is given up: %s.", draws.fault)
            return False
        if self._is_integral and len(draws.u) < (1 - _MOST_FAILED) * count and not self.is_limited:
            raise UnsupportedModelError("The integral fails in a part of the posterior.")
        self.draws, self.method = draws, IMPORTANCE
        return True

    @property
    def tempers_quickly(self) -> bool:
        density = self.density
        return density.space.size <= _FEW_COORDINATES and density.cost <= _FEW_ELEMENTS

    def by_tempering(self, rng: np.random.Generator) -> bool:
        self.draws, self.method = temper(self.density, _TEMPERED_DRAWS, rng), TEMPERING
        self._refine(self.draws.u[self.draws.resampled(_PROBES, rng)], reweigh=True)
        return not self.draws.fault

    def by_chains(
        self, values: Mapping[str, np.ndarray], method: str, rng: np.random.Generator
    ) -> None:
        """Take a sampler's draws of the variables, chain after chain."""
        u = self.density.from_box(self.density.prior.locate(values), rng)
        self._refine(u[:: 1 + len(u) // _PROBES])
        count, heights = len(u), self.density(u)
        batches = np.arange(count) * min(count, STRETCHES) // count
        self.draws = Draws(u, np.full(count, 1 / count), heights, batches)
        self.method = method

    def leave_out(self, rng: np.random.Generator) -> UnitScores:
        flat = improper_coordinates(self.density.prior)
        if flat.any():
            u = self.draws.u[self.draws.resampled(50 + 2 * flat.sum(), rng)]
            if is_improper(self.density, flat, u):
                self.improper, flat = self.density.prior.space.describe(flat), np.zeros_like(flat)

        def scores() -> tuple[UnitScores, float]:
            copies = self.units.copies
            found = leave_out(self.density, self.draws, self.pointwise, copies, flat, rng)
            return found, found.loo_mcse

        return self._precisely(scores, LOO_MCSE, rng)

    def evidence(self, rng: np.random.Generator) -> Evidence:
        def mass() -> tuple[Estimate, float]:
            found = self.draws.log_mass
            if self.method not in (EXACT, IMPORTANCE):
                bridged = bridge_sample(self.density, self.draws, rng)
                found = bridged if found is None or _is_sharper(bridged, found) else found
            assert found is not None
            return found, found.mcse

        total = self._precisely(mass, EVIDENCE_MCSE, rng)
        prior = log_prior_mass(self.density.prior, (self.mcse or EVIDENCE_MCSE) / 2, rng)
        value = total.value - prior.value + self.rows.observed.offsets.sum()
        chosen, times = np.unique(self.draws.resampled(_AVERAGED, rng), return_counts=True)
        theta, likelihood = self.density.to_box(self.draws.u[chosen]), self.likelihood
        terms = sum(times[x] @ likelihood.terms(theta[x]) for x in likelihood.chunks(len(theta)))
        return Evidence(
            Estimate(float(value), float(np.hypot(total.mcse, prior.mcse))),
            np.asarray(terms) / _AVERAGED,
            likelihood.observed,
            vagueness(self.density, self.draws, likelihood.observed.n, rng),
        )

    def parameters(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Equally weighted draws of the coordinates of `likelihood`."""
        draws = self.draws
        needed = min(
            len(draws.u) * count / draws.effective_size, _DEFAULT_WORK / 5 / self.density.cost
        )
        if draws.proposal and needed > len(draws.u):
            draws = importance_sample(self.density, draws.proposal, int(needed), rng)
        return self.density.to_box(draws.u[draws.resampled(count, rng)])

    def points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Equally weighted draws of the coordinates of `rows`, latent ones included."""
        theta, likelihood = self.parameters(count, rng), self.likelihood
        return likelihood.given_the_data(theta, rng) if isinstance(likelihood, Integral) else theta

    @property
    def _is_integral(self) -> bool:
        return isinstance(self.likelihood, Integral)

    @property
    def is_limited(self) -> bool:
        return bool(self.rows.potentials) or self.likelihood.constraints is not None

    def _refine(self, u: np.ndarray, reweigh: bool = False) -> None:
        """Use a rule that is fine enough at these points, of which the first is typical."""
        if not isinstance(likelihood := self.likelihood, Integral):
            return
        theta = self.density.to_box(
            u[self.density.prior.log_density(self.density.to_box(u))[:, 0] > -np.inf]
        )
        integrator, self.error = fine_enough(likelihood.integrator, theta)
        if integrator is not likelihood.integrator:
            refined = likelihood.with_integrator(integrator)
            self.density = PosteriorDensity(self.density.prior, refined, self.density.concave)
            vars(self).pop("pointwise", None)
            if reweigh:
                self.draws = self.draws.under(self.density(self.draws.u))

    def _precisely[T](
        self, compute: Callable[[], tuple[T, float]], default: float, rng: np.random.Generator
    ) -> T:
        """The result, from more draws if its error is too large and more can be had."""
        goal, (found, error) = self.mcse or default, compute()
        most = min(_MOST_DRAWS, _MOST_NUMBERS / len(self.units.copies))
        if self.mcse is None:
            most = min(most, _DEFAULT_WORK / self.density.cost, _MOST_DRAWS / 20)
        while error > goal and len(self.draws.u) < most / 1.5:
            count = int(min(1.3 * len(self.draws.u) * (error / goal) ** 2, most))
            if proposal := self.draws.proposal:
                self.draws = importance_sample(self.density, proposal, count, rng)
            elif self.method == TEMPERING and (self.mcse or error > 3 * goal):
                self.draws = temper(self.density, min(count, 4 * len(self.draws.u)), rng)
                most = most if self.mcse else 0
            else:
                break
            found, error = compute()
            most = min(most, len(self.draws.u)) if count >= int(most) else most
        return found


def _is_sharper(bridged: Estimate, tempered: Estimate) -> bool:
    """A bridge is far more precise than tempering, unless its mixture has missed the draws."""
    agrees = abs(bridged.value - tempered.value) < 4 * np.hypot(bridged.mcse, tempered.mcse)
    return bool(agrees and bridged.mcse < tempered.mcse)
