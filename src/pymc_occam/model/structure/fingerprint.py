"""A digest of a graph's operations and constants, which ignores its names."""

import hashlib
from collections.abc import Sequence

import numpy as np
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import toposort

from pymc_occam.model.graphs import op_of
from pymc_occam.model.names import CustomDistRV, CustomSymbolicDistRV


def digest(
    outputs: Sequence[Variable], inputs: Sequence[Variable], arrays: Sequence[np.ndarray] = ()
) -> bytes:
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
    for node in toposort(outputs):
        op = op_of(node.outputs[0])
        own = type(op).__module__.startswith(("pytensor", "pymc", "abc"))
        if not own or isinstance(op, FromFunctionOp | CustomDistRV | CustomSymbolicDistRV):
            return False
        if not is_transparent(getattr(op, "inner_outputs", [])):
            return False
    return True
