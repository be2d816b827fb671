"""Lays a model's parameters out as one vector of coordinates in a box."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_occam.core.space import MOST_FITTED, Grid, NamedVariable, ParameterSpace, element_labels
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.graph.kinks import kinks
from pymc_occam.graph.numeric.program import Program, evaluate
from pymc_occam.graph.traversal import flatten, op_of, sources, strip_views, substitute
from pymc_occam.pymc_model.boxes import Box, read_box
from pymc_occam.pymc_model.grids import frequency_grids, location_grids
from pymc_occam.pymc_model.outcomes import StartingPoint
from pymc_occam.pymc_model.snapshot import FreeVariable, NamedExpression
from pymc_occam.pymc_model.supports import MOST_CHOICES, read_choices

# Fewer can be fitted; a larger model may still have a closed form or a known complexity.
MOST_PARAMETERS = 100_000
# Each breakpoint costs a restart, so more are thinned.
_MOST_BREAKPOINTS = 400


@dataclass(frozen=True)
class Parameter:
    variable: FreeVariable
    box: Box
    span: slice


@dataclass(frozen=True)
class Layout:
    """The vector `theta`, and each variable's value as an expression in it.

    `starts` has a value for every free variable, even one that is no parameter.
    """

    theta: Variable
    parameters: list[Parameter]
    values: dict[Variable, Variable]
    starts: dict[Variable, np.ndarray]

    def bind(self, expressions: Sequence[Variable]) -> list[Variable]:
        """The expressions in terms of `theta`."""
        return substitute(expressions, self.values)


def coordinates_of(parameters: Sequence[Parameter], values: Mapping[str, np.ndarray]) -> np.ndarray:
    """The points at which some parameters have a batch of values, as the PyMC model holds them."""
    variables = [p.variable for p in parameters]
    coordinates = flatten([p.box.coordinates.astype("float64") for p in parameters])
    program = Program({v.value: v.start for v in variables}, [coordinates])
    return program(*(values[v.name].astype(v.value.dtype) for v in variables))[0]


def read_boxes(
    free: list[FreeVariable], needed: Sequence[Variable], starts: dict[Variable, np.ndarray]
) -> dict[FreeVariable, Box]:
    """The boxes of the variables that `needed` depends on, directly or through a bound."""
    used = sources(needed)
    boxes: dict[FreeVariable, Box] = {}
    for variable in reversed(free):
        if variable.value not in used:
            continue
        continuous = variable.is_continuous
        boxes[variable] = read_box(variable, starts) if continuous else _discrete_box(variable)
        used |= sources([boxes[variable].coordinates, *boxes[variable].slack])
    return dict(reversed(boxes.items()))


def lay_out(boxes: dict[FreeVariable, Box], starts: dict[Variable, np.ndarray]) -> Layout:
    size = sum(box.lower.size for box in boxes.values())
    theta = pt.tensor("theta", dtype="float64", shape=(size,))
    values: dict[Variable, Variable] = {}
    parameters, position = [], 0
    for variable, box in boxes.items():
        span = slice(position, position + box.lower.size)
        shape = box.lower.shape
        part = theta[span] if shape else theta[position]
        value = box.value(part.reshape(shape) if len(shape) > 1 else part)
        value = pt.specify_shape(value.astype(variable.value.dtype), variable.start.shape)
        [values[variable.value]] = substitute([value], values)
        parameters.append(Parameter(variable, box, span))
        position = span.stop
    return Layout(theta, parameters, values, starts)


def describe_space(
    layout: Layout,
    terms: Variable,
    reported: list[NamedVariable],
    coords: dict[str, np.ndarray],
    at: StartingPoint,
) -> ParameterSpace:
    """The box, the start within it, and the coordinates that must be enumerated."""
    starts = layout.starts
    boxes = [parameter.box for parameter in layout.parameters]
    lower, upper = (_joined([getattr(box, side) for box in boxes]) for side in ("lower", "upper"))
    start = _joined(evaluate([box.coordinates for box in boxes], starts))
    labels: list[str] = []
    choices: dict[int, np.ndarray] = {}
    breakpoints = {}
    for parameter in layout.parameters:
        variable, span = parameter.variable, parameter.span
        if parameter.box.elementwise:
            labels += element_labels(describe(variable, variable.start.shape), coords)
        else:
            labels += [variable.name] * (span.stop - span.start)
        if not variable.is_continuous:
            choices |= dict(enumerate(read_choices(variable, starts), span.start))
        elif variable.start.size == 1 and parameter.box.coordinates is variable.value:
            steps, only = _between_breaks(variable, terms, at, lower[span.start], upper[span.start])
            if only:
                choices[span.start] = steps
            elif steps.size:
                breakpoints[span.start] = steps[:: 1 + len(steps) // _MOST_BREAKPOINTS]
    start = move_inside(start, lower, upper)
    for index, values in choices.items():
        start[index] = values[np.argmin(np.abs(values - start[index]))]
    space = ParameterSpace(
        lower,
        upper,
        start,
        tuple(labels),
        _with_consistent_dims(reported, coords),
        coords,
        choices,
        breakpoints,
    )
    return replace(space, locations=_grids(layout, terms, space, at))


def check_choices(space: ParameterSpace) -> None:
    """Refuse more combinations of the enumerated coordinates than a fit can try."""
    if math.prod(len(values) for values in space.choices.values()) > MOST_CHOICES:
        raise UnsupportedModelError(
            f"{', '.join(space.labels[i] for i in space.choices)} can take more than "
            f"{MOST_CHOICES:,} combinations of values, too many to try. Narrow their priors."
        )


def describe(variable: FreeVariable | NamedExpression, shape: tuple[int, ...]) -> NamedVariable:
    dims = tuple(dim or f"{variable.name}_dim_{i}" for i, dim in enumerate(variable.dims))
    return NamedVariable(variable.name, dims, shape, derived=isinstance(variable, NamedExpression))


def _with_consistent_dims(
    variables: list[NamedVariable], coords: dict[str, np.ndarray]
) -> tuple[NamedVariable, ...]:
    """PyMC never checks a Deterministic's dims; one of the wrong length gets a name of its own."""
    lengths = {dim: len(labels) for dim, labels in coords.items()}

    def checked(variable: NamedVariable) -> Iterator[str]:
        for axis, (dim, length) in enumerate(zip(variable.dims, variable.shape, strict=True)):
            usable = lengths.setdefault(dim, length) == length and dim not in variable.dims[:axis]
            yield dim if usable else f"{variable.name}_dim_{axis}"

    return tuple(replace(variable, dims=tuple(checked(variable))) for variable in variables)


def move_inside(points: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Replace each coordinate that is not strictly inside the box by one that is."""
    with np.errstate(invalid="ignore"):
        middle = np.select(
            [np.isfinite(lower + upper), np.isfinite(lower), np.isfinite(upper)],
            [(lower + upper) / 2, lower + 1, upper - 1],
        )
    return np.where((points > lower) & (points < upper), points, middle)


def check_size(free: list[FreeVariable], needed: Sequence[Variable]) -> None:
    used = sources(needed)
    sizes = {variable.name: variable.start.size for variable in free if variable.value in used}
    if sum(sizes.values()) > MOST_PARAMETERS:
        largest = max(sizes, key=sizes.__getitem__)
        raise UnsupportedModelError(
            f"The model has {sum(sizes.values()):,} parameters, and the limit is "
            f"{MOST_FITTED:,}. If {largest!r} ({sizes[largest]:,}) holds group effects, "
            "give them a shared prior with a free scale so that they are integrated out."
        )


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *map(np.ravel, parts)])


def _discrete_box(variable: FreeVariable) -> Box:
    infinity = np.full(variable.start.shape, np.inf)
    return Box(-infinity, infinity, lambda x: x, variable.value, elementwise=True)


def _grids(
    layout: Layout, terms: Variable, space: ParameterSpace, at: StartingPoint
) -> dict[int, Grid]:
    def program(expressions: list[Variable]) -> Program:
        return Program({layout.theta: space.start}, layout.bind(expressions), at.data)

    spans = {p.variable.value: p.span for p in layout.parameters}
    own = {
        p.variable.value: p.span for p in layout.parameters if p.box.coordinates is p.variable.value
    }
    grids = location_grids(terms, own, space, at) | frequency_grids(
        terms, spans, space, at, program
    )
    for p in (p for p in layout.parameters if p.box.holes):
        grids[p.span.start] = _around_holes(grids.get(p.span.start, Grid(np.zeros(0))), p.box)
    return {index: grid for index, grid in grids.items() if index not in space.breakpoints}


def _around_holes(grid: Grid, box: Box) -> Grid:
    """No ascent crosses a hole, so the grid gets points at the ends and middle of every piece."""
    edges = np.concatenate([box.lower.ravel(), np.ravel(box.holes), box.upper.ravel()])
    pieces = np.clip(
        edges, *edges[np.isfinite(edges)][[0, -1]] + np.ptp(box.holes) * np.array([-1, 1])
    )
    low, high = pieces.reshape(-1, 2).T[..., None]
    values = np.union1d(grid.values, low + (high - low) * [1e-3, 0.5, 1 - 1e-3])
    return replace(grid, values=values[np.searchsorted(edges, values) % 2 == 1])


def _between_breaks(
    variable: FreeVariable, terms: Variable, at: StartingPoint, lower: float, upper: float
) -> tuple[np.ndarray, bool]:
    """One value in each gap between the constants with which a change point or a knot is compared.

    Also whether comparisons with them are all that the variable enters.
    """
    thresholds, comparisons = [], []
    for kink in kinks(terms, at.starts.keys()):
        operands = kink.owner.inputs
        pairs = [x.owner.inputs for x in operands if isinstance(op_of(x), ps.Sub)]
        # A residual's absolute value has a corner at each datum, but only one maximum.
        pairs = [pair for pair in pairs if sources(pair).isdisjoint(at.data)]
        for pair in [*pairs, operands] if len(operands) == 2 else pairs:
            for own, other in (pair, pair[::-1]):
                if strip_views(own) is variable.value and at.is_fixed(other):
                    thresholds.append(at(other))
                    comparisons += [kink] if kink.dtype == "bool" else []
    values = np.unique(_joined(thresholds))
    values = values[(values > lower) & (values < upper)]
    if len(values) < 2:
        return np.zeros(0), False
    first = lower if lower > -np.inf else values[0] - 1
    edges = np.concatenate([[first], values, [upper if upper < np.inf else values[-1] + 1]])
    rest = substitute([terms], {comparison: comparison.type() for comparison in comparisons})
    return (edges[1:] + edges[:-1]) / 2, variable.value not in sources(rest)
