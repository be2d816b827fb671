"""A model as a source of data sets other than the one observed, and their greatest likelihoods.

Points called z are in the unconstrained coordinates, and points called theta in the box.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from pymc_occam.core.differences import forward_jacobian
from pymc_occam.core.differentiable import DataSets, Differentiable
from pymc_occam.core.likelihood import Penalised, Problem
from pymc_occam.core.numerics import IN_CACHE, IN_MEMORY, chunks
from pymc_occam.core.student_mixture import StudentMixture
from pymc_occam.core.transforms import UnconstrainingTransform
from pymc_occam.errors import FitError
from pymc_occam.nml.logistic import Logistic
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.multistart import Multistart, Starts
from pymc_occam.optimize.newton import ScoringSearch

# Draws for each possible point, beyond which rejection sampling is given up.
_MOST_TRIES = 20_000
# Nearly every ascent takes far fewer than the first. The second is for ridges to infinity.
_PASSES, _MOST_PASSES = 80, 720
# A promising start is the best of this share of a pool, so that it differs from round to round.
_POOL, _POOL_SHARE = 48, 0.3
# The spread in z of Jeffreys' prior for a probability.
_SPREAD = 1.4


class Experiment(ABC):
    """A whole model or one table of it, with the log of any luckiness function."""

    # Set if the model is a logistic regression.
    logistic: Logistic | None = None
    # If its likelihood can be climbed by scoring, the trials that could fall in each cell.
    scoring_trials: np.ndarray | None = None

    def __init__(self, likelihood: Problem, luckiness: Differentiable | None) -> None:
        self.likelihood, self.luckiness, self.size = likelihood, luckiness, likelihood.space.size
        self.transform = UnconstrainingTransform(likelihood.space)
        self.unimodal = likelihood.hints.unimodal and luckiness is None
        self.names = likelihood.space.describe(np.ones(self.size, dtype=bool))

    @abstractmethod
    def observed(self, theta: np.ndarray) -> tuple[DataSets, np.ndarray]:
        """The observed data, and this experiment's coordinates of a point of the whole model."""

    @abstractmethod
    def listed(self, most: int) -> tuple[DataSets, np.ndarray] | None:
        """The data sets that stand for all and their log multiplicities, if `most` are enough."""

    @abstractmethod
    def is_allowed(self, theta: np.ndarray) -> np.ndarray:
        """Mask of the points that the constraints allow, and that arithmetic can reach."""

    @abstractmethod
    def is_possible(self, theta: np.ndarray) -> np.ndarray:
        """Mask of the allowed points from which data can be drawn."""

    @abstractmethod
    def draw(self, theta: np.ndarray, rng: np.random.Generator) -> DataSets:
        """A data set from each point."""

    @abstractmethod
    def information(self, z: np.ndarray) -> np.ndarray:
        """The expected Fisher information, (points, p, p); not finite where z is not valid."""

    @abstractmethod
    def arguments(self, theta: np.ndarray) -> np.ndarray:
        """Numbers that determine the distribution of the data, (points, m)."""

    @abstractmethod
    def _proposal_scales(
        self, centre: np.ndarray, root: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The centre and the two roots of `initial_proposal`, from defaults for them."""

    @abstractmethod
    def _scores(self, theta: np.ndarray, sets: DataSets) -> np.ndarray:
        """`scores` for one block, with no regard to constraints."""

    def in_domain(self, theta: np.ndarray) -> np.ndarray:
        """Mask of the points over which `information` is integrated, where it is finite."""
        return self.is_possible(theta)

    def count_separable(self, mcse: float, rng: np.random.Generator) -> tuple[float, float] | None:
        """The log count of the data sets that are fitted perfectly, and its error, if known."""
        return None

    def draw_saturated(
        self, count: int, rng: np.random.Generator
    ) -> tuple[DataSets, np.ndarray] | None:
        """Data sets that owe nothing to the model and their log-probabilities, if that may pay."""
        return None

    def is_extreme(self, theta: np.ndarray) -> np.ndarray:
        """Mask of the points near those that a luckiness function allows but arithmetic cannot."""
        return np.zeros(len(theta), dtype=bool)

    def initial_proposal(self, rng: np.random.Generator) -> StudentMixture:
        """Two parts: one on the scale at which a single trial's distribution changes, one wider."""
        transform = self.transform
        centre = transform.from_box(self.likelihood.space.start)
        root = np.diag(np.where(transform.bounded, _SPREAD, 1 + np.abs(centre)))
        centre, near, wide = self._proposal_scales(centre, root, rng)
        middle = np.where(transform.interval, 0.0, centre)
        freedom = 5.0 if transform.interval.all() else 1.0
        wider = StudentMixture.single(middle, wide, freedom)
        return StudentMixture.single(centre, near, 3.0).joined(wider, 0.5)

    def possible_draws(
        self, proposal: StudentMixture, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Points in z from which data can be drawn, and how many tries each took."""
        kept, places, found, tried, step = [], [], 0, 0, 2 * count
        while found < count:
            if tried > _MOST_TRIES * (1 + found):
                raise FitError(
                    f"Almost no value of {self.names} is both valid and allowed. Build the "
                    "constraints into the priors, with bounds or an ordered transform."
                )
            z = proposal.draw(step, rng)
            possible = np.flatnonzero(self.is_possible(self.transform.to_box(z)))
            kept.append(z[possible])
            places.append(tried + possible + 1)
            found, tried = found + len(possible), tried + step
            step = min(2 * step, max(step, IN_CACHE // 2))
        return np.vstack(kept)[:count], np.diff(np.concatenate(places)[:count], prepend=0)

    def scores(self, theta: np.ndarray, sets: DataSets) -> np.ndarray:
        """The log-likelihood of each data set at each of its own points, (sets, points, p)."""
        count, points, size = theta.shape
        parts = chunks(count, points * self.likelihood.width, 2 * IN_CACHE)
        scores = np.vstack([self._scores(theta[part], sets[part]) for part in parts])
        allowed = self.is_allowed(theta.reshape(-1, size)).reshape(count, points)
        return np.where(allowed & (scores > -1e200), scores, -np.inf)

    def shared_scores(self, theta: np.ndarray, sets: DataSets) -> np.ndarray:
        """The log-likelihood of each data set at each of the same possible points."""
        return self.scores(np.broadcast_to(theta, (len(sets), *theta.shape)), sets)

    def log_luckiness(self, theta: np.ndarray) -> np.ndarray:
        if self.luckiness is None:
            return np.zeros(theta.shape[:-1])
        values = self.luckiness(theta.reshape(-1, self.size)).reshape(theta.shape[:-1])
        return np.where(np.isnan(values), -np.inf, values)

    def merits(self, theta: np.ndarray, sets: DataSets) -> np.ndarray:
        """`shared_scores` with the luckiness: what `search` maximises."""
        return self.shared_scores(theta, sets) + self.log_luckiness(theta)

    def best_of(self, pool: np.ndarray, sets: DataSets) -> tuple[np.ndarray, np.ndarray]:
        """For each data set, the position of the point with the greatest merit, and that merit."""
        merits = (self.merits(pool, sets[i]) for i in chunks(len(sets), len(pool), IN_MEMORY // 4))
        found = [(x.argmax(axis=1), x.max(axis=1)) for x in merits]
        places, heights = map(np.concatenate, zip(*found, strict=True))
        return places, heights

    def search(self, sets: DataSets, settings: AscentSettings) -> Multistart:
        """A search, with no start yet, for each data set's greatest likelihood times luckiness."""
        problem, weights = self.likelihood, sets.weights
        if self.scoring_trials is not None:
            return ScoringSearch(
                problem, weights, None, settings, _MOST_PASSES, self.scoring_trials
            )
        if self.luckiness is not None:
            problem, weights = Penalised(problem, self.luckiness), with_unit_weight(weights)
        return Multistart(problem, weights, sets.data, settings, _MOST_PASSES)

    def suprema(
        self,
        sets: DataSets,
        first: np.ndarray,
        proposal: StudentMixture,
        rng: np.random.Generator,
        *,
        tolerance: float,
        confidence: float,
        starts: int,
    ) -> Multistart:
        """Search from the points `first`, then from arbitrary and promising draws by turns."""
        concave = self.unimodal and not self.transform.bounded.any()
        search = self.search(sets, AscentSettings(tolerance, verify=not concave, passes=_PASSES))

        def generate(members: np.ndarray) -> Starts:
            z, turn = first, len(search.tops)
            if turn:
                pool = self.possible_draws(proposal, _POOL, rng)[0]
                if turn % 2:
                    merit = self.merits(self.transform.to_box(pool), sets[members])
                    merit[rng.random(merit.shape) >= _POOL_SHARE] = -np.inf
                    z = pool[np.argmax(merit, axis=1)]
                else:
                    z = pool[rng.integers(_POOL, size=len(members))]
            return Starts(self.transform.inside(z), members, independent=True)

        search.run([generate], 0.0 if self.unimodal else confidence, starts)
        return search

    def _by_chunk(self, test: Callable[[np.ndarray], np.ndarray], theta: np.ndarray) -> np.ndarray:
        parts = self.likelihood.chunks(len(theta))
        return np.concatenate([test(theta[part]) for part in parts] or [np.zeros(0, dtype=bool)])

    def _satisfies(self, slack: Differentiable | None, theta: np.ndarray) -> np.ndarray:
        if slack is None:
            return np.ones(len(theta), dtype=bool)
        return self._by_chunk(lambda part: (slack(part) >= 0).all(axis=1), theta)

    def _slopes(
        self, function: Callable[[np.ndarray], np.ndarray], z: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The values (points, m) and their forward differences in z (points, p, m)."""
        values, slopes = forward_jacobian(function, self.transform.to_box(z), self.likelihood.space)
        return values, slopes * self.transform.slope(z)[:, :, None]


def with_unit_weight(weights: np.ndarray) -> np.ndarray:
    return np.hstack([weights, np.ones((len(weights), 1))])


def shortfalls(search: Multistart) -> np.ndarray:
    """By data set, what its best ascent was still gaining when it was stopped."""
    return np.nan_to_num(search.gains[search.leaders], posinf=0.0)
