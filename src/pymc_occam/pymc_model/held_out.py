"""The log-likelihood of a test set at an estimate.

Where latent variables tie rows together, the new rows are appended to the old. Their density given
the old ones is then the ratio of two marginal likelihoods, whatever the latent structure.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import ancestors, apply_ancestors

from pymc_occam.core.columns import read_rows
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import ObservedData
from pymc_occam.core.space import NamedVariable
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families import family_of
from pymc_occam.graph.internals import BaseModel
from pymc_occam.graph.numeric.program import Program
from pymc_occam.graph.traversal import dependents, sources, value_inputs
from pymc_occam.marginal.likelihood import MarginalLikelihood
from pymc_occam.marginal.rules import fine_enough
from pymc_occam.pymc_model.bambi import is_bambi, unwrap, with_more_rows
from pymc_occam.pymc_model.candidate import Candidate
from pymc_occam.pymc_model.parameters import coordinates_of
from pymc_occam.pymc_model.read import conditional, read_likelihood
from pymc_occam.pymc_model.snapshot import frozen_tensors

# Every index up to the greatest gets an effect, and only so many of those may have no rows.
_MOST_UNUSED = 20_000

type _Arrays = dict[SharedVariable, np.ndarray]


class _Blocks(NamedTuple):
    observed: ObservedData
    sums: np.ndarray


class _Scores(NamedTuple):
    """A value for each block of new rows, and the position of its first among them."""

    values: np.ndarray
    rows: np.ndarray


def score_test_set(
    candidate: Candidate,
    likelihood: Likelihood,
    theta: np.ndarray,
    data: object,
    log_jacobian: ArrayLike | None,
) -> xr.DataArray:
    """The model must hold the data that were fitted, and may be left with others."""
    if candidate.log_jacobian is not None and log_jacobian is None:
        raise ValueError(
            "The fit has a log_jacobian, so the new rows need theirs to be on the same scale. Pass "
            "log_jacobian=, or 0 for the model's own scale."
        )
    grouped = bool(likelihood.observed.dependence)
    tied = grouped or isinstance(likelihood, MarginalLikelihood)
    if tied and candidate.weights is not None:
        raise UnsupportedModelError(
            "New rows cannot be tied to rows with `weights`. Fit the model with its rows repeated."
        )
    variables = likelihood.space.variables
    latent = [v.name for v in getattr(likelihood.source, "latent", ())]
    declared = dict.fromkeys([*latent, *(candidate.latent or ())])
    plain = replace(candidate, latent=list(declared), log_jacobian=None, weights=None, n=None)
    estimate = likelihood.natural(theta[None], tuple(v.name for v in variables if not v.derived))
    scorer, (columns, index) = _Scorer(plain, estimate), _read_columns(data)
    jacobian = np.asarray(0.0 if log_jacobian is None else log_jacobian, dtype=float)
    if is_bambi(model := candidate.model):
        more = with_more_rows(model, frame := pd.DataFrame(columns))
        count = len(more.data) - len(frame)
        whole = scorer.blocks(more, _padded(jacobian, count, len(frame)))
        found = _given_the_old(whole, scorer.blocks(model) if tied else None, [count])
    else:
        found = _DataSetter(scorer, model, columns, likelihood).scores(tied, jacobian)
    rows = found.rows if index is None or found.rows.max() >= len(index) else index[found.rows]
    coords = {"row": np.asarray(rows)}
    if grouped or (tied and len(rows) < min(map(len, map(np.atleast_1d, columns.values())))):
        coords = {"group": np.arange(len(rows)), "first_row": ("group", coords["row"])}  # type: ignore[dict-item]
    return xr.DataArray(found.values, coords, next(iter(coords)), name="log_likelihood")


def _read_columns(data: object) -> tuple[dict[str, np.ndarray], pd.Index | None]:
    """The arrays by name, and the index that any of them have."""
    if nw.dependencies.is_into_dataframe(data):
        data = nw.from_native(data, eager_only=True).to_dict()
        data = {name: column.to_native() for name, column in data.items()}
    if not isinstance(data, Mapping) or not data:
        raise TypeError(
            "data must be a data frame, or map names to arrays as in {'x': x, 'y': y}, but is a "
            f"{type(data).__name__}."
        )
    indexes: dict[int, pd.Index] = {}
    for name, given in data.items():
        if np.ma.is_masked(given):
            raise ValueError(f"The new {name!r} has masked values. Drop those rows.")
        own = read_rows(given, str(name)).index if np.ndim(given) else None
        if own is not None and not indexes.setdefault(len(own), own).equals(own):
            raise ValueError(f"The new {name!r} has another index than the rest. Align them first.")
    columns = {name: np.asarray(given) for name, given in data.items()}
    return columns, next(iter(indexes.values())) if len(indexes) == 1 else None


def _padded(jacobian: np.ndarray, old: int, new: int) -> np.ndarray | None:
    if jacobian.shape not in ((), (new,)):
        raise ValueError(f"log_jacobian must have one value for each of the {new:,} new rows.")
    return np.append(np.zeros(old), np.broadcast_to(jacobian, new)) if jacobian.any() else None


@dataclass(frozen=True)
class _Scorer:
    """`estimate` has each parameter as a fit reports it."""

    candidate: Candidate
    estimate: dict[str, np.ndarray]

    def blocks(self, model: object, log_jacobian: np.ndarray | None = None) -> _Blocks:
        """The model's data as they stand, and the log-likelihood of each of their blocks."""
        candidate = replace(self.candidate, model=model, log_jacobian=log_jacobian)
        likelihood = read_likelihood(candidate)
        effects = likelihood.joint.size if isinstance(likelihood, MarginalLikelihood) else 0
        parameters = [
            p for p in conditional(likelihood).layout.parameters if p.span.start >= effects
        ]
        for variable in (p.variable for p in parameters):
            known = self.estimate.get(variable.name, np.full(1, np.nan))
            if known.shape[1:] != variable.start.shape or np.isnan(known).all():
                raise _no_estimate(variable.name)
        values = self.estimate | {x.intercept: x.apply(self.estimate) for x in unwrap(candidate)[2]}
        theta = coordinates_of(parameters, values) if parameters else np.zeros((1, 0))
        if isinstance(likelihood, MarginalLikelihood):
            integrator = fine_enough(likelihood.first, theta)[0]
            theta = likelihood.joint.square(theta)
            likelihood = likelihood.with_integrator(integrator)
        return _Blocks(
            likelihood.observed, likelihood.observed.block_sums(likelihood.terms(theta)[0])
        )


def _no_estimate(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The new data need values of {name!r} that the fit has no estimate of, as for a new "
        "level. Drop those rows, or make it a random effect."
    )


def _given_the_old(whole: _Blocks, old: _Blocks | None, counts: list[int]) -> _Scores:
    """`counts` has the length of each outcome's old rows, which come first."""
    observed, sums = whole
    new = np.concatenate(
        [
            outcome.source.entries >= count * np.prod(outcome.source.shape[1:])
            for outcome, count in zip(observed.outcomes, counts, strict=True)
        ]
    )
    blocks = observed.entry_blocks
    if old is not None:
        into = np.zeros(len(old.sums), dtype=int)
        into[old.observed.entry_blocks] = blocks[~new]
        sums = sums - np.bincount(into, old.sums, len(sums))
    positions = np.unique(observed.rows[new], return_inverse=True)[1][observed.scored[new]]
    kept, firsts = np.unique(blocks[new & observed.scored], return_index=True)
    return _Scores(sums[kept], positions[firsts])


class _DataSetter:
    """Puts a test set into a PyMC model's ``pm.Data``, alone or after the old rows."""

    def __init__(
        self,
        scorer: _Scorer,
        model: BaseModel,
        columns: Mapping[str, np.ndarray],
        fitted: Likelihood,
    ) -> None:
        self.scorer, self.model, self.fitted = scorer, model, fitted
        self.variables = fitted.space.variables
        known = {x.name: x for x in model.data_vars}
        self.old: _Arrays = {x: x.get_value() for x in known.values()}
        columns = {model.name_for(name): x for name, x in columns.items()}
        self.new = {
            known[name]: _like(known[name], x) for name, x in columns.items() if name in known
        }
        graphs = [
            *model.observed_RVs,
            *model.potentials,
            *map(model.rvs_to_values.get, model.observed_RVs),
        ]
        self.nodes, used = list(apply_ancestors(graphs)), set(ancestors(graphs))
        # By observed variable, the data that it is given.
        self.outcomes = {
            rv: [x for x in ancestors([model.rvs_to_values[rv]]) if x in self.old]
            for rv in model.observed_RVs
        }
        if bare := [rv.name for rv, own in self.outcomes.items() if not own]:
            raise UnsupportedModelError(
                f"The data of {bare[0]!r} cannot be replaced. Write "
                "observed=pm.Data(name, values), and put the covariates in pm.Data too."
            )
        seen = [x for own in self.outcomes.values() for x in own] or list(self.new)
        lengths = {self.old[x].shape[:1] for x in seen}
        self.by_row = [
            x for x in self.old if x in used and x.ndim and self.old[x].shape[:1] in lengths
        ]
        lacking = [x.name for x in {*seen, *self.by_row} if x not in self.new]
        if lacking or not self.new:
            raise ValueError(
                f"data needs new values of {sorted(lacking) if self.new else list(known)}. It has "
                f"{list(columns)}, and the model's pm.Data are {list(known)}."
            )

    def scores(self, tied: bool, jacobian: np.ndarray) -> _Scores:
        unsized = self._lengthen_groups()
        self._refuse_pooled_statistics()
        if not tied:
            return self._alone(self.new, jacobian)
        if not unsized:
            return self._appended(self.new, jacobian)
        # Effects with a fixed shape have no place for a new group, which borrows an old one's.
        (index, length), *others = unsized.items()
        groups, parts = self.new[index], []
        jacobian = np.broadcast_to(jacobian, groups.shape)
        if others or groups.ndim > 1 or not self._has_one_factor(index):
            raise _give_dims(index)
        if (known := np.flatnonzero(groups < length)).size:
            found = self._appended(self._rows(known), jacobian[known])
            parts.append(found._replace(rows=known[found.rows]))
        fresh = np.unique(groups[groups >= length])
        for chosen in np.split(fresh, range(length, len(fresh), length)):
            rows = np.flatnonzero(np.isin(groups, chosen))
            places, own = np.searchsorted(chosen, groups[rows]), self._rows(rows)
            first, second = (
                self._alone(own | {index: x.astype(groups.dtype)}, jacobian[rows])
                for x in (places, (places + length // 2) % length)
            )
            if not np.isclose(first.values.sum(), second.values.sum(), rtol=1e-6, atol=1e-3):
                raise _give_dims(index)
            parts.append(first._replace(rows=rows[first.rows]))
        return _Scores(*map(np.concatenate, zip(*parts, strict=True)))

    def _refuse_pooled_statistics(self) -> None:
        """What the model computes from the covariates must not change when rows are added.

        Centring by the mean of a ``pm.Data`` would give the estimates another meaning in new data.
        """
        covariates = set(self.by_row).difference(*self.outcomes.values())
        outputs = [x for node in self.nodes for x in node.outputs]
        random = dependents(outputs, self.model.basic_RVs)
        computed = dependents(outputs, covariates) - random - covariates
        used = {x for node in self.nodes if node.outputs[0] in random for x in value_inputs(node)}
        if not (parts := list(computed & used)):
            return

        def values(*tables: _Arrays) -> list[np.ndarray]:
            for x in self.by_row:
                x.set_value(np.concatenate([table[x] for table in tables]))
            return [x[0] for x in Program({}, frozen_tensors(parts))()]

        try:
            pairs = [
                zip(parts, values(first), values(first, second), strict=True)
                for first, second in ((self.old, self.new), (self.new, self.old))
            ]
        except (AssertionError, IndexError, TypeError, ValueError, UnsupportedModelError):
            # Arrays of a fixed length are met, and named, when the model is read.
            return
        for part, alone, joined in chain(*pairs):
            same = joined[tuple(map(slice, alone.shape))]
            slack = 1e-9 * np.abs(np.nan_to_num(alone * 1.0, posinf=0, neginf=0)).max(initial=0)
            if same.shape == alone.shape and not np.allclose(alone, same, 1e-6, slack, True):
                raise UnsupportedModelError(
                    f"The model computes a statistic of all the rows of "
                    f"{min(x.name for x in sources([part]) & covariates)!r}, such as their mean, "
                    "which other data would change. Compute it with NumPy, as a constant."
                )

    def _rows(self, rows: np.ndarray) -> _Arrays:
        return self.new | {x: self.new[x][rows] for x in self.by_row}

    def _alone(self, new: _Arrays, jacobian: np.ndarray) -> _Scores:
        whole = self._blocks(new, jacobian if jacobian.any() else None)
        return _given_the_old(whole, None, [0] * len(whole.observed.outcomes))

    def _appended(self, new: _Arrays, jacobian: np.ndarray) -> _Scores:
        old = self._blocks(new | {x: self.old[x] for x in self.by_row})
        counts = [outcome.source.shape[0] for outcome in old.observed.outcomes]
        both = {x: np.concatenate([self.old[x], new[x]]) for x in self.by_row}
        whole = self._blocks(new | both, _padded(jacobian, counts[0], len(new[self.by_row[0]])))
        return _given_the_old(whole, old, counts)

    def _blocks(self, values: _Arrays, jacobian: np.ndarray | None = None) -> _Blocks:
        dims = self.model.named_vars_to_dims
        sized = values | {rv: values[own[0]] for rv, own in self.outcomes.items()}
        for variable, value in sized.items():
            for dim, length in zip(dims.get(variable.name, ()), value.shape, strict=False):
                self._resize(dim, length)
        for variable, value in values.items():
            variable.set_value(value)
        try:
            return self.scorer.blocks(self.model, jacobian)
        except (AssertionError, IndexError, TypeError, ValueError) as error:
            raise UnsupportedModelError(
                f"The new data do not fit the model ({str(error).splitlines()[0]}). Every array "
                "with a value for each row must be a pm.Data, and no variable may have the rows' "
                "number as a fixed `shape`."
            ) from error

    def _resize(self, dim: str | None, length: int) -> None:
        size = self.model.dim_lengths.get(dim)
        if isinstance(size, SharedVariable) and size.get_value() != length:
            size.set_value(np.asarray(length, dtype=size.dtype))
            self.model.coords[dim] = None

    def _lengthen_groups(self) -> dict[SharedVariable, int]:
        """Add new groups to the effects' dims. Gives each index, and its limit, that has no dim."""
        unsized = {}
        for index, indexed in self._indexes().items():
            top, needed = self.old[index].max(), self.new[index].max(initial=0) + 1
            unused = needed - top - self.new[index].size
            if indexed and (
                self.new[index].min(initial=0) < 0 <= self.old[index].min() or unused > _MOST_UNUSED
            ):
                raise ValueError(
                    f"The new {index.name!r} runs from {self.new[index].min()} to {needed - 1}, "
                    f"but is an index. Number new groups on from {top + 1}."
                )
            axes = [
                (n, dim, v)
                for v in indexed
                for dim, n in zip(v.dims, v.shape, strict=True)
                if n > top
            ]
            for length, dim, variable in axes:
                if length >= needed or length > min(n for n, *_ in axes):
                    continue
                if not variable.latent:
                    raise _no_estimate(variable.name)
                if family_of(self.model[variable.name]).distribution is pm.ZeroSumNormal:
                    raise UnsupportedModelError(
                        f"{variable.name!r} sums to zero over the old groups, so it says nothing "
                        "of a new one. Give it a pm.Normal prior."
                    )
                if dim in self.model.dim_lengths:
                    self._resize(dim, needed)
                else:
                    unsized[index] = length
        return unsized

    def _indexes(self) -> dict[SharedVariable, list[NamedVariable]]:
        """For each array by row that is used as an index, the free variables that it picks from."""
        found: dict[SharedVariable, list[NamedVariable]] = {}
        for node in self.nodes:
            if type(node.op).__name__.startswith(("AdvancedSubtensor", "Index")):
                free = {x.name for x in ancestors(node.inputs[:1]) if x in self.model.free_RVs}
                for index in set(ancestors(node.inputs[1:])).intersection(self.by_row):
                    found.setdefault(index, []).extend(v for v in self.variables if v.name in free)
        return found

    def _has_one_factor(self, index: SharedVariable) -> bool:
        """Whether no groups are tied together, by another factor or by the effects' prior."""
        blocks = self.fitted.observed.entry_blocks
        return len(np.unique(blocks)) >= len(np.unique(self.old[index]))


def _give_dims(index: SharedVariable) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The new {index.name!r} has groups for which the effects have no place. Give the effects "
        "`dims` in place of `shape`, and put any covariates of the groups in pm.Data."
    )


def _like(variable: SharedVariable, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "biuf" or values.ndim != variable.ndim:
        raise ValueError(
            f"The new {variable.name!r} must be numbers with {variable.ndim} axes, as the old are."
        )
    if np.isnan(values).any():
        raise ValueError(f"The new {variable.name!r} has missing values. Drop those rows.")
    if not np.allclose(converted := values.astype(variable.dtype), values):
        raise ValueError(
            f"The new {variable.name!r} must be whole numbers of its dtype, {variable.dtype}. "
            "For a covariate, give the model floats."
        )
    return converted
