"""A model that is not made of cells, whose data sets are simulated whole."""

from functools import cached_property

import numpy as np

from pymc_occam.core.differentiable import DataSets, Differentiable
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.numerics import IN_CACHE, chunks
from pymc_occam.core.structure import Rows, Structure
from pymc_occam.errors import FitError, UnsupportedModelError
from pymc_occam.nml.experiment import Experiment

# Past arguments of e to this power, rounding error swamps a log-probability.
_FARTHEST = 28.0


class ModelExperiment(Experiment):
    likelihood: Likelihood

    def __init__(self, likelihood: Likelihood, luckiness: Differentiable | None = None) -> None:
        super().__init__(likelihood, luckiness)

    def __reduce__(self) -> tuple[type, tuple[Likelihood, Differentiable | None]]:
        # A worker finds the structure again for itself.
        return type(self), (self.likelihood, self.luckiness)

    @cached_property
    def structure(self) -> Structure:
        return self.likelihood.structure()

    def observed(self, theta: np.ndarray) -> tuple[DataSets, np.ndarray]:
        return DataSets(self.likelihood.counts(), self.likelihood.observed.data), theta

    def listed(self, most: int) -> tuple[DataSets, np.ndarray] | None:
        if (data := self.structure.sequences(most)) is None:
            return None
        log_ways = self.likelihood.observed.offset_of(data)
        return DataSets(self.likelihood.counts(data), data), log_ways

    def is_allowed(self, theta: np.ndarray) -> np.ndarray:
        return self._satisfies(self.structure.constraints, theta) & ~self._beyond(_FARTHEST, theta)

    def is_possible(self, theta: np.ndarray) -> np.ndarray:
        return self._by_chunk(self.structure.is_valid, theta) & self.is_allowed(theta)

    def is_extreme(self, theta: np.ndarray) -> np.ndarray:
        return self._beyond(_FARTHEST - 3, theta)

    def draw(self, theta: np.ndarray, rng: np.random.Generator) -> DataSets:
        try:
            data = self.likelihood.simulate(theta, rng)
        except ValueError as error:
            raise FitError(
                f"Data could not be drawn over the whole range of the parameters ({error}). Narrow "
                f"the priors of {self.names}."
            ) from error
        return DataSets(self.likelihood.counts(data), data)

    def information(self, z: np.ndarray) -> np.ndarray:
        """By the chain rule from each family's information in its own arguments."""
        total = np.zeros((*z.shape, self.size))
        for rows in self._rows:
            assert rows.arguments is not None
            assert rows.information is not None
            for part in self._chunks(len(z)):
                with np.errstate(all="ignore"):
                    values, slopes = self._slopes(rows.arguments, z[part])
                    by_argument = np.split(slopes, len(rows.linear), axis=-1)
                    matrix = rows.information(*np.split(values, len(rows.linear), axis=-1))
                    for i, j in np.ndindex(len(by_argument), len(by_argument)):
                        weights = np.broadcast_to(matrix[i][j], (len(values), rows.count))
                        left = np.where(by_argument[i] == 0, 0.0, by_argument[i] * weights[:, None])
                        total[part] += left @ by_argument[j].mT
        return total

    def arguments(self, theta: np.ndarray) -> np.ndarray:
        return np.hstack([rows.arguments(theta) for rows in self._rows if rows.arguments])

    @cached_property
    def _rows(self) -> tuple[Rows, ...]:
        outcomes = tuple(self.structure.rows())
        for rows in outcomes:
            if rows.information is None:
                raise UnsupportedModelError(
                    f"The expected Fisher information of {rows.name!r} is not known. It is known "
                    "where no outcome feeds another and all have few possible values, or all are "
                    "of common families and neither mixed, censored nor truncated. Use "
                    'penalty="nml".'
                )
        return outcomes

    def _chunks(self, count: int) -> list[slice]:
        """As many points at a time as have room for their slopes."""
        return chunks(count, self.likelihood.width * self.size, 2 * IN_CACHE)

    def _beyond(self, limit: float, theta: np.ndarray) -> np.ndarray:
        if self.luckiness is None:
            return np.zeros(len(theta), dtype=bool)
        return ~(self._by_chunk(self.structure.extremity, theta) < limit)

    def _proposal_scales(
        self, centre: np.ndarray, root: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Under a luckiness function, the median and the median absolute deviation of its draws."""
        if self.luckiness is None:
            return centre, root, root
        z = self.transform.from_box(self.likelihood.prior_draws(400, rng))
        centre = np.median(z, axis=0)
        near = np.diag(1.5 * np.median(np.abs(z - centre), axis=0) + 1e-12)
        return centre, near, np.where(self.transform.bounded, np.maximum(near, root), near)

    def _scores(self, theta: np.ndarray, sets: DataSets) -> np.ndarray:
        count, points, size = theta.shape
        each = sets.repeated(points)
        scores = self.likelihood.value(theta.reshape(-1, size), each.weights, each.data)
        return scores.reshape(count, points)
