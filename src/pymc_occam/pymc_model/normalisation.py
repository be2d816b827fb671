"""Finds by summing and integrating what a log-probability gives each row, and if it is a law.

A formula seldom says where its support ends, and beyond that it may give anything. So every
constant in its graph is tried as an end, and as the place of a point mass. The formula is a law if
one support holds all the data, and has a total of one at every parameter point.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pytensor.graph import Variable
from pytensor.scalar import Ceil, Cos, Floor, RoundHalfAwayFromZero, RoundHalfToEven, Sin
from pytensor.scalar.math import GammaLn

from pymc_occam.core.numerics import EPS
from pymc_occam.core.observed import Kind
from pymc_occam.core.total_mass import TINY, Cells, LogDensity, density_of, integrate, sum_lattice
from pymc_occam.graph.row_function import RowFunction
from pymc_occam.graph.traversal import dependents, op_of
from pymc_occam.pymc_model.law import (
    INFINITE,
    TOLERANCE,
    Law,
    NotNormalisedError,
    Point,
    spread_over,
)
from pymc_occam.pymc_model.vector_law import vector_law

# Totals that agree as closely as this are one constant, and logarithms this close are equal.
_SAME_TOTAL, _SAME_LOG = 1e-5, 1e-9
# The most by which a quadrature's error may explain a total above one.
_MOST_EXCESS = 0.05
# Beyond the data, in multiples of their range, the ends that stand for infinity. There are
# several, since heavy tails need the farthest, and rounding spoils many formulas long before it.
_REACHES = np.array([1e1, 1e3, 1e6, 1e12, 1e100])
# A covariate with no more values than this may be a second outcome, such as a cause of death.
MOST_LEVELS = 8
# The rows taken across the data's range, from each class of rows, and in all; the most anchors.
_SPREAD_ROWS, _CLASS_ROWS, _MOST_ROWS, _MOST_ANCHORS = 4, 2, 24, 24
# The most ways to split the rows that are tried as a second outcome.
_MOST_SPLITS = 6
# What a formula does to counts, and hardly ever to a continuous value.
_OF_COUNTS = GammaLn | Floor | Ceil | RoundHalfToEven | RoundHalfAwayFromZero


@dataclass(frozen=True)
class _Totals:
    """By parameter point, lower end, upper end and row."""

    mass: np.ndarray
    error: np.ndarray

    def supports(self, rows: np.ndarray) -> np.ndarray:
        """By lower and upper end, whether all the masked rows have a total of one."""
        excess, error = self.mass[..., rows] - 1, self.error[..., rows]
        # An error may hide any shortfall, but what has been found is there.
        fits = (excess <= TOLERANCE + np.minimum(error, _MOST_EXCESS)) & (
            -excess <= TOLERANCE + error
        )
        return fits.all(axis=(0, 3))


def find_law(
    terms: Variable,
    inputs: list[Variable],
    data: np.ndarray,
    scored: np.ndarray,
    points: list[Point],
) -> Law:
    """The law of the data, which all `inputs` hold.

    The last of the points has small scales and means, and the others suit the data. Raises
    `NotNormalisedError` if there is no law, and `NotImplementedError` if that cannot be told.
    """
    *functions, narrow = (RowFunction(terms, inputs, data, point) for point in points)
    rows = scored.reshape(len(narrow.data), -1).all(axis=1)
    if law := _law_of_choices(functions, rows):
        return law
    if narrow.data.ndim > 1:
        return vector_law(functions, rows)
    return _ScalarCheck(functions, narrow, rows).law()


def law_of_choices(
    terms: Variable, inputs: list[Variable], data: np.ndarray, points: list[Point]
) -> Law | None:
    """As `find_law`, but quickly, and only if the data's few values have all of the mass."""
    if len(np.unique(data)) > MOST_LEVELS:
        return None
    functions = [RowFunction(terms, inputs, data, point) for point in points[:-1]]
    return _law_of_choices(functions, np.ones(data.size, dtype=bool))


def _law_of_choices(functions: list[RowFunction], scored: np.ndarray) -> Law | None:
    y, rows = functions[0].data, np.flatnonzero(scored)
    few = len(np.unique(y[scored])) <= MOST_LEVELS
    if not (few and 1 < len(levels := np.unique(y[scored], axis=0)) <= MOST_LEVELS):
        return None
    rows = spread_over(rows, _MOST_ROWS)
    for function in functions:
        masses = np.exp(function.on_rows(rows)(np.repeat(levels[:, None], len(rows), axis=1)))
        # Halves add up to one whether or not these are the data.
        if not (np.allclose(masses.sum(axis=0), 1, 0, _SAME_LOG) and np.ptp(masses)):
            return None
    return Law(np.full(y.shape, Kind.MASS), np.isin(y, levels[[0, -1]]))


class _ScalarCheck:
    """The check of a log-probability with one term for each number."""

    def __init__(
        self, functions: list[RowFunction], narrow: RowFunction, scored: np.ndarray
    ) -> None:
        self.functions, self.narrow, self.scored = functions, narrow, scored
        self._moving = dependents([narrow.terms], narrow.inputs)
        self.integer = narrow.data.dtype.kind != "f"
        self.y = y = narrow.data.astype(float)
        self.levels = levels = np.unique(y[scored])
        reach = _REACHES[: 3 if self.integer else None] * (np.ptp(levels) or abs(levels[0]) or 1)
        natural = map(np.atleast_1d, [0.0, 1.0, -1.0, levels[0], levels[-1]])
        found = [c for c in [*natural, *narrow.constants()] if not np.isnan(c).any()]
        far = levels[0] - reach, levels[-1] + reach
        self.marks = _distinct(found, far)
        # An end may be in the graph only as its logarithm, its inverse, or a frequency.
        hidden: list[Callable[..., np.ndarray]] = [np.exp, np.reciprocal]
        if any(isinstance(op_of(v), Sin | Cos) for v in self._moving):
            hidden += [lambda c, turn=turn: turn * np.pi / c for turn in (-1, 1, 2)]
        ends = _distinct([*found, *(f(c) for c in found for f in hidden)], far)
        # The widest come first.
        self.lows = [*far[0][::-1, None], *(c for c in ends if (c <= y)[scored].all())]
        self.highs = [*far[1][::-1, None], *(c for c in ends if (c >= y)[scored].all())]

    def law(self) -> Law:
        events = self._events()
        tails = np.isin(events, [Kind.LEFT_CENSORED, Kind.RIGHT_CENSORED, Kind.MASS])
        if self._flat[self.scored].all():
            raise NotImplementedError("it does not depend on the observed values")
        rows = self._sample(events)
        sums = [self._sums(self.functions, rows, step) for step in self._steps]
        integrals = None if self.integer else self._integrals(self.functions, rows)
        # A row that looks like a tail may be a law all the same, as an Exponential of rate 1 is.
        for exempt in (self._flat, self._flat | tails):
            own = ~exempt[rows]
            law = self._normalised(rows, own, sums, integrals) if own.any() else None
            if law is not None:
                break
        else:
            law = Law(events, totalled=False)
            if own.any():
                totals = integrals or sums[0]
                short = (totals.mass[..., own] < 1 + TOLERANCE).all(axis=(0, 3)).any()
                if short and (shared := self._over_classes(spread_over(rows[own], _SPREAD_ROWS))):
                    return shared
                law = self._completed(own, totals, events)
        return replace(
            law,
            kinds=np.where(exempt, events, law.kinds),
            at_end=exempt | (law.at_end is not None and law.at_end),
            missing=np.where(exempt, 0.0, law.missing),
        )

    def _normalised(
        self, rows: np.ndarray, own: np.ndarray, sums: list[_Totals], integrals: _Totals | None
    ) -> Law | None:
        dense = integrals is not None and integrals.supports(own).any()
        for step, totals in zip(self._steps, sums, strict=True):
            supports = totals.supports(own)
            if supports.any() and (not dense or self._is_discrete(rows[own], step)):
                low, high = self._at_ends(supports)
                return Law(np.full(len(self.y), Kind.MASS), low | high)
        if integrals is None or not dense:
            return None
        return Law(self._density_kinds(integrals.supports(own)))

    def _over_classes(self, rows: np.ndarray) -> Law | None:
        """The law whose total is one over the values of a flag too: a cause, a choice, a cure.

        A class whose term starts at probability one is censored. It holds only the mass of those
        who never have the event, which is the term's limit.
        """
        for flag in self.functions[0].flags(MOST_LEVELS)[:_MOST_SPLITS]:
            parts, never = [], np.zeros((len(self.functions), 1, len(self.highs), len(rows)))
            censored = np.zeros(len(self.y), dtype=bool)
            for values in zip(*flag.values(), strict=True):
                held = {v: np.full(v.data.shape, x) for v, x in zip(flag, values, strict=True)}
                functions = [function.given(held) for function in self.functions]
                on_rows, (lows, highs) = [f.on_rows(rows) for f in functions], self._ends(rows)
                starts = np.abs([f(lows + TINY) for f in on_rows]) < _SAME_LOG
                if starts.all(axis=(0, 2)).any():
                    never[:, 0] += [density_of(f(highs)) for f in on_rows]
                    censored |= np.all([(v.data == x).ravel() for v, x in held.items()], axis=0)
                elif self.integer:
                    parts.append(self._sums(functions, rows, 1.0))
                else:
                    parts.append(self._integrals(functions, rows))
            mass, error = never + sum(x.mass for x in parts), sum(x.error for x in parts)
            fits = _Totals(mass, never * 0 + error).supports(np.ones(len(rows), dtype=bool))
            if parts and fits.any():
                kinds = np.where(censored, Kind.RIGHT_CENSORED, Kind.MASS * self.integer)
                return Law(kinds, censored, joint=len(parts) > 1)
        return None

    def _completed(self, own: np.ndarray, totals: _Totals, events: np.ndarray) -> Law:
        """The law that lacks only a constant."""
        far = len(_REACHES[: 3 if self.integer else None])
        zero = [i for i, c in enumerate(self.lows) if not c.any()]
        # On the whole line if it can be; else on the positive numbers.
        ends = [(i, i) for i in range(far - 1)] + [(i, j) for i in zero for j in range(far - 1)]
        masses, errors = (
            np.stack([x[:, i, j][:, own] for i, j in ends]) for x in vars(totals).values()
        )
        most = masses.max(axis=(1, 2))
        spread = most - masses.min(axis=(1, 2)) + errors.max(axis=(1, 2)) / 100
        constant = np.flatnonzero((spread < _SAME_TOTAL * most) & (most < INFINITE))
        supports = np.zeros(totals.mass.shape[1:3], dtype=bool)
        best = constant[0] if constant.size else int(np.argmin(np.where(most > 0, most, np.inf)))
        supports[ends[best]] = True
        kinds = np.full(len(self.y), Kind.MASS) if self.integer else self._density_kinds(supports)
        # A total that has converged is the same for two upper ends.
        converged = len({ends[i][1] for i in constant}) > 1
        if converged and np.ptp(most[constant]) < TOLERANCE * most[best]:
            return Law(kinds, missing=-np.log(masses[best].mean()))
        error, others = NotNormalisedError(masses[best]), events != Kind.DENSITY
        flagged = error.by_row and any(1 < len(np.unique(c)) <= MOST_LEVELS for c in self.marks)
        if (flagged or others.any()) and most[best] < 1 + TOLERANCE:
            error.partial = Law(np.where(others, events, kinds), others)
        raise error

    def _density_kinds(self, supports: np.ndarray) -> np.ndarray:
        """A mass is where the function jumps on each side that is in the support."""
        marked = np.any([self.y == c for c in self.marks], axis=0)
        # At one point, a mass and the density beside it may be equal by chance.
        left, right = np.any([self._jumps(f, self.y[None]) for f in self.functions], axis=0)[:, 0]
        low, high = self._at_ends(supports)
        atoms = marked & (left | low) & (right | high) & (left | right)
        return np.where(atoms, Kind.MASS, Kind.DENSITY)

    def _at_ends(self, supports: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the rows at a lower and at an upper end of any of these supports."""
        low, high = (
            np.any([self.y == ends[i] for i in np.flatnonzero(supports.any(axis=axis))], axis=0)
            for ends, axis in ((self.lows, 1), (self.highs, 0))
        )
        return low, high

    def _is_discrete(self, rows: np.ndarray, step: float) -> bool:
        """A wide density also sums to one over the integers, but a narrow one does not."""
        if any(isinstance(op_of(v), _OF_COUNTS) for v in self._moving):
            return True
        cells = self._lattice(self.narrow.on_rows(rows), rows, step)
        mass, _ = cells.between(*self._ends(rows))
        # A density this high at one whole number is too narrow to sum to one by chance.
        peaked = (cells.mass > 0.6) & (cells.mass <= 1)
        return bool(peaked.any() and (np.abs(mass - 1) < _SAME_TOTAL).all(axis=2).any())

    @cached_property
    def _steps(self) -> list[float]:
        """The spacings of the lattices on which the data lie."""
        steps = [] if (self.levels % 1).any() else [1.0]
        if not self.integer and len(self.levels) > 1:
            span, gap = np.ptp(self.levels), np.diff(self.levels).min()
            step = span / np.round(span / gap)
            places = (self.levels - self.levels[0]) / step
            steps += [step] if step != 1 and np.allclose(places, places.round(), 0, 1e-6) else []
        return steps

    def _everywhere(self, function: RowFunction, values: np.ndarray) -> np.ndarray:
        batch = np.broadcast_to(values, (1, len(self.y)))
        return _tolerant(function, self.levels)(batch)[0]

    @cached_property
    def _flat(self) -> np.ndarray:
        """Mask of the rows whose term is a log-probability that their own value does not move."""
        function, flat = self.functions[0], self.functions[0].observed <= 0
        for values in (self.lows[0], self.highs[0], self.levels[0], self.levels[-1]):
            flat &= self._everywhere(function, values) == function.observed
        return flat

    def _events(self) -> np.ndarray:
        """The kinds, if a term that falls from 1 at an end is a tail, and is an interval if it
        falls to 0 at a limit of the row's own."""
        kinds = np.where(self._flat, Kind.MASS, Kind.DENSITY)
        first = self.functions[0]
        limits = [c for c in self.marks if c.size > 1]
        closed = np.any([self._everywhere(first, c) == -np.inf for c in limits], axis=0)
        for kind, ends, inward in (
            (Kind.RIGHT_CENSORED, self.lows, 1),
            (Kind.LEFT_CENSORED, self.highs, -1),
        ):
            nudge = 1 if self.integer else self._nudge(self.y)
            falls = self._everywhere(first, self.y + inward * nudge) <= first.observed
            falls &= (first.observed <= 0) & ~self._flat
            for end in ends if falls.any() else ():
                inside = end + inward * TINY
                top = self._everywhere(first, inside)
                if end is ends[0] or not end.any():
                    interval = falls & closed & (top <= 0) & (top >= first.observed)
                    kinds[interval & (kinds == Kind.DENSITY)] = Kind.MASS
                tail = falls & (np.abs(top) < _SAME_LOG)
                for function in self.functions[1:] if tail.any() else ():
                    tail &= np.abs(self._everywhere(function, inside)) < _SAME_LOG
                kinds[tail] = kind
        return kinds

    def _sample(self, events: np.ndarray) -> np.ndarray:
        """A few rows across the range of the data, and some of each class that may differ."""
        order = np.argsort(self.y, kind="stable")
        order = order[(self.scored & ~self._flat)[order]]
        picked = [spread_over(order, _SPREAD_ROWS)]
        by_row = (np.broadcast_to(c, self.y.shape) for c in self.marks if c.size > 1)
        for labels in (events, *by_row):
            if len(classes := np.unique(labels[order])) <= MOST_LEVELS:
                picked += [spread_over(order[labels[order] == x], _CLASS_ROWS) for x in classes]
        return np.unique(np.concatenate(picked)[:_MOST_ROWS])

    def _at(self, constants: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
        return np.stack([np.broadcast_to(c, self.y.shape)[rows] for c in constants])

    def _ends(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._at(self.lows, rows), self._at(self.highs, rows)

    def _lattice(self, function: LogDensity, rows: np.ndarray, step: float) -> Cells:
        marks = self._at(self.marks, rows)
        return sum_lattice(_tolerant(function, self.levels), self.y[rows], step, marks)

    def _sums(self, functions: list[RowFunction], rows: np.ndarray, step: float) -> _Totals:
        cells = (self._lattice(f.on_rows(rows), rows, step) for f in functions)
        return _Totals(*np.stack([x.between(*self._ends(rows)) for x in cells], axis=1))

    def _integrals(self, functions: list[RowFunction], rows: np.ndarray) -> _Totals:
        (lows, highs), totals = self._ends(rows), []
        marks = np.sort(self._at(self.marks, rows), axis=0)
        distinct = np.diff(marks, axis=0, prepend=-np.inf) > 0
        above, below = marks > lows[:, None, None], marks < highs[:, None]
        on_low, on_high = marks == lows[:, None, None], marks == highs[:, None]
        # Where no datum lies, the value at an end may be only a guard against NaN.
        seen = np.isin(marks, self.levels) | (np.ptp(marks, axis=1, keepdims=True) > 0)
        for function in functions:
            own, places = function.on_rows(rows), function.arguments(rows)[:_MOST_ANCHORS]
            places = np.clip(places, lows[0], highs[0])
            anchors = np.unique(np.vstack([self.y[rows], lows, highs, marks, places]), axis=0)
            mass, error = integrate(own, anchors).between(lows, highs)
            heights, (left, right) = density_of(own(marks)) * distinct, self._jumps(own, marks)
            at_ends = heights * (on_low * right * below + on_high * left * above)
            mass = mass + (heights * left * right * above * below + at_ends * seen).sum(axis=2)
            totals.append((mass, error + (at_ends * ~seen).sum(axis=2)))
        return _Totals(*np.stack(totals, axis=1))

    def _nudge(self, x: np.ndarray) -> np.ndarray:
        """A step that leaves the tolerance of `isclose`, unless the data are as fine as that."""
        spacing = np.median(np.diff(self.levels)) if len(self.levels) > 1 else 1.0
        usual = np.minimum(2e-5 * np.abs(x) + np.where(x == 0, 2e-8, 0), spacing / 100)
        return np.maximum(usual, 8 * EPS * np.abs(x))

    def _jumps(self, function: LogDensity, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether a log-probability moves far more in one step to each side than in the next."""
        at, step = function(x), self._nudge(x)

        def jumps(side: int) -> np.ndarray:
            near, next_ = (function(x + side * i * step) for i in (1, 2))
            smooth = np.abs(near - at) <= 1e-6 * (1 + np.abs(at)) + 4 * np.abs(next_ - near)
            return np.isfinite(at) & (at <= 0) & ~(smooth & np.isfinite(near))

        return jumps(-1), jumps(1)


def _distinct(arrays: list[np.ndarray], far: tuple[np.ndarray, np.ndarray]) -> list[np.ndarray]:
    """Each array once, cut off at the farthest ends."""
    cut = (np.clip(x, far[0][-1], far[1][-1]) for x in arrays)
    return list({x.tobytes(): x for x in cut}.values())


def _tolerant(function: LogDensity, levels: np.ndarray) -> LogDensity:
    """A function that looks its values up in a table gives nothing outside the table."""

    def call(values: np.ndarray) -> np.ndarray:
        with suppress(IndexError):
            return function(values)
        for top in range(2 * int(levels[-1]) + MOST_LEVELS, int(levels[-1]) - 1, -1):
            inside = np.clip(values, min(levels[0], 0), top)
            with suppress(IndexError):
                return np.where(inside == values, function(inside), -np.inf)
        raise NotImplementedError("it fails at values among the data")

    return call
