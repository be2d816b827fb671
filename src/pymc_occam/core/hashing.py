"""64-bit hashes of arrays, mixed so well that their sums can stand for sets."""

from functools import reduce

import numpy as np


def scramble(x: np.ndarray) -> np.ndarray:
    """An xorshift-multiply mixer: a bijection of 64-bit words that keeps zero."""
    with np.errstate(over="ignore"):
        for shift in (31, 29, 32):
            x = (x ^ (x >> np.uint64(shift))) * np.uint64(0xD6E8FEB86659FD93)
        return x ^ (x >> np.uint64(30))


def combine(*parts: np.ndarray | int) -> np.ndarray:
    """A hash of an ordered list of hashes or whole numbers, elementwise."""
    words = [np.asarray(part).astype(np.uint64) for part in parts]
    return reduce(lambda name, word: scramble(name ^ word), words, scramble(np.array(1, np.uint64)))
