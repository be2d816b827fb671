"""How the decision changes with the weight that the prior is given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd

from pymc_occam.notes import ComparisonNote, in_words, occurrences
from pymc_occam.optimize.status import Status
from pymc_occam.runtime import Runner
from pymc_occam.selection.candidates import AlignedCandidates, fit_all, score_candidates, successful
from pymc_occam.selection.penalties import (
    FitPenalty,
    ModelPenalty,
    PenaltyValue,
    compute_penalties,
)
from pymc_occam.selection.ranking import TIE, Ranking


@dataclass(frozen=True, repr=False, eq=False)
class Sensitivity:
    """The decision at each concentration. Printing it gives the utilities and the switches.

    Attributes
    ----------
    table : pandas.DataFrame
        The columns of `Comparison.table`, indexed by concentration and model.
    best : pandas.Series
        The winner at each concentration; None if a fit failed or every utility is -inf.
    switches : pandas.DataFrame
        Each ``concentration`` at which the winner changes, with the winners ``before`` and
        ``after`` it. The values are found by root-finding between the points of the grid; one
        is NaN if a fit failed on the way.
    penalty : str
    notes : tuple of str
        Caveats, in plain words.
    """

    table: pd.DataFrame
    best: pd.Series
    switches: pd.DataFrame
    penalty: str
    notes: tuple[str, ...] = ()

    @property
    def utility(self) -> pd.DataFrame:
        """Expected utilities in nats, a row a concentration and a column a model."""
        return self._wide("utility")

    @property
    def p_best(self) -> pd.DataFrame:
        """The probability of being best, a row a concentration and a column a model."""
        return self._wide("p_best")

    def _wide(self, column: str) -> pd.DataFrame:
        return self.table[column].unstack("model")[self.table.index.unique("model")]

    def __repr__(self) -> str:
        shown = self.utility.rename(index="{:.4g}".format)
        shown.insert(len(shown.columns), "best", self.best.to_numpy(), allow_duplicates=True)
        verdict = [
            f"The winner changes from {before} to {after} at a concentration of {at:.4g}."
            for at, before, after in self.switches.itertuples(index=False)
        ]
        if not verdict and self.best.notna().all():
            verdict = [f"{self.best.iloc[0]} is best at every concentration that was tried."]
        heading = f"Utility in nats (higher is better), with the penalty {self.penalty!r}"
        table = shown.to_string(float_format="{:.2f}".format)
        return "\n".join([heading, table, "", *verdict, *self.notes])


class ConcentrationPath:
    """Rankings at any concentration, each started from the fits at the nearest one so far."""

    def __init__(
        self,
        aligned: AlignedCandidates,
        penalty: FitPenalty,
        seed: np.random.SeedSequence,
        runner: Runner,
    ) -> None:
        self.aligned, self.penalty, self.seed, self.runner = aligned, penalty, seed, runner
        self._starts: dict[float, dict[str, np.ndarray]] = {}
        self._by_design: dict[str, PenaltyValue] = {}

    def follow(self, concentrations: Sequence[float], draws: int) -> Sensitivity:
        """The decision at each of some increasing concentrations, and between them."""
        rankings = {c: self._ranking(c, draws) for c in concentrations}
        switches = [
            switch
            for low, high in pairwise(concentrations)
            for switch in self._switches(low, rankings[low], high, rankings[high])
        ]
        names = list(self.aligned.likelihoods)
        tables = {c: ranking.table.loc[names] for c, ranking in rankings.items()}
        index = pd.Index(concentrations, name="concentration")
        return Sensitivity(
            table=pd.concat(tables, names=["concentration", "model"]),
            best=pd.Series([r.best for r in rankings.values()], index, object, name="best"),
            switches=pd.DataFrame(switches, columns=["concentration", "before", "after"]).astype(
                {"concentration": float}
            ),
            penalty=rankings[concentrations[0]].penalties.name,
            notes=_notes(rankings),
        )

    def _ranking(self, concentration: float, draws: int = 1, near: bool = False) -> Ranking:
        own, starts = replace(self.aligned, concentration=concentration), None
        if not concentration:
            own = replace(own, base=None)
        elif self._starts:
            starts = self._starts[min(self._starts, key=lambda c: abs(np.log(c / concentration)))]
        results = fit_all(own, self.runner, starts, near)
        fitted = successful(results, own.units)
        if concentration:
            # An estimate on a bound, or one that fits only the data, may give the base no density.
            regular = {name: fit for name, fit in fitted.fits.items() if fit.status == Status.OK}
            self._starts[concentration] = {name: x.optimum.theta for name, x in regular.items()}
        penalties = compute_penalties(self.penalty, fitted, self.runner, self._by_design)
        if isinstance(self.penalty, ModelPenalty) and self.penalty.by_design:
            self._by_design |= penalties.by_model
        return Ranking(score_candidates(own, results, draws, self.seed, self.runner), penalties)

    def _switches(
        self, low: float, first: Ranking, high: float, last: Ranking
    ) -> list[tuple[float, str, str]]:
        # A plain fit imports this file, and should not wait for SciPy's optimisers.
        from scipy.optimize import brentq

        before, after = first.best, last.best
        if before is None or after is None or before == after:
            return []
        if not np.isfinite(_lead(last, before, after)) and not low:
            # Any weight on the base at all gives the first winner a score of -inf.
            least = 1e-9 * high
            ranking = self._ranking(least)
            return [
                (0.0, before, after if ranking.best is None else ranking.best),
                *self._switches(least, ranking, high, last),
            ]

        # The scores are nearly linear in the base's share, c / (c + n).
        size = self.aligned.units.counts.sum()
        ends = [c / (c + size) for c in (low, high)]
        seen = dict(zip(ends, (first, last), strict=True))

        def lead(share: float) -> float:
            if share not in seen:
                seen[share] = self._ranking(size * share / (1 - share), near=True)
            return float(np.nan_to_num(_lead(seen[share], before, after)))

        if lead(ends[0]) * lead(ends[1]) > 0:
            share = min(ends, key=lambda end: abs(lead(end)))
        else:
            share = brentq(lead, *ends, xtol=1e-14, rtol=max(1e-7 * (1 - ends[1]), 1e-15))
        lead(share)
        at, there = size * share / (1 - share), seen[share]
        if there.best is None:
            return [(np.nan, before, after)]
        if there.best not in (before, after) and _lead(there, there.best, before) > TIE:
            return self._switches(low, first, at, there) + self._switches(at, there, high, last)
        return [(float(at), before, after)]


def _lead(ranking: Ranking, one: str, other: str) -> float:
    return float(ranking.table["utility"].loc[one] - ranking.table["utility"].loc[other])


def _notes(rankings: dict[float, Ranking]) -> tuple[str, ...]:
    """Each note once, with the concentrations at which it applies unless that is all."""
    where = occurrences({c: ranking.notes for c, ranking in rankings.items()})
    return in_words(
        note
        if len(at) == len(rankings)
        else ComparisonNote.AT_CONCENTRATIONS(at=tuple(f"{c:.4g}" for c in at), note=note)
        for note, at in where.items()
    )
