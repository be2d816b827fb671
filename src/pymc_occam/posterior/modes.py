"""Finds a posterior's separate modes, and puts a Student distribution on each."""

import itertools
import logging
from collections.abc import Iterator

import numpy as np
from scipy.special import softmax

from pymc_occam.core.numerics import IN_CACHE, chunk_size
from pymc_occam.core.student_mixture import StudentMixture
from pymc_occam.errors import OccamError
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.curvature import scaled_to_fall
from pymc_occam.optimize.maximise import maximise
from pymc_occam.optimize.optimum import find_optimum
from pymc_occam.posterior.density import PosteriorDensity
from pymc_occam.pymc_model.parameters import check_choices

_log = logging.getLogger(__name__)

# A mode only centres a proposal, for which a twentieth of a standard deviation is ample.
_CLIMB = AscentSettings(tolerance=1e-3, passes=80)
# A mode whose mass is below the greatest by so many nats changes no result.
_NEGLIGIBLE = 8.0
# Ends within so many standard deviations are one mode.
_SAME_MODE = 2.0
# The most labels whose orders are all tried, and the most modes that a proposal can hold.
_MOST_LABELS, _MOST_MODES = 5, 150
# The starts of a round: for a concave likelihood, and the least and the most for any other.
_FEW_STARTS, _LEAST_STARTS, _MOST_STARTS = 2, 6, 24
# If so many rounds each find a new mode, there are too many for importance sampling.
_MOST_ROUNDS = 6
# The degrees of freedom of the first proposal, above those that its dimension adds.
_FREEDOM = 5.0


def find_modes(density: PosteriorDensity, rng: np.random.Generator) -> tuple[StudentMixture, bool]:
    """Laplace's approximation at each mode that matters, and whether those are all.

    Starts are added in rounds until one finds no new mode. The best are also tried under every
    relabelling and with some signs turned, which is how most models repeat a mode.
    """
    modes, concave = _Modes(density), density.concave
    mixed = density.likelihood is not None and density.likelihood.hints.mixture
    room = chunk_size(density.cost * density.space.size, 8 * IN_CACHE)
    count = _FEW_STARTS if concave else int(np.clip(room, _LEAST_STARTS, _MOST_STARTS))
    modes.climb(np.vstack([*_suggested(density, rng), _screened(density, count, rng)]))
    for _ in range(_MOST_ROUNDS):
        known = len(modes.masses)
        if not known or (concave and known == 1):
            break
        relabelled = list(_relabelled(density, modes.heaviest())) if known > 1 or mixed else []
        best = modes.centres[np.argmax(modes.masses)]
        others = np.vstack([density.starts(count // 2, rng), np.tile(-best, (count // 2, 1))])
        moved = np.where(rng.random(others.shape) < 0.5, others, best)
        added = modes.climb(np.vstack([*relabelled, moved, _screened(density, count, rng)]))
        if not added or len(modes.masses) > _MOST_MODES:
            break
    else:
        return modes.mixture(), False
    return modes.mixture(), 0 < len(modes.masses) <= _MOST_MODES


class _Modes:
    """The distinct modes so far, with the log of each one's approximate mass."""

    def __init__(self, density: PosteriorDensity) -> None:
        size = density.space.size
        self.density, self.masses, self._top = density, np.zeros(0), -np.inf
        self.centres, self.roots = np.zeros((0, size)), np.zeros((0, size, size))

    def climb(self, starts: np.ndarray) -> bool:
        """Whether any of the ascents found a new mode that matters."""
        ends = maximise(self.density, starts, self.density.weights, settings=_CLIMB)
        ends = ends[np.argsort(-ends.value - _NEGLIGIBLE * ends.converged)]
        ends, before = ends[np.isfinite(ends.value)], len(self.masses)
        for i, centre in enumerate(ends.theta):
            gaps = np.linalg.solve(self.roots, (centre - self.centres)[..., None])
            if (np.sum(gaps**2, axis=(1, 2)) < _SAME_MODE**2).any():
                continue
            # An unfinished ascent is at a wall or a corner if it leads, and otherwise on its way.
            if not (ends.converged[i] or ends.value[i] > self._top + 1):
                continue
            usable = np.isfinite(np.linalg.slogdet(ends.basis[i])[1])
            basis = ends.basis[[i]] if usable else np.eye(len(centre))[None]
            [root] = scaled_to_fall(lambda u: self.density(u[0])[None], centre[None], basis)
            self._top = max(ends.value[i], self._top)
            self.masses = np.append(self.masses, ends.value[i] + np.linalg.slogdet(root)[1])
            self.centres = np.vstack([self.centres, centre])
            self.roots = np.concatenate([self.roots, root[None]])
        kept = self.masses > self.masses.max(initial=-np.inf) - _NEGLIGIBLE
        self.masses, self.centres = self.masses[kept], self.centres[kept]
        self.roots = self.roots[kept]
        return bool(kept[before:].any())

    def heaviest(self) -> np.ndarray:
        """The two heaviest that differ in mass, and so are no relabellings of one another."""
        return self.centres[np.unique(-self.masses.round(1), return_index=True)[1][:2]]

    def mixture(self) -> StudentMixture:
        count, size = self.centres.shape
        shares = softmax(self.masses) if count else self.masses
        return StudentMixture(shares, self.centres, self.roots, np.full(count, _FREEDOM + size))


def _suggested(density: PosteriorDensity, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The start, and the points to which the likelihood's structure leads."""
    yield density.space.start[None]
    if (likelihood := density.likelihood) is None:
        return
    space = likelihood.space
    if suggest := likelihood.hints.structural_starts:
        yield density.from_box(suggest(_LEAST_STARTS, rng))
    if space.choices or space.breakpoints or space.locations:
        try:
            check_choices(space)
            yield density.from_box(find_optimum(likelihood).theta[None])
        except OccamError as error:
            _log.debug("The likelihood has no maximum to start from: %s", error)


def _screened(density: PosteriorDensity, count: int, rng: np.random.Generator) -> np.ndarray:
    """The better half of some draws from the prior, since a vague one gives many absurd ones."""
    points = density.starts(2 * count, rng)
    return points[np.argsort(-density(points))[:count]]


def _relabelled(density: PosteriorDensity, centres: np.ndarray) -> Iterator[np.ndarray]:
    """The points with all the short axes of one length put in every order."""
    values = density.prior.values(density.to_box(centres))
    for length in {n for x in values.values() for n in x.shape[1:] if 1 < n <= _MOST_LABELS}:
        orders = list(itertools.permutations(range(length)))[1:]

        def permuted(x: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
            for axis in (a for a in range(1, x.ndim) if x.shape[a] == len(order)):
                x = x.take(order, axis)
            return x

        moved = {
            name: np.concatenate([permuted(x, o) for o in orders]) for name, x in values.items()
        }
        points = density.from_box(density.prior.locate(moved))
        yield points[np.isfinite(points).all(axis=1)]
