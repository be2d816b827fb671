"""Multi-start maximisation, for a batch of problems that differ in their weights or data.

Fits, refits and NML all search with this, and differ in their generators of starts.

References
----------
The stopping rule is Snyman and Fatti's (1987), as the manual of CRNT4SBML states it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import gammaln

from pymc_occam.core.differentiable import select, select_data
from pymc_occam.core.likelihood import Problem
from pymc_occam.core.observed import Data
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.maximise import Maxima, maximise

# In nats: ends this close tie for the lead; and they are one maximum, or one ridge to infinity.
TIE, _SAME_MAXIMUM = 1e-6, 1e-4
# A search had missed a maximum that is higher by this many nats.
MISSED = 0.01
# The level that the rule's users customarily ask: three starts that agree, or five among many.
CONFIDENCE = 0.95
# A search for one problem ends, unconfirmed, after so many rounds.
MOST_ROUNDS = 8


@dataclass(frozen=True, eq=False)
class Starts:
    """Points from which to climb.

    Attributes
    ----------
    members
        The problem that each point is for; by default the first.
    independent
        The points owe nothing to the maxima found so far. Only such starts are evidence that no
        higher maximum exists.
    """

    theta: np.ndarray
    members: np.ndarray | int = 0
    independent: np.ndarray | bool = False

    @classmethod
    def joined(cls, parts: Sequence["Starts"]) -> "Starts":
        return cls(
            np.vstack([part.theta for part in parts]),
            np.concatenate([np.full(len(part.theta), part.members) for part in parts]),
            np.concatenate([np.full(len(part.theta), part.independent) for part in parts]),
        )


# From the members that the stopping rule has not yet let go, to more starts for them.
type StartGenerator = Callable[[np.ndarray], Starts]


def probability_global(starts: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """A lower bound on the probability that a maximum reached by `hits` of `starts` is global.

    It assumes that the global maximum draws independent starts at least as often as any other.
    """
    n, r = starts, hits
    missed = gammaln(n + 2) + gammaln(2 * n - r + 1) - gammaln(2 * n + 2) - gammaln(n - r + 1)
    return np.where(r > 0, -np.expm1(missed), 0.0)


class Multistart:
    """The ends of all ascents so far, for a member to each row of `weights` and `data`.

    Parameters
    ----------
    passes
        The most for one ascent, which is resumed if those of `settings` were not enough.
    irregular
        Masks the ends that are no maximum however high they are, given their data.

    Attributes
    ----------
    members, independent
        By end, those of its start.
    heights
        By end, its value; -inf if it is irregular.
    gains
        By end, what its last resumption gained: zero if it converged, infinite if it had none.
    tops
        By member, the greatest height after each round of `run`.
    """

    ends: Maxima
    # A matrix for every end of a large batch would fill the memory.
    keeps_basis = False

    def __init__(
        self,
        problem: Problem,
        weights: np.ndarray,
        data: Data | None,
        settings: AscentSettings,
        passes: int,
        irregular: Callable[[Maxima, Data | None], np.ndarray] | None = None,
    ) -> None:
        self.problem, self.weights, self.data = problem, weights, data
        self.settings, self.passes, self.irregular = settings, passes, irregular
        self.everyone = np.arange(max(len(weights), len(data[0]) if data else 0))
        self.tie = max(TIE, settings.tolerance)
        self.members, self.independent = np.zeros(0, dtype=int), np.zeros(0, dtype=bool)
        self.heights, self.gains = np.zeros(0), np.zeros(0)
        self.tops: list[np.ndarray] = []

    def run(
        self,
        generators: Sequence[StartGenerator],
        confidence: float,
        rounds: int,
        patience: int | None = None,
    ) -> None:
        """Climb from every generator's starts, in rounds, until each member is confirmed.

        With a `confidence` of zero, which suits a unimodal problem, any finite maximum will do.
        A member is left unconfirmed after `rounds`, or after `patience` rounds in a row that
        found nothing higher than a maximum that has been reached repeatedly.
        """
        tops = [self.top]
        for _ in range(rounds):
            going = self.confidence < confidence
            if patience and len(tops) > patience:
                repeated = self._tally(self.at_top) > 2
                going &= ~repeated | (tops[-1] > tops[-1 - patience] + _SAME_MAXIMUM)
            pending = np.flatnonzero(going | (tops[-1] == -np.inf))
            if not pending.size:
                return
            self.climb(Starts.joined([generate(pending) for generate in generators]))
            tops.append(self.top)
            self.tops.append(tops[-1])

    def climb(
        self,
        starts: Starts,
        settings: AscentSettings | None = None,
        basis: np.ndarray | None = None,
        free: np.ndarray | None = None,
    ) -> None:
        """Climb from some starts and keep the ends. The other arguments are `maximise`'s."""
        if not len(starts.theta):
            return
        starts, settings, old = Starts.joined([starts]), settings or self.settings, len(self.gains)
        members = np.asarray(starts.members)
        found, heights = self._ascend(starts.theta, members, settings, basis, free)
        self.ends = self.ends + found if old else found
        self.members = np.append(self.members, members)
        self.independent = np.append(self.independent, starts.independent)
        self.heights = np.append(self.heights, heights)
        self.gains = np.append(self.gains, np.where(found.converged, 0.0, np.inf))
        self.resume(np.arange(old, len(self.gains)), settings, self.passes)

    def resume(self, i: np.ndarray, settings: AscentSettings, passes: int) -> None:
        """Resume the unfinished among the ends `i`, while at their pace the next try would lead.

        Each try has twice the passes of the last, which had those of `settings`, up to `passes`.
        """
        left, i = passes, i[self.gains[i] > 0]
        if i.size:
            # An ascent that is a nat below every maximum found is lost on a plateau.
            lowest = -self._greatest(np.where(self.ends.converged, -self.heights, -np.inf))
            i = i[
                ~(self.heights[i] + 1 < np.where(lowest < np.inf, lowest, -np.inf)[self.members[i]])
            ]
        while (left := left - settings.passes) > 0:
            i = i[np.isfinite(self.heights[i]) & (self.gains[i] > 0)]
            i = i[self.heights[i] + 2 * self.gains[i] > self.top[self.members[i]] + self.tie]
            if not i.size:
                return
            settings = replace(settings, passes=min(2 * settings.passes, left))
            self.extend(i, settings)

    def extend(self, i: np.ndarray, settings: AscentSettings) -> None:
        """Climb on from the ends `i`."""
        if i.size:
            found, self.heights[i] = self._ascend(self.ends.theta[i], self.members[i], settings)
            gains = np.fmax(found.value - self.ends.value[i], np.finfo(float).tiny)
            self.ends[i], self.gains[i] = found, np.where(found.converged, 0.0, gains)

    @property
    def top(self) -> np.ndarray:
        """By member, the greatest height."""
        return self._greatest(self.heights)

    @property
    def leaders(self) -> np.ndarray:
        """By member, the index of its best end: among equals, the first that converged."""
        merit = self.heights + self.tie * self.ends.converged
        best = np.flatnonzero(merit >= self._greatest(merit)[self.members] - 1e-3 * self.tie)
        return best[np.unique(self.members[best], return_index=True)[1]]

    @property
    def at_top(self) -> np.ndarray:
        """Mask of the ends that reached their member's greatest height."""
        return self.heights > self.top[self.members] - max(_SAME_MAXIMUM, self.tie)

    @property
    def confidence(self) -> np.ndarray:
        """By member, `probability_global`. An ascent that reached no maximum is not counted."""
        hit = self.independent & self.at_top
        counted = hit | (self.independent & np.isfinite(self.heights) & (self.gains == 0))
        return probability_global(self._tally(counted), self._tally(hit))

    def found_once(self, among: np.ndarray) -> np.ndarray:
        """For each of the masked ascents that reached a maximum, whether no other of them did.

        The search must be for a single problem.
        """
        heights = np.sort(self.heights[among & np.isfinite(self.heights) & (self.gains == 0)])
        apart = np.diff(heights, prepend=-np.inf, append=np.inf) > max(_SAME_MAXIMUM, self.tie)
        return apart[:-1] & apart[1:]

    def _ascend(
        self,
        theta: np.ndarray,
        members: np.ndarray,
        settings: AscentSettings,
        basis: np.ndarray | None = None,
        free: np.ndarray | None = None,
    ) -> tuple[Maxima, np.ndarray]:
        weights, data = select(self.weights, members), select_data(self.data, members)
        found = maximise(
            self.problem, theta, weights, data=data, basis=basis, free=free, settings=settings
        )
        if not self.keeps_basis:
            found = replace(found, basis=np.empty((len(theta), 0, 0)))
        return found, self._heights(found, members)

    def _heights(self, found: Maxima, members: np.ndarray) -> np.ndarray:
        heights = np.fmax(found.value, -np.inf)
        if self.irregular:
            heights[self.irregular(found, select_data(self.data, members))] = -np.inf
        return heights

    def _tally(self, ends: np.ndarray) -> np.ndarray:
        return np.bincount(self.members[ends], minlength=len(self.everyone))

    def _greatest(self, values: np.ndarray) -> np.ndarray:
        greatest = np.full(len(self.everyone), -np.inf)
        np.maximum.at(greatest, self.members, values)
        return greatest
