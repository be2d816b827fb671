"""Follows integer inputs through a graph: which elements they reach, and at many values at once.

Integers index arrays and switch branches off, so moving them to see what changes would miss
dependence that other values reveal. It is read from the operations, and holds for any data.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import subtensor
from pytensor.tensor.basic import ScalarFromTensor, TensorFromScalar
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax
from scipy.sparse import csr_array, eye_array, kron, vstack

from pymc_occam.core.incidence import incidence_matrix
from pymc_occam.core.sparse import flat_positions
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.graph.elements import rearranged_positions
from pymc_occam.graph.numeric.program import Program, evaluate
from pymc_occam.graph.operations import (
    RESHAPES,
    VIEWS,
    core_op,
    rearranged_inputs,
    scalar_op,
)
from pymc_occam.graph.plain_form import Point, in_plain_operations, with_local_checks
from pymc_occam.graph.traversal import dependents, interpret, sources, substitute

_SAME_ORDER = VIEWS | RESHAPES | TypeCastingOp | CheckAndRaise | ScalarFromTensor | TensorFromScalar
_ALONG_AXES = CAReduce | LogSumExp | Softmax | LogSoftmax | CumOp
_INDEXING = subtensor.Subtensor | subtensor.AdvancedSubtensor


class TooEntangledError(Exception):
    """One element depends on more of the inputs' elements than was allowed."""


class _LookUp(NamedTuple):
    """Indexing, as flat positions in the sources: `first`, plus each index times its stride."""

    sources: list[Variable]
    first: np.ndarray
    # An index that is not constant, its element for each output, and its axis' length and stride.
    indices: list[tuple[Variable, np.ndarray, int, int]]


class IntegerGraph:
    """Log-probabilities in some integer `inputs`. `starts` and `data` give all their variables."""

    def __init__(
        self,
        outputs: Sequence[Variable],
        inputs: Sequence[Variable],
        starts: Point,
        data: Point,
    ) -> None:
        point = {**starts, **data}
        self.inputs, self.point = inputs, point
        plain = in_plain_operations(outputs, inputs, point)
        parameters = {x: start for x, start in starts.items() if x not in inputs}
        self.outputs, self.conditions = with_local_checks(plain, inputs, parameters)
        whole = self.outputs + self.conditions
        self.reached = dependents(whole, inputs)
        self.nodes = [n for n in toposort(whole) if n.outputs[0] in self.reached]
        met = {x for node in self.nodes for x in (*node.inputs, *node.outputs)}
        arrays = list(met | {*whole, *inputs})
        self.shapes = dict(zip(arrays, Program(point, arrays).shapes, strict=True))
        self.look_ups = {node: found for node in self.nodes if (found := self._look_up(node))}

    def incidence(self, most: int) -> list[csr_array]:
        """For each output, which of its elements (rows) depend on which of the inputs' elements."""
        ends = np.cumsum([0, *(self._size(x) for x in self.inputs)])
        identity = eye_array(ends[-1], dtype=bool, format="csr")
        own = {x: identity[ends[i] : ends[i + 1]] for i, x in enumerate(self.inputs)}

        def of(x: Variable, known: Mapping[Variable, csr_array]) -> csr_array:
            return known[x] if x in known else csr_array((self._size(x), ends[-1]), dtype=bool)

        def checked(incidence: csr_array) -> csr_array:
            if np.diff(incidence.indptr).max(initial=0) > most:
                raise TooEntangledError
            return incidence

        def domain(output: Variable, known: Mapping[Variable, csr_array]) -> csr_array:
            parts = (
                checked(pool @ vstack([of(x, known) for x in inputs], format="csr"))[spread.ravel()]
                for inputs, pool, spread in self._reads(output.owner, self.shapes[output])
            )
            return checked(reduce(add, parts))

        found = interpret(self.outputs + self.conditions, own, domain)
        return [of(x, found) for x in self.outputs]

    def at_each(self, values: Sequence[np.ndarray]) -> list[Variable]:
        """The outputs for a batch of the inputs' values, each as a matrix (batch, elements)."""
        count = len(values[0])
        known = {
            v: pt.constant(x.astype(v.dtype)) for v, x in zip(self.inputs, values, strict=True)
        }

        def flat(x: Variable) -> Variable:
            if x in known:
                return known[x].reshape((count, self._size(x)))
            return pt.broadcast_to(pt.as_tensor(x).ravel(), (count, self._size(x)))

        for node in self.nodes:
            op, shape = scalar_op(node), (count, *self.shapes[node.outputs[0]])
            arguments = [known.get(x, x) for x in node.inputs]
            if look_up := self.look_ups.get(node):
                places = look_up.first.ravel()
                for index, element, length, stride in look_up.indices:
                    places = places + stride * (flat(index)[:, element.ravel()] % length)
                if self.reached.isdisjoint(look_up.sources):
                    picked = look_up.sources[0].ravel()[places]
                else:
                    whole = pt.concatenate([flat(x) for x in look_up.sources], axis=1)
                    rows = np.arange(count)[:, None] if look_up.indices else slice(None)
                    picked = whole[rows, places]
                results = [picked.reshape(shape)]
            elif isinstance(op, CheckAndRaise):
                results = [node.op(*arguments)]
            elif isinstance(op, _SAME_ORDER):
                results = [flat(node.inputs[0]).reshape(shape)]
            elif isinstance(op, LogAddExp):
                results = [pt.logaddexp(*(pt.atleast_Nd(x, n=len(shape)) for x in arguments))]
            elif isinstance(op, LogSumExp):
                results = [pt.logsumexp(arguments[0], axis=[axis + 1 for axis in op.axis])]
            else:
                results = vectorize_graph(
                    node.outputs, {x: known[x] for x in node.inputs if x in known}
                )
            for old, new in zip(node.outputs, results, strict=True):
                new.tag.__update__(old.tag)
                known[old] = new
        # Whatever is left of the inputs only lends its shape.
        examples = {x: pt.constant(self.point[x].astype(x.dtype)) for x in self.inputs}
        results = [flat(x) for x in self.outputs]
        if self.conditions:
            valid = pt.all([known[x].all() for x in self.conditions])
            results = [pt.switch(valid, x, -np.inf) for x in results]
        return substitute(results, examples)

    def _reads(
        self, node: Apply, shape: tuple[int, ...]
    ) -> Iterator[tuple[list[Variable], csr_array, np.ndarray]]:
        """Inputs, a matrix that pools their elements, and the pool that each output reads."""
        op = core_op(node)
        if look_up := self.look_ups.get(node):
            size = sum(map(self._size, look_up.sources))
            if not self.reached.isdisjoint(look_up.sources):
                firsts, spread = np.unique(look_up.first, return_inverse=True)
                places = firsts[:, None]
                for _, _, length, stride in look_up.indices:
                    places = np.add.outer(places, stride * np.arange(length))
                pools = np.arange(len(firsts)).repeat(places[0].size)
                yield look_up.sources, _pooling(pools, places.ravel(), size), spread
            for index, element, _, _ in look_up.indices:
                yield [index], self._pooled(index, ())[0], element
            return
        for i, x in enumerate(node.inputs):
            if x not in self.reached:
                continue
            ndim, other = len(self.shapes[x]), node.inputs[-1 - i]
            if isinstance(op, Dot) and ndim == 2 and self._is_constant(other):
                used = csr_array(evaluate([other], self.point)[0] != 0)
                same = eye_array(shape[i], dtype=bool)
                pool = kron(used, same) if i else kron(same, used.T)
                yield [x], csr_array(pool, dtype=bool), np.arange(math.prod(shape))
                continue
            axes: Sequence[int] = range(ndim)
            if isinstance(node.op, Elemwise | LogAddExp | _SAME_ORDER | DimShuffle):
                axes = ()
            elif isinstance(op, Dot):
                axes = [ndim - 1 - i]
            elif isinstance(node.op, Blockwise):
                axes = range(node.op.batch_ndim(node), ndim)
            elif isinstance(op, _ALONG_AXES) and op.axis is not None:
                axes = np.atleast_1d(op.axis).tolist()
            pool, pools = self._pooled(x, axes)
            if isinstance(op, DimShuffle):
                pools = pools.transpose([a for a in op.new_order if a != "x"] + list(op.drop))
            elif pools.size != math.prod(shape):
                padded = pools.shape if isinstance(op, LogAddExp) else (*pools.shape, *(1,) * 32)
                pools = np.broadcast_to(pools.reshape(padded[: len(shape)]), shape)
            yield [x], pool, pools

    def _pooled(self, x: Variable, axes: Sequence[int]) -> tuple[csr_array, np.ndarray]:
        """The matrix that pools elements along some axes, and the pools with those axes kept."""
        shape = self.shapes[x]
        pools = flat_positions(tuple(1 if a in axes else n for a, n in enumerate(shape)))
        members = np.broadcast_to(pools, shape).ravel()
        return _pooling(members, np.arange(members.size), members.size), pools

    def _look_up(self, node: Apply) -> _LookUp | None:
        """The node as indexing, if it picks, repeats or joins elements."""
        moved = rearranged_inputs(node)
        if not moved or isinstance(node.op, _SAME_ORDER | DimShuffle):
            return None
        rest = node.inputs[len(moved) :]
        varying = [i for i, x in enumerate(rest) if not self._is_constant(x)]
        values = evaluate(rest, self.point)
        if not varying:
            shapes = [self.shapes[x] for x in moved]
            return _LookUp(moved, rearranged_positions(node, shapes, values), [])

        layout = list(node.op.idx_list) if isinstance(node.op, _INDEXING) else []
        if any(i not in layout or rest[i].dtype == "bool" for i in varying):
            raise UnsupportedModelError("they set the length of an array, or where it is written")

        def pick(array: np.ndarray, given: Mapping[int, np.ndarray]) -> np.ndarray:
            zeros = {i: np.zeros_like(values[i]) for i in varying}
            index = [(zeros | dict(given)).get(i, x) for i, x in enumerate(values)]
            return np.asarray(array[subtensor.unflatten_index_variables(index, layout)])

        shape, indices = self.shapes[moved[0]], []
        for i in varying:
            masks = (rest[j] for j in layout[: layout.index(i)] if isinstance(j, int))
            axis = layout.index(i) + sum(x.ndim - 1 for x in masks if x.dtype == "bool")
            own = flat_positions(self.shapes[rest[i]])
            line = own.reshape(-1, *(1,) * (len(shape) - axis - 1))
            numbered = np.broadcast_to(line, (*shape[:axis], own.size, *shape[axis + 1 :]))
            element = pick(numbered, {i: own})
            indices.append((rest[i], element, shape[axis], math.prod(shape[axis + 1 :])))
        return _LookUp(moved, pick(flat_positions(shape), {}), indices)

    def _is_constant(self, x: Variable) -> bool:
        return sources([x]).isdisjoint(self.point)

    def _size(self, x: Variable) -> int:
        return math.prod(self.shapes[x])


def _pooling(pools: np.ndarray, members: np.ndarray, size: int) -> csr_array:
    return incidence_matrix(pools, members, (pools.max(initial=-1) + 1, size))
