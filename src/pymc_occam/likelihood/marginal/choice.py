"""Picks the most exact way to integrate that the structure of the effects allows."""

import numpy as np
from scipy.sparse import csr_array

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.likelihood.marginal.elimination import plan_elimination
from pymc_occam.likelihood.marginal.integrand import Integrand
from pymc_occam.likelihood.marginal.integrator import LOO_REMEDY, Integrator
from pymc_occam.likelihood.marginal.laplace import Laplace
from pymc_occam.likelihood.marginal.linear import LONG_STEP, Linear
from pymc_occam.likelihood.marginal.pattern import Pattern
from pymc_occam.likelihood.marginal.probing import probe
from pymc_occam.likelihood.marginal.quadrature import MOST_EFFECTS, Quadrature
from pymc_occam.likelihood.sample import Sample

_MOST_LAPLACE_COLOURS = 16
# Array elements that the many evaluations for one integral of densely tied effects may touch.
_MOST_ELEMENTS = 3e6
_TOO_DENSE = (
    "too many are tied together, as in a long latent series or a Gaussian process. "
    f"{LOO_REMEDY} A Gaussian process with a Normal outcome can be written with pm.gp.Marginal."
)


def choose_integrator(
    integrand: Integrand,
    sample: Sample,
    points: np.ndarray,
    constraints: np.ndarray,
    scale_of: np.ndarray | None,
) -> Integrator:
    """Exact if the model is linear and Gaussian; else quadrature if it can be; else Laplace.

    Parameters
    ----------
    points
        Parameters in general position, where the terms show all that they depend on.
    scale_of
        As in `Linear`, if the integrand is of that kind.
    """
    size, linear = constraints.shape[1], scale_of is not None
    first, *others = (find_incidence(integrand, sample, x, size, linear) for x in points)
    pattern = Pattern(sum(others, first), constraints)
    plan, colours = plan_elimination(pattern), len(pattern.directions)
    work = colours * max(integrand.width, 0 if pattern.dense else colours * pattern.terms // 2)
    if plan is None or (colours > _MOST_LAPLACE_COLOURS and work > _MOST_ELEMENTS):
        raise UnsupportedModelError(_TOO_DENSE)
    if scale_of is not None:
        return Linear(integrand, pattern, plan, sample, scale_of)
    if pattern.largest <= MOST_EFFECTS and not len(constraints):
        return Quadrature(integrand, pattern, plan, sample)
    if pattern.terms > len(sample.counts):
        raise UnsupportedModelError(
            f"{pattern.largest:,} are tied together and not all are Normal. That is too many for "
            f"quadrature, and Laplace's approximation is not reliable for them. {LOO_REMEDY}"
        )
    if colours > _MOST_LAPLACE_COLOURS:
        raise UnsupportedModelError(_TOO_DENSE)
    return Laplace(integrand, pattern, plan, sample)


def find_incidence(
    integrand: Integrand, sample: Sample, theta: np.ndarray, size: int, linear: bool
) -> csr_array:
    """Which of the effects each term depends on, at one value of the parameters."""
    z = np.random.default_rng(1).uniform(-0.05, 0.05, size)

    def values(z: np.ndarray) -> np.ndarray:
        return integrand(z[None, None], theta[None])[0, 0, : len(sample.counts) if linear else None]

    scored = np.concatenate([outcome.scored_terms for outcome in sample.outcomes])
    used = np.append(scored, np.ones(len(values(z)) - len(scored), dtype=bool))
    incidence = probe(values, z, used, LONG_STEP if linear else 0.02)
    if incidence is None:
        raise UnsupportedModelError(_TOO_DENSE)
    return incidence
