"""A table of cells, whose data sets are counts and enter the likelihood as its weights."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from pymc_occam.core.differentiable import DataSets, Differentiable, InequalityConstraints
from pymc_occam.core.likelihood import Problem, SearchHints
from pymc_occam.core.numerics import IN_CACHE, chunks, scaled_eigenvectors
from pymc_occam.core.observed import Data
from pymc_occam.core.space import ParameterSpace
from pymc_occam.core.structure import MultinomialTable
from pymc_occam.core.transforms import spread_over_box
from pymc_occam.nml.enumeration import list_counts
from pymc_occam.nml.experiment import Experiment
from pymc_occam.nml.logistic import Logistic

# The log-probability of an impossible cell: nothing while it is empty, and everything otherwise.
_IMPOSSIBLE = -1e250
# With more degrees of freedom left over than this, the model fits too few tables that are drawn
# without regard to it. The Dirichlet's shape is below Jeffreys' ½, since NML favours empty cells.
_MOST_SPARE, _SHAPE = 8, 0.4
# The points at which the probabilities are watched for leaving their range.
_PROBES = 200


class TableLikelihood(Problem):
    """The log-probabilities of the cells, over the coordinates that move them."""

    def __init__(self, table: MultinomialTable, space: ParameterSpace) -> None:
        assert table.log_p is not None
        self.table, self.space = table, space.subspace(table.coordinates)
        binary = all(table.sizes == 2)
        self.logistic = Logistic(table.logits, table.trials) if table.logits and binary else None
        self.terms: Differentiable = self.logistic or table.log_p
        self.width = max(getattr(self.terms, "width", 1), int(table.sizes.sum()))
        unimodal = table.logits is not None and table.constraints is None
        self.hints = SearchHints(smooth=table.smooth, unimodal=unimodal)

    @cached_property
    def constraints(self) -> InequalityConstraints | None:  # type: ignore[override]
        """Where probabilities can leave their range, that range is climbed as a constraint."""
        constraints = self.table.constraints
        if constraints is None or constraints.declared:
            return constraints
        theta = spread_over_box(self.space, _PROBES)
        if any(constraints.are_broken(theta[part]) for part in self.chunks(_PROBES)):
            return replace(constraints, declared=("probabilities",))
        return constraints

    def hessian(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None
    ) -> np.ndarray | None:
        return -self.logistic.information(theta) if self.logistic else None


class TableExperiment(Experiment):
    likelihood: TableLikelihood

    def __init__(
        self,
        table: MultinomialTable,
        space: ParameterSpace,
        luckiness: Differentiable | None = None,
    ) -> None:
        super().__init__(TableLikelihood(table, space), luckiness)
        self.table, self.logistic = table, self.likelihood.logistic
        limits = self.likelihood.constraints
        if table.smooth and not (luckiness or self.unimodal or (limits and limits.declared)):
            self.scoring_trials = np.repeat(table.trials, table.sizes)[None]

    def observed(self, theta: np.ndarray) -> tuple[DataSets, np.ndarray]:
        return DataSets(self.table.counts[None]), theta[self.table.coordinates]

    def listed(self, most: int) -> tuple[DataSets, np.ndarray] | None:
        found = list_counts(self.table, most)
        return found and (DataSets(found[0]), found[1])

    def is_allowed(self, theta: np.ndarray) -> np.ndarray:
        limits = self.likelihood.constraints
        return self._satisfies(limits.slack if limits and limits.declared else None, theta)

    def is_possible(self, theta: np.ndarray) -> np.ndarray:
        def sums_to_one(part: np.ndarray) -> np.ndarray:
            totals = np.add.reduceat(self._probabilities(part), self.table.firsts, axis=1)
            return (np.abs(totals - 1) < 1e-5).all(axis=1)

        return self._by_chunk(sums_to_one, theta) & self.is_allowed(theta)

    def in_domain(self, theta: np.ndarray) -> np.ndarray:
        return self.is_allowed(theta)

    def draw(self, theta: np.ndarray, rng: np.random.Generator) -> DataSets:
        return self._multinomials(self._probabilities(theta), rng)

    def _multinomials(self, p: np.ndarray, rng: np.random.Generator) -> DataSets:
        sizes, trials, counts = self.table.sizes, self.table.trials, np.empty(p.shape)
        for size in np.unique(sizes):
            cells = self.table.firsts[sizes == size, None] + np.arange(size)
            shares = p[:, cells] / p[:, cells].sum(axis=-1, keepdims=True)
            counts[:, cells] = rng.multinomial(trials[sizes == size], shares)
        return DataSets(counts)

    def draw_saturated(
        self, count: int, rng: np.random.Generator
    ) -> tuple[DataSets, np.ndarray] | None:
        """Each group's counts are Dirichlet-multinomial, close to the saturated model's own NML."""
        table = self.table
        if self.scoring_trials is None or np.sum(table.sizes - 1) > self.size + _MOST_SPARE:
            return None
        shares = rng.standard_gamma(_SHAPE, (count, table.sizes.sum())) + 1e-300
        sets, totals = self._multinomials(shares, rng), _SHAPE * table.sizes
        cells = gammaln(sets.weights + _SHAPE) - gammaln(_SHAPE)
        return sets, cells.sum(axis=1) + np.sum(gammaln(totals) - gammaln(table.trials + totals))

    def shared_scores(self, theta: np.ndarray, sets: DataSets) -> np.ndarray:
        return sets.weights @ np.fmax(self.likelihood.terms(theta), _IMPOSSIBLE).T

    def information(self, z: np.ndarray) -> np.ndarray:
        parts = chunks(len(z), self.likelihood.width * self.size, 2 * IN_CACHE)
        with np.errstate(all="ignore"):
            return np.concatenate([self._information(z[part]) for part in parts])

    def arguments(self, theta: np.ndarray) -> np.ndarray:
        """The roots of the probabilities, in which Fisher's metric is four times the Euclidean."""
        return np.exp(self.likelihood.terms(theta) / 2)

    def count_separable(self, mcse: float, rng: np.random.Generator) -> tuple[float, float] | None:
        if self.logistic is None or not self.unimodal or self.transform.bounded.any():
            return None
        return self.logistic.count_separable(mcse, rng)

    def _probabilities(self, theta: np.ndarray) -> np.ndarray:
        return np.exp(self.likelihood.terms(theta))

    def _information(self, z: np.ndarray) -> np.ndarray:
        trials = self.table.trials
        if self.logistic:
            slope = self.transform.slope(z)
            information = self.logistic.information(self.transform.to_box(z))
            return information * slope[:, :, None] * slope[:, None, :]
        _, slopes = self._slopes(self.arguments, z)
        return (slopes * (4 * np.repeat(trials, self.table.sizes))) @ slopes.mT

    def _proposal_scales(
        self, centre: np.ndarray, root: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From the information of one trial."""
        bounded, logits = self.transform.bounded, self.table.logits
        if logits and not bounded.any() and self.luckiness is None:
            centre = np.linalg.lstsq(logits.matrix, -logits.offset)[0]
        # Nudged, since a product of parameters that start at zero has no slope there.
        points = centre + 1e-4 * rng.standard_normal((8, len(centre))) * (logits is None)
        information = self.information(points) / self.table.trials.sum()
        precision = np.nan_to_num(information, posinf=0.0, neginf=0.0).mean(axis=0) / 4
        near = _root_of_inverse(precision + np.diag(bounded / np.diagonal(root) ** 2))
        wide = _root_of_inverse(precision * np.outer(~bounded, ~bounded) + np.diag(bounded / 2.0))
        return centre, near, wide

    def _scores(self, theta: np.ndarray, sets: DataSets) -> np.ndarray:
        if self.logistic:
            return self.logistic.scores(theta, sets.weights)
        terms = np.fmax(self.likelihood.terms(theta.reshape(-1, self.size)), _IMPOSSIBLE)
        return np.matvec(terms.reshape(*theta.shape[:2], -1), sets.weights)


def _root_of_inverse(precision: np.ndarray) -> np.ndarray:
    """A direction in which nothing changes gets the scale of its coordinates."""
    values, vectors = scaled_eigenvectors(precision)
    return vectors / np.sqrt(np.where(values > 1e-10, values, 1.0))
