"""Which units each fold of a cross-validation holds out."""

from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, eye_array, vstack

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.runtime import Seed, substream
from pymc_occam.selection.units import Units, read_unit_labels


class Folds(NamedTuple):
    """`held` has, by fold and atom, the number of the atom's units that the fold leaves out."""

    held: csr_array
    one_at_a_time: bool


def read_folds(folds: int | ArrayLike | None, units: Units, seed: Seed) -> Folds:
    count, total = len(units.counts), round(units.counts.sum())
    if total < 2:
        raise UnsupportedModelError(
            "All observations are tied into one unit, so none can be held out. For a series use "
            'penalty="snml"; for crossed effects or a process, penalty="loo" leaves out rows.'
        )
    if folds is None:
        return Folds(eye_array(count, format="csr"), True)
    if isinstance(folds, Integral) and not isinstance(folds, bool):
        if not 2 <= (number := int(folds)) <= total:
            raise ValueError(
                f"folds must be from 2 to {total:,}, the number of {units.name}s, not {folds}."
            )
        return Folds(_dealt(units.counts.astype(int), number, substream(seed, 0, 0)), False)
    if np.isscalar(folds):
        raise TypeError(f"folds must be a whole number or a label for each row, not {folds!r}.")
    return Folds(_labelled(folds, units), False)


def _dealt(counts: np.ndarray, number: int, rng: np.random.Generator) -> csr_array:
    """The units in random order, cut into folds whose sizes differ by at most one."""
    total, left, rows = counts.sum(), counts, []
    for fold in range(number):
        size = total // number + (fold < total % number)
        drawn = rng.multivariate_hypergeometric(left, size)
        rows.append(csr_array(drawn[None].astype(float)))
        left = left - drawn
    return csr_array(vstack(rows))


def _labelled(labels: ArrayLike, units: Units) -> csr_array:
    alignment = units.alignment
    codes, names = read_unit_labels(labels, alignment, "folds")
    atoms = units.of_entry
    if units.name == "trial":
        terms = np.flatnonzero((atoms := units.of_term[alignment.reference]) >= 0)
        codes, atoms = codes[alignment.term_keys(alignment.reference)[terms] // 2], atoms[terms]
    of_atom = np.zeros(len(units.counts), dtype=int)
    of_atom[atoms] = codes
    if (split := of_atom[atoms] != codes).any():
        raise ValueError(
            f"folds gives rows of one {units.name} both {names[codes[split][0]]!r} and "
            f"{names[of_atom[atoms[split][0]]]!r}. A {units.name} is held out whole, so give "
            "all its rows one label."
        )
    if len(np.unique(of_atom)) < 2:
        raise ValueError("folds has a single label, so nothing is left to fit.")
    rows = np.unique(of_atom, return_inverse=True)[1]
    return csr_array((units.counts, (rows, np.arange(len(rows)))))
