"""The posterior bootstrap, against Dirichlet closed forms and sandwich estimates."""

from concurrent.futures import ThreadPoolExecutor

import arviz as az
import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from scipy import stats

import pymc_occam as oc
from models import Y5, bernoulli, binomial, built, normal, regression, with_intercept
from pymc_occam.optimize.maximise import maximise
from pymc_occam.optimize.refit import Refitter

RNG = np.random.default_rng(0)
X = RNG.normal(size=600)
NOISY = X + RNG.normal(size=600) * (0.3 + np.abs(X))
CLUMPED = RNG.negative_binomial(1, 1 / (1 + np.exp(0.5 + 0.5 * X)))


def drawn(model, name, **options):
    tree = oc.posterior_bootstrap(model, random_seed=1, **options)
    assert tree.sample_stats["converged"].all()
    return tree.posterior[name].to_numpy()[0]


def same_law(first, second):
    return stats.ks_2samp(first, second).pvalue > 1e-3


def test_for_a_mean_it_is_the_bayesian_bootstrap():
    posterior = oc.posterior_bootstrap(normal(), draws=8000, random_seed=1).posterior
    assert (posterior["mu"].mean(), posterior["mu"].var()) == pytest.approx((4, 10 / 6), rel=0.05)
    weights = np.random.default_rng(0).dirichlet(np.ones(5), 8000)
    assert same_law(posterior["mu"][0], weights @ Y5)
    assert same_law(posterior["sigma"][0] ** 2, weights @ Y5**2 - (weights @ Y5) ** 2)


@pytest.mark.parametrize("c", [0.5, 5, 2000])
def test_a_prior_gives_the_mean_of_the_posterior_process(c):
    prior = oc.DirichletProcess(c, stats.norm(0, 2))
    model = built(lambda: pm.Normal("y", pm.Normal("mu"), 1, observed=Y5))
    means = drawn(model, "mu", prior=prior, draws=1500)
    assert same_law(means, prior.posterior(Y5).sample(1500, random_seed=2, tolerance=1e-3).mean())


@pytest.mark.parametrize(
    "model",
    [
        lambda: binomial(3, 10),
        lambda: bernoulli([1] * 3 + [0] * 7),
        lambda: oc.categorical([0] * 3 + [1] * 7),
    ],
)
@pytest.mark.parametrize("c", [0, 2])
def test_a_rate_is_beta(model, c):
    p = drawn(model(), "p", prior=oc.DirichletProcess(c, pm.Bernoulli.dist(0.5)))
    assert (
        stats.kstest(p.reshape(4000, -1)[:, 0], stats.beta(3 + c / 2, 7 + c / 2).cdf).pvalue > 1e-3
    )


def test_each_row_of_a_chain_is_dirichlet():
    p = drawn(oc.markov_chain([0, 0, 1, 1, 1, 0, 1, 1]), "p")
    assert stats.kstest(p[:, 1, 1], stats.beta(3, 1).cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("family", "y", "peer"), [("normal", NOISY, sm.OLS), ("poisson", CLUMPED, sm.Poisson)]
)
def test_a_wrong_model_has_the_sandwich_spread(family, y, peer):
    design = with_intercept(X)
    spread = drawn(regression(family, design, y), "beta").std(axis=0)
    options = {} if family == "normal" else {"disp": False}
    np.testing.assert_allclose(
        spread, peer(y, design).fit(cov_type="HC0", **options).bse, rtol=0.07
    )
    assert spread[1] > 1.3 * peer(y, design).fit(**options).bse[1]


def test_groups_give_the_clustered_spread():
    groups = np.arange(600) // 4
    y = NOISY + 2 * np.random.default_rng(1).normal(size=150)[groups]
    spread = drawn(regression("normal", with_intercept(X), y), "beta", unit=groups).std(axis=0)
    peer = sm.OLS(y, with_intercept(X)).fit(cov_type="cluster", cov_kwds={"groups": groups})
    np.testing.assert_allclose(spread, peer.bse, rtol=0.07)


def test_a_regression_under_a_prior_centres_on_its_fit():
    model, prior = (
        regression("poisson", with_intercept(X), CLUMPED),
        oc.DirichletProcess(40, stats.poisson(6)),
    )
    beta = drawn(model, "beta", prior=prior, draws=300)
    np.testing.assert_allclose(
        beta.mean(axis=0), oc.fit(model, prior=prior).estimate["beta"], atol=0.015
    )


def test_an_estimate_on_a_bound_can_leave_it():
    model = built(lambda: pm.Normal("y", pm.Uniform("mu", 4.5, 20), 1, observed=Y5))
    means = np.random.default_rng(0).dirichlet(np.ones(5), 4000) @ Y5
    assert same_law(drawn(model, "mu").round(3), np.maximum(means, 4.5).round(3))


def test_a_median_is_a_weighted_median():
    model = built(lambda: pm.Laplace("y", pm.Normal("mu"), 1, observed=Y5))
    medians = drawn(model, "mu", draws=1000)
    shares = np.isclose(medians[:, None], Y5, atol=0.01).mean(axis=0)
    np.testing.assert_allclose(shares, stats.binom(4, 0.5).pmf(range(5)), atol=0.04)


def test_a_switch_point_is_searched_again_in_every_draw():
    y, t = np.array([0.1, -0.3, 0.4, 0.8, 0.2, 1.3, 0.7, 1.1]), np.arange(8)
    model = built(
        lambda: pm.Normal(
            "y",
            pm.math.switch(t >= pm.DiscreteUniform("at", 1, 7), pm.Normal("late"), 0),
            0.3,
            observed=y,
        )
    )
    w = np.random.default_rng(0).dirichlet(np.ones(8), 20_000)
    gains = [(w[:, at:] @ y[at:]) ** 2 / w[:, at:].sum(axis=1) for at in range(1, 8)]
    shares = np.bincount(drawn(model, "at", draws=2000), minlength=8)[1:] / 2000
    np.testing.assert_allclose(
        shares, np.bincount(np.argmax(gains, 0), minlength=7) / 20_000, atol=0.035
    )


@pytest.mark.parametrize("above", [3, 4])
def test_the_higher_of_two_maxima_is_taken(above):
    y = np.array([-3.1, -3, -2.9, 2.9, 3, 3.1, 3.05])[: 3 + above]
    mu = drawn(
        built(lambda: pm.Cauchy("y", pm.Normal("mu", 0, 5), 0.2, observed=y)), "mu", draws=1000
    )
    assert np.mean(mu < 0) == pytest.approx(stats.beta(3, above).sf(0.5), abs=0.05)


@pytest.mark.parametrize("family", ["negbin", "zip"])
def test_refits_reach_what_a_careful_ascent_reaches(family):
    fit = oc.fit(regression(family, with_intercept(X[:60]), CLUMPED[:60]))
    weights = np.random.default_rng(0).exponential(size=(100, 60))
    careful = maximise(
        fit.likelihood, np.tile(fit.likelihood.space.start, (100, 1)), weights=weights
    )
    assert (Refitter.of(fit.optimum)(weights).value > careful.value - 1e-4).all()


def test_the_tree_has_dims_and_suits_arviz():
    with pm.Model(coords={"arm": ["a", "b"]}) as model:
        mu = pm.Normal("mu", dims="arm")
        pm.Deterministic("gap", mu[1] - mu[0])
        pm.Normal("y", mu[np.arange(20) % 2], 1, observed=X[:20])
        assert list(oc.posterior_bootstrap(draws=3).posterior) == ["mu"]
    tree = oc.posterior_bootstrap(oc.fit(model), var_names=["mu", "gap"], draws=200, random_seed=0)
    np.testing.assert_allclose(tree.posterior["gap"], tree.posterior["mu"].diff("arm")[..., 0])
    assert list(az.summary(tree).index) == ["mu[a]", "mu[b]", "gap"]
    assert set(az.plot_dist(tree, backend="none").viz["plot"]) == {"mu", "gap"}


def test_workers_change_nothing():
    alone = drawn(normal(), "mu", draws=2500)
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(drawn(normal(), "mu", draws=2500, executor=pool), alone)


def test_a_failed_draw_is_kept_flagged_and_warned_of():
    y = np.array([-1.2, -0.8, -1, -0.3, 0.2, 0.9, 1.4, 3.0, 3.3, 4.4])
    model = built(
        lambda: pm.NormalMixture(
            "y", [0.5, 0.5], pm.Normal("mu", [-1, 3], 1), pm.HalfNormal("s", shape=2), observed=y
        )
    )
    with pytest.warns(RuntimeWarning, match="did not converge"):
        tree = oc.posterior_bootstrap(model, draws=100, random_seed=0)
    converged, narrowest = tree.sample_stats["converged"][0], tree.posterior["s"][0].min("s_dim_0")
    assert 0 < converged.sum() < len(narrowest) == 100
    assert (narrowest[converged] > 1e-3).all()


def test_refusals():
    with pytest.raises(ValueError, match="No variable 'nu'"):
        oc.posterior_bootstrap(normal(), var_names="nu")
    with pytest.raises(ValueError, match="no parameter"):
        oc.posterior_bootstrap(bernoulli([0, 1], 0.5))
    with pytest.raises(oc.UnsupportedModelError, match="one unit"):
        oc.posterior_bootstrap(normal(), unit=np.zeros(5))
    with pytest.raises(oc.FitError, match="-inf"):
        oc.posterior_bootstrap(normal(), prior=oc.DirichletProcess(1, stats.cauchy()))
    with pytest.warns(RuntimeWarning, match="infinity"):
        oc.posterior_bootstrap(
            regression("logistic", [[-2], [-1], [1], [2]], [0, 0, 1, 1]), draws=20
        )
    with pytest.warns(RuntimeWarning, match="cannot identify"):
        oc.posterior_bootstrap(regression("normal", np.ones((5, 2)), Y5), draws=20)


def test_random_effects_are_reweighted_group_by_group():
    groups = np.arange(60) // 3
    y = 3 * X[100:120][groups] + X[:60]
    with pm.Model() as model:
        effects = pm.Normal("u", 0, pm.HalfNormal("tau"), shape=20)
        pm.Normal("y", pm.Normal("mu") + effects[groups], pm.HalfNormal("sigma"), observed=y)
    weights = np.random.default_rng(0).dirichlet(np.ones(20), 4000)
    assert same_law(drawn(model, "mu", draws=1000), weights @ y.reshape(20, 3).mean(axis=1))


@pytest.mark.parametrize(("rows", "seed"), [(8, 1), (20, 1), (8, 2)])
def test_refits_reach_the_maxima_that_only_rare_weights_create(rows, seed):
    rng = np.random.default_rng(seed)
    y, x = rng.standard_cauchy(rows), rng.normal(size=rows)
    with pm.Model() as model:
        pm.StudentT("y", 2, pm.Normal("slope", 0, 3) * x, sigma=0.3, observed=y + x)
    grid = np.r_[np.linspace(-15, 15, 3000), y / x + 1]
    weights = rng.exponential(size=(1000, rows))
    highest = (weights @ stats.t.logpdf(y + x, 2, grid[:, None] * x, 0.3).T).max(axis=1)
    found = Refitter.of(oc.fit(model).optimum)(weights).value
    assert (found > highest - 0.01).all()
