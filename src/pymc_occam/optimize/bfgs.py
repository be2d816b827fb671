"""A quasi-Newton ascent of many problems at once.

Each pass of the loop evaluates one trial point for every member that is still climbing, so no
member waits for another's line search. Steps satisfy the weak Wolfe conditions, under which
BFGS also converges at kinks. On smooth problems the curvature is measured afresh from time to
time, and always before a member is called converged.
"""

from dataclasses import dataclass, replace

import numpy as np

from pymc_occam.core.numerics import EPS
from pymc_occam.optimize.curvature import UNDAMPED, measure
from pymc_occam.optimize.objective import Objective

# A member whose line search drowns in rounding error this close to the top has converged.
_GOOD_ENOUGH = 1e-5
# A longer step in a bounded coordinate could fold back through its bound.
_LONGEST_FOLDED_STEP = 1.0
# The usual constants of Wolfe's conditions: the least rise, and the most slope left, as shares.
_SUFFICIENT_RISE, _CURVATURE_CONDITION = 1e-4, 0.9
# A trial that is too short is lengthened by this factor; one too long is cut to between these.
_EXPANSION, _CONTRACTION = 3.0, (0.1, 0.5)
# Trials spent on the curvature condition: more at kinks, where BFGS cannot do without it.
_SMOOTH_TRIALS, _KINKED_TRIALS = 12, 40
# Trials after which a step has been halved past the last digit; and those for leaving a saddle.
_MOST_TRIALS, _SADDLE_TRIALS = 60, 10
# A step is futile if the rise that its slope promises is below this share of the rounding error.
_FUTILE = 1e-3
# With less to gain than this, in nats, the slope alone is slow to lead off a saddle.
_ON_A_SADDLE = 1e-3
# Step lengths outside this range show that the curvature is out of date, as Newton's is one.
_EXPECTED_LENGTHS = (0.05, 20.0)
# The BFGS update is skipped below this curvature along the step, lest the basis lose its rank.
_LEAST_CURVATURE = 1e-10
# Three measurements at one point resolve any conditioning. More stalls than these gain nothing.
_MOST_MEASUREMENTS, _MOST_STALLS = 3, 8
# Elements that can be evaluated in the time that one call's overhead takes.
_CALL_OVERHEAD = 3e4
# An exact Hessian costs, in gradients, about the first number plus the factorisation's time. That
# is the cube of the size over the second, plus the third, in elements evaluated.
_HESSIAN_COST, _FLOPS_PER_ELEMENT, _FACTORISING_OVERHEAD = 3, 500, 1000
# A first guess at a coordinate's scale is at most so many times its own size.
_FIRST_SCALE = 100
# The slopes of an approximate objective still show a gain of this share of its values' error.
_SHARE_OF_NOISE = 1e-2
# Its curvature is no better than so many times that error, and flatter directions would drift.
_NOISY_RIDGE = 10
# A ridge that damps only what is below the resolution of double precision.
NO_RIDGE = 1e-24


@dataclass(frozen=True)
class AscentSettings:
    """How hard to climb.

    Attributes
    ----------
    tolerance
        The gain in nats, as predicted by Newton's method, below which a member is done.
    verify
        Measure the curvature at the end. Safe to omit near a known regular maximum.
    kinks
        Search along the kinks of a likelihood that may have some.
    smooth
        If not, the curvature is measured once and then only learnt from the steps.
    ridge
        Directions flatter than this, relative to the Hessian's diagonal, are damped.
    passes
        The most trial points for any member.
    """

    tolerance: float = 1e-11
    verify: bool = True
    kinks: bool = True
    smooth: bool = True
    ridge: float = 1e-12
    passes: int = 600


class Ascent:
    """The state of each member; `run` leaves the result in `u`, `value` and `converged`.

    A member is `blocked` once it has tried a point at which the objective is not finite.
    """

    def __init__(
        self,
        objective: Objective,
        u: np.ndarray,
        members: np.ndarray,
        basis: np.ndarray | None,
        settings: AscentSettings,
    ) -> None:
        count, size = u.shape
        problem = objective.problem
        noise, share = problem.hints.noise, _SHARE_OF_NOISE if problem.terms.has_gradient else 1
        if problem.hints.full_rank and settings.ridge == AscentSettings.ridge:
            settings = replace(settings, ridge=NO_RIDGE)
        self.settings = replace(
            settings,
            tolerance=max(settings.tolerance, share * noise),
            ridge=max(settings.ridge, _NOISY_RIDGE * noise * (settings.ridge > UNDAMPED)),
        )
        self.objective, self.members = objective, members
        self.u = u.copy()
        self.value, self.gradient = objective(u, members)
        self.active = np.isfinite(self.value) & np.isfinite(self.gradient).all(axis=1)
        self.converged, self.blocked = np.zeros(count, dtype=bool), ~self.active
        self.stale = np.full(count, basis is None)
        if basis is None:
            basis = np.where(u == 0, 1.0, np.minimum(_FIRST_SCALE * np.abs(u), 1 + np.abs(u)))
            basis = basis[:, :, None] * np.eye(size)
        self.basis = np.broadcast_to(basis, (count, size, size)).copy()
        self.saddle = np.zeros(count, dtype=bool)
        self.measurements = np.zeros(count, dtype=int)  # at the present point
        self.steps = np.zeros(count, dtype=int)  # since the last measurement
        self.stalls = np.zeros(count, dtype=int)
        self.noisy = np.zeros(count, dtype=bool)
        self.gain = np.full(count, np.inf)
        # The line search: a direction in the basis, a trial length and a bracket.
        self.heading = np.zeros((count, size))
        self.length, self.short, self.long = np.ones(count), np.zeros(count), np.zeros(count)
        self.trials = np.zeros(count, dtype=int)
        # While calls cost more than arithmetic, Newton's method is free.
        work = count * size * (problem.work if problem.hints.black_box else problem.width)
        work *= 1 if problem.terms.has_gradient else size
        self.steps_between_measurements = int(np.clip(work / _CALL_OVERHEAD, 1, 2 * size))

    def run(self) -> "Ascent":
        self._start_line_search(np.flatnonzero(self.active & ~self.stale))
        for _ in range(self.settings.passes):
            while (stale := np.flatnonzero(self.active & self.stale)).size:
                self._measure(stale)
            climbing = np.flatnonzero(self.active)
            if not climbing.size:
                break
            self._line_search_step(climbing)
        return self

    def _is_due(self, i: np.ndarray, rise: np.ndarray) -> np.ndarray:
        """Whether to measure the curvature again, after a step that gained `rise`."""
        return self.steps[i] >= self.steps_between_measurements

    def _measure(self, i: np.ndarray) -> None:
        found = measure(
            self.objective,
            self.u[i],
            self.members[i],
            self.gradient[i],
            self.basis[i],
            self.settings.ridge,
            self.noisy[i],
        )
        self.basis[i], self.saddle[i], self.steps[i] = found.basis, found.saddle, 0
        self.blocked[i] |= found.shortened
        if found.gradient is not None:
            self.gradient[i] = found.gradient
        if found.exact:
            size, width = self.u.shape[1], self.objective.problem.width
            factorising = size**3 // _FLOPS_PER_ELEMENT + _FACTORISING_OVERHEAD
            self.steps_between_measurements = min(_HESSIAN_COST + factorising // width, 2 * size)
        self.measurements[i] += 1
        self.stale[i] = False
        self._start_line_search(
            i, trusted=found.settled | (self.measurements[i] >= _MOST_MEASUREMENTS)
        )

    def _start_line_search(self, i: np.ndarray, trusted: np.ndarray | bool = False) -> None:
        """Finish the members that are at the top, and start a line search for the others."""
        if not i.size:
            return
        settings = self.settings
        heading = np.vecmat(self.gradient[i], self.basis[i])
        self.gain[i] = gain = 0.5 * np.vecdot(heading, heading)
        level = gain < settings.tolerance
        if settings.verify and settings.smooth:
            self.stale[i] |= level & ~np.asarray(trusted)
        escaping = self.saddle[i] & (gain < _ON_A_SADDLE) & ~self.stale[i]
        heading[escaping, 0] += np.copysign(1.0, heading[escaping, 0])
        self.saddle[i] = escaping
        self._finish(i[level & ~escaping & ~self.stale[i]], converged=True)
        self._finish(i[~np.isfinite(gain)], converged=False)

        folded = np.abs(np.matvec(self.basis[i], heading)[:, self.objective.transform.folded])
        self.heading[i] = heading
        self.length[i] = 1 / np.maximum(1, folded.max(axis=1, initial=0) / _LONGEST_FOLDED_STEP)
        self.short[i], self.long[i], self.trials[i] = 0.0, np.inf, 0

    def _line_search_step(self, i: np.ndarray) -> None:
        """Evaluate each member's trial point, then step to it or adjust the length."""
        length, basis = self.length[i], self.basis[i]
        direction = np.matvec(basis, self.heading[i])
        point = self.u[i] + length[:, None] * direction
        rounding = 4 * EPS * (np.abs(self.value[i]) + self.objective.weights.shape[1])
        rounding += self.objective.problem.hints.noise
        value, gradient = self.objective(point, self.members[i], self.value[i] - 2 * rounding)
        slope, new_slope = np.vecdot(self.gradient[i], direction), np.vecdot(gradient, direction)
        rise = value - self.value[i]
        # Where rounding hides the rise, the slopes still show it.
        hidden = (np.abs(rise) <= rounding) & (np.abs(new_slope) < 0.5 * slope)
        needed = np.where(
            self.saddle[i], self.settings.tolerance + rounding, _SUFFICIENT_RISE * length * slope
        )
        valid = np.isfinite(new_slope + value)
        rose = ((rise > needed) | (hidden & ~self.saddle[i])) & valid
        self.blocked[i] |= ~valid
        self.trials[i] += 1
        patience = _SMOOTH_TRIALS if self.settings.smooth else _KINKED_TRIALS
        steep = (
            (new_slope > _CURVATURE_CONDITION * slope)
            & ~self.saddle[i]
            & (self.trials[i] < patience)
        )
        folded = np.abs(direction[:, self.objective.transform.folded]).max(axis=1, initial=0)
        accept = rose & (~steep | (length * folded > 2 * _LONGEST_FOLDED_STEP))

        short = self.short[i] = np.where(rose, length, self.short[i])
        long = self.long[i] = np.where(rose, self.long[i], length)
        vertex = 0.5 * slope * length / (slope * length - rise)
        parabola = np.fmin(np.fmax(vertex, _CONTRACTION[0]), _CONTRACTION[1])
        bisected = np.where(self.trials[i] + 1 < patience, (short + long) / 2, short)
        bracketed = np.where(short > 0, bisected, length * parabola)
        self.length[i] = np.where(np.isinf(long), _EXPANSION * length, bracketed)

        futile = (length * slope < _FUTILE * rounding) | (self.trials[i] > _MOST_TRIALS)
        futile = np.where(self.saddle[i], self.trials[i] > _SADDLE_TRIALS, futile)
        self._stall(i[~rose & futile])
        if accept.any():
            self._step(i[accept], length[accept], point[accept], value[accept], gradient[accept])

    def _step(
        self,
        i: np.ndarray,
        length: np.ndarray,
        point: np.ndarray,
        value: np.ndarray,
        gradient: np.ndarray,
    ) -> None:
        """Move, and apply the BFGS update to the basis in its product form."""
        basis, step = self.basis[i], length[:, None] * self.heading[i]
        change = np.vecmat(self.gradient[i] - gradient, basis)
        bend, distance = np.vecdot(step, change)[:, None], np.vecdot(step, step)[:, None]
        update = np.where(
            bend > _LEAST_CURVATURE * distance, step / np.sqrt(bend * distance) - change / bend, 0
        )
        self.basis[i] = basis + np.matvec(basis, step)[:, :, None] * update[:, None, :]
        rise = value - self.value[i]
        self.u[i], self.value[i], self.gradient[i] = point, value, gradient
        self.steps[i] += 1
        self.measurements[i], self.saddle[i] = 0, False
        if self.settings.smooth:
            shortest, longest = _EXPECTED_LENGTHS
            poor_model = ((length < shortest) | (length > longest)) & (self.steps[i] > 2)
            self.stale[i] = poor_model | self._is_due(i, rise)
        self._start_line_search(i[~self.stale[i]])

    def _stall(self, i: np.ndarray) -> None:
        """The line search failed: measure the curvature again, or give up if that was done."""
        if not i.size:
            return
        if not self.settings.smooth:
            self._finish(i, converged=True)
            return
        self.stalls[i] += 1
        self.noisy[i] |= (self.stalls[i] > 1) & (self.gain[i] > _GOOD_ENOUGH)
        exhausted = (self.measurements[i] >= _MOST_MEASUREMENTS) | (self.stalls[i] > _MOST_STALLS)
        self.stale[i[~exhausted]] = True
        self._finish(i[exhausted], converged=self.gain[i[exhausted]] < _GOOD_ENOUGH)

    def _finish(self, i: np.ndarray, converged: np.ndarray | bool) -> None:
        self.active[i], self.converged[i] = False, converged
