"""Sequential NML of any model, by refitting it to each value that a step could have taken."""

from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np
from scipy.linalg import orth

from pymc_occam.core.differences import forward_jacobian
from pymc_occam.core.numerics import IN_MEMORY, chunks
from pymc_occam.core.space import ParameterSpace
from pymc_occam.core.structure import RowModel, SampleSpace
from pymc_occam.nml.sequential.closed_forms import Fixed, LinearNormal
from pymc_occam.nml.sequential.prefixes import ModelPrefixes, Prefixes, RowPrefixes
from pymc_occam.nml.sequential.quadrature import MOST_LISTED, log_normalisers
from pymc_occam.nml.sequential.steps import Method, Plan, Steps
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.newton import Quadratics, newton
from pymc_occam.runtime import substream

# Past the dense steps, the share that is sampled falls as this power of the step's number.
_THINNING = 1.5
# A step whose leverage is this many times that of all before it may diverge, and is never skipped.
_INFLUENTIAL = 2.0
# The usual number of values at which a step is refitted, if they are not listed.
_NODES = 16
# The tolerance of each fit, as a share of that of a normaliser.
_FIT_SHARE = 1e-3
# Columns that are independent by less than this share of the longest count as one.
_DEPENDENT = 1e-9
# A term may have no peak, as a count of zero has none. It is then left out.
_PEAK = AscentSettings(tolerance=1e-12, passes=15)


class _Scanned(NamedTuple):
    """By step that was taken: its order, its position, and its log normaliser times its weight."""

    order: np.ndarray
    position: np.ndarray
    logs: np.ndarray
    tolerance: float


class Refitting(Method):
    """`space` is by step. `searches` is the number of further starts for each fit."""

    def __init__(
        self, steps: Steps, space: SampleSpace, rows: RowModel | None, searches: int
    ) -> None:
        super().__init__(steps)
        self.space, self.rows, self.searches = space, rows, searches
        sizes = np.where(space.discrete, space.upper - space.lower + 1, np.inf)
        self.is_finite = bool(np.isfinite(sizes).all())
        self.is_exact = bool((sizes <= MOST_LISTED).all())
        self.is_general = rows is None
        self._nodes = float(np.mean(np.where(sizes <= MOST_LISTED, sizes, _NODES))) + 1

    def seconds(self, dense: int) -> float:
        likelihood, count = self.steps.likelihood, len(self.steps.terms)
        shares, size = _shares(count, dense), likelihood.space.size
        if self.rows:
            each = 1e-5 + (1e-8 * size + 1.5e-9 * self.rows.operations) * np.arange(count)
        else:
            each = np.full(count, 1e-4 + 1e-7 * (3 + size) * likelihood.width)
            edges = likelihood.constraints and likelihood.constraints.edges
            each *= 10 if edges or not likelihood.hints.smooth else 1
        return float(shares @ each * self._nodes * (1 + 2 * self.searches))

    def stand_in(self) -> Method:
        """Least squares in the main predictor, with each term a parabola about its own peak."""
        if (rows := self.rows) is None:
            return Fixed(self.steps)
        main, terms = np.argmax([len(x) for x in rows.coordinates]), self.steps.terms
        pairs = zip(rows.designs, rows.coordinates, strict=True)
        predictors = [x[terms] @ self.steps.theta[own] for x, own in pairs]
        inputs = [*predictors, *(x[terms] for x in (rows.values, *rows.constants))]

        def measure(x: np.ndarray, i: np.ndarray) -> Quadratics:
            own = [x[:, 0] if j == main else column[i] for j, column in enumerate(inputs)]
            logs, slopes, bends = rows.derivatives(*own)
            return logs.copy(), slopes[main][:, None].copy(), -bends[main][main][:, None, None]

        fitted, line = predictors[main][:, None], np.array([np.inf])
        peaks = newton(measure, fitted, ParameterSpace(-line, line, fitted[0], ("",)), _PEAK, True)
        roots = np.sqrt(np.fmax(measure(peaks.theta, np.arange(len(terms)))[2][:, 0], 0))
        roots[~peaks.converged] = 0.0
        basis, residuals = orth(roots * rows.designs[main][terms]), roots * (peaks.theta - fitted)
        constants = peaks.value + np.log(2 * np.pi) / 2
        return LinearNormal(self.steps, basis, residuals[:, 0], constants, len(predictors) > 1)

    def scan(
        self, orders: np.ndarray, given: np.ndarray, plan: Plan
    ) -> tuple[np.ndarray, _Scanned]:
        weights, given = self._weights(orders, plan), given.copy()
        order, position = np.nonzero(weights)
        logs, size = np.zeros(len(order)), self.steps.likelihood.space.size
        # The latest go first, since nothing before a step that diverges is needed.
        early = (position <= size + 1) & (not self.is_finite)
        late = np.floor(2 * np.log2(position + 1)) if self.rows else 0
        levels = np.where(early, position, size + 2 + late)
        for level in np.unique(levels)[::-1]:
            taken = np.flatnonzero((levels == level) & (position >= given[order]))
            for i in self._blocks(taken, position):
                own = orders[order[i], : position[i].max() + 1]
                prefixes = self._prefixes(own, position[i], plan.tolerance)
                logs[i] = log_normalisers(prefixes, self.space[prefixes.next], plan.tolerance)
                np.maximum.at(given, order[i], np.where(logs[i] < np.inf, 0, position[i] + 1))
        return given, _Scanned(order, position, logs * weights[order, position], plan.tolerance)

    def penalty(self, orders: np.ndarray, given: np.ndarray, scanned: object) -> np.ndarray:
        order, position, logs, tolerance = cast(_Scanned, scanned)
        total = np.bincount(order, np.where(position >= given[order], logs, 0), len(orders))
        for i in self._blocks(np.flatnonzero(given), given):
            total[i] += self._prefixes(orders[i], given[i], tolerance).first[0]
        return total

    def _blocks(self, members: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
        likelihood = self.steps.likelihood
        longest = counts[members].max(initial=0) + 1
        each = longest * likelihood.space.size if self.rows else _NODES * likelihood.width
        return [members[part] for part in chunks(len(members), max(each, longest), IN_MEMORY)]

    def _prefixes(self, orders: np.ndarray, counts: np.ndarray, tolerance: float) -> Prefixes:
        kind = partial(RowPrefixes, model=self.rows) if self.rows else ModelPrefixes
        return kind(self.steps, orders, counts, _FIT_SHARE * tolerance, self.searches)

    def _weights(self, orders: np.ndarray, plan: Plan) -> np.ndarray:
        """A systematic sample of each order's steps, each weighted by its inverse chance."""
        shares = _shares(orders.shape[1], plan.dense)
        marks = np.cumsum(np.append(0, shares)) + substream(plan.seed).random((len(orders), 1))
        weights = np.where(shares == 1, 1.0, np.diff(np.floor(marks), axis=1) / shares)
        start = plan.dense
        while start < orders.shape[1] and self._slopes.size and not self.is_finite:
            before, after = (self._slopes[x] for x in np.split(orders[:, : 2 * start], [start], 1))
            inverse = np.linalg.inv(before.mT @ before + 1e-12 * np.eye(before.shape[2]))
            weights[:, start : 2 * start][np.vecdot(after @ inverse, after) > _INFLUENTIAL] = 1.0
            start *= 2
        return weights

    @cached_property
    def _slopes(self) -> np.ndarray:
        """By step, how it depends on the unbounded coordinates, in orthonormal columns."""
        steps, space = self.steps, self.steps.likelihood.space
        if self.rows:
            slopes = np.zeros((len(steps.terms), space.size))
            for design, own in zip(self.rows.designs, self.rows.coordinates, strict=True):
                slopes[:, own] += design[steps.terms]
        else:
            # At the estimate, a row with a parameter of its own would have no slope.
            nearby = 0.99 * steps.theta + 0.01 * space.generic_points(0.5, np.random.default_rng(0))
            slopes = forward_jacobian(steps.likelihood.terms, nearby, space)[1][0].T[steps.terms]
            slopes /= np.linalg.norm(slopes, axis=0) + 1e-300
            slopes /= np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300
        return orth(slopes[:, np.isinf(space.upper - space.lower)], _DEPENDENT)


def _shares(count: int, dense: int) -> np.ndarray:
    return np.minimum(dense / np.arange(1, count + 1), 1) ** _THINNING
