"""Normal approximations to the effects given the data, and Newton's method for the mode."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from pymc_occam.marginal.cholesky import Factor
from pymc_occam.marginal.model import Integrand

# The stencil's step, in standard deviations of one site by itself.
_STEP = 5e-3
# A quadratic has the same differences over any step, and this one leaves no rounding error.
_LONG_STEP = 1e12
# Newton's method converges quadratically: after a step of this many standard deviations, it stops.
_LAST_STEP = 1e-2
_MOST_STEPS = 80


class Expansion(NamedTuple):
    """A quadratic in place of each log-site, about the predictors of the effects `x`.

    The arrays are (batch, 1, effects), (batch, 1, predictors, sites) and, for minus the second
    derivatives, (batch, predictors, predictors, sites).
    """

    x: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray


class Gaussian:
    """The prior times the quadratic sites. Its own `expansion` is about its mean.

    Attributes
    ----------
    move
        From the given expansion's effects to the mean.
    decrement
        By component, the squared length of that move in standard deviations.
    """

    def __init__(self, integrand: Integrand, given: Expansion) -> None:
        self.integrand, design = integrand, integrand.design
        self.precision = integrand.precision + design.gram(given.curvature)
        self.factor = Factor(integrand.model.pattern, self.precision)
        pull = integrand.weights[:, 0] * integrand.contrasts(given.x)
        gradient = design.transposed_times(given.slope) - integrand.squares.transposed_times(pull)
        self.move = self.factor.solve(gradient)
        self.mean, self._given, self._gradient = given.x + self.move, given, gradient

    @cached_property
    def decrement(self) -> np.ndarray:
        return self.integrand.by_component(self.move * self._gradient)[:, 0]

    @cached_property
    def expansion(self) -> Expansion:
        _, slope, curvature = self._given
        shift = self.integrand.design.times(self.move)
        return Expansion(self.mean, slope - np.sum(curvature * shift, axis=2)[:, None], curvature)

    @cached_property
    def centre(self) -> np.ndarray:
        """The predictors' means."""
        return self.integrand.design.times(self.mean)

    @property
    def z(self) -> np.ndarray:
        """The standardised effects at the mean, (batch, effects)."""
        return self.integrand.contrasts(self.mean)[:, 0, : self.mean.shape[2]]

    @property
    def site_gradient(self) -> np.ndarray:
        """The log-sites' gradient in the parameters, with the effects held at the mean."""
        integrand, model = self.integrand, self.integrand.model
        gradient = integrand.pullback(self.centre, np.ones(self.centre[:, :, 0].shape))[0][:, 0]
        if not model.design.moves:
            return gradient
        slopes = np.asarray(integrand.design.gradient(self.expansion.slope, self.mean))
        return gradient + model.coefficients.pullback(integrand.theta, slopes, integrand.data)[1]

    def log_integral(self, log_sites: np.ndarray) -> np.ndarray:
        """By component, if the quadratics have these values at the mean. At the mode, Laplace's."""
        integrand = self.integrand
        volume = integrand.log_constant - integrand.by_component(self.factor.log_pivots) / 2
        values = integrand.heights(self.mean, log_sites)[:, 0] + volume
        return np.where(self.factor.definite[:, None], values, np.nan)


def find_mode(
    integrand: Integrand, start: np.ndarray | None = None, last_step: float = _LAST_STEP
) -> Gaussian:
    """Laplace's approximation, by Newton's method from `start`, or else from zero."""
    x = np.zeros((len(integrand.theta), 1, integrand.model.size))
    if not integrand.model.quadratic:
        found = None if start is None else climb(integrand, x + start, last_step)
        return found if found and not np.isnan(found.mean).any() else climb(integrand, x, last_step)
    norms = np.maximum(integrand.design.norms[:, None], 1e-200)
    level = integrand.log_sites(centre := np.zeros(norms.shape))
    curvature = _differences(integrand, centre, level, _LONG_STEP * np.sqrt(norms))[1]
    # The slope has the least rounding error over a step that changes the level by its own size.
    steps = np.sqrt(
        (1 + np.abs(level[:, :, None])) / (_diagonal(curvature) + _LONG_STEP**-2 / norms)
    )
    return Gaussian(integrand, Expansion(x, *_differences(integrand, centre, level, steps)))


def climb(integrand: Integrand, x: np.ndarray, last_step: float = _LAST_STEP) -> Gaussian:
    """Newton's method with a line search for each component. Members that fail end as NaN."""
    model, norms = integrand.model, np.maximum(integrand.design.norms[:, None], 1e-200)
    (height, centre, level), steps = _heights(integrand, x), _STEP * np.sqrt(norms)
    unsettled = np.ones(len(x), dtype=bool)
    for _ in range(_MOST_STEPS):
        slope, curvature = _differences(integrand, centre, level, steps)
        # Far from the data the terms are large, and so is their rounding error.
        size = 1 + 1e-6 * np.abs(level[:, :, None])
        wanted = _STEP * np.sqrt(size / (_diagonal(curvature) + 1 / norms))
        if (too_long := steps > 10 * wanted).any():
            steps = np.where(too_long, np.fmax(wanted, 1e-3 * steps), steps)
            continue
        found, steps = Gaussian(integrand, Expansion(x, slope, curvature)), wanted
        promise = found.decrement
        doubtful = promise > last_step**2 + 1e-12 * np.abs(height)
        if not (unsettled := doubtful.any(axis=1)).any():
            return found
        length, before = np.ones(promise.shape), height
        for _ in range(40):
            trial = x + found.move * length.take(model.of_effect, axis=1)[:, None]
            height, centre, level = _heights(integrand, trial)
            doubtful &= ~(height - before > 0.1 * length * promise - 1e-9 * (1 + np.abs(before)))
            if not doubtful.any():
                break
            length[doubtful] *= 0.3
        x = np.where(doubtful.any(axis=1)[:, None, None], np.nan, trial)
    slope, curvature = _differences(integrand, centre, level, steps)
    return Gaussian(
        integrand, Expansion(np.where(unsettled[:, None, None], np.nan, x), slope, curvature)
    )


def is_concave(found: Gaussian) -> bool:
    """Whether sites of one predictor each bend downward, out to several times the prior's scale."""
    integrand, spread = found.integrand, np.sqrt(found.integrand.design.norms[:, None])
    if integrand.model.sites.depth > 1:
        return False
    values = integrand.log_sites(found.centre + spread * np.linspace(-5, 5, 15)[:, None, None])
    return bool(np.all(np.diff(values, 2, axis=1) <= 1e-9 * (1 + np.abs(values[:, 1:-1]))))


def _heights(integrand: Integrand, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The log-integrand by component, with the predictors and the log-sites."""
    centre = integrand.design.times(x)
    level = integrand.log_sites(centre)
    return integrand.heights(x, level)[:, 0], centre, level


def _diagonal(curvature: np.ndarray) -> np.ndarray:
    return np.abs(np.einsum("biis->bis", curvature))[:, None]


@dataclass(frozen=True)
class _Stencil:
    """Offsets, and the combinations of the rises there that give the derivatives."""

    offsets: np.ndarray
    first: np.ndarray
    second: np.ndarray


@cache
def _stencil(depth: int) -> _Stencil:
    axes, (i, j) = np.eye(depth), np.triu_indices(depth)
    forward = np.where((i == j)[:, None], axes[i], axes[i] + axes[j])
    ahead, behind = np.split(np.eye(2 * len(forward)), 2)
    bend, second = ahead + behind, np.empty((depth, depth, 2 * len(forward)))
    own = bend[i == j]
    second[i, j] = second[j, i] = np.where((i == j)[:, None], bend, (bend - own[i] - own[j]) / 2)
    return _Stencil(
        np.vstack([forward, -forward]), (ahead - behind)[i == j] / 2, second.reshape(depth**2, -1)
    )


def _differences(
    integrand: Integrand, centre: np.ndarray, level: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each log-site's slope and curvature in its predictors."""
    count, _, depth, sites = centre.shape
    stencil = _stencil(depth)
    rises = integrand.log_sites(centre + steps * stencil.offsets[:, :, None]) - level
    bends = (stencil.second @ rises).reshape(count, depth, depth, sites)
    return (stencil.first @ rises)[:, None] / steps, -bends / (steps * steps.swapaxes(1, 2))
