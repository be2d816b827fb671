"""Graphs as batched, differentiable functions of the coordinates and the data."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import chain

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply, FunctionGraph, Variable, node_rewriter, rewrite_graph
from pytensor.graph.rewriting.basic import in2out
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarOp
from pytensor.scalar import math as special
from pytensor.scan.op import Scan
from pytensor.tensor import basic
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_occam.core.observed import Data
from pymc_occam.graph.numeric.elementwise import batch_length
from pymc_occam.graph.numeric.program import Program, each_or_nan
from pymc_occam.graph.numeric.reference import EvaluationError, Reference, failure
from pymc_occam.graph.operations import SHAPES, VIEWS, core_op, is_black_box
from pymc_occam.graph.traversal import all_ops, dependents, has_loop

INCOMPLETE_INTEGRALS = special.GammaInc | special.GammaIncC | special.BetaInc
# The step of a central difference in a shape, as a share of the scale on which the shape acts.
_SHAPE_STEP = 1e-5
# PyTensor's own code takes some constants in single precision.
_AGREE = 1e-4
# A loop's elements take so many times the usual time. A black box is taken to be as slow as a small
# ODE solver, in elements: timing it would make a fit depend on the machine.
_LOOP_COST, _BLACK_BOX_WORK = 10.0, 20_000
_WELL_TESTED = (
    ScalarOp | CAReduce | DimShuffle | Dot | Cholesky | SolveTriangular | CheckAndRaise | SHAPES
    | VIEWS | Reshape | Subtensor | AdvancedSubtensor | basic.Alloc | basic.Join | basic.MakeVector
    | basic.ScalarFromTensor | basic.ExtractDiag
)  # fmt: skip

_log = logging.getLogger(__name__)


def stabilised(expression: Variable) -> Variable:
    """The expression with PyTensor's rewrites against overflow and cancellation."""
    graph = FunctionGraph(outputs=[expression], clone=True, copy_inputs=False)
    _rewrite(graph, partial(rewrite_graph, include=("canonicalize", "stabilize")))
    return graph.outputs[0]


def _rewrite(graph: FunctionGraph, rewrite: Callable[[FunctionGraph], object]) -> None:
    """Apply a rewrite in place, to the graph and to the bodies of its loops."""
    rewrite(graph)
    for node in [node for node in graph.apply_nodes if isinstance(node.op, Scan)]:
        _rewrite(body := node.op.fgraph.unfreeze(), rewrite)
        loop = Scan(
            body.inputs, body.outputs, node.op.info, truncate_gradient=node.op.truncate_gradient
        )
        graph.replace_all(zip(node.outputs, loop.make_node(*node.inputs).outputs, strict=True))


def pullback_graph(stable: Variable, inputs: list[Variable]) -> list[Variable] | None:
    """The weights' placeholder, the expression, and its pullback to each input; None if none."""
    graph = FunctionGraph(outputs=[stable], clone=True, copy_inputs=False)
    _rewrite(graph, in2out(_difference_in_shapes, ignore_newtrees=True).rewrite)
    [values] = graph.outputs
    weights = values.type("weights")
    try:
        slopes = pt.grad(None, inputs, known_grads={values: weights}, disconnected_inputs="ignore")
    except Exception as error:  # Operations have no one way to say that they have none.
        _log.info("The graph has no gradient, so differences are taken: %s", error)
        return None
    return [weights, values, *slopes]


def prepare(
    inputs: dict[Variable, np.ndarray],
    outputs: Sequence[Variable],
    fixed: dict[Variable, np.ndarray],
    cotangent: Variable | None,
    backend: str | None,
) -> "Program | _Compiled":
    """A `Program`, or a compiled function that is called in the same way."""
    if backend in (None, "python"):
        return Program(inputs, outputs, fixed, cotangent, traced=backend is None)
    return _Compiled(inputs, outputs, fixed, backend)


class GraphFunction:
    """A vector expression in `theta` and the data. Each form of it is prepared on first use.

    Parameters
    ----------
    point, data
        The inputs, with examples. The data's examples are the observed values.
    backend
        A PyTensor backend to compile with. By default NumPy runs the graph. With "python" each
        operation runs its own code.
    """

    def __init__(
        self,
        expression: Variable,
        point: tuple[Variable, np.ndarray],
        data: dict[Variable, np.ndarray],
        backend: str | None = None,
    ) -> None:
        self.expression, self.point, self.data = expression, point, data
        self.backend = backend
        self._programs: dict[tuple[bool, bool], Program | _Compiled] = {}

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        [values] = self._program(False, data is not None)(_distinct(theta), *(data or ()))
        return _for_each(values, theta, *(data or ()))

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        program = self._program(True, data is not None)
        arguments = (_distinct(theta), *(data or ()), weights)
        values, gradient = program(*arguments)
        if not np.isfinite(gradient).all():
            doubtful = ~np.isfinite(gradient).all(axis=1) & np.isfinite(values).any(axis=1)
            if doubtful.any() and isinstance(program, Program):
                gradient = program(*arguments, careful=True)[1]
        return _for_each(values, theta, *arguments), _for_each(gradient, theta, *arguments)

    def verify(self, point: np.ndarray) -> None:
        """Compare with the operations' own code at a point, and use that if the kernels differ.

        This is skipped for a graph of only the commonest operations, which tests cover; and for a
        loop, which their own code would take longer to run once than the kernels do to fit.
        """
        ops = (op for op in all_ops([self.stable]) if not isinstance(op, OpFromGraph))
        usual = all(isinstance(getattr(op, "core_op", op), _WELL_TESTED) for op in ops)
        if self.backend or usual or has_loop(self.stable):
            return
        [found] = self(point[None])
        try:
            with np.errstate(all="ignore"):
                [expected] = Reference([self.stable])(self.data | {self.point[0]: point})
        except EvaluationError as error:
            _log.debug("The kernels cannot be checked at this point: %s", error)
            return
        found, expected = (np.where(np.isnan(x), -np.inf, x) for x in (found, expected))
        if expected.shape != found.shape or not np.allclose(found, expected, _AGREE, _AGREE):
            _log.warning("The batched kernels disagree with PyTensor, whose slower code is used.")
            self.backend, self._programs = "python", {}

    @property
    def has_gradient(self) -> bool:
        return self.gradient is not None

    @cached_property
    def width(self) -> int:
        """The size of the largest array that one evaluation makes."""
        size = self(self.point[1][None]).shape[1]
        return max(size, self._program(False, False).width, len(self.point[1]))

    @cached_property
    def has_black_box(self) -> bool:
        moving = dependents([self.expression], [self.point[0]])
        nodes = {x.owner for x in moving if x.owner}
        inner = (all_ops(getattr(node.op, "inner_outputs", [])) for node in nodes)
        return any(map(is_black_box, chain(map(core_op, nodes), *inner)))

    @property
    def cost(self) -> float:
        """About how many times longer an evaluation takes than is usual for its width."""
        if self.has_black_box:
            return max(_BLACK_BOX_WORK / self.width, _LOOP_COST)
        return _LOOP_COST if has_loop(self.stable) else 1.0

    @cached_property
    def stable(self) -> Variable:
        return stabilised(self.expression)

    @cached_property
    def gradient(self) -> list[Variable] | None:
        return pullback_graph(self.stable, [self.point[0]])

    def _program(self, with_gradient: bool, new_data: bool) -> "Program | _Compiled":
        if (with_gradient, new_data) not in self._programs:
            inputs = dict([self.point]) | (self.data if new_data else {})
            outputs, weights = [self.stable], None
            if with_gradient:
                assert self.gradient is not None
                weights, *outputs = self.gradient
                inputs[weights] = np.ones(self(self.point[1][None]).shape[1])
            fixed = {} if new_data else self.data
            program = prepare(inputs, outputs, fixed, weights, self.backend)
            self._programs[with_gradient, new_data] = program
        return self._programs[with_gradient, new_data]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_programs": {}}


class _Compiled:
    """A function that PyTensor has compiled, called once for each member of a batch."""

    width = 1

    def __init__(
        self,
        inputs: dict[Variable, np.ndarray],
        outputs: Sequence[Variable],
        fixed: dict[Variable, np.ndarray],
        backend: str,
    ) -> None:
        _log.info("Compiling a graph with %s.", backend)
        self._fixed = list(fixed.values())
        self._dtypes = [variable.dtype for variable in inputs]
        try:
            self._function: Callable[..., list[np.ndarray]] = pm.compile(
                [*inputs, *fixed], outputs, mode=backend.upper(), on_unused_input="ignore"
            )
            with np.errstate(all="ignore"):
                self._shapes = [y.shape[1:] for y in self._member(*inputs.values())]
        except Exception as error:
            raise failure(f"the {backend} backend", error) from error

    def __call__(self, *arguments: np.ndarray) -> list[np.ndarray]:
        return each_or_nan(self._member, arguments, self._shapes)

    def _member(self, *member: np.ndarray) -> list[np.ndarray]:
        typed = map(np.asarray, member, self._dtypes)
        return [np.array(y)[None] for y in self._function(*typed, *self._fixed)]


def _distinct(theta: np.ndarray) -> np.ndarray:
    """A batch of one, if the points are views of the same."""
    return theta if theta.strides[0] else theta[:1]


def _for_each(result: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
    length = batch_length(*arguments)
    return result if len(result) == length else np.broadcast_to(result, (length, result.shape[1]))


@node_rewriter([Elemwise])
def _difference_in_shapes(_: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Differentiate incomplete gamma and beta functions in their shapes by central differences.

    PyTensor's series for those derivatives are scalar loops, far too slow unless compiled.
    """
    if not isinstance(node.op.scalar_op, INCOMPLETE_INTEGRALS):
        return None
    *shapes, x = node.inputs
    # The slope at the open end of an interval is 0, but its formula gives NaN there.
    x = pt.switch(pt.isinf(x), np.sqrt(np.finfo(float).max), x)
    held = [disconnected_grad(shape) for shape in shapes]
    result = node.op(*held, x)
    for i, shape in enumerate(shapes):
        step = _SHAPE_STEP * pt.minimum(held[i], pt.sqrt(held[i]))
        ahead, behind = (node.op(*held[:i], held[i] + s, *held[i + 1 :], x) for s in (step, -step))
        # The slope of the logarithm stays accurate far out in a tail.
        slope = pt.switch(
            (ahead > 0) & (behind > 0), node.op(*held, x) * pt.log(ahead / behind), 0.0
        )
        result += (shape - held[i]) * disconnected_grad(slope / (2 * step))
    return [result.astype(node.outputs[0].dtype)]
