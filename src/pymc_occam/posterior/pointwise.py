"""Each unit's log-density given the parameters and all other data.

Where rows are independent given the parameters, that is a sum of terms. Where they share latent
variables or one Normal distribution, what they share is integrated out given the other rows.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pymc as pm
from scipy.sparse import csr_array

from pymc_occam.core.differentiable import Differentiable
from pymc_occam.core.incidence import incidence_matrix
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import ObservedData
from pymc_occam.core.sparse import by_unit
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families import family_of, parameters_of
from pymc_occam.graph.traversal import flatten
from pymc_occam.marginal.conditional import CAVITY_NODES, cavity_scores, with_counts
from pymc_occam.marginal.integral import Integral
from pymc_occam.marginal.integrator import Integrator
from pymc_occam.marginal.sites import colour
from pymc_occam.pymc_model.likelihood import GraphLikelihood

# Beyond so many elements for each draw, integrals without each unit are slower than a sampler.
_MOST_WORK = 1e6
# A rule is refined while that moves the total by so many nats, up to so many terms at all nodes.
_NEGLIGIBLE, _MOST_ELEMENTS = 0.01, 1e7


class Partition(NamedTuple):
    """The unit of each entry of the data, or -1; and how many units alike each stands for."""

    of_entry: np.ndarray
    copies: np.ndarray

    def of_terms(self, observed: ObservedData) -> np.ndarray:
        units = np.full(len(observed.blocks), -1)
        np.maximum.at(units, observed.blocks[observed.rows], self.of_entry)
        return units[observed.term_blocks]

    def members(self, observed: ObservedData) -> csr_array:
        """The matrix, (units, terms), that takes the terms to the score of one of each unit."""
        units = self.of_terms(observed)
        terms = np.flatnonzero((units >= 0) & (observed.counts > 0))
        shares = observed.counts[terms] / self.copies[units[terms]]
        return csr_array((shares, (units[terms], terms)), shape=(len(self.copies), len(units)))

    def offsets(self, observed: ObservedData) -> np.ndarray:
        units = self.of_terms(observed)
        return np.bincount(units + 1, observed.offsets, len(self.copies) + 1)[1:] / self.copies


class Pointwise(NamedTuple):
    """From a batch of parameters to the units' scores, (batch, units), without their `offsets`.

    `members` is set if the scores are sums of the likelihood's own terms. `finer` are the
    same scores by ever finer rules, if they come from one.
    """

    scores: Callable[[np.ndarray], np.ndarray]
    offsets: np.ndarray
    members: csr_array | None = None
    finer: tuple[Callable[[np.ndarray], np.ndarray], ...] = ()

    def refined(self, theta: np.ndarray) -> tuple["Pointwise", float]:
        """By the first rule that is fine enough at these typical points; and its error."""
        if not self.finer:
            return self, 0.0
        other = self._replace(scores=self.finer[0], finer=self.finer[1:])
        changes = [np.nansum(other.scores(x) - self.scores(x)) for x in theta[:, None]]
        if (error := float(np.mean(np.abs(changes)))) < _NEGLIGIBLE:
            return self, error
        return other.refined(theta) if other.finer else (other, error)


def read_pointwise(likelihood: Likelihood, rows: GraphLikelihood, units: Partition) -> Pointwise:
    """`rows` is the likelihood given any latent variables."""
    offsets = units.offsets(rows.observed)
    if is_one_normal(rows) and likelihood is rows:
        moments = rows.function(flatten(parameters_of(rows.scored[0].dist)))
        scores = partial(_normal_conditionals, moments, rows.observed.values, units.of_entry)
        return Pointwise(scores, np.bincount(units.of_entry, rows.observed.log_jacobian))
    members = units.members(rows.observed)
    if not isinstance(likelihood, Integral):
        return Pointwise(partial(_summed, likelihood, members), offsets, members)

    model, (unit, term) = likelihood.integrator.model, members.nonzero()
    grouped = likelihood.observed.blocks[rows.observed.rows[rows.observed.term_keys // 2]]
    groups = incidence_matrix(unit, grouped[term], (len(offsets), len(likelihood.observed.counts)))
    if groups.sum(axis=0).max() == 1:
        return Pointwise(partial(_summed, likelihood, groups), offsets, groups)
    sites = incidence_matrix(unit, model.scored_sites[term], (len(offsets), model.sites.count))
    if model.normal and model.sites.depth in CAVITY_NODES and sites.sum(axis=1).max() == 1:
        own = np.zeros(len(offsets), dtype=int)
        own[unit] = model.scored_sites[term]
        nodes = (3,) if model.quadratic else CAVITY_NODES[model.sites.depth]
        first, *finer = (
            partial(cavity_scores, likelihood.integrator, members, own, count)
            for count in nodes
            if count in nodes[:2] or count**model.sites.depth * model.width < _MOST_ELEMENTS
        )
        return Pointwise(first, offsets, finer=tuple(finer))
    components = model.of_site[model.scored_sites[term]]
    touched = incidence_matrix(unit, components, (len(offsets), model.components))
    colours = colour(csr_array(touched.T))
    if colours.max() * likelihood.width > _MOST_WORK:
        raise UnsupportedModelError("Too many units share their latent variables.")
    counts = rows.observed.counts
    rules = [counts - (colours == i) @ members for i in range(colours.max() + 1)]
    whole, *parts = (with_counts(likelihood.integrator, x) for x in (counts, *rules))
    return Pointwise(partial(_by_ratios, whole, parts, touched, colours), offsets)


def is_one_normal(rows: GraphLikelihood) -> bool:
    """Whether the data are one Normal vector, as those of a Gaussian process are."""
    [part, *others] = rows.scored
    normal = part.dist is not None and family_of(part.dist).distribution is pm.MvNormal
    whole = part.outcome.values.ndim == 1 and bool(part.outcome.scored.all())
    return normal and whole and not others


def _summed(likelihood: Likelihood, members: csr_array, theta: np.ndarray) -> np.ndarray:
    return by_unit(members, likelihood.terms(theta))


def _by_ratios(
    whole: Integrator,
    parts: list[Integrator],
    touched: csr_array,
    colours: np.ndarray,
    theta: np.ndarray,
) -> np.ndarray:
    """The integral with each unit over that without it. Units of one colour share no component."""
    full, scores = whole.integrate(theta)[0], np.empty((len(theta), len(colours)))
    for i, part in enumerate(parts):
        scores[:, colours == i] = by_unit(touched[colours == i], full - part.integrate(theta)[0])
    return scores


def _normal_conditionals(
    moments: Differentiable, values: np.ndarray, of_entry: np.ndarray, theta: np.ndarray
) -> np.ndarray:
    """The density of each unit's entries given the others, from the blocks of the precision."""
    sizes, order = np.bincount(of_entry), np.argsort(of_entry, kind="stable")
    mean, covariance = np.split(moments(theta).reshape(len(theta), -1, len(values)), [1], axis=1)
    precision = np.linalg.inv(covariance)
    pull, scores = np.matvec(precision, values - mean[:, 0]), np.empty((len(theta), len(sizes)))
    for size in np.unique(sizes):
        entries = order[(np.cumsum(sizes) - size)[sizes == size, None] + np.arange(size)]
        block, own = precision[:, entries[:, :, None], entries[:, None]], pull[:, entries]
        square = np.vecdot(own, np.linalg.solve(block, own[..., None])[..., 0])
        scores[:, sizes == size] = (np.linalg.slogdet(block / (2 * np.pi))[1] - square) / 2
    return scores
