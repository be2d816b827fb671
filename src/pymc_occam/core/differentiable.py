"""Vector functions of the coordinates and the data, batched and with reverse-mode gradients."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from pymc_occam.core.differences import RELATIVE_STEP, central_differences
from pymc_occam.core.numerics import chunks
from pymc_occam.core.observed import Data


class Differentiable(Protocol):
    """A vector function of the coordinates and the data.

    `theta` is (batch, p). `weights` and each array of `data` have the same batch length, or
    one. ``data=None`` is the observed data. Invalid points give -inf or NaN, never an error.
    """

    @property
    def has_gradient(self) -> bool:
        """If not, `pullback` is never called and differences are taken."""

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        """The values, (batch, m)."""

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The values, and the gradient of their weighted sum, (batch, p)."""


@dataclass(frozen=True)
class Stacked:
    """The values of `first`, followed by the `size` values of `second`."""

    first: Differentiable
    second: Differentiable
    size: int

    @property
    def has_gradient(self) -> bool:
        return self.first.has_gradient and self.second.has_gradient

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        return np.hstack([self.first(theta, data), self.second(theta, data)])

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        values, gradient = self.first.pullback(theta, weights[:, : -self.size], data)
        more, slope = self.second.pullback(theta, weights[:, -self.size :], data)
        return np.hstack([values, more]), gradient + slope


@dataclass(frozen=True)
class Composition:
    """``outer(hstack([theta, inner(theta)]))``, where only `outer` has a gradient and is cheap."""

    inner: Differentiable
    outer: Differentiable


@dataclass(frozen=True)
class InequalityConstraints:
    """Limits inside the box: the likelihood is finite only where all of `slack` is positive.

    Attributes
    ----------
    edges
        The outcomes whose support depends on a parameter.
    declared
        The constraints that the user stated. Any other only keeps a distribution's argument valid.
    """

    slack: Differentiable
    edges: tuple[str, ...] = ()
    declared: tuple[str, ...] = ()

    def are_broken(self, theta: np.ndarray) -> bool:
        """Whether any of the points breaks one by more than rounding error."""
        return bool((self.slack(theta) < -1e-9).any())


def sketch_jacobian(
    function: Differentiable,
    theta: np.ndarray,
    width: int,
    rng: np.random.Generator,
    used: np.ndarray | bool = True,
    data: Data | None = None,
) -> np.ndarray:
    """Gradients of Gaussian combinations of the `used` values, which span the Jacobian's rows.

    `theta` holds copies of one point, as `sketch_points` gives them, and `data` a set for each.
    """
    size, rows = function(theta[:1]).shape[1], []
    steps = RELATIVE_STEP * np.where(theta[0] == 0, 1.0, np.abs(theta[0]))
    for part in chunks(len(theta), width):
        points, own = theta[part], select_data(data, part)
        weights = rng.standard_normal((len(points), size)) * used
        if function.has_gradient:
            rows.append(function.pullback(points, weights, own)[1])
        else:
            at = partial(function, data=own)
            rises = (central_differences(at, points, step) for step in np.diag(steps))
            rows.append(np.transpose([weighted_sum(x, weights) for x in rises]) / steps)
    return np.vstack(rows)


def sketch_points(theta: np.ndarray) -> np.ndarray:
    """A few more copies of a point than it has coordinates, so that a sketch has full rank."""
    return np.tile(theta, (len(theta) + 8, 1))


def select(batch: np.ndarray, members: np.ndarray | slice) -> np.ndarray:
    """Some members of a batch; a batch of one serves all."""
    return batch if len(batch) == 1 else batch[members]


def select_data(data: Data | None, members: np.ndarray | slice) -> Data | None:
    return None if data is None else tuple(select(part, members) for part in data)


@dataclass(frozen=True)
class DataSets:
    """The terms' weights and, unless those say everything, the data."""

    weights: np.ndarray
    data: Data | None = None

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, members: np.ndarray | slice) -> "DataSets":
        return DataSets(self.weights[members], select_data(self.data, members))

    def repeated(self, count: int) -> "DataSets":
        """Each so many times in a row; a batch of one serves all as it is."""
        return self if len(self) == 1 else self[np.repeat(np.arange(len(self)), count)]


def weighted_sum(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Row sums in which a term of weight zero is ignored, and an undefined sum is -inf."""
    with np.errstate(all="ignore"):
        total = np.vecdot(terms, weights)
        if np.isnan(total).any():
            total = np.vecdot(np.where(weights == 0, 0.0, terms), weights)
            total[np.isnan(total)] = -np.inf
    return total
