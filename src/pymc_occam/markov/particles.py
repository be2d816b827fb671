"""A chain's NML normaliser by sequential Monte Carlo.

Each particle grows a sequence. It takes each next state in proportion to the maximised likelihood
that would result, and the sum of those ratios is its weight. The mean weight is unbiased for the
normaliser, and independent islands of particles give its error.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import gammaln, logsumexp, xlogy

from pymc_occam.core.student_mixture import systematic_sample
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.optimize.frequencies import maximum
from pymc_occam.runtime import Runner, substream

# Twelve islands are the fewest whose scatter gives a usable standard error.
_PARTICLES, _FIRST_ISLANDS = 1024, 12
# Limits on time and memory; the second is for solving each particle's stationary distribution.
_MOST_CELLS, _MOST_CONTEXTS_SOLVED = 8192, 128
# Steps of one island, and of all of them together.
_MOST_STEPS, _MOST_STEPS_IN_ALL = 200_000, 1_000_000


@dataclass(frozen=True)
class RunLengths:
    """The numbers of contexts and states, and the first context and steps of each run."""

    shape: tuple[int, int]
    firsts: np.ndarray
    steps: np.ndarray


def estimate(
    runs: RunLengths, mcse: float, seed: np.random.SeedSequence, runner: Runner
) -> tuple[float, float]:
    """The log normaliser and its error, which is at most `mcse` unless that takes too long."""
    (contexts, states), n = runs.shape, int(runs.steps.sum())
    # Once the frequencies have settled, the rest of a long chain is drawn in one step. That
    # ignores the scatter of the visits to each context, whose effect is about `bias`.
    stepped = max(1000, 40 * contexts * states)
    bias = (states - 1) / 2 * contexts * (contexts + len(runs.steps)) / max(n - stepped, 1)
    if n <= 2 * stepped or bias > mcse / 2 or contexts > _MOST_CONTEXTS_SOLVED:
        stepped, bias = n, 0.0
    if contexts * states > _MOST_CELLS or stepped > _MOST_STEPS:
        raise UnsupportedModelError(
            f"The normaliser of a chain with {contexts * states:,} probabilities would need "
            f"{stepped:,} simulated steps; the limits are {_MOST_CELLS:,} and {_MOST_STEPS:,}. "
            'Use a lower order, or penalty="bic".'
        )
    logs: list[float] = []
    wanted, most = _FIRST_ISLANDS, max(_FIRST_ISLANDS, _MOST_STEPS_IN_ALL // stepped)
    while len(logs) < wanted:
        streams = [substream(seed, island) for island in range(len(logs), wanted)]
        logs += runner.map(
            partial(_island, stepped), runs, streams, description="Simulating chains"
        )
        value = float(logsumexp(logs) - math.log(len(logs)))
        error = float(np.std(np.exp(np.array(logs) - value), ddof=1) / math.sqrt(len(logs)))
        shortfall = error**2 / (mcse**2 - bias**2)
        wanted = min(math.ceil(1.1 * shortfall * len(logs)), most) if shortfall > 1 else 0
    return value, math.hypot(error, bias)


def _island(stepped: int, runs: RunLengths, rng: np.random.Generator) -> float:
    """One log estimate, by a particle filter with systematic resampling and a twisted target."""
    contexts, states = runs.shape
    seen = np.arange(stepped + 1.0)
    growth = np.exp(xlogy(seen + 1, seen + 1) - xlogy(seen, seen))
    # Resampling looks ahead: a context that few steps have met so far will still be visited.
    ahead = min(2.0, stepped / contexts / 4)
    twist = (states - 1) / 2 * np.log1p(ahead / (np.arange(stepped + 2) + 0.5))
    per_visit = np.exp(np.diff(twist)) / growth
    counts = np.zeros((states, _PARTICLES, contexts), dtype=np.int32)
    offsets = contexts * np.arange(_PARTICLES)
    firsts = dict(zip((np.cumsum(runs.steps) - runs.steps).tolist(), runs.firsts, strict=True))
    context, weights, log_total = np.zeros(_PARTICLES, dtype=int), np.ones(_PARTICLES), 0.0
    for step in range(stepped):
        if step in firsts:
            context[:] = firsts[step]
        flat, rows = counts.reshape(states, -1), offsets + context
        row = flat.take(rows, axis=1)
        odds = growth.take(row).cumsum(axis=0)
        state = (odds[:-1] <= odds[-1] * rng.random(_PARTICLES)).sum(axis=0)
        weights *= odds[-1] * per_visit.take(row.sum(axis=0))
        flat[state, rows] += 1
        context = (context * states + state) % contexts
        mean = weights.sum() / _PARTICLES
        weights /= mean
        log_total += math.log(mean)
        if weights @ weights > 1.5 * _PARTICLES:
            kept = systematic_sample(weights, _PARTICLES, rng)
            counts, context, weights = counts.take(kept, axis=1), context[kept], np.ones(_PARTICLES)
    gains = (twist[0] - twist[counts.sum(axis=0)]).sum(axis=1)
    if rest := int(runs.steps.sum()) - stepped:
        gains += _asymptotic_remainder(np.moveaxis(counts, 0, -1).astype(float), rest, rng)
    return log_total + logsumexp(gains, b=weights / _PARTICLES)


def _asymptotic_remainder(counts: np.ndarray, steps: int, rng: np.random.Generator) -> np.ndarray:
    """The log weight of many more steps, drawn from the posterior under Jeffreys' prior."""
    particles, contexts, states = counts.shape
    p = rng.standard_gamma(counts + 0.5)
    p /= p.sum(axis=-1, keepdims=True)
    cells = np.arange(contexts * states)
    flow = np.zeros((particles, contexts, contexts))
    # With one context all cells coincide, but any flow then gives it all the visits.
    flow[:, cells % contexts, cells // states] = p.reshape(particles, -1)
    stationary = np.linalg.solve(np.eye(contexts) - flow + 1, np.ones(contexts))
    visits = np.rint(steps * stationary.clip(0) / stationary.sum(axis=1)[:, None]).astype(int)
    return _regret(counts + rng.multinomial(visits, p)) - _regret(counts)


def _regret(counts: np.ndarray) -> np.ndarray:
    """The maximised likelihood over the marginal under Jeffreys' prior, up to a constant."""
    totals = counts.sum(axis=-1) + counts.shape[-1] / 2
    return maximum(counts) - gammaln(counts + 0.5).sum(axis=(-2, -1)) + gammaln(totals).sum(axis=-1)
