"""Matches the candidates' data and refuses scores that are not on one scale."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from pymc_occam.core.observed import Kind, ObservedData
from pymc_occam.core.rows import scoring_certain
from pymc_occam.errors import IncomparableError
from pymc_occam.notes import ComparisonNote, ModelNote, Note
from pymc_occam.selection.pairing import pair

_KIND_WORDS = {
    Kind.DENSITY: "a density",
    Kind.MASS: "a probability mass",
    Kind.LEFT_CENSORED: "left-censored",
    Kind.RIGHT_CENSORED: "right-censored",
    Kind.IMPLIED: "fixed by the rest of its vector",
}


@dataclass(frozen=True, eq=False)
class Alignment:
    """The same observations in every candidate.

    Attributes
    ----------
    reference
        The candidate whose order is used.
    datasets
        Each conditioned on any first values of a series that another candidate is.
    entries
        Each candidate's scored entries, in the one order.
    recodings
        For a candidate that codes its categories otherwise, the reference's number for each.
    by_label
        Whether some candidates hold their rows in different orders.
    """

    reference: str
    datasets: dict[str, ObservedData]
    entries: dict[str, np.ndarray]
    notes: tuple[Note, ...]
    recodings: dict[str, Mapping[float, float]] = field(default_factory=dict)
    by_label: bool = False

    @property
    def observed(self) -> ObservedData:
        """The reference's data."""
        return self.datasets[self.reference]

    @property
    def order(self) -> np.ndarray:
        """The reference's scored entries."""
        return self.entries[self.reference]

    def positions(self, name: str) -> np.ndarray:
        """For each of a candidate's entries, its place in the one order; -1 if it is not scored."""
        places = np.full(len(self.datasets[name].values), -1)
        places[self.entries[name]] = np.arange(len(self.entries[name]))
        return places

    def term_keys(self, name: str) -> np.ndarray:
        """A candidate's term keys, with its scored entries numbered in the one order."""
        entries, failures = np.divmod(self.datasets[name].term_keys, 2)
        return 2 * np.maximum(self.positions(name), 0)[entries] + failures


def align(datasets: Mapping[str, ObservedData]) -> Alignment:
    """Pair the candidates' entries, and keep those that all of them score."""
    # Not the first, so that the order of the candidates changes nothing.
    unread = {
        name: np.isnan(observed.values[observed.scored]).sum()
        for name, observed in datasets.items()
    }
    reference = min(
        datasets, key=lambda name: (unread[name], datasets[name].scored.sum(), str(name))
    )
    pairs = {name: pair(reference, name, datasets) for name in datasets}
    scoring, sure = np.zeros((2, len(datasets[reference].values)), dtype=int)
    for name, found in pairs.items():
        scoring[found.own] += (datasets[name].scored | datasets[name].certain)[found.other]
        sure[found.own] += datasets[name].certain[found.other]
    # A row of which only some candidates are sure is evidence for them, so all must score it.
    common = (scoring == len(datasets)) & (sure < len(datasets))
    if not common.any():
        raise IncomparableError("No observation is scored by every candidate.")

    entries = {name: found.other[common[found.own]] for name, found in pairs.items()}
    datasets = _with_one_n(
        {name: scoring_certain(x, entries[name]) for name, x in datasets.items()}
    )
    trimmed = {name: _scoring_only(name, datasets[name], entries[name]) for name in datasets}
    for name in datasets:
        _check_kinds(reference, name, trimmed, entries)
    notes = []
    if refitted := [name for name in datasets if trimmed[name] is not datasets[name]]:
        notes.append(ComparisonNote.SAME_STEPS(n=trimmed[reference].n, names=tuple(refitted)))
    if len(datasets) > 1 and any(unread.values()):
        notes.append(ComparisonNote.UNREAD_POTENTIAL())
    recodings = {name: found.recoding for name, found in pairs.items() if found.recoding}
    by_label = any(found.by_label for found in pairs.values())
    return Alignment(reference, trimmed, entries, tuple(notes), recodings, by_label)


def check_second_outcomes(notes: Mapping[str, Iterable[Note]]) -> None:
    """Refuse a model of a value alone beside one of that value and its cause."""
    codes = {name: {note.code for note in own} for name, own in notes.items()}
    joint = [name for name, own in codes.items() if ModelNote.JOINT in own]
    alone = [
        name for name, own in codes.items() if not own & {ModelNote.JOINT, ModelNote.UNCHECKED}
    ]
    if joint and alone:
        raise IncomparableError(
            f"Model {joint[0]!r} gives the probability of each value together with a second "
            f"outcome, such as a cause or a choice, but {alone[0]!r} that of the value alone. "
            "Score the second outcome in the log-probability of every candidate, or of none."
        )


def _with_one_n(datasets: dict[str, ObservedData]) -> dict[str, ObservedData]:
    """A sample size that one candidate declares holds for all."""
    declared = {name: x.declared_n for name, x in datasets.items() if x.declared_n}
    if len(set(declared.values())) > 1:
        raise IncomparableError(
            f"The candidates declare different sample sizes, {declared}, so their penalties are "
            "not comparable. Give the same `n` in every Candidate."
        )
    n = next(iter(declared.values()), None)
    return {
        name: x if x.declared_n == n else replace(x, declared_n=n) for name, x in datasets.items()
    }


def _scoring_only(name: str, observed: ObservedData, entries: np.ndarray) -> ObservedData:
    extra = observed.scored.copy()
    extra[entries] = False
    if not extra.any():
        return observed
    blocks = observed.entry_blocks
    if np.isin(blocks[extra], blocks[entries]).any():
        raise IncomparableError(
            f"Model {name!r} scores the first values of the series jointly with later ones, but "
            "another candidate takes them as given. Leave them out of this model's observed data."
        )
    return observed.conditioned_on(extra)


def _check_kinds(
    reference: str,
    name: str,
    datasets: Mapping[str, ObservedData],
    entries: Mapping[str, np.ndarray],
) -> None:
    first, second = (datasets[key].kinds[entries[key]] for key in (reference, name))
    differs = (first != second) & (first != Kind.UNKNOWN) & (second != Kind.UNKNOWN)
    # A point mass and a censored tail at that point are both its probability.
    tail = np.isin(np.maximum(first, second), [Kind.LEFT_CENSORED, Kind.RIGHT_CENSORED])
    ends = datasets[reference].at_end[entries[reference]] | datasets[name].at_end[entries[name]]
    mass = np.minimum(first, second) == Kind.MASS
    differs &= ~(tail & mass & (ends | (first == Kind.DENSITY).any()))
    if not differs.any():
        return
    at = int(np.argmax(differs))
    value = np.fmax(*(datasets[key].values[entries[key][at]] for key in (reference, name)))
    clash = (
        f"The observation {value:g} at position {at} is {_KIND_WORDS[first[at]]} in model "
        f"{reference!r} but {_KIND_WORDS[second[at]]} in {name!r}. "
    )
    if Kind.IMPLIED in (first[at], second[at]):
        raise IncomparableError(
            clash + "A density on a subspace, such as a simplex, has other units than one on the "
            "whole space. Give every candidate a distribution on that subspace; or, against a "
            "Dirichlet, use pm.CustomDist with the density of all columns but the last."
        )
    if max(first[at], second[at]) > Kind.MASS:
        raise IncomparableError(clash + "Give every candidate the same censoring.")
    raise IncomparableError(
        clash + "A density has the data's units and a mass has none, so they cannot be ranked. "
        "Give every candidate a mass at that value (a discrete, hurdle or censored distribution), "
        "or none."
    )
