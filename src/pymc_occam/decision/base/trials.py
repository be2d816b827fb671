"""A base measure's outcomes as the counts of a Binomial or Multinomial."""

import numpy as np

from pymc_occam.dp.nodes import row_draws
from pymc_occam.errors import IncomparableError
from pymc_occam.likelihood.measure import BaseMeasure
from pymc_occam.likelihood.sample import Data, Outcome, Sample

_TRIAL_DRAWS, _REPLICATES = 2**18, 8


def check_trials(sample: Sample, data: Data) -> None:
    """Refuse whole rows, drawn from a base, that their numbers of trials make impossible."""
    for outcome, part in zip(sample.outcomes, data, strict=True):
        if outcome.trials is not None:
            cells = outcome.counts(part).reshape(len(part), outcome.trials.size, -1)
            wrong = (cells < 0).any(axis=-1) | (cells.sum(axis=-1) != outcome.trials.ravel())
            if (wrong & outcome.scored_terms[:: cells.shape[-1]]).any():
                raise IncomparableError(
                    f"The base measure draws counts that do not fit the trials of "
                    f"{outcome.name!r}. If the rows differ in their trials, give a PyMC model with "
                    "the same rows as base."
                )


def counts_and_offsets(sample: Sample, data: Data) -> tuple[np.ndarray, np.ndarray]:
    """The count and the constant of each term, (data sets, terms), for other data."""
    pairs = list(zip(sample.outcomes, data, strict=True))
    offsets = np.hstack([np.where(o.scored_terms, o.log_coefficients(x), 0.0) for o, x in pairs])
    if offsets.shape[1] == len(sample.counts):
        return sample.counts_of(data), offsets
    # Effects have been integrated out, which leaves one term for each block.
    blocks = zip(sample.outcomes, sample.by_outcome(sample.blocks[sample.rows]), strict=True)
    block = np.concatenate([x.ravel()[outcome.term_keys // 2] for outcome, x in blocks])
    by_block = np.array([np.bincount(block, row) for row in offsets])[:, sample.term_blocks]
    return np.broadcast_to(sample.counts, by_block.shape), by_block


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
