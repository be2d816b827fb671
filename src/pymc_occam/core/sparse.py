"""Sums and look-ups by index, and sparse matrices whose elements move with the parameters.

An index one past the end stands for nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array


def sum_by(index: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Add up `values`, whose last axes have the shape of `index`, into `size` bins."""
    leading = values.shape[: values.ndim - index.ndim]
    if size == 1 and not index.any():
        return values.reshape(*leading, index.size).sum(axis=-1, keepdims=True, dtype=float)
    count, bins = 1, index.ravel()
    for length in leading:
        count *= length
    if count != 1:
        bins = (bins + (size + 1) * np.arange(count)[:, None]).ravel()
    sums = np.bincount(bins, values.ravel(), count * (size + 1)).astype(float, copy=False)
    return sums.reshape(*leading, size + 1)[..., :size]


def look_up(index: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The transpose of `sum_by`: the values at `index`, with zero for nothing."""
    padded = np.concatenate([values, np.zeros((*values.shape[:-1], 1))], axis=-1)
    return padded.take(index, axis=-1)


def by_unit(members: csr_array, terms: np.ndarray) -> np.ndarray:
    """``terms @ members.T`` along the last axis, touching only the terms that are members."""
    lengths, taken = np.diff(members.indptr), terms.take(members.indices, axis=-1) * members.data
    if (lengths == 1).all():
        return taken
    return sum_by(np.repeat(np.arange(len(lengths)), lengths), taken, len(lengths))


def flat_positions(shape: tuple[int, ...]) -> np.ndarray:
    """The array whose every element is its own flat position."""
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def counting_up(lengths: np.ndarray) -> np.ndarray:
    """``arange(length)`` for each of the lengths, end to end."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def ranks_within(labels: np.ndarray) -> np.ndarray:
    """For each label, how many equal ones come before it."""
    order = np.argsort(labels, kind="stable")
    starts = np.diff(labels[order], prepend=-1) != 0
    places, ranks = np.arange(len(labels)), np.empty(len(labels), dtype=int)
    ranks[order] = places - np.maximum.accumulate(places * starts)
    return ranks


def pairs_within(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All positions i <= j that hold the same label, in order of i, for labels in order."""
    places = np.arange(len(labels))
    lengths = np.cumsum(np.bincount(labels))[labels] - places
    first = np.repeat(places, lengths)
    return first, first + counting_up(lengths)


@dataclass(frozen=True, eq=False)
class ParametricMatrix:
    """A sparse matrix as a sum of parts, in order of their rows.

    Each part is a constant of `values` times a *coefficient*, which is a function of the
    parameters. `sources` says which coefficient; the first of them is always one.
    """

    height: int
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    sources: np.ndarray

    @classmethod
    def constant(cls, height: int, rows: np.ndarray, columns: np.ndarray, value: float = 1) -> Self:
        return cls(height, rows, columns, np.full(len(rows), float(value)), np.zeros_like(rows))

    @classmethod
    def identity(cls, size: int) -> Self:
        return cls.constant(size, np.arange(size), np.arange(size))

    @classmethod
    def zeros(cls, height: int) -> Self:
        return cls.constant(height, np.arange(0), np.arange(0))

    @classmethod
    def stack(cls, blocks: Sequence[Self]) -> Self:
        """The blocks one below another."""
        if len(blocks) == 1:
            return blocks[0]
        tops = np.cumsum([0, *(block.height for block in blocks)])
        return cls(
            int(tops[-1]),
            np.concatenate([block.rows + top for block, top in zip(blocks, tops, strict=False)]),
            np.concatenate([block.columns for block in blocks]),
            np.concatenate([block.values for block in blocks]),
            np.concatenate([block.sources for block in blocks]),
        )

    @classmethod
    def sum(cls, blocks: Sequence[Self]) -> Self:
        height = blocks[0].height
        return cls.stack(blocks).summed(np.tile(np.arange(height), len(blocks)), height)

    @property
    def lengths(self) -> np.ndarray:
        """The number of parts in each row."""
        return np.bincount(self.rows, minlength=self.height)

    def parts(self, chosen: np.ndarray) -> Self:
        arrays = (self.rows, self.columns, self.values, self.sources)
        return type(self)(self.height, *(x[chosen] for x in arrays))

    def take(self, index: np.ndarray) -> Self:
        """The matrix of some rows."""
        index, own = index.ravel(), np.append(self.lengths, 0)
        if len(index) == self.height and np.array_equal(index, np.arange(self.height)):
            return self
        lengths, starts = own[index], (np.cumsum(own) - own)[index]
        chosen = self.parts(np.repeat(starts, lengths) + counting_up(lengths))
        return replace(chosen, height=len(index), rows=np.repeat(np.arange(len(index)), lengths))

    def summed(self, index: np.ndarray, height: int) -> Self:
        """The transpose of `take`. Like parts are joined, and those that cancel are dropped."""
        moved = replace(self, height=height, rows=index.ravel()[self.rows])
        if not len(self.rows):
            return moved
        keys = moved.rows * (self.columns.max() + 1) + self.columns
        keys = keys * (self.sources.max() + 1) + self.sources
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        values = np.add.reduceat(self.values[order], starts)
        return replace(moved.parts(order[starts[values != 0]]), values=values[values != 0])
