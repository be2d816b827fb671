"""Scores of a test set, and a fit handed on to PyMC, Bambi and ArviZ."""

import pickle

import arviz as az
import bambi as bmb
import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import pymc_occam as oc

_rng = np.random.default_rng(0)
DATA = pd.DataFrame({"x": _rng.normal(3, 1, 60), "g": np.arange(60) % 6, "f": list("abc") * 20})
DATA["y"] = 1 + 2 * DATA.x + _rng.normal(0, 2, 6)[DATA.g] + _rng.normal(size=60)
NEW = pd.DataFrame(
    {"x": [2.0, 3, 4, 1, 5], "g": [7, 2, 7, 2, 6], "y": [4.0, 8, 9, 2, 12], "f": list("aabba")},
    index=list("vwxyz"),
)


def regression(effects=None):
    with pm.Model(coords={"row": range(60), "group": list("abcdef")}) as model:
        mean = pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * pm.Data("x", DATA.x, dims="row")
        if effects:
            mean += pm.Normal("u", 0, pm.HalfNormal("tau"), **effects)[pm.Data("g", DATA.g)]
        pm.Normal("seen", mean, pm.HalfNormal("sigma"), observed=pm.Data("y", DATA.y), dims="row")
    return model


def by_group(a, b, tau, sigma):
    def marginal(rows):
        cov = tau**2 + sigma**2 * np.eye(len(rows))
        return stats.multivariate_normal(a + b * rows.x, cov).logpdf(rows.y) if len(rows) else 0

    both = pd.concat([DATA, NEW])
    return [marginal(both[both.g == g]) - marginal(DATA[DATA.g == g]) for g in (2, 6, 7)]


def test_rows_in_any_container():
    model = regression()
    fit = oc.compare({"m": model}).fits["m"]
    a, b, sigma = fit.summary()["estimate"]
    expected = stats.norm(a + b * NEW.x, sigma).logpdf(NEW.y)
    for data in (NEW, NEW[["x", "y"]].to_dict("list"), pl.DataFrame(NEW.to_dict("list"))):
        np.testing.assert_allclose(fit.score(data), expected)
    assert list(fit.score(NEW)["row"]) == list("vwxyz")
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fit)).score(NEW[:1]), expected[:1])
    np.testing.assert_allclose(fit.score(NEW, log_jacobian=-NEW.y), expected - NEW.y)
    assert model["x"].get_value().shape == (60,)
    assert len(model.coords["row"]) == 60


def test_bad_test_sets_are_refused():
    fit = oc.fit(regression())
    with pytest.raises(ValueError, match=r"needs new values of \['x'\]"):
        fit.score({"y": DATA.y})
    with pytest.raises(ValueError, match="another index"):
        fit.score({"x": NEW.x, "y": NEW.y[::-1]})
    with pytest.raises(ValueError, match="missing values"):
        fit.score({"x": [1.0], "y": [np.nan]})
    with pytest.raises((oc.UnsupportedModelError, ValueError), match="do not fit|lengths"):
        fit.score({"x": [1.0, 2.0, 3.0], "y": [1.0, 2.0]})
    with pytest.raises((oc.UnsupportedModelError, ValueError), match="do not fit|lengths"):
        fit.score({"x": [1.0, 2.0, 3.0], "y": [1.0]})
    with pm.Model() as constant:
        pm.Normal("y", pm.Normal("mu"), observed=[1.0, 2.0])
    with pytest.raises(oc.UnsupportedModelError, match="pm.Data"):
        oc.fit(constant).score({"y": [1.0]})


@pytest.mark.parametrize("effects", [{"dims": "group"}, {"shape": 6}])
def test_known_and_new_groups(effects):
    model = regression(effects)
    fit = oc.fit(model)
    with model:
        pm.set_data({"x": np.zeros(60)})
    scores = fit.score(NEW)
    np.testing.assert_allclose(scores, by_group(*fit.summary()["estimate"]), rtol=1e-6)
    assert list(scores["first_row"]) == ["w", "z", "v"]
    assert not model["x"].get_value().any()


def test_bambi_keeps_its_transforms_and_levels():
    fit = oc.fit(bmb.Model("y ~ scale(x) + f", DATA))
    peer = smf.ols("y ~ x + f", DATA).fit()
    expected = stats.norm(peer.predict(NEW), np.sqrt(peer.ssr / 60)).logpdf(NEW.y)
    np.testing.assert_allclose(fit.score(NEW), expected, rtol=1e-5)
    with pytest.raises(oc.UnsupportedModelError, match="level of 'f'"):
        fit.score(NEW.assign(f="z"))

    fit = oc.fit(bmb.Model("y ~ x + (1|g)", DATA))
    estimates = fit.summary()["estimate"][["Intercept", "x", "1|g_sigma", "sigma"]]
    np.testing.assert_allclose(fit.score(NEW), by_group(*estimates), rtol=1e-6)


def test_an_ordinal_model_scores_its_own_rows_as_it_fitted_them():
    data = DATA.assign(y=pd.qcut(DATA.y, 3, ["low", "mid", "high"]))
    fit = oc.fit(bmb.Model("y ~ x", data, family="cumulative"))
    np.testing.assert_allclose(fit.score(data[:7]), fit.pointwise[:7])


def test_draws_have_the_standard_errors_and_predict():
    model = regression({"dims": "group"})
    fit = oc.fit(model)
    tree, summary = fit.to_datatree(4000, random_seed=1), fit.summary()
    table = az.summary(tree, kind="stats", round_to="none")
    np.testing.assert_allclose(table.loc[summary.index, "sd"], summary["se"], rtol=0.15)
    assert (tree.posterior["tau"] > 0).all()
    drawn = pm.sample_posterior_predictive(tree, model, random_seed=1, progressbar=False)
    means = drawn.posterior_predictive["seen"].mean(("chain", "draw"))
    best = fit.estimate["a"] + fit.estimate["b"] * DATA.x.to_xarray()
    np.testing.assert_allclose(means, best + fit.estimate["u"].values[DATA.g], atol=0.15)
    assert fit.to_datatree().posterior["b"].item() == pytest.approx(fit.estimate["b"].item())


def test_draws_respect_a_simplex_and_an_infinite_estimate_has_none():
    with pm.Model() as model:
        pm.Multinomial("y", 9, pm.Dirichlet("p", np.ones(3)), observed=[8, 1, 0])
    fit = oc.fit(model)
    p = fit.to_datatree(500, random_seed=1).posterior["p"]
    assert (p >= 0).all()
    np.testing.assert_allclose(p.sum("p_dim_0"), 1)
    assert (fit.initvals["p"] > 1e-4).all()
    with pm.Model() as separated:
        pm.Bernoulli("y", logit_p=pm.Normal("a"), observed=np.ones(5))
    with pytest.raises(oc.UnsupportedModelError, match="'a' is infinite"):
        oc.fit(separated).to_datatree(10)


def eight_schools():
    effects = pm.Normal("mu", 0, 5) + pm.HalfCauchy("near", 5) * pm.Normal("z", shape=8)
    errors, seen = [15, 10, 16, 11, 9, 11, 10, 18], [28, 8, -3, 7, -1, 1, 18, 12]
    pm.Normal("y", effects, errors, observed=seen)


def horse_kicks():
    seen = np.repeat(range(5), [109, 65, 22, 3, 1])
    pm.ZeroInflatedPoisson("y", pm.Beta("near", 1, 1), pm.Exponential("mu", 1), observed=seen)


@pytest.mark.parametrize("write", [eight_schools, horse_kicks])
def test_draws_near_a_bound_agree_with_the_profile(write):
    with pm.Model():
        write()
        fit = oc.fit()
    lower, upper = fit.interval("near").iloc[0]
    drawn = fit.to_datatree(1000, random_seed=1).posterior["near"].values
    assert np.mean((drawn >= lower) & (drawn <= upper)) > 0.93
    assert np.ptp(np.quantile(drawn, [0.025, 0.975])) > 0.7 * (upper - lower)


def test_bambi_predicts_and_starts_from_it():
    model = bmb.Model("y ~ x + f", DATA)
    fit, peer = oc.fit(model), smf.ols("y ~ x + f", DATA).fit()
    tree = fit.to_datatree()
    model.predict(tree, data=NEW)
    np.testing.assert_allclose(tree.posterior["mu"].squeeze(), peer.predict(NEW), rtol=1e-6)
    assert fit.initvals["Intercept"] == pytest.approx(DATA.y.mean())
    table = bmb.interpret.predictions(model, fit.to_datatree(2000, 1), {"x": [1.0], "f": ["a"]})
    table = getattr(table, "summary", table)
    expected = peer.predict(pd.DataFrame({"x": [1.0], "f": ["a"]})).item()
    assert table["estimate"].item() == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("statistic", ["mean", "min", "max"])
def test_a_statistic_of_all_the_rows_is_refused(statistic):
    with pm.Model() as model:
        x = pm.Data("x", DATA.x)
        centred = x - getattr(x, statistic)()
        pm.Normal("y", pm.Normal("b") * centred, 1, observed=pm.Data("seen", DATA.y))
    with pytest.raises(oc.UnsupportedModelError, match="statistic of all the rows of 'x'"):
        oc.fit(model).score({"x": [2.0, 20.0], "seen": [1.0, 2.0]})


def test_a_named_model_takes_short_names_and_checks_its_index():
    with pm.Model(name="outer", coords={"group": range(6)}) as model:
        effects = pm.Normal("u", pm.Normal("a"), pm.HalfNormal("tau"), dims="group")
        pm.Normal("y", effects[pm.Data("g", DATA.g)], 2, observed=pm.Data("seen", DATA.y))
    fit = oc.fit(model)
    assert fit.score({"g": [1], "seen": [7.0]}) == fit.score(
        {"outer::g": [1], "outer::seen": [7.0]}
    )
    for group in (-1, 10**7):
        with pytest.raises(ValueError, match="Number new groups on from 6"):
            fit.score({"g": [group], "seen": [7.0]})


def test_initvals_meet_a_constraint_that_the_models_start_breaks():
    with pm.Model() as model:
        mu = pm.Normal("mu")
        pm.Potential("wall", pm.math.switch(mu > 0.5, 0, -np.inf))
        pm.Normal("y", mu, 1, observed=[0.0, 0.2])
    assert 0.5 < oc.fit(oc.Candidate(model, potentials={"wall": "constraint"})).initvals["mu"] < 0.6
