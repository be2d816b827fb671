"""A model's independent parts, each of which is normalised on its own."""

from collections import Counter

import numpy as np

from pymc_occam.likelihood.space import ParameterSpace
from pymc_occam.likelihood.structure import Table


def is_free(table: Table, space: ParameterSpace) -> bool:
    """Whether every group can have any probabilities: so declared, or by saturated logits."""
    if table.free or not len(table.sizes):
        return True
    own, logits = table.coordinates, table.logits
    unbounded = np.isinf([space.lower[own], space.upper[own]]).all()
    if logits is None or table.walls or not unbounded or len(own) < np.sum(table.sizes - 1):
        return False
    contrasts = logits.matrix - np.repeat(logits.matrix[table.firsts], table.sizes, axis=0)
    contrasts /= np.linalg.norm(contrasts, axis=0) + 1e-300
    return bool(np.linalg.matrix_rank(contrasts, rtol=1e-11) == np.sum(table.sizes - 1))


def distinct(tables: list[Table]) -> list[tuple[Table, int]]:
    """One of each kind of table, and how many of that kind there are."""
    keys = [i if table.signature is None else table.signature for i, table in enumerate(tables)]
    return [(tables[keys.index(key)], count) for key, count in Counter(keys).items()]


def child_seed(seed: np.random.SeedSequence, index: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, index))
