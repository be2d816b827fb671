"""Local maximisation from each of a batch of starts.

Smooth problems take one quasi-Newton ascent. Those with kinks are restarted until they gain
nothing, and those with inequality constraints follow the central path of a logarithmic barrier.
"""

from dataclasses import dataclass, fields, replace

import numpy as np

from pymc_occam.core.differences import generic_direction
from pymc_occam.core.differentiable import Composition, select_data
from pymc_occam.core.likelihood import Problem
from pymc_occam.core.observed import Data
from pymc_occam.optimize.bfgs import Ascent, AscentSettings
from pymc_occam.optimize.gauss_newton import GaussNewtonAscent, GaussNewtonObjective
from pymc_occam.optimize.objective import FeasibilityObjective, Objective

# The barrier's weights, each about the nats that one active constraint then costs.
_BARRIERS = (1e-2, 1e-4, 1e-6, 1e-8, 1e-10)
# An ascent has met a constraint if one is broken by a move of this share of its coordinates' size
# and of the way that they came. At the origin the move is the second number.
_TOUCHING, _LEAST_MOVE = 1e-4, 1e-8
# An active constraint's slack shrinks at least as the root of the barrier's weight: by 10 a stage.
_ACTIVE_SHRINKAGE = 0.15
# Where there may be kinks: the passes of the first, smooth ascent; and the restarts after it.
_NEWTON_PASSES, _MOST_RESTARTS = 60, 8
# Forward differences show no smaller gain; and Gauss-Newton steps that need more passes are poor.
_LINEARISED_TOLERANCE, _LINEARISED_PASSES = 1e-6, 100


@dataclass(frozen=True, eq=False)
class Maxima:
    """For each member of a batch, where its ascent ended.

    Attributes
    ----------
    value
        The weighted sum of the terms, without the sample's offsets.
    basis
        Columns one standard error long, in the transformed free coordinates.
    constrained
        An inequality constraint is active.
    """

    theta: np.ndarray
    value: np.ndarray
    converged: np.ndarray
    basis: np.ndarray
    constrained: np.ndarray

    @classmethod
    def at(cls, starts: np.ndarray, size: int) -> "Maxima":
        """Before any ascent in so many free coordinates."""
        count = len(starts)
        converged, constrained = np.zeros((2, count), dtype=bool)
        basis = np.zeros((count, size, size))
        return cls(starts.copy(), np.empty(count), converged, basis, constrained)

    def __getitem__(self, members: np.ndarray | list[int]) -> "Maxima":
        return Maxima(*(getattr(self, part.name)[members] for part in fields(self)))

    def __setitem__(self, members: np.ndarray, other: "Maxima") -> None:
        for part in fields(self):
            getattr(self, part.name)[members] = getattr(other, part.name)

    def __add__(self, other: "Maxima") -> "Maxima":
        pairs = ((getattr(self, part.name), getattr(other, part.name)) for part in fields(self))
        return Maxima(*(np.concatenate(pair) for pair in pairs))

    def record(self, ascent: Ascent) -> None:
        """Take over the ends of the members that an ascent has moved."""
        i = ascent.members
        self.theta[i] = ascent.objective.to_box(ascent.u, i)
        self.value[i], self.converged[i] = ascent.value, ascent.converged
        # An ascent may end on a mirror image of the transform's principal branch.
        self.basis[i] = ascent.basis * ascent.objective.transform.orientation(ascent.u)[:, :, None]


def maximise(
    problem: Problem,
    starts: np.ndarray,
    weights: np.ndarray,
    *,
    data: Data | None = None,
    basis: np.ndarray | None = None,
    free: np.ndarray | None = None,
    settings: AscentSettings | None = None,
) -> Maxima:
    """Climb from each row of `starts`, under that row of `weights` and of `data`.

    Parameters
    ----------
    basis
        From an earlier maximum nearby, which saves measuring the curvature first.
    free
        Mask of the coordinates to move; by default all that are continuous.
    """
    settings = settings or AscentSettings()
    free = problem.space.continuous if free is None else free
    objective = Objective(problem, starts, free, weights, data)
    found, everyone = Maxima.at(starts, free.sum()), np.arange(len(starts))
    if not free.any():
        found.value[:] = problem.value(starts, weights, data)
        found.converged[:] = np.isfinite(found.value)
        return found

    with np.errstate(all="ignore"):
        constraints = problem.constraints
        if constraints and (constraints.edges or constraints.declared):
            _log_barrier(objective, everyone, found, settings)
            return found
        if composition := problem.hints.smooth and problem.composition():
            everyone = _gauss_newton(objective, composition, found, settings)
            if not everyone.size:
                return found
            basis = found.basis[everyone]
        blocked = _climb(objective, everyone, found, basis, settings)
        if blocked.size and constraints:
            _retry_with_barrier(objective, blocked, found, settings)
    return found


@np.errstate(all="ignore")
def central_point(objective: Objective, barrier: float) -> Maxima:
    """The maximum under a barrier of one weight, near the constrained one in `objective.pinned`.

    As the weight vanishes, its curvature becomes that along the active constraints.
    """
    found, member = Maxima.at(objective.pinned, objective.free.sum()), np.zeros(1, dtype=int)
    _climb(replace(objective, barrier=barrier), member, found, None, AscentSettings())
    return found


def _climb(
    objective: Objective,
    members: np.ndarray,
    found: Maxima,
    basis: np.ndarray | None,
    settings: AscentSettings,
) -> np.ndarray:
    """Climb from the points of `found` and update it. Gives the members that met invalid points."""

    def ascend(i: np.ndarray, basis: np.ndarray | None, settings: AscentSettings) -> Ascent:
        return Ascent(objective, objective.to_free(found.theta[i]), i, basis, settings).run()

    if objective.problem.hints.smooth or not settings.kinks:
        found.record(ascent := ascend(members, basis, settings))
        return members[ascent.blocked]
    # A kink may never be met, so Newton's method has the first try.
    newton = replace(settings, passes=min(settings.passes, _NEWTON_PASSES))
    found.record(ascent := ascend(members, basis, newton))
    blocked = members[ascent.blocked]
    size = found.basis.shape[1]
    rough = replace(settings, smooth=False, passes=settings.passes * (2 + size // 2))
    members = members[np.isfinite(found.value[members])]
    # No test of the gradient holds at a kink: a maximum is where a fresh ascent gains nothing.
    for _ in range(_MOST_RESTARTS):
        if not members.size:
            break
        before = found[members]
        u = objective.to_free(before.theta)
        ascent = ascend(members, _rough_basis(objective, u, members), rough)
        found.record(ascent)
        blocked = np.union1d(blocked, members[ascent.blocked])
        moved = ascent.active | (ascent.value - before.value > 1e3 * settings.tolerance)
        still = before.converged & ~moved
        found.basis[members[still]] = before.basis[still]
        members = members[moved]
    found.converged[members] = False
    return blocked


def _gauss_newton(
    objective: Objective, composition: Composition, found: Maxima, settings: AscentSettings
) -> np.ndarray:
    """Climb by Gauss-Newton steps. Gives the members that need the exact slopes and curvature."""
    state = {part.name: getattr(objective, part.name) for part in fields(objective)}
    linearised = GaussNewtonObjective(**state, composition=composition)
    rough = replace(
        settings,
        tolerance=max(settings.tolerance, _LINEARISED_TOLERANCE),
        verify=True,
        passes=min(settings.passes, _LINEARISED_PASSES),
    )
    everyone, u = np.arange(len(found.value)), objective.to_free(found.theta)
    found.record(ascent := GaussNewtonAscent(linearised, u, everyone, None, rough).run())
    unfinished = ~ascent.converged & (~ascent.active | (rough.passes < settings.passes))
    exact = settings.verify and settings.tolerance <= _LINEARISED_TOLERANCE
    at_an_edge = ascent.blocked & bool(objective.problem.constraints)
    return everyone[np.isfinite(ascent.value) & (exact | unfinished | at_an_edge)]


def _rough_basis(objective: Objective, u: np.ndarray, members: np.ndarray) -> np.ndarray:
    """A diagonal basis scaled to the step that changes the objective by about a nat."""
    count, size = u.shape
    value = objective.value(u, members)
    steps = 1e-2 * np.where(u == 0, 1.0, np.abs(u))
    for _ in range(6):
        points = u[:, None, :] + steps[:, :, None] * np.eye(size)
        moved = objective.value(points.reshape(-1, size), np.repeat(members, size))
        change = np.abs(moved.reshape(count, size) - value[:, None])
        steps *= np.where(change == 0, 1.0, np.clip(change**-0.5, 1e-2, 1e2))
    return steps[:, :, None] * np.eye(size)


def _log_barrier(
    objective: Objective, members: np.ndarray, found: Maxima, settings: AscentSettings
) -> None:
    """Maximise under inequality constraints by a log-barrier method."""
    _step_inside(objective, members, found)
    values: list[np.ndarray] = []
    basis, distances, on_path = None, [], np.zeros(len(members), dtype=bool)
    constraints, data = objective.problem.constraints, select_data(objective.data, members)
    assert constraints is not None
    for barrier in _BARRIERS:
        # Many constraints close together push harder than one, so the values decide when to stop.
        if len(values) > 2 and not np.any(values[-1] - values[-2] > 1e3 * settings.tolerance):
            break
        weaker = replace(settings, tolerance=1e-2 * barrier, verify=barrier == _BARRIERS[0])
        _climb(replace(objective, barrier=barrier), members, found, basis, weaker)
        if not values:  # A start that could not be brought inside has no value.
            feasible = np.isfinite(found.value[members])
        basis = found.basis[members]
        values.append(objective.value(objective.to_free(found.theta[members]), members))
        distances.append(constraints.slack(found.theta[members], data))
        on_path |= found.converged[members]
    found.value[members] = np.where(feasible, values[-1], -np.inf)
    # The last barriers press closer to a constraint than rounding allows, so the path decides.
    found.converged[members] = on_path & (np.abs(values[-1] - values[-2]) < 1e-2)
    found.constrained[members] = (distances[-1] < _ACTIVE_SHRINKAGE * distances[1]).any(axis=1)


def _retry_with_barrier(
    objective: Objective, members: np.ndarray, found: Maxima, settings: AscentSettings
) -> None:
    """Start again, with a barrier, the ascents that ended at the edge of a valid range.

    Their own verdict is worthless: steps that shrink against an edge look like convergence.
    """
    constraints, data = objective.problem.constraints, select_data(objective.data, members)
    assert constraints is not None
    u, start = (objective.to_free(x[members]) for x in (found.theta, objective.pinned))
    move = (_TOUCHING * (np.abs(u) + np.abs(u - start)) + _LEAST_MOVE) * generic_direction(
        u.shape[1]
    )
    around = (objective.to_box(u + side * move, members) for side in (1, -1))
    members = members[np.any([constraints.slack(x, data) < 0 for x in around], axis=(0, 2))]
    if not members.size:
        return
    again = found[np.arange(len(found.value))]
    again.theta[members] = objective.pinned[members]
    _log_barrier(objective, members, again, settings)
    # The last barrier may still hold a point this far below the constraint's own height.
    shortfall = max(1e-6, 100 * settings.tolerance)
    higher = again.value > found.value + shortfall
    better = members[
        (higher | (again.converged & (again.value >= found.value - shortfall)))[members]
    ]
    found[better] = again[better]


def _step_inside(objective: Objective, members: np.ndarray, found: Maxima) -> None:
    """Make the starts strictly feasible, by least squares on the constraints that they break."""
    constraints = objective.problem.constraints
    assert constraints is not None
    for share in (0.3, 1e-2, 1e-4):
        u = objective.to_free(found.theta[members])
        # A tiny shift tells a start on a constraint from a slack that is zero everywhere.
        u = u + 1e-9 * (np.abs(u) + 1e-3) * generic_direction(u.shape[1])
        found.theta[members] = objective.to_box(u, members)
        slack = constraints.slack(found.theta[members], select_data(objective.data, members))
        depth = -np.where(slack == 0, np.inf, np.nan_to_num(slack, nan=np.inf)).min(axis=1)
        members, u, depth = members[depth > 0], u[depth > 0], depth[depth > 0]
        if not members.size:
            return
        clearance = np.ones(len(found.value))
        clearance[members] = share * np.maximum(depth, 1e-3)
        state = {part.name: getattr(objective, part.name) for part in fields(objective)}
        settings = AscentSettings(tolerance=1e-4, verify=False, ridge=1e-4, passes=100)
        ascent = Ascent(
            FeasibilityObjective(**state, clearance=clearance), u, members, None, settings
        ).run()
        found.theta[members] = objective.to_box(ascent.u, members)
