"""Every candidate's fit to every group, and from those their scores and penalties."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import xarray as xr

from pymc_occam.core.groups import GroupedModel
from pymc_occam.core.sparse import ranks_within
from pymc_occam.errors import FitError, OccamError, for_each, for_each_name
from pymc_occam.notes import GroupNote, ModelNote, Note
from pymc_occam.optimize.fit import Fit
from pymc_occam.optimize.optimum import find_optimum
from pymc_occam.optimize.status import Status
from pymc_occam.runtime import Runner, Seed, plain_seed
from pymc_occam.runtime.workers import Cloudpickled
from pymc_occam.selection.candidates import AlignedCandidates, prepare, successful
from pymc_occam.selection.group_fits import GroupFits
from pymc_occam.selection.group_ranking import GroupPenalties, GroupScores
from pymc_occam.selection.penalties import (
    FitPenalty,
    ModelPenalty,
    PenaltyOptions,
    PenaltyValue,
    penalty_of,
)
from pymc_occam.selection.scores import WeightedScores
from pymc_occam.selection.units import Units


@dataclass(frozen=True)
class FittedGroups(Cloudpickled):
    """Every candidate's fit to every group, from which any one group's `Fit`s can be made."""

    models: Mapping[str, GroupedModel]
    fits: Mapping[str, GroupFits]
    options: PenaltyOptions

    def scores(
        self, by: str, labels: np.ndarray, empty: np.ndarray, units: Units, draws: int, seed: Seed
    ) -> GroupScores:
        """`units` are those of the whole models, and `empty` labels the groups with no data."""
        count, totals, sizes, columns = len(labels), [], [], []
        of_unit = np.zeros(len(units.counts), dtype=int)
        for name, model in self.models.items():
            observed, fits = model.whole.observed, self.fits[name]
            terms, own = model.terms(fits.theta[None])[0], model.of_term >= 0
            terms = np.where(own & (fits.status == Status.FAILED)[model.of_term], np.nan, terms)
            counted = np.where(observed.counts > 0, terms, 0) * observed.counts + observed.offsets
            totals.append(np.bincount(model.of_term[own], counted[own], count))
            weights = observed.counts
            if not observed.by_trial:
                rows = observed.term_rows
                weights = (ranks_within(rows) == 0) * observed.weights[observed.term_keys // 2]
            sizes.append(np.bincount(model.of_term[own], weights[own], count))
            columns.append(units.scores(name, terms))
            atoms = units.of_term[name]
            of_unit[atoms[atoms >= 0]] = model.of_term[atoms >= 0]

        notes = [x.about(name) for name, model in self.models.items() for x in model.whole.notes]
        if len(empty):
            notes.append(GroupNote.NO_DATA(count=len(empty), labels=tuple(empty[:5])))

        def table(field: str) -> np.ndarray:
            return np.column_stack([getattr(fits, field) for fits in self.fits.values()])

        status = table("status").astype(str).astype(object)
        doubted = {note.models[0] for note in notes if note.code is ModelNote.UNCHECKED}
        unchecked = [name in doubted and len(self.models) > 1 for name in self.models]
        status[(status != Status.FAILED) & unchecked] = str(Status.UNRELIABLE)

        return GroupScores(
            by=by,
            labels=labels,
            names=tuple(self.models),
            log_score=np.column_stack(totals),
            k=table("k"),
            status=status,
            reasons=table("reasons"),
            n=np.min(sizes, axis=0).round().astype(int),
            unit=units.name,
            units=WeightedScores(np.column_stack(columns), units.counts),
            of_unit=of_unit,
            draws=draws,
            seed=plain_seed(seed),
            notes=tuple(notes),
        )

    def estimates(self) -> dict[str, xr.Dataset]:
        """On the natural scale. They are NaN where a fit failed, or no group uses them."""
        found = {}
        for name, model in self.models.items():
            fits, space = self.fits[name], model.whole.space
            known = np.append(fits.status != Status.FAILED, False)[model.of_coordinate]
            [generic] = space.generic_points(0.5, np.random.default_rng(0))
            points = space.onto_bounds(np.array([fits.theta, np.where(known, fits.theta, generic)]))
            values = model.whole.natural(points, space.names).items()
            found[name] = space.as_dataset({v: np.where(x == y, x, np.nan) for v, (x, y) in values})
        return found

    def one(self, group: int) -> tuple[AlignedCandidates, dict[str, Fit | FitError]]:
        """A group's own candidates, and their fits."""
        read = for_each_name(lambda x: self.models[x].one(group, self.fits[x].theta), self.models)
        aligned = prepare({name: likelihood for name, (likelihood, _) in read.items()})
        results: dict[str, Fit | FitError] = {}
        for name, likelihood in aligned.likelihoods.items():
            fits = self.fits[name]
            try:
                if fits.status[group] == Status.FAILED:
                    raise FitError(fits.reasons[group])
                # Only a search finds again that the likelihood is unbounded elsewhere.
                optimum = find_optimum(
                    likelihood, read[name][1], fits.status[group] == Status.LOCAL
                )
                results[name] = Fit.of(likelihood, optimum)
            except FitError as error:
                results[name] = error
        return aligned, results

    def penalties(self, penalty: FitPenalty, scores: GroupScores, runner: Runner) -> GroupPenalties:
        """A penalty that depends only on the design is computed for one group with each."""
        if counted := GroupPenalties.counted(penalty, scores):
            return counted
        keys: Mapping[str, Sequence[Hashable]] = dict.fromkeys(self.models, range(len(scores.n)))
        if isinstance(penalty, ModelPenalty) and penalty.by_design:
            keys = for_each(lambda model: model.designs(), self.models)
        jobs: dict[int, list[str]] = {}
        deputies: dict[tuple[str, Hashable], int] = {}
        for i, name in enumerate(self.models):
            for group in np.flatnonzero(~np.isnan(scores.log_score[:, i])).tolist():
                if deputies.setdefault((name, keys[name][group]), group) == group:
                    jobs.setdefault(group, []).append(name)
        task = partial(_penalties_of, penalty, scores.labels)
        if len(jobs) == 1:
            done = [task(self, job, runner) for job in jobs.items()]
        else:
            done = runner.map(task, self, jobs.items(), description="Penalising")
        found = dict(zip(jobs, done, strict=True))
        rows, notes = [], dict[Note, None]()
        for group, n in enumerate(scores.n.tolist()):
            own = {name: deputies.get((name, keys[name][group])) for name in self.models}
            row = {
                name: PenaltyValue(np.nan) if x is None else found[x][name]
                for name, x in own.items()
            }
            rows.append(list(row.values()))
            if isinstance(penalty, ModelPenalty) and penalty.review:
                notes |= dict.fromkeys(penalty.review(row, n))
            notes |= dict.fromkeys(note for value in row.values() for note in value.notes)
        # Notes of one kind differ from group to group only in their figures.
        firsts = {(note.code, note.models): note for note in reversed(notes)}
        return GroupPenalties.joined(penalty.name, rows, tuple(reversed(firsts.values())))


@np.errstate(all="ignore")
def _penalties_of(
    penalty: FitPenalty,
    labels: np.ndarray,
    groups: FittedGroups,
    job: tuple[int, list[str]],
    runner: Runner | None = None,
) -> dict[str, PenaltyValue]:
    """Some candidates' penalties in one group. One that cannot be found is NaN."""
    group, names = job
    aligned, results = groups.one(group)
    fitted, values = successful(results, aligned.units, groups.options), {}
    for name in names:
        try:
            if isinstance(failure := results[name], FitError):
                raise failure
            values[name] = penalty_of(penalty, name, fitted, runner or Runner(progressbar=False))
        except FitError as error:
            values[name] = PenaltyValue(np.nan, reason=error.reason)
        except OccamError as error:
            error.args = (f"In the group {labels[group]!r}: {error.reason}",)
            raise
    return values
