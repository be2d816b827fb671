"""Whether the data make a posterior proper where its prior is not."""

import numpy as np

from pymc_occam.optimize.bfgs import NO_RIDGE, AscentSettings
from pymc_occam.optimize.curvature import error_inflation
from pymc_occam.optimize.maximise import maximise
from pymc_occam.posterior.affine import regression_size
from pymc_occam.posterior.density import REACH, Draws, PosteriorDensity

# A proper density falls by so many nats over so many standard deviations along a line; and over so
# many factors of e in a scale, even when the lines widen with that scale.
_LEAST_FALL, _FAR_ALONG, _FAR_OUT = 5.0, 1e3, 20.0
_CLIMB = AscentSettings(tolerance=1e-8, passes=60, verify=False)
# So many coordinates are followed, if others inflate their standard errors by the second number.
_MOST_FOLLOWED, _COLLINEAR = 2, 1.5
# The stops along a ridge; and the most by which another coordinate is expected to move between two.
_STOPS, _MOST_RATIO = 12, 100.0
_ALONG = AscentSettings(tolerance=1e-4, passes=60, ridge=NO_RIDGE)


@np.errstate(all="ignore")
def is_improper(
    density: PosteriorDensity, flat: np.ndarray, draws: Draws, rng: np.random.Generator
) -> bool:
    """Whether the density fails to fall along some ray in the `flat` coordinates of its prior.

    The draws are from it or from one like it. The rays are the axes, the way to the mode,
    as under separation, and the direction in which the gradient varies least.
    """
    u = draws.equally_weighted(regression_size(int(flat.sum())), rng)
    box, centre, spread = density.prior.space, np.median(u, axis=0), u.std(axis=0)
    line = flat & np.isinf(box.lower) & np.isinf(box.upper)
    # Draws of a scale that nothing holds back pile up at the end of its coordinate.
    if (np.abs(centre - density.space.start) > REACH - _FAR_OUT)[flat & ~line].any():
        return True
    top = maximise(density, centre[None], density.weights, settings=_CLIMB).theta[0]
    scales = _FAR_OUT * np.eye(len(flat))[flat & ~line]
    widened = centre + scales + 0.1 * np.exp(_FAR_OUT) * spread * line
    points = np.vstack([centre + scales, centre - scales])
    heights = [density(np.vstack([centre, points]))]
    # However low it is there, a density that is rising again has no finite total.
    if (heights[0][1:] > density(centre + 0.9 * (points - centre))).any():
        return True
    if line.any():
        slopes = np.nan_to_num(density.slope(u + (top - centre) * line)[1] * spread)[:, line]
        rays = np.zeros((line.sum() + 3, len(flat)))
        least = np.linalg.svd(slopes, full_matrices=False)[2][-1]
        ways = np.stack([top - centre, top])[:, line] / spread[line]
        rays[:, line] = np.vstack([np.eye(line.sum()), least, ways])
        rays = rays[rays.any(axis=1)]
        rays *= _FAR_ALONG * spread / np.linalg.norm(rays, axis=1, keepdims=True)
        heights.append(density(np.where(line, top, centre) + np.vstack([rays, -rays])))
        if len(widened):
            heights.append(density(widened) + _FAR_OUT * line.sum())
    here, *far = np.concatenate(heights)
    return any(here - _LEAST_FALL < x < np.inf for x in far)


@np.errstate(all="ignore")
def has_endless_ridge(density: PosteriorDensity, flat: np.ndarray, draws: Draws) -> bool:
    """Whether the mass fails to thin out along a curved ridge, as a product of coefficients has.

    A flat coordinate is moved out by factors of e, and the mass at each stop is Laplace's integral
    over the others. Those that are tried are the most collinear.
    """
    box, size = density.prior.space, len(flat)
    line = np.isinf(box.lower) & np.isinf(box.upper)
    top = maximise(density, draws.u[[np.argmax(draws.heights)]], density.weights, settings=_CLIMB)
    inflation = np.where(flat, np.nan_to_num(error_inflation(top.basis[0]), nan=np.inf), 0.0)
    suspects = np.argsort(-inflation)[:_MOST_FOLLOWED]
    for i in suspects[inflation[suspects] > _COLLINEAR]:
        free, path, masses = np.arange(size) != i, [top.theta[0]], []
        for _ in range(_STOPS):
            # Along such a ridge, a coordinate on a line is a power of the one that is moved.
            last, before = path[-1], path[-2:][0]
            ratio = np.clip(np.nan_to_num(last / before, nan=1.0), 1 / _MOST_RATIO, _MOST_RATIO)
            start = np.where(line, last * ratio, 2 * last - before)
            start[i] = last[i] * np.e if line[i] else last[i] + 1
            end = maximise(density, start[None], density.weights, free=free, settings=_ALONG)
            stretch = np.log(np.abs(start[i])) if line[i] else 0.0
            masses.append(end.value[0] + np.linalg.slogdet(end.basis[0])[1] + stretch)
            path.append(end.theta[0])
            if not masses[-1] > max(masses) - _LEAST_FALL:
                break
        else:
            return True
    return False
