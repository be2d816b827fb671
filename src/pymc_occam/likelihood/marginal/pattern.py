"""The sparsity of an integral: which effects meet in which terms."""

from functools import cached_property

import numpy as np
import scipy.linalg
from scipy.sparse import block_array, csr_array, triu, vstack
from scipy.sparse.csgraph import connected_components

from pymc_occam.likelihood.marginal.arrays import look_up, sum_by
from pymc_occam.likelihood.marginal.probing import colour


class Pattern:
    """Effects of one colour share no term, so one evaluation can move them all.

    A symmetric matrix over the effects is held as a vector of *entries*: its diagonal, and then
    one number for each two effects that meet.

    Attributes
    ----------
    slots
        (colours, terms): the effect of each colour on which each term depends, if any.
    pairs
        The pairs of colours, each once.
    ends
        The row and the column of each entry.
    constraints
        Orthonormal rows, each of which the effects are conditioned to be orthogonal to.
    of_term, of_effect, of_constraint
        The component of each, of `components` in all. They are numbered in the effects' order.
    """

    def __init__(self, incidence: csr_array, constraints: np.ndarray) -> None:
        self.incidence = incidence
        self.terms, self.size = incidence.shape
        colours = colour(incidence)
        self.directions = (colours == np.arange(colours.max() + 1)[:, None]).astype(float)
        self.pairs = np.triu_indices(len(self.directions))
        # Where all effects meet, as in a ridge or a spline, products of matrices do the sums.
        self.dense = len(self.directions) == self.size > 3
        self.slots = np.full((len(self.directions), self.terms), self.size)
        terms, effects = incidence.nonzero()
        self.slots[colours[effects], terms] = effects

        meetings = triu(incidence.T @ incidence, k=1).tocoo()
        self._keys = np.sort(meetings.row.astype(int) * self.size + meetings.col)
        diagonal = np.tile(np.arange(self.size), (2, 1))
        self.ends = np.hstack([diagonal, np.divmod(self._keys, self.size)])
        self.entries = self.ends.shape[1]

        factor = np.linalg.cholesky(constraints @ constraints.T)
        self.constraints = scipy.linalg.solve_triangular(factor, constraints, lower=True)
        ties = vstack([incidence, csr_array(constraints != 0)])
        self.components, labels = connected_components(
            block_array([[None, ties.T], [ties, None]]), directed=False
        )
        self.of_effect, self.of_term, self.of_constraint = np.split(
            labels.astype(int), [self.size, self.size + self.terms]
        )

    @property
    def largest(self) -> int:
        """The most effects in one component."""
        return int(np.bincount(self.of_effect).max())

    def entry(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Where each element of the matrix is held; nothing if it is always zero."""
        low, high = np.minimum(rows, columns), np.maximum(rows, columns)
        keys = low * self.size + high
        places = np.searchsorted(self._keys, keys)
        held = np.append(self._keys, -1)[places] == keys
        found = np.where(low == high, low, np.where(held, self.size + places, self.entries))
        return np.where(high < self.size, found, self.entries)

    @cached_property
    def pair_entries(self) -> np.ndarray:
        """(pairs, terms): the entry to which each term's second derivative belongs."""
        return self.entry(self.slots[self.pairs[0]], self.slots[self.pairs[1]])

    def gram(self, design: np.ndarray) -> np.ndarray:
        """The entries of Z'Z, from Z by slot, (batch, colours, terms)."""
        if self.dense:
            return (design @ design.mT)[:, *self.ends]
        products = design[:, self.pairs[0]] * design[:, self.pairs[1]]
        return sum_by(self.pair_entries, products, self.entries)

    def times(self, design: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """Z times a symmetric matrix, by slot."""
        if self.dense:
            return look_up(self.entry(*np.indices((self.size, self.size))), entries) @ design
        product, by_pair = np.zeros_like(design), look_up(self.pair_entries, entries)
        for pair, (i, j) in enumerate(zip(*self.pairs, strict=True)):
            product[:, i] += by_pair[:, pair] * design[:, j]
            if i != j:
                product[:, j] += by_pair[:, pair] * design[:, i]
        return product

    def sum_terms(self, values: np.ndarray) -> np.ndarray:
        return sum_by(self.of_term, values, self.components)

    def sum_effects(self, values: np.ndarray) -> np.ndarray:
        return sum_by(self.of_effect, values, self.components)
