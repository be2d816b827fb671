"""Integrates latent variables out of a likelihood.

The *effects* have a Normal prior with a sparse precision. The likelihood's terms see them through
linear *predictors*, and terms with the same predictors form a *site*. An effect that is not Normal
adds a term, the ratio of its density to the Normal's. A *component* is a set of effects that the
sites and the prior tie together, with those sites.

Newton's method finds the mode, which is all that quadratic sites need. From there, components that
are shallow trees go to quadrature, and any others to expectation propagation and its corrections.
"""

from contextlib import AbstractContextManager

from pymc_occam.errors import explaining

# The most predictors in a site: for three nodes along each, and for a quadratic's stencil.
MOST_DEPTH, MOST_QUADRATIC_DEPTH = 7, 40

LOO_REMEDY = 'Compare the models with penalty="loo", which samples their posteriors instead.'
TOO_DENSE = f"too many of them are tied to one another for that to fit in memory. {LOO_REMEDY}"


def integrating(names: str) -> AbstractContextManager[None]:
    return explaining(f"The random effects {names} cannot be integrated out reliably")
