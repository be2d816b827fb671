"""What a model says of data like those observed, for drawing beside the posterior of F."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.likelihood.fit import Fit
from pymc_occam.likelihood.frequencies import probabilities
from pymc_occam.likelihood.sample import Kind, Outcome
from pymc_occam.likelihood.transitions import ChainLikelihood
from pymc_occam.runtime import substream

# So many simulated numbers put a curve within about 0.001, which is less than a pixel.
_SIMULATED = 200_000
_MOST_EXACT = 2_000_000


class Predictive:
    """A model known through replicates of the data, by replicate and entry of its sample."""

    def __init__(self, replicates: np.ndarray | None) -> None:
        self._replicates = replicates

    @property
    def replicates(self) -> np.ndarray:
        if self._replicates is None:
            raise UnsupportedModelError(
                "Its trace has no posterior predictive draws. Add them with "
                "pm.sample_posterior_predictive(idata, extend_inferencedata=True)."
            )
        return self._replicates

    def cdf(self, entries: np.ndarray, grid: np.ndarray) -> np.ndarray:
        """The mean over these entries of their distribution functions."""
        drawn = np.sort(self.replicates[:, entries], axis=None)
        return np.searchsorted(drawn, grid, side="right") / len(drawn)

    def chances(self, entries: np.ndarray) -> np.ndarray:
        """The probability that one trial is counted in each of these entries."""
        raise UnsupportedModelError("Its trials are not known.")


@dataclass(eq=False)
class FittedPredictive(Predictive):
    """A fitted model. `exact` gives one outcome's distribution functions, or None."""

    fit: Fit
    exact: Callable[[Fit, int, np.ndarray], np.ndarray | None]
    seed: np.random.SeedSequence

    @cached_property
    def replicates(self) -> np.ndarray:
        likelihood, sample = self.fit.likelihood, self.fit.likelihood.sample
        count = min(20_000, 1 + _SIMULATED // len(sample.values))
        theta = np.tile(self.fit.optimum.diagnosis.snapped, (count, 1))
        try:
            data = likelihood.simulate(theta, substream(self.seed))
        except ValueError as error:
            raise UnsupportedModelError(f"Its estimate cannot be simulated: {error}.") from error
        return np.hstack([_by_entry(o, x) for o, x in zip(sample.outcomes, data, strict=True)])

    def cdf(self, entries: np.ndarray, grid: np.ndarray) -> np.ndarray:
        sample = self.fit.likelihood.sample
        if isinstance(self.fit.likelihood, ChainLikelihood):
            return _chain_cdf(self.fit.likelihood, self.fit.optimum.theta, grid)
        if len(sample.values) * len(grid) > _MOST_EXACT:
            return super().cdf(entries, grid)
        total = np.zeros(len(grid))
        masks = sample.by_outcome(np.isin(np.arange(len(sample.values)), entries))
        for index, (outcome, mask) in enumerate(zip(sample.outcomes, masks, strict=True)):
            if mask.any():
                if (values := self.exact(self.fit, index, grid)) is None:
                    return super().cdf(entries, grid)
                total += _by_entry(outcome, values)[:, mask.ravel()].sum(axis=1)
        return total / len(entries)

    def chances(self, entries: np.ndarray) -> np.ndarray:
        keys = self.fit.likelihood.sample.term_keys
        return np.exp(self.fit.terms[np.searchsorted(keys, 2 * entries)])


def _chain_cdf(likelihood: ChainLikelihood, theta: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Of the next state, averaged over the contexts as they were observed."""
    contexts, states = likelihood.chain.shape
    visits = np.bincount(likelihood.table.cells[0] // states, likelihood.sample.counts, contexts)
    masses = visits @ probabilities(theta[None], likelihood.chain.shape)[0] / visits.sum()
    return (likelihood.numbers <= grid[:, None]) @ masses


def _by_entry(outcome: Outcome, batch: np.ndarray) -> np.ndarray:
    """A batch of numbers like the observed ones, with any gaps that PyMC cut out put back."""
    flat = batch.reshape(len(batch), -1)
    if flat.shape[1] == outcome.values.size:
        return flat
    whole = np.full((len(flat), outcome.values.size), np.nan)
    whole[:, outcome.kinds.ravel() != Kind.MISSING] = flat
    return whole
