"""A ranking in plain words. Numbers are rounded here and nowhere else."""

import textwrap
from collections.abc import Iterable

import numpy as np
import pandas as pd

from pymc_occam.notes import in_words
from pymc_occam.optimize.status import Status
from pymc_occam.selection.ranking import TIE, Ranking
from pymc_occam.selection.scores import FEWEST_UNITS, LogScores

# Fewer nats than this print as 0.00.
_UNSEEN = 0.005
_SETTLED = 0.95

_FORMATS = {
    "utility": "{:z.2f}",
    "se": "{:z.2f}",
    "utility_diff": "{:z.2f}",
    "dse": "{:z.2f}",
    "p_best": "{:.3f}",
    "weight": "{:.3f}",
    "log_score": "{:z.2f}",
    "penalty": "{:z.2f}",
    "k": "{:.4g}",
    "penalty_mcse": "{:.3f}",
    "pareto_k_max": "{:z.2f}",
    "p_waic_max": "{:z.2f}",
}


def number(value: float) -> str:
    return f"{value:z.2f}"


def bullets(notes: Iterable[str]) -> list[str]:
    return [textwrap.fill(x, 100, initial_indent="- ", subsequent_indent="  ") for x in notes]


def rounded_table(ranking: Ranking) -> pd.DataFrame:
    """The table as strings."""
    table = ranking.table.rename_axis(index=None)
    return table.apply(lambda column: column.map(_FORMATS.get(str(column.name), "{}").format))


def heading(ranking: Ranking) -> str:
    scores = ranking.scores
    c = scores.concentration
    prior = f"concentration {c:g}" if c else "Bayesian bootstrap"
    return (
        f"Utility in nats, higher is better (penalty: {ranking.penalties.name}; {prior}; "
        f"n = {scores.n:,}; unit: {scores.unit})"
    )


def verdict(ranking: Ranking) -> str:
    doubtful = ranking.best is not None and (ranking.table["status"] == Status.UNRELIABLE).any()
    caveat = f" But {ranking.penalties.name.upper()} is unreliable here: see the notes."
    return _decision(ranking) + caveat * bool(doubtful)


def _decision(ranking: Ranking) -> str:
    table, best = ranking.table, ranking.best
    if failed := ranking.unconverged:
        return f"No model is called best: the posterior of {failed[0]} failed its diagnostics."
    if unchecked := ranking.scores.unchecked:
        return f"No model is called best: the score of {unchecked[0]} may lack a constant."
    if (rival := ranking.within_error) is not None:
        return (
            f"No model is called best: {table.index[0]} leads {rival} by no more than the "
            "numerical error of their scores."
        )
    if best is None:
        failure = "a fit failed" if ranking.scores.posterior is None else "a score is undefined"
        cause = failure if table["utility"].isna().any() else "every utility is -inf"
        return f"No model is best, because {cause}."
    if len(table) == 1:
        return f"{best} is the only candidate."
    second, runner_up = table.index[1], table.iloc[1]
    gap, dse = -runner_up["utility_diff"], runner_up["dse"]
    if gap <= TIE:
        return f"{best} and {second} are tied."
    if np.isinf(gap):
        return f"{best} is best: no other model has a finite utility."
    lead = f"{best} is best, {gap:.2f} nats ahead of {second}."
    if abs(table["log_score"].iloc[0] - runner_up["log_score"]) < _UNSEEN and not dse >= _UNSEEN:
        return f"{lead} The two fit the data equally well, so the gap is all penalty."
    if not ranking.scores.has_uncertainty:
        return lead
    if ranking.scores.has_few_units:
        return f"{lead} {_too_few(ranking.scores)}"
    if dse < _UNSEEN:
        return f"{lead} The gap is the same in every {ranking.scores.unit}, so it has no error."
    return f"{best} is best, {gap:.2f} ± {dse:.2f} nats ahead of {second}. {_chance(table)}"


def _too_few(scores: LogScores) -> str:
    count = round(scores.units.counts.sum())
    if count == 1:
        return "One observation cannot show how sure that is: the units are too few."
    worth = f", worth {scores.effective_units:.0f} of equal size," * (count >= FEWEST_UNITS)
    return (
        f"The {count:,} {scores.unit}s{worth} are too few units to say how sure that is: with "
        f"under {FEWEST_UNITS}, dse and p_best overstate the certainty."
    )


def how_sure(claim: str, probability: float) -> str:
    chance = "over 99%" if probability > 0.99 else f"{probability:.0%}"
    unsettled = " The data do not settle it." if probability < _SETTLED else ""
    return f"The probability that it {claim} is {chance}.{unsettled}"


def _chance(table: pd.DataFrame) -> str:
    sentences = [how_sure("has the highest utility", table["p_best"].iloc[0])]
    likeliest = table["p_best"].to_numpy().argmax()
    if likeliest:
        sentences.append(
            f"{table.index[likeliest]} is highest more often ({table['p_best'].max():.0%}), "
            "but has a lower expected utility, which is what the ranking goes by: it loses by "
            "more than it wins, or similar models share the winner's chances."
        )
    return " ".join(sentences)


def as_text(ranking: Ranking) -> str:
    notes = bullets(in_words(ranking.notes))
    table = rounded_table(ranking).to_string()
    return "\n".join([heading(ranking), table, "", textwrap.fill(verdict(ranking), 100), *notes])
