"""Faults in a model that would otherwise give a plausible wrong number."""

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.likelihood.protocol import Likelihood
from pymc_occam.model.graphs import RandomOp, arguments_of, dependents, op_of, sources
from pymc_occam.model.outcomes import Point, Scored


def is_random(expression: Variable) -> bool:
    return any(isinstance(op_of(variable), RandomOp) for variable in sources([expression]))


def check_not_random(part: Scored) -> None:
    if is_random(part.terms):
        raise UnsupportedModelError(
            f"The likelihood of {part.outcome.name!r} depends on a draw from an unnamed `.dist()`, "
            "so it is random. Make that a named variable of the model, or use pm.Mixture."
        )


def check_covariates(part: Scored, at: Point) -> None:
    """Refuse NaN or infinity among the constants that are combined with parameters."""
    if np.isfinite(at(part.terms).ravel()[part.outcome.scored_terms]).all():
        return
    arguments = [part.terms] if part.dist is None else arguments_of(part.dist)
    varying = dependents(arguments, at.starts.keys())
    for node in toposort(arguments):
        if not isinstance(op_of(node.outputs[0]), ps.Add | ps.Sub | ps.Mul | Dot | Blockwise):
            continue
        fixed = [x for x in node.inputs if x not in varying] if node.outputs[0] in varying else []
        for covariate in fixed:
            if not np.isfinite(values := at(covariate)).all():
                where = tuple(
                    int(i) for i in np.argwhere(~np.isfinite(np.squeeze(values)))[:1].ravel()
                )
                raise UnsupportedModelError(
                    f"A covariate of {part.outcome.name!r}{_named(covariate)} is not finite at "
                    f"position {where}. Drop those rows from every candidate, or impute them first."
                )


def check_precision(likelihood: Likelihood, variables: list[Variable]) -> None:
    """The arithmetic here is double, but a single-precision model has already rounded its data."""
    if not any(variable.dtype == "float32" for variable in variables):
        return
    sample = likelihood.sample
    values = sample.values[np.isfinite(sample.values)]
    offset = np.abs(values).max() / values.std() if values.size and values.std() else 0.0
    error = np.finfo(np.float32).eps * (sample.n + np.sqrt(sample.n) * offset)
    if error > 1e-3:
        raise UnsupportedModelError(
            f"The model is in float32, whose rounding could move its log-likelihood by {error:.1g} "
            'nats. Build it with pytensor.config.floatX = "float64".'
        )


def _named(covariate: Variable) -> str:
    named = [v.name for v in sources([covariate]) if isinstance(v, Constant) and v.name and v.ndim]
    return f" ({', '.join(map(repr, sorted(named)))})" if named else ""
