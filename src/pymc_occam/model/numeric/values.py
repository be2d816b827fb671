"""What is known of a variable while a graph is traced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

# Takes and returns arrays whose first axis is the batch, of length one or of the batch's length.
type Kernel = Callable[..., Any]


@dataclass(eq=False)
class Value:
    """A constant, or else an example of what is computed at run time; either has a batch axis."""

    example: np.ndarray
    constant: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.example.shape[1:]

    @property
    def size(self) -> int:
        return self.example.size

    @property
    def item(self) -> Any:
        """The example without its batch axis, as an op's own `perform` takes it."""
        return unbatched(self.example, 0)


def batched(value: Any) -> np.ndarray:
    """A batch of one. Floats become double, and anything that is no array is boxed."""
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.asarray(value)[None]
        return array.astype(float, copy=False) if array.dtype.kind == "f" else array
    box = np.empty(1, dtype=object)
    box[0] = value
    return box


def unbatched(array: np.ndarray, member: int) -> Any:
    member = member if len(array) > 1 else 0
    return array[member] if array.dtype == object else array[member, ...]


def batch_length(*arrays: np.ndarray) -> int:
    return max(len(array) for array in arrays)


def stretch(array: np.ndarray, length: int, shape: tuple[int, ...]) -> np.ndarray:
    """Broadcast to a batch of `length` arrays of `shape`."""
    padded = array.reshape(len(array), *(1,) * (len(shape) + 1 - array.ndim), *array.shape[1:])
    return np.broadcast_to(padded, (length, *shape))
