"""Predicts a refit from its weights, so that the maximiser mostly has only to confirm it.

Near a regular maximum each term is almost a polynomial in the steps along the fit's basis. The
coefficients of a weighted sum of terms then cost one matrix product.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from pymc_occam.optimize.optimum import Optimum

# The most monomials worth keeping at each degree, and the most coefficients in all.
_MONOMIALS = {4: 70, 3: 120, 2: 300}
_MOST_COEFFICIENTS = 2**24
_ROUNDS = 7
# The most that the polynomial may be off, in nats, and its maximum, in standard errors.
_MOST_MISFIT, _MOST_CHANGE = 0.05, 0.05


@dataclass(frozen=True)
class PolynomialSurrogate:
    """A polynomial for each term.

    Attributes
    ----------
    powers
        (monomials, k), by rising degree.
    coefficients
        (terms, monomials).
    """

    optimum: Optimum
    powers: np.ndarray
    coefficients: np.ndarray

    @classmethod
    def of(cls, optimum: Optimum, spread: float = 1.0) -> "PolynomialSurrogate | None":
        """None where no polynomial that can be afforded describes the likelihood.

        It is fitted to points that lie about `spread` standard errors from the maximum.
        """
        likelihood, k = optimum.likelihood, len(optimum.basis)
        counts = likelihood.observed.counts
        affordable = _MOST_COEFFICIENTS // len(counts)
        degrees = [
            d for d, most in _MONOMIALS.items() if math.comb(k + d, d) <= min(most, affordable)
        ]
        if not (k and degrees and likelihood.hints.smooth):
            return None
        powers = _powers(k, degrees[0])
        steps = np.random.default_rng(0).standard_normal((len(powers) + 4, k))
        steps = np.vstack([steps, -steps])
        points = optimum.displaced(spread * steps)
        terms = np.where(counts > 0, likelihood.terms_at(points), 0.0)
        if not np.isfinite(terms).all():
            return None
        design = _monomials(steps, powers)
        coefficients = np.linalg.pinv(design) @ terms
        misfit = np.std(design @ (coefficients @ counts) - terms @ counts)
        coefficients /= spread ** powers.sum(axis=1, keepdims=True)
        return cls(optimum, powers, coefficients.T) if misfit < _MOST_MISFIT else None

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """The predicted maximum under each row of weights, or the fit's if it is in doubt."""
        return self.optimum.displaced(np.nan_to_num(self.steps(weights @ self.coefficients)))

    def values(self, coefficients: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return np.vecdot(coefficients, _monomials(steps, self.powers))

    def steps(
        self, coefficients: np.ndarray, rounds: int = _ROUNDS, most_change: float = _MOST_CHANGE
    ) -> np.ndarray:
        """To the maximum of each polynomial, in standard errors; NaN if they do not settle."""
        powers, k = self.powers, self.powers.shape[1]
        lower = powers[powers.sum(axis=1) < powers[-1].sum()]
        index = {tuple(power): i for i, power in enumerate(powers)}
        raised = [[index[tuple(power + axis)] for power in lower] for axis in np.eye(k, dtype=int)]
        slopes = coefficients[:, raised] * (lower.T + 1)
        steps = change = np.zeros((len(slopes), k))
        with np.errstate(all="ignore"):
            # In this basis the curvature is nearly one, so the slope is Newton's step.
            for _ in range(rounds):
                change = np.matvec(slopes, _monomials(steps, lower))
                steps = steps + change
                if np.abs(change).max() < most_change / 100:
                    break
            settled = np.abs(change).max(axis=1, keepdims=True) < most_change
        return np.where(settled, steps, np.nan)


def _powers(k: int, degree: int) -> np.ndarray:
    factors = (itertools.combinations_with_replacement(range(k), d) for d in range(degree + 1))
    return np.array([np.bincount(np.array(x, int), minlength=k) for x in itertools.chain(*factors)])


def _monomials(steps: np.ndarray, powers: np.ndarray) -> np.ndarray:
    result = np.ones((len(steps), len(powers)))
    for step, power in zip(steps.T, powers.T, strict=True):
        result *= np.vander(step, power.max() + 1, increasing=True)[:, power]
    return result
