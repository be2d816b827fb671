"""The maximum is the maximum: on constraints, among many peaks, and at limits."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from scipy import optimize, stats

import pymc_occam as oc
from hard_models import normal_maximum
from models import built, with_intercept
from pymc_occam.optimize.refit import Refitter

N, H = pm.Normal, pm.HalfNormal


def least_squares(design, y):
    return normal_maximum(y - design @ np.linalg.lstsq(design, y)[0])


IDENTITY_LINKS = {
    "poisson": (pm.Poisson, stats.poisson, np.inf),
    "bernoulli": (pm.Bernoulli, stats.bernoulli, 1),
    "negative binomial": (
        lambda name, mean, observed: pm.NegativeBinomial(name, mean, 3, observed=observed),
        lambda mean: stats.nbinom(3, 3 / (3 + mean)),
        np.inf,
    ),
}


@pytest.mark.parametrize("family", IDENTITY_LINKS)
def test_fits_and_refits_slide_along_the_valid_range(family):
    (declare, peer, most), rng = IDENTITY_LINKS[family], np.random.default_rng(3)
    design = with_intercept(rng.uniform(0, 1, 80), rng.binomial(1, 0.5, 80))
    y = peer(np.clip(design @ [-0.3, 1.2, 0.2], 0, most)).rvs(random_state=rng)

    def slsqp(weights):
        return -optimize.minimize(
            lambda b: -weights @ peer(np.clip(design @ b, 1e-14, most - 1e-14)).logpmf(y),
            [0.5, 0, 0],
            method="SLSQP",
            constraints=optimize.LinearConstraint(design, 0, most),
        ).fun

    fit = oc.fit(built(lambda: declare("y", design @ N("b", shape=3), observed=y)))
    assert fit.status == "boundary"
    assert fit.log_likelihood == pytest.approx(slsqp(np.ones(80)), abs=1e-3)
    weights, observed = rng.exponential(size=(2, 80)), fit.likelihood.observed
    with np.errstate(all="ignore"):
        refits = Refitter.of(fit.optimum)(observed.counts * weights[:, observed.term_blocks])
    np.testing.assert_allclose(refits.value, [slsqp(w) for w in weights], atol=1e-3)


@pytest.mark.parametrize(
    "frequency",
    [
        lambda: 2 * np.pi / pm.Uniform("period", 2, 60),
        lambda: 2 * np.pi / N("period", 30),
        lambda: pt.exp(N("log_frequency")),
    ],
)
@pytest.mark.parametrize("even", [True, False])
def test_a_period_is_found_however_it_is_written(frequency, even):
    rng = np.random.default_rng(0)
    t = np.arange(200.0) if even else np.sort(rng.uniform(0, 200, 200))
    week = 2 * np.pi * t / 7
    y = np.sin(week + 1) + rng.normal(size=200)
    with pm.Model():
        N("y", N("c") + H("a") * pt.sin(frequency() * t + N("phase")), H("s"), observed=y)
        fit = oc.fit()
    assert fit.status == "ok"
    assert fit.log_likelihood > least_squares(with_intercept(np.sin(week), np.cos(week)), y)


def test_two_periods_are_found():
    t = np.arange(200.0)
    y = np.sin(2 * np.pi * t / 7) + np.cos(2 * np.pi * t / 3.1)
    with pm.Model():
        angle = 2 * np.pi * t[:, None] / pm.Uniform("period", 2, 60, shape=2)
        mean = pt.sin(angle) @ N("a", shape=2) + pt.cos(angle) @ N("b", shape=2)
        N("y", mean, H("s"), observed=np.random.default_rng(0).normal(y))
        np.testing.assert_allclose(np.sort(oc.fit().estimate["period"]), [3.1, 7], rtol=0.01)


def test_a_search_that_keeps_finding_maxima_fails_and_its_remedy_works(monkeypatch):
    monkeypatch.setattr("pymc_occam.optimize.global_search._MOST_WORK", 0)
    x, centres = np.linspace(0, 100, 200), np.linspace(5, 95, 10)
    curve = np.exp(-0.5 * (x[:, None] - centres) ** 2).sum(axis=1)
    y = np.random.default_rng(0).normal(curve, 0.05)
    with pm.Model():
        distance = x[:, None] - pm.Uniform("centre", 0, 100, shape=10)
        N("y", pt.exp(-0.5 * distance**2).sum(axis=1), H("s"), observed=y)
        with pytest.raises(oc.FitError, match="initvals"):
            oc.fit()
        assert oc.fit(initvals={"centre": centres + 0.5}).log_likelihood > normal_maximum(y - curve)


def test_a_plateau_is_left_among_many_parameters():
    group, seconds = np.arange(320) % 32, np.linspace(2e3, 9e4, 320)
    curve = group / 10 + 5 * np.exp(-seconds / 3e4)
    y = np.random.default_rng(0).normal(curve, 0.1)
    with pm.Model():
        N("y", N("b", shape=32)[group] + H("a") * pt.exp(-H("rate") * seconds), H("s"), observed=y)
        assert oc.fit().log_likelihood > normal_maximum(y - curve)


@pytest.mark.parametrize("seed", [6, 30, 35, 42])
def test_a_damped_wave_fits_noise_as_well_as_a_grid_does(seed):
    x, y = np.linspace(0.25, 10, 40), np.random.default_rng(seed).normal(0, 0.5, 40)
    speeds, rates = np.meshgrid(np.linspace(0, 6, 300), np.linspace(0, 3, 60))
    shapes = np.exp(-rates[..., None] * x) * np.cos(speeds[..., None] * x)
    shape = shapes.reshape(-1, 40)[np.argmax((shapes @ y) ** 2 / np.vecdot(shapes, shapes))]
    with pm.Model():
        wave = pt.exp(-H("rate", 2) * x) * pt.cos(pm.Uniform("speed", 0, 6) * x)
        N("y", N("a", 0, 5) * wave, H("s"), observed=y)
        found = oc.fit().log_likelihood
    assert found > normal_maximum(y - shape * (shape @ y) / (shape @ shape)) - 1e-3


def test_draws_reach_a_maximum_that_the_fit_does_not_have():
    y, grid = np.array([-0.3, 0, 0.1, 0.3, 0.4, 9.0]), np.linspace(-2, 11, 5000)
    fit = oc.fit(built(lambda: pm.Cauchy("y", N("m", 0, 5), 1, observed=y)))
    weights = np.random.default_rng(0).exponential(size=(300, 6))
    best = (weights @ stats.cauchy.logpdf(y[:, None], grid)).max(axis=1)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(Refitter.of(fit.optimum)(weights).value, best, atol=1e-3)


@pytest.mark.parametrize(("step", "degree"), [(60, 2), (600, 2), (60, 3)])
def test_a_column_lost_to_rounding_is_refused(step, degree):
    design = np.vander(1.7e9 + step * np.arange(40.0), degree + 1)
    y = np.random.default_rng(0).normal(np.linspace(-2, 2, 40) ** 2)
    with pytest.raises(oc.FitError, match="Centre and scale"):
        oc.fit(built(lambda: N("y", design @ N("b", shape=degree + 1), H("s"), observed=y)))


@pytest.mark.parametrize("family", [pm.Gamma, pm.Weibull, pm.Beta])
def test_an_infinite_density_is_refused_by_its_row(family):
    y = np.r_[np.random.default_rng(0).beta(3, 5, 40), 0.0]
    with pytest.raises(oc.FitError, match="row 40"):
        oc.fit(built(lambda: family("y", H("a"), H("b"), observed=y)))


@pytest.mark.parametrize(("link", "error"), [(pt.exp, 1 / 3), (lambda x: x, 1.0)])
def test_a_level_at_its_limit_leaves_the_others_their_errors(link, error):
    y, dummies = [2, 4, 3, 5, 1, 6, 0, 0, 0], np.repeat(np.eye(3), 3, axis=0)[:, 1:]
    with pm.Model():
        centred, b = N("centred"), N("b", shape=2)
        intercept = pm.Deterministic("intercept", centred - b.sum() / 3)
        pm.Deterministic("empty", intercept + b[1])
        pm.Poisson("y", link(intercept + dummies @ b), observed=y)
        errors = oc.fit().summary(["intercept", "empty"])["se"]
    np.testing.assert_allclose(errors, [error, np.nan], rtol=1e-3)


@pytest.mark.parametrize("unused", [0, 1, 2])
def test_an_unused_ordinal_level_is_a_boundary(unused):
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    y = (x + rng.logistic(size=60) > 0).astype(int)
    with pm.Model():
        cuts = N("cuts", [0, 1], transform=pm.distributions.transforms.ordered)
        pm.OrderedLogistic("y", N("b") * x, cuts, observed=y + (y >= unused), compute_p=False)
        fit = oc.fit()
    peer = sm.Logit(y, with_intercept(x)).fit(disp=0)
    assert (fit.status, fit.log_likelihood) == ("boundary", pytest.approx(peer.llf))
    assert fit.summary().loc["b", "se"] == pytest.approx(peer.bse[1], rel=1e-3)
    assert "widen" not in " ".join(fit.notes)


@pytest.mark.parametrize(
    "declare",
    [
        lambda: pm.Poisson("y", H("mean"), observed=[0, 0]),
        lambda: N("y", pm.Dirichlet("w", np.ones(3)), 1, observed=[2.0, 1, -3]),
        lambda: pm.HurdleNegativeBinomial("y", 0.5, H("mean"), 2, observed=[0, 1, 1]),
    ],
)
def test_no_wider_prior_is_advised_on_a_natural_edge(declare):
    fit = oc.fit(built(declare))
    assert fit.status == "boundary"
    assert "widen" not in " ".join(fit.notes)


@pytest.mark.parametrize(
    "remainder",
    [lambda t, p: t % p / p, lambda t, p: t / p - pt.floor(t / p), lambda t, p: t / p - t // p],
)
def test_the_period_of_a_remainder_is_found(remainder):
    t = np.arange(60)
    y = t % 9.3 / 9.3 + np.random.default_rng(0).normal(0, 0.2, 60)
    fit = oc.fit(built(lambda: N("y", remainder(t, pm.Uniform("period", 3, 40)), 0.2, observed=y)))
    assert fit.estimate["period"] == pytest.approx(9.3, abs=0.05)
    assert fit.log_likelihood >= stats.norm(t % 9.3 / 9.3, 0.2).logpdf(y).sum()


@pytest.mark.parametrize("grouped", [False, True])
def test_a_timestamp_is_not_taken_for_a_constant(grouped):
    t = np.arange(40)
    y = np.random.default_rng(0).normal(t / 10)

    def fit(x):
        with pm.Model():
            effects = N("u", 0, H("tau"), shape=8)[t % 8] if grouped else 0
            N("y", N("a") + N("b") * x + effects, H("s"), observed=y)
            return oc.fit()

    with pytest.raises(oc.FitError, match="Centre and scale"):
        fit(1.7e18 + 1e3 * t)
    # These are constant, the second but for its own rounding.
    for x in (np.full(40, 1.7e18), (t + 1) * (0.1 / (t + 1))):
        assert fit(x).k == 2 + grouped


def test_an_uncentred_covariate_does_not_stall_a_search():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 50)
    y = x + rng.standard_t(3, 50)
    centred, far = (
        oc.fit(built(lambda z=z: pm.StudentT("y", 3, N("a") + N("b") * z, observed=y)))
        for z in (x, x + 1e9)
    )
    assert far.status == "ok"
    assert far.log_likelihood == pytest.approx(centred.log_likelihood, abs=1e-4)


def test_an_uncentred_covariate_is_refused_at_kinks():
    x = np.linspace(-1, 1, 12)
    y = np.random.default_rng(0).laplace(x)
    with pytest.raises(oc.FitError, match="Centre and scale"):
        oc.fit(built(lambda: pm.Laplace("y", N("a") + N("b") * (x + 1e9), 1, observed=y)))


def test_an_estimate_beside_its_start_is_not_at_infinity():
    rng = np.random.default_rng(2)
    x = rng.uniform(-1, 1, (60, 2))
    y = x @ [1, -0.7] + rng.standard_t(4, 60)
    fit = oc.fit(built(lambda: pm.Laplace("y", N("a") + x @ N("b", shape=2), H("s"), observed=y)))
    assert (fit.status, fit.estimate["s"].item()) == ("ok", pytest.approx(1, abs=0.01))


def test_a_rounded_number_of_trials_is_refused():
    with pm.Model():
        trials = pt.round(pm.Uniform("trials", 60, 200)).astype("int64")
        pm.Binomial("y", trials, pm.Uniform("p"), observed=[45, 50, 52, 56, 48])
        with pytest.raises(oc.UnsupportedModelError, match="'trials' only in steps"):
            oc.fit()


@pytest.mark.parametrize("scale", [1, 1e4, 1e9])
def test_a_variance_of_zero_has_no_standard_error(scale):
    y = np.random.default_rng(0).normal(size=(5, 8))
    with pm.Model():
        effects = N("u", 0, H("tau"), shape=8)
        N("y", N("a") + effects, H("s"), observed=scale * (y - 0.8 * y.mean(axis=0)))
        summary = oc.fit().summary()
    np.testing.assert_array_equal(summary.loc["tau"], [0, np.nan])
    assert summary.loc["a", "se"] == pytest.approx(summary.loc["s", "estimate"] / 40**0.5, rel=1e-3)
