"""Recognises likelihoods that are unbounded or nowhere finite, and explains them."""

from dataclasses import dataclass

import numpy as np

from pymc_occam.core.differences import generic_direction
from pymc_occam.core.differentiable import select_data
from pymc_occam.core.likelihood import Likelihood, Problem
from pymc_occam.core.numerics import EPS
from pymc_occam.core.observed import Data, Kind, ObservedData
from pymc_occam.errors import FitError
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.maximise import Maxima, maximise

# A refitted component this many nats taller than any of the fit's is 160,000 times narrower.
_TALLER = 12.0
# An ascent that stalls with this relative slack is climbing a pole at the edge of the support.
_AT_THE_EDGE = 1e-9
# To test for a collapse, one observation weighs so many times all the rest, for so many ascents.
_PULL, _PULLS = 30, 6
# A distribution that is narrower than so many rounding errors of its datum is a spike.
_NARROWEST = 50 * EPS
# Points at which to look for an infinite density, which a third of them or more would show.
_PROBES = 16
# A relative move that leaves a special value of a parameter, such as a shape of exactly one.
_NUDGE = 1e-6


@dataclass(frozen=True, eq=False)
class SpikeTest:
    """Masks the ascents that ended on the way to an infinite likelihood, and so at no maximum.

    Attributes
    ----------
    ceiling
        By term, the log-density that only a spike exceeds.
    collapses
        A mixture component that has shrunk onto a few observations is a spike too.
    """

    likelihood: Likelihood
    ceiling: np.ndarray | float
    collapses: bool = False

    @classmethod
    def of(cls, likelihood: Likelihood, collapses: bool = False) -> "SpikeTest":
        return cls(likelihood, _density_ceiling(likelihood), collapses)

    @classmethod
    def for_refits(
        cls, likelihood: Likelihood, theta: np.ndarray, collapses: bool, new_data: bool
    ) -> "SpikeTest":
        """A mixture is held against the fit `theta`. Other models are tested only on new data."""
        if likelihood.hints.mixture:
            return cls(likelihood, np.nanmax(likelihood.terms(theta[None])) + _TALLER, collapses)
        ceiling = _density_ceiling(likelihood) if new_data else np.empty(0)
        # A row that was censored may have a density in new data, so one ceiling serves all.
        return cls(likelihood, max(ceiling[np.isfinite(ceiling)], default=np.inf))

    def __call__(self, found: Maxima, data: Data | None = None) -> np.ndarray:
        likelihood, theta, spiked = self.likelihood, found.theta, found.value == np.inf
        if (constraints := likelihood.constraints) and constraints.edges:
            slack = np.abs(constraints.slack(theta, data))
            nearest = np.where(slack == 0, np.inf, slack).min(axis=1)
            size = np.abs(theta).max(axis=1, initial=0)
            spiked |= ~found.converged & (nearest < _AT_THE_EDGE * size)
        if np.isfinite(self.ceiling).any():
            for part in likelihood.chunks(len(theta)):
                terms = likelihood.terms(theta[part], select_data(data, part))
                spiked[part] |= (terms > self.ceiling).any(axis=1)
        if self.collapses:
            spiked |= collapsed(likelihood, theta, data)
        return spiked


def collapsed(problem: Problem, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
    """Mask of the points at which a mixture component has shrunk onto a few observations."""
    find = problem.hints.collapsed
    return find(theta, data) if find else np.zeros(len(theta), dtype=bool)


def can_collapse(likelihood: Likelihood, theta: np.ndarray) -> bool:
    """Whether weight on one observation narrows its density more than a shared scale can."""
    counts = likelihood.observed.counts
    usable = np.flatnonzero(np.isfinite(_density_ceiling(likelihood)))
    if not usable.size:
        return False
    terms = likelihood.terms(theta[None])[0, usable]
    chosen = usable[[np.argmax(terms), np.argmin(terms)]]
    weights = np.tile(counts, (2, 1))
    weights[[0, 1], chosen] = _PULL * counts.sum()
    # That weight would narrow a shared scale by the root of 31, or 1.7 nats a dimension; and
    # the observation's move to the centre of its distribution would gain a few more.
    limit = terms.max() + 3 + 2 * len(likelihood.observed.values) / len(counts)
    points = np.tile(theta, (2, 1))
    for _ in range(_PULLS):
        pulled = maximise(
            likelihood, points, weights=weights, settings=AscentSettings(1e-4, passes=25)
        )
        points = pulled.theta
        if (likelihood.terms(points)[[0, 1], chosen] > limit).any():
            return True
        if pulled.converged.all():
            break
    return False


def explain_unbounded(likelihood: Likelihood, found: Maxima) -> str:
    space = likelihood.space
    theta = found.theta[np.argmax(np.nan_to_num(found.value, nan=-np.inf))]
    shrunk = space.onto_bounds(theta) == space.lower
    cause = f" as {space.describe(shrunk)} shrinks" if shrunk.any() else ""
    return (
        f"The likelihood rises without limit{cause}, and no regular maximum was found: the model "
        "can match some observations exactly. Keep its scale or shape away from the limit with a "
        "bounded prior, share one scale between components, or use fewer parameters."
    )


def explain_impossible(likelihood: Likelihood, found: Maxima) -> str:
    rows = likelihood.by_row()
    bad = ~np.isfinite(rows.terms(found.theta[:1])[0]) & (rows.observed.counts > 0)
    example = f", such as {_observation(rows.observed, bad)}" if bad.any() else ""
    return (
        f"The likelihood is zero or undefined at every start that was tried{example}. Check that "
        "the data lie in the distribution's support and within what the priors' bounds allow; if "
        "they do, give a valid point with `initval=` or `initvals=`."
    )


def refuse_infinite_density(likelihood: Likelihood, theta: np.ndarray) -> None:
    """Refuse an observation whose density is infinite at ordinary values of the parameters.

    PyMC gives some such poles as zero, which leaves the density finite at `theta` alone.
    """
    space, observed = likelihood.space, likelihood.observed
    if likelihood.hints.noise or not np.isin(observed.kinds, [Kind.DENSITY, Kind.UNKNOWN]).any():
        return
    points = space.generic_points(np.full(_PROBES, 0.9), np.random.default_rng(0))
    # Such a pole needs a shape below one, and the start's may be far above.
    shrunk = np.where(space.continuous & (space.lower == 0), points / 100, points)
    points = np.vstack([points, shrunk])
    move = _NUDGE * theta * generic_direction(space.size) * space.continuous
    around = np.clip([theta, theta + move, theta - move], space.lower, space.upper)

    def poles(of: Likelihood) -> np.ndarray:
        found = sum((of.terms(points[i]) == np.inf).sum(axis=0) for i in of.chunks(len(points)))
        at, ahead, behind = np.isfinite(of.terms(around))
        isolated = at & ~ahead & ~behind & ahead.any() & behind.any()
        return ((found > 1) | isolated) & (of.observed.counts > 0)

    if poles(likelihood).any():
        bad = poles(rows := likelihood.by_row())
        others = f", and {bad.sum() - 1:,} more" if bad.sum() > 1 else ""
        raise FitError(
            f"The density can be infinite at {_observation(rows.observed, bad)}{others}, so the "
            "likelihood rises without limit. If the value was rounded, put in the middle of its "
            "rounding interval or censor it. If it is exact, use a hurdle model. Or drop the row "
            "from every candidate."
        )


def _observation(observed: ObservedData, terms: np.ndarray) -> str:
    """The first of the masked terms, for a message."""
    entry = observed.term_keys[np.argmax(terms)] // 2
    starts = np.cumsum([0, *(outcome.values.size for outcome in observed.outcomes)])
    which = int(np.searchsorted(starts, entry, side="right")) - 1
    outcome = observed.outcomes[which]
    row = np.unravel_index(entry - starts[which], outcome.values.shape or (1,))[0]
    return f"{observed.values[entry]:g} in {outcome.name!r} (row {row})"


def _density_ceiling(likelihood: Likelihood) -> np.ndarray:
    """By term, the log-density of a distribution no wider than its data's rounding error."""
    observed = likelihood.observed
    dense = np.isin(observed.kinds, [Kind.DENSITY, Kind.UNKNOWN])
    # Data that are not known may be many to a term, as when a Potential is a total.
    dense &= ~np.isnan(observed.values) | likelihood.hints.mixture
    if not dense.any():
        return np.full(len(observed.counts), np.inf)
    size = np.abs(observed.values)
    size = np.fmax(size, np.min(size[size > 0], initial=1.0))
    by_entry = np.where(dense, -np.log(_NARROWEST * size), 0.0)
    by_block = np.bincount(observed.blocks[observed.rows], np.maximum(by_entry, 0.0))
    entries = observed.term_keys // 2
    return np.where(dense[entries] & (observed.counts > 0), by_block[observed.term_blocks], np.inf)
