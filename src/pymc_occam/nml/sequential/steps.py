"""One model's observations as a sequence of steps, and what is asked of a method for them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import ObservedData
from pymc_occam.runtime import Seed


@dataclass(frozen=True)
class Steps:
    """A step is one observed number, or one trial of a count.

    Attributes
    ----------
    theta
        The estimate from all the steps.
    terms
        By step: its term; or the first of them, for a count that is taken whole.
    by_trial
        Whether counts of trials are taken one trial at a time.
    """

    likelihood: Likelihood
    theta: np.ndarray
    terms: np.ndarray
    by_trial: bool

    @property
    def observed(self) -> ObservedData:
        return self.likelihood.observed

    @cached_property
    def entries(self) -> np.ndarray:
        return self.observed.term_keys[self.terms] // 2

    @cached_property
    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """By step: the first term of its row of counts and their number, or its own term and 1."""
        widths, firsts = [], []
        for i, outcome in enumerate(self.observed.outcomes):
            start, count = self.observed.terms_of(i).start, len(outcome.term_keys)
            width = 1 if outcome.trials is None else count // outcome.trials.size
            widths.append(np.full(count, width))
            firsts.append(start + np.arange(count) // width * width)
        return np.concatenate(firsts)[self.terms], np.concatenate(widths)[self.terms]

    @cached_property
    def is_trial(self) -> np.ndarray:
        return self.by_trial & (self.cells[1] > 1)

    @cached_property
    def values(self) -> np.ndarray:
        """What was observed at each step: a number, or the cell in which a trial fell."""
        return np.where(
            self.is_trial, self.terms - self.cells[0], self.observed.values[self.entries]
        )

    @cached_property
    def offsets(self) -> np.ndarray:
        """By step, what its terms leave out: a Jacobian, or a whole count's coefficient."""
        own = np.bincount(self.observed.term_keys // 2, self.observed.offsets)[self.entries]
        return np.where(self.is_trial, 0.0, own)

    @cached_property
    def scores(self) -> np.ndarray:
        """Each step's log-likelihood at the estimate, without its offset."""
        observed, terms = self.observed, self.likelihood.terms(self.theta[None])[0]
        counted = np.where(observed.counts > 0, terms, 0.0) * observed.counts
        whole = np.bincount(observed.term_keys // 2, counted)[self.entries]
        return np.where(self.is_trial, terms[self.terms], whole)


@dataclass(frozen=True)
class Plan:
    """How accurately to normalise a batch of orders.

    Attributes
    ----------
    dense
        So many first steps are all taken. Later ones, which matter less, are sampled.
    tolerance
        Of each step's log normaliser, relative to its size.
    """

    dense: int
    tolerance: float
    seed: Seed


@dataclass(eq=False)
class Method(ABC):
    """Finds one model's penalty for each of a batch of orders, which are rows of steps."""

    steps: Steps

    # Whether it needs the whole of each order, and not only the steps that are taken as given.
    reads_all = True
    # Whether its normalisers are closed forms or finite sums.
    is_exact = True
    # Whether it calls the general maximiser.
    is_general = False

    @abstractmethod
    def seconds(self, dense: int) -> float:
        """Roughly what one order costs. It is a count of work, so no result depends on a clock."""

    def stand_in(self) -> "Method":
        """A method with no refits, whose penalty varies with the order much as this one's does."""
        return self

    def scan(self, orders: np.ndarray, given: np.ndarray, plan: Plan) -> tuple[np.ndarray, object]:
        """The first steps that must be given, which are at least `given`; and what was learnt."""
        return given, None

    @abstractmethod
    def penalty(self, orders: np.ndarray, given: np.ndarray, scanned: object) -> np.ndarray:
        """Without the offsets of the given steps. It is infinite if more of them are needed."""


def first_sums(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The sum of so many first values of each row."""
    values = values[:, : counts.max()]
    return np.sum(values, axis=1, where=np.arange(values.shape[1]) < counts[:, None])
