"""Reads a model of one outcome as a regression: row by row, or as a Normal linear model."""

import logging
from functools import cache, cached_property, reduce

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Variable
from pytensor.graph.traversal import apply_ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import Elemwise

from pymc_occam.core.regression import NormalRegression, ScaleCoordinate
from pymc_occam.core.structure import LinearPredictor
from pymc_occam.families import family_of, parameters_of
from pymc_occam.graph.constraints import literals
from pymc_occam.graph.elements import Elements
from pymc_occam.graph.functions import INCOMPLETE_INTEGRALS, stabilised
from pymc_occam.graph.linear import read_affine, read_linear
from pymc_occam.graph.numeric.program import Program
from pymc_occam.graph.traversal import affine_variables, all_ops, dependents, sources, substitute
from pymc_occam.pymc_model.likelihood import GraphLikelihood

# Past so many predictors, their second derivatives cost more than the general maximiser.
_MOST_PREDICTORS = 6

_log = logging.getLogger(__name__)


def normal_regression(likelihood: GraphLikelihood) -> NormalRegression | None:
    """None unless the coefficients can be anything, and so can any common scale."""
    [part, *others], space = likelihood.scored, likelihood.space
    if others or part.dist is None or likelihood.declared_slack:
        return None
    family, outcome = family_of(part.dist), part.outcome
    form, shape = family.closed_form, outcome.observed.shape
    if family.step_normal:
        arguments, shape = family.step_normal(part.dist, part.value), (*shape[:-1], -1)
    elif form and form.statistic == "normal" and part.value not in sources([part.dist]):
        arguments = tuple(parameters_of(part.dist))
    else:
        return None
    bound = likelihood.layout.bind([x.astype("float64") for x in arguments])
    if family.step_normal:
        bound = substitute(bound, {part.value: pt.constant(outcome.observed)})
    rows = np.ones(len(outcome.term_keys), dtype=bool).reshape(shape)
    mean, scale = (read_linear(x, likelihood.point, rows) for x in bound)
    if mean is None or scale is None or mean.link != "identity":
        return None
    moving, unbounded = mean.matrix.any(axis=0), np.isinf([space.lower, space.upper])
    scales = _scales(scale, space.lower, space.upper)
    if scales is None or scale.matrix[:, moving].any() or not unbounded[:, moving].all():
        return None
    counted, logarithmic = likelihood.observed.counts > 0, bool(form and form.logarithmic)
    factor = None
    for i in np.flatnonzero(scale.matrix.any(axis=0)):
        power = {"identity": 1.0, "reciprocal": -1.0, "exp": scale.matrix[0, i]}[scale.link]
        factor = ScaleCoordinate(int(i), power, scale.link == "exp")
    design, own = mean.matrix[:, moving], np.flatnonzero(moving)
    return NormalRegression(design, mean.offset, scales, counted, own, factor, logarithmic)


def _scales(scale: LinearPredictor, lower: np.ndarray, upper: np.ndarray) -> np.ndarray | None:
    """The scales but for a factor, if they are fixed or that factor can be any positive number."""
    moving = np.flatnonzero(scale.matrix.any(axis=0))
    if len(moving) != 1:
        return None if moving.size else scale.linked(scale.offset)
    slopes, ends = scale.matrix[:, moving[0]], (lower[moving[0]], upper[moving[0]])
    if scale.link == "exp":
        return scale.linked(scale.offset) if not np.ptp(slopes) and np.isinf(ends).all() else None
    whole = ends[0] <= 0 and ends[1] == np.inf and (slopes > 0).all() and not scale.offset.any()
    return scale.linked(slopes) if whole else None


class _NotByRowError(Exception):
    """Some operation mixes the elements of arrays that move."""


class GraphRows:
    """Implements `RowModel`, by following each term's own element down the graph."""

    def __init__(self, likelihood: GraphLikelihood) -> None:
        [part], (theta, start) = likelihood.scored, likelihood.point
        outcome, expression = part.outcome, likelihood.terms.expression
        graph = Elements([expression], likelihood.point, {}, likelihood.data)
        with_data = dependents(graph.outputs, [part.value])
        affine = affine_variables(graph.outputs, [theta]) - with_data
        numbers = np.arange(outcome.observed.size)[None]
        own = outcome.by_entry(numbers)[0, outcome.term_keys // 2].astype(int)
        self.values, value = outcome.observed.ravel()[own], pt.scalar(dtype=part.value.dtype)
        self.designs: list[np.ndarray] = []
        self.coordinates: list[np.ndarray] = []
        self.constants: list[np.ndarray] = []
        predictors: dict[bytes, Variable] = {}
        holders: list[Variable] = []

        def constant(column: np.ndarray, dtype: str) -> Variable:
            if (column == column[0]).all():
                return pt.constant(column[0], dtype=dtype)
            self.constants.append(column)
            holders.append(pt.scalar(dtype=dtype))
            return holders[-1]

        def predictor(x: Variable, index: np.ndarray) -> Variable:
            if (form := read_affine(x, likelihood.point, index, np.arange(len(start)))) is None:
                raise _NotByRowError
            if (key := form.matrix.tobytes()) not in predictors:
                predictors[key] = pt.scalar(dtype="float64")
                self.coordinates.append(np.flatnonzero(form.matrix.any(axis=0)))
                self.designs.append(form.matrix[:, self.coordinates[-1]])
            return predictors[key] + constant(form.offset, "float64")

        def spread(x: Variable, over: Variable, index: np.ndarray) -> Variable:
            return take(x, graph.spread(x, over).ravel()[index].tobytes())

        @cache
        def take(x: Variable, positions: bytes) -> Variable:
            index, node = np.frombuffer(positions, dtype=int), x.owner
            if x not in graph.varying:
                return constant(np.ravel(graph.values[x])[index], x.dtype)
            if x is part.value:
                earlier = outcome.observed.ravel()[index]
                return value if np.array_equal(index, own) else constant(earlier, x.dtype)
            if x in affine:
                return predictor(x, index)
            if isinstance(node.op, CheckAndRaise):
                tests = [y for test in node.inputs[1:] for y in literals(test, True, graph.varying)]
                met = (pt.eq(spread(y, x, index), int(holds)) for y, holds in tests)
                valid = reduce(pt.and_, met, pt.constant(True))
                return pt.switch(valid, take(node.inputs[0], positions), -np.inf)
            if (origins := graph.origins(node)) and len(origins[0]) == 1:
                return take(origins[0][0], origins[1].ravel()[index].tobytes()).astype(x.dtype)
            if not isinstance(node.op, Elemwise) or len(node.outputs) > 1:
                raise _NotByRowError
            return node.op(*(spread(y, x, index) for y in node.inputs))

        term = stabilised(take(graph.outputs[0], np.arange(len(own)).tobytes()))
        if len(predictors) > _MOST_PREDICTORS or any(
            isinstance(op, INCOMPLETE_INTEGRALS) for op in all_ops([term])
        ):
            raise _NotByRowError
        wrt = list(predictors.values())
        slopes = pt.grad(term, wrt, disconnected_inputs="ignore")
        bends = [
            pt.grad(x, wrt[: i + 1], disconnected_inputs="ignore") for i, x in enumerate(slopes)
        ]
        self._outputs = [term, *slopes, *(x for row in bends for x in row)]
        self.operations = len(list(apply_ancestors(self._outputs)))
        columns = [*(x[0] @ start[i] for x, i in zip(self.designs, self.coordinates, strict=True))]
        examples = [*columns, self.values[0], *(x[0] for x in self.constants)]
        self._inputs = dict(zip([*wrt, value, *holders], examples, strict=True))

    def logs(self, *inputs: np.ndarray) -> np.ndarray:
        return _run(self._programs[0], inputs)[0]

    def derivatives(
        self, *inputs: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray], list[list[np.ndarray]]]:
        logs, *rest = _run(self._programs[1], inputs)
        if not np.isfinite(np.sum(rest, axis=0)[np.isfinite(logs)]).all():
            logs, *rest = _run(self._programs[1], inputs, careful=True)
        count, bends = len(self.designs), iter(rest[len(self.designs) :])
        return logs, rest[:count], [[next(bends) for _ in range(i + 1)] for i in range(count)]

    @cached_property
    def _programs(self) -> tuple[Program, Program]:
        return Program(self._inputs, self._outputs[:1]), Program(self._inputs, self._outputs)

    def __getstate__(self) -> dict[str, object]:
        return {name: x for name, x in vars(self).items() if name != "_programs"}


def row_model(likelihood: GraphLikelihood) -> GraphRows | None:
    """None unless the terms are smooth, each in a few linear predictors, with no constraint."""
    limits = likelihood.constraints
    plain = len(likelihood.scored) == 1 and likelihood.scored[0].outcome.trials is None
    if not (plain and likelihood.hints.smooth) or (limits and (limits.edges or limits.declared)):
        return None
    try:
        return GraphRows(likelihood)
    except (
        _NotByRowError,
        NotImplementedError,
        NullTypeGradError,
        ValueError,
        RecursionError,
    ) as error:
        _log.debug("The terms are not read row by row: %r", error)
        return None


def _run(
    program: Program, inputs: tuple[np.ndarray, ...], careful: bool = False
) -> list[np.ndarray]:
    """The program of scalars, over arrays of one shape."""
    shape, outputs = inputs[0].shape, program(*(x.ravel() for x in inputs), careful=careful)
    return [np.broadcast_to(x, inputs[0].size).reshape(shape) for x in outputs]
