"""What the marginal likelihood needs of the prior: its total, and how vague it is."""

import numpy as np

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.posterior.density import Draws, Estimate, PosteriorDensity
from pymc_occam.posterior.importance import adaptive_sample
from pymc_occam.posterior.modes import find_modes
from pymc_occam.posterior.tempering import temper
from pymc_occam.pymc_model.latent.find import is_improper
from pymc_occam.pymc_model.prior import Prior, is_normalised

# For a prior's total, whose draws are cheap: the least and the most.
_DRAWS, _MOST_DRAWS = 20_000, 1_000_000
# A proper density falls by so many nats: over this many factors of e along a ray, or as many
# doublings along a line, after the Jacobian.
_LEAST_FALL, _FAR = 5.0, 60.0
# A prior is vague if it is so many times wider than what one observation says of the parameter.
_VAGUE = 5.0


def check_proper(prior: Prior) -> None:
    """Refuse a prior that has no finite total, by the name of a variable in which it has none."""
    if (flat := improper_coordinates(prior)).any():
        raise _improper(prior.space.describe(flat))


def improper_coordinates(prior: Prior) -> np.ndarray:
    """Mask of those along which the prior has no finite total."""
    if (part := prior.unnormalised) is None or not part.space.size:
        return np.zeros(prior.space.size, dtype=bool)
    density, space = PosteriorDensity(part), part.space
    points = np.vstack([density.space.start, density.starts(64, np.random.default_rng(0))])
    centre = points[np.argmax(density(points))]
    line = np.isinf(space.lower) & np.isinf(space.upper)
    steps, widening = np.diag(np.where(line, 2**_FAR, _FAR)), line * _FAR * np.log(2)
    ends = density(np.vstack([centre + steps, centre - steps])).reshape(2, -1)
    # So far out, a density that is NaN or +inf has only lost its digits.
    heights = np.where(ends < np.inf, ends, -np.inf).max(axis=0) + widening
    doubtful = np.zeros(space.size, dtype=bool)
    for parameter in part.layout.parameters:
        doubtful[parameter.span] = is_improper(parameter.variable) or not is_normalised(
            parameter.variable
        )
    flat = doubtful & (heights > density(centre[None])[0] - _LEAST_FALL)
    return np.isin(prior.positions, part.positions[flat])


def log_prior_mass(prior: Prior, mcse: float, rng: np.random.Generator) -> Estimate:
    """The log of the total that an ordering, a constraint or a missing constant leaves."""
    if (part := prior.unnormalised) is None:
        return Estimate(0.0, 0.0)
    density = PosteriorDensity(part)
    if not part.space.size:
        return Estimate(float(density(np.zeros((1, 0)))[0]), 0.0)
    mixture, complete = find_modes(density, rng)
    count = int(np.clip(mcse**-2, _DRAWS, _MOST_DRAWS))
    if not (complete and (draws := adaptive_sample(density, mixture, rng, count))):
        draws = temper(density, _DRAWS, rng)
    if draws.fault or draws.log_mass is None:
        raise _improper(part.space.describe(np.ones(part.space.size)), "seems")
    return draws.log_mass


def _improper(names: str, verb: str = "is") -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The prior of {names} {verb} improper, so the evidence has an arbitrary constant. Give it "
        'a proper prior, or use penalty="loo".'
    )


def vagueness(
    density: PosteriorDensity, draws: Draws, n: int, rng: np.random.Generator
) -> dict[str, float]:
    """By coordinate, the log of a vague prior's width over that of one on the estimate's scale."""
    space, theta = density.prior.space, density.to_box(draws.u)
    mean = draws.weights @ theta
    error = np.sqrt(draws.weights @ (theta - mean) ** 2)
    lower, centre, upper = np.quantile(density.prior.draws(1000, rng), [0.16, 0.5, 0.84], axis=0)
    width = (upper - lower) / 2
    distance = np.minimum(abs(mean - centre), abs(mean - np.clip(0, space.lower, space.upper)))
    needed = np.maximum(distance, 2 * error)
    vague = (width > _VAGUE * error * np.sqrt(n)) & (width > _VAGUE * needed) & (error > 0)
    costs = np.where(vague, np.log(width / needed) - 0.5, 0.0)
    # The coordinates of a simplex or the like share one label.
    labels = [x + "'" * space.labels[:i].count(x) for i, x in enumerate(space.labels)]
    return dict(zip(labels, costs.tolist(), strict=True))
