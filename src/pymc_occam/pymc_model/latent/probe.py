"""Watches a model's expressions while its variables move about a point in general position.

Spellings are endless, so what a variable does is judged by values and not by the shape of a graph.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort

from pymc_occam.core.incidence import SHARED, narrow_owners
from pymc_occam.core.space import ParameterSpace
from pymc_occam.core.sparse import flat_positions
from pymc_occam.families import family_of, parameters_of
from pymc_occam.families.composite import core_distribution
from pymc_occam.families.series import innovations_of
from pymc_occam.graph.numeric.program import Program
from pymc_occam.graph.traversal import dependents, sources
from pymc_occam.pymc_model.outcomes import StartingPoint
from pymc_occam.pymc_model.parameters import move_inside
from pymc_occam.pymc_model.snapshot import FreeVariable
from pymc_occam.pymc_model.supports import read_support

# So many values are a population or a series. Fewer may be the conditions of an experiment.
MANY = 10
# The most values that one group is taken to have, as its intercept and slopes.
_MOST_IN_A_GROUP = 20
# A coefficient this near its start does not saturate a link, even on a covariate such as a year.
NEAR = 0.003


@dataclass(frozen=True, eq=False)
class Bounds:
    """The bounds on a variable's elements, and whether a simplex or an order ties them together."""

    lower: np.ndarray
    upper: np.ndarray
    tied: bool

    @property
    def signed(self) -> bool:
        return bool((self.lower < 0).any())

    @property
    def probability(self) -> bool:
        return not self.signed and bool((self.upper <= 1).all())


class Graph:
    """The expressions through which the free variables reach the data."""

    def __init__(self, free: list[FreeVariable], outputs: list[Variable], at: StartingPoint):
        self.free, self.outputs, self.at = free, outputs, at
        self._bounds: dict[FreeVariable, Bounds] = {}

    def variables_in(self, expressions: Sequence[Variable]) -> list[FreeVariable]:
        found = sources(expressions)
        return [variable for variable in self.free if variable.value in found]

    def downstream(self, variable: FreeVariable) -> list[Variable]:
        """The arrays whose values depend on the variable, each after its inputs."""
        moved = dependents(self.outputs, [variable.value])
        return [x for x in self._arrays if x in moved]

    @cached_property
    def _arrays(self) -> list[Variable]:
        used = sources(self.outputs)
        outputs = (x for node in toposort(self.outputs) for x in node.outputs)
        return [x for x in outputs if x in used and isinstance(x.type, pt.TensorType)]

    def bounds_of(self, variable: FreeVariable) -> Bounds:
        if variable not in self._bounds:
            support, shape = read_support(variable, self.at.starts), variable.start.shape
            lower, upper = (
                np.broadcast_to(self.at(x), shape).ravel() for x in (support.lower, support.upper)
            )
            tied = any(getattr(step, "name", "") != "zerosum" for step in support.joint)
            self._bounds[variable] = Bounds(lower, upper, tied)
        return self._bounds[variable]

    def generic(self, variable: FreeVariable, spread: float, seed: int = 0) -> np.ndarray:
        """A value with nothing special about it, flattened."""
        allowed = self.bounds_of(variable)
        start = move_inside(variable.start.ravel().astype(float), allowed.lower, allowed.upper)
        rng = np.random.default_rng([seed, self.free.index(variable)])
        space = ParameterSpace(allowed.lower, allowed.upper, start, ())
        return space.generic_points(0.0 if allowed.tied else spread, rng)[0]

    def room(self, variable: FreeVariable, value: np.ndarray) -> np.ndarray:
        """How far each element may move, of which any step is a small share."""
        allowed = self.bounds_of(variable)
        return np.minimum(np.minimum(value - allowed.lower, allowed.upper - value), 1 + abs(value))

    def is_standard(self, variable: FreeVariable) -> bool:
        """Whether a constant prior is symmetric about zero with a scale of one."""
        found = location_and_scale(variable)
        return bool(found) and not self.at(found[0]).any() and bool(np.all(self.at(found[1]) == 1))


class Probe:
    """Some arrays as a function of the variables in them. All values are flattened.

    The arrays in `held` keep their values while the variables move.
    """

    def __init__(self, graph: Graph, arrays: Sequence[Variable], held: Sequence[Variable] = ()):
        self.graph = graph
        variables = graph.variables_in([*arrays, *held])
        self.point = {v: graph.generic(v, NEAR) for v in variables if v.is_continuous}
        inputs = {v.value: x.reshape(v.start.shape) for v, x in self.point.items()}
        fixed = {v.value: v.start for v in variables if v not in self.point} | graph.at.data
        if held:
            values = Program({}, held, inputs | fixed)()
            fixed |= {array: x[0] for array, x in zip(held, values, strict=True)}
        self._program = Program(inputs, arrays, fixed)

    def __call__(self, changes: Mapping[FreeVariable, np.ndarray]) -> list[np.ndarray]:
        # One point at a time: within a batch, equal inputs may be rounded differently.
        point = [changes.get(v, x).reshape(1, *v.start.shape) for v, x in self.point.items()]
        return [x.ravel().astype(float, copy=False) for x in self._program(*point)]

    def moved_by(self, variable: FreeVariable, elements: np.ndarray | int) -> list[np.ndarray]:
        """For each array, a mask of the entries that depend on these elements of the variable."""
        value = self.point[variable].copy()
        shares = np.random.default_rng(0).uniform(0.05, 0.1, len(value))
        value[elements] += (shares * self.graph.room(variable, value))[elements]
        if family_of(core_distribution(variable.dist)).simplex:
            rows = value.reshape(-1, variable.start.shape[-1])
            touched = (value != self.point[variable]).reshape(rows.shape).any(axis=1)
            rows[touched] /= rows[touched].sum(axis=1, keepdims=True)
        return [abs(x - y) > 0 for x, y in zip(self({variable: value}), self._base, strict=True)]

    @cached_property
    def _base(self) -> list[np.ndarray]:
        return self({})

    def labels(self, variable: FreeVariable, groups: np.ndarray) -> list[np.ndarray | None]:
        """For each array, the group of elements on which each entry depends, or -1 for none.

        It is None if some entry depends on several groups, as a regression's mean does.
        """

        def moves(chosen: np.ndarray) -> np.ndarray:
            return np.concatenate(self.moved_by(variable, groups[chosen].ravel()))

        ends = np.cumsum([len(x) for x in self._base[:-1]], dtype=int)
        for owners in narrow_owners(moves, np.arange(len(groups))):
            found = [None if SHARED in x else x for x in np.split(owners, ends)]
            if all(labels is None for labels in found):
                break
        return found

    def by_group(self, variable: FreeVariable) -> tuple[np.ndarray, list[np.ndarray]] | None:
        """The finest groups of elements for which all the arrays have `labels`, and those."""
        for groups in groupings(variable) if variable in self.point else ():
            found = [labels for labels in self.labels(variable, groups) if labels is not None]
            if len(found) == len(self._base):
                return groups, found
        return None


def groupings(variable: FreeVariable) -> Iterator[np.ndarray]:
    """Flat positions, a row for each group: of single elements, and then along each axis."""
    positions = flat_positions(variable.start.shape)
    yield positions.reshape(-1, 1)
    shape: tuple[int, ...] = variable.start.shape
    for length, axis in sorted(((n, i) for i, n in enumerate(shape)), reverse=True):
        if length > 1 and 1 < positions.size // length <= _MOST_IN_A_GROUP:
            yield np.moveaxis(positions, axis, 0).reshape(length, -1)


def location_and_scale(variable: FreeVariable) -> list[Variable]:
    """Those of a symmetric prior, or of a random walk's steps; empty for any other prior."""
    dist = innovations_of(core_distribution(variable.dist))
    read = family_of(dist).location_scale
    return [pt.as_tensor(x) for x in read(*parameters_of(dist))] if read else []


def proportional(x: np.ndarray, y: np.ndarray, ratio: float) -> bool:
    """Whether `x` is `ratio` times `y`, to rounding error, wherever both are finite."""
    usable = np.isfinite(x + y)
    x, y = x[usable], ratio * y[usable]
    return bool(y.any()) and np.allclose(x, y, rtol=1e-7, atol=1e-12 * abs(y).max())
