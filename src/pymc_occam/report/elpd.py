"""A ranking in the form that ``az.compare`` takes."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from arviz_stats.utils import ELPDData

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.optimize.status import Status
from pymc_occam.posterior.psis import pareto_limit
from pymc_occam.selection.ranking import Ranking

_MOST_POINTS = 20_000_000
_LARGEST_EXPONENT = 700


@dataclass(kw_only=True, repr=False)
class Utility(ELPDData):
    """A utility as an elpd. ArviZ refuses to rank it beside one of another `criterion`."""

    criterion: str

    @property
    def kind(self) -> str:
        return self.criterion

    def _header(self) -> str:
        return f"Computed from {self.n_data_points} units, with the penalty {self.criterion!r}."


def as_elpd(ranking: Ranking) -> dict[str, ELPDData]:
    scores, table = ranking.scores, ranking.table
    finite = np.isfinite(table["utility"].to_numpy())
    counts = np.round(scores.units.counts).astype(int)
    if not finite.any():
        raise UnsupportedModelError("No model has a finite utility, so ArviZ has nothing to rank.")
    if not scores.has_uncertainty or counts.sum() > _MOST_POINTS:
        cause = f"{counts.sum():,} trials" if scores.has_uncertainty else "no independent units"
        raise UnsupportedModelError(
            f"ArviZ needs a score for each of at most {_MOST_POINTS:,} independent units, but "
            f"these data have {cause}. Use `table` or `plot_compare`."
        )
    if not finite.all():
        warnings.warn(
            f"ArviZ cannot rank a utility that is not finite, so {list(table.index[~finite])} "
            "are left out.",
            stacklevel=3,
        )
    table = table[finite]
    elpds: dict[str, ELPDData] = {}
    # ArviZ sorts by elpd, so a tie within rounding must not turn our order round.
    utilities = np.minimum.accumulate(table["utility"].to_numpy())
    for (name, row), utility in zip(table.iterrows(), utilities, strict=True):
        at = scores.names.index(name)
        # It takes differences from the points, so each carries its share of the penalty.
        points = np.repeat(scores.units.scores[:, at], counts)
        points += (utility - points.sum()) / len(points)
        diagnostics: dict[str, Any] = {"n_samples": 1, "good_k": None}
        if scores.posterior is not None:
            diagnostics["n_samples"] = int(scores.posterior.samples[at])
            if ranking.penalties.name == "loo":
                shapes = scores.posterior.pareto_k[:, at].copy()
                diagnostics["pareto_k"] = xr.DataArray(shapes, dims=scores.unit)
                diagnostics["good_k"] = float(pareto_limit(scores.posterior.samples[at]))
        elpds[name] = Utility(
            criterion=ranking.penalties.name,
            elpd=float(utility),
            se=float(row["se"]),
            p=float(row["penalty"]),
            n_data_points=len(points),
            scale="log",
            warning=row["status"] == Status.UNRELIABLE,
            elpd_i=xr.DataArray(points, dims=scores.unit, name="elpd_i"),
            **diagnostics,
        )
    points = np.max([elpd.elpd_i.values for elpd in elpds.values()], axis=0)
    if np.abs(points).max() > _LARGEST_EXPONENT:
        warnings.warn(
            f"A {scores.unit}'s score is too far from zero for ArviZ's stacking, whose weights "
            'would be wrong. Call az.compare with method="BB-pseudo-BMA".',
            stacklevel=3,
        )
    return elpds
