"""Refits of a fitted model under other weights or other data."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_occam.core.differentiable import DataSets
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.numerics import IN_MEMORY, chunk_size, chunks
from pymc_occam.core.observed import Data
from pymc_occam.notes import FitNote
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.frequencies import coordinates
from pymc_occam.optimize.maximise import maximise
from pymc_occam.optimize.multistart import CONFIDENCE, Multistart, Starts
from pymc_occam.optimize.optimum import Optimum
from pymc_occam.optimize.polish import reached_limit
from pymc_occam.optimize.rounding import NOISE_MARGIN, rounding_error
from pymc_occam.optimize.scans import Scanner
from pymc_occam.optimize.singularities import SpikeTest
from pymc_occam.optimize.starts import from_choices, scatter, with_values
from pymc_occam.optimize.status import Status

# Within about a thousandth of a standard error of the maximum.
_CAREFUL = AscentSettings(tolerance=1e-6)
# Draws from the priors in the search for the fit's other maxima, which are fewer on large data.
_MOST_DRAWS, _DRAWN_ELEMENTS = 16, 30_000
# Refits in one block. Its size depends on the model alone, and so do the results.
_MOST_MEMBERS = 1000
# An unfinished ascent this far out is on its way to infinity.
_FAR = 1e6
# For each pilot, the most draws of weights, and the most elements for one pass of all its ascents.
_PILOTS = ((24, 40_000), *[(256, 100_000)] * 3)
# Its starts under each draw. One comes from the weights raised to the second number.
_OWN_STARTS, _SHARPNESS = 4, 4
# Refits have missed a maximum that is higher by this many nats. So many are added at once, as they
# may be the same; and so many in all.
_MISSED, _AT_ONCE, _MOST_HIDDEN = 0.01, 2, 24
# Its weights have so many times the bootstrap's variance, so that rare maxima show in few draws.
_DISPERSION = 3.0
# On data from the fit itself, a refit gains more than k and so many nats once in a hundred times.
_USUAL_GAIN = 3.0
# For a data set that needs a search of its own: the draws in a round, and the most rounds.
_FRESH_DRAWS, _FRESH_ROUNDS = 4, 3
# If a fit had no rival, so many such data sets go first; the rest only if a second maximum shows.
_PILOT_SETS = 24
_ROUGH = AscentSettings(tolerance=1e-4, passes=40)


class Refits(NamedTuple):
    """A point for each member of a batch, its weighted sum of terms, and whether it is the top."""

    theta: np.ndarray
    value: np.ndarray
    converged: np.ndarray


@dataclass(frozen=True)
class Refitter:
    """Refits a model from its optimum, and from anywhere else that a maximum may then lie.

    Attributes
    ----------
    fresh
        Further starts, all of which are tried.
    rivals
        Other maxima of the fit, which are tried where they are within reach of the best.
    rugged
        Weights have been seen to create maxima, so each refit makes a search of its own too.
    """

    optimum: Optimum
    fresh: np.ndarray
    rivals: np.ndarray
    settings: AscentSettings = _CAREFUL
    rugged: bool = False

    @classmethod
    def of(cls, optimum: Optimum, *, new_data: bool = False) -> "Refitter":
        likelihood = optimum.likelihood
        space = likelihood.space
        nowhere = np.empty((0, space.size))
        if by_counting(likelihood) or not space.size:
            return cls(optimum, nowhere, nowhere)
        # On a bound or a plateau there is no slope to lead back inside.
        fresh = space.start[None] if optimum.status == Status.BOUNDARY else nowhere
        single = _has_one_maximum(likelihood)
        simple = single and not space.choices
        refitter = cls(optimum, fresh, nowhere if simple else _other_maxima(optimum))
        return refitter if single or new_data else refitter._with_hidden_maxima()

    def _with_hidden_maxima(self) -> "Refitter":
        """Add the maxima that only some weights create, until a pilot's searches find no more.

        The first pilot is small, and is the last if its ascents under each draw all agree.
        """
        likelihood, rng, refitter = self.optimum.likelihood, np.random.default_rng(1), self
        for pilot, (most, work) in enumerate(_PILOTS):
            draws = min(work // (likelihood.work * _OWN_STARTS), most)
            if not draws or likelihood.hints.noise:
                break
            search = _pilot(self.optimum, draws, rng)
            best, before = search.leaders, len(refitter.rivals)
            # An ascent may have passed the others by climbing rounding error.
            noise = rounding_error(likelihood, search.ends.theta[best], likelihood.hints.smooth)
            missed = np.flatnonzero(search.ends.converged[best] & (NOISE_MARGIN * noise < _MISSED))
            while missed.size and len(refitter.rivals) - len(self.rivals) < _MOST_HIDDEN:
                missed = missed[
                    search.top[missed] > refitter(search.weights[missed]).value + _MISSED
                ]
                found, missed = search.ends.theta[best[missed[:_AT_ONCE]]], missed[_AT_ONCE:]
                refitter = replace(refitter, rivals=np.vstack([refitter.rivals, found]))
            if len(refitter.rivals) == before and (pilot or not _below_top(search).any()):
                break
        return replace(refitter, rugged=len(refitter.rivals) > len(self.rivals))

    @property
    def is_regular(self) -> bool:
        """Whether the fit's curvature describes the refits too."""
        return self.optimum.status == Status.OK and self.optimum.has_curvature

    @property
    def block_size(self) -> int:
        """How many refits to make at once."""
        likelihood = self.optimum.likelihood
        size = 0 if by_counting(likelihood) else likelihood.space.size
        each = max(likelihood.width, len(likelihood.observed.counts), size**2)
        return min(chunk_size(each, IN_MEMORY), _MOST_MEMBERS)

    def __call__(
        self, weights: np.ndarray, data: Data | None = None, near: np.ndarray | None = None
    ) -> Refits:
        """The maxima under each row of `weights` and `data`; `near` are guesses at them."""
        optimum, likelihood = self.optimum, self.optimum.likelihood
        if (counts := likelihood.cell_counts(weights, data)) is not None:
            theta = coordinates(counts)
            value = likelihood.log_likelihood(theta, weights, data)
            return Refits(theta, value, np.ones(len(theta), dtype=bool))

        spikes = _spikes(optimum)
        # An ascent of a spike never ends, so each is looked at early, and resumed if it is none.
        passes = self.settings.passes
        settings = replace(self.settings, passes=_ROUGH.passes if spikes.collapses else passes)
        search = Multistart(likelihood, weights, data, settings, 2 * passes, spikes)
        everyone = search.everyone

        def at(point: np.ndarray, members: np.ndarray = everyone) -> Starts:
            return Starts(np.tile(point, (len(members), 1)), members)

        def height(point: np.ndarray) -> np.ndarray:
            return likelihood.log_likelihood(at(point).theta, weights, data)

        first = at(optimum.theta) if near is None else Starts(near, everyone)
        if self.is_regular:
            settings = replace(settings, verify=data is not None and not likelihood.hints.unimodal)
            search.climb(first, settings, optimum.basis, optimum.identification.free)
        else:
            search.climb(first)
        for point in self.fresh:
            search.climb(at(point))
        if len(self.rivals):
            # A rival is unlikely to gain much more from an ascent than the fit's own point did:
            # allow it three times that, a nat for each parameter, and five to spare.
            gain = search.top - height(optimum.theta)
            reach = 5 + optimum.k + 3 * np.where(np.isnan(gain), np.inf, gain)
            tried = [at(x, everyone[~(height(x) + reach < search.top)]) for x in self.rivals]
            for part in chunks(len(tried), len(everyone), self.block_size):
                search.climb(Starts.joined(tried[part]))
        if self.rugged and data is None:
            search.climb(_own_starts(optimum, weights, np.random.default_rng(2)))
            if any(grid.complete for grid in likelihood.space.locations.values()):
                self._scan(search, everyone)
        if data is not None and near is None and not _has_one_maximum(likelihood):
            # The fit is a good start only if it had no rival, and for data like its own.
            alike = search.top - height(optimum.theta) < optimum.k + _USUAL_GAIN
            alone = not (len(self.rivals) or likelihood.hints.mixture)
            members = everyone[~(alike & alone)]
            self._scan(search, members)
            pilot, rest = np.split(members, [_PILOT_SETS if alone else len(members)])
            self._draw_starts(search, pilot)
            if rest.size and _below_top(search).any():
                self._draw_starts(search, rest)
        best = self._best(search)
        for point in (optimum.theta, likelihood.space.start):
            if not best.converged.all():
                # An unfinished leader may yet prove to be on its way up a spike.
                search.extend(search.leaders[~best.converged], self.settings)
                search.climb(at(point, everyone[~best.converged]))
                best = self._best(search)
        return best

    def _scan(self, search: Multistart, members: np.ndarray) -> None:
        """Climb from the peaks of each member's own profiles."""
        likelihood, space = self.optimum.likelihood, self.optimum.likelihood.space
        weights = np.broadcast_to(search.weights, (len(search.everyone), search.weights.shape[1]))
        lines = [*space.breakpoints.values(), *(x.values for x in space.locations.values())]
        each = max(map(len, lines), default=0) * likelihood.width
        for part in chunks(len(members), each, IN_MEMORY):
            scanner = Scanner(likelihood, DataSets(weights, search.data)[members[part]])
            peaks = [scanner.breakpoints(self.optimum.theta, i) for i in space.breakpoints]
            found = Starts.joined([scanner.grids(space.start, space.locations), *peaks])
            search.climb(Starts(found.theta, members[part][found.members]))

    def _draw_starts(self, search: Multistart, members: np.ndarray) -> None:
        """Climb from draws of the priors, in rounds, until enough agree on each member's best."""
        likelihood, rng = self.optimum.likelihood, np.random.default_rng(2)

        def drawn(pending: np.ndarray) -> Starts:
            own = np.tile(np.intersect1d(pending, members), _FRESH_DRAWS)
            points = np.tile(self.optimum.theta, (len(own), 1))
            if own.size:
                moving = likelihood.space.continuous
                points[:, moving] = likelihood.prior_draws(len(own), rng)[:, moving]
            return Starts(points, own, independent=True)

        search.run([drawn], CONFIDENCE, _FRESH_ROUNDS)

    def _best(self, search: Multistart) -> Refits:
        """Each member's best end. A spike is no maximum, and has no value."""
        i = search.leaders
        best, regular = search.ends[i], search.heights[i] > -np.inf
        diverging = (np.abs(best.theta) > _FAR).any(axis=1) | self.optimum.diagnosis.diverging.any()
        finished = best.converged | reached_limit(search.gains[i], diverging)
        value = np.where(regular | (best.value == -np.inf), best.value, np.nan)
        return Refits(best.theta, value, finished & regular)


def _has_one_maximum(likelihood: Likelihood) -> bool:
    return likelihood.hints.unimodal or likelihood.hints.linear


def _below_top(search: Multistart) -> np.ndarray:
    """Mask of the ascents that ended at a maximum other than their member's highest."""
    return search.ends.converged & (search.heights < search.top[search.members] - _MISSED)


def _spikes(optimum: Optimum) -> SpikeTest:
    """A narrow component counts as collapsed in a refit only if it did in the fit."""
    collapses = any(note.code is FitNote.UNBOUNDED for note in optimum.notes)
    return SpikeTest.for_refits(optimum.likelihood, optimum.theta, collapses)


def _pilot(optimum: Optimum, draws: int, rng: np.random.Generator) -> Multistart:
    """Searches under each of some overdispersed draws of weights."""
    likelihood = optimum.likelihood
    spikes = _spikes(optimum)
    weights = rng.gamma(np.repeat(likelihood.counts(), draws, axis=0) / _DISPERSION, _DISPERSION)
    search = Multistart(likelihood, weights, None, _ROUGH, _ROUGH.passes, spikes)
    search.climb(_own_starts(optimum, weights, rng))
    return search


def _own_starts(optimum: Optimum, weights: np.ndarray, rng: np.random.Generator) -> Starts:
    """For each row of weights: a draw of the priors, two points near the fit, and one more.

    That is the fit to its heaviest terms, which reaches a maximum that they make, however far off.
    """
    likelihood, theta, counts = optimum.likelihood, optimum.theta, optimum.likelihood.counts()
    heavy = counts * (weights / np.where(counts > 0, counts, 1)) ** _SHARPNESS
    heavy *= counts.sum() / heavy.sum(axis=1, keepdims=True)
    fitted, count = maximise(likelihood, theta[None], counts, settings=_ROUGH), len(weights)
    points = np.vstack(
        [
            likelihood.prior_draws(count, rng),
            scatter(likelihood, fitted, np.repeat([1.0, 3.0], count), rng),
            maximise(likelihood, np.tile(theta, (count, 1)), heavy, settings=_ROUGH).theta,
        ]
    )
    members = np.tile(np.arange(count), _OWN_STARTS)
    return Starts(np.where(likelihood.space.continuous, points, theta), members)


def _other_maxima(optimum: Optimum) -> np.ndarray:
    """One for each value of the enumerated coordinates, and any that other starts lead to."""
    likelihood, theta, rng = optimum.likelihood, optimum.theta, np.random.default_rng(0)
    space, settings = likelihood.space, AscentSettings(tolerance=1e-7, passes=100)
    spikes = SpikeTest.of(likelihood, collapses=True)
    search = Multistart(likelihood, likelihood.counts(), None, settings, settings.passes, spikes)
    count = int(np.clip(_DRAWN_ELEMENTS // likelihood.work, 2, _MOST_DRAWS))
    points = [np.where(space.continuous, likelihood.prior_draws(count, rng), theta)]
    points += [with_values(theta, index, values) for index, values in space.breakpoints.items()]
    complete = {i: grid for i, grid in space.locations.items() if grid.complete}
    scanner = Scanner(likelihood)
    points += [scanner.grids(theta, {i: grid}, _MOST_DRAWS).theta for i, grid in complete.items()]
    search.climb(Starts(np.vstack(points)))
    found = search.ends[search.ends.converged & np.isfinite(search.heights)]
    # Relabellings of one maximum, such as a mixture's, agree under any weights.
    weights = likelihood.counts() * rng.exponential(size=likelihood.counts().shape)
    heights = likelihood.log_likelihood(np.vstack([theta, found.theta]), weights)
    repeated = np.tril(np.abs(heights[:, None] - heights) < _MISSED, -1).any(axis=1)[1:]
    found, searched = found[~repeated], len(search.heights)
    if space.choices:
        search.climb(from_choices(space, theta))
        found += search.ends[np.arange(searched, len(search.heights))]
    order = np.argsort(-found.value)
    return found.theta[order[np.isfinite(found.value[order])]]


def by_counting(likelihood: Likelihood) -> bool:
    """Whether the maximum is a table of frequencies, so that no ascent is needed."""
    return likelihood.cell_counts(likelihood.counts(), None) is not None
