"""NML and FIA beside the alternatives. Name some jobs to run only those.

python benchmarks/nml.py [large tree fia multinomial]
"""

import sys
import time

import numpy as np
import pymc as pm
from harness import in_new_process, peak_megabytes, report, timed
from scipy import optimize
from scipy.special import gammaln, logsumexp, softmax, xlogy

import pymc_occam as oc

# One person's share of Bröder & Schütz (2009, experiment 3): old items, then new ones.
TRIALS = np.array([6, 15, 30, 45, 54, 54, 45, 30, 15, 6])
# R's MPTinR took this long for the same FIA on two such cores. It is not run here.
MPTINR_SECONDS = 1.6


def two_thresholds():
    with pm.Model() as model:
        old, new, guess = pm.Uniform("Do"), pm.Uniform("Dn"), pm.Uniform("g", shape=5)
        p = pm.math.concatenate([old + (1 - old) * guess, (1 - new) * guess])
        pm.Binomial("old", TRIALS, p, observed=TRIALS // 2)
    return model


def large_tree():
    """Four strengths, each with two thresholds, crossed with twelve guessing rates."""
    with pm.Model() as model:
        old, new = pm.Uniform("Do", shape=(4, 1)), pm.Uniform("Dn", shape=(4, 1))
        guess = pm.Uniform("g", shape=12)
        pm.Binomial("hits", 50, old + (1 - old) * guess, observed=np.full((4, 12), 35))
        pm.Binomial("alarms", 50, (1 - new) * guess, observed=np.full((4, 12), 10))
    return model


def large_logistic():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 9))
    with pm.Model() as model:
        logit = pm.Normal("a") + x @ pm.Normal("b", shape=9)
        pm.Bernoulli("y", logit_p=logit, observed=rng.integers(2, size=500))
    return model


def first_call(name, mcse):
    model, start = globals()[name](), time.perf_counter()
    result = oc.complexity(model, mcse=mcse, random_seed=1, progressbar=False)
    return time.perf_counter() - start, result.value, result.mcse, peak_megabytes()


def saturated_weights(count, rng):
    """Draw from the saturated model's NML, and fit the tree to each draw with SciPy."""
    draws, log_saturated = [], 0.0
    for n in TRIALS:
        k = np.arange(n + 1)
        ways = gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
        logs = ways + xlogy(k, k / n) + xlogy(n - k, 1 - k / n)
        draws.append(rng.choice(k, count, p=softmax(logs)))
        log_saturated += logsumexp(logs)

    def score(p, y):
        return np.sum(xlogy(y, p) + xlogy(TRIALS - y, 1 - p))

    def loss(theta, y):
        old, new, guess = theta[0], theta[1], theta[2:]
        p = np.concatenate([old + (1 - old) * guess, (1 - new) * guess])
        hit, alarm = np.split(y / p - (TRIALS - y) / (1 - p), 2)
        slope = [hit @ (1 - guess), -alarm @ guess, *(hit * (1 - old) + alarm * (1 - new))]
        return -score(p, y), -np.array(slope)

    def fitted(y):
        bounds = [(1e-6, 1 - 1e-6)] * 7
        return -optimize.minimize(loss, np.full(7, 0.5), (y,), jac=True, bounds=bounds).fun

    return np.array([log_saturated + fitted(y) - score(y / TRIALS, y) for y in np.transpose(draws)])


def tree():
    seconds, value, mcse, _ = in_new_process(first_call, "two_thresholds", 0.02)
    rng = np.random.default_rng(0)
    each = timed(lambda: saturated_weights(500, rng)) / 500
    # The peer's weights are so uneven that 500 would not show their spread.
    logs = saturated_weights(5000, rng)
    variance = len(logs) * np.sum(softmax(logs) ** 2) - 1
    print(f"two thresholds, 300 trials: {value:.3f} ± {mcse:.3f}; peer's CV {variance**0.5:.1f}")
    peer = "a SciPy fit for each saturated draw, scaled to equal error"
    report("NML, first call", seconds, peer, each * variance / mcse**2, 100)


def fia():
    model, seeds = two_thresholds(), iter(range(4))

    def call():
        return oc.complexity(model, method="fia", mcse=0.003, random_seed=next(seeds))

    print(call())
    report("FIA to 0.003, second call", timed(call), "MPTinR (recorded)", MPTINR_SECONDS, 2)


def recurrence(n, categories):
    """Sum the binomial's terms, then add a category at a time."""
    k = np.arange(n + 1)
    halves = xlogy(k, k / n) - gammaln(k + 1)
    before, last = 0.0, logsumexp(halves + halves[::-1]) + gammaln(n + 1)
    for size in range(1, categories - 1):
        before, last = last, np.logaddexp(last, np.log(n / size) + before)
    return last


def multinomial(n=10**7, categories=10**4):
    with pm.Model() as model:
        p = pm.Dirichlet("p", np.ones(categories))
        pm.Multinomial("y", n, p, observed=np.full(categories, n // categories))
    seeds = iter(range(5))

    def call():
        # A new seed keeps the result from being remembered.
        return oc.complexity(model, random_seed=next(seeds)).value

    np.testing.assert_allclose(call(), recurrence(n, categories), rtol=1e-9)
    peer = timed(lambda: recurrence(n, categories), 3)
    report("multinomial, n 1e7, K 1e4", timed(call, 3), "the recurrence in NumPy", peer, 2)


def large():
    for name in ("large_logistic", "large_tree"):
        seconds, value, mcse, megabytes = in_new_process(first_call, name, 0.05)
        verdict = "met" if seconds < 60 and megabytes < 1000 else "MISSED"
        print(
            f"{name}: {value:.3f} ± {mcse:.3f} in {seconds:.3g} s and {megabytes:.0f} MB "
            f"(target 0.05 in a minute and 1 GB, {verdict})",
            flush=True,
        )


if __name__ == "__main__":
    # A new process starts from its parent's peak memory, so the large jobs go first.
    for job in sys.argv[1:] or ("large", "tree", "fia", "multinomial"):
        globals()[job]()
