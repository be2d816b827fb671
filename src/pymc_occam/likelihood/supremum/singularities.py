"""Recognises likelihoods that are unbounded or nowhere finite, and explains them."""

import numpy as np

from pymc_occam.likelihood.local.ascent import Settings
from pymc_occam.likelihood.local.maximise import Maxima, maximise
from pymc_occam.likelihood.protocol import Likelihood
from pymc_occam.likelihood.sample import Kind


def singular(likelihood: Likelihood, found: Maxima) -> np.ndarray:
    """Mask of the ascents that ended on the way to an infinite likelihood."""
    spiked = found.value == np.inf
    walls = likelihood.walls
    if walls and walls.edges:
        margins = np.abs(walls.margins(found.theta))
        nearest = np.where(margins == 0, np.inf, margins).min(axis=1)
        spiked |= ~found.converged & (nearest < 1e-9 * np.abs(found.theta).max(axis=1, initial=0))
    ceiling = _density_ceiling(likelihood)
    if np.isfinite(ceiling).any():
        for part in likelihood.chunks(len(spiked)):
            spiked[part] |= (likelihood.terms(found.theta[part]) > ceiling).any(axis=1)
    return spiked


def can_collapse(likelihood: Likelihood, theta: np.ndarray) -> bool:
    """Whether weight on one observation makes the likelihood unbounded, as no one scale can."""
    counts = likelihood.sample.counts
    usable = np.flatnonzero(np.isfinite(_density_ceiling(likelihood)))
    if not usable.size:
        return False
    terms = likelihood.terms(theta[None])[0, usable]
    chosen = usable[[np.argmax(terms), np.argmin(terms)]]
    weights = np.tile(counts, (2, 1))
    weights[[0, 1], chosen] = 30 * counts.sum()
    # That weight would narrow a shared scale by the root of 31, or 1.7 nats a dimension.
    limit = terms.max() + 3 + 2 * len(likelihood.sample.values) / len(counts)
    points = np.tile(theta, (2, 1))
    for _ in range(6):
        pulled = maximise(likelihood, points, weights=weights, settings=Settings(1e-4, passes=25))
        points = pulled.theta
        if (likelihood.terms(points)[[0, 1], chosen] > limit).any():
            return True
        if pulled.converged.all():
            break
    return False


def explain_unbounded(likelihood: Likelihood, found: Maxima) -> str:
    space = likelihood.space
    theta = found.theta[np.argmax(np.nan_to_num(found.value, nan=-np.inf))]
    collapsed = theta - space.lower < 1e-6 * (space.start - space.lower)
    cause = f" as {space.describe(collapsed)} shrinks" if collapsed.any() else ""
    return (
        f"The likelihood rises without limit{cause}, and no regular maximum was found: the model "
        "can match some observations exactly. Keep its scale or shape away from the limit with a "
        "bounded prior, share one scale between components, or use fewer parameters."
    )


def explain_impossible(likelihood: Likelihood, found: Maxima) -> str:
    sample = likelihood.sample
    bad = ~np.isfinite(likelihood.terms(found.theta[:1])[0]) & (sample.counts > 0)
    entry = sample.term_keys[np.argmax(bad)] // 2
    ends = np.cumsum([outcome.values.size for outcome in sample.outcomes])
    name = sample.outcomes[np.searchsorted(ends, entry, side="right")].name
    example = f", such as {sample.values[entry]:g} in {name!r}" if bad.any() else ""
    return (
        f"The likelihood is zero or undefined at every start that was tried{example}. Check that "
        "the data lie in the distribution's support and within what the priors' bounds allow; if "
        "they do, give a valid point with `initval=` or `initvals=`."
    )


def _density_ceiling(likelihood: Likelihood) -> np.ndarray:
    """By term, the log-density of a distribution no wider than its data's rounding error."""
    sample = likelihood.sample
    dense = np.isin(sample.kinds, [Kind.DENSITY, Kind.UNKNOWN])
    if not dense.any():
        return np.full(len(sample.counts), np.inf)
    size = np.abs(sample.values)
    size = np.fmax(size, np.min(size[size > 0], initial=1.0))
    by_entry = np.where(dense, -np.log(50 * np.finfo(float).eps * size), 0.0)
    by_block = np.bincount(sample.blocks[sample.rows], np.maximum(by_entry, 0.0))
    entries = sample.term_keys // 2
    return np.where(dense[entries] & (sample.counts > 0), by_block[sample.term_blocks], np.inf)
