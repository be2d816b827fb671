"""What the three ways to integrate have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from pymc_occam.likelihood.marginal.elimination import Plan
from pymc_occam.likelihood.marginal.integrand import Integrand
from pymc_occam.likelihood.marginal.pattern import Pattern
from pymc_occam.likelihood.sample import Data, Sample


@dataclass(frozen=True)
class Integrator(ABC):
    """The logarithm of each component's integral, as a function of the parameters.

    Attributes
    ----------
    sample
        That of the likelihood given the effects.
    """

    integrand: Integrand
    pattern: Pattern
    plan: Plan
    sample: Sample

    @abstractmethod
    def integrate(
        self, theta: np.ndarray, data: Data | None = None, weights: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The values, (batch, components); given weights, the gradient of their weighted sum."""

    @abstractmethod
    def modes(self, theta: np.ndarray) -> np.ndarray:
        """The most probable effects given the observed data, (batch, effects)."""

    @abstractmethod
    def review(self, theta: np.ndarray) -> "Integrator | str":
        """How the integral at one point was found; or, if that is too rough, a finer integrator.

        Raises `UnsupportedModelError` if the integral cannot be made reliable.
        """

    @property
    @abstractmethod
    def points(self) -> int:
        """At about how many values of the effects one integral evaluates the integrand."""

    @property
    def resolution(self) -> float:
        """The relative size of the smallest slope that is more than numerical error."""
        return 1e-9

    def finer(self) -> "Integrator | None":
        """The same method with more nodes, if it has nodes and can afford them."""
        return None

    def reference(self) -> "Integrator":
        """A much more accurate one, to be used only a few times."""
        return self
