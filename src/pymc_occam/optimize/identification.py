"""How many parameters the data could identify, and which directions they could not.

The Hessian at the maximum cannot say: it loses rank on a boundary and at coincident
components. The rank is a property of the model, so it is read at points in general position.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.linalg

from pymc_occam.core.differentiable import sketch_jacobian
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.errors import FitError, UnsupportedModelError
from pymc_occam.optimize.maximise import Maxima, maximise
from pymc_occam.optimize.multistart import TIE
from pymc_occam.optimize.starts import scatter, with_values

# A unit column this near the span of others is dependent: a little above the slopes' own error.
_RANK_TOLERANCE, _DIFFERENCED_RANK_TOLERANCE = 1e-11, 1e-7
# Each power of a covariate far from zero is nearer the span of the lower ones, by a constant ratio.
# So if one is lost, the last to be kept is within the root of the tolerance.
_NEARLY_LOST = 3 * np.sqrt(_RANK_TOLERANCE)
# Among exact slopes a true dependence leaves less than the first. Below the second, a column that
# is independent has too few digits left for an ascent to use; or the third, for one along kinks.
_DEPENDENT, _TOO_FAINT, _TOO_FAINT_AT_KINKS = 3e-13, 1e-10, 1e-6
# A parameter that cancels exactly leaves a column of rounding error, below this share of the rest.
_CANCELLED = 1e-14
# A unit column with a smaller coefficient than this has no part in a dependence.
_LEAST_PART = 1e-7
# Values at which a coordinate is tried for steps, and the relative move that crosses none.
_STEP_PROBES, _WITHIN_A_STEP = 16, 1e-9


class Identification(NamedTuple):
    """A set of continuous coordinates that is enough to reach every distribution nearby.

    Attributes
    ----------
    null
        Rows are directions in the box along which nothing changes at the point `at`.
    doubtful
        Mask of the coordinates in a dependence that may be only rounding's.
    """

    free: np.ndarray
    null: np.ndarray
    at: np.ndarray
    doubtful: np.ndarray | bool = False


def identify(likelihood: Likelihood, best: Maxima, rng: np.random.Generator) -> Identification:
    """The largest rank of the likelihood's sensitivities over a few points in general position."""
    space, hints, ranks = likelihood.space, likelihood.hints, []
    assert hints.jacobians is not None
    exact = likelihood.terms.has_gradient and not hints.noise
    for theta in _general_points(likelihood, best, rng):
        here = [
            _rank(likelihood, matrix, theta, exact and not i)
            for i, matrix in enumerate(hints.jacobians(theta, rng))
            if np.isfinite(matrix).all(axis=1).any()
        ]
        ranks += sorted(here, key=lambda x: x.free.sum())[:1]
        if here and not (ranks[-1].null.size or np.any(ranks[-1].doubtful)):
            break
    if not ranks:
        raise FitError(
            "The parameters could not be counted, as the likelihood has no finite gradient near "
            "its maximum. Rescale the covariates, or simplify the model."
        )
    found = max(ranks, key=lambda x: x.free.sum())
    if hints.pooled and found.null.size and not _regains_top(likelihood, best, found.free, rng):
        found = _across_points(likelihood, best, rng)
    # A nonlinear model may be ill-conditioned at one point; a design is so at all.
    elif all(np.any(x.doubtful) for x in ranks):
        raise FitError(
            f"The effect of {space.describe(np.asarray(found.doubtful))} is so like that of other "
            "parameters that rounding error hides the difference, as with powers of a date. Centre "
            "and scale each covariate, before forming any powers or products."
        )
    _refuse_steps(likelihood, best, found.null, rng)
    return found


def _regains_top(
    likelihood: Likelihood, best: Maxima, free: np.ndarray, rng: np.random.Generator
) -> bool:
    """Whether the free coordinates can make up for moves in all the others."""
    moved = np.where(free, best.theta, _around(likelihood, best, 2, rng))
    regained = maximise(likelihood, moved, likelihood.counts(), free=free).value
    return bool(regained.min() > best.value[0] - TIE - likelihood.hints.noise)


def _across_points(
    likelihood: Likelihood, best: Maxima, rng: np.random.Generator
) -> Identification:
    """The rank of gradients at many points, which misses only a redundancy that is not linear."""
    points = _around(likelihood, best, likelihood.space.size + 8, rng)
    points = np.vstack([best.theta, points[np.isfinite(likelihood.log_likelihood(points))]])
    used = likelihood.observed.counts > 0
    gradients = sketch_jacobian(likelihood.terms, points, likelihood.width, rng, used)
    # The steepest points must not drown the others.
    sizes = np.abs(gradients) / np.nanmedian(np.abs(gradients), axis=0)
    gradients /= np.nan_to_num(sizes, posinf=0).max(axis=1, keepdims=True)
    return _rank(likelihood, gradients, points[-1], exact=False)


def _around(
    likelihood: Likelihood, best: Maxima, count: int, rng: np.random.Generator
) -> np.ndarray:
    """So many points on the data's scale; and on the priors', as a corner has no scale."""
    drawn = np.where(likelihood.space.continuous, likelihood.prior_draws(count, rng), best.theta)
    return np.vstack([scatter(likelihood, best, np.ones(count), rng), drawn])


def _general_points(likelihood: Likelihood, best: Maxima, rng: np.random.Generator) -> np.ndarray:
    """Valid points about the maximum, and about the start, where nothing has saturated."""
    space = likelihood.space
    start = replace(best, theta=np.where(space.continuous, space.start, best.theta))
    # Close to a special point, cancellation would pass for rank: that is the last resort.
    for spreads in ([0.3, 1e-2], [1e-4], [0.0]):
        points = np.vstack([scatter(likelihood, x, np.array(spreads), rng) for x in (best, start)])
        points = points[np.isfinite(likelihood.log_likelihood(points))]
        if len(points):
            break
    return points


def count_choices(likelihood: Likelihood, theta: np.ndarray) -> int:
    """How many of the enumerated coordinates make any difference."""
    count = 0
    for index, values in likelihood.space.choices.items():
        points = with_values(theta, index, values)
        count += len(np.unique(likelihood.log_likelihood(points))) > 1
    return count


def _rank(
    likelihood: Likelihood, jacobian: np.ndarray, theta: np.ndarray, exact: bool
) -> Identification:
    """By a pivoted QR factorisation, whatever the columns' units."""
    continuous, size = likelihood.space.continuous, len(theta)
    matrix = jacobian[np.isfinite(jacobian).all(axis=1)] * continuous
    norms = np.linalg.norm(matrix, axis=0)
    effect = norms * np.maximum(np.abs(theta), 1.0)
    norms = np.where(effect > _CANCELLED * min(effect.max(), np.sqrt(matrix.size)), norms, np.inf)
    triangle, order = scipy.linalg.qr(matrix / norms, mode="r", pivoting=True)
    distance = np.zeros(size)
    distance[order[: min(triangle.shape)]] = np.abs(np.diagonal(triangle))
    tolerance = _RANK_TOLERANCE if likelihood.terms.has_gradient else _DIFFERENCED_RANK_TOLERANCE
    rank = int(np.sum(free := distance > tolerance))
    null = np.zeros((size - rank, size))
    null[np.arange(len(null)), order[rank:]] = 1.0
    solved = scipy.linalg.solve_triangular(triangle[:rank, :rank], triangle[:rank, rank:])
    null[:, order[:rank]] = -np.where(np.abs(solved) > _LEAST_PART, solved, 0.0).T
    null = null[continuous[order[rank:]]]
    least = _TOO_FAINT if likelihood.hints.smooth else _TOO_FAINT_AT_KINKS
    faint = exact & (distance > _DEPENDENT) & (distance < least)
    suspect = faint | (free & (distance < _NEARLY_LOST))
    doubtful = faint | null[null[:, suspect].any(axis=1)].any(axis=0)
    return Identification(free, null / np.where(np.isinf(norms), 1.0, norms), theta, doubtful)


def _refuse_steps(
    likelihood: Likelihood, best: Maxima, null: np.ndarray, rng: np.random.Generator
) -> None:
    """A coordinate with no slope that still matters cannot be climbed."""
    for index in np.nonzero(null[np.count_nonzero(null, axis=1) == 1])[1]:
        draws = likelihood.prior_draws(_STEP_PROBES, rng)
        terms, nudged = (
            likelihood.terms(with_values(best.theta[0], int(index), draws[:, index] * factor))
            for factor in (1, 1 + _WITHIN_A_STEP)
        )
        valid = np.isfinite(terms).all(axis=1)
        if len(np.unique(terms[valid], axis=0)) > 1 and (terms == nudged)[valid].all():
            raise UnsupportedModelError(
                f"The likelihood changes with {likelihood.space.labels[index]!r} only in steps, "
                "so no slope leads to its maximum. Make it a discrete parameter with a few "
                "values, or replace the step by a smooth one such as a sigmoid."
            )
