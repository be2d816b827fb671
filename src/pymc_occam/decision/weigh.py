"""Fits the candidates to the same observations, and gathers their evidence."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pymc_occam.decision.base.informed import Base, imagine
from pymc_occam.decision.base.tails import HEAVY_TAILS
from pymc_occam.decision.evidence import Atoms, Evidence, draw_log_scores
from pymc_occam.decision.steps import on_same_steps
from pymc_occam.decision.units import UnitChoice, Units
from pymc_occam.dp.process import DirichletProcess
from pymc_occam.errors import FitError, naming
from pymc_occam.likelihood.fit import Fit
from pymc_occam.likelihood.protocol import Likelihood
from pymc_occam.likelihood.supremum.status import Status
from pymc_occam.likelihood.transitions import ChainFit, ChainLikelihood
from pymc_occam.runtime import Runner


@dataclass(frozen=True)
class Field:
    """Candidates on the same observations and units, under one prior.

    Attributes
    ----------
    fitted
        Maximum-likelihood fits that the user supplied and that still apply.
    """

    likelihoods: dict[str, Likelihood]
    units: Units
    concentration: float
    base: Base | None
    fitted: dict[str, Fit]

    def has_finite_score(self, name: str) -> bool:
        return self.base is None or self.base.imagined[name].start is not None


def prepare(
    candidates: Mapping[str, Likelihood | Fit],
    prior: DirichletProcess | None = None,
    unit: UnitChoice = None,
) -> Field:
    check_prior(prior)
    given = {name: x.likelihood if isinstance(x, Fit) else x for name, x in candidates.items()}
    read, units = on_same_steps(given, unit)
    likelihoods = {
        name: read[name] if sample is read[name].sample else read[name].with_sample(sample)
        for name, sample in units.alignment.samples.items()
    }
    fitted = {
        name: x
        for name, x in candidates.items()
        if isinstance(x, Fit) and x.optimum.likelihood is likelihoods[name]
    }
    return under(Field(likelihoods, units, 0.0, None, fitted), prior)


def under(field: Field, prior: DirichletProcess | None, budget: int | None = None) -> Field:
    """The field with a prior's base laid over it, on about `budget` atoms if that is given."""
    if prior is None or prior.base is None or not prior.concentration:
        return field
    base = imagine(prior.base, field.likelihoods, field.units, budget)
    return replace(field, concentration=prior.concentration, base=base)


def check_prior(prior: DirichletProcess | None) -> float:
    """The concentration, which is 0 if no prior is given."""
    if prior is None:
        return 0.0
    if not isinstance(prior, DirichletProcess):
        raise TypeError(f"prior must be a DirichletProcess or None, not {type(prior).__name__}.")
    if prior.is_posterior:
        raise ValueError(
            "prior has already been conditioned on data, which would then count twice. Pass the "
            "process from before `.posterior(data)`."
        )
    return prior.concentration


def fit_all(
    field: Field, runner: Runner, starts: Mapping[str, np.ndarray] | None = None, near: bool = False
) -> dict[str, Fit | FitError]:
    """Each candidate's fit, or why there is none. One with a score of -inf gets its plain fit.

    If the `starts` are known to be `near` the highest maxima, no others are tried.
    """
    results: dict[str, Fit | FitError] = {}
    jobs = {}
    for name, likelihood in field.likelihoods.items():
        informed = field.base is not None and field.has_finite_score(name)
        if name in field.fitted and not informed:
            results[name] = field.fitted[name]
        else:
            base = field.base.of(name) if field.base and informed else None
            jobs[name] = (name, likelihood, base, (starts or {}).get(name))
    done = runner.map(
        partial(_fit_one, near=near), field.concentration, jobs.values(), description="Fitting"
    )
    results |= dict(zip(jobs, done, strict=True))
    return {name: results[name] for name in field.likelihoods}


def weigh(
    field: Field,
    results: Mapping[str, Fit | FitError],
    draws: int,
    seed: np.random.SeedSequence,
    runner: Runner,
) -> Evidence:
    units, base, names = field.units, field.base, tuple(results)
    log_score, k, error = (
        np.full(len(names), np.nan),
        np.full(len(names), np.nan),
        np.zeros(len(names)),
    )
    observed = Atoms(np.full((len(units.counts), len(names)), np.nan), units.counts)
    imagined = np.full((len(base.masses) if base else 0, len(names)), np.nan)
    notes, statuses = [*units.alignment.notes, *units.notes], []
    for i, (name, fit) in enumerate(results.items()):
        if isinstance(fit, FitError):
            statuses.append(str(Status.FAILED))
            notes.append(f"{name}: the fit failed, so no model is called best. {fit}")
            continue
        statuses.append(str(fit.status))
        notes += [f"{name}: {note}" for note in fit.notes]
        log_score[i], k[i], observed.scores[:, i] = (
            fit.log_score,
            fit.k,
            units.scores(name, fit.terms),
        )
        if not field.has_finite_score(name):
            log_score[i] = -np.inf
            notes.append(f"{name}: {HEAVY_TAILS}")
        elif base is not None:
            imagined[:, i] = base.scores(name, fit.optimum)
            error[i] = base.error(imagined[:, i], field.concentration)
            if base.has_remote_variance(imagined[:, i]):
                notes.append(
                    f"{name}: se and dse rest on values that the base measure almost never gives, "
                    "and may be infinite. Go by p_best, or use a base with lighter tails."
                )
    prior = None
    if base is not None:
        prior = Atoms(imagined[base.masses > 0], field.concentration * base.masses[base.masses > 0])
    if units.exist:
        drawn = draw_log_scores(log_score, observed, prior, draws, seed, runner)
    else:
        drawn = np.full((draws, len(names)), np.nan)
    return Evidence(
        names=names,
        log_score=log_score,
        log_score_error=error,
        k=k,
        status=tuple(statuses),
        n=units.n,
        unit=units.name,
        units=observed,
        labels=units.labels,
        prior=prior,
        draws=drawn,
        seed=np.asarray(seed.entropy, dtype=object).tolist(),
        notes=tuple(notes),
    )


def _fit_one(
    concentration: float, job: tuple[str, Likelihood, Base | None, np.ndarray | None], near: bool
) -> Fit | FitError:
    name, likelihood, base, start = job
    with naming(name):
        try:
            kind = ChainFit if isinstance(likelihood, ChainLikelihood) else Fit
            if base is None:
                return kind.of(likelihood, start)
            target = base.target(name, likelihood, concentration)
            target.unimodal |= near and start is not None
            fit = kind.of(likelihood, base.imagined[name].start if start is None else start, target)
            return base.with_error_note(name, fit, concentration)
        except FitError as error:
            return error
