"""A PyMC model in which each group has parameters of its own."""

import logging
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from pytensor.graph.traversal import ancestors

from pymc_occam.core.differentiable import InequalityConstraints
from pymc_occam.core.incidence import NONE, SHARED
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import ObservedData
from pymc_occam.core.rows import assemble_observed, tally
from pymc_occam.core.sparse import ranks_within
from pymc_occam.core.transforms import spread_over_box
from pymc_occam.errors import OccamError, UnsupportedModelError
from pymc_occam.families import family_of
from pymc_occam.graph.functions import GraphFunction
from pymc_occam.graph.internals import CheckParameterValue
from pymc_occam.graph.traversal import op_of, sources, substitute
from pymc_occam.pymc_model.bambi import is_bambi
from pymc_occam.pymc_model.candidate import Candidate
from pymc_occam.pymc_model.groups.alone import GroupReader
from pymc_occam.pymc_model.groups.batch import PackedGroups, by_group
from pymc_occam.pymc_model.groups.owners import owners_of_inputs, owners_of_outputs
from pymc_occam.pymc_model.likelihood import GraphLikelihood
from pymc_occam.pymc_model.read import read_likelihood
from pymc_occam.pymc_model.structure.feedback import with_feedback
from pymc_occam.pymc_model.weighted import WeightedLikelihood

# Points at which the groups' terms are compared, and the decimals to which they must agree.
_PROBES, _DECIMALS = 12, 9
_ONE_BY_ONE = "call `compare` on a model of each group"

_log = logging.getLogger(__name__)


class StackedModel:
    """A candidate with every variable as a parameter, before its rows are given to groups."""

    def __init__(self, model: object, dim: str | None, backend: str | None) -> None:
        candidate = model if isinstance(model, Candidate) else Candidate(model)
        if candidate.k is not None or candidate.n is not None:
            raise UnsupportedModelError(
                "`k` and `n` of a Candidate are of the whole model, and say nothing of one group. "
                "Leave them out, and give the penalty as a function of each group's Fit."
            )
        # Whether a group's own model has latent variables is seen when that is read.
        whole = read_likelihood(replace(candidate, latent=candidate.latent or ()), backend=backend)
        if type(whole) not in (GraphLikelihood, WeightedLikelihood):
            raise _latent_refusal()
        assert isinstance(whole, GraphLikelihood)
        self.latent = () if is_bambi(candidate.model) else candidate.latent
        self.whole, self.dim = whole.with_observed(_rows_apart(whole.observed, dim)), dim
        layout = whole.layout
        for variable in (p.variable for p in layout.parameters if self.latent is None):
            parents = sources([variable.dist]) & (layout.starts.keys() - layout.values.keys())
            if names := sorted(str(x.name) for x in parents):
                raise UnsupportedModelError(
                    f"The prior of {variable.name!r} depends on {names[0]!r}, which ties its "
                    "values together, so there is no separate fit for each group. Give it a prior "
                    "with fixed arguments; or keep the hierarchy, and use `compare`."
                )

    @cached_property
    def unchecked(self) -> GraphFunction:
        return _unchecked(self.whole)

    def labels(self, count: int) -> np.ndarray:
        """Those of the dim, which are positions if it has none."""
        return self.whole.space.coords.get(self.dim or "", np.arange(count))

    def positions(self) -> np.ndarray | None:
        """Each entry's place on the dim, as its data or its parameters show it, or else NONE."""
        whole, observed = self.whole, self.whole.observed
        if all(self.dim in outcome.dims for outcome in observed.outcomes):
            axes = ((x.values.shape, x.dims.index(self.dim)) for x in observed.outcomes)
            return np.concatenate([np.indices(shape)[axis].ravel() for shape, axis in axes])
        places = np.full(whole.space.size, NONE)
        for p in whole.layout.parameters:
            if self.dim in p.variable.dims and p.box.lower.ndim == len(p.variable.dims):
                places[p.span] = np.indices(p.box.lower.shape)[
                    p.variable.dims.index(self.dim)
                ].ravel()
        if (places == NONE).all():
            return None
        of_row = np.full(len(observed.blocks), NONE)
        rows = observed.term_rows
        np.maximum.at(of_row, rows, owners_of_outputs(self.unchecked, whole.space, places))
        found = of_row[observed.rows]
        # A row that no parameter moves, such as a learner's first, goes with its slice.
        for own in observed.by_outcome(found):
            for axis in range(own.ndim):
                others = tuple(set(range(own.ndim)) - {axis})
                slices = own.max(axis=others, keepdims=True)
                if ((own == slices) | (own == NONE)).all():
                    own[...] = slices
        return found


class GroupedGraph:
    """Implements `GroupedModel`. The scored `entries` of `observed` are in the groups `codes`."""

    def __init__(
        self,
        stacked: StackedModel,
        observed: ObservedData,
        entries: np.ndarray,
        codes: np.ndarray,
        labels: np.ndarray,
    ) -> None:
        self.whole = whole = stacked.whole.with_observed(observed)
        self.of_entry, self.count = _of_entries(whole, entries, codes), len(labels)
        on_dim = {label: i for i, label in enumerate(stacked.labels(0))}
        self.positions = [on_dim.get(label) for label in labels]
        self._terms = stacked.unchecked
        self._reader = GroupReader(whole, stacked.latent, stacked.dim)
        scored = observed.scored_terms
        self.of_term = np.where(scored, self.of_entry[observed.term_keys // 2], NONE)
        self.of_coordinate = owners = owners_of_inputs(
            self._terms, whole.space, self.of_term, whole.width
        )
        # A coordinate that acts only in steps has no slope, but it moves some term.
        moved = owners_of_outputs(self._terms, whole.space, np.where(owners == NONE, 0, NONE))
        if (
            shared := (owners == SHARED) | ((owners == NONE) & (moved[scored] != NONE).any())
        ).any():
            how = "is shared by several groups" if SHARED in owners else "acts only in steps"
            raise UnsupportedModelError(
                f"{whole.space.describe(owners == SHARED if SHARED in owners else shared)} {how}, "
                "so they cannot be fitted one by one. Give it a value for each group: in PyMC with "
                f"dims={stacked.dim or 'group'!r}, and in Bambi with a formula such as "
                '"sigma ~ 0 + group". Or keep it, and use `compare` on the whole.'
            )

    def terms(self, theta: np.ndarray) -> np.ndarray:
        return self._terms(theta)

    def batches(self) -> Iterator[PackedGroups]:
        space, everyone = self.whole.space, np.arange(self.count)
        coordinates, used = by_group(self.of_coordinate, everyone)
        bounds = [
            np.append(x, 0)[np.where(used, coordinates, -1)] for x in (space.lower, space.upper)
        ]
        kinds = np.unique(np.hstack([used, *bounds]), axis=0, return_inverse=True)[1]
        for groups in (everyone[kinds == kind] for kind in range(kinds.max() + 1)):
            own = coordinates[groups][:, used[groups[0]]]
            yield PackedGroups(self.whole, groups, own, (self._terms, self.of_term), self._limits)

    @cached_property
    def _limits(self) -> tuple[InequalityConstraints, np.ndarray] | None:
        """The constraints that can be broken, as declared ones, since the terms do not check."""
        limits, space = self.whole.constraints, self.whole.space
        if limits is None or not space.size:
            return None
        points = spread_over_box(space, max(400 // self.count, 4))
        if not (limits.declared or limits.edges or limits.are_broken(points)):
            return None
        owners = owners_of_outputs(limits.slack, space, self.of_coordinate)
        if SHARED in owners:
            raise UnsupportedModelError(
                f"The constraint {', '.join(map(repr, limits.declared))} ties several groups "
                "together, so they cannot be fitted one by one. State it for each group alone."
            )
        return replace(limits, declared=limits.declared or ("arguments",)), owners

    def one(self, group: int, theta: np.ndarray) -> tuple[Likelihood, np.ndarray]:
        own, entries = self.of_coordinate == group, self.of_entry == group
        position = self.positions[group]
        points = np.vstack([theta, np.where(own, self._elsewhere, theta)])
        weights = self.whole.observed.counts * (self.of_term == group)
        wanted = np.where(weights > 0, self._terms(points), 0) @ weights
        for prune in (True, False):
            try:
                alone = self._reader.read(own, entries, theta, position, prune)
            except (OccamError, TypeError, ValueError, AssertionError, IndexError) as error:
                if not prune:
                    raise
                _log.info("The graph cannot be cut down to one group: %r", error)
                continue
            integrated = any(variable.latent for variable in alone.space.variables)
            if integrated or type(alone) not in (GraphLikelihood, WeightedLikelihood):
                raise _latent_refusal()
            if alone.space.size == own.sum():
                found = alone.log_likelihood(points[:, own])
                if np.allclose(found, wanted, 1e-9, 1e-9) or not np.isfinite(found + wanted).any():
                    return alone, theta[own]
        raise UnsupportedModelError(
            f"The model of one group could not be cut out of the whole. Instead, {_ONE_BY_ONE}."
        )

    @cached_property
    def _elsewhere(self) -> np.ndarray:
        return self.whole.space.generic_points(0.05, np.random.default_rng(0))[0]

    def designs(self) -> list[Hashable]:
        """The groups' terms at the same points and the same data, with their trials and limits."""
        whole, rng = self.whole, np.random.default_rng(0)
        linked = whole if whole.observed.is_weighted else with_feedback(whole)
        assert isinstance(linked, GraphLikelihood)
        points, observed = np.tile(whole.space.start, (_PROBES, 1)), whole.observed
        for batch in self.batches():
            spreads = np.resize([0.9, 0.9, 0.3, 0.03], _PROBES)
            points[:, batch.coordinates] = batch.space.generic_points(spreads, rng)[:, None]
        # Unless the outcomes feed back, every row gets one value, and their order is of no account.
        has_order = linked is not whole or len(observed.outcomes) > 1 or observed.by_trial
        places = observed.by_outcome(ranks_within(self.of_entry + 1) * has_order)
        data = []
        for part, own in zip(whole.scored, places, strict=True):
            values = rng.permutation(np.unique(part.outcome.observed))
            own = own.ravel()[
                self._reader.entries[part.value] - self._reader.entries[part.value].min()
            ]
            picks = rng.integers(len(values), size=(_PROBES, own.max() + 1))
            picks[:, 0] = np.arange(_PROBES) % len(values)
            data.append(
                part.outcome.observed[None] if part.outcome.core_ndim else values[picks[:, own]]
            )
        space, entries = whole.structure().sample_space(), observed.term_keys // 2
        trials = np.bincount(observed.term_rows, observed.counts)[observed.term_rows]
        terms = _unchecked(linked)(points, tuple(data)).round(_DECIMALS) + 0.0
        table = np.column_stack([*terms, trials, space.lower[entries], space.upper[entries]])
        keys: list[Hashable] = [None] * self.count
        for kind, batch in enumerate(self.batches()):
            for group, own, used in zip(batch.groups, batch.places, batch.used, strict=True):
                rows = table[own[used]]
                rows = rows if has_order else rows[np.lexsort(rows.T)]
                known = np.isfinite(rows[:, :_PROBES]).all(axis=0).sum() > _PROBES // 2
                keys[group] = (kind, rows.tobytes()) if known else group
        return keys


def _latent_refusal() -> UnsupportedModelError:
    return UnsupportedModelError(
        "The model has latent variables, and only parameters are fitted group by group. Use "
        f"`compare` on the whole model, or {_ONE_BY_ONE}."
    )


def _of_entries(whole: GraphLikelihood, entries: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The group of every entry. The first values of a series go with the rest of it."""
    groups = np.full(len(whole.observed.values), NONE)
    groups[entries] = codes
    for part, own in zip(whole.scored, whole.observed.by_outcome(groups), strict=True):
        if part.dist is not None and family_of(part.dist).step_logp:
            own[...] = np.where(
                own < 0, own.max(axis=-1 - part.outcome.core_ndim, keepdims=True), own
            )
    return groups


def _rows_apart(observed: ObservedData, dim: str | None) -> ObservedData:
    """Outcomes that share only the groups' dim have separate rows, as they would in one group."""
    others = [x for outcome in observed.outcomes for x in outcome.dims if x and x != dim]
    if len(observed.outcomes) < 2 or len(set(others)) < len(others) or not dim:
        return observed
    unnamed = [replace(x, dims=(None,) * len(x.dims)) for x in observed.outcomes]
    apart = assemble_observed(unnamed, None)
    return tally(replace(apart, outcomes=observed.outcomes, log_jacobian=observed.log_jacobian))


def _unchecked(likelihood: GraphLikelihood) -> GraphFunction:
    """The terms without PyMC's checks of arguments, each of which fails for a whole array."""
    expression = likelihood.terms.expression
    while checks := [
        x for x in ancestors([expression]) if isinstance(op_of(x), CheckParameterValue)
    ]:
        [expression] = substitute([expression], {checks[0]: checks[0].owner.inputs[0]})
    return GraphFunction(expression, likelihood.point, likelihood.data, likelihood.backend)
