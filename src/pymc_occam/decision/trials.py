"""A base measure's outcomes as the counts of a Binomial or Multinomial."""

import numpy as np

from pymc_occam.dp.nodes import row_draws
from pymc_occam.errors import IncomparableError
from pymc_occam.likelihood.measure import BaseMeasure
from pymc_occam.likelihood.sample import Data, Outcome

_TRIAL_DRAWS, _REPLICATES = 2**18, 8


def trial_counts(outcomes: tuple[Outcome, ...], data: Data) -> tuple[np.ndarray, np.ndarray]:
    """The counts and constants of the terms, when the base draws whole rows of trials."""
    for outcome, part in zip(outcomes, data, strict=True):
        if outcome.trials is not None:
            cells = outcome.counts(part).reshape(len(part), outcome.trials.size, -1)
            wrong = (cells < 0).any(axis=-1) | (cells.sum(axis=-1) != outcome.trials.ravel())
            if (wrong & outcome.scored_terms[:: cells.shape[-1]]).any():
                raise IncomparableError(
                    f"The base measure draws counts that do not fit the trials of "
                    f"{outcome.name!r}. If the rows differ in their trials, give a PyMC model with "
                    "the same rows as base."
                )
    pairs = list(zip(outcomes, data, strict=True))
    counts = np.hstack([outcome.counts(part) for outcome, part in pairs])
    offsets = np.hstack([outcome.log_coefficients(part) for outcome, part in pairs])
    return counts, np.nan_to_num(offsets, neginf=0.0)


def trial_shares(measure: BaseMeasure, outcomes: tuple[Outcome, ...]) -> np.ndarray:
    """Each term's expected count under the base: one row if exact, else one for each replicate."""
    trials = [np.ravel(outcome.trials) for outcome in outcomes]  # type: ignore[arg-type]
    ends = np.cumsum([0, *map(len, trials)])
    scored = np.concatenate(
        [
            o.scored_terms[:: len(o.term_keys) // len(t)]
            for o, t in zip(outcomes, trials, strict=True)
        ]
    )
    drawn = None
    if not measure.exact:
        rng, rows = np.random.default_rng(0), np.flatnonzero(scored)
        count = _REPLICATES * -(-_TRIAL_DRAWS // (_REPLICATES * len(rows)))
        drawn = np.zeros((count, len(scored)))
        own = row_draws(measure, count, rows, len(scored), rng)
        drawn[:, rows] = np.reshape(
            measure.sample(count * len(rows), rng) if own is None else own, (count, -1)
        )
    shares = []
    for outcome, totals, first in zip(outcomes, trials, ends, strict=False):
        values = np.arange(outcome.observed.shape[-1]) if outcome.core_ndim else np.array([1, 0])
        if drawn is None:
            chances = (measure.cdf(values + 0.25) - measure.cdf(values - 0.25))[None, None]
        else:
            own = drawn[:, first : first + len(totals)].reshape(_REPLICATES, -1, len(totals))
            chances = np.stack([(own == value).mean(axis=1) for value in values], axis=-1)
        if not np.allclose(chances.sum(axis=-1), 1, rtol=0, atol=1e-9):
            raise IncomparableError(
                f"The unit of {outcome.name!r} is the trial, with outcomes 0 to {len(values) - 1}, "
                "but the base measure has mass elsewhere. Give the base of one trial, such as "
                'pm.Bernoulli.dist(0.5), or pass unit="row" for a base of whole counts.'
            )
        shares.append((totals[:, None] * chances).reshape(len(chances), -1))
    return np.hstack(shares)
