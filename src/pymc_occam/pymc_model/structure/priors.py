"""The declared priors as a luckiness function: their density, and whether it falls fast enough.

Cut the parameter space into shells by how extreme the distributions' arguments are. The plain
normaliser of a shell grows at most as a power of that extreme, so the sum over shells is finite
if the prior falls faster than every power of it.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.scalar.math import Sigmoid, Softplus
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot, Sum

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families import family_of, parameters_of
from pymc_occam.families.composite import Fixed, limits_of
from pymc_occam.families.record import LOCATION, SCALE, End, Tail
from pymc_occam.graph.traversal import affine_variables, op_of, sources
from pymc_occam.pymc_model.parameters import Layout, Parameter
from pymc_occam.pymc_model.structure.ranges import Argument, Ranges

_POLYNOMIAL = (
    ps.Add | ps.Sub | ps.Mul | ps.Neg | ps.Abs | ps.Sqr | ps.Sqrt | ps.Maximum | ps.Minimum
    | ps.Switch | Softplus | Sum | Dot
)  # fmt: skip


@dataclass(frozen=True)
class PriorBound:
    """One variable's prior. Near zero its density is at most a multiple of x ** `power`."""

    parameter: Parameter
    bounded: bool
    tail: Tail
    power: float = 0.0


def read_prior(parameter: Parameter, fixed: Fixed) -> PriorBound:
    dist = parameter.variable.dist
    constant = all(fixed(x) is not None for x in dist.owner.inputs if _is_number(x))
    dist = limited.base if (limited := limits_of(dist)) else dist
    family = family_of(dist)
    if not constant or family.tail is None:
        return PriorBound(parameter, False, Tail.FLAT)
    shapes = [float(np.asarray(fixed(x)).min()) for x in parameters_of(dist)[: family.edge_shapes]]
    power = np.inf if family.vanishes_at_zero else shapes[0] - 1 if shapes else 0.0
    box = parameter.box
    off_zero = box.elementwise and len(shapes) == 1 and bool((box.lower > 0).all())
    return PriorBound(parameter, off_zero or min(shapes, default=1) >= 1, family.tail, power)


def log_densities(layout: Layout) -> dict[str, Variable]:
    """Each parameter's log prior density, in the variables' placeholders."""
    densities = {}
    for variable in (parameter.variable for parameter in layout.parameters):
        densities[variable.name] = pm.logp(variable.dist, variable.value, warn_rvs=False).sum()
        used = sources([densities[variable.name]])
        if hidden := [x.name for x in layout.starts if x in used and x not in layout.values]:
            raise UnsupportedModelError(
                f"The prior of {variable.name!r} depends on {hidden[0]!r}, which the likelihood "
                "does not use, so it gives no one luckiness function. Give it fixed arguments."
            )
    return densities


def _is_number(variable: Variable) -> bool:
    return isinstance(variable.type, pt.TensorType) and variable.dtype.startswith("float")


class Growth:
    """Compares the arguments' growth with the priors' tails. `priors` is by bound value."""

    def __init__(self, ranges: Ranges, priors: dict[Variable, PriorBound]) -> None:
        self.ranges, self.graph, self.priors = ranges, ranges.graph, priors
        self.affine = affine_variables(ranges.expressions, [self.graph.theta])
        self.prior_dominates = cache(self._prior_dominates)

    def is_outweighed(self, argument: Argument, expression: Variable, side: int) -> bool:
        """Whether the priors outweigh what an argument adds at one of its ends."""
        role = argument.role
        if argument.component.limited or not role.ends[side].fatal:
            return False
        at_zero = role.limits[side] == 0
        if self.prior_dominates(expression, at_zero):
            return True
        # Towards infinity, each unit of a location, mean or scale adds a bounded amount.
        outward = not at_zero and role.ends[side] is not End.POINT
        if outward and expression in self.affine and self._falls(expression, Tail.SUMMABLE):
            return self._is_separable(argument, expression)
        return self._vanishes(argument, expression, side)

    def _prior_dominates(self, x: Variable, inverted: bool) -> bool:
        """Whether every power of x, or of its reciprocal, is outweighed by the priors."""
        low, high = self.ranges.bounds(x)
        if ((low > 0) | (high < 0) if inverted else np.isfinite(high - low)).all():
            return True
        if x in self.priors:
            prior = self.priors[x]
            return prior.power == np.inf if inverted else prior.tail >= Tail.FASTER_THAN_POWERS
        if x not in self.graph.varying or not x.owner:
            return False
        op, inputs = op_of(x), x.owner.inputs
        op = op.core_op if isinstance(op, Blockwise) else op
        if origins := self.graph.origins(x.owner):
            return all(self.prior_dominates(y, inverted) for y in origins[0])
        if isinstance(op, ps.Exp) or (inverted and isinstance(op, Sigmoid | Softplus)):
            return inputs[0] in self.affine and self._falls(inputs[0], Tail.GAUSSIAN)
        if isinstance(op, ps.Reciprocal | ps.TrueDiv):
            top = all(self.prior_dominates(y, inverted) for y in inputs[:-1])
            return top and self.prior_dominates(inputs[-1], not inverted)
        if isinstance(op, ps.Pow) and (exponent := self._constant(inputs[1])):
            return self.prior_dominates(inputs[0], inverted != (exponent < 0))
        if isinstance(op, ps.Pow) and inputs[0] not in self.graph.varying:
            positive = bool((self.ranges.bounds(inputs[0]) > 0).all())
            return positive and inputs[1] in self.affine and self._falls(inputs[1], Tail.GAUSSIAN)
        if not inverted:
            if isinstance(op, ps.Log):
                return self.prior_dominates(inputs[0], False) and self.prior_dominates(
                    inputs[0], True
                )
            return isinstance(op, _POLYNOMIAL) and all(
                self.prior_dominates(y, False) for y in inputs
            )
        if isinstance(op, ps.Add) and all((self.ranges.bounds(y) >= 0).all() for y in inputs):
            return any(self.prior_dominates(y, True) for y in inputs)
        factors = isinstance(op, ps.Mul | ps.Abs | ps.Sqr | ps.Sqrt)
        return factors and all(self.prior_dominates(y, True) for y in inputs)

    def _vanishes(self, argument: Argument, expression: Variable, side: int) -> bool:
        """Whether the end is reached only as one variable nears zero, where its prior is small.

        Each halving of a scale adds a bounded amount, times what the locations then gain: one
        power of the narrowing scale for each of their coordinates.
        """
        x, exponent = self._monomial(expression)
        role = argument.role
        if x not in self.priors or role.name not in ("scale", "probability"):
            return False
        prior, towards_zero = self.priors[x], (exponent > 0) == (role.limits[side] == 0)
        others = self._others(argument)
        if any(other.role is not LOCATION or y not in self.affine for other, y in others):
            return False
        if others and role is not SCALE:
            return False
        used = sources([y for _, y in others])
        located = sum(p.parameter.box.lower.size for y, p in self.priors.items() if y in used)
        gain = located * abs(exponent) if role.limits[side] == 0 else 0
        if x in used or (self.ranges.bounds(x) < 0).any():
            return False
        return prior.power > gain if towards_zero else prior.tail >= Tail.SUMMABLE and not gain

    def _monomial(self, x: Variable) -> tuple[Variable, float]:
        """The expression as a positive multiple of a power of something simpler."""
        if x in self.priors or not x.owner:
            return x, 1.0
        op, inputs = op_of(x), x.owner.inputs
        moving = [y for y in inputs if y in self.graph.varying]
        power = None
        if len(moving) == 1 and (self.graph.origins(x.owner) or isinstance(op, ps.Mul | ps.Abs)):
            power = 1.0
        elif len(moving) == 1 and isinstance(op, ps.Reciprocal | ps.TrueDiv):
            power = -1.0 if moving[0] is inputs[-1] else 1.0
        elif isinstance(op, ps.Pow | ps.Sqrt):
            power = self._constant(inputs[1]) if isinstance(op, ps.Pow) else 0.5
        if not power or not moving:
            return x, 1.0
        inner, exponent = self._monomial(moving[0])
        return inner, exponent * power

    def _is_separable(self, argument: Argument, expression: Variable) -> bool:
        """Whether the component's other arguments use other variables, so that sums factor."""
        own = sources([expression]) & self.priors.keys()
        return all(
            own.isdisjoint(sources([y]))
            for a, y in self._others(argument)
            if a.component is argument.component
        )

    def _others(self, argument: Argument) -> list[tuple[Argument, Variable]]:
        pairs = zip(self.ranges.arguments, self.ranges.expressions, strict=True)
        return [(a, y) for a, y in pairs if a is not argument and y in self.graph.varying]

    def _falls(self, x: Variable, tail: Tail) -> bool:
        """Whether every unbounded variable in an expression has at least this light a tail."""
        used = sources([x])
        found = [(y, prior) for y, prior in self.priors.items() if y in used]
        light = (p.tail >= tail or np.isfinite(self.ranges.bounds(y)).all() for y, p in found)
        return bool(found) and all(light)

    def _constant(self, x: Variable) -> float | None:
        value = self.graph.values.get(x)
        return None if value is None or np.ptp(value) else float(np.ravel(value)[0])
