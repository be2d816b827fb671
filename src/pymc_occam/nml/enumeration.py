"""The exact normaliser of a small model: a fit for each value of its sufficient statistic."""

import math
from functools import partial
from itertools import chain, combinations

import numpy as np
from scipy.special import gammaln, logsumexp, softmax

from pymc_occam.core.differentiable import DataSets
from pymc_occam.core.numerics import chunks
from pymc_occam.core.structure import MultinomialTable
from pymc_occam.core.student_mixture import StudentMixture
from pymc_occam.errors import FitError
from pymc_occam.nml.experiment import Experiment, shortfalls
from pymc_occam.optimize.multistart import Starts
from pymc_occam.runtime import Runner

# Counts held at once, and data sets in one task.
_MOST_ENTRIES, _SETS_AT_ONCE = 40_000_000, 10_000
# Four agreeing starts confirm a maximum, or more where others were found.
_CONFIDENCE, _MOST_STARTS = 0.99, 24
# Points that are scored against every data set to find it a start; and the scores in all.
_POOL_SIZES, _POOL_WORK = (32, 16_384), 5e6
# Rounds of further starts, from points within so many nats of a maximum.
_MOST_CHECKS, _NEAR = 8, 0.05
# In nats: the tolerance of each ascent, and the doubt that an exact result may have.
_TOLERANCE, _ACCURACY = 1e-8, 1e-5


def list_counts(table: MultinomialTable, most: int) -> tuple[np.ndarray, np.ndarray] | None:
    """One set of counts for each value of the statistic, and the log of its multiplicity.

    None if there are more than `most`.
    """
    most = min(most, _MOST_ENTRIES // int(table.sizes.sum()))
    shapes = list(zip(table.trials.tolist(), table.sizes.tolist(), strict=True))
    ways = [math.comb(n + size - 1, size - 1) if min(n, size) < 40 else 2**64 for n, size in shapes]
    keys = _cell_keys(table)
    if max(ways) > most or (keys is None and sum(map(math.log, ways)) > math.log(most)):
        return None
    statistics, logs, steps = np.zeros(1, dtype=np.uint64), np.zeros(1), []
    for (n, size), first in zip(shapes, table.firsts, strict=True):
        counts = _compositions(n, size)
        if len(counts) * len(logs) > 100 * most:
            return None
        logs = np.add.outer(logs, gammaln(n + 1) - gammaln(counts + 1).sum(axis=1)).ravel()
        kept = np.arange(len(logs))
        if keys is not None:
            added = counts.astype(np.uint64) @ keys[first : first + size]
            sums = np.add.outer(statistics, added).ravel()
            statistics, kept, same = np.unique(sums, return_index=True, return_inverse=True)
            pooled = np.full(len(kept), -np.inf)
            np.logaddexp.at(pooled, same, logs)
            logs = pooled
        if len(logs) > most:
            return None
        steps.append((counts, *np.divmod(kept, len(counts))))
    members, columns = np.arange(len(logs)), []
    for counts, parents, choices in reversed(steps):
        columns.append(counts[choices[members]])
        members = parents[members]
    return np.hstack(columns[::-1], dtype=float), logs


def sum_suprema(
    experiment: Experiment, sets: DataSets, log_ways: np.ndarray, runner: Runner
) -> float:
    """The log normaliser, from the listed data sets."""
    proposal = experiment.initial_proposal(np.random.default_rng(0))
    batches = [(sets[part], log_ways[part]) for part in chunks(len(sets), 1, _SETS_AT_ONCE)]
    task = partial(_sum_batch, proposal)
    return float(logsumexp(runner.map(task, experiment, batches, description="Enumerating")))


def _sum_batch(
    proposal: StudentMixture, experiment: Experiment, batch: tuple[DataSets, np.ndarray]
) -> float:
    """The log of the sum of the data sets' greatest likelihoods, each times its multiplicity."""
    (sets, log_ways), rng = batch, np.random.default_rng(0)
    # Counts are scored by one matrix product, and other data by running the model on each.
    each = len(sets) * (1 if sets.data is None else experiment.likelihood.width)
    size = _POOL_SIZES[0] if experiment.unimodal else int(np.clip(_POOL_WORK / each, *_POOL_SIZES))

    def fresh_pool() -> np.ndarray:
        return experiment.possible_draws(proposal, size, rng)[0]

    def total(tops: np.ndarray) -> float:
        return float(logsumexp(tops + log_ways))

    pool, transform = fresh_pool(), experiment.transform
    search = experiment.suprema(
        sets,
        pool[experiment.best_of(transform.to_box(pool), sets)[0]],
        proposal,
        rng,
        tolerance=_TOLERANCE,
        confidence=_CONFIDENCE,
        starts=_MOST_STARTS,
    )
    gain = 0.0
    # Starts can agree on a lower maximum. So the search goes on, from fresh points and from other
    # data sets' maxima wherever those come near a data set's own, until that gains nothing.
    for _ in range(0 if experiment.unimodal else _MOST_CHECKS):
        before = search.top
        others = rng.permutation(search.ends.theta[search.leaders])[:size]
        for pool, margin in ((transform.inside(fresh_pool()), _NEAR), (others, -search.tie)):
            best, merit = experiment.best_of(pool, sets)
            rivals = np.flatnonzero(merit > search.top - margin)
            search.climb(Starts(pool[best[rivals]], rivals))
        if (gain := total(search.top) - total(before)) < _ACCURACY / 10:
            break
    logs = search.top + log_ways
    if np.isfinite(logs).all() and gain + softmax(logs) @ shortfalls(search) < _ACCURACY:
        return total(search.top)
    raise FitError(
        f"For some possible data sets, the maximum over {experiment.names} was not found to the "
        'accuracy of an exact result. Use method="monte-carlo", or bound the parameters.'
    )


def _compositions(n: int, size: int) -> np.ndarray:
    """Every way to share n trials among the cells."""
    if size == 1:
        return np.array([[n]])
    bars = np.fromiter(chain.from_iterable(combinations(range(n + size - 1), size - 1)), int)
    return np.diff(bars.reshape(-1, size - 1), axis=1, prepend=-1, append=n + size - 1) - 1


def _cell_keys(table: MultinomialTable) -> np.ndarray | None:
    """A hash for each cell, whose sum over trials identifies the sufficient statistic.

    None unless the logits' columns are whole multiples of some step.
    """
    if table.logits is None:
        return None
    columns = []
    for column in (*table.logits.matrix.T, table.logits.offset):
        steps = _as_whole_numbers(column - np.repeat(column[table.firsts], table.sizes))
        if steps is None:
            return None
        columns.append(steps)
    words = np.random.default_rng(0).integers(2**64, size=len(columns), dtype=np.uint64)
    return (words | np.uint64(1)) @ np.array(columns).astype(np.uint64)


def _as_whole_numbers(column: np.ndarray) -> np.ndarray | None:
    """The column in units of a step that divides all its entries, by Euclid's algorithm."""
    scale = step = np.abs(column).max()
    while scale:
        rest = np.abs(column - step * np.round(column / step))
        if rest.max() < 1e-10 * scale:
            return np.round(column / step).astype(np.int64)
        step = rest[rest >= 1e-10 * scale].min()
        if step < 1e-5 * scale:
            return None
    return np.zeros(len(column), dtype=np.int64)
