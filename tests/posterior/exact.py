"""Models whose evidence and leave-one-out scores are known from closed forms or grids."""

import itertools
from typing import NamedTuple

import numpy as np
import pymc as pm
from scipy import stats
from scipy.special import expit, gammaln, logsumexp


class Known(NamedTuple):
    model: pm.Model
    evidence: float
    loo: float
    unit: np.ndarray | None = None


def known(model, evidence_of, count, unit=None):
    """A unit's leave-one-out density is the ratio of the evidences with and without it."""
    labels = np.arange(count) if unit is None else unit
    whole = evidence_of(np.ones(count, dtype=bool))
    return Known(model, whole, sum(whole - evidence_of(labels != x) for x in set(labels)), unit)


def regression(rows=40, columns=3, width=2.0, seed=0):
    """Normal-inverse-gamma, under which the data are multivariate Student."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns))
    y = x @ rng.normal(size=columns) + rng.normal(size=rows)
    with pm.Model() as model:
        sigma = pm.InverseGamma("variance", 3, 3) ** 0.5
        pm.Normal("y", x @ pm.Normal("beta", 0, width * sigma, shape=columns), sigma, observed=y)
    shape = np.eye(rows) + width**2 * x @ x.T
    return known(
        model, lambda i: stats.multivariate_t(shape=shape[i][:, i], df=6).logpdf(y[i]), rows
    )


def wide_regression():
    """Thirty coefficients on fifty rows, where PSIS is too high by several nats."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(50, 30))
    y = x @ rng.normal(size=30) + rng.normal(size=50)
    with pm.Model() as model:
        pm.Normal("y", x @ pm.Normal("beta", 0, 3, shape=30), 1, observed=y)
    cov = np.eye(50) + 9 * x @ x.T
    return known(model, lambda i: stats.multivariate_normal(cov=cov[i][:, i]).logpdf(y[i]), 50)


def eight_schools(centred):
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        if centred:
            theta = pm.Normal("theta", mu, tau, shape=8)
        else:
            theta = mu + tau * pm.Normal("z", shape=8)
        pm.Normal("y", theta, errors, observed=y)
    taus = stats.halfcauchy(scale=5).ppf((np.arange(300) + 0.5) / 300)

    def evidence_of(i):
        covs = (25 + np.diag(errors[i] ** 2 + t**2) for t in taus)
        return logsumexp([stats.multivariate_normal(cov=c).logpdf(y[i]) for c in covs], b=1 / 300)

    return known(model, evidence_of, 8)


def _logistic_groups(y, trials, group, unit):
    """Binomial rows with a Normal effect for each group, on a grid of its mean and scale."""
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 1.5), pm.HalfNormal("tau", 2)
        effects = pm.Normal("effect", mu, tau, shape=len(set(group)))
        pm.Binomial("y", trials, logit_p=effects[group], observed=y)
    mus, taus, points = np.linspace(-3, 4, 57), np.arange(0.05, 5, 0.1), np.linspace(-9, 9, 145)
    prior = stats.norm(0, 1.5).logpdf(mus)[:, None] + stats.halfnorm(0, 2).logpdf(taus)
    kernel = stats.norm(mus[:, None, None], taus[:, None]).pdf(points)
    kernel /= np.maximum(kernel.sum(axis=-1, keepdims=True), 8)
    rows = stats.binom(trials, expit(points[:, None])).logpmf(y)
    members = group[:, None] == np.arange(group.max() + 1)

    def evidence_of(i):
        used = members[i][:, members[i].any(axis=0)]
        with np.errstate(divide="ignore"):
            groups = np.log(kernel @ np.exp(rows[:, i] @ used))
        return logsumexp(prior + groups.sum(axis=-1)) + np.log(0.125 * 0.1)

    return known(model, evidence_of, len(y), unit)


def effect_for_each_row():
    rng = np.random.default_rng(2)
    trials = np.repeat([10, 25, 35], 16)
    y = rng.binomial(trials, expit(rng.normal(0.8, 1.4, 48)))
    return _logistic_groups(y, trials, np.arange(48), None)


def grouped(by_group):
    rng = np.random.default_rng(3)
    group = np.repeat(np.arange(12), 4)
    y = rng.binomial(6, expit(rng.normal(0.3, 1.0, 12)[group]))
    return _logistic_groups(y, 6, group, group if by_group else None)


def mixture(spelling):
    """Two Poisson components, by a sum over all assignments of the rows."""
    y = np.array([0, 1, 1, 2, 3, 2, 9, 12, 14, 10, 11, 17])
    with pm.Model() as model:
        w = pm.Dirichlet("w", [2, 2])
        order = {"transform": pm.distributions.transforms.ordered, "initval": [2.0, 9.0]}
        rates = pm.Gamma("rates", 2, 0.3, shape=2, **(order if spelling == "ordered" else {}))
        if spelling == "labels":
            pm.Poisson("y", rates[pm.Categorical("z", w, shape=len(y))], observed=y)
        else:
            pm.Mixture("y", w, pm.Poisson.dist(rates), observed=y)

    def evidence_of(i):
        z = np.array(list(itertools.product([0, 1], repeat=i.sum())))
        counts, sums = (np.stack([z @ x, (1 - z) @ x]) for x in (np.ones(i.sum()), y[i]))
        logs = gammaln(2 + counts) + 2 * np.log(0.3) + gammaln(2 + sums)
        logs -= (2 + sums) * np.log(0.3 + counts)
        constant = gammaln(4) - gammaln(4 + i.sum()) - gammaln(y[i] + 1).sum()
        return logsumexp(logs.sum(axis=0)) + constant

    return known(model, evidence_of, len(y))


def constrained(spelling):
    """Two means with the first below the second: a prior that keeps half of its mass."""
    y = np.random.default_rng(4).normal([0.2, 0.1], 1, (6, 2))
    with pm.Model() as model:
        if spelling == "ordered":
            mu = pm.Normal(
                "mu", shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1]
            )
        else:
            mu = pm.Normal("mu", shape=2, initval=[-1, 1])
            pm.Potential("order", pm.math.switch(mu[0] < mu[1], 0, -np.inf))
        pm.Normal("y", mu, 1, observed=y)

    def evidence_of(i):
        parts = [y[i.reshape(6, 2)[:, j], j] for j in range(2)]
        free = sum(stats.multivariate_normal(cov=np.eye(len(x)) + 1).logpdf(x) for x in parts)
        means, variances = np.array([(x.sum(), 1) / np.array(len(x) + 1) for x in parts]).T
        return free + stats.norm.logcdf(np.diff(means)[0] / variances.sum() ** 0.5) + np.log(2)

    return known(model, evidence_of, 12)


def gaussian_process(spelling):
    rng = np.random.default_rng(5)
    x = np.sort(rng.uniform(0, 10, 25))
    y = np.sin(x) + rng.normal(0, 0.4, 25)
    with pm.Model() as model:
        sigma, kernel = pm.HalfNormal("sigma"), pm.gp.cov.Matern32(1, 1.5)
        if spelling == "marginal":
            pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x[:, None], y, sigma)
        else:
            pm.Normal("y", pm.gp.Latent(cov_func=kernel).prior("f", x[:, None]), sigma, observed=y)
    r = np.sqrt(3) * np.abs(x[:, None] - x) / 1.5
    cov, sigmas = (1 + r) * np.exp(-r), np.arange(0.01, 1.5, 0.02)

    def evidence_of(i):
        values, vectors = np.linalg.eigh(cov[i][:, i])
        logs = stats.norm(0, np.sqrt(values + sigmas[:, None] ** 2)).logpdf(y[i] @ vectors)
        return logsumexp(logs.sum(axis=1) + stats.halfnorm.logpdf(sigmas), b=0.02)

    return known(model, evidence_of, 25)


def change_point():
    y = np.random.default_rng(6).poisson(np.where(np.arange(30) < 12, 4, 1.5))
    with pm.Model() as model:
        rates, at = pm.Exponential("rates", 0.5, shape=2), pm.DiscreteUniform("at", 0, 29)
        pm.Poisson("y", pm.math.switch(np.arange(30) < at, rates[0], rates[1]), observed=y)

    def evidence_of(i):
        early = np.arange(30)[i] < np.arange(30)[:, None]
        counts, sums = (np.stack([early @ x, ~early @ x]) for x in (np.ones(i.sum()), y[i]))
        logs = np.log(0.5) + gammaln(1 + sums) - (1 + sums) * np.log(0.5 + counts)
        return logsumexp(logs.sum(axis=0), b=1 / 30) - gammaln(y[i] + 1).sum()

    return known(model, evidence_of, 30)


def moving_support():
    y = np.random.default_rng(7).uniform(0, 3, 10)
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Pareto("top", 2, 1, initval=4), observed=y)
    return known(model, lambda i: np.log(2 / (2 + i.sum()) / y[i].max() ** (2 + i.sum())), 10)


def variable_selection():
    rng = np.random.default_rng(8)
    x = rng.normal(size=(25, 4))
    y = x[:, 0] + rng.normal(size=25)
    with pm.Model() as model:
        beta = pm.Bernoulli("used", 0.5, shape=4) * pm.Normal("beta", shape=4)
        pm.Normal("y", x @ beta, 1, observed=y)
    covs = [np.eye(25) + (x * used) @ x.T for used in itertools.product([0, 1], repeat=4)]

    def evidence_of(i):
        logs = [stats.multivariate_normal(cov=c[i][:, i]).logpdf(y[i]) for c in covs]
        return logsumexp(logs, b=1 / 16)

    return known(model, evidence_of, 25)


def local_level():
    rng, t = np.random.default_rng(9), np.arange(25)
    y = rng.normal(rng.normal(0, 0.5, 25).cumsum(), 0.5)
    with pm.Model() as model:
        start, step = pm.Normal.dist(0, 2), pm.HalfNormal("step")
        level = pm.GaussianRandomWalk("level", 0, step, init_dist=start, shape=25)
        pm.Normal("y", level, 0.5, observed=y)
    steps = np.arange(0.01, 2, 0.02)
    covs = 4 + np.eye(25) / 4 + steps[:, None, None] ** 2 * np.minimum.outer(t, t)

    def evidence_of(i):
        logs = [stats.multivariate_normal(cov=c[i][:, i]).logpdf(y[i]) for c in covs]
        return logsumexp(logs + stats.halfnorm.logpdf(steps), b=0.02)

    return known(model, evidence_of, 25)


CASES = {
    "variable selection": variable_selection,
    "local level": local_level,
    "regression": regression,
    "wide regression": wide_regression,
    "wide regression, unknown scale": lambda: regression(60, 20),
    "centred schools": lambda: eight_schools(True),
    "non-centred schools": lambda: eight_schools(False),
    "effect for each row": effect_for_each_row,
    "grouped, by row": lambda: grouped(False),
    "grouped, by group": lambda: grouped(True),
    "mixture": lambda: mixture("plain"),
    "ordered mixture": lambda: mixture("ordered"),
    "labelled mixture": lambda: mixture("labels"),
    "ordered means": lambda: constrained("ordered"),
    "constrained means": lambda: constrained("potential"),
    "marginal process": lambda: gaussian_process("marginal"),
    "latent process": lambda: gaussian_process("latent"),
    "change point": change_point,
    "moving support": moving_support,
}
