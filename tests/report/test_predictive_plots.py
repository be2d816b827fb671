"""Rootograms, survival curves and calibration plots, by the numbers that they draw."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_occam as oc


@pytest.fixture(scope="module")
def counts():
    y = np.random.default_rng(0).negative_binomial(2, 0.4, 400)
    with pm.Model() as poisson:
        pm.Poisson("y", pm.HalfFlat("mean"), observed=y)
    with pm.Model() as dispersed:
        pm.NegativeBinomial("y", mu=pm.HalfFlat("mean"), alpha=pm.HalfFlat("size"), observed=y)
    return y, oc.compare({"poisson": poisson, "dispersed": dispersed}, random_seed=1)


@pytest.mark.parametrize("backend", ["matplotlib", "bokeh", "plotly"])
def test_a_rootogram_has_the_frequencies(counts, backend):
    y, result = counts
    data = oc.plot_predictive(oc.from_datatree(result.to_datatree()), backend=backend).data
    values = data["x"].values.astype(int)
    assert values[0] == 0
    np.testing.assert_allclose(data["observed"], np.bincount(y)[values])
    expected = 400 * stats.poisson(y.mean()).pmf(values)
    np.testing.assert_allclose(data["fitted"].sel(model="poisson"), expected, atol=1e-4)


def test_the_page_has_it_and_leads_with_the_differences(counts):
    page = counts[1].to_html()
    assert "Rootogram of y" in page
    assert page.index(">dse<") < page.index(">utility<") < page.index(">se<")


@pytest.mark.parametrize("staggered", [False, True])
def test_survival_curves_are_kaplan_meiers(staggered):
    rng = np.random.default_rng(1)
    limits = rng.uniform(1, 4, 300) if staggered else 3.0
    times = np.minimum(rng.exponential(2, 300), limits)
    with pm.Model() as model:
        pm.Censored("t", pm.Exponential.dist(pm.HalfFlat("rate")), None, limits, observed=times)
    result = oc.compare({"m": model}, random_seed=1)
    data = oc.plot_predictive(result).data.isel(model=0)
    estimate = stats.ecdf(stats.CensoredData.right_censored(times, times == limits)).sf
    np.testing.assert_allclose(data["observed"], estimate.evaluate(data["x"]), atol=1e-9)
    rate = np.sum(times < limits) / times.sum()
    np.testing.assert_allclose(data["fitted"], np.exp(-rate * data["x"]), atol=0.01)
    assert "Survival curves of t" in result.to_html()


def test_detection_limits_give_the_mirror_image_of_kaplan_meier():
    rng = np.random.default_rng(2)
    limits = rng.uniform(-1, 0.5, 300)
    seen = np.maximum(rng.normal(size=300), limits)
    with pm.Model() as model:
        pm.Censored("y", pm.Normal.dist(pm.Flat("mean")), limits, None, observed=seen)
    result = oc.compare({"m": model}, random_seed=1)
    data = oc.plot_distribution(result).data.squeeze()
    between = data.isel(point=~np.isin(data["x"], seen) & (data["x"].values > -0.5))
    mirrored = stats.ecdf(stats.CensoredData.right_censored(-seen, seen == limits)).sf
    np.testing.assert_allclose(between["mean"], mirrored.evaluate(-between["x"]), atol=1e-9)
    fitted = stats.norm.cdf(between["x"], result.fits["m"].estimate["mean"].item())
    np.testing.assert_allclose(between["fitted"], fitted, atol=0.01)


@pytest.mark.parametrize("backend", ["matplotlib", "bokeh", "plotly"])
def test_a_calibration_plot_has_the_deciles_of_risk(backend):
    rng = np.random.default_rng(0)
    x = np.linspace(-2, 2, 200)
    y = rng.random(200) < stats.logistic.cdf(1.5 * x)
    with pm.Model() as flat:
        pm.Bernoulli("y", logit_p=pm.Flat("a"), observed=y)
    with pm.Model() as sloped:
        pm.Bernoulli("y", logit_p=pm.Flat("b") * x, observed=y)
    result = oc.compare({"flat": flat, "sloped": sloped}, draws=50)
    saved = oc.from_datatree(result.to_datatree())
    data = oc.plot_predictive(saved, ci_prob=0.9, backend=backend).data
    own, successes = data.sel(model="sloped"), y.reshape(10, 20).sum(axis=1)
    fitted = stats.logistic.cdf(result.fits["sloped"].estimate["b"].item() * x)
    np.testing.assert_allclose(own["fitted"], fitted.reshape(10, 20).mean(axis=1))
    np.testing.assert_allclose(own["observed"], successes / 20)
    np.testing.assert_allclose(
        own["upper"], stats.beta.ppf(0.95, successes + 0.5, 20.5 - successes)
    )
    np.testing.assert_allclose(data["observed"].sel(model="flat").dropna("point"), [y.mean()])


def test_a_chain_is_calibrated_on_all_its_steps():
    result = oc.compare({"chain": oc.markov_chain("aaaab" * 20 + "a")}, draws=50)
    data = oc.plot_predictive(result).data.isel(model=0)
    np.testing.assert_allclose(data["fitted"], [0, 0.25], atol=1e-12)
    assert data["upper"][1] == pytest.approx(stats.beta.ppf(0.945, 20.5, 60.5))
