"""Grids for the coordinates that no ascent can find from afar: locations and frequencies."""

import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.subtensor import Subtensor

from pymc_occam.core.numerics import chunks
from pymc_occam.core.space import Grid, ParameterSpace
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.graph.numeric.program import Program
from pymc_occam.graph.traversal import op_of, sources, strip_views
from pymc_occam.pymc_model.outcomes import StartingPoint

# The quantiles of a covariate that are tried as starts, for a vector of at most so many locations.
_LOCATION_QUANTILES, _MOST_LOCATIONS = np.linspace(0.02, 0.98, 25), 4
# The period of each operation, or of the remainder that it leaves. A divisor takes its place.
_PERIODS = {ps.Sin: 2 * np.pi, ps.Cos: 2 * np.pi, ps.Tan: np.pi} | dict.fromkeys(
    (ps.Mod, ps.IntDiv, ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero),
    1,
)
# A longer vector inside a sine holds the coefficients or phases of groups, and is not scanned.
_MOST_FREQUENCIES = 40
# From one point of a grid to the next, the phase drifts by this many radians over the data's span.
# A periodogram's peak is 4π wide, so some point keeps over 90% of its height.
_DRIFT = 2.0
# Uneven times have no Nyquist limit. A range that would take more points than the first number is
# scanned to the second times the Nyquist frequency of as many even times.
_OPEN_RANGE, _NYQUIST_FACTOR = 100_000, 5
# Points of a grid times elements of an angle: several minutes' work.
_MOST_WORK = 3e9
# Differences below this share of the largest are rounding error.
_ROUNDING = 1e-8
# Values so close together that a frequency, a period or their logarithm is linear between them.
_MAGNITUDES, _EXPONENTS = np.geomspace(1e-13, 1e13, 600), np.linspace(-30, 30, 601)


def location_grids(
    terms: Variable, spans: Mapping[Variable, slice], space: ParameterSpace, at: StartingPoint
) -> dict[int, Grid]:
    """For each coordinate that is subtracted from a covariate, that covariate's quantiles.

    `spans` has the coordinates of the variables that are their own coordinates.
    """
    found = {}
    for difference in (v for v in ancestors([terms]) if isinstance(op_of(v), ps.Sub)):
        for moving, covariate in itertools.permutations(difference.owner.inputs):
            source = strip_views(moving)
            source = source.owner.inputs[0] if isinstance(op_of(source), Subtensor) else source
            if source not in spans or not sources([covariate]).isdisjoint(at.starts | at.data):
                continue
            values, span = np.unique(at(covariate)), spans[source]
            few = span.stop - span.start <= _MOST_LOCATIONS
            if few and len(values) > 2 and np.isfinite(values).all():
                starts = np.quantile(values, _LOCATION_QUANTILES)
                for i in range(span.start, span.stop):
                    found[i] = starts[(starts > space.lower[i]) & (starts < space.upper[i])]
    return {index: Grid(values) for index, values in found.items() if values.size}


class _Sensitivity(NamedTuple):
    """How one coordinate moves the angles: for each series of them, the change in each element."""

    changes: list[np.ndarray]

    @property
    def spreads(self) -> np.ndarray:
        return np.array([np.ptp(change) for change in self.changes])

    @property
    def sizes(self) -> np.ndarray:
        return np.array([np.abs(change).max() for change in self.changes])

    @property
    def stretched(self) -> np.ndarray:
        """Mask of the series of which it is a frequency."""
        return self.spreads > _ROUNDING * self.sizes

    @property
    def shifted(self) -> np.ndarray:
        """Mask of the series of which it is a phase."""
        return ~self.stretched & (self.sizes > 0)


@np.errstate(all="ignore")
def frequency_grids(
    terms: Variable,
    spans: Mapping[Variable, slice],
    space: ParameterSpace,
    at: StartingPoint,
    program: Callable[[list[Variable]], Program],
) -> dict[int, Grid]:
    """For each coordinate that stretches a sine or a remainder, a grid that misses no peak.

    The angles are watched as the coordinate moves, so it may be any function of a frequency.
    `spans` has each variable's coordinates, and `program` makes expressions a function of them.
    """
    waves = [v for v in ancestors([terms]) if type(op_of(v)) in _PERIODS and not at.is_fixed(v)]
    used = sources(waves)
    own = [range(span.start, span.stop) for x, span in spans.items() if x in used]
    indices = [i for span in own if len(span) <= _MOST_FREQUENCIES for i in span]
    if not (indices := [i for i in indices if i not in space.choices]):
        return {}
    angles = program([_angle(wave) for wave in waves])
    point, other = space.generic_points([0.1, 0.5], np.random.default_rng(0))

    def series(index: int, values: np.ndarray) -> list[np.ndarray]:
        """Each angle cut into vectors along its longest axis, (values, elements)."""
        points = np.tile(point, (len(values), 1))
        points[:, index] = values
        whole = (np.broadcast_to(x, (len(values), *x.shape[1:]))[..., None] for x in angles(points))
        turned = (np.moveaxis(x, 1 + np.argmax(x.shape[1:]), -1) for x in whole)
        return [s for x in turned for s in x.reshape(len(x), -1, x.shape[-1]).swapaxes(0, 1)]

    moved = {
        i: _Sensitivity([np.nan_to_num(s[1] - s[0]) for s in series(i, np.r_[point[i], other[i]])])
        for i in indices
    }
    stretchers = np.sum([x.stretched for x in moved.values()], axis=0)
    shifted = np.any([x.shifted for x in moved.values()], axis=0)
    paired = {type(op_of(wave)) for wave in waves} >= {ps.Sin, ps.Cos}
    grids = {}
    for index, sensitivity in moved.items():
        if not (stretched := sensitivity.stretched).any():
            continue
        free_phase = paired or bool(shifted[stretched].all())
        fastest = int(np.argmax(sensitivity.spreads * stretched))
        change = sensitivity.changes[fastest]
        ladder = _ladder(space.lower[index], space.upper[index])
        ends = [np.argmin(change), np.argmax(change)]
        parts = chunks(len(ladder), angles.width)
        first, last = np.vstack([series(index, ladder[p])[fastest][:, ends] for p in parts]).T
        # A fixed phase ties the wave to the origin, however far that lies from the data.
        reach = 1.0 if free_phase else max(sensitivity.sizes[fastest] / np.ptp(change), 1.0)
        values = _evenly_spaced(ladder, last - first, sensitivity, _DRIFT / reach, free_phase)
        if len(values) * angles.width > _MOST_WORK:
            raise UnsupportedModelError(
                f"The likelihood may have a peak at any of {len(values):,} values of "
                f"{space.labels[index]!r}, too many to try on so much data. Narrow its range "
                "with a bounded prior such as Uniform, or fix it."
            )
        if len(values):
            grids[index] = Grid(values, complete=bool((stretchers[stretched] == 1).all()))
    return grids


def _angle(wave: Variable) -> Variable:
    """In radians."""
    x, *divisor = wave.owner.inputs
    return 2 * np.pi * x / (divisor[0] if divisor else _PERIODS[type(op_of(wave))])


def _ladder(lower: float, upper: float) -> np.ndarray:
    """Ascending values that cover a range on every scale."""
    values = np.r_[-_MAGNITUDES, _MAGNITUDES, _EXPONENTS]
    values = np.r_[values, np.linspace(lower, upper, 50), lower, upper]
    return np.unique(values[np.isfinite(values) & (values >= lower) & (values <= upper)])


def _evenly_spaced(
    ladder: np.ndarray, drift: np.ndarray, sensitivity: _Sensitivity, step: float, free_phase: bool
) -> np.ndarray:
    """Values at equal steps of `drift`, the angle's range over the data, from slow to fast."""
    ladder, drift = ladder[np.isfinite(drift)], drift[np.isfinite(drift)]
    if len(drift) < 2:
        return np.zeros(0)
    spreads = np.where(sensitivity.stretched, sensitivity.spreads, np.nan)
    gaps = np.diff(np.sort(sensitivity.changes[np.nanargmin(spreads)]))
    gaps = gaps[gaps > _ROUNDING * gaps.sum()] / np.nanmax(spreads)
    # Even times cannot tell a faster wave from its alias below the Nyquist frequency.
    nyquist = (1 if free_phase else 2) * np.pi / gaps.min()
    slowest = np.abs(drift).min()
    limit = nyquist * (1 if slowest < nyquist else 1 + np.ceil(slowest / nyquist))
    if np.abs(drift).max() - slowest > _OPEN_RANGE * step:
        limit = min(limit, slowest + _NYQUIST_FACTOR * np.pi / gaps.mean())

    slower = np.minimum(np.abs(drift[:-1]), np.abs(drift[1:]))
    # A period that passes through zero takes the frequency through infinity.
    usable = (slower < limit) & ((drift[:-1] * drift[1:] >= 0) | (slower < step))
    if free_phase:
        # A negative frequency is then a positive one in another phase.
        sides = [usable & (sign * (drift[:-1] + drift[1:]) > 0) for sign in (1, -1)]
        usable = max(sides, key=lambda x: (round(np.abs(np.diff(drift))[x].sum()), ladder[1:] @ x))
    distance = np.r_[0.0, np.cumsum(np.where(usable, np.abs(np.diff(drift)), 0.0))]
    # Within one peak's width there is only one maximum.
    targets = np.arange(step / 2, distance[-1], step) if distance[-1] > 2 * np.pi else np.zeros(0)
    values, speeds = (np.interp(targets, distance, x) for x in (ladder, np.abs(drift)))
    order = np.argsort(speeds)
    return values[order[speeds[order] <= limit]]
