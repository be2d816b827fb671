"""The search of a batch of refits, which goes on for as long as it finds higher maxima."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from pymc_occam.core.differentiable import DataSets
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.numerics import IN_MEMORY, chunks
from pymc_occam.core.observed import Data
from pymc_occam.errors import FitError
from pymc_occam.optimize import starts
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.maximise import Maxima, maximise
from pymc_occam.optimize.multistart import MISSED, Multistart, Starts
from pymc_occam.optimize.optimum import Optimum
from pymc_occam.optimize.rounding import NOISE_MARGIN, rounding_error
from pymc_occam.optimize.scans import Scanner
from pymc_occam.optimize.singularities import SpikeTest

# For an ascent that need only show which maximum it leads to.
ROUGH = AscentSettings(tolerance=1e-4, passes=40)
# The search is settled when a round raises no more than this share of the refits. It gives
# up after so many rounds.
_SETTLED, _MOST_ROUNDS = 0.005, 12
# The members of a pilot, which are fewer if together they have more than so many elements.
_PILOT_SETS, _PILOT_WORK = (4, 24), 10_000
# If 2% of the refits had missed, a sample of this size would show one 19 times in 20.
_SAMPLE = 150
# A second maximum that is within so many nats of the first may lead on other data.
_CLOSE = 10.0
# In a round, a member takes so many starts from each pool of maxima, and has at most so many.
_BORROWED, _MOST_STARTS = 2, 14
# A small batch is repeated in a round, up to so many members and so many times.
_FULL_ROUND, _MOST_REPEATS = 60, 6


class RefitSearch(Multistart):
    """A search under other weights or data than those of a fit."""

    problem: Likelihood

    def __init__(
        self,
        optimum: Optimum,
        weights: np.ndarray,
        data: Data | None,
        settings: AscentSettings,
        passes: int,
        spikes: SpikeTest,
    ) -> None:
        super().__init__(optimum.likelihood, weights, data, settings, passes, spikes)
        self.optimum, self.rng = optimum, np.random.default_rng(2)
        self.sets = DataSets(np.broadcast_to(weights, (len(self.everyone), weights.shape[1])), data)
        self.unscanned = np.ones(len(self.everyone), dtype=bool)
        self.missed = np.empty((0, self.problem.space.size))

    def at(self, point: np.ndarray, among: np.ndarray | slice = slice(None)) -> Starts:
        """One point as a start for the members that a mask picks; by default for all."""
        members = self.everyone[among]
        return Starts(np.tile(point, (len(members), 1)), members)

    def scan(self, members: np.ndarray) -> None:
        """Climb from the peaks of some members' own profiles, unless that has been done."""
        likelihood, space = self.problem, self.problem.space
        members = members[self.unscanned[members]]
        self.unscanned[members] = False
        lines = [*space.breakpoints.values(), *(x.values for x in space.locations.values())]
        each = max(map(len, lines), default=0) * likelihood.width
        for part in chunks(len(members), each, IN_MEMORY):
            scanner = Scanner(likelihood, self.sets[members[part]])
            peaks = [scanner.breakpoints(self.optimum.theta, i) for i in space.breakpoints]
            found = Starts.joined([scanner.grids(space.start, space.locations), *peaks])
            self.climb(Starts(found.theta, members[part][found.members]))

    def is_rugged(self) -> bool:
        """Whether a round of starts raises any of a sample of the members.

        A second maximum is far more often lower than higher, so a few members go first, and the
        rest of the sample follows only if one of them has a second near its best.
        """
        count = np.clip(_PILOT_WORK // self.problem.work, *_PILOT_SETS)
        if self.explore(self.everyone[:count]).any():
            return True
        rest = self.everyone[count:_SAMPLE] if len(self.everyone) > count else self.everyone
        return self.has_close_maxima and bool(self.explore(rest, self._repeats).any())

    def settle(self) -> None:
        """Give every member further rounds, until one raises next to none of them."""
        for _ in range(_MOST_ROUNDS):
            share = self.explore(self.everyone, self._repeats).mean()
            if share <= _SETTLED:
                return
        space = self.problem.space
        raise FitError(
            f"The likelihood has so many maxima that the last of {_MOST_ROUNDS} rounds of starts "
            f"still found higher ones for {share:.1%} of the refits. Keep "
            f"{space.describe(space.continuous)} to plausible ranges with bounded priors, or use "
            "fewer parameters. In a mixture, share one scale between the components."
        )

    def explore(self, members: np.ndarray, repeats: int = 1) -> np.ndarray:
        """Climb from a round of starts, or several, for some members. Masks those it raises."""
        before = self.top
        self.scan(members)
        old = len(self.heights)
        space, turns = self.problem.space, np.tile(members, repeats)
        each = _MOST_STARTS * max(self.problem.width, self.weights.shape[1], space.size**2)
        for part in chunks(len(turns), each, IN_MEMORY) if space.continuous.any() else ():
            found = self._starts(turns[part])
            self.climb(Starts(found.theta, turns[part][found.members]), ROUGH)
        # A rough ascent that leads may prove to be on a spike, and so pass the lead to another.
        rough = np.arange(len(self.heights)) >= old
        while (leading := self.leaders[rough[self.leaders] & np.isfinite(self.top)]).size:
            self.extend(leading, self.settings)
            rough[leading] = False
        raised = (self.top > before + MISSED) & (self.gains[self.leaders] < MISSED)
        self.missed = np.vstack([self.missed, self.ends.theta[self.leaders[raised]]])
        return raised[members]

    @property
    def has_close_maxima(self) -> bool:
        """Whether some member has a second maximum that could lead in another."""
        top = self.top
        lower = self.ends.converged & (self.heights < top[self.members] - MISSED)
        second = self._greatest(np.where(lower, self.heights, -np.inf))
        gaps = top[second > -np.inf] - second[second > -np.inf]
        # Gaps that vary by half their size may close, however wide they are.
        return bool(gaps.size and gaps.min() < max(_CLOSE, np.median(gaps) / 2))

    @property
    def _repeats(self) -> int:
        """Few members have few maxima to lend one another, so each needs more starts."""
        turns = min(_FULL_ROUND, _PILOT_WORK // self.problem.work)
        return int(np.clip(turns // len(self.everyone), 1, _MOST_REPEATS))

    def _starts(self, members: np.ndarray) -> Starts:
        """Starts of every kind; and others' maxima, above all the ones that were missed."""
        sets, leaders = self.sets[members], self.ends.theta[self.leaders]
        best = replace(self._fitted, theta=leaders[members])
        found = [starts.of_every_kind(self.problem, sets, best, self.rng)]
        for pool in filter(len, (leaders, self.missed)):
            points = self.rng.choice(pool, (len(members), _BORROWED * starts.SCREENING))
            found.append(starts.screened(self.problem, sets, points, _BORROWED))
        return Starts.joined(found)

    @cached_property
    def _fitted(self) -> Maxima:
        """The fit, with its curvature in all the continuous coordinates."""
        theta = self.optimum.theta[None]
        return maximise(self.problem, theta, self.problem.counts(), settings=ROUGH)

    def _heights(self, found: Maxima, members: np.ndarray) -> np.ndarray:
        heights, top = super()._heights(found, members), self.top[members]
        # An ascent that beats the others may have done so by climbing rounding error.
        if (ahead := (heights > top + MISSED) & (top > -np.inf)).any():
            sets, smooth = self.sets[members[ahead]], self.problem.hints.smooth
            noise = rounding_error(self.problem, found.theta[ahead], smooth, sets)
            heights[ahead] -= NOISE_MARGIN * noise
        return heights
