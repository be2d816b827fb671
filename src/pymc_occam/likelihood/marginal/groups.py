"""The sample of a marginal likelihood, with one term for each group of rows."""

from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pymc_occam.likelihood.marginal.pattern import Pattern
from pymc_occam.likelihood.sample import Sample


def group_rows(sample: Sample, pattern: Pattern, cause: str) -> tuple[Sample, np.ndarray]:
    """The sample whose blocks are the groups, and each component's group.

    Groups come in the order of their effects. A component without data is in no group.
    """
    of_term = pattern.of_term[: len(sample.counts)]
    size = pattern.components + sample.blocks.max() + 1
    ends = (of_term, pattern.components + sample.term_blocks)
    links = coo_array((np.ones(len(of_term)), ends), shape=(size, size))
    labels = connected_components(links, directed=False)[1]
    of_component, of_block = np.split(labels, [pattern.components])
    groups, firsts = np.unique(of_component[of_term], return_index=True)

    # The first values of a series have no term, and stay in blocks of their own.
    others = np.setdiff1d(labels, groups)
    numbers = np.empty(labels.max() + 1, dtype=int)
    numbers[np.concatenate([groups, others])] = np.arange(len(numbers))
    by_term = numbers[of_component[of_term]]
    counted = np.bincount(by_term, np.concatenate([o.scored_terms for o in sample.outcomes])) > 0
    ties_rows = np.bincount(numbers[of_block]).max() > 1
    grouped = replace(
        sample,
        blocks=numbers[of_block][sample.blocks],
        term_keys=sample.term_keys[firsts] // 2 * 2,
        counts=counted.astype(float),
        offsets=np.bincount(by_term, sample.offsets),
        by_trial=False,
        dependence=cause if ties_rows else sample.dependence,
    )
    return grouped, np.minimum(numbers[of_component], len(groups))
