"""The result of a comparison. What only an export needs is imported there, to start quickly."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn, cast

import numpy as np
import pandas as pd
import xarray as xr

from pymc_occam.dp.process import ConjugateProcess
from pymc_occam.notes import in_words
from pymc_occam.optimize.fit import Fit
from pymc_occam.report.records import FitRecord, Record
from pymc_occam.report.text import as_text
from pymc_occam.runtime import Runner, seed_sequence
from pymc_occam.selection.distribution import Distributions, describe_distributions
from pymc_occam.selection.leave_out import rank_posteriors
from pymc_occam.selection.penalties import (
    PENALTIES,
    FitPenalty,
    FittedCandidates,
    PenaltyChoice,
    PosteriorPenalty,
    PredictivePenalty,
    compute_penalties,
    read_penalty,
)
from pymc_occam.selection.predictive import FittedPredictive
from pymc_occam.selection.ranking import Ranking, rank

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDData

    from pymc_occam.api.posteriors import Posteriors
    from pymc_occam.selection.recovery import Recovery
    from pymc_occam.selection.sensitivity import Sensitivity


class _Fits(dict[str, Fit | FitRecord]):
    def __missing__(self, name: str) -> NoReturn:
        if self:
            raise KeyError(f"{name!r} is no candidate, or its fit failed. Fitted: {list(self)}.")
        raise KeyError("No model was fitted. If posteriors were ranked, use `result.posteriors`.")


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """Models ranked by posterior expected utility. Printing it gives the table and the verdict."""

    ranking: Ranking
    # The fitted models, their posteriors or, for a saved comparison, plain data in their place.
    source: "FittedCandidates | Posteriors | Record"
    prior: ConjugateProcess | None = None
    # Never the user's executor, which a result must outlive.
    runner: Runner = field(default_factory=Runner)

    @property
    def best(self) -> str | None:
        """The name of the best model.

        None if a fit failed, if a posterior failed its diagnostics, if every utility is -inf, or
        if the lead is within the numerical error of approximate log scores.
        """
        return self.ranking.best

    @property
    def table(self) -> pd.DataFrame:
        """One unrounded row for each model, best first, in nats.

        ``utility`` is ``log_score - penalty`` and ``se`` its posterior standard deviation;
        ``utility_diff`` and ``dse`` are the same for the difference from the best. ``p_best`` is
        the posterior probability that the fitted model has the highest utility, and ``weight``
        the posterior mean of the utilities' softmax.

        Under ``"loo"`` and ``"waic"``, ``log_score`` is the lppd, and ``penalty`` and ``k`` are
        the effective number of parameters. ``pareto_k_max`` or ``p_waic_max`` is the worst
        unit's diagnostic, and ``n_unreliable`` counts the units past its limit. Under
        ``"evidence"``, ``log_score`` is the posterior mean log-likelihood. ``penalty_method`` says
        how a penalty or a posterior was found, and ``penalty_mcse`` is the utility's Monte Carlo
        error.
        """
        return self.ranking.table.copy()

    @property
    def fits(self) -> dict[str, Fit | FitRecord]:
        """Each model's fit, except any that failed. Posteriors have none.

        In a saved comparison they are records, with a fit's figures but not its model.
        """
        return _Fits(self.source.fits)

    @cached_property
    @np.errstate(all="ignore")
    def posteriors(self) -> dict[str, xr.DataTree]:
        """Under ``"loo"``, ``"waic"`` and ``"evidence"``, each model's draws for ArviZ and PyMC.

        Latent variables are included. There are none for fitted models or a saved comparison.
        """
        source = self.source
        return {} if isinstance(source, FittedCandidates | Record) else source.datatrees()

    @property
    def draws(self) -> xr.DataArray:
        """The utilities under each draw of the true distribution, by draw and model."""
        return self.ranking.draws.copy()

    @property
    def n(self) -> int:
        """The number of observations."""
        return self.ranking.scores.n

    @property
    def unit(self) -> str:
        """What the Dirichlet process reweights: ``"trial"``, ``"row"`` or ``"group"``."""
        return self.ranking.scores.unit

    @property
    def notes(self) -> tuple[str, ...]:
        """Caveats, in plain words."""
        return in_words(self.ranking.notes)

    @cached_property
    @np.errstate(all="ignore")
    def distributions(self) -> Distributions:
        """The posterior of F and each model's distribution function: see `plot_distribution`."""
        source = self.source
        if not isinstance(source, FittedCandidates):
            return source.distributions
        seed = seed_sequence(self.ranking.scores.seed)
        models = {name: FittedPredictive(fit, seed) for name, fit in source.fits.items()}
        return describe_distributions(source.units, models, self.prior)

    @np.errstate(all="ignore")
    def with_penalty(self, penalty: PenaltyChoice) -> "Comparison":
        """Rank the same fits, with the same draws, under another penalty.

        Parameters
        ----------
        penalty : str, callable or mapping
            As in `compare`. Posteriors take ``"loo"``, ``"waic"`` and ``"evidence"``, and fitted
            models any other. A saved comparison takes those that need no model.

        Returns
        -------
        Comparison
        """
        scores, source = self.ranking.scores, self.source
        chosen = read_penalty(penalty, scores.names)
        posteriors = isinstance(PENALTIES.get(self.ranking.penalties.name), PosteriorPenalty)
        if isinstance(chosen, PosteriorPenalty) != posteriors:
            raise ValueError(
                '"loo", "waic" and "evidence" rank posteriors, and every other penalty ranks '
                "fitted models, so one cannot replace the other. To see both side by side, use "
                'criteria(models, penalties=["aic", "loo"]).'
            )
        if isinstance(chosen, PredictivePenalty) and scores.posterior is not None:
            ranking = rank_posteriors(scores, chosen, self.runner)
        elif isinstance(source, Record):
            saved = source.ranking
            same = (penalties := source.penalties(chosen)) is saved.penalties
            ranking = saved if same else rank(scores, penalties, self.runner)
        elif isinstance(source, FittedCandidates):
            penalties = compute_penalties(cast(FitPenalty, chosen), source, self.runner)
            ranking = rank(scores, penalties, self.runner)
        else:
            ranking = source.ranking(cast(PosteriorPenalty, chosen), len(scores.draws), self.runner)
        return replace(self, ranking=ranking)

    def to_elpd(self) -> dict[str, "ELPDData"]:
        """Give the utilities in the form that ``az.compare`` takes.

        Its table has our order and differences, and goes on to ``az.plot_compare``. Each unit
        carries an equal share of a fitted model's penalty. A model whose utility is not finite
        is left out, with a warning.

        Returns
        -------
        dict of str to arviz_stats.utils.ELPDData
        """
        from pymc_occam.report.elpd import as_elpd

        return as_elpd(self.ranking)

    def to_html(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        criteria: pd.DataFrame | None = None,
        sensitivity: "Sensitivity | None" = None,
        recovery: "Recovery | None" = None,
        title: str = "Model comparison",
    ) -> str | None:
        """Write one self-contained page: verdict, tables, figures, caveats, versions and seed.

        Parameters
        ----------
        path : str or path-like, optional
            The file to write.
        criteria, sensitivity, recovery : optional
            The results of those calls on the same models. Each adds a section.
        title : str, default "Model comparison"

        Returns
        -------
        str or None
            The page, if no `path` is given.
        """
        from pymc_occam.report.criteria_table import Criteria
        from pymc_occam.report.page import as_page, written
        from pymc_occam.selection.recovery import Recovery
        from pymc_occam.selection.sensitivity import Sensitivity

        page = as_page(
            self._record(),
            title,
            None if criteria is None else Criteria.viewing(criteria),
            None if sensitivity is None else expect(sensitivity, Sensitivity, "sensitivity"),
            None if recovery is None else expect(recovery, Recovery, "recovery"),
        )
        return written(page, path)

    def to_datatree(self) -> xr.DataTree:
        """Give the whole comparison as plain arrays and text, ready for ``.to_netcdf(path)``.

        Returns
        -------
        xarray.DataTree
            The groups ``table`` and ``draws`` are as here. The others are for `from_datatree`.
        """
        from pymc_occam.report.storage import write_tree

        return write_tree(self._record())

    @classmethod
    def from_datatree(cls, tree: xr.DataTree | str | os.PathLike[str]) -> "Comparison":
        """Open a saved comparison. See `pymc_occam.from_datatree`."""
        from pymc_occam.report.storage import open_file, read_tree

        if isinstance(tree, str | os.PathLike):
            record = read_tree(open_file(tree))
        else:
            record = read_tree(expect(tree, xr.DataTree, "xarray.open_datatree"))
        return cls(record.ranking, record)

    def _record(self) -> Record:
        if isinstance(self.source, Record):
            return replace(self.source, ranking=self.ranking)
        fits = {name: FitRecord.of(fit) for name, fit in self.source.fits.items()}
        informed = self.prior is not None and self.prior.concentration > 0
        record = Record(self.ranking, fits, self.distributions)
        return replace(record, prior=repr(self.prior)) if informed else record

    def __repr__(self) -> str:
        return as_text(self.ranking)

    def _repr_html_(self) -> str:
        from pymc_occam.report.html import ranking_view

        return ranking_view(self.ranking)


def expect[T](value: object, kind: type[T], maker: str) -> T:
    """The value, if it is the kind of result that `maker` gives."""
    if not isinstance(value, kind):
        raise TypeError(
            f"Expected the {kind.__name__} that `{maker}` gives, not {type(value).__name__}."
        )
    return value
