"""Observed shares of successes beside each model's probabilities, in bins."""

from collections.abc import Mapping

import numpy as np

from pymc_occam.core.observed import Outcome
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.selection.predictive import Predictive
from pymc_occam.selection.units import Units

# Hosmer and Lemeshow's deciles of risk.
_BINS = 10


def calibration(
    outcome: Outcome, places: np.ndarray, units: Units, models: Mapping[str, Predictive]
) -> dict[str, np.ndarray]:
    """By model, a row for each bin: the mean fitted probability, the successes and the trials.

    It is empty unless the outcome counts successes and every model gives each row's probability.
    `places` has the aligned position of each of the outcome's entries, or -1.
    """
    if outcome.core_ndim:
        return {}
    used = places >= 0
    places, successes = places[used], outcome.values[used]
    trials = np.broadcast_to(1 if outcome.trials is None else outcome.trials, used.shape)[used]
    if not ((successes >= 0) & (successes <= trials)).all():
        return {}
    weights, tables = units.copies[places], {}
    for name, model in models.items():
        observed, entries = units.alignment.datasets[name], units.alignment.entries[name][places]
        try:
            chances = model.chances(entries)
        except UnsupportedModelError:
            return {}
        # A row with no term for its failures has one term: that of the value that was seen.
        if (single := ~np.isin(2 * entries + 1, observed.term_keys)).any() and trials.max() > 1:
            return {}
        chances = np.where(single & (successes == 0), 1 - chances, chances)
        tables[name] = _binned(chances, weights * successes, weights * trials)
    return tables


def _binned(chances: np.ndarray, successes: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """Bins of about equal numbers of trials. Rows with one probability stay together."""
    levels = np.arange(1, _BINS) / _BINS
    edges = np.quantile(chances, levels, method="inverted_cdf", weights=trials)
    bins = np.searchsorted(edges, chances - 1e-9)
    sums = np.column_stack([np.bincount(bins, x) for x in (chances * trials, successes, trials)])
    expected, successes, trials = sums[sums[:, 2] > 0].T
    return np.column_stack([expected / trials, successes, trials])
