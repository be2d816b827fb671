"""Frequency weights give what the repeated rows give, and `n` changes only the penalties."""

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_occam as oc

RNG = np.random.default_rng(0)
W = np.array([3, 1, 0, 4, 2, 5, 1, 2, 6, 0, 3, 2])
ROWS = {
    "x": RNG.normal(size=12),
    "t": RNG.gamma(2, size=12),
    "y": np.array([0, 2, 50, 1, 4, 0, 3, 1, 0, 9, 5, 2]),
    "g": np.repeat(np.arange(4), 3),
    "trials": np.array([5, 6, 50, 4, 8, 3, 5, 5, 2, 9, 7, 6]),
}
REPEATED = {name: np.repeat(column, W) for name, column in ROWS.items()}
COLUMNS = ["utility", "se", "dse", "penalty", "k"]


def normal(d, slope):
    pm.Normal("t", pm.Normal("a") + slope() * d["x"], pm.HalfNormal("s"), observed=d["t"])


def poisson(d, slope):
    pm.Poisson("y", pm.math.exp(pm.Normal("a") + slope() * d["x"]), observed=d["y"])


def binomial(d, slope):
    pm.Binomial("y", d["trials"], logit_p=pm.Normal("a") + slope() * d["x"], observed=d["y"])


def inflated(d, slope):
    mean = pm.math.exp(pm.Normal("a") + slope() * d["x"])
    pm.ZeroInflatedPoisson("y", pm.Beta("psi", 1, 1), mean, observed=d["y"])


def censored(d, slope):
    time = pm.Exponential.dist(pm.math.exp(pm.Normal("a") + slope() * d["x"]))
    limit = 1.5 + d["g"] / 2
    pm.Censored("t", time, None, limit, observed=np.minimum(d["t"], limit))


def custom(d, slope):
    def log_normal(mean, size):
        return pm.math.exp(pm.Normal.dist(mean, 1, size=size))

    pm.CustomDist("t", pm.Normal("a") + slope() * d["x"], dist=log_normal, observed=d["t"])


def grouped(d, slope):
    effect = pm.Normal("u", 0, pm.HalfNormal("tau"), shape=4)[d["g"]]
    pm.Normal(
        "t",
        pm.Normal("a") + slope() * d["x"] + effect,
        pm.HalfNormal("s"),
        observed=d["t"] + d["g"],
    )


def grouped_inflated(d, slope):
    effect = pm.Normal("u", 0, 1, shape=4)[d["g"]] * pm.HalfNormal("tau")
    mean = pm.math.exp(pm.Normal("a") + slope() * d["x"] + effect)
    pm.ZeroInflatedPoisson("y", 0.8, mean, observed=d["y"] * (1 + d["g"]))


def bivariate(d, slope):
    mean = pm.Normal("a", shape=2) + slope() * d["x"][:, None]
    pm.MvNormal("v", mean, np.eye(2), observed=np.stack([d["t"], d["g"]], axis=1))


def matrix(d, slope):
    mean = pm.Normal("a", shape=2) + slope() * d["x"][:, None]
    pm.Normal("v", mean, observed=np.stack([d["t"], d["g"]], axis=1))


def build(write, data, **options):
    models = {}
    for name, slope in {"flat": lambda: 0.0, "line": lambda: pm.Normal("b")}.items():
        with pm.Model() as model:
            write(data, slope)
        models[name] = oc.Candidate(model, **options)
    return models


def both(write):
    return build(write, ROWS, weights=W), build(write, REPEATED)


def table(models, **options):
    result = oc.compare(models, random_seed=1, progressbar=False, **options)
    return result.table.sort_index()[COLUMNS].to_numpy(dtype=float)


@pytest.mark.parametrize(
    "write",
    [normal, binomial, inflated, censored, custom, grouped, grouped_inflated, bivariate, matrix],
)
def test_a_comparison_is_that_of_the_repeated_rows(write):
    weighted, repeated = both(write)
    got, want = (oc.compare(x, penalty="bic", progressbar=False) for x in (weighted, repeated))
    assert got.table[COLUMNS].to_numpy() == pytest.approx(want.table[COLUMNS].to_numpy(), abs=2e-3)
    own, other = got.fits["line"], want.fits["line"]
    assert own.n == other.n
    assert own.summary().to_numpy() == pytest.approx(
        other.summary().to_numpy(), abs=2e-3, nan_ok=True
    )
    assert np.sort(own.pointwise) == pytest.approx(np.sort(other.pointwise), abs=2e-3)
    mixed = {"flat": repeated["flat"], "line": weighted["line"]}
    assert table(mixed, penalty="bic") == pytest.approx(want.table.sort_index()[COLUMNS], abs=2e-3)


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (normal, {"penalty": "tic"}),
        (binomial, {"penalty": "tic", "unit": "row"}),
        (binomial, {"penalty": "fia"}),
        (normal, {"prior": oc.DirichletProcess(5, stats.norm(1, 2))}),
        (binomial, {"prior": oc.DirichletProcess(20, stats.bernoulli(0.8))}),
    ],
)
def test_penalties_and_priors_count_every_copy(write, options):
    weighted, repeated = both(write)
    assert table(weighted, **options) == pytest.approx(table(repeated, **options), abs=0.05)


@pytest.mark.parametrize("labels", [ROWS["g"], np.arange(12)])
def test_units_may_label_the_rows_or_their_copies(labels):
    weighted, repeated = both(normal)
    want = table(repeated, unit=np.repeat(labels, W))
    assert table(weighted, unit=labels) == pytest.approx(want, abs=1e-4)
    assert table(weighted, unit=np.repeat(labels, W)) == pytest.approx(want, abs=1e-4)


def test_nml_sums_over_the_repeated_rows():
    with pm.Model() as coin:
        pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=[0, 1])
    heads = np.arange(11)
    exact = np.log(stats.binom.pmf(heads, 10, heads / 10).sum())
    assert oc.complexity(oc.Candidate(coin, weights=[7, 3])).value == pytest.approx(exact)


@pytest.mark.parametrize("write", [poisson, censored])
def test_recovery_draws_each_copy_afresh(write):
    got, want = (
        oc.recovery(x, penalties="aic", draws=300, random_seed=1, progressbar=False).confusion
        for x in both(write)
    )
    assert got.values == pytest.approx(want.values, abs=0.1)


def test_the_posterior_bootstrap_has_the_spread_of_the_repeated_rows():
    got, want = (
        oc.posterior_bootstrap(x["line"], draws=2000, random_seed=1).posterior["b"].std()
        for x in both(normal)
    )
    assert float(got) == pytest.approx(float(want), rel=0.08)


@pytest.mark.parametrize(
    ("write", "unit"), [(normal, None), (poisson, "g"), (binomial, None), (censored, "g")]
)
def test_the_plotted_distribution_counts_every_copy(write, unit):
    got, want = (
        oc.compare(x, unit=unit and data[unit], random_seed=1).distributions.panels[0]
        for x, data in zip(both(write), (ROWS, REPEATED), strict=True)
    )
    assert got.mean == pytest.approx(want.mean)
    assert got.variance == pytest.approx(want.variance, rel=0.3, abs=1e-9)
    assert got.curves["line"] == pytest.approx(want.curves["line"], abs=0.01)


@pytest.mark.parametrize("write", [poisson, binomial])
def test_the_divergence_of_a_fit_counts_every_copy(write):
    got, want = (oc.fit(x["flat"]) for x in both(write))
    assert oc.kl_divergence(got) == pytest.approx(oc.kl_divergence(want))
    within = oc.kl_divergence(want, given=REPEATED["g"])
    for given in ROWS["g"], REPEATED["g"]:
        assert oc.kl_divergence(got, given=given) == pytest.approx(within)


def test_a_parameter_of_rows_with_no_weight_is_not_counted():
    with pm.Model() as model:
        pm.Normal("t", pm.Flat("m", shape=4)[ROWS["g"]], observed=ROWS["t"])
    fit = oc.fit(oc.Candidate(model, weights=2 * (ROWS["g"] > 0)))
    assert (fit.k, fit.n) == (3, 18)


def test_rows_with_no_weight_bound_no_parameter():
    y, top = ROWS["y"] + 0.5, {"name": "top", "initval": 99}
    with pm.Model() as uniform:
        pm.Uniform("y", 0, pm.HalfFlat(**top), observed=y)
    assert oc.fit(oc.Candidate(uniform, weights=W)).estimate["top"] == pytest.approx(5.5)
    with pm.Model() as truncated:
        pm.Truncated("y", pm.Exponential.dist(0.1), upper=pm.HalfFlat(**top), observed=y)
    assert oc.fit(oc.Candidate(truncated, weights=W)).estimate["top"] == pytest.approx(5.5)
    with pm.Model() as by_hand:
        pm.Potential("y", pm.logp(pm.Uniform.dist(0, pm.HalfFlat(**top)), y))
    with pytest.raises(oc.UnsupportedModelError, match="Drop those rows"):
        oc.fit(oc.Candidate(by_hand, weights=W, potentials={"y": "likelihood"}))


def test_huge_weights_fit_at_once_but_are_not_repeated():
    models = build(poisson, ROWS, weights=W * 10**8)
    fit = oc.fit(models["flat"])
    mean = np.average(ROWS["y"], weights=W)
    assert fit.log_likelihood == pytest.approx(10**8 * W @ stats.poisson.logpmf(ROWS["y"], mean))
    assert float(fit.pointwise.sum()) == pytest.approx(fit.log_likelihood)
    with pytest.raises(oc.UnsupportedModelError, match="the limit is 5,000,000"):
        oc.complexity(models["flat"])


@pytest.mark.parametrize(("formula", "family"), [("~ x", "gamma"), ("~ (1|g)", "gaussian")])
def test_bambis_weighted_response(formula, family):
    data = pd.DataFrame(ROWS).assign(w=W, t=lambda d: d.t + d.g)
    data.loc[4, ["x", "g"]] = np.nan
    options = {"family": family, "dropna": True, "link": "log" if family == "gamma" else None}
    model = bmb.Model(f"weighted(t, w) {formula}", data, **options)
    repeated = bmb.Model(f"t {formula}", data.loc[data.index.repeat(W)], **options)
    plain = oc.Candidate(bmb.Model(f"t {formula}", data, **options), weights=data.w[::-1])
    utility = table({0: model, 1: repeated, 2: plain}, penalty="bic")[:, 0]
    assert utility == pytest.approx(np.full(3, -oc.fit(repeated).bic / 2), abs=1e-3)
    assert model.response_term.is_weighted
    assert not model.built


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (W / 2, "whole numbers"),
        (-W, "whole numbers"),
        (0 * W, "add up to 0"),
        (W[1:], "11 values"),
        (np.ma.masked_equal(W, 4), "missing value"),
        (list("abcdefghijkl"), "must be numbers"),
    ],
)
def test_weights_that_are_not_counts_are_refused(weights, message):
    with pytest.raises(oc.UnsupportedModelError, match=f"weights.*{message}"):
        oc.fit(build(normal, ROWS, weights=weights)["flat"])


@pytest.mark.parametrize("other", [None, W + 1, W * 2, W[::-1]])
@pytest.mark.parametrize("write", [normal, grouped])
def test_candidates_with_different_weights_are_refused(write, other):
    first, second = (build(write, ROWS, weights=w)["flat"] for w in (W, other))
    with pytest.raises(oc.IncomparableError, match="`weights`"):
        oc.compare({"a": first, "b": second})


def test_a_random_effect_for_each_weighted_row_is_refused():
    with pm.Model() as model:
        noise = pm.Normal("noise", 0, pm.HalfNormal("s"), shape=12)
        pm.Poisson("y", pm.math.exp(pm.Normal("a") + noise), observed=ROWS["y"])
    with pytest.raises(oc.UnsupportedModelError, match="whether the copies of a row share it"):
        oc.fit(oc.Candidate(model, weights=W))


def test_leave_one_out_leaves_out_one_copy():
    draws = RNG.normal(0.6, 0.1, (1, 1000))
    idata = {
        "flat": xr.DataTree.from_dict({"posterior": xr.Dataset({"a": (("chain", "draw"), draws)})})
    }
    got, want = (
        oc.criteria({"flat": x["flat"]}, idata=idata, penalties=["loo", "waic"]).to_numpy()
        for x in both(poisson)
    )
    assert got == pytest.approx(want)


def test_steps_of_a_series_take_no_weights():
    with pytest.raises(oc.UnsupportedModelError, match="independent rows"):
        oc.fit(oc.Candidate(oc.markov_chain("abbaab"), weights=[2] * 6))


def test_a_declared_n_changes_the_penalties_and_not_the_prior():
    prior = oc.DirichletProcess(5, stats.norm(1, 2))
    plain, declared = build(normal, ROWS), build(normal, ROWS, n=7)
    want = oc.compare(plain, prior=prior).table.sort_index()
    result = oc.compare({**plain, "line": declared["line"]}, penalty="bic", prior=prior)
    got = result.table.sort_index()
    assert got.log_score.to_numpy() == pytest.approx(want.log_score.to_numpy())
    assert got.penalty.to_numpy() == pytest.approx(np.array([2, 3]) * np.log(7) / 2)
    assert result.with_penalty("aicc").table.penalty["line"] == pytest.approx(3 * 7 / 3)
    assert result.n == result.fits["flat"].n == 7
    fit = oc.fit(oc.Candidate(oc.markov_chain("abbaabab"), n=3))
    assert fit.bic == pytest.approx(-2 * fit.log_likelihood + 2 * np.log(3))
    with pytest.raises(oc.IncomparableError, match="different sample sizes"):
        oc.compare({"a": declared["flat"], "b": build(normal, ROWS, n=8)["line"]})


@pytest.mark.parametrize("unit", [None, np.arange(90) % 30])
def test_a_rival_may_have_its_rows_in_any_order(unit):
    rng = np.random.default_rng(5)
    x, z = rng.integers(0, 3, 90), rng.normal(size=90)
    y = (x + z > rng.logistic(1, size=90)).astype(int)
    cells, counts = np.unique(np.column_stack([x, y]), axis=0, return_counts=True)

    def logistic(y, *columns):
        with pm.Model() as model:
            slopes = pm.Flat("b", shape=len(columns))
            pm.Bernoulli("y", logit_p=pm.Flat("a") + np.column_stack(columns) @ slopes, observed=y)
        return model

    def table(small, large):
        result = oc.compare({"small": small, "large": large}, unit=unit, draws=1)
        return result.table[["utility", "se", "dse"]].to_numpy()

    weighted, large = (
        oc.Candidate(logistic(cells[:, 1], cells[:, 0]), weights=counts),
        logistic(y, x - 1.0, z),
    )
    assert table(weighted, large) == pytest.approx(table(logistic(y, x), large), abs=1e-5)
    with pytest.raises(oc.IncomparableError, match="covariates"):
        table(weighted, logistic(y, z))


def test_a_row_of_weight_zero_may_not_bound_a_potential():
    x, y = np.array([-5, 0.2, 0.5, 0.9, 1.0]), np.array([0, 1, 1, 3, 2])
    with pm.Model() as model:
        pm.Potential("y", pm.logp(pm.Poisson.dist(pm.Normal("a", 1) + pm.Normal("b") * x), y))
    with pytest.raises(oc.OccamError, match="Drop those rows"):
        oc.fit(oc.Candidate(model, potentials={"y": "likelihood"}, weights=[0, 1, 2, 1, 1]))
