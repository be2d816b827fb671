"""Finds random effects, which must be integrated out and not maximised over."""

import pytensor.scalar as ps
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.model.graphs import op_of, sources
from pymc_occam.model.snapshot import Free


def refuse_latent(free: list[Free], predictors: list[Variable]) -> None:
    used, values = sources(predictors), {variable.value for variable in free}
    for variable in free:
        if variable.value not in used or variable.imputes or variable.start.size == 1:
            continue
        centred = not sources(variable.dist.owner.inputs).isdisjoint(values)
        if centred or _is_scaled(variable, free, predictors):
            raise UnsupportedModelError(
                f"{variable.name!r} holds random effects, and maximising over them would be "
                "wrong. Pass Candidate(model, latent=[]) for fixed effects."
            )


def _is_scaled(variable: Free, free: list[Free], predictors: list[Variable]) -> bool:
    scales = {v.value for v in free if v.transform is not None and v is not variable}
    for node in toposort(predictors):
        if isinstance(op_of(node.outputs[0]), ps.Mul | Dot | Blockwise):
            parts = [sources([x]) for x in node.inputs]
            own = [variable.value in part for part in parts]
            if any(own) and any(p & scales for p, o in zip(parts, own, strict=True) if not o):
                return variable.transform is None
    return False
