"""The posterior of KL(F, fitted model)."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_occam as oc
from models import bernoulli, binomial, normal, poisson, regression, with_intercept

COUNTS = np.repeat([0, 1, 2, 5], [20, 6, 4, 10])


def expected_kl(counts, log_q):
    """The mean of KL(F, q) when F is Dirichlet(counts)."""
    total = counts.sum()
    return counts / total @ (special.digamma(counts + 1) - special.digamma(total + 1) - log_q)


def test_a_poisson_that_fits_badly():
    fit, seen = oc.fit(poisson(COUNTS)), np.array([20, 6, 4, 10])
    log_q = stats.poisson(COUNTS.mean()).logpmf([0, 1, 2, 5])
    plug_in = seen / 40 @ (np.log(seen / 40) - log_q)
    assert [oc.kl_divergence(fit), oc.kl_divergence(COUNTS, fit)] == pytest.approx([plug_in] * 2)
    for arguments in ((fit,), (COUNTS, fit)):
        draws = oc.kl_divergence(*arguments, draws=20_000, random_seed=0)
        assert draws.mean() == pytest.approx(expected_kl(seen, log_q), abs=0.006)


def test_a_prior_brings_in_outcomes_that_were_not_seen():
    fit, prior = oc.fit(poisson(COUNTS)), oc.DirichletProcess(8, {3: 0.5, 5: 0.5})
    log_q = stats.poisson(COUNTS.mean()).logpmf([0, 1, 2, 3, 5])
    draws = oc.kl_divergence(fit, prior=prior, draws=20_000, random_seed=0)
    assert draws.mean() == pytest.approx(expected_kl(np.array([20, 6, 4, 4, 14]), log_q), abs=0.006)
    impossible = oc.DirichletProcess(1, {"c": 1.0})
    fit = oc.fit(oc.categorical("abba", states="abc"))
    assert (oc.kl_divergence(fit, prior=impossible, draws=5) == np.inf).all()
    assert oc.kl_divergence("aaab", fit) == pytest.approx(np.log(2) - oc.entropy("aaab"))


def test_conditions_give_the_deviance():
    hits, trials = np.array([2, 9, 14]), np.array([10, 15, 20])
    table = np.column_stack([hits, trials - hits])
    deviance = stats.chi2_contingency(table, lambda_="log-likelihood").statistic
    fit = oc.fit(binomial(hits, trials))
    assert oc.kl_divergence(fit) == pytest.approx(deviance / 90)
    rows = np.tile([1, 0], 3).repeat(table.ravel())
    by_row = oc.kl_divergence(oc.fit(bernoulli(rows)), given=np.repeat(list("abc"), trials))
    assert by_row == pytest.approx(deviance / 90)
    prior = oc.DirichletProcess(1e7, pm.Bernoulli.dist(0.5))
    limit = oc.kl_divergence([0.5, 0.5], [25 / 45, 20 / 45])
    assert oc.kl_divergence(fit, prior=prior, random_seed=0).mean() == pytest.approx(
        limit, rel=0.01
    )


def test_a_regression_is_judged_within_each_pattern_of_covariates():
    x = np.arange(40) % 2
    fit = oc.fit(regression("poisson", with_intercept(x), COUNTS))
    apart = [oc.kl_divergence(oc.fit(poisson(COUNTS[x == level]))) for level in (0, 1)]
    assert oc.kl_divergence(fit) == pytest.approx(np.mean(apart))


def test_what_a_chain_loses_by_forgetting_is_the_conditional_information():
    s = np.random.default_rng(0).integers(3, size=300)
    fit = oc.compare({k: oc.markov_chain(s, k) for k in (1, 2)}, draws=1).fits[1]
    assert oc.kl_divergence(fit) == pytest.approx(0, abs=1e-12)
    expected = oc.mutual_information(s[2:], s[:-2], given=s[1:-1])
    assert oc.kl_divergence(fit, given=s[:-2]) == pytest.approx(expected)


def test_refusals():
    with pytest.raises(oc.UnsupportedModelError, match="discrete"):
        oc.kl_divergence(oc.fit(normal()))
    sloped = oc.fit(regression("poisson", with_intercept(np.arange(40) / 40), COUNTS))
    with pytest.raises(oc.UnsupportedModelError, match="patterns of covariates"):
        oc.kl_divergence(sloped)
    with pytest.raises(oc.UnsupportedModelError, match="own rows"):
        oc.kl_divergence(COUNTS, sloped)
    with pytest.raises(TypeError, match="alone"):
        oc.kl_divergence(COUNTS)
