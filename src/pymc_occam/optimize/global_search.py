"""The search for a fit's highest regular maximum: its starts, and which of their ends count."""

import copy
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from pymc_occam.core.differentiable import DataSets
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.numerics import IN_CACHE, chunk_size
from pymc_occam.errors import FitError, OccamError
from pymc_occam.optimize import starts
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.curvature import error_inflation, roughness
from pymc_occam.optimize.identification import identify
from pymc_occam.optimize.maximise import Maxima
from pymc_occam.optimize.multistart import (
    CONFIDENCE,
    MISSED,
    MOST_ROUNDS,
    TIE,
    Multistart,
    StartGenerator,
    Starts,
)
from pymc_occam.optimize.objective import Objective
from pymc_occam.optimize.rounding import NOISE_MARGIN, rounding_error
from pymc_occam.optimize.scans import Scanner
from pymc_occam.optimize.singularities import (
    SpikeTest,
    can_collapse,
    collapsed,
    explain_impossible,
    explain_unbounded,
    refuse_infinite_density,
)

# Passes for any random start, for one that might take the lead, and for the final leaders.
_FIRST_PASSES, _MORE_PASSES, _MOST_PASSES = 40, 120, 3000
# The starts of one round, which fill a block if the problem is small, since they are then free.
_LEAST_IN_A_ROUND, _MOST_IN_A_ROUND = 2, 18
# A black box pays for each start in full. Only its best end is then climbed beyond this tolerance.
_MOST_COSTLY, _SPARING_TOLERANCE = 6, 3e-4
# Draws from the priors for each start, in the first round and in those that it proves necessary.
_SCREENING, _LATER_SCREENING = 2, 32
# Priors far from the data may never lead to a maximum that the user's start or a profile found.
_PATIENCE = 2
# Fits to subsets take a row for each coordinate, and cost too much beyond so many.
_MOST_SUBSAMPLED = 30
# An inflation of a standard error at which the ascents' usual ridge begins to slow them.
_DAMPED = 3e5
# A scan is repeated from the best point while it gains, at most so often.
_MOST_SWEEPS = 10
# An unconfirmed search goes on while the next start is this likely to find a new maximum.
_MOST_NOVELTY = 0.2
# It gives up at this many independent starts; or, on a large problem, when so many elements have
# been evaluated for each pass of an ascent, provided that it has made the last number of starts.
_MOST_STARTS, _MOST_WORK, _LEAST_STARTS = 150, 1e7, 30
# Of each further round, so many of the highest ascents get so many passes to finish.
_MOST_FINISHED, _FINISHING_PASSES = 6, 300
# If so many independent starts end near the best, the heights crowd against a ceiling, and a
# maximum that was missed is unlikely to be much higher.
_CROWD = 3
# In nats for each observation: as much worse than the best as errors 20,000 times larger are.
_STRANDED = 10.0
# In nats: a gap that decides no comparison; and half of what a parameter gains from noise alone.
_NEAR, _NEAR_PER_PARAMETER = 2.0, 0.25
# A large round has up to so many sets of starts, and fewer if they have over so many elements.
_MOST_COPIES, _COPIED_WORK = 12, 20_000
# The highest maxima from which frequencies are then scanned again.
_RESCANNED = 3

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MultistartResult:
    """The best regular maximum that was found.

    Attributes
    ----------
    unbounded
        The likelihood rises without limit somewhere else.
    unconfirmed
        New maxima were still being found when the search ended.
    likelihood
        The one that was searched, with a hint of any noise that a black box was found to have.
    """

    best: Maxima
    unbounded: bool
    unconfirmed: bool
    likelihood: Likelihood


def search(
    likelihood: Likelihood,
    start: np.ndarray,
    rng: np.random.Generator,
    explore: bool,
    basis: np.ndarray | None = None,
) -> MultistartResult:
    """Climb from the start, from the peaks of profiles, and then from random points in rounds."""
    space, fit = likelihood.space, _FitSearch(likelihood)
    start, patient = starts.finite_start(likelihood, start, rng), AscentSettings()
    explore = explore and not likelihood.hints.unimodal and bool(space.continuous.any())
    # A mixture's own start often has equal components, and is slow to lead anywhere.
    clustered = explore and likelihood.hints.structural_starts is not None

    first = None if fit.sparing or clustered else patient
    fit.climb(starts.from_choices(space, start), first, basis)
    own = len(fit.heights)
    fit.measure_noise()
    if explore and not fit.sparing and error_inflation(fit.best.basis[0]).max() > _DAMPED:
        fit.stop_damping(rng)
        likelihood = fit.problem
    for index in space.breakpoints:
        fit.climb(Scanner(likelihood).breakpoints(fit.best.theta[0], index), patient)
    if explore:
        fit.climb(Scanner(likelihood).grids(start, space.locations))
    if explore and not clustered:
        _sweep(fit, start, rescan=len(space.locations) > 1)

    before, unconfirmed = fit.top[0], False
    confidence = CONFIDENCE if explore or (fit.ends.value == -np.inf).any() else 0.0
    if space.continuous.any():
        generators = _RandomStarts(fit, start, rng, few=fit.sparing).generators
        fit.run(generators, confidence, MOST_ROUNDS, _PATIENCE)
        if fit.sparing and explore and starts.on_plateau(likelihood, fit.best, fit.tie).any():
            # A plateau draws so many starts that a few which agree on it prove nothing.
            generators = _RandomStarts(fit, start, rng, few=False).generators
            fit.run(generators, confidence=1.0, rounds=2)
        # The many maxima between breakpoints have all been profiled.
        unconfirmed = explore and not space.breakpoints and not _go_on(fit, generators)
        if explore and not fit.sparing:
            _search_among_equals(fit, rng)
    if clustered or (explore and fit.top[0] > before + fit.tie):
        _sweep(fit, start, rescan=True)
    fit.resume(np.argsort(-fit.heights)[:3], patient, _MOST_PASSES)
    if fit.sparing and np.isfinite(fit.top[0]):
        fit.refine(start)

    if fit.top[0] == -np.inf or (fit.ends.value == np.inf).any():
        refuse_infinite_density(likelihood, fit.best.theta[0])
    if unbounded := fit.is_unbounded():
        fit.heights[~fit.ends.converged] = -np.inf
    if fit.top[0] == -np.inf:
        raise FitError(
            (explain_unbounded if unbounded else explain_impossible)(likelihood, fit.ends)
        )
    near = fit.near_top
    # A mixture's maxima differ in how they split the same clusters, so they crowd more loosely.
    close = near if likelihood.hints.mixture else fit.heights > fit.top[0] - _NEAR
    crowd = np.sum(fit.independent & close)
    if unconfirmed and crowd < _CROWD and not near[:own].any():
        # Rounding error makes false maxima too, and has a better remedy.
        if fit.tie > _NEAR and fit.top[0] > 0:  # So high and so noisy, it is a perfect fit.
            raise FitError(explain_unbounded(likelihood, fit.best))
        identify(likelihood, fit.best, rng)
        raise FitError(
            f"The likelihood has so many maxima that {len(fit.heights)} starts kept finding new "
            f"ones, and the best ({fit.top[0]:.6g}) may be far below the highest. Give "
            f"`initvals=` near the answer for {space.describe(space.continuous)}, as read from a "
            "plot of the data, or give each its own narrow range with a bounded prior."
        )
    return MultistartResult(fit.best, unbounded, unconfirmed, fit.problem)


def _sweep(fit: "_FitSearch", start: np.ndarray, rescan: bool) -> None:
    """Leave plateaus, and scan each frequency given the rest, until nothing is gained."""
    likelihood = fit.problem
    complete = likelihood.space.complete_grids
    for _ in range(_MOST_SWEEPS):
        before = fit.top[0]
        if rescan and complete:
            fit.climb(Scanner(likelihood).grids(fit.best.theta[0], complete))
        fit.climb(starts.further_out(likelihood, start, fit.best))
        if flat := starts.plateau_grids(likelihood, start, fit.best):
            # What has been fitted is kept in one start. It may be what misleads, so not in both.
            for point in (start, fit.best.theta[0]):
                fit.climb(Scanner(likelihood).grids(point, flat))
        if not fit.top[0] > before + NOISE_MARGIN * fit.tie:
            return


def _go_on(fit: "_FitSearch", generators: Sequence[StartGenerator]) -> bool:
    """Search on if new maxima keep appearing. False if they still do when the budget is spent."""
    repeated = fit.near_top.sum() >= _CROWD
    if fit.top[0] == -np.inf or (repeated and fit.found_once(fit.credible).sum() < _CROWD):
        return True
    work = fit.problem.work * fit.problem.space.size
    most, seen = np.clip(_MOST_WORK / work, _LEAST_STARTS, _MOST_STARTS), 0
    for _ in range(_MOST_STARTS):
        if fit.is_exhausted():
            return True
        # Only finished ascents can show that they agree.
        unfinished = seen + np.flatnonzero((fit.independent & (fit.gains > 0))[seen:])
        highest = unfinished[np.argsort(-fit.heights[unfinished])[:_MOST_FINISHED]]
        fit.extend(
            highest[np.isfinite(fit.heights[highest])], AscentSettings(passes=_FINISHING_PASSES)
        )
        seen = len(fit.heights)
        if fit.independent.sum() >= most:
            break
        fit.run(generators, CONFIDENCE, rounds=1)
    _log.info("After %d ascents, P(global) is %.2f.", seen, fit.confidence[0])
    return fit.is_exhausted()


def _search_among_equals(fit: "_FitSearch", rng: np.random.Generator) -> None:
    """If another maximum is nearly as high, add large rounds until one finds none higher.

    Such maxima come from fitting noise. The highest is then often narrow and draws few starts,
    against the assumption of the stopping rule.
    """
    likelihood, margin = fit.problem, max(MISSED, fit.tie)
    copies = min(_COPIED_WORK // (likelihood.work * likelihood.space.size), _MOST_COPIES)
    rivals = fit.near_top & fit.ends.converged & (fit.heights < fit.top[0] - margin)
    if not (copies and rivals.any()):
        return
    sets = DataSets(np.repeat(fit.weights, copies, axis=0))
    for _ in range(MOST_ROUNDS):
        before, best = fit.top[0], replace(fit.best, theta=fit.best.theta.repeat(copies, axis=0))
        fit.climb(Starts(starts.of_every_kind(likelihood, sets, best, rng).theta))
        if not fit.top[0] > before + margin:
            break
    # A frequency's profile depends on the rest, such as a decay, and those differ by maximum.
    near = np.flatnonzero(fit.near_top & fit.ends.converged)
    distinct = near[np.unique(np.round(-fit.heights[near] / margin), return_index=True)[1]]
    for point in fit.ends.theta[distinct[:_RESCANNED]]:
        fit.climb(Scanner(likelihood).grids(point, likelihood.space.complete_grids))


class _FitSearch(Multistart):
    """A search on the observed data that discounts spikes and rounding error.

    It is `sparing` of starts and of digits if the likelihood has a black box.
    """

    problem: Likelihood
    irregular: SpikeTest
    keeps_basis, noisy = True, False

    def __init__(self, likelihood: Likelihood) -> None:
        settings, spikes = AscentSettings(passes=_FIRST_PASSES), SpikeTest.of(likelihood)
        self.sparing = likelihood.hints.black_box
        if self.sparing:
            settings = replace(settings, tolerance=_SPARING_TOLERANCE, verify=False)
        super().__init__(likelihood, likelihood.counts(), None, settings, _MORE_PASSES, spikes)
        self.own_noise = likelihood.hints.noise
        self._allow_for(self.own_noise)

    @property
    def best(self) -> Maxima:
        return self.ends[self.leaders]

    def climb(
        self,
        starts: Starts,
        settings: AscentSettings | None = None,
        basis: np.ndarray | None = None,
        free: np.ndarray | None = None,
    ) -> None:
        super().climb(starts, settings, basis, free)
        if self.noisy and np.isfinite(self.top[0]):
            self._allow_for(self._noise(self.best.theta)[0])
        if not len(starts.theta) or not self.problem.hints.mixture or self.irregular.collapses:
            return
        if self._spikes.value.size or can_collapse(self.problem, self.best.theta[0]):
            self.irregular = replace(self.irregular, collapses=True)
            self.heights[collapsed(self.problem, self.ends.theta)] = -np.inf

    def measure_noise(self) -> None:
        """Tell all later steps of a black box's own error at the best point, if it shows."""
        if not (self.sparing and self.problem.hints.smooth and np.isfinite(self.top[0])):
            return
        best = self.best
        objective = Objective(self.problem, best.theta, self.problem.space.continuous, self.weights)
        noise = max(roughness(objective, best.basis[0]), self.own_noise)
        self.problem = copy.copy(self.problem)
        self.problem.hints = replace(self.problem.hints, noise=noise)
        self._allow_for(noise)

    def stop_damping(self, rng: np.random.Generator) -> None:
        """Damped ascents stop all along a narrow valley, and each would pass for a new maximum."""
        # Any refusal must wait for the highest maximum, as this one may be far from the data.
        with suppress(OccamError):
            if not identify(self.problem, self.best, rng).null.size:
                self.problem = copy.copy(self.problem)
                self.problem.hints = replace(self.problem.hints, full_rank=True)
                self.extend(self.leaders, AscentSettings())

    def refine(self, start: np.ndarray) -> None:
        """Climb the best maximum in full, and make that end the leader."""
        self.measure_noise()
        # Of equal maxima, such as a flip-flop in kinetics gives, the user means the nearest.
        distance = np.abs(np.arcsinh(self.ends.theta) - np.arcsinh(start)).sum(axis=1)
        chosen = np.argmin(np.where(self.at_top, distance, np.inf), keepdims=True)
        self.extend(chosen, AscentSettings())
        if np.isfinite(self.heights[chosen]):
            self.heights[chosen] = self.top + 2 * self.tie

    @property
    def near_top(self) -> np.ndarray:
        """Mask of the ends that differ from the best by less than fitting noise would explain."""
        return self.heights > self.top[0] - max(
            _NEAR, _NEAR_PER_PARAMETER * self.problem.space.size
        )

    @property
    def credible(self) -> np.ndarray:
        """Mask of the ends that are not so low that they can only be stranded on a plateau."""
        return self.heights > self.top[0] - _STRANDED * self.problem.observed.n

    def is_exhausted(self) -> bool:
        """Whether the best maximum is confirmed, or another start is unlikely to find a new one.

        The share of starts whose maximum was found once is Good and Turing's estimate of that.
        """
        once = self.found_once(self.independent & self.credible)
        known = len(once) * _MOST_NOVELTY >= _CROWD and once.mean() <= _MOST_NOVELTY
        return bool(known or self.confidence[0] >= CONFIDENCE)

    def is_unbounded(self) -> bool:
        spikes = self._spikes
        if self.irregular.collapses or self.top[0] == -np.inf:
            return self.irregular.collapses or bool(spikes.value.size)
        # Beside a regular maximum, a spike that is infinite or all noise is due to rounding.
        spikes = spikes[np.isfinite(spikes.value)]
        noise = rounding_error(self.problem, spikes.theta, False) if len(spikes.value) else 0.0
        return bool((spikes.value - NOISE_MARGIN * noise > self.top[0] + 0.01).any())

    @property
    def _spikes(self) -> Maxima:
        return self.ends[(self.heights == -np.inf) & (self.ends.value > -np.inf)]

    def _allow_for(self, noise: float) -> None:
        """Heights that differ by noise, or by what an ascent leaves undone, are equal."""
        self.tie = max(TIE, NOISE_MARGIN * max(noise, self.settings.tolerance))

    def _noise(self, theta: np.ndarray) -> np.ndarray:
        return rounding_error(self.problem, theta, self.problem.hints.smooth)

    def _heights(self, found: Maxima, members: np.ndarray) -> np.ndarray:
        heights = super()._heights(found, members)
        # An ascent that beats the others may have done so by climbing rounding error.
        if self.heights.size and (ahead := heights > self.top[0] + self.tie).any():
            noise = self._noise(found.theta[ahead])
            heights[ahead] -= np.where(noise > TIE, NOISE_MARGIN * noise, 0.0)
            self.noisy |= bool((noise > TIE).any())
        return heights


class _RandomStarts:
    """The generators of each round: three that are independent, and two that use the best point."""

    def __init__(
        self, fit: _FitSearch, start: np.ndarray, rng: np.random.Generator, few: bool
    ) -> None:
        self.fit, self.likelihood, self.start, self.rng = fit, fit.problem, start, rng
        room = chunk_size(fit.problem.width * (len(start) + 5), 5 * IN_CACHE)
        most = _MOST_COSTLY if few else _MOST_IN_A_ROUND
        self.count = int(np.clip(room, _LEAST_IN_A_ROUND, most))
        space, self.sets = fit.problem.space, DataSets(fit.weights)
        self.scanned = np.isin(np.arange(space.size), list(space.complete_grids))
        self.held = self.scanned | ~space.continuous
        self.generators = (
            self.structural,
            self.subsampled,
            self.drawn,
            self.redrawn,
            self.perturbed,
        )

    def structural(self, _: np.ndarray) -> Starts:
        suggest = self.likelihood.hints.structural_starts
        points = suggest(max(4, self.count // 2), self.rng) if suggest else self.start[None][:0]
        return Starts(points, independent=True)

    def subsampled(self, _: np.ndarray) -> Starts:
        # The only term of a Potential has no subsets, and fits to all of it would be one start.
        divisible = np.count_nonzero(self.likelihood.observed.counts) > 1
        useful = divisible and len(self.start) <= _MOST_SUBSAMPLED and not self.scanned.any()
        count = self.count // 4 if useful else 0
        found = starts.fitted_to_subsets(self.likelihood, self.sets, self._anchor, count, self.rng)
        return replace(found, independent=True)

    def drawn(self, _: np.ndarray) -> Starts:
        return replace(self._from_priors(self._anchor, max(2, self.count // 3)), independent=True)

    def redrawn(self, _: np.ndarray) -> Starts:
        return self._from_priors(self.fit.best.theta, self.count // 6)

    def perturbed(self, _: np.ndarray) -> Starts:
        spreads = np.resize([2.0, 5.0, 1.0, 0.3], self.count // 3)
        return Starts(starts.scatter(self.likelihood, self.fit.best, spreads, self.rng))

    @property
    def _anchor(self) -> np.ndarray:
        """The user's start, under the best values of the coordinates that were enumerated."""
        return np.where(self.held, self.fit.best.theta, self.start)

    def _from_priors(self, anchor: np.ndarray, count: int) -> Starts:
        screening = _LATER_SCREENING if self.fit.tops or self.fit.sparing else _SCREENING
        return starts.from_priors(
            self.likelihood, self.sets, anchor, self.held, count, screening, self.rng
        )
