"""Looks for distant parameter values that give one distribution, which FIA would count twice."""

import numpy as np

from pymc_occam.core.differences import forward_jacobian
from pymc_occam.core.numerics import IN_CACHE, chunks
from pymc_occam.core.student_mixture import StudentMixture, tempered
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.nml.experiment import Experiment
from pymc_occam.nml.quasi_monte_carlo import Integrand
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.newton import Quadratics, newton

# Targets are resampled from so many draws. If only one has a twin, the volume is right to 1%.
_DRAWS, _TARGETS = 1024, 64
# Starts for each target: as many as this many elements an iteration allow, within these.
_WORK, _STARTS = 2e5, (2, 12)
# Relative to the arguments' spread: a gap within the first is none, one past the second is real.
_SAME, _DISTINCT = 1e-9, 1e-5
_MATCHING = AscentSettings(tolerance=1e-22, ridge=1e-14, passes=60)


def refuse_label_switching(
    experiment: Experiment, log_volume: Integrand, initial: StudentMixture, rng: np.random.Generator
) -> None:
    """Match the distributions of typical points from other starts, by least squares.

    A relabelling moves some coordinates and leaves the rest, so each start redraws only some.
    """
    problem, transform = experiment.likelihood, experiment.transform
    z = experiment.possible_draws(initial, _DRAWS, rng)[0]
    shares = tempered(log_volume(z) - initial.log_density(z), _TARGETS)[0]
    points = transform.inside(z[rng.choice(_DRAWS, _TARGETS, p=shares)])
    starts = int(np.clip(_WORK / (_TARGETS * problem.width * experiment.size), *_STARTS))
    targets = np.repeat(points, starts, axis=0)
    order = rng.random(targets.shape).argsort(axis=1)
    redrawn = order <= rng.integers(experiment.size, size=(len(targets), 1))
    others = transform.inside(z[rng.integers(_DRAWS, size=len(targets))])

    wanted = experiment.arguments(points)
    spread = np.median(np.abs(wanted - np.median(wanted, axis=0)), axis=0)
    scale = np.maximum(spread, 1e-2 * spread.max()) + 1e-300

    def measure(theta: np.ndarray, i: np.ndarray) -> Quadratics:
        found = []
        for part in chunks(len(theta), wanted.shape[1] * (experiment.size + 1), 2 * IN_CACHE):
            values, slopes = forward_jacobian(experiment.arguments, theta[part], problem.space)
            gap, slopes = (wanted[i[part] // starts] - values) / scale, slopes / scale
            found.append((-np.vecdot(gap, gap) / 2, np.matvec(slopes, gap), slopes @ slopes.mT))
        value, gradient, curvature = map(np.concatenate, zip(*found, strict=True))
        return value, gradient, curvature

    found = newton(measure, np.where(redrawn, others, targets), problem.space, _MATCHING)
    twins = np.flatnonzero((found.value > -(_SAME**2)) & experiment.is_possible(found.theta))
    if twins.size:
        # Between a point and its twin lie other distributions; along a flat direction, none do.
        between = measure((found.theta + targets)[twins] / 2, twins)[0]
        twins = twins[between < -(_DISTINCT**2)]
    if len(np.unique(targets[twins], axis=0)) > 1:
        moved = np.abs(transform.from_box(found.theta[twins]) - transform.from_box(targets[twins]))
        raise UnsupportedModelError(
            f"Distant values of {problem.space.describe(np.max(moved, axis=0) > 1e-3)} give one "
            "distribution, as when labels can switch, so the integral of the Fisher information "
            "would count it more than once. Order or bound them so that each is given once, or use "
            'penalty="nml".'
        )
