"""Sums discrete latent variables out of a model's terms.

Each row keeps its term, which becomes an equal share of its group's marginal log-probability. So
the result is laid over the data as any likelihood is, and effects can be integrated out of it.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable
from scipy.sparse import csr_array, eye_array, vstack

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.graph.incidence import IntegerGraph, TooEntangledError
from pymc_occam.graph.traversal import sources, substitute
from pymc_occam.marginal import LOO_REMEDY
from pymc_occam.marginal.discrete import plan_sum
from pymc_occam.pymc_model.checks import (
    check_not_infinite,
    check_not_random,
    with_constants,
    without_unused_nan,
)
from pymc_occam.pymc_model.latent.ranges import CHAINED, Range, summing
from pymc_occam.pymc_model.latent.rewrite import with_values
from pymc_occam.pymc_model.latent.unobserved import MOST_DISCRETE_PARAMETERS
from pymc_occam.pymc_model.outcomes import (
    OutcomeTerms,
    StartingPoint,
    score_observed,
    score_outcomes,
    starting_point,
)
from pymc_occam.pymc_model.snapshot import (
    FreeVariable,
    NamedExpression,
    Observed,
    Snapshot,
    reached_by,
)

# Stands for a log-probability of -inf within the sums, whose gradients it leaves finite.
IMPOSSIBLE = -1e30
# A term that depends on more labels than this has over a million combinations of them.
_MOST_IN_A_TERM = 20


class LabelSum:
    """The sum over `labels` of the `conditional` terms and the labels' own `priors`.

    Attributes
    ----------
    explained
        The outcomes that depend on the labels, with their terms given the labels.
    table
        (combinations, factors): the scored terms of those outcomes, and then the priors.
    scored
        All outcomes, with the labels summed out.
    """

    def __init__(
        self,
        labels: list[FreeVariable],
        ranges: Mapping[Variable, Range],
        priors: list[OutcomeTerms],
        conditional: list[OutcomeTerms],
        at: StartingPoint,
    ) -> None:
        self.labels, self.priors, self.conditional = labels, priors, conditional
        values = [variable.value for variable in labels]
        self.explained = [
            _by_row(part) for part in conditional if not sources([part.terms]).isdisjoint(values)
        ]
        own = [ranges[value] for value in values]
        self.range = Range(
            *(np.concatenate(x) for x in zip(*(vars(r).values() for r in own), strict=True))
        )
        self.spans = np.split(
            np.arange(len(self.range.count)), np.cumsum([len(r.cut) for r in own[:-1]], dtype=int)
        )
        self.used = np.concatenate([part.outcome.scored_terms for part in self.explained])
        with summing([variable.name for variable in labels]):
            factors = [part.terms for part in (*self.explained, *priors)]
            graph = IntegerGraph(factors, values, at.starts, at.data)
            self.incidence = self._incidence(graph)
            if (plan := plan_sum(self.incidence, self.range.count)) is None:
                raise UnsupportedModelError(CHAINED)
        self.plan = plan
        self.table = self._table(graph)
        self.totals = self._totals()
        self.scored = self._shared_out(at)

    def _incidence(self, graph: IntegerGraph) -> csr_array:
        try:
            found = graph.incidence(_MOST_IN_A_TERM)
        except TooEntangledError:
            raise UnsupportedModelError(
                f"one term depends on more than {_MOST_IN_A_TERM} of their elements, so there are "
                f"too many combinations. {LOO_REMEDY}"
            ) from None
        count = len(self.explained)
        for variable, span in zip(self.labels, self.spans, strict=True):
            together = max(np.diff(x[:, span].indptr).max() for x in found[:count])
            if together == len(span) > MOST_DISCRETE_PARAMETERS and not variable.imputes:
                raise UnsupportedModelError(
                    f"one row depends on all of {variable.name!r}, as in variable selection, so "
                    f"its elements belong to no rows or groups. {LOO_REMEDY}"
                )
        priors = vstack(found[count:]) + eye_array(len(self.range.count), dtype=bool)
        return vstack([vstack(found[:count], format="csr")[self.used], priors], format="csr")

    def _table(self, graph: IntegerGraph) -> Variable:
        # A label with fewer values than others of its colour repeats its last, as impossible.
        ranks, count = self.plan.ranks, len(self.explained)
        values = self.range.lower + np.minimum(ranks, self.range.count - 1)
        parts = graph.at_each(
            [
                values[:, span].reshape(-1, *variable.start.shape)
                for variable, span in zip(self.labels, self.spans, strict=True)
            ]
        )
        terms, priors = (pt.concatenate(x, axis=1) for x in (parts[:count], parts[count:]))
        if (repeated := ranks >= self.range.count).any():
            priors = pt.switch(repeated, IMPOSSIBLE, priors)
        terms = terms if self.used.all() else terms[:, np.flatnonzero(self.used)]
        table = pt.concatenate([terms, priors], axis=1).astype("float64")
        return pt.switch(table > IMPOSSIBLE, table, IMPOSSIBLE)

    def _totals(self) -> Variable:
        """The marginal log-probability of each group."""
        table, shape = self.table, list(self.plan.shape)
        for step in self.plan.steps:
            rows, count = int(np.prod(shape)), int(step.into.max()) + 1
            merged = table[:, step.merged] if step.kept.size else table
            sums = pt.zeros((rows, count))[:, step.into].inc(merged).reshape((*shape, count))
            parts = [pt.logsumexp(sums, axis=step.axis, keepdims=True)]
            if step.kept.size:
                parts.append(table[:, step.kept].reshape((*shape, len(step.kept))))
            if step.last:
                shape[step.axis] = 1
                parts[1:] = [x[(*[slice(None)] * step.axis, slice(1))] for x in parts[1:]]
            parts[0] = pt.broadcast_to(parts[0], (*shape, count))
            table = pt.concatenate(parts, axis=-1).reshape((int(np.prod(shape)), -1))
        return table[0]

    @cached_property
    def groups(self) -> np.ndarray:
        """The group of each term of `scored`, or -1."""
        own = np.full(len(self.used), -1)
        own[self.used] = self.plan.groups[: self.used.sum()]
        found = dict(zip((p.value for p in self.explained), self.by_outcome(own), strict=True))
        return np.concatenate(
            [found.get(p.value, np.full(len(p.outcome.term_keys), -1)) for p in self.conditional]
        )

    def by_outcome(self, terms: np.ndarray) -> list[np.ndarray]:
        """An array whose last axis is the terms of `explained`, cut into one for each."""
        ends = np.cumsum([len(part.outcome.term_keys) for part in self.explained])
        return np.split(terms, ends[:-1], axis=-1)

    def _shared_out(self, at: StartingPoint) -> list[OutcomeTerms]:
        groups = np.zeros(len(self.used), dtype=int)
        groups[self.used] = self.plan.groups[: self.used.sum()]
        sizes = np.maximum(np.bincount(groups, self.used), 1)[groups]
        nothing = pt.eq(pt.maximum(self.totals, IMPOSSIBLE / 2), IMPOSSIBLE / 2)
        totals, summed = pt.switch(nothing, -np.inf, self.totals), {}
        shapes = at.shapes([part.terms for part in self.explained])
        for part, shape, group, size in zip(
            self.explained, shapes, self.by_outcome(groups), self.by_outcome(sizes), strict=True
        ):
            terms = totals[group.reshape(shape)] / size.reshape(shape)
            summed[part.value] = replace(part, terms=terms, dist=None)
        # The others may still take a shape from the labels.
        starts = {variable.value: pt.constant(variable.start) for variable in self.labels}
        return [summed.get(p.value) or with_constants(p, starts) for p in self.conditional]

    @cached_property
    def responsibilities(self) -> Variable:
        """The posterior probability of each cell of `table`: the slope of the sum in it."""
        return pt.grad(self.totals.sum(), self.table)

    @cached_property
    def probabilities(self) -> Variable:
        """(values, labels): each label's posterior distribution."""
        ranks = self.plan.ranks
        places = ranks * ranks.shape[1] + np.arange(ranks.shape[1])
        own = self.responsibilities[:, int(self.used.sum()) :]
        shape = (max(self.plan.shape), ranks.shape[1])
        return pt.zeros(shape[0] * shape[1])[places.ravel()].inc(own.ravel()).reshape(shape)

    @cached_property
    def most_probable(self) -> Variable:
        """Which of its values is each label's mode."""
        return pt.argmax(self.probabilities, axis=0)

    def drawn(self, gumbel: Variable) -> Variable:
        """As `most_probable`, but drawn, one colour at a time given those before it."""
        ranks, table, chosen = self.plan.ranks, self.table, pt.zeros_like(self.most_probable)
        for colour in range(len(self.plan.shape)):
            [chances] = substitute([self.probabilities], {self.table: table} if colour else {})
            own = self.plan.colours == colour
            chosen = pt.switch(own, pt.argmax(pt.log(chances) + gumbel, axis=0), chosen)
            ruled_out = pt.neq(ranks, chosen) & own
            table = table[:, int(self.used.sum()) :].inc(IMPOSSIBLE * ruled_out.astype("float64"))
        return chosen

    def modes(self) -> dict[Variable, Variable]:
        """Each variable's most probable values, element by element."""
        values = self.range.lower + self.most_probable
        return {
            v.value: v.value.type.filter_variable(
                values[span].reshape(v.start.shape).astype(v.value.dtype)
            )
            for v, span in zip(self.labels, self.spans, strict=True)
        }

    def near_cut(self) -> Variable:
        """The expected number of labels in the last quarter of a range that was cut."""
        ranks = np.arange(max(self.plan.shape))[:, None]
        return pt.sum(self.probabilities * (self.range.cut & (4 * ranks >= 3 * self.range.count)))


def sum_out(
    snapshot: Snapshot,
    ranges: Mapping[Variable, Range],
    scored: list[OutcomeTerms],
    others: Mapping[str, Variable],
) -> tuple[Snapshot, LabelSum]:
    """The model in which labels are Deterministics, at their most probable values; and the sum.

    `others` are the Potentials and the effects' densities that are not among the `scored` terms.
    """
    at = starting_point(snapshot)
    for name, graph in others.items():
        if inside := [value.name for value in ranges if value in sources([graph])]:
            with summing(inside):
                raise UnsupportedModelError(
                    f"{name!r} depends on them, and is neither an observation nor a Normal effect. "
                    f"{LOO_REMEDY}"
                )
    labels = reached_by((p.terms for p in scored), [v for v in snapshot.free if v.value in ranges])

    priors = [_score_prior(variable, at) for variable in labels]
    for part in priors:
        check_not_random(part)
        check_not_infinite(part, at)
    summed = LabelSum(labels, ranges, priors, scored, at)
    if cleared := without_unused_nan(summed.scored, priors + scored, at):
        summed = LabelSum(labels, ranges, cleared[: len(priors)], cleared[len(priors) :], at)
    nodes = [NamedExpression(v.name, v.dims, v.value) for v in labels if not v.imputes]
    shown = replace(snapshot, free=[], observed=[], deterministics=nodes + snapshot.deterministics)
    free = [variable for variable in snapshot.free if variable not in labels]
    deterministics = with_values(shown, summed.modes()).deterministics
    return replace(snapshot, free=free, deterministics=deterministics), summed


def summed_outcomes(
    snapshot: Snapshot, ranges: Mapping[Variable, Range], roles: Mapping[str, str] | None
) -> list[OutcomeTerms]:
    """The outcomes as functions of all the continuous variables, with the labels summed out."""
    scored, _ = score_outcomes(snapshot, roles, starting_point(snapshot))
    if sources([part.terms for part in scored]).isdisjoint(ranges):
        return scored
    return sum_out(snapshot, ranges, scored, {})[1].scored


def _score_prior(variable: FreeVariable, at: StartingPoint) -> OutcomeTerms:
    """The log-probability of each element, as if it had been observed."""
    data = np.zeros(variable.start.shape)
    observed = Observed(variable.name, variable.dims, variable.value, variable.dist, data)
    others = {value: start for value, start in at.starts.items() if value is not variable.value}
    seen = StartingPoint(others, at.data | {variable.value: variable.start})
    return _by_row(score_observed(observed, seen))


def _by_row(part: OutcomeTerms) -> OutcomeTerms:
    """With one term for each count, since trials that share a label are not independent."""
    outcome = part.outcome
    if outcome.trials is None:
        return part
    keys = outcome.term_keys.reshape(outcome.trials.size, -1)[:, 0]
    terms = pm.logp(part.dist, part.value, warn_rvs=False)
    return replace(part, terms=terms, outcome=replace(outcome, trials=None, term_keys=keys))
