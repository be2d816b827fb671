"""Data in categories that were never observed, for a distribution that cannot be simulated."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import Data, Kind
from pymc_occam.graph.numeric.reference import EvaluationError
from pymc_occam.pymc_model.law import TOLERANCE


def with_unseen_categories(likelihood: Likelihood, points: np.ndarray) -> Iterator[Data]:
    """For each outcome that has any, a data set for each point, all in one such category.

    The observed terms cannot tell two empty categories apart, and so understate k.
    """
    for index, outcome in enumerate(likelihood.observed.outcomes):
        if outcome.core_ndim or outcome.family == "Potential":
            continue
        discrete = (outcome.kinds == Kind.MASS).all()
        if discrete and (unseen := _unseen(likelihood, index, points[:1])):
            yield _all_at(likelihood, index, np.resize(unseen, len(points)))


def _unseen(likelihood: Likelihood, index: int, theta: np.ndarray) -> list[int]:
    """The small codes that have the mass which the observed values leave.

    A formula may give anything beyond its support, so no code may take the total past one.
    """
    observed = likelihood.observed
    unseen: list[int] = []
    seen = np.unique(observed.outcomes[index].observed)
    # A table has one cell more than it has parameters, and its codes may start at one.
    codes = np.arange(likelihood.space.size + 2)

    def mass(code: int) -> np.ndarray:
        terms = likelihood.terms(theta, _all_at(likelihood, index, np.array([code])))
        return np.exp(terms[0, observed.terms_of(index)])

    with suppress(EvaluationError):
        left = 1 - sum(map(mass, seen)) if len(seen) < len(codes) else 0.0
        for code in np.setdiff1d(codes, seen):
            if not np.any(left > TOLERANCE):
                break
            if np.all(((own := mass(code)) > 0) & (own < left + TOLERANCE)):
                left, unseen = left - own, [*unseen, code]
    return unseen


def _all_at(likelihood: Likelihood, index: int, codes: np.ndarray) -> Data:
    data = list(likelihood.observed.data)
    data[index] = np.multiply.outer(codes, np.ones_like(data[index][0])).astype(data[index].dtype)
    return tuple(data)
