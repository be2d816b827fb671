"""The columns of the table of criteria, from one fit a model. A cell that fails spoils no other."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from pymc_occam.core.observed import Kind, ObservedData
from pymc_occam.core.rows import tally
from pymc_occam.errors import IncomparableError, OccamError
from pymc_occam.notes import Note, PosteriorNote
from pymc_occam.posterior.traces import Trace
from pymc_occam.runtime import Runner, Seed
from pymc_occam.selection.align import align
from pymc_occam.selection.leave_out import (
    check_units,
    rank_posteriors,
    score_posteriors,
    score_trace,
    shared_units,
)
from pymc_occam.selection.penalties import (
    FitPenalty,
    FittedCandidates,
    PredictivePenalty,
    compute_penalties,
    penalty_of,
)
from pymc_occam.selection.ranking import Ranking
from pymc_occam.selection.scores import LogScores
from pymc_occam.selection.units import UnitChoice, Units


@dataclass
class Criterion:
    """One criterion: the utilities that it gave, and why any other is missing or infinite.

    They are not `comparable` if one may lack a constant that another has.
    """

    utility: dict[str, float] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    comparable: bool = True


def fitted_column(
    penalty: FitPenalty, scores: LogScores, fitted: FittedCandidates, runner: Runner
) -> Criterion:
    """`scores` has a place for every model, and `fitted` for those whose fit did not fail."""
    reasons = {name: "The fit failed." for name in scores.names if name not in fitted.fits}
    values = {}
    for name in fitted.fits:
        try:
            values[name] = value = penalty_of(penalty, name, fitted, runner)
        except OccamError as error:
            reasons[name] = error.reason
        else:
            if not np.isfinite(value.value):
                reasons[name] = value.reason or "The penalty is infinite."
    possible = replace(fitted, fits={name: fitted.fits[name] for name in values})
    ranking = Ranking(scores, compute_penalties(penalty, possible, runner, values))
    notes = (*ranking.penalties.notes, *ranking.close_calls())
    return Criterion(ranking.table["utility"].to_dict(), reasons, notes, not scores.unchecked)


def trace_columns(
    penalties: list[PredictivePenalty],
    found: Mapping[str, Trace | str],
    modelled: Mapping[str, ObservedData],
    fitted: Units,
    unit: UnitChoice,
    seed: Seed,
    runner: Runner,
) -> dict[str, Criterion]:
    """`found` has each model's draws, or the reason that there are none; `modelled`, its data."""
    reasons = {name: x for name, x in found.items() if isinstance(x, str)}
    usable = {}
    for name, draws in found.items():
        if isinstance(draws, Trace):
            try:
                usable[name] = _checked(draws, modelled[name], unit)
            except (OccamError, ValueError) as error:
                reasons[name] = str(error)
    if not usable:
        return {penalty.name: Criterion(reasons=dict(reasons)) for penalty in penalties}
    try:
        units = shared_units({name: draws.observed for name, draws in usable.items()}, unit)
        check_units(units)
    except OccamError as error:
        return {
            p.name: Criterion(reasons=reasons | dict.fromkeys(usable, str(error)))
            for p in penalties
        }
    found_scores = {name: score_trace(name, x, units, runner) for name, x in usable.items()}
    scores = score_posteriors(found_scores, units, 1, seed)
    return {
        x.name: posterior_column(rank_posteriors(scores, x, runner), fitted, reasons)
        for x in penalties
    }


def posterior_column(
    ranking: Ranking, fitted: Units | None, reasons: Mapping[str, str]
) -> Criterion:
    """`reasons` are for the models that the ranking lacks."""
    scores, table = ranking.scores, ranking.table
    notes = [x for x in scores.notes if isinstance(x.code, PosteriorNote) and x.models]
    notes += [*ranking.penalties.notes, *ranking.close_calls()]
    column = Criterion(table["utility"].to_dict(), dict(reasons))
    for name, utility in column.utility.items():
        if not np.isfinite(utility):
            column.reasons[name] = "The log-likelihood is not finite in every draw."
    for name in ranking.unconverged:
        column.utility[name], column.reasons[name] = np.nan, "The posterior is not reliable."
    count = round(scores.units.counts.sum())
    if fitted and scores.posterior and count != fitted.counts.sum():
        notes.append(PosteriorNote.OTHER_UNIT(count=count, unit=scores.unit, fitted=fitted.name))
    return replace(column, notes=tuple(notes), comparable=not scores.unchecked)


def _checked(draws: Trace, modelled: ObservedData, unit: UnitChoice) -> Trace:
    """The draws on the rows that the model scores, if they are of its data."""
    if modelled.is_repeated and draws.observed.is_weighted:
        # Such draws were scored from the model itself, on the rows that it had before.
        return draws
    try:
        paired = align({"model": _of_one_kind(modelled), "trace": _of_one_kind(draws.observed)})
    except IncomparableError as error:
        raise IncomparableError(
            "The trace's log-likelihood is not of the observations that the model scores. Pass "
            "the trace that was sampled from this model."
        ) from error
    # Only the model knows its masses from its densities, and so which rows take a Jacobian.
    observed, own = paired.datasets["trace"], paired.entries["trace"]
    theirs = paired.entries["model"]
    kinds, at_end = observed.kinds.copy(), observed.at_end.copy()
    kinds[own], at_end[own] = modelled.kinds[theirs], modelled.at_end[theirs]
    parts = zip(observed.outcomes, *map(observed.by_outcome, (kinds, at_end)), strict=True)
    outcomes = tuple(replace(outcome, kinds=x, at_end=ends) for outcome, x, ends in parts)
    observed = tally(replace(observed, outcomes=outcomes))
    check_units(shared_units({"trace": observed}, unit))
    return replace(draws, observed=observed, piles=())


def _of_one_kind(observed: ObservedData) -> ObservedData:
    """The data with a density for every value, since a trace can only guess its masses."""
    outcomes = tuple(
        replace(x, kinds=np.where(np.isnan(x.values), x.kinds, Kind.DENSITY), certain=None)
        for x in observed.outcomes
    )
    return replace(observed, outcomes=outcomes)
