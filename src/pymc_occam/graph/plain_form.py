"""Rewrites the part of a graph that some integer inputs reach into operations that act locally."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Choose, MakeVector, ScalarFromTensor
from pytensor.tensor.extra_ops import Repeat
from pytensor.tensor.math import All
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax
from pytensor.typed_list.basic import MakeList

from pymc_occam.graph.internals import CheckParameterValue
from pymc_occam.graph.numeric.program import evaluate
from pymc_occam.graph.operations import SHAPES, WRITES
from pymc_occam.graph.traversal import dependents, op_of, sources, substitute

type Point = Mapping[Variable, np.ndarray]

# These composite operations are stable only as a whole.
_KEPT_WHOLE = LogSumExp | LogAddExp | Softmax | LogSoftmax


def in_plain_operations(
    outputs: Sequence[Variable], inputs: Collection[Variable], point: Point
) -> list[Variable]:
    """With composite operations written out, and with constants for shapes."""
    reached = dependents(outputs, inputs)
    for node in toposort(outputs):
        if node.outputs[0] in reached and (plain := _respelt(node, point)):
            outputs = substitute(outputs, dict(zip(node.outputs, plain, strict=True)))
            return in_plain_operations(outputs, inputs, point)
    shapes = [x for x in ancestors(outputs) if isinstance(op_of(x), SHAPES)]
    found = zip(shapes, evaluate(shapes, point), strict=True)
    return substitute(outputs, {x: pt.constant(value, dtype=x.dtype) for x, value in found})


def _respelt(node: Apply, point: Point) -> list[Variable] | None:
    op, (x, *rest) = node.op, node.inputs
    if isinstance(op, OpFromGraph) and not isinstance(op, _KEPT_WHOLE):
        return op.fgraph.bind(node.inputs)
    if isinstance(op, Choose) and op.mode == "raise":
        [choices] = rest
        if isinstance(op_of(choices), MakeList):
            choices = pt.stack(pt.broadcast_arrays(*choices.owner.inputs))
        ndim = max(choices.ndim, x.ndim + 1)
        choices = pt.expand_dims(choices, tuple(range(1, 1 + ndim - choices.ndim)))
        return [pt.take_along_axis(choices, pt.atleast_Nd(x, n=ndim), axis=0)[0]]
    if isinstance(op, Repeat) and sources(rest).isdisjoint(point):
        [times] = evaluate(rest, point)
        return [pt.take(x, np.repeat(np.arange(len(times)), times), axis=op.axis)]
    if isinstance(op, WRITES) and not op.set_instead_of_inc:
        y, *indices = rest
        [hits] = evaluate([op(pt.zeros_like(x), pt.ones_like(y), *indices)], point)
        if hits.max(initial=0) <= 1 and sources(indices).isdisjoint(point):
            write = type(op)(op.idx_list, set_instead_of_inc=True)
            return [x + write(pt.zeros_like(x), y, *indices)]
    return None


def with_local_checks(
    outputs: Sequence[Variable], inputs: Collection[Variable], parameters: Point
) -> tuple[list[Variable], list[Variable]]:
    """The outputs, and arrays of conditions that must hold at every value of the inputs.

    PyMC's check of a distribution's arguments fails for the whole array. Where the inputs break it
    at these `parameters`, as with a negative number of trials, only that element gets -inf. A
    failure elsewhere is the parameters' own, and is left to the conditions.
    """
    held, outputs = {x: pt.constant(v.astype(x.dtype)) for x, v in parameters.items()}, [*outputs]
    count = len(outputs)
    while True:
        reached = dependents(outputs, inputs)
        checks = (n for n in toposort(outputs) if isinstance(n.op, CheckAndRaise))
        if (
            node := next((n for n in checks if not reached.isdisjoint(n.inputs[1:])), None)
        ) is None:
            return outputs[:count], outputs[count:]
        value, tests = node.inputs[0], [x for test in node.inputs[1:] for x in _parts(test)]
        if others := [test.all() for test in tests if test not in reached]:
            value = node.op(value, *others)
        for test in (x for x in tests if x in reached and isinstance(node.op, CheckParameterValue)):
            value = pt.switch(test.all(axis=tuple(range(value.ndim, test.ndim))), value, -np.inf)
            if not sources([test]).isdisjoint(held):
                outputs.append(test | ~substitute([test], held)[0])
        outputs = substitute(outputs, {node.outputs[0]: value})


def _parts(test: Variable) -> list[Variable]:
    """The arrays of conditions that must all hold for a scalar test to."""
    joins = All | MakeVector | ScalarFromTensor | ps.AND | ps.Cast
    if isinstance(op_of(test), joins):
        return [part for x in test.owner.inputs for part in _parts(x)]
    return [test]
