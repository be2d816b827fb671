"""The precision of a float, the size of a block of work, and linear algebra free of units."""

import numpy as np

EPS = float(np.finfo(float).eps)

# Elements in one array: few enough to stay in the processor's cache, for work that is limited by
# memory traffic; and few enough to hold several at once, for work that is limited by overhead.
IN_CACHE = 2**15
IN_MEMORY = 2**21


def chunk_size(each: int, budget: int = IN_CACHE) -> int:
    """How many items of `each` elements fit in the budget; at least one."""
    return max(1, budget // max(each, 1))


def chunks(count: int, each: int, budget: int = IN_CACHE) -> list[slice]:
    """Slices that cut `count` items of `each` elements into blocks within the budget."""
    step = chunk_size(each, budget)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def unit_length(matrix: np.ndarray, axis: int) -> np.ndarray:
    """With each vector along the axis scaled to a length of one, unless it is zero."""
    return matrix / (np.linalg.norm(matrix, axis=axis, keepdims=True) + 1e-300)


def scaled_eigenvectors(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues of symmetric matrices scaled to a unit diagonal, and vectors in their units.

    The vectors over the roots of the values are a root of the inverse.
    """
    scales = np.sqrt(np.diagonal(matrices, axis1=-2, axis2=-1))[..., None]
    scales = np.where(scales > 0, scales, 1.0)
    values, vectors = np.linalg.eigh(matrices / scales / scales.mT)
    return values, vectors / scales
