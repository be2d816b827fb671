"""Takeuchi's penalty: the trace of the scores' covariance between units, over the information.

In the basis of the fit, the information is the identity. Scores can show the sampling error only
of parameters that many units share, so the units' leverages are checked too.
"""

import numpy as np

from pymc_occam.core.numerics import IN_MEMORY, chunks
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.notes import in_words
from pymc_occam.optimize.fit import Fit
from pymc_occam.optimize.objective import Objective
from pymc_occam.optimize.standard_errors import whitened_scores
from pymc_occam.optimize.status import Status
from pymc_occam.selection.units import Units

# Hutchinson probes for the sum of squared leverages, which need only be good to a third.
_PROBES = 16
# In standard errors: short enough for the likelihood to be quadratic, and far above rounding.
_STEP = 1e-3
# A spread of the scores below this, against the 1 of a true model, is the fit's own tolerance.
_NO_SPREAD = 1e-3
# The scores fall short by the sum of squared leverages. One outlier can give a parameter a leverage
# of one, so a few nats are allowed; beyond that, a quarter of the parameters.
_SHORTFALL_NATS, _SHORTFALL_SHARE = 4.0, 0.25


def takeuchi_trace(fit: Fit, name: str, units: Units) -> tuple[float, int]:
    """The penalty, and in how many directions the scores do not vary. Each of those costs 1."""
    optimum, k = fit.optimum, len(fit.optimum.basis)
    regular = fit.status in (Status.OK, Status.LOCAL) and optimum.has_curvature
    if not regular or optimum.likelihood.space.choices or not units.exist:
        cause = (
            " ".join(in_words(optimum.notes)) if units.exist else "There are no independent units."
        )
        raise UnsupportedModelError(
            f'TIC needs a smooth interior maximum. {cause} Use penalty="cv", "aic" or "bic".'
        )
    if not k:
        return 0.0, 0
    rng = np.random.default_rng(0)
    sketch = _gradients(fit, name, units, np.zeros((k + 8, k)), rng)[0]
    unmeasured = k - int(np.linalg.matrix_rank(sketch, tol=_NO_SPREAD))
    directions = _STEP * rng.standard_normal((_PROBES, k))
    ahead, behind = _gradients(fit, name, units, directions, rng, sides=(1, -1))
    shortfall = np.sum(((ahead - behind) / (2 * _STEP)) ** 2) / _PROBES - unmeasured
    if shortfall > max(_SHORTFALL_NATS, _SHORTFALL_SHARE * k):
        raise UnsupportedModelError(
            f"Each of the {k:,} parameters rests on so few {units.name}s that their scores would "
            f'understate TIC by about {shortfall:.0f} nats. Use penalty="aic", "aicc" or "bic".'
        )
    return _spread_of_scores(fit, name, units) + unmeasured, unmeasured


def _spread_of_scores(fit: Fit, name: str, units: Units) -> float:
    """The units' sum of squared scores about their mean, one direction at a time."""
    scores = (units.sum_terms(name, x) for x in whitened_scores(fit.optimum, fit.likelihood))
    return float(sum(units.counts @ (x - np.average(x, weights=units.counts)) ** 2 for x in scores))


def _gradients(
    fit: Fit,
    name: str,
    units: Units,
    steps: np.ndarray,
    rng: np.random.Generator,
    sides: tuple[int, ...] = (1,),
) -> np.ndarray:
    """Gradients in the fit's basis, (sides, steps, k), each under random weights by unit."""
    optimum, counts = fit.optimum, units.counts
    gradients = np.empty((len(sides), *steps.shape))
    for part in chunks(len(steps), fit.likelihood.width, IN_MEMORY):
        members = np.arange(len(steps[part]))
        noise = rng.standard_normal((len(members), len(counts))) * np.sqrt(counts)
        noise -= noise.sum(axis=1, keepdims=True) * counts / counts.sum()
        points = np.tile(optimum.theta, (len(members), 1))
        objective = Objective(
            fit.likelihood, points, optimum.identification.free, units.term_weights(name, noise)
        )
        centre, slope = objective.to_free(points), objective.transform.slope
        for i, side in enumerate(sides):
            u = centre + side * steps[part] @ optimum.basis.T
            # Near a bound, the transform's own bend would pass for the units' curvature.
            gradients[i, part] = objective(u, members)[1] * slope(centre) / slope(u) @ optimum.basis
    return gradients
