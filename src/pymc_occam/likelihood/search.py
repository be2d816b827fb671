"""The global search: where to start ascents, and which of their ends to believe."""

import itertools
from dataclasses import dataclass

import numpy as np

from pymc_occam.errors import FitError
from pymc_occam.likelihood.ascent import Settings
from pymc_occam.likelihood.chart import Chart
from pymc_occam.likelihood.curvature import conditional_errors
from pymc_occam.likelihood.maximise import Maxima, maximise
from pymc_occam.likelihood.protocol import Likelihood
from pymc_occam.likelihood.sample import Kind

# Array elements that the extra starts may touch in one pass of the ascent.
_BUDGET = 600_000
_MOST_ROUNDS = 6
_SAME_HEIGHT = 1e-6
_EXPLORING = Settings(passes=150)


@dataclass(frozen=True)
class Summit:
    """The best regular maximum that was found.

    Attributes
    ----------
    unbounded
        The likelihood rises without limit somewhere else.
    lonely
        There are other maxima, and only one start led to this one.
    """

    best: Maxima
    unbounded: bool = False
    lonely: bool = False


def search(likelihood: Likelihood, start: np.ndarray, rng: np.random.Generator) -> Summit:
    """Find the highest regular maximum, with more starts the more maxima there prove to be."""
    space = likelihood.space
    start = _finite_start(likelihood, start, rng)
    found = _first_ascents(likelihood, start)
    lonely = False
    if space.continuous.any() and not (likelihood.unimodal and found.converged.all()):
        count = int(np.clip(_BUDGET // (likelihood.width * (space.size + 5)), 2, 16))
        count = max(count, 8) if likelihood.mixes else count
        for round_ in range(_MOST_ROUNDS):
            record = _heights(likelihood, found).max()
            starts = _other_starts(likelihood, start, found, count, round_, rng)
            found += maximise(likelihood, starts, settings=_EXPLORING)
            heights = _heights(likelihood, found)
            level = heights > heights.max() - _SAME_HEIGHT
            lower = np.isfinite(heights) & ~level & found.converged
            lonely = bool(level.sum() < 2 and lower.any())
            agreed = level.sum() > 1 and not lower.any()
            if agreed or (round_ and level.sum() > 2 and heights.max() < record + _SAME_HEIGHT):
                break
    best, unbounded = _choose(likelihood, found)
    if likelihood.mixes and not unbounded:
        unbounded = _can_collapse(likelihood, best)
    return Summit(best, unbounded, lonely)


def scatter(
    likelihood: Likelihood, around: Maxima, spread: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Points about a maximum, `spread` standard errors of a single observation away.

    That scale follows the data, so it does not depend on the units of any covariate.
    """
    space, free = likelihood.space, likelihood.space.continuous
    chart = Chart(space.lower[free], space.upper[free])
    u = chart.from_box(around.theta[:, free])
    with np.errstate(all="ignore"):
        scale = conditional_errors(np.nan_to_num(around.basis))[0] * np.sqrt(likelihood.sample.n)
    limit = np.where(chart.folded, 0.5, 1e3 * (1 + np.abs(u[0])))
    scale = np.where((scale > 0) & (scale < limit), scale, np.where(chart.folded, 0.5, 1.0))
    points = np.repeat(around.theta, len(spread), axis=0)
    shifts = spread[:, None] * scale * rng.standard_normal((len(spread), len(scale)))
    points[:, free] = chart.to_box(u + shifts)
    return points


def _finite_start(
    likelihood: Likelihood, start: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The start, or if the likelihood is not finite there, the best of some points where it is."""
    if np.isfinite(likelihood.log_likelihood(start[None])[0]) or not start.size:
        return start
    space = likelihood.space
    points = np.vstack([start, likelihood.prior_draws(15, rng)])
    scaled = np.vstack([points * factor for factor in (1, 1e-2, 1e-5, 1e-9, 1e2)])
    scaled = np.where((scaled > space.lower) & (scaled < space.upper), scaled, start)
    scaled[:, ~space.continuous] = np.tile(points, (5, 1))[:, ~space.continuous]
    values = likelihood.log_likelihood(scaled)
    return scaled[np.argmax(values)] if np.isfinite(values).any() else start


def _first_ascents(likelihood: Likelihood, start: np.ndarray) -> Maxima:
    """Climb from the start, once for every value of the enumerated coordinates."""
    space = likelihood.space
    grid = list(itertools.product(*space.choices.values()))
    starts = np.tile(start, (len(grid), 1))
    starts[:, list(space.choices)] = grid
    found = maximise(likelihood, starts)
    for index, values in space.landmarks.items():
        held = space.continuous & (np.arange(space.size) != index)
        starts = np.repeat(found.theta[[np.argmax(found.value)]], len(values), axis=0)
        starts[:, index] = values
        profile = maximise(likelihood, starts, free=held, settings=Settings(1e-6, kinks=False))
        released = maximise(likelihood, profile.theta[np.argsort(-profile.value)[:5]])
        # An ascent that stops at a jump may leave the other coordinates short of their best.
        found += maximise(likelihood, maximise(likelihood, released.theta, free=held).theta)
    return found


def _other_starts(
    likelihood: Likelihood,
    start: np.ndarray,
    found: Maxima,
    count: int,
    round_: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Half about the best maximum so far, half from the priors or between the two."""
    best = found[[int(np.argmax(_heights(likelihood, found)))]]
    near = scatter(likelihood, best, rng.choice([0.3, 1.0, 2.0], count // 2), rng)
    wanted = count - len(near)
    far = likelihood.prior_draws(wanted * (32 if round_ else 2), rng)
    # Redrawing a few coordinates finds, say, a frequency while the amplitude stays right.
    kept = rng.random(far.shape) < rng.choice([0.0, 0.5, 0.8], (len(far), 1))
    kept[np.arange(len(far)), rng.integers(far.shape[1], size=len(far))] = False
    far = np.where(kept, np.where(rng.random((len(far), 1)) < 0.6, best.theta, start), far)
    discrete = ~likelihood.space.continuous
    far[:, discrete] = best.theta[:, discrete]
    values = likelihood.log_likelihood(far)
    # The best would all share one basin, so every other start is taken as it comes.
    ranked = np.argsort(-values)[: (wanted + 1) // 2]
    others = np.setdiff1d(np.flatnonzero(np.isfinite(values)), ranked)[: wanted // 2]
    return np.vstack([near, far[ranked], far[others]])


def _heights(likelihood: Likelihood, found: Maxima) -> np.ndarray:
    """The values, with -inf where an ascent ended in a singularity."""
    return np.where(singular(likelihood, found) | np.isnan(found.value), -np.inf, found.value)


def singular(likelihood: Likelihood, found: Maxima) -> np.ndarray:
    """Mask of the ascents that ended on the way to an infinite likelihood."""
    spiked = found.value == np.inf
    walls = likelihood.walls
    if walls and walls.edges:
        spiked |= ~found.converged & _against_wall(likelihood, found.theta)
    ceiling = _density_ceiling(likelihood)
    if np.isfinite(ceiling).any():
        for part in likelihood.chunks(len(spiked)):
            spiked[part] |= (likelihood.terms(found.theta[part]) > ceiling).any(axis=1)
    return spiked | likelihood.degenerate(found.theta) if likelihood.mixes else spiked


def _against_wall(likelihood: Likelihood, theta: np.ndarray) -> np.ndarray:
    assert likelihood.walls is not None
    margins = np.abs(likelihood.walls.margins(theta))
    return np.where(margins == 0, np.inf, margins).min(axis=1) < 1e-9 * np.abs(theta).max(axis=1)


def _density_ceiling(likelihood: Likelihood) -> np.ndarray:
    """By term, the log-density of a distribution no wider than its data's rounding error."""
    sample = likelihood.sample
    dense = sample.kinds == Kind.DENSITY
    if not dense.any():
        return np.full(len(sample.counts), np.inf)
    size = np.abs(sample.values)
    size = np.fmax(size, np.min(size[size > 0], initial=1.0))
    by_entry = np.where(dense, -np.log(50 * np.finfo(float).eps * size), 0.0)
    by_block = np.bincount(sample.blocks[sample.rows], by_entry)
    entries = sample.term_keys // 2
    return np.where(dense[entries] & (sample.counts > 0), by_block[sample.term_blocks], np.inf)


def _choose(likelihood: Likelihood, found: Maxima) -> tuple[Maxima, bool]:
    """The best regular end, after giving those that were still climbing more time."""
    unbounded = bool(singular(likelihood, found)[found.value > -np.inf].any())
    for _ in range(4):
        heights = _heights(likelihood, found)
        finished = np.where(found.converged, heights, -np.inf).max()
        unfinished = ~found.converged & (heights > finished + _SAME_HEIGHT)
        if not unfinished.any():
            break
        leaders = np.argsort(-np.where(unfinished, heights, -np.inf))[: min(3, unfinished.sum())]
        further = maximise(likelihood, found.theta[leaders])
        unbounded |= bool(singular(likelihood, further).any())
        found = found[np.setdiff1d(np.arange(len(heights)), leaders)] + further
    heights = _heights(likelihood, found)
    if np.isfinite(heights).any():
        return found[[int(np.argmax(heights + _SAME_HEIGHT * found.converged))]], unbounded
    if unbounded:
        raise FitError(explain_unbounded(likelihood, found))
    raise FitError(_explain_impossible(likelihood, found))


def _can_collapse(likelihood: Likelihood, best: Maxima) -> bool:
    """Whether weight on one observation makes the likelihood unbounded, as no one scale can."""
    counts = likelihood.sample.counts
    usable = np.flatnonzero(np.isfinite(_density_ceiling(likelihood)))
    if not usable.size:
        return False
    terms = likelihood.terms(best.theta)[0]
    chosen = usable[[np.argmax(terms[usable]), np.argmin(terms[usable])]]
    weights = np.tile(counts, (2, 1))
    weights[[0, 1], chosen] = 30 * counts.sum()
    starts = np.repeat(best.theta, 2, axis=0)
    pulled = maximise(likelihood, starts, weights=weights, settings=_EXPLORING)
    return bool((likelihood.terms(pulled.theta)[[0, 1], chosen] > terms.max() + 12).any())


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


def _explain_impossible(likelihood: Likelihood, found: Maxima) -> str:
    sample = likelihood.sample
    bad = ~np.isfinite(likelihood.terms(found.theta[:1])[0]) & (sample.counts > 0)
    entry = sample.term_keys[np.argmax(bad)] // 2
    names = np.repeat([o.name for o in sample.outcomes], [o.values.size for o in sample.outcomes])
    example = f", such as {sample.values[entry]:g} in {str(names[entry])!r}" if bad.any() else ""
    return (
        f"The likelihood is zero or undefined at every start that was tried{example}. Check that "
        "the data lie in the distribution's support and within what the priors' bounds allow; if "
        "they do, give a valid point with `initval=` or `initvals=`."
    )
