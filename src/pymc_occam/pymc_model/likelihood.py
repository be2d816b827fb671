"""The likelihood of a PyMC model, evaluated from its graph."""

import copy
import logging
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.scalar.math import GammaLn
from pytensor.tensor.special import LogAddExp, LogSumExp

from pymc_occam.core.differentiable import (
    Composition,
    InequalityConstraints,
    select_data,
    sketch_jacobian,
    sketch_points,
)
from pymc_occam.core.likelihood import Likelihood, SearchHints
from pymc_occam.core.numerics import IN_MEMORY
from pymc_occam.core.observed import Data, Kind, ObservedData
from pymc_occam.core.space import ParameterSpace
from pymc_occam.core.structure import Structure
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families import family_of, parameters_of
from pymc_occam.families.composite import may_have_kinks, mixture_of
from pymc_occam.graph.black_box import split_at_black_boxes
from pymc_occam.graph.constraints import domain_slack, support_slack, validity_slack
from pymc_occam.graph.functions import GraphFunction
from pymc_occam.graph.hessian import find_predictors
from pymc_occam.graph.kinks import kinks
from pymc_occam.graph.numeric.program import Program, Sampler
from pymc_occam.graph.numeric.reference import EvaluationError
from pymc_occam.graph.traversal import (
    affine_variables,
    arguments_of,
    dependents,
    flatten,
    has_loop,
    is_plain,
    op_of,
    strip_views,
    substitute,
    without_link,
)
from pymc_occam.optimize.maximise import maximise
from pymc_occam.optimize.starts import ROUGHLY
from pymc_occam.pymc_model.mixtures import (
    component_scores,
    has_collapsed,
    is_clusterable,
    labelled_terms,
    random_labels,
)
from pymc_occam.pymc_model.outcomes import OutcomeTerms
from pymc_occam.pymc_model.parameters import Layout, Parameter, move_inside
from pymc_occam.pymc_model.unseen import unseen_in_potentials, with_unseen_categories

logger = logging.getLogger(__name__)

# A further graph pays for itself if one Hessian saves so many elements. It costs so many gradients.
_WORTH_A_SECOND_DERIVATIVE, _GRADIENTS_IN_A_HESSIAN = 150_000, 3


class GraphLikelihood(Likelihood):
    """Each graph beyond the terms themselves is prepared only if it is asked for.

    Parameters
    ----------
    scored, reported, potentials
        Expressions in the variables' placeholders, which `layout` binds to the coordinates.
    read_structure
        What `structure` calls.
    """

    terms: GraphFunction

    def __init__(
        self,
        space: ParameterSpace,
        observed: ObservedData,
        layout: Layout,
        scored: list[OutcomeTerms],
        reported: dict[str, Variable],
        potentials: dict[str, Variable],
        read_structure: Callable[["GraphLikelihood"], Structure],
        backend: str | None = None,
    ) -> None:
        scored = [_with_unused_held(part, layout) for part in scored]
        self.space, self.observed, self.layout, self.scored = space, observed, layout, scored
        self.reported, self.potentials, self.backend = reported, potentials, backend
        self.data = {part.value: part.outcome.observed for part in scored}
        self.point = (layout.theta, space.start)
        self._read_structure = read_structure
        self._prepared: dict[Hashable, object] = {}
        self._parts = layout.bind([part.terms for part in scored])
        self.terms = self.function(flatten([part.terms for part in scored]), backend)
        self.terms.verify(_away_from_start(space))
        self.backend = "python" if self.terms.backend == "python" else backend
        self.width = self.terms.width
        summed = any(isinstance(op_of(v), LogSumExp | LogAddExp) for v in ancestors(self._parts))
        variables, signed = layout.values.keys(), self._never_negative()
        shapes = _moving_shapes([part.terms for part in scored], variables)
        clusterable = any(is_clusterable(part.dist) for part in scored)
        self.hints = SearchHints(
            smooth=not any(_has_kinks(part, variables, signed) for part in scored),
            unimodal=not potentials and _is_unimodal(scored, layout),
            mixture=summed and bool(np.isin(observed.kinds, [Kind.DENSITY, Kind.UNKNOWN]).any()),
            prior_draws=self._prior_draws,
            structural_starts=self._clustered_starts if clusterable else None,
            collapsed=self._collapsed,
            jacobians=self._jacobians,
            pooled=any(part.may_be_total for part in scored),
            log_shapes=self.function(pt.log(flatten(shapes).astype("float64"))) if shapes else None,
            cost=self.terms.cost,
            black_box=self.terms.has_black_box,
        )

    def function(self, expression: Variable, backend: str | None = None) -> GraphFunction:
        """A vector expression in the variables, as a function of the coordinates and the data."""
        return GraphFunction(self.layout.bind([expression])[0], self.point, self.data, backend)

    def natural(self, theta: np.ndarray, names: tuple[str, ...]) -> dict[str, np.ndarray]:
        def prepare() -> Program:
            outputs = self.layout.bind([self.reported[name] for name in names])
            return Program(dict([self.point]), outputs, self.data)

        values = zip(names, self._once(names, prepare)(theta), strict=True)
        return {name: np.broadcast_to(x, (len(theta), *x.shape[1:])) for name, x in values}

    def hessian(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None
    ) -> np.ndarray | None:
        saved = len(theta) * (theta.shape[1] - _GRADIENTS_IN_A_HESSIAN)
        worthwhile = saved * len(self.observed.counts) > _WORTH_A_SECOND_DERIVATIVE
        if not (worthwhile and self.terms.has_gradient and self.terms.backend is None):
            return None
        new_data = data is not None
        found = self._once(
            ("predictors", new_data), partial(find_predictors, self, self.terms, new_data)
        )
        return found.hessian(theta, weights, data) if found else None

    def composition(self) -> Composition | None:
        if self.terms.has_gradient or not self.hints.black_box:
            return None
        return split_at_black_boxes(self.terms)

    def cell_counts(self, weights: np.ndarray, data: Data | None) -> None:
        return None

    def cdf(self, theta: np.ndarray, entries: np.ndarray, grid: np.ndarray) -> np.ndarray | None:
        observed, total = self.observed, np.zeros(len(grid))
        if len(observed.values) * len(grid) > IN_MEMORY:
            return None
        masks = observed.by_outcome(np.isin(np.arange(len(observed.values)), entries))
        for index, (outcome, mask) in enumerate(zip(observed.outcomes, masks, strict=True)):
            if mask.any():
                if (values := self._outcome_cdf(index, theta, grid)) is None:
                    return None
                total += outcome.by_entry(values)[:, mask.ravel()].sum(axis=1)
        return total / len(entries)

    def _outcome_cdf(self, index: int, theta: np.ndarray, grid: np.ndarray) -> np.ndarray | None:
        """By point of the grid and observed number; None if PyMC has no closed form."""
        part = self.scored[index]
        if part.dist is None or part.outcome.core_ndim:
            return None
        try:
            expression = pt.exp(pm.logcdf(part.dist, part.value, warn_rvs=False)).ravel()
        except (NotImplementedError, TypeError) as error:
            logger.debug("%r has no distribution function: %s", part.outcome.name, error)
            return None
        if has_loop(expression):
            return None
        own, data = part.outcome.observed, list(self.observed.data)
        levels = grid if own.dtype.kind == "f" else np.floor(grid)
        data[index] = np.multiply.outer(levels, np.ones(own.shape)).astype(own.dtype)
        values = self.function(expression)(theta[None], tuple(data))
        return None if np.isnan(values).any() else values

    def structure(self) -> Structure:
        return self._read_structure(self)

    @cached_property
    def declared_slack(self) -> dict[str, list[Variable]]:
        """By Potential or variable, the margins of the constraints that the box does not hold."""
        layout = self.layout
        declared = {
            name: support_slack(layout.bind([potential])[0], layout.theta)
            for name, potential in self.potentials.items()
        }
        declared |= {p.variable.name: layout.bind(p.box.slack) for p in layout.parameters}
        return {name: slack for name, slack in declared.items() if slack}

    def validity_slack(self, signed: list[Variable]) -> list[Variable]:
        """The margins of the distributions' own checks, given that `signed` are not negative."""
        return [
            m for terms in self._parts for m in validity_slack(terms, self.layout.theta, signed)
        ]

    @cached_property
    def constraints(self) -> InequalityConstraints | None:  # type: ignore[override]
        edges = {
            part.outcome.name: support_slack(terms, self.layout.theta)
            for part, terms in zip(self.scored, self._parts, strict=True)
        }
        slack = [m for found in (*edges.values(), *self.declared_slack.values()) for m in found]
        signed = self.layout.bind(self._never_negative())
        given = [x for p in self.scored if p.dist is not None for x in arguments_of(p.dist)]
        slack += self.validity_slack(signed)
        slack += domain_slack(self.layout.bind(given), self.layout.theta, signed)
        if not slack:
            return None
        return InequalityConstraints(
            GraphFunction(flatten(slack).astype("float64"), self.point, self.data),
            tuple(name for name, found in edges.items() if found),
            tuple(self.declared_slack),
        )

    def simulate(self, theta: np.ndarray, rng: np.random.Generator) -> Data:
        data = [np.repeat(part, len(theta), axis=0) for part in self.observed.data]
        for index, part in enumerate(self.scored):
            try:
                sampler = self._once(part.value, partial(self._data_sampler, part))
                data[index] = sampler(len(theta), rng, theta, *data)
            except EvaluationError as error:
                if not isinstance(error.__cause__, NotImplementedError):
                    raise
                raise UnsupportedModelError(
                    f"Data cannot be simulated for {part.outcome.name!r}. Give its CustomDist a "
                    "`random` or `dist` function."
                ) from error
        return tuple(data)

    def _prior_draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        theta = np.tile(self.space.start, (count, 1))
        theta += rng.standard_normal(theta.shape) * (1 + np.abs(theta)) * self.space.continuous
        for parameter in self.layout.parameters:
            sampler = self._once(parameter.variable, partial(self._prior_sampler, parameter))
            try:
                if sampler is not None:
                    theta[:, parameter.span] = sampler(count, rng).reshape(count, -1)
            except EvaluationError as error:
                logger.debug("A prior's draws failed, so other starts are used: %s", error)
        return move_inside(theta, self.space.lower, self.space.upper)

    def _clustered_starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """For a mixture, the fits to random clusterings of the data."""

        def prepare() -> GraphFunction:
            return self.function(flatten([labelled_terms(part) for part in self.scored]))

        labelled = copy.copy(self)
        labelled.terms = self._once("labelled", prepare)
        labelled._prepared = {("predictors", False): None}
        weights = np.hstack(
            [
                random_labels(part, self.layout.starts | self.data, count, rng)
                for part in self.scored
            ]
        )
        starts = np.tile(self.space.start, (count, 1))
        return maximise(labelled, starts, weights=weights, settings=ROUGHLY).theta

    def _jacobians(self, theta: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        """Random sketches of the Jacobians whose rank is the number of identified parameters.

        One is of the distributions' arguments. Where a distribution may not identify its own
        arguments, or some rows are not scored, another is of the terms of real and simulated data.
        """
        probes = sketch_points(theta)
        arguments = self._once("arguments", lambda: self.function(self._arguments()))
        matrices = [sketch_jacobian(arguments, probes, self.width, rng)]
        plain = all(is_plain(part.dist) and part.outcome.scored_terms.all() for part in self.scored)
        if not plain and not (self.constraints and self.constraints.edges):
            used = self.observed.scored_terms
            scores = [sketch_jacobian(self.terms, probes, self.width, rng, used)]
            try:
                others = [self.simulate(probes, rng)]
            except UnsupportedModelError as error:
                logger.debug("Identification is judged without simulated data: %s", error)
                others = list(with_unseen_categories(self, probes))
            scores += [
                sketch_jacobian(self.terms, probes, self.width, rng, used, x) for x in others
            ]
            matrices.append(np.vstack(scores))
        for terms, data in unseen_in_potentials(self.scored, self._with_input, probes):
            more = sketch_jacobian(terms, probes, self.width, rng, data=data)
            matrices = [np.vstack([matrix, more]) for matrix in matrices]
        return matrices

    def _with_input(
        self, expression: Variable, holder: Variable, values: np.ndarray
    ) -> tuple[GraphFunction, Data]:
        """As `function`, with one more array of data; and all of its data."""
        values, [bound] = values.astype(holder.dtype), self.layout.bind([expression.ravel()])
        function = GraphFunction(bound, self.point, self.data | {holder: values})
        return function, (*self.observed.data, values[None])

    def _collapsed(self, theta: np.ndarray, data: Data | None) -> np.ndarray:
        collapsed = np.zeros(len(theta), dtype=bool)
        for part in self.scored:
            if part.dist is not None and (mixed := mixture_of(part.dist)) and not mixed.hurdle:
                scores = partial(component_scores, part.dist, part.value)
                for chunk, found in self._in_chunks((part.value, "scores"), scores, theta, data):
                    collapsed[chunk] |= has_collapsed(part.outcome, *found)
        return collapsed

    def _in_chunks(
        self,
        key: Hashable,
        outputs: Callable[[], list[Variable]],
        theta: np.ndarray,
        data: Data | None,
    ) -> Iterator[tuple[slice, list[np.ndarray]]]:
        """The values of some expressions for each block of points, each with its own data."""

        def prepare() -> Program:
            inputs, fixed = ({}, self.data) if data is None else (self.data, {})
            return Program(dict([self.point]) | inputs, self.layout.bind(outputs()), fixed)

        program = self._once((key, data is None), prepare)
        for chunk in self.chunks(len(theta)):
            yield chunk, program(theta[chunk], *(select_data(data, chunk) or ()))

    def _never_negative(self) -> list[Variable]:
        """The variables that their boxes already keep from being negative."""
        parameters = self.layout.parameters
        own = (p for p in parameters if p.box.coordinates is p.variable.value)
        return [p.variable.value for p in own if (p.box.lower >= 0).all()]

    def _arguments(self) -> Variable:
        parts = [
            [part.terms] if part.dist is None else arguments_of(part.dist) for part in self.scored
        ]
        # A link that has saturated would hide its predictor's slopes.
        return flatten([without_link(x).astype("float64") for part in parts for x in part])

    def _data_sampler(self, part: OutcomeTerms) -> Sampler:
        dist = part.dist
        if dist is not None and (family := family_of(dist)).step_logp:
            dist = family.continuation and family.continuation(dist, part.value)
        if dist is None:
            raise UnsupportedModelError(
                f"Data cannot be simulated for {part.outcome.name!r}: a Potential has no "
                "distribution, and of the series only AR and random walks can be continued."
            )
        return Sampler(self.layout.bind([dist])[0], dict([self.point]) | self.data)

    def _prior_sampler(self, parameter: Parameter) -> Sampler | None:
        """None for a prior that is improper, or whose draws would need a compiler."""
        variable = parameter.variable
        # The prior of a series' start has the series' axis.
        dist = variable.dist.squeeze() if not variable.value.ndim else variable.dist
        [drawn] = substitute([parameter.box.coordinates], {variable.value: dist})
        if has_loop(drawn):
            return None
        try:
            return Sampler(drawn, {}, self.layout.starts | self.data)
        except EvaluationError as error:
            logger.debug("Starts for %r are not drawn from its prior: %s", variable.name, error)
            return None

    def _once[T](self, key: Hashable, prepare: Callable[[], T]) -> T:
        if key not in self._prepared:
            self._prepared[key] = prepare()
        return cast(T, self._prepared[key])

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_prepared": {}}


def _with_unused_held(part: OutcomeTerms, layout: Layout) -> OutcomeTerms:
    """Hold at its start any argument that the density ignores, and which so has no coordinate."""
    held = {
        v: pt.constant(x, dtype=v.dtype) for v, x in layout.starts.items() if v not in layout.values
    }
    if part.dist is None or not held:
        return part
    terms, dist = substitute([part.terms, part.dist], held)
    return replace(part, terms=terms, dist=dist)


def _away_from_start(space: ParameterSpace) -> np.ndarray:
    [point] = space.generic_points(0.5, np.random.default_rng(0))
    for index, values in space.choices.items():
        point[index] = values[len(values) // 3]
    return point


def _has_kinks(
    part: OutcomeTerms, variables: Collection[Variable], signed: Collection[Variable]
) -> bool:
    """Whether the terms may have a corner or a jump. `signed` variables are never negative."""
    opaque = part.dist is None or may_have_kinks(part.dist)
    graphs = [part.terms] if opaque else arguments_of(part.dist)
    return any(True for graph in graphs for _ in kinks(graph, variables, signed))


def _is_unimodal(scored: list[OutcomeTerms], layout: Layout) -> bool:
    """Whether the log-likelihood is concave in the coefficients, with at most one free scale."""
    if any(parameter.box.holes for parameter in layout.parameters):
        return False
    for part in scored:
        concave_in = part.dist is not None and family_of(part.dist).concave_in
        if not (found := concave_in and concave_in(*parameters_of(part.dist))):
            return False
        predictors, scale = found
        if scale is not None and scale in dependents([scale], layout.values.keys()):
            scale = strip_views(scale)
            alone = len(scored) == 1 and scale in layout.values and not scale.ndim
            if not alone or dependents(predictors, [scale]) != {scale}:
                return False
        bound = layout.bind(predictors)
        nonlinear = dependents(bound, [layout.theta]) - affine_variables(bound, [layout.theta])
        if not nonlinear.isdisjoint(bound):
            return False
    return True


def _moving_shapes(terms: list[Variable], parameters: Collection[Variable]) -> list[Variable]:
    """The arguments of log-gamma that depend on parameters, outside the forms that are stable."""
    moving = dependents(terms, parameters)
    guarded = [v for v in ancestors(terms) if getattr(v.tag, "seamless", False)]
    exposed = (v for v in ancestors(terms, blockers=guarded) if v in moving)
    return [v.owner.inputs[0] for v in exposed if isinstance(op_of(v), GammaLn)]
