"""Ranks models by their log marginal likelihood under their own priors."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from pymc_occam.notes import Note, PosteriorNote
from pymc_occam.posterior.psis import Evidence
from pymc_occam.runtime import Runner, Seed
from pymc_occam.selection.align import align
from pymc_occam.selection.leave_out import ScoredPosterior, unranked
from pymc_occam.selection.penalties import Penalties, PenaltyValue
from pymc_occam.selection.ranking import Ranking
from pymc_occam.selection.scores import draw_log_scores
from pymc_occam.selection.units import UnitChoice, find_units


def rank_by_evidence(
    scored: Mapping[str, ScoredPosterior[Evidence]],
    unit: UnitChoice,
    draws: int,
    seed: Seed,
    runner: Runner,
) -> Ranking:
    """The log score is the mean log-likelihood, so that the penalty is KL(posterior, prior)."""
    found = {name: x.scores for name, x in scored.items()}
    units = find_units(align({name: x.observed for name, x in found.items()}), unit)
    by_unit = np.column_stack([units.scores(name, x.terms) for name, x in found.items()])
    errors = np.array([x.error for x in scored.values()])
    notes = [note.about(name) for name, x in scored.items() for note in x.notes]
    scores = unranked(tuple(found), units, by_unit, errors, notes, draws, seed)
    totals = np.array([x.observed.block_sums(x.terms).sum() for x in found.values()])
    scores = replace(scores, log_score=totals, k=np.array([len(x.vague) for x in found.values()]))
    if units.exist and np.isfinite(errors).all():
        scores = replace(
            scores, draws=draw_log_scores(totals, scores.units, None, draws, seed, runner)
        )
    penalties = {
        name: PenaltyValue(float(total - x.value), x.mcse, scored[name].method)
        for (name, x), total in zip(found.items(), totals, strict=True)
    }
    return Ranking(
        scores.where_comparable(),
        Penalties("evidence", penalties, tuple(_decided_by_priors(found))),
    )


def _decided_by_priors(found: Mapping[str, Evidence]) -> Iterator[Note]:
    """Note each model that trails only by the vagueness of parameters that the leader lacks."""
    leader = max(found, key=lambda name: found[name].value)
    best = found[leader]
    for name, own in found.items():
        extra = {x: cost for x, cost in own.vague.items() if x not in best.vague and cost}
        cost = sum(extra.values()) - sum(c for x, c in best.vague.items() if x not in own.vague)
        if extra and cost > (gap := best.value - own.value):
            names = tuple(extra)[:5]
            yield PosteriorNote.VAGUE_PRIOR(names=names, leader=leader, cost=cost, gap=gap).about(
                name
            )
