"""A result claims only what the data carry, and a refusal says all that is wrong."""

import importlib.util
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from scipy import stats
from statsmodels.tools.numdiff import approx_hess

import pymc_occam as oc
from models import binomial, built, lognormal, normal, regression, with_intercept
from pymc_occam.report.text import verdict


def said(candidates, **options):
    return verdict(oc.compare(candidates, random_seed=1, **options).ranking)


def skewed(n):
    y = np.random.default_rng(0).lognormal(0, 1, n)
    return {"normal": normal(y), "lognormal": lognormal(y)}


@pytest.mark.parametrize(
    ("n", "unit"),
    [(19, None), (200, np.arange(200) % 2), (200, np.minimum(np.arange(200), 30))],
    ids=["few rows", "two clusters", "one cluster holds most rows"],
)
def test_few_units_give_no_probability(n, unit):
    result = oc.compare(skewed(n), unit=unit, random_seed=1)
    text = verdict(result.ranking)
    assert "too few" in text
    assert "%" not in text
    assert result.table["p_best"].notna().all()
    assert verdict(oc.from_datatree(result.to_datatree()).ranking) == text


def test_twenty_units_do():
    assert "%" in said(skewed(20))


def test_a_gap_that_is_all_penalty():
    y = np.tile([2, 3, 3, 4], 10)
    poisson = built(lambda: pm.Poisson("y", pm.HalfNormal("m"), observed=y))
    negbin = built(
        lambda: pm.NegativeBinomial("y", pm.HalfNormal("m"), pm.HalfNormal("a"), observed=y)
    )
    text = said({"poisson": poisson, "negbin": negbin})
    assert "all penalty" in text
    assert "±" not in text


def test_a_winner_that_shares_its_chances_with_a_twin_is_explained():
    y = np.random.default_rng(1).normal(size=60)
    y -= y.mean()

    def centred_at(mean):
        return built(lambda: pm.Normal("y", mean, 1, observed=y))

    text = said({"middle": centred_at(0), "left": centred_at(-0.05), "right": centred_at(0.05)})
    assert text.startswith("middle is best")
    assert "is highest more often" in text


def means_by(group, y):
    size = int(group.max()) + 1
    return built(
        lambda: pm.Normal("y", pm.Flat("m", shape=size)[group], pm.HalfNormal("s"), observed=y)
    )


def test_tic_charges_a_parameter_that_belongs_to_one_unit():
    group, y = np.repeat(np.arange(40), 5), np.random.default_rng(0).normal(size=200)
    result = oc.compare(
        {"pooled": normal(y), "means": means_by(group, y)}, penalty="tic", unit=group
    )
    residuals = y - (np.bincount(group, y) / 5)[group]
    for_scale = np.sum(np.bincount(group, residuals**2 / residuals.var() - 1) ** 2) / 400
    assert result.table.loc["means", "penalty"] == pytest.approx(40 + for_scale, abs=1e-3)
    assert result.best == "pooled"
    assert any("40 of the parameters" in note for note in result.notes)


def test_tic_is_refused_where_two_units_share_each_parameter():
    y = np.random.default_rng(0).normal(size=200)
    with pytest.raises(oc.UnsupportedModelError, match="so few rows"):
        oc.compare({"pairs": means_by(np.arange(200) // 2, y)}, penalty="tic")


def test_tic_of_an_estimate_near_a_bound():
    kicks = np.repeat(range(5), [109, 65, 22, 3, 1])
    with pm.Model() as model:
        pm.ZeroInflatedPoisson("y", pm.Beta("psi", 1, 1), pm.HalfFlat("mu"), observed=kicks)
    peer = sm.ZeroInflatedPoisson(kicks, np.ones((200, 1))).fit(
        disp=0, method="nm", xtol=1e-9, maxiter=999
    )
    scores = peer.model.score_obs(peer.params)
    trace = np.trace(
        np.linalg.solve(-approx_hess(peer.params, peer.model.loglike), scores.T @ scores)
    )
    penalty = oc.compare({"m": model}, penalty="tic").table["penalty"].item()
    assert penalty == pytest.approx(trace, abs=0.01)


def test_tic_of_a_wrong_model_with_heavy_tails_is_still_the_sandwich():
    rng = np.random.default_rng(0)
    design, y = with_intercept(*rng.normal(size=(6, 120))), rng.negative_binomial(0.4, 0.1, 120)
    peer = sm.Poisson(y, design).fit(disp=0, cov_type="HC0")
    trace = np.trace(peer.cov_params() @ -peer.model.hessian(peer.params))
    result = oc.compare({"poisson": regression("poisson", design, y)}, penalty="tic")
    assert result.table["penalty"].item() == pytest.approx(trace, rel=1e-4)


@pytest.mark.parametrize("sign", [1, -1], ids=["right", "left"])
def test_the_true_model_of_censored_times_stays_in_the_band(sign):
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    life, follow_up = rng.normal(10 + 2 * x), rng.normal(10 + 2 * x, 2)
    t, event = sign * np.minimum(life, follow_up), life < follow_up
    limits = (None, np.where(event, sign * np.inf, t))[::sign]

    def declare():
        mean = pm.Normal("a") + pm.Normal("b") * x
        pm.Censored("t", pm.Normal.dist(mean, pm.HalfNormal("s")), *limits, observed=t)

    [panel] = oc.compare({"true": built(declare)}, random_seed=1).distributions.panels
    peer = stats.ecdf(stats.CensoredData.right_censored(sign * t, ~event)).cdf
    expected = peer.evaluate(panel.x) if sign > 0 else 1 - peer.evaluate(-panel.x - 1e-9)
    np.testing.assert_allclose(panel.mean, expected, atol=1e-9)
    lower, upper = panel.band(0.99)
    middle = (panel.mean > 0.05) & (panel.mean < 0.95)
    assert ((lower < panel.curves["true"]) & (panel.curves["true"] < upper))[middle].all()


def test_sensitivity_keeps_the_caveat_on_nml_when_its_grid_starts_at_zero():
    coins = {"fair": binomial(16, 20, 0.5), "biased": binomial(16, 20)}
    result = oc.sensitivity(coins, pm.Bernoulli.dist(0.5), [0, 5], penalty="nml")
    assert any(note.startswith("At c = 5:") and "not log NML" in note for note in result.notes)


def test_equal_notes_are_merged():
    y = np.array([1.0, 2, np.nan, 4, 10])
    with pytest.warns(pm.exceptions.ImputationWarning):
        candidates = {"a": normal(y), "b": lognormal(y)}
    assert oc.compare(candidates).notes == ("a, b: Missing values of 'y' are left out: 1.",)


def test_a_result_outlives_its_executor():
    with ThreadPoolExecutor() as executor:
        result = oc.compare({"a": binomial(20, 30), "b": binomial(20, 30, 0.5)}, executor=executor)
    assert (
        pickle.loads(pickle.dumps(result)).with_penalty("nml").best
        == result.with_penalty("nml").best
    )


def test_all_refused_candidates_are_named_at_once():
    with pytest.raises(oc.UnsupportedModelError, match="(?s)'first'.*'third'"):
        oc.compare({"first": pm.Model(), "second": normal(), "third": pm.Model()})


@pytest.mark.skipif(importlib.util.find_spec("jax") is not None, reason="JAX is installed")
def test_a_missing_backend():
    with pytest.raises(oc.OccamError, match="needs JAX"):
        oc.fit(normal(), backend="jax")


def test_a_damaged_file(tmp_path):
    path, tree = tmp_path / "saved.nc", oc.compare(skewed(30), draws=50).to_datatree()
    tree.to_netcdf(path)
    whole = path.read_bytes()
    for damaged in (b"", whole[: len(whole) // 2], b"not a comparison"):
        path.write_bytes(damaged)
        with pytest.raises(oc.OccamError, match="could not be read"):
            oc.from_datatree(path)
    tree["evidence"]["log_score"].values[0] += 1
    with pytest.raises(oc.OccamError, match="damaged"):
        oc.from_datatree(tree)


def test_a_lead_within_the_error_of_the_scores_names_no_winner():
    result = oc.compare(skewed(30), draws=10)
    gap = -result.table["utility_diff"].iloc[1]
    for error, best in ((gap / 10, "lognormal"), (gap, None)):
        scores = replace(result.ranking.scores, log_score_error=np.array([0.0, error]))
        rough = replace(result, ranking=replace(result.ranking, scores=scores))
        assert rough.best == best
        assert ("No model is called best" in str(rough)) == (best is None)
