"""The result of fitting one model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Protocol

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.space import element_labels
from pymc_occam.core.weights import MOST_REPEATED
from pymc_occam.errors import FitError, UnsupportedModelError
from pymc_occam.notes import Note, in_words
from pymc_occam.optimize.optimum import Optimum
from pymc_occam.optimize.standard_errors import standard_errors
from pymc_occam.optimize.status import Status
from pymc_occam.runtime import (
    RandomSeed,
    Runner,
    check_draws,
    check_numbers,
    seed_sequence,
    substream,
)
from pymc_occam.runtime.workers import Cloudpickled

if TYPE_CHECKING:
    from pymc_occam.optimize.goodness_of_fit import GoodnessOfFit

# A sampler starts this share of the way from a bound to the model's own start.
_INWARD = 0.01


class ModelHandle(Protocol):
    """What a fit needs of the user's model in order to meet new data."""

    def score(
        self,
        likelihood: Likelihood,
        theta: np.ndarray,
        data: object,
        log_jacobian: ArrayLike | None,
    ) -> xr.DataArray: ...

    def datatree(
        self, likelihood: Likelihood, theta: np.ndarray, rng: np.random.Generator | None
    ) -> xr.DataTree: ...

    def initvals(self, likelihood: Likelihood, theta: np.ndarray) -> dict[str, np.ndarray]: ...


@dataclass(frozen=True, repr=False, eq=False)
class Fit(Cloudpickled):
    """The parameter that a model offers, and how well it scores.

    Attributes
    ----------
    k : int
        The number of identified parameters, scale parameters included.
    likelihood : Likelihood
        The model's likelihood on the data.
    optimum : Optimum
        The supremum of that likelihood or, under an informative prior, of the expected score.
    base_weight : float
        The concentration of that prior, in observations.
    """

    likelihood: Likelihood
    optimum: Optimum
    k: int
    base_weight: float = 0.0
    model: ModelHandle | None = None

    @classmethod
    def of(cls, likelihood: Likelihood, optimum: Optimum, base_weight: float = 0.0) -> "Fit":
        k = optimum.k if likelihood.declared_k is None else likelihood.declared_k
        return cls(likelihood, optimum, k, base_weight)

    @property
    def n(self) -> int:
        """The number of observations; a Binomial or Multinomial count stands for its trials."""
        return self.likelihood.observed.declared_n or self.likelihood.observed.n

    @property
    def status(self) -> Status:
        """``"ok"``, ``"boundary"``, ``"non-regular"`` or ``"local"``; `notes` says why."""
        return self.optimum.status

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of these figures should know, in plain words."""
        return in_words(self.findings)

    @property
    def findings(self) -> tuple[Note, ...]:
        return self.likelihood.notes + self.optimum.notes

    @cached_property
    @np.errstate(all="ignore")
    def terms(self) -> np.ndarray:
        """The likelihood's terms at the estimate."""
        return self.likelihood.terms(self.optimum.theta_hat[None])[0]

    @cached_property
    @np.errstate(all="ignore")
    def pointwise(self) -> xr.DataArray:
        """The log-likelihood of each scored row (or group), labelled by its position."""
        by_row = self.likelihood.by_row()
        observed, terms = by_row.observed, by_row.terms(self.optimum.theta_hat[None])[0]
        scored = np.unique(observed.blocks[observed.rows[observed.scored]])
        dim = "group" if observed.dependence else "row"
        values = observed.block_sums(terms)[scored]
        if observed.is_weighted and observed.frequencies is not None:
            copies = observed.frequencies[scored].astype(int)
            if copies.sum() <= MOST_REPEATED:
                values, scored = np.repeat(values / copies, copies), np.arange(copies.sum())
            else:
                dim = "weighted_row"
        return xr.DataArray(values, {dim: scored}, dim, name="log_likelihood")

    @cached_property
    @np.errstate(all="ignore")
    def log_likelihood(self) -> float:
        """The log-likelihood of the data at the estimate, in nats."""
        return float(self.likelihood.observed.block_sums(self.terms).sum())

    @cached_property
    @np.errstate(all="ignore")
    def log_score(self) -> float:
        """n times the posterior expected log score; the log-likelihood when c is 0."""
        target = self.optimum.likelihood
        if target is self.likelihood:
            return self.log_likelihood
        terms = target.terms(self.optimum.theta_hat[None])[0]
        n = self.likelihood.observed.n
        return float(target.observed.block_sums(terms).sum() * n / (n + self.base_weight))

    @property
    def aic(self) -> float:
        """-2 log-likelihood + 2k."""
        return -2 * self.log_likelihood + 2 * self.k

    @property
    def bic(self) -> float:
        """-2 log-likelihood + k ln n."""
        return -2 * self.log_likelihood + self.k * float(np.log(self.n))

    @cached_property
    @np.errstate(all="ignore")
    def estimate(self) -> xr.Dataset:
        """The parameters and Deterministics on their natural scale, with dims and coords."""
        space = self.likelihood.space
        values = self.likelihood.natural(self.optimum.theta_hat[None], space.names)
        return space.as_dataset({name: x[0] for name, x in values.items()})

    @np.errstate(all="ignore")
    def summary(self, var_names: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Estimates and their standard errors, a row an element.

        Parameters
        ----------
        var_names : str or sequence of str, optional
            Parameters or Deterministics to show. By default, the parameters.

        Returns
        -------
        pandas.DataFrame
            Columns ``estimate`` and ``se``. The errors come from the observed information. They
            are NaN for an element that is on a bound, at infinity, discrete or not identified,
            and for all elements when the maximum is a corner. For latent variables and
            Deterministics of them, they are conditional on the data and the estimated parameters.
        """
        names, listed, labels = self._elements(var_names)
        errors = standard_errors(self.optimum, names)
        columns = {
            "estimate": [x for name in names for x in self.estimate[name].values.ravel()],
            "se": [x for name in names for x in errors[name].ravel()],
        }
        return pd.DataFrame(columns, labels, dtype=float).iloc[listed]

    @np.errstate(all="ignore")
    def interval(
        self,
        var_names: str | Sequence[str] | None = None,
        prob: float = 0.95,
        *,
        progressbar: bool = True,
    ) -> pd.DataFrame:
        """Profile-likelihood intervals: the values that a likelihood-ratio test would not reject.

        Parameters
        ----------
        var_names : str or sequence of str, optional
            Parameters or Deterministics of them. By default, the parameters.
        prob : float, default 0.95
        progressbar : bool, default True

        Returns
        -------
        pandas.DataFrame
            Columns ``lower`` and ``upper``, indexed like `summary`. An end is a bound of the
            parameter if the likelihood is high enough there, and infinite if it never falls enough.

        Raises
        ------
        FitError
            If an end cannot be found.
        """
        from pymc_occam.optimize.profile import profile_intervals

        if not isinstance(prob, Real) or not 0 < prob < 1:
            raise ValueError(f"prob must lie between 0 and 1, as 0.95 does, but is {prob!r}.")
        self._check_plain("A profile interval", "posterior_bootstrap")
        names, listed, labels = self._elements(var_names)
        if latent := [
            v.name for v in self.likelihood.space.variables if v.latent and v.name in names
        ]:
            raise UnsupportedModelError(
                f"{latent[0]!r} is integrated out, so it has no profile. Take quantiles of its "
                "draws in to_datatree(draws=4000)."
            )
        table = pd.DataFrame(np.nan, labels, ["lower", "upper"]).iloc[listed]
        estimates, errors = self.summary(var_names).to_numpy().T
        if (used := np.flatnonzero(~np.isnan(estimates))).size:
            runner = Runner(progressbar=progressbar)
            ends = profile_intervals(self.optimum, names, listed[used], errors[used], prob, runner)
            table.iloc[used] = ends.T
            if lost := list(table.index[used[np.isnan(ends).any(axis=0)]]):
                raise FitError(
                    f"The profile of {lost} could not be followed to its cutoff. Leave it out of "
                    '`var_names`, or use its posterior: compare(models, penalty="loo").posteriors.'
                )
        return table

    @np.errstate(all="ignore")
    def goodness_of_fit(
        self, *, draws: int = 2000, random_seed: RandomSeed = 0, progressbar: bool = True
    ) -> "GoodnessOfFit":
        """Test whether the fitted model could have produced a table of counts, by G².

        Binomial, Multinomial and Poisson counts are cells. Rows with frequency weights, and those
        of any other discrete distribution, are tallied by their values.

        Parameters
        ----------
        draws : int, default 2000
            The tables that are simulated and refitted if the chi-squared law does not hold.
        random_seed : int, sequence of int or numpy.random.Generator, default 0
        progressbar : bool, default True

        Returns
        -------
        GoodnessOfFit
        """
        from pymc_occam.optimize.goodness_of_fit import goodness_of_fit

        self._check_plain("G²", "plot_distribution")
        seed, runner = seed_sequence(random_seed), Runner(progressbar=progressbar)
        return goodness_of_fit(self.optimum, self.k, check_draws(draws), seed, runner)

    @np.errstate(all="ignore")
    def score(self, data: object, *, log_jacobian: ArrayLike | None = None) -> xr.DataArray:
        """The log-likelihood of new data at the estimate. The model is left as it is.

        Parameters
        ----------
        data : mapping of str to array_like, or data frame
            New values for the model's ``pm.Data``, the observed ones among them. For a Bambi
            model, a data frame.
        log_jacobian : array_like, optional
            As in `Candidate`, for the new rows.

        Returns
        -------
        xarray.DataArray
            A value for each row or, where latent variables tie rows together, each group. A known
            group's effects have their distribution given its old rows; a new group's are
            integrated over the population.
        """
        theta = self.optimum.theta_hat
        return self._model.score(self.likelihood, theta, data, log_jacobian)

    @np.errstate(all="ignore")
    def to_datatree(self, draws: int = 0, random_seed: RandomSeed = None) -> xr.DataTree:
        """The fit as a trace, for ``pm.sample_posterior_predictive``, Bambi and ArviZ.

        Parameters
        ----------
        draws : int, default 0
            The number of draws from the estimate's large-sample distribution, with latent
            variables drawn given each. With 0 there is one draw: the estimate.
        random_seed : int, sequence of int or numpy.random.Generator, optional

        Returns
        -------
        xarray.DataTree
            The groups ``posterior``, ``observed_data`` and ``constant_data``; and ``initvals``,
            which holds `initvals`.
        """
        from arviz_base import dict_to_dataset

        from pymc_occam.optimize.large_sample import large_sample_draws

        theta, rng = self.optimum.theta[None], None
        if draws != 0:
            check_numbers(check_draws(draws), self.likelihood.space.size, "parameters")
            rng = substream(seed_sequence(random_seed))
            theta = large_sample_draws(self.optimum, draws, rng)
        tree = self._model.datatree(self.likelihood, theta, rng)
        tree["initvals"] = dict_to_dataset(self.initvals, sample_dims=[], attrs={})
        return tree

    @property
    @np.errstate(all="ignore")
    def initvals(self) -> dict[str, np.ndarray]:
        """A start for ``pm.sample`` or Bambi's ``fit``: the estimate, finite and off any bound."""
        from pymc_occam.optimize.profile import finite_estimate, nearly_as_likely

        theta, space = finite_estimate(self.optimum), self.likelihood.space
        far = (self.optimum.diagnosis.on_bound | self.optimum.constrained) & space.continuous
        # The model's own start may lie on the wrong side of a constraint.
        steps = np.outer([0, -_INWARD, _INWARD], far * (space.start - theta))
        points = (
            theta + steps[((theta + steps >= space.lower) & (theta + steps <= space.upper)).all(1)]
        )
        valid = nearly_as_likely(self.likelihood, points, np.inf)
        return self._model.initvals(self.likelihood, valid[-1])

    @property
    def _model(self) -> ModelHandle:
        if self.model is None:
            raise UnsupportedModelError("This fit does not hold its model. Call fit on the model.")
        return self.model

    def _check_plain(self, what: str, instead: str) -> None:
        if self.base_weight:
            raise UnsupportedModelError(
                f"{what} is for the maximum of the likelihood, but this fit has an informative "
                f"prior. Fit without `prior`, or use {instead}."
            )

    def _elements(
        self, var_names: str | Sequence[str] | None
    ) -> tuple[tuple[str, ...], np.ndarray, list[str]]:
        """The variables to show, the positions of the elements that are listed, and all labels."""
        space = self.likelihood.space
        known = {variable.name: variable for variable in space.variables}
        by_default = var_names is None
        if var_names is None:
            parameters = (variable for variable in space.variables if not variable.derived)
            var_names = [name for v in parameters for name in v.shown_as or (v.name,)]
        names = (var_names,) if isinstance(var_names, str) else tuple(dict.fromkeys(var_names))
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"No variable {unknown[0]!r}; the fit has {list(known)}.")
        listed = [
            np.triu(every, 1) if by_default and known[name].correlation else every
            for name in names
            for every in [np.ones(known[name].shape, dtype=bool)]
        ]
        labels = [label for name in names for label in element_labels(known[name], space.coords)]
        return names, np.flatnonzero([x for mask in listed for x in mask.ravel()]), labels

    def __repr__(self) -> str:
        heading = (
            f"Fit: log-likelihood {self.log_likelihood:.3f}, k {self.k}, n {self.n}, "
            f"AIC {self.aic:.2f}, BIC {self.bic:.2f}, status {self.status}"
        )
        summary = self.summary()
        table = (
            [summary.to_string(float_format="{:.5g}".format, max_rows=30)] if len(summary) else []
        )
        return "\n".join([heading, *table, *self.notes])
