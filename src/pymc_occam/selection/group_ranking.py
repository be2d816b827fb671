"""A decision for each group and their summary, as plain data."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from pymc_occam.notes import ComparisonNote, GroupNote, Note
from pymc_occam.optimize.status import Status
from pymc_occam.runtime import Runner, seed_sequence
from pymc_occam.selection.penalties import (
    CountPenalty,
    CustomPenalty,
    FitPenalty,
    Penalties,
    PenaltyValue,
)
from pymc_occam.selection.population import population
from pymc_occam.selection.ranking import (
    CLOSE_ERRORS,
    Ranking,
    best_first,
    is_decided,
    rank,
    shares_of_wins,
)
from pymc_occam.selection.scores import LogScores, WeightedScores, draw_log_scores
from pymc_occam.selection.units import list_units

# For each model, the most reasons for a missing utility that get a note.
_MOST_REASONS = 5


@dataclass(frozen=True)
class GroupScores:
    """Plain arrays, with a row for each of the `labels` and a column for each of the `names`.

    Attributes
    ----------
    by
        What the groups are called.
    reasons
        Why a fit failed, or empty text.
    units, of_unit
        The scores of every group's units, and the group of each.
    """

    by: str
    labels: np.ndarray
    names: tuple[str, ...]
    log_score: np.ndarray
    k: np.ndarray
    status: np.ndarray
    reasons: np.ndarray
    n: np.ndarray
    unit: str
    units: WeightedScores
    of_unit: np.ndarray
    draws: int
    seed: int | list[int]
    notes: tuple[Note, ...]

    def of(self, group: int) -> LogScores:
        own, log_score = self.of_unit == group, self.log_score[group]
        units = WeightedScores(self.units.scores[own], self.units.counts[own])
        seed, runner = seed_sequence(self.seed), Runner(progressbar=False)
        failures = zip(self.names, self.reasons[group], strict=True)
        return LogScores(
            names=self.names,
            log_score=log_score,
            log_score_error=np.zeros(len(log_score)),
            k=np.where(np.isnan(log_score), np.nan, self.k[group]),
            status=tuple(self.status[group]),
            n=int(self.n[group]),
            unit=self.unit,
            units=units,
            labels=np.arange(own.sum()),
            effective_units=float(units.counts.sum()),
            prior=None,
            draws=draw_log_scores(log_score, units, None, self.draws, seed, runner),
            seed=self.seed,
            notes=tuple(ComparisonNote.FAILED(reason=x).about(name) for name, x in failures if x),
        )


@dataclass(frozen=True)
class GroupPenalties:
    """By group and model: the fields of `PenaltyValue`. `notes` are those of any group."""

    name: str
    value: np.ndarray
    mcse: np.ndarray
    method: np.ndarray
    reason: np.ndarray
    by_unit: np.ndarray
    notes: tuple[Note, ...] = ()

    @classmethod
    def joined(
        cls, name: str, rows: list[list[PenaltyValue]], notes: tuple[Note, ...] = ()
    ) -> "GroupPenalties":
        def table(field: str, dtype: type) -> np.ndarray:
            return np.array([[getattr(x, field) for x in row] for row in rows], dtype=dtype)

        numbers = table("value", float), table("mcse", float)
        units = (
            x.by_unit if x.by_unit is None else x.by_unit.tolist() for row in rows for x in row
        )
        by_unit = np.fromiter(units, object).reshape(len(rows), -1)
        return cls(name, *numbers, table("method", object), table("reason", object), by_unit, notes)

    @classmethod
    def counted(cls, penalty: FitPenalty, scores: GroupScores) -> "GroupPenalties | None":
        """The penalties, if they need no model."""
        if isinstance(penalty, CountPenalty):
            pairs = zip(scores.k.tolist(), scores.n.tolist(), strict=True)
            return cls.joined(
                penalty.name, [[penalty.of_counts(x, n) for x in k] for k, n in pairs]
            )
        if isinstance(penalty, CustomPenalty) and not callable(penalty.given):
            row = [PenaltyValue(penalty.given[name]) for name in scores.names]
            return cls.joined(penalty.name, [row] * len(scores.labels))
        return None

    def of(self, group: int, scores: GroupScores) -> Penalties:
        values = {}
        for i in np.flatnonzero(~np.isnan(scores.log_score[group])):
            own = (x[group].tolist()[i] for x in (self.value, self.mcse, self.method, self.reason))
            units = self.by_unit[group, i]
            values[scores.names[i]] = replace(PenaltyValue(*own), by_unit=units and np.array(units))
        return Penalties(self.name, values)


@dataclass(frozen=True)
class GroupRanking:
    """Every group's decision and their summary. It holds only plain data, and no model."""

    scores: GroupScores
    penalties: GroupPenalties

    @cached_property
    def each(self) -> pd.DataFrame:
        scores = self.scores
        return pd.DataFrame(
            scores.log_score - self.penalties.value,
            pd.Index(scores.labels, name=scores.by, tupleize_cols=False).infer_objects(),
            pd.Index(scores.names, name="model", tupleize_cols=False),
        )

    @cached_property
    def decided(self) -> np.ndarray:
        """Mask of the groups with a winner, which alone are summarised."""
        # A likelihood that could not be checked may lack a constant that its rivals have.
        unchecked = self.scores.status == Status.UNRELIABLE
        comparable = unchecked.all(axis=1) | ~unchecked.any(axis=1)
        return comparable & [is_decided(row) for row in self.each.to_numpy()]

    @cached_property
    def best(self) -> pd.Series:
        names, rows = self.scores.names, zip(self.each.to_numpy(), self.scores.k, strict=True)
        leaders = (names[best_first(x, k, names)[0]] for x, k in rows)
        winners = [x if known else None for x, known in zip(leaders, self.decided, strict=True)]
        return pd.Series(winners, self.each.index, dtype=object, name="best")

    @cached_property
    def table(self) -> pd.DataFrame:
        # In an order of their own, so that the order of the candidates changes no digit.
        names = self.scores.names
        each = self.each.iloc[self.decided, sorted(range(len(names)), key=lambda i: str(names[i]))]
        utility, wins = each.to_numpy(), shares_of_wins(each.to_numpy()).sum(axis=0)
        columns = {
            "utility": utility.sum(axis=0),
            "wins": wins if (wins % 1).any() else wins.astype(int),
        }
        if len(each):
            columns |= population(utility)._asdict()
        else:
            columns |= dict.fromkeys(("utility", "frequency", "exceedance"), np.nan)
        table = pd.DataFrame(columns, each.columns)
        return table.sort_values("frequency", ascending=False, kind="stable")

    @cached_property
    def notes(self) -> tuple[Note, ...]:
        scores, penalties, notes = self.scores, self.penalties, []
        for i, name in enumerate(scores.names):
            failed = scores.status[:, i] == Status.FAILED
            reasons = np.where(failed, scores.reasons[:, i], penalties.reason[:, i])
            lacking = failed | ~np.isfinite(penalties.value[:, i])
            for reason in list(dict.fromkeys(reasons[lacking]))[:_MOST_REASONS]:
                where = self._listed(lacking & (reasons == reason))
                notes.append(GroupNote.NO_UTILITY(where=where, reason=reason).about(name))
            for status in (Status.BOUNDARY, Status.NON_REGULAR, Status.LOCAL):
                if (own := scores.status[:, i] == status).any():
                    notes.append(
                        GroupNote.STATUS(where=self._listed(own), status=str(status)).about(name)
                    )
        if not self.decided.all():
            notes.append(GroupNote.LEFT_OUT(where=self._listed(~self.decided)))
        utility = np.where(self.decided[:, None], self.each.to_numpy(), 0.0)
        leaders = utility.argmax(axis=1, keepdims=True)
        errors = np.hypot(penalties.mcse, np.take_along_axis(penalties.mcse, leaders, axis=1))
        gaps = utility.max(axis=1, keepdims=True) - utility
        close = np.sum(gaps < CLOSE_ERRORS * errors, axis=1) > 1
        if (close := close & self.decided).any():
            notes.append(GroupNote.CLOSE_CALLS(where=self._listed(close)))
        return (*notes, *scores.notes, *penalties.notes)

    def of(self, group: int) -> Ranking:
        penalties = self.penalties.of(group, self.scores)
        return rank(self.scores.of(group), penalties, Runner(progressbar=False))

    def _listed(self, mask: np.ndarray) -> str:
        return list_units(self.scores.labels, "group", mask)
