"""Quadrature and expectation propagation, against closed forms and direct computation."""

from dataclasses import replace

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from hierarchical.grouped import (
    GROUPS,
    ITEMS,
    ROWS,
    binomial,
    build,
    by_group,
    by_item,
    centred,
    cholesky,
    counts,
    design,
    fit,
    group,
    hits,
    item,
    line,
    normal,
    on_grid,
    sampled,
    sloped,
    standard,
    supremum,
    x,
    y,
)
from scipy import linalg, special, stats

import pymc_occam as oc
from pymc_occam.marginal.corrections import Correction
from pymc_occam.pymc_model.read import read_likelihood

GRID = np.linspace(-8, 8, 401)
LOG_MASSES = stats.norm.logpdf(GRID) + np.log(GRID[1] - GRID[0])


def binomial_rows(eta):
    return stats.binom.logpmf(hits, 3, special.expit(eta))


def by_bambi():
    data = pd.DataFrame({"hits": hits, "trials": 3, "x": x, "g": group.astype(str)})
    return bmb.Model("p(hits, trials) ~ x + (1 | g)", data, family="binomial")


@pytest.mark.parametrize(
    "model",
    [
        lambda: build(lambda: binomial(centred()[group])),
        lambda: build(lambda: binomial((pm.HalfNormal("sd") * standard())[group])),
        by_bambi,
    ],
)
def test_binomial_intercepts(model):
    def direct(p):
        return on_grid(binomial_rows(design @ p[:2] + p[2] * GRID[:, None]), LOG_MASSES).sum()

    found = oc.fit(model())
    assert found.log_likelihood == pytest.approx(supremum(direct, [0, 0, 1]), abs=1e-4)
    assert (found.k, found.n, found.status) == (3, 3 * ROWS, "ok")
    assert "Gauss-Hermite" in found.notes[0]


def test_correlated_slopes_group_by_group():
    found = fit(lambda: binomial(sloped(standard(shape=(GROUPS, 2)) @ cholesky().T)))
    (a, b, c), axis = found.estimate["L"].values, slice(None, None, 5)
    first, second = (z.reshape(-1, 1) for z in np.meshgrid(GRID[axis], GRID[axis]))
    eta = design @ found.estimate["beta"].values + a * first + (b * first + c * second) * x
    masses = np.add.outer(LOG_MASSES[axis], LOG_MASSES[axis]).ravel() + 2 * np.log(5)
    assert np.abs(found.pointwise - on_grid(binomial_rows(eta), masses)).sum() < 1e-3
    assert found.k == 5


def test_wide_effects_get_more_nodes():
    outcome = by_group @ np.linspace(-6, 6, GROUPS) + x > 1.5 * np.sin(np.arange(ROWS))
    found = fit(
        lambda: pm.Bernoulli("y", logit_p=pm.Normal("a") + centred()[group], observed=outcome)
    )
    eta = found.estimate["a"].item() + found.estimate["sd_u"].item() * GRID[:, None]
    expected = on_grid(special.log_expit(np.where(outcome, eta, -eta)), LOG_MASSES).sum()
    assert found.log_likelihood == pytest.approx(expected, abs=1e-3)
    assert "(11 nodes" not in found.notes[0]


@pytest.mark.parametrize(
    ("declare", "frozen"),
    [
        (lambda sd: pm.StudentT("u", 3, sigma=sd, shape=GROUPS), lambda sd: stats.t(3, 0, sd)),
        (lambda sd: sd * pm.StudentT("z", 3, shape=GROUPS), lambda sd: stats.t(3, 0, sd)),
        (lambda sd: pm.Laplace("u", 0, sd, shape=GROUPS), lambda sd: stats.laplace(0, sd)),
        (lambda sd: pm.Gumbel("u", 0, sd, shape=GROUPS), lambda sd: stats.gumbel_r(0, sd)),
        (lambda sd: pm.Weibull("u", 2, sd, shape=GROUPS), lambda sd: stats.weibull_min(2, 0, sd)),
        (lambda sd: pm.InverseGamma("u", 9, sd, shape=GROUPS), lambda sd: stats.invgamma(9, 0, sd)),
    ],
)
def test_effects_that_are_not_normal(declare, frozen):
    found = fit(lambda: normal(declare(pm.HalfNormal("sd"))[group]))
    beta, sd, sigma = (found.estimate[name].values for name in ("beta", "sd", "sigma"))
    grid = np.linspace(-15, 15, 6001)
    rows = stats.norm.logpdf(y, design @ beta + grid[:, None], sigma)
    expected = on_grid(rows, frozen(sd).logpdf(grid) + np.log(grid[1] - grid[0]))
    assert np.abs(found.pointwise - expected).sum() < 1e-3
    assert found.k == 4


@pytest.mark.parametrize("shapes", [(2, 3), (0.3, 0.4)])
def test_a_beta_rate_per_row_is_the_beta_binomial(shapes):
    rng = np.random.default_rng(1)
    trials = rng.integers(5, 30, size=30)
    wins = rng.binomial(trials, rng.beta(*shapes, size=30))

    def declare():
        rate = pm.Beta("rate", pm.HalfNormal("a"), pm.HalfNormal("b"), shape=30)
        pm.Binomial("y", trials, rate, observed=wins)

    found = fit(declare)
    expected = supremum(lambda p: stats.betabinom.logpmf(wins, trials, *np.exp(p)).sum(), [0, 0])
    assert (found.log_likelihood, found.k) == (pytest.approx(expected, abs=1e-3), 2)
    a, b = found.estimate["a"].item(), found.estimate["b"].item()
    np.testing.assert_allclose(found.estimate["rate"], (wins + a) / (trials + a + b), atol=1e-5)


def test_beta_rates_that_do_not_vary_end_at_the_binomial():
    wins = np.array([4, 4, 5, 4, 3, 4])

    def declare():
        mean, size = pm.Beta("mean", 1, 1), pm.HalfNormal("size")
        pm.Binomial("y", 10, pm.Beta("rate", mu=mean, nu=size, shape=6), observed=wins)

    found = fit(declare)
    assert found.log_likelihood == pytest.approx(stats.binom.logpmf(wins, 10, 0.4).sum(), abs=1e-4)
    assert (found.k, found.status) == (2, "boundary")


def test_a_gamma_rate_per_row_is_the_negative_binomial():
    def declare():
        shape = pm.HalfNormal("shape")
        pm.Poisson("y", pm.Gamma("u", shape, shape, shape=ROWS) * pt.exp(line()), observed=counts)

    def direct(p):
        size = np.exp(p[2])
        return stats.nbinom.logpmf(counts, size, size / (size + np.exp(design @ p[:2]))).sum()

    assert fit(declare).log_likelihood == pytest.approx(supremum(direct, [0, 0, 0]), abs=1e-3)


def test_dirichlet_effects_are_the_dirichlet_multinomial():
    rng = np.random.default_rng(0)
    table = rng.multinomial(12, rng.dirichlet([2, 3, 4], 10))

    def declare():
        shares = pm.Dirichlet("p", pm.HalfNormal("a", shape=3), shape=(10, 3))
        pm.Multinomial("y", 12, shares, observed=table)

    expected = supremum(
        lambda p: stats.dirichlet_multinomial.logpmf(table, np.exp(p), 12).sum(), [0, 0, 0]
    )
    assert fit(declare).log_likelihood == pytest.approx(expected, abs=1e-3)


def test_multivariate_t_effects():
    found = fit(
        lambda: normal(
            sloped(pm.MvStudentT("u", 4, mu=np.zeros(2), chol=cholesky(), shape=(GROUPS, 2)))
        )
    )
    (a, b, c), beta, sigma = (found.estimate[name].values for name in ("L", "beta", "sigma"))
    z = np.stack(np.meshgrid(GRID[::3], GRID[::3]), axis=-1).reshape(-1, 2)
    mean = design @ beta + a * z[:, :1] + (b * z[:, :1] + c * z[:, 1:]) * x
    masses = stats.multivariate_t(np.zeros(2), df=4).logpdf(z) + 2 * np.log(GRID[3] - GRID[0])
    assert np.abs(found.pointwise - on_grid(stats.norm.logpdf(y, mean, sigma), masses)).sum() < 1e-3


def test_effects_from_a_mixture_leave_equal_starts():
    rng, rows = np.random.default_rng(0), np.arange(160) // 4
    outcome = rng.normal(rng.normal(rng.choice([-2, 2], 40), 0.6)[rows])

    def declare():
        classes = pm.Dirichlet("w", [1, 1]), pm.Normal("mu", 0, 5, shape=2), pm.HalfNormal("sd")
        u = pm.NormalMixture("u", *classes, shape=40)
        pm.Normal("y", u[rows], pm.HalfNormal("sigma"), observed=outcome)

    def direct(p):
        cov, table = p[3] ** 2 + p[4] ** 2 * np.eye(4), outcome.reshape(40, 4)
        parts = [stats.multivariate_normal.logpdf(table - mu, cov=cov) for mu in p[1:3]]
        return special.logsumexp(parts + special.log_expit([[p[0]], [-p[0]]]), axis=0).sum()

    expected = supremum(direct, [0, -2, 2, 0.6, 1])
    assert fit(declare).log_likelihood == pytest.approx(expected, abs=2e-3)


def test_a_hurdles_zeros_stay_in_their_groups():
    found = fit(
        lambda: pm.HurdlePoisson(
            "y", pm.Beta("psi", 1, 1), pt.exp(line() + centred()[group]), observed=counts
        )
    )
    assert found.pointwise.size == GROUPS


def test_censored_outcome():
    def declare():
        latent = pm.Normal.dist(line() + centred()[group], pm.HalfNormal("sigma"))
        pm.Censored("y", latent, 1, None, observed=np.maximum(y, 1))

    found = fit(declare)
    beta, sd, sigma = (found.estimate[name].values for name in ("beta", "sd_u", "sigma"))
    rows = stats.norm(design @ beta + sd * GRID[:, None], sigma)
    expected = on_grid(np.where(y > 1, rows.logpdf(y), rows.logcdf(1)), LOG_MASSES)
    assert found.log_likelihood == pytest.approx(expected.sum(), abs=1e-3)


def by_sampling(p, *designs):
    z_design = np.hstack([scale * part for scale, part in zip(p[2:], designs, strict=True)])
    coefficients = stats.binom.logpmf(hits, 3, 0.5).sum() + 3 * ROWS * np.log(2)
    return coefficients + sampled(
        lambda eta: hits * eta - 3 * np.logaddexp(0, eta), design @ p[:2], z_design
    )


CELL = group * ITEMS + item
TIED = {
    "crossed": (lambda: centred()[group] + centred("v", ITEMS)[item], [by_group, by_item]),
    "nested": (
        lambda: centred()[group] + centred("v", GROUPS * ITEMS)[CELL],
        [by_group, np.eye(GROUPS * ITEMS)[CELL]],
    ),
    "zero sum": (
        lambda: pm.ZeroSumNormal("u", pm.HalfNormal("sd"), shape=GROUPS)[group],
        [by_group @ linalg.null_space(np.ones((1, GROUPS)))],
    ),
}


@pytest.mark.parametrize("name", TIED)
def test_tied_effects_are_within_their_stated_error(name):
    effects, designs = TIED[name]
    found = fit(lambda: binomial(effects()))
    scales = [x.item() for key, x in found.estimate.items() if key.startswith("sd")]
    expected = by_sampling([*found.estimate["beta"].values, *scales], *designs)
    # The importance sampler is good to 0.005, and Laplace's approximation is off by 0.07 or more.
    assert found.log_likelihood == pytest.approx(expected, abs=found.likelihood.error + 0.005)
    assert (found.k, found.likelihood.error < 0.01) == (2 + len(designs), True)
    assert ("quadrature" if name == "nested" else "expectation propagation") in found.notes[0]


def test_nested_binary_effects_are_exact_in_the_estimates_too():
    rng, rows = np.random.default_rng(2), np.arange(480)
    eta = 2.5 * rng.normal(size=60)[rows // 8] + rng.normal(size=240)[rows // 2]
    outcome, grid, masses = rng.binomial(1, special.expit(eta)), GRID[::5], LOG_MASSES[::5]

    def over(values):
        return special.logsumexp(values + masses + np.log(5), axis=-1)

    def direct(p):
        eta = p[0] + p[1] * grid[:, None] + p[2] * grid
        by_total = over(np.arange(3)[:, None, None] * eta - 2 * np.logaddexp(0, eta))
        return over(by_total[outcome.reshape(60, 4, 2).sum(2)].sum(1)).sum()

    def declare():
        effects = centred("u", 60)[rows // 8] + centred("v", 240)[rows // 2]
        pm.Bernoulli("y", logit_p=pm.Normal("a") + effects, observed=outcome)

    found = fit(declare)
    at_estimate = direct([found.estimate[name].item() for name in ("a", "sd_u", "sd_v")])
    assert found.log_likelihood == pytest.approx(supremum(direct, [0, 2, 1]), abs=0.01)
    assert found.log_likelihood == pytest.approx(at_estimate, abs=0.01)


def test_item_responses_with_discriminations():
    rng = np.random.default_rng(0)
    right = rng.logistic(rng.normal(size=(200, 1)) * [1, 2, 1.5, 1] - [-1, 0, 0.5, 1]) > 0

    def declare():
        gaps = standard(shape=(200, 1)) - pm.Normal("b", shape=4)
        pm.Bernoulli("y", logit_p=pm.HalfNormal("a", shape=4) * gaps, observed=right)

    found = fit(declare, latent=["z"])
    eta = found.estimate["a"].values * (GRID[:, None] - found.estimate["b"].values)
    people = right @ eta.T - np.logaddexp(0, eta).sum(axis=1)
    expected = special.logsumexp(people + LOG_MASSES, axis=1).sum()
    assert (found.log_likelihood, found.k) == (pytest.approx(expected, abs=1e-3), 8)


def random_scale():
    scale = pm.LogNormal("scale", pm.Normal("level"), pm.HalfNormal("s", 0.2), shape=ITEMS)
    pm.Normal("y", line() + centred()[group], scale[item], observed=y)


@pytest.mark.parametrize(
    "declare",
    [
        lambda: normal(sloped(pm.MvNormal("u", 0, chol=cholesky(), shape=(GROUPS, 2)))),
        lambda: normal(
            centred()[group] + pm.ZeroSumNormal("v", pm.HalfNormal("s"), shape=ITEMS)[item]
        ),
        lambda: binomial(sloped(standard(shape=(GROUPS, 2)) * pm.HalfNormal("s", 3, shape=2))),
        lambda: binomial(
            pm.StudentT("u", pm.Gamma("nu", 3, 1), sigma=pm.HalfNormal("s"), shape=GROUPS)[group]
        ),
        lambda: binomial(TIED["nested"][0]()),
        lambda: binomial(TIED["zero sum"][0]()),
        lambda: binomial(
            centred()[group] + np.cos(np.outer(x, range(1, 30))) @ centred("w", 29) / 5
        ),
        random_scale,
    ],
)
def test_gradients_are_those_of_the_values(declare):
    marginal = read_likelihood(build(declare))
    fine = replace(marginal.first, count=31)
    terms, rng = marginal.with_integrator(fine).terms, np.random.default_rng(0)
    theta = marginal.space.start + rng.uniform(0.1, 0.5, (2, marginal.space.size))
    weights = rng.uniform(size=(2, len(marginal.observed.counts)))
    steps = 1e-4 * np.eye(theta.shape[1])
    rises = [np.vecdot(terms(theta + h) - terms(theta - h), weights) for h in steps]
    np.testing.assert_allclose(
        terms.pullback(theta, weights)[1], np.transpose(rises) / 2e-4, rtol=1e-5, atol=2e-5
    )


def test_a_deep_tree_goes_to_quadrature_only_if_it_must(monkeypatch):
    def declare():
        slopes = pm.HalfNormal("sd") * pm.Normal("z", shape=(GROUPS, 4))
        binomial((slopes[group] * np.c_[design, np.sin(3 * x), item % 2]).sum(axis=1))

    cheap = fit(declare)
    poor = Correction(np.zeros(GROUPS), error=0.5)
    monkeypatch.setattr("pymc_occam.marginal.rules.correct", lambda *_: poor)
    fine = fit(declare)
    assert "propagation" in cheap.notes[0]
    assert "quadrature" in fine.notes[0]
    assert cheap.log_likelihood == pytest.approx(fine.log_likelihood, abs=cheap.likelihood.error)


@pytest.mark.parametrize("seed", range(3))
def test_correlated_slopes_of_counts_do_not_depend_on_the_covariates_origin(seed):
    rng = np.random.default_rng(seed)
    lines = rng.normal(size=(GROUPS, 2)) @ rng.normal(0, 0.4, (2, 2))
    observed = rng.poisson(np.exp(1 + lines[group, 0] + lines[group, 1] * x))

    def height(covariate):
        def declare():
            chol = pm.LKJCholeskyCov("L", n=2, eta=2, sd_dist=pm.HalfNormal.dist(10))[0]
            b = pm.Normal("beta", shape=2) + pm.Normal("z", shape=(GROUPS, 2)) @ chol.T
            pm.Poisson("y", pt.exp(b[group, 0] + b[group, 1] * covariate), observed=observed)

        return fit(declare).log_likelihood

    assert height(50 + 10 * x) == pytest.approx(height(x), abs=2e-3)
