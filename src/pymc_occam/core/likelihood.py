"""The two views of a model: a `Problem` for the optimiser, and a `Likelihood` for the rest."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pymc_occam.core.differentiable import (
    Composition,
    Differentiable,
    InequalityConstraints,
    Stacked,
    select,
    select_data,
    weighted_sum,
)
from pymc_occam.core.numerics import chunks
from pymc_occam.core.observed import Data, ObservedData
from pymc_occam.core.space import ParameterSpace
from pymc_occam.core.structure import Normaliser, Structure
from pymc_occam.core.weights import WeightsError
from pymc_occam.notes import Note

# From a count and a generator to so many points of the box.
type PointSampler = Callable[[int, np.random.Generator], np.ndarray]


@dataclass(frozen=True, kw_only=True)
class SearchHints:
    """What the model's structure tells the optimiser.

    A problem that wraps another passes this value on whole, and uses `dataclasses.replace` for
    what it changes. So no wrapper can lose a hint by not knowing of it.

    Attributes
    ----------
    smooth
        False if the terms may have kinks or jumps.
    unimodal
        True only if the structure proves that any local maximum is the global one.
    linear
        Whether it is a generalised linear mixed model, in which a second maximum is very rare.
    mixture
        Whether densities are summed, so that one of them might collapse onto a point.
    prior_draws
        Points spread as the priors are.
    structural_starts
        Points that the structure suggests, such as a mixture's fits to clusterings of the data.
    collapsed
        Masks the points at which a mixture component has shrunk onto a few of the data.
    jacobians
        From a point to matrices (m, p) whose least rank is the number of parameters identified.
    pooled
        A term may be a total over many observations, so that `jacobians` may understate the rank.
    full_rank
        Every parameter is known to be identified, so no direction need be damped, however flat.
    log_shapes
        The logarithms of those arguments of log-gamma that move and may cancel to rounding error.
    noise
        By how many nats the value and the gradient may disagree, if both are approximations.
    cost
        How many times longer an evaluation takes than is usual for its width.
    black_box
        The terms call the user's own code or a solver, once for each point.
    """

    smooth: bool
    unimodal: bool
    linear: bool = False
    mixture: bool = False
    prior_draws: PointSampler | None = None
    structural_starts: PointSampler | None = None
    collapsed: Callable[[np.ndarray, Data | None], np.ndarray] | None = None
    jacobians: Callable[[np.ndarray, np.random.Generator], list[np.ndarray]] | None = None
    pooled: bool = False
    full_rank: bool = False
    log_shapes: Differentiable | None = None
    noise: float = 0.0
    cost: float = 1.0
    black_box: bool = False


class Problem(ABC):
    """Weighted sums of `terms`, to be maximised over the box `space`.

    `width` is the size of the largest array that one evaluation makes.
    """

    space: ParameterSpace
    terms: Differentiable
    width: int
    hints: SearchHints
    constraints: InequalityConstraints | None

    def hessian(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None
    ) -> np.ndarray | None:
        """The Hessian of the weighted sum; None unless it is cheaper than differences."""
        return None

    def composition(self) -> Composition | None:
        """The terms as a function of a costly part with no gradient, if they have that form."""
        return None

    @property
    def work(self) -> int:
        """The time that one evaluation takes, in elements of an ordinary one."""
        return round(self.width * self.hints.cost)

    def chunks(self, count: int) -> list[slice]:
        """Slices that cut a batch to the size that evaluates fastest."""
        return chunks(count, self.width)

    def terms_at(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        """The terms, for a batch of any length."""
        parts = self.chunks(len(theta))
        return np.vstack([self.terms(theta[part], select_data(data, part)) for part in parts])

    def value(self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None) -> np.ndarray:
        """The weighted sum of the terms, for a batch of any length."""
        total = np.empty(len(theta))
        for part in self.chunks(len(theta)):
            terms = self.terms(theta[part], select_data(data, part))
            total[part] = weighted_sum(terms, select(weights, part))
        return total

    def prior_draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Points spread as the priors are; copies of the start if there are no priors."""
        draw = self.hints.prior_draws
        return draw(count, rng) if draw else np.tile(self.space.start, (count, 1))

    def is_feasible(self, theta: np.ndarray) -> np.ndarray:
        """Mask of the points that meet the inequality constraints."""
        feasible = np.ones(len(theta), dtype=bool)
        if self.constraints:
            for part in self.chunks(len(theta)):
                feasible[part] = (self.constraints.slack(theta[part]) >= 0).all(axis=1)
        return feasible

    def subject_to(self, slack: Differentiable, name: str) -> Self:
        """The same problem under one more declared constraint."""
        other, own = copy.copy(self), self.constraints
        if own is None:
            other.constraints = InequalityConstraints(slack, (), (name,))
        else:
            both = Stacked(own.slack, slack, slack(self.space.start[None]).shape[1])
            other.constraints = replace(own, slack=both, declared=(*own.declared, name))
        return other


class Penalised(Problem):
    """A problem with `size` more terms, after its own."""

    def __init__(self, base: Problem, penalty: Differentiable, size: int = 1) -> None:
        self.terms = Stacked(base.terms, penalty, size)
        self.space, self.width, self.constraints = base.space, base.width, base.constraints
        self.hints = replace(base.hints, unimodal=False)


class Likelihood(Problem):
    """A pointwise log-likelihood, batched over parameters, weights and data.

    Attributes
    ----------
    observed
        The data, and how `terms` are laid over them.
    declared_k
        The number of parameters, if the user has stated it.
    normaliser
        Set if earlier outcomes feed the model, so that NML must sum over whole sequences.
    error
        About how many nats the log-likelihood at the estimate may be off, if it is approximate.
    source
        What the likelihood was read from, so that the reader can go back to it.
    """

    observed: ObservedData
    notes: tuple[Note, ...] = ()
    declared_k: int | None = None
    normaliser: Normaliser | None = None
    error: float = 0.0
    source: object = None

    @abstractmethod
    def natural(self, theta: np.ndarray, names: tuple[str, ...]) -> dict[str, np.ndarray]:
        """The named variables of `space` on their natural scale, with a leading batch axis."""

    @abstractmethod
    def simulate(self, theta: np.ndarray, rng: np.random.Generator) -> Data:
        """One data set for each point, with the covariates and trial counts as they are."""

    @abstractmethod
    def structure(self) -> Structure:
        """What is certain about the sample space and the families, for NML and its relatives."""

    @abstractmethod
    def cell_counts(self, weights: np.ndarray, data: Data | None) -> np.ndarray | None:
        """The weight in each cell, (batch, rows, cells), if the model is a free table of
        probabilities. Their frequencies are then its maximum."""

    @abstractmethod
    def cdf(self, theta: np.ndarray, entries: np.ndarray, grid: np.ndarray) -> np.ndarray | None:
        """The mean of some entries' distribution functions on a grid, if it has a closed form."""

    def by_row(self) -> "Likelihood":
        """The same likelihood with its rows kept apart, if it has pooled those that are alike."""
        return self

    def repeated(self) -> "Likelihood":
        """The same likelihood with a row for each observation that a weighted row stands for."""
        if self.observed.is_weighted:
            raise WeightsError(
                "This needs a row for each observation, which `weights` cannot give for this "
                "model. Repeat the rows in the data, with np.repeat."
            )
        return self

    def as_traced(self) -> ObservedData:
        """The data as a trace of the PyMC model holds them."""
        return self.observed

    def draw_natural(
        self, theta: np.ndarray, names: tuple[str, ...], rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """As `natural`, but with any latent variables drawn given the data, not at their modes."""
        return self.natural(theta, names)

    def conditional_errors(
        self, theta: np.ndarray, names: tuple[str, ...]
    ) -> dict[str, np.ndarray]:
        """For those that move with latent variables, their standard errors given one point."""
        return {}

    def correction(self, theta: np.ndarray, data: Data) -> np.ndarray:
        """What the sum of approximate terms lacks on new data, at the maximum for each data set."""
        return np.zeros(len(theta))

    def with_observed(self, observed: ObservedData) -> Self:
        """The same terms under other counts."""
        other = copy.copy(self)
        other.observed = observed
        return other

    def counts(self, data: Data | None = None) -> np.ndarray:
        """How often each term occurs, (batch, terms)."""
        return self.observed.counts[None] if data is None else self.observed.counts_of(data)

    def log_likelihood(
        self, theta: np.ndarray, weights: np.ndarray | None = None, data: Data | None = None
    ) -> np.ndarray:
        """`value`, by default under `counts`. It leaves out `observed.offsets`."""
        return self.value(theta, self.counts(data) if weights is None else weights, data)
