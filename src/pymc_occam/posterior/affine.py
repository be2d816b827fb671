"""Affine maps from one density onto another, fitted by regressing their gradients on some draws.

That takes a few draws for each coordinate, where matching moments takes a few for each pair.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from pymc_occam.posterior.density import PosteriorDensity

# Rounds are Newton steps: after one of this squared length, the next would be negligible.
_MOST_ROUNDS, _LAST_STEP = 6, 0.5
# One round changes a curvature by at most this factor.
_TRUST = 10.0


def regression_size(size: int) -> int:
    """The draws that fit a map of so many coordinates."""
    return max(200, 4 * size)


@dataclass(frozen=True)
class Whitened:
    """Draws `x` and the gradients there, in coordinates ``centre + root @ x`` of unit curvature."""

    centre: np.ndarray
    root: np.ndarray
    x: np.ndarray
    slopes: np.ndarray

    @classmethod
    def of(cls, density: PosteriorDensity, u: np.ndarray) -> Self:
        """The mean curvature is the gradients' slope in the draws plus their scatter about it.

        That is exact for a Normal density. Their plain covariance would bias every map alike.
        """
        centre, spread = u.mean(axis=0), u.std(axis=0)
        x, slopes = (u - centre) / spread, np.nan_to_num(density.slope(u)[1]) * spread
        linear = np.linalg.lstsq(x, slopes - slopes.mean(axis=0))[0]
        scatter = np.cov(slopes - x @ linear, rowvar=False)
        bends, axes = np.linalg.eigh(scatter - (linear + linear.T) / 2)
        # Only walls could leave less, since no eigenvalue of a correlation matrix passes its size.
        lengths = np.maximum(bends, 1 / len(centre)) ** -0.5
        axes, whitener = axes * lengths, axes / lengths
        return cls(centre, spread[:, None] * axes, x @ whitener, slopes @ axes)

    def onto(self, other: PosteriorDensity) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the root with which the other density has the same gradients at `x`."""
        centre, root = self.centre, self.root
        for _ in range(_MOST_ROUNDS):
            residuals = other.slope(centre + self.x @ root.T)[1] @ root - self.slopes
            fitted = self._regression @ np.nan_to_num(residuals, posinf=0, neginf=0)
            bends, axes = np.linalg.eigh(np.eye(len(centre)) - (fitted[1:] + fitted[1:].T) / 2)
            bends = np.clip(bends, 1 / _TRUST, _TRUST)
            step = axes @ (fitted[0] @ axes / bends)
            centre, root = centre + root @ step, root @ (axes / np.sqrt(bends)) @ axes.T
            if step @ step + np.sum(np.log(bends) ** 2) / 2 < _LAST_STEP:
                break
        return centre, root

    @cached_property
    def _regression(self) -> np.ndarray:
        return np.linalg.pinv(np.insert(self.x, 0, 1.0, axis=1))
