"""`compare` beside sampling and beside `find_MAP`, and how it grows with the rows."""

import os
import tempfile

import arviz_stats
import numpy as np
import pymc as pm
from harness import in_new_process, peak_megabytes, report, timed
from scipy.special import expit

import pymc_occam as oc


def logistic_regressions(rows, sizes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, max(sizes)))
    y = rng.random(rows) < expit(0.3 + x @ (0.6 ** np.arange(1, max(sizes) + 1)))
    models = {}
    for size in sizes:
        with pm.Model() as models[f"{size} covariates"]:
            eta = pm.Normal("a", 0, 5) + x[:, :size] @ pm.Normal("b", 0, 5, shape=size)
            pm.Bernoulli("y", logit_p=eta, observed=y)
    return models


def sample_and_compare(models):
    traces = {}
    for name, model in models.items():
        traces[name] = pm.sample(model=model, cores=2, progressbar=False, random_seed=1)
        pm.compute_log_likelihood(traces[name], model=model, progressbar=False)
    return arviz_stats.compare(traces)


def seconds_for(job):
    """Compilation is included, and so are the modules that `oc.compare` loads on first use."""
    models = logistic_regressions(3000, (1, 2, 4))
    jobs = {
        "compare": lambda: oc.compare(models, random_seed=1),
        "sample": lambda: sample_and_compare(models),
        "find_MAP": lambda: [pm.find_MAP(model=m, progressbar=False) for m in models.values()],
    }
    return timed(jobs[job])


def cost_at(rows):
    models, compare = logistic_regressions(rows, (5, 10)), oc.compare
    return timed(lambda: compare(models, random_seed=1)), peak_megabytes()


def cold_and_warm(job):
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
        return [in_new_process(seconds_for, job, env=env) for _ in range(2)]


def main():
    ours = cold_and_warm("compare")
    peers = [("sample", "pm.sample and az.compare", 20), ("find_MAP", "pm.find_MAP", 2)]
    for job, peer, target in peers:
        for cache, own, theirs in zip(("cold", "warm"), ours, cold_and_warm(job), strict=True):
            report(f"three logistic regressions, {cache} cache", own, peer, theirs, target)

    (small, _), (large, megabytes) = (in_new_process(cost_at, n) for n in (100_000, 1_000_000))
    report("1,000,000 rows", large, "ten times 100,000 rows", 10 * small, 1)
    print(f"1,000,000 rows: peak memory {megabytes:.0f} MB (target under 2,000)")


if __name__ == "__main__":
    main()
