"""Standard errors on the natural scale, and the scores behind sandwich estimates."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pymc_occam.core.differences import RELATIVE_STEP, central_differences, difference_step
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.optimize.curvature import error_inflation
from pymc_occam.optimize.diagnosis import COLLINEAR, POLISHING, diagnose, objective_at
from pymc_occam.optimize.maximise import central_point, maximise
from pymc_occam.optimize.optimum import Optimum

# Steps in standard errors: for a variable's slope, and for that of a term, which is noisier.
_STEP, _SCORE_STEP = 1e-4, 1e-3
# An element that moves by less than this share of what its parts do is not moved at all.
_CANCELLED = 1e-4
# Under the weaker of these barriers, the error of what a constraint holds is ten times smaller.
_BARRIERS = (1e-4, 1e-6)


def standard_errors(optimum: Optimum, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    """For each element of the named variables; NaN where it means nothing."""
    conditional = optimum.likelihood.conditional_errors(optimum.theta, names)
    others = tuple(name for name in names if name not in conditional)
    return conditional | (_delta_method(optimum, others) if others else {})


def _delta_method(optimum: Optimum, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    """From the observed information, with whatever is at a limit held there."""
    likelihood, diagnosis = optimum.likelihood, optimum.diagnosis
    estimates = likelihood.natural(optimum.theta[None], names)
    if (counts := likelihood.cell_counts(likelihood.counts(), None)) is not None:
        return {name: _binomial_errors(p[0], counts[0]) for name, p in estimates.items()}
    settled, to_infinity = _held_at_infinity(optimum)
    constraints, result = likelihood.constraints, None
    if settled.constrained and constraints and not constraints.edges:
        result = _along_constraints(settled, names)
    elif settled.has_curvature and not settled.diagnosis.diverging.any():
        result = _propagated(settled, names)
    if result is None:
        return {name: np.full(value.shape[1:], np.nan) for name, value in estimates.items()}

    for name, undetermined in _undetermined(optimum, to_infinity, names).items():
        result[name] = np.where(undetermined, np.nan, result[name])
    for name, moved in _moved(optimum, optimum.theta, np.diag(diagnosis.on_bound), names).items():
        # An element that other coordinates still move, such as a simplex's, keeps its error.
        held = result[name] < _CANCELLED * np.abs(moved).max(axis=0, initial=0.0)
        result[name] = np.where(held, np.nan, result[name])
    return result


def _propagated(optimum: Optimum, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    """The length of each element's slopes along the basis, with what is on a bound held there."""
    steps, held = _steps(optimum, _STEP), optimum.diagnosis.on_bound
    ahead, behind = (
        optimum.likelihood.natural(np.where(held, optimum.theta_hat, optimum.displaced(x)), names)
        for x in (steps, -steps)
    )
    step = 2 * steps.max(initial=_STEP)
    return {x: np.linalg.norm(ahead[x] - behind[x].astype(float), axis=0) / step for x in names}


def _along_constraints(optimum: Optimum, names: tuple[str, ...]) -> dict[str, np.ndarray] | None:
    """The errors with the active constraints held as equalities; NaN for what those fix."""
    if optimum.diagnosis.diverging.any() or not optimum.likelihood.hints.smooth:
        return None
    points = [central_point(optimum.objective, barrier) for barrier in _BARRIERS]
    if not all(point.converged[0] for point in points):
        return None
    rough, fine = (
        _propagated(replace(optimum, theta=x.theta[0], basis=x.basis[0]), names) for x in points
    )
    return {name: np.where(fine[name] > rough[name] / 2, fine[name], np.nan) for name in names}


def whitened_scores(optimum: Optimum, likelihood: Likelihood) -> Iterator[np.ndarray]:
    """For each column of the basis in turn, each term's slope along it."""
    steps, used = _steps(optimum, _SCORE_STEP), likelihood.observed.counts > 0

    def terms(x: np.ndarray) -> np.ndarray:
        return likelihood.terms(optimum.displaced(x))

    for part in likelihood.chunks(len(steps)):
        rises = central_differences(terms, np.zeros(1), steps[part])
        yield from np.where(used, rises, 0.0) / steps[0, 0]


def _steps(optimum: Optimum, least: float) -> np.ndarray:
    """Steps of one length along each column of the basis, in standard errors."""
    u = optimum.objective.to_free(optimum.theta[None])
    errors = np.linalg.norm(optimum.basis, axis=1)
    return min(difference_step(u, errors, least).max(initial=least), 1.0) * np.eye(len(errors))


def _held_at_infinity(optimum: Optimum) -> tuple[Optimum, np.ndarray]:
    """The optimum with one coordinate held for each direction to infinity, and those directions.

    Those directions are so flat that they spoil the curvature measured in the others.
    """
    likelihood, directions = optimum.likelihood, np.empty((0, len(optimum.theta)))
    while optimum.diagnosis.diverging.any() and not optimum.constrained:
        free, diverging = optimum.identification.free, optimum.diagnosis.diverging
        inflation = np.zeros(len(free))
        inflation[free] = error_inflation(optimum.basis)
        held = diverging & (inflation < COLLINEAR)
        if held.any():
            along = np.eye(len(free))[held]
        else:
            held[np.argmax(np.where(diverging, inflation, -1.0))] = True
            objective, along = optimum.objective, np.zeros((1, len(free)))
            slope = objective.transform.slope(objective.to_free(optimum.theta[None]))
            along[:, free] = slope * (optimum.basis[held[free]] @ optimum.basis.T) * diverging[free]
        free, directions = free & ~held, np.vstack([directions, along])
        found = maximise(
            likelihood, optimum.theta[None], likelihood.counts(), free=free, settings=POLISHING
        )
        theta, basis = found.theta[0], found.basis[0]
        diagnosis = diagnose(
            likelihood, objective_at(likelihood, theta, free), basis, bool(found.constrained[0])
        )
        identification = optimum.identification._replace(free=free)
        optimum = replace(
            optimum, theta=theta, basis=basis, identification=identification, diagnosis=diagnosis
        )
    return optimum, directions


def _undetermined(
    optimum: Optimum, to_infinity: np.ndarray, names: tuple[str, ...]
) -> dict[str, np.ndarray]:
    """The elements that move along a redundant, diverging or enumerated direction."""
    space, identification = optimum.likelihood.space, optimum.identification
    stepped = _moved(optimum, optimum.theta, np.diag(~space.continuous), names, step=1.0)
    found = {name: moved.any(axis=0) for name, moved in stepped.items()}
    for at, directions in ((identification.at, identification.null), (optimum.theta, to_infinity)):
        directions = directions[directions.any(axis=1)]
        # Moves may cancel: an intercept is steady while a centred one drifts with a slope.
        net = _moved(optimum, at, directions, names)
        used = directions.any(axis=0)
        parts = _moved(optimum, at, np.diag(used), names)
        shares = np.abs(directions / (1 + np.abs(at)))[:, used]
        shares /= shares.max(axis=1, keepdims=True, initial=0.0)
        for name in names:
            gross = np.tensordot(shares, np.abs(parts[name]), 1)
            found[name] |= ((np.abs(net[name]) > _CANCELLED * gross) & (gross > 0)).any(axis=0)
    return found


def _moved(
    optimum: Optimum,
    theta: np.ndarray,
    directions: np.ndarray,
    names: tuple[str, ...],
    step: float = RELATIVE_STEP,
) -> dict[str, np.ndarray]:
    """Each element's slope along each non-zero direction, taken towards the box's inside."""
    space = optimum.likelihood.space
    directions = directions[directions.any(axis=1)].astype(float)
    directions /= np.max(np.abs(directions) / (1 + np.abs(theta)), axis=1, initial=0.0)[:, None]
    outside = (theta + step * directions > space.upper) | (theta + step * directions < space.lower)
    directions[outside.any(axis=1)] *= -1
    values = optimum.likelihood.natural(np.vstack([theta, theta + step * directions]), names)
    return {name: (value[1:] - value[0].astype(float)) / step for name, value in values.items()}


def _binomial_errors(p: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Of a table of frequencies; NaN at 0 and at 1."""
    rows = np.where((p > 0) & (p < 1), p, np.nan).reshape(counts.shape)
    return np.sqrt(rows * (1 - rows) / counts.sum(axis=1, keepdims=True)).reshape(p.shape)
