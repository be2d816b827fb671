"""The last steps to a maximum that has been diagnosed, and whether anything is left to gain."""

import numpy as np

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.optimize.diagnosis import POLISHING, Diagnosis, objective_at
from pymc_occam.optimize.maximise import Maxima, maximise

# Losses in nats that are put down to rounding: in a whole ascent, and in one Newton step.
_ASCENT_SLACK, _STEP_SLACK = 1e-7, 1e-10
# The most gain that rounding error may excuse an ascent from making.
_MOST_EXCUSED = 0.01
# What a further ascent may gain, in nats, for an unfinished one to count as having arrived.
_NEGLIGIBLE_GAIN = 1e-4


def polish(likelihood: Likelihood, best: Maxima, free: np.ndarray, found: Diagnosis) -> Maxima:
    """Climb on without damping, moving only the identified coordinates."""
    same = free.sum() == best.basis.shape[1]
    # Amid rounding error, a curvature that checks out is not worth the risk of another.
    sound = not (found.diverging.any() or found.non_quadratic)
    if same and sound and found.noise > _NEGLIGIBLE_GAIN:
        return best
    polished = maximise(likelihood, best.theta, likelihood.counts(), free=free, settings=POLISHING)
    worse = polished.value[0] < best.value[0] - _ASCENT_SLACK or not polished.converged[0]
    return best if same and best.converged[0] and worse else polished


def newton_step(likelihood: Likelihood, best: Maxima, free: np.ndarray, found: Diagnosis) -> Maxima:
    """One more Newton step doubles the estimate's digits, though no gain can be seen."""
    irregular = (found.on_bound | found.diverging | found.kinked).any() or best.constrained[0]
    if irregular or not free.any():
        return best
    objective, member = objective_at(likelihood, best.theta[0], free), np.zeros(1, dtype=int)
    u, basis = objective.to_free(best.theta), best.basis[0]
    u = u + objective(u, member)[1] @ basis @ basis.T
    if objective.value(u, member)[0] >= best.value[0] - _STEP_SLACK - found.noise:
        best.theta[:] = objective.to_box(u, member)
        found.theta_hat[:] = best.theta[0]
    return best


def reached_limit(gain: np.ndarray, diverging: np.ndarray) -> np.ndarray:
    """Whether a supremum at infinity is reached: the ascent never ends, but its gains die away."""
    return diverging & (gain < _NEGLIGIBLE_GAIN)


def is_finished(likelihood: Likelihood, best: Maxima, free: np.ndarray, found: Diagnosis) -> bool:
    """Whether an ascent that did not converge has nothing left to gain."""
    if found.diverging.any():
        gain = maximise(likelihood, best.theta, likelihood.counts()).value - best.value
        return bool(reached_limit(gain, found.diverging).any())
    objective = objective_at(likelihood, best.theta[0], free)
    slope = objective(objective.to_free(best.theta), np.zeros(1, dtype=int))[1] @ best.basis[0]
    excused = np.clip(found.noise, _NEGLIGIBLE_GAIN, _MOST_EXCUSED)
    return bool(np.sum(slope**2) / 2 < excused) and not found.kinked.any()
