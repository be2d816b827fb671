"""Newton's method for thousands of small, smooth problems whose curvature comes with their slope.

`maximise` measures curvature by differences and factorises it into eigenvectors, which for a few
parameters costs far more than the likelihood does. Here a step is one evaluation and one small
solve. Steps are damped as in Levenberg and Marquardt's method, and kept inside the box by adding
each coordinate's slope over its room to the diagonal, which is affine scaling.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from pymc_occam.core.differences import FORWARD_STEP, forward_jacobian
from pymc_occam.core.differentiable import select, select_data, weighted_sum
from pymc_occam.core.likelihood import Problem
from pymc_occam.core.numerics import IN_CACHE, chunks
from pymc_occam.core.observed import Data
from pymc_occam.core.space import ParameterSpace
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.maximise import Maxima
from pymc_occam.optimize.multistart import Multistart

# The values (m,), their gradients (m, p), and minus their Hessians or a stand-in (m, p, p).
type Quadratics = tuple[np.ndarray, np.ndarray, np.ndarray]

# Relative to the diagonal: the first damping, and the most at which an ascent may end.
_FIRST_DAMPING, _LAST_DAMPING = 1e-2, 1e-3
# The factors by which the damping changes, and by which a step that failed is shortened.
_DAMPING_FACTOR, _CONTRACTION = 8.0, 3.0
# A step takes at most this share of the way to a bound.
_TO_THE_BOUND = 0.99
# A step that gains fewer nats than this is near enough to the top for its secant to be of use.
_NEAR = 0.1
# Powell's bound on how far one update may flatten the curvature along its step.
_FLATTEST = 0.2


@np.errstate(all="ignore")
def newton(
    measure: Callable[[np.ndarray, np.ndarray], Quadratics],
    starts: np.ndarray,
    space: ParameterSpace,
    settings: AscentSettings,
    exact: bool = False,
) -> Maxima:
    """Climb from each start. `measure` takes points, and the position of each among the starts.

    Unless the curvature is `exact`, it is corrected near the top by the BFGS update.
    """
    theta, (count, size) = starts.copy(), starts.shape
    value, g, matrix = measure(theta, np.arange(count))
    converged, i = np.zeros(count, dtype=bool), np.flatnonzero(np.isfinite(value))
    x, g, matrix, diagonal = theta[i], g[i], matrix[i], np.arange(size)
    damping, length = np.full(len(i), settings.ridge if exact else _FIRST_DAMPING), np.ones(len(i))
    for _ in range(settings.passes):
        below, above = space.lower - x, space.upper - x
        barrier = np.abs(g) / np.maximum(np.where(g > 0, above, -below), 1e-300)
        added = barrier + damping[:, None] * np.abs(matrix[:, diagonal, diagonal])
        step = solve_positive(matrix, added, g)
        gain = np.vecdot(step, g) / 2
        level = gain < settings.tolerance
        converged[i] = done = level & (damping < _LAST_DAMPING)
        going = ~done & np.isfinite(gain) & (length > 1e-18)
        if not going.all():
            state = (i, x, g, matrix, damping, length, step, level, below, above)
            i, x, g, matrix, damping, length, step, level, below, above = (y[going] for y in state)
        if not i.size:
            break
        step = np.clip(length[:, None] * step, _TO_THE_BOUND * below, _TO_THE_BOUND * above)
        height, slope, bend = measure(x + step, i)
        rise = height - value[i]
        rose = (rise > 0) & np.isfinite(slope).all(axis=1)
        if not exact and (j := np.flatnonzero(rose & (rise < _NEAR))).size:
            bend[j] = _updated(matrix[j], step[j], (g - slope)[j])
        good = rose & (rise > 0.25 * np.vecdot(step, g))
        change = np.where(good | level, 1 / _DAMPING_FACTOR, np.where(rose, 1, _DAMPING_FACTOR))
        damping = np.maximum(damping * change, settings.ridge)
        length = np.where(rose, np.minimum(4 * length, 1), length / _CONTRACTION)
        x[rose], g[rose], matrix[rose] = (x + step)[rose], slope[rose], bend[rose]
        theta[i], value[i[rose]] = x, height[rose]
    return Maxima(theta, value, converged, np.empty((count, 0, 0)), np.zeros(count, dtype=bool))


def solve_positive(matrices: np.ndarray, added: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve symmetric systems, with `added` on their diagonals, by Gaussian elimination.

    Each pivot is replaced by its size, so that the result leads uphill whatever the curvature.
    The batch is the last axis here, which for small matrices is far quicker than LAPACK.
    """
    a, b = matrices.transpose(1, 2, 0).copy(), right.T.copy()
    size = len(b)
    least = 1e-15 * np.abs(a[np.arange(size), np.arange(size)]) + 1e-300
    for k in range(size):
        pivot = np.maximum(np.abs(a[k, k] + added[:, k]), least[k])
        factors = a[k, k + 1 :] / pivot
        a[k + 1 :, k + 1 :] -= factors[:, None] * a[k, k + 1 :]
        b[k + 1 :] -= factors * b[k]
        a[k, k + 1 :], b[k] = factors, b[k] / pivot
    for k in reversed(range(size - 1)):
        b[k] -= np.einsum("ij,ij->j", a[k, k + 1 :], b[k + 1 :])
    return b.T


def _updated(matrix: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The BFGS update with Powell's damping, which keeps the matrix positive definite."""
    along = np.matvec(matrix, step)
    expected, found = (np.vecdot(step, x)[:, None] for x in (along, change))
    share = np.where(
        found < _FLATTEST * expected, (1 - _FLATTEST) * expected / (expected - found), 1.0
    )
    change = share * change + (1 - share) * along
    new, old = change / np.sqrt(np.vecdot(step, change))[:, None], along / np.sqrt(expected)
    update = new[:, :, None] * new[:, None, :] - old[:, :, None] * old[:, None, :]
    return matrix + np.where(np.isfinite(new + old).all(axis=1)[:, None, None], update, 0.0)


def score(
    problem: Problem,
    theta: np.ndarray,
    counts: np.ndarray,
    trials: np.ndarray,
    data: Data | None = None,
) -> Quadratics:
    """For terms that are the log-probabilities of cells, with the information as the curvature.

    `trials` has, for each cell, the number of trials that could have fallen in it.
    """
    (count, size), found = theta.shape, []
    for part in chunks(count, problem.width * (size + 1), 2 * IN_CACHE):
        own = select_data(data, np.repeat(np.arange(count)[part], size + 1))
        logs, slopes = forward_jacobian(
            partial(problem.terms, data=own), theta[part], problem.space
        )
        seen = select(counts, part)
        # Observed counts make the curvature right for a poor fit, and expected ones keep it
        # positive definite beside empty cells.
        weights = (seen + select(trials, part) * np.exp(logs)) / 2
        information = (slopes * weights[:, None]) @ slopes.mT
        found.append((weighted_sum(logs, seen), np.matvec(slopes, seen), information))
    value, gradient, information = map(np.concatenate, zip(*found, strict=True))
    return value, gradient, information


class ScoringSearch(Multistart):
    """A search by Fisher's method of scoring. `trials` are as in `score`, by member."""

    def __init__(
        self,
        problem: Problem,
        weights: np.ndarray,
        data: Data | None,
        settings: AscentSettings,
        passes: int,
        trials: np.ndarray,
    ) -> None:
        super().__init__(problem, weights, data, settings, passes)
        self.trials = trials

    def _ascend(
        self,
        theta: np.ndarray,
        members: np.ndarray,
        settings: AscentSettings,
        basis: np.ndarray | None = None,
        free: np.ndarray | None = None,
    ) -> tuple[Maxima, np.ndarray]:
        def measure(theta: np.ndarray, i: np.ndarray) -> Quadratics:
            counts, trials = (select(x, members[i]) for x in (self.weights, self.trials))
            return score(self.problem, theta, counts, trials, select_data(self.data, members[i]))

        found = newton(measure, theta, self.problem.space, replace(settings, ridge=FORWARD_STEP))
        return found, self._heights(found, members)
