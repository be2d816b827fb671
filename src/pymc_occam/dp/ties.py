"""Find the equal rows of an array in linear time."""

import numpy as np
import pandas as pd


def tie_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct rows of a matrix in order of appearance.

    Returns each row's number, and the first row that bears each number. Neither depends on the
    order of the columns.
    """
    rows = len(values)
    codes, distinct = np.zeros(rows, dtype=np.intp), min(rows, 1)
    for column in values.T:
        if distinct == rows:
            break
        column_codes, levels = pd.factorize(column, use_na_sentinel=False)
        if distinct == 1 or len(levels) == rows:
            codes, distinct = column_codes, len(levels)
        else:
            codes, pairs = pd.factorize(codes * len(levels) + column_codes)
            distinct = len(pairs)
    return codes, np.searchsorted(np.maximum.accumulate(codes), np.arange(distinct))
