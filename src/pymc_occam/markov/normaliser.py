"""The NML normaliser of a Markov chain: a sum over whole sequences, given their first states.

The earlier states are not fixed covariates, so the sum does not factorise over contexts.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln, logsumexp, xlogy

from pymc_occam.core.structure import Complexity
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.markov.chain import Chain
from pymc_occam.markov.particles import RunLengths, estimate
from pymc_occam.nml.closed_forms import (
    log_jeffreys_sequence,
    log_multinomial_complexity,
    log_multinomial_volume,
)
from pymc_occam.optimize.frequencies import maximum
from pymc_occam.runtime import Runner, Seed

# Counts handled by an exact sum that was chosen automatically, and by one that was asked for.
_AUTOMATIC_BUDGET, _REQUESTED_BUDGET = 5e7, 1e9
# What sorting one table costs, in counts handled.
_SORTING = 20
# So many steps that the normaliser has reached its asymptote.
_ENDLESS = 10**9
_REASON = "For all sequences that begin with the given states."


@dataclass(frozen=True)
class ChainNormaliser:
    """Implements `Normaliser` for all the sequences that begin with the chain's given states."""

    chain: Chain

    def complexity(
        self, method: str, luckiness: bool, mcse: float, seed: Seed | None, runner: Runner
    ) -> Complexity:
        chain, luck = self._intact(), luckiness * self._log_prior()
        runs = RunLengths(chain.shape, *chain.runs())
        budget = {"auto": _AUTOMATIC_BUDGET, "exact": _REQUESTED_BUDGET}.get(method)
        if budget and (exact := _exact(runs, budget)) is not None:
            return Complexity(exact + luck, 0.0, "exact", _REASON)
        if method == "exact":
            raise UnsupportedModelError(
                f"{chain.n:,} steps of order {chain.order} over {chain.shape[1]:,} states have too "
                'many tables of counts for an exact sum. Use method="monte-carlo".'
            )
        value, error = estimate(runs, mcse, seed or np.random.SeedSequence(0), runner)
        return Complexity(value + luck, error, "monte-carlo", _REASON)

    def fia(self, mcse: float, seed: Seed | None, runner: Runner) -> tuple[Complexity, int]:
        """FIA is the normaliser's asymptote, so it is read off a chain that is all but endless."""
        chain = self._intact()
        contexts, states = chain.shape
        k = contexts * (states - 1)
        if contexts == 1:
            value = log_multinomial_volume(chain.n, states) - k / 2 * math.log(2 * math.pi)
            error = 0.0
        else:
            endless = RunLengths(chain.shape, np.zeros(1, dtype=int), np.array([_ENDLESS]))
            value, error = estimate(endless, mcse, seed or np.random.SeedSequence(0), runner)
            value -= k / 2 * math.log(_ENDLESS / chain.n)
        return Complexity(value, error, "fia", _REASON), k

    def jeffreys_regret(self, theta_hat: np.ndarray, mcse: float) -> tuple[float, float]:
        chain = self.chain
        if chain.order or not chain.free:
            raise UnsupportedModelError(
                "Jeffreys' prior is not computed for a Markov chain, whose earlier states are not "
                'fixed covariates. Use penalty="nml", "fia" or "bic".'
            )
        counts = np.bincount(chain.codes[chain.after(chain.given)], minlength=chain.shape[1])
        return float(maximum(counts[None])) - log_jeffreys_sequence(counts), 0.0

    def luckiness_regret(self, theta_hat: np.ndarray) -> float:
        return -self._log_prior()

    def _log_prior(self) -> float:
        """The prior is uniform on each row's simplex."""
        contexts, states = self.chain.shape
        return float(contexts * gammaln(states))

    def _intact(self) -> Chain:
        if not self.chain.free:
            raise UnsupportedModelError(
                "NML sums over whole sequences, which is done only for a chain as `markov_chain` "
                'returned it. This one has been altered: use penalty="aic" or "bic".'
            )
        return self.chain


def _exact(runs: RunLengths, budget: float) -> float | None:
    (contexts, states), n = runs.shape, int(runs.steps.sum())
    if contexts == 1 or runs.steps.max() == 1:
        # No context depends on an outcome, so each is a multinomial of its own.
        visits = np.bincount(runs.firsts, runs.steps).astype(int).tolist()
        return sum(log_multinomial_complexity(count, states) for count in visits)
    if runs.shape == (2, 2) and len(runs.steps) == 1:
        return _two_states(n) if n**2 <= 2 * budget else None
    return _by_tables(runs, budget)


def _two_states(n: int) -> float:
    """Sum over the number of switches, and of the steps that stay in the first state."""
    counts = np.arange(n + 1)
    log_factorial, entropy = gammaln(counts + 1), xlogy(counts, counts)

    def side(stays: np.ndarray, exits: int, spells: int) -> np.ndarray:
        """The ways to share a state's stays among its spells, times their maximised likelihood."""
        ways = log_factorial[stays + spells - 1] - log_factorial[stays] - log_factorial[spells - 1]
        return ways + entropy[stays] + entropy[exits] - entropy[stays + exits]

    total = 1.0  # the sequence that never switches
    for switches in range(1, n + 1):
        out, back, stays = (switches + 1) // 2, switches // 2, counts[: n - switches + 1]
        total += np.exp(side(stays, out, back + 1) + side(stays[::-1], back, out)).sum()
    return math.log(total)


def _by_tables(runs: RunLengths, budget: float) -> float | None:
    """Count the sequences that lead to each table of counts, one step at a time."""
    contexts, states = runs.shape
    size = contexts * states
    dtype = np.min_scalar_type(max(runs.steps.sum(), contexts))
    # Each row is a table, followed by the context that its sequences have reached.
    tables, ways, log_scale = np.zeros((1, size + 1), dtype), np.ones(1), 0.0
    left = int(runs.steps.sum())
    for first, steps in zip(runs.firsts, runs.steps, strict=True):
        tables[:, -1] = first
        for _ in range(steps):
            # Tables only multiply, so every step to come costs at least as much as this one.
            cost = len(tables) * states * (size + _SORTING)
            if cost * left > budget:
                return None
            budget, left = budget - cost, left - 1
            cells = (tables[:, -1:].astype(int) * states + np.arange(states)).ravel()
            tables = tables.repeat(states, axis=0)
            tables[np.arange(len(cells)), cells] += 1
            tables[:, -1] = cells % contexts
            rows = tables.view(np.dtype((np.void, tables.strides[0]))).ravel()
            _, kept, merged = np.unique(rows, return_index=True, return_inverse=True)
            tables, ways = tables[kept], np.bincount(merged, ways.repeat(states) / states)
            log_scale += math.log(states)
    counts = tables[:, :-1].reshape(-1, contexts, states).astype(float)
    return float(logsumexp(maximum(counts), b=ways) + log_scale)
