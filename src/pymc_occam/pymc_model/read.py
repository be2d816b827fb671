"""Reads a PyMC model, a Bambi model or a Candidate into a likelihood."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor.special import LogSumExp

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import Kind, ObservedData
from pymc_occam.core.structure import Structure
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families.composite import core_distribution
from pymc_occam.families.series import start_of
from pymc_occam.graph.traversal import all_ops, flatten, sources
from pymc_occam.notes import ModelNote, Note
from pymc_occam.pymc_model.bambi import Centring, is_bambi, unwrap
from pymc_occam.pymc_model.candidate import Candidate
from pymc_occam.pymc_model.checks import (
    check_not_infinite,
    check_not_random,
    check_precision,
    without_unused_nan,
)
from pymc_occam.pymc_model.latent.constant_priors import Reading
from pymc_occam.pymc_model.latent.find import choose_latent
from pymc_occam.pymc_model.latent.ranges import Range
from pymc_occam.pymc_model.latent.rewrite import Effect, standardise, with_values
from pymc_occam.pymc_model.latent.unobserved import Unobserved, find_unobserved, with_gaps_imputed
from pymc_occam.pymc_model.likelihood import GraphLikelihood
from pymc_occam.pymc_model.measure import check_measure
from pymc_occam.pymc_model.observations import count_observations, counting_notes, mark_observations
from pymc_occam.pymc_model.outcomes import (
    OutcomeTerms,
    StartingPoint,
    score_outcomes,
    starting_point,
)
from pymc_occam.pymc_model.parameters import (
    check_choices,
    check_size,
    describe_space,
    lay_out,
    read_boxes,
)
from pymc_occam.pymc_model.reported import report
from pymc_occam.pymc_model.snapshot import (
    FreeVariable,
    InitialValues,
    Snapshot,
    reached_by,
    take_snapshot,
)
from pymc_occam.pymc_model.weighted import WeightedLikelihood, check_effects

BACKENDS = ("numba", "c", "jax")


def read_likelihood(
    model: object,
    *,
    initvals: InitialValues | None = None,
    backend: str | None = None,
    priors: bool = False,
) -> Likelihood:
    """The likelihood of a PyMC model, a Bambi model or a `Candidate`, as it stands now.

    With `priors`, a variable that acts only through other parameters' priors has coordinates too.
    """
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be None or one of {BACKENDS}, not {backend!r}.")
    candidate, model, centrings = unwrap(model)
    snapshot = _pick_outcomes(with_gaps_imputed(take_snapshot(model, initvals)), candidate)
    return read_snapshot(snapshot, candidate, centrings, backend, priors)


def conditional(likelihood: Likelihood) -> GraphLikelihood:
    """The likelihood given any effects that it integrates out."""
    joint = getattr(likelihood, "joint", None)
    return cast(GraphLikelihood, joint.likelihood if joint else likelihood)


def read_conditional(model: object, backend: str | None) -> GraphLikelihood:
    """The likelihood given every free variable, discrete ones too, as a posterior needs it."""
    candidate, model, centrings = unwrap(model)
    snapshot = _pick_outcomes(take_snapshot(model), candidate)
    if any(variable.imputes for variable in snapshot.free):
        raise UnsupportedModelError("Missing values have no coordinates.")
    return _conditional_likelihood(snapshot, [], {}, candidate, centrings, backend, True)[0]


def read_observed(model: object) -> ObservedData:
    """The data, after the same checks, of a model whose variables need not be summed or fitted."""
    candidate, model, _ = unwrap(model)
    snapshot = _pick_outcomes(take_snapshot(model), candidate)
    at = starting_point(snapshot)
    scored, constraints = _checked_outcomes(snapshot, candidate, at)
    scored = without_unused_nan(scored, scored, at) or scored
    real = [v for v in snapshot.free if v.is_continuous]
    return count_observations(check_measure(scored, real, constraints, at)[0], candidate)


def read_snapshot(
    snapshot: Snapshot,
    candidate: Candidate,
    centrings: list[Centring],
    backend: str | None,
    priors: bool,
    shared: Collection[str] = (),
) -> Likelihood:
    """`shared` names the variables that are latent because of another candidate's groups."""
    again = None
    if candidate.latent is None and not is_bambi(candidate.model):
        again = partial(
            read_snapshot, snapshot, replace(candidate, model=None), [], backend, priors
        )
    unobserved = find_unobserved(snapshot, candidate)
    if classes := [label.name for label in unobserved.labels if unobserved.children]:
        from pymc_occam.pymc_model.latent.mixture_priors import with_mixture_priors

        snapshot, children = with_mixture_priors(snapshot, unobserved.ranges), unobserved.children
        unobserved = replace(find_unobserved(snapshot, candidate), children=children)
    complete, declared = unobserved.as_data(snapshot, candidate)
    found, overruled = choose_latent(complete, declared, (*shared, *unobserved.children))
    chosen = {variable.value for variable in (*found, *unobserved.imputed)}
    standard, effects = snapshot, list[Effect]()
    if latent := [variable for variable in snapshot.free if variable.value in chosen]:
        standard, effects = standardise(snapshot, latent, starting_point(snapshot))
        # Imputed values are shown in their places among the data.
        fillers = {variable.name for variable in unobserved.imputed}
        shown = [node for node in standard.deterministics if node.name not in fillers]
        standard = replace(standard, deterministics=shown)
        standard = _with_initial_priors(standard, latent, effects) if priors else standard

    def marginal(ranges: Mapping[Variable, Range]) -> Likelihood:
        given, at = _conditional_likelihood(
            standard, effects, ranges, candidate, centrings, backend, priors
        )
        given.notes = (*_notes(snapshot, unobserved, given), *given.notes)
        if overruled:
            given.notes += (ModelNote.FIXED_EFFECTS(names=tuple(v.name for v in overruled)),)
        if shared:
            given.notes += (ModelNote.SHARED_GROUPS(names=tuple(shared)),)
        return _integrated(given, effects, at, classes) if effects else given

    summed = None
    if unobserved.ranges:
        from pymc_occam.pymc_model.latent.labels import summed_outcomes
        from pymc_occam.pymc_model.latent.summed import with_enough_values

        likelihood = with_enough_values(marginal, unobserved.ranges)
        summed = partial(summed_outcomes, snapshot, unobserved.ranges, candidate.potentials)
    else:
        likelihood = marginal({})
    likelihood.source = Reading(complete, candidate.potentials, found, again, summed)
    return likelihood


def _conditional_likelihood(
    snapshot: Snapshot,
    effects: list[Effect],
    ranges: Mapping[Variable, Range],
    candidate: Candidate,
    centrings: list[Centring],
    backend: str | None,
    priors: bool,
) -> tuple[GraphLikelihood, StartingPoint]:
    """The likelihood as a function of any standardised effects and then the parameters.

    The variables in `ranges` are summed out, and the starting point is without them.
    """
    at = starting_point(snapshot)
    scored, constraints = _checked_outcomes(snapshot, candidate, at)
    densities = {e.variable.name: x for e in effects if (x := e.form.log_density) is not None}
    labelled = bool(ranges) and not sources(
        [*(p.terms for p in scored), *densities.values()]
    ).isdisjoint(ranges)
    if not labelled:
        scored = without_unused_nan(scored, scored, at) or scored
    parameters = [v for v in snapshot.free[len(effects) :] if v.value not in ranges]
    scored, measured = check_measure(scored, parameters, constraints, at)
    hidden = [effect.variable.value for effect in effects]
    if labelled:
        from pymc_occam.pymc_model.latent.labels import sum_out
        from pymc_occam.pymc_model.latent.summed import SummedLikelihood

        snapshot, summed = sum_out(snapshot, ranges, scored, constraints | densities)
        scored, at, hidden = summed.scored, starting_point(snapshot), [*hidden, summed.table]

    needed = [*(part.terms for part in scored), *constraints.values()]
    needed += [part for effect in effects for part in effect.prior]
    if priors:
        needed += [variable.dist for variable in reached_by(needed, parameters)]
    check_size(parameters, needed)
    layout = lay_out(read_boxes(snapshot.free, needed, at.starts), at.starts)
    reported, variables = report(snapshot, len(effects), hidden, layout, centrings, at)
    terms = flatten([part.terms for part in scored])
    space = describe_space(layout, terms, variables, snapshot.coords, at)
    if not priors:
        check_choices(space)
    observed = count_observations(scored, candidate)

    if labelled:
        likelihood: GraphLikelihood = SummedLikelihood(
            space, observed, layout, summed, reported, constraints, backend
        )
    else:
        likelihood = (WeightedLikelihood if observed.is_weighted else GraphLikelihood)(
            space, observed, layout, scored, reported, constraints, _read_structure, backend
        )
    check_precision(likelihood, [*at.starts, *at.data])
    if any(isinstance(op, LogSumExp) for op in all_ops(list(densities.values()))):
        # Effects drawn from a mixture give the likelihood as many maxima as rows would.
        likelihood.hints = replace(likelihood.hints, mixture=True)
    likelihood.declared_k = candidate.k
    vouched = ModelNote.UNCHECKED if candidate.normalised else None
    likelihood.notes += tuple(note for note in measured if note.code is not vouched)
    return likelihood, at


def _checked_outcomes(
    snapshot: Snapshot, candidate: Candidate, at: StartingPoint
) -> tuple[list[OutcomeTerms], dict[str, Variable]]:
    """What is scored, and the other Potentials."""
    scored, constraints = score_outcomes(snapshot, candidate.potentials, at)
    if not scored:
        raise UnsupportedModelError(
            "The model has no observed data, so it has no likelihood. Pass the data to a variable "
            "with `observed=`."
        )
    for part in scored:
        check_not_random(part)
        check_not_infinite(part, at)
    return mark_observations(scored, candidate, snapshot.coords, at), constraints


def _with_initial_priors(
    standard: Snapshot, latent: list[FreeVariable], effects: list[Effect]
) -> Snapshot:
    """The model in which the start of each series has its `init_dist` as its prior."""
    priors = {
        effect.start.value: found[0]
        for variable, effect in zip(latent, effects, strict=True)
        if effect.start and (found := start_of(core_distribution(variable.dist)))
    }
    free = [replace(v, dist=priors.get(v.value, v.dist)) for v in standard.free]
    return replace(standard, free=free)


def _integrated(
    given: GraphLikelihood, effects: list[Effect], at: StartingPoint, classes: list[str]
) -> Likelihood:
    """`classes` names the labels, if any may be in the effects' priors."""
    # Sparse algebra takes longer to import than most models take to fit.
    from pymc_occam.pymc_model.latent.integrate import integrate_out
    from pymc_occam.pymc_model.latent.summed import SummedLikelihood, check_classes

    check_effects(given.observed, {e.variable.name: e.variable.start.shape for e in effects})
    rows = cast(GraphLikelihood, given.repeated())
    marginal = integrate_out(rows, effects, replace(at, data=at.data | rows.data))
    values = [effect.variable.value for effect in effects]
    if not classes and isinstance(given, SummedLikelihood) and given.confounds(values):
        classes = list(given.names)
    if classes:
        check_classes(marginal, classes)
    return marginal


def _read_structure(likelihood: GraphLikelihood) -> Structure:
    # Only NML and its relatives need this package, so a plain fit does not wait for its import.
    from pymc_occam.pymc_model.structure.reader import GraphStructure

    return GraphStructure(likelihood)


def _pick_outcomes(snapshot: Snapshot, candidate: Candidate) -> Snapshot:
    """Keep the variables that `var_names` picks; the data of the others become constants."""
    if candidate.var_names is None:
        return snapshot
    known = [observed.name for observed in snapshot.observed]
    if not candidate.var_names or set(candidate.var_names) - set(known):
        raise ValueError(
            f"var_names is {list(candidate.var_names)}, but the model observes {known}."
        )
    given = {
        observed.value: pt.constant(observed.data).astype(observed.value.dtype)
        for observed in snapshot.observed
        if observed.name not in candidate.var_names
    }
    scored = [observed for observed in snapshot.observed if observed.value not in given]
    return with_values(replace(snapshot, observed=scored), given)


def _notes(
    snapshot: Snapshot, unobserved: Unobserved, likelihood: GraphLikelihood
) -> Iterator[Note]:
    used = {parameter.variable.name for parameter in likelihood.layout.parameters}
    hidden = [*unobserved.labels, *unobserved.imputed]
    known = used | {v.name for v in likelihood.space.variables if v.latent}
    if unused := [v.name for v in snapshot.free if v.name not in known and not v.imputes]:
        yield ModelNote.UNUSED(names=tuple(unused))
    yield from counting_notes(likelihood.observed)
    for outcome in likelihood.observed.outcomes:
        if missing := int(np.sum(outcome.kinds == Kind.MISSING)):
            imputed = any(variable.imputes == outcome.name for variable in hidden)
            code = ModelNote.AVERAGED if imputed else ModelNote.MISSING
            yield code(name=outcome.name, count=missing)
        if outcome.family == "Potential":
            yield ModelNote.POTENTIAL_ROWS(name=outcome.name, count=outcome.values.size)
