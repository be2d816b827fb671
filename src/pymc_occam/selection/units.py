"""The units that the process reweights: the finest over which all candidates factorise."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from pymc_occam.core.columns import read_rows
from pymc_occam.core.incidence import components
from pymc_occam.core.lookup import ShapeError, read_labels
from pymc_occam.notes import ComparisonNote, FitNote, Note
from pymc_occam.selection.align import Alignment

type UnitChoice = str | ArrayLike | None

# In nats: a smaller error in an integral would not show in a table.
NOTABLE_ERROR = 0.005


@dataclass(frozen=True, eq=False)
class Units:
    """Atoms of the empirical distribution: each is `counts` identical units.

    Attributes
    ----------
    name
        ``"trial"``, ``"row"`` or ``"group"``.
    n
        The number of observations, the same for every candidate.
    labels
        For each atom, the position of its first row, or the user's label.
    of_entry
        The atom of each aligned entry. Not meaningful for trials.
    of_term
        For each candidate, the atom of each term; -1 for one that is not counted.
    """

    name: str
    n: int
    counts: np.ndarray
    labels: np.ndarray
    of_entry: np.ndarray
    of_term: dict[str, np.ndarray]
    alignment: Alignment
    notes: tuple[Note, ...] = ()

    @property
    def sample_size(self) -> int:
        """The n of BIC and AICc, which the user may have declared."""
        return self.alignment.observed.declared_n or self.n

    @property
    def weights(self) -> np.ndarray:
        """The user's frequency weight of each aligned entry."""
        return self.alignment.observed.weights[self.alignment.order]

    @property
    def copies(self) -> np.ndarray:
        """How many observations each aligned entry stands for, by weight or by pooling."""
        return self.weights if self.name == "trial" else self.counts[self.of_entry] * self.within

    @property
    def within(self) -> np.ndarray:
        """For each aligned entry, how many times it occurs in one unit of its atom."""
        return self.weights if self.name == "group" else np.ones(len(self.of_entry))

    @property
    def exist(self) -> bool:
        """False if all observations are tied into one, so that nothing can be reweighted."""
        return self.counts.sum() > 1 or self.n == 1

    @property
    def effective_number(self) -> float:
        """Kish's effective number of units: fewer than there are if some hold most of the data."""
        if self.name != "group":
            return float(self.counts.sum())
        observed = self.alignment.observed
        rows = observed.rows[self.alignment.order]
        sizes = np.bincount(
            self.of_entry, None if observed.frequencies is None else observed.frequencies[rows]
        )
        return float(sizes.sum() ** 2 / (sizes @ sizes))

    def sum_terms(self, name: str, terms: np.ndarray) -> np.ndarray:
        """Something of one unit of each atom, from the same of each of a candidate's terms."""
        atoms = self.of_term[name]
        used = atoms >= 0
        counts = self.alignment.datasets[name].counts[used]
        return np.bincount(atoms[used], terms[used] * counts, len(self.counts)) / self.counts

    def members(self, name: str) -> csr_array:
        """The matrix of `sum_terms`, (atoms, terms)."""
        atoms, counts = self.of_term[name], self.alignment.datasets[name].counts
        terms = np.flatnonzero(atoms >= 0)
        shares = counts[terms] / self.counts[atoms[terms]]
        return csr_array((shares, (atoms[terms], terms)), shape=(len(self.counts), len(counts)))

    def listed(self, mask: np.ndarray) -> str:
        return list_units(self.labels, self.name, mask)

    def scores(self, name: str, terms: np.ndarray) -> np.ndarray:
        """Each unit's log-likelihood. Trials leave out the constant of their aggregation."""
        scores = self.sum_terms(name, terms)
        if self.name == "trial":
            return scores
        observed = self.alignment.datasets[name]
        offsets = np.bincount(
            np.maximum(self.of_blocks(name), 0)[observed.term_blocks], observed.offsets, len(scores)
        )
        return scores + offsets / self.counts

    def of_blocks(self, name: str) -> np.ndarray:
        """The atom of each of a candidate's blocks; -1 for one that is not scored."""
        return _atoms_of_blocks(self.alignment, name, self.of_entry)

    def term_weights(self, name: str, weights: np.ndarray) -> np.ndarray:
        """Weights by term, (draws, terms), from the total weight of each atom, (draws, atoms)."""
        atoms = self.of_term[name]
        return weights.take(atoms, axis=1) * (
            self.alignment.datasets[name].counts / self.counts[atoms]
        )


def list_units(
    labels: np.ndarray, unit: str, mask: np.ndarray, badness: np.ndarray | None = None
) -> str:
    """The masked units for a message, worst first."""
    found = np.flatnonzero(mask)
    if badness is not None:
        found = found[np.argsort(-badness[found], kind="stable")]
    shown = ", ".join(map(str, labels[found[:5]])) + ", ..." * (len(found) > 5)
    if unit == "trial":
        return f"trials of {len(found):,} of {len(mask):,} cells (in rows {shown})"
    return f"{len(found):,} of {len(mask):,} {unit}s ({shown})"


def find_units(alignment: Alignment, unit: UnitChoice = None) -> Units:
    """Trials if all count the same ones; else the join of the candidates' blocks and `unit`."""
    datasets, entries = alignment.datasets, alignment.entries
    reference = datasets[alignment.reference]
    rows = reference.rows[entries[alignment.reference]]
    partitions = [observed.entry_blocks[entries[name]] for name, observed in datasets.items()]
    if isinstance(unit, str) and unit != "row":
        raise ValueError(f'unit must be None, "row" or an array of group labels, not {unit!r}.')
    labels = None
    if unit is not None and not isinstance(unit, str):
        codes, labels = read_unit_labels(unit, alignment, "unit")
        partitions.append(codes)
    of_entry = _join(partitions)
    firsts = np.unique(of_entry, return_index=True)[1]

    same_trials = all(s.by_trial for s in datasets.values()) and _same_trials(alignment)
    sizes = {name: observed.n for name, observed in datasets.items()}
    n, notes = min(sizes.values()), list(alignment.notes)
    if len(set(sizes.values())) > 1:
        notes.append(ComparisonNote.UNEQUAL_N(n=n))
    if unit is None and same_trials:
        return _trials(alignment, of_entry, n)

    of_term = {}
    for name, observed in datasets.items():
        atom_of_block = _atoms_of_blocks(alignment, name, of_entry)
        of_term[name] = np.where(observed.counts > 0, atom_of_block[observed.term_blocks], -1)
    causes = sorted({observed.dependence for observed in datasets.values()} - {""})
    fewest_rows = (
        min(len(np.unique(s.rows[entries[name]])) for name, s in datasets.items())
        if causes or labels is not None
        else len(firsts)
    )
    # The copies of a weighted row all have its label, which makes them a group.
    grouped = len(firsts) < fewest_rows or (labels is not None and reference.is_weighted)
    if causes and isinstance(unit, str):
        raise ValueError(
            f'unit="row" is finer than the likelihood factorises: rows are tied by {causes[0]}. '
            "Leave `unit` out."
        )
    counts, positions = np.ones(len(firsts)), rows[firsts]
    if reference.frequencies is not None and not grouped:
        counts = reference.frequencies[positions]
    if counts.sum() == 1 and n > 1:
        cause = " and ".join(causes) or "the unit that was asked for, or a shared row"
        notes.append(ComparisonNote.ONE_UNIT(cause=cause))
    elif causes:
        notes.append(ComparisonNote.GROUPED(cause=" and ".join(causes), count=len(firsts)))
    positions = positions if reference.positions is None else reference.positions[positions]
    shown = positions if labels is None else labels[partitions[-1][firsts]]
    kind = "group" if grouped else "row"
    return Units(kind, n, counts, shown, of_entry, of_term, alignment, tuple(notes))


def with_one_latent_note(notes: list[Note], units: Units, error: float) -> tuple[Note, ...]:
    """Say once what is predicted, in place of each fit's note on its integral and that on units."""
    effects: dict[Hashable, list[str]] = {}
    for note in (note for note in notes if note.code is FitNote.INTEGRATED):
        effects.setdefault(dict(note.details)["names"], []).extend(map(str, note.models))
    if not effects:
        return tuple(notes)
    listed = "; ".join(f"{names} in {' and '.join(models)}" for names, models in effects.items())
    accuracy = f", to about {error:.1g} nats" if error >= NOTABLE_ERROR else ""
    text = f"Latent variables ({listed}) are integrated out{accuracy}, and are not counted in k."
    code = ComparisonNote.NEW_GROUP if units.name == "group" else ComparisonNote.NEW_ROW
    code = code if units.exist else ComparisonNote.NEW_DATA_SET
    replaced = (FitNote.INTEGRATED, ComparisonNote.GROUPED, ComparisonNote.ONE_UNIT)
    others = (note for note in notes if note.code not in replaced)
    return (code(integrated=text, count=len(units.counts)), *others)


def _atoms_of_blocks(alignment: Alignment, name: str, of_entry: np.ndarray) -> np.ndarray:
    observed = alignment.datasets[name]
    atoms = np.full(observed.blocks.max() + 1, -1)
    atoms[observed.entry_blocks[alignment.entries[name]]] = of_entry
    return atoms


def _cells(alignment: Alignment, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The counted terms, in the aligned order of their outcomes, with their aligned keys."""
    terms, keys = np.flatnonzero(alignment.datasets[name].counts > 0), alignment.term_keys(name)
    terms = terms[np.argsort(keys[terms], kind="stable")]
    return terms, keys[terms]


def _same_trials(alignment: Alignment) -> bool:
    cells = []
    for name, observed in alignment.datasets.items():
        terms, keys = _cells(alignment, name)
        cells.append(np.stack([keys, observed.counts[terms]]))
    return all(np.array_equal(cells[0], other) for other in cells)


def _trials(alignment: Alignment, of_entry: np.ndarray, n: int) -> Units:
    of_term = {}
    for name, observed in alignment.datasets.items():
        terms, _ = _cells(alignment, name)
        of_term[name] = np.full(len(observed.counts), -1)
        of_term[name][terms] = np.arange(len(terms))
    reference = alignment.observed
    terms, _ = _cells(alignment, alignment.reference)
    rows = reference.term_rows[terms]
    return Units(
        "trial", n, reference.counts[terms], rows, of_entry, of_term, alignment, alignment.notes
    )


def _join(partitions: list[np.ndarray]) -> np.ndarray:
    """The finest partition that is no finer than any of these, numbered by first appearance."""
    joined = partitions[0]
    for other in partitions[1:]:
        if not np.array_equal(joined, other):
            after = other + joined.max() + 1
            joined = components(joined, after, after.max() + 1)[joined]
    return pd.factorize(joined)[0]


def read_unit_labels(
    unit: ArrayLike, alignment: Alignment, argument: str
) -> tuple[np.ndarray, np.ndarray]:
    """A code for each aligned entry, from labels for all rows or entries, or the scored ones."""
    datasets, refusals = alignment.datasets, []
    if alignment.by_label and read_rows(unit, argument).index is None:
        raise ValueError(
            f"The candidates hold their rows in different orders, so {argument} cannot be paired "
            "with them by position. Give it as a Series or a DataArray with the rows' labels."
        )

    def preference(name: str) -> tuple[bool, bool]:
        """A label for each copy is in the order of rows that are written out, if any are."""
        source = datasets[name].outcomes[0].source
        return source.repeated, all(labels is None for labels in source.labels)

    for name in sorted([alignment.reference, *datasets], key=preference):
        try:
            codes, labels = read_labels(unit, argument, datasets[name])
        except ShapeError as error:
            refusals.append(error)
        else:
            return codes[alignment.entries[name]], labels
    raise refusals[0]
