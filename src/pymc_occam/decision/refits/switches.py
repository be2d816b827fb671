"""Follows the decision as the concentration varies, and finds where the winner changes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.optimize import brentq

from pymc_occam.decision.penalties import Penalties, PenaltyChoice, Setting, compute_penalties
from pymc_occam.decision.ranking import TIE, Ranking
from pymc_occam.decision.refits.sensitivity import Sensitivity
from pymc_occam.decision.weigh import Field, fit_all, weigh
from pymc_occam.likelihood.fit import Fit
from pymc_occam.likelihood.supremum.status import Status
from pymc_occam.runtime import Runner

# These are costly, and depend on the model and not on its estimate.
NORMALISERS = ("nml", "fia")


class Path:
    """Rankings at any concentration, each started from the fits at the nearest one so far."""

    def __init__(
        self, field: Field, penalty: PenaltyChoice, seed: np.random.SeedSequence, runner: Runner
    ) -> None:
        self.field, self.penalty, self.seed, self.runner = field, penalty, seed, runner
        self._starts: dict[float, dict[str, np.ndarray]] = {}
        self._normalisers: Penalties | None = None

    def follow(self, concentrations: Sequence[float], draws: int) -> Sensitivity:
        """The decision at each of some increasing concentrations, and between them."""
        rankings = {c: self._ranking(c, draws) for c in concentrations}
        switches = [
            switch
            for low, high in pairwise(concentrations)
            for switch in self._switches(low, rankings[low], high, rankings[high])
        ]
        names = list(self.field.likelihoods)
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
        own, starts = replace(self.field, concentration=concentration), None
        if not concentration:
            own = replace(own, base=None)
        elif self._starts:
            starts = self._starts[min(self._starts, key=lambda c: abs(np.log(c / concentration)))]
        results = fit_all(own, self.runner, starts, near)
        fits = {name: fit for name, fit in results.items() if isinstance(fit, Fit)}
        if concentration:
            # An estimate on a bound, or one that fits only the data, may give the base no density.
            regular = {name: fit for name, fit in fits.items() if fit.status == Status.OK}
            self._starts[concentration] = {name: x.optimum.theta for name, x in regular.items()}
        penalties = self._normalisers or compute_penalties(
            self.penalty, Setting(fits, own.units, self.seed, self.runner)
        )
        if penalties.name in NORMALISERS and len(fits) == len(results):
            self._normalisers = penalties
        return Ranking(weigh(own, results, draws, self.seed, self.runner), penalties)

    def _switches(
        self, low: float, first: Ranking, high: float, last: Ranking
    ) -> list[tuple[float, str, str]]:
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
        size = self.field.units.counts.sum()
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
    where: dict[str, list[float]] = {}
    for concentration, ranking in rankings.items():
        for note in dict.fromkeys(ranking.notes):
            where.setdefault(note, []).append(concentration)
    return tuple(
        note if len(at) == len(rankings) else f"At c = {', '.join(f'{c:.4g}' for c in at)}: {note}"
        for note, at in where.items()
    )
