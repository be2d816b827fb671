"""The decision: utilities, their differences, and how likely each model is to be best."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

from pymc_occam.notes import ComparisonNote, Note
from pymc_occam.optimize.status import Status
from pymc_occam.runtime import Runner
from pymc_occam.selection.penalties import Penalties, PenaltyValue
from pymc_occam.selection.scores import LogScores, held_out

# Two spellings of one model differ by the tolerance of their fits, and are tied.
TIE = 1e-5
# A gap of fewer numerical standard errors than this is a close call.
CLOSE_ERRORS = 3
# Within this many errors of approximate log scores, no model is called best.
_UNDECIDED_ERRORS = 2


def best_first(utility: np.ndarray, k: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Positions, with failures last. Ties go by k, then by name, never by the order given."""
    order = np.argsort(-utility, kind="stable")
    values = utility[order]
    tied = np.isclose(values[1:], values[:-1], rtol=0, atol=TIE, equal_nan=True)
    labels = np.array([str(names[i]) for i in order])
    return order[np.lexsort((labels, k[order], np.cumsum(np.append(0, ~tied))))]


def shares_of_wins(utility: np.ndarray) -> np.ndarray:
    """1 for the best along the last axis, shared between ties; all 0 if a utility is unknown."""
    leading = (utility >= utility.max(axis=-1, keepdims=True) - TIE) & np.isfinite(utility)
    return leading / np.maximum(leading.sum(axis=-1, keepdims=True), 1)


def is_decided(utility: np.ndarray) -> bool:
    """False if a utility is unknown, or if all are -inf."""
    return bool(not np.isnan(utility).any() and np.isfinite(utility).any())


@dataclass(frozen=True)
class Ranking:
    """Log scores and penalties together. It holds only plain data, and no model."""

    scores: LogScores
    penalties: Penalties

    @cached_property
    def table(self) -> pd.DataFrame:
        scores, utility = self.scores, self._utility
        leader = self._order[0]
        ranked = np.isfinite(utility[leader])
        p_best, weight = self._p_best_and_weight()
        finite = np.where(np.isfinite(utility), 1.0, np.nan)
        with np.errstate(invalid="ignore"):
            difference = np.minimum(utility - utility[leader], 0.0)
        table = pd.DataFrame(
            {
                "rank": np.argsort(self._order),
                "utility": utility,
                "se": scores.standard_errors() * finite,
                "utility_diff": difference,
                "dse": scores.standard_errors(leader) * finite if ranked else np.nan,
                "p_best": p_best,
                "weight": weight,
                "log_score": scores.log_score,
                "penalty": [penalty.value for penalty in self._by_position],
                "k": scores.k if (scores.k % 1 != 0).any() else scores.k.astype(int),
                "status": np.where(np.isnan(utility), Status.FAILED, scores.status).tolist(),
            },
            index=pd.Index(scores.names, name="model", tupleize_cols=False),
        )
        if any(penalty.method for penalty in self._by_position):
            table["penalty_method"] = [penalty.method for penalty in self._by_position]
            table["penalty_mcse"] = [penalty.mcse for penalty in self._by_position]
        return table.assign(**scores.diagnostics).iloc[self._order]

    @property
    def best(self) -> str | None:
        """None if a fit failed, every utility is -inf, or the scores are too uncertain to tell."""
        decided = is_decided(self._utility) and self.within_error is None and not self.unconverged
        return self.scores.names[self._order[0]] if decided and not self.scores.unchecked else None

    @property
    def unconverged(self) -> list[str]:
        """The models whose posteriors failed their diagnostics."""
        return [self.scores.names[i] for i in np.flatnonzero(np.isinf(self.scores.log_score_error))]

    @property
    def within_error(self) -> str | None:
        """A model that trails the leader by less than the error of their approximate log scores."""
        leader, errors = self._order[0], self.scores.log_score_error
        with np.errstate(invalid="ignore"):
            gaps = self._utility[leader] - self._utility
        close = (gaps > TIE) & (gaps < _UNDECIDED_ERRORS * np.hypot(errors, errors[leader]))
        return next((self.scores.names[i] for i in self._order if close[i]), None)

    @cached_property
    def draws(self) -> xr.DataArray:
        coords = {"draw": np.arange(len(self._draws)), "model": self.table.index.to_numpy()}
        return xr.DataArray(self._draws[:, self._order], coords, ("draw", "model"), name="utility")

    @cached_property
    def notes(self) -> tuple[Note, ...]:
        infinite = [
            ComparisonNote.TEXT(text=penalty.reason).about(name)
            for name, penalty in self.penalties.by_model.items()
            if penalty.reason and not np.isfinite(penalty.value)
        ]
        return (*self.scores.notes, *infinite, *self.penalties.notes, *self.close_calls())

    @cached_property
    def _by_position(self) -> list[PenaltyValue]:
        return [
            self.penalties.by_model.get(name, PenaltyValue(np.nan)) for name in self.scores.names
        ]

    @cached_property
    def _utility(self) -> np.ndarray:
        return self.scores.log_score - [penalty.value for penalty in self._by_position]

    @cached_property
    def _draws(self) -> np.ndarray:
        return self.scores.draws - [penalty.value for penalty in self._by_position]

    @cached_property
    def _order(self) -> np.ndarray:
        return best_first(self._utility, self.scores.k, self.scores.names)

    def _p_best_and_weight(self) -> tuple[np.ndarray, np.ndarray]:
        finite = np.isfinite(self._utility)
        p_best, weight = (np.where(self._utility == -np.inf, 0.0, np.nan) for _ in range(2))
        if finite.any() and self.scores.has_uncertainty:
            draws = self._draws[:, finite]
            p_best[finite] = shares_of_wins(draws).mean(axis=0)
            weight[finite] = softmax(draws, axis=1).mean(axis=0)
        return p_best, weight

    def close_calls(self) -> list[Note]:
        """Say so if numerical error, in a penalty or an integral, could change the winner."""
        errors = np.hypot(self.scores.log_score_error, [p.mcse for p in self._by_position])
        leader, names = self._order[0], self.scores.names
        if not np.isfinite(self._utility[leader]):
            return []
        gaps = np.maximum(self._utility[leader] - self._utility, 0.0)  # A tie may go either way.
        spreads = np.hypot(errors, errors[leader])
        return [
            ComparisonNote.CLOSE_CALL(
                leader=str(names[leader]), other=str(names[i]), gap=gaps[i], error=spreads[i]
            )
            for i in self._order[1:]
            if TIE < spreads[i] < np.inf and gaps[i] < CLOSE_ERRORS * spreads[i]
        ]


def rank(scores: LogScores, penalties: Penalties, runner: Runner, draws: int = 0) -> Ranking:
    """The ranking of fitted models. Penalties that vary by unit need new `draws` of F."""
    own = {name: x.by_unit for name, x in penalties.by_model.items() if x.by_unit is not None}
    none = np.zeros(len(scores.units.counts))
    optimism = np.column_stack([own.get(name, none) for name in scores.names]) if own else None
    return Ranking(held_out(scores, optimism, draws or len(scores.draws), runner), penalties)
