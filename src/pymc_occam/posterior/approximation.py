"""The posterior under one reading of a model, by the first method that passes its checks."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple, cast

import numpy as np
import xarray as xr

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.sparse import by_unit
from pymc_occam.core.student_mixture import log_sum_exp
from pymc_occam.errors import OccamError, UnsupportedModelError
from pymc_occam.marginal.conditional import with_counts
from pymc_occam.marginal.integral import Integral, group_rows
from pymc_occam.marginal.integrator import WarmStart
from pymc_occam.marginal.likelihood import MarginalLikelihood
from pymc_occam.marginal.rules import fine_enough
from pymc_occam.posterior.density import Draws, Estimate, PosteriorDensity
from pymc_occam.posterior.evidence import (
    check_proper,
    improper_coordinates,
    log_prior_mass,
    vagueness,
)
from pymc_occam.posterior.importance import adaptive_sample, bridge_sample, importance_sample
from pymc_occam.posterior.leave_out import leave_out
from pymc_occam.posterior.modes import find_modes
from pymc_occam.posterior.pointwise import Partition, Pointwise, read_pointwise
from pymc_occam.posterior.propriety import has_endless_ridge, is_improper
from pymc_occam.posterior.psis import STRETCHES, Evidence, UnitScores
from pymc_occam.posterior.sampler import chain_fault
from pymc_occam.posterior.tempering import temper
from pymc_occam.pymc_model.prior import Prior
from pymc_occam.pymc_model.read import conditional

EXACT, IMPORTANCE, TEMPERING = "exact", "importance sampling", "tempering"
# The Monte Carlo errors that are asked by default, in nats.
LOO_MCSE, EVIDENCE_MCSE = 0.08, 0.02
# No Student mixture follows a posterior in more coordinates than this, or more discrete ones.
_MOST_COORDINATES, _MOST_DISCRETE = 120, 3
# A default error is pursued up to so many elements and draws, which take a few seconds; and any
# error up to so many draws, and so many numbers in a matrix of draws by units.
_DEFAULT_WORK, _DEFAULT_DRAWS, _MOST_DRAWS, _MOST_NUMBERS = 1e8, 100_000, 2_000_000, 1e9
# A new sample is so many times what the error calls for, lest a third one be needed.
_MARGIN = 1.3
# Tempering is quicker than compiling and sampling up to so many coordinates and elements.
_FEW_COORDINATES, _FEW_ELEMENTS = 16, 2500
# Its draws; the factor by which they grow at most; and the excess of error that is worth it.
_TEMPERED_DRAWS, _MOST_GROWTH, _GROSS = 2000, 4, 3.0
# A bridge has failed beyond an error of so many nats, or so many errors from tempering's answer.
_MOST_MCSE, _APART = 0.5, 4.0
# The draws that show the error of an integral, and of each row's; and those for a posterior mean.
_PROBES, _TYPICAL, _AVERAGED = 16, 4, 2000
# Draws of the latent variables that give their effective number to a few per cent.
_WITH_EFFECTS = 200
# The share of draws at which an integral may fail, since tails have huge spreads in them.
_MOST_FAILED = 0.05
# An iterated integral's error is about the square of this.
_PRECISION = 2e-4


class Wanted(NamedTuple):
    leave_out: bool
    evidence: bool


class Posterior:
    """That of a likelihood's parameters, given the entries that are in some unit.

    It needs no model of the user's, and so runs on any worker.

    Attributes
    ----------
    rows, error
        The likelihood given any latent variables; and in nats, the error of the integral over them.
    separated
        Whether there may be separate modes, which chains would not weigh rightly.
    improper
        The variables with improper priors, if the posterior has been found to be improper too.
    chains
        A sampler's trace, if the draws are its.
    """

    draws: Draws
    chains: xr.DataTree | None = None
    improper: str = ""

    def __init__(
        self, likelihood: Likelihood, units: Partition, mcse: float | None, rng: np.random.Generator
    ) -> None:
        self.units, self.mcse, self.rng, self.rows = units, mcse, rng, conditional(likelihood)
        self.method, self.error, concave = "", 0.0, likelihood.hints.unimodal
        if (extra := self.rows.observed.scored & (units.of_entry < 0)).any():
            self.rows = self.rows.with_observed(self.rows.observed.conditioned_on(extra))
        parameters = self.rows.layout.parameters
        if isinstance(likelihood, MarginalLikelihood):
            # A prior is on a scale, and not on the variance that a fit climbs.
            joint = replace(likelihood.joint, squared=np.zeros(likelihood.space.size, dtype=bool))
            integrator = with_counts(likelihood.first, self.rows.observed.counts)
            parameters = [p for p in parameters if p.span.start >= joint.size]
            integrator, concave = integrator.roughly(_PRECISION), likelihood.hints.linear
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

    @np.errstate(all="ignore")
    def found(self, wanted: Wanted, samplable: bool) -> "Posterior | OccamError | None":
        """With its draws and scores; None if it needs a sampler; or why this reading fails.

        It is `samplable` if `pm.sample` would draw from the same posterior.
        """
        try:
            _ = wanted.leave_out and self.pointwise
            if not self.by_importance():
                last = not samplable or (wanted.evidence and self.separated)
                few = self.density.space.size <= _FEW_COORDINATES
                if not (last or (few and self.density.cost <= _FEW_ELEMENTS)):
                    return None
                self._temper()
                if self.draws.fault and not last:
                    return None
            self.score(wanted)
        except UnsupportedModelError as error:
            return error
        return self

    def score(self, wanted: Wanted) -> None:
        _ = wanted.leave_out and self.scores, wanted.evidence and self.evidence

    def fault(self, for_evidence: bool) -> str:
        """Which diagnostic has failed, in words; empty if none has."""
        if self.improper:
            return f"it is improper, so give {self.improper} a proper prior"
        if self.draws.fault or self.chains is None or not for_evidence:
            return self.draws.fault
        if "evidence" in vars(self) and self.evidence.mcse > _MOST_MCSE:
            return "bridge sampling could not find the evidence from the draws"
        if self.separated:
            return "chains do not weigh separate modes rightly, as the model alone would"
        return chain_fault(self.chains, self.draws.u)

    def by_importance(self) -> bool:
        """Whether an importance sample from the modes passes its checks."""
        if not (size := self.density.space.size):
            self._refine(u := np.zeros((1, 0)))
            heights, only = self.density(u), np.zeros(1, dtype=int)
            self.draws = Draws(u, np.ones(1), heights, only, Estimate(float(heights[0]), 0.0))
            self.method = EXACT
            return True
        if size > _MOST_COORDINATES or len(self.density.prior.discrete) > _MOST_DISCRETE:
            return False
        integral = self.likelihood if isinstance(self.likelihood, Integral) else None
        warm = integral.integrator.start if integral else WarmStart()
        warm.follows = True
        mixture, complete = find_modes(self.density, self.rng)
        warm.follows, self.separated = False, self.separated or len(mixture.shares) > 1
        if not complete:
            return False
        heaviest = mixture.centres[np.argmax(mixture.shares)]
        self._refine(np.vstack([heaviest, mixture.draw(_PROBES, self.rng)]))
        if (draws := adaptive_sample(self.density, mixture, self.rng)) is None:
            return False
        limited = self.rows.potentials or self.likelihood.constraints
        if integral and draws.lost > _MOST_FAILED and not limited:
            raise UnsupportedModelError("The integral fails in a part of the posterior.")
        self.draws, self.method = draws, IMPORTANCE
        return True

    def by_chains(self, tree: xr.DataTree, values: Mapping[str, np.ndarray], method: str) -> None:
        """Take a sampler's draws of the variables, chain after chain."""
        u = self.density.from_box(self.density.prior.locate(values), self.rng)
        self._refine(u[:: 1 + len(u) // _PROBES])
        batches = np.arange(len(u)) * min(len(u), STRETCHES) // len(u)
        self.draws = Draws(u, np.full(len(u), 1 / len(u)), self.density(u), batches)
        self.chains, self.method = tree, method

    @cached_property
    def scores(self) -> UnitScores:
        density, rng = self.density, self.rng
        flat = improper_coordinates(density.prior)
        if flat.any() and (
            is_improper(density, flat, self.draws, rng)
            or (not density.concave and has_endless_ridge(density, flat, self.draws))
        ):
            self.improper, flat = density.prior.space.describe(flat), np.zeros_like(flat)
        typical = density.to_box(self.draws.equally_weighted(_TYPICAL, rng))
        pointwise, error = self.pointwise.refined(typical)
        self.error += error
        while True:
            found = leave_out(self.density, self.draws, pointwise, self.units.copies, flat, rng)
            if not self._lengthened(found.loo_mcse / (self.mcse or LOO_MCSE)):
                return found._replace(p_latent=self._p_latent(found.lppd))

    def _p_latent(self, lppd: np.ndarray) -> float:
        """What the lppd gains if the latent variables are drawn given all units, as in ArviZ."""
        if not isinstance(own := self.likelihood, Integral):
            return 0.0
        rng, observed = self.rng.spawn(1)[0], self.rows.observed
        theta = self.density.to_box(self.draws.equally_weighted(_WITH_EFFECTS, rng))
        points, members = own.given_the_data(theta, rng), self.units.members(observed)
        parts = (by_unit(members, self.rows.terms(points[x])) for x in self.rows.chunks(len(theta)))
        sums = reduce(np.logaddexp, (log_sum_exp(np.fmax(x, -np.inf), 0) for x in parts))
        gains = sums - np.log(len(theta)) + self.pointwise.offsets - lppd
        return float(self.units.copies @ np.where(np.isfinite(gains), gains, 0.0))

    @cached_property
    def evidence(self) -> Evidence:
        check_proper(self.density.prior)
        goal, rng, total = self.mcse or EVIDENCE_MCSE, self.rng, self._log_mass()
        while self._lengthened(total.mcse / goal):
            total = self._log_mass()
        prior, likelihood = log_prior_mass(self.density.prior, goal / 2, rng), self.likelihood
        u, times = np.unique(
            self.draws.equally_weighted(_AVERAGED, rng), axis=0, return_counts=True
        )
        theta, shares = self.density.to_box(u), times / _AVERAGED
        parts = likelihood.chunks(len(u))
        return Evidence(
            float(total.value - prior.value + self.rows.observed.offsets.sum()),
            float(np.hypot(total.mcse, prior.mcse)),
            np.asarray(sum(shares[x] @ likelihood.terms(theta[x]) for x in parts)),
            likelihood.observed,
            vagueness(self.density, self.draws, likelihood.observed.n, rng),
        )

    def parameters(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Equally weighted draws of the coordinates of `likelihood`, with few repeats if cheap."""
        draws, most = self.draws, max(_DEFAULT_WORK / 5 / self.density.cost, count / 4)
        needed, u = min(len(draws.u) * count / draws.effective_size, most), draws.u[:0]
        if draws.proposal and (lacking := needed - len(draws.u)) > len(draws.u) / 2:
            more = importance_sample(self.density, draws.proposal, lacking, rng)
            u = more.equally_weighted(int(count * lacking / needed), rng)
        u = np.vstack([u, draws.equally_weighted(count - len(u), rng)])
        return self.density.to_box(rng.permutation(u))

    def _log_mass(self) -> Estimate:
        """A bridge is far more precise than tempering, unless its mixture has missed the draws."""
        own = self.draws.log_mass
        if own and self.method != TEMPERING:
            return own
        bridged = bridge_sample(self.density, self.draws, self.rng)
        if own and not abs(bridged.value - own.value) < _APART * np.hypot(bridged.mcse, own.mcse):
            return own
        return own if own and own.mcse < bridged.mcse else bridged

    def _temper(self) -> None:
        self.draws, self.method = temper(self.density, _TEMPERED_DRAWS, self.rng), TEMPERING
        if self._refine(self.draws.equally_weighted(_PROBES, self.rng)):
            self.draws = temper(self.density, _TEMPERED_DRAWS, self.rng)

    def _refine(self, u: np.ndarray) -> bool:
        """Whether a finer rule is needed at these points, of which the first is typical."""
        if not isinstance(likelihood := self.likelihood, Integral):
            return False
        prior, theta = self.density.prior, self.density.to_box(u)
        possible = prior.log_density(theta)[:, 0] > -np.inf
        integrator, self.error = fine_enough(likelihood.integrator, theta[possible])
        if changed := integrator is not likelihood.integrator:
            refined = likelihood.with_integrator(integrator)
            self.density = PosteriorDensity(prior, refined, self.density.concave)
            vars(self).pop("pointwise", None)
        return changed

    def _lengthened(self, excess: float) -> bool:
        """Whether more draws were made, for an error that is so many times too large."""
        draws, tempered = self.draws, self.method == TEMPERING
        most = min(_MOST_DRAWS, _MOST_NUMBERS / len(self.units.copies))
        if self.mcse is None:
            most = min(most, _DEFAULT_WORK / self.density.cost, _DEFAULT_DRAWS)
            # A tempered draw costs hundreds of evaluations, so only a gross excess is mended, once.
            if tempered and (excess < _GROSS or len(draws.u) > _TEMPERED_DRAWS):
                return False
        made = len(draws.u) / (1 - draws.lost)
        if not (excess > 1 and made * _MARGIN < most and (draws.proposal or tempered)):
            return False
        count = int(min(_MARGIN * made * excess**2, most))
        if draws.proposal:
            self.draws = importance_sample(self.density, draws.proposal, count, self.rng)
        else:
            self.draws = temper(self.density, min(count, _MOST_GROWTH * len(draws.u)), self.rng)
        return True
