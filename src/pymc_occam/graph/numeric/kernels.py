"""Batched NumPy kernels for the operations that rearrange and reduce arrays.

Shapes are known while tracing, so a rearrangement is learnt by letting the operation itself
rearrange an array of positions. An operation with no kernel runs once for each member.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from copy import copy
from functools import partial, reduce, singledispatch
from operator import itemgetter
from typing import Any

import numpy as np
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph import Apply, Op
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.special import LogAddExp, LogSumExp

from pymc_occam.core.numerics import IN_MEMORY, chunk_size
from pymc_occam.core.sparse import flat_positions
from pymc_occam.graph.internals import CheckParameterValue, IfElse
from pymc_occam.graph.numeric.elementwise import (
    Kernel,
    Value,
    batch_length,
    batched,
    boxed,
    stretch,
    unbatched,
)
from pymc_occam.graph.numeric.reference import Implementation, implementation_of, perform
from pymc_occam.graph.operations import RESHAPES, VIEWS, core_op, is_black_box, reduced_axes
from pymc_occam.graph.recurrence import Recurrence, solve_recurrence

# NumPy reduces an axis up to this long far more slowly than it combines slices.
_SHORT_AXIS = 8
# Enough calls for the differences about each of a round of starts.
_MOST_REMEMBERED = 1000


@singledispatch
def kernel_for(op: Op, node: Apply, args: list[Value]) -> Kernel | None:
    """A function of all the node's inputs, or None if there is none for these."""
    return None


def one_at_a_time(node: Apply, ragged: bool) -> Kernel:
    """The operation's own implementation, in a loop over the batch.

    If `ragged`, its results are boxed. If not, they must keep the shapes of the first call.
    """
    implementation, wrap = implementation_of(node), boxed if ragged else batched
    shapes: list[tuple[int, ...]] = []
    if is_black_box(core_op(node)):
        implementation = _remembering(implementation)

    def run(*arrays: np.ndarray) -> np.ndarray | list[np.ndarray]:
        members = [
            [wrap(y) for y in implementation([unbatched(x, member) for x in arrays])]
            for member in range(batch_length(*arrays))
        ]
        results = [np.concatenate(parts) for parts in zip(*members, strict=True)]
        found = [result.shape[1:] for result in results]
        shapes[:] = shapes or found
        if found != shapes:
            raise ValueError(f"The shapes from {node.op} have changed from {shapes} to {found}.")
        return results if len(results) > 1 else results[0]

    return run


def _remembering(implementation: Implementation) -> Implementation:
    """With its latest results kept: differences in other parameters repeat a solver's inputs."""
    kept: OrderedDict[Hashable, list[Any]] = OrderedDict()

    def run(inputs: Sequence[Any]) -> list[Any]:
        if not all(isinstance(x, np.ndarray) for x in inputs):  # A generator, for one.
            return implementation(inputs)
        key = tuple((x.shape, x.tobytes()) for x in inputs)
        if (results := kept.get(key)) is None:
            # An operation may write each result into the same array.
            kept[key] = results = list(map(copy, implementation(inputs)))
            size = sum(map(np.size, (*inputs, *results)))
            while len(kept) > min(_MOST_REMEMBERED, chunk_size(size, IN_MEMORY)):
                kept.popitem(last=False)
        return results

    return run


def unbox(shape: tuple[int, ...], boxes: np.ndarray) -> np.ndarray:
    """Boxed arrays as an ordinary batch, if they all have this shape."""
    if any(np.shape(x) != shape for x in boxes):
        raise ValueError(f"An array no longer has the shape {shape}.")
    return batched(np.stack(list(boxes)))[0]


@kernel_for.register
def _choose(op: IfElse, node: Apply, args: list[Value]) -> Kernel | None:
    count = len(node.outputs)
    if any(arg.is_boxed for arg in args):  # Generators.
        return None

    def choose(test: np.ndarray, *branches: np.ndarray) -> np.ndarray | list[np.ndarray]:
        pairs = zip(branches[:count], branches[count:], strict=True)
        results = [np.where(test.reshape(-1, *(1,) * (a.ndim - 1)), a, b) for a, b in pairs]
        return results if count > 1 else results[0]

    return choose


@kernel_for.register
def _recurrence(op: Recurrence, node: Apply, args: list[Value]) -> Kernel:
    lacking = tuple(range(1, 1 + node.inputs[0].ndim - node.inputs[1].ndim))
    return lambda x, decay: solve_recurrence(x, np.expand_dims(decay, lacking))


@kernel_for.register
def _dimshuffle(op: DimShuffle, node: Apply, args: list[Value]) -> Kernel:
    kept = [axis for axis in op.new_order if axis != "x"]
    if kept == sorted(kept) and not (op.drop and op.augment):
        # Indexing is several times quicker, which tells in a loop.
        dropped = [0 if axis in op.drop else slice(None) for axis in range(op.input_ndim)]
        padded = [None if axis == "x" else slice(None) for axis in op.new_order]
        return itemgetter((slice(None), *(dropped if op.drop else padded)))
    order = (0, *(axis + 1 for axis in (*kept, *op.drop)))
    target = [1 if axis == "x" else args[0].shape[axis] for axis in op.new_order]
    return lambda x: x.transpose(order).reshape(len(x), *target)


@kernel_for.register(RESHAPES | VIEWS | TypeCastingOp)
@kernel_for.register(basic.ScalarFromTensor | basic.TensorFromScalar)
def _reshape(op: Op, node: Apply, args: list[Value]) -> Kernel:
    target = np.shape(perform(node, [arg.item for arg in args])[0])
    return lambda x, *_: x.reshape(len(x), *target)


@kernel_for.register
def _alloc(op: basic.Alloc, node: Apply, args: list[Value]) -> Kernel:
    target = tuple(int(arg.item) for arg in args[1:])
    return lambda x, *_: stretch(x, len(x), target)


@kernel_for.register
def _check(op: CheckAndRaise, node: Apply, args: list[Value]) -> Kernel:
    failure = -np.inf if isinstance(op, CheckParameterValue) else np.nan

    def check(x: np.ndarray, *conditions: np.ndarray) -> np.ndarray:
        valid = reduce(np.logical_and, conditions)
        if valid.all() or x.dtype.kind != "f":
            return x
        return np.where(valid.reshape(-1, *(1,) * (x.ndim - 1)), x, failure)

    return check


@kernel_for.register
def _reduce(op: CAReduce, node: Apply, args: list[Value]) -> Kernel | None:
    name = getattr(op.scalar_op, "nfunc_spec", [""])[0].replace("bitwise", "logical")
    if not name:
        return None
    ufunc, axes, example = getattr(np, name), reduced_axes(node), args[0].example
    dtype = node.outputs[0].dtype.replace("float32", "float64")
    if len(axes) == 1 and 1 < example.shape[axes[0]] <= _SHORT_AXIS and example.dtype == dtype:
        return _by_slices(ufunc, axes[0], example.shape[axes[0]])
    return partial(ufunc.reduce, axis=axes, dtype=dtype)


def _by_slices(ufunc: np.ufunc, axis: int, length: int) -> Kernel:
    slices = itemgetter(*[(*[slice(None)] * axis, i) for i in range(length)])
    return lambda x: reduce(ufunc, slices(x))


def log_sum_in_a_loop(node: Apply, args: list[Value]) -> Kernel | None:
    """A kernel of few calls, which is slower than the operation's own graph on long arrays."""
    if isinstance(node.op, LogAddExp) and len(args) == 2:
        return np.logaddexp
    if isinstance(node.op, LogSumExp) and len(axes := reduced_axes(node)) == 1:
        length = args[0].example.shape[axes[0]]
        return _by_slices(np.logaddexp, axes[0], length) if 1 < length <= _SHORT_AXIS else None
    return None


@kernel_for.register
def _accumulate(op: extra_ops.CumOp, node: Apply, args: list[Value]) -> Kernel:
    return partial(np.cumsum if op.mode == "add" else np.cumprod, axis=op.axis + 1)


@kernel_for.register
def _join(op: basic.Join, node: Apply, args: list[Value]) -> Kernel:
    def join(*parts: np.ndarray) -> np.ndarray:
        length = batch_length(*parts)
        return np.concatenate([stretch(x, length, x.shape[1:]) for x in parts], axis=op.axis + 1)

    return join


@kernel_for.register
def _make_vector(op: basic.MakeVector, node: Apply, args: list[Value]) -> Kernel | None:
    return (lambda *parts: np.stack(np.broadcast_arrays(*parts), axis=1)) if args else None


@kernel_for.register
def _split(op: basic.Split, node: Apply, args: list[Value]) -> Kernel:
    ends = np.cumsum(args[1].item)[:-1]
    return lambda x, _: np.split(x, ends, axis=op.axis + 1) if len(ends) else x


@kernel_for.register
def _slice(op: subtensor.Subtensor, node: Apply, args: list[Value]) -> Kernel | None:
    if not all(arg.constant for arg in args[1:]):
        return _gather(op, node, args)
    index = (slice(None), *_index(op, [int(arg.item) for arg in args[1:]]))
    return lambda x, *_: x[index]


@kernel_for.register(subtensor.AdvancedSubtensor)
def _gather(op: Op, node: Apply, args: list[Value]) -> Kernel | None:
    locate = _locator(op, args[0], args[1:])
    if locate is None:
        return None

    def gather(x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        flat, positions = x.reshape(len(x), -1), locate(*indices)
        if len(positions) == 1:
            return np.take(flat, positions[0], axis=1)
        return flat.ravel()[_across_batch(positions, len(flat), flat.shape[1])]

    return gather


@kernel_for.register(basic.ExtractDiag)
def _diagonal(op: basic.ExtractDiag, node: Apply, args: list[Value]) -> Kernel:
    return partial(np.diagonal, offset=op.offset, axis1=op.axis1 + 1, axis2=op.axis2 + 1)


@kernel_for.register(subtensor.IncSubtensor)
@kernel_for.register(subtensor.AdvancedIncSubtensor)
def _scatter(op: Op, node: Apply, args: list[Value]) -> Kernel | None:
    target, indices = args[0], args[2:]
    if isinstance(op, subtensor.IncSubtensor) and all(index.constant for index in indices):
        return _write_slice(op, target, indices)
    locate = _locator(op, target, indices)
    if locate is None or getattr(op, "ignore_duplicates", False):
        return None

    def scatter(x: np.ndarray, y: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        positions = locate(*indices)
        length = batch_length(x, y, positions)
        where = _across_batch(positions, length, target.size).ravel()
        update = stretch(y, length, positions.shape[1:]).ravel()
        if op.set_instead_of_inc:
            result = stretch(x, length, target.shape).copy()
            result.reshape(-1)[where] = update
            return result
        sums = np.bincount(where, update, minlength=length * target.size)
        return x + sums.reshape(length, *target.shape).astype(x.dtype, copy=False)

    return scatter


def _write_slice(op: Op, target: Value, indices: list[Value]) -> Kernel:
    index = (slice(None), *_index(op, [int(index.item) for index in indices]))

    def write(x: np.ndarray, y: np.ndarray, *_: np.ndarray) -> np.ndarray:
        result = stretch(x, batch_length(x, y), target.shape).copy()
        update = stretch(y, len(y), result[index].shape[1:])
        result[index] = update if op.set_instead_of_inc else result[index] + update
        return result

    return write


def _index(op: Op, indices: Sequence[object]) -> tuple[int | slice | np.ndarray, ...]:
    return subtensor.unflatten_index_variables(indices, op.idx_list)


def _locator(op: Op, source: Value, indices: list[Value]) -> Kernel | None:
    """A function from the index inputs to flat positions in the source."""
    positions = flat_positions(source.shape)
    if all(index.constant for index in indices):
        fixed = np.asarray(positions[_index(op, [index.item for index in indices])])[None]
        return lambda *_: fixed
    leading = list(op.idx_list[: len(indices)]) == list(range(len(indices)))
    if not leading or any(index.example.dtype == bool for index in indices):
        return None
    ndim = max(len(index.shape) for index in indices)

    def locate(*arrays: np.ndarray) -> np.ndarray:
        padded = (x.reshape(len(x), *(1,) * (ndim + 1 - x.ndim), *x.shape[1:]) for x in arrays)
        return positions[tuple(padded)]

    return locate


def _across_batch(positions: np.ndarray, length: int, size: int) -> np.ndarray:
    return positions + size * np.arange(length).reshape(-1, *(1,) * (positions.ndim - 1))
