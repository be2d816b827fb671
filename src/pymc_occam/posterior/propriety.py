"""Whether the data make a posterior proper where its prior is not."""

import numpy as np

from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.maximise import maximise
from pymc_occam.posterior.affine import regression_size
from pymc_occam.posterior.density import REACH, Draws, PosteriorDensity

# A proper density falls by so many nats over so many standard deviations along a line; and over so
# many factors of e in a scale, even when the lines widen with that scale.
_LEAST_FALL, _FAR_ALONG, _FAR_OUT = 5.0, 1e3, 20.0
_CLIMB = AscentSettings(tolerance=1e-8, passes=60, verify=False)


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
