"""From a likelihood to its supremum, with the number of parameters and an honest status."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_occam.errors import FitError, UnsupportedModelError
from pymc_occam.likelihood.local.maximise import Maxima, maximise
from pymc_occam.likelihood.local.objective import Objective
from pymc_occam.likelihood.protocol import Likelihood
from pymc_occam.likelihood.space import MOST_FITTED
from pymc_occam.likelihood.supremum import refine
from pymc_occam.likelihood.supremum.diagnose import Diagnosis, diagnose
from pymc_occam.likelihood.supremum.rank import Identification, count_choices, identify
from pymc_occam.likelihood.supremum.refine import objective_at
from pymc_occam.likelihood.supremum.search import search
from pymc_occam.likelihood.supremum.singularities import explain_unbounded, singular
from pymc_occam.likelihood.supremum.status import Status, describe

_MOST_NOISE = 0.08
# Here the distance from a shape's limit and the rounding error of log-gamma are both near 1e-7.
_LARGEST_SHAPE = 1e7


@dataclass(frozen=True)
class Optimum:
    """The supremum of `likelihood`.

    Attributes
    ----------
    basis
        Columns one standard error long, in the chart of `identification.free`.
    walled
        The maximum lies against one of the likelihood's walls.
    """

    likelihood: Likelihood
    theta: np.ndarray
    basis: np.ndarray
    walled: bool
    identification: Identification
    diagnosis: Diagnosis
    k: int
    status: Status
    notes: tuple[str, ...]

    @cached_property
    def objective(self) -> Objective:
        return objective_at(self.likelihood, self.theta, self.identification.free)

    @property
    def has_curvature(self) -> bool:
        """Whether `basis` describes the likelihood near the maximum."""
        return not (self.walled or self.diagnosis.kinked.any() or self.diagnosis.vague)

    def along_basis(self, step: float) -> np.ndarray:
        """The points `step` standard errors along each column of the basis, (k, p)."""
        u = self.objective.to_free(self.theta[None]) + step * self.basis.T
        return self.objective.to_box(u, np.zeros(len(u), dtype=int))


def find_optimum(likelihood: Likelihood, start: np.ndarray | None = None) -> Optimum:
    """Search, count, polish and diagnose. The same likelihood always gives the same result."""
    if known := likelihood.known_optimum():
        return known
    if likelihood.space.size > MOST_FITTED:
        raise UnsupportedModelError(
            f"The model has {likelihood.space.size:,} parameters, and the limit is "
            f"{MOST_FITTED:,}. If most are group effects, give them a shared prior with a free "
            "scale so that they are integrated out."
        )
    start = likelihood.space.start if start is None else start
    try:
        optimum = _find(likelihood, start)
    except FitError:
        if limit := _at_largest_shape(likelihood, start):
            return limit
        raise
    doubtful = likelihood.largest_shape(optimum.theta) > _LARGEST_SHAPE / 100
    return (doubtful and _at_largest_shape(likelihood, start)) or optimum


def _find(likelihood: Likelihood, start: np.ndarray) -> Optimum:
    space, rng = likelihood.space, np.random.default_rng(0)
    summit = search(likelihood, start, rng)
    best, free = summit.best, space.continuous

    def examine(point: Maxima) -> Diagnosis:
        objective = objective_at(likelihood, point.theta[0], free)
        return diagnose(objective, point.basis[0], bool(point.walled[0]))

    identification = Identification(free, np.empty((0, space.size)), best.theta[0])
    diagnosis = examine(best)
    if free.any() and not refine.plainly_regular(best, diagnosis):
        identification = identify(likelihood, best, rng)
        free = identification.free
        best = refine.polish(likelihood, best, free, diagnosis)
        if singular(likelihood, best)[0]:
            raise FitError(explain_unbounded(likelihood, best))
        diagnosis = examine(best)
    diagnosis = refine.follow_ridge(likelihood, best, free, diagnosis)
    if diagnosis.noise > _MOST_NOISE:
        raise FitError(
            f"Rounding error moves the log-likelihood by {diagnosis.noise:.1g} nats at the best "
            "point. If the model can match the data exactly, its likelihood rises without limit: "
            "use fewer parameters, or bound its scale. Otherwise centre and rescale the data."
        )
    if not (best.converged[0] or refine.is_finished(likelihood, best, free, diagnosis)):
        raise FitError(
            f"The ascent stopped at a log-likelihood of {best.value[0]:.6g} without converging, "
            f"in {space.describe(space.continuous)}. Give a start nearer the maximum with "
            "`initvals=`, bound the parameters that drift, or choose a parametrisation in which "
            "they are less dependent."
        )
    best = refine.last_step(likelihood, best, free, diagnosis)
    k = int(free.sum()) + count_choices(likelihood, best.theta[0])
    status, notes = describe(likelihood, summit, best, identification, diagnosis)
    theta, basis, walled = best.theta[0], best.basis[0], bool(best.walled[0])
    return Optimum(likelihood, theta, basis, walled, identification, diagnosis, k, status, notes)


def _at_largest_shape(likelihood: Likelihood, start: np.ndarray) -> Optimum | None:
    """The optimum with log-gamma's arguments capped, if the cap costs next to nothing.

    A hand-written Student t or negative binomial drowns in rounding on the way to its limit.
    """
    if not likelihood.largest_shape(start):
        return None
    capped, tighter = (likelihood.with_shapes_below(_LARGEST_SHAPE / x) for x in (1, 10))
    try:
        optimum = _find(capped, start)
    except FitError:
        return None
    if likelihood.largest_shape(optimum.theta) < _LARGEST_SHAPE / 10:
        return replace(optimum, likelihood=likelihood)
    nearer = maximise(tighter, optimum.theta[None])
    gap = (likelihood.log_likelihood(optimum.theta[None]) - nearer.value)[0] / 9
    if not gap < 1e-5 * likelihood.sample.n:
        return None
    growing = ~np.isclose(nearer.theta[0], optimum.theta, rtol=0.01, atol=0.01)
    note = (
        f"The supremum lies at infinity in {likelihood.space.describe(growing)}. Rounding error "
        f"in the log-probability stops the fit about {max(gap, 1e-7):.1g} nats short of it."
    )
    return replace(optimum, likelihood=likelihood, status=Status.BOUNDARY, notes=(note,))
