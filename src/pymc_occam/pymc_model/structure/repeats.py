"""Finds an array of constants that is really an earlier outcome, such as a column of lags.

The array must rise and fall with the outcome, or be a function, a running summary or a multiple of
it, for longer than chance would explain. And the element that mirrors a row must move later rows,
but not that one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from pytensor.graph import Constant, Variable
from pytensor.tensor import TensorType
from scipy.special import xlogy

from pymc_occam.core.numerics import unit_length
from pymc_occam.core.observed import Outcome
from pymc_occam.core.sparse import flat_positions
from pymc_occam.graph.functions import GraphFunction
from pymc_occam.graph.traversal import sources, substitute
from pymc_occam.pymc_model.likelihood import GraphLikelihood

# The shifts that are tried, the plainest first; and the steps that are compared.
_SHIFTS, _MOST_STEPS = (0, 1, -1, 2, -2, 3, -3), 500
# Seven equal values of a binary covariate are a coincidence less than once in a hundred times.
_FEWEST_EQUAL = 7
# In nats, the surprise asked of a match that is recoded or further shifted, as many are tried.
_LEAST_SURPRISE = 8.0
# A lag may start afresh in each of equal blocks, as for people one below another, if so long.
_SHORTEST_BLOCK = 10
# An outcome with so few values may have been turned into a dummy for each.
_MOST_DUMMIES = 6
# A running summary is tested over between so many steps, against windows up to the last number.
_SUMMARY_STEPS, _WIDEST_WINDOW = (12, 24), 30
# So many steps show a counter, unless the outcome that resets it is rare.
_FUNCTION_STEPS = 150
# The most columns that are tried as the other factor of a product.
_MOST_FACTORS = 100
# A linear relation is exact if its residuals are below this share of the range.
_ROUNDING = 1e-8


@dataclass(frozen=True)
class Repeat:
    """`array` describes what repeats the `outcome`, and time runs along the outcome's `axis`."""

    array: str
    outcome: str
    axis: int


def find_repeat(likelihood: GraphLikelihood) -> Repeat | None:
    graph = sources([part.dist for part in likelihood.scored if part.dist is not None])
    arrays = [x for x in graph if isinstance(x, Constant) and isinstance(x.type, TensorType)]
    arrays = [x for x in arrays if x.data.size >= _FEWEST_EQUAL]
    arrays.sort(key=lambda x: (str(x.name), x.data.shape))
    for index, outcome in enumerate(likelihood.observed.outcomes):
        for array, axis, entry, element in _matches(arrays, outcome):
            if _moves_only_later(likelihood, array, element, index, axis, entry):
                name = repr(array.name) if array.name else "An array in the model"
                return Repeat(name, outcome.name, axis)
    return None


def _matches(arrays: list[Constant], outcome: Outcome) -> Iterator[tuple[Constant, int, int, int]]:
    """Each column that follows the outcome: its array, the axis, an entry, and its element."""
    y = outcome.values
    if outcome.core_ndim or not y.ndim or outcome.family == "Potential":
        return
    for axis in dict.fromkeys((0, y.ndim - 1)):
        entries = np.moveaxis(flat_positions(y.shape), axis, 0)
        steps, lines = len(entries), entries[0].size
        own = entries[:_MOST_STEPS].reshape(-1, lines, 1)
        series = y.ravel()[own]
        aligned = [
            (array, elements, np.ravel(array.data)[elements].astype(float))
            for array in arrays
            for elements in _along_time(array.data, steps, lines)
        ]
        products = _product_shifts([x[:, 0] for *_, x in aligned], series[:, 0, 0])
        for (array, elements, x), shifts in zip(aligned, products, strict=True):
            first = x[:, 0], series[:, 0, 0]
            shifts |= _sign_shifts(*first) | _function_shifts(*first) | _summary_shifts(*first)
            shifts |= _best_shifts(x, series, steps)
            for column, shift in shifts.items():
                step = max(-shift, 0) + 1
                yield array, axis, own[step, 0, 0], elements[step + shift, 0, column]


def _along_time(array: np.ndarray, steps: int, lines: int) -> Iterator[np.ndarray]:
    """Positions in the array, (steps, lines, columns), for each axis about as long as the time."""
    places = flat_positions(array.shape).squeeze()
    for along in range(places.ndim):
        elements = np.moveaxis(places, along, 0)
        if abs(len(elements) - steps) <= max(_SHIFTS) and not elements[0].size % lines:
            yield elements[:_MOST_STEPS].reshape(-1, lines, elements[0].size // lines)


def _best_shifts(x: np.ndarray, y: np.ndarray, steps: int) -> dict[int, int]:
    """By column of x, the plainest d for which x[t + d] repeats y[t], or else recodes it."""
    columns, levels = x.shape[2], np.unique(y[~np.isnan(y)])
    codings = [y, *(1.0 * (y == v) for v in levels if 2 < len(levels) <= _MOST_DUMMIES)]
    blocks = [b for b in range(_SHORTEST_BLOCK, min(steps // 2, _MOST_STEPS) + 1) if not steps % b]
    exact: dict[int, int] = {}
    recoded: dict[int, int] = {}
    for shift in _SHIFTS:
        times = np.arange(max(-shift, 0), min(len(y), len(x) - shift))
        if len(times) < 3:
            continue
        shifted, known = x[times + shift], ~np.isnan(y[times])
        if abs(shift) <= 1 and known.sum() >= _FEWEST_EQUAL + np.log2(columns):
            equal = ((shifted == y[times]) | ~known).all(axis=(0, 1))
            # A column of ones is an intercept, whatever the outcome is.
            equal &= (columns == 1) | (np.ptp(shifted, axis=(0, 1)) > 0)
            exact = dict.fromkeys(np.flatnonzero(equal).tolist(), shift) | exact
        moves = np.sign(np.diff(shifted, axis=0))
        for coding in codings:
            signs = np.sign(np.diff(coding[times], axis=0))
            for side in (1, -1):
                wrong = (np.abs(moves - side * signs) > 0).any(axis=1)
                for column in np.flatnonzero(wrong.mean(axis=0) <= 4 / _SHORTEST_BLOCK):
                    at = times[1:][wrong[:, column]] + shift
                    excused = not at.size or any((at % b <= shift).all() for b in blocks)
                    if excused and _surprise(signs) > _LEAST_SURPRISE + np.log(columns):
                        recoded.setdefault(int(column), shift)
    return recoded | exact


def _summary_shifts(x: np.ndarray, y: np.ndarray) -> dict[int, int]:
    """By column of x, a d for which x[t + d] is a sum or a mean of y up to t.

    For a running or an exponentially weighted one, y[t] is then linear in x, its step and the
    step times t. For one over a window, the same holds of y[t] less the value that drops out.
    """
    found: dict[int, int] = {}
    for shift, window in product(_SHIFTS[:3], range(_WIDEST_WINDOW + 1)):
        t = np.arange(window + 2, min(len(y), len(x) - shift))[: _SUMMARY_STEPS[1]]
        target = y[t] - (window > 0) * y[t - window]
        if len(t) < _SUMMARY_STEPS[0] or _surprise(np.sign(np.diff(y[t]))) < _LEAST_SURPRISE:
            continue
        level, step = x[t + shift].T, (x[t + shift] - x[t + shift - 1]).T
        design = np.nan_to_num(np.stack([level**0, level, step, step * t], axis=-1))
        residual = target - np.matvec(design, np.linalg.pinv(design) @ target)
        exact = np.abs(residual).max(axis=1) < _ROUNDING * np.ptp(target)
        found = dict.fromkeys(np.flatnonzero(exact).tolist(), shift) | found
    return found


def _function_shifts(x: np.ndarray, y: np.ndarray) -> dict[int, int]:
    """By column of x, a d for which x[t + d] is a curve in y[t], or a counter that y drives."""
    found: dict[int, int] = {}
    least = _LEAST_SURPRISE + np.log(x.shape[1])
    # A counter follows from the last two outcomes at a lesser shift too.
    for shift in (1, 0, -1):
        t = _known_steps(x, y, shift)
        if len(t) < _SUMMARY_STEPS[0] or _surprise(np.sign(np.diff(y[t]))) < least:
            continue
        for column, own in enumerate(x.T):
            now, before = own[t + shift], [own[t + shift - lag] for lag in (1, 2)]
            if _is_curve(y[t], now) or _explained(now, before, [y[t], y[t - 1]]) > least:
                found.setdefault(column, shift)
    return found


def _sign_shifts(x: np.ndarray, y: np.ndarray) -> dict[int, int]:
    """By column of x, a d for which y[t] decides the sign of x[t + d], or whether it is zero.

    That shows a lag times a dose which is nowhere else in the model.
    """
    found: dict[int, int] = {}
    least = _LEAST_SURPRISE + np.log(x.shape[1])
    for shift in _SHIFTS[:3]:
        t = _known_steps(x, y, shift)
        if len(t) < _SUMMARY_STEPS[0]:
            continue
        classes = y[t] if len(np.unique(y[t])) <= _MOST_DUMMIES else np.sign(y[t])
        _, first, group = np.unique(classes, return_index=True, return_inverse=True)
        for pattern in (np.sign(x[t + shift]), 1.0 * (x[t + shift] != 0)):
            for column in np.flatnonzero((pattern == pattern[first[group]]).all(axis=0)):
                if _surprise(np.sign(np.diff(pattern[:, column]))) > least:
                    found.setdefault(int(column), shift)
    return found


def _product_shifts(tables: list[np.ndarray], y: np.ndarray) -> list[dict[int, int]]:
    """By table and column x, a d for which x[t + d] is bilinear in y[t] and some other column."""
    found: list[dict[int, int]] = [{} for _ in tables]
    if not tables:
        return found
    places = [(i, column) for i, table in enumerate(tables) for column in range(table.shape[1])]
    x = np.hstack([table[: min(map(len, tables))] for table in tables])
    # A limit of censoring may be infinite, or so large that its products would be.
    x = unit_length(np.where(np.isfinite(x), x, 0.0), 0)
    factors, t = x[:, :_MOST_FACTORS], _known_steps(x, y, 1)
    least = _LEAST_SURPRISE + np.log(x.shape[1] * factors.shape[1])
    if len(t) < _SUMMARY_STEPS[0] or _surprise(np.sign(np.diff(y[t]))) < least:
        return found
    targets = np.hstack([x[t + shift] for shift in _SHIFTS[:3]])
    tolerance = _ROUNDING * np.ptp(targets, axis=0)
    # The factor may belong to either row, and may have been cut to length or not.
    for z in np.hstack([factors[t + shift] for shift in _SHIFTS[:3]]).T:
        design = np.column_stack([z**0, z, y[t], z * y[t]])
        for i in np.flatnonzero(_residuals(design, targets).max(axis=0) < tolerance):
            # Only the rows that the factor alone leaves open are evidence.
            rows = _residuals(design[:, :2], targets[:, i]) > tolerance[i]
            if _surprise(np.sign(np.diff(targets[rows, i]))) > least:
                table, column = places[i % len(places)]
                found[table].setdefault(column, _SHIFTS[i // len(places)])
    return found


def _known_steps(x: np.ndarray, y: np.ndarray, shift: int) -> np.ndarray:
    """The first steps t at which y[t] and the one before are known, and x[t + shift] exists."""
    t = np.arange(3, min(len(y), len(x) - shift))
    return t[~np.isnan(y[t] + y[t - 1])][:_FUNCTION_STEPS]


def _residuals(design: np.ndarray, target: np.ndarray) -> np.ndarray:
    design = unit_length(design, 0)
    return np.abs(target - design @ (np.linalg.pinv(design, rtol=1e-12) @ target))


def _is_curve(y: np.ndarray, x: np.ndarray) -> bool:
    """Whether x, in the order of y, has many values but turns only once, as a square does."""
    moves = np.sign(np.diff(x[np.argsort(y, kind="stable")]))
    moves = moves[moves != 0]
    many = min(len(moves), len(np.unique(y))) >= _SUMMARY_STEPS[0]
    return bool(many and np.count_nonzero(np.diff(moves)) <= 1)


def _explained(x: np.ndarray, past: list[np.ndarray], outcomes: list[np.ndarray]) -> float:
    """If x is a function of its last value and the outcomes, the nats that this saves; else 0.

    The saving is on x's code given its own past alone, at the steps that repeat an earlier case.
    """
    cases = _codes(past[0], *outcomes)
    if _codes(cases, x).max() > cases.max():
        return 0.0
    context, pairs = _codes(*past), _codes(*past, x)
    lengths = np.log(np.bincount(context)[context] / np.bincount(pairs)[pairs])
    return float(np.delete(lengths, np.unique(cases, return_index=True)[1]).sum())


def _codes(*columns: np.ndarray) -> np.ndarray:
    """A number from 0 for each distinct row."""
    seen: dict[tuple[float, ...], int] = {}
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return np.array([seen.setdefault(row, len(seen)) for row in rows])


def _surprise(signs: np.ndarray) -> float:
    """The code length of rises and falls as a Markov chain, which is short for a design."""
    codes = np.nan_to_num(signs).astype(int) + 1
    counts = np.bincount((3 * codes[:-1] + codes[1:]).ravel(), minlength=9).reshape(3, 3)
    return float(-xlogy(counts, counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)).sum())


def _moves_only_later(
    likelihood: GraphLikelihood, array: Variable, element: int, index: int, axis: int, entry: int
) -> bool:
    """Whether the element moves some term, but none of its own outcome's up to the entry."""
    values, holder = np.array(array.data), array.type()
    changed = values.copy()
    others = values[values != values.flat[element]]
    # The nearest other value is valid as an index too.
    gaps = np.abs(others.astype(float) - float(values.flat[element]))
    changed.flat[element] = others[np.argmin(gaps)] if others.size else not values.flat[element]
    [expression] = substitute([likelihood.terms.expression], {array: holder})
    terms = GraphFunction(expression, likelihood.point, likelihood.data | {holder: values})
    theta = likelihood.space.generic_points([0.5, 0.05], np.random.default_rng(0))
    old, new = (terms(theta, (*likelihood.observed.data, x[None])) for x in (values, changed))
    moved = (np.isfinite(old + new) & (old != new)).any(axis=0)

    outcome, own = likelihood.observed.outcomes[index], likelihood.observed.terms_of(index)
    times = np.indices(outcome.values.shape)[axis].ravel()
    earlier = times[outcome.term_keys // 2] <= times[entry]
    return bool(moved.any() and not moved[own][earlier].any())
