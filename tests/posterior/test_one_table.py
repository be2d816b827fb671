"""Models, traces and both together in one comparison; and the draws that it hands on."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from arviz_base import from_dict
from posterior import exact
from scipy import stats

import pymc_occam as oc

Y = np.random.default_rng(0).normal(0.4, 1, 30)


def normal(width=1.0, y=Y):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, width), 1, observed=y)
    return model


def null():
    with pm.Model() as model:
        pm.Normal("y", 0, 1, observed=Y)
    return model


def trace(shift=0.0):
    mu = np.random.default_rng(1).normal(Y.sum() / 31, 31**-0.5, (4, 1000)) + shift
    scores = stats.norm.logpdf(Y, mu[..., None])
    groups = {"posterior": {"mu": mu}, "log_likelihood": {"y": scores}, "observed_data": {"y": Y}}
    return from_dict(groups)


def test_models_and_traces_mix():
    given = oc.Candidate(normal(), idata=trace())
    result = oc.compare({"model": normal(), "trace": trace(), "both": given}, penalty="loo")
    assert np.ptp(result.table["utility"]) < 0.15
    assert result.table["penalty_method"].to_dict() == {
        "model": "importance sampling",
        "trace": "trace",
        "both": "given draws",
    }
    assert result.posteriors["both"] is given.idata
    with pytest.raises(oc.UnsupportedModelError, match="'trace': Draws alone"):
        result.with_penalty("evidence")


def test_given_draws_have_an_evidence():
    result = oc.compare({"m": oc.Candidate(normal(), idata=trace())}, penalty="evidence")
    expected = stats.multivariate_normal(cov=np.eye(30) + 1).logpdf(Y)
    assert result.table["utility"].item() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("bare", [False, True])
def test_chains_that_disagree_give_no_winner(bare):
    stuck = trace(shift=np.arange(4)[:, None])
    result = oc.compare(
        {"stuck": stuck if bare else oc.Candidate(normal(), idata=stuck), "null": null()},
        penalty="loo",
    )
    assert result.best is None
    assert result.table["p_best"].isna().all()
    assert "stuck failed its diagnostics" in repr(result)


def test_draws_of_another_model_or_other_data_are_caught():
    other_prior = oc.Candidate(normal(width=0.1), idata=trace())
    assert oc.compare({"m": other_prior}, penalty="loo").best is None
    with pytest.raises(oc.IncomparableError, match="other values"):
        oc.compare({"m": oc.Candidate(normal(y=Y + 1), idata=trace())}, penalty="loo")


def test_an_improper_prior_is_refused_by_name():
    with pm.Model() as flat:
        pm.Normal("y", pm.Normal("mu"), pm.HalfFlat("spread"), observed=Y)
    models = {"flat": flat, "null": null()}
    with pytest.raises(oc.UnsupportedModelError, match="'flat': The prior of 'spread' is improper"):
        oc.compare(models, penalty="evidence")
    table = oc.criteria(models, penalties=["loo", "evidence"])
    assert table.isna().to_numpy().tolist() == [[False, True], [False, False]]
    assert "improper" in table.reasons.loc["flat", "evidence"]


def test_a_vague_prior_that_decides_is_named():
    y = Y - Y.mean() + 0.55
    with pm.Model() as none:
        pm.Normal("y", 0, 1, observed=y)
    vague = oc.compare({"null": none, "effect": normal(1000, y)}, penalty="evidence")
    assert vague.best == "null"
    assert "the vague prior of 'mu'" in " ".join(vague.notes)
    assert not oc.compare({"null": none, "effect": normal(1, y)}, penalty="evidence").notes


def test_criteria_needs_no_traces():
    models = {"effect": normal(), "null": null()}
    table = oc.criteria(models, penalties=["aic", "loo", "waic", "evidence"], random_seed=1)
    for penalty in table:
        own = oc.compare(models, penalty=penalty, random_seed=1).table["utility"]
        np.testing.assert_allclose(table[penalty], own[table.index], atol=0.1)
    assert "loo" not in oc.criteria(models)


def test_the_checks_of_comparability_apply():
    with pm.Model() as counts:
        pm.Poisson("y", pm.Exponential("rate", 1), observed=[1, 2, 0])
    for penalty in ("loo", "evidence"):
        with pytest.raises(oc.IncomparableError, match="density"):
            oc.compare({"a": counts, "b": normal(y=[1.0, 2, 0])}, penalty=penalty)
        with pytest.raises(oc.IncomparableError):
            oc.compare({"a": normal(), "b": normal(y=Y + 1)}, penalty=penalty)
    with pytest.raises(ValueError, match="Pass the model itself"):
        oc.compare({"a": oc.fit(normal())}, penalty="loo")


@pytest.mark.parametrize("penalty", ["loo", "evidence"])
def test_seeds_workers_and_saving(penalty, tmp_path):
    models = {"effect": normal(), "null": null()}
    result = oc.compare(models, penalty=penalty, random_seed=3)
    with ThreadPoolExecutor(2) as pool:
        turned = dict(reversed(models.items()))
        again = oc.compare(turned, penalty=penalty, random_seed=3, executor=pool)
    pd.testing.assert_frame_equal(again.table, result.table)
    result.to_datatree().to_netcdf(tmp_path / "saved.nc")
    for copy in (oc.from_datatree(tmp_path / "saved.nc"), pickle.loads(pickle.dumps(result))):
        assert repr(copy) == repr(result)
    assert "<img" in result.to_html()
    assert list(az.compare(result.to_elpd()).index) == list(result.table.index)


def test_the_draws_go_on_to_arviz_and_pymc():
    model = exact.eight_schools(centred=True).model
    tree = oc.compare({"m": model}, penalty="loo", random_seed=1).posteriors["m"]
    means = az.summary(tree, kind="stats", round_to="none")["mean"]
    mu, tau = np.meshgrid(np.linspace(-15, 25, 81), np.arange(0.05, 60, 0.1))
    y, errors = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])
    mass = stats.norm(mu[..., None], np.hypot(tau[..., None], errors)).pdf(y).prod(axis=-1)
    mass *= stats.norm(0, 5).pdf(mu) * stats.halfcauchy(0, 5).pdf(tau)
    first = mu + (y[0] - mu) * tau**2 / (tau**2 + errors[0] ** 2)
    expected = [np.average(x, weights=mass) for x in (mu, tau, first)]
    np.testing.assert_allclose(means[["mu", "tau", "theta[0]"]], expected, atol=0.3)
    pm.compute_log_likelihood(tree, model=model, progressbar=False)
    assert az.loo(tree).elpd == pytest.approx(-30.7, abs=0.3)


def test_labels_are_drawn_and_not_set_at_their_modes():
    y = np.array([0.0, 1.0, 3.0])
    with pm.Model() as model:
        pm.Normal("y", 2 * pm.Bernoulli("z", 0.5, shape=3), 1, observed=y)
    tree = oc.compare({"m": oc.Candidate(model, latent=["z"])}, penalty="loo").posteriors["m"]
    chances = 1 / (1 + np.exp(2 - 2 * y))
    np.testing.assert_allclose(tree.posterior["z"].mean(("chain", "draw")), chances, atol=0.04)


def test_bambi_predicts_from_the_draws():
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"x": rng.normal(5, 1, 60), "g": np.repeat(list("abcdef"), 10)})
    data["y"] = 1 + 2 * data.x + np.repeat(rng.normal(size=6), 10) + rng.normal(0, 0.3, 60)
    model = bmb.Model("y ~ x + (1|g)", data)
    tree = oc.compare({"m": model}, penalty="loo", random_seed=1).posteriors["m"]
    model.predict(tree)
    assert np.std(tree.posterior["mu"].mean(("chain", "draw")) - data.y) < 0.35
    assert abs(np.mean(tree.posterior["mu"].mean(("chain", "draw")) - data.y)) < 0.02


@pytest.mark.parametrize("factor", [0.5, 2.0])
def test_draws_of_the_wrong_spread_are_caught(factor):
    mu = np.random.default_rng(1).normal(Y.sum() / 31, factor * 31**-0.5, (4, 1000))
    given = oc.Candidate(normal(), idata=from_dict({"posterior": {"mu": mu}}))
    result = oc.compare({"m": given}, penalty="loo")
    assert result.best is None
    assert "spread" in result.notes[0]


def test_mean_field_draws_are_caught_and_exact_ones_are_not():
    x = np.column_stack([np.ones(30), np.linspace(1, 2, 30)])
    with pm.Model() as model:
        pm.Normal("y", x @ pm.Normal("b", shape=2), 1, observed=Y)
    precision, rng = x.T @ x + np.eye(2), np.random.default_rng(0)
    mean = np.linalg.solve(precision, x.T @ Y)
    for assumed, status in [(precision, "ok"), (np.diag(precision.diagonal()), "unreliable")]:
        b = rng.multivariate_normal(mean, np.linalg.inv(assumed), (4, 1000))
        given = oc.Candidate(model, idata=from_dict({"posterior": {"b": b}}))
        assert oc.compare({"m": given}, penalty="loo").table["status"].item() == status


def test_draws_are_checked_under_a_soft_potential():
    with pm.Model() as model:
        pm.Potential("prior", -((mu := pm.Flat("mu")) ** 2) / 2)
        pm.Normal("y", mu, 1, observed=Y)
    for shift, status in [(0.0, "ok"), (0.5, "unreliable")]:
        mu = np.random.default_rng(1).normal(Y.sum() / 31 + shift, 31**-0.5, (4, 1000))
        given = oc.Candidate(model, idata=from_dict({"posterior": {"mu": mu}}))
        assert oc.compare({"m": given}, penalty="loo").table["status"].item() == status


def test_true_draws_of_a_change_point_pass():
    time = np.arange(30.0)
    with pm.Model() as model:
        step = pm.Normal("jump") * (time > pm.Uniform("when", 0, 29))
        pm.Normal("y", step, 1, observed=Y + 2 * (time > 8))
    draws = oc.compare({"m": model}, penalty="loo", random_seed=1).posteriors["m"]
    assert oc.compare({"m": oc.Candidate(model, idata=draws)}, penalty="loo").best == "m"


def flat_logistic(y):
    with pm.Model() as model:
        eta = pm.Flat("a") + pm.Flat("b") * np.linspace(-1, 1, len(y))
        pm.Bernoulli("y", logit_p=eta, observed=y)
    return model


def flat_normal(rows, contrast=None):
    with pm.Model() as model:
        mean = pm.Flat("a") + (0 if contrast is None else pm.Flat("b") * contrast)
        pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=Y[:rows])
    return model


@pytest.mark.parametrize(
    "model",
    [
        lambda: flat_logistic([0, 0, 0, 0, 1, 0, 1, 1, 1, 1]),
        lambda: flat_normal(3),
        lambda: flat_normal(10, np.arange(10) > 0),
    ],
    ids=["separation", "too few rows", "a level seen once"],
)
def test_a_row_that_alone_makes_the_posterior_proper(model):
    result = oc.compare({"m": model()}, penalty="loo", random_seed=1)
    assert result.table["utility"].item() == -np.inf


def test_an_improper_posterior_gives_no_winner():
    with pm.Model() as robust:
        pm.StudentT("y", nu=pm.HalfFlat("nu"), mu=0.4, sigma=1, observed=Y)
    with pm.Model() as heavy:
        y = np.random.default_rng(0).standard_t(3, 150)
        pm.StudentT("y", nu=pm.HalfFlat("nu"), mu=0, sigma=pm.HalfNormal("s"), observed=y)
    for model in (flat_logistic([0, 0, 0, 1, 1, 1]), robust, heavy):
        result = oc.compare({"m": model}, penalty="loo", random_seed=1)
        assert result.best is None
        assert "it is improper" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("second", "improper"),
    [(pm.HalfFlat, True), (pm.HalfNormal, True), (lambda name: pm.LogNormal(name, 0, 1), False)],
)
def test_a_product_with_a_flat_factor_is_improper_along_its_curved_ridge(second, improper):
    with pm.Model() as product:
        pm.Normal("y", pm.HalfFlat("b") * second("c"), 1, observed=Y + 3)
    result = oc.compare({"m": product}, penalty="loo", random_seed=1)
    assert ("it is improper" in " ".join(result.notes)) == improper


def test_flat_priors_with_enough_rows_have_students_predictive():
    rests = [np.delete(Y[:6], i) for i in range(6)]
    expected = sum(
        stats.t.logpdf(y, 3, x.mean(), np.sqrt(5 * x.var() / 3 * 1.2))
        for y, x in zip(Y[:6], rests, strict=True)
    )
    result = oc.compare({"m": flat_normal(6)}, penalty="loo", random_seed=1)
    assert result.table["utility"].item() == pytest.approx(expected, abs=0.3)
