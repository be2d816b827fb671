"""Proves the NML normaliser finite or infinite, or refuses where neither can be proved."""

from collections.abc import Callable

import numpy as np
from pytensor.graph import Variable

from pymc_occam.core.space import ParameterSpace
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families.record import OPAQUE, Tail
from pymc_occam.graph.traversal import sources
from pymc_occam.pymc_model.structure.priors import Growth, PriorBound
from pymc_occam.pymc_model.structure.ranges import Argument, BoundaryPath, Ranges

_OTHER_PENALTY = 'another penalty, such as "snml" or "aic"'
# A log-density follows a power law if it rises by at least this many nats at each step of a path,
# by amounts that agree to this share; and it has levelled off once a step changes it by less.
_LEAST_RISE, _STEADY_SHARE, _LEVEL = 1e-3, 0.05, 1e-5


def plain_divergence(ranges: Ranges, priors: list[PriorBound], unknown: list[str]) -> str:
    """Why NML diverges; empty if it does not. `unknown` names outcomes of unknown family."""
    if ranges.open_ends:
        for path in ranges.paths([prior.parameter.span for prior in priors]):
            if path.fatal:
                return (
                    f"The NML normaliser is infinite: {_path_text(path, ranges.space)}. Bound "
                    f"{ranges.space.describe(path.moved)} with a prior such as pm.Uniform, keeping "
                    'any scale away from zero; use luckiness (penalty="lnml"); or use sequential '
                    'NML (penalty="snml"), which needs neither bounds nor priors.'
                )
    _refuse_unknown(unknown)
    if ranges.open_ends:
        argument, expression, side = ranges.open_ends[0]
        raise UnsupportedModelError(
            "The NML normaliser can be shown neither finite nor infinite: "
            f"{_end_text(argument, side)}, through {_variables(ranges, priors, expression)}. Give "
            f"those variables priors whose bounds plainly rule that out, or use {_OTHER_PENALTY}."
        )
    return ""


def luckiness_divergence(
    ranges: Ranges,
    priors: list[PriorBound],
    unknown: list[str],
    log_prior: Callable[[np.ndarray], np.ndarray],
    soft: list[str],
) -> str:
    """The same for luckiness NML. `soft` names the Potentials that add to the prior's density."""
    unbounded = [prior.parameter.variable.name for prior in priors if not prior.bounded] + soft
    growth = Growth(ranges, dict(zip(ranges.variables, priors, strict=True)))
    loose = [end for end in ranges.open_ends if not growth.is_outweighed(*end)]
    if not (unbounded or loose or unknown):
        return ""
    for path in ranges.paths([prior.parameter.span for prior in priors]):
        suspect = any(not p.bounded and path.moved[p.parameter.span].any() for p in priors)
        explodes, level = _trend(log_prior(path.points)[:, 0])
        explodes &= suspect and bool(np.isfinite(path.points).all())
        names = ranges.space.describe(path.moved)
        if path.fatal and (explodes or level):
            return (
                f"The luckiness normaliser is infinite: {_path_text(path, ranges.space)}, and "
                f"the prior of {names} does not vanish there. Give it one that does (a LogNormal "
                f"or InverseGamma for a scale, a Normal for a location), or use {_OTHER_PENALTY}."
            )
        if path.regular and explodes and not unknown:
            return (
                f"The luckiness normaliser is infinite: the prior density of {names} is unbounded "
                "at the edge of its range. Give it a bounded one, such as a Beta, Dirichlet or "
                f"Gamma with shapes of at least 1, or use {_OTHER_PENALTY}."
            )
    _refuse_unknown(unknown)
    if unbounded:
        cause = f"the prior density of {unbounded[0]!r} is not known to be bounded"
        remedy = "Give it a standard prior with fixed arguments, such as a Normal or a LogNormal"
    else:
        argument, expression, side = loose[0]
        names, used = _variables(ranges, priors, expression), sources([expression])
        cause = (
            f"{_end_text(argument, side)}, and the priors of {names} are not known to fall fast "
            "enough there"
        )
        tails = (prior.tail for x, prior in growth.priors.items() if x in used)
        remedy = f"Bound {names} with priors such as pm.Uniform or pm.TruncatedNormal"
        if min(tails, default=Tail.FLAT) < Tail.FASTER_THAN_POWERS:
            remedy = "Use Normal priors for coefficients and LogNormal priors for scales"
    raise UnsupportedModelError(
        f"The luckiness normaliser can be shown neither finite nor infinite: {cause}. {remedy}; "
        f"or use {_OTHER_PENALTY}."
    )


def _trend(density: np.ndarray) -> tuple[bool, bool]:
    """Whether a log-density rises along a path as a power of the distance left, or levels off."""
    with np.errstate(invalid="ignore"):
        first, second, last = np.diff(density[1:])
        steady = first > _LEAST_RISE and abs(second / first - 1) < _STEADY_SHARE
    return bool(steady and not np.isfinite(density[-1])), bool(abs(last) < _LEVEL)


def _refuse_unknown(unknown: list[str]) -> None:
    if unknown:
        raise UnsupportedModelError(
            f"The NML normaliser can be shown neither finite nor infinite: {unknown[0]!r} has a "
            "custom or unusual distribution, or limits that depend on a parameter. Write it with "
            f"one of PyMC's standard families, or use {_OTHER_PENALTY}."
        )


def _path_text(path: BoundaryPath, space: ParameterSpace) -> str:
    assert path.fatal is not None
    argument, side = path.fatal
    edges = np.unique(path.points[-1, path.moved])
    edge = f"{edges[0]:g}" if len(edges) == 1 else "its bounds"
    return (
        f"as {space.describe(path.moved)} goes to {edge}, the {argument.role.name} of "
        f"{argument.outcome!r} goes to {argument.role.limits[side]:g}"
    )


def _end_text(argument: Argument, side: int) -> str:
    role = argument.role
    if role.name == OPAQUE.name:
        return f"the {role.name} of {argument.outcome!r} is not fixed"
    return f"the {role.name} of {argument.outcome!r} may reach {role.limits[side]:g}"


def _variables(ranges: Ranges, priors: list[PriorBound], expression: Variable) -> str:
    used = sources([expression])
    pairs = zip(ranges.variables, priors, strict=True)
    return ", ".join(repr(prior.parameter.variable.name) for x, prior in pairs if x in used)
