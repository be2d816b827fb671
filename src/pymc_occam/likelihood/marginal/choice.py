"""Picks the most exact way to integrate that the structure of the effects allows."""

import numpy as np

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.likelihood.marginal import LOO_REMEDY
from pymc_occam.likelihood.marginal.elimination import plan_elimination
from pymc_occam.likelihood.marginal.integrand import Integrand
from pymc_occam.likelihood.marginal.integrator import Integrator
from pymc_occam.likelihood.marginal.laplace import Laplace
from pymc_occam.likelihood.marginal.linear import Linear
from pymc_occam.likelihood.marginal.pattern import Pattern
from pymc_occam.likelihood.marginal.probing import FEW_COLOURS, MOST_ELEMENTS, TOO_DENSE
from pymc_occam.likelihood.marginal.quadrature import MOST_EFFECTS, Quadrature
from pymc_occam.likelihood.sample import Sample

# Laplace's error is estimated effect by effect, which says little if one term holds more.
_MOST_IN_A_TERM = 16


def choose_integrator(
    integrand: Integrand, pattern: Pattern, sample: Sample, scale_of: np.ndarray | None
) -> Integrator:
    """Exact if the model is linear and Gaussian; else quadrature if it can be; else Laplace.

    `scale_of` is as in `Linear`, and None unless the integrand is of that kind.
    """
    colours, pairs = len(pattern.directions), len(pattern.pairs[0])
    if scale_of is None:
        work = 8 * pairs * integrand.width
    else:
        work = 0 if pattern.dense else pairs * pattern.terms
    affordable = colours <= FEW_COLOURS or work <= MOST_ELEMENTS
    if not (affordable and (plan := plan_elimination(pattern))):
        raise UnsupportedModelError(TOO_DENSE)
    if scale_of is not None:
        return Linear(integrand, pattern, plan, sample, scale_of)
    if pattern.largest <= MOST_EFFECTS and not len(pattern.constraints):
        return Quadrature(integrand, pattern, plan, sample)
    if pattern.terms > len(sample.counts):
        raise UnsupportedModelError(
            f"{pattern.largest:,} are tied together and not all are Normal. That is too many for "
            f"quadrature, and Laplace's approximation is not reliable for them. {LOO_REMEDY}"
        )
    if pattern.incidence.sum(axis=1).max() > _MOST_IN_A_TERM:
        raise UnsupportedModelError(TOO_DENSE)
    return Laplace(integrand, pattern, plan, sample)
