"""The mass that functions of one variable put on each part of the line, or on a lattice.

Each function is known only by its logarithm, and may be narrow, heavy-tailed, infinite at an edge
or meaningless outside its support. So the mass is given by cell, and the caller picks the support.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from pymc_occam.core.numerics import EPS

# From values, by node and row, to each row's log-density there.
type LogDensity = Callable[[np.ndarray], np.ndarray]

TINY = 1e-300
# Log-densities are cut off here, so that a part that diverges overflows no sum.
_LARGEST_LOG = 60.0
# Each round quarters so many panels of each row, until none has this share of error.
_ROUNDS, _PANELS_A_ROUND, _PANEL_ERROR = 16, 6, 1e-7
# Nats between neighbouring nodes above which a peak may hide between them.
_RESOLVED = 4.0
# What lies between an anchor and the nearest number, in units of the integrand there. It is 1 / a
# for a density like x ** (a - 1).
_BESIDE_ANCHOR = 50.0
# Steps along a lattice: every one at first, and then 2% apart.
_STEPS = np.unique(np.round(np.append(0, 1.02 ** np.arange(1200))))


class Cells(NamedTuple):
    """By cell and row: the ends of an interval or a point, its mass, and the error of that."""

    left: np.ndarray
    right: np.ndarray
    mass: np.ndarray
    error: np.ndarray

    def between(self, lows: np.ndarray, highs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mass and its error, by lower limit, upper limit and row."""
        above, below = self.left >= lows[:, None], self.right <= highs[:, None]
        mass, error = ((above * x).T.swapaxes(1, 2) @ below.T for x in (self.mass, self.error))
        return np.moveaxis(mass, 0, -1), np.moveaxis(error, 0, -1)


def density_of(logs: np.ndarray) -> np.ndarray:
    return np.exp(bounded(logs))


def bounded(logs: np.ndarray) -> np.ndarray:
    """NaN is what a formula gives outside its support, and +inf what it gives on overflow."""
    return np.where(logs < np.inf, np.minimum(logs, _LARGEST_LOG), -np.inf)


@cache
def _clenshaw_curtis(order: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on the unit interval."""
    nodes, degrees = -np.cos(np.pi * np.arange(order + 1) / order), np.arange(order + 1)
    moments = np.zeros(order + 1)
    moments[::2] = 1 / (1 - degrees[::2] ** 2)
    return (nodes + 1) / 2, np.linalg.solve(np.cos(np.outer(degrees, np.arccos(nodes))), moments)


def integrate(log_density: LogDensity, anchors: np.ndarray) -> Cells:
    """The mass between each row's successive anchors, by adaptive Clenshaw-Curtis quadrature.

    Each half of an interval is integrated in the logarithm of the distance from its anchor, so
    that a feature of any width is found there.
    """
    edges = np.sort(anchors, axis=0)
    count, rows = len(edges) - 1, np.arange(edges.shape[1])
    origin, sign = np.vstack([edges[:-1], edges[1:]]), np.repeat([1.0, -1.0], count)
    near = np.log(np.maximum(4 * EPS * np.abs(origin), TINY))
    far = np.maximum(np.log(np.tile(np.diff(edges, axis=0), (2, 1)) / 2), near)
    (nodes, fine), (_, coarse) = _clenshaw_curtis(16), _clenshaw_curtis(8)

    def panels(half: np.ndarray, start: np.ndarray, width: np.ndarray) -> np.ndarray:
        u = start + width * nodes[:, None, None]
        values = origin[half, rows] + sign[half] * np.exp(u)
        logs = bounded(log_density(values.reshape(-1, len(rows))).reshape(u.shape) + u)
        heights = np.exp(logs)
        mass = width * np.tensordot(fine, heights, 1)
        error = np.abs(mass - width * np.tensordot(coarse, heights[::2], 1))
        error = np.maximum(error, np.minimum(width, 1) * _hidden_peak(logs))
        beside = _BESIDE_ANCHOR * heights[0] * (start == near[half, rows]) * (width > 0)
        return np.stack([half, start, width, mass, error, beside])

    halves = np.broadcast_to(np.arange(2 * count)[:, None], origin.shape)
    cuts = np.stack([near, *(np.maximum(far - x, near) for x in (16, 4)), far])
    starts, widths = (x.reshape(-1, len(rows)) for x in (cuts[:-1], np.diff(cuts, axis=0)))
    found = panels(np.tile(halves, (3, 1)), starts, widths)

    def by_cell(values: np.ndarray) -> np.ndarray:
        cell = found[0].astype(int) % count * len(rows) + rows
        return np.bincount(cell.ravel(), values.ravel(), count * len(rows)).reshape(count, -1)

    for _ in range(_ROUNDS):
        half, start, width, mass, error, _ = found
        # A cell that diverges must not take all the work.
        totals = by_cell(mass)[half.astype(int) % count, rows]
        shares = error / np.maximum(totals, 1) ** 2
        if shares.max() < _PANEL_ERROR:
            break
        worst = np.argsort(-shares, axis=0)[:_PANELS_A_ROUND]
        half, start, width = found[:3, worst, rows]
        found[3:, worst, rows] = 0
        starts = np.vstack([start + width * i / 4 for i in range(4)])
        parts = panels(np.tile(half.astype(int), (4, 1)), starts, np.tile(width / 4, (4, 1)))
        found = np.concatenate([found, parts], axis=1)
    return Cells(edges[:-1], edges[1:], by_cell(found[3]), by_cell(found[4] + found[5]))


def _hidden_peak(logs: np.ndarray) -> np.ndarray:
    """The height, up to 1, that a concave peak could reach beside a panel's highest inner node."""
    top = logs.argmax(axis=0)[None]
    before, best, after = (
        np.take_along_axis(logs, np.clip(top + i, 0, len(logs) - 1), axis=0)[0] for i in (-1, 0, 1)
    )
    drop = best - np.minimum(before, after)
    hides = (top[0] % (len(logs) - 1) > 0) & (drop > _RESOLVED) & np.isfinite(drop)
    return np.where(hides, np.exp(np.minimum(best + drop, 0)), 0)


def sum_lattice(log_mass: LogDensity, origin: np.ndarray, step: float, marks: np.ndarray) -> Cells:
    """The masses at whole steps from each row's origin.

    Every point is taken near the origin, near zero and beside the marks. The trapezoid rule fills
    the gaps between the others.
    """
    offsets = np.concatenate([-_STEPS[:0:-1], _STEPS])[:, None]
    zero, marked = np.round(-origin / step), np.round((marks - origin) / step)
    marked = np.clip(marked, -_STEPS[-1], _STEPS[-1])
    steps = np.vstack([offsets + 0 * zero, offsets + zero, marked - 1, marked, marked + 1])
    steps = np.sort(steps, axis=0)
    heights = density_of(log_mass(origin + step * steps))
    gaps = np.diff(steps, axis=0, prepend=steps[:1] - 1, append=steps[-1:] + 1)
    skipped = np.maximum(gaps - 1, 0)
    mass = heights * ((gaps[:-1] > 0) + (skipped[:-1] + skipped[1:]) / 2)
    # Across a gap, the trapezoid differs from the geometric mean by about the rule's own error.
    roughness = np.diff(np.sqrt(heights), axis=0, append=np.sqrt(heights[-1:])) ** 2
    error = roughness * skipped[1:]
    # A limit that is on the lattice but for rounding includes its point.
    return Cells(origin + step * (steps + 1e-6), origin + step * (steps - 1e-6), mass, error)
