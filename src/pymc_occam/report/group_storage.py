"""A comparison by group as a DataTree of plain arrays and JSON."""

from typing import Any

import numpy as np
import xarray as xr

from pymc_occam.notes import in_words
from pymc_occam.report.labels import from_json, object_array, packed, to_json
from pymc_occam.report.records import GroupRecord
from pymc_occam.report.storage import as_notes, group_of, reading
from pymc_occam.selection.group_ranking import GroupPenalties, GroupRanking, GroupScores
from pymc_occam.selection.scores import WeightedScores

FORMAT, FORMAT_VERSION = "pymc-occam comparison by group", 1
_FACTS = ("by", "names", "unit", "draws", "seed")
_SCORES = ("log_score", "k", "status", "reasons")
_PENALTIES = ("value", "mcse", "method", "reason", "by_unit")


def write_tree(ranking: GroupRanking, record: GroupRecord) -> xr.DataTree:
    """The groups ``table`` and ``each`` are for other readers."""
    scores, penalties, cells = ranking.scores, ranking.penalties, ("group", "model")
    if len(set(from_json(to_json(scores.names)))) < len(scores.names):
        raise ValueError("Two models' names have the same text. Name the models with strings.")
    arrays: dict[str, Any] = {name: (cells, getattr(scores, name)) for name in _SCORES}
    arrays |= {f"penalty_{name}": (cells, getattr(penalties, name)) for name in _PENALTIES}
    arrays |= {name: (cells[:1], getattr(scores, name)) for name in ("labels", "n")}
    arrays["unit_scores"] = (("unit", "model"), scores.units.scores)
    arrays |= {
        "unit_counts": (("unit",), scores.units.counts),
        "of_unit": (("unit",), scores.of_unit),
    }
    facts = {name: getattr(scores, name) for name in _FACTS}
    attrs = {
        "facts": to_json(facts),
        "penalty": penalties.name,
        "notes": to_json([in_words(scores.notes), in_words(penalties.notes)]),
    }
    each, table = ranking.each, ranking.table
    shown = {dim: object_array(map(str, x)) for dim, x in zip(cells, each.axes, strict=True)}
    groups = {
        "/": xr.Dataset(
            attrs={
                "format": FORMAT,
                "format_version": FORMAT_VERSION,
                "versions": to_json(dict(record.versions)),
            }
        ),
        "evidence": packed(xr.Dataset(arrays)).assign_attrs(attrs),
        "each": xr.Dataset({"utility": (cells, each.to_numpy(copy=True))}, shown),
        "table": xr.Dataset(
            {name: ("model", column.to_numpy(copy=True)) for name, column in table.items()},
            {"model": object_array(map(str, table.index))},
        ),
    }
    for i, name in enumerate(scores.names):
        order = to_json(list(record.estimates[name].data_vars))
        groups[f"estimates/model_{i}"] = packed(record.estimates[name]).assign_attrs(
            variables=order
        )
    return xr.DataTree.from_dict(groups)


def read_tree(tree: xr.DataTree) -> tuple[GroupRanking, GroupRecord]:
    with reading(tree, FORMAT_VERSION):
        dataset = group_of(tree, "evidence")
        arrays: dict[str, Any] = {str(name): array.values for name, array in dataset.items()}
        of_scores, notes = map(as_notes, from_json(dataset.attrs["notes"]))
        scores = GroupScores(
            **from_json(dataset.attrs["facts"]),
            **{name: arrays[name] for name in (*_SCORES, "labels", "n", "of_unit")},
            units=WeightedScores(arrays["unit_scores"], arrays["unit_counts"]),
            notes=of_scores,
        )
        columns = {name: arrays[f"penalty_{name}"] for name in _PENALTIES}
        ranking = GroupRanking(
            scores, GroupPenalties(dataset.attrs["penalty"], **columns, notes=notes)
        )
        np.testing.assert_allclose(tree["each"]["utility"], ranking.each)
        estimates = {}
        for i, name in enumerate(scores.names):
            found = group_of(tree, f"estimates/model_{i}")
            estimates[name] = found[from_json(found.attrs["variables"])].drop_attrs()
        return ranking, GroupRecord(estimates, from_json(tree.attrs["versions"]))
