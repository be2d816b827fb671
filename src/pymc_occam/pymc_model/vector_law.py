"""Integrates a density of vectors: exactly if it is Normal, and else by importance sampling."""

import numpy as np
from scipy.linalg import solve_triangular

from pymc_occam.core.observed import Kind
from pymc_occam.core.student_mixture import StudentMixture, effective_size, tempered
from pymc_occam.core.total_mass import LogDensity, bounded
from pymc_occam.graph.row_function import RowFunction
from pymc_occam.pymc_model.law import TOLERANCE, Law, NotNormalisedError, spread_over

# For sampling: the most entries, the least effective number of draws, and the error in a total.
_MOST_ENTRIES, _LEAST_DRAWS, _SAMPLING_TOLERANCE = 20, 400, 0.15
# The proposal's degrees of freedom, its rounds, the draws in each, and those worth adapting to.
_FREEDOM, _ADAPTATIONS, _DRAWS, _LEAST_SHARED = 5.0, 12, 4000, 100
# The longest Normal vector, and the share of its heights that a third difference may reach.
_LONGEST_NORMAL, _ROUNDING = 4096, 1e-9


def vector_law(functions: list[RowFunction], scored: np.ndarray) -> Law:
    """The law of a density of vectors, on the whole space or where their sum is fixed."""
    shape = functions[0].data.shape
    data = functions[0].data.reshape(shape[0], -1)
    size, seen = data.shape[1], data[scored]
    rows, sums = np.flatnonzero(scored), seen.sum(axis=1)
    rounding = 1e-6 * np.abs(seen).max()  # Of data in single precision.
    fixed_sum, kinds = len(seen) > 1 and np.ptp(sums) < rounding, np.full(data.shape, Kind.DENSITY)
    if (seen % 1).any() and not fixed_sum:
        logs = np.array(
            [[_log_normal_total(f, i) for i in spread_over(rows, 2)] for f in functions]
        )
        if np.ptp(logs) < TOLERANCE:
            constant = logs.mean() * (abs(logs.mean()) > TOLERANCE)
            return Law(kinds, missing=-constant)
        if np.isfinite(logs).all():
            raise NotNormalisedError(np.exp(logs))
    if size > _MOST_ENTRIES or len(seen) < 2 or not (seen % 1).any(axis=0).all():
        raise NotImplementedError("it scores a long or partly discrete vector as a whole")
    for free in [size, size - 1][: 1 + fixed_sum]:
        totals = np.array([_vector_totals(f.on_rows(rows[:1]), seen, free) for f in functions])
        kinds[:, free:] = Kind.IMPLIED
        # A ZeroSumNormal is a density on the plane itself, and not of all entries but the last.
        shift = -np.log(size) / 2 if free < size and abs(sums[0]) < rounding else 0.0
        for found, missing in ((-shift, 0.0), (0.0, shift)):
            if (np.abs(np.log(totals) + found) < _SAMPLING_TOLERANCE).all(axis=0).any():
                return Law(kinds, missing=missing)
    # Sampling may miss a part of the mass, so only an excess is certain.
    if (excess := totals[:, 1] > 1 + _SAMPLING_TOLERANCE).any():
        raise NotNormalisedError(totals[excess, 1:])
    raise NotImplementedError("sampling did not find all of its mass")


def _log_normal_total(function: RowFunction, row: int) -> float:
    """The log of a row's integral if its term is a concave quadratic, and otherwise NaN.

    That is exact for a Kalman filter, an autoregression or a Gaussian process of any length.
    """
    y, scale = function.data[row].ravel(), function.data.std() or 1.0

    def moved(steps: np.ndarray) -> np.ndarray:
        batch = np.repeat(function.data[None], len(steps), axis=0)
        batch[:, row] += steps.reshape(batch[:, row].shape)
        return batch

    # Third differences along a line vanish. It runs far enough to leave any bounded support.
    line = np.random.default_rng(0).standard_normal(len(y)) * (scale + np.abs(y))
    heights = function(moved(np.outer(np.arange(-3, 4), line)))[:, row]
    quadratic = np.abs(np.diff(heights, 3)).max() < _ROUNDING * np.ptp(heights)
    if not quadratic or len(y) ** 2 * len(function.data) > _LONGEST_NORMAL**2:
        return np.nan
    slopes = function.slopes(moved(scale * np.eye(len(y) + 1, len(y), -1)))
    slopes = slopes.reshape(len(y) + 1, len(function.data), -1)[:, row]
    try:
        root = np.linalg.cholesky((slopes[0] - slopes[1:]) / scale)
    except np.linalg.LinAlgError:
        return np.nan
    peak = function.observed[row] + np.sum(solve_triangular(root, slopes[0], lower=True) ** 2) / 2
    return float(peak + len(y) / 2 * np.log(2 * np.pi) - np.log(np.diag(root)).sum())


def _vector_totals(function: LogDensity, seen: np.ndarray, free: int) -> np.ndarray:
    """The integral over the free entries: everywhere, and within the data's natural bounds.

    The proposal is a Student t, moved in each round to the moments of the tempered weights.
    """
    rng, centre, root = np.random.default_rng(0), seen[0, :free], np.diag(seen.std(axis=0)[:free])
    for _ in range(_ADAPTATIONS):
        proposal = StudentMixture.single(centre, root, _FREEDOM)
        x = proposal.draw(_DRAWS, rng)
        whole = np.column_stack([x, seen[0].sum() - x.sum(axis=1)])[:, : seen.shape[1]]
        logs = bounded(function(whole[:, None])[:, 0] - proposal.log_density(x))
        if effective_size(logs) > _DRAWS / 3 or np.isfinite(logs).sum() < 2 * _LEAST_SHARED:
            break
        centre = (shares := tempered(logs, _LEAST_SHARED)[0]) @ x
        root = np.linalg.cholesky((x - centre).T * shares @ (x - centre))
    low = np.where((seen >= 0).all(axis=0), 0, -np.inf)
    high = np.where((seen <= 1).all(axis=0) & (low == 0), 1, np.inf)
    parts = logs, np.where(((whole >= low) & (whole <= high)).all(axis=1), logs, -np.inf)
    return np.array(
        [np.exp(x).mean() if effective_size(x) > _LEAST_DRAWS else np.nan for x in parts]
    )
