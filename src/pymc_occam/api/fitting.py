"""Fitting one model."""

from collections.abc import Mapping
from typing import Any

from pymc_occam.api.candidates import name_of, read_one
from pymc_occam.decision.base.tails import HEAVY_TAILS
from pymc_occam.decision.weigh import check_prior, fit_all, prepare
from pymc_occam.dp.process import DirichletProcess
from pymc_occam.errors import FitError
from pymc_occam.likelihood.fit import Fit
from pymc_occam.runtime import Runner


def fit(
    model: Any = None,
    *,
    prior: DirichletProcess | None = None,
    initvals: Mapping[Any, Any] | None = None,
    backend: str | None = None,
) -> Fit:
    """Find the parameter that maximises a model's posterior expected log score.

    By default that is the maximum-likelihood estimate. The model's priors give only the
    parameters' supports. The same input always gives the same fit.

    Parameters
    ----------
    model : pymc.Model, bambi.Model or Candidate, optional
        By default, the model of the enclosing ``with`` block.
    prior : DirichletProcess, optional
        The prior on the true distribution. By default, the Bayesian bootstrap.
    initvals : mapping of str to array_like, optional
        Where to start the search, on the natural scale. Other starts are tried too.
    backend : {"numba", "c", "jax"}, optional
        Compile the likelihood with this PyTensor backend. By default NumPy runs it without
        compiling, unless it has a loop (a Scan), which is compiled once with Numba.

    Returns
    -------
    Fit

    Raises
    ------
    UnsupportedModelError
        If the model has no likelihood that can be maximised correctly.
    FitError
        If the likelihood has no maximum, or none was reached.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_occam as oc
    >>> with pm.Model():
    ...     y = pm.Normal("y", pm.Normal("mu"), pm.HalfNormal("sigma"), observed=[1, 2, 3, 4, 10])
    ...     result = oc.fit()
    >>> round(result.aic, 3), result.k, result.status
    (29.702, 2, 'ok')
    """
    check_prior(prior)
    name = name_of(model)
    field = prepare({name: read_one(model, initvals=initvals, backend=backend)}, prior)
    if not field.has_finite_score(name):
        raise FitError(HEAVY_TAILS)
    result = fit_all(field, Runner(progressbar=False))[name]
    if isinstance(result, FitError):
        raise result
    return result
