"""Data, or a table of probabilities or counts, read as masses on distinct cells."""

import warnings
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace

import numpy as np

from pymc_occam.core.base_measure import MAX_LISTED_ATOMS, Atoms, BaseMeasure
from pymc_occam.core.columns import Column, common_type, read_frame, read_rows, stack
from pymc_occam.dp.data import (
    as_rows,
    check_labels,
    conformed,
    drop_missing,
    merge,
    read_variables,
    tally,
    tie_rows,
)
from pymc_occam.dp.process import ConjugateProcess
from pymc_occam.dp.tables import (
    CHOOSE_KIND,
    Cells,
    InputKind,
    check_kind,
    has_mass_name,
    is_crosstab,
    is_mapping,
    is_numeric,
    is_whole,
    long_masses,
    looks_tallied,
    read_table,
    sums_to_one,
)

# In a matrix of fewer rows than this, equal rows may well be a coincidence of small counts.
_MIN_REPETITIVE_ROWS = 10
# Mutual information takes x, y and given.
_MAX_VARIABLES = 3


def read_cells(
    x: object,
    kind: InputKind | None,
    known: Collection[Hashable] = (),
    *,
    beside_table: int | None = None,
) -> Cells:
    """Read one distribution, from data or from a table.

    `known` labels are meant as they are spelt.
    `beside_table` is the length of the table of probabilities that it is compared with, if any.
    """
    check_kind(kind)
    if kind == "table" or is_mapping(x):
        return read_table(x, kind, known)
    variables = read_variables(x, "The data", known)
    if kind is None and _evident_kind(x, variables, beside_table) == "table":
        return read_table(x, kind, known)
    rows = stack(variables)
    cells = _counted(drop_missing(rows))
    if kind is None and not rows.characters:
        check_labels(cells.points, known)
    return replace(cells, names=tuple(variable.name for variable in variables))


def read_joint_table(table: object, kind: InputKind | None, known: Collection[Hashable]) -> Cells:
    """Read a table, unless it may well be columns of observations."""
    if kind is None and not is_mapping(table) and _could_be_observations(table):
        raise ValueError(
            "This could be a table of counts or two columns of observations. Pass the columns "
            'as x and y, or kind="table" for counts.'
        )
    return read_table(table, kind, known)


def read_jointly(
    variables: Mapping[str, object], kind: InputKind | None, known: Collection[Hashable]
) -> tuple[Cells, list[int]]:
    """Read variables observed together, and give the number of columns that each takes."""
    columns = {name: stack(read_variables(x, name, known)) for name, x in variables.items()}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"Each variable needs one row for each observation, but has {lengths}.")
    indexes = [column.index for column in columns.values() if column.index is not None]
    if len(indexes) < len(columns) and not all(x.equals(indexes[0]) for x in indexes):
        raise ValueError(
            "Two variables have different indexes and the third has none, so its order is "
            "unclear. Give all three an index, or pass .to_numpy() of each to pair by position."
        )
    if indexes:
        columns = {name: column.align(indexes[0], name) for name, column in columns.items()}
    complete = ~np.any([as_rows(x.missing).any(axis=1) for x in columns.values()], axis=0)
    values = [as_rows(column.values)[complete] for column in columns.values()]
    cells, widths = _counted(np.hstack(common_type(values))), [x.shape[1] for x in values]
    distinct = np.split(cells.points, np.cumsum(widths[:-1]), axis=1)
    for (name, column), each, labels in zip(columns.items(), values, distinct, strict=True):
        if kind is None and _looks_continuous(each):
            raise ValueError(
                f"{name} looks like continuous measurements or probabilities, not categories. Bin "
                "measurements first, give probabilities as one joint table, or pass "
                'kind="data" to take each distinct value as a category.'
            )
        if kind is None and not column.characters:
            check_labels(labels, known)
    return cells, widths


def posterior(cells: Cells, prior: ConjugateProcess | None) -> Cells:
    """Give the cells whose masses are the Dirichlet parameters of the posterior."""
    if not cells.observed:
        raise ValueError(
            "Posterior draws need data or a table of counts: probabilities do not tell how "
            "many observations lie behind them."
        )
    if prior is None or prior.base is None or prior.concentration == 0:
        return cells
    values, probabilities = listed(prior.base)
    seen = conformed(cells.points, prior.base), cells.masses
    points, masses = merge([seen, (values, prior.concentration * probabilities)])
    return replace(cells, points=points, masses=masses)


def aligned(p: Cells, q: Cells) -> tuple[np.ndarray, np.ndarray]:
    """Give the masses of two distributions over the cells of either."""
    if len(set(p.names)) == len(q.names) > 1 and set(p.names) == set(q.names):
        order = [q.names.index(name) for name in p.names]
        layout = q.layout and tuple(q.layout[axis] for axis in order)
        q = replace(q, points=q.points[:, order], layout=layout)
    if p.layout and q.layout and p.layout != q.layout:
        raise ValueError(f"The two tables differ in shape: {p.layout} and {q.layout}.")
    rows = [as_rows(cells.points) for cells in (p, q)]
    if rows[0].shape[1] != rows[1].shape[1]:
        raise ValueError("p and q are distributions of different numbers of variables.")
    for layout, points in (p.layout, rows[1]), (q.layout, rows[0]):
        if layout and not _are_positions(points, layout):
            raise ValueError(
                f"A table without labels is indexed from 0 and has shape {layout}, but the other "
                "distribution has other outcomes. Give the table as a mapping from each outcome "
                "to its probability."
            )
    codes, first = tie_rows(np.concatenate(common_type(rows)))
    of_p, of_q = np.split(codes, [len(p.masses)])
    return np.bincount(of_p, p.masses, len(first)), np.bincount(of_q, q.masses, len(first))


def length_if_table(x: object) -> int | None:
    """Give the length of `x` if it can only be a table."""
    if isinstance(x, Mapping) and is_mapping(x):
        return len(x)
    rows = read_rows(x, "The data")
    return len(rows) if _are_fractions(rows) else None


def _are_fractions(rows: Column) -> bool:
    """Whether the entries are probabilities, and not a certainty."""
    floats = is_numeric(rows) and rows.values.dtype.kind == "f" and not rows.missing.any()
    return floats and sums_to_one(rows.values) and not is_whole(rows.values)


def _evident_kind(x: object, variables: list[Column], beside_table: int | None) -> InputKind:
    """Tell data from a table, and ask where it could be either."""
    rows = stack(variables)
    at = long_masses(variables)
    if _are_fractions(rows) or (at is not None and _are_fractions(variables[at])):
        return "table"
    numeric = is_numeric(rows) and rows.values.dtype != bool
    present = rows.values[~rows.missing] if numeric else np.zeros(0)
    if sums_to_one(present) and not is_whole(present):
        raise ValueError("A table must hold probabilities or counts: none negative or missing.")
    if 1 < present.size == rows.values.size and sums_to_one(present):
        doubt = "The values are one 1 among zeros, which could be a certainty or a rare event."
        if present.dtype.kind != "f" and beside_table != len(rows):
            raise ValueError(f"{doubt} {CHOOSE_KIND}")
        warnings.warn(f"{doubt} They are read as probabilities. {CHOOSE_KIND}", stacklevel=4)
        return "table"
    if not is_whole(present):
        raise ValueError(
            f"The values are not whole numbers, and sum to {present.sum():.7g}, not 1. Bin "
            f"continuous measurements first, and divide weights by their sum. {CHOOSE_KIND}"
        )
    matrix = numeric and as_rows(rows.values).shape[1] > 1 and (present >= 0).all()
    if matrix or looks_tallied(x, variables):
        raise ValueError(f"These numbers could be observations or counts. {CHOOSE_KIND}")
    return "data"


def _could_be_observations(table: object) -> bool:
    """Whether what was given as a joint table may have a row for each observation."""
    columns = read_frame(table)
    if columns and len(columns) > 2 and (at := long_masses(columns)) is not None:
        evident = has_mass_name(columns[at]) or _are_fractions(columns[at])
        return not (evident and looks_tallied(table, columns))
    matrix = stack(columns) if columns else read_rows(table, "x")
    if matrix.raw.ndim != 2 or _are_fractions(matrix):
        return False
    values, index = matrix.values, matrix.index
    if values.dtype == object:
        return True
    if is_crosstab(table):
        return False
    rows = values if len(values) >= values.shape[1] else values.T
    distinct = len(tie_rows(rows)[1])
    if columns and all(isinstance(column.name, str) for column in columns):
        numbered = index is None or index.dtype.kind in "iumM" or not index.is_unique
        if numbered or (len(values) > len(columns) and distinct < len(values)):
            return True
    # Two or three variables whose rows recur: often, or at all if they hold only small codes.
    if len(rows) <= _MAX_VARIABLES or rows.shape[1] > _MAX_VARIABLES:
        return False
    often = len(rows) >= _MIN_REPETITIVE_ROWS and 2 * distinct <= len(rows)
    return often or bool(1 < distinct < len(rows) and rows.max() < len(rows))


def _looks_continuous(values: np.ndarray) -> bool:
    if values.dtype.kind != "f" or is_whole(values):
        return False
    return sums_to_one(values) or 2 * len(tally(values)[0]) > len(values)


def _counted(points: np.ndarray) -> Cells:
    if points.size == 0:
        raise ValueError("There is no observation that is not missing.")
    return Cells(*tally(points), observed=True)


def listed(base: BaseMeasure) -> Atoms:
    """List the atoms of a base, leaving out tails too thin to change a sum."""
    if atoms := base.likely_atoms(MAX_LISTED_ATOMS):
        return atoms
    raise ValueError(
        f"Information is measured over categories, but those of the base {base!r} cannot be "
        "listed. Give as base a mapping from each category, or tuple of them, to its probability."
    )


def _are_positions(points: np.ndarray, layout: tuple[int, ...]) -> bool:
    if points.dtype == object:
        return False
    return is_whole(points) and bool(((points >= 0) & (points < layout)).all())
