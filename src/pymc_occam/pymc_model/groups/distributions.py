"""The distribution of some of a variable's elements."""

from collections.abc import Callable, Iterator

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable, clone_replace

from pymc_occam.core.sparse import flat_positions
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families import parameters_of
from pymc_occam.families.composite import truncation_of, untransposed
from pymc_occam.families.record import display_name
from pymc_occam.graph.internals import CustomSymbolicDistRV, SymbolicRandomVariable
from pymc_occam.graph.traversal import RandomOp, op_of

# From an expression and flat positions to those elements of it.
type Take = Callable[[Variable, np.ndarray], Variable]


class DistributionParts:
    """A distribution as its parts: arrays, and the distributions from which it is built."""

    def __init__(self, dist: Variable) -> None:
        self.dist = dist = untransposed(dist)
        op, self.is_truncated = dist.owner.op, bool(cut := truncation_of(dist))
        known = isinstance(op, RandomOp) and (cut or op.ndims_params is not None)
        parts = (list(cut) if cut else parameters_of(dist)) if known else []
        self.cores = [0] * 3 if cut else list(op.ndims_params) if known else None
        if isinstance(op, pm.AR.rv_type):
            parts, self.cores = parts[:3], [1, 0, 1]
        self.parts = [DistributionParts(x) if isinstance(op_of(x), RandomOp) else x for x in parts]

    def arrays(self) -> Iterator[Variable]:
        for part in self.parts:
            yield from part.arrays() if isinstance(part, DistributionParts) else [part]

    def at(
        self,
        rows: tuple[np.ndarray, ...],
        take: Take,
        shape_of: Callable[[Variable], tuple[int, ...]],
    ) -> Variable:
        """The distribution at some positions on its batch axes, with an array for each axis."""
        size, parts = np.broadcast_shapes(*(x.shape for x in rows)), []
        for part, core in zip(self.parts, self.cores or (), strict=True):
            if isinstance(part, DistributionParts):
                own = rows
                if core > part.dist.owner.op.ndim_supp:
                    # A series' first values; or a mixture's components, one for each weight.
                    order = getattr(self.dist.owner.op, "ar_order", None)
                    count = order or shape_of(self.parts[0])[-1]
                    own = (*(x[..., None] for x in rows), np.arange(count))
                parts.append(part.at(own, take, shape_of))
                continue
            shape = shape_of(part)
            batch, tail = shape[: len(shape) - core], shape[len(shape) - core :]
            index = zip(rows[len(rows) - len(batch) :], batch, strict=True)
            places = flat_positions(shape)
            places = places[tuple(x % length for x, length in index)]
            found = take(part, np.broadcast_to(places, size + tail))
            wanted = tuple(found.shape[: len(size)]) + tail
            parts.append(
                found if found.type.shape[len(size) :] == tail else pt.broadcast_to(found, wanted)
            )
        try:
            return self._built(parts, size)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise UnsupportedModelError(
                f"A {display_name(self.dist)} cannot be cut down to one group. Write it with one "
                "of PyMC's standard families, or call `compare` on a model of each group."
            ) from error

    def _built(self, parts: list[Variable], size: tuple[int, ...]) -> Variable:
        node, op = self.dist.owner, self.dist.owner.op
        if self.cores is None:
            raise NotImplementedError("Its arguments' dimensions are not known.")
        if self.is_truncated:
            return pm.Truncated.dist(*parts, size=size)
        if isinstance(op, CustomSymbolicDistRV):
            # The user's function is out of reach, so its graph is built again on the new shapes.
            inputs = [pt.as_tensor(size, dtype="int64", ndim=1), *parts, *op.rng_params(node)]
            inner = op.fgraph.unfreeze()
            holders = {old: new.type() for old, new in zip(inner.inputs, inputs, strict=True)}
            outputs = clone_replace(inner.outputs, holders, rebuild_strict=False)
            signature = op.extended_signature
            new = type(op)(
                inputs=[*holders.values()], outputs=outputs, extended_signature=signature
            )
            return new(*inputs)
        if isinstance(op, pm.AR.rv_type):
            return op.rebuild_rv(*parts, node.inputs[3], op.ar_order, op.constant_term, size=size)
        if isinstance(op, SymbolicRandomVariable):
            return op.rebuild_rv(*parts, size=size)
        return op.make_node(node.inputs[0], size, *parts).outputs[self.dist.index]
