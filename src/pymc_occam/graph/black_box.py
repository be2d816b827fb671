"""Graphs with a black box: an operation, such as a wrapped ODE solver, that has no gradient."""

from weakref import WeakKeyDictionary

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.traversal import walk

from pymc_occam.core.differentiable import Composition
from pymc_occam.graph.functions import GraphFunction, pullback_graph
from pymc_occam.graph.numeric.program import evaluate
from pymc_occam.graph.traversal import dependents, flatten, is_affine, substitute

# Kept by function, which the copies of a likelihood share.
_SPLIT = WeakKeyDictionary[GraphFunction, Composition | None]()


def split_at_black_boxes(function: GraphFunction) -> Composition | None:
    """The function as a differentiable one of what its last black boxes give.

    None if that has no curvature to offer, as when a black box gives the log-likelihood itself.
    """
    if function not in _SPLIT:
        _SPLIT[function] = _split(function)
    return _SPLIT[function]


def _split(function: GraphFunction) -> Composition | None:
    (theta, start), expression = function.point, function.expression
    moving = dependents([expression], [theta])
    boxes: list[Variable] = []

    def inputs(x: Variable) -> list[Variable]:
        if x not in moving or x is theta or not getattr(x, "dtype", "").startswith("float"):
            return []
        if _has_gradient(x):
            return x.owner.inputs
        boxes.append(x)
        return []

    list(walk([expression], inputs))
    if not boxes or is_affine(expression, boxes):
        return None
    examples = evaluate(boxes, function.data | {theta: start})
    point = np.concatenate([start, *map(np.ravel, examples)])
    joint = pt.vector("joint", shape=point.shape, dtype=theta.dtype)
    ends = np.cumsum([len(start), *(x.size for x in examples)])
    parts = {
        box: box.type.filter_variable(joint[begin:end].reshape(x.shape).astype(box.dtype))
        for box, x, begin, end in zip(boxes, examples, ends, ends[1:], strict=False)
    }
    [rest] = substitute([expression], parts)
    [rest] = substitute([rest], {theta: joint[: len(start)]})
    outer = GraphFunction(rest, (joint, point), function.data)
    inner = GraphFunction(flatten(boxes), function.point, function.data)
    return Composition(inner, outer) if outer.has_gradient else None


def _has_gradient(variable: Variable) -> bool:
    """Whether the operation that made the variable has one."""
    node = variable.owner
    real = [x for x in node.inputs if getattr(x, "dtype", "").startswith("float")]
    fresh = {x: x.type() for x in real}
    alone = node.clone_with_new_inputs([fresh.get(x, x) for x in node.inputs])
    return pullback_graph(alone.outputs[variable.index], list(fresh.values())) is not None
