"""From a likelihood to its supremum, with the number of parameters and an honest status."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np

from pymc_occam.errors import FitError, UnsupportedModelError
from pymc_occam.likelihood.ascent import Settings
from pymc_occam.likelihood.curvature import amplification
from pymc_occam.likelihood.diagnose import Diagnosis, diagnose
from pymc_occam.likelihood.maximise import Maxima, maximise
from pymc_occam.likelihood.objective import Objective
from pymc_occam.likelihood.protocol import Likelihood
from pymc_occam.likelihood.rank import Identification, count_choices, identify
from pymc_occam.likelihood.search import Summit, search
from pymc_occam.likelihood.singularities import explain_unbounded, singular
from pymc_occam.likelihood.space import MOST_FITTED

# Once redundant coordinates are held, no direction needs damping.
POLISHING = Settings(ridge=1e-24)
_MOST_NOISE = 0.08


class Status(StrEnum):
    """What kind of maximum was found."""

    OK = "ok"
    BOUNDARY = "boundary"
    NON_REGULAR = "non-regular"
    LOCAL = "local"
    FAILED = "failed"

    def __repr__(self) -> str:
        return repr(self.value)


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
        return _objective(self.likelihood, self.theta, self.identification.free)

    @property
    def has_curvature(self) -> bool:
        """Whether `basis` describes the likelihood near the maximum."""
        return not (self.walled or self.diagnosis.kinked.any())

    def along_basis(self, step: float) -> np.ndarray:
        """The points `step` standard errors along each column of the basis, (k, p)."""
        u = self.objective.to_free(self.theta[None]) + step * self.basis.T
        return self.objective.to_box(u, np.zeros(len(u), dtype=int))


def find_optimum(likelihood: Likelihood, start: np.ndarray | None = None) -> Optimum:
    """Search, count, polish and diagnose. The same likelihood always gives the same result."""
    if known := likelihood.known_optimum():
        return known
    space, rng = likelihood.space, np.random.default_rng(0)
    if space.size > MOST_FITTED:
        raise UnsupportedModelError(
            f"The model has {space.size:,} parameters, and the limit is {MOST_FITTED:,}. If most "
            "are group effects, give them a shared prior with a free scale so that they are "
            "integrated out."
        )
    summit = search(likelihood, space.start if start is None else start, rng)
    best = summit.best

    def examine(point: Maxima, free: np.ndarray) -> Diagnosis:
        objective = _objective(likelihood, point.theta[0], free)
        return diagnose(objective, point.basis[0], bool(point.walled[0]))

    identification = Identification(space.continuous, np.empty((0, space.size)), best.theta[0])
    diagnosis = examine(best, space.continuous)
    if space.continuous.any() and not _plainly_regular(best, diagnosis):
        identification = identify(likelihood, best, rng)
        best = _polish(likelihood, best, identification.free, diagnosis)
        if singular(likelihood, best)[0]:
            raise FitError(explain_unbounded(likelihood, best))
        diagnosis = examine(best, identification.free)
    if diagnosis.noise > _MOST_NOISE:
        raise FitError(
            f"Rounding error moves the log-likelihood by {diagnosis.noise:.1g} nats at the best "
            "point. If the model can match the data exactly, its likelihood rises without limit: "
            "use fewer parameters, or bound its scale. Otherwise centre and rescale the data."
        )
    if not (best.converged[0] or _is_finished(likelihood, best, identification.free, diagnosis)):
        raise FitError(
            f"The ascent stopped at a log-likelihood of {best.value[0]:.6g} without converging, "
            f"in {space.describe(space.continuous)}. Give a start nearer the maximum with "
            "`initvals=`, bound the parameters that drift, or choose a parametrisation in which "
            "they are less dependent."
        )
    best = _last_step(likelihood, best, identification.free, diagnosis)
    k = int(identification.free.sum()) + count_choices(likelihood, best.theta[0])
    status, notes = _describe(likelihood, summit, best, identification, diagnosis)
    theta, basis, walled = best.theta[0], best.basis[0], bool(best.walled[0])
    return Optimum(likelihood, theta, basis, walled, identification, diagnosis, k, status, notes)


def _objective(likelihood: Likelihood, theta: np.ndarray, free: np.ndarray) -> Objective:
    return Objective(likelihood, theta[None], free, likelihood.sample.counts[None])


def _plainly_regular(best: Maxima, diagnosis: Diagnosis) -> bool:
    """An interior, well-conditioned maximum proves that every parameter is identified."""
    flagged = diagnosis.on_bound | diagnosis.runaway | diagnosis.kinked
    if flagged.any() or best.walled[0] or not best.converged[0]:
        return False
    return bool(np.linalg.norm(amplification(best.basis[0]), axis=1).max() < 100)


def _polish(likelihood: Likelihood, best: Maxima, free: np.ndarray, found: Diagnosis) -> Maxima:
    """Climb on without damping, moving only the identified coordinates."""
    same = free.sum() == best.basis.shape[1]
    if same and found.noise > 1e-4 and not found.runaway.any():
        return best
    polished = maximise(likelihood, best.theta, free=free, settings=POLISHING)
    worse = polished.value[0] < best.value[0] - 1e-7 or not polished.converged[0]
    return best if same and best.converged[0] and worse else polished


def _last_step(likelihood: Likelihood, best: Maxima, free: np.ndarray, found: Diagnosis) -> Maxima:
    """One more Newton step doubles the estimate's digits, though no gain can be seen."""
    if not free.any() or best.walled[0] or (found.on_bound | found.runaway | found.kinked).any():
        return best
    objective, member = _objective(likelihood, best.theta[0], free), np.zeros(1, dtype=int)
    u, basis = objective.to_free(best.theta), best.basis[0]
    u = u + objective(u, member)[1] @ basis @ basis.T
    if objective.value(u, member)[0] >= best.value[0] - 1e-10 - found.noise:
        best.theta[:] = objective.to_box(u, member)
        found.snapped[:] = best.theta[0]
    return best


def _is_finished(likelihood: Likelihood, best: Maxima, free: np.ndarray, found: Diagnosis) -> bool:
    """Whether an ascent that did not converge has nothing left to gain."""
    if found.runaway.any():
        # On a curved ridge to infinity the ascent never ends, but its gains die away.
        return bool(maximise(likelihood, best.theta).value[0] - best.value[0] < 1e-4)
    objective = _objective(likelihood, best.theta[0], free)
    slope = objective(objective.to_free(best.theta), np.zeros(1, dtype=int))[1] @ best.basis[0]
    return bool(np.sum(slope**2) / 2 < min(found.noise, 0.01)) and not found.kinked.any()


def _describe(
    likelihood: Likelihood,
    summit: Summit,
    best: Maxima,
    identification: Identification,
    diagnosis: Diagnosis,
) -> tuple[Status, tuple[str, ...]]:
    """The most serious status that applies, and a note for each thing that was seen."""
    space, walls = likelihood.space, likelihood.walls
    name = space.describe
    edges = ", ".join(map(repr, walls.edges)) if walls else ""
    limits = ", ".join(map(repr, walls.constraints)) if walls else ""
    redundant = np.abs(identification.null).sum(axis=0) > 0
    findings: list[tuple[bool | np.bool, Status, str]] = [
        (
            summit.unbounded,
            Status.LOCAL,
            "The likelihood is unbounded: it rises without limit as a scale or an edge closes in "
            "on single observations. This is the best regular maximum in "
            f"{name(space.continuous)}.",
        ),
        (
            bool(edges),
            Status.NON_REGULAR,
            f"The support of {edges} depends on the parameters ({name(space.continuous)}), so the "
            "large-sample theory behind AIC, BIC and standard errors may not hold.",
        ),
        (
            diagnosis.on_bound.any(),
            Status.BOUNDARY,
            f"The estimate of {name(diagnosis.on_bound)} is held by a bound of its prior. If that "
            "bound is not meant, widen the prior.",
        ),
        (
            diagnosis.runaway.any(),
            Status.BOUNDARY,
            f"The supremum lies at infinity or on a plateau in {name(diagnosis.runaway)}: the "
            "log-likelihood is its limit, and the estimate is only a point on the way.",
        ),
        (
            bool(best.walled[0]) and not edges,
            Status.BOUNDARY,
            f"The estimate of {name(space.continuous)} is held by "
            + (f"the constraint {limits}." if limits else "the valid range of a distribution."),
        ),
        (
            diagnosis.kinked.any(),
            Status.OK,
            f"The maximum is a corner of the likelihood in {name(diagnosis.kinked)}, where "
            "curvature gives no standard errors.",
        ),
        (
            redundant.any(),
            Status.OK,
            f"The data cannot identify {name(redundant)} separately: k leaves out "
            f"{len(identification.null)}, and those estimates are one choice of many.",
        ),
        (
            bool(space.choices),
            Status.OK,
            f"Every value of {name(~space.continuous)} was tried. Each such parameter counts once "
            "in k, which may understate the freedom of a search.",
        ),
        (
            summit.lonely,
            Status.OK,
            "The likelihood has several maxima, and only one start led to this one. A higher one "
            "may exist: try others with `initvals=`.",
        ),
        (
            diagnosis.noise > 1e-4,
            Status.OK,
            f"Rounding error limits the log-likelihood to about {diagnosis.noise:.1g} nats.",
        ),
    ]
    seen = [(status, note) for found, status, note in findings if found]
    return (seen[0][0] if seen else Status.OK), tuple(note for _, note in seen)
