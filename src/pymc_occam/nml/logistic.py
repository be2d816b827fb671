"""Logistic regression without the graph: its fits, its volume, and its separable data sets."""

from functools import cached_property

import numpy as np
from scipy.special import gammaln, logsumexp, softmax

from pymc_occam.core.numerics import IN_MEMORY, chunk_size, chunks, unit_length
from pymc_occam.core.observed import Data
from pymc_occam.core.structure import LinearPredictor

# A log-likelihood above this, and so above ln ½, puts every row on its own side.
SEPARATED = -0.5
# Multiplications, some seconds' worth, after which the count is left to the simulation.
_MOST_WORK = 4e9
# The squared distance from a span within which a unit vector lies in it.
_IN_THE_SPAN = 1e-18
# An eigenvalue below this share of the largest is rounding error.
_RESOLVED = 1e-14


class Logistic:
    """Groups of two cells with affine logits, evaluated without the graph."""

    has_gradient = True

    def __init__(self, logits: LinearPredictor, trials: np.ndarray) -> None:
        self.trials = trials
        self.design = logits.matrix[::2] - logits.matrix[1::2]
        self.offset = logits.offset[::2] - logits.offset[1::2]

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        return self._parts(theta)[0]

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        logs, logit, odds = self._parts(theta)
        # The rarer cell's probability keeps its digits however small it is.
        first, second = weights[:, ::2], weights[:, 1::2]
        rare = (first + second) * odds / (1 + odds)
        return logs, np.where(logit > 0, rare - second, first - rare) @ self.design

    def scores(self, theta: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The log-likelihoods (sets, points) of data sets that each have many points."""
        first, trials = counts[:, ::2], counts[0, ::2] + counts[0, 1::2]
        logit = theta.reshape(-1, theta.shape[-1]) @ self.design.T + self.offset
        signed = np.matvec(logit.reshape(*theta.shape[:2], -1), first - trials / 2)
        size = np.abs(logit, out=logit)
        spread = size @ trials / 2
        odds = np.exp(np.maximum(np.negative(size, out=size), -40, out=size), out=size)
        return signed - (spread + np.log1p(odds, out=odds) @ trials).reshape(signed.shape)

    def information(self, theta: np.ndarray) -> np.ndarray:
        odds = np.exp(-np.minimum(np.abs(theta @ self.design.T + self.offset), 300))
        return self._weighted_squares(odds / (1 + odds) ** 2)

    def log_volume_at(self, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The log of an unbiased estimate of the volume in Fisher's metric, by log distance z.

        Far out, the information lies along lines on which p - 1 rows have logits near zero. So
        that many rows are drawn, then their logits from a density g, then a point on their line.
        By the Cauchy-Binet formula, the sum over all such sets of rows of their squared volume
        times their g is the sum of the principal minors of X'GX, which gives the weight.
        """
        parts = chunks(len(z), self.design.size, IN_MEMORY // 2)
        return np.concatenate([self._whitened._volume_on_lines(z[part, 0], rng) for part in parts])

    def _volume_on_lines(self, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        x, count, size = self.design, len(z), self.design.shape[1]
        axes, theta = np.zeros((count, size, size)), np.zeros((count, size))
        squares = np.tile(np.vecdot(x, x), (count, 1))
        log_weight = z + np.log(2) - gammaln(size)
        for j in range(size - 1):
            # Each row is drawn in proportion to its distance from the span of those before it.
            chances = np.cumsum(self.trials * np.sqrt(squares * (squares > _IN_THE_SPAN**0.5)), 1)
            row = np.sum(chances < chances[:, -1:] * rng.random((count, 1)), axis=1)
            axes[:, j] = _orthogonal(x[row], axes)
            logit = 2 * np.log(np.tan(np.pi / 2 * rng.random(count)))
            missing = logit - self.offset[row] - np.vecdot(x[row], theta)
            theta += (missing / np.vecdot(x[row], axes[:, j]))[:, None] * axes[:, j]
            squares -= (axes[:, j] @ x.T) ** 2
            log_weight += np.log(chances[:, -1])
        theta += np.exp(z)[:, None] * _orthogonal(rng.standard_normal((count, size)), axes)
        root = np.exp(-np.minimum(np.abs(theta @ x.T + self.offset), 300) / 2)
        deviations = root / (1 + root**2)
        information, cover = (
            np.maximum(np.linalg.eigvalsh(self._weighted_squares(w)), 0)
            for w in (deviations**2, deviations / np.pi)
        )
        minors = np.log(cover[:, 1:]).sum(1) + np.log1p(np.sum(cover[:, :1] / cover[:, 1:], 1))
        resolved = information[:, 0] > _RESOLVED * information[:, -1]
        return np.where(resolved, log_weight + np.log(information).sum(1) / 2 - minors, -np.inf)

    def _weighted_squares(self, weights: np.ndarray) -> np.ndarray:
        """X'WX for each row of weights, which count once for each trial."""
        weights, size = self.trials * weights, self.design.shape[1]
        if self._products is None:
            return (self.design.T * weights[:, None, :]) @ self.design
        return (weights @ self._products).reshape(-1, size, size)

    @cached_property
    def _whitened(self) -> "Logistic":
        """The same model in coordinates in which the design has orthogonal columns."""
        x = np.linalg.qr(unit_length(self.design, 0))[0] * np.sqrt(len(self.design))
        offset = self.offset - x @ (self.offset @ x) / len(x)
        matrix, offset = (np.stack([y, 0 * y], axis=1) for y in (x, offset))
        return Logistic(
            LinearPredictor(matrix.reshape(2 * len(x), -1), offset.ravel()), self.trials
        )

    def count_separable(self, mcse: float, rng: np.random.Generator) -> tuple[float, float] | None:
        """The log count of the separable data sets and its error; None if it cannot be found.

        Each adds exactly one to the normaliser, and with many coefficients they make up most of
        it. Some are so unlikely under every parameter that simulation would miss them. But they
        are the regions into which the rows' hyperplanes cut the parameter space. By Zaslavsky's
        theorem those are as many as the sets of rows with no broken circuit, which are sampled.
        """
        if not self.design.any(axis=1).all():
            return None
        rows, singular, _ = np.linalg.svd(unit_length(self.design, 0), full_matrices=False)
        rows = unit_length(rows[:, singular > 1e-11 * singular[0]], 1)
        count, rank = rows.shape
        if count == rank:
            return None
        # Half of the sets hold the first row, and are the others with it added.
        sizes = np.arange(rank)
        log_sets = gammaln(count) - gammaln(sizes + 1) - gammaln(count - sizes)
        step, hits, tries = min(chunk_size(rows.size, IN_MEMORY // 2), 500), 0, 0
        while tries * rows.size * rank < _MOST_WORK:
            hits += _unbroken(rows, rng.choice(sizes, step, p=softmax(log_sets)), rng).sum()
            tries += step
            if hits and (error := np.sqrt((1 - hits / (tries + 1)) / hits)) < mcse:
                return float(np.log(2 * hits / tries) + logsumexp(log_sets)), float(error)
        return None

    @cached_property
    def _products(self) -> np.ndarray | None:
        x = self.design
        small = x.size * x.shape[1] < 2 * IN_MEMORY
        return (x[:, :, None] * x[:, None, :]).reshape(len(x), -1) if small else None

    def _parts(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        logit = theta @ self.design.T + self.offset
        odds = np.exp(-np.minimum(np.abs(logit), 300))
        shared, logs = np.log1p(odds), np.empty((*logit.shape, 2))
        np.subtract(np.minimum(logit, 0), shared, out=logs[..., 0])
        np.subtract(logs[..., 0], logit, out=logs[..., 1])
        return logs.reshape(len(theta), -1), logit, odds


def _unbroken(rows: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Mask of the random sets whose every row is the first in the span of it and those after."""
    count, everyone = len(rows), np.arange(len(sizes))
    places = np.argsort(rng.random((len(sizes), count - 1)), axis=1)[:, : sizes.max()] + 1
    places = -np.sort(-np.where(np.arange(sizes.max()) < sizes[:, None], places, 0), axis=1)
    rest, unbroken = np.repeat(rows[None], len(sizes), axis=0), np.ones(len(sizes), dtype=bool)
    for place in places.T:
        pivot = rest[everyone, place]
        independent = np.vecdot(pivot, pivot) > _IN_THE_SPAN
        pivot = unit_length(pivot, 1)
        rest -= np.matvec(rest, pivot)[:, :, None] * pivot[:, None, :]
        first = np.argmax(np.vecdot(rest, rest) < _IN_THE_SPAN, axis=1)
        unbroken &= (place == 0) | (independent & (first == place))
    return unbroken


def _orthogonal(vectors: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Unit vectors, without their parts along some orthonormal axes."""
    return unit_length(vectors - np.vecmat(np.matvec(axes, vectors), axes), 1)
