"""Fits to the first steps of many orders, and to those steps with any value at the next."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from pymc_occam.core.differentiable import Differentiable, weighted_sum
from pymc_occam.core.likelihood import Problem
from pymc_occam.core.numerics import IN_CACHE, chunks
from pymc_occam.core.observed import Data, Kind
from pymc_occam.core.structure import RowModel
from pymc_occam.nml.sequential.steps import Steps
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.maximise import maximise
from pymc_occam.optimize.newton import Quadratics, newton

# A density so many nats taller than any at the estimate is collapsing onto its observation.
_TALLER = 10.0
# An unfinished ascent that has met more invalid points than the second is held by a constraint.
_PASSES, _BLOCKED = 80, 20
# A further start is the best of so many points.
_POOL = 12
# Once a start has raised the fits by so many nats on average, they go on until the second number
# in a row have not, or there have been the third.
_NOTABLE_GAIN, _IN_VAIN, _MOST_SEARCHES = 1e-3, 2, 16


@dataclass
class Prefixes(ABC):
    """A batch of problems: the first `counts` steps of each of the `orders`, and the next step.

    Methods take the positions `i` of some problems, and a value `y` of the next step for each. With
    none, that step is left out. `searches` is the least number of further starts for each fit.
    """

    steps: Steps
    orders: np.ndarray
    counts: np.ndarray
    tolerance: float
    searches: int

    def __post_init__(self) -> None:
        steps, counts = self.steps, self.counts
        self.orders = orders = self.orders[:, : counts.max() + 1]
        self.next = orders[np.arange(len(orders)), np.minimum(counts, orders.shape[1] - 1)]
        self.settings = AscentSettings(self.tolerance, ridge=1e-14, passes=_PASSES)
        self._rng = np.random.default_rng(0)
        dense = (steps.observed.kinds[steps.entries] == Kind.DENSITY) & ~steps.is_trial
        self._ceiling = np.max(steps.scores, where=dense, initial=-np.inf) + _TALLER
        if dense.any() and not dense.all():
            self._ceiling = max(self._ceiling, 0.0)

    @cached_property
    def first(self) -> tuple[np.ndarray, np.ndarray]:
        """`fit` to the first steps alone."""
        count = len(self.orders)
        return self.fit(np.arange(count), None, [np.tile(self.steps.theta, (count, 1))])

    @abstractmethod
    def density(self, i: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The log-density of the next step under the fit to the first ones."""

    @abstractmethod
    def value(self, i: np.ndarray, y: np.ndarray | None, theta: np.ndarray) -> np.ndarray:
        """The log-likelihood."""

    @abstractmethod
    def _tallest(self, i: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """The greatest term of the first steps."""

    @abstractmethod
    def _climb(
        self, i: np.ndarray, y: np.ndarray | None, starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The local maxima and their places."""

    def fit(
        self, i: np.ndarray, y: np.ndarray | None, guesses: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """From the best of the guesses: the maxima, +inf if unbounded, and their places."""
        top, theta = self._climb(i, y, self._best(i, y, guesses))
        likelihood, last = self.steps.likelihood, self.searches
        for turn in range(_MOST_SEARCHES):
            if turn >= last:
                break
            # The fits to other prefixes, and draws from the priors, by turns.
            pool = likelihood.prior_draws(_POOL**2, self._rng) if turn % 2 else theta
            guesses = list(pool[self._rng.integers(len(pool), size=(_POOL, len(i)))])
            other, there = self._climb(i, y, self._best(i, y, guesses))
            gains = np.where((other > top) & (top > -np.inf), np.minimum(other - top, 1), 0.0)
            if gains.mean() > _NOTABLE_GAIN:
                last = max(last, turn + 1 + _IN_VAIN)
            theta, top = np.where((other > top)[:, None], there, theta), np.fmax(top, other)
        if self._ceiling > -np.inf:
            top[self._tallest(i, theta) > self._ceiling] = np.inf
        return top, theta

    def _best(self, i: np.ndarray, y: np.ndarray | None, guesses: list[np.ndarray]) -> np.ndarray:
        if len(guesses) == 1:
            return guesses[0]
        space = self.steps.likelihood.space
        values = [
            np.where(
                ((x > space.lower) & (x < space.upper)).all(axis=1), self.value(i, y, x), -np.inf
            )
            for x in guesses
        ]
        return np.array(guesses)[np.argmax(np.fmax(values, -np.inf), axis=0), np.arange(len(i))]


class ModelPrefixes(Prefixes):
    """Of any model, whose later terms are given a weight of zero."""

    def __post_init__(self) -> None:
        super().__post_init__()
        steps, observed = self.steps, self.steps.observed
        owner, place = np.nonzero(np.arange(self.orders.shape[1]) < self.counts[:, None])
        taken, size = self.orders[owner, place], len(observed.counts)
        self._weights = np.zeros((len(self.orders), size))
        trial, terms = steps.is_trial[taken], steps.terms[taken]
        np.add.at(self._weights, (owner[trial], terms[trial]), 1)
        for cell in range(2):
            own = ~trial & (cell < steps.cells[1][taken])
            self._weights[owner[own], terms[own] + cell] = observed.counts[terms[own] + cell]
        # Where each entry lies among the numbers that the likelihood takes.
        numbered = [np.arange(x.observed.size).reshape(1, -1) for x in observed.outcomes]
        pairs = list(zip(observed.outcomes, numbered, strict=True))
        self._places = np.concatenate([x.by_entry(own)[0] for x, own in pairs])
        self._outcomes = np.repeat(range(len(pairs)), [x.values.size for x in observed.outcomes])

    def density(self, i: np.ndarray, y: np.ndarray) -> np.ndarray:
        weights, data, constant = self._next(i, y)
        return self.steps.likelihood.value(self.first[1][i], weights, data) + constant

    def value(self, i: np.ndarray, y: np.ndarray | None, theta: np.ndarray) -> np.ndarray:
        weights, data, constant = self._next(i, y)
        return self.steps.likelihood.value(theta, weights + self._weights[i], data) + constant

    def _tallest(self, i: np.ndarray, theta: np.ndarray) -> np.ndarray:
        likelihood = self.steps.likelihood
        terms = np.vstack([likelihood.terms(theta[part]) for part in likelihood.chunks(len(i))])
        return np.max(terms, axis=1, where=self._weights[i] > 0, initial=-np.inf)

    def _climb(
        self, i: np.ndarray, y: np.ndarray | None, starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        weights, data, constant = self._next(i, y)
        problem: Problem = self.steps.likelihood
        weights, observed = weights + self._weights[i], self.steps.observed
        if problem.constraints and problem.constraints.edges:
            problem, data = _WithoutLaterEdges(problem), data or observed.data
            later = np.ones((len(i), len(observed.values)), dtype=bool) & observed.scored
            members, terms = np.nonzero(weights)
            later[members, observed.term_keys[terms] // 2] = False
            for index, x in enumerate(data):
                own = later[:, (self._outcomes == index) & ~np.isnan(self._places)]
                data += (np.where(own.reshape(-1, *x.shape[1:]), np.nan, x),)
        settings = replace(self.settings, ridge=1e-12)
        found = maximise(problem, starts, weights, data=data, settings=settings)
        return found.value + constant, found.theta

    def _next(
        self, i: np.ndarray, y: np.ndarray | None
    ) -> tuple[np.ndarray, Data | None, np.ndarray | float]:
        """The weights of the next step alone, the data with its value, and any coefficient."""
        steps, observed, step = self.steps, self.steps.observed, self.next[i]
        weights, rows = np.zeros((len(i), len(observed.counts))), np.arange(len(i))
        if y is None:
            return weights, None, 0.0
        trial, (first, widths) = steps.is_trial[step], (x[step] for x in steps.cells)
        weights[rows, first + np.where(trial, y, 0).astype(int)] = 1
        constant, entries, data = np.zeros(len(i)), steps.entries[step], list(observed.data)
        if (whole := np.flatnonzero(~trial & (widths > 1))).size:
            own, k = first[whole], y[whole]
            rest = observed.counts[own] + observed.counts[own + 1] - k
            weights[whole, own], weights[whole, own + 1] = k, rest
            constant[whole] = gammaln(k + rest + 1) - gammaln(k + 1) - gammaln(rest + 1)
        if (widths > 1).all():
            return weights, None, constant
        for index in np.unique(self._outcomes[entries[~trial]]):
            own = ~trial & (self._outcomes[entries] == index)
            data[index] = np.repeat(data[index], len(i), axis=0)
            data[index].reshape(len(i), -1)[own, self._places[entries[own]].astype(int)] = y[own]
        return weights, tuple(data), constant


class _WithoutLaterEdges(Problem):
    """A support that moves must cover only the steps so far.

    The data are followed by a copy with NaN for the later steps, from which the slack is taken.
    """

    def __init__(self, base: Problem) -> None:
        assert base.constraints is not None
        self.space, self.width, self.hints = base.space, base.width, base.hints
        self.terms = _OnHalf(base.terms, masked=False)
        self.constraints = replace(base.constraints, slack=_OnHalf(base.constraints.slack, True))


@dataclass(frozen=True)
class _OnHalf:
    function: Differentiable
    masked: bool

    @property
    def has_gradient(self) -> bool:
        return self.function.has_gradient

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        values = self.function(theta, self._half(data))
        return np.where(np.isnan(values), np.inf, values) if self.masked else values

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.function.pullback(theta, weights, self._half(data))

    def _half(self, data: Data | None) -> Data:
        assert data is not None
        return data[len(data) // 2 :] if self.masked else data[: len(data) // 2]


@dataclass
class RowPrefixes(Prefixes):
    """Of a `RowModel`, for which only the rows in question are evaluated, by Newton's method.

    The few fits that a constraint holds up go to the general maximiser.
    """

    model: RowModel

    def __post_init__(self) -> None:
        super().__post_init__()
        # The next step goes first. Padding repeats it, with a weight of zero.
        longest = self.counts.max()
        self._counted = np.arange(-1, longest) < self.counts[:, None]
        rows = np.column_stack([self.next, self.orders[:, :longest]])
        terms = self.steps.terms[np.where(self._counted, rows, self.next[:, None])]
        # A predictor that all rows share, such as a scale, is held once for each problem.
        self._designs = [
            x[terms if (x != x[0]).any() else terms[:, :1]] for x in self.model.designs
        ]
        self._columns = [x[terms] for x in (self.model.values, *self.model.constants)]

    def density(self, i: np.ndarray, y: np.ndarray) -> np.ndarray:
        predictors = self._predictors([x[i, :1] for x in self._designs], self.first[1][i])
        logs = self.model.logs(*predictors, y[:, None], *(x[i, :1] for x in self._columns[1:]))
        return np.fmax(logs[:, 0], -np.inf)

    def value(self, i: np.ndarray, y: np.ndarray | None, theta: np.ndarray) -> np.ndarray:
        return self._in_blocks(self._value, i, y, theta)[0]

    def _tallest(self, i: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return self._in_blocks(self._value, i, None, theta)[1]

    def _climb(
        self, i: np.ndarray, y: np.ndarray | None, starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        invalid = np.zeros(len(i), dtype=int)

        def measure(theta: np.ndarray, j: np.ndarray) -> Quadratics:
            value, slope, bend = self._in_blocks(self._measure, i[j], _some(y, j), theta)
            invalid[j] += value == -np.inf
            return value, slope, bend

        found = newton(measure, starts, self.steps.likelihood.space, self.settings, exact=True)
        stuck = np.flatnonzero(~found.converged & (invalid > _BLOCKED))
        if stuck.size and self._ceiling > -np.inf:
            stuck = stuck[self._tallest(i[stuck], found.theta[stuck]) < self._ceiling]
        if stuck.size:
            held = i[stuck]
            whole = ModelPrefixes(
                self.steps, self.orders[held], self.counts[held], self.tolerance, 0
            )
            value, theta = whole._climb(np.arange(len(held)), _some(y, stuck), found.theta[stuck])
            higher = value > found.value[stuck]
            found.value[stuck[higher]], found.theta[stuck[higher]] = value[higher], theta[higher]
        return found.value, found.theta

    def _in_blocks(
        self,
        task: Callable[..., tuple[np.ndarray, ...]],
        i: np.ndarray,
        y: np.ndarray | None,
        theta: np.ndarray,
    ) -> list[np.ndarray]:
        found = []
        for part in chunks(len(i), self._counted.shape[1], IN_CACHE // 2):
            own = i[part]
            designs, columns = (
                [x[own] for x in arrays] for arrays in (self._designs, self._columns)
            )
            weights = self._counted[own].astype(float)
            if y is None:
                weights[:, 0] = 0
            else:
                columns[0][:, 0] = y[part]
            found.append(
                task(designs, [*self._predictors(designs, theta[part]), *columns], weights)
            )
        return list(map(np.concatenate, zip(*found, strict=True)))

    def _predictors(self, designs: list[np.ndarray], theta: np.ndarray) -> list[np.ndarray]:
        pairs = zip(designs, self.model.coordinates, strict=True)
        return [np.matvec(x, theta[:, own]) for x, own in pairs]

    def _value(
        self, _: list[np.ndarray], inputs: list[np.ndarray], weights: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        logs = self.model.logs(*inputs)
        return weighted_sum(logs, weights), np.max(logs, 1, where=weights > 0, initial=-np.inf)

    def _measure(
        self, designs: list[np.ndarray], inputs: list[np.ndarray], weights: np.ndarray
    ) -> Quadratics:
        logs, slopes, bends = self.model.derivatives(*inputs)
        size, places = self.steps.likelihood.space.size, self.model.coordinates
        gradient, curvature = np.zeros((len(logs), size)), np.zeros((len(logs), size, size))
        counted = weights > 0
        designs = [np.broadcast_to(x, (*logs.shape, x.shape[2])) for x in designs]
        for a, x in enumerate(designs):
            own = places[a]
            gradient[:, own] += np.vecmat(np.where(counted, slopes[a], 0.0), x)
            for b, bend in enumerate(bends[a]):
                block = (x.mT * np.where(counted, bend, 0.0)[:, None]) @ designs[b]
                rows, columns = np.ix_(own, places[b])
                curvature[:, rows, columns] -= block
                if b < a:
                    curvature[:, columns, rows] -= block
        return weighted_sum(logs, weights), gradient, curvature


def _some(y: np.ndarray | None, members: np.ndarray) -> np.ndarray | None:
    return None if y is None else y[members]
