"""The marginal likelihood, with its integrator checked where it matters: at the maximum."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from pymc_occam.core.differentiable import select_data
from pymc_occam.core.numerics import IN_CACHE
from pymc_occam.core.observed import Data, ObservedData
from pymc_occam.core.sparse import look_up
from pymc_occam.core.transforms import FoldingTransform
from pymc_occam.errors import FitError, UnsupportedModelError
from pymc_occam.marginal import integrating
from pymc_occam.marginal.corrections import correct
from pymc_occam.marginal.integral import Integral, Joint, group_rows
from pymc_occam.marginal.integrator import Integrator, WarmStart
from pymc_occam.marginal.mode import find_mode
from pymc_occam.marginal.model import Integrand, LatentModel
from pymc_occam.marginal.pilot import RoughSearch, fellner_schall, from_priors, off_the_bound
from pymc_occam.marginal.propagation import Propagation
from pymc_occam.marginal.quadrature import Quadrature
from pymc_occam.marginal.rules import (
    NEGLIGIBLE,
    choose_integrator,
    fine_at_maximum,
    is_wasteful,
)
from pymc_occam.notes import FitNote
from pymc_occam.optimize.maximise import Maxima
from pymc_occam.optimize.optimum import Optimum, find_optimum
from pymc_occam.optimize.starts import ROUGHLY
from pymc_occam.optimize.status import Status

_log = logging.getLogger(__name__)

# The spreads of the generic points that are tried, and the draws from the prior if none is valid.
_SPREADS, _PRIOR_DRAWS = np.repeat([0.3, 1e-2, 1e-4, 1e-7], 2), 32
# The change under a parameter's reflection that is put down to rounding.
_ROUNDING = 1e-8
# The first ascent needs the gradient to a few digits only.
_ROUGH_PRECISION = 1e-4
# If its rule proves too coarse, the next has about so many nodes along each of two axes.
_SECOND_NODES = 16
_MOST_REFITS, _FEW_PASSES = 6, 10
# The global search is made up to this width, with an iterated integral counted as many sweeps.
_SEARCH_WIDTH, _SWEEPS = 2 * IN_CACHE, 20
# In a bounded parameter's free coordinate, a move that the likelihood is still smooth over.
_LONGEST_MOVE = 0.3


@dataclass(frozen=True)
class _Review:
    """An integrator that is fine enough near a point, and its error there in nats."""

    integrator: Integrator
    error: float


class MarginalLikelihood(Integral):
    """The likelihood with the effects integrated out.

    The number of nodes and any correction are fixed by the fit to the observed data, so that the
    terms are one smooth function of the parameters, whoever asks and in whatever order.

    Parameters
    ----------
    point
        Valid parameters in general position.
    names
        The variables that hold the effects, for messages.
    linear
        Whether it is a generalised linear mixed model, which one ascent is trusted to fit.
    anchors
        Mask of the starts of series that can give a density a spike, which is no estimate.

    Attributes
    ----------
    quadrature
        What takes over if a cheaper first integrator proves too coarse.
    """

    def __init__(
        self,
        joint: Joint,
        model: LatentModel,
        point: np.ndarray,
        names: str,
        linear: bool,
        anchors: np.ndarray,
    ) -> None:
        self.names = names
        self.anchors, self.anchored = anchors, bool(anchors.any())
        with np.errstate(all="ignore"), integrating(names):
            integrator, self.quadrature = choose_integrator(model), None
            if is_wasteful(integrator):
                integrator, self.quadrature = Propagation(model, 5), integrator
            joint = replace(joint, squared=_even(joint, model, point))
        cause = f"the random effects {names}"
        if len(model.prior.constraints) and not model.prior.edges.size:
            cause += ", which must sum to zero (with pm.Normal the groups would be independent)"
        super().__init__(joint, integrator, *group_rows(model, cause))
        self.hints = replace(self.hints, linear=linear)

    @property
    def integrator(self) -> Integrator:
        return self.first if self.first.model.quadratic else self._reviewed_fit[0].integrator

    @property
    def error(self) -> float:  # type: ignore[override]
        return 0.0 if self.first.model.quadratic else self._reviewed_fit[0].error

    def optimum(self) -> Optimum:
        return replace(self._reviewed_fit[1], likelihood=self)

    @np.errstate(all="ignore")
    def correction(self, theta: np.ndarray, data: Data) -> np.ndarray:
        """That of expectation propagation, which `terms` hold only for the observed data."""
        integrator, total = self.integrator, np.zeros(len(theta))
        if isinstance(integrator, Propagation) and integrator.offset:
            counted = look_up(self.groups, self.observed.counts)
            for i, point in enumerate(self.joint.root(theta)):
                found = correct(integrator, point, data=select_data(data, slice(i, i + 1)))
                total[i] = (found.values + found.remainder) @ counted
        return total

    def with_observed(self, observed: ObservedData) -> Self:
        other = super().with_observed(observed)
        vars(other).pop("_reviewed_fit", None)
        return other

    @cached_property
    def _reviewed_fit(self) -> tuple[_Review, Optimum]:
        """Climb roughly, refine the integral there, fit, and repeat if that ends elsewhere."""
        warm, exact = WarmStart(follows=True), self.first.model.quadratic
        review, reviewed = _Review(replace(self.first, start=warm), 0.0), None
        start, basis = self.space.start, None
        explore = self._affords_a_search and not self.hints.linear
        if self.anchored or not (exact and explore):
            pilot, integrator = self._pilot(review.integrator)
            if np.isfinite(pilot.value[0]):
                review, reviewed, pilot = self._settled(integrator, pilot)
                start, basis = pilot.theta[0], pilot.basis[0] if pilot.converged[0] else None
        for _ in range(_MOST_REFITS):
            optimum = self._fit(review.integrator, start, explore, basis)
            explore, start = optimum.status == Status.LOCAL, optimum.theta
            regular = optimum.status == Status.OK and optimum.identification.free.all()
            basis = optimum.basis if regular else None
            # The search may have passed a higher point, such as a spike, than that where it ended.
            warm.height = -np.inf
            before = optimum.likelihood.log_likelihood(start[None])[0]
            if exact or (reviewed is not None and _is_near(optimum, reviewed) and before > -np.inf):
                break
            previous, reviewed = review.integrator, start
            review = self._review(previous, start, optimum.basis, optimum.identification.free)
            change = abs(
                self.with_integrator(review.integrator).log_likelihood(start[None])[0] - before
            )
            if review.integrator.points == previous.points and change < NEGLIGIBLE:
                review = _Review(previous, review.error + change)
                break
            _log.debug("Refitting with the integral over %s refined.", self.names)
        else:
            review = _Review(previous, review.error + change)
        warm.follows = False
        method = review.integrator.describe(review.error)
        notes = (FitNote.INTEGRATED(names=self.names, method=method), *optimum.notes)
        return review, replace(optimum, notes=notes)

    @property
    def is_iterated(self) -> bool:
        """Whether the first integrator is expectation propagation that needs sweeps."""
        return isinstance(self.first, Propagation) and not self.first.model.quadratic

    @property
    def _affords_a_search(self) -> bool:
        """Whether the global search is worth its hundreds of ascents, or cannot be done without."""
        cheap = self.width * (_SWEEPS if self.is_iterated else 1) < _SEARCH_WIDTH
        needed = bool(self.space.locations) or self.hints.mixture or not self.first.model.normal
        return not self.anchored and (cheap or needed)

    def _pilot(self, integrator: Integrator) -> tuple[Maxima, Integrator]:
        """A rough ascent, and the rule that it needed.

        It is the best of a few, if other maxima are feared and no search follows.
        """
        rough = self._roughly(integrator)
        free = self.space.continuous
        starts = self.space.start[None]
        passes = ROUGHLY.passes // (2 if self.is_iterated else 1)
        search = RoughSearch(rough, self.anchored, passes)
        if not (self.hints.linear or self._affords_a_search):
            starts = from_priors(rough)
        # While a series' start is held near the first value, there is no spike to fall into.
        if self.anchored:
            starts, free = search.moved(starts, self.anchors), free & ~self.anchors
        if self.hints.linear and integrator.model.has_gradient:
            starts = fellner_schall(rough, starts, free)
        found = search.best_from(search.moved(starts, free) if self.anchored else starts)
        if self.is_iterated and not found.converged[0] and np.isfinite(found.value[0]):
            # A long step may have led to scales at which the rule is too coarse to lead back.
            finer = integrator.reference(_SECOND_NODES ** min(integrator.axes, 2))
            point = found.theta
            if not abs(self._roughly(finer).log_likelihood(point) - found.value)[0] < finer.worst:
                integrator, point = finer, np.where(self.joint.squared, starts[:1], point)
            found = RoughSearch(self._roughly(integrator), passes=passes).best_from(point)
        self._refuse_spike(found)
        return found, integrator

    def _refuse_spike(self, end: Maxima) -> None:
        """If a series' start can make a spike, an ascent that never converges is on it."""
        if self.anchored and not end.converged[0] and np.isfinite(end.value[0]):
            raise FitError(
                f"No maximum was found. The series in {self.names} starts at a parameter, which "
                "can match the first observation exactly, so the likelihood rises without limit "
                "as the noise shrinks. Let it start one step from a parameter instead, with "
                'init_dist=pm.Normal.dist(pm.Normal("start"), sigma), where sigma is its step.'
            )

    def _settled(self, integrator: Integrator, end: Maxima) -> tuple[_Review, np.ndarray, Maxima]:
        """A review, its point, and a rough maximum nearby.

        A correction's slope can lead far along a flat ridge, to where the rule is too coarse for
        a patient ascent to end. So short ones follow it first.
        """
        for _ in range(_MOST_REFITS):
            integrator.start.height, point = -np.inf, end.theta[0]
            review = self._review(integrator, point, end.basis[0], self.space.continuous)
            offset = getattr(integrator := review.integrator, "offset", None)
            if offset is None or not offset.slopes.any():
                break
            before = (rough := self._roughly(integrator)).log_likelihood(point[None])[0]
            end = RoughSearch(rough, passes=_FEW_PASSES).best_from(point[None], end.basis[0])
            if end.converged[0] and end.value[0] < before + NEGLIGIBLE:
                break
        return review, point, end

    def _roughly(self, integrator: Integrator) -> Integral:
        return self.with_integrator(integrator.roughly(_ROUGH_PRECISION))

    def _fit(
        self, integrator: Integrator, start: np.ndarray, explore: bool, basis: np.ndarray | None
    ) -> Optimum:
        likelihood = self.with_integrator(integrator)
        optimum = find_optimum(likelihood, start, explore, basis)
        if not explore and (on_bound := optimum.diagnosis.on_bound).any():
            rough = self._roughly(integrator)
            end = RoughSearch(rough).best_from(off_the_bound(rough, optimum.theta, on_bound))
            if end.value[0] > likelihood.log_likelihood(optimum.theta[None])[0] + NEGLIGIBLE:
                self._refuse_spike(end)
                optimum = find_optimum(likelihood, end.theta[0], explore)
        if explore or optimum.status == Status.OK or not self._affords_a_search:
            return optimum
        return find_optimum(likelihood, optimum.theta)

    def _review(
        self, integrator: Integrator, theta: np.ndarray, basis: np.ndarray, free: np.ndarray
    ) -> _Review:
        if integrator.model.quadratic:
            return _Review(integrator, 0.0)
        if self.quadrature is None or isinstance(integrator, Quadrature):
            return self._refined(integrator, theta, basis, free)
        with suppress(UnsupportedModelError):
            if (review := self._refined(integrator, theta, basis, free)).error < Quadrature.worst:
                return review
        return self._refined(replace(self.quadrature, start=integrator.start), theta, basis, free)

    def _refined(
        self, integrator: Integrator, theta: np.ndarray, basis: np.ndarray, free: np.ndarray
    ) -> _Review:
        roots, moves = self.joint.root(theta), self._moves(theta, basis, free)
        with np.errstate(all="ignore"), integrating(self.names):
            return _Review(*fine_at_maximum(integrator, roots, moves, 1 + self.joint.squared))

    def _moves(self, theta: np.ndarray, basis: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Steps in the roots along each column of a basis, one standard error long or less."""
        transform = FoldingTransform(self.space.lower[free], self.space.upper[free])
        u, basis = transform.from_box(theta[None, free]), np.nan_to_num(basis)
        longest = np.where(transform.folded, _LONGEST_MOVE, 1 + np.abs(u[0]))
        steps = basis.T / np.maximum(1, np.abs(basis.T / longest).max(axis=1, initial=0))[:, None]
        moved = np.tile(theta, (len(steps), 1))
        moved[:, free] = transform.to_box(
            u + steps * np.where(steps @ transform.folded < 0, -1, 1)[:, None]
        )
        return self.joint.root(moved) - self.joint.root(theta)


def _is_near(optimum: Optimum, theta: np.ndarray) -> bool:
    """Whether a point lies within a standard error of the maximum."""
    to_free = optimum.objective.to_free
    move = (to_free(theta[None]) - to_free(optimum.theta[None]))[0]
    return bool(np.all(np.abs(move) <= np.fmin(np.linalg.norm(optimum.basis, axis=1), 0.1)))


def valid_points(joint: Joint) -> np.ndarray:
    """Two points near the start, at which the likelihood is finite and no coefficient is zero."""
    space, rng = joint.space, np.random.default_rng(0)
    for points in np.split(space.generic_points(_SPREADS, rng), len(_SPREADS) // 2):
        if (finite := np.isfinite(joint.likelihood.log_likelihood(joint.at(points)))).any():
            return points[finite]
    points = joint.likelihood.prior_draws(_PRIOR_DRAWS, rng)[:, joint.size :]
    if not (finite := np.isfinite(joint.likelihood.log_likelihood(joint.at(points)))).any():
        raise UnsupportedModelError(
            "the likelihood is zero or undefined at every start that was tried. Check that the "
            "data lie in the distribution's support, or give a valid point with `initvals=`."
        )
    return points[finite][:2]


def _even(joint: Joint, model: LatentModel, theta: np.ndarray) -> np.ndarray:
    """Mask of the positive parameters whose sign would make no difference."""

    def laplace(point: np.ndarray) -> np.ndarray:
        mode = find_mode(Integrand(model, point[None]))
        return mode.log_integral(mode.integrand.log_sites(mode.centre))

    even, values = (joint.space.lower == 0) & joint.space.continuous, laplace(theta)
    for i in np.flatnonzero(even):
        reflected = laplace(np.where(np.arange(len(theta)) == i, -theta, theta))
        even[i] = np.allclose(reflected, values, rtol=_ROUNDING, atol=_ROUNDING)
    return even & np.isfinite(values).all()
