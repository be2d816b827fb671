"""What the figures show, and that every backend draws them."""

import html
import io

import arviz_plots as azp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from bokeh.embed import json_item
from scipy import stats

import models
import pymc_occam as oc

PLOTS = ["compare", "tradeoff", "distribution", "ranks", "influence"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def texts_of(collection):
    """All text that a matplotlib figure draws, once it has been laid out."""
    figure = collection.get_viz("figure")
    figure.savefig(io.BytesIO(), format="svg")
    return [text.get_text() for text in figure.findobj(plt.Text)]


def curves(candidates, **options):
    result = oc.compare(candidates, draws=10, random_seed=1, **options)
    return oc.plot_distribution(result, ci_prob=0.9).data.isel(observed=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("backend", ["matplotlib", "bokeh", "plotly"])
@pytest.mark.parametrize("plot", PLOTS)
def test_names_stay_text_on_every_backend(awkward, plot, backend):
    name = "<script>alert(1)</script>"
    pair = [(name, r"$$\frac{$$")] if plot == "influence" else []
    collection = getattr(oc, f"plot_{plot}")(awkward, *pair, backend=backend)
    assert isinstance(collection, azp.PlotCollection)
    figure = collection.get_viz("figure")
    if backend == "matplotlib":
        # Read as mathematics, this name would stop the figure from being drawn.
        assert any(r"$$\frac{$$" in text for text in texts_of(collection))
    elif backend == "bokeh":
        document = str(json_item(figure))
        assert name in document
        assert "$$" not in document
    else:
        document = str(figure.to_dict())
        assert html.escape(name) in document
        assert "$" not in document


@pytest.mark.parametrize("backend", ["matplotlib", "bokeh", "plotly"])
def test_sensitivity_and_recovery(fitted, backend):
    grid = oc.sensitivity(fitted.fits, stats.gamma(2), [0, 1, 100], draws=50)
    shown = oc.plot_sensitivity(grid, backend=backend).data
    np.testing.assert_allclose(shown["p_best"], grid.p_best)
    np.testing.assert_allclose(shown["utility_diff"].max("model"), 0)
    coins = {"$fair$": models.binomial(3, 9, 0.5), "free": models.binomial(3, 9)}
    recovered = oc.recovery(coins, draws=20, random_seed=1)
    shown = oc.plot_recovery(recovered, backend=backend).data
    xr.testing.assert_equal(shown["confusion"], recovered.confusion)


def test_the_intervals_are_those_of_the_paired_draws(fitted):
    shown = oc.plot_compare(fitted, ci_prob=0.8).data
    gaps = fitted.draws - fitted.draws.sel(model=fitted.best, drop=True)
    np.testing.assert_allclose([shown["lower"], shown["upper"]], gaps.quantile([0.1, 0.9], "draw"))
    shown = oc.plot_compare(fitted, relative=False, figure_kwargs={"figsize": (5, 2)})
    np.testing.assert_allclose(shown.data["estimate"], fitted.table["utility"])
    assert tuple(shown.get_viz("figure").get_size_inches()) == (5, 2)


def test_an_infinite_penalty_is_shown_as_such(awkward):
    assert "−∞: infinite penalty" in texts_of(oc.plot_compare(awkward))
    assert "∞" in texts_of(oc.plot_tradeoff(awkward))


def test_ranks_share_ties_and_skip_what_is_not_finite():
    table = pd.DataFrame({"aic": [-3.0, -1.0, -1.0], "nml": [-2.0, -np.inf, np.nan]}, list("abc"))
    np.testing.assert_array_equal(
        oc.plot_ranks(table).data["rank"], [[3, 1], [1, np.nan], [1, np.nan]]
    )


def test_influence_finds_the_outlier(y):
    spoilt = np.where(np.arange(40) == 17, 12.0, y)
    laplace = models.regression("laplace", np.ones((40, 1)), spoilt)
    result = oc.compare({"normal": models.normal(spoilt), "laplace": laplace}, draws=10)
    collection = oc.plot_influence(result, top=1)
    gains = collection.data["difference"]
    np.testing.assert_allclose(
        gains, result.fits["laplace"].pointwise - result.fits["normal"].pointwise
    )
    assert "17" in texts_of(collection)


def test_the_band_is_the_beta_posterior_and_the_curve_is_the_fit(y):
    base = stats.gamma(3)
    for c in (0, 5):
        prior = oc.DirichletProcess(c, base)
        shown = curves({"normal": models.normal(y)}, prior=prior)
        x = shown["x"].values
        below = (y <= x[:, None]).sum(axis=1) + c * base.cdf(x)
        inner = (below > 0) & (below < 40 + c)
        expected = stats.beta(below[inner], 40 + c - below[inner]).interval(0.9)
        np.testing.assert_allclose(
            [shown["lower"][inner], shown["upper"][inner]], expected, atol=1e-9
        )
        estimate = oc.fit(models.normal(y), prior=prior).estimate
        fitted = stats.norm.cdf(x, estimate["mu"].item(), estimate["sigma"].item())
        np.testing.assert_allclose(shown["fitted"][0], fitted, atol=1e-6)


def test_the_band_of_copied_rows_in_groups_is_that_of_the_originals(y):
    once = curves({"a": models.normal(y)})
    twice = curves({"a": models.normal(np.repeat(y, 2))}, unit=np.repeat(np.arange(40), 2))
    np.testing.assert_allclose(
        twice[["lower", "upper"]].to_dataarray(), once[["lower", "upper"]].to_dataarray()
    )


@pytest.mark.parametrize("rows", [50, 120_000], ids=["exact", "simulated"])
def test_a_regression_s_curve_is_its_average_over_rows(rows):
    group = np.arange(rows) % 2
    counts = np.random.default_rng(0).poisson(2 + 6 * group)
    shown = curves({"a": models.regression("poisson", models.with_intercept(group), counts)})
    expected = np.mean(
        [stats.poisson.cdf(shown["x"], counts[group == g].mean()) for g in (0, 1)], 0
    )
    np.testing.assert_allclose(shown["fitted"][0], expected, atol=1e-6 if rows == 50 else 0.004)


def test_a_model_of_transformed_data_is_drawn_on_the_data_s_scale(y):
    falling = oc.Candidate(models.normal(-np.log(y)), log_jacobian=-np.log(y))
    shown = curves({"a": falling, "b": models.lognormal(y)})["fitted"].dropna("point")
    assert shown.sizes["point"] > 100
    np.testing.assert_allclose(shown.sel(model="a"), shown.sel(model="b"), atol=1e-3)


def test_counts_of_trials_show_one_trial():
    counts, p = [2, 5, 3], [0.5, 0.25, 0.25]
    shown = curves({"a": models.built(lambda: pm.Multinomial("y", 10, p, observed=counts))})
    np.testing.assert_allclose(shown["mean"], [0, 0.2, 0.7, 1, 1])
    np.testing.assert_allclose(shown["fitted"][0], [0, 0.5, 0.75, 1, 1])
    assert shown["lower"][1] == pytest.approx(stats.beta.ppf(0.05, 2, 8))


def test_a_chain_s_pooled_steps_count_one_by_one():
    states = np.random.default_rng(0).choice([1, 4, 6], 200, p=[0.6, 0.3, 0.1])
    shown = curves({"a": oc.markov_chain(states)})
    below = (states[1:] <= shown["x"].values[:, None]).sum(axis=1)
    np.testing.assert_allclose([shown["mean"], shown["fitted"][0]], [below / 199] * 2, atol=1e-9)
    assert shown["lower"][1] == pytest.approx(stats.beta.ppf(0.05, below[1], 199 - below[1]))


def test_posterior_curves_come_from_the_posterior_predictive(normal_trace, traces, y):
    drawn = np.random.default_rng(0).normal(2, 1, (2, 300, 40))
    trace = normal_trace(y, posterior_predictive={"y": drawn})
    result = oc.compare({"a": trace, "b": traces["wide"]}, penalty="loo", draws=10)
    collection = oc.plot_distribution(result, difference=True)
    shown = collection.data.isel(observed=0)
    np.testing.assert_allclose(shown["fitted"][0], stats.norm.cdf(shown["x"], 2), atol=0.015)
    assert "b (no curve)" in texts_of(collection)
    assert "sample_posterior_predictive" in result.distributions.notes[0]


def test_bad_arguments(fitted):
    with pytest.raises(TypeError, match="Comparison"):
        oc.plot_compare(fitted.table)
    with pytest.raises(TypeError, match="Sensitivity"):
        oc.plot_sensitivity(fitted)
    with pytest.raises(ValueError, match="backend"):
        oc.plot_tradeoff(fitted, backend="numba")
    with pytest.raises(ValueError, match="ci_prob"):
        oc.plot_compare(fitted, ci_prob=95)
    with pytest.raises(ValueError, match="Two models"):
        oc.plot_influence(fitted, ["normal", "gamma"])
    with pytest.raises(ValueError, match="var_names"):
        oc.plot_distribution(fitted, var_names="z")
    assert not plt.get_fignums()
