"""The greatest likelihood of each of many data sets. A missed maximum biases NML downward."""

import numpy as np

from pymc_occam.errors import FitError
from pymc_occam.likelihood.local.ascent import Settings
from pymc_occam.nml.experiment import DataSets, Experiment
from pymc_occam.nml.proposal import Mixture

_MOST_RESUMPTIONS = 8


def possible_draws(
    experiment: Experiment, proposal: Mixture, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Points in z from which data can be drawn, and how many tries each took."""
    kept, places, found, tried, step = [], [], 0, 0, 2 * count
    while found < count:
        if tried > 20_000 * (1 + found):
            raise FitError(
                f"Almost no value of {experiment.names} is both valid and allowed. Build the "
                "constraints into the priors, with bounds or an ordered transform."
            )
        z = proposal.draw(step, rng)
        possible = np.flatnonzero(experiment.is_possible(experiment.warp.to_box(z)))
        kept.append(z[possible])
        places.append(tried + possible + 1)
        found, tried = found + len(possible), tried + step
        step = min(2 * step, max(step, 1 << 14))
    return np.vstack(kept)[:count], np.diff(np.concatenate(places)[:count], prepend=0)


def best_of(experiment: Experiment, z: np.ndarray, sets: DataSets) -> np.ndarray:
    """For each data set, the best of some possible points."""
    theta = experiment.warp.to_box(z)
    return z[np.argmax(experiment.shared_scores(theta, sets) + experiment.log_luck(theta), axis=1)]


def further_start(
    experiment: Experiment, proposal: Mixture, sets: DataSets, turn: int, rng: np.random.Generator
) -> np.ndarray:
    """Starts that alternate between promising points and arbitrary ones."""
    pool = possible_draws(experiment, proposal, 48, rng)[0]
    if turn % 2:
        return pool[rng.integers(len(pool), size=len(sets))]
    theta = experiment.warp.to_box(pool)
    merit = experiment.shared_scores(theta, sets) + experiment.log_luck(theta)
    return pool[np.argmax(np.where(rng.random(merit.shape) < 0.3, merit, -np.inf), axis=1)]


def climb_from(
    experiment: Experiment, z: np.ndarray, sets: DataSets, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """The value reached from each start, and the last gain of any ascent that never settled."""
    concave = experiment.unimodal and not experiment.warp.bounded.any()
    settings = Settings(tolerance=tolerance, passes=80, verify=not concave)
    found = experiment.climb(experiment.warp.inside(z), sets, settings)
    theta, values = found.theta, np.nan_to_num(found.value, nan=-np.inf, neginf=-np.inf)
    gains = np.zeros(len(sets))
    going = np.flatnonzero(~found.converged & np.isfinite(values))
    for _ in range(_MOST_RESUMPTIONS):
        if not going.size:
            break
        again = experiment.climb(theta[going], sets[going], settings)
        gain = np.fmax(again.value - values[going], 0.0)
        theta[going], values[going] = again.theta, values[going] + gain
        gains[going] = np.where(again.converged, 0.0, gain)
        going = going[gains[going] > max(10 * tolerance, 1e-7)]
    return values, gains
