"""Reads an outcome with few possible values as rows of cells."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pytensor.graph import Variable
from pytensor.scalar.math import Sigmoid
from pytensor.tensor.special import Softmax

from pymc_occam.core.hashing import combine
from pymc_occam.core.observed import Outcome
from pymc_occam.core.sparse import flat_positions
from pymc_occam.families import family_of, parameters_of
from pymc_occam.families.composite import Fixed, count_range
from pymc_occam.graph.traversal import argument_of, op_of, strip_views

# Rows times values, past which the table of all log-probabilities is too large to hold.
_MOST_CELLS = 2_000_000
# Bambi moves a probability of exactly 0 or 1 by less than this.
_NUDGE = 1e-12


@dataclass(frozen=True)
class CellRows:
    """The scored rows of one outcome.

    Attributes
    ----------
    form
        What `expression` holds for a row: the logit or the probability of a success; or for each
        cell a logit, a probability or a log-probability, along the last axis.
    rows
        Mask of the scored rows, under which the expression's other axes broadcast.
    sizes, trials
        By scored row.
    observed
        By scored row: its cell, or with a further axis its count in each cell.
    """

    form: Literal["logit", "success", "softmax", "probabilities", "logs"]
    expression: Variable
    rows: np.ndarray
    sizes: np.ndarray
    trials: np.ndarray
    observed: np.ndarray

    @property
    def binary(self) -> bool:
        return self.form in ("logit", "success")


def read_cells(outcome: Outcome, dist: Variable, fixed: Fixed) -> CellRows | None:
    """None if the outcome's values are too many to list."""
    family, data = family_of(dist), outcome.observed
    shape = data.shape[: data.ndim - outcome.core_ndim]
    rows = outcome.scored_terms.reshape(*shape, -1)[..., 0]
    ones = np.ones(int(rows.sum()), dtype=int)
    if outcome.trials is None:
        trials, observed = ones, data[rows].astype(int)
    else:
        trials = outcome.trials[rows]
        observed = outcome.counts(data[None]).reshape(*shape, -1)[rows]
    if family.cells and (outcome.trials is not None or not family.one_trial):
        p = _unguarded(parameters_of(dist)[-1], fixed)
        if family.cells == "binary":
            # A success is the first cell.
            observed = observed if family.one_trial else 1 - observed
            if (logit := argument_of(p, Sigmoid)) is not None:
                return CellRows("logit", logit, rows, 2 * ones, trials, observed)
            return CellRows("success", p, rows, 2 * ones, trials, observed)
        sizes, op = ones * fixed(p.shape[-1]), op_of(p)
        if isinstance(op, Softmax) and op.axis == (p.ndim - 1,):
            return CellRows("softmax", p.owner.inputs[0], rows, sizes, trials, observed)
        return CellRows("probabilities", p, rows, sizes, trials, observed)

    if outcome.core_ndim:
        return None
    low, high = (np.broadcast_to(x, shape) for x in count_range(dist, fixed))
    if not np.max(high - low + 1) * rows.size <= _MOST_CELLS:
        return None
    steps = np.arange(int(np.max(high - low)) + 1).reshape(-1, *(1,) * len(shape))
    logs = pm.logp(dist, np.minimum(low + steps, high).astype(int), warn_rvs=False)
    sizes, observed = (high - low + 1)[rows].astype(int), observed - low[rows].astype(int)
    return CellRows("logs", logs.transpose(*range(1, logs.ndim), 0), rows, sizes, trials, observed)


def _unguarded(p: Variable, fixed: Fixed) -> Variable:
    """A probability without the switches by which Bambi nudges it off exactly 0 and 1."""
    p = strip_views(p)
    if isinstance(op_of(p), ps.Switch) and isinstance(op_of(p.owner.inputs[0]), ps.EQ):
        test, nudged, kept = p.owner.inputs
        edge, instead = fixed(test.owner.inputs[1]), fixed(nudged)
        if edge is None or instead is None or test.owner.inputs[0] is not kept:
            return p
        if np.all(np.abs(edge - instead) < _NUDGE):
            return _unguarded(kept, fixed)
    return p


def lines_of(cells: CellRows, shape: tuple[int, ...]) -> np.ndarray:
    """For each scored row, which line of an expression of this shape it uses."""
    leading = shape if cells.binary else shape[:-1]
    lines = flat_positions(leading)
    return np.broadcast_to(lines, cells.rows.shape)[cells.rows]


def line_names(cells: CellRows, names: np.ndarray) -> np.ndarray:
    """One name for each line, from a batch of names for the expression's elements."""
    label = sum(map(ord, cells.form))
    if cells.binary:
        return combine(label, names.reshape(len(names), -1))
    lines = names.reshape(len(names), -1, names.shape[-1])
    return combine(label, combine(lines, np.arange(lines.shape[-1])).sum(axis=-1))
