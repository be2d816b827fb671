"""The best parameter for each distribution drawn from the posterior of F."""

from dataclasses import dataclass

import numpy as np

from pymc_occam.decision.informed import Base
from pymc_occam.decision.refit import Refits, Refitter
from pymc_occam.decision.units import Units
from pymc_occam.dp.weights import gamma_weights
from pymc_occam.likelihood.fit import Fit
from pymc_occam.likelihood.frequencies import table_of
from pymc_occam.likelihood.optimum import Optimum
from pymc_occam.runtime import Runner, substream

# The most numbers kept to predict the refits.
_MOST_SLOPES = 2**23
_STEP = 0.05


def atoms_for(concentration: float, size: float) -> int:
    """Enough atoms of the base that their error moves a draw by 2% of the posterior's spread."""
    return int(np.clip(2500 * concentration**2 / (concentration + size), 1024, 2**20))


def draw_parameters(
    fit: Fit,
    units: Units,
    base: Base | None,
    concentration: float,
    draws: int,
    seed: np.random.SeedSequence,
    runner: Runner,
) -> Refits:
    """Refit under Dirichlet weights on the units and on the base's atoms."""
    refitter = Refitter.of(fit.optimum)
    smooth = refitter.is_regular and not table_of(fit.optimum.likelihood)
    forecast = _Forecast.of(fit.optimum) if smooth else None
    job, size = _Job(refitter, forecast, units, base, concentration), refitter.block_size
    blocks = [(min(size, draws - at), substream(seed, at)) for at in range(0, draws, size)]
    done = runner.map(_Job.run, job, blocks, description="Refitting")
    return Refits(*map(np.concatenate, zip(*done, strict=True)))


@dataclass(frozen=True)
class _Forecast:
    """Each term's slopes and bends along the fit's basis, from which most of a refit follows."""

    optimum: Optimum
    derivatives: np.ndarray

    @classmethod
    def of(cls, optimum: Optimum) -> "_Forecast | None":
        likelihood, k = optimum.likelihood, len(optimum.basis)
        if not k or not likelihood.smooth or k * k * len(likelihood.sample.counts) > _MOST_SLOPES:
            return None
        first, second = np.triu_indices(k, 1)
        steps = _STEP * np.vstack([np.eye(k), np.eye(k)[first] + np.eye(k)[second]])
        points = _moved(optimum, np.vstack([np.zeros(k), steps, -steps]))
        terms = np.vstack(
            [likelihood.terms(points[part]) for part in likelihood.chunks(len(points))]
        )
        used = np.isfinite(terms).all(axis=0) & (likelihood.sample.counts > 0)
        ahead, behind = np.split(np.where(used, terms[1:], 0.0) - np.where(used, terms[0], 0.0), 2)
        bends = (ahead + behind) / _STEP**2
        bends[k:] = (bends[k:] - bends[first] - bends[second]) / 2
        return cls(optimum, np.vstack([(ahead - behind)[:k] / (2 * _STEP), bends]).T)

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """One Newton step for each row of weights, at the cost of a matrix product."""
        k = len(self.optimum.basis)
        slope, diagonal, crossed = np.split(weights @ self.derivatives, [k, 2 * k], axis=1)
        first, second = np.triu_indices(k, 1)
        information = -diagonal[:, :, None] * np.eye(k)
        information[:, first, second] = information[:, second, first] = -crossed
        # Weights that change the curvature much could throw the step into another basin.
        mild = np.linalg.norm(information - np.eye(k), axis=(1, 2)) < 0.8
        steps = np.zeros_like(slope)
        steps[mild] = np.linalg.solve(information[mild], slope[mild, :, None])[..., 0]
        return _moved(self.optimum, steps)


@dataclass(frozen=True)
class _Job:
    refitter: Refitter
    forecast: _Forecast | None
    units: Units
    base: Base | None
    concentration: float

    def run(self, block: tuple[int, np.random.Generator]) -> Refits:
        [name] = self.units.of_term
        weights = self.units.term_weights(name, gamma_weights(self.units.counts, *block))
        if self.base is not None:
            imagined = gamma_weights(self.concentration * self.base.masses, *block)
            weights = np.hstack([weights, self.base.imagined[name].term_weights(imagined)])
        # The scale of the weights leaves the maximum alone; this one keeps the fit's curvature.
        weights *= self.refitter.optimum.likelihood.sample.counts.sum() / weights.sum(1)[:, None]
        return self.refitter(weights, near=self.forecast(weights) if self.forecast else None)


def _moved(optimum: Optimum, steps: np.ndarray) -> np.ndarray:
    """The points so many standard errors along each column of the basis."""
    u = optimum.objective.to_free(optimum.theta[None]) + steps @ optimum.basis.T
    return optimum.objective.to_box(u, np.zeros(len(u), dtype=int))
