"""Fits and decisions against closed forms and statsmodels."""

import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from scipy import stats

import pymc_occam as oc
from models import Y5, bernoulli, binomial, built, lognormal, normal, regression, with_intercept

THREE_IN_TEN = [1, 1, 1, 0, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    "priors",
    [
        lambda: (pm.Normal("mu", 100, 0.1), pm.HalfNormal("sigma", 0.01)),
        lambda: (pm.Flat("mu"), pm.HalfFlat("sigma")),
        lambda: (pm.Cauchy("mu", -3, 1), pm.InverseGamma("sigma", 3, 500)),
    ],
)
def test_normal_fit_ignores_priors_of_full_support(priors):
    fit = oc.fit(built(lambda: pm.Normal("y", *priors(), observed=Y5)))
    assert fit.estimate["mu"] == pytest.approx(4, abs=1e-8)
    assert fit.estimate["sigma"] == pytest.approx(np.sqrt(10), abs=1e-8)
    assert (fit.k, fit.n, fit.status) == (2, 5, "ok")
    assert [fit.log_likelihood, fit.aic, fit.bic] == pytest.approx(
        [-12.85116, 29.70231, 28.92119], abs=1e-5
    )
    np.testing.assert_allclose(fit.pointwise, stats.norm(4, np.sqrt(10)).logpdf(Y5))
    np.testing.assert_allclose(fit.summary()["se"], [np.sqrt(2), 1], rtol=1e-5)


def test_a_jacobian_puts_a_model_of_log_y_on_the_scale_of_y():
    logged = oc.Candidate(normal(np.log(Y5)), log_jacobian=-np.log(Y5))
    table = oc.compare({"lognormal": lognormal(), "logged": logged}, random_seed=0).table
    np.testing.assert_allclose(table["log_score"], -11.21664, atol=1e-5)
    np.testing.assert_allclose(table["dse"], 0, atol=1e-6)
    np.testing.assert_allclose(table["p_best"], 0.5)


def test_an_informative_prior_moves_the_estimate():
    prior = oc.DirichletProcess(5, pm.Normal.dist(0, 2))
    result = oc.compare({"normal": normal()}, prior=prior)
    estimate = result.fits["normal"].estimate
    assert [estimate["mu"], estimate["sigma"]] == pytest.approx([2, np.sqrt(11)], abs=1e-7)
    assert result.table.loc["normal", "log_score"] == pytest.approx(-13.08943, abs=1e-5)


def test_bayesian_bootstrap_of_the_mean():
    means = oc.DirichletProcess(0).posterior(Y5).sample(200_000, random_seed=0).mean()
    assert (means.mean(), means.var()) == pytest.approx((4, 10 / 6), rel=0.015)


@pytest.mark.parametrize("successes", [0, 3, 10])
def test_a_fair_coin_as_base_gives_the_rule_of_succession(successes):
    prior = oc.DirichletProcess(2, pm.Bernoulli.dist(0.5))
    rows = (np.arange(10) < successes).astype(int)
    for model in (bernoulli(rows), binomial(successes, 10)):
        assert oc.fit(model, prior=prior).estimate["p"] == pytest.approx((successes + 1) / 12)


def test_count_regressions_on_randhie():
    data = sm.datasets.randhie.load_pandas()
    design = sm.add_constant(data.exog)
    models = {name: regression(name, design, data.endog) for name in ("poisson", "negbin", "zip")}
    table = oc.compare(models, draws=200, random_seed=0).table
    assert list(table.index) == ["negbin", "zip", "poisson"]
    np.testing.assert_allclose(
        table["log_score"], [-43383.6621, -55327.6195, -62419.5886], atol=1e-4
    )
    assert list(table["k"]) == [11, 11, 10]
    assert table.loc["poisson", "dse"] == pytest.approx(677.89, abs=0.01)


@pytest.mark.parametrize(
    ("dataset", "columns", "family", "log_likelihood", "k"),
    [
        ("longley", ["GNPDEFL", "GNP", "UNEMP", "ARMED", "POP", "YEAR"], "normal", -109.617, 8),
        ("nile", ["year"], "normal", -642.315, 3),
        ("cpunish", ["INCOME", "PERPOVERTY", "SOUTH"], "poisson", -61.953, 4),
    ],
)
def test_badly_scaled_regressions(dataset, columns, family, log_likelihood, k):
    data = getattr(sm.datasets, dataset).load_pandas()
    design = with_intercept(*data.data[columns].to_numpy().T)
    y = data.data[data.endog_name].to_numpy()
    fit = oc.fit(regression(family, design, y))
    assert (fit.log_likelihood, fit.k, fit.status) == (
        pytest.approx(log_likelihood, abs=1e-3),
        k,
        "ok",
    )

    if family == "poisson":
        peer, shrinkage = sm.GLM(y, design, sm.families.Poisson()).fit(tol=1e-13), 1.0
    else:
        peer = sm.OLS(y, design).fit()
        shrinkage = np.sqrt(peer.df_resid / peer.nobs)
    summary = fit.summary("beta")
    np.testing.assert_allclose(summary["estimate"], peer.params, rtol=1e-6)
    np.testing.assert_allclose(summary["se"], peer.bse * shrinkage, rtol=1e-4)


def test_the_same_model_twice_is_a_tie():
    result = oc.compare({"a": normal(), "b": normal()})
    assert list(result.table["p_best"]) == [0.5, 0.5]
    assert "tied" in repr(result)


def test_a_model_with_no_parameter():
    fit = oc.fit(bernoulli(THREE_IN_TEN, 0.5))
    assert (fit.log_likelihood, fit.k, fit.status) == (pytest.approx(10 * np.log(0.5)), 0, "ok")
    assert fit.summary().empty
    assert "k 0" in repr(fit)
