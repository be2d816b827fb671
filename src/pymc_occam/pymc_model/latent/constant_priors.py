"""The vectors whose prior is constant, and where it would be wrong to ignore it in silence.

Such a vector is a parameter, unless it has a value for each of the groups over which another
candidate has random effects. If its prior would take away much of its freedom, the user is asked
(for values by group) or told (for a regression). The freedom lost is ``tr[P (I + P)⁻¹]``, for the
prior's precision P and the data's information I, as in a ridge regression.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pymc as pm
from scipy.linalg import lapack

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import ObservedData
from pymc_occam.errors import UnsupportedModelError, for_each_name
from pymc_occam.families.composite import core_distribution, is_custom, transposition_of
from pymc_occam.graph.numeric.program import Program
from pymc_occam.graph.traversal import sources
from pymc_occam.notes import ModelNote
from pymc_occam.optimize.optimum import Optimum
from pymc_occam.pymc_model.checks import check_centred
from pymc_occam.pymc_model.latent.find import ask, is_improper
from pymc_occam.pymc_model.latent.probe import (
    MANY,
    Graph,
    Probe,
    location_and_scale,
)
from pymc_occam.pymc_model.outcomes import (
    OutcomeTerms,
    StartingPoint,
    score_outcomes,
    starting_point,
)
from pymc_occam.pymc_model.snapshot import FreeVariable, Snapshot

# A loss of so many degrees of freedom moves a utility as much as a clear difference in AIC.
_MOST_LOST = 2.0
# With more values than this for each of them, groups are the outputs of a multivariate regression.
_MOST_IN_A_GROUP = 3
# From so many values on, the question should not wait for a fit of them all.
_SLOW_TO_FIT = 100
# The step of a difference, as a share of a variable's room or of a standard error.
_STEP = 1e-3

# By outcome, a label for each entry.
type _Labels = dict[str, np.ndarray]


@dataclass(frozen=True)
class Reading:
    """How a model's variables were sorted, kept as the `source` of its likelihood.

    Attributes
    ----------
    again
        Reads the same snapshot with some more variables latent. It is None if the user has named
        them, or the model is Bambi's, whose common effects are always parameters.
    summed
        Gives the outcomes with their labels summed out, if `snapshot` takes some labels as data.
    """

    snapshot: Snapshot
    potentials: Mapping[str, str] | None
    latent: list[FreeVariable]
    again: Callable[[Collection[str]], Likelihood] | None
    summed: Callable[[], list[OutcomeTerms]] | None = None

    @property
    def settled(self) -> bool:
        return self.again is None

    @cached_property
    def at(self) -> StartingPoint:
        return starting_point(self.snapshot)

    @cached_property
    def vectors(self) -> list[FreeVariable]:
        """The parameters with several values and a constant prior."""
        return [v for v in self.constant if v.start.size > 1]

    @cached_property
    def constant(self) -> list[FreeVariable]:
        free = (v for v in self.snapshot.free if v not in self.latent and not v.imputes)
        given = self.at.starts.keys()
        return [v for v in free if v.is_continuous and sources([v.dist]).isdisjoint(given)]

    def terms(self) -> "_RowProbe":
        parts = self.summed() if self.summed else None
        parts = parts or score_outcomes(self.snapshot, self.potentials, self.at)[0]
        graph = Graph(self.snapshot.free, [part.terms for part in parts], self.at)
        return _RowProbe(parts, Probe(graph, graph.outputs))

    def review(self, likelihood: Likelihood, optimum: Optimum) -> Optimum:
        labels = np.compress(optimum.identification.null.any(axis=0), likelihood.space.labels)
        names = {label.partition("[")[0] for label in labels}
        if redundant := [v.value for v in self.snapshot.free if v.name in names]:
            for part in score_outcomes(self.snapshot, self.potentials, self.at)[0]:
                check_centred(part, redundant, self.at)
        return _check_after_fit(self, likelihood, optimum)

    def refusal(self, variable: FreeVariable, lost: float) -> UnsupportedModelError:
        reason = (
            f"has {variable.start.size:,} values for rows or groups, and its constant prior would "
            f"take away about {lost:.0f} of those degrees of freedom"
        )
        return ask(variable.name, reason, [v.name for v in self.latent])


@dataclass(frozen=True)
class _RowProbe:
    """The terms of the likelihood, given all the variables."""

    parts: list[OutcomeTerms]
    probe: Probe

    def groups(self, variables: list[FreeVariable]) -> dict[FreeVariable, _Labels]:
        """For those with values by group, the group on which each entry depends, or -1."""
        result: dict[FreeVariable, _Labels] = {}
        for variable in variables:
            _, found = self.probe.by_group(variable) or (None, [])
            for part, labels in zip(self.parts, found, strict=False):
                outcome, used = part.outcome, part.outcome.scored_terms
                by_entry = np.full(outcome.values.size, -1)
                np.maximum.at(by_entry, outcome.term_keys[used] // 2, labels[used])
                result.setdefault(variable, {})[outcome.name] = by_entry
        return result

    def population(self, variable: FreeVariable) -> tuple[np.ndarray, np.ndarray] | None:
        """If the variable has values for many groups: their positions, and each term's group."""
        groups, labels = self.probe.by_group(variable) or (np.zeros((0, 0)), [])
        if len(groups) < MANY or groups.shape[1] > _MOST_IN_A_GROUP:
            return None
        joined = np.concatenate(labels)
        return (groups, joined) if len(np.unique(joined[joined >= 0])) >= MANY else None


@np.errstate(all="ignore")
def share_groups(
    likelihoods: Mapping[str, Likelihood],
    entries: Callable[[Mapping[str, ObservedData]], Mapping[str, np.ndarray]],
) -> dict[str, Likelihood]:
    """Read again any candidate that has values for each group of another's random effects.

    `entries` puts several candidates' observed entries in one order.
    """
    readings = {name: x.source for name, x in likelihoods.items() if isinstance(x.source, Reading)}
    mixed = [name for name, reading in readings.items() if reading.latent]
    fixed = {
        name: found
        for name, reading in readings.items()
        if not reading.settled and set(mixed) - {name} and reading.vectors
        if (found := reading.terms().groups(reading.vectors))
    }
    if not fixed:
        return {}
    datasets = {name: likelihoods[name].repeated().observed for name in (*fixed, *mixed)}
    order, random = entries(datasets), []
    for name in mixed:
        observed, reading = datasets[name], readings[name]
        found = reading.terms().groups(reading.latent)
        # The blocks are the outer groups of nested effects, which may reach no row directly.
        partitions = [observed.entry_blocks] if observed.dependence else []
        partitions += [_joined(labels, observed) for labels in found.values()]
        random += [(name, labels[order[name]]) for labels in partitions]

    def read_again(name: str) -> Likelihood | None:
        reading, shared = readings[name], []
        for variable, labels in fixed[name].items():
            own = _joined(labels, datasets[name])[order[name]]
            rivals = [other for other, theirs in random if other != name and _covers(own, theirs)]
            if rivals and is_improper(variable):
                raise UnsupportedModelError(
                    f"{variable.name!r} has a value for each of the groups over which "
                    f"{rivals[0]!r} has random effects, so the comparison is about a new group, of "
                    "which an improper prior predicts nothing. Give it a proper prior; or, to "
                    "score it on the groups it was fitted to, pass "
                    f"Candidate(model, latent={[v.name for v in reading.latent]})."
                )
            shared += [variable.name] if rivals else []
        return reading.again(shared) if shared and reading.again else None

    changed = for_each_name(read_again, fixed)
    return {name: likelihood for name, likelihood in changed.items() if likelihood is not None}


def _joined(labels: _Labels, observed: ObservedData) -> np.ndarray:
    """The labels of all the observed entries, in which weighted rows may have been repeated."""
    parts = []
    for outcome in observed.outcomes:
        own, source = labels[outcome.name], outcome.source
        if source.repeated:
            own = own[source.entries] if len(own) == math.prod(source.shape) else np.array(-1)
        parts.append(np.broadcast_to(own, outcome.values.size))
    return np.concatenate(parts)


def _covers(own: np.ndarray, groups: np.ndarray) -> bool:
    """Whether each of the own labels lies within one group, and the groups have them."""
    both = (own >= 0) & (groups >= 0)
    pairs = np.unique(own[both] * (groups.max() + 1) + groups[both])
    count, reached = (len(np.unique(x)) for x in (groups[groups >= 0], groups[both]))
    nested = len(pairs) == len(np.unique(own[both]))
    # A slope shows in no row of a group whose covariate is zero, so some may seem to be missing.
    return nested and reached > max(count / 2, 1) and own.max() + 1 >= min(count, groups.max())


@np.errstate(all="ignore")
def check_before_fit(likelihood: Likelihood) -> None:
    """Ask at once about values by group that would be slow to fit, or that saturate the model."""
    if isinstance(likelihood.source, Reading):  # A chain would first have to lay out its rows.
        _check_at_start(likelihood, max(MANY, min(_SLOW_TO_FIT, len(likelihood.observed.rows))))


def _check_at_start(likelihood: Likelihood, least: int) -> None:
    """Ask about any vector of `least` values by group on which the data clearly say too little.

    With a density that depends on the fitted noise, so it is judged here only if there is a value
    for each row: then the noise is known, or else there is no fit.
    """
    reading, observed = likelihood.source, likelihood.observed
    if not isinstance(reading, Reading) or reading.settled or observed.is_weighted:
        return
    long = [v for v in reading.snapshot.free if v.start.size >= least and v in reading.vectors]
    if any(outcome.observed.dtype.kind == "f" for outcome in observed.outcomes):
        long = [v for v in long if v.start.size >= len(observed.values)]
    if not long:
        return
    terms = reading.terms()
    probe, outcomes = terms.probe, [part.outcome for part in terms.parts]
    counts = np.concatenate([x.counts(x.observed[None])[0] * x.scored_terms for x in outcomes])
    for variable in long:
        if (population := terms.population(variable)) is None:
            continue
        (groups, labels), value, lost = population, probe.point[variable], 0.0
        room, precision = probe.graph.room(variable, value), _precision(variable, reading.at)
        for elements in groups.T:
            step = np.zeros(len(value))
            step[elements] = _STEP * room[elements]
            behind, here, ahead = (
                np.bincount(labels + 1, np.where(counts > 0, counts * x, 0), len(groups) + 1)[1:]
                for x in (np.concatenate(probe({variable: value + i * step})) for i in (-1, 0, 1))
            )
            # Far from the maximum the curvature may be small, but then the slope is large.
            gain = np.maximum(2 * here - ahead - behind, ((ahead - behind) / 2) ** 2)
            prior = (precision * step**2)[elements]
            lost += np.nansum((prior / (prior + gain))[gain > 0])
        if lost > _MOST_LOST:
            raise reading.refusal(variable, lost)


@np.errstate(all="ignore")
def _check_after_fit(reading: Reading, likelihood: Likelihood, optimum: Optimum) -> Optimum:
    """Ask about values by group that their prior would shrink, and note any other shrinkage."""
    if optimum.k <= _MOST_LOST:
        return optimum
    if optimum.diagnosis.diverging.any() or not optimum.has_curvature:
        _check_at_start(likelihood, MANY)
    if not optimum.has_curvature:
        return optimum
    # Each coordinate is labelled by its variable's name, with any index behind it.
    names = np.array([label.partition("[")[0] for label in likelihood.space.labels])
    places, precision = {v: names == v.name for v in reading.constant}, np.zeros(len(names))
    for variable, own in places.items():
        if own.any():
            precision[own] = _precision(variable, reading.at)[: own.sum()]
    # An estimate at infinity has a note of its own.
    precision[optimum.diagnosis.diverging] = 0
    if np.count_nonzero(precision) <= _MOST_LOST:
        return optimum
    objective, errors = optimum.objective, np.zeros((len(optimum.basis), len(names)))
    slopes = objective.transform.slope(objective.to_free(optimum.theta[None]))
    errors[:, objective.free] = optimum.basis.T * slopes
    ratios = np.nan_to_num(errors * np.sqrt(precision), posinf=0, neginf=0)
    if np.sum(ratios**2) <= _MOST_LOST:
        return optimum
    # One less the diagonal of the inverse of I + R'R. A slight ridge outweighs rounding.
    gram = ratios.T @ ratios
    np.fill_diagonal(gram, 1 + (1 + 1e-12) * gram.diagonal())
    by_coordinate = 1 - lapack.dpotri(lapack.dpotrf(gram)[0])[0].diagonal()
    lost = {variable: float(by_coordinate[own].sum()) for variable, own in places.items()}
    if (total := math.fsum(lost.values())) <= _MOST_LOST:
        return optimum
    long = [v for v in lost if v.start.size >= MANY and lost[v] > _MOST_LOST]
    for variable in () if reading.settled else long:
        if reading.terms().population(variable) is not None:
            raise reading.refusal(variable, lost[variable])
    chief = tuple(v.name for v in lost if lost[v] >= max(lost.values()) / 10)
    note = ModelNote.SHRINKAGE(names=chief, k=optimum.k, effective=round(optimum.k - total, 1))
    return replace(optimum, notes=(*optimum.notes, note))


def _precision(variable: FreeVariable, at: StartingPoint) -> np.ndarray:
    """By element, how sharply the prior is curved. A uniform one has no pull, however narrow."""
    dist, start = core_distribution(variable.dist), variable.start.astype(float)
    if found := location_and_scale(variable):
        order = transposition_of(variable.dist)[1]
        shape = start.transpose(np.argsort(order)).shape
        return np.broadcast_to(at(found[1]).astype(float) ** -2, shape).transpose(order).ravel()
    if start.size < MANY or dist.owner.op.ndim_supp or is_custom(dist):
        return np.zeros(start.size)
    graph = Graph([variable], [], at)
    centre = graph.generic(variable, 0.0)
    step = _STEP * graph.room(variable, centre)
    density = Program({variable.value: start}, [pm.logp(variable.dist, variable.value)], at.data)
    [values] = density((centre + np.outer([-1, 0, 1], step)).reshape(3, *start.shape))
    curvature = [-1, 2, -1] @ np.broadcast_to(values, (3, *start.shape)).reshape(3, -1) / step**2
    return np.maximum(np.nan_to_num(curvature, posinf=0), 0)
