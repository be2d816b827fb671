"""Data in categories that were never observed, for a distribution that cannot be simulated.

The observed terms cannot tell two empty categories apart, and so understate k.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
from pytensor.graph import Variable

from pymc_occam.core.differentiable import Differentiable
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import Data, Kind, Outcome
from pymc_occam.graph.numeric.reference import EvaluationError
from pymc_occam.pymc_model.law import TOLERANCE
from pymc_occam.pymc_model.outcomes import OutcomeTerms
from pymc_occam.pymc_model.potentials import with_data_as_input


def with_unseen_categories(likelihood: Likelihood, points: np.ndarray) -> Iterator[Data]:
    """For each outcome that has any, a data set for each point, all in one such category."""
    for index, outcome in enumerate(likelihood.observed.outcomes):
        if outcome.family != "Potential":
            at = partial(_all_at, likelihood.observed.data, index)
            own = likelihood.observed.terms_of(index)
            yield from _unseen(outcome, likelihood.terms, own, at, points)


def unseen_in_potentials(
    scored: list[OutcomeTerms],
    bind: Callable[[Variable, Variable, np.ndarray], tuple[Differentiable, Data]],
    points: np.ndarray,
) -> Iterator[tuple[Differentiable, Data]]:
    """The same for Potentials, each with a function of its own, since their data are constants."""
    for part in scored:
        values = part.outcome.values
        if part.dist is None and (opened := with_data_as_input(part.terms, values)):
            terms, data = bind(*opened, values)
            at = partial(_all_at, data, len(data) - 1)
            yield from ((terms, x) for x in _unseen(part.outcome, terms, slice(None), at, points))


def _unseen(
    outcome: Outcome,
    terms: Differentiable,
    own: slice | np.ndarray,
    at: Callable[[np.ndarray], Data],
    points: np.ndarray,
) -> Iterator[Data]:
    """Data at the small codes that have the mass which the observed values leave, if any do.

    A formula may give anything beyond its support, so no code may take the total past one.
    """
    if outcome.core_ndim or (outcome.kinds != Kind.MASS).any():
        return
    unseen: list[int] = []
    seen = np.unique(outcome.values if outcome.family == "Potential" else outcome.observed)
    # A table has one cell more than it has parameters, and its codes may start at one.
    codes = np.arange(points.shape[1] + 2)

    def mass(code: int) -> np.ndarray:
        return np.exp(terms(points[:1], at(np.array([code])))[0, own])

    with suppress(EvaluationError):
        left = 1 - sum(map(mass, seen)) if len(seen) < len(codes) else 0.0
        for code in np.setdiff1d(codes, seen):
            if not np.any(left > TOLERANCE):
                break
            if np.all(((share := mass(code)) > 0) & (share < left + TOLERANCE)):
                left, unseen = left - share, [*unseen, code]
    if unseen:
        yield at(np.resize(unseen, len(points)))


def _all_at(data: Data, index: int, codes: np.ndarray) -> Data:
    filled = np.multiply.outer(codes, np.ones_like(data[index][0])).astype(data[index].dtype)
    return (*data[:index], filled, *data[index + 1 :])
