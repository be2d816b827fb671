"""The parameter space: a box of coordinates, and the named variables they stand for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

# Curvature is held as dense matrices, whose cost is cubic in this.
MOST_FITTED = 5_000
# An ascent that is held by a bound ends within this share of the start's distance from it.
_ARRIVED = 1e-7


@dataclass(frozen=True)
class NamedVariable:
    """A quantity that is reported on its natural scale.

    It is `derived` if it is no parameter itself, and `latent` if it moves with effects that are
    integrated out. A summary lists the variables in `shown_as` in its place, and of a `correlation`
    matrix only the part above the diagonal.
    """

    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    derived: bool = False
    latent: bool = False
    shown_as: tuple[str, ...] = ()
    correlation: bool = False


@dataclass(frozen=True, eq=False)
class Grid:
    """Values to try for one coordinate. If it is `complete`, one lies on every peak."""

    values: np.ndarray
    complete: bool = False


@dataclass(frozen=True, eq=False)
class ParameterSpace:
    """A box. Simplexes and ordered vectors are mapped onto it, so every bound is a face.

    Attributes
    ----------
    labels
        For each coordinate, the element (or else the variable) that it moves.
    choices
        The values of each coordinate that is enumerated and not climbed.
    breakpoints
        Values at which to restart a coordinate, because the likelihood breaks between them.
    locations
        Where to look for a coordinate to which no slope leads from afar, such as the centre of a
        peak or a frequency.
    variances
        The coordinates that are variances of latent variables.
    """

    lower: np.ndarray
    upper: np.ndarray
    start: np.ndarray
    labels: tuple[str, ...]
    variables: tuple[NamedVariable, ...] = ()
    coords: Mapping[str, np.ndarray] = field(default_factory=dict)
    choices: Mapping[int, np.ndarray] = field(default_factory=dict)
    breakpoints: Mapping[int, np.ndarray] = field(default_factory=dict)
    locations: Mapping[int, Grid] = field(default_factory=dict)
    variances: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return len(self.start)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(variable.name for variable in self.variables)

    @property
    def continuous(self) -> np.ndarray:
        """Mask of the coordinates that can be climbed."""
        mask = np.ones(self.size, dtype=bool)
        mask[list(self.choices)] = False
        return mask

    @property
    def joint(self) -> np.ndarray:
        """Mask of the coordinates of simplexes and the like, whose faces are no prior's bounds."""
        return np.isin(self.labels, [v.name for v in self.variables if v.shape])

    def subspace(self, own: np.ndarray) -> "ParameterSpace":
        """The box of some coordinates, with nothing else."""
        labels = tuple(self.labels[i] for i in own)
        return ParameterSpace(self.lower[own], self.upper[own], self.start[own], labels)

    def generic_points(self, spreads: ArrayLike, rng: np.random.Generator) -> np.ndarray:
        """Random points about the start, at which no coordinate has a special value such as zero.

        Each is moved by its spread, at most 1, times the room that the box leaves.
        """
        room = np.minimum(self.upper - self.start, self.start - self.lower)
        reach = np.minimum(room, 1 + np.abs(self.start)) * self.continuous
        spreads = np.reshape(spreads, (-1, 1))
        return self.start + spreads * reach * rng.uniform(-1, 1, (len(spreads), self.size))

    def onto_bounds(self, theta: np.ndarray) -> np.ndarray:
        """The points with each coordinate that has all but reached a bound put on it."""
        for bound in (self.lower, self.upper):
            reached = np.abs(theta - bound) < _ARRIVED * np.abs(self.start - bound)
            theta = np.where(reached, bound, theta)
        return theta

    def as_dataset(self, values: Mapping[str, np.ndarray]) -> xr.Dataset:
        """One value of every named variable, with its dims and coords."""
        dims = {dim for variable in self.variables for dim in variable.dims}
        return xr.Dataset(
            {v.name: (v.dims, np.array(values[v.name])) for v in self.variables},
            {dim: labels for dim, labels in self.coords.items() if dim in dims},
        )

    @property
    def complete_grids(self) -> dict[int, Grid]:
        """Those of `locations` that miss no peak, as a frequency's does."""
        return {index: grid for index, grid in self.locations.items() if grid.complete}

    def describe(self, mask: np.ndarray, most: int = 5) -> str:
        """The masked coordinates by name, for a message."""
        names = list(dict.fromkeys(self.labels[i] for i in np.flatnonzero(mask)))
        more = f" and {len(names) - most} more" if len(names) > most else ""
        return ", ".join(repr(name) for name in names[:most]) + more


def element_labels(variable: NamedVariable, coords: Mapping[str, np.ndarray]) -> list[str]:
    """ArviZ's labels for a variable's elements, such as ``beta[age]``, in C order."""
    if not variable.shape:
        return [variable.name]
    axes = [
        coords.get(dim, np.arange(length))
        for dim, length in zip(variable.dims, variable.shape, strict=True)
    ]
    return [
        f"{variable.name}[{', '.join(str(axis[i]) for axis, i in zip(axes, index, strict=True))}]"
        for index in np.ndindex(variable.shape)
    ]
