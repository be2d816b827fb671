"""The terms of a likelihood as functions of their own rows' data, with all else held fixed."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Reshape, SpecifyShape

from pymc_occam.core.numerics import IN_MEMORY, chunks
from pymc_occam.graph.functions import pullback_graph
from pymc_occam.graph.numeric.program import Program, evaluate
from pymc_occam.graph.operations import WRITES
from pymc_occam.graph.traversal import dependents, sources, substitute

_log = logging.getLogger(__name__)

# The most elements of data that are evaluated in one call to vary a row among all the others.
# An operation with no batched kernel costs so many times more.
_MOST_EVALUATED, _UNBATCHED = 20_000_000, 30
# Operations through which a series' earlier values reach its later terms.
_CARRYING = Scan | CumOp | Join | WRITES


class RowFunction:
    """`terms` as a function of `inputs`, which all hold `data`, at `fixed` values of the rest.

    The data's leading axes are the terms', and are flattened here into rows.
    """

    def __init__(
        self,
        terms: Variable,
        inputs: Sequence[Variable],
        data: np.ndarray,
        fixed: Mapping[Variable, np.ndarray],
    ) -> None:
        self.terms, self.inputs, self._data = terms, inputs, data
        self._fixed = {v: x for v, x in fixed.items() if v not in inputs}
        self._whole = Program(dict.fromkeys(inputs, data), [terms], self._fixed)
        [self._shape] = self._whole.shapes
        self.data = data.reshape(-1, *data.shape[len(self._shape) :])
        self.observed = self(self.data[None])[0]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """The terms of all rows, for a batch of data sets."""
        return self._run(self._whole, values, self._data.shape)

    def _run(
        self, program: Program, values: np.ndarray, shape: tuple[int, ...], strict: bool = False
    ) -> np.ndarray:
        call = program.run if strict else program
        values = values.reshape(-1, *shape).astype(self._data.dtype)
        parts = (values[part] for part in chunks(len(values), program.width, IN_MEMORY))
        results = ((call(*[x] * len(self.inputs))[0], len(x)) for x in parts)
        return np.vstack(
            [np.broadcast_to(y.reshape(len(y), -1), (m, y[0].size)) for y, m in results]
        )

    def on_rows(self, rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """The terms of these rows alone, for a batch of their values.

        The graph is cut down to the rows if that leaves their terms as they were. In a series, what
        earlier rows pass on is held first.
        """

        def among_all(values: np.ndarray) -> np.ndarray:
            return np.stack([self._one_row(row, values[:, i]) for i, row in enumerate(rows)], 1)

        if cut := self._cut_to(rows, self.data[rows][None], self.observed[rows]):
            return cut
        others = self.data[np.add.outer([0, 1, len(self.data) // 2], rows) % len(self.data)]
        return self._given_the_past._cut_to(rows, others, among_all(others)) or among_all

    def given(self, values: Mapping[Variable, np.ndarray]) -> "RowFunction":
        """The same terms with other values for some of the variables or constants in them."""
        held = {v: pt.constant(x.astype(v.dtype)) for v, x in values.items()}
        [terms] = substitute([self.terms], {v: v.type.filter_variable(x) for v, x in held.items()})
        return RowFunction(terms, self.inputs, self._data, self._fixed)

    def slopes(self, values: np.ndarray) -> np.ndarray:
        """The gradient of the summed terms in the data, for a batch of data sets."""
        if (graph := pullback_graph(self.terms, list(self.inputs))) is None:
            raise NotImplementedError("it has no gradient in the data")
        weights, _, *slopes = graph
        fixed = self._fixed | {weights: np.ones(self._shape)}
        program = Program(dict.fromkeys(self.inputs, self._data), [sum(slopes)], fixed)
        return self._run(program, values, self._data.shape)

    @cached_property
    def _given_the_past(self) -> "RowFunction":
        carried = [v for v in self._moving if isinstance(v.owner.op, _CARRYING)]
        values = evaluate(carried, self._fixed | dict.fromkeys(self.inputs, self._data))
        return self.given(dict(zip(carried, map(np.asarray, values), strict=True)))

    def _cut_to(
        self, rows: np.ndarray, values: np.ndarray, expected: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray] | None:
        """The graph on these rows alone, if it gives the expected terms at some of their values."""
        if self.terms not in self._moving or any(
            isinstance(v.owner.op, Scan) for v in self._moving
        ):
            return None
        cut = (len(rows), *(1,) * (len(self._shape) - 1))[: len(self._shape)]
        shape = cut + self.data.shape[1:]
        known = {v: self._cut(v, x, rows, cut) for v, x in self._arguments.items()}
        try:
            example = self.data[rows].reshape(shape)
            program = Program(
                dict.fromkeys(self.inputs, example), [self.terms], self._fixed | known
            )
            if np.allclose(self._run(program, values, shape), expected, 1e-9, 1e-9, True):
                return lambda values: self._run(program, values, shape, strict=True)
        except (ValueError, IndexError, AssertionError) as error:
            _log.debug("The graph cannot be cut down to some rows: %s", error)
        return None

    def _one_row(self, row: int, values: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(values, axis=0, return_inverse=True)
        if len(distinct) * self.data.size * _UNBATCHED**self._whole.loops > _MOST_EVALUATED:
            raise NotImplementedError("its rows depend on one another, and are too many")
        batch = np.repeat(self.data[None], len(distinct), axis=0)
        batch[:, row] = distinct
        # An index out of range must raise, and not have every member run again by itself.
        return self._run(self._whole, batch, self._data.shape, strict=True)[places.ravel(), row]

    def flags(self, most: int) -> list[dict[Variable, np.ndarray]]:
        """Sets of constants by row that split the rows in one way, into at most so many classes.

        Each constant is given with its value in each class.
        """
        splits: dict[Variable, np.ndarray] = {}
        for v in sources([self.terms]).difference(self.inputs):
            if isinstance(v, Constant) and np.shape(v.data) == self._shape:
                codes = pd.factorize(v.data.ravel(), use_na_sentinel=False)[0]
                if 0 < codes.max() < most:
                    splits[v] = codes
        # Indicators of each of several causes make up one split, so pairs are joined as well.
        joined = [pd.factorize(a * most + b)[0] for a in splits.values() for b in splits.values()]
        found = []
        for _, codes in sorted({x.tobytes(): x for x in joined if x.max() < most}.items()):
            firsts = np.unique(codes, return_index=True)[1]
            alike = (v for v, own in splits.items() if np.array_equal(own[firsts][codes], own))
            found.append({v: v.data.ravel()[firsts] for v in alike})
        return sorted(found, key=len)

    def arguments(self, rows: np.ndarray) -> np.ndarray:
        """The numbers that meet these rows' data, such as locations, by number and row."""
        found = [np.zeros((1, len(rows)))]
        for x in self._arguments.values():
            if x.dtype.kind == "f" and (picked := self._pick(x, rows)) is not None:
                found.append(picked.reshape(len(rows), -1).T)
        return np.unique(np.nan_to_num(np.vstack(found), posinf=0, neginf=0), axis=0)

    def constants(self) -> list[np.ndarray]:
        """The scalars and arrays by row that no parameter or datum moves."""
        graph = sources([self.terms])
        moving = dependents([self.terms], [*self._fixed, *self.inputs])
        used = {x for v in moving & graph if v.owner for x in v.owner.inputs}
        found = [
            v
            for v in graph - moving
            if isinstance(v.type, pt.TensorType) and (v in used or isinstance(v, Constant))
        ]
        values = [
            x.astype(float) for x in evaluate(found, self._fixed | {self.inputs[0]: self._data})
        ]
        scalars = {x.item() for x in values if x.size == 1}
        by_row = (self._pick(x, np.arange(len(self.data))) for x in values if x.size > 1)
        arrays = {x.tobytes(): x for x in by_row if x is not None and x.ndim == 1}
        return [*map(np.atleast_1d, sorted(scalars)), *(arrays[key] for key in sorted(arrays))]

    @cached_property
    def _moving(self) -> list[Variable]:
        return [v for v in dependents([self.terms], self.inputs) if v.owner]

    @cached_property
    def _arguments(self) -> dict[Variable, np.ndarray]:
        """The values that do not depend on the data, but are combined with what does."""
        moving = {*self._moving, *self.inputs}
        inputs = {x for v in self._moving for x in v.owner.inputs} - moving
        found = [x for x in inputs if isinstance(x.type, pt.TensorType)]
        values = evaluate(found, self._fixed | dict.fromkeys(self.inputs, self._data))
        return dict(zip(found, map(np.asarray, values), strict=True))

    @cached_property
    def _lengths(self) -> set[Variable]:
        nodes = (v.owner for v in self._moving)
        shaping = (node for node in nodes if isinstance(node.op, Alloc | Reshape | SpecifyShape))
        return {x for node in shaping for x in node.inputs[1:]}

    def _pick(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
        """The array at these rows, if its leading axes broadcast against the terms."""
        ndim = len(self._shape)
        if x.ndim < ndim or any(
            a not in (1, b) for a, b in zip(x.shape, self._shape, strict=False)
        ):
            return None
        whole = np.broadcast_to(x, self._shape + x.shape[ndim:])
        return whole[np.unravel_index(rows, self._shape)] if ndim else whole[None]

    def _cut(
        self, v: Variable, x: np.ndarray, rows: np.ndarray, cut: tuple[int, ...]
    ) -> np.ndarray:
        if v in self._lengths:
            return np.select([x == length for length in self._shape], cut, x) if cut else x
        shared = np.prod(x.shape[: len(cut)]) == 1
        picked = None if shared else self._pick(x, rows)
        return x if picked is None else picked.reshape(cut + picked.shape[1:])
