"""What expectation propagation leaves out.

The integral is the approximate one times E[Π(1 + ε)], where 1 + ε is a site's tilted density over
the Normal's, and E is the Normal's expectation. No ε has a Hermite term below the third. Along a
Markov chain that expectation is computed whole. Elsewhere it is taken to second order, as the sum
over pairs of sites of E[ε ε'], which Mehler's formula gives from their correlations.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial.hermite_e import hermevander
from scipy.sparse import coo_array
from scipy.sparse.csgraph import depth_first_order

from pymc_occam.core.numerics import IN_MEMORY, chunks, unit_length
from pymc_occam.core.observed import Data
from pymc_occam.core.sparse import ranks_within, sum_by
from pymc_occam.marginal.propagation import Propagation, Tilted

# In nats, the error that is worth more work; and in standard deviations, that of the sweeps.
_WANTED, _PRECISION = 0.1, 1e-4
# Fewer nodes would not resolve the sixth moment.
_LEAST_NODES = 9
# The sizes of the samples of sites whose pairs are computed.
_COLUMNS = (96, 384, 1536)
# What pairs miss is of the order of their fourth moments' part. These multiples of that part and
# of the whole covered it against exact answers: for series, maps, Gaussian processes, and nested
# and crossed groups, with binary, Poisson, zero-inflated, Student t and random-scale outcomes.
# benchmarks/latent_accuracy.py checks them.
_FOURTH_ORDER, _SHARE = 1.5, 0.05
# Importance sampling takes about a second for so many elements, and needs so many effective draws.
_DRAWN_ELEMENTS, _LEAST_EFFECTIVE = 10_000_000, 150


@dataclass(frozen=True)
class Correction:
    """What to add to each component's log-integral, and about how far the total may still be off.

    Attributes
    ----------
    values, remainder
        The part that is smooth in the parameters, and any more that sampling has found.
    columns
        For how many sites of each component the pairs were computed.
    """

    values: np.ndarray
    error: float
    columns: int = 0
    remainder: np.ndarray | float = 0.0


def correct(
    integrator: Propagation, theta: np.ndarray, columns: int = 0, data: Data | None = None
) -> Correction:
    """The correction at one point. Given `columns`, by the very sample that served another."""
    while integrator.points < _LEAST_NODES and (finer := integrator.finer()):
        integrator = finer
    tilted = integrator.solve(theta[None], data, _PRECISION)[0]
    if integrator.is_hermite and (whole := _along_chains(tilted)):
        return whole
    for count in (columns,) if columns else _COLUMNS:
        found, noise = _by_pairs(tilted, count)
        if noise < _WANTED / 2:
            break
    if (
        not columns
        and found.error > _WANTED
        and (drawn := _by_sampling(tilted)).error < found.error
    ):
        return replace(found, error=drawn.error, remainder=drawn.values - found.values)
    return found


def _by_sampling(tilted: Tilted) -> Correction:
    """Importance sampling from the approximation, which serves components with few skewed sites."""
    normal, rng = tilted.normal, np.random.default_rng(0)
    integrand, (_, slope, curvature) = normal.integrand, normal.expansion
    model, weights = integrand.model, []
    each = max(model.terms.width, model.sites.depth * model.sites.count, model.size)
    pairs = int(np.clip(_DRAWN_ELEMENTS // max(each, model.components * 4), 200, 20_000))
    for part in chunks(pairs, 2 * each, IN_MEMORY // 4):
        noise = rng.standard_normal((1, part.stop - part.start, model.size))
        moves = integrand.design.times(normal.factor.colour(noise))
        level = np.einsum("bpis,bijs,bpjs->bps", moves, curvature, moves) / 2 - tilted.log_sites
        rise = np.sum(slope * moves, axis=2)
        logs = [integrand.log_sites(normal.centre + side * moves) - side * rise for side in (1, -1)]
        weights.append(
            np.exp(sum_by(model.of_site, np.vstack(logs) + level, model.components)).mean(0)
        )
    drawn = np.nan_to_num(np.vstack(weights))
    variances = drawn.var(axis=0) / drawn.mean(axis=0) ** 2
    # Weights as uneven as this have a variance that the draws understate.
    error = (
        2 * np.sqrt(variances.sum() / pairs)
        if variances.max() < pairs / _LEAST_EFFECTIVE
        else np.inf
    )
    return Correction(np.log(drawn.mean(axis=0)), float(error))


def _along_chains(tilted: Tilted) -> Correction | None:
    """If each site has one effect and they form chains: a filter in the Hermite polynomials."""
    normal, model = tilted.normal, tilted.normal.integrand.model
    design, size, (low, high) = model.design, model.size, model.pattern.ends[:, model.size :]
    chains = len(low) == size - len(np.unique(model.of_effect)) and not len(model.prior.constraints)
    alone = design.depth == 1 and np.bincount(design.rows).max() == 1
    degree = np.bincount(np.append(low, high), minlength=size)
    if not (chains and alone and degree.max() <= 2):
        return None
    # One more node, joined to an end of each chain, lets one search put them all in order.
    ends = np.flatnonzero(degree < 2)
    ends = ends[np.unique(model.of_effect[ends], return_index=True)[1]]
    links = np.append(low, np.full(len(ends), size)), np.append(high, ends)
    graph = coo_array((np.ones(len(links[0])), links), shape=(size + 1, size + 1))
    order = depth_first_order(graph, size, directed=False, return_predecessors=False)[1:]
    covariance = np.append(normal.factor.covariance[0], 0.0)
    scale = normal.factor.covariance[0, :size] ** 0.5
    earlier = np.roll(order, 1)
    correlation = covariance[model.pattern.entry(earlier, order)] / (scale[earlier] * scale[order])

    nodes = tilted.nodes[:, 0]
    basis = hermevander(nodes, len(nodes) - 1) / np.sqrt(
        [float(math.factorial(k)) for k in range(len(nodes))]
    )
    weights = 1 / np.sum(basis**2, axis=1)
    ratios = np.log(tilted.shares[0][:, design.rows] / weights[:, None])
    ratios = np.where(normal.integrand.design.values[0] < 0, ratios[::-1], ratios)
    ratios = np.exp(sum_by(design.columns, ratios, size)).T[order] * weights
    state, totals = np.eye(len(nodes))[0], np.empty(size)
    for step, decay in enumerate(correlation[:, None] ** np.arange(len(nodes))):
        state = (basis @ (decay * state) * ratios[step]) @ basis
        totals[step] = state[0]
        state /= totals[step]
    return Correction(sum_by(model.of_effect[order], np.log(totals), model.components), _PRECISION)


def _by_pairs(tilted: Tilted, columns: int) -> tuple[Correction, float]:
    """The sum over pairs, and its standard error.

    Each site's own sum is computed for a sample of sites, and predicted by regression for the rest.
    """
    normal, model = tilted.normal, tilted.normal.integrand.model
    design, depth, count = normal.integrand.design, model.sites.depth, model.sites.count
    whitener, moments = tilted.whitener[0], _hermite_moments(tilted)

    def correlations(vectors: np.ndarray) -> np.ndarray:
        """With combinations of the whitened predictors, both (vectors, predictors, sites)."""
        pull = design.transposed_times(np.einsum("vis,ijs->vjs", vectors, whitener)[None])
        return np.einsum("ijs,vjs->vis", whitener, design.times(normal.factor.solve(pull))[0])

    # Components are independent, so one solve serves a site of each.
    shuffle = np.random.default_rng(0).permutation(count)
    turn = ranks_within(model.of_site[shuffle])[np.argsort(shuffle)]
    columns, sums = min(columns, turn.max() + 1), np.zeros((len(moments), count))
    for part in chunks(columns, depth * max(depth**4 * count, model.size), IN_MEMORY // 4):
        chosen = turn == np.arange(part.start, part.stop)[:, None]
        vectors = chosen[:, None, None] * np.eye(depth)[..., None]
        rho = correlations(vectors.reshape(-1, depth, count)).reshape(vectors.shape)
        rho *= ~chosen[:, None, None]
        column, site = np.nonzero(chosen)
        for order, (moment, seen) in enumerate(
            zip(moments, _seen_through(rho, moments), strict=True)
        ):
            seen = (
                seen.sum(axis=-1, keepdims=True)
                if model.components == 1
                else sum_by(model.of_site, seen, model.components)
            )
            sums[order, site] = np.vecdot(seen[column, :, model.of_site[site]], moment.T[site]) / 2
    sampled, variance = turn < columns, 0.0
    if not sampled.all():
        features = [np.ones(count), *(np.sum(moment**2, axis=0) for moment in moments[:2])]
        if depth == 1:
            linear = correlations(np.stack(moments[:2]))[:, 0]
            features += [
                moment[0] * (row - moment[0]) for moment, row in zip(moments, linear, strict=False)
            ]
        known = unit_length(np.transpose(features), 0)
        fitted = known @ np.linalg.lstsq(known[sampled], sums[:, sampled].T)[0]
        misses = (sums - fitted.T)[:, sampled].sum(axis=0)
        sums[:, ~sampled] = fitted[~sampled].T
        variance = np.mean(misses**2) * count * np.sum(~sampled) / sampled.sum()
    values = sum_by(model.of_site, sums.sum(axis=0), model.components)
    noise, fourth = float(np.sqrt(variance)), abs(sums[1].sum())
    error = 2 * noise + _FOURTH_ORDER * fourth + _SHARE * np.abs(values).sum()
    return Correction(values, error, columns), noise


def _hermite_moments(tilted: Tilted) -> list[np.ndarray]:
    """The tilted distributions' normalised Hermite moments, each (elements, sites)."""
    nodes, shares = tilted.nodes, tilted.shares[0]
    depth, moments = nodes.shape[1], []
    for order in (3, 4, 5, 6) if depth == 1 else (3, 4):
        # Each element is a product of one polynomial for each axis, of the order that it occurs.
        index = np.indices((depth,) * order).reshape(order, -1)
        powers = (index[..., None] == np.arange(depth)).sum(axis=0)
        values = hermevander(nodes, order)[:, np.arange(depth), powers].prod(axis=-1)
        moments.append(values.T @ shares / math.sqrt(math.factorial(order)))
    return moments


def _seen_through(rho: np.ndarray, moments: list[np.ndarray]) -> list[np.ndarray]:
    """Each site's tensors, with every axis carried by its correlations to the column's site."""
    columns, depth, _, count = rho.shape
    if depth == 1:
        power, seen = rho[:, 0] * rho[:, 0], []
        for moment in moments:
            power = power * rho[:, 0]
            seen.append(power * moment)
        return seen
    seen = []
    for order, moment in enumerate(moments, 3):
        tensor = np.broadcast_to(moment, (columns, *moment.shape))
        for _ in range(order):
            tensor = np.einsum("cijs,cjrs->cris", rho, tensor.reshape(columns, depth, -1, count))
        seen.append(tensor.reshape(columns, -1, count))
    return seen
