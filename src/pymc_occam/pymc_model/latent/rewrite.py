"""Rewrites a model so that its random effects are functions of standardised ones."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.math import Dot

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families import family_of, parameters_of
from pymc_occam.families.composite import (
    core_distribution,
    is_custom,
    transposition_of,
    with_precise_logp,
)
from pymc_occam.families.real import NORMAL
from pymc_occam.families.record import Form, Tail, display_name
from pymc_occam.families.series import latent_series, start_of
from pymc_occam.graph import internals
from pymc_occam.graph.operations import core_op
from pymc_occam.graph.traversal import (
    RandomOp,
    arguments_of,
    has_loop,
    op_of,
    pieces,
    sources,
    substitute,
)
from pymc_occam.marginal import LOO_REMEDY, integrating
from pymc_occam.pymc_model.latent.probe import Graph, Probe, proportional
from pymc_occam.pymc_model.latent.recursions import Recursion, from_innovations, generating_graph
from pymc_occam.pymc_model.outcomes import StartingPoint, starting_point
from pymc_occam.pymc_model.snapshot import FreeVariable, NamedExpression, Observed, Snapshot
from pymc_occam.pymc_model.supports import read_support

# A dense design of more columns than this is past `Design`'s limit on work.
_LARGEST_KERNEL = 1500

# The standardised variable, the form, and any parameter at which a series starts.
type _Standardised = tuple[Variable, Form, FreeVariable | None]


@dataclass(frozen=True)
class Effect:
    """A latent variable: the standardised `variable` that has replaced it, its `form`, and
    for a series the parameter that is its `start`, if any."""

    variable: FreeVariable
    form: Form
    start: FreeVariable | None = None

    @property
    def prior(self) -> list[Variable]:
        """The expressions on which the distribution of `variable` depends."""
        parts = [self.form.log_density, getattr(self.form, "dependence", None)]
        return [part for part in parts if part is not None]


def standardise(
    snapshot: Snapshot, latent: list[FreeVariable], at: StartingPoint
) -> tuple[Snapshot, list[Effect]]:
    """Replace each latent variable by a Deterministic of a new one, placed first among the free."""
    values: dict[Variable, Variable] = {}
    effects, nodes, starts = [], [], []
    for variable in latent:
        with integrating(repr(variable.name)):
            found = _read_generated(variable, at)
            z, form, start = found or _read_form(_folded(variable, snapshot, at), at)
        starts += [start] if start else []
        parts = {k: x for k, x in vars(form).items() if isinstance(x, Variable)}
        form = replace(
            form, **dict(zip(parts, substitute(list(parts.values()), values), strict=True))
        )
        values[variable.value] = form.value
        shape = z.type.shape
        standard = FreeVariable(
            variable.name, (None,) * z.ndim, z, pm.Normal.dist(shape=shape), None, np.zeros(shape)
        )
        effects.append(Effect(standard, form, start))
        nodes.append(NamedExpression(variable.name, variable.dims, form.value))
    rest = with_values(
        replace(snapshot, free=[v for v in snapshot.free if v not in latent]), values
    )
    free = [effect.variable for effect in effects] + rest.free + starts
    standard_model = replace(rest, free=free, deterministics=nodes + rest.deterministics)
    zs = [effect.variable.value for effect in effects]
    _refuse_large_kernels(standard_model, zs)
    return _without_linear_loops(standard_model, zs), effects


def _likelihood_nodes(snapshot: Snapshot) -> Iterator[Apply]:
    return toposort(
        [x.dist for x in snapshot.observed] + [x.expression for x in snapshot.potentials]
    )


def _refuse_large_kernels(snapshot: Snapshot, zs: list[Variable]) -> None:
    """Before any is factorised, since that alone takes seconds."""
    long = [z for z in zs if z.ndim == 1 and z.type.shape[0] > _LARGEST_KERNEL]
    for node in (n for n in _likelihood_nodes(snapshot) if long and isinstance(core_op(n), Dot)):
        factor, vector = (sources([x]) for x in node.inputs)
        if any(x.owner and isinstance(core_op(x.owner), Cholesky) for x in factor):
            for z in (
                z for z in long if z in vector and z.type.shape[0] in node.inputs[1].type.shape[:1]
            ):
                with integrating(repr(z.name)):
                    raise UnsupportedModelError(
                        f"a kernel ties {z.type.shape[0]:,} of them together, and the limit is "
                        f"{_LARGEST_KERNEL:,}. Use pm.gp.HSGP. Or: {LOO_REMEDY}"
                    )


def _without_linear_loops(snapshot: Snapshot, zs: list[Variable]) -> Snapshot:
    """Solve each Scan that adds up innovations, of which it has about one for each step."""
    for node in (n for n in _likelihood_nodes(snapshot) if isinstance(n.op, Scan)):
        at, used = starting_point(snapshot), sources(node.inputs)
        if not at.is_fixed(node.inputs[0]):
            continue
        recursion, shapes = Recursion(node, at), [z.type.shape for z in zs if z in used]
        lengths = (n for shape in shapes for n in (*shape, math.prod(shape)))
        if any(0.5 < n / recursion.count < 2 for n in lengths) and (new := recursion.solved(zs)):
            return _without_linear_loops(with_values(snapshot, new), zs)
    return snapshot


def with_values(snapshot: Snapshot, values: Mapping[Variable, Variable]) -> Snapshot:
    """The model with some placeholders replaced throughout. What was shared stays shared."""
    distributed: list[FreeVariable | Observed] = [*snapshot.free, *snapshot.observed]
    graphs = [item.dist for item in distributed]
    graphs += [node.expression for node in (*snapshot.potentials, *snapshot.deterministics)]
    new = iter(substitute(graphs, values))
    return replace(
        snapshot,
        free=[replace(item, dist=next(new)) for item in snapshot.free],
        observed=[replace(item, dist=next(new)) for item in snapshot.observed],
        potentials=[replace(node, expression=next(new)) for node in snapshot.potentials],
        deterministics=[replace(node, expression=next(new)) for node in snapshot.deterministics],
    )


def _start_parameter(variable: FreeVariable, start: np.ndarray) -> FreeVariable:
    """For the first values of a series, whose distribution is constant and so only a prior."""
    start = start.reshape(()) if start.size == 1 else start
    value = pt.TensorType("float64", start.shape)(f"{variable.name}_start")
    return FreeVariable(
        value.name, (None,) * start.ndim, value, pm.Flat.dist(shape=start.shape), None, start
    )


def _folded(variable: FreeVariable, snapshot: Snapshot, at: StartingPoint) -> FreeVariable:
    """As half-Normal, if it is a Normal whose signs nothing sees. It then has one peak, not two."""
    if family_of(variable.dist) is not NORMAL:
        return variable
    location, scale = parameters_of(variable.dist)
    dists = [x.dist for x in snapshot.observed] + [x.dist for x in snapshot.free]
    outputs = [x for dist in dists for x in arguments_of(dist)]
    graph = Graph(snapshot.free, outputs + [x.expression for x in snapshot.potentials], at)
    even = (isinstance(op_of(x), ps.Abs | ps.Sqr | ps.Pow) for x in graph.downstream(variable))
    if not (any(even) and at.is_fixed(location)) or at(location).any():
        return variable
    probe, value = Probe(graph, graph.outputs), graph.generic(variable, 0.5)
    signs = np.random.default_rng(0).choice([-1, 1], value.size)
    first, *others = (np.concatenate(probe({variable: x * value})) for x in (1, signs, -signs))
    if not all(proportional(first, x, 1.0) for x in others):
        return variable
    return replace(variable, dist=pm.HalfNormal.dist(scale, shape=variable.start.shape))


def _read_generated(variable: FreeVariable, at: StartingPoint) -> _Standardised | None:
    """A series that is defined by the graph that draws it, if that is linear in Normal draws."""
    value = None if variable.transform else generating_graph(variable.dist)
    if value is None or (found := from_innovations(value, at, variable.start.size)) is None:
        return None
    value, innovations, firsts = found
    size, first = sum(math.prod(x.type.shape) for x in innovations), None
    z = pt.TensorType("float64", (size,))(variable.name)
    values = dict(zip(innovations, pieces(z, innovations), strict=True))
    if firsts:
        first = _start_parameter(variable, np.concatenate([x.ravel() for x in firsts.values()]))
        values |= dict(zip(firsts, pieces(first.value.ravel(), list(firsts)), strict=True))
    [value] = substitute([value], values)
    return (
        z,
        Form(pt.specify_shape(value.astype(variable.value.dtype), variable.start.shape)),
        first,
    )


def _read_form(variable: FreeVariable, at: StartingPoint) -> _Standardised:
    dist, shape = core_distribution(variable.dist), variable.start.shape
    family, (outer, order) = family_of(dist), transposition_of(variable.dist)
    start = variable.start.transpose(np.argsort(order))
    free_shape = start[..., 1:].shape if family.simplex else start.shape
    z, series, given = pt.TensorType("float64", free_shape)(variable.name), start_of(dist), None
    first = None
    if series and at.is_fixed(series[0]):
        head, tail = np.split(start, [series[1]], axis=-dist.owner.op.ndim_supp)
        first = _start_parameter(variable, head)
        z = pt.TensorType("float64", tail.shape)(variable.name)
        given = first.value.reshape(head.shape)

    usual = internals.default_transform(op_of(dist), dist)
    if variable.transform is not None and variable.transform.name != getattr(usual, "name", None):
        raise UnsupportedModelError(
            f"the {variable.transform.name} transform changes their distribution. Remove it, or "
            f"pass Candidate(model, latent=[]) for fixed effects. {LOO_REMEDY}"
        )
    form = None
    if outer is dist and series:
        form = latent_series(dist, z, given)
    elif outer is dist and family.standard_form:
        arguments = (
            x if isinstance(op_of(x), RandomOp) else x.astype("float64")
            for x in parameters_of(dist)
        )
        form = family.standard_form(z, *arguments)
    if (
        form is None
        and outer is dist
        and not dist.owner.op.ndim_supp
        and family.tail is not Tail.FLAT
    ):
        support = read_support(variable, at.starts)
        lower, upper = (
            x if np.isfinite(at(x)).all() else None for x in (support.lower, support.upper)
        )
        form = _transformed_form(dist, z, lower, upper, start)
    if form is None or has_loop(form.value):
        name = "custom" if is_custom(dist) else display_name(dist)
        raise UnsupportedModelError(
            f"no method is known for their {name} distribution. "
            f"{LOO_REMEDY} For fixed effects, pass Candidate(model, latent=[])."
        )
    value = form.value.transpose(order.tolist()) if len(order) > 1 else form.value
    return (
        z,
        replace(form, value=pt.specify_shape(value.astype(variable.value.dtype), shape)),
        first,
    )


def _transformed_form(
    dist: Variable, z: Variable, lower: Variable | None, upper: Variable | None, start: np.ndarray
) -> Form:
    """Any distribution of scalars, through a map from the line onto its support."""
    dist = with_precise_logp(dist)
    if lower is not None and upper is not None:
        value = lower + (upper - lower) * pt.sigmoid(z)
        draw = pt.log((dist - lower) / (upper - dist))
        log_slope = pt.log(upper - lower) - pt.softplus(z) - pt.softplus(-z)
    elif lower is not None or upper is not None:
        edge, side = (upper, -1) if lower is None else (lower, 1)
        log_slope = z + np.log(np.maximum(np.abs(start), 1.0))
        value = edge + side * pt.exp(log_slope)
        draw = pt.log(side * (dist - edge) / np.maximum(np.abs(start), 1.0))
    else:
        value, log_slope, draw = start + z, 0.0, dist - start
    return Form(value, pm.logp(dist, value, warn_rvs=False) + log_slope, draw)
