"""The interface of a base measure G, with quantiles by bisection or from a sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# A finite measure with more points than this does not list them.
MAX_LISTED_ATOMS = 1_000_000
# The sample that stands for a simulated measure: its cdf has a standard error below 0.001.
SIMULATED_POINTS = 2**18
# A tail with less mass than this is lost to rounding in any sum.
_NEGLIGIBLE_MASS = 1e-18


class Atoms(NamedTuple):
    """The distinct points of a finite measure, and their positive probabilities."""

    values: np.ndarray
    probabilities: np.ndarray


class BaseMeasure(ABC):
    """A probability distribution for one observation.

    Attributes
    ----------
    shape : tuple of int
        Shape of one point: () for a number or a label. Quantiles exist only for numbers.
    discrete : bool
        Whether all the mass lies on atoms.
    labelled : bool
        Whether points are labels, which have no order, rather than numbers.
    exact : bool
        False if `cdf` and the quantiles are estimated from draws.
    resolution : float
        The least tail probability that the quantiles tell apart from smaller ones.
    """

    shape: tuple[int, ...] = ()
    discrete: bool = False
    labelled: bool = False
    exact: bool = True
    resolution: float = 1e-300

    @abstractmethod
    def sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Draw points, of shape (size, *shape)."""

    @abstractmethod
    def cdf(self, x: ArrayLike) -> np.ndarray:
        """Give P(X <= x); for vectors, the probability that every component is."""

    def data_sets(self, count: int, rows: int, rng: np.random.Generator) -> np.ndarray | None:
        """Draw (count, rows, *shape), if the measure has its own law for each of so many rows."""
        return None

    def from_uniform(self, levels: np.ndarray) -> np.ndarray | None:
        """Turn uniform levels, (size, numbers in a point), into points, if a formula does."""
        return self.quantile(levels[:, 0]) if self.exact and not self.shape else None

    def of_one_trial(self) -> object:
        """Give the law of one trial if this is a binomial or multinomial; else the measure."""
        return self

    def survival(self, x: ArrayLike) -> np.ndarray:
        """Give P(X > x)."""
        return 1 - self.cdf(x)

    @property
    def support(self) -> tuple[float, float]:
        """Bounds on every component of a point."""
        return -np.inf, np.inf

    @property
    def atoms(self) -> Atoms | None:
        """The whole measure, if it is finite and known exactly."""
        return None

    def likely_atoms(self, most: int) -> Atoms | None:
        """`atoms`; or for counts, those that hold all the mass that matters, if `most` do."""
        if self.atoms is not None or not self.discrete or self.shape:
            return self.atoms
        mass = max(_NEGLIGIBLE_MASS, self.resolution)
        first, last = float(self.quantile(mass)), float(self.upper_quantile(mass))
        if not last - first < most:
            return None
        edges = np.arange(first - 1, last + 1)
        below, above = self.cdf(edges), self.survival(edges)
        masses = np.where(below[1:] < 0.5, np.diff(below), -np.diff(above))
        return Atoms(edges[1:][masses > 0], masses[masses > 0] / masses.sum())

    def quantile(self, q: ArrayLike) -> np.ndarray:
        """Give the least x with P(X <= x) >= q."""
        return self._invert(lambda x, q: self.cdf(x) >= q, q, self.support)

    def upper_quantile(self, q: ArrayLike) -> np.ndarray:
        """Give the least x with P(X > x) <= q, for a q too small to subtract from 1."""
        return self._invert(lambda x, q: self.survival(x) <= q, q, self.support[::-1])

    def require_numbers(self, what: str, *, scalar: bool = False) -> None:
        """Refuse `what` if the points are labels, or vectors where scalars are needed."""
        if self.labelled:
            raise TypeError(
                f"{what} needs numbers, but these are labels. Use probability(label) or "
                "expect(function), or code the labels as numbers."
            )
        if scalar and self.shape:
            raise TypeError(f"{what} needs scalars, but these points have shape {self.shape}.")

    def _invert(self, reached: Callable, q: ArrayLike, ends: tuple[float, float]) -> np.ndarray:
        self.require_numbers("A quantile", scalar=True)
        q = check_probabilities(q)
        inner = (q > 0) & (q < 1)
        x = np.where(q == 0, *map(float, ends))
        x[inner] = least_where(reached, np.maximum(q[inner], self.resolution), *self.support)
        return x


class SimulatedMeasure(BaseMeasure):
    """A measure that can only be drawn from. Its probabilities come from one fixed sample."""

    exact = False
    resolution = 1 / SIMULATED_POINTS

    @cached_property
    def _reference(self) -> np.ndarray:
        points = self.sample(SIMULATED_POINTS, np.random.default_rng(0))
        return points if self.shape else np.sort(points)

    def cdf(self, x: ArrayLike) -> np.ndarray:
        points = self._reference
        return mass_below(points, np.full(len(points), 1 / len(points)), x)

    def quantile(self, q: ArrayLike) -> np.ndarray:
        self.require_numbers("A quantile", scalar=True)
        rank = np.ceil(check_probabilities(q) * len(self._reference)).astype(int)
        return self._reference[np.maximum(rank - 1, 0)]

    def upper_quantile(self, q: ArrayLike) -> np.ndarray:
        return self.quantile(1 - check_probabilities(q))


def check_probabilities(q: ArrayLike) -> np.ndarray:
    """Return `q` as floats, or refuse it if any is outside [0, 1]."""
    q = np.asarray(q, dtype=float)
    if not ((q >= 0) & (q <= 1)).all():
        raise ValueError(f"Quantile levels must lie between 0 and 1, but got {q}.")
    return q


def as_points(x: ArrayLike, shape: tuple[int, ...]) -> tuple[np.ndarray, tuple[int, ...]]:
    """Give `x` as a list of points of the given shape, and the shape in which they were laid."""
    x = np.asarray(x)
    layout = x.shape[: max(x.ndim - len(shape), 0)]
    if x.shape != (*layout, *shape):
        raise ValueError(f"Points have shape {shape}, so an array of shape {x.shape} holds none.")
    return x.reshape(-1, *shape), layout


def mass_below(points: np.ndarray, masses: np.ndarray, x: ArrayLike) -> np.ndarray:
    """Sum the masses of the points at or below each x. Scalar points must be sorted."""
    x, layout = as_points(np.asarray(x, dtype=float), points.shape[1:])
    flat = x.reshape(len(x), np.prod(x.shape[1:], dtype=int))
    if points.ndim == 1:
        total = np.append(0, np.cumsum(masses))[np.searchsorted(points, x, side="right")]
    else:
        rows = points.reshape(len(points), -1)
        total = np.array([masses @ (rows <= corner).all(axis=1) for corner in flat])
    return np.where(np.isnan(flat).any(axis=1), np.nan, np.minimum(total, 1)).reshape(layout)


def least_where(reached: Callable, targets: np.ndarray, lower: float, upper: float) -> np.ndarray:
    """Find the least float in [lower, upper] from which `reached(x, target)` holds.

    Bisection on the floats' bit patterns, not their values, is exact at any scale in 64 steps.
    """
    lower, upper = float(lower), float(upper)
    start = min(max(0.0, lower), upper)
    low, high = np.full(len(targets), start), np.full(len(targets), start)
    with np.errstate(all="ignore"):
        # Widen gradually: some distribution functions overflow, or sum a term for each integer.
        for side, sign, bound in (low, -1, np.nextafter(lower, -np.inf)), (high, 1, upper):
            short, step = np.arange(len(targets)), 1.0
            while len(short) and side[short[0]] != bound:
                short = short[reached(side[short], targets[short]) == (sign < 0)]
                side[short] = sign * min(sign * start + step, sign * bound)
                step *= 4
        below, above = _rank(low.view(np.int64)), _rank(high.view(np.int64))
        while (below + 1 < above).any():
            middle = (below >> 1) + (above >> 1) + (below & above & 1)
            holds = reached(_rank(middle).view(float), targets) & (middle > below)
            below, above = np.where(holds, below, middle), np.where(holds, middle, above)
    return _rank(above).view(float)


def _rank(bits: np.ndarray) -> np.ndarray:
    """Turn the bits of floats into integers in the same order, and back."""
    return np.where(bits < 0, np.iinfo(np.int64).min - bits, bits)
