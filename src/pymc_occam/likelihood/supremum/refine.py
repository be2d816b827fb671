"""The last stages of a fit, on the one maximum that the search has chosen."""

from dataclasses import replace

import numpy as np

from pymc_occam.likelihood.local.ascent import Settings
from pymc_occam.likelihood.local.curvature import amplification
from pymc_occam.likelihood.local.maximise import Maxima, maximise
from pymc_occam.likelihood.local.objective import Objective
from pymc_occam.likelihood.protocol import Likelihood
from pymc_occam.likelihood.supremum.diagnose import Diagnosis

# Once redundant coordinates are held, no direction needs damping.
POLISHING = Settings(ridge=1e-24)


def objective_at(likelihood: Likelihood, theta: np.ndarray, free: np.ndarray) -> Objective:
    return Objective(likelihood, theta[None], free, likelihood.sample.counts[None])


def plainly_regular(best: Maxima, diagnosis: Diagnosis) -> bool:
    """An interior, well-conditioned maximum proves that every parameter is identified."""
    flagged = diagnosis.on_bound | diagnosis.runaway | diagnosis.kinked
    if flagged.any() or best.walled[0] or not best.converged[0]:
        return False
    return bool(np.linalg.norm(amplification(best.basis[0]), axis=1).max() < 100)


def polish(likelihood: Likelihood, best: Maxima, free: np.ndarray, found: Diagnosis) -> Maxima:
    """Climb on without damping, moving only the identified coordinates."""
    same = free.sum() == best.basis.shape[1]
    # Amid rounding error, a curvature that checks out is not worth the risk of another.
    if same and found.noise > 1e-4 and not (found.runaway.any() or found.vague):
        return best
    polished = maximise(likelihood, best.theta, free=free, settings=POLISHING)
    worse = polished.value[0] < best.value[0] - 1e-7 or not polished.converged[0]
    return best if same and best.converged[0] and worse else polished


def last_step(likelihood: Likelihood, best: Maxima, free: np.ndarray, found: Diagnosis) -> Maxima:
    """One more Newton step doubles the estimate's digits, though no gain can be seen."""
    if not free.any() or best.walled[0] or (found.on_bound | found.runaway | found.kinked).any():
        return best
    objective, member = objective_at(likelihood, best.theta[0], free), np.zeros(1, dtype=int)
    u, basis = objective.to_free(best.theta), best.basis[0]
    u = u + objective(u, member)[1] @ basis @ basis.T
    if objective.value(u, member)[0] >= best.value[0] - 1e-10 - found.noise:
        best.theta[:] = objective.to_box(u, member)
        found.snapped[:] = best.theta[0]
    return best


def is_finished(likelihood: Likelihood, best: Maxima, free: np.ndarray, found: Diagnosis) -> bool:
    """Whether an ascent that did not converge has nothing left to gain."""
    if found.runaway.any():
        # On a curved ridge to infinity the ascent never ends, but its gains die away.
        return bool(maximise(likelihood, best.theta).value[0] - best.value[0] < 1e-4)
    objective = objective_at(likelihood, best.theta[0], free)
    slope = objective(objective.to_free(best.theta), np.zeros(1, dtype=int))[1] @ best.basis[0]
    return bool(np.sum(slope**2) / 2 < np.clip(found.noise, 1e-4, 0.01)) and not found.kinked.any()


def follow_ridge(
    likelihood: Likelihood, best: Maxima, free: np.ndarray, found: Diagnosis
) -> Diagnosis:
    """Tell a narrow maximum from a curved ridge to infinity, by the profile likelihood."""
    basis, objective = best.basis[0], objective_at(likelihood, best.theta[0], free)
    flagged = (found.runaway | found.kinked | found.on_bound).any()
    if likelihood.unimodal or best.walled[0] or not free.any() or flagged:
        return found
    u, errors = objective.to_free(best.theta)[0], np.linalg.norm(basis, axis=1)
    travelled = u - objective.to_free(likelihood.space.start[None])[0]
    tangled = np.linalg.norm(amplification(basis), axis=1) > 10
    tangled |= objective.chart.folded & (errors > 3)
    tangled &= ~np.isfinite(objective.chart.upper - objective.chart.lower)
    vagueness = np.where(tangled, errors / (np.abs(travelled) + 1e-300), 0.0)
    if vagueness.max() < 0.3:
        return found
    index, member = np.argmax(vagueness), np.zeros(1, dtype=int)
    reach = np.sign(travelled[index]) * min(
        errors[index], max(abs(travelled[index]), 0.1 * errors[index])
    )
    ahead = u + reach * (basis @ basis[index]) / errors[index] ** 2
    held = free & (np.cumsum(free) - 1 != index)
    starts = objective.to_box(np.stack([ahead, np.where(held[free], u, ahead)]), member.repeat(2))
    profile = maximise(likelihood, starts, free=held, settings=POLISHING)
    if profile.value.max() < best.value[0] - 1e-6 - 10 * found.noise:
        return found
    runaway = np.zeros_like(free)
    runaway[free] = tangled
    return replace(found, runaway=runaway)
