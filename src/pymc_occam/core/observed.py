"""The observed data, and how the terms of a likelihood are laid over them.

An *entry* is one observed number. A *row* is one observation: an entry, or several that are
scored together. A *block* is the smallest set of rows over which the likelihood factorises: a
row, or a group with random effects in common. A *term* is one log-probability with a count: a
Binomial row has two terms, counted by its successes and failures; any other block has one.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import gammaln

# One array per outcome, each with a leading batch axis.
type Data = tuple[np.ndarray, ...]

# The dims of a data frame's rows, and of a response's columns, whatever a model calls them.
FRAME_ROWS, FRAME_COLUMNS = "__obs__", "__level__"


class Kind(IntEnum):
    """What the likelihood gives an entry."""

    DENSITY = 0
    MASS = 1
    LEFT_CENSORED = 2
    RIGHT_CENSORED = 3
    UNKNOWN = 4
    MISSING = 5
    # Fixed by the other entries of its vector, whose density is then on a subspace.
    IMPLIED = 6


@dataclass(frozen=True)
class Source:
    """The array in which the user holds an outcome, before any rows were dropped or repeated.

    Attributes
    ----------
    labels
        By axis: its coords, or a data frame's index.
    picked
        By entry of the outcome, its flat position in this array; None if they are the same.
    dropped
        The number of rows that the model's builder left out.
    features
        For a single column of data: gives the model's covariates, and its terms at some parameters,
        each by row of this array and column.
    """

    dims: tuple[str | None, ...]
    shape: tuple[int, ...]
    labels: tuple[pd.Index | None, ...]
    picked: np.ndarray | None = None
    dropped: int = 0
    repeated: bool = False
    features: Callable[[], tuple[np.ndarray, np.ndarray]] | None = None

    @property
    def entries(self) -> np.ndarray:
        return np.arange(np.prod(self.shape, dtype=int)) if self.picked is None else self.picked


def is_positional(labels: pd.Index) -> bool:
    """Whether the labels only count from 0, as they do where nobody chose any."""
    return labels.equals(pd.RangeIndex(len(labels)))


@dataclass(frozen=True, eq=False)
class Outcome:
    """One observed variable, or one Potential that is part of the likelihood.

    Attributes
    ----------
    observed
        The values as the likelihood takes them; other data sets have this shape.
    values, kinds, given
        In the variable's declared shape. `given` marks entries that are there but not scored:
        they are conditioned on, or certain, or of weight 0.
    core_ndim
        How many trailing axes are scored together.
    term_keys
        For each term, twice the flat index of its first entry, plus one for failures.
    trials
        The totals of a Binomial or Multinomial, whose terms are counted by trial.
    censoring
        The lower and upper limits of a censored variable.
    levels
        The number that stands for each label, if the data are categories with labels.
    contexts
        By term, a code for the earlier states that it is conditioned on, if the data are a chain.
    weights
        By entry, the number of observations that it stands for, unless all stand for one.
    certain
        Mask of the entries that have probability 1 whatever the parameters, if any do.
    at_end
        Mask of the masses that have none beyond them, and so may be censored tails.
    constants
        What has been added to PyMC's own terms to make them a log-probability; None if they were
        one, and zero if they were mended in another way.
    """

    name: str
    family: str
    dims: tuple[str | None, ...]
    observed: np.ndarray
    values: np.ndarray
    kinds: np.ndarray
    given: np.ndarray
    core_ndim: int
    term_keys: np.ndarray
    trials: np.ndarray | None = None
    censoring: tuple[np.ndarray, np.ndarray] | None = None
    levels: Mapping[Hashable, float] | None = None
    contexts: np.ndarray | None = None
    weights: np.ndarray | None = None
    certain: np.ndarray | None = None
    origin: Source | None = None
    at_end: np.ndarray | None = None
    constants: np.ndarray | None = None

    @property
    def source(self) -> Source:
        return self.origin or Source(self.dims, self.values.shape, (None,) * self.values.ndim)

    @property
    def scored(self) -> np.ndarray:
        """Mask of the entries that are neither missing nor given."""
        return (self.kinds != Kind.MISSING) & ~self.given

    @property
    def is_series(self) -> bool:
        """Whether some values are conditioned on, and not merely certain or of weight 0."""
        if self.contexts is not None and self.contexts.any():
            return True
        first = self.given & (self.kinds != Kind.MISSING)
        first &= True if self.certain is None else ~self.certain
        return bool((first if self.weights is None else first & (self.weights > 0)).any())

    @cached_property
    def term_frequencies(self) -> np.ndarray:
        """By term, the number of scored rows that its own row stands for."""
        weights = 1.0 if self.weights is None else self.weights.ravel()[self.term_keys // 2]
        return self.scored_terms * weights

    @cached_property
    def scored_terms(self) -> np.ndarray:
        """Mask of the terms whose row has an entry that is neither missing nor given."""
        scored = self.scored
        core = tuple(range(scored.ndim - self.core_ndim, scored.ndim))
        rows = np.broadcast_to(scored.any(axis=core, keepdims=True), scored.shape)
        return rows.ravel()[self.term_keys // 2]

    def by_entry(self, batch: np.ndarray) -> np.ndarray:
        """A batch of arrays like `observed`, flat and with any gaps that PyMC cut out put back."""
        flat = batch.reshape(len(batch), -1)
        if flat.shape[1] == self.values.size:
            return flat
        whole = np.full((len(flat), self.values.size), np.nan)
        whole[:, self.kinds.ravel() != Kind.MISSING] = flat
        return whole

    def counts(self, data: np.ndarray) -> np.ndarray:
        """The count of each term, for a batch of data sets."""
        if self.trials is None:
            return np.ones((len(data), len(self.term_keys)))
        cells = data if self.core_ndim else np.stack([data, self.trials - data], axis=-1)
        return cells.reshape(len(data), -1).astype(float)

    def log_coefficients(self, data: np.ndarray) -> np.ndarray:
        """The multinomial coefficients, spread over the terms, for a batch of data sets."""
        counts = self.counts(data)
        if self.trials is None:
            return np.zeros_like(counts)
        shares = -gammaln(counts.reshape(len(data), self.trials.size, -1) + 1)
        shares[..., 0] += gammaln(self.trials.ravel() + 1.0)
        return shares.reshape(counts.shape)


@dataclass(frozen=True, eq=False)
class ObservedData:
    """All outcomes, flattened in order.

    Attributes
    ----------
    rows, log_jacobian
        By entry.
    blocks
        By row.
    term_keys, counts, offsets
        By term. The log-likelihood is ``counts @ terms + offsets.sum()``.
    by_trial
        Whether terms that share a block are separate observations.
    dependence
        What ties rows into blocks, in a few words; empty if nothing does.
    frequencies, positions
        By row, if rows stand for several that are alike: how many, and where the first lies in
        the user's data. `counts` and `offsets` already include the frequencies.
    declared_n
        The sample size that the user has stated for penalties.
    """

    outcomes: tuple[Outcome, ...]
    rows: np.ndarray
    blocks: np.ndarray
    log_jacobian: np.ndarray
    term_keys: np.ndarray
    counts: np.ndarray
    offsets: np.ndarray
    n: int
    by_trial: bool = False
    dependence: str = ""
    frequencies: np.ndarray | None = None
    positions: np.ndarray | None = None
    declared_n: int | None = None

    @cached_property
    def values(self) -> np.ndarray:
        return np.concatenate([outcome.values.ravel() for outcome in self.outcomes])

    @cached_property
    def kinds(self) -> np.ndarray:
        return np.concatenate([outcome.kinds.ravel() for outcome in self.outcomes])

    @property
    def entry_blocks(self) -> np.ndarray:
        return self.blocks[self.rows]

    @property
    def term_rows(self) -> np.ndarray:
        return self.rows[self.term_keys // 2]

    @cached_property
    def term_blocks(self) -> np.ndarray:
        return self.blocks[self.term_rows]

    @property
    def scored_terms(self) -> np.ndarray:
        """Mask of the outcomes' own terms that are scored, before any are joined into groups."""
        return np.concatenate([outcome.scored_terms for outcome in self.outcomes])

    def terms_of(self, index: int) -> slice:
        """Where one outcome's own terms lie among those of all."""
        first = sum(len(outcome.term_keys) for outcome in self.outcomes[:index])
        return slice(first, first + len(self.outcomes[index].term_keys))

    @cached_property
    def scored(self) -> np.ndarray:
        """Mask of the entries that are neither missing nor given."""
        return np.concatenate([outcome.scored.ravel() for outcome in self.outcomes])

    @cached_property
    def weights(self) -> np.ndarray:
        """The user's weight of each entry."""
        return self._joined([outcome.weights for outcome in self.outcomes], 1.0)

    @cached_property
    def certain(self) -> np.ndarray:
        return self._joined([outcome.certain for outcome in self.outcomes], False)

    @cached_property
    def at_end(self) -> np.ndarray:
        return self._joined([outcome.at_end for outcome in self.outcomes], False)

    @cached_property
    def dense(self) -> np.ndarray:
        """Mask of the scored entries that may have a density, which alone takes a Jacobian."""
        return self.scored & np.isin(self.kinds, [Kind.DENSITY, Kind.UNKNOWN])

    @cached_property
    def present(self) -> np.ndarray:
        """Mask of the entries that are among the data: neither missing nor of weight 0."""
        return (self.kinds != Kind.MISSING) & (self.weights > 0)

    @property
    def is_weighted(self) -> bool:
        """Whether the user's weights make some row stand for several."""
        return any(x.weights is not None and (x.weights > 1).any() for x in self.outcomes)

    @property
    def is_repeated(self) -> bool:
        return self.outcomes[0].source.repeated

    def _joined(self, parts: list[np.ndarray | None], default: float) -> np.ndarray:
        sizes = (outcome.values.size for outcome in self.outcomes)
        pairs = zip(parts, sizes, strict=True)
        return np.concatenate([np.full(n, default) if x is None else x.ravel() for x, n in pairs])

    @property
    def data(self) -> Data:
        """The observed data as a batch of one."""
        return tuple(outcome.observed[None] for outcome in self.outcomes)

    def by_outcome(self, entries: np.ndarray) -> list[np.ndarray]:
        """An array by entry, cut into the outcomes' shapes."""
        ends = np.cumsum([outcome.values.size for outcome in self.outcomes])
        parts = zip(np.split(entries, ends[:-1]), self.outcomes, strict=True)
        return [part.reshape(outcome.values.shape) for part, outcome in parts]

    def counts_of(self, data: Data) -> np.ndarray:
        """The terms' counts for a batch of other data sets."""
        parts = zip(self.outcomes, data, strict=True)
        return np.concatenate([o.counts(part) * o.scored_terms for o, part in parts], axis=1)

    def offset_of(self, data: Data) -> np.ndarray:
        """The sum of the multinomial coefficients, for a batch of other data sets."""
        parts = zip(self.outcomes, data, strict=True)
        return np.sum([o.log_coefficients(part) @ o.scored_terms for o, part in parts], axis=0)

    def block_sums(self, terms: np.ndarray) -> np.ndarray:
        """The log-likelihood of each block, from the terms at one point."""
        scores = np.where(self.counts > 0, terms, 0.0) * self.counts + self.offsets
        return np.bincount(self.term_blocks, scores, minlength=self.blocks.max() + 1)

    def conditioned_on(self, entries: np.ndarray) -> "ObservedData":
        """The sample that no longer scores the masked entries, which must be whole blocks."""
        outcomes = tuple(
            replace(outcome, given=outcome.given | given)
            for outcome, given in zip(self.outcomes, self.by_outcome(entries), strict=True)
        )
        dropped = entries[self.term_keys // 2]
        rows = np.unique(self.rows[entries & self.scored])
        lost = len(rows) if self.frequencies is None else self.frequencies[rows].sum()
        return replace(
            self,
            outcomes=outcomes,
            counts=np.where(dropped, 0.0, self.counts),
            offsets=np.where(dropped, 0.0, self.offsets),
            n=self.n - int(self.counts[dropped].sum() if self.by_trial else lost),
        )
