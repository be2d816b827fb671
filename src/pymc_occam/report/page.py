"""One self-contained page: no script, and nothing fetched."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from arviz_plots import PlotCollection

from pymc_occam.notes import in_words
from pymc_occam.report import groups, text
from pymc_occam.report.criteria_table import Criteria
from pymc_occam.report.html import HtmlTable, ranking_table, render
from pymc_occam.report.plots.canvas import Options
from pymc_occam.report.plots.curves import draw_distributions, draw_sensitivity
from pymc_occam.report.plots.grids import draw_ranks, draw_recovery
from pymc_occam.report.plots.groups import draw_groups
from pymc_occam.report.plots.predictive import Display, draw_predictive
from pymc_occam.report.plots.ranking import draw_comparison, draw_influence, draw_tradeoff
from pymc_occam.report.records import FitRecord, GroupRecord, Record
from pymc_occam.selection.distribution import Distribution
from pymc_occam.selection.group_ranking import GroupRanking
from pymc_occam.selection.ranking import Ranking
from pymc_occam.selection.recovery import Recovery
from pymc_occam.selection.sensitivity import Sensitivity

_MOST_ESTIMATES = 40
# The most curves in one panel; and the most variables, and models, that get panels of their own.
_MOST_OVERLAID, _MOST_APART, _MOST_PANELS = 3, 3, 9
_CAPTIONS = {
    Display.ROOTOGRAM: (
        "Bars of the observed frequencies hang from each model's. One that ends below zero is a "
        "count that the model makes too rare, and one that ends above, too common."
    ),
    Display.SURVIVAL: (
        "The steps and their band are the Kaplan-Meier estimate. A curve that leaves the band "
        "shows where that model misses."
    ),
    Display.CALIBRATION: (
        "Trials are binned by their fitted probability. An interval that misses the diagonal shows "
        "where that model's probabilities are wrong."
    ),
    Display.MISFIT: (
        "Each model's distribution function less that of the data. A curve that leaves the band "
        "shows where that model misses."
    ),
}


@dataclass(frozen=True)
class Figure:
    title: str
    caption: str
    svg: str


@dataclass(frozen=True)
class Section:
    title: str
    summary: str = ""
    tables: Sequence[HtmlTable] = ()
    figures: Sequence[Figure] = ()
    notes: Sequence[str] = ()


def as_page(
    record: Record,
    title: str,
    criteria: Criteria | None,
    sensitivity: Sensitivity | None,
    recovery: Recovery | None,
) -> str:
    ranking, scores = record.ranking, record.ranking.scores
    sections = [] if criteria is None else [_criteria(criteria, ranking)]
    sections.append(_figures(record))
    if sensitivity is not None:
        sections.append(_sensitivity(sensitivity))
    if recovery is not None:
        sections.append(_recovery(recovery))
    fitted = [name for name in ranking.table.index if name in record.fits]
    return render(
        "page.html",
        title=title,
        verdict=text.verdict(ranking),
        ranking=ranking_table(ranking),
        notes=in_words(ranking.notes),
        sections=sections,
        estimates=[(name, _estimates(record.fits[name])) for name in fitted],
        facts={
            "penalty": ranking.penalties.name,
            "prior": record.prior,
            "observations": f"{scores.n:,}",
            "unit": f"{scores.unit} ({scores.units.counts.sum():,.0f} of them)",
            "draws": len(scores.draws),
            "random_seed": scores.seed,
            **record.versions,
        },
    )


def groups_page(ranking: GroupRanking, record: GroupRecord, title: str) -> str:
    scores, figures = ranking.scores, []
    if ranking.decided.any():
        caption = "Each group's bar is shared among the models by the softmax of their utilities."
        figures.append(_figure("Groups by models", caption, partial(draw_groups, ranking)))
    return render(
        "groups.html",
        title=title,
        verdict=groups.verdict(ranking),
        ranking=groups.summary_table(ranking),
        notes=in_words(ranking.notes),
        sections=[
            Section("Figures", figures=figures),
            Section("Each group", "", [groups.each_table(ranking)]),
        ],
        estimates=[],
        facts={
            "penalty": ranking.penalties.name,
            "groups": f"{len(scores.labels):,}, by {scores.by}",
            "observations": f"{scores.n.sum():,}",
            **record.versions,
        },
    )


def written(page: str, path: str | os.PathLike[str] | None) -> str | None:
    """The page itself, unless there is a `path` to write it to."""
    if path is None:
        return page
    Path(path).expanduser().write_text(page, encoding="utf-8")
    return None


def _figures(record: Record) -> Section:
    ranking, figures = record.ranking, []
    finite = np.isfinite(ranking.table["utility"]).sum()
    if finite:
        caption = "Each model's gap to the best, with its posterior intervals."
        figures.append(_figure("The comparison", caption, partial(draw_comparison, ranking)))
    if np.isfinite(ranking.table["log_score"]).any():
        caption = "A model gains by fit and pays by complexity. None lies above the dashed line."
        figures.append(_figure("Fit against penalty", caption, partial(draw_tradeoff, ranking)))
    figures += _against_the_data(record.distributions.panels, list(ranking.table.index))
    if finite > 1 and len(ranking.scores.units.counts) > 1:
        caption = "If a few points stand far from the rest, the gap rests on them."
        figures.append(_figure("What drives the gap", caption, partial(draw_influence, ranking)))
    return Section("Figures", figures=figures, notes=record.distributions.notes)


def _against_the_data(variables: Sequence[Distribution], names: list[str]) -> Iterator[Figure]:
    """A panel for each of the best models, unless a few curves can share one."""
    drawn = [x for x in variables if x.curves]
    crowded = len(names) > _MOST_OVERLAID
    apart = [x for x in drawn if crowded or Display.of(x) != Display.MISFIT][:_MOST_APART]
    for variable in apart:
        display = Display.of(variable)
        draw = partial(draw_predictive, variable, names[:_MOST_PANELS])
        yield _figure(f"{display} of {variable.name}", _CAPTIONS[display], draw)
    if rest := [x for x in variables if not any(x is y for y in apart)]:
        caption = (
            "The band is what the data say of the true distribution function, point by point. A "
            "curve that leaves it shows where that model misses."
        )
        yield _figure("The data and the models", caption, partial(draw_distributions, rest, names))


def _criteria(given: Criteria, ranking: Ranking) -> Section:
    utility = ranking.table["utility"].to_dict()
    if set(given.index) != set(utility):
        raise ValueError(
            f"criteria has the models {list(given.index)}, but the comparison has {list(utility)}."
        )
    table = Criteria.viewing(given.utilities().iloc[[list(given.index).index(x) for x in utility]])
    table.attrs = given.attrs | {"scale": "utility"}
    ours = np.array(list(utility.values()))
    if not any(np.allclose(x, ours, rtol=0, atol=1e-5, equal_nan=True) for x in table.to_numpy().T):
        table.insert(0, "this ranking", ours)
    caption = "The rank of each model, and its gap to that criterion's best, in nats."
    return Section(
        "Every criterion",
        table.verdict(),
        [table.html_table(), table.deviance().html_table()],
        [_figure("Ranks", caption, partial(draw_ranks, table))],
        [note for note in table.notes if note not in in_words(ranking.notes)],
    )


def _sensitivity(result: Sensitivity) -> Section:
    switches = [
        f"The winner changes from {before} to {after} at a concentration of {at:.4g}."
        for at, before, after in result.switches.itertuples(index=False)
    ]
    caption = "The concentration is the number of observations that the prior is worth."
    figure = _figure("Sensitivity", caption, partial(draw_sensitivity, result))
    return Section("The weight of the prior", " ".join(switches), [], [figure], result.notes)


def _recovery(result: Recovery) -> Section:
    caption = "Data are simulated from each fitted model. A good penalty fills the diagonal."
    figure = _figure("Recovery", caption, partial(draw_recovery, result))
    return Section("Whether the models can be told apart", "", [], [figure], result.notes)


def _estimates(fit: FitRecord) -> HtmlTable:
    summary = fit.summary()
    cut = len(summary) > _MOST_ESTIMATES
    caption = f"The first {_MOST_ESTIMATES} of {len(summary):,}" if cut else ""
    return HtmlTable.of(caption, summary.head(_MOST_ESTIMATES).map("{:.4g}".format))


def _figure(title: str, caption: str, draw: Callable[[Options], PlotCollection]) -> Figure:
    """Drawn apart from the user's style and figures. The browser sets the text, in any script."""
    settings = {"svg.fonttype": "none", "svg.hashsalt": title}
    with plt.style.context(["default", settings]), plt.ioff(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = draw(Options("matplotlib")).get_viz("figure")
        plt.close(figure)
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return Figure(title, caption, base64.b64encode(image.getvalue()).decode())
