"""Lays data that were not observed, such as a base's draws, out as each candidate takes them."""

from typing import NamedTuple

import numpy as np

from pymc_occam.core.base_measure import BaseMeasure
from pymc_occam.core.observed import Data, ObservedData, Outcome
from pymc_occam.core.rows import held_entries
from pymc_occam.dp.quadrature import row_draws
from pymc_occam.errors import IncomparableError
from pymc_occam.selection.align import Alignment
from pymc_occam.selection.pairing import recoded

UNKNOWN_TRANSFORMATION = (
    "the transformation behind `log_jacobian` is known only if it is a rescaling, a log or a "
    "log1p, and another candidate observes the data themselves (a distribution such as "
    "pm.LogNormal needs none)"
)


class Transformation(NamedTuple):
    """z = scale * g(y) + origin, where g(y) is log(y + shift), or y if there is no `shift`."""

    shift: float | None = None
    scale: float = 1.0
    origin: float = 0.0

    def forward(self, y: np.ndarray) -> np.ndarray:
        return y if self == IDENTITY else self.scale * self._inner(y) + self.origin

    def backward(self, z: np.ndarray) -> np.ndarray:
        inner = (z - self.origin) / self.scale
        return inner if self.shift is None else np.exp(inner) - self.shift

    def log_slope(self, y: np.ndarray) -> np.ndarray:
        bend = np.zeros(y.shape) if self.shift is None else self._inner(y)
        return np.log(abs(self.scale)) - bend

    def _inner(self, y: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return y if self.shift is None else np.log(y + self.shift)


IDENTITY = Transformation()


def transformation_of(name: str, alignment: Alignment) -> Transformation | None:
    """The map from the data themselves to what a candidate observes; None if it is not known."""
    datasets, entries = alignment.datasets, alignment.entries
    if not datasets[name].log_jacobian.any():
        return IDENTITY
    plain = next(
        (key for key, observed in datasets.items() if not observed.log_jacobian.any()), None
    )
    if plain is None:
        return None
    y, z = (datasets[key].values[entries[key]] for key in (plain, name))
    for shift in (None, 0.0, 1.0):
        inner = Transformation(shift).forward(y)
        if not np.isfinite(inner + z).all() or len(np.unique(y)) < 3:
            continue
        scale = np.cov(inner, z, bias=True)[0, 1] / inner.var()
        found = Transformation(shift, scale, z.mean() - scale * inner.mean())
        slopes = datasets[name].log_jacobian[entries[name]]
        fits = np.allclose(found.forward(y), z, rtol=0, atol=1e-6 * z.std())
        if fits and np.allclose(found.log_slope(y), slopes, rtol=0, atol=1e-6):
            return found
    return None


# No count is negative, so this stands for any value that a discrete variable cannot hold.
_NOT_A_COUNT = -(2**40)


def as_data(values: np.ndarray, name: str, alignment: Alignment) -> Data:
    """A candidate's data sets, from (data sets, aligned entries). What is not scored stays."""
    data, values = [], _transformation(name, alignment).forward(values)
    values = recoded(values, {b: a for a, b in alignment.recodings.get(name, {}).items()})
    for outcome, source in zip(
        alignment.datasets[name].outcomes, _sources(name, alignment), strict=True
    ):
        part = np.where(source >= 0, values[:, source], outcome.observed)
        if outcome.censoring is not None:
            part = np.clip(part, *outcome.censoring)
        if outcome.observed.dtype.kind != "f":
            whole = (np.floor(part) == part) & (np.abs(part) <= 2.0**62)
            part = np.where(whole, part, _NOT_A_COUNT).astype(outcome.observed.dtype)
        data.append(part)
    return tuple(data)


def as_entries(data: Data, name: str, alignment: Alignment) -> np.ndarray:
    """The aligned entries of a candidate's data sets."""
    values = np.empty((len(data[0]), len(alignment.entries[name])))
    for part, source in zip(data, _sources(name, alignment), strict=True):
        values[:, source[source >= 0]] = part[:, source >= 0]
    values = recoded(values, alignment.recodings.get(name, {}))
    return _transformation(name, alignment).backward(values)


def log_slopes(values: np.ndarray, name: str, alignment: Alignment) -> np.ndarray:
    """A candidate's log-Jacobian at other values of the aligned entries."""
    return _transformation(name, alignment).log_slope(values)


def censoring_limits(alignment: Alignment) -> np.ndarray:
    """The lower and upper limit (rows) of each aligned entry, on which all candidates agree."""
    limits = {}
    for name, observed in alignment.datasets.items():
        found = np.repeat([[-np.inf], [np.inf]], len(alignment.entries[name]), axis=1)
        for outcome, source in zip(observed.outcomes, _sources(name, alignment), strict=True):
            if outcome.censoring is not None:
                found[:, source[source >= 0]] = np.stack(outcome.censoring)[:, source >= 0]
        limits[name] = found
    for name, found in limits.items():
        if not np.array_equal(found, limits[alignment.reference]):
            raise IncomparableError(
                f"Models {alignment.reference!r} and {name!r} are censored at different limits, so "
                "they would not score new data alike. Give every candidate the same censoring."
            )
    return limits[alignment.reference]


def _transformation(name: str, alignment: Alignment) -> Transformation:
    """One that is not known is allowed only where all candidates share it, so that it cancels."""
    return transformation_of(name, alignment) or IDENTITY


def _sources(name: str, alignment: Alignment) -> list[np.ndarray]:
    """For each outcome, the aligned entry of each observed number; -1 if it is not scored."""
    observed, source = alignment.datasets[name], alignment.positions(name)
    parts = zip(observed.outcomes, observed.by_outcome(source), strict=True)
    return [index.ravel()[held_entries(outcome)] for outcome, index in parts]


# For a base known only by its draws: how many, and in how many replicates that give the error.
_TRIAL_DRAWS, _REPLICATES = 2**18, 8


def check_trials(observed: ObservedData, data: Data) -> None:
    """Refuse whole rows, drawn from a base, that their numbers of trials make impossible."""
    for outcome, part in zip(observed.outcomes, data, strict=True):
        if outcome.trials is not None:
            cells = outcome.counts(part).reshape(len(part), outcome.trials.size, -1)
            wrong = (cells < 0).any(axis=-1) | (cells.sum(axis=-1) != outcome.trials.ravel())
            if (wrong & outcome.scored_terms[:: cells.shape[-1]]).any():
                raise IncomparableError(
                    f"The base measure draws counts that do not fit the trials of "
                    f"{outcome.name!r}. If the rows differ in their trials, give a PyMC model with "
                    "the same rows as base."
                )


def counts_and_offsets(observed: ObservedData, data: Data) -> tuple[np.ndarray, np.ndarray]:
    """The count and the constant of each term, (data sets, terms), for other data."""
    pairs = list(zip(observed.outcomes, data, strict=True))
    offsets = np.hstack([np.where(o.scored_terms, o.log_coefficients(x), 0.0) for o, x in pairs])
    if offsets.shape[1] == len(observed.counts):
        return observed.counts_of(data), offsets
    # Effects have been integrated out, which leaves one term for each block.
    blocks = zip(observed.outcomes, observed.by_outcome(observed.entry_blocks), strict=True)
    block = np.concatenate([x.ravel()[outcome.term_keys // 2] for outcome, x in blocks])
    by_block = np.array([np.bincount(block, row) for row in offsets])[:, observed.term_blocks]
    return np.broadcast_to(observed.counts, by_block.shape), by_block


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
    return np.hstack(shares) * np.concatenate([outcome.term_frequencies for outcome in outcomes])
