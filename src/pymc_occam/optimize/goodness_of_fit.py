"""The likelihood-ratio test of a fitted model of counts against the saturated model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.special import chdtrc, gammaln, xlogy

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.numerics import IN_MEMORY
from pymc_occam.core.observed import Data, Kind
from pymc_occam.errors import FitError, UnsupportedModelError
from pymc_occam.optimize import frequencies
from pymc_occam.optimize.optimum import Optimum, find_optimum
from pymc_occam.optimize.refit import Refitter
from pymc_occam.optimize.status import Status
from pymc_occam.runtime import Runner, Seed, substream

# Cochran's rule: the chi-squared law holds if every cell expects one count, and most expect five.
_LEAST_EXPECTED, _AMPLE, _MOST_SMALL = 1.0, 5.0, 0.2
# A cell that is less likely than this away from the estimate cannot occur.
_IMPOSSIBLE = 1e-12
# Rows that are alike make a table only if there are so many of them to each distribution.
_LEAST_REPLICATES = 2
# A larger share of failed refits would bias a simulated p-value.
_MOST_FAILED = 0.02


@dataclass(frozen=True, repr=False, eq=False)
class GoodnessOfFit:
    """A test of whether a fitted model could have produced a table of counts.

    Attributes
    ----------
    g2 : float
        G², twice the log-likelihood ratio of the saturated model to the fitted one.
    df : int
        The saturated model's parameters less the fitted model's.
    p : float
        The chance of a G² as large if the model is true. NaN if `df` is 0.
    method : str
        ``"chi-squared"``; or ``"simulation"``, if cells are sparse or the fit is not regular.
    observed, expected : xarray.DataArray
        The counts in each cell. For several observed variables, a Dataset with one array for each.
    """

    g2: float
    df: int
    p: float
    method: str
    observed: xr.DataArray | xr.Dataset
    expected: xr.DataArray | xr.Dataset

    def __repr__(self) -> str:
        test = f"G² = {self.g2:.2f} on {self.df} degrees of freedom"
        return f"{test}, p = {self.p:.3g} (by {self.method})"


class _Cells(NamedTuple):
    """The observed and expected counts as they are shown; those expected in each possible cell."""

    shown: list[xr.DataArray]
    possible: np.ndarray
    freedom: int


class _Table(ABC):
    """One observed variable as a table."""

    def __init__(self, likelihood: Likelihood, index: int) -> None:
        outcomes = likelihood.observed.outcomes
        self.likelihood, self.index, self.outcome = likelihood, index, outcomes[index]
        self.span = likelihood.observed.terms_of(index)
        self.generic = likelihood.space.generic_points(0.3, np.random.default_rng(0))[0]

    @abstractmethod
    def cells(self, theta: np.ndarray) -> _Cells: ...

    @abstractmethod
    def saturated(self, data: np.ndarray) -> np.ndarray:
        """The saturated model's log-likelihood of each data set, on the scale of the terms."""

    def log_probabilities(self, theta: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Of each of some values in each row, (values, rows)."""
        own, data = self.outcome, list(self.likelihood.observed.data)
        data[self.index] = batch = np.multiply.outer(values, np.ones_like(own.observed))
        batch = data[self.index] = batch.astype(own.observed.dtype)
        terms = self.likelihood.terms(np.tile(theta, (len(values), 1)), tuple(data))[:, self.span]
        counts = own.counts(batch)
        logs = np.where(counts > 0, counts * terms, 0.0) + own.log_coefficients(batch)
        logs = np.where((counts < 0) | np.isnan(logs), -np.inf, logs)
        return logs.reshape(len(values), own.observed.size, -1).sum(axis=2)

    def like_the_data(self, values: np.ndarray) -> xr.DataArray:
        own, coords = self.outcome, self.likelihood.space.coords
        dims = [dim or f"{own.name}_dim_{i}" for i, dim in enumerate(own.dims)]
        values = np.where(own.scored.ravel(), own.by_entry(values[None])[0], np.nan)
        labels = {dim: coords[dim] for dim in dims if dim in coords}
        return xr.DataArray(values.reshape(own.values.shape), labels, dims, own.name)


class _Trials(_Table):
    """Binomial or Multinomial counts: a row of the table for each total."""

    def cells(self, theta: np.ndarray) -> _Cells:
        own = self.outcome
        assert own.trials is not None
        terms = self.likelihood.terms(np.stack([theta, self.generic]))[:, self.span]
        expected, generic = np.exp(terms).reshape(2, own.trials.size, -1) * own.trials.reshape(
            -1, 1
        )
        possible = own.scored_terms.reshape(expected.shape) & (
            np.fmax(generic, expected) > _IMPOSSIBLE
        )
        shown = (own.observed, expected if own.core_ndim else expected[:, 0])
        freedom = int(possible.sum() - possible.any(axis=1).sum())
        return _Cells([self.like_the_data(x) for x in shown], expected[possible], freedom)

    def saturated(self, data: np.ndarray) -> np.ndarray:
        own = self.outcome
        assert own.trials is not None
        counts = own.counts(data) * own.scored_terms
        return frequencies.maximum(counts.reshape(len(data), own.trials.size, -1))


class _PoissonCells(_Table):
    """Each count is a cell, as in a log-linear model."""

    def cells(self, theta: np.ndarray) -> _Cells:
        means, used = -self.log_probabilities(theta, np.zeros(1))[0], self.outcome.scored_terms
        shown = map(self.like_the_data, (self.outcome.observed, means))
        return _Cells(list(shown), means[used], int(used.sum()))

    def saturated(self, data: np.ndarray) -> np.ndarray:
        counts = data.reshape(len(data), -1)[:, self.outcome.scored_terms]
        return np.sum(xlogy(counts, counts) - counts - gammaln(counts + 1), axis=1)


class _Frequencies(_Table):
    """How often each value occurs among rows that have one distribution.

    The last cell holds all values above those seen, if there can be any.
    """

    def __init__(self, likelihood: Likelihood, index: int) -> None:
        super().__init__(likelihood, index)
        own = self.outcome
        self.used = own.scored_terms.reshape(own.observed.size, -1)[:, 0]
        self.seen = own.observed.ravel()[self.used].astype(int)
        lowest, highest = min(self.seen.min(), 0), self.seen.max()
        if (highest - lowest + 1) * own.observed.size > 20 * IN_MEMORY:
            raise _not_a_table(own.name, "has too many possible values")
        self.values = np.arange(lowest, highest + 1)
        chances = np.exp(self.log_probabilities(self.generic, self.values))[:, self.used].T
        self.chances, self.firsts, self.pattern = np.unique(
            chances.round(13), axis=0, return_index=True, return_inverse=True
        )
        if len(self.seen) < _LEAST_REPLICATES * len(self.firsts):
            raise _not_a_table(own.name, "has few rows that share their covariates")

    def cells(self, theta: np.ndarray) -> _Cells:
        chances = np.exp(self.log_probabilities(theta, self.values))[:, self.used].T[self.firsts]
        chances, generic = (
            np.column_stack([x, 1 - x.sum(axis=1)]) for x in (chances, self.chances)
        )
        possible = np.fmax(generic, chances) > _IMPOSSIBLE * len(self.values)
        observed = np.zeros(chances.shape)
        np.add.at(observed, (self.pattern, self.seen - self.values[0]), 1)
        expected, kept = chances * observed.sum(axis=1, keepdims=True), possible.any(axis=0)
        name, order = self.outcome.name, np.argsort(self.firsts)
        coords = {
            f"{name}_first_row": np.flatnonzero(self.used)[self.firsts[order]],
            f"{name}_value": np.append(self.values, self.values[-1] + 1)[kept],
        }
        arrays = (
            xr.DataArray(x[order][:, kept], coords, list(coords), name)
            for x in (observed, expected)
        )
        shown = (x.squeeze(f"{name}_first_row", drop=True) if len(x) == 1 else x for x in arrays)
        return _Cells(list(shown), expected[possible], int(possible.sum() - len(possible)))

    def saturated(self, data: np.ndarray) -> np.ndarray:
        values = data.reshape(len(data), -1)[:, self.used].astype(int)
        totals, result = np.bincount(self.pattern), np.empty(len(data))
        for i, row in enumerate(values):
            counts = np.unique(row * len(totals) + self.pattern, return_counts=True)[1]
            result[i] = xlogy(counts, counts).sum() - xlogy(totals, totals).sum()
        return result - self.outcome.log_coefficients(data) @ self.outcome.scored_terms


def goodness_of_fit(
    optimum: Optimum, k: int, draws: int, seed: Seed, runner: Runner
) -> GoodnessOfFit:
    """By the chi-squared law where that holds, and otherwise by the parametric bootstrap."""
    given, weighted = optimum.likelihood, optimum.likelihood.observed.is_weighted
    likelihood = given.by_row().repeated()
    tables = [_table(likelihood, i, weighted) for i in range(len(likelihood.observed.outcomes))]
    theta = optimum.theta_hat
    cells = [table.cells(theta) for table in tables]
    height = likelihood.log_likelihood(theta[None])
    g2 = max(float(_deviance(tables, likelihood.observed.data, height)[0]), 0.0)
    df, possible = sum(x.freedom for x in cells) - k, np.concatenate([x.possible for x in cells])
    sparse = possible.min() < _LEAST_EXPECTED or np.mean(possible < _AMPLE) > _MOST_SMALL
    if df <= 0 and g2 < 1e-6:
        p, method = np.nan, "chi-squared"
    elif df > 0 and not sparse and optimum.status == Status.OK:
        p, method = float(chdtrc(df, g2)), "chi-squared"
    else:
        optimum = optimum if likelihood is given else find_optimum(likelihood, optimum.theta)
        p, method = _simulated_p(optimum, tables, g2, draws, seed, runner), "simulation"
    observed, expected = (
        arrays[0] if len(arrays) == 1 else xr.Dataset({x.name: x for x in arrays})
        for arrays in zip(*(x.shown for x in cells), strict=True)
    )
    return GoodnessOfFit(g2, max(df, 0), p, method, observed, expected)


def _table(likelihood: Likelihood, index: int, weighted: bool) -> _Table:
    """Rows with frequency weights are a table of values, whatever their distribution."""
    observed, outcome = likelihood.observed, likelihood.observed.outcomes[index]
    kinds = outcome.kinds[outcome.scored]
    # A limit that all rows share only merges cells, as in "three or more".
    if outcome.censoring and all((x == x.flat[0]).all() for x in outcome.censoring):
        inner = kinds[(kinds != Kind.LEFT_CENSORED) & (kinds != Kind.RIGHT_CENSORED)]
        kinds = inner if inner.size else kinds
    if (kinds != Kind.MASS).any() or outcome.family == "Potential":
        raise _not_a_table(outcome.name, "is not a count with a known distribution")
    if (
        observed.dependence
        or outcome.is_series
        or len(observed.counts) != sum(len(x.term_keys) for x in observed.outcomes)
    ):
        raise _not_a_table(outcome.name, "has rows that depend on one another")
    if (
        outcome.trials is not None
        and (outcome.core_ndim or not weighted)
        and outcome.trials.max() > 1
    ):
        return _Trials(likelihood, index)
    if outcome.core_ndim:
        raise _not_a_table(outcome.name, "has vectors that are not counts of several trials")
    cells = outcome.family == "Poisson" and not weighted
    return _PoissonCells(likelihood, index) if cells else _Frequencies(likelihood, index)


def _not_a_table(name: str, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"G² is for tables of counts, but {name!r} {reason}. To see where the model misses, use "
        "plot_predictive on a comparison."
    )


def _deviance(tables: list[_Table], data: Data, heights: np.ndarray) -> np.ndarray:
    return 2 * (sum(table.saturated(x) for table, x in zip(tables, data, strict=True)) - heights)


def _simulated_p(
    optimum: Optimum, tables: list[_Table], g2: float, draws: int, seed: Seed, runner: Runner
) -> float:
    refitter, likelihood = Refitter.of(optimum, new_data=True), optimum.likelihood

    def deviances(_: None, first: int) -> np.ndarray:
        theta = np.tile(optimum.theta_hat, (min(refitter.block_size, draws - first), 1))
        data = likelihood.simulate(theta, substream(seed, first))
        refits = refitter(likelihood.counts(data), data)
        return np.where(refits.converged, _deviance(tables, data, refits.value), np.nan)

    firsts = range(0, draws, refitter.block_size)
    found = np.concatenate(runner.map(deviances, None, firsts, description="Simulating"))
    if (failed := np.isnan(found)).mean() > _MOST_FAILED:
        raise FitError(
            f"{failed.mean():.0%} of the refits to simulated tables failed, so the p-value would "
            "be biased. Merge sparse cells, or bound the parameters with their priors."
        )
    # Tables are discrete, so ties are common, and count as being as large.
    return float((1 + np.sum(found > g2 - 1e-4)) / (1 + np.sum(~failed)))
