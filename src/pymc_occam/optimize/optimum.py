"""Finds a likelihood's supremum: by counting, or by a search whose end is then diagnosed."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np

from pymc_occam.core.differentiable import Differentiable
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import Data
from pymc_occam.core.space import MOST_FITTED
from pymc_occam.errors import FitError, UnsupportedModelError
from pymc_occam.notes import FitNote, Note
from pymc_occam.optimize.diagnosis import (
    Diagnosis,
    diagnose,
    is_regular,
    objective_at,
    profile_ridge,
)
from pymc_occam.optimize.frequencies import coordinates, parameter_count, trials_left
from pymc_occam.optimize.global_search import search
from pymc_occam.optimize.identification import Identification, count_choices, identify
from pymc_occam.optimize.maximise import Maxima, maximise
from pymc_occam.optimize.objective import Objective
from pymc_occam.optimize.polish import is_finished, newton_step, polish
from pymc_occam.optimize.rounding import measured_rounding
from pymc_occam.optimize.singularities import SpikeTest, explain_unbounded, refuse_infinite_density
from pymc_occam.optimize.status import Status, findings, status_of

# Rounding error, in nats, that could change a comparison.
_MOST_NOISE = 0.08
# The curvature is a dense matrix, so a table's is not kept for more coordinates than this.
_MOST_CURVED = 2000
# Here the distance from a shape's limit and the rounding error of log-gamma are both near 1e-7.
_LARGEST_SHAPE = 1e7

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Optimum:
    """The supremum of `likelihood`.

    Attributes
    ----------
    basis
        Columns one standard error long, in the transformed coordinates `identification.free`.
    constrained
        An inequality constraint is active.
    """

    likelihood: Likelihood
    theta: np.ndarray
    basis: np.ndarray
    constrained: bool
    identification: Identification
    diagnosis: Diagnosis
    k: int
    notes: tuple[Note, ...]

    @property
    def status(self) -> Status:
        return status_of(self.notes)

    @property
    def theta_hat(self) -> np.ndarray:
        """The estimate: `theta`, with each coordinate that has reached a bound exactly on it."""
        return self.diagnosis.theta_hat

    @cached_property
    def objective(self) -> Objective:
        return objective_at(self.likelihood, self.theta, self.identification.free)

    @property
    def has_curvature(self) -> bool:
        """Whether `basis` describes the likelihood near the maximum."""
        return not (self.constrained or self.diagnosis.kinked.any() or self.diagnosis.non_quadratic)

    def displaced(self, steps: np.ndarray) -> np.ndarray:
        """For each row of `steps`, the point so many standard errors along the basis."""
        u = self.objective.to_free(self.theta[None]) + steps @ self.basis.T
        return self.objective.to_box(u, np.zeros(len(u), dtype=int))


@runtime_checkable
class Adaptive(Protocol):
    """A likelihood that tunes its own approximation, and finds its maximum in doing so."""

    def optimum(self) -> Optimum: ...


def find_optimum(
    likelihood: Likelihood,
    start: np.ndarray | None = None,
    explore: bool = True,
    basis: np.ndarray | None = None,
) -> Optimum:
    """Search, count, polish and diagnose. The same likelihood always gives the same result.

    Without `explore`, the start is known to lie near the highest maximum and no other is tried.
    A `basis` from an ascent that ended at the start saves measuring the curvature there.
    """
    if isinstance(likelihood, Adaptive):
        return likelihood.optimum()
    if (counts := likelihood.cell_counts(likelihood.counts(), None)) is not None:
        return _at_frequencies(likelihood, counts[0])
    if likelihood.space.size > MOST_FITTED:
        raise UnsupportedModelError(
            f"The model has {likelihood.space.size:,} parameters, and the limit is "
            f"{MOST_FITTED:,}. If most are group effects, give them a shared prior with a free "
            "scale so that they are integrated out."
        )
    start = likelihood.space.start if start is None else start
    try:
        optimum = _find(likelihood, start, explore, basis)
    except FitError:
        if limit := _at_largest_shape(likelihood, start):
            return limit
        raise
    shape = _largest_shape(likelihood, optimum.theta)
    if shape > _LARGEST_SHAPE / 100 and (limit := _at_largest_shape(likelihood, start)):
        return limit
    if shape > _LARGEST_SHAPE**2:
        raise FitError(
            f"At the best point an argument of log-gamma is {shape:.0e}, where the log-probability "
            "is all rounding error. Bound the shape parameter, or use PyMC's own distribution."
        )
    return optimum


def _find(
    likelihood: Likelihood, start: np.ndarray, explore: bool = True, basis: np.ndarray | None = None
) -> Optimum:
    space, rng = likelihood.space, np.random.default_rng(0)
    searched = search(likelihood, start, rng, explore, basis)
    likelihood, best, free = searched.likelihood, searched.best, space.continuous

    def examine(point: Maxima) -> Diagnosis:
        objective = objective_at(likelihood, point.theta[0], free)
        return diagnose(likelihood, objective, point.basis[0], bool(point.constrained[0]))

    identification = Identification(free, np.empty((0, space.size)), best.theta[0])
    diagnosis = examine(best)
    if free.any() and not is_regular(best, diagnosis):
        refuse_infinite_density(likelihood, best.theta[0])
        identification = identify(likelihood, best, rng)
        free = identification.free
        best = polish(likelihood, best, free, diagnosis)
        if SpikeTest.of(likelihood)(best)[0]:
            raise FitError(explain_unbounded(likelihood, best))
        diagnosis = examine(best)
    diagnosis = profile_ridge(likelihood, best, free, diagnosis)
    noise = diagnosis.noise
    irregular = free.any() and (diagnosis.non_quadratic or not is_regular(best, diagnosis))
    if likelihood.hints.noise and irregular:
        # The noise that an approximation states does not hold at the top of a spike.
        noise = max(noise, measured_rounding(likelihood, best.theta, False)[0])
    if noise > _MOST_NOISE:
        raise FitError(
            f"Rounding error moves the log-likelihood by {noise:.1g} nats at the best "
            "point. If the model can match some data exactly, its likelihood rises without limit: "
            "use fewer parameters, or bound its scale. If it calls a solver or a simulator, "
            "tighten its tolerance or fix its seed. Otherwise centre and rescale the data."
        )
    if not (best.converged[0] or is_finished(likelihood, best, free, diagnosis)):
        raise FitError(
            f"The ascent stopped at a log-likelihood of {best.value[0]:.6g} without converging, "
            f"in {space.describe(space.continuous)}. Give a start nearer the maximum with "
            "`initvals=`, bound the parameters that drift, or choose a parametrisation in which "
            "they are less dependent."
        )
    best = newton_step(likelihood, best, free, diagnosis)
    if not np.isfinite(likelihood.log_likelihood(diagnosis.theta_hat[None])[0]):
        raise FitError(
            f"The ascent in {space.describe(space.continuous)} ran to a point where the likelihood "
            "overflows, as when the model can match the data exactly. Bound its scale, or use "
            "fewer parameters."
        )
    k = int(free.sum()) + count_choices(likelihood, best.theta[0])
    theta, basis, constrained = best.theta[0], best.basis[0], bool(best.constrained[0])
    notes = tuple(findings(likelihood, searched, constrained, identification, diagnosis))
    return Optimum(likelihood, theta, basis, constrained, identification, diagnosis, k, notes)


def _at_largest_shape(likelihood: Likelihood, start: np.ndarray) -> Optimum | None:
    """The optimum with log-gamma's arguments capped, if the cap costs next to nothing.

    A hand-written Student t or negative binomial drowns in rounding on the way to its limit.
    """
    if (log_shapes := likelihood.hints.log_shapes) is None:
        return None
    capped, tighter = (
        likelihood.subject_to(_Below(log_shapes, np.log(_LARGEST_SHAPE / x)), "largest shape")
        for x in (1, 10)
    )
    try:
        optimum = _find(capped, start)
    except FitError as error:
        _log.debug("No fit was found with the shapes capped: %s", error)
        return None
    if _largest_shape(likelihood, optimum.theta) < _LARGEST_SHAPE / 10:
        return replace(optimum, likelihood=likelihood)
    # The optimum breaks the tighter cap, and the step back inside it can go astray.
    both = maximise(tighter, np.stack([optimum.theta, start]), tighter.counts())
    nearer = both[[int(np.argmax(both.value))]]
    gap = (likelihood.log_likelihood(optimum.theta[None]) - nearer.value)[0] / 9
    if not gap < 1e-5 * likelihood.observed.n:
        return None
    growing = ~np.isclose(
        nearer.theta[0], optimum.theta, 0.01, 0.01 * (likelihood.space.lower != 0)
    )
    note = FitNote.SHAPE_AT_INFINITY(names=likelihood.space.describe(growing), gap=max(gap, 1e-7))
    return replace(optimum, likelihood=likelihood, notes=(note,))


def _largest_shape(likelihood: Likelihood, theta: np.ndarray) -> float:
    log_shapes = likelihood.hints.log_shapes
    return float(np.exp(np.fmax.reduce(log_shapes(theta[None])[0]))) if log_shapes else 0.0


@dataclass(frozen=True)
class _Below:
    """The slack of ``function <= limit``."""

    function: Differentiable
    limit: float

    @property
    def has_gradient(self) -> bool:
        return self.function.has_gradient

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        return self.limit - self.function(theta, data)

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        values, gradient = self.function.pullback(theta, weights, data)
        return self.limit - values, -gradient


def _at_frequencies(likelihood: Likelihood, counts: np.ndarray) -> Optimum:
    """The maximum of a free table of probabilities, in closed form."""
    [theta], left = coordinates(counts[None]), trials_left(counts).ravel()
    seen, free, unset = counts.any(axis=1), left > 0, np.zeros(len(theta), dtype=bool)
    on_bound = free & ((theta == 0) | (theta == 1))
    curved = not on_bound.any() and len(theta) <= _MOST_CURVED
    notes = []
    if empty := int((counts[seen] == 0).sum()):
        notes.append(FitNote.EMPTY_CELLS(count=empty))
    if not seen.all():
        notes.append(FitNote.EMPTY_ROWS(count=int((~seen).sum()), rows=len(seen)))
    return Optimum(
        likelihood=likelihood,
        theta=theta,
        # Under the arcsine transform of a share, one trial carries an information of 4.
        basis=np.diag(0.5 / np.sqrt(left[free])) if curved else np.zeros((0, 0)),
        constrained=not curved,
        identification=Identification(free, np.empty((0, len(theta))), theta),
        diagnosis=Diagnosis(theta, on_bound, unset, unset, 0.0),
        k=int(parameter_count(counts)),
        notes=tuple(notes),
    )
