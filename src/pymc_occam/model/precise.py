"""Log-probabilities that stay accurate at extreme shapes.

PyMC's forms subtract log-gamma functions, which lose every digit as a shape parameter grows
towards the Poisson, Normal or Binomial limit. An optimiser would find that rounding error and
report it as likelihood. These forms tend smoothly to their limits.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor.graph import Op, Variable
from pytensor.scalar.math import Sigmoid
from pytensor.tensor.random.basic import BernoulliRV, BetaBinomialRV, NegBinomialRV, StudentTRV
from pytensor.tensor.random.op import RandomVariable

from pymc_occam.model import names
from pymc_occam.model.graphs import RandomOp, argument_of, op_of, seamless


def with_precise_logp(dist: Variable) -> Variable:
    """The same distribution, with any family treated here swapped in, at any depth."""
    node = dist.owner
    if not isinstance(node.op, RandomOp):
        return dist
    inputs = [with_precise_logp(x) if _is_draw(x) else x for x in node.inputs]
    if isinstance(node.op, RandomVariable):
        # Small integers and single precision would make the logp's constants single precision.
        coarse = ("int8", "int16", "float32")
        inputs[2:] = [x.astype("float64") if x.dtype in coarse else x for x in inputs[2:]]
    return _precise_op(node.op).make_node(*inputs).outputs[dist.index]


def log_rising(a: Variable, steps: Variable) -> Variable:
    """log Γ(a + steps) - log Γ(a) - steps·log a, which tends to 0 as a grows."""
    direct = pt.gammaln(a + steps) - pt.gammaln(a) - steps * pt.log(a)
    stirling = (a + steps - 0.5) * pt.log1p(steps / a) - steps + (1 / (a + steps) - 1 / a) / 12
    return seamless(pt.switch(a > 1e3, stirling, direct))


def log_p_and_complement(p: Variable) -> tuple[Variable, Variable]:
    """log p and log(1 - p), from the logit itself where p is its sigmoid."""
    logit = argument_of(p, Sigmoid)
    if logit is None:
        return pt.log(p), pt.log1p(-p)
    return -pt.softplus(-logit), -pt.softplus(logit)


def check_probability(logp: Variable, p: Variable) -> Variable:
    if argument_of(p, Sigmoid) is not None:
        return logp
    return check_parameters(logp, p >= 0, p <= 1, msg="0 <= p <= 1")


def dirichlet_multinomial(value: Variable, n: Variable, a: Variable) -> Variable:
    total = a.sum(axis=-1, keepdims=True)
    cells = log_rising(a, value) + value * pt.log(a / total) - pt.gammaln(value + 1.0)
    logp = cells.sum(axis=-1) + pt.gammaln(n + 1.0) - log_rising(total[..., 0], n)
    possible = pt.all(value >= 0, axis=-1) & pt.eq(value.sum(axis=-1), n)
    return check_parameters(pt.switch(possible, logp, -np.inf), a > 0, msg="a > 0")


def _times(count: Variable, log_p: Variable) -> Variable:
    return pt.switch(pt.eq(count, 0), 0.0, count * log_p)


def _bernoulli(value: Variable, p: Variable) -> Variable:
    logit = argument_of(p, Sigmoid)
    if logit is None:
        logp = pt.log(value * p + (1.0 - value) * (1.0 - p))
    else:
        logp = -pt.softplus((1.0 - 2.0 * value) * logit)
    return check_probability(pt.switch((value < 0) | (value > 1), -np.inf, logp), p)


def _negative_binomial(value: Variable, n: Variable, p: Variable) -> Variable:
    log_p, log_q = log_p_and_complement(p)
    shape_terms = log_rising(n, value) + value * pt.log(n) - pt.gammaln(value + 1.0)
    logp = pt.switch(value < 0, -np.inf, shape_terms + _times(value, log_q) + n * log_p)
    return check_parameters(check_probability(logp, p), n > 0, msg="n > 0")


def _beta_binomial(value: Variable, n: Variable, a: Variable, b: Variable) -> Variable:
    failures = n - value
    coefficient = pt.gammaln(n + 1.0) - pt.gammaln(value + 1.0) - pt.gammaln(failures + 1.0)
    binomial = coefficient - value * pt.log1p(b / a) - failures * pt.log1p(a / b)
    logp = binomial + log_rising(a, value) + log_rising(b, failures) - log_rising(a + b, n)
    logp = pt.switch((value < 0) | (failures < 0), -np.inf, logp)
    return check_parameters(logp, a > 0, b > 0, msg="alpha > 0, beta > 0")


def _student_t(value: Variable, nu: Variable, mu: Variable, sigma: Variable) -> Variable:
    constant = log_rising(nu / 2, pt.constant(0.5, dtype="float64")) - 0.5 * np.log(2 * np.pi)
    logp = constant - pt.log(sigma) - (nu + 1) / 2 * pt.log1p(((value - mu) / sigma) ** 2 / nu)
    return check_parameters(logp, sigma > 0, nu > 0, msg="sigma > 0, nu > 0")


class _Bernoulli(BernoulliRV):
    pass


class _NegativeBinomial(NegBinomialRV):
    pass


class _BetaBinomial(BetaBinomialRV):
    pass


class _StudentT(StudentTRV):
    pass


def _register(subclass: type, logp: Callable[..., Variable]) -> tuple[type, type]:
    """Give a private subclass its own logp, leaving PyMC's dispatch for the family as it is."""

    @names.logprob_dispatch.register(subclass)
    def _(
        op: Op, values: list[Variable], rng: Any, size: Any, *args: Variable, **_: Any
    ) -> Variable:
        return logp(values[0], *args)

    return subclass.__bases__[0], subclass


_SUBCLASSES = dict(
    [
        _register(_Bernoulli, _bernoulli),
        _register(_NegativeBinomial, _negative_binomial),
        _register(_BetaBinomial, _beta_binomial),
        _register(_StudentT, _student_t),
    ]
)


def _precise_op(op: Op) -> Op:
    if type(op) in _SUBCLASSES:
        return _SUBCLASSES[type(op)](dtype=op.dtype)
    if isinstance(op, names.TruncatedRV):
        op = copy.copy(op)
        op.base_rv_op = _precise_op(op.base_rv_op)
    return op


def _is_draw(variable: Variable) -> bool:
    return isinstance(op_of(variable), RandomOp) and hasattr(variable, "dtype")
