"""Evaluates many groups' own problems at once, by writing them all into points of the whole."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_occam.core.differentiable import Differentiable, InequalityConstraints
from pymc_occam.core.groups import GroupBatch
from pymc_occam.core.likelihood import Likelihood, SearchHints
from pymc_occam.core.numerics import IN_CACHE, IN_MEMORY, chunks
from pymc_occam.core.observed import Data
from pymc_occam.core.sparse import ranks_within


class PackedGroups(GroupBatch):
    """`terms` and `limits` are the whole model's, each with the group of every element."""

    def __init__(
        self,
        whole: Likelihood,
        groups: np.ndarray,
        coordinates: np.ndarray,
        terms: tuple[Differentiable, np.ndarray],
        limits: tuple[InequalityConstraints, np.ndarray] | None,
    ) -> None:
        self.space = whole.space.subspace(coordinates[0])
        self.groups, self.coordinates = groups, coordinates
        self.places, self.used = by_group(terms[1], groups)
        self.terms = _Packed(terms[0], whole, coordinates, self.places, self.used, 0.0)
        self.constraints = None
        if limits:
            slack = _Packed(
                limits[0].slack, whole, coordinates, *by_group(limits[1], groups), np.inf
            )
            self.constraints = replace(limits[0], slack=slack)
        self.hints = SearchHints(smooth=whole.hints.smooth, unimodal=whole.hints.unimodal)
        # A block should hold all the groups, since an evaluation costs as much for one of them.
        self.width = -(-self.places.shape[1] * IN_CACHE // IN_MEMORY)


def by_group(owners: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of some sorted groups, the positions of its elements; and a mask without padding."""
    own = np.flatnonzero(np.isin(owners, groups))
    rows, columns = np.searchsorted(groups, owners[own]), ranks_within(owners[own])
    places = np.full((len(groups), columns.max(initial=0) + 1), -1)
    places[rows, columns] = own
    return np.maximum(places, 0), places >= 0


@dataclass(frozen=True)
class _Packed:
    """The k-th member of each group goes into the k-th point of the whole model."""

    function: Differentiable
    whole: Likelihood
    coordinates: np.ndarray
    places: np.ndarray
    used: np.ndarray
    padding: float

    @property
    def has_gradient(self) -> bool:
        return self.function.has_gradient

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        return self._run(theta, None, data)[0]

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._run(theta, weights, data)

    def _run(
        self, theta: np.ndarray, weights: np.ndarray | None, data: Data | None
    ) -> tuple[np.ndarray, np.ndarray]:
        assert data is not None
        groups, start = np.broadcast_to(data[0], len(theta)), self.whole.space.start
        slots, values = ranks_within(groups), np.empty((len(theta), self.places.shape[1]))
        gradient = np.empty(theta.shape)
        for part in chunks(slots.max(initial=-1) + 1, self.whole.width, 2 * IN_CACHE):
            i = np.flatnonzero((slots >= part.start) & (slots < part.stop))
            rows, own, places = slots[i, None] - part.start, groups[i], self.places[groups[i]]
            points = np.tile(start, (part.stop - part.start, 1))
            points[rows, self.coordinates[own]] = theta[i]
            if weights is None:
                found = self.function(points)
            else:
                # Padding is written to one more column, which is dropped.
                spread = np.zeros((len(points), self._size + 1))
                given = weights if len(weights) == 1 else weights[i]
                spread[rows, np.where(self.used[own], places, -1)] = given
                found, slopes = self.function.pullback(points, spread[:, :-1])
                gradient[i] = slopes[rows, self.coordinates[own]]
            values[i] = np.where(self.used[own], found[rows, places], self.padding)
        return values, gradient

    @cached_property
    def _size(self) -> int:
        return self.function(self.whole.space.start[None]).shape[1]
