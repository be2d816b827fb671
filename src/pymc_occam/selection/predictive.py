"""What a fit or a posterior predicts of the observed entries, for plots beside the data."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.optimize.fit import Fit
from pymc_occam.runtime import substream

# So many simulated numbers put a curve within about 0.001, which is less than a pixel.
_SIMULATED = 200_000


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
        """The probability that one trial is counted in each entry; without trials, of its value."""
        raise UnsupportedModelError("Its trials are not known.")


@dataclass(eq=False)
class FittedPredictive(Predictive):
    """A fitted model, which is simulated only where it has no distribution function."""

    fit: Fit
    seed: np.random.SeedSequence

    @cached_property
    def replicates(self) -> np.ndarray:
        theta = self.fit.optimum.theta_hat[None]
        return replicate(self.fit.likelihood, theta, substream(self.seed))

    def cdf(self, entries: np.ndarray, grid: np.ndarray) -> np.ndarray:
        exact = self.fit.likelihood.cdf(self.fit.optimum.theta_hat, entries, grid)
        return super().cdf(entries, grid) if exact is None else exact

    def chances(self, entries: np.ndarray) -> np.ndarray:
        if any(variable.latent for variable in self.fit.likelihood.space.variables):
            return super().chances(entries)
        keys = self.fit.likelihood.observed.term_keys
        return np.exp(self.fit.terms[np.searchsorted(keys, 2 * entries)])


def replicate(likelihood: Likelihood, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Enough data sets for a smooth curve, by entry, from some points in turn."""
    observed = likelihood.observed
    count = min(20_000, 1 + _SIMULATED // len(observed.values))
    try:
        data = likelihood.simulate(theta[np.arange(count) % len(theta)], rng)
    except ValueError as error:
        raise UnsupportedModelError(f"Its estimate cannot be simulated: {error}.") from error
    return np.hstack([o.by_entry(x) for o, x in zip(observed.outcomes, data, strict=True)])
