"""The multinomial whose probabilities are all free."""

import math

import numpy as np
from scipy.special import gammaln, logsumexp

_TERMS_AT_ONCE = 1 << 16


def log_multinomial_complexity(n: int, categories: int) -> float:
    """The log NML normaliser of `n` trials, in about sqrt(n * categories) steps.

    The normaliser is a terminating hypergeometric series, whose term k is the one before times
    (1 - (k - 1)/n) (1 + (categories - 2)/k). Those ratios fall, so the sum can stop once the
    terms have shrunk past rounding error.
    """
    total = last = 0.0
    done, step = 0, min(_TERMS_AT_ONCE, 16 + math.isqrt(128 * n))
    while categories > 1 and done < n and last > total - 60:
        k = np.arange(done + 1, min(done + step, n) + 1, dtype=float)
        terms = last + np.cumsum(np.log1p((1 - k) / n) + np.log1p((categories - 2) / k))
        total, last, done = np.logaddexp(total, logsumexp(terms)), terms[-1], done + step
    return float(total)


def log_multinomial_volume(n: int, categories: int) -> float:
    """The log integral of the root determinant of the information in `n` trials."""
    if not n:
        return 0.0
    sphere = categories / 2 * np.log(np.pi) - gammaln(categories / 2)
    return float((categories - 1) / 2 * np.log(n) + sphere)


def log_jeffreys_sequence(counts: np.ndarray) -> float:
    """The log-probability of one sequence with these counts, under a Dirichlet(½) prior."""
    half = len(counts) / 2
    cells = np.sum(gammaln(counts + 0.5) - gammaln(0.5))
    return float(cells + gammaln(half) - gammaln(counts.sum() + half))
