"""What a user could do in place of each call that `everything.py` times, and how far they agree.

A peer that would take minutes is timed on a part of its work and scaled up. Wherever that leaves a
choice, it favours the peer: samplers are given two cores, and are not charged for compiling.
"""

import time
from typing import NamedTuple

import arviz as az
import numpy as np
import pymc as pm
import statsmodels.api as sm
from scipy import integrate, optimize, special, stats

QUIETLY = {"progressbar": False, "quiet": True, "compute_convergence_checks": False}
# Of a sampler's usual run, four chains of 1,000 tuning steps and 1,000 draws, each core makes half.
STEPS_FOR_A_CORE = 4000
SHORT_RUN, SCORED_ROWS, REFITS = 200, 500, 10


class Peer(NamedTuple):
    """Its seconds for the whole job; and how far its answer is from ours, and may be."""

    name: str
    seconds: float
    difference: float
    tolerance: float


def clocked(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def short_run(model):
    """A trace, and the seconds of one step after tuning."""
    trace = pm.sample(SHORT_RUN, tune=SHORT_RUN, chains=1, model=model, random_seed=1, **QUIETLY)
    return trace, float(trace.sample_stats["perf_counter_diff"].median())


def sampled_loo(models, name, result):
    trace, step = short_run(models[name])
    pm.compute_log_likelihood(trace, model=models[name], progressbar=False)
    scores = trace.log_likelihood["y"]
    trace["log_likelihood"] = scores[:, :, :SCORED_ROWS].to_dataset()
    az.loo(trace, reff=1.0)
    found, seconds = clocked(lambda: az.loo(trace, reff=1.0, pointwise=True).elpd_i)
    seconds = len(models) * (STEPS_FOR_A_CORE * step + seconds * scores.shape[2] / len(found))
    gap = found.sum() - result.to_elpd()[name].elpd_i[:SCORED_ROWS].sum()
    how = f"pm.sample and az.loo, scaled from {SHORT_RUN} draws of one model"
    return Peer(how, seconds, float(gap), 2.0)


def sampled_effects(model, tree):
    """The difference is the root mean square of that in the means, in standard deviations."""
    trace, step = short_run(model)
    ours, theirs = (x.posterior["effect"][0] for x in (tree, trace))
    gaps = (ours.mean("draw").values - theirs.mean("draw").values) / ours.std("draw").values
    how = f"one chain of pm.sample, scaled from {SHORT_RUN} draws"
    return Peer(how, (1000 + len(ours)) * step, float(np.sqrt(np.mean(gaps**2))), 0.25)


def smc_evidence(models, name, result, particles):
    def run(count):
        options = {"chains": 1, "progressbar": False, "compute_convergence_checks": False}
        return clocked(lambda: pm.sample_smc(count, model=models[name], random_seed=1, **options))

    run(20)
    (_, fixed), (trace, seconds) = run(20), run(particles)
    stages = np.hstack(trace.sample_stats["log_marginal_likelihood"].values.ravel()).astype(float)
    seconds = len(models) * (seconds - fixed) * STEPS_FOR_A_CORE / particles
    gap = stages[~np.isnan(stages)][-1] - result.table.loc[name, "utility"]
    how = f"pm.sample_smc, scaled from {particles} particles of one model"
    return Peer(how, seconds, float(gap), 50 / particles**0.5)


def gamma_fit(design, y, start=None, offset=0.0):
    """The coefficients, the shape and the log-likelihood of a Gamma regression."""
    family = sm.families.Gamma(sm.families.links.Log())
    fit = sm.GLM(y, design, family, offset=offset + np.zeros(len(y))).fit(start, tol=1e-7)
    gap = fit.deviance / 2 / len(y)
    shape = optimize.brentq(lambda a: np.log(a) - special.digamma(a) - gap, 1e-3, 1e12)
    return fit.params, shape, stats.gamma.logpdf(y, shape, scale=fit.mu / shape).sum()


def refitted_rows(x, y, name, result):
    design = sm.add_constant(x)
    start = gamma_fit(design, y)[0]

    def left_out(i):
        beta, shape, _ = gamma_fit(np.delete(design, i, axis=0), np.delete(y, i), start)
        return stats.gamma.logpdf(y[i], shape, scale=np.exp(design[i] @ beta) / shape)

    found, seconds = clocked(lambda: [left_out(i) for i in range(REFITS)])
    gap = np.abs(found - result.to_elpd()[name].elpd_i.values[:REFITS]).max()
    how = f"statsmodels for the Gamma model alone, scaled from {REFITS} refits"
    return Peer(how, seconds * len(y) / REFITS, gap, 1e-3)


def profiled_intercept(x, y, intervals):
    beta, _, top = gamma_fit(sm.add_constant(x), y)

    def excess(intercept):
        fall = top - gamma_fit(x, y, beta[1:], intercept)[2]
        return np.sqrt(2 * fall) - stats.norm.ppf(0.975)

    guesses = beta[0] + np.outer([-1, 1], [1.0, 1.1]) / np.sqrt(len(y))
    ends, seconds = clocked(
        lambda: [optimize.newton(excess, a, x1=b, tol=1e-5) for a, b in guesses]
    )
    gap = np.abs(ends - intervals.loc["a"].to_numpy()).max()
    how = "statsmodels and a root finder, scaled from one parameter"
    return Peer(how, seconds * len(intervals), gap, 1e-4)


def integrated_groups(old, new, estimate, scores):
    """`old` and `new` list each group's counts."""
    mean, sd = float(estimate["mean"]), float(estimate["sd"])

    def log_integral(y):
        total, constant = y.sum(), special.gammaln(y + 1).sum() + np.log(sd * np.sqrt(2 * np.pi))

        def integrand(u):
            return np.exp(total * u - len(y) * np.exp(u) - ((u - mean) / sd) ** 2 / 2 - constant)

        return np.log(integrate.quad(integrand, mean - 8 * sd, mean + 8 * sd, epsabs=0)[0])

    pairs = [(a, b) for a, b in zip(old, new, strict=True) if len(b)]
    found, seconds = clocked(
        lambda: sum(log_integral(np.append(a, b)) - log_integral(a) for a, b in pairs)
    )
    return Peer("SciPy's quad for each group", seconds, found - float(scores.sum()), 0.01)


def simulated_deviances(x, y, result, rng):
    def fitted(y, start):
        def chances(p):
            return p[0] + (1 - 2 * p[0]) * special.ndtr(p[1] * (x - p[2]))

        def deviance(p):
            expected = 20 * chances(p)
            return 2 * np.sum(special.rel_entr([y, 20 - y], [expected, 20 - expected]))

        found = optimize.minimize(deviance, start, bounds=[(1e-9, 0.1), (0.2, 4), (-2, 2)])
        return found.fun, found.x, chances(found.x)

    statistic, estimate, chances = fitted(y, [0.05, 1, 0])
    seconds = clocked(lambda: [fitted(y, estimate) for y in rng.binomial(20, [chances] * 50)])[1]
    how = "SciPy's fits to 2,000 simulated tables, scaled from 50"
    return Peer(how, seconds * 2000 / 50, statistic - result.g2, 1e-3)


def sequential_refits(x, y, result, mcse, rng):
    """The time is for the Gamma model. The answer is checked for the log-normal one."""
    design, given = sm.add_constant(x), x.shape[1] + 2

    def utility(order):
        rows, logs, total = design[order], np.log(y[order]), 0.0
        for t in range(given, len(y)):
            beta, [squares], *_ = np.linalg.lstsq(rows[:t], logs[:t])
            spread = squares / t * (1 + rows[t] @ np.linalg.solve(rows[:t].T @ rows[:t], rows[t]))
            square = (logs[t] - rows[t] @ beta) ** 2 / spread
            total -= (t + 1) / 2 * np.log1p(square / t) + np.log(t * spread) / 2
            total -= special.betaln(0.5, t / 2) + logs[t]
        return total

    def normaliser(t):
        start = gamma_fit(design[:t], y[:t])[0]
        values = np.exp(design[t] @ start + np.linspace(-3, 2, 16))
        return [gamma_fit(design[: t + 1], np.append(y[:t], v), start)[2] for v in values]

    utilities = [utility(rng.permutation(len(y))) for _ in range(300)]
    orders, steps = np.var(utilities) / mcse**2, np.linspace(2 * given, len(y) - 1, 4, dtype=int)
    seconds = clocked(lambda: [normaliser(t) for t in steps])[1] * (len(y) - given) / len(steps)
    how = f"statsmodels, scaled from {len(steps)} steps to the {orders:.0f} orders of that error"
    gap = np.mean(utilities) - result.table.loc["lognormal", "utility"]
    return Peer(how, seconds * orders, gap, 3 * stats.sem(utilities))


def fitted_people(x, y, result):
    links, design = sm.families.links, sm.add_constant(x)

    def utilities(y):
        families = (sm.families.Binomial(link) for link in (links.Logit(), links.Probit()))
        return [sm.GLM(np.column_stack([y, 20 - y]), design, f).fit().llf - 2 for f in families]

    found, seconds = clocked(lambda: [utilities(row) for row in y[:100]])
    gap = np.abs(found - result.each[["logit", "probit"]].to_numpy()[:100]).max()
    how = "statsmodels for each" + ", scaled from 100" * (len(y) > 100)
    return Peer(how, seconds * len(y) / len(found), gap, 1e-3)
