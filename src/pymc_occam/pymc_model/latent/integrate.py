"""From the likelihood given the standardised effects to the marginal likelihood."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort

from pymc_occam.core.observed import Kind
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families.composite import is_custom
from pymc_occam.graph.constraints import support_slack
from pymc_occam.graph.kinks import kinks
from pymc_occam.graph.numeric.program import Sampler
from pymc_occam.graph.operations import WRITES, is_linear, value_inputs
from pymc_occam.graph.recurrence import Recurrence
from pymc_occam.graph.traversal import (
    arguments_of,
    dependents,
    op_of,
    sources,
)
from pymc_occam.marginal import LOO_REMEDY, integrating
from pymc_occam.marginal.integral import Joint
from pymc_occam.marginal.likelihood import MarginalLikelihood, valid_points
from pymc_occam.pymc_model.latent.gaussian import read_latent_model
from pymc_occam.pymc_model.latent.rewrite import Effect
from pymc_occam.pymc_model.likelihood import GraphLikelihood
from pymc_occam.pymc_model.outcomes import OutcomeTerms, StartingPoint

# The coefficients for each parameter that scales, loadings and a few lags give.
_FEW_COEFFICIENTS = 3
# The relative change in a log-likelihood that is put down to rounding.
_ROUNDING = 1e-13


def integrate_out(
    given: GraphLikelihood, effects: list[Effect], at: StartingPoint
) -> MarginalLikelihood:
    """The marginal of `given`, which must have the effects as its first coordinates."""
    names = ", ".join(repr(effect.variable.name) for effect in effects)
    size = sum(effect.variable.start.size for effect in effects)
    unsquared = np.zeros(given.space.size - size, dtype=bool)
    joint = Joint(given, size, unsquared, _EffectSampler(given, effects))
    with np.errstate(all="ignore"), integrating(names):
        _check_smooth(given, [effect.variable.value for effect in effects])
        points = valid_points(joint)
        model = read_latent_model(given, effects, at, points)
    linear = model.normal and _is_generalised_linear(given, effects, model.count)
    anchors = np.zeros(given.space.size, dtype=bool)
    starts = {e.start.value for e in effects if e.start}
    for parameter in given.layout.parameters if Kind.DENSITY in given.observed.kinds else ():
        anchors[parameter.span] = parameter.variable.value in starts
    marginal = MarginalLikelihood(joint, model, points[0], names, linear, anchors[size:])
    if marginal.is_iterated and not (linear or marginal.quadrature):
        with np.errstate(all="ignore"), integrating(names):
            _check_signs(joint, effects, points[:1])
    return marginal


def _check_signs(joint: Joint, effects: list[Effect], theta: np.ndarray) -> None:
    """Refuse arrays whose signs, alone or two together, the data cannot tell, as in a product."""
    z = np.random.default_rng(0).normal(0, 0.3, joint.size)
    sizes = [e.variable.start.size for e in effects]
    owner = np.repeat(np.arange(len(effects)), sizes)

    def height(chosen: tuple[int, ...], factor: float) -> float:
        moved = np.where(np.isin(owner, chosen), factor * z, z)
        return joint.likelihood.log_likelihood(joint.at(theta, moved[None]))[0]

    here = height((), 1.0)
    used = [i for i, n in enumerate(sizes) if n > 1 and height((i,), 2.0) != here]
    for chosen in combinations_with_replacement(used, 2):
        if abs(height(chosen, -1.0) - here) < _ROUNDING * abs(here):
            raise UnsupportedModelError(
                "reversing their signs changes nothing, so they have mirrored peaks, and too many "
                f"are tied together for quadrature. {LOO_REMEDY}"
            )


def _check_smooth(given: GraphLikelihood, zs: list[Variable]) -> None:
    for name, potential in given.potentials.items():
        if not sources([potential]).isdisjoint(zs):
            raise UnsupportedModelError(
                f"the Potential {name!r} changes their distribution. Remove it; for effects that "
                f"sum to zero, use pm.ZeroSumNormal. {LOO_REMEDY}"
            )
    for part in given.scored:
        edged = any(support_slack(part.terms, z) for z in zs)
        if edged or any(_is_corner(kink, part) for kink in kinks(part.terms, zs)):
            raise UnsupportedModelError(
                f"the likelihood of {part.outcome.name!r} has {'an edge' if edged else 'corners'} "
                f"that they move. {LOO_REMEDY}"
            )


def _is_corner(kink: Variable, part: OutcomeTerms) -> bool:
    """A hinge, or a residual's absolute value. Clips and switches mostly guard smooth functions."""
    folds = isinstance(op_of(kink), ps.Abs | ps.Sign) and part.value in sources([kink])
    # Within a known family's own density, so does a maximum.
    written = part.dist is None or is_custom(part.dist) or kink in sources([part.dist])
    return folds or (written and isinstance(op_of(kink), ps.Maximum | ps.Minimum))


def _is_generalised_linear(
    given: GraphLikelihood, effects: list[Effect], coefficients: int
) -> bool:
    """Whether each argument of the outcomes is a link function of one linear predictor.

    The effects may have a few scales or loadings. A second maximum is then very rare.
    """
    own = [p.variable for p in given.layout.parameters[len(effects) :]]
    count, zs = sum(variable.start.size for variable in own), [e.variable.value for e in effects]
    if (
        coefficients > _FEW_COEFFICIENTS * count + 1
        or given.hints.mixture
        or not given.hints.smooth
    ):
        return False
    if any(part.dist is None for part in given.scored):
        return False
    arguments = [x for part in given.scored for x in arguments_of(part.dist)]
    moving = dependents(arguments, [*zs, *(v.value for v in own)])
    latent = dependents(arguments, zs)
    # The predictors that each array is a function of: none if it has only parameters in it.
    predictors: dict[Variable, set[Variable]] = {z: {z} for z in zs}
    for node in toposort(arguments):
        inputs, output = value_inputs(node), node.outputs[0]
        if output not in moving:
            continue
        varying = [x for x in inputs if x in moving]
        inner = set().union(*(predictors.get(x, ()) for x in inputs))
        covariate = any(x not in moving and set(getattr(x.type, "shape", ())) - {1} for x in inputs)
        # Places at which parameters are set, as in a Cholesky factor, are no covariate.
        covariate &= not isinstance(node.op, WRITES)
        if not inner and not (covariate and output.ndim):
            continue
        linear = all(predictors.get(x, {x}) == {x} for x in varying)
        scaled = [x for x in varying if x in latent] or varying
        if linear and (is_linear(node, scaled) or isinstance(node.op, Recurrence)):
            predictors[output] = {output}
        elif inner and isinstance(op_of(output), ps.Sin | ps.Cos | ps.Tan | ps.Pow | ps.Sqr):
            return False
        else:
            predictors[output] = inner or {output, node}
    return all(len(predictors.get(x, ())) <= 1 for x in arguments)


@dataclass
class _EffectSampler:
    given: GraphLikelihood
    effects: list[Effect]

    def __call__(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        size = sum(effect.variable.start.size for effect in self.effects)
        for span, sampler in self._samplers:
            points[:, span] = sampler(len(points), rng, points).reshape(len(points), -1)
        return points[:, :size]

    @cached_property
    def _samplers(self) -> list[tuple[slice, Sampler]]:
        layout = self.given.layout
        inputs = {layout.theta: self.given.space.start}
        return [
            (parameter.span, Sampler(layout.bind([effect.form.draw])[0], inputs))
            for effect, parameter in zip(self.effects, layout.parameters, strict=False)
            if effect.form.draw is not None
        ]

    def __getstate__(self) -> dict[str, object]:
        return {name: x for name, x in vars(self).items() if name != "_samplers"}
