"""Which things touch which, as sparse boolean matrices: components, colourings and owners."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.sparse import csr_array

# In place of a group's number: none of them, and several.
NONE, SHARED = -1, -2


def incidence_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    return csr_array((np.ones(len(rows), dtype=bool), (rows, columns)), shape=shape)


def components(ends: np.ndarray, others: np.ndarray, size: int) -> np.ndarray:
    """The connected components of a graph, numbered in the order of their first nodes."""
    from scipy.sparse.csgraph import connected_components

    links = incidence_matrix(ends, others, (size, size))
    return connected_components(links, directed=False)[1].astype(int)


def linked(incidence: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """The component of each row and of each column, where an entry links the two."""
    (rows, columns), height = incidence.nonzero(), incidence.shape[0]
    labels = components(rows, height + columns, sum(incidence.shape))
    return labels[:height], labels[height:]


def greedy_colours(incidence: csr_array) -> np.ndarray:
    """For each column in turn, the least colour that no earlier one in any of its rows has."""
    graph = (incidence.T @ incidence).tocsr()
    neighbours, ends = graph.indices.tolist(), graph.indptr.tolist()
    colours: list[int] = []
    for column in range(incidence.shape[1]):
        taken = {colours[x] for x in neighbours[ends[column] : ends[column + 1]] if x < column}
        colours.append(next(c for c in range(len(taken) + 1) if c not in taken))
    return np.array(colours)


def narrow_owners(
    responds: Callable[[np.ndarray], np.ndarray], groups: np.ndarray
) -> Iterator[np.ndarray]:
    """Find the group to which each of some things responds, by group testing.

    `responds` takes a mask over `groups`. Each binary digit of their numbers takes two calls, and
    gives one more result. The last is the answer, but what is `SHARED` in any stays so.
    """
    owners = np.zeros((), dtype=int)
    for place in range(max(int(groups.max(initial=0)).bit_length(), 1)):
        zero, one = (responds((groups >= 0) & (groups >> place & 1 == digit)) for digit in (0, 1))
        shared, unmoved = (owners == SHARED) | (zero & one), (owners == NONE) | ~(zero | one)
        owners = np.select([shared, unmoved], [SHARED, NONE], owners | one << place)
        yield owners
