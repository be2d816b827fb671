"""The domain of formulas: a 64-bit hash, or *name*, of the formula that computes each element.

Elements with one name are the same function of the parameters, and an element whose name does
not change when a coordinate is renamed does not depend on that coordinate. Comparing values at a
few points could prove neither: two rows can agree wherever a curve has saturated.
"""

import hashlib
import zlib
from collections.abc import Sequence
from functools import reduce

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.special import Softmax

from pymc_occam.core.hashing import combine, scramble
from pymc_occam.core.sparse import flat_positions
from pymc_occam.graph.internals import CustomDistRV, CustomSymbolicDistRV
from pymc_occam.graph.operations import core_op, reduced_axes, scalar_op
from pymc_occam.graph.traversal import all_ops


class Identities:
    """Sums and products are taken modulo 2⁶⁴, so a zero coefficient removes its term."""

    def constant(self, value: np.ndarray) -> np.ndarray:
        names = scramble(np.asarray(value + 0.0).view(np.uint64)) | np.uint64(1)
        return np.where(value == 0, np.uint64(0), np.where(value == 1, np.uint64(1), names))[None]

    def apply(self, node: Apply, known: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        op, first = scalar_op(node), known[0]
        label = zlib.crc32(str(op).encode())
        if isinstance(op, ps.Add):
            return reduce(np.add, known)
        if isinstance(op, ps.Mul):
            return scramble(reduce(np.multiply, known))
        if isinstance(node.op, Elemwise) and len(node.outputs) == 1:
            return combine(label, *known)
        if isinstance(core_op(node), Dot):
            return first @ known[1]
        if isinstance(op, CumOp):
            return combine(label, np.cumsum(scramble(first), axis=op.axis + 1))
        if isinstance(op, CAReduce | Softmax):
            axes = reduced_axes(node)
            if isinstance(op, Sum):
                return first.sum(axis=axes)
            if isinstance(op, Softmax):
                return combine(label, first, scramble(first).sum(axis=axes, keepdims=True))
            return combine(label, scramble(first).sum(axis=axes))
        # Of any other operation, each element is its own function of all the inputs.
        flat = [x.reshape(len(x), -1) for x in known]
        whole = combine(label, id(node), *(combine(x, np.arange(x.shape[1])).sum(1) for x in flat))
        return combine(whole[:, None], flat_positions(shape).ravel()).reshape(-1, *shape)


def digest(
    outputs: Sequence[Variable], inputs: Sequence[Variable], arrays: Sequence[np.ndarray] = ()
) -> bytes:
    """A SHA-256 of the whole graph, its constants and the `arrays`, to serve as a cache's key."""
    hasher = hashlib.sha256()
    numbers = {variable: i for i, variable in enumerate(inputs)}

    def add(array: np.ndarray) -> None:
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())

    def number(variable: Variable) -> int:
        if variable not in numbers:
            numbers[variable] = len(numbers)
            if isinstance(variable, Constant):
                add(np.asarray(variable.data))
        return numbers[variable]

    for node in toposort(outputs, blockers=inputs):
        op = node.op
        settings = [str(getattr(op, name)) for name in getattr(op, "__props__", None) or ()]
        wiring = [number(variable) for variable in (*node.inputs, *node.outputs)]
        hasher.update(f"{type(op).__name__}{settings}{wiring}".encode())
        if hasattr(op, "inner_outputs"):
            hasher.update(digest(op.inner_outputs, op.inner_inputs))
    hasher.update(str([number(variable) for variable in outputs]).encode())
    for array in arrays:
        add(array)
    return hasher.digest()


def is_transparent(outputs: Sequence[Variable]) -> bool:
    """Whether no operation hides Python code of the user's, which a digest would not see."""
    return all(
        type(op).__module__.startswith(("pytensor", "pymc", "abc"))
        and not isinstance(op, FromFunctionOp | CustomDistRV | CustomSymbolicDistRV)
        for op in all_ops(outputs)
    )
