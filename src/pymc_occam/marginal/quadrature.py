"""Adaptive quadrature over groups, and over groups within groups.

The effects of a component form a tree, in which branches are independent given the effects above
them. All effects at one level share an axis of the rule, so the cost grows with the tree's depth
and not with its breadth. Nodes are placed by Laplace's approximation.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pymc_occam.core.incidence import components
from pymc_occam.core.numerics import IN_CACHE, chunks
from pymc_occam.core.observed import Data
from pymc_occam.core.sparse import look_up, sum_by
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.marginal.integrator import Integrator, product
from pymc_occam.marginal.mode import Gaussian
from pymc_occam.marginal.model import LatentModel

# Added to the precision of effects that are not Normal, whose peaks may be flat.
_RIDGE = 0.1


@dataclass(frozen=True)
class Tree:
    """Each site and each of the prior's squares depends only on the path to one leaf.

    Attributes
    ----------
    levels, paths
        By effect: its level; and the effects from its root down to itself, and then nothing.
    entries
        Where its precision with each of those is held.
    leaves
        The leaf of each site, and then of each square.
    parents, real
        By level and node: its node one level up, or its component; and whether it is an effect,
        or only lengthens a short path.
    """

    levels: np.ndarray
    paths: np.ndarray
    entries: np.ndarray
    leaves: np.ndarray
    parents: list[np.ndarray]
    real: list[np.ndarray]

    @property
    def is_nested(self) -> bool:
        return any(np.bincount(parents).max() > 1 for parents in self.parents)


def find_tree(model: LatentModel, deepest: int) -> Tree | None:
    """Take the most connected effect out of each component, again and again."""
    size, (factors, effects) = model.size, model.incidence
    count = model.sites.count + model.squares.height
    if len(model.prior.constraints) or np.bincount(factors).max() > deepest * model.sites.depth:
        return None
    factors, effects = np.divmod(np.unique(factors * size + effects), size)
    levels, paths, labels = np.full(size, -1), np.full((size, deepest), size), model.of_effect
    for level in range(deepest):
        left, tied = np.flatnonzero(levels < 0), levels[effects] < 0
        if level:
            labels = components(effects[tied], size + factors[tied], size + count)[:size]
        order = left[np.lexsort((np.bincount(effects, minlength=size)[left], labels[left]))]
        roots = np.full(labels.max() + 1, size)
        roots[labels[order]] = order
        paths[left, level] = roots[labels[left]]
        levels[paths[left, level]] = level
        if (levels >= 0).all():
            break
    else:
        return None
    paths = paths[:, : level + 1]

    # A factor hangs from any leaf below its effects; one with no effect is a leaf of its own.
    below, deepest_first = np.arange(size), np.argsort(levels, kind="stable")
    for column in paths.T:
        held = deepest_first[column[deepest_first] < size]
        below[column[held]] = held
    tips, order = size + np.arange(count), np.argsort(levels[effects], kind="stable")
    tips[factors[order]] = below[effects[order]]
    tips, example, leaves = np.unique(tips, return_index=True, return_inverse=True)
    lines = np.vstack([paths, np.full(paths.shape[1], size)])[np.minimum(tips, size)]
    above, parents, real = np.append(model.of_site, model.of_square)[example], [], []
    for column in lines.T[:-1]:
        nodes, first, own = np.unique(
            np.where(column < size, column, size + tips), return_index=True, return_inverse=True
        )
        parents.append(above[first])
        real.append(nodes < size)
        above = own
    entries = model.pattern.entry(np.arange(size)[:, None], paths)
    return Tree(levels, paths, entries, leaves, [*parents, above], [*real, lines[:, -1] < size])


@dataclass(frozen=True)
class _Grid:
    """The effects, the predictors and the prior's contrasts, at the mode and along each axis."""

    x: np.ndarray
    predictors: np.ndarray
    contrasts: np.ndarray
    log_volume: np.ndarray


@dataclass(frozen=True)
class Quadrature(Integrator):
    tree: Tree

    worst, block = 0.02, 32 * IN_CACHE

    @property
    def tolerance(self) -> float:  # type: ignore[override]
        return 5e-3 if self.tree.is_nested or self.axes > 2 else 4e-4

    @property
    def axes(self) -> int:
        return len(self.tree.parents)

    def describe(self, error: float) -> str:
        name = "Gauss-Hermite quadrature" if self.is_hermite else "quadrature"
        accuracy = f"about {error:.1g}" if error > 1e-3 else "0.001"
        return f"by adaptive {name} ({self.count} nodes for each effect, good to {accuracy} nats)"

    def integrate(
        self, theta: np.ndarray, data: Data | None = None, weights: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        mode = self.mode(theta, data)
        grid = self._grid(mode)
        totals, shares = self._sum_upward(self._masses(mode, grid))
        values = totals + grid.log_volume + mode.integrand.log_constant
        values[~np.isfinite(mode.mean).all(axis=(1, 2))] = np.nan
        self.start.remember(mode, values)
        if weights is None:
            return values, None
        mass = weights
        for parents, share in zip(self.tree.parents, shares, strict=True):
            mass = mass.take(parents, axis=-1)[..., None, :] * share
        return values, self._gradient(mode, grid, mass.reshape(len(mass), self.points, -1), weights)

    def check(self, theta: np.ndarray) -> None:
        """An invalid argument in one group would cost every group that node."""
        mode = self.mode(theta[None])
        masses, model = self._masses(mode, self._grid(mode))[0], self.model
        scored = self.tree.leaves[model.scored_sites]
        central = np.sum(product(self.rule, self.axes)[0] ** 2, axis=1) < 25
        if np.isinf(masses[central][:, np.unique(scored)]).all(axis=1).any():
            raise UnsupportedModelError(
                "some of their likely values make the outcome's distribution invalid, such as a "
                "negative rate. Put the effects under a link such as exp or invlogit."
            )
        self.refuse_other_modes(theta, reach=7.0 if self.is_hermite else 15.0)

    def _grid(self, mode: Gaussian) -> _Grid:
        """By the Cholesky factor that eliminates the leaves first."""
        tree, integrand = self.tree, mode.integrand
        rows = look_up(tree.entries, mode.precision)
        loadings = np.zeros((len(rows), self.axes, self.model.size))
        steps, scales = [], np.empty((len(rows), self.model.size))
        for level in reversed(range(self.axes)):
            own = np.flatnonzero(tree.levels == level)
            edges, above = rows[:, own, :level], tree.paths[own, :level]
            pivots = np.abs(rows[:, own, level]) + (0.0 if self.model.normal else _RIDGE)
            pivots = np.maximum(pivots, 1e-4 * integrand.precision[:, own])
            ratios, scales[:, own] = edges / pivots[..., None], pivots**-0.5
            for i, j in zip(*np.tril_indices(level), strict=True):
                rows[..., j] -= sum_by(above[:, i], ratios[..., i] * edges[..., j], self.model.size)
            steps.append((own, above, ratios))
        for level, (own, above, ratios) in enumerate(reversed(steps)):
            loadings[..., own] = -np.sum(loadings[..., above] * ratios[:, None], axis=-1)
            loadings[:, level, own] = scales[:, own]
        x = np.concatenate([mode.mean, loadings], axis=1)
        predictors = integrand.design.times(x).reshape(*x.shape[:2], -1)
        return _Grid(x, predictors, integrand.contrasts(x), integrand.by_component(np.log(scales)))

    def _nodes(self, count: int) -> Iterator[tuple[slice, np.ndarray]]:
        """A few nodes at a time, each with a leading one."""
        nodes = np.insert(product(self.rule, self.axes)[0], 0, 1.0, axis=1)
        for part in chunks(len(nodes), count * self.model.terms.width, 4 * IN_CACHE):
            yield part, nodes[part]

    def _predictors(self, nodes: np.ndarray, grid: _Grid) -> np.ndarray:
        return (nodes @ grid.predictors).reshape(
            len(grid.x), len(nodes), self.model.sites.depth, -1
        )

    def _masses(self, mode: Gaussian, grid: _Grid) -> np.ndarray:
        """The log-integrand, (batch, nodes, leaves)."""
        integrand, count = mode.integrand, len(self.tree.real[-1])
        masses = np.empty((len(grid.x), self.points, count))
        for part, nodes in self._nodes(len(grid.x)):
            sites = integrand.log_sites(self._predictors(nodes, grid))
            squares = integrand.weights[:, 0] / -2 * (nodes @ grid.contrasts) ** 2
            masses[:, part] = sum_by(self.tree.leaves, np.concatenate([sites, squares], 2), count)
        # Far out in a tail the graph overflows, where there is no mass to lose.
        masses[~(masses < np.inf)] = -np.inf
        return masses

    def _sum_upward(self, masses: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each component's integral; and by level, each node's probability given those above."""
        (nodes, log_weights), tree, shares = self.rule, self.tree, []
        masses = masses.reshape(len(masses), *(self.count,) * self.axes, -1)
        sizes = [self.model.components, *map(len, tree.real)]
        for parents, real, size in reversed(
            list(zip(tree.parents, tree.real, sizes, strict=False))
        ):
            masses += log_weights[:, None] + np.outer(nodes**2 / 2, real)
            top = np.maximum(masses.max(axis=-2, keepdims=True), -1e300)
            share = np.exp(np.subtract(masses, top, out=masses), out=masses)
            total = share.sum(axis=-2, keepdims=True)
            shares.append(np.divide(share, np.maximum(total, 1e-300), out=share))
            masses = sum_by(parents, (top + np.log(total))[..., 0, :], size).copy()
        return masses, shares[::-1]

    def _gradient(
        self, mode: Gaussian, grid: _Grid, masses: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """By Fisher's identity: the expected gradient of the log-integrand."""
        integrand, model = mode.integrand, self.model
        gradient, on_predictors = np.zeros(integrand.theta.shape), np.zeros(grid.predictors.shape)
        on_contrasts, squares = np.zeros(grid.contrasts.shape), np.zeros(grid.contrasts[:, 0].shape)
        least = 1e-13 * np.abs(weights).max(axis=1)[:, None]
        for part, nodes in self._nodes(len(grid.x)):
            matters = np.abs(masses[:, part]).max(axis=2) > least
            if not (kept := matters.any(axis=0)).any():
                continue
            nodes, matters = nodes[kept], matters[:, kept, None]
            mass = masses[:, part][:, kept].take(self.tree.leaves, axis=2)
            by_site, by_square = np.split(mass, [model.sites.count], axis=2)
            slopes = integrand.pullback(self._predictors(nodes, grid), by_site, model.design.moves)
            slopes = slopes if matters.all() else [np.where(matters, x, 0.0) for x in slopes]
            gradient += slopes[0].sum(axis=1)
            on_predictors += nodes.T @ slopes[1] if model.design.moves else 0.0
            contrasts = nodes @ grid.contrasts
            on_contrasts -= nodes.T @ (by_square * contrasts)
            squares += np.sum(by_square * contrasts**2, axis=1)
        on_coefficients = integrand.design.gradient(on_predictors, grid.x)
        on_coefficients += integrand.squares.gradient(
            on_contrasts * integrand.weights[:, 0], grid.x
        )
        return gradient + integrand.chain(weights, on_coefficients, squares)
