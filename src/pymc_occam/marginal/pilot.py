"""Rough ascents of a marginal likelihood, and the points from which they start."""

import copy
from dataclasses import replace

import numpy as np

from pymc_occam.core.differentiable import weighted_sum
from pymc_occam.core.likelihood import Problem
from pymc_occam.core.observed import Data
from pymc_occam.marginal.integral import Integral
from pymc_occam.optimize.maximise import Maxima, maximise
from pymc_occam.optimize.multistart import Multistart, Starts
from pymc_occam.optimize.objective import Objective
from pymc_occam.optimize.starts import ROUGHLY

# Of so many draws from the priors, so many are climbed from.
_SCREENED, _OTHER_STARTS = 8, 3
# Fixed-point steps end after so many, or once one gains fewer nats than the second number.
_MOST_UPDATES, _SMALL_GAIN = 6, 3.0
# An integral passes over its largest array about so many times as often as a plain likelihood does.
_PASSES = 10
# The most by which one step multiplies or divides a variance.
_MOST_FACTOR = 100.0


class RoughSearch(Multistart):
    """Rough ascents on the observed data. With `spikes`, one that never converges is no maximum."""

    keeps_basis = True

    def __init__(
        self, integral: Integral, spikes: bool = False, passes: int = ROUGHLY.passes
    ) -> None:
        irregular = (lambda ends, _: ~ends.converged) if spikes else None
        # The ascent then knows that measuring the curvature is not free, and does so less often.
        problem = copy.copy(integral)
        problem.width *= _PASSES
        super().__init__(
            problem, integral.counts(), None, replace(ROUGHLY, passes=passes), passes, irregular
        )

    def best_from(self, starts: np.ndarray, basis: np.ndarray | None = None) -> Maxima:
        """The best end so far, once these starts have been climbed from too."""
        self.climb(Starts(starts), basis=basis)
        return self.ends[self.leaders]

    def moved(self, starts: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Better starts, from an ascent in some coordinates."""
        return maximise(self.problem, starts, self.weights, free=free, settings=ROUGHLY).theta


def from_priors(integral: Integral) -> np.ndarray:
    """The start, and the best few of some draws."""
    space, draws = integral.space, integral.prior_draws(_SCREENED, np.random.default_rng(0))
    draws = np.where(space.continuous, draws, space.start)
    return np.vstack(
        [space.start, draws[np.argsort(-integral.log_likelihood(draws))[:_OTHER_STARTS]]]
    )


def off_the_bound(integral: Integral, theta: np.ndarray, on_bound: np.ndarray) -> np.ndarray:
    """The point with the effects' distribution reset, and mirrored if it has signs.

    A scale at zero hides the signs of its correlations, and wrong signs hold it there.
    """
    space, spreads = integral.space, integral.joint.spreads(theta)
    mirrored = np.where(spreads & (space.lower == -space.upper), -theta, theta)
    starts = np.where([spreads, on_bound], space.start, [theta, mirrored])
    return starts[: 1 + (mirrored != theta).any()]


@np.errstate(all="ignore")
def fellner_schall(integral: Integral, start: np.ndarray, free: np.ndarray) -> np.ndarray:
    """A start near the maximum of a mixed model, from which Newton's steps do not go astray.

    The fit without the effects gives the other parameters, and a metric in which to move them. The
    slope in a variance is that with the effects held at their mode, less a penalty for their
    freedom. A step multiplies the variance by the ratio of the two.
    """
    joint, pooled = integral.joint, _WithoutEffects(integral)
    counts, member = integral.counts(), np.zeros(1, dtype=int)
    fixed = free & (pooled.pullback(start, pooled.counts)[1][0] != 0)
    fit = maximise(pooled, start, pooled.counts, free=fixed, settings=ROUGHLY)
    if not fit.converged[0]:
        return start
    best, height, theta = start, integral.log_likelihood(start)[0], fit.theta
    for step in range(_MOST_UPDATES):
        terms, slope = integral.evaluate(theta, None, counts)
        if (gain := weighted_sum(terms, counts)[0] - height) > 0:
            best, height = theta, height + gain
        if step and not gain > _SMALL_GAIN:
            break
        held = joint.chain(theta, integral.integrator.mode(joint.root(theta)).site_gradient)
        factor = np.clip(held / np.maximum(held - slope, 0), 1 / _MOST_FACTOR, _MOST_FACTOR)
        scaled = np.where(free & ~fixed & joint.squared & (held > 0), theta * factor, theta)
        objective = Objective(
            pooled, np.minimum(scaled, (theta + joint.space.upper) / 2), fixed, pooled.counts
        )
        u = objective.to_free(theta)
        move = slope[:, fixed] * objective.transform.slope(u) @ fit.basis[0] @ fit.basis[0].T
        theta = objective.to_box(u + move, member)
    return best


class _WithoutEffects(Problem):
    """The likelihood where all effects are zero. It serves as its own `terms`."""

    has_gradient, constraints = True, None

    def __init__(self, integral: Integral) -> None:
        self.joint, self.model, self.terms = integral.joint, integral.first.model, self
        self.space, self.hints = integral.space, integral.joint.likelihood.hints
        self.width, self.counts = self.model.terms.width, self.model.observed.counts[None]
        self._zeros = np.zeros((1, self.model.design.height))

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        return self.model.terms(self.joint.root(theta), self._zeros, data)

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        values = self(theta, data)
        weights = np.broadcast_to(weights, values.shape)
        [slope] = self.model.terms.pullback(
            self.joint.root(theta), self._zeros, data, weights, False
        )
        return values, self.joint.chain(theta, slope)
