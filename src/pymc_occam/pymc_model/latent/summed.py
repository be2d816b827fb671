"""The likelihood of a model whose discrete latent variables are summed out."""

import copy
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from graphlib import TopologicalSorter

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import Data, Kind, ObservedData
from pymc_occam.core.rows import assemble_observed
from pymc_occam.core.space import ParameterSpace
from pymc_occam.core.structure import Structure
from pymc_occam.core.weights import WeightsError
from pymc_occam.errors import FitError, UnsupportedModelError
from pymc_occam.graph.numeric.program import Program
from pymc_occam.graph.traversal import flatten, sources, substitute
from pymc_occam.marginal import LOO_REMEDY
from pymc_occam.marginal.discrete import joined_into_blocks
from pymc_occam.notes import ModelNote
from pymc_occam.optimize.maximise import maximise
from pymc_occam.optimize.optimum import find_optimum
from pymc_occam.optimize.starts import ROUGHLY
from pymc_occam.pymc_model.latent.labels import IMPOSSIBLE, LabelSum
from pymc_occam.pymc_model.latent.ranges import Range, summing
from pymc_occam.pymc_model.likelihood import GraphLikelihood
from pymc_occam.pymc_model.mixtures import cluster_rows, has_collapsed
from pymc_occam.pymc_model.parameters import Layout

_log = logging.getLogger(__name__)

# A cut sum is trusted if its last quarter, which bounds the rest, holds less than this in all.
_NEGLIGIBLE = 1e-6
# An estimate that still reaches a cut that has been doubled so often is only following it.
_MOST_DOUBLINGS = 4
# The key under which `LabelSum.near_cut` is kept with the variables, though no fit shows it.
_NEAR_CUT = "near the cut"
# Labels with more values than this are counts, and no clusters.
_MOST_CLUSTERS = 30
# In a start, each value of a label gets this much of a row, so that no component is collapsed.
_SMOOTHING = 0.3
# A log-density so low counts as impossible, and can still be added to without loss.
_LOWEST = -1e6


class SummedLikelihood(GraphLikelihood):
    """It gives the search the same hints as a `pm.Mixture` does."""

    def __init__(
        self,
        space: ParameterSpace,
        observed: ObservedData,
        layout: Layout,
        summed: LabelSum,
        reported: dict[str, Variable],
        potentials: dict[str, Variable],
        backend: str | None,
    ) -> None:
        self.summed, self.names = summed, tuple(variable.name for variable in summed.labels)
        cause = f"the discrete variables {', '.join(map(repr, self.names))}"
        observed = joined_into_blocks(observed, summed.groups, cause)
        if observed.is_weighted and observed.dependence:
            raise WeightsError(
                f"`weights` repeat independent rows, but these are tied by {cause}. Repeat the "
                "rows in the data, with np.repeat."
            )
        if summed.range.cut.any():
            reported = reported | {_NEAR_CUT: summed.near_cut()}
        if backend:
            # A compiled gradient is NaN wherever some value of a label is impossible.
            _log.info("The sum over %s is run by NumPy, and not compiled by %s.", cause, backend)
        super().__init__(
            space, observed, layout, summed.scored, reported, potentials, _no_structure
        )
        clusters = not summed.range.cut.any() and summed.range.count.max() <= _MOST_CLUSTERS
        self.hints = replace(
            self.hints,
            structural_starts=self._starts_from_clusters if clusters else None,
            collapsed=self._has_collapsed if clusters else None,
        )
        top = (summed.range.lower + summed.range.count - 1)[summed.range.cut]
        how = f" up to {top.max():,}, past which the rest is negligible" if top.size else " exactly"
        self.notes = (ModelNote.SUMMED(names=self.names, how=how),)

    def hessian(self, theta: np.ndarray, weights: np.ndarray, data: Data | None) -> None:
        return None

    def simulate(self, theta: np.ndarray, rng: np.random.Generator) -> Data:
        """Each data set has new labels."""
        complete = self._once("complete data", self._complete_data)
        drawn = dict(zip(complete.data, complete.simulate(theta, rng), strict=True))
        return tuple(drawn[value] for value in self.data)

    def draw_natural(
        self, theta: np.ndarray, names: tuple[str, ...], rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        summed = self.summed
        shape = max(summed.plan.shape), len(summed.range.count)

        def prepare() -> Program:
            gumbel, reported = pt.tensor(shape=shape), [self.reported[name] for name in names]
            outputs = substitute(reported, {summed.most_probable: summed.drawn(gumbel)})
            inputs = dict([self.point, (gumbel, np.zeros(shape))])
            return Program(inputs, self.layout.bind(outputs), self.data)

        drawn = self._once(("drawn", names), prepare)(theta, rng.gumbel(size=(len(theta), *shape)))
        values = zip(names, drawn, strict=True)
        return {name: np.broadcast_to(x, (len(theta), *x.shape[1:])) for name, x in values}

    def confounds(self, effects: list[Variable]) -> bool:
        """Whether effects enter the rows of groups whose labels the data never rule out."""
        shared = not sources([part.terms for part in self.summed.explained]).isdisjoint(effects)
        if not (shared and self.observed.dependence):
            return False
        table = self.function(self.summed.table.ravel())
        return bool((table(self.space.start[None]) > IMPOSSIBLE).all())

    def _complete_data(self) -> GraphLikelihood:
        """The likelihood in which the labels are outcomes too, each after those it depends on."""
        parts = {part.value: part for part in (*self.summed.priors, *self.summed.conditional)}
        parents = {
            value: [x for x in parts if x in used and x is not value]
            for value, part in parts.items()
            for used in [sources([part.terms])]
        }
        scored = [parts[value] for value in TopologicalSorter(parents).static_order()]
        observed = assemble_observed([part.outcome for part in scored], None)
        return GraphLikelihood(self.space, observed, self.layout, scored, {}, {}, _no_structure)

    def _arguments(self) -> Variable:
        """The table shows each component even where the data give it next to no weight."""
        return flatten([self.summed.table, super()._arguments()])

    def _starts_from_clusters(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The fits to the complete data, with labels from random clusterings of their rows."""
        summed, plan = self.summed, self.summed.plan
        labelled = copy.copy(self)
        labelled.terms = self._once("table", lambda: self.function(summed.table.ravel()))
        ranks = [
            cluster_rows(self._features(span, rng), int(summed.range.count[span].max()), count, rng)
            for span in summed.spans
        ]
        # The last column stands for no label.
        chosen = np.hstack([*ranks, np.zeros((count, 1), dtype=int)])[:, plan.slots]
        rows = np.ravel_multi_index(tuple(chosen.swapaxes(0, 1)), plan.shape)
        picked = rows[:, None] == np.arange(np.prod(plan.shape))[:, None]
        possible = labelled.terms(self.space.generic_points(0.3, rng)) > IMPOSSIBLE
        weights = (picked.reshape(count, -1) + _SMOOTHING / len(plan.colours)) * possible
        starts = np.tile(self.space.start, (count, 1))
        return maximise(labelled, starts, weights=weights, settings=ROUGHLY).theta

    def _features(self, span: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The data that depend on each of some labels; their mean if they differ in number."""
        columns, first = [], 0
        for outcome in (part.outcome for part in self.summed.explained):
            width = int(np.prod(outcome.values.shape[outcome.values.ndim - outcome.core_ndim :]))
            entries = outcome.term_keys[outcome.scored_terms, None] // 2 + np.arange(width)
            values = np.nan_to_num(outcome.values.ravel()[entries])
            own = self.summed.incidence[first : first + len(values)][:, span].T.tocsr()
            first, sizes = first + len(values), np.diff(own.indptr)
            if sizes.min() == sizes.max():
                columns.append(values[own.indices].reshape(len(span), sizes[0] * width))
            else:
                columns.append(own @ values / np.maximum(sizes, 1)[:, None])
        features = np.hstack(columns)
        return features if features.any() else rng.random((len(span), 1))

    def _has_collapsed(self, theta: np.ndarray, data: Data | None) -> np.ndarray:
        """Each combination of labels is taken as a component."""
        summed, collapsed = self.summed, np.zeros(len(theta), dtype=bool)

        def outputs() -> list[Variable]:
            return [summed.responsibilities.T, summed.table.T]

        places = summed.by_outcome(np.cumsum(summed.used) - 1)
        for part, terms in zip(summed.explained, places, strict=True):
            if (part.outcome.kinds == Kind.DENSITY).any():
                for chunk, (shares, table) in self._in_chunks("components", outputs, theta, data):
                    densities = np.maximum(table[:, terms], _LOWEST)
                    log_weights = np.log(shares[:, terms] + np.finfo(float).tiny) - densities
                    collapsed[chunk] |= has_collapsed(part.outcome, log_weights, densities)
        return collapsed


def _no_structure(_: GraphLikelihood) -> Structure:
    raise UnsupportedModelError(
        "The likelihood is a sum over discrete latent variables, whose normaliser over all "
        'possible data is not computed. Use penalty="aic", "bic" or "tic"; or, if each row has a '
        "label of its own, write the model with pm.Mixture."
    )


def check_classes(marginal: Likelihood, names: list[str]) -> None:
    """Refuse a degenerate fit of classes that an effect of the same group can stand in for.

    The effect may have a peak for each class, and an integral about one peak is too small. The
    search may flee that loss to where the classes merge, and where the integral passes its checks.
    """
    try:
        optimum = find_optimum(marginal)
    except FitError as error:
        _log.debug("The classes are not checked, and the fit will fail again: %s", error)
        return
    held = np.delete(optimum.diagnosis.on_bound, marginal.space.variances)
    if held.any() or optimum.diagnosis.diverging.any() or optimum.identification.null.any():
        with summing(names):
            raise UnsupportedModelError(
                "each class gives the random effects a peak of its own, and the fit has lost a "
                "class, perhaps only because peaks were missed. For Normal outcomes, write a "
                f"pm.Mixture of pm.MvNormal, with the effects in its covariance. Or: {LOO_REMEDY}"
            )


def with_enough_values(
    read: Callable[[Mapping[Variable, Range]], Likelihood],
    ranges: Mapping[Variable, Range],
) -> Likelihood:
    """The likelihood whose unbounded sums leave out nothing that matters at its own maximum."""
    names = [value.name for value, own in ranges.items() if own.cut.any()]
    if not names:
        return read(ranges)
    for _ in range(_MOST_DOUBLINGS + 1):
        likelihood = read(ranges)
        try:
            theta = find_optimum(likelihood).theta
        except FitError as error:
            _log.debug("The cut is not checked, and the fit will fail again: %s", error)
            return likelihood
        # With the latent variables that are shown, so that any effects are at their modes.
        shown = [variable.name for variable in likelihood.space.variables if variable.latent]
        if likelihood.natural(theta[None], (*shown, _NEAR_CUT))[_NEAR_CUT][0] < _NEGLIGIBLE:
            return likelihood
        top = max((own.lower + own.count).max() for own in ranges.values()) - 1
        ranges = {value: own.doubled() for value, own in ranges.items()}
    with summing(names):
        raise UnsupportedModelError(
            f"their estimates keep growing with the sum, which has reached {top:,}. The data may "
            "not tell large counts that are seldom seen from small ones that often are. Bound the "
            f"counts' mean with a prior such as pm.Uniform. Or: {LOO_REMEDY}"
        )
