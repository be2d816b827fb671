"""A model's posterior by the first method that passes its checks, and the scores from it."""

import logging
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import ObservedData
from pymc_occam.errors import FitError, IncomparableError, OccamError, UnsupportedModelError
from pymc_occam.families import family_of
from pymc_occam.families.composite import is_standard
from pymc_occam.notes import ModelNote, Note, PosteriorNote
from pymc_occam.posterior.approximation import Approximation, Evidence
from pymc_occam.posterior.evidence import check_proper
from pymc_occam.posterior.log_likelihood import check_sampled_with, drawn_values, score_draws
from pymc_occam.posterior.pointwise import Partition, is_one_normal
from pymc_occam.posterior.psis import UnitScores
from pymc_occam.posterior.sampler import CHAINS, DRAWS, TARGET_ACCEPTS, chain_fault, sample
from pymc_occam.posterior.traces import MOST_EXAMINED, Trace
from pymc_occam.pymc_model.bambi import is_bambi, unwrap
from pymc_occam.pymc_model.candidate import Candidate
from pymc_occam.pymc_model.datatree import TraceLayout
from pymc_occam.pymc_model.latent.constant_priors import Reading
from pymc_occam.pymc_model.latent.find import is_improper
from pymc_occam.pymc_model.latent.probe import MANY
from pymc_occam.pymc_model.likelihood import GraphLikelihood
from pymc_occam.pymc_model.read import conditional, read_conditional, read_likelihood, read_observed
from pymc_occam.pymc_model.snapshot import take_snapshot
from pymc_occam.runtime import Runner, Seed, substream

_log = logging.getLogger(__name__)

# Draws whose mean gradient is so many of its own standard deviations from zero, and so many
# standard errors, are not of this posterior.
_MOST_PULL, _MOST_ERRORS = 0.3, 6.0
# Nor are those whose variance in some direction is wrong by this factor. The gradients that show
# it may evaluate so many elements, at between these numbers of draws.
_MOST_SPREAD, _STEIN_WORK, _STEIN_DRAWS = 1.5, 2e7, (500, 4000)
# Each draw costs an integral, which pays only if importance sampling suits the other coordinates.
_FEW_LEFT = 25
# A bridge's error is itself unreliable beyond so many nats.
_MOST_MCSE = 0.5
# What a reading says of a fit's estimates and its k.
_ABOUT_FITS = (
    ModelNote.UNUSED,
    ModelNote.FIXED_EFFECTS,
    ModelNote.SHARED_GROUPS,
    ModelNote.SUMMED,
)


class Wanted(NamedTuple):
    leave_out: bool
    evidence: bool


@dataclass
class Posterior:
    """An approximation and its scores. It needs no model of the user's, and so runs on any worker.

    Attributes
    ----------
    samplable
        Whether `pm.sample` would draw from the same posterior, should other methods fail.
    chains, chain_fault
        A sampler's draws, if those are what the approximation holds; and why they fail for LOO.
    """

    approximation: Approximation
    wanted: Wanted
    samplable: bool
    rng: np.random.Generator
    chains: xr.DataTree | None = None
    chain_fault: str = ""
    scores: UnitScores | None = None
    evidence: Evidence | None = None

    @np.errstate(all="ignore")
    def found(self) -> "Posterior | OccamError | None":
        """With its draws and scores; None if it needs a sampler; or why this reading fails."""
        own, wanted = self.approximation, self.wanted
        try:
            _ = wanted.leave_out and own.pointwise
            if not own.by_importance(self.rng):
                last = not self.samplable or (wanted.evidence and own.separated)
                if not (((last or own.tempers_quickly) and own.by_tempering(self.rng)) or last):
                    return None
            self.score(wanted)
        except UnsupportedModelError as error:
            return error
        return self

    def score(self, wanted: Wanted) -> None:
        if wanted.leave_out and self.scores is None:
            self.scores = self.approximation.leave_out(self.rng)
        if wanted.evidence and self.evidence is None:
            self.evidence = self.approximation.evidence(self.rng)

    def fault(self, for_evidence: bool) -> str:
        """Which diagnostic has failed, in words; empty if none has."""
        own = self.approximation
        if own.improper:
            return f"it is improper, so give {own.improper} a proper prior"
        fault = own.draws.fault or self.chain_fault
        if fault or self.chains is None or not for_evidence:
            return fault
        if self.evidence and self.evidence.estimate.mcse > _MOST_MCSE:
            return "bridge sampling could not find the evidence from the draws"
        if own.separated:
            return "chains do not weigh separate modes rightly, as the model alone would"
        return chain_fault(self.chains, own.draws.u)

    def to_datatree(self, layout: TraceLayout, rng: np.random.Generator) -> xr.DataTree:
        if self.chains is not None:
            return self.chains
        own = self.approximation
        return layout.datatree(own.rows, own.points(CHAINS * DRAWS, rng), CHAINS, rng, own.method)


class ModelReader:
    """A candidate under its own priors.

    It is read with as much integrated out as can be. If that fails it is read with less, and last
    only as a trace's log-likelihood, which is all that a chain of discrete variables allows.
    """

    def __init__(self, given: object, backend: str | None, mcse: float | None) -> None:
        self.backend, self.mcse = backend, mcse
        self.candidate, self._taken_as_priors = _with_roles(given)
        self.layout = TraceLayout.of(unwrap(self.candidate)[1], is_bambi(self.candidate.model))
        self._readings = _readings(self.candidate, backend)
        self._likelihood = next(self._readings, None)
        self._approximation: Approximation | None = None
        rows = self._likelihood and conditional(self._likelihood)
        self._observed = rows.observed if rows else read_observed(self.candidate)
        if self.candidate.idata is not None:
            check_sampled_with(self.candidate, self._observed, self.candidate.idata)

    @property
    def observed(self) -> ObservedData:
        """The data, with a block for each row that can be left out."""
        observed, own = self._observed, self._likelihood
        if isinstance(own, GraphLikelihood) and is_one_normal(own):
            return replace(observed, blocks=np.arange(len(observed.blocks)), dependence="")
        scored = np.unique(observed.rows[observed.scored])
        n = len(scored) if observed.frequencies is None else observed.frequencies[scored].sum()
        return replace(observed, by_trial=False, n=int(n))

    @property
    def notes(self) -> tuple[Note, ...]:
        own = self._likelihood.notes if self._likelihood else ()
        notes = tuple(note for note in own if note.code not in _ABOUT_FITS)
        names = self._taken_as_priors
        return (PosteriorNote.POTENTIAL_AS_PRIOR(names=names), *notes) if names else notes

    @property
    def sampler(self) -> str:
        return "pm.sample" if self.candidate.idata is None else "given draws"

    @property
    def _is_samplable(self) -> bool:
        return self.candidate.weights is None and self.candidate.var_names is None

    def repeat_rows(self) -> None:
        if self._likelihood:
            self._likelihood = self._likelihood.repeated()
            self._observed = conditional(self._likelihood).observed

    def start(
        self, units: Partition, wanted: Wanted, strict: bool, seed: Seed, name: str
    ) -> Posterior | None:
        """The work that needs no sampler, if there is any. Each name has a stream of its own.

        If `strict`, a model is refused at once if its evidence is wanted and it has none.
        """
        self._units, self._wanted = units, wanted
        self._rng = substream(seed, zlib.crc32(str(name).encode()))
        own = self._next()
        try:
            if wanted.evidence:
                check_proper(_for_evidence(own).density.prior)
        except UnsupportedModelError:
            if strict:
                raise
            self._wanted = wanted._replace(evidence=False)
        return self._posterior(own) if own and self.candidate.idata is None else None

    def finish(self, done: Posterior | OccamError | None, runner: Runner) -> Posterior | Trace:
        """Go on from what `start` began, to other readings and then to the sampler."""
        while isinstance(done, OccamError):
            self._give_up(done)
            if not (own := self._next()) and not self._wanted.leave_out:
                raise done
            done = self._posterior(own).found() if own else None
        return done or self._sampled(runner)

    def _posterior(
        self, own: Approximation, chains: xr.DataTree | None = None, fault: str = ""
    ) -> Posterior:
        return Posterior(own, self._wanted, self._is_samplable, self._rng, chains, fault)

    def _next(self) -> Approximation | None:
        """The approximation under the first reading that has not been given up."""
        while self._likelihood and not self._approximation:
            try:
                self._approximation = Approximation(self._likelihood, self._units, self.mcse)
            except UnsupportedModelError as error:
                self._give_up(error)
        return self._approximation

    def _give_up(self, reason: OccamError) -> None:
        _log.info("The model is read with less integrated out: %s", reason)
        self._approximation, self._likelihood = None, next(self._readings, None)
        if self._likelihood and self._observed.is_repeated:
            self._likelihood = self._likelihood.repeated()

    def _sampled(self, runner: Runner) -> Posterior | Trace:
        if self.candidate.idata is not None:
            return self._from_chains(self.candidate.idata)
        if not self._is_samplable:
            raise FitError(
                "Only pm.sample can draw from this posterior, and it does not see `weights` or "
                "`var_names`. Write them into the model."
            )
        for attempt, target_accept in enumerate(TARGET_ACCEPTS, 1):
            tree = sample(self.candidate, attempt * DRAWS, target_accept, self._rng, runner)
            found = self._from_chains(tree)
            fault = found.fault if isinstance(found, Trace) else found.fault(self._wanted.evidence)
            if not fault:
                break
            _log.info("With a target of %s, %s.", target_accept, fault)
        return found

    def _from_chains(self, tree: xr.DataTree) -> Posterior | Trace:
        """By the first reading whose parameters the draws have."""
        while own := self._next():
            variables = [p.variable for p in own.density.prior.parameters]
            try:
                if not variables:
                    own.by_importance(self._rng)
                    return self._posterior(own, tree)
                own.by_chains(
                    drawn_values(self.candidate, tree, variables), self.sampler, self._rng
                )
                _ = self._wanted.leave_out and own.pointwise
            except UnsupportedModelError as error:
                self._give_up(error)
            else:
                return self._posterior(own, tree, self._diagnose(own, tree))
        trace = score_draws(self.candidate, tree, self.backend, self._observed)
        return replace(trace, fault=chain_fault(tree, trace.log_likelihood))

    def _diagnose(self, own: Approximation, tree: xr.DataTree) -> str:
        density, draws = own.density, own.draws
        if not np.isfinite(draws.heights).all():
            raise IncomparableError(
                "Some of the draws are impossible under the model. Pass those that were sampled "
                "from this model and these data."
            )
        used = np.flatnonzero(density.weights[0])
        used = used[:: 1 + len(used) // MOST_EXAMINED]
        terms = [density.terms(draws.u[x])[:, used] for x in density.chunks(len(draws.u))]
        fault = chain_fault(tree, np.column_stack([np.vstack(terms), draws.heights]))
        return fault if fault or self.candidate.idata is None else _stein_fault(own)


def _for_evidence(own: Approximation | None) -> Approximation:
    if own is None:
        raise UnsupportedModelError(
            "The evidence needs a density for every variable, and bounds on any discrete one that "
            'cannot be summed out. Give it a bounded prior, or use penalty="loo".'
        )
    return own


def _stein_fault(own: Approximation) -> str:
    """By Stein's lemma the gradient has a mean of 0, and a covariance of -1 with the draws.

    The lemma fails for a density with jumps. Directions are chosen on half of the draws, and
    tested on the rest.
    """
    density, draws, space = own.density, own.draws, own.likelihood.space
    jumps = own.likelihood.constraints or space.breakpoints or space.choices
    if jumps or not density.terms.has_gradient:
        return ""
    step = 1 + len(draws.u) // int(np.clip(_STEIN_WORK / density.cost, *_STEIN_DRAWS) + 1)
    u, batches = draws.u[::step], np.unique(draws.batches[::step], return_inverse=True)[1]
    slopes = np.vstack([density.slope(u[x])[1] for x in density.chunks(len(u))])

    def certain(values: np.ndarray, kept: np.ndarray) -> np.ndarray:
        means = np.stack([values[batches == i].mean(axis=0) for i in np.unique(batches[kept])])
        return np.abs(means.mean(axis=0)) > _MOST_ERRORS * means.std(axis=0) / np.sqrt(len(means))

    pulled = np.abs(slopes.mean(axis=0)) > _MOST_PULL * slopes.std(axis=0)
    if (pulled & certain(slopes, batches >= 0)).any():
        return "the draws are not centred on this model's posterior"
    spread, tested = u.std(axis=0), batches % 2 == 0
    if not spread.all():
        return "the draws do not vary"
    x, g = (u - u.mean(axis=0)) / spread, slopes * spread
    products = np.nan_to_num(x[~tested].T @ g[~tested])
    axes = np.hstack([np.eye(len(spread)), np.linalg.eigh(products + products.T)[1]])
    ratios = -(x @ axes) * (g @ axes)
    mean = ratios[tested].mean(axis=0)
    if (((mean > _MOST_SPREAD) | (mean < 1 / _MOST_SPREAD)) & certain(ratios - 1, tested)).any():
        return "the draws do not have the spread of this model's posterior"
    return ""


def _with_roles(given: object) -> tuple[Candidate, tuple[str, ...]]:
    """The candidate in which a Potential with no role, and no array of data in it, is a prior."""
    candidate = given if isinstance(given, Candidate) else Candidate(given)
    if is_bambi(candidate.model):
        return candidate, ()
    model, roles = unwrap(candidate)[1], dict(candidate.potentials or {})

    def holds_data(potential: Variable) -> bool:
        return any(
            x in model.observed_RVs
            or x in model.data_vars
            or (isinstance(x, Constant) and np.size(x.data) > 2)
            for x in ancestors([potential], blockers=model.free_RVs)
        )

    names = tuple(x.name for x in model.potentials if x.name not in roles and not holds_data(x))
    return replace(candidate, potentials=roles | dict.fromkeys(names, "prior")), names


def _readings(candidate: Candidate, backend: str | None) -> Iterator[Likelihood]:
    """The likelihood with ever less integrated out. The posterior is the same under each."""
    tried: list[list[str]] = []
    for latent in _latent_choices(candidate):
        try:
            declared = replace(candidate, latent=latent)
            likelihood = read_likelihood(declared, backend=backend, priors=True)
        except (UnsupportedModelError, FitError) as error:
            _log.info("The model cannot be read with latent=%r: %s", latent, error)
            continue
        reading = cast(Reading, likelihood.source)
        tried.append(sorted(variable.name for variable in reading.latent))
        # An integral would take a hand-written prior's total to be one.
        if tried[-1] in tried[:-1] or not all(is_standard(v.dist) for v in reading.latent):
            continue
        if reading.again and (names := _populations(reading)):
            with suppress(UnsupportedModelError):
                yield reading.again(names)
        yield likelihood
        if not reading.latent:
            return
    try:
        yield read_conditional(candidate, backend)
    except (UnsupportedModelError, FitError) as error:
        _log.info("The model cannot be read given its discrete variables: %s", error)


def _latent_choices(candidate: Candidate) -> Iterator[Sequence[str] | None]:
    """As a fit would choose; then the long Normal vectors, if they leave few others; then none."""
    yield candidate.latent
    if candidate.latent is None:
        free = take_snapshot(unwrap(candidate)[1]).free
        normal = [
            v for v in free if v.start.size >= MANY and family_of(v.dist).distribution is pm.Normal
        ]
        if normal and sum(v.start.size for v in free if v not in normal) <= _FEW_LEFT:
            yield [v.name for v in normal]
    if candidate.latent != ():
        yield ()


def _populations(reading: Reading) -> list[str]:
    """The vectors with a value for each of many groups under a constant prior."""
    long = [v for v in reading.vectors if v.start.size >= MANY and not is_improper(v)]
    terms = reading.terms() if long else None
    return [v.name for v in long if terms and is_standard(v.dist) and terms.population(v)]
