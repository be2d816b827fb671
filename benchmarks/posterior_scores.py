"""Ranking posterior draws by LOO, against az.compare: two models, 4,000 draws by 10,000 points.

Run: python benchmarks/posterior_scores.py [points]
"""

import sys
import warnings

import arviz as az
import numpy as np
from harness import report, timed

import pymc_occam as oc

CHAINS, DRAWS = 4, 1000


def trace_of_regression(design, y, rng, keep_means):
    """Exact draws from the posterior of a linear regression under the reference prior."""
    (n, k), precision = design.shape, design.T @ design
    estimate = np.linalg.solve(precision, design.T @ y)
    squares = np.sum((y - design @ estimate) ** 2)
    sigma = np.sqrt(squares / rng.chisquare(n - k, (CHAINS, DRAWS, 1)))
    noise = rng.multivariate_normal(np.zeros(k), np.linalg.inv(precision), (CHAINS, DRAWS))
    beta = estimate + sigma * noise
    means = beta @ design.T
    scores = -0.5 * ((y - means) / sigma) ** 2 - np.log(sigma * np.sqrt(2 * np.pi))
    return az.from_dict(
        {
            "posterior": {"beta": beta, "sigma": sigma[..., 0]}
            | ({"mu": means} if keep_means else {}),
            "log_likelihood": {"y": scores},
            "observed_data": {"y": y},
        }
    )


def measure(points, keep_means):
    rng = np.random.default_rng(0)
    x = rng.normal(size=points)
    y = 1 + x + 0.03 * x**2 + rng.standard_t(5, points)
    traces = {
        f"degree {d}": trace_of_regression(np.vander(x, d + 1), y, rng, keep_means) for d in (1, 2)
    }
    compare, tables = oc.compare, {}

    ours = timed(lambda: tables.update(ours=compare(traces, penalty="loo", random_seed=1).table))
    with warnings.catch_warnings(action="ignore"):
        theirs = timed(lambda: tables.update(theirs=az.compare(traces, round_to="none")))
    job = f"LOO of 2 models, 4,000 draws by {points:,} points" + ", mean kept" * keep_means
    report(job, ours, "az.compare", theirs, 2)
    gap = (tables["ours"]["utility"] - tables["theirs"]["elpd"]).abs().max()
    print(
        f"Largest difference in elpd: {gap:.1e} (target 1e-08, {'met' if gap < 1e-8 else 'MISSED'})"
    )


if __name__ == "__main__":
    # Bambi's traces, and many others, keep the mean of each observation in the posterior.
    for keep_means in (False, True):
        measure(int(sys.argv[1]) if sys.argv[1:] else 10_000, keep_means)
