"""Mixtures of multivariate Student distributions, fitted to weighted points."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import fdtri, gammaln, softmax

from pymc_occam.core.numerics import EPS

# The degrees of freedom among which a fit chooses, and the points to which it resamples.
_FREEDOMS, _FITTED_POINTS = (3.0, 6.0, 12.0, 40.0), 2000


@dataclass(frozen=True)
class StudentMixture:
    """By component. A point is ``centre + root @ t``, with t a standard Student vector."""

    shares: np.ndarray
    centres: np.ndarray
    roots: np.ndarray
    freedoms: np.ndarray

    @classmethod
    def single(cls, centre: np.ndarray, root: np.ndarray, freedom: float) -> "StudentMixture":
        return cls(np.ones(1), centre[None], root[None], np.array([freedom]))

    def joined(self, other: "StudentMixture", share: float) -> "StudentMixture":
        """This mixture, with `share` of its mass given to another."""
        return StudentMixture(
            np.concatenate([(1 - share) * self.shares, share * other.shares]),
            np.concatenate([self.centres, other.centres]),
            np.concatenate([self.roots, other.roots]),
            np.concatenate([self.freedoms, other.freedoms]),
        )

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        chosen = rng.choice(len(self.shares), count, p=self.shares)
        steps = student_draws((count, self.centres.shape[1]), self.freedoms[chosen], rng)
        return self.centres[chosen] + np.matvec(self.roots[chosen], steps)

    def stratified(self, batches: int, strata: int, rng: np.random.Generator) -> np.ndarray:
        """A draw for each batch from one stratum of component and radius, and then from the next.

        Near a mode the log-density is a function of the radius, so this removes most of its noise.
        """
        size, edges = self.centres.shape[1], np.cumsum(np.append(0.0, self.shares))
        marks = (np.arange(strata).repeat(batches) + rng.random(strata * batches)) / strata
        chosen = np.searchsorted(edges[1:-1], marks)
        levels = np.minimum((marks - edges[chosen]) / self.shares[chosen], 1 - EPS)
        steps = rng.standard_normal((len(marks), size))
        squares = size * fdtri(size, self.freedoms[chosen], levels)
        steps *= np.sqrt(squares / np.vecdot(steps, steps))[:, None]
        for part, (centre, root) in enumerate(zip(self.centres, self.roots, strict=True)):
            steps[chosen == part] = centre + steps[chosen == part] @ root.T
        return steps

    def log_density(self, z: np.ndarray) -> np.ndarray:
        return log_sum_exp(self.parts(z)[0], axis=0)

    def slope(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-density and its gradient."""
        logs, pulls, white = self.parts(z)
        total = log_sum_exp(logs, axis=0)
        pulls = pulls * np.exp(logs - total)
        return total, -np.sum((pulls[:, :, None] * white) @ self._whiteners, axis=0)

    def stiffness(self, z: np.ndarray) -> np.ndarray:
        """A positive definite stand-in for minus the Hessian of the log-density."""
        logs, pulls, _ = self.parts(z)
        precisions = self._whiteners.mT @ self._whiteners
        return np.tensordot(pulls * softmax(logs, axis=0), precisions, (0, 0))

    def parts(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By component: the log of its term, each point's weight in a fit, and the point in it."""
        white = (z - self.centres[:, None]) @ self._whiteners.mT
        squares, freedoms, size = np.vecdot(white, white), self.freedoms[:, None], z.shape[1]
        logs = self._log_factors[:, None] + student_log_density(squares, size, freedoms)
        return logs, (freedoms + size) / (freedoms + squares), white

    @cached_property
    def _whiteners(self) -> np.ndarray:
        return np.linalg.inv(self.roots)

    @cached_property
    def _log_factors(self) -> np.ndarray:
        return np.log(self.shares) - np.linalg.slogdet(self.roots)[1]


def log_sum_exp(logs: np.ndarray, axis: int) -> np.ndarray:
    """SciPy's spends most of its time on cases that do not arise here."""
    top = np.nan_to_num(logs.max(axis=axis, keepdims=True), neginf=0.0)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(logs - top).sum(axis=axis)) + top.squeeze(axis)


def student_draws(
    shape: tuple[int, ...], freedom: np.ndarray | float, rng: np.random.Generator
) -> np.ndarray:
    spreads = np.sqrt(freedom / rng.chisquare(freedom, shape[:-1]))
    return rng.standard_normal(shape) * spreads[..., None]


def student_log_density(squares: np.ndarray, size: int, freedom: np.ndarray | float) -> np.ndarray:
    """Of standard Student vectors, from their squared lengths."""
    power = (freedom + size) / 2
    constant = gammaln(power) - gammaln(freedom / 2) - size / 2 * np.log(np.pi * freedom)
    return constant - power * np.log1p(squares / freedom)


def effective_size(log_weights: np.ndarray) -> float:
    return float(1 / np.sum(softmax(log_weights) ** 2))


def systematic_sample(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The positions of so many equally weighted points, by systematic resampling."""
    edges = np.cumsum(weights)
    return np.searchsorted(edges[:-1], (np.arange(count) + rng.random()) * (edges[-1] / count))


def tempered(log_weights: np.ndarray, least: float) -> tuple[np.ndarray, bool]:
    """Weights flattened until they are worth `least` points, and whether that was needed."""
    power, least = 1.0, min(least, np.isfinite(log_weights).sum() / 2)
    while effective_size(power * log_weights) < least and power > 1e-12:
        power *= 0.8
    return softmax(power * log_weights), power < 1


def fit_mixture(
    z: np.ndarray, weights: np.ndarray, ess: float, rng: np.random.Generator
) -> StudentMixture:
    """The mixture with the best AIC, for points whose weights are worth so many plain ones."""
    size = z.shape[1]
    cost = (size + 1) * (size + 2) / 2
    z = z[systematic_sample(weights, _FITTED_POINTS, rng)]
    centre = np.median(z, axis=0)
    spread = np.diag(1.5 * np.median(np.abs(z - centre), axis=0) + 1e-300)

    def merit(mixture: StudentMixture) -> float:
        return ess * mixture.log_density(z).mean() - cost * len(mixture.shares)

    singles = [
        improve_mixture(StudentMixture.single(centre, spread, f), z, ess, 8) for f in _FREEDOMS
    ]
    best = single = max(singles, key=merit)
    for count in (2, 4, 8):
        if ess < 6 * cost * count:
            break
        centres = (z[rng.choice(len(z), count)] + single.centres) / 2
        roots, freedoms = (np.repeat(x, count, axis=0) for x in (single.roots, single.freedoms))
        split = StudentMixture(np.full(count, 1 / count), centres, roots, freedoms)
        best = max(best, improve_mixture(split, z, ess, 15), key=merit)
    return best


def improve_mixture(
    mixture: StudentMixture, z: np.ndarray, ess: float, steps: int
) -> StudentMixture:
    """EM. Each scatter is shrunk to the last one, so that none collapses on a few points."""
    size = z.shape[1]
    for _ in range(steps):
        logs, pulls, _ = mixture.parts(z)
        owned = softmax(logs, axis=0) / len(z) + 1e-300
        shares, pulls = owned.sum(axis=1), owned * pulls
        pulls /= pulls.sum(axis=1, keepdims=True)
        centres = pulls @ z
        # Whitened by the last root, the scatter is well conditioned whatever the units.
        white = np.linalg.solve(mixture.roots, (z - centres[:, None]).mT)
        scatter = (white * pulls[:, None, :]) @ white.mT
        level = np.trace(scatter, axis1=1, axis2=2)[:, None, None] / size
        trust = (shares * ess / (shares * ess + size))[:, None, None]
        scatter = trust * scatter + (1 - trust) * np.maximum(level, 0.3) * np.eye(size)
        shares = (shares + 1e-3) / (shares + 1e-3).sum()
        roots = mixture.roots @ np.linalg.cholesky(scatter)
        mixture = StudentMixture(shares, centres, roots, mixture.freedoms)
    return mixture
