"""Normal regression with free coefficients, whose maximum for any data is a projection."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_occam.core.numerics import unit_length


class ScaleCoordinate(NamedTuple):
    """The factor is this coordinate, or with `exponential` its exponential, to the `power`."""

    position: int
    power: float
    exponential: bool


@dataclass(frozen=True)
class NormalRegression:
    """By term: a datum is Normal, with the mean ``design @ beta + offset`` and one of the `scales`.

    Attributes
    ----------
    counted
        Mask of the terms that are scored.
    coefficients
        The coordinate of each column of the design.
    scale
        If the scales have a common factor that is free too, the coordinate that sets it.
    logarithmic
        It is the datum's logarithm that is Normal.
    """

    design: np.ndarray
    offset: np.ndarray
    scales: np.ndarray
    counted: np.ndarray
    coefficients: np.ndarray
    scale: ScaleCoordinate | None
    logarithmic: bool

    @property
    def has_scale(self) -> bool:
        return self.scale is not None

    @cached_property
    def basis(self) -> np.ndarray:
        """Orthonormal columns that span the design, once each row is divided by its scale."""
        x = self.design * (self.counted / self.scales)[:, None]
        vectors, values, _ = np.linalg.svd(unit_length(x, 0), full_matrices=False)
        return vectors[:, values > 1e-11]

    def standardised(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a batch of data: less their offsets and over their scales; and the log-Jacobians."""
        if not self.counted.all():
            values = np.where(self.counted, values, 1.0)
        jacobians = -np.log(self.scales)[None] * self.counted
        if self.logarithmic:
            values = np.log(values)
            jacobians = jacobians - values
        z = values - self.offset
        z *= self.counted / self.scales
        return z, jacobians

    def residuals(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same, less their projections on the design."""
        z, jacobians = self.standardised(values)
        z -= z @ self.basis @ self.basis.T
        return z, jacobians

    def maximum(self, values: np.ndarray) -> np.ndarray:
        """The greatest log-likelihood of each of a batch of data."""
        residuals, jacobians = self.residuals(values)
        n, squares = self.counted.sum(), np.vecdot(residuals, residuals)
        misfit = n * (1 + np.log(squares / n)) if self.has_scale else squares
        return jacobians.sum(axis=1) - (n * np.log(2 * np.pi) + misfit) / 2
