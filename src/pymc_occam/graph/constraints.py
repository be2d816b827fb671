"""The domain of support: the inequalities outside which a log-density is -inf.

A *slack* is the greater side of an inequality less the other, so it is positive where that holds.
"""

from collections.abc import Collection, Container, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Alloc, MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import All, Any, Sum

from pymc_occam.graph.internals import CheckParameterValue, IfElse
from pymc_occam.graph.operations import COMPARISONS
from pymc_occam.graph.traversal import affine_variables, dependents, interpret, op_of, strip_views

_KEEPS_TRUTH = DimShuffle | ViewOp | ScalarFromTensor | ps.Cast
_KEEPS_SUPPORT = ps.Sub | CheckParameterValue | ViewOp | ps.Cast | Alloc
# Users write a number at least this negative in place of -inf.
_PRACTICALLY_IMPOSSIBLE = -1e9


class _Inequality(NamedTuple):
    """``greater > lesser``, for the elements at which each test in `branches` has its outcome.

    It is not `aligned` with a test after a sum or transpose.
    """

    greater: Variable
    lesser: Variable
    branches: tuple[tuple[Variable, bool], ...] = ()
    aligned: bool = True

    def slack(self) -> Variable:
        slack = self.greater - self.lesser
        for test, holds in self.branches:
            slack = pt.switch(test, slack, np.inf) if holds else pt.switch(test, np.inf, slack)
        return slack


def validity_slack(
    terms: Variable, theta: Variable, signed: Collection[Variable]
) -> list[Variable]:
    """Slacks of the distributions' checks on their own parameters, unless they always hold."""
    varying = dependents([terms], [theta])

    def always_holds(x: _Inequality) -> bool:
        limit = strip_views(x.lesser)
        return (
            is_positive(x.greater, signed) and isinstance(limit, Constant) and not limit.data.any()
        )

    checks = [v.owner for v in ancestors([terms]) if isinstance(op_of(v), CheckParameterValue)]
    tests = [test for node in checks for test in node.inputs[1:]]
    found = (x for test in tests for x in _inequalities(test, True, varying))
    return [x.slack() for x in found if not always_holds(x)]


def domain_slack(
    arguments: list[Variable], theta: Variable, signed: Collection[Variable]
) -> list[Variable]:
    """The linear predictors of which a logarithm or a root is taken, outside any switch."""
    switches = [v for v in ancestors(arguments) if isinstance(op_of(v), ps.Switch)]
    reached = ancestors(arguments, blockers=switches)
    operands = [v.owner.inputs[0] for v in reached if isinstance(op_of(v), ps.Log | ps.Sqrt)]
    affine = affine_variables(operands, [theta])
    return [x for x in operands if x in affine and not is_positive(x, signed)]


def support_slack(terms: Variable, theta: Variable) -> list[Variable]:
    """Slacks of the switches that make the terms themselves, not a mixture's component, -inf."""
    unbounded: list[_Inequality] = []
    return [x.slack() for x in interpret([terms], {theta: unbounded}, _support).get(terms, [])]


def _support(variable: Variable, known: Mapping[Variable, list[_Inequality]]) -> list[_Inequality]:
    op, inputs = op_of(variable), variable.owner.inputs
    if isinstance(op, ps.Log):
        return list(_inequalities(inputs[0], True, known))
    if _is_choice(variable):
        test, taken, otherwise = inputs
        for holds, kept, lost in ((True, taken, otherwise), (False, otherwise, taken)):
            if is_minus_infinity(lost):
                return [*_inequalities(test, holds, known), *known.get(kept, [])]
        return [
            x._replace(branches=(*x.branches, (test, holds)))
            for holds, branch in ((True, taken), (False, otherwise))
            for x in known.get(branch, [])
            if x.aligned
        ]
    if isinstance(op, ps.Add):
        return [x for part in inputs for x in known.get(part, [])]
    first = known.get(inputs[0], [])
    if first and isinstance(op, Sum | DimShuffle):
        return [x._replace(aligned=False) for x in first]
    return first if first and isinstance(op, _KEEPS_SUPPORT) else []


def is_indicator(potential: Variable, parameters: Collection[Variable]) -> bool:
    """Whether a Potential is constant where some inequalities all hold, and -inf elsewhere."""
    known = interpret([potential], dict.fromkeys(parameters, False), _indicator)
    return known.get(potential, True)


def _indicator(variable: Variable, known: Mapping[Variable, bool]) -> bool:
    op, inputs = op_of(variable), variable.owner.inputs
    if _is_choice(variable) and known.keys().isdisjoint(inputs[1:]):
        lost = [is_minus_infinity(branch) for branch in inputs[1:]]
        return any(lost) and _are_inequalities(inputs[0], lost[1], known)
    if isinstance(op, ps.Log):
        return _are_inequalities(inputs[0], True, known)
    return isinstance(op, ps.Add | Sum | _KEEPS_TRUTH) and all(known.get(x, True) for x in inputs)


def _is_choice(variable: Variable) -> bool:
    return isinstance(op_of(variable), ps.Switch | IfElse) and len(variable.owner.outputs) == 1


def is_positive(variable: Variable, signed: Collection[Variable]) -> bool:
    """Whether the variable is an exponential, or one of those known never to be negative."""
    inner = strip_views(variable)
    return isinstance(op_of(inner), ps.Exp) or any(inner is strip_views(other) for other in signed)


def is_minus_infinity(variable: Variable) -> bool:
    """Whether the variable is the constant -inf, or a huge negative number in its place."""
    inner = strip_views(variable)
    if isinstance(op_of(inner), ps.Neg):
        return isinstance(x := strip_views(inner.owner.inputs[0]), Constant) and bool(
            np.all(x.data == np.inf)
        )
    return isinstance(inner, Constant) and bool(np.all(inner.data <= _PRACTICALLY_IMPOSSIBLE))


def _inequalities(
    test: Variable, holds: bool, varying: Container[Variable]
) -> Iterator[_Inequality]:
    """Inequalities that must all hold for `test` to equal `holds`."""
    for part, outcome in literals(test, holds, varying):
        if isinstance(op := op_of(part), COMPARISONS):
            in_order = isinstance(op, ps.GT | ps.GE) == outcome
            yield _Inequality(*part.owner.inputs[:: 1 if in_order else -1])


def _are_inequalities(test: Variable, holds: bool, varying: Container[Variable]) -> bool:
    return all(isinstance(op_of(x), COMPARISONS) for x, _ in literals(test, holds, varying))


def literals(
    test: Variable, holds: bool, varying: Container[Variable]
) -> list[tuple[Variable, bool]]:
    """The varying tests, split as far as can be, with the outcomes that they must all have."""
    if test not in varying:
        return []
    parts = list(conjuncts(test, holds))
    return [x for part in parts for x in literals(*part, varying)] if parts else [(test, holds)]


def conjuncts(test: Variable, holds: bool) -> Iterator[tuple[Variable, bool]]:
    """The tests, with their outcomes, that together make `test` equal `holds`."""
    op, inputs = op_of(test), test.owner.inputs if test.owner else []
    conjunction = ps.AND | All | ps.Mul if holds else ps.OR | Any
    logical = all(part.dtype == "bool" for part in inputs if hasattr(part, "dtype"))
    if isinstance(op, ps.Invert):
        yield inputs[0], not holds
    elif isinstance(op, _KEEPS_TRUTH | MakeVector) or (isinstance(op, conjunction) and logical):
        yield from ((part, holds) for part in inputs)
    elif isinstance(op, ps.Switch) and all(
        isinstance(strip_views(x), Constant) for x in inputs[1:]
    ):
        taken, otherwise = (bool(np.all(strip_views(x).data)) for x in inputs[1:])
        yield from [(inputs[0], holds == taken)] if taken != otherwise else []
