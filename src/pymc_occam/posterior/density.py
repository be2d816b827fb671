"""A posterior as a density on unbounded coordinates, and weighted draws from one."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtr, ndtri

from pymc_occam.core.differentiable import Differentiable, Stacked
from pymc_occam.core.likelihood import Likelihood, Problem, SearchHints
from pymc_occam.core.observed import Data
from pymc_occam.core.space import ParameterSpace
from pymc_occam.core.student_mixture import (
    StudentMixture,
    systematic_sample,
)
from pymc_occam.core.transforms import UnconstrainingTransform
from pymc_occam.marginal.integral import Integral
from pymc_occam.marginal.propagation import Propagation
from pymc_occam.optimize.objective import Objective
from pymc_occam.posterior.psis import batch_error
from pymc_occam.pymc_model.prior import Prior

# A scale may lie so many factors of e from its start, whatever the data's units.
REACH = 120.0


class Estimate(NamedTuple):
    """A value in nats, and its Monte Carlo standard error."""

    value: float
    mcse: float


class Draws(NamedTuple):
    """Weighted points of a density. Those in different `batches` are independent.

    Attributes
    ----------
    heights
        The log-density at each point.
    log_mass
        The log of the density's integral, if the method gives it.
    fault
        Which diagnostic has failed, in words; empty if none has.
    proposal, lost
        If they are an importance sample: its source, and the share of it that had no weight.
    """

    u: np.ndarray
    weights: np.ndarray
    heights: np.ndarray
    batches: np.ndarray
    log_mass: Estimate | None = None
    fault: str = ""
    proposal: StudentMixture | None = None
    lost: float = 0.0

    @property
    def effective_size(self) -> float:
        return float(1 / (self.weights @ self.weights))

    def error(self, influence: np.ndarray) -> float:
        """The standard error of a sum of the draws' contributions, by the method of batches."""
        sums = np.bincount(self.batches, influence)
        return batch_error(sums) if len(sums) > 1 else 0.0

    def where(self, kept: np.ndarray) -> "Draws":
        u, weights, heights, batches = (
            x[kept] for x in (self.u, self.weights, self.heights, self.batches)
        )
        return self._replace(u=u, weights=weights, heights=heights, batches=batches)

    def equally_weighted(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """So many of the points, resampled, in random order."""
        return self.u[rng.permutation(systematic_sample(self.weights, count, rng))]


class PosteriorDensity(Problem):
    """The likelihood's terms and then the log prior; with no likelihood, the prior alone.

    A discrete parameter's coordinate is a standard Normal cut into equally likely intervals, one
    for each of its values. The sum of the terms under `weights` is the log-density. If the
    likelihood is `concave`, only a conflict between it and the prior can make a second mode.
    `cost` is about the number of elements that one evaluation touches.
    """

    constraints = None

    def __init__(
        self, prior: Prior, likelihood: Likelihood | None = None, concave: bool = False
    ) -> None:
        self.prior, self.likelihood, self.concave = prior, likelihood, concave
        self._transform = UnconstrainingTransform(prior.space, REACH)
        self._discrete = np.isin(np.arange(prior.space.size), list(prior.discrete))
        line = np.full(prior.space.size, np.inf)
        start = self.from_box(prior.space.start[None])[0]
        self.space = ParameterSpace(-line, line, start, prior.space.labels)
        own: Differentiable = prior.log_density
        self.weights, self.width, noise = np.ones((1, 1)), prior.log_density.width, 0.0
        if likelihood is not None:
            own, noise = Stacked(likelihood.terms, own, 1), likelihood.hints.noise
            self.weights = np.append(likelihood.observed.counts, 1.0)[None]
            self.width = max(self.width, likelihood.width)
        self.terms: _Unconstrained = _Unconstrained(own, self)
        self.cost = self.width * _passes(likelihood)
        # Corners and walls only spoil a mode's curvature, and that is checked before it is used.
        self.hints = SearchHints(smooth=True, unimodal=False, noise=noise)

    def __call__(self, u: np.ndarray) -> np.ndarray:
        return self.value(u, self.weights)

    def slope(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-density and its gradient, by differences if the terms have none."""
        objective = Objective(self, u[:1], np.ones(u.shape[1], dtype=bool), self.weights)
        return objective(u, np.zeros(len(u), dtype=int))

    def chunks(self, count: int) -> list[slice]:
        own = self.likelihood
        return own.chunks(count) if own and own.width == self.width else super().chunks(count)

    def without(self, part: np.ndarray | Callable[[np.ndarray], np.ndarray]) -> Self:
        """Less some of the likelihood's counts, or less a function of the parameters."""
        other = copy.copy(self)
        if callable(part):
            other.terms = replace(self.terms, less=part)
        else:
            other.weights = self.weights - np.append(part, 0.0)
        return other

    def hessian(self, theta: np.ndarray, weights: np.ndarray, data: Data | None) -> None:
        return None

    def to_box(self, u: np.ndarray) -> np.ndarray:
        theta = self._transform.to_box(u)
        for i, values in self.prior.discrete.items():
            places = (ndtr(np.nan_to_num(u[:, i])) * len(values)).astype(int)
            theta[:, i] = values[np.minimum(places, len(values) - 1)]
        return theta

    def from_box(self, theta: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """A discrete value goes to the middle of its interval, or with `rng` to anywhere in it."""
        u = self._transform.from_box(theta)
        for i, values in self.prior.discrete.items():
            places = np.minimum(np.searchsorted(values, theta[:, i]), len(values) - 1)
            u[:, i] = ndtri((places + (rng.random(len(u)) if rng else 0.5)) / len(values))
        return u

    def jacobian(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slopes of `to_box`; and its log-determinant, with that one's gradient."""
        total, gradient = self._transform.log_jacobian(u)
        for i, values in self.prior.discrete.items():
            total += np.log(len(values) / np.sqrt(2 * np.pi)) - u[:, i] ** 2 / 2
        return self._transform.slope(u) * ~self._discrete, total, gradient - u * self._discrete

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Points spread about as the prior is."""
        return self.from_box(self.prior.draws(count, rng), rng)


def _passes(likelihood: Likelihood | None) -> int:
    """An integral takes a few Newton steps, and expectation propagation many sweeps."""
    if not isinstance(likelihood, Integral):
        return 1
    own = likelihood.integrator
    return 40 if isinstance(own, Propagation) and not own.model.quadratic else 3


@dataclass(frozen=True)
class _Unconstrained:
    """A function of the box as one of the unbounded coordinates. Its last term is a density.

    `less` is taken from that term, and has no gradient.
    """

    function: Differentiable
    density: PosteriorDensity
    less: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def has_gradient(self) -> bool:
        return not self.less and self.function.has_gradient

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        terms = np.require(self.function(box := self.density.to_box(theta)), requirements="W")
        terms[:, -1] += self.density.jacobian(theta)[1] - (self.less(box) if self.less else 0.0)
        return terms

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        terms, gradient = self.function.pullback(self.density.to_box(theta), weights)
        slopes, total, own = self.density.jacobian(theta)
        terms = np.require(terms, requirements="W")
        terms[:, -1] += total
        return terms, gradient * slopes + weights[:, -1:] * own
