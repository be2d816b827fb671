"""Reads each observed variable into terms of the likelihood and a description of its data."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor.math import Sum
from pytensor.tensor.random.op import RandomVariable

from pymc_occam.core.observed import Kind, Outcome
from pymc_occam.core.sparse import flat_positions
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families import Family, family_of, parameters_of
from pymc_occam.families.composite import (
    atoms_of,
    censoring_of,
    core_distribution,
    implied_entries,
    is_standard,
    mixture_logp_with_atoms,
    untransposed,
    unwrap_custom,
    with_precise_logp,
)
from pymc_occam.families.record import display_name
from pymc_occam.families.special import check_probability, log_p_and_complement
from pymc_occam.graph.constraints import is_indicator
from pymc_occam.graph.internals import check_parameters
from pymc_occam.graph.numeric.program import Program, evaluate
from pymc_occam.graph.traversal import RandomOp, op_of, sources, strip_views
from pymc_occam.pymc_model.snapshot import NamedExpression, Observed, Snapshot, frozen_tensors


@dataclass(frozen=True, eq=False)
class OutcomeTerms:
    """An outcome with its graph. A Potential has no `dist`, and its `value` is unused."""

    outcome: Outcome
    value: Variable
    terms: Variable
    dist: Variable | None

    @property
    def is_handwritten(self) -> bool:
        """Whether anything but PyMC's own code gives its log-probability."""
        return self.dist is None or not is_standard(self.dist)

    @property
    def may_be_total(self) -> bool:
        """Whether a term that is written by hand may be the sum of many observations' own."""
        unknown = self.dist is None and np.isnan(self.outcome.values).all()
        return bool(unknown or (self.outcome.core_ndim and self.is_handwritten))


@dataclass(frozen=True, eq=False)
class StartingPoint:
    """Values at which graphs can be evaluated to learn their shapes and constants."""

    starts: dict[Variable, np.ndarray]
    data: dict[Variable, np.ndarray]

    def __call__(self, expression: Variable) -> np.ndarray:
        return np.asarray(evaluate([expression], self.starts | self.data)[0])

    def shapes(self, expressions: list[Variable]) -> list[tuple[int, ...]]:
        return Program(self.starts, expressions, self.data).shapes

    def nearby(self, spread: float = 1e-3) -> "StartingPoint":
        """A point in general position, at which no coefficient is zero."""
        rng = np.random.default_rng(0)
        moved = {
            x: start - spread * rng.random(start.shape) * np.where(start, start, -1)
            for x, start in self.starts.items()
            if start.dtype.kind == "f"
        }
        return StartingPoint(self.starts | moved, self.data)

    def is_fixed(self, expression: Variable) -> bool:
        return sources([expression]).isdisjoint(self.starts)


def starting_point(snapshot: Snapshot) -> StartingPoint:
    return StartingPoint(
        {variable.value: variable.start for variable in snapshot.free},
        {observed.value: _filled(observed) for observed in snapshot.observed},
    )


def score_outcomes(
    snapshot: Snapshot, roles: Mapping[str, str] | None, at: StartingPoint
) -> tuple[list[OutcomeTerms], dict[str, Variable]]:
    """The terms of each observed variable and likelihood Potential; and the other Potentials."""
    rows, others = sort_potentials(snapshot.potentials, roles or {}, at)
    scored = [score_observed(observed, at) for observed in snapshot.observed]
    return scored + [_score_potential(potential, at) for potential in rows], others


def _filled(observed: Observed) -> np.ndarray:
    """The data with a harmless value in each gap; terms that use one are never counted."""
    data, missing = observed.data, np.isnan(observed.data)
    if missing.all() or np.isinf(data).any():
        fault = "no observed values" if missing.all() else "an infinite value"
        raise UnsupportedModelError(
            f"{observed.name!r} has {fault}. Give it finite data, with NaN for what is missing."
        )
    return np.where(missing, data[~missing][0], data).astype(observed.value.dtype)


def score_observed(observed: Observed, at: StartingPoint) -> OutcomeTerms:
    dist, value = with_precise_logp(unwrap_custom(untransposed(observed.dist))), observed.value
    op, data, missing = dist.owner.op, observed.data, np.isnan(observed.data)
    family, trials, first_given = family_of(dist), _trials(observed, dist, at), 0
    constants = None
    if trials is not None:
        terms, core_ndim = _cells(dist, value), op.ndim_supp
    elif family.step_logp:
        (terms, first_given), core_ndim = family.step_logp(dist, value), op.ndim_supp - 1
    elif (with_atoms := mixture_logp_with_atoms(dist, value)) is not None:
        terms, core_ndim, constants = with_atoms, 0, np.zeros(())
    else:
        terms = _log_probability(dist, value, missing)
        core_ndim = value.ndim - terms.ndim
    _check_gaps(observed, family, core_ndim)

    # The flat position of each row's first entry, in the declared shape.
    present = np.ones(data.shape, bool) if observed.present is None else observed.present
    shape = data.shape if observed.present is None else present.shape + data.shape[1:]
    positions = flat_positions(shape)[present].reshape(data.shape)
    firsts = positions[(..., *(0,) * core_ndim)]
    given = np.zeros(data.shape, dtype=bool)
    if first_given:
        np.moveaxis(given, -1 - core_ndim, 0)[:first_given] = True
        firsts = firsts[..., first_given:]
    if trials is None:
        keys = 2 * firsts
    else:
        keys = 2 * positions if core_ndim else 2 * positions[..., None] + [0, 1]
    if (found := at.shapes([terms])[0]) != keys.shape:
        raise _broadcast_error(observed.name, data.shape, f"it has shape {found}")

    def declared(array: np.ndarray, gap: float) -> np.ndarray:
        whole = np.full(shape, gap, dtype=array.dtype)
        whole.reshape(-1)[positions] = array
        return whole

    kinds, limits = _kinds(observed, dist, at)
    outcome = Outcome(
        name=observed.name,
        family=display_name(core_distribution(observed.dist)),
        dims=observed.dims,
        observed=at.data[value],
        values=declared(data, np.nan),
        kinds=declared(np.where(missing, Kind.MISSING, kinds).astype(np.int8), Kind.MISSING),
        given=declared(given, False),
        core_ndim=core_ndim,
        term_keys=keys.ravel(),
        trials=trials,
        censoring=limits,
        constants=constants,
    )
    return OutcomeTerms(outcome, value, terms, dist)


def _score_potential(potential: NamedExpression, at: StartingPoint) -> OutcomeTerms:
    """Each element is one observation, even if the user has summed them."""
    terms, dims = strip_views(potential.expression), potential.dims
    while isinstance(op_of(terms), Sum) and not terms.ndim:
        terms = strip_views(terms.owner.inputs[0])
    shape = at(terms).shape
    outcome = Outcome(
        name=potential.name,
        family="Potential",
        dims=dims if len(dims) == len(shape) else (None,) * len(shape),
        observed=np.zeros(shape),
        values=np.full(shape, np.nan),
        kinds=np.full(shape, Kind.UNKNOWN, dtype=np.int8),
        given=np.zeros(shape, dtype=bool),
        core_ndim=0,
        term_keys=2 * flat_positions(shape).ravel(),
    )
    return OutcomeTerms(outcome, pt.TensorType("float64", shape)(potential.name), terms, None)


def _trials(observed: Observed, dist: Variable, at: StartingPoint) -> np.ndarray | None:
    """The totals of a Binomial or Multinomial, if they are known."""
    op = dist.owner.op
    if not family_of(dist).one_trial or not at.is_fixed(parameters_of(dist)[0]):
        return None
    data = observed.data
    totals = np.broadcast_to(at(parameters_of(dist)[0]), data.shape[: data.ndim - op.ndim_supp])
    used = data.sum(axis=-1) if op.ndim_supp else data
    wrong = (used > totals) | (op.ndim_supp > 0) & (used < totals)
    if wrong.any() or (data < 0).any():
        raise UnsupportedModelError(
            f"{observed.name!r} has counts that are negative or do not fit their number of "
            "trials, so its likelihood is zero. Check `n` against the data."
        )
    return totals.astype(int)


def _cells(dist: Variable, value: Variable) -> Variable:
    """The log-probability of each outcome of one trial."""
    p, shape = parameters_of(dist)[-1], value.type.shape
    if dist.owner.op.ndim_supp:
        cells = pt.broadcast_to(pt.log(p), shape)
        return check_parameters(cells, p >= 0, pt.isclose(p.sum(axis=-1), 1), msg="p is a simplex")
    sides = [pt.broadcast_to(side, shape) for side in log_p_and_complement(p)]
    return check_probability(pt.stack(sides, axis=-1), p)


def _log_probability(dist: Variable, value: Variable, missing: np.ndarray) -> Variable:
    family = family_of(dist)
    # Only a RandomVariable can be given a subclass through which `pm.logp` finds the record's.
    if family.logp and not isinstance(dist.owner.op, RandomVariable):
        return family.logp(value, *parameters_of(dist))
    if family.marginal_logp and missing.any():
        return family.marginal_logp(value, missing, *parameters_of(dist))
    try:
        logp = pm.logp(dist, value, warn_rvs=False)
    except ValueError as error:
        raise _broadcast_error(value.name, missing.shape, str(error)) from error
    except NotImplementedError as error:
        raise UnsupportedModelError(
            f"PyMC has no log-probability for {value.name!r} ({error}). Give it one with `logp=`."
        ) from error
    # The log-probability of a wrapper from `pymc.dims` still has named dims in it.
    return logp if isinstance(op_of(dist), RandomOp) else frozen_tensors([logp])[0]


def _broadcast_error(name: str, shape: tuple[int, ...], found: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The log-probability of {name!r} does not fit its data of shape {shape} ({found}). Check "
        "that its parameters broadcast against the data as you mean them to."
    )


def _check_gaps(observed: Observed, family: Family, core_ndim: int) -> None:
    missing = np.isnan(observed.data)
    core = tuple(range(missing.ndim - core_ndim, missing.ndim))
    partial = (missing.any(axis=core) != missing.all(axis=core)).any()
    if (partial and not family.marginal_logp) or (family.step_logp and missing.any()):
        raise UnsupportedModelError(
            f"{observed.name!r} has missing values within a series or a row that is scored as a "
            "whole, and they cannot be integrated out. Drop those rows or split the series."
        )


def _kinds(
    observed: Observed, dist: Variable, at: StartingPoint
) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray] | None]:
    """Whether each entry gets a mass, a density or a tail; and any censoring limits."""
    data = observed.data
    kinds = np.full(data.shape, Kind.MASS)
    if observed.value.dtype.startswith("float"):
        kinds = np.where(implied_entries(dist, data.shape), Kind.IMPLIED, Kind.DENSITY)
    masks = atoms_of(dist, observed.value) or ()
    if not all(map(at.is_fixed, masks)):
        raise UnsupportedModelError(
            f"The censoring limits or point masses of {observed.name!r} depend on a parameter, so "
            "its likelihood mixes masses with densities. Give them as data."
        )
    atoms = (Kind.MASS, Kind.LEFT_CENSORED, Kind.RIGHT_CENSORED)
    for kind, mask in zip(atoms, masks, strict=False):
        kinds[np.broadcast_to(at(mask), data.shape)] = kind
    if censored := censoring_of(dist):
        lower, upper = (np.broadcast_to(at(limit), data.shape) for limit in censored[1:])
        return kinds, (lower, upper)
    return kinds, None


def sort_potentials(
    potentials: list[NamedExpression], roles: Mapping[str, str], at: StartingPoint
) -> tuple[list[NamedExpression], dict[str, Variable]]:
    """The Potentials that are observations, and those that may forbid some parameters."""
    known = [potential.name for potential in potentials]
    if unknown := [name for name in roles if name not in known]:
        raise ValueError(f"There is no Potential {unknown[0]!r}; the model has {known}.")
    if unsaid := [name for name in known if name not in roles]:
        example = dict.fromkeys(unsaid, "likelihood")
        raise UnsupportedModelError(
            f"The Potential {unsaid[0]!r} could be part of the likelihood, a prior or a "
            f"constraint. Say which, as in Candidate(model, potentials={example}); "
            'the other roles are "prior" and "constraint".'
        )
    limits = {}
    for potential in potentials:
        role = roles[potential.name]
        if role == "constraint" and not is_indicator(potential.expression, at.starts.keys()):
            raise UnsupportedModelError(
                f"The Potential {potential.name!r} is not a hard constraint that can be read. "
                "Write it as pm.math.switch(a < b, 0, -np.inf), joining inequalities with &; or, "
                'if it is only a soft penalty, give it the role "prior".'
            )
        if role != "likelihood":
            limits[potential.name] = potential.expression
    return [potential for potential in potentials if potential.name not in limits], limits
