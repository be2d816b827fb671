"""The sparse Jacobians of arrays that are affine in a vector `z`, read from their graph.

A cumulative sum or a recurrence would make them dense. There the variables are changed, from the
innovations to the series itself, so that the prior's precision is banded and the rest stays sparse.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import subtensor
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot, Sum

from pymc_occam.core.sparse import ParametricMatrix, flat_positions, ranks_within
from pymc_occam.graph.elements import Elements, Origins
from pymc_occam.graph.operations import WRITES, core_op, is_linear, rearranged_inputs, value_inputs
from pymc_occam.graph.recurrence import Recurrence
from pymc_occam.graph.traversal import flatten, interpret, sources

# Each part of a matrix takes 32 bytes, and a few copies are alive at once.
_MOST_PARTS = 12_000_000
# So many responses are those of a dense series of 1,000 steps, whose fit takes half a minute.
_MOST_RESPONSES = 2_000_000


class TooDenseError(Exception):
    """A Jacobian would not fit in memory."""


class Coefficients:
    """Numbers the elements of arrays that move with the parameters, and their products."""

    def __init__(self) -> None:
        self._arrays, self._starts = [pt.constant(np.ones(1))], [0, 1]
        self._known: dict[Variable, np.ndarray] = {}

    def of(self, array: Variable, shape: tuple[int, ...]) -> np.ndarray:
        if array not in self._known:
            start = self._starts[-1]
            self._arrays.append(array.astype("float64").ravel())
            self._starts.append(start + int(np.prod(shape)))
            self._known[array] = start + flat_positions(shape)
        return self._known[array]

    def product(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return self._combined(pt.mul, left, right, (left > 0) & (right > 0), left + right)

    def ratio(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return self._combined(pt.true_div, left, right, left != right, np.zeros_like(left))

    def graph(self, numbers: np.ndarray) -> Variable:
        """The vector of some coefficients."""
        starts = np.array(self._starts)
        owner = np.searchsorted(starts, numbers, side="right") - 1
        lengths = np.diff(starts) * (np.bincount(owner, minlength=len(self._arrays)) > 0)
        joined = flatten([self._arrays[i] for i in np.flatnonzero(lengths)])
        places = numbers - starts[owner] + (np.cumsum(lengths) - lengths)[owner]
        return joined if np.array_equal(places, np.arange(lengths.sum())) else joined[places]

    def _combined(
        self, op: pt.Op, left: np.ndarray, right: np.ndarray, new: np.ndarray, result: np.ndarray
    ) -> np.ndarray:
        if new.any():
            count = self._starts[-1]
            pairs, inverse = np.unique(left[new] * count + right[new], return_inverse=True)
            array = op(self.graph(pairs // count), self.graph(pairs % count))
            result[new] = self.of(array, pairs.shape)[inverse]
        return result


class Jacobians:
    """Reads the graph of `elements`, whose `theta` is the vector `z`.

    Parameters
    ----------
    moving
        The variables that depend on the parameters or on the data.
    blocks
        For each element of `z`, the number of the array that it comes from.
    pinned
        Mask of the elements that no change of variables may touch.

    Attributes
    ----------
    affine
        The variables whose Jacobians can be read.
    pivots
        The determinant of the change of variables is the product of all parts of these.
    """

    def __init__(
        self,
        elements: Elements,
        moving: set[Variable],
        blocks: np.ndarray,
        pinned: np.ndarray,
    ) -> None:
        self.elements, self.moving, self.blocks, self.pinned = elements, moving, blocks, pinned
        self.size, self.coefficients, self.affine = len(blocks), Coefficients(), {elements.theta}
        self.nodes = [n for n in toposort(elements.outputs) if n.outputs[0] in elements.varying]
        for node in self.nodes:
            if self._is_linear(node):
                self.affine.add(node.outputs[0])
        self.pivots: list[ParametricMatrix] = []
        # A change of variables gives columns new numbers, which are equal modulo the size.
        self._changes: list[ParametricMatrix] = []
        self._sums: dict[bytes, np.ndarray] = {}
        self._replaced = np.zeros(self.size, dtype=bool)

    def origins(self, node: Apply) -> Origins | None:
        """As `Elements.origins`, unless the parameters or the data say where elements go."""
        arrays = rearranged_inputs(node)
        moving = arrays and not self.moving.isdisjoint(node.inputs[len(arrays) :])
        return None if moving else self.elements.origins(node)

    def read(self, outputs: Sequence[Variable]) -> list[ParametricMatrix]:
        """The Jacobians in the variables that remain after all changes. Call it once."""
        needed = sources(outputs) & self.affine
        known = {self.elements.theta: ParametricMatrix.identity(self.size)}
        for node in self.nodes:
            if node.outputs[0] in needed:
                blocks = [
                    known.get(x) or ParametricMatrix.zeros(self.elements.sizes[x])
                    for x in node.inputs
                ]
                known[node.outputs[0]] = self._apply(node, blocks)
        return [self._in_last_variables(known[x]) for x in outputs]

    def degree(self, output: Variable) -> float:
        """Its degree as a polynomial in `z`; infinite unless it certainly is one."""

        def domain(variable: Variable, degrees: Mapping[Variable, float]) -> float:
            node = variable.owner
            op, inputs = core_op(node), value_inputs(node)
            own = [degrees.get(x, 0.0) for x in inputs]
            varying = [x for x in inputs if x in degrees]
            if isinstance(op, ps.Mul | Dot):
                return sum(own)
            if isinstance(op, ps.Sqr) or (isinstance(op, ps.Pow) and self._is_two(inputs[1])):
                return 2 * own[0]
            if isinstance(op, SolveTriangular) and not own[0]:
                return own[1]
            linear = isinstance(op, CheckAndRaise) or is_linear(node, varying)
            return max(own) if linear and all(x.dtype == "float64" for x in varying) else np.inf

        return interpret([output], dict.fromkeys(self.affine, 1.0), domain)[output]

    def scaled(
        self, matrix: ParametricMatrix, factor: Variable, at: np.ndarray
    ) -> ParametricMatrix:
        """Each row times the element of `factor` at a flat position."""
        at = at.ravel()[matrix.rows]
        if factor in self.moving:
            numbers = self.coefficients.of(factor, self.elements.shapes[factor]).ravel()[at]
            return replace(matrix, sources=self.coefficients.product(matrix.sources, numbers))
        return _times(matrix, np.ravel(self.elements.values[factor])[at])

    def _is_two(self, x: Variable) -> bool:
        return x not in self.moving and bool(np.all(self.elements.values.get(x) == 2))

    def _is_linear(self, node: Apply) -> bool:
        varying = [x for x in value_inputs(node) if x in self.elements.varying]
        output, op = node.outputs[0], core_op(node)
        if not self.affine.issuperset(varying) or not output.dtype.startswith("float"):
            return False
        if isinstance(op, Recurrence):
            return node.inputs[1] not in varying
        if rearranged_inputs(node):
            return bool(self.origins(node))
        if isinstance(op, WRITES) and not self.moving.isdisjoint(node.inputs[2:]):
            return False
        return is_linear(node, varying)

    def _apply(self, node: Apply, blocks: list[ParametricMatrix]) -> ParametricMatrix:
        op, inputs, shape = core_op(node), node.inputs, self.elements.shapes[node.outputs[0]]
        if origins := self.origins(node):
            stacked = ParametricMatrix.stack([blocks[inputs.index(x)] for x in origins[0]])
            return _taken(stacked, origins[1])
        if isinstance(op, Dot):
            return self._product(node, blocks)
        if isinstance(op, CumOp | Recurrence):
            return self._series(node, blocks[0])
        positions = self.elements.positions(node.outputs[0])
        if isinstance(op, Sum):
            own = self.elements.shapes[inputs[0]]
            kept = np.expand_dims(positions, tuple(range(len(own))) if op.axis is None else op.axis)
            return blocks[0].summed(np.broadcast_to(kept, own), positions.size)
        if isinstance(op, WRITES):
            indices = [self.elements.values[x] for x in inputs[2:]]
            target = positions[subtensor.unflatten_index_variables(indices, op.idx_list)]
            added = blocks[1].take(
                np.broadcast_to(self.elements.positions(inputs[1]), np.shape(target))
            )
            return ParametricMatrix.sum([blocks[0], added.summed(target, positions.size)])

        spread = [np.broadcast_to(self.elements.positions(x), shape) for x in inputs]
        blocks = [_taken(block, at) for block, at in zip(blocks, spread, strict=True)]
        if isinstance(op, ps.Mul):
            [result] = (b for b, x in zip(blocks, inputs, strict=True) if x in self.affine)
            for x, at in zip(inputs, spread, strict=True):
                result = result if x in self.affine else self.scaled(result, x, at)
            return result
        if isinstance(op, ps.TrueDiv):
            return self.scaled(blocks[0], self._derived(inputs[1], lambda x: 1 / x), spread[1])
        if isinstance(op, ps.Switch):
            sides = (self._derived(inputs[0], f) for f in (lambda x: x**2 > 0, lambda x: x**2 <= 0))
            blocks = [self.scaled(b, x, spread[0]) for b, x in zip(blocks[1:], sides, strict=True)]
        if isinstance(op, ps.Sub | ps.Neg):
            blocks[-1] = _times(blocks[-1], -1.0)
        return ParametricMatrix.sum([b for b in blocks if len(b.rows)] or blocks[:1])

    def _product(self, node: Apply, blocks: list[ParametricMatrix]) -> ParametricMatrix:
        """A fixed matrix times a varying one; the other order is its transpose."""
        side = int(node.inputs[1] in self.affine)
        factor, arrays = node.inputs[1 - side], [*node.inputs, node.outputs[0]]
        left, right, output = (self.elements.positions(x) for x in arrays)
        if not side:
            left, right, output = right.mT, left.mT, output.mT
        left, right = (np.broadcast_to(x, output.shape[:-2] + x.shape[-2:]) for x in (left, right))
        if factor in self.moving:
            held = np.ones(left.shape, dtype=bool)
        else:
            held = np.ravel(self.elements.values[factor] != 0)[left]
        if np.count_nonzero(held) * output.shape[-1] > _MOST_PARTS:
            raise TooDenseError
        *batch, i, k = np.nonzero(held)
        at = np.repeat(left[*batch, i, k], output.shape[-1])
        products = self.scaled(_taken(blocks[side], right[*batch, k]), factor, at)
        return products.summed(output[*batch, i], output.size)

    def _series(self, node: Apply, steps: ParametricMatrix) -> ParametricMatrix:
        """Each array of innovations is summed by itself, along lines that are held as rows."""
        axis = node.op.axis if isinstance(node.op, CumOp) else -1
        positions = np.moveaxis(self.elements.positions(node.outputs[0]), axis, -1)
        length, steps = positions.shape[-1], steps.take(positions)
        turns, columns = np.divmod(steps.columns, self.size)
        blocks = self.blocks[columns] + turns * (self.blocks.max() + 1)
        layers = blocks + ranks_within(blocks * steps.height + steps.rows) * (blocks.max() + 1)
        decay, sums = node.inputs[1] if isinstance(node.op, Recurrence) else None, []
        if decay is not None and steps.lengths.max() == 1:
            layers = np.zeros_like(layers)
        for layer in np.unique(layers):
            part = steps.parts(layers == layer)
            found = self._as_variables(part, length, decay, node)
            if found is None and decay is not None:
                found = self._dense_responses(part, node)
            sums.append(found or _dense_sums(part, length))
        return ParametricMatrix.sum(sums).summed(positions, positions.size)

    def _dense_responses(self, steps: ParametricMatrix, node: Apply) -> ParametricMatrix:
        """A recurrence written out, with its response to each step as coefficients."""
        shape, decay_shape = (self.elements.shapes[x] for x in node.inputs)
        length, (rows, pulse) = shape[-1], np.unique(steps.rows, return_inverse=True)
        if len(pulse) * length > _MOST_RESPONSES:
            raise TooDenseError
        own = decay_shape[len(shape) - 1 :]
        decay = node.inputs[1].reshape((-1, *own))[rows // length]
        pulses = pt.constant(1.0 * (rows[:, None] % length == np.arange(length)))
        responses = node.op(pulses, pt.specify_shape(decay, (len(rows), *own)))
        part, time = np.nonzero(np.arange(length) >= steps.rows[:, None] % length)
        numbers = self.coefficients.of(responses, (len(rows), length))[pulse[part], time]
        spread = steps.parts(part)
        spread = replace(spread, sources=self.coefficients.product(spread.sources, numbers))
        return replace(spread, rows=np.arange(len(part))).summed(
            spread.rows // length * length + time, steps.height
        )

    def _as_variables(
        self, steps: ParametricMatrix, length: int, decay: Variable | None, node: Apply
    ) -> ParametricMatrix | None:
        """Make new variables of the series, over its last step's scale, if its steps are free."""
        line, time = np.divmod(steps.rows, length)
        last, age = np.searchsorted(line, line, side="right") - 1, ranks_within(line)
        if decay is not None and (length - 1 - time != last - np.arange(len(last))).any():
            return None
        relative = steps.values[last] / steps.values
        even = decay is None and np.array_equal(steps.sources, steps.sources[last])
        columns, first, inverse = np.unique(steps.columns, return_index=True, return_inverse=True)
        # Lines may share their innovations, as under a Cholesky factor, if they do so throughout.
        traits = np.stack([np.where(age > 0, np.roll(steps.columns, 1), -1), relative])
        shared = even and np.array_equal(traits, traits[:, first[inverse]])
        key = columns.tobytes() + traits[:, first].tobytes()
        if shared and key in self._sums:
            new = self._sums[key][inverse]
        else:
            taken = self._replaced[columns].any() or self.pinned[columns % self.size].any()
            if taken or not (shared or len(columns) == len(line)):
                return None
            new = steps.columns % self.size + len(self._replaced)
            ratios = self.coefficients.ratio(steps.sources[last], steps.sources)
            own = ParametricMatrix(len(self._replaced), steps.columns, new, relative, ratios)
            timed = decay is not None and decay.ndim > node.inputs[0].ndim
            self._change(own, first, steps.rows if timed else line, age, decay)
            if shared:
                self._sums[key] = new[first]
        # Between its steps a sum stands still.
        ends = np.where(last == np.arange(len(last)), length, np.roll(time, -1))
        latest = np.repeat(np.arange(len(line)), ends - time)
        rows = steps.rows[latest] + ranks_within(latest)
        scale = steps.parts(last[latest])
        return ParametricMatrix(steps.height, rows, new[latest], scale.values, scale.sources)

    def _change(
        self,
        own: ParametricMatrix,
        first: np.ndarray,
        rates: np.ndarray,
        age: np.ndarray,
        decay: Variable | None,
    ) -> None:
        """Record each innovation as a multiple of its new variable, less the earlier ones.

        `rates` gives each step's row of `decay`.
        """
        parts = [own.parts(first)]
        for lag in range(1, 2 if decay is None else self.elements.shapes[decay][-1] + 1):
            later = first[age[first] >= lag]
            part = _times(replace(own.parts(later), columns=own.columns[later - lag]), -1.0)
            if decay is not None:
                at = np.zeros(own.height, dtype=int)
                at[part.rows] = rates[later] * self.elements.shapes[decay][-1] + lag - 1
                part = self.scaled(part, decay, at)
            parts.append(part)
        self._changes.append(ParametricMatrix.sum(parts))
        self.pivots.append(replace(parts[0], columns=parts[0].columns % self.size))
        self._replaced[own.rows] = True
        self._replaced = np.append(self._replaced, np.zeros(self.size, dtype=bool))

    def _in_last_variables(self, matrix: ParametricMatrix) -> ParametricMatrix:
        for change in self._changes:
            moved = np.isin(matrix.columns, change.rows)
            if moved.any():
                old = matrix.parts(moved)
                new = _taken(change, old.columns)
                numbers = self.coefficients.product(new.sources, old.sources[new.rows])
                new = _times(replace(new, sources=numbers), old.values[new.rows])
                matrix = matrix.sum([matrix.parts(~moved), new.summed(old.rows, matrix.height)])
        return replace(matrix, columns=matrix.columns % self.size)

    def _derived(self, x: Variable, function: Callable[[Variable], Variable]) -> Variable:
        """An elementwise function of an operand, made known as the operands are."""
        result = function(x.astype("float64"))
        self.elements.shapes[result] = self.elements.shapes[x]
        if x in self.moving:
            self.moving.add(result)
        else:
            self.elements.values[result] = function(np.asarray(self.elements.values[x], float))
        return result


def _taken(matrix: ParametricMatrix, index: np.ndarray) -> ParametricMatrix:
    if matrix.lengths[index].sum() > _MOST_PARTS:
        raise TooDenseError
    return matrix.take(index)


def _times(matrix: ParametricMatrix, factors: np.ndarray | float) -> ParametricMatrix:
    values = matrix.values * factors
    matrix = replace(matrix, values=values)
    return matrix if values.all() else matrix.parts(values != 0)


def _dense_sums(steps: ParametricMatrix, length: int) -> ParametricMatrix:
    """A cumulative sum written out, with a whole line for each column and coefficient in it."""
    line, time = np.divmod(steps.rows, length)
    kinds, kind = np.unique([line, steps.columns, steps.sources], axis=1, return_inverse=True)
    if kinds.shape[1] * length > _MOST_PARTS:
        raise TooDenseError
    table = np.zeros((kinds.shape[1], length))
    table[kind, time] = steps.values
    table = table.cumsum(axis=1)
    kind, time = np.nonzero(table)
    line, columns, numbers = kinds[:, kind]
    return ParametricMatrix(steps.height, line * length + time, columns, table[kind, time], numbers)
