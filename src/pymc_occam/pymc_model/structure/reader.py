"""The structure of a PyMC model, read from its graph as each part is asked for."""

from functools import cached_property
from typing import cast

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_occam.core.observed import Data, Kind, Outcome
from pymc_occam.core.regression import NormalRegression
from pymc_occam.core.structure import MultinomialTable, RowModel, Rows, SampleSpace
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families import family_of, parameters_of
from pymc_occam.families.composite import count_range, mixture_of, untransposed
from pymc_occam.families.real import NORMAL
from pymc_occam.graph.constraints import is_indicator
from pymc_occam.graph.functions import GraphFunction
from pymc_occam.graph.hashing import digest, is_transparent
from pymc_occam.graph.linear import read_linear
from pymc_occam.graph.numeric.program import evaluate
from pymc_occam.graph.traversal import dependents, flatten, op_of, sources
from pymc_occam.pymc_model.likelihood import GraphLikelihood
from pymc_occam.pymc_model.structure.cells import read_cells
from pymc_occam.pymc_model.structure.components import Component, components_of
from pymc_occam.pymc_model.structure.divergence import luckiness_divergence, plain_divergence
from pymc_occam.pymc_model.structure.feedback import FeedbackLikelihood, feeds_back, with_feedback
from pymc_occam.pymc_model.structure.priors import PriorBound, log_densities, read_prior
from pymc_occam.pymc_model.structure.ranges import Argument, Ranges
from pymc_occam.pymc_model.structure.regression import normal_regression, row_model
from pymc_occam.pymc_model.structure.sample_space import sample_space
from pymc_occam.pymc_model.structure.tables import TableReader

_REMEDY = 'Use another penalty, such as "aic" or "bic".'
_SEQUENTIAL = 'Use sequential NML (penalty="snml"), or another penalty such as "aic".'


class GraphStructure:
    """Implements `Structure`."""

    def __init__(self, likelihood: GraphLikelihood) -> None:
        self.likelihood, self.layout = likelihood, likelihood.layout
        self.values = [part.value for part in likelihood.scored]
        self.outcomes, self._limits = likelihood.observed.outcomes, likelihood.declared_slack
        self._refuse_what_has_no_sample_space()
        self.dists = [untransposed(part.dist) for part in likelihood.scored]

    @cached_property
    def graphs(self) -> list[Variable]:
        return self.layout.bind(self.dists) + [m for x in self._limits.values() for m in x]

    @cached_property
    def shareable(self) -> bool:
        return is_transparent(self.graphs)

    def with_feedback[Read](self, likelihood: Read) -> Read:
        for outcome, dist in zip(self.outcomes, self.dists, strict=True):
            if family_of(dist).step_logp:
                raise UnsupportedModelError(
                    f"{outcome.name!r} is a series whose first values are given, so the other data "
                    f"that could have been seen cannot be summed over. {_SEQUENTIAL}"
                )
        if not self.likelihood.space.size:
            return likelihood
        return cast(Read, with_feedback(self.likelihood))

    def fingerprint(self, luckiness: bool) -> bytes:
        space = self.likelihood.space
        arrays = [space.lower, space.upper, space.start]
        for outcome in self.outcomes:
            arrays += [outcome.scored_terms, outcome.kinds == Kind.MISSING]
        graphs = self.graphs + ([self.log_prior.expression] if luckiness else [])
        return digest(graphs, [self.layout.theta, *self.values], arrays)

    def divergence(self, luckiness: bool) -> str:
        self._refuse_dependence()
        if not self.likelihood.space.size or not (luckiness or any(self._components)):
            return ""
        named = zip(self.outcomes, self._components, strict=True)
        unknown = [o.name for o, found in named if not all(part.known for part in found)]
        if not luckiness:
            return plain_divergence(self._ranges, self._priors, unknown)
        soft = list(self._soft_potentials)
        return luckiness_divergence(self._ranges, self._priors, unknown, self.log_prior, soft)

    def tables(self, whole: bool = False, formulas: bool = False) -> list[MultinomialTable] | None:
        if self._tables is None:
            return None
        return [self._tables.whole()] if whole else self._tables.split(formulas)

    def sequences(self, most: int) -> Data | None:
        if any(self._components) or any(outcome.core_ndim for outcome in self.outcomes):
            return None
        firsts, sizes = [], []
        for outcome, dist in zip(self.outcomes, self.dists, strict=True):
            (low, high), scored = count_range(dist, self._fixed), self._scored(outcome)
            firsts.append(np.where(scored, low, outcome.observed).astype(outcome.observed.dtype))
            sizes += np.where(scored, high - low + 1, 1).astype(int).ravel().tolist()
        if np.log(sizes).sum() > np.log(most):
            return None
        strides = np.cumprod([1, *sizes])
        digits = np.arange(strides[-1])[:, None] // strides[:-1] % sizes
        parts = np.split(digits, np.cumsum([x.size for x in firsts])[:-1], axis=1)
        return tuple(x + own.reshape(-1, *x.shape) for x, own in zip(firsts, parts, strict=True))

    def rows(self) -> list[Rows]:
        found = []
        for outcome, dist, parts in zip(self.outcomes, self.dists, self._components, strict=True):
            family, rows = family_of(dist), self._scored(outcome)
            plain = parts and parts[0].known and not (parts[0].limited or mixture_of(dist))
            if not plain or outcome.core_ndim:
                found.append(Rows(outcome.name, int(rows.sum())))
                continue
            arguments = self.layout.bind([x.astype("float64") for x, _ in parts[0].arguments])
            picked = np.flatnonzero(rows)
            flat = flatten([pt.broadcast_to(x, rows.shape).ravel()[picked] for x in arguments])
            linear = tuple(read_linear(x, self.likelihood.point, rows) for x in arguments)
            traits = parts[0].information, family.closed_form
            found.append(Rows(outcome.name, len(picked), self._function([flat]), linear, *traits))
        return found

    @property
    def is_series(self) -> bool:
        return any(family_of(x).step_logp for x in self.dists) or feeds_back(self.likelihood)

    def sample_space(self) -> SampleSpace:
        return sample_space(list(zip(self.outcomes, self.dists, strict=True)), self._fixed)

    def normal_regression(self) -> NormalRegression | None:
        return normal_regression(self.likelihood)

    def row_model(self) -> RowModel | None:
        return row_model(self.likelihood)

    def is_valid(self, theta: np.ndarray) -> np.ndarray:
        if self._validity is None:
            return np.ones(len(theta), dtype=bool)
        return (self._validity(theta) >= 0).all(axis=1)

    def extremity(self, theta: np.ndarray) -> np.ndarray:
        return self._ranges.extremity(theta) if any(self._components) else np.zeros(len(theta))

    @cached_property
    def constraints(self) -> GraphFunction | None:
        slack = [margin for found in self._limits.values() for margin in found]
        return self._function(slack) if slack else None

    @cached_property
    def log_prior(self) -> GraphFunction:
        parts = list(log_densities(self.layout).values())
        parts += [x.sum() for x in self._soft_potentials.values()]
        return self._function([pt.add(pt.zeros(1), *parts)])

    @property
    def normal_prior_scales(self) -> np.ndarray | None:
        scales = []
        for parameter in self.layout.parameters:
            dist, box = parameter.variable.dist, parameter.box
            free = box.elementwise and np.isinf([box.lower, box.upper]).all()
            if not free or family_of(dist) is not NORMAL or self.likelihood.potentials:
                return None
            mean, scale = map(self._fixed, parameters_of(dist))
            if mean is None or scale is None:
                return None
            scales.append(np.broadcast_to(scale, box.lower.shape).ravel())
        return np.concatenate(scales).astype(float)

    @property
    def periodic(self) -> bool:
        varying = dependents(self.graphs, [self.layout.theta])
        return any(isinstance(op_of(x), ps.Sin | ps.Cos | ps.Tan | ps.Mod) for x in varying)

    def _function(self, parts: list[Variable]) -> GraphFunction:
        return self.likelihood.function(flatten(parts).astype("float64"))

    def _fixed(self, expression: Variable) -> np.ndarray | None:
        if not sources([expression]).isdisjoint([*self.layout.starts, *self.values]):
            return None
        return np.asarray(evaluate([expression], self.layout.starts | self.likelihood.data)[0])

    def _scored(self, outcome: Outcome) -> np.ndarray:
        """Mask of the scored entries, in the shape of the data as the likelihood takes them."""
        shape = outcome.observed.shape
        if outcome.values.shape == shape:
            return (outcome.kinds != Kind.MISSING) & ~outcome.given
        rows = outcome.scored_terms.reshape(*shape[: len(shape) - outcome.core_ndim], -1)[..., 0]
        return np.broadcast_to(rows.reshape(rows.shape + (1,) * outcome.core_ndim), shape)

    @cached_property
    def _soft_potentials(self) -> dict[str, Variable]:
        """The Potentials that add to the prior's density, and do not merely bound it."""
        potentials, variables = self.likelihood.potentials, self.layout.starts.keys()
        return {name: x for name, x in potentials.items() if not is_indicator(x, variables)}

    @cached_property
    def _validity(self) -> GraphFunction | None:
        slack = self.likelihood.validity_slack([])
        return self._function(slack) if slack else None

    @cached_property
    def _components(self) -> list[list[Component]]:
        """By outcome; none for one whose possible values are finitely many."""
        return [list(components_of(dist, self._fixed)) for dist in self.dists]

    @cached_property
    def _priors(self) -> list[PriorBound]:
        return [read_prior(parameter, self._fixed) for parameter in self.layout.parameters]

    @cached_property
    def _ranges(self) -> Ranges:
        arguments = [
            Argument(outcome.name, part, expression.astype("float64"), role, self._scored(outcome))
            for outcome, found in zip(self.outcomes, self._components, strict=True)
            for part in found
            for expression, role in part.arguments
        ]
        return Ranges(
            arguments, self.layout, self.likelihood.space, self.is_valid, self.constraints
        )

    @cached_property
    def _tables(self) -> TableReader | None:
        if any(self._components) or not sources(self.dists).isdisjoint(self.values):
            return None
        pairs = zip(self.outcomes, self.dists, strict=True)
        cells = [read_cells(outcome, dist, self._fixed) for outcome, dist in pairs]
        listed = [part for part in cells if part is not None]
        return TableReader(self.likelihood, listed, self._limits) if listed == cells else None

    def _refuse_what_has_no_sample_space(self) -> None:
        space = self.likelihood.space
        for part in self.likelihood.scored:
            if part.dist is None:
                raise UnsupportedModelError(
                    f"{part.outcome.name!r} is a Potential, so the other data that could have been "
                    f"seen cannot be summed over. {_REMEDY}"
                )
        if space.choices:
            raise UnsupportedModelError(
                f"{space.describe(~space.continuous)} is discrete, or acts only in steps, and the "
                f"normaliser is computed only for continuous parameters. {_REMEDY}"
            )

    def _refuse_dependence(self) -> None:
        used = sources(self.graphs)
        parents = [o for o, x in zip(self.outcomes, self.values, strict=True) if x in used]
        if not parents or not self.likelihood.space.size:
            return
        # Values that are only given stay as they are when sequences are drawn step by step.
        stepwise = isinstance(self.likelihood, FeedbackLikelihood)
        complete = all(
            (x.kinds != Kind.MISSING).all() and (stepwise or x.scored_terms.all()) for x in parents
        )
        bounds = sources([*self.layout.values.values(), *self.graphs[len(self.dists) :]])
        if any(self._components) or not (complete and bounds.isdisjoint(self.values)):
            remedy = "To take it as given, leave it out of Candidate(model, var_names=...). "
            raise UnsupportedModelError(
                f"The model's distributions depend on the observed {parents[0].name!r}. That is "
                "summed over only where every outcome has a fixed, finite set of values. "
                + remedy * (not stepwise)
                + _SEQUENTIAL
            )
