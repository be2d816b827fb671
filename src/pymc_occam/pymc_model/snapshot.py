"""A private copy of a model's graph, with its data frozen and its variables separated.

Every random variable is replaced by a placeholder for its value, and kept beside it as an
unregistered distribution. Nothing that follows touches the user's model.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable, rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.subtensor import AdvancedIncSubtensor

from pymc_occam.core.space import MOST_FITTED
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.graph import internals
from pymc_occam.graph.numeric.program import evaluate
from pymc_occam.graph.traversal import op_of, sources, strip_views, substitute

type InitialValues = Mapping[str | Variable, ArrayLike | Variable | str]


@dataclass(frozen=True, eq=False)
class NamedExpression:
    """A Deterministic or a Potential."""

    name: str
    dims: tuple[str | None, ...]
    expression: Variable


@dataclass(frozen=True, eq=False)
class FreeVariable:
    """An unobserved variable. `imputes` names the variable whose missing values it stands for."""

    name: str
    dims: tuple[str | None, ...]
    value: Variable
    dist: Variable
    transform: internals.Transform | None
    start: np.ndarray
    imputes: str = ""

    @property
    def is_continuous(self) -> bool:
        return self.value.dtype.startswith("float")


@dataclass(frozen=True, eq=False)
class Observed:
    """An observed variable.

    Attributes
    ----------
    data
        In the shape of `dist`, with NaN where a value is missing.
    present
        If PyMC has cut the missing values out, where the rest lie in the declared shape.
    source
        The expression that was given as `observed`, which other variables may share.
    """

    name: str
    dims: tuple[str | None, ...]
    value: Variable
    dist: Variable
    data: np.ndarray
    present: np.ndarray | None = None
    source: Variable | None = None


@dataclass(frozen=True)
class Snapshot:
    free: list[FreeVariable]
    observed: list[Observed]
    potentials: list[NamedExpression]
    deterministics: list[NamedExpression]
    coords: dict[str, np.ndarray]


def take_snapshot(model: internals.BaseModel, initvals: InitialValues | None = None) -> Snapshot:
    _refuse_randomness(model)
    starts = _initial_values(model, initvals or {})
    readings = {rv: _read_observed(model, rv) for rv in model.observed_RVs}
    holders = {rv: _placeholder(rv, start) for rv, start in starts.items()}
    holders |= {rv: reading.value for rv, reading in readings.items()}

    stand_ins = {rv: _with_dims_of(rv, holder) for rv, holder in holders.items()}
    for rv, reading in readings.items():
        if isinstance(rv.owner.op, internals.PartialObservedRV):
            stand_ins[rv] = holders[rv][~np.isnan(reading.data)]
    given = {rv: model.rvs_to_values[rv] for rv in readings}
    originals = [*holders, *model.potentials, *model.deterministics, *given.values()]
    distributions = [_distribution(rv) for rv in holders] + originals[len(holders) :]
    copies = dict(zip(originals, frozen_tensors(substitute(distributions, stand_ins)), strict=True))

    def dims(variable: Variable) -> tuple[str | None, ...]:
        return _dims(model, variable.name, variable.ndim)

    transforms = model.rvs_to_transforms
    imputed = {f"{reading.name}_unobserved": reading.name for reading in readings.values()}
    return Snapshot(
        [
            FreeVariable(
                rv.name,
                dims(rv),
                holders[rv],
                copies[rv],
                transforms[rv],
                x,
                imputed.get(rv.name, ""),
            )
            for rv, x in starts.items()
        ],
        [replace(x, dist=copies[rv], source=copies[given[rv]]) for rv, x in readings.items()],
        [NamedExpression(v.name, dims(v), copies[v]) for v in model.potentials],
        [NamedExpression(v.name, dims(v), copies[v]) for v in model.deterministics],
        {dim: _labels(labels) for dim, labels in model.coords.items() if labels is not None},
    )


def reached_by(
    outputs: Iterable[Variable], variables: Sequence[FreeVariable]
) -> list[FreeVariable]:
    """The variables on which the outputs depend, directly or through the priors of others."""
    used = sources(outputs)
    for variable in reversed(variables):
        if variable.value in used:
            used |= sources([variable.dist])
    return [variable for variable in variables if variable.value in used]


def frozen_tensors(variables: list[Variable]) -> list[Variable]:
    """Copies as plain tensors, which later calls of `pm.set_data` cannot change."""
    return _with_constant_knots(_as_tensors(_frozen(variables)))


def _refuse_randomness(model: internals.BaseModel) -> None:
    for rv in model.observed_RVs:
        ops = [op_of(variable) for variable in ancestors([rv, model.rvs_to_values[rv]])]
        if any(isinstance(op, internals.MinibatchOp) for op in ops):
            raise UnsupportedModelError(
                f"{rv.name!r} uses pm.Minibatch, so its likelihood is random. Give it all the data."
            )
        if any(isinstance(op, internals.MinibatchRandomVariable) for op in ops):
            raise UnsupportedModelError(
                f"{rv.name!r} has `total_size`, which rescales its likelihood. Remove it, and give "
                "the variable all the data."
            )
        if any(isinstance(op, internals.SimulatorRV) for op in ops):
            raise UnsupportedModelError(
                f"{rv.name!r} is a Simulator, which has no likelihood to maximise. Write its "
                "log-density with pm.CustomDist, or compare by approximate Bayesian computation."
            )


def _initial_values(
    model: internals.BaseModel, initvals: InitialValues
) -> dict[Variable, np.ndarray]:
    by_name = {rv.name: rv for rv in model.free_RVs}
    strategies = dict(model.rvs_to_initial_values)
    for key, value in initvals.items():
        name = getattr(key, "name", key)
        if name not in by_name:
            raise ValueError(
                f"initvals names {name!r}, but the free variables are {list(by_name)}."
            )
        strategies[by_name[name]] = value
    # A start drawn from the prior would make the fit random.
    given = {rv: x for rv, x in strategies.items() if not (x is None or isinstance(x, str))}
    with warnings.catch_warnings(action="ignore"):
        points = internals.make_initial_point_expression(
            free_rvs=model.free_RVs, rvs_to_transforms={}, initval_strategies={}
        )
    points = _as_tensors(
        substitute(points, {rv: model.rvs_to_values[rv] for rv in model.observed_RVs})
    )
    # Without this, the shape of an LKJ factor would be learnt by drawing one.
    if any(isinstance(v.type, RandomType) for v in ancestors(points)):
        points = rewrite_graph(points, include=("ShapeOpt", "canonicalize"), clone=True)
    generators = [v for v in ancestors(points) if isinstance(v.type, RandomType) and not v.owner]
    try:
        values = evaluate(points, {rng: np.random.default_rng(0) for rng in generators})
    except UnsupportedModelError as error:
        raise UnsupportedModelError(
            f"The free variables cannot be laid out; a fit takes at most {MOST_FITTED:,} "
            f"parameters. {error}"
        ) from error
    starts = dict(zip(model.free_RVs, map(np.asarray, values), strict=True))
    for rv, value in given.items():
        value = evaluate(_as_tensors([value]))[0] if isinstance(value, Variable) else value
        try:
            starts[rv] = np.broadcast_to(np.asarray(value, starts[rv].dtype), starts[rv].shape)
        except ValueError:
            raise ValueError(
                f"The initial value of {rv.name!r} must be numbers of shape {starts[rv].shape}."
            ) from None
    return starts


def _read_observed(model: internals.BaseModel, rv: Variable) -> Observed:
    """An observed variable as it was declared, before PyMC split off its missing values."""
    [source] = _as_tensors([model.rvs_to_values[rv]])
    if isinstance(op_of(source), ps.Cast):
        source = source.owner.inputs[0]
    data = np.array(evaluate([source])[0], dtype=float)
    if rv.dtype.startswith("int") and (data % 1 > 0).any():
        raise UnsupportedModelError(
            f"{rv.name!r} is discrete, but its data hold {data[data % 1 > 0][0]:g}, which PyMC "
            "would truncate. Round the data, or use a continuous distribution."
        )
    name, present = rv.name, None
    for joined in model.deterministics:
        node = strip_views(joined).owner
        if node and isinstance(node.op, AdvancedIncSubtensor) and node.inputs[1] is rv:
            name, present = joined.name, evaluate(node.inputs[2:])[0]
    if present is not None and isinstance(rv.owner.op, internals.PartialObservedRV):
        whole = np.full(present.shape, np.nan)
        whole[present] = data
        data, present = whole, None
    ndim = data.ndim if present is None else present.ndim + data.ndim - 1
    return Observed(name, _dims(model, name, ndim), _placeholder(rv, data), rv, data, present)


def _distribution(rv: Variable) -> Variable:
    """A copy of the variable, which survives when the variable itself is replaced."""
    if isinstance(rv.owner.op, internals.PartialObservedRV):
        rv = rv.owner.inputs[0]
    return rv.owner.clone().outputs[rv.index]


def _placeholder(rv: Variable, example: np.ndarray) -> Variable:
    return pt.TensorType(rv.dtype, example.shape)(rv.name)


def _with_dims_of(rv: Variable, tensor: Variable) -> Variable:
    if not hasattr(rv.type, "dims"):
        return tensor
    from pytensor.xtensor import as_xtensor

    return as_xtensor(tensor, dims=rv.type.dims)


def _as_tensors(variables: list[Variable]) -> list[Variable]:
    """Lower any `pymc.dims` graphs to plain tensors."""
    if not any(hasattr(variable.type, "dims") for variable in ancestors(variables)):
        return variables
    tensors = [v.values if hasattr(v.type, "dims") else v for v in variables]
    return rewrite_graph(tensors, include=("lower_xtensor",), clone=True)


def _frozen(variables: list[Variable]) -> list[Variable]:
    """With the present values of `pm.Data` and of dims' lengths as constants."""
    constants: dict[Variable, Constant] = {
        v: v.type.constant_type(v.type, v.get_value(), name=v.name)
        for v in ancestors(variables)
        if isinstance(v, SharedVariable) and not isinstance(v.type, RandomType)
    }
    return substitute(variables, constants)


def _with_constant_knots(variables: list[Variable]) -> list[Variable]:
    """The density of an Interpolated reads its points as constants, even when they are padded."""
    splines = [v for v in ancestors(variables) if isinstance(op_of(v), pm.Interpolated.rv_type)]
    knots = [x for spline in splines for x in spline.owner.inputs[2:] if x.owner]
    return (
        substitute(variables, {x: pt.constant(evaluate([x])[0]) for x in knots})
        if knots
        else variables
    )


def _dims(model: internals.BaseModel, name: str, ndim: int) -> tuple[str | None, ...]:
    dims = tuple(model.named_vars_to_dims.get(name, ()))
    return dims if len(dims) == ndim else (None,) * ndim


def _labels(labels: tuple[object, ...]) -> np.ndarray:
    """A coordinate as one label for each position, even where the labels are tuples."""
    if labels and isinstance(labels[0], tuple):
        return np.fromiter(labels, dtype=object, count=len(labels))
    return np.asarray(labels)
