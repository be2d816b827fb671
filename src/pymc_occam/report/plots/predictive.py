"""A panel for each model against the data, in the display that suits the outcome.

They are drawn from a comparison's curves, so a saved one has them too. ArviZ's own plots of these
kinds need replicates, which it does not keep.
"""

from collections.abc import Sequence
from enum import StrEnum

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from scipy.special import betaincinv

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.report.labels import object_array
from pymc_occam.report.plots.canvas import (
    GUIDE,
    Canvas,
    Options,
    Panel,
    interval_probability,
    padded,
    wrapped,
)
from pymc_occam.report.plots.curves import as_steps
from pymc_occam.selection.distribution import Distribution

# A rootogram has at most so many bars, and ends where this share of the data is left.
_MOST_BARS, _TAIL = 30, 0.01
_COLUMNS = 3


class Display(StrEnum):
    ROOTOGRAM = "Rootogram"
    SURVIVAL = "Survival curves"
    CALIBRATION = "Calibration"
    MISFIT = "Misfit"

    @classmethod
    def of(cls, variable: Distribution) -> "Display":
        if variable.counted:
            return cls.ROOTOGRAM
        if any(len(bins) > 1 for bins in variable.calibration.values()):
            return cls.CALIBRATION
        return cls.SURVIVAL if variable.follow_up else cls.MISFIT


def draw_predictive(
    variable: Distribution, names: Sequence[str], options: Options, ci_prob: float | None = None
) -> PlotCollection:
    if not (names := [name for name in names if name in variable.curves]):
        raise UnsupportedModelError(
            f"No model has a curve for {variable.name!r}. A trace needs posterior predictive draws."
        )
    curves = np.array([variable.curves[name] for name in names])
    probability, xlabel = interval_probability(ci_prob), variable.name
    match Display.of(variable):
        case Display.ROOTOGRAM:
            data = _frequencies(variable, curves)
            draw, ylabel = _hanging_bars, "Square root of frequency"
        case Display.SURVIVAL:
            data = _survival(variable, curves, variable.band(probability))
            draw, ylabel = _curve_in_band, "Survival"
        case Display.CALIBRATION:
            data = _calibration([variable.calibration[name] for name in names], probability)
            draw, xlabel, ylabel = _dots_on_diagonal, "Fitted probability", "Observed share"
        case Display.MISFIT:
            data = _misfit(variable, curves, variable.band(probability))
            draw, ylabel = _curve_in_band, "Model's F less the data's"
    data, columns = data.assign_coords(model=object_array(names)), min(len(names), _COLUMNS)
    size = (140 + 290 * columns, 60 + 240 * -(-len(names) // columns))
    canvas, limits = Canvas(data, options, size, len(names), columns), _limits(data)
    for i, (panel, style) in enumerate(zip(canvas.panels, options.styles(len(names)), strict=True)):
        draw(panel, data.isel(model=i), style["color"])
        panel.limits(*limits)
        panel.label(title=wrapped([names[i]])[0], xlabel=wrapped([xlabel])[0])
        if not i % columns:
            panel.label(ylabel=ylabel)
    return canvas.collection


def _limits(data: xr.Dataset) -> list[tuple[float, float]]:
    """Of the two axes, which all panels share."""
    if "width" in data:
        x = [data["x"] - data["width"] / 2, data["x"] + data["width"] / 2]
        y = [data["fitted"] ** 0.5 - data["observed"] ** 0.5, data["fitted"] ** 0.5]
    else:
        y = [data["fitted"], data["lower"], data["upper"]]
        x = [data["x"]] if "x" in data else y
    return [padded(np.concatenate(parts, axis=None), 0.05) for parts in (x, y)]


def _calibration(tables: Sequence[np.ndarray], probability: float) -> xr.Dataset:
    """By model and bin, with Jeffreys' interval of each observed share."""
    bins = np.full((len(tables), max(map(len, tables)), 3), np.nan)
    for own, table in zip(bins, tables, strict=True):
        own[: len(table)] = table
    fitted, successes, trials = np.moveaxis(bins, -1, 0)
    lower, upper = (
        betaincinv(successes + 0.5, trials - successes + 0.5, (1 + side * probability) / 2)
        for side in (-1, 1)
    )
    columns = {"fitted": fitted, "observed": successes / trials, "lower": lower, "upper": upper}
    return xr.Dataset({key: (("model", "point"), values) for key, values in columns.items()})


def _frequencies(variable: Distribution, curves: np.ndarray) -> xr.Dataset:
    """The number of observations at each value, averaged within bars that hold several."""
    x = variable.x
    last = max(min(int(np.searchsorted(variable.mean, 1 - _TAIL)) + 1, len(x) - 1), 1)
    step = np.ceil((x[last] - x[0]) / _MOST_BARS)
    edges = np.unique(np.searchsorted(x, np.arange(x[0], x[last] + 1, step)))
    widths = np.diff(x[edges])
    observed, fitted = (
        variable.counted * np.maximum(np.diff(cdf[..., edges]), 0) / widths
        for cdf in (variable.mean, curves)
    )
    columns = {"x": x[edges[1:]] - (widths - 1) / 2, "width": widths, "observed": observed}
    return _dataset(columns, fitted)


def _survival(
    variable: Distribution, curves: np.ndarray, band: tuple[np.ndarray, np.ndarray]
) -> xr.Dataset:
    kept = (variable.x >= 0) & (variable.x < variable.follow_up)
    columns = {"observed": variable.mean, "lower": band[1], "upper": band[0]}
    survival = {key: 1 - cdf[kept] for key, cdf in columns.items()}
    return _dataset(survival | {"x": variable.x[kept]}, 1 - curves[:, kept])


def _misfit(
    variable: Distribution, curves: np.ndarray, band: tuple[np.ndarray, np.ndarray]
) -> xr.Dataset:
    columns = {"observed": variable.mean, "lower": band[0], "upper": band[1]}
    differences = {key: cdf - variable.mean for key, cdf in columns.items()}
    return _dataset(differences | {"x": variable.x}, curves - variable.mean)


def _dataset(columns: dict[str, np.ndarray], fitted: np.ndarray) -> xr.Dataset:
    by_point = {key: ("point", values) for key, values in columns.items()}
    return xr.Dataset({**by_point, "fitted": (("model", "point"), fitted)})


def _hanging_bars(panel: Panel, data: xr.Dataset, color: str) -> None:
    x, half, top = data["x"].values, 0.42 * data["width"].values, np.sqrt(data["fitted"].values)
    for at, reach, upper, length in zip(
        x, half, top, np.sqrt(data["observed"].values), strict=True
    ):
        panel.band([at - reach, at + reach], upper - length, upper, color="B3", alpha=0.6)
    panel.line([x[0] - half[0], x[-1] + half[-1]], [0, 0], **GUIDE | {"color": "B1"})
    panel.line(x, top, color=color, width=1.8)
    panel.dots(x, top, 4, color=color)


def _curve_in_band(panel: Panel, data: xr.Dataset, color: str) -> None:
    x, lower, upper, observed = (data[key].values for key in ("x", "lower", "upper", "observed"))
    if not np.isnan(lower).all():
        panel.band(*as_steps(x, lower, upper), color="B3", alpha=0.35)
    panel.line(*as_steps(x, observed), color="B1", width=1)
    panel.line(x, data["fitted"].values, color=color, width=1.8)


def _dots_on_diagonal(panel: Panel, data: xr.Dataset, color: str) -> None:
    data = data.dropna("point")
    panel.line([0, 1], [0, 1], **GUIDE)
    for at, lower, upper in zip(data["fitted"], data["lower"], data["upper"], strict=True):
        panel.line([at, at], [lower, upper], color=color, width=1.2)
    panel.dots(data["fitted"], data["observed"], 5, color=color)
