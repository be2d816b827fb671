"""Figures. Each is an arviz-plots `PlotCollection`, whose ``data`` are the numbers drawn."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from arviz_plots import PlotCollection

from pymc_occam.api.comparison import Comparison, expect
from pymc_occam.api.group_comparison import GroupComparison
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.report.criteria_table import Criteria
from pymc_occam.report.plots.canvas import Options
from pymc_occam.report.plots.curves import draw_distributions, draw_sensitivity
from pymc_occam.report.plots.grids import draw_ranks, draw_recovery
from pymc_occam.report.plots.groups import draw_groups
from pymc_occam.report.plots.predictive import draw_predictive
from pymc_occam.report.plots.ranking import draw_comparison, draw_influence, draw_tradeoff
from pymc_occam.selection.distribution import Distribution
from pymc_occam.selection.recovery import Recovery
from pymc_occam.selection.sensitivity import Sensitivity


def plot_compare(
    result: Comparison | GroupComparison,
    *,
    relative: bool = True,
    ci_prob: float | None = None,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Plot each model's utility with its posterior intervals, and its chance of being best.

    Parameters
    ----------
    result : Comparison
        The result of `compare_each` is drawn as by `plot_each`.
    relative : bool, default True
        Show the paired differences from the best model, which are what the choice rests on.
        Otherwise show the utilities, whose intervals overlap far more.
    ci_prob : float, optional
        The mass of the thin, equal-tailed interval; by default ``rcParams["stats.ci_prob"]``.
        The thick one holds a half.
    backend : {"matplotlib", "bokeh", "plotly"}, optional
        By default ``rcParams["plot.backend"]``.
    figure_kwargs : mapping, optional
        As in arviz-plots, such as ``{"figsize": (8, 3)}``.

    Returns
    -------
    arviz_plots.PlotCollection
    """
    if isinstance(result, GroupComparison):
        return plot_each(result, backend=backend, figure_kwargs=figure_kwargs)
    ranking = expect(result, Comparison, "compare").ranking
    return draw_comparison(ranking, Options(backend, figure_kwargs), ci_prob, bool(relative))


def plot_each(
    result: GroupComparison,
    *,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Plot people by models: a bar for each group, shared among the models by their weights.

    A weight is the softmax of the group's utilities. The groups are in order of their best model.

    Parameters
    ----------
    result : GroupComparison
    backend, figure_kwargs
        As in `plot_compare`.

    Returns
    -------
    arviz_plots.PlotCollection
    """
    ranking = expect(result, GroupComparison, "compare_each").ranking
    return draw_groups(ranking, Options(backend, figure_kwargs))


def plot_tradeoff(
    result: Comparison,
    *,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Plot each model's log score against its penalty, with the line of the best utility.

    Parameters
    ----------
    result : Comparison
    backend, figure_kwargs
        As in `plot_compare`.

    Returns
    -------
    arviz_plots.PlotCollection
    """
    ranking = expect(result, Comparison, "compare").ranking
    return draw_tradeoff(ranking, Options(backend, figure_kwargs))


def plot_distribution(
    result: Comparison,
    *,
    var_names: str | Sequence[str] | None = None,
    difference: bool = False,
    ci_prob: float | None = None,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Plot the posterior band of F, with each fitted model's distribution function over it.

    With covariates, a model's curve is its average over the observed rows. For posterior draws
    it comes from the trace's ``posterior_predictive`` group.

    Parameters
    ----------
    result : Comparison
    var_names : str or sequence of str, optional
        The observed variables to show, a panel each. By default, all.
    difference : bool, default False
        Subtract the posterior mean of F, which makes small misfits visible.
    ci_prob : float, optional
        The mass of the band at each point; by default ``rcParams["stats.ci_prob"]``.
    backend, figure_kwargs
        As in `plot_compare`.

    Returns
    -------
    arviz_plots.PlotCollection
    """
    panels, names = _variables(result, var_names), list(result.table.index)
    options = Options(backend, figure_kwargs)
    return draw_distributions(panels, names, options, ci_prob, bool(difference))


def plot_predictive(
    result: Comparison,
    *,
    var_name: str | None = None,
    ci_prob: float | None = None,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Plot each model against the data in a panel of its own, in the form that suits the outcome.

    Counts get a hanging rootogram, censored times survival curves, and successes whose fitted
    probabilities vary a calibration plot. Any other outcome gets the difference of the model's
    distribution function from that of the data.

    Parameters
    ----------
    result : Comparison
    var_name : str, optional
        The observed variable to show. By default, the first.
    ci_prob, backend, figure_kwargs
        As in `plot_distribution`.

    Returns
    -------
    arviz_plots.PlotCollection
    """
    variable, names = _variables(result, var_name)[0], list(result.table.index)
    return draw_predictive(variable, names, Options(backend, figure_kwargs), ci_prob)


def _variables(result: Comparison, var_names: str | Sequence[str] | None) -> list[Distribution]:
    found = expect(result, Comparison, "compare").distributions
    if not found.panels:
        raise UnsupportedModelError(f"F cannot be drawn. {' '.join(found.notes)}")
    known = {panel.name: panel for panel in found.panels}
    wanted = [var_names] if isinstance(var_names, str) else list(var_names or known)
    if not set(wanted) <= set(known):
        raise ValueError(f"var_names is {wanted}, but the variables are {list(known)}.")
    return [known[name] for name in wanted]


def plot_ranks(
    table: pd.DataFrame | Comparison,
    *,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Plot each model's rank under each criterion, counting from 1.

    Parameters
    ----------
    table : DataFrame or Comparison
        The table from `criteria`, or a part of it. For a `Comparison`, its own penalty is shown
        beside those that cost nothing more: AIC and BIC, or LOO and WAIC.
    backend, figure_kwargs
        As in `plot_compare`.

    Returns
    -------
    arviz_plots.PlotCollection
    """
    if isinstance(table, Comparison):
        others: tuple[str, ...] = (
            ("loo", "waic") if table.ranking.scores.posterior else ("aic", "bic")
        )
        others = others if table.ranking.scores.posterior or table.fits else ()
        rankings = [table.ranking, *(table.with_penalty(name).ranking for name in others)]
        columns = {
            ranking.penalties.name: ranking.table["utility"].to_dict() for ranking in rankings
        }
        index = table.table.index
        table = pd.DataFrame(
            {key: [x[name] for name in index] for key, x in columns.items()}, index
        )
    return draw_ranks(Criteria.viewing(table), Options(backend, figure_kwargs))


def plot_influence(
    result: Comparison,
    models: Sequence[str] | None = None,
    *,
    top: int = 5,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Plot what each row, or group, adds to the difference between two models' scores.

    A fitted model's penalty and a prior's base measure belong to no row, and are left out.

    Parameters
    ----------
    result : Comparison
    models : pair of str, optional
        By default, the best two. Points above zero favour the first.
    top : int, default 5
        How many of the largest contributions to label, by row position or group label.
    backend, figure_kwargs
        As in `plot_compare`.

    Returns
    -------
    arviz_plots.PlotCollection
    """
    ranking = expect(result, Comparison, "compare").ranking
    return draw_influence(ranking, Options(backend, figure_kwargs), models, top)


def plot_sensitivity(
    result: Sensitivity,
    *,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Plot each model's gap to the best, and its chance of being best, against the concentration.

    Parameters
    ----------
    result : Sensitivity
    backend, figure_kwargs
        As in `plot_compare`.

    Returns
    -------
    arviz_plots.PlotCollection
    """
    options = Options(backend, figure_kwargs)
    return draw_sensitivity(expect(result, Sensitivity, "sensitivity"), options)


def plot_recovery(
    result: Recovery,
    *,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Plot how often each model is chosen on data from each, a table for each penalty.

    Parameters
    ----------
    result : Recovery
    backend, figure_kwargs
        As in `plot_compare`.

    Returns
    -------
    arviz_plots.PlotCollection
    """
    return draw_recovery(expect(result, Recovery, "recovery"), Options(backend, figure_kwargs))
