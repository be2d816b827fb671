"""Integrates random effects out of a likelihood.

Every effect arrives standardised: it is an element of one vector `z` whose reference density is
the standard Normal. A *component* is a set of effects that terms tie together, with those terms.
"""

LOO_REMEDY = 'Sample the model, and compare the posterior draws with penalty="loo".'
