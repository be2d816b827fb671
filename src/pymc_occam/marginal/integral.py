"""The likelihood that one integrator gives: a term for each group."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_occam.core.differentiable import (
    Differentiable,
    InequalityConstraints,
    select_data,
    sketch_jacobian,
    sketch_points,
)
from pymc_occam.core.incidence import components
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.numerics import IN_CACHE, IN_MEMORY, chunks
from pymc_occam.core.observed import Data, ObservedData
from pymc_occam.core.space import ParameterSpace
from pymc_occam.core.sparse import look_up, sum_by
from pymc_occam.core.structure import Structure
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.marginal.conditional import draw_effects
from pymc_occam.marginal.integrator import Integrator
from pymc_occam.marginal.model import Integrand, LatentModel
from pymc_occam.optimize.singularities import collapsed

_log = logging.getLogger(__name__)

# In nats, by how much the value and the gradient may disagree: in an approximate integral, and by
# rounding in a series or among many effects.
_NOISE, _MANY_EFFECTS = 1e-6, 2000
# The relative size of the smallest slope that is more than the error of an integral, or rounding.
_RESOLUTION, _EXACT_RESOLUTION = 1e-5, 1e-9
# The directions from which conditional errors are summed. They are exact for so many effects, and
# for any function of effects that lie closer together than this; otherwise good to 2%.
_DIRECTIONS = 2048

# From points of a `Joint` whose effects are Normal, to effects drawn from their own distribution.
type EffectSampler = Callable[[np.ndarray, np.random.Generator], np.ndarray]


@dataclass(frozen=True)
class Joint:
    """A likelihood given the effects, whose coordinates are the effects and then the parameters.

    Attributes
    ----------
    size
        The number of effects.
    squared
        Mask of the parameters that the marginal likelihood holds as their squares. It is even in
        a scale, so zero would be a stationary point whatever the data; in a variance it is not.
    """

    likelihood: Likelihood
    size: int
    squared: np.ndarray
    draw_effects: EffectSampler

    @cached_property
    def space(self) -> ParameterSpace:
        whole, size = self.likelihood.space, self.size
        return replace(
            whole,
            lower=whole.lower[size:],
            upper=self.square(whole.upper[size:]),
            start=self.square(whole.start[size:]),
            labels=whole.labels[size:],
            choices={i - size: x for i, x in whole.choices.items()},
            breakpoints={i - size: x for i, x in whole.breakpoints.items() if i >= size},
            locations={i - size: x for i, x in whole.locations.items() if i >= size},
            variances=tuple(np.flatnonzero(self.squared).tolist()),
        )

    def square(self, parameters: np.ndarray) -> np.ndarray:
        return np.square(parameters, out=parameters.copy(), where=self.squared)

    def root(self, theta: np.ndarray) -> np.ndarray:
        return np.sqrt(theta, out=theta.copy(), where=self.squared)

    def chain(self, theta: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """A gradient in the roots as one in the squares."""
        return gradient / np.where(self.squared, 2 * self.root(theta), 1.0)

    def at(self, theta: np.ndarray, z: np.ndarray | None = None) -> np.ndarray:
        z = np.zeros((len(theta), self.size)) if z is None else z
        return np.hstack([z, self.root(theta)])

    def spreads(self, theta: np.ndarray) -> np.ndarray:
        """Mask of the parameters that act only through the effects, as scales and loadings do."""
        points = np.where(np.eye(len(theta), dtype=bool), self.space.start, theta)
        here, *moved = (
            self.likelihood.log_likelihood(self.at(point[None]))[0] for point in (theta, *points)
        )
        return np.isclose(moved, here, rtol=1e-12)


@dataclass(frozen=True)
class _GroupTerms:
    integral: "Integral"

    @property
    def has_gradient(self) -> bool:
        return self.integral.first.model.has_gradient

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        return self.integral.evaluate(theta, data, None)[0]

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.integral.evaluate(theta, data, weights)


@dataclass(frozen=True)
class _AtZero:
    """A function of the effects and the parameters, where the effects are zero."""

    function: Differentiable
    joint: Joint

    @property
    def has_gradient(self) -> bool:
        return self.function.has_gradient

    def __call__(self, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        return self.function(self.joint.at(theta), data)

    def pullback(
        self, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        values, gradient = self.function.pullback(self.joint.at(theta), weights, data)
        return values, self.joint.chain(theta, gradient[:, self.joint.size :])


class Integral(Likelihood):
    """`groups` gives the term of `observed` to which each of the integrator's components adds."""

    def __init__(
        self, joint: Joint, integrator: Integrator, observed: ObservedData, groups: np.ndarray
    ) -> None:
        self.joint, self.first, self.observed, self.groups = joint, integrator, observed, groups
        given, model, self.space = joint.likelihood, integrator.model, joint.space
        self.width = self._elements = max(model.width, model.terms.width * integrator.points)
        self.notes, self.declared_k = given.notes, given.declared_k
        hints = given.hints
        exact = model.quadratic and not model.prior.pivots.height and model.size < _MANY_EFFECTS
        self.hints = replace(
            hints,
            unimodal=False,
            noise=0.0 if exact else _NOISE,
            prior_draws=self._prior_draws,
            structural_starts=None,
            collapsed=hints.collapsed and self._collapsed,
            jacobians=self._jacobians,
            log_shapes=hints.log_shapes and _AtZero(hints.log_shapes, joint),
        )

    @property
    def integrator(self) -> Integrator:
        return self.first

    @property
    def terms(self) -> Differentiable:  # type: ignore[override]
        return _GroupTerms(self)

    def with_integrator(self, integrator: Integrator) -> "Integral":
        """The same likelihood by another rule."""
        return Integral(self.joint, integrator, self.observed, self.groups)

    def evaluate(
        self, theta: np.ndarray, data: Data | None, weights: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The terms; given weights, also the gradient of their weighted sum."""
        count = max(len(x) for x in (theta, weights, *(data or ())) if x is not None)
        theta = np.broadcast_to(theta, (count, theta.shape[1]))
        if weights is not None:
            weights = look_up(self.groups, np.broadcast_to(weights, (count, weights.shape[1])))
        with np.errstate(all="ignore"):
            values, gradient = self.integrator.recall(self.joint.root(theta), data, weights)
            terms = sum_by(self.groups, values, len(self.observed.counts))
            return terms, np.empty(0) if gradient is None else self.joint.chain(theta, gradient)

    def chunks(self, count: int) -> list[slice]:
        return chunks(count, self._elements, self.first.block)

    def counts(self, data: Data | None = None) -> np.ndarray:
        return self.observed.counts[None]

    def cell_counts(self, weights: np.ndarray, data: Data | None) -> None:
        return None

    def cdf(self, theta: np.ndarray, entries: np.ndarray, grid: np.ndarray) -> None:
        return None

    def structure(self) -> Structure:
        raise UnsupportedModelError(
            "The likelihood is an integral over latent variables, whose normaliser over all "
            'possible data is not computed. Use penalty="aic", "bic" or "tic".'
        )

    def natural(self, theta: np.ndarray, names: tuple[str, ...]) -> dict[str, np.ndarray]:
        wanted = len(theta) and self._latent(names)
        points = self.given_the_data(theta) if wanted else self.joint.at(theta)
        return self.joint.likelihood.natural(points, names)

    def draw_natural(
        self, theta: np.ndarray, names: tuple[str, ...], rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        points = self.given_the_data(theta, rng) if self._latent(names) else self.joint.at(theta)
        return self.joint.likelihood.draw_natural(points, names, rng)

    def conditional_errors(
        self, theta: np.ndarray, names: tuple[str, ...]
    ) -> dict[str, np.ndarray]:
        """By the delta method, from the curvature at the effects' mode."""
        if not (names := self._latent(names)):
            return {}
        size, step, given = self.joint.size, 1e-4, self.joint.likelihood
        signs = np.random.default_rng(0).choice([-step, step], size)
        turns = np.arange(size) % _DIRECTIONS
        with np.errstate(all="ignore"):
            mode = self.integrator.mode(self.joint.root(theta[None]))
        centre = given.natural(self.joint.at(theta[None], mode.z), names)
        squares = dict.fromkeys(names, 0.0)
        width = max(size, *(x.size for x in centre.values()))
        for part in chunks(min(size, _DIRECTIONS), width, IN_MEMORY // 8):
            moves = mode.factor.colour(
                (signs * (turns == np.arange(part.start, part.stop)[:, None]))[None]
            )
            z = mode.z + mode.integrand.contrasts(moves)[0, :, :size]
            moved = given.natural(self.joint.at(np.tile(theta, (len(z), 1)), z), names)
            for name in names:
                squares[name] += np.sum((moved[name] - centre[name].astype(float)) ** 2, axis=0)
        # A label has no standard error.
        units = {name: 1 / step if x.dtype.kind == "f" else np.nan for name, x in centre.items()}
        return {name: np.sqrt(total) * units[name] for name, total in squares.items()}

    @cached_property
    def constraints(self) -> InequalityConstraints | None:  # type: ignore[override]
        constraints = self.joint.likelihood.constraints
        return constraints and replace(constraints, slack=_AtZero(constraints.slack, self.joint))

    def simulate(self, theta: np.ndarray, rng: np.random.Generator) -> Data:
        """Each data set has new effects."""
        z = rng.standard_normal((len(theta), self.joint.size))
        model = self.first.model
        if model.prior.edges.size or model.prior.constraints.size:
            for part in self.chunks(len(theta)):
                factor = Integrand(model, self.joint.root(theta[part])).field[1]
                z[part] = factor.colour(z[part, None])[:, 0]
        z = self.joint.draw_effects(self.joint.at(theta, z), rng)
        return self.joint.likelihood.simulate(self.joint.at(theta, z), rng)

    def _prior_draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        draws = self.joint.likelihood.prior_draws(count, rng)
        return self.joint.square(draws[:, self.joint.size :])

    def _jacobians(self, theta: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        """Scores of simulated data, since there may be fewer groups than parameters."""
        probes = sketch_points(theta)
        integrator = self.first.reference()
        terms, used = self.with_integrator(integrator).terms, self.observed.counts > 0
        try:
            data = self.simulate(probes, rng)
            scores = sketch_jacobian(terms, probes, self.width, rng, used, data)
        except (UnsupportedModelError, ValueError) as error:
            if used.sum() <= 2 * len(probes):
                if isinstance(error.__cause__ or error, ValueError):
                    _log.info("The simulated data overflow, so another point is tried: %s", error)
                    return []
                raise UnsupportedModelError(
                    "The parameters cannot be counted, as there are few groups and data cannot be "
                    "simulated from the model. Write the outcome as a distribution that can be "
                    "drawn from."
                ) from error
            _log.info("Parameters are counted from the observed scores alone: %s", error)
            scores = sketch_jacobian(terms, probes, self.width, rng, used)
        return [
            _truncated(scores, _EXACT_RESOLUTION if integrator.model.quadratic else _RESOLUTION)
        ]

    def _collapsed(self, theta: np.ndarray, data: Data | None) -> np.ndarray:
        return collapsed(self.joint.likelihood, self._at_modes(theta, data), data)

    def _latent(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(v.name for v in self.space.variables if v.latent and v.name in names)

    def given_the_data(
        self, theta: np.ndarray, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """The points of the joint likelihood with the effects at their modes, or else drawn."""
        if not rng:
            return self._at_modes(theta, None)
        with np.errstate(all="ignore"):
            return self.joint.at(theta, draw_effects(self.integrator, self.joint.root(theta), rng))

    @np.errstate(all="ignore")
    def _at_modes(self, theta: np.ndarray, data: Data | None) -> np.ndarray:
        roots, rule = self.joint.root(theta), self.integrator
        # No rule's nodes are needed, so more points fit in a block.
        parts = chunks(len(theta), rule.model.width, 4 * IN_CACHE)
        modes = [rule.mode(roots[part], select_data(data, part)).z for part in parts]
        return self.joint.at(theta, np.vstack(modes))


def _truncated(slopes: np.ndarray, resolution: float) -> np.ndarray:
    """The truncated SVD: without the directions that only the integral's error gives it."""
    slopes = slopes[np.isfinite(slopes).all(axis=1)]
    norms = np.linalg.norm(slopes, axis=0)
    left, values, right = np.linalg.svd(slopes / np.where(norms, norms, 1.0), full_matrices=False)
    return left * np.where(values > resolution, values, 0.0) @ right * norms


def group_rows(model: LatentModel, cause: str) -> tuple[ObservedData, np.ndarray]:
    """The data whose blocks are the groups, and each component's group.

    Groups come in the order of their effects. A component without data is in no group.
    """
    observed, of_term, count = model.observed, model.of_site[model.scored_sites], model.components
    if (
        2 * np.bincount(of_term).max() > len(of_term)
        and len(set(model.of_effect) & set(of_term)) == 1
    ):
        # A few rows that a process does not reach are no second sample of it.
        tied = np.append(of_term, np.full(len(of_term), np.bincount(of_term).argmax()))
    else:
        tied = np.tile(of_term, 2)
    blocks = count + np.tile(observed.term_blocks, 2)
    labels = components(tied, blocks, count + observed.blocks.max() + 1)
    of_component, of_block = np.split(labels, [count])
    groups, firsts = np.unique(of_component[of_term], return_index=True)

    # The first values of a series have no term, and stay in blocks of their own.
    others = np.setdiff1d(labels, groups)
    numbers = np.empty(labels.max() + 1, dtype=int)
    numbers[np.concatenate([groups, others])] = np.arange(len(numbers))
    by_term = numbers[of_component[of_term]]
    counted = np.bincount(by_term, observed.scored_terms) > 0
    ties_rows = np.bincount(numbers[of_block]).max() > 1
    grouped = replace(
        observed,
        blocks=numbers[of_block][observed.blocks],
        term_keys=observed.term_keys[firsts] // 2 * 2,
        counts=counted.astype(float),
        offsets=np.bincount(by_term, observed.offsets),
        by_trial=False,
        dependence=cause if ties_rows else observed.dependence,
    )
    return grouped, np.minimum(numbers[of_component], len(groups))
