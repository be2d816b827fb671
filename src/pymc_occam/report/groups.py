"""A comparison by group: in words, as HTML, and as a DataTree."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_occam.notes import in_words
from pymc_occam.report.html import HtmlTable, render
from pymc_occam.report.labels import from_json, object_array, packed, to_json
from pymc_occam.report.records import current_versions
from pymc_occam.report.storage import as_notes, group_of, reading
from pymc_occam.report.text import bullets, number
from pymc_occam.selection.group_ranking import GroupPenalties, GroupRanking, GroupScores
from pymc_occam.selection.scores import WeightedScores

FORMAT, FORMAT_VERSION = "pymc-occam comparison by group", 1

_SETTLED = 0.95
_FORMATS = {"utility": "{:z.2f}", "wins": "{:g}", "frequency": "{:.3f}", "exceedance": "{:.3f}"}
_FACTS = ("by", "names", "unit", "draws", "seed")
_SCORES, _PENALTIES = (
    ("log_score", "k", "status", "reasons"),
    ("value", "mcse", "method", "reason", "by_unit"),
)


@dataclass(frozen=True)
class GroupRecord:
    """What is kept of a comparison by group, beside its ranking, once its models are gone."""

    estimates: Mapping[str, xr.Dataset]
    versions: Mapping[str, str] = field(default_factory=current_versions)


def heading(ranking: GroupRanking) -> str:
    return (
        f"A decision for each {ranking.scores.by} ({len(ranking.each):,}); utility in nats, higher "
        f"is better (penalty: {ranking.penalties.name})"
    )


def verdict(ranking: GroupRanking) -> str:
    table, count = ranking.table, ranking.decided.sum()
    if not count:
        return "No group has a best model: see the notes."
    name, first = table.index[0], table.iloc[0]
    if len(table) == 1:
        return f"{name} is the only candidate."
    chance = "over 99%" if first["exceedance"] > 0.99 else f"{first['exceedance']:.0%}"
    sentences = [
        f"{name} is best for {first['wins']:g} of {count:,}, and its frequency in the population "
        f"is estimated at {first['frequency']:.0%}.",
        f"The probability that it is the most frequent is {chance}.",
    ]
    if first["exceedance"] < _SETTLED:
        sentences.append("The data do not settle it.")
    if (total := table["utility"].idxmax()) != name:
        sentences.append(f"If one model must serve everyone, {total} has the highest total.")
    return " ".join(sentences)


def _rounded(ranking: GroupRanking) -> pd.DataFrame:
    table = ranking.table.rename_axis(index=None)
    return table.apply(lambda column: column.map(_FORMATS[str(column.name)].format))


def as_text(ranking: GroupRanking) -> str:
    lines = [
        heading(ranking),
        _rounded(ranking).to_string(),
        "",
        textwrap.fill(verdict(ranking), 100),
    ]
    return "\n".join([*lines, *bullets(in_words(ranking.notes))])


def summary_table(ranking: GroupRanking) -> HtmlTable:
    leads = (np.arange(len(ranking.table)) == 0) & ranking.decided.any()
    return HtmlTable.of(heading(ranking), _rounded(ranking), leads[:, None])


def each_table(ranking: GroupRanking) -> HtmlTable:
    each = ranking.each
    winning = [
        [best is not None and best == name for name in each.columns] for best in ranking.best
    ]
    return HtmlTable.of(
        "Utility in nats; each winner is in bold", each.map(number), np.array(winning)
    )


def as_view(ranking: GroupRanking) -> str:
    notes = in_words(ranking.notes)
    return render("view.html", table=summary_table(ranking), verdict=verdict(ranking), notes=notes)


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
        "notes": to_json(in_words(penalties.notes)),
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
        scores = GroupScores(
            **from_json(dataset.attrs["facts"]),
            **{name: arrays[name] for name in (*_SCORES, "labels", "n", "of_unit")},
            units=WeightedScores(arrays["unit_scores"], arrays["unit_counts"]),
        )
        columns = {name: arrays[f"penalty_{name}"] for name in _PENALTIES}
        notes = as_notes(from_json(dataset.attrs["notes"]))
        ranking = GroupRanking(
            scores, GroupPenalties(dataset.attrs["penalty"], **columns, notes=notes)
        )
        np.testing.assert_allclose(tree["each"]["utility"], ranking.each)
        estimates = {}
        for i, name in enumerate(scores.names):
            found = group_of(tree, f"estimates/model_{i}")
            estimates[name] = found[from_json(found.attrs["variables"])].drop_attrs()
        return ranking, GroupRecord(estimates, from_json(tree.attrs["versions"]))
