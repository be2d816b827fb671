"""The posterior bootstrap: a weighted refit for each distribution drawn from the posterior of F."""

from dataclasses import dataclass

import numpy as np

from pymc_occam.dp.weights import gamma_weights
from pymc_occam.optimize.fit import Fit
from pymc_occam.optimize.refit import Refits, Refitter, by_counting
from pymc_occam.optimize.surrogate import PolynomialSurrogate
from pymc_occam.runtime import Runner, substream
from pymc_occam.selection.pseudo_data import DiscretisedBase
from pymc_occam.selection.units import Units


def atoms_for(concentration: float, size: float) -> int:
    """Enough atoms of the base that their error moves a draw by 2% of the posterior's spread."""
    return int(np.clip(2500 * concentration**2 / (concentration + size), 1024, 2**20))


def draw_parameters(
    fit: Fit,
    units: Units,
    base: DiscretisedBase | None,
    concentration: float,
    draws: int,
    seed: np.random.SeedSequence,
    runner: Runner,
) -> Refits:
    """Refit under Dirichlet weights on the units and on the base's atoms."""
    refitter = Refitter.of(fit.optimum, count=draws)
    smooth = refitter.is_regular and not by_counting(fit.optimum.likelihood)
    surrogate = PolynomialSurrogate.of(fit.optimum) if smooth else None
    job, size = _Job(refitter, surrogate, units, base, concentration), refitter.block_size
    blocks = [(min(size, draws - at), substream(seed, at)) for at in range(0, draws, size)]
    done = runner.map(_Job.run, job, blocks, description="Refitting")
    return Refits(*map(np.concatenate, zip(*done, strict=True)))


@dataclass(frozen=True)
class _Job:
    refitter: Refitter
    surrogate: PolynomialSurrogate | None
    units: Units
    base: DiscretisedBase | None
    concentration: float

    def run(self, block: tuple[int, np.random.Generator]) -> Refits:
        [name] = self.units.of_term
        weights = self.units.term_weights(name, gamma_weights(self.units.counts, *block))
        if self.base is not None:
            pseudo_data = gamma_weights(self.concentration * self.base.masses, *block)
            weights = np.hstack([weights, self.base.pseudo_data[name].term_weights(pseudo_data)])
        # The scale of the weights leaves the maximum alone; this one keeps the fit's curvature.
        weights *= self.refitter.optimum.likelihood.observed.counts.sum() / weights.sum(1)[:, None]
        return self.refitter(weights, near=self.surrogate(weights) if self.surrogate else None)
