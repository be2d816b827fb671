"""Chooses an integrator for the latent effects, and refines it until it is fine enough."""

from dataclasses import replace

import numpy as np

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.marginal import LOO_REMEDY, MOST_DEPTH, MOST_QUADRATIC_DEPTH
from pymc_occam.marginal.corrections import correct
from pymc_occam.marginal.integrator import Integrator
from pymc_occam.marginal.model import LatentModel
from pymc_occam.marginal.propagation import Offset, Propagation
from pymc_occam.marginal.quadrature import Quadrature, find_tree

# By the depth of the tree, the nodes for each effect at first: if all are Normal, and if not.
_FIRST_NODES = {1: (9, 31), 2: (7, 15), 3: (5, 11), 4: (5, 7)}
# A tree of the greatest depth is used only for so many terms, or an evaluation takes a second.
_MOST_TERMS_IN_DEPTH = 3000
# The most predictors in a site for a rule of five nodes along each.
_FINE_DEPTH = 3
# A correction that changes by fewer nats than this, in the estimates or between fits, is settled.
NEGLIGIBLE = 0.02
# A smaller correction cannot move the estimates by a noticeable part of a standard error.
_WORTH_A_SLOPE = 0.2
# Beyond this many nats for each effect, an estimate of the error is not to be trusted itself.
_WORST_ERROR = 0.002


def choose_integrator(model: LatentModel) -> Integrator:
    """Exact if the sites are quadratic; else quadrature if the effects form shallow trees."""
    depth, deepest = model.sites.depth, max(_FIRST_NODES)
    if model.quadratic and depth <= MOST_QUADRATIC_DEPTH:
        return Propagation(model, 3)
    if tree := find_tree(model, deepest - (len(model.sites.of_term) > _MOST_TERMS_IN_DEPTH)):
        return Quadrature(model, _FIRST_NODES[len(tree.parents)][not model.normal], tree)
    if not model.normal:
        raise UnsupportedModelError(
            f"{np.bincount(model.of_effect).max():,} are tied together and not all are Normal. "
            f"That is too many for quadrature, and no other method is reliable. {LOO_REMEDY}"
        )
    if depth > MOST_DEPTH:
        raise UnsupportedModelError(
            f"some rows depend on them through {depth:,} separate linear predictors, and the "
            f"limit is {MOST_DEPTH}. {LOO_REMEDY}"
        )
    return Propagation(model, 5 if depth <= _FINE_DEPTH else 3)


def is_wasteful(integrator: Integrator) -> bool:
    """Whether it is a deep quadrature, before which expectation propagation is worth a try."""
    model = integrator.model
    return model.normal and integrator.axes > _FINE_DEPTH >= model.sites.depth


def _corrected(
    integrator: Propagation, theta: np.ndarray, moves: np.ndarray, powers: np.ndarray | int = 1
) -> tuple[Propagation, float]:
    """With the correction at a point and, if that could move the estimates, its slopes."""
    here = correct(integrator, theta)
    if not here.error < max(1.0, _WORST_ERROR * integrator.model.size):
        raise UnsupportedModelError(
            "too many are tied together for quadrature, and given the data they are so far from "
            f"Normal that the integral could be off by {here.error:.2g} nats. {LOO_REMEDY}"
        )
    whole, steps = ((theta + x) ** powers - theta**powers for x in (moves, moves / 10))
    slopes, reach = np.zeros((len(theta), len(here.values))), np.linalg.norm(whole, axis=0)
    reach[reach == 0] = 1.0
    if abs(here.values.sum()) > _WORTH_A_SLOPE and len(moves):
        rises = [
            correct(integrator, theta + x, here.columns).values - here.values for x in moves / 10
        ]
        slopes = np.linalg.lstsq(steps / reach, np.nan_to_num(rises), 1e-4)[0] / reach[:, None]
    offset = Offset(theta, powers, here.values + here.remainder, slopes, 5 * reach)
    return replace(integrator, offset=offset), here.error


def fine_enough(integrator: Integrator, theta: np.ndarray) -> tuple[Integrator, float]:
    """The first rule that is fine enough at some points, the first of them typical; its error."""
    if integrator.model.quadratic:
        return integrator, 0.0
    integrator.check(theta[0])
    values, error = integrator.integrate(theta)[0].sum(axis=1), np.inf
    while finer := integrator.finer():
        better = finer.integrate(theta)[0].sum(axis=1)
        error = np.quantile(np.fmin(np.abs(better - values), 1e9), 0.75, method="lower")
        if error < NEGLIGIBLE:
            break
        integrator, values = finer, better
    if not error < integrator.worst:
        raise UnsupportedModelError(f"More nodes still change the integral by {error:.2g} nats.")
    if not isinstance(integrator, Propagation):
        return integrator, float(error)
    moves = (theta[1:] - theta[0]) / np.sqrt(len(theta))
    corrected, remainder = _corrected(integrator, theta[0], moves)
    return corrected, float(error + remainder)


def fine_at_maximum(
    integrator: Integrator, theta: np.ndarray, moves: np.ndarray, powers: np.ndarray
) -> tuple[Integrator, float]:
    """The first rule that is fine enough at a point and along some moves from it; its error."""
    integrator.check(theta)
    checked, (integrator, error) = integrator, integrator.refined(theta, moves)
    if isinstance(integrator, Propagation) and integrator.is_step_like(error):
        raise UnsupportedModelError(
            "their spread is so huge that they all but separate the outcomes. Give their scale a "
            f"bounded prior. Or: {LOO_REMEDY}"
        )
    if not error < integrator.worst:
        raise UnsupportedModelError(
            f"with {integrator.count} nodes for each effect, more still change the log-likelihood "
            f"by {error:.2g} nats. That happens when they have several peaks, or a spread as huge "
            f"as when each group's outcomes are all alike. {LOO_REMEDY}"
        )
    if isinstance(integrator, Propagation):
        integrator, remainder = _corrected(integrator, theta, moves, powers)
        return integrator, error + remainder
    if integrator is not checked:
        integrator.check(theta)
    return integrator, error
