"""Expectation propagation, for effects that are crossed or form a process.

Each site is replaced by the quadratic under which the Normal approximation gives its predictors
the same mean and covariance as the site itself would. Laplace's approximation is the start, and
is already the answer if the sites are quadratic. At the fixed point the integral is stationary in
the quadratics, so its gradient in the parameters needs no derivative of theirs.
"""

from collections import deque
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from pymc_occam.core.numerics import IN_CACHE
from pymc_occam.core.observed import Data
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.marginal import LOO_REMEDY
from pymc_occam.marginal.integrator import Integrator, Rule, product
from pymc_occam.marginal.mode import Expansion, Gaussian, find_mode
from pymc_occam.marginal.model import Integrand

_MOST_SWEEPS, _MOST_STALLS, _LEAST_DAMPING = 100, 12, 0.03
# The greatest move, in standard deviations, at which sweeps that gain no more count as settled.
_STALLED = 0.1
# A sweep is mild if it moves no site, nor the effects together, by so many standard deviations.
_MILD, _FAR = 0.5, 20.0
# No sweep cuts a predictor's variance to less than this share.
_LEAST_SHARE = 0.05
# The sweeps whose results are combined by Anderson's method.
_MEMORY = 4
# Along each axis. The next rule is used only to check this one.
_MOST_NODES = 31


class Tilted:
    """Each site's predictors under the site itself times the rest of a Normal approximation.

    Attributes
    ----------
    root, whitener
        The Cholesky factor of the predictors' approximate covariance, and its inverse.
    shares
        The probabilities of the nodes, which lie in whitened coordinates, (batch, nodes, sites).
    log_sites
        The level at which each quadratic has the same integral as its site.
    """

    def __init__(self, normal: Gaussian, rule: Rule) -> None:
        integrand, (self.nodes, log_weights) = normal.integrand, rule
        self.normal, (_, slope, curvature) = normal, normal.expansion
        variances = integrand.design.variances(normal.factor.covariance)
        # Predictors may be constant, or depend on one another.
        floor = 1e-10 * np.einsum("biis->bis", variances) + 1e-200
        self.root, self.whitener = site_cholesky(variances, floor)
        self.predictors = normal.centre + np.einsum("pj,bijs->bpis", self.nodes, self.root)
        self._powers = np.hstack(
            [self.nodes, np.einsum("pi,pj->pij", *[self.nodes] * 2).reshape(len(self.nodes), -1)]
        )
        linear = np.einsum("bis,bijs->bjs", slope[:, 0], self.root)
        square = _sandwich(self.root, curvature).reshape(len(linear), -1, linear.shape[-1])
        ratios = integrand.log_sites(self.predictors) + log_weights[:, None]
        ratios -= self._powers @ np.concatenate([linear, square / -2], axis=1)
        if not np.isfinite(ratios.sum()):
            # Far out in a tail the graph overflows, where there is no mass to lose.
            ratios[~(ratios < np.inf)] = -np.inf
        top = ratios.max(axis=1, keepdims=True)
        self.shares = np.exp(np.subtract(ratios, top, out=ratios), out=ratios)
        total = self.shares.sum(axis=1, keepdims=True)
        self.shares /= total
        self.log_sites = top + np.log(total)

    @cached_property
    def mismatch(self) -> tuple[np.ndarray, np.ndarray]:
        """What the quadratics lack in slope and in curvature, in whitened coordinates."""
        depth, moments = self.nodes.shape[1], self._powers.T @ self.shares
        mean, identity = moments[:, :depth], np.eye(depth)[..., None]
        second = moments[:, depth:].reshape(self.root.shape)
        # Nodes that lie far from the mass understate its spread.
        doubt = np.clip(np.sum(mean**2, axis=1) - 1, 0.0, 1.0)[:, None, None] * identity / 2
        whitener = site_cholesky(second - mean[:, None] * mean[:, :, None] + doubt, _LEAST_SHARE)[1]
        precision = np.einsum("bkis,bkjs->bijs", whitener, whitener)
        return np.einsum("bijs,bjs->bis", precision, mean), precision - identity

    @cached_property
    def update(self) -> tuple[np.ndarray, np.ndarray]:
        """The mismatch in the predictors' own coordinates."""
        slope, curvature = self.mismatch
        slope = np.einsum("bis,bijs->bjs", slope, self.whitener)[:, None]
        return slope, _sandwich(self.whitener, curvature)

    @cached_property
    def drift(self) -> np.ndarray:
        """How far the update moves the mean, in standard deviations. Small pulls may add up."""
        pull = self.normal.integrand.design.transposed_times(self.update[0])
        return np.sqrt(np.abs(np.vecdot(pull, self.normal.factor.solve(pull))))[:, 0]

    @cached_property
    def change(self) -> np.ndarray:
        return np.sqrt(self.drift**2 + np.vecdot(self.residual, self.residual))

    @cached_property
    def is_mild(self) -> np.ndarray:
        return (np.abs(self.residual).max(axis=1) < _MILD) & (self.drift < _FAR)

    @cached_property
    def residual(self) -> np.ndarray:
        """The mismatch as one vector for each member."""
        return np.hstack([x.reshape(len(x), -1) for x in self.mismatch])


@dataclass(frozen=True)
class Offset:
    """A correction to each component for the observed data, to first order about `theta`.

    It is linear in the parameters' `powers`, since a slope in a scale would make a cusp at zero.
    Along each it levels off beyond its `reach`, so that it can make no other maximum.
    """

    theta: np.ndarray
    powers: np.ndarray | int
    values: np.ndarray
    slopes: np.ndarray
    reach: np.ndarray

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        return self.values + self.reach * self._levelled(theta) @ self.slopes

    def pullback(self, theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
        inner = self.powers * theta ** (self.powers - 1)
        return (1 - self._levelled(theta) ** 2) * inner * (weights @ self.slopes.T)

    def _levelled(self, theta: np.ndarray) -> np.ndarray:
        return np.tanh((theta**self.powers - self.theta**self.powers) / self.reach)


@dataclass(frozen=True)
class Propagation(Integrator):
    """`precision` is the move, in standard deviations, at which the sweeps stop."""

    precision: float = 1e-6
    offset: Offset | None = None

    tolerance, worst, block = 0.01, 0.1, 2 * IN_CACHE

    @property
    def axes(self) -> int:
        return self.model.sites.depth

    @property
    def points(self) -> int:
        return 2 * self.axes if self.model.quadratic else self.count**self.axes

    def describe(self, error: float) -> str:
        if self.model.quadratic:
            return "exactly"
        return f"by corrected expectation propagation (good to about {max(error, 1e-3):.1g} nats)"

    def finer(self) -> Self | None:
        return super().finer() if self.count <= _MOST_NODES else None

    def is_step_like(self, error: float) -> bool:
        """Whether the most nodes are too few, as when an ascent is on its way to infinity."""
        return self.count >= _MOST_NODES and not error < self.tolerance

    def roughly(self, precision: float) -> Self:
        return self if self.model.quadratic else replace(self, precision=precision)

    def integrate(
        self, theta: np.ndarray, data: Data | None = None, weights: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        if self.model.quadratic:
            return self._exactly(find_mode(Integrand(self.model, theta, data)), weights)
        # The value is stationary, so its error is the square of the gradient's.
        precision = self.precision if weights is not None else np.sqrt(self.precision / 10)
        tilted, settled = self.solve(theta, data, precision)
        values = np.where(settled[:, None], tilted.normal.log_integral(tilted.log_sites), np.nan)
        self.start.remember(tilted.normal, values)
        offset = self.offset if data is None else None
        values += offset(theta) if offset else 0.0
        if weights is None:
            return values, None
        gradient = _gradient(tilted.normal, tilted.predictors, tilted.shares, weights)
        return values, gradient + (offset.pullback(theta, weights) if offset else 0.0)

    def check(self, theta: np.ndarray) -> None:
        self.refuse_other_modes(theta, reach=1.0)
        if not self.solve(theta[None], None, self.precision)[1][0]:
            raise UnsupportedModelError(
                "too many are tied together for quadrature, and given the data they are too "
                f"far from Normal for expectation propagation to settle. {LOO_REMEDY}"
            )

    def solve(
        self, theta: np.ndarray, data: Data | None, precision: float
    ) -> tuple[Tilted, np.ndarray]:
        """Update all sites at once until they settle; also the mask of the members that did."""
        integrand, start = Integrand(self.model, theta, data), self.start.of(data)
        rule, starts = product(self.rule, self.axes), []
        if start:
            given = Expansion(*(np.repeat(part, len(theta), axis=0) for part in start))
            starts.append(Tilted(Gaussian(integrand, given), rule))
        if not (starts and starts[0].is_mild.all()):
            starts.append(Tilted(find_mode(integrand, start and start.x), rule))
        tilted = min(
            starts, key=lambda x: np.nan_to_num(np.log(x.change), nan=np.inf, posinf=1e3).sum()
        )
        mixer, least = _Mixer(tilted), np.full(len(theta), np.inf)
        stalls, lost = np.zeros(len(theta), dtype=int), np.isnan(tilted.change)
        for _ in range(_MOST_SWEEPS):
            change = tilted.change
            stalls, least = np.where(change < 0.95 * least, 0, stalls + 1), np.fmin(least, change)
            # A long series has more rounding error than was asked for.
            settled = (change < precision) | (
                (stalls > 2) & (change < min(1e3 * precision, _STALLED))
            )
            if (settled | lost | (stalls > _MOST_STALLS)).all():
                break
            tilted = Tilted(Gaussian(integrand, mixer.next(tilted)), rule)
        return tilted, settled & tilted.normal.factor.definite

    def _exactly(
        self, normal: Gaussian, weights: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        integrand = normal.integrand
        values = normal.log_integral(integrand.log_sites(normal.centre))
        if weights is None:
            return values, None
        variances = integrand.design.variances(normal.factor.covariance)
        root = site_cholesky(variances, 1e-14 * np.einsum("biis->bis", variances) + 1e-200)[0]
        # These points have the right mean and covariance, which is all that a quadratic sees.
        offsets = np.sqrt(self.axes) * root.swapaxes(1, 2)
        predictors = normal.centre + np.concatenate([offsets, -offsets], axis=1)
        return values, _gradient(
            normal, predictors, np.full((self.points, 1), 1 / self.points), weights
        )


class _Mixer:
    """Damped updates while the sites move far, and then Anderson's extrapolation of the last few.

    A state is the slopes and then the curvatures, about the first approximation's mean.
    """

    def __init__(self, first: Tilted) -> None:
        self.origin = first.normal
        self.history = deque[tuple[np.ndarray, np.ndarray]](maxlen=_MEMORY)
        self.damping, self.change = np.where(first.is_mild, 1.0, 0.5), first.change
        self.state = self.step = np.zeros(1)

    def next(self, tilted: Tilted) -> Expansion:
        """A sweep that made things much worse is taken back."""
        kept = (tilted.change < 2 * self.change) & tilted.normal.factor.definite | (
            not self.history
        )
        better = kept & (tilted.change <= self.change)
        self.damping = np.clip(self.damping * np.where(better, 1.1, 0.5), _LEAST_DAMPING, 1.0)
        shift, each = self.origin.centre - tilted.normal.centre, (slice(None), None, None, None)
        state, step = (
            np.concatenate([slope - np.sum(curvature * shift, axis=2)[:, None], curvature], axis=1)
            for slope, curvature in (tilted.normal.expansion[1:], tilted.update)
        )
        self.change = np.where(kept, tilted.change, self.change)
        if not kept.all():
            state = np.where(kept[each], state, self.state)
            step = np.where(kept[each], step, self.step)
        self.state, self.step = state, step
        state, residual = state + self.damping[each] * step, np.nan_to_num(tilted.residual)
        earlier = list(self.history)
        self.history.append((state, residual))
        if earlier and (used := better & tilted.is_mild).any():
            rises = np.stack([residual - x for _, x in earlier], axis=1)
            gram = rises @ rises.mT
            ridge = 1e-8 * np.trace(gram, axis1=1, axis2=2) + 1e-300
            gram += ridge[:, None, None] * np.eye(len(earlier))
            mix = np.linalg.solve(gram, rises @ residual[..., None])[..., 0] * used[:, None]
            state = state - sum(
                m[each] * (state - x) for m, (x, _) in zip(mix.T, earlier, strict=True)
            )
        return Expansion(self.origin.mean, state[:, :1], state[:, 1:])


def _gradient(
    normal: Gaussian, predictors: np.ndarray, shares: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The sites' own gradients in expectation, and the Normal integral's in its matrices."""
    integrand, model = normal.integrand, normal.integrand.model
    (x, slope, curvature), covariance = normal.expansion, normal.factor.covariance
    by_site = weights.take(model.of_site, axis=1)[:, None]
    mass = shares * by_site
    [direct] = integrand.pullback(predictors, mass)
    if not np.isfinite(direct).all():
        direct = np.where((np.abs(mass).max(axis=2) > 1e-13)[..., None], direct, 0.0)
    by_site, by_square = by_site[:, None], weights.take(model.of_square, axis=1)[:, None, None]
    on_coefficients = integrand.design.gradient(slope * by_site, x, curvature * by_site, covariance)
    contrasts, stiffness = integrand.contrasts(x)[:, None], integrand.weights * by_square
    on_coefficients += integrand.squares.gradient(-stiffness * contrasts, x, stiffness, covariance)
    squares = contrasts**2 + (
        integrand.squares.variances(covariance) if model.prior.edges.size else 0
    )
    return direct.sum(axis=1) + integrand.chain(
        weights, on_coefficients, (by_square * squares)[:, 0, 0]
    )


def _sandwich(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """Each site's ``outer.T @ inner @ outer``."""
    return np.einsum("bkis,bkjs->bijs", outer, np.einsum("bkls,bljs->bkjs", inner, outer))


def site_cholesky(matrices: np.ndarray, floor: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """Each site's lower factor, with no pivot below the floor, and its inverse."""
    depth, root, inverse = matrices.shape[1], np.zeros(matrices.shape), np.zeros(matrices.shape)
    floor = np.broadcast_to(floor, matrices[:, 0].shape)
    for j in range(depth):
        column = matrices[:, j:, j]
        if j:
            column = column - np.einsum("biks,bks->bis", root[:, j:, :j], root[:, j, :j])
        root[:, j, j] = pivot = np.sqrt(np.maximum(column[:, 0], floor[:, j]))
        root[:, j + 1 :, j], inverse[:, j, j] = column[:, 1:] / pivot[:, None], 1 / pivot
        if j:
            known = np.einsum("bks,bkis->bis", root[:, j, :j], inverse[:, :j, :j])
            inverse[:, j, :j] = -known / pivot[:, None]
    return root, inverse
