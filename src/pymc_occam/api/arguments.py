"""Reads the arguments that several public calls share: models, candidates and the penalty."""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.errors import UnsupportedModelError, for_each
from pymc_occam.markov.model import read_chain_likelihood, remember_chain
from pymc_occam.optimize.fit import Fit
from pymc_occam.posterior.traces import is_trace
from pymc_occam.pymc_model.candidate import Candidate
from pymc_occam.pymc_model.fitted import FittedModel
from pymc_occam.pymc_model.latent.constant_priors import check_before_fit, share_groups
from pymc_occam.pymc_model.read import BACKENDS, read_likelihood
from pymc_occam.runtime import Seed
from pymc_occam.selection.align import align
from pymc_occam.selection.penalties import (
    CROSS_VALIDATION,
    Penalty,
    PenaltyOptions,
)

if TYPE_CHECKING:
    import bambi

type Model = pm.Model | bambi.Model | Candidate | Fit | xr.DataTree
type InitialValues = Mapping[str, ArrayLike]


def check_candidates(candidates: Mapping[str, Model]) -> list[str]:
    """The candidates' names."""
    if is_trace(candidates):
        raise TypeError('candidates must map names to traces, as in {"linear": idata}.')
    if not isinstance(candidates, Mapping):
        raise TypeError(
            'candidates must map names to models, as in {"linear": m1, "quadratic": m2}, but is '
            f"a {type(candidates).__name__}."
        )
    if not candidates:
        raise ValueError("candidates is empty. Give at least one model.")
    return list(candidates)


def read_one(
    model: Model | None, *, initvals: InitialValues | None = None, backend: str | None = None
) -> Likelihood | Fit:
    """A `Fit` is kept, so that it need not be repeated. None is the model of the `with` block."""
    return _checked(_read(model, initvals, backend))


def _read(
    model: Model | None, initvals: InitialValues | None, backend: str | None
) -> Likelihood | Fit:
    if isinstance(model, Fit):
        if initvals:
            raise ValueError("initvals needs the model itself, not an earlier Fit.")
        return model
    if backend == "jax" and importlib.util.find_spec("jax") is None:
        raise UnsupportedModelError('backend="jax" needs JAX. Install it, or leave `backend` out.')
    model = pm.modelcontext(None) if model is None else model
    if backend in (None, *BACKENDS) and (chain := read_chain_likelihood(model)):
        return chain
    likelihood = read_likelihood(model, initvals=initvals, backend=backend)
    remember_chain(model, likelihood)
    return likelihood


def _checked(read: Likelihood | Fit) -> Likelihood | Fit:
    if isinstance(read, Likelihood):
        check_before_fit(read)
    return read


def read_all(candidates: Mapping[str, Model], backend: str | None) -> dict[str, Likelihood | Fit]:
    """Each candidate, with its values for any groups of another's random effects latent too."""
    if missing := [name for name in check_candidates(candidates) if candidates[name] is None]:
        raise TypeError(f"Candidate {missing[0]!r} is None, not a model.")
    read = for_each(partial(_read, initvals=None, backend=backend), candidates)
    likelihoods = {name: x.likelihood if isinstance(x, Fit) else x for name, x in read.items()}
    shared = share_groups(likelihoods, lambda datasets: align(datasets).entries)
    return for_each(_checked, read | shared)


def name_of(model: Model | None) -> str:
    """What to call a model that was passed alone, in a message."""
    return getattr(getattr(model, "model", model), "name", "") or "model"


def check_mcse(mcse: float) -> float:
    if not isinstance(mcse, Real) or isinstance(mcse, bool):
        raise TypeError(f"mcse must be a number of nats, such as 0.02, not {mcse!r}.")
    if not 0 < float(mcse) < np.inf:
        raise ValueError(f"mcse must be positive and finite, not {mcse}.")
    return float(mcse)


def read_options(mcse: float | None, folds: int | ArrayLike | None, seed: Seed) -> PenaltyOptions:
    return PenaltyOptions(None if mcse is None else check_mcse(mcse), folds, seed)


def check_folds(folds: object, penalties: Sequence[Penalty]) -> None:
    if folds is not None and CROSS_VALIDATION not in penalties:
        raise ValueError('folds applies only to the penalty "cv". Ask for that, or leave it out.')


def with_models[Result](
    results: Mapping[str, Result], given: Mapping[str, Model]
) -> dict[str, Result]:
    """Each fit with a handle on its model, for scoring and predicting."""
    return {name: with_model(result, given[name]) for name, result in results.items()}


def with_model[Result](result: Result, given: Model | None) -> Result:
    if not isinstance(result, Fit):
        return result
    if isinstance(given, Fit):
        return result if result is given else replace(result, model=given.model)
    return replace(result, model=FittedModel(pm.modelcontext(None) if given is None else given))
