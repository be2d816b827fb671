"""A fitted model's distribution function, where PyMC has it in closed form."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_occam.likelihood.fit import Fit
from pymc_occam.model.graphs import has_loop
from pymc_occam.model.likelihood import GraphLikelihood


def exact_cdf(fit: Fit, index: int, grid: np.ndarray) -> np.ndarray | None:
    """By point of the grid and observed number of the outcome at `index`; None if unknown."""
    likelihood = fit.likelihood
    if not isinstance(likelihood, GraphLikelihood):
        return None
    part = likelihood.scored[index]
    if part.dist is None or part.outcome.core_ndim:
        return None
    try:
        expression = pt.exp(pm.logcdf(part.dist, part.value, warn_rvs=False)).ravel()
    except (NotImplementedError, TypeError):
        return None
    if has_loop(expression):
        return None
    observed, data = part.outcome.observed, list(likelihood.sample.data)
    levels = grid if observed.dtype.kind == "f" else np.floor(grid)
    data[index] = np.multiply.outer(levels, np.ones(observed.shape)).astype(observed.dtype)
    values = likelihood.function(expression)(fit.optimum.diagnosis.snapped[None], tuple(data))
    return None if np.isnan(values).any() else values
