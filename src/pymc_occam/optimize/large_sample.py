"""Draws from the large-sample distribution of an estimate."""

from collections.abc import Callable

import numpy as np
from scipy.special import chdtri

from pymc_occam.core.numerics import unit_length
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.optimize.optimum import Optimum

# Twice a draw's fall in log-likelihood should be chi-squared. The Normal is rejected if, of so
# many draws, this share lie beyond the quantile with this tail.
_CHECKED, _MOST_BEYOND, _TAIL = 300, 0.02, 1e-3
_SWEEPS, _MOST_HALVINGS = 25, 40

type Fall = Callable[[np.ndarray], np.ndarray]


def large_sample_draws(optimum: Optimum, count: int, rng: np.random.Generator) -> np.ndarray:
    """Normal with the observed information, in coordinates that fold at the parameters' bounds.

    Near a bound the curvature can vanish, and the Normal then reaches values that the data rule
    out. There the draws are from the normalised likelihood, of which the Normal is the limit.
    """
    _check_regular(optimum)
    likelihood, size = optimum.likelihood, len(optimum.basis)
    top = likelihood.log_likelihood(optimum.theta[None])[0]

    def fall(steps: np.ndarray) -> np.ndarray:
        theta, falls = optimum.displaced(steps), np.full(len(steps), np.inf)
        if (feasible := likelihood.is_feasible(theta)).any():
            falls[feasible] = top - likelihood.log_likelihood(theta[feasible])
        return np.nan_to_num(falls, nan=np.inf, posinf=np.inf)

    steps = rng.standard_normal((max(count, _CHECKED), size))
    theta = optimum.displaced(steps[:count])
    beyond = 2 * fall(steps[:_CHECKED]) > chdtri(size, _TAIL)
    if beyond.mean() <= _MOST_BEYOND and likelihood.is_feasible(theta).all():
        return theta
    root = _narrowed(fall, unit_length(optimum.basis, 1))
    return optimum.displaced(_elliptical_slice(lambda z: fall(z @ root), count, size, rng) @ root)


def _check_regular(optimum: Optimum) -> None:
    diagnosis, space = optimum.diagnosis, optimum.likelihood.space
    if diagnosis.diverging.any():
        fault = f"the estimate of {space.describe(diagnosis.diverging)} is infinite"
    elif not optimum.has_curvature or len(optimum.basis) != optimum.identification.free.sum():
        fault = "the likelihood is not quadratic at its maximum"
    elif space.choices:
        fault = f"{space.describe(~space.continuous)} is discrete"
    else:
        return
    raise UnsupportedModelError(
        f"The estimate has no large-sample distribution, because {fault}. Use draws=0; or take "
        'the draws of compare({"m": model}, penalty="loo").posteriors.'
    )


def _narrowed(fall: Fall, directions: np.ndarray) -> np.ndarray:
    """A map that halves each direction until a step of two costs at most twice its 2 nats."""
    root = np.eye(len(directions))
    for direction in directions:
        for _ in range(_MOST_HALVINGS):
            step = direction @ root
            if fall(np.outer([2, -2], step)).min() <= 4:
                break
            root -= np.outer(direction, step) / 2
    return root


def _elliptical_slice(fall: Fall, count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """The ends of `count` chains on exp(-fall), by Murray, Adams and MacKay's (2010) sampler."""
    # The target is the standard Normal times exp(ratio), which is 1 where the chains start.
    z, ratio = np.zeros((count, size)), np.zeros(count)
    for _ in range(_SWEEPS):
        other, level = rng.standard_normal(z.shape), ratio - rng.exponential(size=count)
        angle = rng.uniform(0, 2 * np.pi, count)
        low, high, pending = angle - 2 * np.pi, angle.copy(), np.arange(count)
        for _ in range(_MOST_HALVINGS):
            tried = (z * np.cos(angle)[:, None] + other * np.sin(angle)[:, None])[pending]
            found = np.sum(tried**2, axis=1) / 2 - fall(tried)
            taken = found > level[pending]
            z[pending[taken]], ratio[pending[taken]] = tried[taken], found[taken]
            if not (pending := pending[~taken]).size:
                break
            low, high = np.where(angle < 0, angle, low), np.where(angle < 0, high, angle)
            angle = rng.uniform(low, high)
    return z
