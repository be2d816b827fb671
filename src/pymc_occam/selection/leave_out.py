"""Ranks posterior predictives by LOO or WAIC, on the same units as fitted models."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pymc_occam.core.numerics import IN_CACHE, chunks
from pymc_occam.core.observed import Kind, ObservedData
from pymc_occam.core.sparse import by_unit
from pymc_occam.errors import IncomparableError, UnsupportedModelError
from pymc_occam.notes import Note, PosteriorNote
from pymc_occam.optimize.status import Status
from pymc_occam.posterior.ess import mean_effective_size
from pymc_occam.posterior.psis import UnitScores, batch_error, influences_by_stretch, score_units
from pymc_occam.posterior.traces import Trace
from pymc_occam.runtime import Runner, Seed, plain_seed, seed_sequence
from pymc_occam.selection.align import Alignment, align
from pymc_occam.selection.penalties import Penalties, PenaltyValue, PredictivePenalty
from pymc_occam.selection.ranking import Ranking
from pymc_occam.selection.scores import LogScores, PosteriorScores, WeightedScores, draw_log_scores
from pymc_occam.selection.units import UnitChoice, Units, find_units, list_units


def shared_units(samples: Mapping[str, ObservedData], unit: UnitChoice) -> Units:
    """The units to leave out, after the checks that any candidates get."""
    return find_units(_align_traces(samples), unit)


def check_units(units: Units) -> None:
    if units.counts.sum() < 2:
        raise UnsupportedModelError(
            "All observations fall in one unit, because there is a single log-likelihood for "
            "them or `unit` has a single label. Nothing would be left to predict it from, so LOO "
            "and WAIC fail. Give a log-likelihood for each observation, or rank the models "
            'themselves with penalty="aic" or "evidence".'
        )


class ScoredPosterior[T](NamedTuple):
    """A posterior's scores by unit or its evidence, and how far they can be trusted.

    Attributes
    ----------
    method
        How it was found; empty for a trace.
    error
        That of any integral over latent variables; infinite if a diagnostic has failed.
    """

    scores: T
    samples: int
    method: str = ""
    error: float = 0.0
    notes: tuple[Note, ...] = ()


def score_trace(
    name: str, trace: Trace, units: Units, runner: Runner, method: str = ""
) -> ScoredPosterior[UnitScores]:
    """LOO and WAIC by unit. A unit's terms are summed within each draw, so it is left out whole.

    Monte Carlo errors are computed only if there is a `method` to show them beside.
    """
    atoms, count = units.of_term[name], len(units.counts)
    terms = np.flatnonzero(atoms >= 0)
    # A weighted row counts many times in a group, but once as a unit of its own.
    times = units.alignment.datasets[name].counts[terms] / units.counts[atoms[terms]]
    members = csr_array((times, (atoms[terms], terms)), shape=(count, len(atoms)))
    samples, chains = len(trace.log_likelihood), trace.chains()
    efficiency = mean_effective_size(chains, runner) / samples if chains else 1.0

    def score(_: None, part: slice) -> tuple[np.ndarray, np.ndarray]:
        logs = np.ascontiguousarray(by_unit(members[part], trace.log_likelihood).T)
        sums = (
            influences_by_stretch(logs, units.counts[part]) if method else np.full((2, 2), np.nan)
        )
        return score_units(logs, efficiency), sums

    parts = chunks(count, samples * len(terms) // count, 8 * IN_CACHE)
    tiles, sums = zip(
        *runner.map_in_threads(score, None, parts, description="Scoring"), strict=True
    )
    scores, errors = np.hstack(tiles), map(batch_error, np.sum(sums, axis=0))
    scores[0] += units.scores(name, np.zeros(len(atoms)))
    piled = trace.piles and len(units.of_term) > 1
    notes = [PosteriorNote.PILED(values=tuple(f"{x:g}" for x in trace.piles))] if piled else []
    if trace.fault:
        notes.append(PosteriorNote.FAILED_DIAGNOSTICS(fault=trace.fault))
    error = np.inf if trace.fault else 0.0
    return ScoredPosterior(UnitScores(*scores, *errors), samples, method, error, tuple(notes))


def score_posteriors(
    found: Mapping[str, ScoredPosterior[UnitScores]], units: Units, draws: int, seed: Seed
) -> LogScores:
    """The scores before any correction for optimism; `rank_posteriors` makes that."""

    def stacked(field: str) -> np.ndarray:
        return np.stack([getattr(x.scores, field) for x in found.values()], axis=-1)

    scores = PosteriorScores(
        **{x: stacked(x) for x in UnitScores._fields},
        samples=np.array([x.samples for x in found.values()]),
        methods=np.array([x.method for x in found.values()], dtype=object),
    )
    notes = [note.about(name) for name, x in found.items() for note in x.notes]
    if units.name == "group":
        notes.insert(0, PosteriorNote.GROUPS_LEFT_OUT(count=len(units.counts)))
    errors = np.array([x.error for x in found.values()])
    plain = unranked(tuple(found), units, scores.lppd, errors, notes, draws, seed)
    return replace(plain, log_score=plain.log_score + scores.p_latent, posterior=scores)


def unranked(
    names: tuple[str, ...],
    units: Units,
    scores: np.ndarray,
    errors: np.ndarray,
    notes: list[Note],
    draws: int,
    seed: Seed,
) -> LogScores:
    """Posteriors' scores by unit and model, with no draws of F yet."""
    return LogScores(
        names=names,
        log_score=units.counts @ scores,
        log_score_error=errors,
        k=np.full(len(names), np.nan),
        status=tuple(str(Status.UNRELIABLE if x == np.inf else Status.OK) for x in errors),
        n=units.n,
        unit=units.name,
        units=WeightedScores(scores, units.counts),
        labels=units.labels,
        effective_units=units.effective_number,
        prior=None,
        draws=np.full((draws, len(names)), np.nan),
        seed=plain_seed(seed),
        notes=(*units.notes, *notes),
    )


def rank_posteriors(scores: LogScores, penalty: PredictivePenalty, runner: Runner) -> Ranking:
    """The ranking under a penalty on the draws. All such penalties see the same draws of F."""
    posterior = scores.posterior
    assert posterior is not None
    optimism, values = penalty.by_unit(posterior)
    totals = scores.units.counts @ optimism + posterior.p_latent
    limits = penalty.limit(posterior.samples)
    atoms = WeightedScores(posterior.lppd - optimism, scores.units.counts)
    centres = np.where(totals == np.inf, -np.inf, scores.log_score)
    seed = seed_sequence(scores.seed)
    drawn = draw_log_scores(centres, atoms, None, len(scores.draws), seed, runner)

    failed = np.isinf(scores.log_score_error)
    if failed.any():
        drawn = np.full_like(drawn, np.nan)

    doubtful, listed = values > limits, partial(list_units, scores.labels, scores.unit)
    status, by_model, notes = [], {}, []
    for i, name in enumerate(scores.names):
        if np.isnan(totals[i]):
            status.append(str(Status.FAILED))
            notes.append(
                PosteriorNote.UNDEFINED(where=listed(np.isnan(optimism[:, i]))).about(name)
            )
            continue
        unreliable = doubtful[:, i].any() or failed[i]
        status.append(str(Status.UNRELIABLE if unreliable else Status.OK))
        method, mcse = posterior.methods[i], getattr(posterior, penalty.mcse)[i]
        by_model[name] = PenaltyValue(float(totals[i]), float(mcse) if method else 0.0, method)
        if totals[i] == np.inf:
            notes.append(
                PosteriorNote.IMPOSSIBLE(where=listed(np.isinf(optimism[:, i]))).about(name)
            )
        elif doubtful[:, i].any():
            where = listed(doubtful[:, i], values[:, i])
            notes.append(penalty.doubt(limit=limits[i], where=where).about(name))
    ranked = replace(
        scores,
        k=np.where(np.isfinite(totals), totals, np.nan),
        status=tuple(status),
        units=atoms,
        draws=drawn,
        diagnostics={
            f"{penalty.diagnostic}_max": np.fmax.reduce(values),
            "n_unreliable": scores.units.counts.astype(int) @ doubtful,
        },
    )
    return Ranking(ranked.where_comparable(), Penalties(penalty.name, by_model, tuple(notes)))


def _align_traces(samples: Mapping[str, ObservedData]) -> Alignment:
    try:
        alignment = align(samples)
    except IncomparableError as error:
        kinds = {kind for observed in samples.values() for kind in np.unique(observed.kinds)}
        if not {Kind.MASS, Kind.DENSITY} <= kinds:
            raise
        raise IncomparableError(
            f"{error} (In a trace, integer `observed_data` marks a mass, and floats a density, "
            "except at a value that many rows have and that stands out in the log-likelihood.)"
        ) from None
    notes = [
        PosteriorNote.MISSING(count=int(missing)).about(name)
        for name, observed in samples.items()
        if (missing := np.sum(observed.kinds == Kind.MISSING))
    ]
    unread = [name for name, observed in samples.items() if (observed.kinds == Kind.UNKNOWN).any()]
    if unread and len(samples) > 1:
        notes.append(PosteriorNote.UNREAD(names=tuple(unread)))
    return replace(alignment, notes=tuple(notes))
