"""LOO and the evidence straight from a model, against closed forms and grids."""

import numpy as np
import pymc as pm
import pytest
from posterior import exact
from scipy import special, stats

import pymc_occam as oc
from pymc_occam.posterior import approximation


def scored(model, penalty, seed=1, **options):
    return oc.compare({"m": model}, penalty=penalty, random_seed=seed, **options)


@pytest.mark.parametrize("case", exact.CASES)
def test_loo_and_evidence(case):
    known = exact.CASES[case]()
    loo = scored(known.model, "loo", unit=known.unit)
    evidence = loo.with_penalty("evidence").table.iloc[0]
    assert loo.table["utility"].item() == pytest.approx(known.loo, abs=0.2)
    assert (
        abs(loo.table["utility"].item() - known.loo) < 3 * loo.table["penalty_mcse"].item() + 0.02
    )
    assert evidence["utility"] == pytest.approx(known.evidence, abs=0.05)
    assert loo.table["status"].item() == evidence["status"] == "ok"


@pytest.mark.parametrize("by_group", [False, True])
def test_the_penalty_counts_random_effects_as_arviz_does(by_group):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(20), 10)
    y = rng.normal(0, 2, 20)[group] + rng.normal(size=200)
    with pm.Model() as model:
        means = pm.Normal("means", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 3), shape=20)
        pm.Normal("y", means[group], pm.HalfNormal("sigma", 3), observed=y)
    result = scored(model, "loo", unit=group if by_group else None)
    drawn = result.posteriors["m"].posterior
    terms = stats.norm.logpdf(
        y, drawn["means"].values[..., group], drawn["sigma"].values[..., None]
    )
    terms = terms.reshape(4000, 20 if by_group else 200, -1).sum(axis=2)
    lppd = np.sum(special.logsumexp(terms, axis=0) - np.log(4000))
    for ranked in (result, oc.from_datatree(result.to_datatree()).with_penalty("waic")):
        row = ranked.table.iloc[0]
        assert row["log_score"] == pytest.approx(lppd, abs=0.7)
        assert row["penalty"] == pytest.approx(lppd - row["utility"], abs=0.7)
        assert ranked.draws.mean() == pytest.approx(row["utility"], abs=1)


@pytest.mark.parametrize("penalty", ["loo", "evidence"])
def test_the_stated_error_covers(penalty):
    known = exact.regression(rows=20, columns=2)
    rows = [scored(known.model, penalty, seed, draws=1).table.iloc[0] for seed in range(40)]
    z = np.array([(x["utility"] - getattr(known, penalty)) / x["penalty_mcse"] for x in rows])
    assert np.mean(np.abs(z) < 2) >= 0.85
    assert 0.7 < z.std() < 1.4


@pytest.mark.parametrize("case", ["regression", "mixture", "centred schools"])
def test_tempering_gives_the_same(case, monkeypatch):
    monkeypatch.setattr(approximation, "_MOST_COORDINATES", 0)
    known = exact.CASES[case]()
    result = scored(known.model, "evidence")
    assert result.table["penalty_method"].item() == "tempering"
    assert result.table["utility"].item() == pytest.approx(known.evidence, abs=0.1)
    assert result.with_penalty("loo").table["utility"].item() == pytest.approx(known.loo, abs=0.3)


def test_the_sampler_gives_the_same(monkeypatch):
    for limit in ("_MOST_COORDINATES", "_FEW_COORDINATES"):
        monkeypatch.setattr(approximation, limit, 0)
    known = exact.wide_regression()
    result = scored(known.model, "loo", cores=1, progressbar=False)
    assert result.table[["penalty_method", "status"]].iloc[0].tolist() == ["pm.sample", "ok"]
    assert result.table["utility"].item() == pytest.approx(known.loo, abs=0.3)
    evidence = result.with_penalty("evidence").table["utility"].item()
    assert evidence == pytest.approx(known.evidence, abs=0.1)


def test_the_parts_of_the_evidence_and_of_waic():
    y = np.random.default_rng(0).normal(1, 1, 30)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 2), 1, observed=y)
    variance = 1 / (30 + 1 / 4)
    mean = variance * y.sum()
    result = scored(model, "evidence", mcse=0.002)
    row = result.table.iloc[0]
    kl = (variance / 4 + mean**2 / 4 - 1 - np.log(variance / 4)) / 2
    assert row["penalty"] == pytest.approx(kl, abs=0.05)
    assert row["penalty_mcse"] <= 0.002
    lppd = stats.norm(mean, np.sqrt(1 + variance)).logpdf(y).sum()
    p_waic = np.sum(variance * (y - mean) ** 2 + variance**2 / 2)
    waic = result.with_penalty("waic").table.iloc[0]
    assert (waic["log_score"], waic["penalty"]) == pytest.approx((lppd, p_waic), abs=0.02)


def test_a_model_with_no_parameters_is_exact():
    with pm.Model() as model:
        pm.Poisson("y", 2, observed=[1, 3, 0])
    for penalty in ("loo", "waic", "evidence"):
        row = scored(model, penalty).table.iloc[0]
        assert row["utility"] == pytest.approx(stats.poisson(2).logpmf([1, 3, 0]).sum())
        assert (row["penalty_method"], row["penalty_mcse"]) == ("exact", 0)


def test_a_single_count_has_an_evidence_and_no_loo():
    with pm.Model() as model:
        pm.Binomial("y", 20, pm.Beta("p", 2, 3), observed=14)
    expected = stats.betabinom(20, 2, 3).logpmf(14)
    assert scored(model, "evidence").table["utility"].item() == pytest.approx(expected, abs=0.03)
    with pytest.raises(oc.UnsupportedModelError, match="one unit"):
        scored(model, "loo")


def test_weights_equal_repeated_rows():
    values, weights = np.arange(5), np.array([3, 6, 4, 0, 2])
    with pm.Model() as table:
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=values)
    with pm.Model() as rows:
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=np.repeat(values, weights))
    weighted = oc.Candidate(table, weights=weights)
    for penalty in ("loo", "evidence"):
        both = oc.compare({"a": weighted, "b": rows}, penalty=penalty, random_seed=1).table
        alone = scored(weighted, penalty).table
        assert np.ptp([*both["utility"], *alone["utility"]]) < 0.08


def test_a_row_given_the_one_other_in_its_group():
    rng, grid = np.random.default_rng(0), np.linspace(-6, 8, 1401)[:, None, None]
    y = rng.poisson(np.exp(rng.normal(2, 1, (100, 1))), (100, 2))
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(pm.Normal("u", 2, 1, shape=(100, 1))), observed=y)
    prior, rows = stats.norm(2, 1).logpdf(grid), stats.poisson(np.exp(grid)).logpmf(y)
    both = special.logsumexp(prior + rows.sum(axis=2, keepdims=True), axis=0)
    expected = np.sum(both - special.logsumexp(prior + rows, axis=0))
    found = scored(oc.Candidate(model, latent=["u"]), "loo").table["utility"].item()
    assert found == pytest.approx(expected, abs=0.02)


def test_a_row_given_its_group_under_gamma_effects():
    rng = np.random.default_rng(0)
    y = rng.poisson(rng.gamma(3, 1, (15, 1)), (15, 3))
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("u", 3, 1, shape=(15, 1)), observed=y)
    expected = stats.nbinom(3 + y.sum(axis=1, keepdims=True) - y, 3 / 4).logpmf(y).sum()
    found = scored(oc.Candidate(model, latent=["u"]), "loo").table["utility"].item()
    assert found == pytest.approx(expected, abs=0.01)


def test_skewed_effects_are_drawn_with_their_tails():
    rng, grid = np.random.default_rng(0), np.linspace(-14, 14, 1401)[:, None]
    y = rng.binomial(1, special.expit(rng.normal(0, 2.5, (100, 1))), (100, 4))
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("u", 0, 2.5, shape=(100, 1)), observed=y)
    tree = scored(oc.Candidate(model, latent=["u"]), "loo").posteriors["m"]
    logs = stats.norm(0, 2.5).logpdf(grid) + stats.binom(4, special.expit(grid)).logpmf(y.sum(1))
    shares = special.softmax(logs, axis=0)
    mean = np.sum(shares * grid, axis=0)
    z = (tree.posterior["u"].values[..., 0] - mean) / np.sqrt(
        np.sum(shares * (grid - mean) ** 2, 0)
    )
    assert (z[..., y.all(axis=1)].mean(), z.std()) == pytest.approx((0, 1), abs=0.015)
