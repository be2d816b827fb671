"""A likelihood with further weighted data sets: n + c times the expected log score under F_n."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_occam.likelihood.protocol import Differentiable, Likelihood, Walls, select, select_data
from pymc_occam.likelihood.sample import Data


class Augmented(Likelihood):
    """The terms of `original`, followed by its terms on each data set of `extra`.

    Parameters
    ----------
    counts
        (data sets, terms): the weight of each further term.
    """

    def __init__(
        self, original: Likelihood, extra: Data, counts: np.ndarray, concentration: float
    ) -> None:
        self.original, self.extra, self.concentration = original, extra, concentration
        self.space, sample = original.space, original.sample
        self.sample = replace(
            sample,
            term_keys=np.tile(sample.term_keys, 1 + len(counts)),
            counts=np.append(sample.counts, counts),
            offsets=np.append(sample.offsets, np.zeros(counts.size)),
        )
        self.terms = _OnEach(original.terms, original, extra)
        self.width = original.width * (1 + len(counts))
        self.smooth, self.unimodal, self.mixes = original.smooth, original.unimodal, original.mixes

    def natural(self, theta: np.ndarray, names: tuple[str, ...]) -> dict[str, np.ndarray]:
        return self.original.natural(theta, names)

    @cached_property
    def walls(self) -> Walls | None:
        walls = self.original.walls
        if walls is None or not walls.edges:
            return walls
        return replace(walls, margins=_OnEach(walls.margins, self.original, self.extra))

    def prior_draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.original.prior_draws(count, rng)

    def sensitivities(self, theta: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        return self.original.sensitivities(theta, rng)

    def degenerate(self, theta: np.ndarray) -> np.ndarray:
        return self.original.degenerate(theta)


@dataclass(frozen=True)
class _OnEach:
    """A function's values on the observed data and on each extra data set, end to end."""

    function: Differentiable
    original: Likelihood
    extra: Data

    @property
    def has_gradient(self) -> bool:
        return self.function.has_gradient

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        parts = [self.function(theta[i], select_data(self.extra, j)) for i, j in self._pairs(theta)]
        return np.hstack([self.function(theta, data), np.vstack(parts).reshape(len(theta), -1)])

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        weights = weights.reshape(len(weights), 1 + len(self.extra[0]), -1)
        values, gradient = self.function.pullback(theta, weights[:, 0], data)
        gradient, parts = gradient.copy(), []
        for i, j in self._pairs(theta):
            own = weights[select(np.arange(len(weights)), i), 1 + j]
            part, slope = self.function.pullback(theta[i], own, select_data(self.extra, j))
            np.add.at(gradient, i, slope)
            parts.append(part)
        return np.hstack([values, np.vstack(parts).reshape(len(theta), -1)]), gradient

    def _pairs(self, theta: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Every point with every extra data set, as indices, a chunk at a time."""
        points, sets = np.divmod(np.arange(len(theta) * len(self.extra[0])), len(self.extra[0]))
        return [(points[part], sets[part]) for part in self.original.chunks(len(points))]
