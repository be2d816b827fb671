"""Sums or integrates the greatest likelihood over the values that one more step could take.

Each value costs a fit, so there are few. They march out from the mode of the fitted density until
the integrand is negligible, and then fill the gaps in which cubic interpolation of its logarithm
is in doubt. A tail that outlasts the march is extrapolated, or found to diverge. The fitted density
is integrated on the same nodes. Its total is one, which checks the rule and cancels its error.
"""

from dataclasses import dataclass, fields

import numpy as np

from pymc_occam.core.sparse import ranks_within
from pymc_occam.core.structure import SampleSpace
from pymc_occam.errors import FitError
from pymc_occam.nml.sequential.prefixes import Prefixes

# Counts with no more values than this are all tried.
MOST_LISTED = 24
# The nodes' distances from the mode, in standard deviations.
_MARCH = np.append([1.1, 2.3, 3.6, 5.2, 8.0], 8 * 2.5 ** np.arange(1, 30))
# The march ends this far out: in a logarithm or a logit, and otherwise in standard deviations.
_FARTHEST_LOG, _FARTHEST = 14.0, 1e6
# On the whole line, interpolation is linear within so many standard deviations, and then in logs.
_LINEAR_WITHIN = 4.0
# A tail that falls by fewer nats than this for each unit of a logarithm diverges.
_LEAST_DECAY = 0.02
# So does one whose sum has passed this many nats, which rounding error alone keeps finite.
_LARGEST = 13.0
# Halvings of a gap; and doublings of the way to the mode, which pass any scale of a float's digits.
_MOST_ROUNDS, _MODE_STEPS = 16, 60
# How far from one the fitted density's total may be.
_MOST_LOST = 0.05
_GAUSS = np.array([-1.0, 0.0, 1.0])


@dataclass(frozen=True)
class _Nodes:
    """By node: its problem, its place, the fit there, and the two log-integrands in `x`."""

    owner: np.ndarray
    x: np.ndarray
    theta: np.ndarray
    logs: np.ndarray

    def __getitem__(self, i: np.ndarray | slice) -> "_Nodes":
        return _Nodes(*(getattr(self, part.name)[i] for part in fields(self)))

    @classmethod
    def sorted(cls, parts: list["_Nodes"]) -> "_Nodes":
        joined = cls(*(np.concatenate([getattr(x, f.name) for x in parts]) for f in fields(cls)))
        return joined[np.lexsort((joined.x, joined.owner))]


def log_normalisers(prefixes: Prefixes, space: SampleSpace, tolerance: float) -> np.ndarray:
    """For each problem, over its next step's part of the `space`; +inf if that diverges."""
    top, theta = prefixes.first
    totals, errors = np.zeros((len(top), 2)), np.zeros((len(top), 3))
    finite = top < np.inf
    listed = space.discrete & (space.upper - space.lower < MOST_LISTED)
    sizes = np.where(listed & finite, space.upper - space.lower + 1, 0).astype(int)
    owner = np.repeat(np.arange(len(top)), sizes)
    rows, columns = np.nonzero(~np.isnan(space.atoms) & (finite & ~listed)[:, None])
    y = np.append(space.lower[owner] + ranks_within(owner), space.atoms[rows, columns])
    if (owner := np.append(owner, rows)).size:
        guesses = [theta[owner], np.tile(prefixes.steps.theta, (len(owner), 1))]
        np.add.at(totals, owner, np.exp(_evaluate(prefixes, owner, y, guesses)[1]))
    if (i := np.flatnonzero(finite & ~listed)).size:
        totals[i], errors[i] = _Integral(prefixes, i, space[i], tolerance).run(totals[i])
    best, fitted = totals.T
    lost = (best < 2 * fitted) & ~(np.abs(fitted - 1) < _MOST_LOST + 3 * errors[:, 1])
    if (lost := finite & (lost | ~(best > 1 - _MOST_LOST - 3 * errors[:, 0]))).any():
        raise FitError(
            f"The density of one observation adds up to {fitted[lost][0]:.3g} where it was looked "
            "for, and not to one, so sequential NML cannot be normalised. Write it with one of "
            'PyMC\'s standard families, or use another penalty, such as "aic".'
        )
    logs = np.log(np.maximum(np.where(errors[:, 2] < errors[:, 0], best - fitted + 1, best), 1))
    return np.where(finite & (logs < _LARGEST), logs, np.inf)


def _evaluate(
    prefixes: Prefixes, i: np.ndarray, y: np.ndarray, guesses: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The fits with these values; and the logs of the refitted and of the fitted density."""
    top, theta = prefixes.fit(i, y, guesses)
    fitted = prefixes.density(i, y)
    return theta, np.column_stack([np.fmax(top - prefixes.first[0][i], fitted), fitted])


class _Integral:
    """Works in w, which is the value or its logarithm or logit; and interpolates in x.

    On the whole line x is an inverse sinh of w, and otherwise it is w. So a tail that falls as a
    power of the value is straight in x. A count's least and greatest values are atoms.
    """

    def __init__(
        self, prefixes: Prefixes, members: np.ndarray, space: SampleSpace, tolerance: float
    ) -> None:
        self.prefixes, self.members, self.space = prefixes, members, space
        self.everyone, self.tolerance = np.arange(len(members)), tolerance
        self.below = np.isfinite(space.lower)
        self.above = np.isfinite(space.upper) & ~space.discrete
        self.on_line = ~self.below & ~self.above
        self.least = 1 / (1 + prefixes.counts[members])
        self.depth = 2 - np.log(tolerance * self.least)
        self.centre, self.scale = self._mode()

    def run(self, atoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Both totals, with those of the atoms; and their errors, as `_gaps` gives them."""
        nodes, tails = self._march()
        totals, final = atoms + tails, np.zeros((len(atoms), 3))
        known, nodes = totals.copy(), nodes[np.isfinite(tails[:, 0])[nodes.owner]]
        for turn in range(_MOST_ROUNDS):
            if not len(nodes.x):
                break
            gaps, masses, errors = self._gaps(nodes)
            owner, active = nodes.owner[gaps], np.unique(nodes.owner)
            sums, doubts = known.copy(), np.zeros((len(known), 3))
            np.add.at(sums, owner, masses)
            np.add.at(doubts, owner, errors)
            points = self.space.discrete[nodes.owner]
            np.add.at(sums, nodes.owner[points], np.exp(nodes.logs - nodes.x[:, None])[points])
            totals[active], final[active] = sums[active], doubts[active]
            size = np.maximum(sums[:, 0], 1)
            allowed = self.tolerance * size * (np.log(size) + self.least)
            error = np.where((doubts[:, 0] < doubts[:, 2])[owner], errors[:, 0], errors[:, 2])
            going = (doubts[:, ::2].min(axis=1) > allowed) & (np.log(size) < _LARGEST)
            cut = gaps[
                going[owner] & (error > (allowed / np.bincount(owner, None, len(size)))[owner])
            ]
            if not cut.size or turn == _MOST_ROUNDS - 1:
                break
            left, right = nodes[cut], nodes[cut + 1]
            w = self._from_x(left.owner, (left.x + right.x) / 2)
            w = self._between(left.owner, w, left.x, right.x)
            guesses = [(left.theta + right.theta) / 2, left.theta, right.theta]
            nodes = _Nodes.sorted([nodes[going[nodes.owner]], self._at(left.owner, w, guesses)])
        return totals, final

    def _value(self, i: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The value at w, and the log of its slope."""
        lower, upper = self.space.lower[i], self.space.upper[i]
        both, kinds = self.below[i] & self.above[i], [self.below[i], self.above[i]]
        y = np.select(kinds, [lower + np.exp(w), upper - np.exp(-w)], w)
        slope = np.select(kinds, [w, -w], 0.0)
        if both.any():
            y = np.where(both, lower + (upper - lower) / (1 + np.exp(-w)), y)
            slope = np.where(both, np.log(upper - lower) + w - 2 * np.logaddexp(0, w), slope)
        return np.where(self.space.discrete[i], np.round(y), y), slope

    def _rounded(self, i: np.ndarray, w: np.ndarray) -> np.ndarray:
        most = self.space.upper[i] - self.space.lower[i] - 1
        return np.where(self.space.discrete[i], np.log(np.clip(np.round(np.exp(w)), 1, most)), w)

    def _between(
        self, i: np.ndarray, w: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> np.ndarray:
        """For a count, the nearest one that is strictly between two others."""
        inside = np.clip(w, np.log(np.exp(low) + 1), np.log(np.exp(high) - 1))
        return self._rounded(i, np.where(self.space.discrete[i], inside, w))

    def _from_x(self, i: np.ndarray, x: np.ndarray) -> np.ndarray:
        reach = _LINEAR_WITHIN * self.scale[i]
        return np.where(self.on_line[i], self.centre[i] + reach * np.sinh(x), x)

    def _at(self, i: np.ndarray, w: np.ndarray, guesses: list[np.ndarray]) -> _Nodes:
        y, slope = self._value(i, w)
        theta, logs = _evaluate(self.prefixes, self.members[i], y, guesses)
        reach = _LINEAR_WITHIN * self.scale[i]
        x = np.where(self.on_line[i], np.arcsinh((w - self.centre[i]) / reach), w)
        slope += np.where(self.on_line[i], np.log(reach * np.cosh(x)), 0.0)
        return _Nodes(i, x, theta, logs + slope[:, None])

    def _mode(self) -> tuple[np.ndarray, np.ndarray]:
        """The fitted density's mode and standard deviation in w, from three points at a time."""
        steps, space = self.prefixes.steps, self.space
        y = steps.values[self.prefixes.next[self.members]]
        up, down = np.log(y - space.lower), np.log(space.upper - y)
        start = np.where(
            self.on_line, y, np.where(self.below, up, 0) - np.where(self.above, down, 0)
        )
        start = self._rounded(self.everyone, np.where(np.isfinite(start), start, 0.0))
        room = np.where(self.on_line, np.inf, 1.5 * _FARTHEST_LOG)
        centre, i = start.copy(), self.everyone
        scale = np.where(self.on_line, np.std(steps.values) or 1.0, 0.5)
        for _ in range(_MODE_STEPS):
            finest = np.where(space.discrete[i], np.log1p(np.exp(-centre[i])), 0.0)
            scale[i] = np.maximum(scale[i], finest)
            points = self._rounded(i, centre[i] + _GAUSS[:, None] * scale[i])
            y, slope = self._value(i, points)
            logs = (
                self.prefixes.density(np.tile(self.members[i], 3), y.ravel()).reshape(3, -1) + slope
            )
            fall = logs[1] - np.fmax(logs[0], logs[2])
            bend = 2 * logs[1] - logs[0] - logs[2]
            # Beside the edge of the support, only the other side tells the scale.
            bend = np.nan_to_num(np.where(bend == np.inf, fall, bend), nan=1.0, posinf=1e4)
            moved = points[np.where(logs[2] > logs[0], 2, 0), np.arange(len(i))]
            moved = np.clip(moved, start[i] - room[i], start[i] + room[i])
            climbing = (fall < -0.3) & (moved != centre[i]) | (fall < 0) & (bend < 0.25)
            # A narrow density may underflow at all three points, which then only move apart.
            hidden = logs.max(axis=0) == -np.inf
            factor = np.where(
                climbing | hidden, 2.0, np.clip(np.maximum(bend, 1e-9) ** -0.5, 0.1, 4)
            )
            centre[i] = np.where(climbing, moved, centre[i])
            scale[i] = np.minimum(scale[i] * factor, room[i] / 8)
            settled = ~climbing & ((np.abs(np.log(factor)) < 0.4) | (scale[i] <= finest))
            if not (i := i[~settled & (climbing | (scale[i] < room[i] / 8))]).size:
                break
        return self._rounded(self.everyone, centre), scale

    def _march(self) -> tuple[_Nodes, np.ndarray]:
        """The nodes, and the mass of the tails beyond them."""
        count, discrete = len(self.members), self.space.discrete
        estimate = self.prefixes.steps.theta
        guesses = [self.prefixes.first[1][self.members], np.tile(estimate, (count, 1))]
        middle = self._at(self.everyone, self.centre, guesses)
        parts, peak, tails = [middle], middle.logs[:, 0].copy(), np.zeros((count, 2))
        i, side = np.tile(self.everyone, 2), np.repeat([-1.0, 1.0], count)
        # For each ray, its last three places and heights, and the fit at the last and its rate.
        w, logs = np.tile(self.centre[i], (3, 1)), np.tile(middle.logs[i, 0], (3, 1))
        theta, rate = middle.theta[i], np.zeros((len(i), len(estimate)))
        farthest = np.where(self.on_line, _FARTHEST * self.scale, _FARTHEST_LOG)
        for turn, distance in enumerate(_MARCH):
            reach = np.minimum(distance * self.scale[i], farthest[i])
            ahead = self.centre[i] + side * reach
            beside = np.log(np.maximum(np.exp(w[2]) + side, 1))
            ahead = np.where(discrete[i], side * np.maximum(side * ahead, side * beside), ahead)
            ahead = self._rounded(i, ahead)
            keep = ahead != w[2]
            i, side, reach, ahead, theta, rate = (
                x[keep] for x in (i, side, reach, ahead, theta, rate)
            )
            if not i.size:
                break
            w, logs = np.vstack([w[1:, keep], ahead]), logs[:, keep]
            step = (w[2] - w[1])[:, None]
            guesses = [theta, theta + rate * step] if turn else [theta]
            parts.append(found := self._at(i, ahead, guesses))
            theta, rate = found.theta, (found.theta - theta) / step
            logs = np.vstack([logs[1:], found.logs[:, 0]])
            np.maximum.at(peak, i, logs[2])
            spent = (logs[2] < peak[i] - self.depth[i]) & ~(logs[2] > logs[1]) | (peak[i] == np.inf)
            ended = ~spent & (reach == farthest[i]) & ~(discrete[i] & (side < 0))
            np.add.at(tails[:, 0], i[ended], self._tail(i[ended], w[:, ended], logs[:, ended]))
            keep = ~spent & (reach < farthest[i])
            i, side, theta, rate = (x[keep] for x in (i, side, theta, rate))
            w, logs = w[:, keep], logs[:, keep]
        tails[peak == np.inf, 0] = np.inf
        return _Nodes.sorted(parts), tails

    def _tail(self, i: np.ndarray, w: np.ndarray, logs: np.ndarray) -> np.ndarray:
        """Extrapolate as an exponential in w or as a power of it, whichever fits better."""
        away, line = np.abs(w - self.centre[i]), self.on_line[i]
        logs_of_power = logs + np.where(line, 0.0, np.log(away))
        exponential = -np.diff(logs, axis=0) / np.diff(away, axis=0)
        power = -np.diff(logs_of_power, axis=0) / np.diff(np.log(away), axis=0)
        drift = np.abs(np.diff([exponential, power], axis=1)[:, 0]) * [away[2], np.ones(len(i))]
        is_power = line | (drift[1] < drift[0])
        decay = np.where(is_power, power[1], exponential[1])
        height = np.exp(np.where(is_power, logs_of_power[2], logs[2]))
        return np.where(decay > _LEAST_DECAY, height / decay, np.inf)

    def _gaps(self, nodes: _Nodes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The left node of each gap; its two masses; and their errors and that of their difference.

        An error is the most by which the parabolas through nodes in and beside the gap disagree.
        """
        owner, x = nodes.owner, nodes.x[:, None]
        peaks = np.full((len(self.members), 2), -np.inf)
        np.maximum.at(peaks, owner, nodes.logs)
        logs = np.fmax(nodes.logs, np.fmax(peaks - 3 * self.depth[:, None], -700)[owner])
        inner = (owner[1:] == owner[:-1])[:, None]
        slopes = np.where(inner, np.diff(logs, axis=0) / np.diff(x, axis=0), np.nan)
        bends = np.diff(slopes, axis=0) / (x[2:] - x[:-2])
        bends, ends = np.pad(bends, [(2, 2), (0, 0)], constant_values=np.nan), np.pad(x[:, 0], 1)
        g = np.flatnonzero(inner)
        near = np.array([bends[g + i] for i in range(4)])
        both = ~np.isnan(near[1, :, 0] + near[2, :, 0])
        left, right = np.nan_to_num(np.where(np.isnan(near[1:3]), near[2:0:-1], near[1:3]))

        points, weights = self._rule(owner[g], x[g, 0], x[g + 1, 0])
        share = np.where(both, (points - ends[g]) / (ends[g + 3] - ends[g]), 0.5)[:, :, None]
        offset, width = points[:, :, None] - x[g], x[g + 1] - x[g]
        arch = np.minimum(offset * (offset - width) * (left + share * (right - left)), 3)
        masses = np.sum(weights[:, :, None] * np.exp(logs[g] + slopes[g] * offset + arch), axis=0)

        changes = np.nan_to_num(np.diff(near, axis=0))
        changes[1, ~both] = left[~both]
        changes[[0, 2]] *= np.where(both, 0.5, 0.0)[:, None]
        # Three points are also too few for a steep or a sharply curved integrand.
        steep = (slopes[g] * width / 10) ** 6 + np.abs(left * width**2 / 12) ** 3
        doubts = np.vstack([changes * width**2 / 12, steep[None]])
        bound = weights.sum(axis=0)[:, None] * np.exp(np.maximum(logs[g], logs[g + 1]))
        errors = np.where(np.abs(doubts) < 1, doubts * masses, np.maximum(masses, bound))
        errors = np.dstack([errors, errors[:, :, 0] - errors[:, :, 1]])
        return g, masses, np.abs(errors).max(axis=0)

    def _rule(
        self, i: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Gauss's three points and weights in x; for counts, on the lattice inside the gap."""
        discrete, a, b = self.space.discrete[i], np.round(np.exp(low)), np.round(np.exp(high))
        low, high = np.where(discrete, np.log([a + 0.5, b - 0.5]), [low, high])
        points = (low + high) / 2 + _GAUSS[:, None] * np.sqrt(0.15) * (high - low)
        weights = np.array([[5], [8], [5]]) / 18 * (high - low)
        if (short := discrete & (b <= 2 * a + 2)).any():
            count = (b - a - 1)[short]
            squared = np.maximum(3 * count**2 - 7, 5) / 20
            outer = (count**2 - 1) / 24 / squared
            y = (a + b)[short] / 2 + _GAUSS[:, None] * np.sqrt(squared)
            points[:, short] = np.log(y)
            weights[:, short] = count * np.array([outer, 1 - 2 * outer, outer]) / y
        return points, weights
