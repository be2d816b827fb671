"""Held-out scores against loops of statsmodels fits and closed forms."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
from hierarchical import grouped
from scipy import special, stats

import pymc_occam as oc


def cv(model, **options):
    return oc.compare({"m": model}, penalty="cv", random_seed=1, **options)


def utility(model, **options):
    return cv(model, **options).table["utility"].item()


def logistic(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = sm.add_constant(rng.standard_t(4, (rows, 2)))
    y = rng.binomial(1, special.expit(x @ [0.2, 1.0, -0.5]))
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=x @ pm.Normal("b", 0, 10, shape=3), observed=y)
    return model, x, y


def by_statsmodels(x, y, labels):
    scores = np.empty(len(y))
    for out in (labels == label for label in set(labels)):
        beta = sm.Logit(y[~out], x[~out]).fit(disp=0, tol=1e-12).params
        scores[out] = stats.bernoulli(special.expit(x[out] @ beta)).logpmf(y[out])
    return scores


@pytest.mark.parametrize("rows", [50, 400])
def test_leave_one_out_and_its_error(rows):
    model, x, y = logistic(rows)
    scores, row = by_statsmodels(x, y, np.arange(rows)), cv(model).table.iloc[0]
    assert row["utility"] == pytest.approx(scores.sum(), abs=2e-4)
    assert row["se"] == pytest.approx(rows * scores.std() / np.sqrt(rows + 1), rel=1e-4)
    assert row["log_score"] == pytest.approx(sm.Logit(y, x).fit(disp=0).llf)


def test_a_normal_regression_of_many_rows_has_a_closed_form():
    rng = np.random.default_rng(1)
    x = sm.add_constant(rng.lognormal(size=(5000, 2)))
    y = x @ [1, 2, 0] + rng.standard_t(5, 5000)
    with pm.Model() as model:
        pm.Normal("y", x @ pm.Normal("b", 0, 10, shape=3), pm.HalfNormal("s"), observed=y)
    fit = sm.OLS(y, x).fit()
    errors = fit.get_influence().resid_press
    scales = np.sqrt((fit.ssr - fit.resid * errors) / 4999)
    assert utility(model) == pytest.approx(stats.norm(0, scales).logpdf(errors).sum(), abs=1e-3)


def test_folds_by_label_and_by_number():
    model, x, y = logistic(60)
    labels = np.array(list("abcde"))[np.arange(60) % 5]
    expected = by_statsmodels(x, y, labels).sum()
    for given in ({"folds": labels}, {"folds": pd.Series(labels)}, {"unit": labels}):
        assert utility(model, **given) == pytest.approx(expected, abs=1e-5)
    assert utility(model, folds=60) == pytest.approx(utility(model), abs=1e-6)
    assert utility(model, folds=5) == utility(model, folds=5) != utility(model)
    with pytest.raises(ValueError, match="from 2 to 60"):
        cv(model, folds=61)
    with pytest.raises(ValueError, match="held out whole"):
        cv(model, folds=np.arange(60) % 2, unit=labels)
    with pytest.raises(ValueError, match="only to the penalty"):
        oc.compare({"m": model}, folds=5)


def test_counts_and_weights_are_left_out_a_trial_at_a_time():
    trials = 7 * np.log(6 / 19) + 13 * np.log(12 / 19)
    with pm.Model() as count:
        pm.Binomial("y", 20, pm.Beta("p", 1, 1), observed=7)
    with pm.Model() as table:
        pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=[1, 0])
    assert utility(count) == pytest.approx(trials + np.log(special.comb(20, 7)), abs=1e-5)
    assert utility(oc.Candidate(table, weights=[7, 13])) == pytest.approx(trials, abs=1e-5)
    assert utility(oc.categorical("a" * 7 + "b" * 13)) == pytest.approx(trials, abs=1e-5)


def test_random_effects_are_held_out_by_group():
    result, total = cv(grouped.build(lambda: grouped.normal(grouped.centred()[grouped.group]))), 0
    for out in grouped.by_group.T.astype(bool):
        fit = sm.MixedLM(grouped.y[~out], grouped.design[~out], grouped.group[~out]).fit(reml=False)
        cov = fit.scale * np.eye(out.sum()) + fit.cov_re[0, 0]
        mean = grouped.design[out] @ fit.fe_params
        total += stats.multivariate_normal(mean, cov).logpdf(grouped.y[out])
    assert result.unit == "group"
    assert result.table["utility"].item() == pytest.approx(total, abs=0.01)


def test_an_unseen_level_is_named():
    level = np.append(np.arange(12) % 2, 2)
    with pm.Model(coords={"level": list("abc")}) as model:
        means = pm.Normal("mean", 0, 10, dims="level")
        pm.Normal("y", means[level], pm.HalfNormal("s"), observed=np.sin(np.arange(13)))
    result = cv(model)
    assert (result.best, result.table["status"].item()) == (None, "failed")
    assert "1 of 13 rows (12) no data are left on 'mean[c]'" in " ".join(result.notes)


@pytest.mark.parametrize("case", ["box", "link", "support", "category"])
def test_an_outcome_that_the_refit_rules_out_scores_minus_infinity(case):
    y = np.arange(10) == 3
    with pm.Model() as model:
        if case == "box":
            pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=y)
        elif case == "link":
            pm.Bernoulli(
                "y",
                logit_p=pm.Normal("a") + pm.Normal("b") * (np.arange(10) % 2),
                observed=y | (np.arange(10) % 4 == 0),
            )
        elif case == "support":
            pm.Uniform("y", 0, pm.HalfFlat("top", initval=5), observed=y + np.linspace(0.1, 1, 10))
        else:
            pm.Categorical(
                "y", pm.Dirichlet("p", np.ones(3)), observed=np.where(y, 2, np.arange(10) % 2)
            )
    result = cv(model)
    assert result.table["utility"].item() == -np.inf
    assert "1 of 10 rows (3)" in " ".join(result.notes)


def test_a_series_is_refused():
    with pm.Model() as model:
        y = np.sin(np.arange(30.0))
        pm.AR("y", pm.Normal("r", shape=1), 1, init_dist=pm.Normal.dist(), observed=y)
    with pm.Model() as lagged:
        pm.Normal("y", pm.Normal("r") * y[:-1], 1, observed=y[1:])
    for series in (model, lagged, oc.markov_chain("abbabaabbb")):
        with pytest.raises(oc.UnsupportedModelError, match="snml"):
            cv(series)


def test_it_joins_the_other_penalties():
    model, _, y = logistic(50)
    models = {"a": model}
    with pm.Model() as models["b"]:
        pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=y)
    aic, held = (oc.compare(models, penalty=x, random_seed=1) for x in ("aic", "cv"))
    assert (held.table["dse"] != aic.table["dse"]).any()
    pd.testing.assert_frame_equal(aic.with_penalty("cv").table, held.table)
    for result in (held, oc.from_datatree(held.to_datatree())):
        pd.testing.assert_frame_equal(result.with_penalty("aic").table, aic.table)
        pd.testing.assert_frame_equal(result.with_penalty("cv").table, held.table)
    column = oc.criteria(models, penalties=["aic", "cv"])["cv"]
    np.testing.assert_allclose(column[held.table.index], held.table["utility"])


def test_recovery_holds_out_each_unit_of_each_data_set():
    """A free mean wins if its mean square error of prediction is lower, which the data decide."""
    y = np.linspace(-1, 1, 6)
    with pm.Model() as fixed:
        pm.Normal("y", 0, 1, observed=y)
    with pm.Model() as free:
        pm.Normal("y", pm.Normal("mu"), 1, observed=y)
    found = oc.recovery({"fixed": fixed, "free": free}, penalties="cv", draws=4000, random_seed=1)
    share = found.confusion.sel(penalty="cv", true="fixed", chosen="free").item()
    assert share == pytest.approx(stats.f(1, 5).sf(5 * (1.2**2 - 1)), abs=0.02)


@pytest.mark.parametrize("tabulated", [False, True])
def test_recovery_holds_out_trials(tabulated):
    with pm.Model() as fair:
        pm.Binomial("y", 12, 0.5, observed=6) if not tabulated else pm.Bernoulli(
            "y", 0.5, observed=[0, 1]
        )
    with pm.Model() as free:
        p = pm.Beta("p", 1, 1)
        pm.Binomial("y", 12, p, observed=6) if not tabulated else pm.Bernoulli(
            "y", p, observed=[0, 1]
        )
    weights = [6, 6] if tabulated else None
    models = {
        "fair": oc.Candidate(fair, weights=weights),
        "free": oc.Candidate(free, weights=weights),
    }
    k = np.arange(13)
    held_out = sum(special.xlogy(x, np.maximum(x - 1, 0) / 11) for x in (k, 12 - k))
    expected = stats.binom(12, 0.5).pmf(k) @ (held_out > 12 * np.log(0.5))
    found = oc.recovery(models, penalties="cv", draws=2000, random_seed=1)
    assert found.confusion.sel(true="fair", chosen="free").item() == pytest.approx(
        expected, abs=0.025
    )


def test_a_refit_whose_scale_collapses_scores_minus_infinity():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=[1.0, 1, 1, 2])
    assert utility(model) == -np.inf


def test_labelled_folds_hold_out_whole_rows_of_trials():
    hits, folds = np.array([3, 7, 4, 9]), np.array(["a", "b", "a", "b"])
    with pm.Model() as model:
        pm.Binomial("y", 10, pm.Beta("p", 1, 1), observed=hits)
    others = [hits[folds != fold].mean() / 10 for fold in folds]
    expected = stats.binom.logpmf(hits, 10, others).sum()
    assert utility(model, folds=folds) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("prior", [pm.DiscreteUniform, pm.Uniform])
def test_a_held_out_row_does_not_choose_its_side_of_a_change_point(prior):
    t = np.arange(30)
    y, folds = np.random.default_rng(0).normal(2.0 * (t > 14)), t % 5
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + pm.Normal("b") * (t > prior("c", 3, 26)), 1, observed=y)

    def held_out(kept):
        sides = t > t[3:26, None]
        means = (np.where(x, y[kept & x].mean(), y[kept & ~x].mean()) for x in sides)
        best = min(means, key=lambda mean: np.sum((y - mean)[kept] ** 2))
        return stats.norm(best).logpdf(y)[~kept].sum()

    expected = sum(held_out(folds != fold) for fold in range(5))
    assert utility(model, folds=folds) == pytest.approx(expected, abs=1e-4)
