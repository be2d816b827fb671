"""The precision of a float, and the size of a block of work."""

import numpy as np

EPS = float(np.finfo(float).eps)

# Elements in one array: few enough to stay in the processor's cache, for work that is limited by
# memory traffic; and few enough to hold several at once, for work that is limited by overhead.
IN_CACHE = 2**15
IN_MEMORY = 2**21


def chunk_size(each: int, budget: int = IN_CACHE) -> int:
    """How many items of `each` elements fit in the budget; at least one."""
    return max(1, budget // max(each, 1))


def chunks(count: int, each: int, budget: int = IN_CACHE) -> list[slice]:
    """Slices that cut `count` items of `each` elements into blocks within the budget."""
    step = chunk_size(each, budget)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
