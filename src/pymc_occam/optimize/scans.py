"""Starts from profiles over a coordinate to which no slope leads, such as a frequency.

Each data set of a batch has a profile of its own, so points are arrays (sets, points, p).
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pymc_occam.core.differentiable import DataSets
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.numerics import IN_MEMORY, chunk_size
from pymc_occam.core.space import Grid
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.maximise import Maxima, maximise
from pymc_occam.optimize.multistart import Starts
from pymc_occam.optimize.objective import Objective
from pymc_occam.optimize.starts import ROUGHLY

# A grid of more points than the first number is screened. Its curvature is measured at the second
# number of points, and the third number of its peaks are profiled.
_MOST_PROFILED, _REFERENCES, _SCREENED_PEAKS = 60, 6, 12
_PROFILING = replace(ROUGHLY, verify=True, passes=30)
# The grid of locations is thinned by one for every so many elements that an evaluation makes.
_THINNING = 5000
# The peaks that are kept of a profile over breakpoints.
_BROKEN_PEAKS = 5


class Scanner:
    """Profiles of a likelihood on each of some data sets; by default on the observed one."""

    def __init__(self, likelihood: Likelihood, sets: DataSets | None = None) -> None:
        self.likelihood, self.space = likelihood, likelihood.space
        self.sets = DataSets(likelihood.counts()) if sets is None else sets

    def breakpoints(self, point: np.ndarray, index: int) -> Starts:
        """The peaks of a profile over the values between which the likelihood breaks."""
        others = self.space.continuous & (np.arange(self.space.size) != index)
        starts = self._along(point, index, self.space.breakpoints[index])
        peaks = self._highest(starts, others, AscentSettings(1e-6, kinks=False), _BROKEN_PEAKS)
        # An ascent that stops at a jump may leave the other coordinates short of their best.
        for free in (self.space.continuous, others):
            peaks = self._climb(peaks, free).theta.reshape(peaks.shape)
        return _as_starts(peaks)

    def grids(self, point: np.ndarray, grids: Mapping[int, Grid], count: int = 3) -> Starts:
        """The peaks of a profile over each coordinate's grid in turn."""
        likelihood, space = self.likelihood, self.space
        peaks = np.empty((len(self.sets), 0, space.size))
        grids = {i: grid for i, grid in grids.items() if space.continuous[i] and grid.values.size}
        free = space.continuous & ~np.isin(np.arange(space.size), list(grids))
        for index, grid in grids.items():
            if len(grid.values) > _MOST_PROFILED:
                starts = self._screened(self._along(point, index, grid.values), free)
            else:
                work = likelihood.work if index in space.locations else likelihood.width
                stride = 1 if grid.complete else 1 + min(work // _THINNING, 4)
                starts = self._along(point, index, grid.values[::stride])
            peaks = self._highest(
                starts, free, _PROFILING, _SCREENED_PEAKS if grid.complete else count
            )
            if grid.complete:
                # Such peaks are so narrow that a grid ranks them only roughly.
                released = free | (np.arange(space.size) == index)
                peaks = self._highest(peaks, released, _PROFILING, count)
            point = peaks[:, 0]
        return _as_starts(peaks)

    def _along(self, point: np.ndarray, index: int, values: np.ndarray) -> np.ndarray:
        """The point, which may differ by set, at each value of one coordinate."""
        points = np.empty((len(self.sets), len(values), self.space.size))
        points[:] = point[..., None, :]
        points[..., index] = values
        return points

    def _climb(
        self, starts: np.ndarray, free: np.ndarray, settings: AscentSettings | None = None
    ) -> Maxima:
        each, flat = self.sets.repeated(starts.shape[1]), _flat(starts)
        return maximise(
            self.likelihood, flat, each.weights, data=each.data, free=free, settings=settings
        )

    def _highest(
        self, starts: np.ndarray, free: np.ndarray, settings: AscentSettings, count: int
    ) -> np.ndarray:
        """The highest ends of ascents in the free coordinates."""
        ends = self._climb(starts, free, settings)
        order = np.argsort(-ends.value.reshape(starts.shape[:2]), kind="stable")
        return _picked(ends.theta.reshape(starts.shape), order[:, :count])

    @np.errstate(all="ignore")
    def _screened(self, points: np.ndarray, free: np.ndarray) -> np.ndarray:
        """The most promising points of a long grid, by the height that one Newton step predicts.

        That costs one gradient at each point. For a frequency it is the periodogram, since a wave's
        coefficients have about the same curvature at any frequency.
        """
        count, length, _ = points.shape
        spread = np.linspace(0, length, _REFERENCES + 2, dtype=int)[1:-1]
        fits, each = self._climb(points[:, spread], free, _PROFILING), self.sets.repeated(length)
        # A typical fit has small amplitudes, which tilt no frequency's score, but not zero ones.
        order = np.roll(np.argsort(fits.value.reshape(count, -1)), -(_REFERENCES // 2), axis=1)
        # At a wrong frequency a decay or a width is arbitrary, so others are used if that is cheap.
        order = order[:, : chunk_size(length * self.likelihood.width, IN_MEMORY * 2)]
        # Waves at the range's ends are collinear with a trend or each other, and score too low.
        ends, chosen = np.tile([0, 1, 2, -1], (count, 1)), []
        for turn, reference in enumerate(order.T + _REFERENCES * np.arange(count)):
            moved = np.where(free, fits.theta[reference, None], points)
            objective = Objective(self.likelihood, _flat(moved), free, each.weights, each.data)
            u = objective.to_free(objective.pinned)
            value, gradient = objective(u, np.arange(len(u)))
            steps = gradient.reshape(count, length, free.sum()) @ fits.basis[reference]
            peaks = _by_peak(value.reshape(count, length) + np.vecdot(steps, steps) / 2)
            kept = peaks[:, :3] if turn else np.hstack([peaks[:, :_SCREENED_PEAKS], ends])
            chosen.append(_picked(moved, kept))
        return np.hstack(chosen)


def _by_peak(heights: np.ndarray) -> np.ndarray:
    """The positions in each row: its local maxima from the highest down, and then the rest."""
    padded = np.pad(np.fmax(heights, -np.inf), [(0, 0), (1, 1)], constant_values=-np.inf)
    own = padded[:, 1:-1]
    return np.lexsort([-own, (own < padded[:, :-2]) | (own < padded[:, 2:])])


def _picked(points: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.take_along_axis(points, positions[..., None], axis=1)


def _flat(points: np.ndarray) -> np.ndarray:
    return points.reshape(len(points) * points.shape[1], points.shape[2])


def _as_starts(points: np.ndarray) -> Starts:
    return Starts(_flat(points), np.repeat(np.arange(len(points)), points.shape[1]))
