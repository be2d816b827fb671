"""A likelihood times a density, as one more term for the maximiser."""

import numpy as np

from pymc_occam.likelihood.protocol import Differentiable, Likelihood, Walls
from pymc_occam.likelihood.sample import Data
from pymc_occam.likelihood.space import ParameterSpace
from pymc_occam.nml.counts import Derived
from pymc_occam.nml.proposal import Mixture
from pymc_occam.nml.warp import Warp


def with_unit_weight(weights: np.ndarray) -> np.ndarray:
    return np.hstack([weights, np.ones((len(weights), 1))])


class Lucky(Derived):
    """The likelihood times the luckiness function."""

    def __init__(self, base: Likelihood, luck: Differentiable) -> None:
        self.base, self.luck, self.terms = base, luck, self
        self.space, self.width, self.smooth = base.space, base.width, base.smooth
        self.has_gradient = base.terms.has_gradient and luck.has_gradient

    @property
    def walls(self) -> Walls | None:
        return self.base.walls

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        return np.hstack([self.base.terms(theta, data), self.luck(theta)])

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        terms, gradient = self.base.terms.pullback(theta, weights[:, :-1], data)
        luck, pull = self.luck.pullback(theta, weights[:, -1:])
        return np.hstack([terms, luck]), gradient + pull


class Posterior(Derived):
    """The likelihood times a mixture, in the warped coordinates."""

    def __init__(self, base: Likelihood, warp: Warp, prior: Mixture) -> None:
        self.base, self.warp, self.prior, self.terms = base, warp, prior, self
        self.width, self.has_gradient = base.width, base.terms.has_gradient
        infinity = np.full(base.space.size, np.inf)
        self.space = ParameterSpace(-infinity, infinity, prior.centres[0], base.space.labels)

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        terms = self.base.terms(self.warp.to_box(theta), data)
        return np.column_stack([terms, self.prior.log_density(theta)])

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        terms, gradient = self.base.terms.pullback(self.warp.to_box(theta), weights[:, :-1], data)
        density, pull = self.prior.slope(theta)
        return np.column_stack([terms, density]), gradient * self.warp.slope(theta) + pull

    def hessian(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None
    ) -> np.ndarray | None:
        if self.warp.bounded.any():
            return None
        hessian = self.base.hessian(theta, weights[:, :-1], data)
        return None if hessian is None else hessian - self.prior.stiffness(theta)
