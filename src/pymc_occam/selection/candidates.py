"""Fits the candidates to the same observations, and gives their log scores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from pymc_occam.core.columns import read_rows
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.lookup import ShapeError, read_by_entry
from pymc_occam.core.observed import ObservedData
from pymc_occam.dp.process import ConjugateProcess
from pymc_occam.errors import FitError, IncomparableError, OccamError, for_each
from pymc_occam.markov.align import on_same_steps
from pymc_occam.markov.likelihood import ChainLikelihood
from pymc_occam.notes import ComparisonNote
from pymc_occam.optimize.fit import Fit
from pymc_occam.optimize.optimum import Optimum, find_optimum
from pymc_occam.optimize.status import Status
from pymc_occam.runtime import Runner, plain_seed
from pymc_occam.selection.align import align, check_second_outcomes
from pymc_occam.selection.penalties import FittedCandidates, PenaltyOptions
from pymc_occam.selection.scores import LogScores, WeightedScores, draw_log_scores
from pymc_occam.selection.units import UnitChoice, Units, find_units, with_one_latent_note

if TYPE_CHECKING:
    from pymc_occam.selection.pseudo_data import DiscretisedBase


@dataclass(frozen=True)
class AlignedCandidates:
    """Candidates on the same observations and units, under one prior.

    Attributes
    ----------
    fitted
        Maximum-likelihood fits that the user supplied and that still apply.
    """

    likelihoods: dict[str, Likelihood]
    units: Units
    concentration: float
    base: "DiscretisedBase | None"
    fitted: dict[str, Fit]

    def has_finite_score(self, name: str) -> bool:
        return self.base is None or self.base.pseudo_data[name].start is not None


def prepare(
    candidates: Mapping[str, Likelihood | Fit],
    prior: ConjugateProcess | None = None,
    unit: UnitChoice = None,
) -> AlignedCandidates:
    """Match the candidates' observations, and find the units that they share."""
    check_prior(prior)
    given = {name: x.likelihood if isinstance(x, Fit) else x for name, x in candidates.items()}
    read, units = _on_same_units(given, unit)
    check_second_outcomes({name: x.notes for name, x in given.items()})
    likelihoods = {
        name: read[name] if observed is read[name].observed else read[name].with_observed(observed)
        for name, observed in units.alignment.datasets.items()
    }
    fitted = {
        name: x
        for name, x in candidates.items()
        if isinstance(x, Fit) and x.optimum.likelihood is likelihoods[name]
    }
    return with_prior(AlignedCandidates(likelihoods, units, 0.0, None, fitted), prior)


def _on_same_units(
    given: Mapping[str, Likelihood], unit: UnitChoice
) -> tuple[Mapping[str, Likelihood], Units]:
    # Chains alone have no weights, and need never lay out a row for each step.
    chains = all(isinstance(x, ChainLikelihood) for x in given.values())
    if not chains and needs_repeating([x.observed for x in given.values()], unit):
        given = with_rows_repeated(given)
    forms, notes = on_same_steps(given, pool=unit is None or isinstance(unit, str))
    for form in forms:
        try:
            units = find_units(align({name: x.observed for name, x in form.items()}), unit)
        except IncomparableError:
            if form is forms[-1]:
                raise
        else:
            break
    return form, replace(units, notes=(*notes, *units.notes))


def needs_repeating(datasets: list[ObservedData], unit: UnitChoice) -> bool:
    """Whether weighted rows meet data, or units, that have a row for each of their copies."""
    if not any(observed.is_weighted for observed in datasets):
        return False
    if unit is not None and not isinstance(unit, str):
        weighted = next(observed for observed in datasets if observed.is_weighted)
        try:
            read_by_entry(unit, "unit", weighted)
        except ShapeError:
            if len(read_rows(unit, "unit")) <= weighted.weights.sum():
                return True
    totals = {x.weights[x.present].sum() for x in datasets}, {x.n for x in datasets}
    return len({x.present.sum() for x in datasets}) > 1 and 1 in map(len, totals)


def with_rows_repeated(likelihoods: Mapping[str, Likelihood]) -> dict[str, Likelihood]:
    return for_each(lambda likelihood: likelihood.repeated(), likelihoods)


def with_prior(
    aligned: AlignedCandidates, prior: ConjugateProcess | None, budget: int | None = None
) -> AlignedCandidates:
    """The candidates under a prior, whose base becomes about `budget` atoms if that is given."""
    if prior is None or prior.base is None or not prior.concentration:
        return aligned
    from pymc_occam.selection.pseudo_data import discretise_base

    base = discretise_base(prior.base, aligned.likelihoods, aligned.units, budget)
    return replace(aligned, concentration=prior.concentration, base=base)


def check_prior(prior: ConjugateProcess | None) -> float:
    """The concentration, which is 0 if no prior is given."""
    if prior is None:
        return 0.0
    if not isinstance(prior, ConjugateProcess):
        raise TypeError(f"prior must be a DirichletProcess or None, not {type(prior).__name__}.")
    if prior.is_posterior:
        raise ValueError(
            "prior has already been conditioned on data, which would then count twice. Pass the "
            "process from before `.posterior(data)`."
        )
    return prior.concentration


def fit_all(
    aligned: AlignedCandidates,
    runner: Runner,
    starts: Mapping[str, np.ndarray] | None = None,
    near: bool = False,
) -> dict[str, Fit | FitError]:
    """Each candidate's fit, or why there is none. One with a score of -inf gets its plain fit.

    If the `starts` are known to be `near` the highest maxima, no others are tried.
    """
    results: dict[str, Fit | FitError] = {}
    jobs = {}
    for name, likelihood in aligned.likelihoods.items():
        informed = aligned.base is not None and aligned.has_finite_score(name)
        if name in aligned.fitted and not informed:
            results[name] = aligned.fitted[name]
        else:
            base = aligned.base.of(name) if aligned.base and informed else None
            jobs[name] = (name, likelihood, base, (starts or {}).get(name))
    done = runner.map(
        partial(_fit_one, near=near), aligned.concentration, jobs.values(), description="Fitting"
    )
    results |= for_each(_unless_refused, dict(zip(jobs, done, strict=True)))
    return {name: results[name] for name in aligned.likelihoods}


def fit_alone(aligned: AlignedCandidates, progressbar: bool = False) -> Fit:
    """The fit of the only candidate, or its refusal."""
    [name] = aligned.likelihoods
    if not aligned.has_finite_score(name):
        raise FitError(str(ComparisonNote.HEAVY_TAILS()))
    result = fit_all(aligned, Runner(progressbar=progressbar))[name]
    if isinstance(result, FitError):
        raise result
    return result


def successful(
    results: Mapping[str, Fit | FitError], units: Units, options: PenaltyOptions | None = None
) -> FittedCandidates:
    fits = {name: x for name, x in results.items() if isinstance(x, Fit)}
    return FittedCandidates(fits, units, options or PenaltyOptions())


def score_candidates(
    aligned: AlignedCandidates,
    results: Mapping[str, Fit | FitError],
    draws: int,
    seed: np.random.SeedSequence,
    runner: Runner,
) -> LogScores:
    """Each fit's log score by unit and by atom of the base, and under `draws` draws of F."""
    units, base, names = aligned.units, aligned.base, tuple(results)
    (log_score, k), error = np.full((2, len(names)), np.nan), np.zeros(len(names))
    observed = WeightedScores(np.full((len(units.counts), len(names)), np.nan), units.counts)
    pseudo_data = np.full((len(base.masses) if base else 0, len(names)), np.nan)
    notes, statuses = list(units.notes), []
    for i, (name, fit) in enumerate(results.items()):
        if isinstance(fit, FitError):
            statuses.append(str(Status.FAILED))
            notes.append(ComparisonNote.FAILED(reason=str(fit)).about(name))
            continue
        statuses.append(str(fit.status))
        notes += [note.about(name) for note in fit.findings]
        log_score[i], k[i], error[i] = fit.log_score, fit.k, fit.likelihood.error
        observed.scores[:, i] = units.scores(name, fit.terms)
        if not aligned.has_finite_score(name):
            log_score[i] = -np.inf
            notes.append(ComparisonNote.HEAVY_TAILS().about(name))
        elif base is not None:
            pseudo_data[:, i] = base.scores(name, fit.optimum)
            error[i] = np.hypot(error[i], base.error(pseudo_data[:, i], aligned.concentration))
            if base.has_remote_variance(pseudo_data[:, i]):
                notes.append(ComparisonNote.REMOTE_VARIANCE().about(name))
    prior = None
    if base is not None:
        prior = WeightedScores(
            pseudo_data[base.masses > 0], aligned.concentration * base.masses[base.masses > 0]
        )
    if units.exist:
        drawn = draw_log_scores(log_score, observed, prior, draws, seed, runner)
    else:
        drawn = np.full((draws, len(names)), np.nan)
    return LogScores(
        names=names,
        log_score=log_score,
        log_score_error=error,
        k=k,
        status=tuple(statuses),
        n=units.sample_size,
        unit=units.name,
        units=observed,
        labels=units.labels,
        effective_units=units.effective_number,
        prior=prior,
        draws=drawn,
        seed=plain_seed(seed),
        notes=with_one_latent_note(notes, units, error.max()),
    ).where_comparable()


@runtime_checkable
class ReviewingSource(Protocol):
    """A likelihood's source that may add to a fit's notes, or refuse it, once it is known."""

    def review(self, likelihood: Likelihood, optimum: Optimum) -> Optimum: ...


def _reviewed(likelihood: Likelihood, optimum: Optimum) -> Optimum:
    source = likelihood.source
    return source.review(likelihood, optimum) if isinstance(source, ReviewingSource) else optimum


def _fit_one(
    concentration: float,
    job: tuple[str, Likelihood, "DiscretisedBase | None", np.ndarray | None],
    near: bool,
) -> Fit | OccamError:
    name, likelihood, base, start = job
    try:
        if base is None:
            return Fit.of(likelihood, _reviewed(likelihood, find_optimum(likelihood, start)))
        target, own = base.target(name, likelihood, concentration), base.pseudo_data[name].start
        optimum = find_optimum(
            target, own if start is None else start, explore=not near or start is None
        )
        _reviewed(likelihood, optimum)  # For its refusal; its note is of the plain fit.
        # In the candidate's own observations, of which a unit may hold several.
        fit = Fit.of(likelihood, optimum, concentration * likelihood.observed.n / base.size)
        return base.with_error_note(name, fit, concentration)
    except OccamError as error:
        return error


def _unless_refused(result: Fit | OccamError) -> Fit | FitError:
    """A fit that failed has a row in the table, but a model that is refused stops the call."""
    if not isinstance(result, Fit | FitError):
        raise result
    return result
