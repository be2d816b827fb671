"""A comparison by group, in words and as HTML."""

import textwrap

import numpy as np
import pandas as pd

from pymc_occam.notes import in_words
from pymc_occam.report.html import HtmlTable, render
from pymc_occam.report.text import bullets, how_sure, number
from pymc_occam.selection.group_ranking import GroupRanking

_FORMATS = {"utility": "{:z.2f}", "wins": "{:g}", "frequency": "{:.3f}", "exceedance": "{:.3f}"}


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
    sentences = [
        f"{name} is best for {first['wins']:g} of {count:,}, and its frequency in the population "
        f"is estimated at {first['frequency']:.0%}.",
        how_sure("is the most frequent", first["exceedance"]),
    ]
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
