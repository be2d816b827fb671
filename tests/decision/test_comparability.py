"""Candidates are matched by their data's values, on common units."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
from scipy import special

import pymc_occam as oc
from models import Y5, bernoulli, binomial, built, lognormal, normal, poisson

COUNTS = [0, 0, 0, 0, 1]
SERIES = sm.tsa.arma_generate_sample(
    [1, -0.5], [1], 60, distrvs=np.random.default_rng(0).standard_normal
)
PAIRS = np.random.default_rng(0).normal(size=(30, 2)) @ [[1, 0.6], [0, 1]]


def censored(limit):
    law = lambda: pm.Exponential.dist(pm.HalfNormal("rate"))  # noqa: E731
    return built(lambda: pm.Censored("y", law(), None, limit, observed=Y5))


def autoregression(order):
    first = pm.Normal.dist(shape=order)
    return built(
        lambda: pm.AR(
            "y", pm.Normal("rho", shape=order), pm.HalfNormal("s"), init_dist=first, observed=SERIES
        )
    )


def joint():
    with pm.Model() as model:
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=1, sd_dist=pm.HalfNormal.dist())
        pm.MvNormal("y", pm.Normal("mu", shape=2), chol=chol, observed=PAIRS)
    return model


def separate(dims, order=(0, 1)):
    with pm.Model(coords={"person": range(30)}) as model:
        for i in order:
            pm.Normal(
                f"y{i}",
                pm.Normal(f"mu{i}"),
                pm.HalfNormal(f"s{i}"),
                observed=PAIRS[:, i],
                dims=dims,
            )
    return model


def logged(jacobian, y=Y5):
    return oc.Candidate(normal(np.log(y)), log_jacobian=jacobian)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (lambda: poisson(COUNTS), lambda: normal(COUNTS), "probability mass.*density"),
        (normal, lambda: normal(np.log(Y5)), "log_jacobian"),
        (normal, lambda: logged(np.log(Y5)), "does not connect"),
        (normal, lambda: logged(-np.log(Y5[::-1]), Y5[::-1]), "does not connect"),
        (normal, lambda: normal(Y5[:4]), "5 values against 4|4 values against 5"),
        (normal, lambda: normal(Y5[::-1]), "different order"),
        (normal, lambda: normal(Y5 + 1e-3 * (Y5 == 3)), "position 2"),
        (lambda: poisson([10**8, 5]), lambda: poisson([10**8 + 1, 5]), "different data"),
        (lambda: censored(10), lambda: censored(None), "same censoring"),
        (lambda: bernoulli(COUNTS), lambda: binomial(1, 5), "aggregated"),
    ],
)
def test_incomparable(first, second, message):
    with pytest.raises(oc.IncomparableError, match=message):
        oc.compare({"a": first(), "b": second()})


def test_a_linear_change_of_units_with_its_jacobian():
    scaled = oc.Candidate(normal(1000 * Y5 + 3), log_jacobian=np.log(1000))
    table = oc.compare({"plain": normal(), "scaled": scaled, "log": lognormal()}).table
    assert table.loc["scaled", "utility"] == pytest.approx(table.loc["plain", "utility"])


@pytest.mark.parametrize("penalty", ["aic", "aicc", "bic", "tic"])
def test_aggregated_counts_match_one_row_per_trial(penalty):
    x, trials, hits = np.array([-1.0, 0, 1, 2]), np.array([10, 25, 8, 12]), np.array([2, 11, 6, 12])
    rows_x = np.repeat(x, trials)
    rows_y = np.concatenate([np.arange(n) < s for n, s in zip(trials, hits, strict=True)])

    def logit(x, slope):
        return pm.Normal("a") + (pm.Normal("b") * x if slope else 0 * x)

    counts = {
        s: built(lambda s=s: pm.Binomial("y", trials, logit_p=logit(x, s), observed=hits))
        for s in (0, 1)
    }
    rows = {
        s: built(lambda s=s: pm.Bernoulli("y", logit_p=logit(rows_x, s), observed=rows_y))
        for s in (0, 1)
    }
    by_count, by_row = (oc.compare(models, penalty=penalty) for models in (counts, rows))
    assert (by_count.n, by_count.unit, by_row.n) == (55, "trial", 55)
    columns = ["se", "utility_diff", "dse", "penalty"]
    np.testing.assert_allclose(by_count.table[columns], by_row.table[columns], rtol=1e-6)
    coefficients = np.log(special.comb(trials, hits)).sum()
    np.testing.assert_allclose(
        by_count.table["log_score"] - by_row.table["log_score"], coefficients
    )


def test_a_multinomial_matches_its_categorical_rows():
    counts, fixed = np.array([5, 0, 9]), [0.2, 0.3, 0.5]

    def models(observe):
        return {
            "free": built(lambda: observe(pm.Dirichlet("p", np.ones(3)))),
            "fixed": built(lambda: observe(fixed)),
        }

    by_count = oc.compare(
        models(lambda p: pm.Multinomial("y", 14, p, observed=counts)), penalty="bic"
    )
    by_row = oc.compare(
        models(lambda p: pm.Categorical("y", p, observed=np.repeat(range(3), counts))),
        penalty="bic",
    )
    columns = ["utility_diff", "dse", "penalty"]
    np.testing.assert_allclose(by_count.table[columns], by_row.table[columns], atol=1e-7)


def test_the_unit_is_the_row_once_a_candidate_does_not_factorise_by_trial():
    y = np.array([1, 9, 5, 2, 8, 10])
    mixed = built(
        lambda: pm.BetaBinomial("y", pm.HalfNormal("a"), pm.HalfNormal("b"), 10, observed=y)
    )
    result = oc.compare(
        {"binomial": binomial(y, 10), "mixed": mixed, "poisson": poisson(y)}, penalty="bic"
    )
    assert (result.unit, result.n) == ("row", 6)
    assert result.table.loc["binomial", "penalty"] == pytest.approx(np.log(6) / 2)
    scores = result.fits["binomial"].pointwise.values
    assert result.table.loc["binomial", "se"] == pytest.approx(6 * scores.std() / np.sqrt(7))


def test_variables_that_share_a_dim_are_one_unit_and_match_a_vector():
    assert (oc.fit(separate("person")).n, oc.fit(separate(None)).n) == (30, 60)
    models = {"joint": joint(), "shared": separate("person", (1, 0)), "stacked": separate(None)}
    result = oc.compare(models | {"matrix": normal(PAIRS)})
    assert (result.n, result.unit) == (30, "row")
    gains = result.fits["joint"].pointwise.values - result.fits["shared"].pointwise.values
    assert result.best == "joint"
    np.testing.assert_allclose(
        result.table.loc[["shared", "stacked"], "dse"], 30 * gains.std() / np.sqrt(31)
    )


def test_series_of_different_order_are_fitted_on_the_same_steps():
    models = {"white": normal(SERIES), 1: autoregression(1), 3: oc.fit(autoregression(3))}
    result = oc.compare(models, unit=np.arange(60) // 10)
    assert (result.n, result.unit) == (57, "group")
    for order in (1, 3):
        peer = sm.tsa.AutoReg(SERIES, order, trend="n", hold_back=3).fit()
        assert result.table.loc[order, "log_score"] == pytest.approx(peer.llf)
    assert result.fits["white"].estimate["mu"] == pytest.approx(SERIES[3:].mean())


def test_a_series_matches_the_regression_on_its_lag():
    lagged = built(
        lambda: pm.Normal(
            "y", pm.Normal("r") * SERIES[:-1], pm.HalfNormal("s"), observed=SERIES[1:]
        )
    )
    table = oc.compare({"ar": autoregression(1), "lagged": lagged}).table
    assert list(table["p_best"]) == [0.5, 0.5]


@pytest.mark.parametrize(
    "hold", [list, np.array, pd.Categorical, lambda x: pd.Series(x, index=[9, 3, 1, 0, 7])]
)
def test_labels_make_groups_the_unit(hold):
    result = oc.compare({"normal": normal(), "log": lognormal()}, unit=hold(list("abbca")))
    sums = pd.Series(result.fits["log"].pointwise.values).groupby(list("abbca")).sum()
    assert (result.unit, result.n) == ("group", 5)
    assert result.table.loc["log", "se"] == pytest.approx(3 * sums.std(ddof=0) / 2)


@pytest.mark.parametrize("unit", ["trial", [1, 2], ["a", "b", None, "a", "b"]])
def test_bad_units(unit):
    with pytest.raises(ValueError, match="unit"):
        oc.compare({"normal": normal()}, unit=unit)


def test_a_gaussian_process_is_ranked_without_uncertainty():
    x = np.linspace(0, 1, 60)[:, None]
    with pm.Model() as process:
        covariance = pm.HalfNormal("eta") ** 2 * pm.gp.cov.Exponential(1, 0.02)
        pm.gp.Marginal(cov_func=covariance).marginal_likelihood("y", x, SERIES, 0.3)
    result = oc.compare({"process": process, "white": normal(SERIES)}, penalty="bic")
    assert (result.best, result.n) == ("process", 60)
    assert result.table[["se", "dse", "p_best", "weight"]].isna().all(axis=None)
    assert "one unit" in " ".join(result.notes)
