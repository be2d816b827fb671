"""Exact cross-validation of a fitted model, by refits in which the held-out units have no weight.

If thousands of units are left out one at a time, a polynomial in the parameters predicts each
refit. It is trusted only for units that are less influential than a whole block of units on which
it has agreed with true refits.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array

from pymc_occam.core.differences import central_jacobian
from pymc_occam.core.differentiable import select, select_data, weighted_sum
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.numerics import IN_MEMORY, chunks
from pymc_occam.core.observed import Data
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.maximise import maximise
from pymc_occam.optimize.optimum import Optimum
from pymc_occam.optimize.refit import Refits, Refitter, by_counting
from pymc_occam.optimize.surrogate import PolynomialSurrogate
from pymc_occam.runtime import Runner
from pymc_occam.selection.folds import Folds
from pymc_occam.selection.units import Units

# A held-out score is first order in a refit's error, and a sum of thousands of them is wanted.
_EXACT = AscentSettings(tolerance=1e-13)
# The elements that one evaluation of all refits may touch, which take several minutes in all.
MOST_WORK = 2e10
# With so many folds a polynomial pays. It is fitted this many standard errors from the maximum,
# and its errors over all units may add up to this many nats.
_MANY_FOLDS, _SPREAD, _TOLERANCE = 200, 0.05, 1e-4
_FIRST_BLOCK = 16
# A term that falls by so many nats when it is held out may be on its way to -inf.
_STEEP_FALL = 4.0
# In nats: refits that differ by rounding alone.
_EQUAL = 1e-9
# A fall in which a nat is lost to rounding comes from a scale that has collapsed to zero.
_ENDLESS_FALL = 1e16
# A constraint with less slack than this may be holding a refit.
_TOUCHING = 1e-6
# A fold with all but this share of the information on some direction leaves none for a refit.
_NO_INFORMATION = 1e-7


class HeldOut(NamedTuple):
    """By atom: how far a unit's log score falls when it is held out; and why, if that is NaN.

    `lacking` masks the coordinates of which some fold holds all that is known.
    """

    optimism: np.ndarray
    unseen: np.ndarray
    lacking: np.ndarray


@dataclass(frozen=True)
class CrossValidator:
    """`members` is as `Units.members` gives it."""

    refitter: Refitter
    members: csr_array

    @classmethod
    def of(
        cls, optimum: Optimum, name: str, units: Units, folds: Folds | None = None
    ) -> "CrossValidator":
        """For some folds of the observed data; with none, for `on_new_data`."""
        if _is_series(optimum.likelihood, units):
            raise UnsupportedModelError(
                "The observations are a series: in one of the candidates each is a covariate of "
                'later ones, and so cannot be held out. Use penalty="snml", which predicts each '
                'from those before it, or "evidence".'
            )
        count = np.inf if folds is None else folds.held.shape[0]
        refitter = Refitter.of(optimum, new_data=folds is None, count=count)
        return cls(replace(refitter, settings=_EXACT), units.members(name))

    @property
    def likelihood(self) -> Likelihood:
        return self.refitter.optimum.likelihood

    def __call__(self, folds: Folds, runner: Runner) -> HeldOut:
        held, count = folds.held, folds.held.shape[0]
        falls, pending = np.zeros(count), np.arange(count)
        if folds.one_at_a_time and count > _MANY_FOLDS and (predicted := self._predicted()):
            falls, pending = self._confirmed(held, *predicted)
        if len(pending) * self.likelihood.width > MOST_WORK:
            raise UnsupportedModelError(
                f"{len(pending):,} refits of so large a model would take too long. Give `folds` a "
                "small number, such as 10."
            )
        blocks = [held[pending[x]] for x in chunks(len(pending), 1, self.refitter.block_size)]
        sums = sum(runner.map(CrossValidator.summed_falls, self, blocks, description="Refitting"))
        if folds.one_at_a_time:
            falls[pending] = 0.0
            sums = sums + falls
        blind, lacking = self.blind_folds(held)
        unseen = held.T @ blind > 0
        return HeldOut(np.where(unseen, np.nan, sums / held.sum(axis=0)), unseen, lacking)

    def on_new_data(
        self, data: Data, counts: np.ndarray, fitted: np.ndarray, by_trial: bool
    ) -> np.ndarray:
        """The penalty of each of a batch of data sets, from its terms' counts and its estimate."""
        counts = np.broadcast_to(counts, (len(fitted), counts.shape[1]))
        # New data have trials in other cells, but the same rows and groups.
        units = eye_array(counts.shape[1], format="csr") if by_trial else self.members
        copies = counts if by_trial else np.ones((len(fitted), units.shape[0]))
        sets, folds = np.nonzero(copies)
        totals = np.zeros(len(fitted))
        for part in chunks(len(sets), 1, self.refitter.block_size):
            i, fold = sets[part], folds[part]
            left_out = units[fold].toarray()
            falls = self.falls(counts[i], left_out, fitted[i], select_data(data, i), fitted[i])
            np.add.at(totals, i, copies[i, fold] * np.vecdot(left_out, falls))
        return totals

    def summed_falls(self, held: csr_array, near: np.ndarray | None = None) -> np.ndarray:
        """By atom, the total fall of the scores of those of its units that some folds hold out."""
        likelihood, optimum = self.likelihood, self.refitter.optimum
        left_out = (held @ self.members).toarray()
        falls = self.falls(likelihood.counts(), left_out, optimum.theta_hat[None], None, near)
        fold, atom = held.nonzero()
        own = (self.members @ falls.T)[atom, fold] * held[fold, atom]
        return np.bincount(atom, own, held.shape[1])

    @np.errstate(all="ignore")
    def falls(
        self,
        counts: np.ndarray,
        left_out: np.ndarray,
        fitted: np.ndarray,
        data: Data | None = None,
        near: np.ndarray | None = None,
    ) -> np.ndarray:
        """How far each held-out term falls from `fitted` to each refit; NaN if that fails."""
        likelihood, weights, out = self.likelihood, np.maximum(counts - left_out, 0.0), left_out > 0
        before = likelihood.terms_at(fitted, data)
        refits = self._first_of_ties(self.refitter(weights, data, near), weights, data)
        falls = np.where(out, before - likelihood.terms_at(refits.theta, data), 0.0)
        if (i := np.flatnonzero((falls > _STEEP_FALL).any(axis=1))).size:
            own = Refits(*(x[i] for x in refits))
            endless = self._still_falling(own, select(fitted, i), weights[i], select_data(data, i))
            falls[i] = np.where(endless & out[i], np.inf, falls[i])
        falls[falls > _ENDLESS_FALL] = np.inf
        if likelihood.constraints:
            falls[self._held_by_left_out(refits, weights, data) & out] = np.inf
        return np.where(out & (~refits.converged[:, None] | np.isnan(falls)), np.nan, falls)

    def _first_of_ties(self, refits: Refits, weights: np.ndarray, data: Data | None) -> Refits:
        """Move each change point to the lowest place that fits the other rows as well.

        Only a held-out row tells those places apart, and the refit began where it had put it.
        """
        likelihood, theta = self.likelihood, refits.theta.copy()
        for index, values in {**likelihood.space.choices, **likelihood.space.breakpoints}.items():
            going, places = np.arange(len(theta)), np.sort(values)
            while (going := going[theta[going, index] > places[0]]).size:
                moved = theta[going]
                moved[:, index] = places[np.searchsorted(places, moved[:, index]) - 1]
                height = likelihood.value(moved, weights[going], select_data(data, going))
                tied = np.abs(height - refits.value[going]) < _EQUAL
                going = going[tied]
                theta[going] = moved[tied]
        return refits._replace(theta=theta)

    def _still_falling(
        self, refits: Refits, fitted: np.ndarray, weights: np.ndarray, data: Data | None
    ) -> np.ndarray:
        """Mask of the terms that are far lower at another point that fits the rest as well.

        The refit is then only on its way to infinity or to a bound, where they are -inf.
        """
        likelihood, space = self.likelihood, self.likelihood.space
        onward = np.clip(2 * refits.theta - fitted, space.lower, space.upper)
        onward = np.where(space.continuous, onward, refits.theta)
        again = maximise(likelihood, onward, weights, data=data, settings=_EXACT).theta
        terms = likelihood.terms_at(refits.theta, data)
        falling = np.zeros(weights.shape, dtype=bool)
        for theta in (again, space.onto_bounds(refits.theta)):
            others = likelihood.terms_at(theta, data)
            level = np.abs(weighted_sum(others, weights) - refits.value) < 1e-6
            falling |= level[:, None] & (others < terms - 1)
        return falling

    def _held_by_left_out(
        self, refits: Refits, weights: np.ndarray, data: Data | None
    ) -> np.ndarray:
        """Mask of the terms that the true refit makes impossible.

        A row's constraint holds whatever its weight, so a step past it shows what it has cost.
        """
        likelihood, space = self.likelihood, self.likelihood.space
        assert likelihood.constraints is not None
        barred = np.zeros(weights.shape, dtype=bool)
        slack = np.abs(likelihood.constraints.slack(refits.theta, data))
        i = np.flatnonzero(((slack < _TOUCHING) & (slack > 0)).any(axis=1))
        theta, own = refits.theta[i], select_data(data, i)
        for step in np.vstack([np.eye(space.size), -np.eye(space.size)]) if i.size else ():
            moved = theta + step * space.continuous * 10 * _TOUCHING * (1 + np.abs(theta))
            terms = likelihood.terms_at(np.clip(moved, space.lower, space.upper), own)
            gains = weighted_sum(terms, weights[i]) > refits.value[i] + 1e-7
            barred[i] |= gains[:, None] & ~(terms > -np.inf)
        return barred

    def _predicted(self) -> tuple[np.ndarray, np.ndarray] | None:
        """For each atom with one unit held out, the fall of its score and the refit."""
        optimum = self.refitter.optimum
        simple = self.refitter.is_regular and not (
            len(self.refitter.rivals) or self.refitter.rugged
        )
        if not simple or by_counting(self.likelihood) or self.likelihood.hints.noise:
            return None
        if (surrogate := PolynomialSurrogate.of(optimum, _SPREAD)) is None:
            return None
        total, falls, steps = self.likelihood.observed.counts @ surrogate.coefficients, [], []
        for part in chunks(self.members.shape[0], len(total) * len(optimum.basis), IN_MEMORY):
            own = self.members[part] @ surrogate.coefficients
            steps.append(surrogate.steps(total - own, rounds=20, most_change=1e-7))
            falls.append(own[:, 0] - surrogate.values(own, steps[-1]))
        return np.concatenate(falls), optimum.displaced(np.nan_to_num(np.vstack(steps)))

    def _confirmed(
        self, held: csr_array, falls: np.ndarray, near: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The falls, with true refits from the greatest down; and the folds that still need one."""
        pending, size = np.argsort(-np.nan_to_num(falls, nan=np.inf)), _FIRST_BLOCK
        while len(pending) and size <= self.refitter.block_size:
            block, pending = pending[:size], pending[size:]
            true = self.summed_falls(held[block], near[block])[block]
            errors, falls[block], size = np.abs(true - falls[block]), true, 2 * size
            if (
                np.median(errors) * len(pending) < _TOLERANCE
                and errors[len(block) // 2 :].max() < _TOLERANCE
            ):
                return falls, pending[:0]
        return falls, pending

    @np.errstate(all="ignore")
    def blind_folds(self, held: csr_array) -> tuple[np.ndarray, np.ndarray]:
        """The folds without which some direction has no data; and the coordinates that it moves.

        Such a fold has a leverage of one in the terms' Jacobian, at points in general position.
        """
        likelihood, space = self.likelihood, self.likelihood.space
        counts, blind = likelihood.observed.counts, np.zeros(held.shape[0], dtype=bool)
        lacking = np.zeros(space.size, dtype=bool)
        shares = csr_array((held @ self.members) / np.maximum(counts, 1e-300))
        if by_counting(likelihood) or not space.continuous.any():
            return blind, lacking
        slopes = _slopes(self.refitter.optimum)
        norms = np.linalg.norm(slopes, axis=(0, 1))
        slopes = slopes / np.where(norms, norms, 1.0)
        values, axes = np.linalg.eigh(np.tensordot(slopes, slopes, ((0, 1), (0, 1))))
        whitener = (axes / np.sqrt(np.abs(values)))[:, values > 1e-9]
        white = slopes @ whitener
        for fold in np.flatnonzero(shares @ np.sum(white**2, axis=(0, 2)) > 1 - _NO_INFORMATION):
            row = shares[[fold]]
            own = (white[:, row.indices] * np.sqrt(row.data)[:, None]).reshape(-1, white.shape[2])
            _, sizes, directions = np.linalg.svd(own, full_matrices=False)
            moves = np.abs(directions[sizes**2 > 1 - _NO_INFORMATION] @ whitener.T)
            blind[fold] = len(moves) > 0
            lacking |= (moves > 1e-3 * moves.max(axis=1, keepdims=True)).any(axis=0)
        return blind, lacking


def _is_series(likelihood: Likelihood, units: Units) -> bool:
    """Whole people may be held out of a model in which each one's outcomes feed back."""
    if any(outcome.is_series for outcome in likelihood.observed.outcomes):
        return True
    if units.name == "group":
        return False
    try:
        return likelihood.structure().is_series
    except UnsupportedModelError:
        # It has latent variables or is fitted by counting, and so has no structure to ask.
        return False


def _slopes(optimum: Optimum) -> np.ndarray:
    """Of each term in each coordinate, at enough points to outnumber those: (points, terms, p)."""
    likelihood, space = optimum.likelihood, optimum.likelihood.space
    used, rng = likelihood.observed.counts > 0, np.random.default_rng(0)
    count = 1 + int(4 * space.size / used.sum()) * 2
    points = space.generic_points(np.full(count, 0.3), rng)
    # Near the estimate a point is likely to be valid, but near a diverging one it has no slopes.
    regular = not optimum.diagnosis.diverging.any()
    points = np.where(
        space.continuous, points + 0.9 * regular * (optimum.theta - points), optimum.theta
    )
    slopes = central_jacobian(likelihood.terms_at, points, space)
    return np.where(used, slopes, 0.0).mT
