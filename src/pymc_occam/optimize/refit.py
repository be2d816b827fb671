"""Refits of a fitted model under other weights or other data."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.numerics import IN_MEMORY, chunk_size, chunks
from pymc_occam.core.observed import Data
from pymc_occam.notes import FitNote
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.frequencies import coordinates
from pymc_occam.optimize.multistart import MISSED, Multistart, Starts
from pymc_occam.optimize.optimum import Optimum
from pymc_occam.optimize.polish import reached_limit
from pymc_occam.optimize.refit_search import ROUGH, RefitSearch
from pymc_occam.optimize.scans import Scanner
from pymc_occam.optimize.singularities import SpikeTest
from pymc_occam.optimize.starts import from_choices, with_values
from pymc_occam.optimize.status import Status

# Within about a thousandth of a standard error of the maximum.
_CAREFUL = AscentSettings(tolerance=1e-6)
# Draws from the priors in the search for the fit's other maxima, which are fewer on large data.
_MOST_DRAWS, _DRAWN_ELEMENTS = 16, 30_000
# Refits in one block. Its size depends on the model alone, and so do the results.
_MOST_MEMBERS = 1000
# An unfinished ascent this far out is on its way to infinity.
_FAR = 1e6
# For each pilot, the most draws of weights, and the most elements that they may have together.
_PILOTS = ((12, 4000), *[(256, 16_000)] * 2)
# So few refits cost less to search than the later pilots would.
_FEW_REFITS = 256
# A pilot's weights have so many times the bootstrap's variance, so that rare maxima soon show.
_DISPERSION = 3.0


class Refits(NamedTuple):
    """A point for each member of a batch, its weighted sum of terms, and whether it is the top."""

    theta: np.ndarray
    value: np.ndarray
    converged: np.ndarray


@dataclass(frozen=True)
class Refitter:
    """Refits a model from its optimum, and from anywhere else that a maximum may then lie.

    New data, and weights that are `rugged`, get a search that goes on while it finds higher maxima.
    If that does not end, the refits are refused with a `FitError`.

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
    def of(cls, optimum: Optimum, *, new_data: bool = False, count: float = np.inf) -> "Refitter":
        """For about `count` refits, under other weights or to new data."""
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
        if single or new_data:
            return refitter
        return replace(refitter, rugged=refitter._weights_create_maxima(count))

    def _weights_create_maxima(self, count: float) -> bool:
        """Whether a round of further starts raises any refit under overdispersed weights.

        The first pilot is small, and is the last unless it shows a second maximum near the best.
        """
        likelihood, rng = self.optimum.likelihood, np.random.default_rng(1)
        for most, work in _PILOTS:
            draws = np.clip(work // likelihood.work, 1, most)
            shapes = np.repeat(likelihood.counts(), draws, axis=0) / _DISPERSION
            search = replace(self, settings=ROUGH)._from_fit(rng.gamma(shapes, _DISPERSION))
            if search.explore(search.everyone).any():
                return True
            if not search.has_close_maxima:
                break
            if count <= _FEW_REFITS:
                return True
        return False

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

        search = self._from_fit(weights, data, near)
        if self.rugged if data is None else not _has_one_maximum(likelihood):
            if likelihood.space.breakpoints or likelihood.space.complete_grids:
                search.scan(search.everyone)
            if self.rugged or search.is_rugged():
                search.settle()
        best = self._best(search)
        for point in (optimum.theta, likelihood.space.start):
            if not best.converged.all():
                # An unfinished leader may yet prove to be on its way up a spike.
                search.extend(search.leaders[~best.converged], self.settings)
                search.climb(search.at(point, ~best.converged))
                best = self._best(search)
        return best

    def _from_fit(
        self, weights: np.ndarray, data: Data | None = None, near: np.ndarray | None = None
    ) -> RefitSearch:
        """The ascents from the fit, or from `near`, and from the fit's other maxima."""
        optimum, likelihood = self.optimum, self.optimum.likelihood
        spikes = _spikes(optimum, new_data=data is not None)
        # An ascent of a spike never ends, so each is looked at early, and resumed if it is none.
        passes = self.settings.passes
        settings = replace(self.settings, passes=ROUGH.passes if spikes.collapses else passes)
        search = RefitSearch(optimum, weights, data, settings, 2 * passes, spikes)
        everyone = search.everyone

        def height(point: np.ndarray) -> np.ndarray:
            return likelihood.log_likelihood(search.at(point).theta, weights, data)

        first = search.at(optimum.theta) if near is None else Starts(near, everyone)
        if self.is_regular:
            settings = replace(settings, verify=data is not None and not likelihood.hints.unimodal)
            search.climb(first, settings, optimum.basis, optimum.identification.free)
        else:
            search.climb(first)
        for point in self.fresh:
            search.climb(search.at(point))
        if len(self.rivals):
            # A rival is unlikely to gain much more from an ascent than the fit's own point did:
            # allow it three times that, a nat for each parameter, and five to spare.
            gain = search.top - height(optimum.theta)
            reach = 5 + optimum.k + 3 * np.where(np.isnan(gain), np.inf, gain)
            tried = [search.at(x, ~(height(x) + reach < search.top)) for x in self.rivals]
            for part in chunks(len(tried), len(everyone), self.block_size):
                search.climb(Starts.joined(tried[part]))
        return search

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


def _spikes(optimum: Optimum, new_data: bool) -> SpikeTest:
    """A narrow component counts as collapsed in a refit only if it did in the fit."""
    collapses = any(note.code is FitNote.UNBOUNDED for note in optimum.notes)
    return SpikeTest.for_refits(optimum.likelihood, optimum.theta, collapses, new_data)


def _other_maxima(optimum: Optimum) -> np.ndarray:
    """One for each value of the enumerated coordinates, and any that other starts lead to."""
    likelihood, theta, rng = optimum.likelihood, optimum.theta, np.random.default_rng(0)
    space, settings = likelihood.space, AscentSettings(tolerance=1e-7, passes=100)
    spikes = SpikeTest.of(likelihood, collapses=True)
    search = Multistart(likelihood, likelihood.counts(), None, settings, settings.passes, spikes)
    count = int(np.clip(_DRAWN_ELEMENTS // likelihood.work, 2, _MOST_DRAWS))
    points = [np.where(space.continuous, likelihood.prior_draws(count, rng), theta)]
    points += [with_values(theta, index, values) for index, values in space.breakpoints.items()]
    scanner, complete = Scanner(likelihood), space.complete_grids
    points += [scanner.grids(theta, {i: grid}, _MOST_DRAWS).theta for i, grid in complete.items()]
    search.climb(Starts(np.vstack(points)))
    found = search.ends[search.ends.converged & np.isfinite(search.heights)]
    # Relabellings of one maximum, such as a mixture's, agree under any weights.
    weights = likelihood.counts() * rng.exponential(size=likelihood.counts().shape)
    heights = likelihood.log_likelihood(np.vstack([theta, found.theta]), weights)
    repeated = np.tril(np.abs(heights[:, None] - heights) < MISSED, -1).any(axis=1)[1:]
    found, searched = found[~repeated], len(search.heights)
    if space.choices:
        search.climb(from_choices(space, theta))
        found += search.ends[np.arange(searched, len(search.heights))]
    order = np.argsort(-found.value)
    return found.theta[order[np.isfinite(found.value[order])]]


def by_counting(likelihood: Likelihood) -> bool:
    """Whether the maximum is a table of frequencies, so that no ascent is needed."""
    return likelihood.cell_counts(likelihood.counts(), None) is not None
