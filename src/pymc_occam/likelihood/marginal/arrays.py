"""Sums and look-ups along the last axis, where an index one past the end stands for nothing."""

import numpy as np


def sum_by(index: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Add up `values`, whose last axes have the shape of `index`, into `size` bins."""
    leading = values.shape[: values.ndim - index.ndim]
    count, bins = int(np.prod(leading)), index.ravel()
    if count > 1:
        bins = (bins + (size + 1) * np.arange(count)[:, None]).ravel()
    sums = np.bincount(bins, values.ravel(), count * (size + 1)).astype(float, copy=False)
    return sums.reshape(*leading, size + 1)[..., :size]


def look_up(index: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The transpose of `sum_by`: the values at `index`, with zero for nothing."""
    padded = np.concatenate([values, np.zeros((*values.shape[:-1], 1))], axis=-1)
    return padded.take(index, axis=-1)


def ranks_within(labels: np.ndarray) -> np.ndarray:
    """For each label, how many equal ones come before it."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), dtype=int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks
