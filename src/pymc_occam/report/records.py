"""What is kept of a comparison once its models are gone."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import NoReturn

import numpy as np
import pandas as pd
import xarray as xr

from pymc_occam.core.space import NamedVariable, element_labels
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.optimize.fit import Fit
from pymc_occam.selection.distribution import Distributions
from pymc_occam.selection.penalties import (
    CountPenalty,
    CustomPenalty,
    ModelPenalty,
    Penalties,
    Penalty,
    PosteriorPenalty,
    check_size_is_known,
    penalty_names,
)
from pymc_occam.selection.ranking import Ranking

_PACKAGES = ("pymc-occam", "pymc", "pytensor", "arviz-stats", "numpy", "scipy")


@dataclass(frozen=True, repr=False, eq=False)
class FitRecord:
    """A `Fit` as plain data: the same statistics, estimates and summary, but no model.

    Attributes
    ----------
    errors : xarray.Dataset
        The standard error of each element of `estimate`.
    parameters : tuple of str
        The variables of `estimate` that are not Deterministics.
    """

    log_likelihood: float
    log_score: float
    k: int
    n: int
    aic: float
    bic: float
    status: str
    notes: tuple[str, ...]
    parameters: tuple[str, ...]
    estimate: xr.Dataset
    errors: xr.Dataset
    pointwise: xr.DataArray

    @classmethod
    def of(cls, fit: Fit) -> "FitRecord":
        variables = fit.likelihood.space.variables
        flat = fit.summary([v.name for v in variables])["se"].to_numpy()
        ends = np.cumsum([fit.estimate[v.name].size for v in variables], dtype=int)
        pieces = zip(variables, np.split(flat, ends), strict=False)
        return cls(
            log_likelihood=fit.log_likelihood,
            log_score=fit.log_score,
            k=int(fit.k),
            n=int(fit.n),
            aic=float(fit.aic),
            bic=float(fit.bic),
            status=str(fit.status),
            notes=fit.notes,
            parameters=tuple(v.name for v in variables if not v.derived),
            estimate=fit.estimate,
            errors=fit.estimate.copy(data={v.name: x.reshape(v.shape) for v, x in pieces}),
            pointwise=fit.pointwise,
        )

    def summary(self, var_names: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Estimates and their standard errors, a row an element, as in `Fit.summary`."""
        var_names = self.parameters if var_names is None else var_names
        names = [var_names] if isinstance(var_names, str) else list(var_names)
        if unknown := [name for name in names if name not in self.estimate.data_vars]:
            raise ValueError(f"No variable {unknown[0]!r}; the fit has {list(self.estimate)}.")
        coords = {str(dim): index.to_numpy(object) for dim, index in self.estimate.indexes.items()}
        variables = [
            NamedVariable(
                name, tuple(map(str, self.estimate[name].dims)), self.estimate[name].shape
            )
            for name in names
        ]
        return pd.DataFrame(
            {
                column: [x for name in names for x in source[name].values.ravel()]
                for column, source in (("estimate", self.estimate), ("se", self.errors))
            },
            index=[label for variable in variables for label in element_labels(variable, coords)],
            dtype=float,
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Fit, name):
            raise AttributeError(f"'FitRecord' object has no attribute {name!r}")
        raise AttributeError(
            f"`{name}` needs the model, which a saved comparison does not hold. Fit it again."
        )

    # A record prints as the fit that it was made from.
    __repr__ = Fit.__repr__


def current_versions() -> dict[str, str]:
    return {name: version(name) for name in _PACKAGES} | {"python": platform.python_version()}


@dataclass(frozen=True)
class Record:
    """A whole comparison as plain data. `prior` describes the Dirichlet process in words."""

    ranking: Ranking
    fits: Mapping[str, FitRecord]
    distributions: Distributions
    prior: str = "Bayesian bootstrap"
    versions: Mapping[str, str] = field(default_factory=current_versions)

    def penalties(self, penalty: Penalty) -> Penalties:
        """The penalties that were saved, or any that the fits' figures are enough for."""
        if not isinstance(penalty, CustomPenalty) and penalty.name == self.ranking.penalties.name:
            return self.ranking.penalties
        if isinstance(penalty, PosteriorPenalty | ModelPenalty):
            counted = penalty_names(lambda x: isinstance(x, CountPenalty))
            others = f", or use one of {counted}, a function or a mapping" if self.fits else ""
            raise UnsupportedModelError(
                f"The penalty {penalty.name!r} needs the models, which a saved comparison does not "
                f"hold. Call compare on the models again{others}."
            )
        check_size_is_known(penalty, n := self.ranking.scores.n)
        return Penalties(
            penalty.name, {x: penalty.of_fit(x, fit, n) for x, fit in self.fits.items()}
        )


@dataclass(frozen=True)
class GroupRecord:
    """What is kept of a comparison by group, beside its ranking, once its models are gone."""

    estimates: Mapping[str, xr.Dataset]
    versions: Mapping[str, str] = field(default_factory=current_versions)
