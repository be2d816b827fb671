"""Finds the scales of a variable whose own prior is constant, as in a non-centred model.

A *partner* of z is a variable that meets it in some operation other than a sum. It *stretches* z in
an array if its effect there can be undone by moving z, and by an amount that depends on z. An
intercept can be undone too, but by the same amount whatever z is.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from pymc_occam.families.composite import core_distribution, scale_prior_of
from pymc_occam.graph.operations import is_linear, value_inputs
from pymc_occam.graph.traversal import affine_variables, sources
from pymc_occam.pymc_model.latent.probe import (
    MANY,
    Graph,
    Probe,
    groupings,
    proportional,
)
from pymc_occam.pymc_model.snapshot import FreeVariable

# A central difference over this share of a variable's room is good to about eight digits, so a
# relative discrepancy of the second size is real.
_STEP, _DISCREPANCY = 1e-4, 1e-4
# The relative rounding error of an array, after the few operations that make it.
_ROUNDING = 1e-13
# How far z is put from its start, as a share of its room.
_SPREAD = 0.5


@dataclass
class Scaling:
    """How a variable is scaled.

    Attributes
    ----------
    redundant
        The partners that stretch it and do nothing else, so that no data could identify them.
    products
        For a standardised variable, the multiples of it in which partners stretch it, with those.
        Such a scale may have other uses, as when two sets of effects share it.
    sole
        For any other variable, likewise an array through which alone it acts. The partners are its
        scales only if their other uses are of that kind too.
    gains
        Likewise for a factor on a sum of terms, as in ``gain * (X @ z)``. It may be no scale.
    """

    redundant: set[FreeVariable] = field(default_factory=set)
    products: dict[Variable, set[FreeVariable]] = field(default_factory=dict)
    sole: dict[Variable, set[FreeVariable]] = field(default_factory=dict)
    gains: dict[Variable, set[FreeVariable]] = field(default_factory=dict)

    @property
    def scales(self) -> set[FreeVariable]:
        return self.redundant.union(*self.products.values())

    @property
    def arrays(self) -> list[Variable]:
        return [*self.products, *self.sole, *self.gains]


def meetings(graph: Graph, z: FreeVariable) -> dict[Variable, list[FreeVariable]]:
    """The arrays in which z meets partners, with those. No value is computed."""
    arrays = graph.downstream(z)
    own, found = {z.value, *arrays}, {}
    for array in arrays:
        inputs = value_inputs(array.owner)
        others = {x: vs for x in inputs if x not in own and (vs := graph.variables_in([x]))}
        partners = [v for vs in others.values() for v in vs if v.is_continuous]
        varying = [x for x in inputs if x in own or x in others]
        # A factor that holds a longer vector has that for its effects, and z for its loadings.
        longer = any(v.start.size > z.start.size and not is_packed(v) for v in partners)
        if partners and not longer and not is_linear(array.owner, varying):
            found[array] = partners
    return found


def is_packed(variable: FreeVariable) -> bool:
    """Whether it is the entries of a Cholesky factor."""
    return scale_prior_of(core_distribution(variable.dist)) is not None


def reaches(outputs: list[Variable], variable: FreeVariable, blocked: list[Variable]) -> bool:
    """Whether the outputs depend on the variable by a path through none of the blocked arrays."""
    return variable.value in sources(outputs) and variable.value in ancestors(outputs, blocked)


def find_scaling(graph: Graph, z: FreeVariable, met: dict[Variable, list[FreeVariable]]) -> Scaling:
    """What the partners in `met` do to z."""
    return _ScaleFinder(graph, z, met).scaling()


class _ScaleFinder:
    def __init__(self, graph: Graph, z: FreeVariable, met: dict[Variable, list[FreeVariable]]):
        self.graph, self.z, self.met = graph, z, met
        self.own = graph.downstream(z)
        inputs = (x for array in self.own for x in value_inputs(array.owner))
        partners = list(dict.fromkeys(v for found in met.values() for v in found))
        uses = {x for v in partners for x in (v.value, *graph.downstream(v))} | {z.value}
        around = [x for x in (*inputs, *graph.outputs) if x in uses]
        self.arrays = list(dict.fromkeys([*self.own, *around]))
        self.probe = Probe(graph, self.arrays)
        self.points = [graph.generic(z, _SPREAD, seed) for seed in (1, 2)]
        self.base = self.at({})
        self.standard = graph.is_standard(z)
        self.multiples = []
        if self.standard:
            turned = self.at({z: -2 * self.points[0]})
            self.multiples = [x for x in met if proportional(turned[x], self.base[x], -2)]
        self.partners = [v for v in partners if self._may_be_scale(v)]

    def at(self, changes: dict[FreeVariable, np.ndarray]) -> dict[Variable, np.ndarray]:
        return dict(zip(self.arrays, self.probe({self.z: self.points[0]} | changes), strict=True))

    def _may_be_scale(self, partner: FreeVariable) -> bool:
        """Of two factors of one size, only a positive one can be told for the other's scale."""
        if partner.start.size < self.z.start.size or is_packed(partner):
            return not self._is_branch(partner)
        if not (self.standard and self.graph.bounds_of(partner).signed):
            return self.standard
        mirrored = self.at({partner: -self.probe.point[partner]})
        arrays = (array for array, found in self.met.items() if partner in found)
        return not any((mirrored[array] * self.base[array] < 0).any() for array in arrays)

    def _is_branch(self, partner: FreeVariable) -> bool:
        """Whether it is a probability that mixes a few others, as a rate of guessing does."""
        if self.z.start.size >= MANY or not self.graph.bounds_of(partner).probability:
            return False
        ends = [self.base[x] for x in self.graph.outputs if x in self.own]
        mixed = not self.multiples and all(((x >= 0) & (x <= 1)).all() for x in ends)
        return mixed or self.graph.bounds_of(self.z).probability

    def scaling(self) -> Scaling:
        found, size, multiples = Scaling(), self.z.start.size, self.multiples
        # A move of one number can undo any change in another, such as a total log-likelihood.
        telling = [x for x in self.own if size > 1 or len(self.base[x]) > 1]
        sole = [x for x in telling if x in self.met]
        sole = [x for x in sole if not reaches(self.graph.outputs, self.z, [x])]
        for groups in groupings(self.z) if self.partners else ():
            labels = dict(zip(self.arrays, self.probe.labels(self.z, groups), strict=True))
            narrow = {array: own for array, own in labels.items() if own is not None}
            square = [x for x in multiples if x not in narrow and abs(len(self.base[x]) - size) < 2]
            if not square and narrow.keys().isdisjoint(self.met):
                continue
            frontier, slopes = self._frontier(narrow), self._slopes(self.z, groups.T)
            for partner, effects in self._effects():
                if set(frontier) & set(telling) and self._stretches(
                    frontier, narrow, slopes, effects
                ):
                    found.redundant.add(partner)
                for array in (x for x in dict.fromkeys(multiples + sole) if partner in self.met[x]):
                    # As many values as z has can take any move, as in `sd * (z - z.mean())`.
                    free = array in square and effects[0][array].any()
                    if free or self._stretches([array], narrow, slopes, effects):
                        kind = found.products if array in multiples else found.sole
                        kind.setdefault(array, set()).add(partner)
        if reaches(self.graph.outputs, self.z, list(found.products)):
            found.products = {}
        if self.standard and size > 1 and not found.scales:
            gains = dict(self._gains())
            found.gains = {} if reaches(self.graph.outputs, self.z, list(gains)) else gains
        return found

    def _frontier(self, narrow: dict[Variable, np.ndarray]) -> list[Variable]:
        """The last arrays before any in which groups are mixed, as by a design matrix.

        All that follows is a function of these, and of variables that have no part here.
        """
        mixed: set[Variable] = set()
        for array in self.own:
            if array not in narrow or not mixed.isdisjoint(array.owner.inputs):
                mixed.add(array)
        inputs = (x for array in self.own if array in mixed for x in value_inputs(array.owner))
        ends = dict.fromkeys([*inputs, *self.graph.outputs])
        return [x for x in ends if x in narrow and x not in mixed]

    def _effects(self) -> Iterator[tuple[FreeVariable, list[dict[Variable, np.ndarray]]]]:
        """For each element of a short partner, or all of a long one, its slopes at both points."""
        for partner in self.partners:
            elements = np.arange(partner.start.size)
            for moved in elements[:, None] if len(elements) < MANY else elements[None]:
                yield partner, [slopes for [slopes] in self._slopes(partner, moved[None])]

    def _slopes(
        self, variable: FreeVariable, moves: np.ndarray
    ) -> list[list[dict[Variable, np.ndarray]]]:
        """At each point, the arrays' changes under a small step in each row of elements."""
        value = self.probe.point[variable]
        room = self.graph.room(variable, value)
        if variable is not self.z:
            room = np.where(value == 0, room, np.minimum(room, abs(value)))

        def change(z: np.ndarray, elements: np.ndarray) -> dict[Variable, np.ndarray]:
            origin, step = z if variable is self.z else value, np.zeros(len(value))
            step[elements] = _STEP * room[elements]
            ahead, behind = (self.at({self.z: z, variable: origin + x}) for x in (step, -step))
            return {x: np.nan_to_num(ahead[x] - behind[x], posinf=0, neginf=0) for x in ahead}

        return [[change(z, elements) for elements in moves] for z in self.points]

    def _stretches(
        self,
        arrays: list[Variable],
        narrow: dict[Variable, np.ndarray],
        slopes: list[list[dict[Variable, np.ndarray]]],
        effects: list[dict[Variable, np.ndarray]],
    ) -> bool:
        """Whether a move of z undoes the effect on the arrays, and differs at the two points."""
        if not arrays or any(array not in narrow for array in arrays):
            return False

        def joined(values: dict[Variable, np.ndarray]) -> np.ndarray:
            return np.concatenate([values[array] for array in arrays])

        labels, moves = joined(narrow), []
        noise = _ROUNDING * abs(np.nan_to_num(joined(self.base), posinf=0, neginf=0))
        for columns, effect in zip(slopes, map(joined, effects), strict=True):
            move, undone = _solve_by_group(np.array([joined(x) for x in columns]), effect, labels)
            allowed = noise + _DISCREPANCY * (abs(effect) + _DISCREPANCY * abs(effect).max())
            if not (abs(effect) > noise).any() or (abs(effect - undone) > allowed).any():
                return False
            moves.append(move)
        return bool(np.linalg.norm(moves[0] - moves[1]) > 0.01 * np.linalg.norm(moves[0]))

    def _gains(self) -> Iterator[tuple[Variable, set[FreeVariable]]]:
        """Sums of z and other free terms, with the partners that can rescale them as a whole."""
        affine = affine_variables(self.own, [self.z.value])
        for array in (x for x in self.met if x in affine):
            partners, base, found = self.met[array], self.base[array], set()
            terms = {v: 0 * x for v, x in self.probe.point.items() if v not in partners}
            if np.nan_to_num(self.at(terms)[array]).any():
                continue  # `slope * (x - z[group])` has a real slope.
            largest = np.argmax(np.nan_to_num(abs(base)))
            for partner in partners:
                value = self.probe.point[partner]
                # The second move rescales a factor that is given by its logarithm.
                for moved in (self.at({partner: x})[array] for x in (1.3 * value, value + 0.3)):
                    ratio = moved[largest] / base[largest]
                    if ratio != 1 and proportional(moved, base, ratio):
                        found.add(partner)
            if found:
                yield array, found


def _solve_by_group(
    columns: np.ndarray, target: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Least squares within each label: the coefficients, (labels, columns), and the fit."""

    def sums(values: np.ndarray) -> np.ndarray:
        return np.array([np.bincount(labels + 1, row) for row in values])

    gram = np.array([sums(column * columns) for column in columns]).T
    inverse = np.linalg.pinv(gram, hermitian=True, rtol=1e-12)
    solution = (inverse @ sums(target * columns).T[..., None])[..., 0]
    return solution, (solution[labels + 1] * columns.T).sum(axis=1)
