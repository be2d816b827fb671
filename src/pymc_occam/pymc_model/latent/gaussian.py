"""Reads the likelihood given the standardised effects as a latent Gaussian model."""

import logging
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pytensor.tensor as pt
import scipy.linalg
from pytensor.graph import Variable
from scipy.sparse import csr_array

from pymc_occam.core.sparse import ParametricMatrix, flat_positions
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families.spatial import Field
from pymc_occam.graph.elements import Elements
from pymc_occam.graph.functions import GraphFunction
from pymc_occam.graph.jacobian import Coefficients, Jacobians, TooDenseError
from pymc_occam.graph.predictors import Cut, PredictorFunction, cut_at_predictors
from pymc_occam.graph.traversal import (
    arguments_of,
    dependents,
    flatten,
    has_loop,
    pieces,
    sources,
    substitute,
)
from pymc_occam.marginal import LOO_REMEDY, MOST_DEPTH, MOST_QUADRATIC_DEPTH, TOO_DENSE
from pymc_occam.marginal.model import GaussianPrior, LatentModel
from pymc_occam.marginal.sites import Sites, gather_sites, probe_incidence
from pymc_occam.pymc_model.latent.rewrite import Effect
from pymc_occam.pymc_model.likelihood import GraphLikelihood
from pymc_occam.pymc_model.outcomes import OutcomeTerms, StartingPoint
from pymc_occam.pymc_model.parameters import lay_out

_log = logging.getLogger(__name__)

# Sum-to-zero constraints are a dense matrix, which every Newton step solves with.
_MOST_CONSTRAINT_ELEMENTS = 2e6
# Beyond so many predictors in a site, the effects themselves may be fewer.
_FEW_PREDICTORS = 3
# Predictors at which the incidence is probed: near zero, and far off too if a switch may hide it.
_NEAR_ZERO, _FAR_SHIFTS = 0.05, (-5, 5)


def read_latent_model(
    given: GraphLikelihood, effects: list[Effect], at: StartingPoint, points: np.ndarray
) -> LatentModel:
    """`points` are a few valid values of the parameters, in general position."""
    return _Reader(given, effects, at, points).read()


class _Reader:
    """Reads the graphs as functions of one vector of effects, `z`, and one of parameters."""

    def __init__(
        self, given: GraphLikelihood, effects: list[Effect], at: StartingPoint, points: np.ndarray
    ) -> None:
        self.given, self.effects, self.points = given, effects, points
        self.constraints = _constraints(effects)
        self.sizes = [e.variable.start.size for e in effects]
        own = given.layout.parameters[len(effects) :]
        self.layout = lay_out({p.variable: p.box for p in own}, given.layout.starts)
        self.point = (self.layout.theta, points[0])
        self.data = {part.value: part.outcome.observed for part in given.scored}

        zs = [effect.variable.value for effect in effects]
        ratios = [
            effect.form.log_density + (z**2 + np.log(2 * np.pi)) / 2
            for effect, z in zip(effects, zs, strict=True)
            if effect.form.log_density is not None
        ]
        scored = given.observed.scored_terms
        extra = sum(int(np.prod(shape)) for shape in at.shapes(ratios)) if ratios else 0
        self.used = np.append(scored, np.ones(extra, dtype=bool))
        z = pt.tensor("z", dtype="float64", shape=(sum(self.sizes),))
        slices = dict(zip(zs, pieces(z, zs), strict=True))
        terms = flatten([part.terms for part in given.scored] + ratios)
        watched = flatten([_with_arguments(part, at) for part in given.scored] + ratios)
        outputs = substitute([terms, watched], slices)
        starts = {v: x for v, x in at.starts.items() if v not in slices}
        self.elements = Elements(outputs, (z, np.zeros(z.type.shape)), starts | at.data)
        self.moving = dependents(self.elements.outputs, [*starts, *at.data])

    def read(self) -> LatentModel:
        """Cut at the linear predictors, or else at the effects themselves if those are fewer."""
        found = [] if (loops := has_loop(self.elements.outputs[0])) else self._sites(at_z=False)
        if not found or found[0][0].depth > _FEW_PREDICTORS:
            found += self._sites(at_z=True)
        if loops and not (found and found[0][0].depth <= MOST_DEPTH):
            raise UnsupportedModelError(
                f"a loop ties many together, and it is not linear in its states. {LOO_REMEDY}"
            )
        if not found:
            raise UnsupportedModelError(TOO_DENSE)
        sites, cut, jacobians = min(found, key=lambda option: option[0].depth)
        edges, weights = self._squares(jacobians.coefficients)
        pivots = ParametricMatrix.stack([ParametricMatrix.zeros(0), *jacobians.pivots])

        matrices = [sites.matrix, cut.standard, pivots, weights]
        numbers = np.flatnonzero(np.bincount(np.concatenate([[0], *(m.sources for m in matrices)])))
        design, standard, pivots, weights = (
            replace(matrix, sources=np.searchsorted(numbers, matrix.sources)) for matrix in matrices
        )
        return LatentModel(
            self._of_predictors(cut, 0, sites.places, design.height),
            replace(sites, matrix=design),
            GaussianPrior(standard, pivots, edges, weights, self.constraints),
            self._function(jacobians.coefficients.graph(numbers)),
            len(numbers),
            self.given.observed,
            jacobians.degree(self.elements.outputs[0]) <= 2,
        )

    def _sites(self, at_z: bool) -> list[tuple[Sites, Cut, Jacobians]]:
        blocks = np.repeat(np.arange(len(self.sizes)), self.sizes)
        jacobians = Jacobians(self.elements, self.moving, blocks, self.constraints.any(axis=0))
        try:
            cut = cut_at_predictors(jacobians, at_z)
            if (incidence := cut.incidence) is None:
                quadratic = jacobians.degree(self.elements.outputs[0]) <= 2
                most = MOST_QUADRATIC_DEPTH if quadratic else MOST_DEPTH
                incidence = self._probed(cut, most if at_z else 0)
        except (TooDenseError, UnsupportedModelError):
            _log.debug(
                "The graph is too dense when cut at the %s.", "effects" if at_z else "predictors"
            )
            return []
        return [(gather_sites(incidence, cut.matrix, self.used), cut, jacobians)]

    def _probed(self, cut: Cut, most: int) -> csr_array:
        """Which predictors each term depends on, at any of a few points."""
        size = cut.matrix.height
        function = self._of_predictors(cut, 1, np.arange(size), size)
        near = np.random.default_rng(1).uniform(-_NEAR_ZERO, _NEAR_ZERO, size)

        def values(theta: np.ndarray, x: np.ndarray) -> np.ndarray:
            return function(theta[None], x[None], None)[0]

        shifts = (0,) if self.given.hints.smooth else (0, *_FAR_SHIFTS)
        found = [
            probe_incidence(partial(values, theta), near + x, most)
            for theta in self.points
            for x in shifts
        ]
        return sum(found[1:], found[0])

    def _of_predictors(
        self, cut: Cut, output: int, places: np.ndarray, size: int
    ) -> PredictorFunction:
        """An output of the cut, whose own predictors lie at `places` in a vector of this size."""
        vector = pt.tensor("predictors", dtype="float64", shape=(size,))
        padded = pt.concatenate([vector, np.zeros(1)]) if (places == size).any() else vector
        own = vector if np.array_equal(places, np.arange(size)) else padded[places]
        values = dict(zip(cut.predictors, pieces(own, cut.predictors), strict=True))
        [expression] = substitute([cut.outputs[output]], values)
        return PredictorFunction(self._function(expression, self.given.backend), vector)

    def _function(self, expression: Variable, backend: str | None = None) -> GraphFunction:
        z = self.elements.theta
        [expression] = substitute(
            self.layout.bind([expression]), self._zeros | {z: pt.zeros(z.type.shape, z.dtype)}
        )
        return GraphFunction(expression, self.point, self.data, backend)

    @cached_property
    def _zeros(self) -> dict[Variable, Variable]:
        """For the shapes that are still taken from the effects."""
        return {e.variable.value: pt.zeros(e.variable.start.shape, "float64") for e in self.effects}

    def _squares(self, coefficients: Coefficients) -> tuple[np.ndarray, ParametricMatrix]:
        """The prior's edges and weights. D - αW is (1 - α)D plus α times W's Laplacian."""
        own, across, edges = [], [], [np.zeros((2, 0), dtype=int)]
        for effect, size, end in zip(self.effects, self.sizes, np.cumsum(self.sizes), strict=True):
            ones = ParametricMatrix.constant(size, np.arange(size), np.zeros(size, dtype=int))
            if not isinstance(form := effect.form, Field):
                own.append(ones)
                continue
            if not sources([form.dependence]).isdisjoint(self._zeros):
                raise UnsupportedModelError(f"their dependence is random too. {LOO_REMEDY}")
            firsts = np.arange(end - size, end, effect.variable.start.shape[-1])
            edges.append((form.edges[:, None] + firsts[:, None]).reshape(2, -1))
            strengths = np.tile(form.strengths, len(firsts))
            degrees = np.bincount(edges[-1].ravel() - firsts[0], np.tile(strengths, 2), size)
            rest, share = coefficients.of(pt.stack([1 - form.dependence, form.dependence]), (2,))
            own.append(replace(ones, values=degrees, sources=np.full(size, rest)))
            rows = np.arange(len(strengths))
            across.append(
                ParametricMatrix(len(rows), rows, 0 * rows, strengths, np.full(len(rows), share))
            )
        return np.hstack(edges), ParametricMatrix.stack(own + across)


def _with_arguments(part: OutcomeTerms, at: StartingPoint) -> Variable:
    """The terms plus their arguments, so that they move with all that other data would move."""
    arguments = [] if part.dist is None else arguments_of(part.dist)
    (own, *shapes), total = at.shapes([part.terms, *arguments]), part.terms
    for x, shape in zip(arguments, shapes, strict=True):
        if shape[: len(own)] == own:
            total += x if shape == own else pt.sum(x**2, axis=tuple(range(len(own), len(shape))))
    return total


def _constraints(effects: list[Effect]) -> np.ndarray:
    """Independent rows, each of which picks effects that sum to zero."""
    total, blocks = sum(effect.variable.start.size for effect in effects), []
    for effect in effects:
        shape, axes = effect.variable.start.shape, effect.form.zero_sum_axes
        positions = flat_positions(shape)
        lines = []
        for axis in range(len(shape) - axes, len(shape)):
            lines += list(np.moveaxis(positions, axis, -1).reshape(-1, shape[axis]))
            # Once these sums are zero, those through the last slice follow from the others.
            positions = np.delete(positions, -1, axis)
        if len(lines) * total > _MOST_CONSTRAINT_ELEMENTS:
            raise UnsupportedModelError(
                f"{len(lines):,} sums of them are held at zero, which is too many. Use pm.Normal."
            )
        blocks.append(np.zeros((len(lines), effect.variable.start.size)))
        for row, line in zip(blocks[-1], lines, strict=True):
            row[line] = 1.0
    return scipy.linalg.block_diag(*blocks)
