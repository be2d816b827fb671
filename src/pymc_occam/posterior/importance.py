"""Adaptive importance sampling from a mixture of Student distributions, and bridge sampling."""

import logging
from dataclasses import replace

import numpy as np
from scipy.special import expit, softmax

from pymc_occam.core.numerics import IN_MEMORY, chunks
from pymc_occam.core.student_mixture import (
    StudentMixture,
    effective_size,
    fit_mixture,
    improve_mixture,
    log_sum_exp,
    systematic_sample,
    tempered,
)
from pymc_occam.posterior.affine import Whitened, regression_size
from pymc_occam.posterior.density import Draws, Estimate, PosteriorDensity
from pymc_occam.posterior.psis import batch_error, smooth_weights

_log = logging.getLogger(__name__)

# Effective shares of the draws: one that needs no adaptation, one at which a single Student
# distribution is split, and the least that is trusted.
_AMPLE, _POOR, _LEAST = 0.5, 0.3, 0.02
# Rounds of adaptation, each of which must gain this factor; and samples that may fail.
_MOST_ROUNDS, _LEAST_GAIN, _MOST_SAMPLES = 10, 1.2, 3
# Weights are flattened until this share of the draws bear on a fit.
_BEARING = 0.05
# From so many coordinates the mode is atypical, and weighted draws are slow to give a covariance.
_MANY_COORDINATES = 12
# Elements that a round may evaluate, between so many draws.
_ROUND_WORK, _ROUND_DRAWS = 2e5, (160, 2000)
# A first sample is worth the first number of draws, or has more if they cost less than so many
# elements, up to the last number.
_FIRST_WORTH, _FIRST_WORK, _FIRST_DRAWS = 400, 2e6, 8000
# The draws in a batch. Finer strata would gain little, and leave fewer batches to give the error.
_STRATA = 16
# Past this Pareto k the weights' variance is infinite by more than k's own noise explains.
_MOST_PARETO_K = 0.6
# Weights that all lie below this share cannot mislead, whatever the shape of their tail.
_SMALL_WEIGHT = 0.01
# So much of a proposal is a wider copy with few degrees of freedom, to bound the tails' weights.
_DEFENSIVE_SHARE, _DEFENSIVE_WIDTH, _DEFENSIVE_FREEDOM = 0.1, 1.3, 2.0
# Far more steps than the bridge's fixed point needs; and about what a correlated draw is worth.
_BRIDGE_STEPS, _CORRELATED = 50, 1 / 3


def adaptive_sample(
    density: PosteriorDensity, mixture: StudentMixture, rng: np.random.Generator, least: int = 0
) -> Draws | None:
    """At least so many draws, from the mixture adapted; None if they fail their diagnostics."""
    proposal, efficiency = _adapt(density, mixture, rng)
    if efficiency <= _LEAST:
        return None
    count = min(max(_FIRST_WORTH / efficiency, _FIRST_WORK / density.cost), _FIRST_DRAWS)
    draws = importance_sample(density, proposal, max(count, least, 50 * density.space.size), rng)
    if draws.fault:
        _log.info("Importance sampling is given up: %s.", draws.fault)
    return None if draws.fault else draws


def _adapt(
    density: PosteriorDensity, mixture: StudentMixture, rng: np.random.Generator
) -> tuple[StudentMixture, float]:
    """The mixture refitted to its own weighted draws while that gains, and its efficiency."""
    components, size = mixture.centres.shape
    cost = components * (size + 1) * (size + 2) // 2
    count = int(np.clip(_ROUND_WORK / density.cost, *_ROUND_DRAWS))
    if components == 1 and size >= _MANY_COORDINATES and density.terms.has_gradient:
        mixture = _variational(density, mixture, rng)
    best, efficiency, split = mixture, 0.0, False
    for done in range(_MOST_ROUNDS):
        u, _, log_weights = _weigh(density, mixture, max(count, 2 * cost), rng)
        ess = effective_size(log_weights) if np.isfinite(log_weights).any() else 0.0
        found, stalled = ess / len(u), ess / len(u) < _LEAST_GAIN * efficiency
        _log.debug("Round %d of adaptation has an efficiency of %.3f.", done, found)
        best, efficiency = (mixture, found) if found > efficiency else (best, efficiency)
        if not ess or efficiency > _AMPLE or (stalled and (split or efficiency > _POOR)):
            break
        if done >= _MOST_ROUNDS // 2 and efficiency < _LEAST / 2:  # It is beyond mending.
            break
        weights, flattened = tempered(log_weights, _BEARING * len(u))
        worth, count = max(ess, _BEARING * len(u)), max(count, 8 * cost, 1000)
        if stalled and not flattened and components == 1:
            mixture, split = fit_mixture(u, weights, worth, rng), True
        else:
            mixture = improve_mixture(mixture, u[systematic_sample(weights, len(u), rng)], worth, 3)
    return best, efficiency


def _variational(
    density: PosteriorDensity, single: StudentMixture, rng: np.random.Generator
) -> StudentMixture:
    """Moved from the mode to the Normal under which the gradient and curvature average out."""
    x = rng.standard_normal((regression_size(density.space.size), density.space.size))
    centre, root = Whitened(single.centres[0], single.roots[0], x, -x).onto(density)
    # Gradients know nothing of walls, and overflow leads them astray.
    gain = density(centre + x @ root.T) - density(single.centres + x @ single.roots[0].T)
    better = gain.mean() + np.linalg.slogdet(root)[1] > np.linalg.slogdet(single.roots[0])[1]
    return replace(single, centres=centre[None], roots=root[None]) if better else single


def importance_sample(
    density: PosteriorDensity, proposal: StudentMixture, count: float, rng: np.random.Generator
) -> Draws:
    """Stratified draws, with the density's integral. Those of no weight are left out.

    A sample that fails its diagnostic has found mass that the proposal lacks, so that is refitted.
    """
    for _ in range(_MOST_SAMPLES - 1):
        draws = _sample(density, proposal, count, rng)
        if not draws.fault or draws.effective_size < _LEAST * count / 2:
            return draws
        _log.debug("The proposal is refitted, because %s.", draws.fault)
        weights = tempered(np.log(draws.weights), _BEARING * count)[0]
        refitted = fit_mixture(draws.u, weights, max(draws.effective_size, count / 4), rng)
        proposal = proposal.joined(replace(refitted, roots=1.2 * refitted.roots), 0.7)
    return _sample(density, proposal, count, rng)


def _sample(
    density: PosteriorDensity, proposal: StudentMixture, count: float, rng: np.random.Generator
) -> Draws:
    u, heights, log_weights = _weigh(density, proposal, count, rng)
    kept = np.isfinite(log_weights)
    weights, shape = softmax(log_weights), smooth_weights(log_weights[kept])[1]
    ess = 1 / np.sum(weights**2)
    fault = ""
    if not ess > _LEAST * count or (shape > _MOST_PARETO_K and weights.max() > _SMALL_WEIGHT):
        fault = f"the importance weights have a Pareto k of {shape:.2f}"
    mcse = batch_error(weights.reshape(_STRATA, -1).sum(axis=0))
    log_mass = Estimate(float(log_sum_exp(log_weights, 0) - np.log(len(u))), mcse)
    batches = np.arange(len(u)) % (len(u) // _STRATA)
    draws = Draws(u, weights, heights, batches, log_mass, fault, proposal, 1 - kept.mean())
    return draws.where(kept)


def _weigh(
    density: PosteriorDensity, mixture: StudentMixture, count: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    freedoms = np.full(len(mixture.shares), _DEFENSIVE_FREEDOM)
    heavy = replace(mixture, roots=_DEFENSIVE_WIDTH * mixture.roots, freedoms=freedoms)
    proposal = mixture.joined(heavy, _DEFENSIVE_SHARE)
    u = proposal.stratified(int(np.ceil(count / _STRATA)), _STRATA, rng)
    heights, parts = density(u), chunks(len(u), proposal.centres.size, IN_MEMORY)
    own = np.concatenate([proposal.log_density(u[x]) for x in parts])
    # A density overflows only far out in a tail, where there is no mass to lose.
    return u, heights, np.where(heights < np.inf, heights - own, -np.inf)


def bridge_sample(density: PosteriorDensity, draws: Draws, rng: np.random.Generator) -> Estimate:
    """The log of the density's integral, by the optimal bridge to a Student mixture.

    The mixture is fitted to half of the batches, and the bridge uses the others.
    """
    fitting = draws.batches % 2 == 0
    shares = draws.weights * fitting / draws.weights[fitting].sum()
    mixture = fit_mixture(draws.u, shares, _CORRELATED * fitting.sum(), rng)
    points = mixture.draw(2 * len(draws.u), rng)
    proposed = density(points) - mixture.log_density(points)
    held = draws.heights[~fitting] - mixture.log_density(draws.u[~fitting])
    weights = draws.weights[~fitting] / draws.weights[~fitting].sum()
    odds, value = np.log(_CORRELATED * len(held) / len(points)), float(np.median(held))
    for _ in range(_BRIDGE_STEPS):
        forward, backward = expit(proposed - value + odds), expit(value - held - odds)
        value += np.log(forward.mean() / (weights @ backward)) - odds
    halved = draws._replace(batches=draws.batches[~fitting] // 2)
    own = halved.error(weights * (backward / (weights @ backward) - 1))
    return Estimate(
        value, float(np.hypot(own, forward.std() / forward.mean() / len(points) ** 0.5))
    )
