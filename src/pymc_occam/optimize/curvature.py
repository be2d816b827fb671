"""Curvature, held as a basis whose columns are one standard error long and conjugate.

Differences are taken along the last basis, not along the axes. Each measurement is thus made
where the problem is already well scaled, and two or three resolve any conditioning.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack

from pymc_occam.core.differences import difference_step, generic_direction
from pymc_occam.core.numerics import EPS
from pymc_occam.optimize.objective import Objective

# Differences cannot tell smaller relative eigenvalues from zero.
_RESOLUTION = 1e-7
# A measurement with one below this is repeated.
_FLAT = 1e-4
# Beyond this size Cholesky's method is tried first, as it is ten times quicker than eigenvectors.
_LARGE = 100
# One measurement lengthens a column at most so many times, since its flatness may be rounding.
_MOST_GROWTH = 1e4
# A second difference is made long enough to be so many times the values' error.
_SIGNAL_TO_NOISE = 1e3
# It is trusted if no curvature differs from what was expected by more than this logarithm.
_MOST_MISFIT = 2.0
# Noise is read from differences of this order, at steps of so many standard errors. Below the last
# number, as a share of the value, it is rounding.
_ORDER, _ROUGHNESS_STEP, _LEAST_NOISE = 6, 0.02, 1e-12
# A ridge below this asks for all the digits that can be had.
UNDAMPED = 1e-13


@dataclass(frozen=True, eq=False)
class Curvature:
    """For each member: ``basis @ basis.T`` is the inverse of the Hessian's absolute value.

    Attributes
    ----------
    saddle
        The first column is a direction in which the objective curves upward.
    settled
        The old basis was close enough for the measurement to be trusted.
    exact
        The likelihood supplied its own Hessian, which is much cheaper than differences.
    shortened
        A difference overshot, perhaps into a region where the objective is not finite.
    gradient
        A better gradient than the ascent's, if the measurement gave one.
    """

    basis: np.ndarray
    saddle: np.ndarray
    settled: np.ndarray
    exact: bool
    shortened: np.ndarray | bool = False
    gradient: np.ndarray | None = None


def measure(
    objective: Objective,
    u: np.ndarray,
    members: np.ndarray,
    gradient: np.ndarray,
    basis: np.ndarray,
    ridge: float,
    noisy: np.ndarray,
) -> Curvature:
    """Measure the curvature at `u` from a rough `basis`, with long steps for `noisy` members."""
    hessian = objective.hessian(u, members, gradient)
    if hessian is not None and np.isfinite(hessian).all():
        found, worst = _rebased(basis, -basis.mT @ hessian @ basis, ridge, exact=True)
        # A Hessian formed along the axes has lost what lies beyond the square of this.
        if worst < 1e5 or ridge > UNDAMPED:
            return found
    problem, used, slopes = objective.problem, basis.copy(), None
    if problem.terms.has_gradient:
        local = _from_gradients(objective, u, members, gradient, used, noisy)
    else:
        local, slopes = _from_values(objective, u, members, used, noisy)
    found = _rebased(used, local, ridge, exact=False)[0]
    found = replace(found, shortened=(used != basis).any(axis=(1, 2)))
    if slopes is None:
        return found
    # Values lose digits faster than gradients do, so the old basis must have been nearly right.
    misfit = np.abs(np.log(np.abs(np.linalg.eigvalsh(_within(local, 1e150)))))
    found = replace(found, settled=found.settled & (misfit.max(axis=1) < _MOST_MISFIT))
    if not problem.hints.noise:
        return found
    # Amid noise, only steps as long as these give a slope.
    better, gradient = found.settled & ~found.shortened, gradient.copy()
    gradient[better] = np.matvec(np.linalg.pinv(used[better].mT, rtol=1e-300), slopes[better])
    return replace(found, gradient=gradient)


def _rebased(
    basis: np.ndarray, local: np.ndarray, ridge: float, exact: bool
) -> tuple[Curvature, float]:
    """The new curvature, from minus the Hessian in the old basis; and its worst error inflation."""
    local = _within((local + local.mT) / 2, 1e150)

    diagonal = np.sqrt(np.abs(np.diagonal(local, axis1=1, axis2=2)))
    inert = ~local.any(axis=1)
    scale = np.where(inert, 1.0, np.maximum(diagonal, 1 / _MOST_GROWTH))
    root, flat, saddle = _inverse_root(
        local / scale[:, :, None] / scale[:, None, :] + inert[:, :, None] * np.eye(len(scale.T))
    )
    turned = (basis / scale[:, None, :]) @ root
    settled = ~flat & (scale.min(axis=1) > 1 / _MOST_GROWTH)
    if not exact:
        settled &= scale.max(axis=1) < 1e3
    stretched = _within(_standardised(turned), 1e30)
    found = Curvature(_damped(turned, stretched, ridge), saddle, settled, exact)
    return found, float(np.abs(stretched).max())


def _inverse_root(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A root of the inverse of each one's absolute value; and which are flat, and which saddles."""
    if matrices.shape[1] > _LARGE and len(matrices) == 1:
        factor, failed = lapack.dpotrf(matrices[0])
        if not failed and np.square(root := lapack.dtrtri(factor)[0]).sum() < 1 / _FLAT:
            return root[None], np.zeros(1, dtype=bool), np.zeros(1, dtype=bool)
    eigenvalues, vectors = np.linalg.eigh(matrices)
    magnitude = np.maximum(np.abs(eigenvalues), _RESOLUTION)
    root = vectors / np.sqrt(magnitude)[:, None, :]
    return root, ~(magnitude.min(axis=1) > _FLAT), eigenvalues[:, 0] < -1e-5


def _within(x: np.ndarray, limit: float) -> np.ndarray:
    """Clipped, with zero for NaN. On small arrays this is far quicker than NumPy's own."""
    return np.where(np.isnan(x), 0.0, np.minimum(np.maximum(x, -limit), limit))


def scaled_to_fall(
    height: Callable[[np.ndarray], np.ndarray], centre: np.ndarray, basis: np.ndarray
) -> np.ndarray:
    """Scale each column to a fall of half a nat, where a kink or a constraint hides curvature.

    `height` takes points of shape (members, points, coordinates).
    """
    for _ in range(8):
        heights = height(centre[:, None] + np.hstack([0 * centre[:, None], basis.mT, -basis.mT]))
        falls = (heights[:, :1] - heights[:, 1:]).reshape(len(centre), 2, -1).min(axis=1)
        factors = (0.5 / np.maximum(np.nan_to_num(falls, nan=0.5, neginf=0.5), 5e-3)) ** 0.5
        if np.allclose(factors, 1, atol=0.2):
            break
        basis = basis * np.maximum(factors, 0.3)[:, None, :]
    return basis


def error_inflation(basis: np.ndarray) -> np.ndarray:
    """Each coordinate's standard error over its conditional one: the root of its VIF."""
    return np.linalg.norm(_standardised(basis), axis=-1)


def _standardised(basis: np.ndarray) -> np.ndarray:
    """The basis in units of each coordinate's conditional standard error."""
    return basis / conditional_errors(basis)[..., None]


def conditional_errors(basis: np.ndarray) -> np.ndarray:
    """Each coordinate's standard error when all the others are held."""
    marginal = np.linalg.norm(basis, axis=-1)
    rows = _within(basis / marginal[..., None], np.finfo(float).max)
    try:
        inverse = np.linalg.inv(rows)
    except np.linalg.LinAlgError:  # One member's basis has lost its rank to rounding.
        inverse = np.linalg.pinv(rows, rtol=1e-300)
    return marginal / np.linalg.norm(inverse, axis=-2)


@np.errstate(all="ignore")
def roughness(objective: Objective, basis: np.ndarray) -> float:
    """The noise in the values near `objective.pinned`, from differences that remove their trend.

    An adaptive solver's result jumps wherever it changes its steps. Mere rounding counts as zero.
    """
    [u] = objective.to_free(objective.pinned)
    step = np.fmin(_ROUGHNESS_STEP * conditional_errors(basis), 1e-3 * (1 + np.abs(u)))
    line = np.arange(1, 2 * _ORDER + 1)[:, None] * step * generic_direction(len(u))
    values = objective.value(u + line, np.zeros(len(line), dtype=int))
    noise = np.abs(np.diff(values, _ORDER)).max() / math.comb(_ORDER - 1, _ORDER // 2)
    return float(noise) if _LEAST_NOISE * (1 + np.abs(values[0])) < noise < np.inf else 0.0


def _from_gradients(
    objective: Objective,
    u: np.ndarray,
    members: np.ndarray,
    gradient: np.ndarray,
    basis: np.ndarray,
    noisy: np.ndarray,
) -> np.ndarray:
    """Minus the Hessian in the basis, whose columns are shortened where they overshoot."""
    count, size = u.shape
    change = np.zeros((count, size, size))
    least = np.maximum(np.where(noisy, 0.1, 1e-6), 3 * np.sqrt(objective.problem.hints.noise))
    rows, columns = np.nonzero(np.ones((count, size), dtype=bool))
    for attempt in range(6):
        direction = basis[rows, :, columns]
        step = _step_along(direction, u[rows], least[rows]) * (-1) ** attempt
        value, moved = objective(u[rows] + step * direction, members[rows])
        slope = (gradient[rows] - moved) / step
        # The step's squared length in standard errors, against the distance still to climb.
        reach = np.abs(np.vecdot(slope, direction)) * step[:, 0] ** 2
        allowed = 1 + 1e-6 * np.abs(value)
        valid = np.isfinite(value) & np.isfinite(slope).all(axis=1) & (reach < allowed)
        change[rows[valid], :, columns[valid]] = slope[valid]
        rows, columns = rows[~valid], columns[~valid]
        if not rows.size:
            break
        basis[rows, :, columns] *= 1e-2 if attempt < 2 else 1e-5
    return basis.mT @ change


def _from_values(
    objective: Objective, u: np.ndarray, members: np.ndarray, basis: np.ndarray, noisy: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The same by central second differences; and the slopes along the basis."""
    count, size = u.shape
    centre = objective.value(u, members)
    noise = objective.problem.hints.noise + EPS * np.abs(centre)
    least = np.maximum(np.where(noisy, 0.1, 1e-3), np.sqrt(_SIGNAL_TO_NOISE * noise))

    def both_ways(rows: np.ndarray, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ahead, behind = (objective.value(u[rows] + x, members[rows]) for x in (moves, -moves))
        return 2 * centre[rows] - ahead - behind, (ahead - behind) / 2

    steps, (falls, rises) = np.ones((count, size)), np.zeros((2, count, size))
    rows, columns = np.nonzero(steps)
    for attempt in range(6):
        direction = basis[rows, :, columns]
        step = _step_along(direction, u[rows], least[rows])
        fall, rise = both_ways(rows, step * direction)
        valid = np.abs(fall) < 1 + 1e-6 * np.abs(centre[rows])
        done = rows[valid], columns[valid]
        steps[done], falls[done], rises[done] = step[valid, 0], fall[valid], rise[valid]
        rows, columns = rows[~valid], columns[~valid]
        if not rows.size:
            break
        basis[rows, :, columns] *= 1e-2 if attempt < 2 else 1e-5
    moves, (i, j) = basis.mT * steps[:, :, None], np.triu_indices(size, 1)
    diagonals = (moves[:, i] + moves[:, j]).reshape(-1, size)
    together = both_ways(np.repeat(np.arange(count), len(i)), diagonals)[0].reshape(count, len(i))
    local = falls[:, :, None] * np.eye(size)
    cross = (together - falls[:, i] - falls[:, j]) / 2
    local[:, i, j] = local[:, j, i] = np.where(np.isfinite(cross), cross, 0.0)
    return local / steps[:, :, None] / steps[:, None, :], rises / steps


def _step_along(direction: np.ndarray, u: np.ndarray, least: np.ndarray) -> np.ndarray:
    """In multiples of each direction. The coordinate that resolves the step best is enough."""
    steps = difference_step(u, direction, least[:, None])
    return np.minimum(np.where(direction == 0, np.inf, steps).min(axis=1, keepdims=True), 0.5)


def _damped(basis: np.ndarray, stretched: np.ndarray, ridge: float) -> np.ndarray:
    """Add `ridge` times the Hessian's diagonal, so that no step runs away along a flat valley."""
    stretched = stretched * np.sqrt(ridge)
    needed = np.abs(stretched).max(axis=(1, 2)) > 0.03
    if needed.any():
        _, singular, vectors = np.linalg.svd(stretched[needed])
        basis[needed] = basis[needed] @ (vectors.mT / np.hypot(1, singular)[:, None, :]) @ vectors
    return basis
