"""Reads what users pass as one model or as a set of candidates."""

from collections.abc import Mapping
from typing import Any

import pymc as pm

from pymc_occam.errors import naming
from pymc_occam.likelihood.fit import Fit
from pymc_occam.likelihood.protocol import Likelihood
from pymc_occam.model.chains import read_chain_likelihood, remember_chain
from pymc_occam.model.read import BACKENDS, read_likelihood


def check_candidates(candidates: Mapping[str, Any]) -> list[str]:
    """The candidates' names."""
    if not isinstance(candidates, Mapping):
        raise TypeError(
            'candidates must map names to models, as in {"linear": m1, "quadratic": m2}, but is '
            f"a {type(candidates).__name__}."
        )
    if not candidates:
        raise ValueError("candidates is empty. Give at least one model.")
    return list(candidates)


def read_one(
    model: Any, *, initvals: Mapping[Any, Any] | None = None, backend: str | None = None
) -> Likelihood | Fit:
    """A `Fit` is kept, so that it need not be repeated. None is the model of the `with` block."""
    if isinstance(model, Fit):
        if initvals:
            raise ValueError("initvals needs the model itself, not an earlier Fit.")
        return model
    model = pm.modelcontext(None) if model is None else model
    if backend in (None, *BACKENDS) and (chain := read_chain_likelihood(model)):
        return chain
    likelihood = read_likelihood(model, initvals=initvals, backend=backend)
    remember_chain(model, likelihood)
    return likelihood


def read_all(candidates: Mapping[str, Any], backend: str | None) -> dict[str, Likelihood | Fit]:
    read = {}
    for name in check_candidates(candidates):
        if candidates[name] is None:
            raise TypeError(f"Candidate {name!r} is None, not a model.")
        with naming(name):
            read[name] = read_one(candidates[name], backend=backend)
    return read


def name_of(model: Any) -> str:
    """What to call a model that was passed alone, in a message."""
    return getattr(getattr(model, "model", model), "name", "") or "model"
