"""Sequential Monte Carlo along a geometric path between two densities.

Independent populations give the error. Particles move by Hamiltonian Monte Carlo, with the
covariance of their gradients as the mass matrix, which describes each mode however far apart the
modes lie; and by differences of two other particles, which need no gradient and jump between modes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pymc_occam.core.student_mixture import StudentMixture, log_sum_exp, systematic_sample
from pymc_occam.posterior.density import Draws, Estimate, PosteriorDensity
from pymc_occam.posterior.psis import batch_error

# From points to their log-density and its gradient.
type Slope = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

# Few, since each must be large enough to hold every mode.
POPULATIONS = 8
# Each stage keeps this effective share of the particles, so the most stages narrow by over e^100.
_KEPT, _MOST_STAGES = 0.6, 300
# A stage ends when the log-ratio's correlation with its value before is below this.
_MIXED, _MOST_SWEEPS = 0.3, 6
# A Hamiltonian move's steps, and the usual rate of acceptance to which their length is tuned.
_LEAPFROGS, _ACCEPTANCE = 6, 0.7
# Populations whose log integrals spread by more than this have not seen the same density.
_MOST_SPREAD = 1.5


class _State(NamedTuple):
    """By particle: its place, and the log-densities and gradients at the path's two ends."""

    u: np.ndarray
    heights: np.ndarray
    gradients: np.ndarray

    def at(self, power: float) -> tuple[np.ndarray, np.ndarray]:
        if power == 1:
            return self.heights[:, 1], self.gradients[:, 1]
        shares = np.array([1 - power, power])
        return self.heights @ shares, shares @ self.gradients

    def take(self, chosen: np.ndarray) -> "_State":
        return _State(*(x[chosen] for x in self))


class Annealer:
    """Moves `POPULATIONS` equal groups of draws from the density `start` to the density `end`."""

    def __init__(
        self, start: Slope, end: Slope, u: np.ndarray, smooth: bool, rng: np.random.Generator
    ) -> None:
        self.ends, self.smooth, self.rng = (start, end), smooth, rng
        self.state, self.power = self._evaluate(u), 0.0
        self.log_masses, self._step = np.zeros(POPULATIONS), 0.5 * u.shape[1] ** -0.25
        self._size = len(u) // POPULATIONS
        self._firsts = np.arange(len(u)) // self._size * self._size

    def run(self) -> bool:
        """Whether the end was reached. `log_masses` then has each population's log-ratio."""
        for _ in range(_MOST_STAGES):
            ratios = np.fmax(self._ratios, -np.inf).reshape(POPULATIONS, -1)
            if not np.isfinite(ratios.max(axis=1)).all():
                return False
            rise = self._next_rise(ratios)
            self.power = 1.0 if rise == 1 - self.power else self.power + rise
            self.log_masses += log_sum_exp(rise * ratios, axis=1) - np.log(self._size)
            picks = [systematic_sample(softmax(rise * x), self._size, self.rng) for x in ratios]
            self.state = self.state.take(np.concatenate(picks) + self._firsts)
            self.mix()
            if self.power == 1:
                return True
        return False

    def mix(self) -> None:
        before = np.argsort(np.argsort(self._ratios))
        for _ in range(_MOST_SWEEPS):
            if self.smooth:
                self._hamiltonian()
            for _ in range(1 if self.smooth else _LEAPFROGS):
                self._differential()
            if np.corrcoef(before, np.argsort(np.argsort(self._ratios)))[0, 1] < _MIXED:
                return

    def estimate(self) -> Estimate:
        """The log of the ratio of the two densities' integrals."""
        value = log_sum_exp(self.log_masses, 0) - np.log(POPULATIONS)
        return Estimate(float(value), batch_error(self.log_masses / POPULATIONS))

    @property
    def _ratios(self) -> np.ndarray:
        return self.state.heights[:, 1] - self.state.heights[:, 0]

    def _next_rise(self, ratios: np.ndarray) -> float:
        rise, possible = 1 - self.power, np.isfinite(ratios).sum(axis=1)
        while np.mean(1 / np.sum(softmax(rise * ratios, axis=1) ** 2, axis=1) / possible) < _KEPT:
            rise *= 0.7
        return rise

    def _evaluate(self, u: np.ndarray) -> _State:
        heights, gradients = zip(*(slope(u) for slope in self.ends), strict=True)
        finite = np.nan_to_num(np.stack(gradients, axis=1), posinf=0, neginf=0)
        return _State(u, np.stack(heights, axis=1), finite)

    def _accept(self, trial: _State, change: np.ndarray | float = 0.0) -> float:
        gain = trial.at(self.power)[0] - self.state.at(self.power)[0] + change
        accepted = (gain > -self.rng.exponential(size=len(gain))) & (gain < np.inf)
        for old, new in zip(self.state, trial, strict=True):
            old[accepted] = new[accepted]
        return float(accepted.mean())

    def _hamiltonian(self) -> None:
        trial, (count, size) = self.state, self.state.u.shape
        root = self._inverse_mass_root()
        # Steps of many lengths serve both a funnel's neck and its mouth.
        step = self._step * np.exp(self.rng.uniform(-1, 0.5, (count, 1)))
        first = self.rng.standard_normal((count, size))
        momentum = first + step / 2 * (trial.at(self.power)[1] @ root)
        for left in reversed(range(_LEAPFROGS)):
            trial = self._evaluate(trial.u + step * (momentum @ root.T))
            momentum = momentum + step / (1 if left else 2) * (trial.at(self.power)[1] @ root)
        rate = self._accept(trial, np.sum(first**2 - momentum**2, axis=1) / 2)
        self._step *= np.exp(1.5 * (rate - _ACCEPTANCE))

    def _inverse_mass_root(self) -> np.ndarray:
        gradients, (count, size) = self.state.at(self.power)[1], self.state.u.shape
        # Where the density is flat between walls, only the particles' spread gives a scale.
        floor = 1 / (self.state.u.var(axis=0) + 1e-300)
        scale = np.sqrt(np.maximum(np.quantile(gradients**2, 0.68, axis=0), floor))
        white = gradients / scale
        white /= np.maximum(1, np.linalg.norm(white, axis=1, keepdims=True) / (2 * np.sqrt(size)))
        mass = white.T @ white / count
        mass += np.diag(np.maximum(floor / scale**2 - mass.diagonal(), 1e-4 + (size / count) ** 2))
        return np.linalg.inv(np.linalg.cholesky(mass)).T / scale[:, None]

    def _differential(self) -> None:
        u, (count, size) = self.state.u, self.state.u.shape
        one, other = self._firsts + self.rng.integers(self._size, size=(2, count))
        moved = self.rng.random((count, size)) < self.rng.choice([1 / size, 0.5, 1.0], (count, 1))
        moved[np.arange(count), self.rng.integers(size, size=count)] = True
        length = self.rng.choice([0.1, 0.5, 1.7], (count, 1)) / np.sqrt(moved.sum(axis=1))[:, None]
        self._accept(self._evaluate(u + moved * np.minimum(length, 1) * (u[one] - u[other])))


def slope_of(density: PosteriorDensity) -> Slope:
    """With a gradient of zero if there is none, since differences cost more than they gain."""
    if density.terms.has_gradient:
        return density.slope
    return lambda u: (density(u), np.zeros(u.shape))


def temper(density: PosteriorDensity, count: int, rng: np.random.Generator) -> Draws:
    """About `count` draws, annealed from a Student distribution as wide as the prior."""
    lower, centre, upper = np.quantile(density.starts(1000, rng), [0.16, 0.5, 0.84], axis=0)
    wide = StudentMixture.single(centre, np.diag(np.maximum(upper - lower, 1e-8) / 2), 6.0)
    size = max(count // 2 // POPULATIONS, 2)
    start, smooth = wide.draw(POPULATIONS * size, rng), density.terms.has_gradient
    annealer = Annealer(wide.slope, slope_of(density), start, smooth, rng)
    arrived, kept = annealer.run(), []
    for _ in range(2):
        annealer.mix()
        kept.append((annealer.state.u.copy(), annealer.state.heights[:, 1].copy()))
    u, heights = map(np.concatenate, zip(*kept, strict=True))
    batches, spread = np.tile(np.arange(POPULATIONS).repeat(size), 2), annealer.log_masses.std()
    fault = "" if arrived else "tempering did not reach the posterior"
    if arrived and not spread < _MOST_SPREAD:
        fault = f"independent runs of tempering differ by {spread:.1f} nats"
    return Draws(u, np.full(len(u), 1 / len(u)), heights, batches, annealer.estimate(), fault)
