"""The distribution of values that are censored from above at limits that vary from row to row.

Their own distribution function would count each censored time as an event, so both the data and
a model's replicates are summarised by the product-limit estimate of Kaplan and Meier.
"""

import numpy as np

from pymc_occam.core.numerics import IN_MEMORY, chunks
from pymc_occam.dp.weights import gamma_weights

# Draws of the Bayesian bootstrap behind a band, which give its width to about 5%.
_DRAWS = 200


def product_limit(
    times: np.ndarray, events: np.ndarray, weights: np.ndarray, grid: np.ndarray
) -> np.ndarray:
    """The distribution function on a grid, for each row of weights."""
    # At a tie, the events come before the censorings.
    order = np.lexsort((~events, times))
    weights = weights[:, order]
    at_risk = np.cumsum(weights[:, ::-1], axis=1)[:, ::-1]
    hazard = np.divide(
        weights * events[order], at_risk, out=np.zeros(at_risk.shape), where=at_risk > 0
    )
    survival = np.cumprod(np.pad(1 - hazard, ((0, 0), (1, 0)), constant_values=1), axis=1)
    return 1 - survival[:, np.searchsorted(times[order], grid, side="right")]


def posterior_moments(
    times: np.ndarray,
    events: np.ndarray,
    unit_of: np.ndarray,
    within: np.ndarray,
    counts: np.ndarray,
    grid: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The estimate, and its variance when units with these counts get Dirichlet weights."""
    rng = np.random.default_rng(0)

    def curves(by_unit: np.ndarray) -> np.ndarray:
        return product_limit(times, events, by_unit[:, unit_of] * within, grid)

    sizes = (part.stop - part.start for part in chunks(_DRAWS, len(times), IN_MEMORY))
    draws = np.vstack([curves(gamma_weights(counts, size, rng)) for size in sizes])
    return curves(counts[None])[0], draws.var(axis=0)


def replicated(
    replicates: np.ndarray,
    known: np.ndarray,
    times: np.ndarray,
    events: np.ndarray,
    weights: np.ndarray,
    grid: np.ndarray,
) -> np.ndarray:
    """The estimate that data from a model would give, from (replicates, rows) of them.

    A row whose event was seen may have no `known` censoring time. One is then drawn from the
    estimate of the censoring distribution, given that it comes later than the event.
    """
    rng, sorted_times = np.random.default_rng(0), np.append(np.sort(times), np.inf)
    censored_by = product_limit(times, ~events, weights[None], sorted_times[:-1])[0]
    before = np.append(0.0, censored_by)[np.searchsorted(sorted_times, times)]
    drawn = sorted_times[np.searchsorted(censored_by, rng.uniform(before, 1, replicates.shape))]
    limits = np.where(events, np.maximum(drawn, times), times)
    limits = np.where(np.isfinite(known), known, limits)
    seen, ended = np.minimum(replicates, limits).ravel(), (replicates < limits).ravel()
    return product_limit(seen, ended, np.tile(weights, (1, len(replicates))), grid)[0]
