"""The result of a comparison."""

from dataclasses import dataclass

import pandas as pd
import xarray as xr

from pymc_occam.decision.penalties import PenaltyChoice, Setting, check_penalty, compute_penalties
from pymc_occam.decision.ranking import Ranking
from pymc_occam.likelihood.fit import Fit
from pymc_occam.report.text import as_text


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """Models ranked by posterior expected utility. Printing it gives the table and the verdict."""

    ranking: Ranking
    setting: Setting

    @property
    def best(self) -> str | None:
        """The name of the best model. None if a fit failed, or if every utility is -inf."""
        return self.ranking.best

    @property
    def table(self) -> pd.DataFrame:
        """One unrounded row for each model, best first, in nats.

        ``utility`` is ``log_score - penalty`` and ``se`` its posterior standard deviation;
        ``utility_diff`` and ``dse`` are the same for the difference from the best. ``p_best`` is
        the posterior probability that the fitted model has the highest utility, and ``weight``
        the posterior mean of the utilities' softmax.
        """
        return self.ranking.table.copy()

    @property
    def fits(self) -> dict[str, Fit]:
        """Each model's fit, except any that failed."""
        return dict(self.setting.fits)

    @property
    def draws(self) -> xr.DataArray:
        """The utilities under each draw of the true distribution, by draw and model."""
        return self.ranking.draws.copy()

    @property
    def n(self) -> int:
        """The number of observations."""
        return self.ranking.evidence.n

    @property
    def unit(self) -> str:
        """What the Dirichlet process reweights: ``"trial"``, ``"row"`` or ``"group"``."""
        return self.ranking.evidence.unit

    @property
    def notes(self) -> tuple[str, ...]:
        """Caveats, in plain words."""
        return self.ranking.notes

    def with_penalty(self, penalty: PenaltyChoice) -> "Comparison":
        """The same fits and draws under another penalty, given as in `compare`."""
        evidence = self.ranking.evidence
        check_penalty(penalty, list(evidence.names))
        return Comparison(Ranking(evidence, compute_penalties(penalty, self.setting)), self.setting)

    def __repr__(self) -> str:
        return as_text(self.ranking)
