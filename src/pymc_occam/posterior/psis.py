"""A posterior's scores; and LOO and WAIC from a matrix of log-likelihoods, many units at a time.

LOO is by Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry 2024) with
ArviZ's choice of tail, so the two agree to rounding. Only the tail of the draws is ever sorted.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, softmax, stdtrit

from pymc_occam.core.observed import ObservedData

# No Pareto distribution is fitted to fewer draws, as in ArviZ.
_SHORTEST_TAIL = 5
# Stretches of the chains: long enough to be all but independent, and many enough for an error.
STRETCHES = 32


class UnitScores(NamedTuple):
    """One posterior's scores by unit, and the Monte Carlo errors of their totals.

    `p_latent` is the effective number of the latent variables that are integrated out. The scores
    by unit leave it out, of the lppd and of both penalties alike.
    """

    lppd: np.ndarray
    p_loo: np.ndarray
    pareto_k: np.ndarray
    p_waic: np.ndarray
    loo_mcse: float = np.nan
    waic_mcse: float = np.nan
    p_latent: float = 0.0


class Evidence(NamedTuple):
    """The log marginal likelihood, and its Monte Carlo error.

    `terms` are the posterior means of `observed`'s, and `vague` what vague priors cost.
    """

    value: float
    mcse: float
    terms: np.ndarray
    observed: ObservedData
    vague: dict[str, float]


def batch_error(sums: np.ndarray) -> float:
    """Of the total of independent sums. If they are few, it is widened so that two still cover."""
    return float(np.sqrt(len(sums) * sums.var(ddof=1)) * stdtrit(len(sums) - 1, ndtr(2)) / 2)


def score_units(log_likelihood: np.ndarray, efficiency: float) -> np.ndarray:
    """The rows lppd, p_loo, Pareto k and p_waic, from log-likelihoods of shape (units, draws).

    `efficiency` is the draws' effective number over their actual one. A unit with a draw of -inf
    has infinite penalties; one with a draw of NaN or +inf has no scores.
    """
    highest, lowest = log_likelihood.max(axis=1), log_likelihood.min(axis=1)
    scores = np.full((4, len(log_likelihood)), np.inf)
    with np.errstate(all="ignore"):
        ratios = np.exp(log_likelihood - highest[:, None])
        scores[0] = np.where(highest == -np.inf, highest, highest + np.log(ratios.mean(axis=1)))
        finite = np.isfinite(highest - lowest)
        regular = log_likelihood if finite.all() else log_likelihood[finite]
        elpd, scores[2, finite] = _leave_one_out(regular, efficiency)
        scores[1, finite] = scores[0, finite] - elpd
        scores[3, finite] = regular.var(axis=1, ddof=1)
    scores[1::2, finite & (highest == lowest)] = 0.0
    scores[:, ~(highest < np.inf)] = np.nan
    return scores


def influences_by_stretch(log_likelihood: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """By stretch of the draws, its contribution to the error of the total LOO and of WAIC."""
    centred = log_likelihood - log_likelihood.mean(axis=1, keepdims=True)
    stretches = np.arange(0, centred.shape[1], max(centred.shape[1] // STRETCHES, 1))
    squares = centred**2 - centred.var(axis=1, keepdims=True)
    of_loo, of_lppd = (softmax(x, axis=1) - 1 / centred.shape[1] for x in (-centred, centred))
    influences = copies @ np.stack([of_loo, of_lppd - squares / centred.shape[1]])
    return np.add.reduceat(influences, stretches, axis=1)


def pareto_limit(draws: np.ndarray) -> np.ndarray:
    """The largest Pareto k at which so many draws give a reliable estimate."""
    return np.minimum(1 - 1 / np.log10(draws), 0.7)


def smooth_weights(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The log weights with their tail smoothed, and that tail's Pareto k."""
    order = np.argsort(log_weights)[-1 - _tail_length(len(log_weights), 1.0) :]
    top, result = log_weights[order[-1]], log_weights.copy()
    [smoothed], [shape] = _smooth_tail(result[None, order[1:]] - top, result[order[:1]] - top)
    result[order[1:]] = smoothed + top
    return result, shape


def _tail_length(draws: int, efficiency: float) -> int:
    return int(3 * (draws / efficiency) ** 0.5 if draws * efficiency > 225 else draws / 5)


def _leave_one_out(log_likelihood: np.ndarray, efficiency: float) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's elpd and Pareto k. A draw's raw weight is the reciprocal of its likelihood."""
    draws = log_likelihood.shape[1]
    length = _tail_length(draws, efficiency)
    log_weights = np.partition(log_likelihood, length, axis=1)
    lowest = log_weights[:, : length + 1].min(axis=1)
    np.subtract(lowest[:, None], log_weights, out=log_weights)
    raw = np.sort(log_weights[:, :length], axis=1)
    smoothed, shape = _smooth_tail(raw, log_weights[:, length])

    total = np.exp(log_weights[:, length:]).sum(axis=1) + np.exp(smoothed).sum(axis=1)
    # Outside the tail, weight times likelihood is the same for every draw.
    products = np.logaddexp.reduce(smoothed - raw, axis=1, initial=np.log(draws - length))
    return lowest + products - np.log(total), shape


def _smooth_tail(raw: np.ndarray, cutoff: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorted log weights replaced by the quantiles of a fitted Pareto, and that Pareto's shape."""
    length = raw.shape[1]
    if length < _SHORTEST_TAIL:
        return raw, np.full(len(raw), np.inf)
    floor = np.exp(cutoff)[:, None]
    excess = np.exp(raw) - floor
    quartile = int(length / 4 - 0.5)
    shape, scale = _fit_pareto(excess, excess[:, quartile])
    # A weak prior draws the shape towards one half.
    shape = (length * shape + 5) / (length + 10)

    levels = np.log1p(-(np.arange(length) + 0.5) / length)
    quantiles = floor + (scale / shape)[:, None] * np.expm1(-shape[:, None] * levels)
    fitted = (excess[:, quartile] > excess[:, 0]) & np.isfinite(shape)
    # Tied weights have no tail to fit. Weights that only look tied have underflowed.
    unfitted = np.where(raw[:, quartile] - raw[:, 0] < 1e-9, np.nan, np.inf)
    smoothed = np.where(fitted[:, None], np.minimum(np.log(quantiles), 0.0), raw)
    return smoothed, np.where(fitted, shape, unfitted)


def _fit_pareto(excess: np.ndarray, quartile: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shape and scale by Zhang and Stephens (2009): a posterior mean of their ratio on a grid."""
    length = excess.shape[1]
    points = 30 + int(length**0.5)
    spread = np.sqrt(points / (np.arange(points) + 0.5)) - 1
    ratios = spread / (3 * quartile[:, None]) - 1 / excess[:, -1:]
    shapes = np.column_stack([np.log1p(r[:, None] * excess).mean(axis=1) for r in ratios.T])
    profile = length * (np.log(ratios / shapes) - shapes - 1)
    ratio = np.vecdot(softmax(profile, axis=1), ratios)
    shape = np.log1p(ratio[:, None] * excess).mean(axis=1)
    return shape, shape / ratio
