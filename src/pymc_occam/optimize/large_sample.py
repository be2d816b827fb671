"""Draws from the large-sample distribution of an estimate."""

import numpy as np

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.optimize.optimum import Optimum

# Draws that break a constraint are made again so often. All but none are then valid, unless the
# constraint holds the estimate itself.
_MOST_ROUNDS = 50


def large_sample_draws(optimum: Optimum, count: int, rng: np.random.Generator) -> np.ndarray:
    """Normal with the observed information, in coordinates that fold at the parameters' bounds."""
    likelihood, diagnosis, space = optimum.likelihood, optimum.diagnosis, optimum.likelihood.space
    fault = ""
    if diagnosis.diverging.any():
        fault = f"the estimate of {space.describe(diagnosis.diverging)} is infinite"
    elif not optimum.has_curvature or len(optimum.basis) != optimum.identification.free.sum():
        fault = "the likelihood is not quadratic at its maximum"
    elif space.choices:
        fault = f"{space.describe(~space.continuous)} is discrete"
    theta, pending = np.empty((count, space.size)), np.arange(count)
    for _ in range(0 if fault else _MOST_ROUNDS):
        theta[pending] = optimum.displaced(rng.standard_normal((len(pending), len(optimum.basis))))
        if not (pending := pending[~likelihood.is_feasible(theta[pending])]).size:
            return theta
    raise UnsupportedModelError(
        f"The estimate has no large-sample distribution, because {fault or 'constraints hold it'}. "
        'Use draws=0; or take the draws of compare({"m": model}, penalty="loo").posteriors.'
    )
