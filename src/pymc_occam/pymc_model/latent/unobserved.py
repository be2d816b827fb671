"""Finds what a model treats as data that were not seen: discrete labels and missing covariates.

Neither is ever maximised over. Labels are summed out, and continuous values integrated out.
"""

from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families import family_of, parameters_of
from pymc_occam.families.composite import censoring_of, point_masses
from pymc_occam.graph.traversal import sources
from pymc_occam.marginal import LOO_REMEDY
from pymc_occam.pymc_model.candidate import Candidate
from pymc_occam.pymc_model.latent.ranges import Range, read_ranges
from pymc_occam.pymc_model.latent.rewrite import with_values
from pymc_occam.pymc_model.snapshot import FreeVariable, Observed, Snapshot, reached_by

# So few discrete values may be parameters, such as change points. More belong to rows or groups.
MOST_DISCRETE_PARAMETERS = 3
_NEAR_ZERO = 0.01


@dataclass(frozen=True)
class Unobserved:
    """The `labels` to sum out over their `ranges`, and the `imputed` values to integrate out.

    `children` names the vectors whose priors depend on either, and which are therefore latent.
    """

    labels: list[FreeVariable]
    ranges: dict[Variable, Range]
    imputed: list[FreeVariable]
    children: list[str]

    def as_data(self, snapshot: Snapshot, candidate: Candidate) -> tuple[Snapshot, Candidate]:
        """The model of the complete data, in which the other latent variables are looked for."""
        if not (own := [*self.labels, *self.imputed]):
            return snapshot, candidate
        # A covariate of zero would hide its coefficient, and equal labels all classes but one.
        values = {v.value: np.where(v.start == 0, _NEAR_ZERO, v.start) for v in self.imputed}
        rng = np.random.default_rng(0)
        for variable in self.labels:
            span = self.ranges[variable.value]
            drawn = span.lower + rng.integers(span.count)
            values[variable.value] = drawn.reshape(variable.start.shape)
        seen = [Observed(v.name, v.dims, v.value, v.dist, values[v.value] * 1.0) for v in own]
        free = [v for v in snapshot.free if v not in own]
        if candidate.latent:
            names = {name for v in own for name in (v.name, v.imputes)}
            candidate = replace(candidate, latent=[x for x in candidate.latent if x not in names])
        complete = replace(snapshot, free=free, observed=[*snapshot.observed, *seen])
        # Complete data would not depend on the parameters as a conditional draw does.
        graph = sources([v.dist for v in free] + [x.dist for x in complete.observed])
        drawn = {x: x.tag.made_from for x in graph if hasattr(x.tag, "made_from")}
        return with_values(complete, drawn), candidate


def find_unobserved(snapshot: Snapshot, candidate: Candidate) -> Unobserved:
    if all(v.is_continuous and not v.imputes for v in snapshot.free):
        return Unobserved([], {}, [], [])
    used = _reached(snapshot, candidate)
    discrete = [v for v in used if not v.is_continuous]
    parents = {v: [x for x in used if x.value in sources([v.dist])] for v in discrete}
    # A loop in the model's code may have made a scalar for each row.
    looped = [v for v in discrete if v.start.size == 1 and parents[v]]
    rows = {observed.data.size for observed in snapshot.observed}

    def is_label(v: FreeVariable) -> bool:
        size = v.start.size
        if v.imputes or size > MOST_DISCRETE_PARAMETERS or (size > 1 and size in rows):
            return True
        if candidate.latent is not None:
            return v.name in candidate.latent
        if size > 1:
            return any(x.is_continuous for x in parents[v])
        return len(looped) > MOST_DISCRETE_PARAMETERS and any(v in (x, *parents[x]) for x in looped)

    labels = [v for v in discrete if is_label(v)]
    imputed = [v for v in used if v.imputes and v.is_continuous]
    values = {v.value for v in (*labels, *imputed)}
    vectors = (v for v in used if v.is_continuous and v.start.size > 1 and not v.imputes)
    children = [v.name for v in vectors if not values.isdisjoint(sources([v.dist]))]
    return Unobserved(labels, read_ranges(snapshot, labels), imputed, children)


def with_gaps_imputed(snapshot: Snapshot) -> Snapshot:
    """Give a distribution to the gaps that PyMC has not cut out, if another variable sees them."""
    for index in range(len(snapshot.observed)):
        observed = snapshot.observed[index]
        if not (missing := np.isnan(observed.data)).any():
            continue
        free = [v for v in snapshot.free if v.imputes != observed.name]
        graphs = [v.dist for v in free] + [x.dist for x in snapshot.observed]
        if observed.value not in sources(graphs + [x.expression for x in snapshot.potentials]):
            continue
        filler, filled = _filler(observed, missing)
        whole = pt.switch(missing, filled, observed.value)
        values = {v.value: whole[missing] for v in snapshot.free if v not in free}
        after = (i for i, v in enumerate(free) if observed.value in sources([v.dist]))
        free.insert(next(after, len(free)), filler)
        snapshot = with_values(replace(snapshot, free=free), values | {observed.value: whole})
    return snapshot


def _filler(observed: Observed, missing: np.ndarray) -> tuple[FreeVariable, Variable]:
    """A variable, and values made from it that are distributed as the missing ones are."""
    dist, name = observed.dist, f"{observed.name}_unobserved"
    value = filled = observed.value.type(name)
    start = np.where(missing, np.nanmax(observed.data), observed.data).astype(value.dtype)
    if value.dtype.startswith("float") and (censoring_of(dist) or point_masses(dist)):
        raise UnsupportedModelError(
            f"{observed.name!r} has missing values on which another variable depends, and they "
            f"have both a density and point masses. Drop those rows. Or: {LOO_REMEDY}"
        )
    if family_of(dist).distribution is pm.MvNormal:
        filled = _conditional_normal(value, observed.value, missing, *parameters_of(dist))
        filled.tag.made_from = value
        dist, start = pm.Normal.dist(shape=missing.shape), np.zeros(missing.shape)
    return FreeVariable(name, observed.dims, value, dist, None, start, observed.name), filled


def _conditional_normal(
    z: Variable, seen: Variable, missing: np.ndarray, mu: Variable, cov: Variable
) -> Variable:
    """The missing entries of Normal vectors given the others, from standard Normal `z`."""
    precision, both = pt.linalg.inv(cov), missing[..., :, None] & missing[..., None, :]
    # The entries that were seen become independent of the others, so all rows have one shape.
    spread = pt.linalg.inv(pt.where(both, precision, np.eye(missing.shape[-1])))
    pull = pt.matvec(precision, pt.where(missing, 0.0, seen - mu))
    return mu - pt.matvec(spread, pull) + pt.matvec(pt.linalg.cholesky(spread), z)


def _reached(snapshot: Snapshot, candidate: Candidate) -> list[FreeVariable]:
    """The variables on which the data depend, directly or through the priors of others."""
    roles = candidate.potentials or {}
    graphs = [p.expression for p in snapshot.potentials if roles.get(p.name) == "likelihood"]
    return reached_by(graphs + [observed.dist for observed in snapshot.observed], snapshot.free)
