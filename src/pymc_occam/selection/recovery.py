"""How often each penalty finds the model that made the data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pandas as pd
import xarray as xr

from pymc_occam.core.differentiable import select, select_data
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.regression import NormalRegression
from pymc_occam.errors import (
    IncomparableError,
    UnsupportedModelError,
    for_each_name,
    naming,
)
from pymc_occam.markov.recovery import chain_simulation
from pymc_occam.notes import ComparisonNote, in_words
from pymc_occam.optimize.fit import Fit
from pymc_occam.optimize.least_squares import least_squares
from pymc_occam.optimize.optimum import find_optimum
from pymc_occam.optimize.refit import Refitter
from pymc_occam.runtime import Runner, Seed, substream
from pymc_occam.selection.align import Alignment
from pymc_occam.selection.candidates import AlignedCandidates, prepare, with_rows_repeated
from pymc_occam.selection.cross_validation import MOST_WORK, CrossValidator
from pymc_occam.selection.folds import read_folds
from pymc_occam.selection.new_data import (
    UNKNOWN_TRANSFORMATION,
    as_data,
    as_entries,
    censoring_limits,
    log_slopes,
    transformation_of,
)
from pymc_occam.selection.penalties import (
    CROSS_VALIDATION,
    CountPenalty,
    CustomPenalty,
    FitPenalty,
    FittedCandidates,
    compute_penalties,
)
from pymc_occam.selection.ranking import shares_of_wins


@dataclass(frozen=True, repr=False, eq=False)
class Recovery:
    """Choices on data simulated from each fitted candidate. Printing it gives their shares.

    Attributes
    ----------
    confusion : xarray.DataArray
        The share of the data sets from each ``true`` model on which each ``penalty`` picks the
        ``chosen`` one. Ties are shared. A row falls short of 1 by its share of `failed`.
    failed : xarray.DataArray
        The share on which no choice was made, by penalty and true model: a refit did not
        converge, or every utility is -inf.
    draws : int
        The number of data sets from each model.
    notes : tuple of str
        Caveats, in plain words.
    """

    confusion: xr.DataArray
    failed: xr.DataArray
    draws: int
    notes: tuple[str, ...] = ()

    @property
    def mcse(self) -> xr.DataArray:
        """The Monte Carlo standard error of each share in `confusion`."""
        variance = (self.confusion * (1 - self.confusion)).clip(min=0) / self.draws
        return (variance**0.5).rename("mcse")

    @property
    def table(self) -> pd.DataFrame:
        """`confusion` with a row for each penalty and true model, and a column for each choice."""
        penalties, names = (self.confusion[dim].to_numpy() for dim in ("penalty", "true"))
        return pd.DataFrame(
            self.confusion.to_numpy().reshape(-1, len(names)).copy(),
            pd.MultiIndex.from_product([penalties, names], names=["penalty", "true"]),
            pd.Index(names, name="chosen", tupleize_cols=False),
        )

    def __repr__(self) -> str:
        heading = (
            f"Share of {self.draws:,} simulated data sets on which each model is chosen "
            f"(Monte Carlo error at most {np.max(self.mcse.to_numpy()):.3f})"
        )
        return "\n".join([heading, self.table.to_string(float_format="{:.3f}".format), *self.notes])


class Simulation(Protocol):
    """Simulates from one candidate and refits them all, `block_size` data sets at a time."""

    @property
    def block_size(self) -> int: ...

    def run(self, true: str, count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """By data set and candidate: the maximum log-likelihood, NaN if not found; k; and, if it
        has been asked for, the penalty of cross-validation."""


def with_projections(aligned: AlignedCandidates) -> AlignedCandidates:
    """With the fits of any Normal regressions, which then need no gradient at all."""
    fitted = dict(aligned.fitted)
    for name, likelihood in aligned.likelihoods.items():
        regression = None if name in fitted else _regression(likelihood)
        if regression and (optimum := least_squares(likelihood, regression)):
            fitted[name] = Fit.of(likelihood, optimum)
    return replace(aligned, fitted=fitted)


def recover(
    fitted: FittedCandidates,
    penalties: Mapping[str, FitPenalty],
    draws: int,
    seed: Seed,
    runner: Runner,
) -> Recovery:
    """A parametric bootstrap of the choice: `draws` data sets from each fitted candidate."""
    names = list(fitted.fits)
    if any(fit.likelihood.observed.is_weighted for fit in fitted.fits.values()):
        # Each copy of a weighted row has an outcome of its own in new data.
        aligned = prepare(
            with_rows_repeated({name: x.likelihood for name, x in fitted.fits.items()})
        )
        fits = {
            name: Fit.of(x, find_optimum(x, fitted.fits[name].optimum.theta))
            for name, x in aligned.likelihoods.items()
        }
        fitted = FittedCandidates(fits, aligned.units)
    held_out = CROSS_VALIDATION in penalties.values()
    validators = _validators(fitted, draws) if held_out else {}
    simulation: Simulation | None = None if held_out else chain_simulation(fitted.fits)
    simulation = simulation or _ModelSimulation.of(fitted, validators)
    fixed = {
        label: compute_penalties(penalty, fitted, runner)
        for label, penalty in penalties.items()
        if not isinstance(penalty, CountPenalty) and penalty is not CROSS_VALIDATION
    }
    # A model's stream does not depend on the order in which the candidates are given.
    keys, size = sorted(names, key=str), simulation.block_size
    blocks = [
        (name, min(size, draws - at), substream(seed, keys.index(name), at))
        for name in names
        for at in range(0, draws, size)
    ]
    done = runner.map(lambda x, block: x.run(*block), simulation, blocks, description="Refitting")
    # Each is (true, data set, candidate).
    scores, k, *optimism = (
        np.vstack(x).reshape(len(names), draws, -1) for x in zip(*done, strict=True)
    )
    levels, level = np.unique(k, return_inverse=True)
    wins = []
    for label, penalty in penalties.items():
        if isinstance(penalty, CountPenalty):
            cost = np.array([penalty.of_counts(x, fitted.n).value for x in levels])[level]
        elif penalty is CROSS_VALIDATION:
            [cost] = optimism
        else:
            cost = np.array([fixed[label].by_model[name].value for name in names])
        wins.append(shares_of_wins(scores - cost).mean(axis=1))
    labels = np.fromiter(names, object)
    coords = {"penalty": list(penalties), "true": labels, "chosen": labels}
    confusion = xr.DataArray(np.array(wins), coords, tuple(coords), name="confusion")
    failed = (1 - confusion.sum("chosen")).round(12).clip(min=0).rename("failed")
    notes = list(fitted.units.alignment.notes)
    for name, share in zip(names, np.isnan(scores).mean(axis=(0, 1)), strict=True):
        notes += [ComparisonNote.REFITS_FAILED(share=share).about(name)] if share else []
    for label, found in fixed.items():
        notes += found.notes
        notes += [
            ComparisonNote.NEVER_CHOSEN(penalty=label, reason=x.reason).about(name)
            for name, x in found.by_model.items()
            if np.isinf(x.value)
        ]
        if isinstance(penalty := penalties[label], CustomPenalty) and callable(penalty.given):
            notes.append(ComparisonNote.PENALTY_FIXED(penalty=label))
    return Recovery(confusion, failed, draws, in_words(notes))


def _validators(fitted: FittedCandidates, draws: int) -> dict[str, CrossValidator]:
    units, fits = fitted.units, fitted.fits
    folds = read_folds(None, units, fitted.options.seed)

    def validator(name: str) -> CrossValidator:
        found = CrossValidator.of(fits[name].optimum, name, units)
        if (lacking := found.blind_folds(folds.held)[1]).any():
            names = found.likelihood.space.describe(lacking)
            raise UnsupportedModelError(
                f"One {units.name} holds all the data on {names}, so it has no held-out score. "
                'Merge rare levels, or leave "cv" out.'
            )
        return found

    found = for_each_name(validator, fits)
    refits = draws * len(fits) * len(units.counts)
    if refits * sum(x.likelihood.width for x in found.values()) > MOST_WORK:
        raise UnsupportedModelError(
            f"{refits:,} refits of each model would take too long. Ask for fewer draws; or use "
            '"aic", which "cv" approaches in large samples.'
        )
    return found


@dataclass(frozen=True)
class _ModelSimulation:
    """Any models: their covariates, trials, censoring limits and gaps stay as they are."""

    refitters: dict[str, Refitter]
    k: np.ndarray
    alignment: Alignment
    regressions: dict[str, NormalRegression | None]
    validators: dict[str, CrossValidator]
    by_trial: bool

    @classmethod
    def of(
        cls, fitted: FittedCandidates, validators: dict[str, CrossValidator]
    ) -> "_ModelSimulation":
        fits, alignment = fitted.fits, fitted.units.alignment
        censoring_limits(alignment)
        jacobians = {
            name: x.log_jacobian[alignment.entries[name]] for name, x in alignment.datasets.items()
        }
        for name, fit in fits.items():
            shared = all(np.allclose(jacobians[name], other) for other in jacobians.values())
            if not shared and transformation_of(name, alignment) is None:
                raise IncomparableError(
                    f"Model {name!r} cannot be given new data: {UNKNOWN_TRANSFORMATION}."
                )
            with naming(name):
                fit.likelihood.simulate(fit.optimum.theta[None], np.random.default_rng(0))
        refitters = {name: Refitter.of(fit.optimum, new_data=True) for name, fit in fits.items()}
        k = np.array([fit.k for fit in fits.values()])
        regressions = {
            name: None if validators else _regression(x.likelihood) for name, x in fits.items()
        }
        return cls(refitters, k, alignment, regressions, validators, fitted.units.name == "trial")

    @property
    def block_size(self) -> int:
        return min(refitter.block_size for refitter in self.refitters.values())

    def run(self, true: str, count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        optimum = self.refitters[true].optimum
        theta = np.tile(optimum.theta_hat, (count, 1))
        values = as_entries(optimum.likelihood.simulate(theta, rng), true, self.alignment)
        scores, optimism = [], np.zeros((count, len(self.k)))
        for column, (name, refitter) in enumerate(self.refitters.items()):
            likelihood, data = refitter.optimum.likelihood, as_data(values, name, self.alignment)
            weights, constant = likelihood.observed.counts[None], np.zeros(count)
            if any(outcome.trials is not None for outcome in likelihood.observed.outcomes):
                weights, constant = likelihood.counts(data), likelihood.observed.offset_of(data)
            if likelihood.observed.log_jacobian.any():
                constant = constant + log_slopes(values, name, self.alignment).sum(axis=1)
            # Counts that do not fit the trials are impossible, like any other data of no density.
            possible = np.flatnonzero(np.isfinite(constant))
            score = np.full(count, -np.inf)
            if regression := self.regressions[name]:
                score = np.fmax(regression.maximum(data[0].reshape(count, -1)) + constant, -np.inf)
            elif possible.size:
                with naming(name):
                    found = refitter(select(weights, possible), select_data(data, possible))
                known, fits = found.converged | (found.value == -np.inf), found.converged
                own = select_data(data, possible[fits]) or data
                constant[possible[fits]] += likelihood.correction(found.theta[fits], own)
                score[possible] = np.where(known, found.value + constant[possible], np.nan)
                if (validator := self.validators.get(name)) and fits.any():
                    counts = select(weights, possible[fits])
                    optimism[possible[fits], column] = validator.on_new_data(
                        own, counts, found.theta[fits], self.by_trial
                    )
            scores.append(score)
        return np.transpose(scores), np.tile(self.k, (count, 1)), optimism


def _regression(likelihood: Likelihood) -> NormalRegression | None:
    """The model as a Normal regression on fixed covariates, whose refits are projections."""
    families = [outcome.family for outcome in likelihood.observed.outcomes]
    plain = families in (["Normal"], ["LogNormal"]) and not likelihood.observed.is_weighted
    if not (plain and likelihood.space.size):
        return None
    try:
        return likelihood.structure().normal_regression()
    except UnsupportedModelError:
        return None
