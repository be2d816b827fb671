"""Rewrites effects that each have a label in their prior as effects with a mixture for a prior.

Standardised about its own class, such an effect would have a peak for every class. On its own
scale it has one, wherever the data say much about it.
"""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_occam.graph.incidence import IntegerGraph, TooEntangledError
from pymc_occam.graph.traversal import is_plain, sources, substitute
from pymc_occam.pymc_model.latent.ranges import Range
from pymc_occam.pymc_model.latent.rewrite import with_values
from pymc_occam.pymc_model.outcomes import starting_point
from pymc_occam.pymc_model.snapshot import FreeVariable, NamedExpression, Snapshot

# Each class is a copy of the prior's graph.
_MOST_CLASSES = 12


def with_mixture_priors(snapshot: Snapshot, ranges: dict[Variable, Range]) -> Snapshot:
    """Labels that reach only such a prior become Deterministics: the most probable classes."""
    for value, span in ranges.items():
        [label] = [variable for variable in snapshot.free if variable.value is value]
        classes = range(span.lower.min(), (span.lower + span.count).max())
        if span.cut.any() or len(classes) > _MOST_CLASSES or label.imputes:
            continue
        if (effect := _only_child(snapshot, label)) is None:
            continue
        every = [pt.constant(np.full(label.start.shape, k, value.dtype)) for k in classes]
        log_weights = pt.stack([pm.logp(label.dist, k, warn_rvs=False) for k in every], axis=-1)
        components = [substitute([effect.dist], {value: k})[0] for k in every]
        mixed = replace(effect, dist=pm.Mixture.dist(pt.exp(log_weights), components))
        scores = pt.stack([pm.logp(x, effect.value, warn_rvs=False) for x in components], axis=-1)
        mode = (classes.start + pt.argmax(log_weights + scores, axis=-1)).astype(value.dtype)
        changed = {v: _apart(v) for v in snapshot.free if v.value in sources(components)}
        changed[effect] = mixed
        free = [changed.get(v, v) for v in snapshot.free if v is not label]
        nodes = [NamedExpression(label.name, label.dims, value), *snapshot.deterministics]
        snapshot = with_values(replace(snapshot, free=free, deterministics=nodes), {value: mode})
    return snapshot


def _apart(variable: FreeVariable) -> FreeVariable:
    """With unequal starts for the classes' locations, since no slope tells equal ones apart."""
    start = variable.start
    if variable.transform is not None or start.dtype.kind != "f" or start.size < 2 or np.ptp(start):
        return variable
    return replace(variable, start=start + np.linspace(-1, 1, start.size).reshape(start.shape))


def _only_child(snapshot: Snapshot, label: FreeVariable) -> FreeVariable | None:
    """The unbounded effects, one for each label, whose prior is all that the labels enter."""
    others = [x.dist for x in snapshot.observed] + [x.expression for x in snapshot.potentials]
    children = [v for v in snapshot.free if label.value in sources([v.dist])]
    if len(children) != 1 or label.value in sources(others):
        return None
    [child], at = children, starting_point(snapshot)
    real = child.is_continuous and child.transform is None and not child.imputes
    plain = is_plain(child.dist) and not child.dist.owner.op.ndim_supp
    if not (real and plain and child.start.shape == label.start.shape):
        return None
    density = pm.logp(child.dist, child.value, warn_rvs=False)
    try:
        [found] = IntegerGraph([density], [label.value], at.starts, at.data).incidence(1)
    except TooEntangledError:
        return None
    return child if found.diagonal().all() else None
