"""Finds the candidates' posteriors on the same units, and ranks them by LOO, WAIC or evidence."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import xarray as xr

from pymc_occam.api.arguments import Model
from pymc_occam.errors import OccamError, UnsupportedModelError, for_each, for_each_name
from pymc_occam.markov.model import models_on_same_steps
from pymc_occam.notes import ModelNote, Note, PosteriorNote
from pymc_occam.optimize.fit import Fit
from pymc_occam.posterior.approximation import Posterior, Wanted
from pymc_occam.posterior.model import ModelReader
from pymc_occam.posterior.pointwise import Partition
from pymc_occam.posterior.psis import Evidence, UnitScores
from pymc_occam.posterior.sampler import CHAINS, DRAWS
from pymc_occam.posterior.traces import Trace, check_row_labels, is_trace, read_trace
from pymc_occam.pymc_model.datatree import TraceLayout
from pymc_occam.runtime import Runner, Seed, substream
from pymc_occam.runtime.workers import Cloudpickled
from pymc_occam.selection.candidates import needs_repeating
from pymc_occam.selection.distribution import Distributions, describe_distributions
from pymc_occam.selection.evidence import rank_by_evidence
from pymc_occam.selection.leave_out import (
    ScoredPosterior,
    check_units,
    rank_posteriors,
    score_posteriors,
    score_trace,
    shared_units,
)
from pymc_occam.selection.penalties import PenaltyOptions, PosteriorPenalty, PredictivePenalty
from pymc_occam.selection.predictive import Predictive, replicate
from pymc_occam.selection.ranking import Ranking
from pymc_occam.selection.units import UnitChoice, Units

# A trace's groups that are as large as its draws times the data, and that a result does not keep.
_POINTWISE = ("log_likelihood", "posterior_predictive")
# The data sets that are drawn from a posterior for plots.
_REPLICATES = 1000


@dataclass
class _OfModel(Predictive):
    """A posterior found from a model, or from draws and their model."""

    posterior: Posterior
    layout: TraceLayout
    notes: tuple[Note, ...]
    seed: Seed

    @cached_property
    def replicates(self) -> np.ndarray:
        own, rng = self.posterior, substream(self.seed)
        return replicate(own.likelihood, own.parameters(_REPLICATES, rng), rng)

    def datatree(self) -> xr.DataTree:
        own, rng = self.posterior, substream(self.seed)
        if own.chains is not None:
            return own.chains
        theta = own.parameters(CHAINS * DRAWS, rng)
        return self.layout.datatree(own.likelihood, theta, CHAINS, rng, own.method)

    def scored(self) -> ScoredPosterior[UnitScores]:
        # The units have their own note of missing values.
        notes = tuple(note for note in self.notes if note.code is not ModelNote.MISSING)
        return self._trusted(self.posterior.scores, notes)

    def evidence(self) -> ScoredPosterior[Evidence]:
        return self._trusted(self.posterior.evidence, self.notes)

    def _trusted[T](self, scores: T, notes: tuple[Note, ...]) -> ScoredPosterior[T]:
        own, error = self.posterior, self.posterior.error
        if fault := own.fault(isinstance(scores, Evidence)):
            error, notes = np.inf, (*notes, PosteriorNote.FAILED_DIAGNOSTICS(fault=fault))
        samples = max(len(own.draws.u), CHAINS * DRAWS)
        return ScoredPosterior(scores, samples, own.method, error, notes)


class _OfTrace(Predictive):
    """A posterior known only through its draws' log-likelihood."""

    def __init__(self, trace: Trace, scores: ScoredPosterior[UnitScores]) -> None:
        super().__init__(trace.replicates())
        self.scores = scores
        self.tree = trace.tree.drop_nodes(_POINTWISE, errors="ignore")

    def datatree(self) -> xr.DataTree:
        return self.tree

    def scored(self) -> ScoredPosterior[UnitScores]:
        return self.scores

    def evidence(self) -> ScoredPosterior[Evidence]:
        raise _no_evidence()


@dataclass
class Posteriors(Cloudpickled):
    """Each candidate's posterior. `units` are what LOO leaves out; `unit` is the user's choice."""

    members: dict[str, _OfModel | _OfTrace]
    units: Units
    unit: UnitChoice
    seed: Seed
    fits: dict[str, Fit] = field(default_factory=dict)

    def ranking(self, penalty: PosteriorPenalty, draws: int, runner: Runner) -> Ranking:
        if not isinstance(penalty, PredictivePenalty):
            found = for_each(lambda x: x.evidence(), self.members)
            return rank_by_evidence(found, self.unit, draws, self.seed, runner)
        check_units(self.units)
        scored = for_each(lambda x: x.scored(), self.members)
        return rank_posteriors(
            score_posteriors(scored, self.units, draws, self.seed), penalty, runner
        )

    def that_have(self, penalty: PosteriorPenalty) -> tuple["Posteriors", dict[str, str]]:
        """The members that a penalty can be computed for, and why it cannot for the others."""
        reasons = {}
        for name, member in self.members.items():
            try:
                if isinstance(penalty, PredictivePenalty):
                    check_units(self.units)
                    member.scored()
                else:
                    member.evidence()
            except OccamError as error:
                reasons[name] = error.reason
        members = {name: x for name, x in self.members.items() if name not in reasons}
        return replace(self, members=members), reasons

    def datatrees(self) -> dict[str, xr.DataTree]:
        return {name: x.datatree() for name, x in self.members.items()}

    @property
    def distributions(self) -> Distributions:
        return describe_distributions(self.units, self.members)


def find_posteriors(
    candidates: Mapping[str, Model],
    penalties: Sequence[PosteriorPenalty],
    unit: UnitChoice,
    options: PenaltyOptions,
    backend: str | None,
    runner: Runner,
    strict: bool = True,
) -> Posteriors:
    """One posterior for each candidate, by a method that serves all the `penalties`.

    Unless `strict`, a model that has no evidence still gets its posterior.
    """
    predictive = [isinstance(x, PredictivePenalty) for x in penalties]
    wanted = Wanted(leave_out=any(predictive), evidence=not all(predictive))
    candidates, notes = models_on_same_steps(candidates)
    read = for_each(partial(_read, wanted=wanted, backend=backend, mcse=options.mcse), candidates)
    models = {name: x for name, x in read.items() if isinstance(x, ModelReader)}
    if needs_repeating([x.observed for x in read.values()], unit):
        for_each(ModelReader.repeat_rows, models)
    units = shared_units({name: x.observed for name, x in read.items()}, unit)
    units = replace(units, notes=(*notes, *units.notes))
    check_row_labels({name: x for name, x in read.items() if isinstance(x, Trace)})
    if wanted.leave_out and strict:
        check_units(units)
    wanted = wanted._replace(leave_out=wanted.leave_out and units.counts.sum() > 1)

    def start(name: str) -> Callable | None:
        of_entry = np.full(len(units.alignment.datasets[name].values), -1)
        of_entry[units.alignment.entries[name]] = units.of_entry
        model, partition = models[name], Partition(of_entry, units.counts)
        return model.start(partition, wanted, strict, options.seed, name)

    tasks = for_each_name(start, models).values()
    found = runner.map(_run, None, tasks, description="Finding posteriors")
    done = dict(zip(models, found, strict=True))

    def finish(name: str) -> _OfModel | _OfTrace:
        if isinstance(given := read[name], Trace):
            return _OfTrace(given, score_trace(name, given, units, runner, "trace" * bool(models)))
        result = given.finish(done[name], runner)
        if isinstance(result, Posterior):
            return _OfModel(result, given.layout, given.notes, options.seed)
        # A trace has one term for a count of trials, where a likelihood has one for each cell.
        datasets = units.alignment.datasets | {name: result.observed}
        scores = score_trace(name, result, shared_units(datasets, unit), runner, given.sampler)
        notes = (*given.notes, *scores.notes)
        return _OfTrace(result, scores._replace(notes=notes))

    return Posteriors(for_each_name(finish, read), units, unit, options.seed)


def _read(
    given: Model, wanted: Wanted, backend: str | None, mcse: float | None
) -> ModelReader | Trace:
    if not is_trace(given):
        return ModelReader(given, backend, mcse)
    if wanted.evidence:
        raise _no_evidence()
    return read_trace(given)


def _run(_: None, task: Callable | None) -> Posterior | OccamError | None:
    return task() if task else None


def _no_evidence() -> UnsupportedModelError:
    return UnsupportedModelError(
        "Draws alone do not give the evidence, which needs the priors. Pass the model, or "
        "Candidate(model, idata=trace)."
    )
