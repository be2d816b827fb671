"""The ways in which PyMC users declare models and hold data."""

import pickle
import warnings

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from pymc.model.transform.optimization import freeze_dims_and_data, freeze_model
from scipy import stats

import pymc_occam as oc
from models import Y5, built, normal, regression, with_intercept

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")

NORMAL_Y5 = stats.norm(4, np.sqrt(10)).logpdf(Y5).sum()


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x, group = rng.normal(50, 10, 120), rng.choice(list("abc"), 120)
    eta = 0.08 * (x - 50) + (group == "b")
    return pd.DataFrame(
        {
            "x": x,
            "group": group,
            "y": eta + rng.normal(size=120),
            "hit": (eta + rng.logistic(size=120) > 0).astype(int),
            "count": rng.poisson(np.exp(eta)),
            "kind": rng.choice(["low", "mid", "top"], 120),
        },
        index=rng.permutation(120) + 1000,
    )


def with_data_and_dims(frame):
    with pm.Model(coords={"row": frame.index, "term": ["one", "x"]}) as model:
        x = pm.Data("design", with_intercept(frame["x"]), dims=("row", "term"))
        mean = pm.Deterministic("mean", x @ pm.Normal("beta", dims="term"), dims="row")
        y = pm.Data("outcome", frame["y"], dims="row")
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y, dims="row")
    return model


@pytest.mark.parametrize("freeze", [lambda model: model, freeze_dims_and_data, freeze_model])
def test_dims_and_coords_reach_the_estimate(frame, freeze):
    fit, peer = oc.fit(freeze(with_data_and_dims(frame))), smf.ols("y ~ x", frame).fit()
    assert fit.log_likelihood == pytest.approx(peer.llf)
    assert fit.estimate["beta"].sel(term="x") == pytest.approx(peer.params["x"])
    np.testing.assert_allclose(fit.estimate["mean"].to_series(), peer.fittedvalues)
    assert list(fit.summary().index) == ["beta[one]", "beta[x]", "sigma"]


def test_data_are_read_at_the_time_of_the_call(frame):
    model = with_data_and_dims(frame)
    before = oc.fit(model)
    part = frame.iloc[:30]
    new = {"design": with_intercept(part["x"]), "outcome": part["y"]}
    pm.set_data(new, model, coords={"row": part.index})
    assert oc.fit(model).log_likelihood == pytest.approx(smf.ols("y ~ x", part).fit().llf)
    assert before.log_likelihood == pytest.approx(smf.ols("y ~ x", frame).fit().llf)
    assert before.estimate.sizes["row"] == 120


def test_pymc_dims(frame):
    with warnings.catch_warnings(action="ignore"):
        import pymc.dims as pmd
    codes, levels = pd.factorize(frame["group"], sort=True)
    with pm.Model(coords={"row": frame.index, "group": levels}) as model:
        x = pmd.Data("x", frame["x"], dims="row")
        effect = pmd.ZeroSumNormal("effect", core_dims="group", dims="group")
        index = pmd.Data("index", codes, dims="row")
        mean = pmd.Normal("a") + pmd.Normal("b") * x + effect.isel(group=index)
        observed = pmd.Data("outcome", frame["y"], dims="row")
        pmd.Normal("y", pmd.Deterministic("mean", mean), pmd.HalfNormal("s"), observed=observed)
    fit = oc.fit(model)
    assert (fit.log_likelihood, fit.k) == (
        pytest.approx(smf.ols("y ~ x + group", frame).fit().llf),
        5,
    )
    assert float(fit.estimate["effect"].sum("group")) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("initval", [7.0, "prior", "support_point"])
def test_initval(initval):
    model = built(
        lambda: pm.Normal("y", pm.Normal("mu", initval=initval), pm.HalfNormal("s"), observed=Y5)
    )
    assert oc.fit(model).log_likelihood == pytest.approx(NORMAL_Y5)
    assert oc.fit(model).estimate.equals(oc.fit(model).estimate)


def test_initvals_reach_a_maximum_that_nothing_points_to():
    x = np.linspace(0, 1, 30)
    with pm.Model() as model:
        needle = pm.math.exp(-((pm.Normal("at") - 5000) ** 2))
        pm.Normal("y", needle * x, 0.1, observed=0.5 * x)
    assert oc.fit(model, initvals={"at": 4999}).estimate["at"] == pytest.approx(5000, abs=1)
    with pytest.raises(ValueError, match="'nowhere'"):
        oc.fit(model, initvals={"nowhere": 1})


def test_the_model_of_the_context_and_nested_names():
    with pm.Model("outer"):
        pm.Normal("y", pm.Normal("mu"), pm.HalfNormal("sigma"), observed=Y5)
        assert oc.fit().estimate["outer::mu"] == pytest.approx(4)


@pytest.mark.parametrize(
    "held",
    [
        list(Y5),
        Y5.astype(int),
        Y5.astype(np.float32),
        pd.Series(Y5, index=list("edcba")),
        pd.Series([1, 2, None, 3, 4, 10]),
        np.ma.masked_equal([1, 2, 3, -1, 4, 10], -1),
        np.array([[1, 2, 3], [4, np.nan, 10]]),
        pd.DataFrame({"y": Y5}),
    ],
)
def test_data_as_users_hold_it(held):
    result = oc.compare({"clean": normal(), "held": normal(held, name="other")})
    np.testing.assert_allclose(result.table["log_score"], NORMAL_Y5)
    assert (result.n, result.fits["held"].n, result.table["dse"].max() < 1e-6) == (5, 5, True)


def test_missing_outcomes_of_a_regression_and_of_a_mixture(frame):
    counts = frame["count"].where(np.arange(120) % 7 > 0)
    design, kept = with_intercept(frame["x"]), counts.notna().to_numpy()
    for family in ("poisson", "zip"):
        fit = oc.fit(regression(family, design, counts))
        dropped = oc.fit(regression(family, design[kept], counts[kept]))
        assert (fit.log_likelihood, fit.k, fit.n) == (
            pytest.approx(dropped.log_likelihood),
            dropped.k,
            102,
        )
        np.testing.assert_array_equal(fit.pointwise["row"], np.flatnonzero(kept))


def test_a_covariate_may_be_missing_where_the_outcome_is():
    x, y = np.array([0, 1, np.nan, 2, 4, 3]), np.insert(Y5, 2, np.nan)
    peer = sm.OLS(y, with_intercept(x), missing="drop").fit()
    assert oc.fit(regression("normal", with_intercept(x), y)).log_likelihood == pytest.approx(
        peer.llf
    )


def test_a_level_whose_outcomes_are_all_missing_is_not_counted():
    y, group = np.append(Y5, np.nan), [0, 0, 0, 0, 0, 1]
    fit = oc.fit(
        built(
            lambda: pm.Normal("y", pm.Normal("mu", shape=2)[group], pm.HalfNormal("s"), observed=y)
        )
    )
    assert (fit.k, fit.n) == (2, 5)


@pytest.mark.parametrize(
    "prior",
    [
        lambda: pm.Truncated("mu", pm.Exponential.dist(1), upper=3),
        lambda: pm.CustomDist(
            "mu", dist=lambda size: 3 - pm.HalfNormal.dist(size=size), initval=2.0
        ),
        lambda: pm.Mixture(
            "mu", [0.5, 0.5], pm.Uniform.dist([0, 1], [2, 3]), default_transform=None
        ),
        lambda: pm.Normal("mu", transform=pm.distributions.transforms.Interval(None, 3)),
        lambda: pm.Triangular("mu", -1e12, 3, 0),
    ],
)
def test_a_priors_bound_is_found_however_it_is_written(prior):
    fit = oc.fit(built(lambda: pm.Normal("y", prior(), 1, observed=Y5)))
    assert (float(fit.estimate["mu"]), fit.status) == (pytest.approx(3), "boundary")


def test_very_wide_bounds_cost_no_precision():
    y = Y5 * 1e-6
    model = built(
        lambda: pm.Normal("y", pm.Uniform("mu", -1e12, 1e12), pm.Uniform("s", 0, 1e9), observed=y)
    )
    fit = oc.fit(model)
    assert (float(fit.estimate["mu"]), fit.status) == (pytest.approx(4e-6, rel=1e-6), "ok")


def test_var_names_picks_the_outcome_and_conditions_on_the_rest(frame):
    with pm.Model() as model:
        x = pm.Normal("x", pm.Normal("centre"), pm.HalfNormal("spread"), observed=frame["x"])
        pm.Normal("y", pm.Normal("a") + pm.Normal("b") * x, pm.HalfNormal("s"), observed=frame["y"])
    of_y, of_x = smf.ols("y ~ x", frame).fit().llf, smf.ols("x ~ 1", frame).fit().llf
    fit = oc.fit(oc.Candidate(model, var_names="y"))
    assert (fit.log_likelihood, fit.k, fit.n) == (pytest.approx(of_y), 3, 120)
    assert oc.fit(model).log_likelihood == pytest.approx(of_x + of_y)
    with pytest.raises(ValueError, match="observes"):
        oc.fit(oc.Candidate(model, var_names=["z"]))


def test_a_declared_k_replaces_the_count():
    assert oc.fit(oc.Candidate(normal(), k=7)).aic == pytest.approx(-2 * NORMAL_Y5 + 14)


def test_the_three_roles_of_a_potential():
    with pm.Model() as model:
        a, b = pm.Normal("a"), pm.Normal("b")
        pm.Normal("y", pt.stack([a, b]), 1, observed=[3.0, 1.0])
        pm.Potential("shrink", -100 * a**2)
        pm.Potential("order", pm.math.switch(a <= b, 0, -np.inf))
        pm.Potential("more", pm.logp(pm.Normal.dist(b, 1), np.array([0.0, 2.0])).sum())
    roles = {"shrink": "prior", "order": "constraint", "more": "likelihood"}
    fit = oc.fit(oc.Candidate(model, potentials=roles))
    assert fit.log_likelihood == pytest.approx(stats.norm(1.5).logpdf([3, 1, 0, 2]).sum())
    assert (fit.k, fit.n, fit.status) == (2, 4, "boundary")
    assert "'order'" in " ".join(fit.notes)


@pytest.mark.parametrize(
    ("formula", "family", "peer"),
    [
        ("y ~ x + group", "gaussian", smf.ols),
        ("hit ~ x * group", "bernoulli", smf.logit),
        ("count ~ 0 + group + x", "poisson", smf.poisson),
    ],
)
def test_bambi_estimates_are_on_its_documented_scale(frame, formula, family, peer):
    model = bmb.Model(formula, frame, family=family)
    fit, expected = oc.fit(model), peer(formula, frame).fit(disp=0)
    assert fit.log_likelihood == pytest.approx(expected.llf)
    summary = fit.summary()
    for name in {"Intercept", "x"} & set(expected.params.index):
        assert summary.loc[name, "estimate"] == pytest.approx(expected.params[name], rel=1e-6)
        assert summary.loc[name, "se"] == pytest.approx(expected.bse[name], rel=0.02)
    assert not model.built


def test_bambi_categorical_response(frame):
    fit = oc.fit(bmb.Model("kind ~ x", frame, family="categorical"))
    peer = sm.MNLogit(frame["kind"], sm.add_constant(frame["x"])).fit(disp=0)
    assert (fit.log_likelihood, fit.k) == (pytest.approx(peer.llf), 4)
    np.testing.assert_allclose(fit.estimate["Intercept"], peer.params.loc["const"], rtol=1e-6)


def test_a_small_float32_model_is_right_and_a_large_one_is_refused():
    with pytensor.config.change_flags(floatX="float32"):
        small, large = normal(), normal(np.random.default_rng(0).normal(1e4, 1, 50_000))
        assert oc.fit(small).log_likelihood == pytest.approx(NORMAL_Y5, abs=1e-5)
        with pytest.raises(oc.UnsupportedModelError, match="float64"):
            oc.fit(large)


def test_a_compiled_backend_gives_the_same_fit():
    assert oc.fit(normal(), backend="numba").log_likelihood == pytest.approx(NORMAL_Y5)
    with pytest.raises(ValueError, match="backend"):
        oc.fit(normal(), backend="fortran")


def test_the_users_model_is_unchanged_and_nothing_is_compiled(frame, monkeypatch):
    model = with_data_and_dims(frame)
    before = pytensor.dprint(model.basic_RVs, file="str"), dict(model.named_vars)
    monkeypatch.setattr("pytensor.compile.maker.FunctionMaker.create", None)
    oc.fit(model).summary()
    assert (pytensor.dprint(model.basic_RVs, file="str"), dict(model.named_vars)) == before


def test_a_fit_survives_pickling(frame):
    fit = oc.fit(with_data_and_dims(frame))
    pd.testing.assert_frame_equal(
        pickle.loads(pickle.dumps(oc.compare({"m": fit}))).fits["m"].summary(), fit.summary()
    )


def test_euler_maruyama_steps_are_an_autoregression():
    path = np.cumsum(np.random.default_rng(0).normal(size=80)) % 3
    with pm.Model():
        parameters = pm.Flat("pull"), pm.HalfFlat("noise")
        start = pm.Normal.dist()
        pm.EulerMaruyama(
            "y", 0.1, lambda x, a, s: (-a * x, s), parameters, init_dist=start, observed=path
        )
        fit = oc.fit()
    slope = path[1:] @ path[:-1] / (path[:-1] @ path[:-1])
    errors = path[1:] - slope * path[:-1]
    assert fit.estimate["pull"].item() == pytest.approx((1 - slope) / 0.1, abs=1e-4)
    expected = stats.norm.logpdf(errors, 0, np.sqrt(np.mean(errors**2))).sum()
    assert fit.log_likelihood == pytest.approx(expected)
