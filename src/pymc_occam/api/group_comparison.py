"""The result of a comparison by group."""

import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import xarray as xr

from pymc_occam.api.comparison import Comparison
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.notes import in_words
from pymc_occam.report import groups as report
from pymc_occam.report.group_storage import write_tree
from pymc_occam.report.records import FitRecord, GroupRecord, Record
from pymc_occam.runtime import Runner, seed_sequence
from pymc_occam.selection.candidates import score_candidates, successful
from pymc_occam.selection.distribution import Distributions
from pymc_occam.selection.group_ranking import GroupPenalties, GroupRanking
from pymc_occam.selection.groups import FittedGroups
from pymc_occam.selection.penalties import PenaltyChoice, read_fit_penalty
from pymc_occam.selection.ranking import rank


@dataclass(frozen=True, repr=False, eq=False)
class GroupComparison:
    """A decision for each group. ``result[label]`` is that group's own `Comparison`.

    Printing it gives the summary over the groups, and iterating over it gives their labels.
    """

    ranking: GroupRanking
    record: GroupRecord
    # None in a saved comparison.
    source: FittedGroups | None = None
    # Never the user's executor, which a result must outlive.
    runner: Runner = field(default_factory=Runner)

    @property
    def each(self) -> pd.DataFrame:
        """The utilities in nats, a row a group and a column a model; NaN where a fit failed."""
        return self.ranking.each.copy()

    @property
    def best(self) -> pd.Series:
        """Each group's best model; None if one of its utilities is unknown, or none is finite."""
        return self.ranking.best.copy()

    @property
    def table(self) -> pd.DataFrame:
        """One row for each model, the most frequent first, over the groups that have a best.

        ``utility`` is the sum over the groups, and ``wins`` counts those in which the model is
        best, with ties shared. ``frequency`` is the posterior mean of the share of the population
        that follows the model, under a uniform Dirichlet prior and with each utility taken as a
        log evidence. ``exceedance`` is the probability that this share is the greatest. Those two
        have a Monte Carlo error of about 0.002.
        """
        return self.ranking.table.copy()

    @property
    def estimates(self) -> dict[str, xr.Dataset]:
        """By model, every group's estimates, with the dims that the model gives them."""
        return {name: x.copy(deep=True) for name, x in self.record.estimates.items()}

    @property
    def notes(self) -> tuple[str, ...]:
        """Caveats, in plain words."""
        return in_words(self.ranking.notes)

    def __len__(self) -> int:
        return len(self.ranking.each)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.ranking.each.index)

    def __contains__(self, label: Hashable) -> bool:
        return label in self.ranking.each.index

    @np.errstate(all="ignore")
    def __getitem__(self, label: Hashable) -> Comparison:
        if label not in self:
            raise KeyError(f"There is no group {label!r}. They begin {list(self)[:5]}.")
        group, scores = list(self).index(label), self.ranking.scores
        if self.source is None:
            ranking = self.ranking.of(group)
            fits = {name: self._saved_fit(name, group) for name in ranking.penalties.by_model}
            return Comparison(ranking, Record(ranking, fits, Distributions((), ())))
        aligned, results = self.source.one(group)
        own = score_candidates(
            aligned, results, scores.draws, seed_sequence(scores.seed), self.runner
        )
        fitted = successful(results, aligned.units, self.source.options)
        penalties = self.ranking.penalties.of(group, scores)
        return Comparison(rank(own, penalties, self.runner), fitted, None, self.runner)

    @np.errstate(all="ignore")
    def with_penalty(self, penalty: PenaltyChoice) -> "GroupComparison":
        """Decide again from the same fits, under another penalty.

        Parameters
        ----------
        penalty : str, callable or mapping
            As in `compare_each`. A saved comparison takes those that need no model.

        Returns
        -------
        GroupComparison
        """
        scores = self.ranking.scores
        chosen = read_fit_penalty(penalty, scores.names)
        if self.source:
            found = self.source.penalties(chosen, scores, self.runner)
            return replace(self, ranking=GroupRanking(scores, found))
        if isinstance(penalty, str) and chosen.name == self.ranking.penalties.name:
            return self
        if counted := GroupPenalties.counted(chosen, scores):
            return replace(self, ranking=GroupRanking(scores, counted))
        raise UnsupportedModelError(
            "This penalty needs the models, which a saved comparison does not hold. Use one that "
            'counts parameters, such as "bic", or call compare_each on the models again.'
        )

    def to_html(
        self, path: str | os.PathLike[str] | None = None, *, title: str = "Model comparison"
    ) -> str | None:
        """Write one self-contained page: the summary, the figure, and every group's utilities.

        Parameters
        ----------
        path : str or path-like, optional
            The file to write.
        title : str, default "Model comparison"

        Returns
        -------
        str or None
            The page, if no `path` is given.
        """
        from pymc_occam.report.page import groups_page, written

        return written(groups_page(self.ranking, self.record, title), path)

    def to_datatree(self) -> xr.DataTree:
        """Give the whole result as plain arrays and text, ready for ``.to_netcdf(path)``.

        Returns
        -------
        xarray.DataTree
            `from_datatree` opens it. Each group's `Comparison` then has its table, its draws and
            its estimates, but no standard errors.
        """
        return write_tree(self.ranking, self.record)

    def _saved_fit(self, name: str, group: int) -> FitRecord:
        scores, estimates = self.ranking.scores, self.record.estimates[name]
        i, label = scores.names.index(name), scores.labels[group]
        own = [key for key, x in estimates.items() if scores.by in x.dims]
        labels = list(estimates[scores.by].values) if own else []
        estimate = (
            estimates[own].isel({scores.by: labels.index(label)}, drop=True)
            if label in labels
            else xr.Dataset()
        )
        score = float(scores.log_score[group, i])
        k = int(scores.k[group, i])
        n = int(scores.n[group])
        return FitRecord(
            log_likelihood=score,
            log_score=score,
            k=k,
            n=n,
            aic=2 * (k - score),
            bic=float(k * np.log(n) - 2 * score),
            status=scores.status[group, i],
            notes=(),
            parameters=tuple(map(str, estimate)),
            estimate=estimate,
            errors=estimate * np.nan,
            pointwise=xr.DataArray(np.zeros(0), dims="row", name="log_likelihood"),
        )

    def __repr__(self) -> str:
        return report.as_text(self.ranking)

    def _repr_html_(self) -> str:
        return report.as_view(self.ranking)
