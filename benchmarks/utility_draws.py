"""Posterior draws of the utilities, beside ArviZ's Bayesian bootstrap of the same scores.

Run with ``python benchmarks/utility_draws.py``. It exits with 1 if a target is missed.
"""

import sys
import time
import tracemalloc
from collections.abc import Callable

import arviz_stats
import numpy as np
import xarray as xr
from arviz_stats.utils import ELPDDataLOO
from scipy import special, stats

from pymc_occam.dp.weights import bootstrap_means
from pymc_occam.runtime import Runner, seed_sequence

ROWS, MODELS = 100_000, 5
DRAWS = 1000  # The number that ArviZ makes.
TARGET_SPEEDUP, TARGET_MEGABYTES = 4, 100


def pointwise_scores(rows: int) -> np.ndarray:
    """Log scores of close rivals. No rows are tied, which is the slowest case."""
    y = np.random.default_rng(0).normal(size=(rows, 1))
    return stats.norm.logpdf(y, np.linspace(-0.01, 0.01, MODELS))


def occam_weights(scores: np.ndarray, draws: int = DRAWS) -> np.ndarray:
    runner = Runner(progressbar=False)
    means = bootstrap_means(scores, np.ones(len(scores)), draws, seed_sequence(1), runner)
    return special.softmax(len(scores) * means, axis=1).mean(axis=0)


def as_elpd(score: np.ndarray) -> ELPDDataLOO:
    return ELPDDataLOO(
        elpd=score.sum(),
        se=score.std() * len(score) ** 0.5,
        p=0,
        n_samples=1000,
        n_data_points=len(score),
        scale="log",
        warning=False,
        good_k=0.7,
        elpd_i=xr.DataArray(score, dims="row"),
        pareto_k=xr.DataArray(np.zeros(len(score)), dims="row"),
    )


def measure(name: str, job: Callable[[], np.ndarray], repeats: int = 3) -> tuple[float, float]:
    """Print and return the best time, and the peak of extra memory in a run of its own."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - start)
    tracemalloc.start()
    weights = job()
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    print(
        f"{name:<40} first {seconds[0]:7.3f} s  best {min(seconds):7.3f} s  {megabytes:5.0f} MB  "
        f"weights {np.round(weights, 2)}"
    )
    return min(seconds), megabytes


def main() -> bool:
    scores = pointwise_scores(ROWS)
    elpds = {f"model {index}": as_elpd(score) for index, score in enumerate(scores.T)}

    def arviz_weights() -> np.ndarray:
        table = arviz_stats.compare(elpds, method="BB-pseudo-BMA")
        return table["weight"].sort_index().to_numpy(dtype=float)

    print(f"{DRAWS:,} draws, {ROWS:,} rows, {MODELS} models")
    ours, megabytes = measure("pymc-occam", lambda: occam_weights(scores))
    theirs, _ = measure('az.compare(method="BB-pseudo-BMA")', arviz_weights)
    print(f"{theirs / ours:.1f} times faster (target {TARGET_SPEEDUP})")
    print(f"{megabytes:.0f} MB extra (target under {TARGET_MEGABYTES})\n")

    few, many = pointwise_scores(5), pointwise_scores(1_000_000)
    measure("4,000 draws, 5 rows", lambda: occam_weights(few, 4000))
    measure("4,000 draws, 1,000,000 rows", lambda: occam_weights(many, 4000), repeats=1)
    return theirs / ours >= TARGET_SPEEDUP and megabytes < TARGET_MEGABYTES


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
