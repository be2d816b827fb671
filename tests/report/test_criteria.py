"""The table of criteria, and log-likelihoods computed for it."""

import pickle
import warnings

import arviz_stats as az
import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
from arviz_base import from_dict
from scipy import stats
from scipy.special import expit, logsumexp

import models
import pymc_occam as oc
from pymc_occam.selection import candidates

RNG = np.random.default_rng(3)


def waic_of(scores):
    scores = scores.reshape(-1, scores.shape[-1])
    return (logsumexp(scores, axis=0) - np.log(len(scores)) - scores.var(axis=0, ddof=1)).sum()


def our_waic(model, posterior, **groups):
    trace = from_dict({"posterior": posterior, **groups})
    table = oc.criteria({"a": model}, idata={"a": trace}, penalties="waic")
    assert table.reasons.loc["a", "waic"] == ""
    return table.loc["a", "waic"]


@pytest.fixture(scope="module")
def coins():
    heads = np.arange(100) < 41
    return {"fair": models.bernoulli(heads, 0.5), "biased": models.bernoulli(heads)}


def test_cells_are_those_of_compare_and_come_from_one_fit(coins, monkeypatch):
    calls, search = [], candidates.find_optimum
    monkeypatch.setattr(candidates, "find_optimum", lambda *x: calls.append(1) or search(*x))
    table = oc.criteria(coins)
    assert isinstance(table, pd.DataFrame)
    assert (list(table), len(calls)) == (["aic", "bic", "tic", "nml"], 2)
    result = oc.compare(coins, draws=1)
    for name, column in table.items():
        expected = result.with_penalty(name)
        np.testing.assert_allclose(column, expected.table["utility"][table.index])
        assert table.best[name] == expected.best
    assert "biased is best by aic, tic. fair is best by bic, nml." in repr(table)
    assert repr(pickle.loads(pickle.dumps(table))) == repr(table)


def test_the_deviance_scale_is_that_of_statsmodels():
    design = models.with_intercept(np.linspace(-1, 1, 30))
    counts = RNG.poisson(np.exp(design @ [1, 0.7]))
    candidates = {k: models.regression("poisson", design[:, :k], counts) for k in (1, 2)}
    table = oc.criteria(candidates, penalties=["aic", "bic"]).deviance()
    peer = sm.Poisson(counts, design).fit(disp=0)
    np.testing.assert_allclose(table.loc[2], [peer.aic, peer.bic])
    assert list(table.best) == [2, 2]
    assert "lower is better" in repr(table)
    pd.testing.assert_frame_equal(table.deviance(), table)


def test_a_bad_cell_spoils_no_other(y, traces):
    uniform = models.built(lambda: pm.Uniform("y", 0, pm.HalfNormal("t", 20), observed=y))
    candidates = {"uniform": uniform, "normal": models.normal(y)}
    table = oc.criteria(candidates, idata={"normal": traces["free"]})
    assert np.isfinite(table[["aic", "bic"]]).all(axis=None)
    assert table.loc["normal", "nml"] == -np.inf
    assert np.isnan(table.loc["uniform", ["tic", "loo", "waic"]]).all()
    assert np.isfinite(table.loc["normal", ["tic", "loo", "waic"]]).all()
    np.testing.assert_array_equal(table.reasons != "", ~np.isfinite(table))
    assert "smooth interior maximum" in table.reasons.loc["uniform", "tic"]
    assert (table.best["aic"], table.best["tic"]) == ("normal", None)


def test_a_missing_log_likelihood_is_computed_aside(y, traces, normal_trace):
    bare = normal_trace(y, log_likelihood=None)
    before = bare.copy(deep=True)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", initval=1.0), pm.HalfNormal("sigma"), observed=y)
    table = oc.criteria({"a": model}, idata={"a": bare}, penalties="loo")
    assert table.loc["a", "loo"] == pytest.approx(az.loo(traces["free"]).elpd, abs=1e-8)
    assert bare.identical(before)


@pytest.mark.parametrize("stored", [True, False])
def test_a_model_s_jacobian_applies_to_its_trace(y, normal_trace, stored):
    trace = normal_trace(np.log(y))
    given = trace if stored else normal_trace(np.log(y), log_likelihood=None)
    candidate = oc.Candidate(models.normal(np.log(y)), log_jacobian=-np.log(y))
    table = oc.criteria({"a": candidate}, idata={"a": given}, penalties="waic")
    expected = waic_of(trace["log_likelihood"]["y"].values - np.log(y))
    assert table.loc["a", "waic"] == pytest.approx(expected)


def test_counts_of_trials_are_scored_by_row():
    p, hits = RNG.beta(20, 30, (2, 100)), np.array([0, 3, 5, 8, 4])
    expected = waic_of(stats.binom.logpmf(hits, 8, p[..., None]))
    assert our_waic(models.binomial(hits, 8), {"p": p}) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:Data in y contains missing")
def test_missing_values_are_left_out(y, traces):
    posterior = {name: x.values for name, x in traces["free"]["posterior"].items()}
    expected = waic_of(traces["free"]["log_likelihood"]["y"].values)
    model = models.normal(np.insert(y, 3, np.nan))
    assert our_waic(model, posterior, observed_data={"y_observed": y}) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:Data in size contains missing")
def test_a_real_trace_scores_as_pymc_and_arviz_score_it():
    counts, sizes = np.array([0, 2, 1, 5, 3, 2]), np.array([1, 4, np.nan, 6, 3, 2])
    with pm.Model() as model:
        mu = pm.Normal("mu")
        pm.Poisson("count", pm.math.exp(mu), observed=pm.Data("counts", counts.astype(float)))
        pm.Normal("size", 3 * mu, 2.0, observed=sizes)
        python = {"compile_kwargs": {"mode": "FAST_COMPILE"}}
        step = pm.Slice(**python)
        trace = pm.sample(
            60, tune=10, chains=2, cores=1, step=step, random_seed=1, quiet=True, **python
        )
    computed = oc.criteria({"a": model}, idata={"a": trace}, penalties="loo").loc["a", "loo"]
    pm.compute_log_likelihood(trace, model=model, progressbar=False, **python)
    with warnings.catch_warnings(action="ignore"):
        expected = sum(az.loo(trace, var_name=name).elpd for name in ("count", "size_observed"))
    stored = oc.criteria({"a": model}, idata={"a": trace}, penalties="loo").loc["a", "loo"]
    ranked = oc.compare({"a": trace}, penalty="loo", draws=1)
    np.testing.assert_allclose(
        [computed, stored, ranked.table["utility"].item()], expected, atol=1e-8
    )
    # The type of the data tells a mass from a density, whatever type the user gave them.
    assert [panel.discrete for panel in ranked.distributions.panels] == [True, False]


def test_a_bambi_trace_has_its_intercept_centred_again():
    data = pd.DataFrame({"x": RNG.normal(5, 1, 40), "g": np.repeat(list("abcd"), 10)})
    data["y"] = RNG.binomial(1, expit(data["x"] - 5))
    a, b, u = (
        RNG.normal(-5, 0.2, (2, 80)),
        RNG.normal(1, 0.05, (2, 80)),
        RNG.normal(size=(2, 80, 4)),
    )
    # Bambi keeps the random effects, but not the offsets that they are made from.
    posterior = {"Intercept": a, "x": b, "1|g": u, "1|g_sigma": np.ones((2, 80))}
    eta = a[..., None] + b[..., None] * data["x"].values + np.repeat(u, 10, axis=-1)
    model = oc.Candidate(bmb.Model("y ~ x + (1|g)", data, family="bernoulli"), latent=[])
    expected = waic_of(stats.bernoulli.logpmf(data["y"].values, expit(eta)))
    assert our_waic(model, posterior) == pytest.approx(expected)


def test_chains_of_different_orders_are_scored_on_the_same_steps():
    codes = RNG.integers(0, 2, 60)
    chains = {order: oc.markov_chain(5 + 2 * codes, order=order) for order in range(3)}
    p = {order: RNG.dirichlet([30, 30], (2, 50, *[2] * order)) for order in chains}
    idata = {order: from_dict({"posterior": {"p": p[order]}}) for order in chains}
    table = oc.criteria(chains, idata=idata, penalties="waic")
    for order in chains:
        steps = [codes[2 - lag : 60 - lag] for lag in range(order, -1, -1)]
        assert table.loc[order, "waic"] == pytest.approx(waic_of(np.log(p[order][:, :, *steps])))


def test_an_autoregression_is_scored_step_by_step(y):
    with pm.Model() as model:
        pm.AR("y", pm.Normal("rho", shape=1), 1.0, init_dist=pm.Normal.dist(), observed=y)
    rho = RNG.normal(0.8, 0.05, (2, 50, 1))
    expected = waic_of(stats.norm.logpdf(y[1:], rho * y[:-1]))
    whole = {"y": np.zeros((2, 50))}
    assert our_waic(model, {"rho": rho}, log_likelihood=whole) == pytest.approx(expected)


def test_random_effects_are_integrated_for_aic_and_given_for_waic(y):
    group = np.arange(40) % 8
    with pm.Model() as model:
        u = pm.Normal("u", pm.Normal("mu"), pm.HalfNormal("tau"), shape=8)
        pm.Normal("y", u[group], 1.0, observed=y + group)
    drawn = RNG.normal(np.arange(8) + 2, 0.3, (2, 50, 8))
    table = oc.criteria({"a": model}, idata={"a": from_dict({"posterior": {"u": drawn}})})
    assert table.loc["a", "waic"] == pytest.approx(
        waic_of(stats.norm.logpdf(y + group, drawn[..., group]))
    )
    assert table.loc["a", "aic"] == pytest.approx(-oc.fit(model).aic / 2)
    assert any("different questions" in note for note in table.notes)


def test_a_trace_of_something_else_leaves_its_cells_empty(y, normal_trace):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu") * pm.Data("x", y[::-1]), pm.HalfNormal("sigma"), observed=y)
    cases = {
        "not of the observations": normal_trace(y + 1),
        "other values of 'y'": normal_trace(y + 1, log_likelihood=None),
        "no 'sigma'": normal_trace(y, sigma=1.0, log_likelihood=None),
        "pm.set_data": normal_trace(y, log_likelihood=None, constant_data={"x": -y}),
    }
    table = oc.criteria(dict.fromkeys(cases, model), idata=cases, penalties=["aic", "loo"])
    assert np.isfinite(table["aic"]).all()
    assert table["loo"].isna().all()
    assert all(words in table.reasons.loc[words, "loo"] for words in cases)


def test_every_model_that_cannot_be_read_is_named(coins):
    with pm.Model() as empty:
        pm.Normal("mu")
    with pytest.raises(oc.UnsupportedModelError, match=r"(?s)'first'.*'second'"):
        oc.criteria({"first": empty, **coins, "second": empty})


def test_a_column_can_be_added(coins):
    table = oc.criteria(coins, penalties="aic")
    table.insert(0, "decision", pd.Series({"biased": -2.0, "fair": -1.0}))
    assert table.best.to_dict() == {"decision": "fair", "aic": "biased"}
    table["remark"] = "text"
    assert "remark" in repr(table)


def test_bad_arguments(coins, traces):
    with pytest.raises(TypeError, match="idata"):
        oc.criteria(traces)
    with pytest.raises(TypeError, match="map each model"):
        oc.criteria(coins, idata=traces["free"])
    with pytest.raises(ValueError, match="'free'"):
        oc.criteria(coins, idata=traces)
    with pytest.raises(ValueError, match="Unknown penalty"):
        oc.criteria(coins, penalties=["dic"])
