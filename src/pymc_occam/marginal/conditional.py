"""What the effects' distribution given the data yields: draws, and scores of rows left out."""

import copy
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from pymc_occam.core.numerics import IN_CACHE, chunks
from pymc_occam.core.sparse import by_unit, sum_by
from pymc_occam.core.student_mixture import log_sum_exp
from pymc_occam.marginal.integrator import Integrator, WarmStart, product
from pymc_occam.marginal.mode import Gaussian, find_mode
from pymc_occam.marginal.model import Integrand
from pymc_occam.marginal.propagation import Propagation, site_cholesky

# Metropolis steps for a batch: the least, and the most, which the first batch has. They are cut
# while a batch's end is correlated with its start by less than the last number.
_LEAST_STEPS, _MOST_STEPS, _FORGOTTEN = 2, 16, 0.05
# By the number of predictors in a site, the nodes along each in ever finer rules.
CAVITY_NODES = {1: (7, 11, 15, 21, 31, 45), 2: (7, 11, 15, 21), 3: (5, 7, 11)}
# In standard deviations, the last move: of expectation propagation; and of Newton's method, whose
# result here only places proposals and nodes.
_PRECISION, _LAST_STEP = 3e-3, 0.6


def with_counts(integrator: Integrator, counts: np.ndarray) -> Integrator:
    """The same rule, for terms that are counted so often; without any correction for the data."""
    model = copy.copy(integrator.model)
    model.observed = replace(model.observed, counts=counts)
    other = replace(integrator, model=model, start=WarmStart())
    return replace(other, offset=None) if isinstance(other, Propagation) else other


def draw_effects(integrator: Integrator, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The standardised effects given the data, one draw for each point.

    Unless the sites are quadratic, the Normal approximation is corrected by Metropolis steps. In
    its whitened coordinates the target is much the same at all points, so each batch goes on from
    where the last one ended, and the chains need to reach the tails only once.
    """
    model, steps, z = integrator.model, _MOST_STEPS, np.empty((len(theta), integrator.model.size))
    parts = chunks(len(theta), model.width, 4 * IN_CACHE)
    noise = rng.standard_normal((parts[0].stop, 1, model.size))
    for part in parts:
        normal, _ = _approximation(integrator, theta[part], isinstance(integrator, Propagation))
        before = noise[: len(normal.mean)]
        if model.quadratic:
            noise = rng.standard_normal(before.shape)
        else:
            noise = _metropolis(normal, before, steps, rng)
            steps += -1 if np.vdot(noise, before) < _FORGOTTEN * noise.size else 1
            steps = min(max(steps, _LEAST_STEPS), _MOST_STEPS)
        effects = normal.mean + normal.factor.colour(noise)
        z[part] = normal.integrand.contrasts(effects)[:, 0, : model.size]
    return z


def _metropolis(
    normal: Gaussian, noise: np.ndarray, steps: int, rng: np.random.Generator
) -> np.ndarray:
    """An independent proposal, then preconditioned Crank-Nicolson ones of random length.

    Each component accepts or rejects them by itself.
    """
    integrand, model = normal.integrand, normal.integrand.model

    def log_ratio(noise: np.ndarray) -> np.ndarray:
        shift = integrand.design.times(normal.factor.colour(noise))
        excess = integrand.log_sites(normal.centre + shift) - _quadratic(normal, shift)
        return np.fmax(sum_by(model.of_site, excess[:, 0], model.components), -np.inf)

    height = log_ratio(noise)
    for step in range(steps):
        angle = rng.uniform(0, np.pi / 2, (len(noise), 1, 1)) if step else np.pi / 2
        trial = noise * np.cos(angle) + rng.standard_normal(noise.shape) * np.sin(angle)
        found = log_ratio(trial)
        accepted = found - height > -rng.exponential(size=found.shape)
        noise = np.where(accepted.take(model.of_effect, axis=1)[:, None], trial, noise)
        height = np.where(accepted, found, height)
    return noise


def _quadratic(normal: Gaussian, shift: np.ndarray) -> np.ndarray:
    """What stands for each log-site, (batch, points, sites), at these moves from the mean."""
    _, slope, curvature = normal.expansion
    return np.sum(shift * (slope - np.einsum("bijs,bpjs->bpis", curvature, shift) / 2), axis=2)


def cavity_scores(
    integrator: Integrator, members: csr_array, sites: np.ndarray, count: int, theta: np.ndarray
) -> np.ndarray:
    """Each unit's log-density given the parameters and all other data, (batch, units).

    `members` sums the terms into units, each of which lies within one of `sites`. The rest of the
    data reach a site through its cavity distribution, which is exact if the model is Normal or the
    site shares its effects with no other, and otherwise that of expectation propagation.
    The rule has `count` nodes along each predictor.
    """
    model, depth = integrator.model, integrator.model.sites.depth
    normal, settled = _approximation(integrator, theta, bool(np.bincount(model.of_site).max() > 1))
    integrand = normal.integrand
    (nodes, log_weights) = product(Propagation(model, count).rule, depth)
    variances = integrand.design.variances(normal.factor.covariance)
    root = site_cholesky(variances, 1e-10 * np.einsum("biis->bis", variances) + 1e-200)[0]
    shift = np.einsum("pj,bijs->bpis", nodes, root)
    terms = integrand.terms(normal.centre + shift)
    # The log-integrand without each unit, against a standard Normal in the site's own coordinates.
    without = by_unit(-members, terms)
    if not model.quadratic:
        excess = integrand.by_site(terms) - _quadratic(normal, shift)
        excess -= log_sum_exp(excess + log_weights[:, None], axis=1)[:, None]
        without += excess.take(sites, axis=2)
    scores = -_log_normal_mean(without, nodes, log_weights, model.quadratic)
    return np.where(settled[:, None], scores, np.nan)


def _approximation(
    integrator: Integrator, theta: np.ndarray, propagate: bool
) -> tuple[Gaussian, np.ndarray]:
    """The effects' Normal approximation, and the mask of the members for which it has settled."""
    if propagate and not integrator.model.quadratic:
        depth = integrator.model.sites.depth
        count = max(CAVITY_NODES.get(depth, [3])[0], integrator.count if depth == 1 else 0)
        rule = Propagation(integrator.model, count, start=integrator.start)
        tilted, settled = rule.solve(theta, None, _PRECISION)
        return tilted.normal, settled & (tilted.change < 10 * _PRECISION)
    start = integrator.start.expansion
    mode = find_mode(Integrand(integrator.model, theta), start and start.x, _LAST_STEP)
    return mode, np.ones(len(theta), dtype=bool)


def _log_normal_mean(
    logs: np.ndarray, nodes: np.ndarray, log_weights: np.ndarray, quadratic: bool
) -> np.ndarray:
    """The log of the standard Normal mean of ``exp(logs)``, from its values at the nodes.

    A cavity may be far wider than the nodes reach. So the function's quadratic part is integrated
    in closed form, and the nodes give only the ratio to that.
    """
    weights, depth = np.exp(log_weights), nodes.shape[1]
    squares = (nodes[:, :, None] * nodes[:, None] - np.eye(depth)).reshape(len(nodes), -1)
    powers = np.hstack([np.ones((len(nodes), 1)), nodes, squares])
    # Coefficients of the Hermite polynomials.
    level, linear, square = np.split((weights * powers.T) @ logs, [1, 1 + depth], axis=1)
    precision = np.eye(depth)[..., None] - square.reshape(len(logs), depth, depth, -1)
    root, whitener = site_cholesky(precision, 0.0)
    pull = np.einsum("bijs,bjs->bis", whitener, linear)
    closed = level[:, 0] + np.sum(pull**2, axis=1) / 2
    closed -= np.log(np.einsum("biis->bis", root)).sum(axis=1)
    closed -= (depth - np.einsum("biis->bs", precision)) / 2
    if quadratic:
        return closed
    fitted = powers @ np.concatenate([level, linear, square / 2], axis=1)
    top = logs.max(axis=1, keepdims=True)
    by_nodes, of_fitted = (np.log(weights @ np.exp(x - top)) for x in (logs, fitted))
    return by_nodes + np.where(np.isfinite(closed - of_fitted), closed - of_fitted, top[:, 0])
