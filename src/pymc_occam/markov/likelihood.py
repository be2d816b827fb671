"""The likelihood of a free Markov chain, which is fitted by counting."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from pymc_occam.core.likelihood import Likelihood, SearchHints
from pymc_occam.core.observed import Data, Kind, ObservedData, Outcome
from pymc_occam.core.space import NamedVariable, ParameterSpace
from pymc_occam.core.structure import Normaliser, Structure
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.markov.chain import Chain
from pymc_occam.notes import ModelNote
from pymc_occam.optimize.frequencies import coordinates, probabilities

PARAMETER, OUTCOME = "p", "y"


def table_dims(order: int) -> tuple[str, ...]:
    """The axes of a transition table: the earliest state first, and the next state last."""
    return (*(f"previous_{lag}" if lag > 1 else "previous" for lag in range(order, 0, -1)), "state")


@dataclass(eq=False)
class ChainLikelihood(Likelihood):
    """Nothing is prepared step by step until it is asked for.

    Other data replace each step's outcome, and leave its observed context as it is.

    Attributes
    ----------
    numbers
        What stands for each state among the sample's values.
    pooled
        If set, the position of one step of each kind, and the number of such steps. The sample
        then has an entry for each kind and not for each position.
    hidden
        So many first states of each run are shown as missing, to match data that lack them.
    """

    chain: Chain
    numbers: np.ndarray
    pooled: tuple[np.ndarray, np.ndarray] | None = None
    hidden: int = 0
    declared_k: int | None = None
    declared_n: int | None = None

    hints = SearchHints(smooth=True, unimodal=True)
    constraints = None

    def __post_init__(self) -> None:
        chain = self.chain
        [start] = coordinates(np.ones((1, *chain.shape)))
        dims = table_dims(chain.order)
        self.space = ParameterSpace(
            lower=np.zeros(len(start)),
            upper=np.ones(len(start)),
            start=start,
            labels=(PARAMETER,) * len(start),
            variables=(NamedVariable(PARAMETER, dims, (len(chain.states),) * len(dims)),),
            coords=dict.fromkeys(dims, chain.states),
        )
        self.terms = _Terms(self)
        if missing := len(chain.codes) - int((chain.ends - chain.starts).sum()):
            self.notes = (
                (ModelNote.GAPS if chain.order else ModelNote.MISSING_STATES)(count=missing),
            )

    @cached_property
    def observed(self) -> ObservedData:  # type: ignore[override]
        chain = self.chain
        if self.pooled is None:
            codes, scored = chain.codes, chain.after(chain.given)
            present, counts = chain.after(self.hidden), np.ones(chain.n)
        else:
            codes, counts = chain.codes[self.pooled[0]], self.pooled[1]
            present = scored = np.ones(len(codes), dtype=bool)
        keys, rows = 2 * np.flatnonzero(scored), np.arange(len(codes))
        outcome = Outcome(
            name=OUTCOME,
            family="Categorical",
            dims=(None,),
            observed=self.numbers[codes],
            values=np.where(present, self.numbers[codes], np.nan),
            kinds=np.where(present, Kind.MASS, Kind.MISSING).astype(np.int8),
            given=present & ~scored,
            core_ndim=0,
            term_keys=keys,
            levels=dict(zip(chain.states.tolist(), self.numbers, strict=True)),
            contexts=self._cells // len(chain.states),
        )
        offsets, (positions, frequencies) = np.zeros(len(keys)), self.pooled or (None, None)
        return ObservedData(
            (outcome,),
            rows,
            rows,
            np.zeros(len(rows)),
            keys,
            counts,
            offsets,
            chain.n,
            frequencies=frequencies,
            positions=positions,
            declared_n=self.declared_n,
        )

    @cached_property
    def width(self) -> int:  # type: ignore[override]
        return max(self._cells.size, int(np.prod(self.chain.shape)))

    @cached_property
    def normaliser(self) -> Normaliser:  # type: ignore[override]
        # Importing NML takes longer than fitting a chain does.
        from pymc_occam.markov.normaliser import ChainNormaliser

        return ChainNormaliser(self.chain)

    def cells(self, data: Data | None) -> np.ndarray:
        """The cell that each term scores, (batch, terms); -1 for an outcome that is no state."""
        if data is None:
            return self._cells[None]
        values = data[0][:, self.observed.term_keys // 2]
        codes = pd.Index(self.numbers).get_indexer(values.ravel()).reshape(values.shape)
        return np.where(codes < 0, -1, self._cells - self._cells % len(self.numbers) + codes)

    @cached_property
    def _cells(self) -> np.ndarray:
        chain = self.chain
        return chain.cells(chain.after(chain.given) if self.pooled is None else self.pooled[0])

    def cell_counts(self, weights: np.ndarray, data: Data | None) -> np.ndarray:
        cells, weights = np.broadcast_arrays(self.cells(data), weights)
        size = math.prod(self.chain.shape) + 1
        spread = cells + 1 + size * np.arange(len(cells))[:, None]
        totals = np.bincount(spread.ravel(), weights.ravel(), size * len(cells))
        return totals.reshape(-1, size)[:, 1:].reshape(-1, *self.chain.shape)

    def cdf(self, theta: np.ndarray, entries: np.ndarray, grid: np.ndarray) -> np.ndarray:
        """Of the next state, averaged over the contexts as they were observed."""
        visits = self.cell_counts(self.counts(), None)[0].sum(axis=1)
        masses = visits @ probabilities(theta[None], self.chain.shape)[0] / visits.sum()
        return (self.numbers <= grid[:, None]) @ masses

    def by_row(self) -> "ChainLikelihood":
        return self if self.pooled is None else replace(self, pooled=None)

    def as_traced(self) -> ObservedData:
        """A trace holds the states' codes, and lacks the first ones."""
        codes = np.arange(len(self.numbers), dtype=float)
        return replace(self, numbers=codes, pooled=None, hidden=self.chain.order).observed

    def natural(self, theta: np.ndarray, names: tuple[str, ...]) -> dict[str, np.ndarray]:
        contexts, states = self.chain.shape
        seen = np.bincount(self._cells // states, minlength=contexts) > 0
        p = np.where(seen[:, None], probabilities(theta, self.chain.shape), np.nan)
        return dict.fromkeys(names, p.reshape(len(theta), *self.space.variables[0].shape))

    def simulate(self, theta: np.ndarray, rng: np.random.Generator) -> Data:
        if self.chain.order or self.pooled is not None:
            raise UnsupportedModelError(
                "Sequences simulated from a Markov chain cannot be handed to an ordinary model, "
                "whose covariates may hold the earlier states. Use `markov_chain` or "
                "`categorical` for every candidate."
            )
        rows = probabilities(theta, self.chain.shape)[:, 0]
        return (np.array([rng.choice(self.numbers, len(self.chain.codes), p=p) for p in rows]),)

    def structure(self) -> Structure:
        raise UnsupportedModelError(
            'This is not computed for a model from `markov_chain` or `categorical`. Use "nml", '
            '"fia", "aic" or "bic".'
        )


@dataclass(frozen=True)
class _Terms:
    likelihood: ChainLikelihood
    has_gradient: bool = False

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        p = probabilities(theta, self.likelihood.chain.shape).reshape(len(theta), -1)
        with np.errstate(divide="ignore"):
            logs = np.log(np.pad(p, ((0, 0), (0, 1))))
        return np.take_along_axis(logs, self.likelihood.cells(data), axis=1)

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError("Frequencies need no gradient.")
