"""The figure of a comparison by group."""

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from scipy.special import softmax

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.report.labels import object_array
from pymc_occam.report.plots.canvas import Canvas, Options, extent, wrapped
from pymc_occam.selection.group_ranking import GroupRanking

# With more groups than this, their labels would not be legible.
_MOST_LABELLED = 50


def draw_groups(ranking: GroupRanking, options: Options) -> PlotCollection:
    """A bar for each group, shared among the models by the softmax of their utilities."""
    if not ranking.decided.any():
        raise UnsupportedModelError("No group has a best model, so there is nothing to draw.")
    table = ranking.table
    each = ranking.each.iloc[ranking.decided, ranking.each.columns.get_indexer(table.index)]
    weights = softmax(each.to_numpy(), axis=1)
    order = np.lexsort((-weights.max(axis=1), weights.argmax(axis=1)))
    each, weights, count = each.iloc[order], weights[order], len(each)
    dims, coords = ("group", "model"), map(object_array, each.axes)
    data = xr.Dataset(
        {"weight": (dims, weights), "utility": (dims, each.to_numpy())},
        dict(zip(dims, coords, strict=True)),
    )

    labels = wrapped(each.index) if count <= _MOST_LABELLED else []
    width, height = extent(labels) if labels else (0, 0)
    colors = [style["color"] for style in options.styles(len(table))]
    shares = zip(table.index, table["frequency"], colors, strict=True)
    legend = [
        (f"{name} ({share:.0%})", {"color": color, "width": 8}) for name, share, color in shares
    ]
    canvas = Canvas(data, options, (480 + width, 130 + (count * height or 420)), legend=legend)
    [panel] = canvas.panels
    ends = np.column_stack([np.zeros(count), weights.cumsum(axis=1)])
    for i, color in enumerate(colors):
        for row in range(count) if labels else ():
            panel.band(ends[row, i : i + 2], -row - 0.42, -row + 0.42, color=color, alpha=0.85)
        if not labels:
            edges = np.repeat(np.arange(count + 1), 2)[1:-1]
            panel.band(edges, *np.repeat(ends[:, i : i + 2], 2, axis=0).T, color=color, alpha=0.85)
    title, by = "Weight of each model (its frequency is in the legend)", ranking.scores.by
    if labels:
        panel.ticks("y", -np.arange(count), labels)
        panel.limits((0, 1), (0.5 - count, 0.5))
        panel.label(title=title, xlabel="Weight", ylabel=by)
    else:
        panel.limits((0, count), (0, 1))
        panel.label(title=title, xlabel=f"Each {by}, in order of the best model", ylabel="Weight")
    panel.hide_grid()
    return canvas.collection
