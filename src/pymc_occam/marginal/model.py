"""A latent Gaussian model: a sparse Normal prior, and sites that see it through a design."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from pymc_occam.core.differentiable import Differentiable, select_data
from pymc_occam.core.incidence import components
from pymc_occam.core.numerics import IN_CACHE, chunks
from pymc_occam.core.observed import Data, ObservedData
from pymc_occam.core.sparse import ParametricMatrix, sum_by
from pymc_occam.marginal.cholesky import Factor, Pattern
from pymc_occam.marginal.design import Design, DesignMatrices
from pymc_occam.marginal.sites import Sites


class TermFunction(Protocol):
    """The likelihood's terms, and then the log-ratios of any effects' densities to the Normal's.

    `theta` and each array of `data` are a batch as long as that of `predictors`, or of one.
    """

    @property
    def has_gradient(self) -> bool: ...

    @property
    def width(self) -> int:
        """The size of the largest array that one evaluation makes."""

    def __call__(self, theta: np.ndarray, predictors: np.ndarray, data: Data | None) -> np.ndarray:
        """The values, (batch, terms)."""

    def pullback(
        self,
        theta: np.ndarray,
        predictors: np.ndarray,
        data: Data | None,
        weights: np.ndarray,
        in_predictors: bool,
    ) -> list[np.ndarray]:
        """The weighted values' gradient in the parameters; if asked, also in the predictors."""


@dataclass(frozen=True)
class GaussianPrior:
    """Minus twice the log-density of `z` is a weighted sum of squares, up to a constant.

    Attributes
    ----------
    standard
        The matrix from the effects to `z`.
    pivots
        Its determinant is the product of these parts.
    edges
        (2, count): pairs of elements whose differences are squared, after the elements themselves.
    weights
        A single column, with the weight of each square.
    constraints
        Rows to which `z` is orthogonal. Where they are not zero, `z` is the effects.
    """

    standard: ParametricMatrix
    pivots: ParametricMatrix
    edges: np.ndarray
    weights: ParametricMatrix
    constraints: np.ndarray

    def contrasts(self, z: ParametricMatrix) -> ParametricMatrix:
        """What is squared."""
        if not self.edges.size:
            return z
        one, other = (z.take(ends) for ends in self.edges)
        other = ParametricMatrix(
            other.height, other.rows, other.columns, -other.values, other.sources
        )
        return z.stack([z, z.sum([one, other])])


class LatentModel:
    """All that does not change with the parameters.

    Parameters
    ----------
    coefficients
        Those to which the matrices refer, of which there are `count`.
    observed
        That of the likelihood given the effects.
    quadratic
        Whether the terms are quadratic in the predictors, for any data.

    Attributes
    ----------
    of_effect, of_site, of_square
        The component of each, of `components` in all. They are numbered in the effects' order.
    """

    def __init__(
        self,
        terms: TermFunction,
        sites: Sites,
        prior: GaussianPrior,
        coefficients: Differentiable,
        count: int,
        observed: ObservedData,
        quadratic: bool,
    ) -> None:
        self.terms, self.sites, self.prior, self.coefficients = terms, sites, prior, coefficients
        self.count, self.observed, self.quadratic = count, observed, quadratic
        self.size = size = prior.standard.height
        self.design = Design(sites.matrix, sites.depth, size, count)
        self.squares = Design(prior.contrasts(prior.standard), 1, size, count)
        meetings = np.hstack([self.design.meetings(), self.squares.meetings()])
        self.pattern = Pattern(size, meetings, prior.constraints)
        self.design.place(self.pattern)
        self.squares.place(self.pattern)

        factors, effects = self.incidence
        rows, pinned = np.nonzero(prior.constraints)
        ends = np.cumsum([size, sites.count, self.squares.height, len(prior.constraints)])
        labels = components(
            np.append(effects, pinned), np.append(size + factors, ends[2] + rows), ends[3]
        )
        self.of_effect, self.of_site, self.of_square, _ = np.split(labels, ends[:3])
        self.components = int(labels.max()) + 1

    @property
    def incidence(self) -> tuple[np.ndarray, np.ndarray]:
        """The sites and then the prior's squares, against the effects on which they depend."""
        design, squares = self.design, self.squares
        factors = np.append(design.rows % design.sites, design.sites + squares.rows)
        return factors, np.append(design.columns, squares.columns)

    @property
    def normal(self) -> bool:
        """Whether all effects are Normal."""
        return len(self.sites.of_term) == len(self.observed.counts)

    @property
    def scored_sites(self) -> np.ndarray:
        """The site of each of the likelihood's own terms."""
        return self.sites.of_term[: len(self.observed.counts)]

    @cached_property
    def has_gradient(self) -> bool:
        return self.terms.has_gradient and (self.count == 1 or self.coefficients.has_gradient)

    @property
    def width(self) -> int:
        return max(self.terms.width, self.pattern.plan.entries, len(self.design.rows))

    @cached_property
    def field(self) -> tuple[Design, Pattern]:
        """The prior in terms of `z`."""
        contrasts = self.prior.contrasts(ParametricMatrix.identity(self.size))
        design = Design(contrasts, 1, self.size, self.count)
        pattern = Pattern(self.size, design.meetings(), self.prior.constraints)
        design.place(pattern)
        return design, pattern


class Integrand:
    """A model at a batch of parameters and data.

    Effects are (batch, points, effects), and predictors (batch, points, predictors, sites).

    Attributes
    ----------
    weights, precision
        Of the prior's squares, (batch, 1, 1, squares); and the entries of their Gram matrix.
    """

    def __init__(self, model: LatentModel, theta: np.ndarray, data: Data | None = None) -> None:
        self.model, self.theta, self.data = model, theta, data
        self._coefficients = coefficients = (
            model.coefficients(theta, data) if model.count > 1 else np.ones((len(theta), 1))
        )
        self.design = DesignMatrices(model.design, coefficients)
        self.squares = DesignMatrices(model.squares, coefficients)
        weights = model.prior.weights
        self.weights = (weights.values * coefficients.take(weights.sources, axis=1))[:, None, None]
        self.precision = self.squares.gram(self.weights)
        counts = model.observed.counts[None] if data is None else model.observed.counts_of(data)
        ratios = np.ones((len(counts), len(model.sites.of_term) - counts.shape[1]))
        self._counts = np.hstack([counts, ratios])[:, None]
        self._counted = not (counts == 1).all()

    def log_sites(self, predictors: np.ndarray) -> np.ndarray:
        """(batch, points, sites)."""
        return self.by_site(self.terms(predictors))

    def terms(self, predictors: np.ndarray) -> np.ndarray:
        """(batch, points, terms), each counted once."""
        parts = [self.model.terms(*arguments) for _, arguments in self._chunks(predictors)]
        return (np.concatenate(parts) if parts[1:] else parts[0]).reshape(*predictors.shape[:2], -1)

    def by_site(self, values: np.ndarray) -> np.ndarray:
        sites = self.model.sites
        if self._counted:
            counted = values * self._counts
            finite = np.isfinite(counted.sum())
            values = counted if finite else np.where(self._counts > 0, counted, 0.0)
        if sites.count == len(sites.of_term):
            return values
        return sum_by(sites.of_term, values, sites.count)

    def pullback(
        self, predictors: np.ndarray, weights: np.ndarray, in_predictors: bool = False
    ) -> list[np.ndarray]:
        """At each point, the gradients of the weighted log-sites, as `TermFunction` gives them."""
        by_term = weights.take(self.model.sites.of_term, axis=2)
        by_term = (by_term * self._counts if self._counted else by_term).reshape(
            -1, by_term.shape[2]
        )
        parts = [
            self.model.terms.pullback(*arguments, by_term[part], in_predictors)
            for part, arguments in self._chunks(predictors)
        ]
        return [np.concatenate(x).reshape(*weights.shape[:2], -1) for x in zip(*parts, strict=True)]

    def contrasts(self, x: np.ndarray) -> np.ndarray:
        """What the prior squares, of which the first are `z`."""
        return self.squares.times(x)[:, :, 0]

    def heights(self, x: np.ndarray, log_sites: np.ndarray) -> np.ndarray:
        """The log-integrand by component, without the prior's constant."""
        model, squares = self.model, self.weights[:, 0] * self.contrasts(x) ** 2
        prior = sum_by(model.of_square, squares, model.components)
        return sum_by(model.of_site, log_sites, model.components) - prior / 2

    def by_component(self, by_effect: np.ndarray) -> np.ndarray:
        return sum_by(self.model.of_effect, by_effect, self.model.components)

    @cached_property
    def log_constant(self) -> np.ndarray:
        """Half the log-determinant of the prior's precision, by component."""
        pivots = self.model.prior.pivots
        parts = np.log(np.abs(pivots.values * self._coefficients.take(pivots.sources, axis=1)))
        logs = sum_by(pivots.columns, parts, self.model.size)
        if self.model.prior.edges.size:
            factor = self.field[1]
            logs += np.where(factor.definite[:, None], factor.log_pivots / 2, np.nan)
        return self.by_component(logs)

    @cached_property
    def field(self) -> tuple[DesignMatrices, Factor]:
        """The contrasts of `z`, and the factor of its precision."""
        design, pattern = self.model.field
        contrasts = DesignMatrices(design, self._coefficients)
        return contrasts, Factor(pattern, contrasts.gram(self.weights))

    def chain(
        self, weights: np.ndarray, on_coefficients: np.ndarray | float, squares: np.ndarray
    ) -> np.ndarray:
        """The part of a gradient that passes through the coefficients, with `log_constant`'s.

        `weights` are by component, and `squares` are the prior's, weighted and in expectation.
        """
        model, prior = self.model, self.model.prior
        if model.count == 1:
            return np.zeros(self.theta.shape)
        if prior.edges.size:
            contrasts, factor = self.field
            expected = contrasts.variances(factor.covariance)[:, 0, 0]
            squares = squares - expected * weights.take(model.of_square, axis=1)
        total = (
            on_coefficients
            - sum_by(prior.weights.sources, squares * prior.weights.values, model.count) / 2
        )
        shares = weights.take(model.of_effect[prior.pivots.columns], axis=1)
        shares = shares / self._coefficients.take(prior.pivots.sources, axis=1)
        total += sum_by(prior.pivots.sources, shares, model.count)
        return model.coefficients.pullback(self.theta, total, self.data)[1]

    def _chunks(
        self, predictors: np.ndarray
    ) -> Iterator[tuple[slice, tuple[np.ndarray, np.ndarray, Data | None]]]:
        """Work on the parameters alone is shared by all points of a chunk with one member."""
        count, points = predictors.shape[:2]
        flat = predictors.reshape(count * points, -1)
        for part in chunks(len(flat), self.model.terms.width, 2 * IN_CACHE):
            members = np.arange(part.start, part.stop) // points
            members = members[:1] if members[0] == members[-1] else members
            yield part, (self.theta[members], flat[part], select_data(self.data, members))
