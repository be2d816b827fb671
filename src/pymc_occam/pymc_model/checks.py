"""Faults in a model that would otherwise give a plausible wrong number."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.numerics import EPS
from pymc_occam.errors import FitError, UnsupportedModelError
from pymc_occam.graph.traversal import (
    RandomOp,
    arguments_of,
    dependents,
    op_of,
    sources,
    substitute,
)
from pymc_occam.pymc_model.outcomes import OutcomeTerms, StartingPoint

# The most nats by which single-precision data may move a log-likelihood.
_ROUNDING_ALLOWED = 1e-3
# A covariate whose range is between these shares of its size varies by more than its own rounding,
# but by so little that a rank found by finite differences may not show it.
_UNCENTRED = (4 * EPS, 1e-6)


def is_random(expression: Variable) -> bool:
    ops = [op_of(variable) for variable in sources([expression])]
    # A loop draws afresh any variable that its body uses and is not passed.
    bodies = (
        y for op in ops if isinstance(op, Scan) for y in op.inner_outputs if hasattr(y, "ndim")
    )
    return any(isinstance(op, RandomOp) for op in ops) or any(map(is_random, bodies))


def check_not_random(part: OutcomeTerms) -> None:
    if is_random(part.terms):
        raise UnsupportedModelError(
            f"The likelihood of {part.outcome.name!r} depends on a draw from an unnamed `.dist()`, "
            "so it is random. Make that a named variable of the model, use pm.Mixture, or "
            "pass it as an argument to the CustomDist, or in the non_sequences of a scan."
        )


def without_unused_nan(
    scored: list[OutcomeTerms], parts: list[OutcomeTerms], at: StartingPoint
) -> list[OutcomeTerms] | None:
    """Refuse NaN in a covariate that a scored row uses; clear any other from `parts`.

    Left in place, such a NaN would spread through every gradient. None if there is none.
    """
    fills: dict[Variable, Variable] = {}
    for part in scored:
        graph = list(ancestors(_covariates(part)))
        gappy = [v for v in graph if _is_float_array(v) and np.isnan(v.data).any()]
        if not gappy or any(isinstance(op_of(v), ps.IsNan) for v in graph):
            continue
        nudged = at.nearby()
        low, high = (
            nudged(*substitute([part.terms], _fills(gappy, x))).ravel()[part.outcome.scored_terms]
            for x in (-1e3, 7e2)
        )
        if not (np.array_equal(low, high) and np.isfinite(low).all()):
            raise _not_finite(part, gappy[0], gappy[0].data)
        fills |= _fills(gappy, 1.0)
    return [with_constants(part, fills) for part in parts] if fills else None


def with_constants(part: OutcomeTerms, values: Mapping[Variable, Variable]) -> OutcomeTerms:
    terms, *dist = substitute([x for x in (part.terms, part.dist) if x is not None], values)
    return replace(part, terms=terms, dist=dist[0] if dist else None)


def check_not_infinite(part: OutcomeTerms, at: StartingPoint) -> None:
    """An infinite limit or cutpoint may be subtracted from, and in a Potential also rescaled."""
    for op, covariate in _operands(part, at.starts.keys(), at):
        infinite = np.isinf(values := at(covariate)).any()
        may_be_limit = isinstance(op, ps.Add) or part.dist is None
        if infinite and not (may_be_limit and np.isfinite(at(part.terms)).all()):
            raise _not_finite(part, covariate, values)


def check_centred(part: OutcomeTerms, redundant: Collection[Variable], at: StartingPoint) -> None:
    """Refuse a covariate that is all but constant, if its coefficient has been found redundant."""
    for op, covariate in _operands(part, redundant, at):
        if isinstance(op, ps.Add) or (values := at(covariate).astype(float)).size < 2:
            continue
        rows = int(np.argmax(values.shape))
        share = np.ptp(values, axis=rows) / np.abs(values).max(axis=rows)
        if ((share > _UNCENTRED[0]) & (share < _UNCENTRED[1])).any():
            raise FitError(
                f"{_describe(part, covariate)} varies so little beside its size, as a timestamp "
                "may, that rounding error hides its effect. Centre and scale it; or round it, if "
                "it is meant to be constant."
            )


def _operands(
    part: OutcomeTerms, variables: Collection[Variable], at: StartingPoint
) -> Iterator[tuple[object, Variable]]:
    """The fixed arrays that meet some variables in a sum or a product, each with that operation."""
    arguments = _covariates(part)
    own, varying = (dependents(arguments, x) for x in (variables, at.starts.keys()))
    for variable in ancestors(arguments):
        if variable in own and isinstance(op := op_of(variable), ps.Add | ps.Mul | Dot | Blockwise):
            yield from ((op, x) for x in variable.owner.inputs if x not in varying)


def check_precision(likelihood: Likelihood, variables: list[Variable]) -> None:
    """The arithmetic here is double, but a single-precision model has already rounded its data."""
    if not any(variable.dtype == "float32" for variable in variables):
        return
    observed = likelihood.observed
    values = observed.values[np.isfinite(observed.values)]
    offset = np.abs(values).max() / values.std() if values.size and values.std() else 0.0
    error = np.finfo(np.float32).eps * (observed.n + np.sqrt(observed.n) * offset)
    if error > _ROUNDING_ALLOWED:
        raise UnsupportedModelError(
            f"The model is in float32, whose rounding could move its log-likelihood by {error:.1g} "
            'nats. Build it with pytensor.config.floatX = "float64".'
        )


def _covariates(part: OutcomeTerms) -> list[Variable]:
    """The distribution's arguments, constant ones too; or else the terms themselves."""
    if part.dist is None:
        return [part.terms]
    return arguments_of(part.dist) + [x for x in part.dist.owner.inputs if _is_float_array(x)]


def _fills(gappy: list[Variable], value: float) -> dict[Variable, Variable]:
    return {
        v: pt.constant(np.where(np.isnan(v.data), value, v.data).astype(v.dtype)) for v in gappy
    }


def _is_float_array(variable: Variable) -> bool:
    is_array = isinstance(variable, Constant) and isinstance(variable.data, np.ndarray)
    return is_array and variable.data.size > 1 and variable.data.dtype.kind == "f"


def _describe(part: OutcomeTerms, covariate: Variable) -> str:
    named = [v.name for v in sources([covariate]) if isinstance(v, Constant) and v.name and v.ndim]
    names = f" ({', '.join(map(repr, sorted(named)))})" if named else ""
    return f"A covariate of {part.outcome.name!r}{names}"


def _not_finite(
    part: OutcomeTerms, covariate: Variable, values: np.ndarray
) -> UnsupportedModelError:
    where = tuple(np.argwhere(~np.isfinite(np.squeeze(values)))[:1].ravel().tolist())
    return UnsupportedModelError(
        f"{_describe(part, covariate)} is NaN or infinite at position {where}. Drop the rows that "
        "are not finite from every candidate, or impute them first."
    )
