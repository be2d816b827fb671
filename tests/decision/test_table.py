"""The table's columns, the penalties, and what may not change a result."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
from scipy import special

import pymc_occam as oc
from models import Y5, binomial, built, lognormal, normal, regression, with_intercept

COLUMNS = "rank utility se utility_diff dse p_best weight log_score penalty k status".split()  # noqa: SIM905


def logistic_data(seed, n=150):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2, n))
    return x, rng.random(n) < special.expit(0.3 + x[0] + 0.25 * x[1])


def nested(x, y):
    return {
        f"{size} slopes": regression("logistic", with_intercept(*x[:size]), y) for size in (1, 2)
    }


@pytest.fixture(scope="module")
def result():
    return oc.compare(nested(*logistic_data(0)), draws=100_000, random_seed=1)


def test_columns_against_a_plain_bayesian_bootstrap(result):
    table = result.table
    assert list(table.columns) == COLUMNS
    scores = np.array([result.fits[name].pointwise for name in table.index])
    weights = np.random.default_rng(2).dirichlet(np.ones(150), 50_000)
    utilities = 150 * weights @ scores.T - table["k"].to_numpy()
    np.testing.assert_allclose(
        table["utility"], [-result.fits[name].aic / 2 for name in table.index]
    )
    np.testing.assert_allclose(table["se"], utilities.std(axis=0), rtol=0.02)
    np.testing.assert_allclose(table["dse"], (utilities - utilities[:, :1]).std(axis=0), rtol=0.02)
    np.testing.assert_allclose(
        table["p_best"], np.bincount(utilities.argmax(axis=1)) / 50_000, atol=0.01
    )
    np.testing.assert_allclose(
        table["weight"], special.softmax(utilities, axis=1).mean(axis=0), atol=0.01
    )
    np.testing.assert_allclose(result.draws.std("draw"), table["se"], rtol=0.02)
    assert list(result.draws["model"]) == list(table.index)
    assert result.best in repr(result)


def test_penalties_by_name_function_and_mapping(result):
    k = pd.Series({"1 slopes": 2, "2 slopes": 3})
    expected = {
        "none": 0 * k,
        "AIC": k,
        "aicc": k + k * (k + 1) / (150 - k - 1),
        "bic": k * np.log(150) / 2,
        lambda fit: fit.k**2: k**2,
    }
    for penalty, nats in expected.items():
        other = result.with_penalty(penalty)
        np.testing.assert_allclose(other.table["penalty"].sort_index(), nats)
        assert other.fits == result.fits
    assert result.with_penalty({"1 slopes": 100, "2 slopes": -1}).best == "2 slopes"


def test_takeuchis_penalty_is_the_trace_of_the_sandwich():
    rng = np.random.default_rng(0)
    design, groups = with_intercept(rng.normal(size=200)), np.arange(200) // 5
    y = rng.negative_binomial(1, 1 / (1 + np.exp(design @ [1, 0.5])))
    peer = sm.Poisson(y, design).fit(disp=0)
    scores, models = peer.model.score_obs(peer.params), {"p": regression("poisson", design, y)}
    for unit, sums in ((None, scores), (groups, scores.reshape(40, 5, 2).sum(axis=1))):
        penalty = oc.compare(models, penalty="tic", unit=unit).table["penalty"].item()
        assert penalty == pytest.approx(np.trace(sums.T @ sums @ peer.cov_params()), rel=1e-5)
    with pytest.raises(oc.UnsupportedModelError, match="interior"):
        oc.compare({"edge": binomial(0, 10)}, penalty="tic")


def test_infinite_penalties():
    result = oc.compare({"a": normal(), "b": lognormal()}, penalty={"a": 0, "b": np.inf})
    assert result.best == "a"
    assert list(result.table.loc["b", ["utility", "p_best", "weight"]]) == [-np.inf, 0, 0]
    tiny = oc.compare({"a": normal(Y5[:3]), "b": lognormal(Y5[:3])}, penalty="aicc")
    assert tiny.best is None
    assert "n > k + 1" in repr(tiny)


def test_a_failed_fit_keeps_the_other_rows():
    saturated = regression("normal", np.eye(5), Y5)
    result = oc.compare({"saturated": saturated, "normal": normal()})
    assert result.best is None
    assert list(result.table["status"]) == ["ok", "failed"]
    assert result.table.loc["normal", "log_score"] == pytest.approx(-12.85116)
    assert "without limit" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (ValueError, {"penalty": "dic"}),
        (ValueError, {"penalty": lambda fit: np.nan}),
        (ValueError, {"penalty": {"other": 1}}),
        (TypeError, {"penalty": lambda fit: "1"}),
        (TypeError, {"penalty": 2}),
        (TypeError, {"prior": 5}),
        (ValueError, {"draws": 0}),
        (ValueError, {"draws": 10**12}),
        (ValueError, {"prior": oc.DirichletProcess(0).posterior(Y5)}),
    ],
)
def test_bad_arguments(error, options):
    with pytest.raises(error, match=next(iter(options))):
        oc.compare({"normal": normal()}, **options)


def test_one_candidate_or_none():
    assert oc.compare({"only": normal()}).table["p_best"].item() == 1
    with pytest.raises(ValueError, match="empty"):
        oc.compare({})
    with pytest.raises(TypeError, match="map names"):
        oc.compare([normal()])


def test_workers_change_nothing():
    models = nested(*logistic_data(0))
    tables = [oc.compare(models, random_seed=3, cores=cores).table for cores in (1, 2)]
    pd.testing.assert_frame_equal(*tables, check_exact=True)


@pytest.mark.parametrize("seed", range(5))
def test_order_and_units_of_covariates_change_nothing(seed):
    x, y = logistic_data(seed)
    rng = np.random.default_rng(seed)
    moved = (x + rng.normal(0, 100, (2, 1))) * 10 ** rng.uniform(-8, 8, (2, 1))
    plain = oc.compare(nested(x, y), penalty="tic", random_seed=seed).table
    other = oc.compare(
        dict(reversed(nested(moved, y).items())), penalty="tic", random_seed=seed
    ).table
    pd.testing.assert_frame_equal(plain, other, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_parametrisation_and_priors_change_nothing(seed):
    rng = np.random.default_rng(seed)
    y, (centre, width) = rng.gamma(3, 10 ** rng.uniform(-4, 4), 40), rng.lognormal(0, 2, 2)
    spellings = {
        "shape and rate": lambda: {
            "alpha": pm.HalfNormal("a", width),
            "beta": pm.Gamma("b", 2, centre),
        },
        "mean and sd": lambda: {
            "mu": pm.LogNormal("m", np.log(centre)),
            "sigma": pm.HalfCauchy("s", width),
        },
        "logarithms": lambda: dict(
            zip(("alpha", "beta"), pm.math.exp(pm.Flat("z", shape=2)), strict=True)
        ),
    }
    models = {
        name: built(lambda f=f: pm.Gamma("y", **f(), observed=y)) for name, f in spellings.items()
    }
    table = oc.compare(models, penalty="tic").table
    np.testing.assert_allclose(table[["utility_diff", "dse"]], 0, atol=1e-5)
    assert set(table["k"]) == {2}
    assert set(table["status"]) == {"ok"}
