"""Cuts the snapshot of a model of many groups down to that of one, which is then read as usual."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.sparse import flat_positions
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families.composite import core_distribution, is_custom
from pymc_occam.graph.elements import Elements
from pymc_occam.graph.numeric.program import evaluate
from pymc_occam.graph.restriction import Restriction, pick
from pymc_occam.graph.traversal import sources, substitute
from pymc_occam.pymc_model.candidate import Candidate
from pymc_occam.pymc_model.groups.distributions import DistributionParts
from pymc_occam.pymc_model.latent.constant_priors import Reading
from pymc_occam.pymc_model.likelihood import GraphLikelihood
from pymc_occam.pymc_model.read import read_snapshot
from pymc_occam.pymc_model.snapshot import FreeVariable, NamedExpression, Observed, Snapshot
from pymc_occam.pymc_model.structure.feedback import linked_arrays

_log = logging.getLogger(__name__)


class GroupReader:
    """What all the groups of a model share. `dim` is their own, if they have one.

    Attributes
    ----------
    entries
        By outcome's placeholder, the entry of each number that it holds.
    """

    def __init__(
        self, whole: GraphLikelihood, latent: Sequence[str] | None, dim: str | None
    ) -> None:
        assert isinstance(whole.source, Reading)
        self.whole, self.latent, self.dim = whole, latent, dim
        self.snapshot, self.roles = whole.source.snapshot, whole.source.potentials or {}
        # An array from which the data are cut must stay one array, so that feedback shows.
        self.linked = {x: x.type(x.name) for x in linked_arrays(whole)}
        variables = [p.variable for p in whole.layout.parameters] + self.snapshot.observed
        self.distributions = {x.value: DistributionParts(x.dist) for x in variables}
        unused = {v.value for v in self.snapshot.free} - whole.layout.values.keys()
        nodes = (x for x in self.snapshot.deterministics if dim and dim in x.dims)
        self.deterministics = [x for x in nodes if sources([x.expression]).isdisjoint(unused)]
        self.entries = {}
        numbers = whole.observed.by_outcome(np.arange(len(whole.observed.values)))
        for part, own in zip(whole.scored, numbers, strict=True):
            shape = part.outcome.observed.shape
            kept = ~np.isnan(part.outcome.by_entry(np.zeros((1, *shape)))[0])
            self.entries[part.value] = own.ravel()[kept].reshape(shape)

    @cached_property
    def graph(self) -> tuple[Elements, dict[Variable, Variable]]:
        """The graph of all that may be cut, and each expression as it stands in that."""
        whole, layout = self.whole, self.whole.layout
        outputs = [x for dist in self.distributions.values() for x in dist.arrays()]
        outputs += [part.terms for part in whole.scored if part.dist is None]
        outputs += [x.expression for x in self.deterministics]
        inputs = {x: layout.starts[x] for x in layout.values} | whole.data
        inputs |= {holder: np.asarray(x.data) for x, holder in self.linked.items()}
        graph = Elements(substitute(outputs, self.linked), whole.point, layout.starts, inputs)
        return graph, dict(zip(outputs, graph.outputs, strict=True))

    def read(
        self,
        coordinates: np.ndarray,
        entries: np.ndarray,
        theta: np.ndarray,
        position: int | None,
        prune: bool,
    ) -> Likelihood:
        """The model of the masked coordinates and entries, with the others held at `theta`.

        `position` is the group's on its dim. Without `prune`, the whole graph is still evaluated.
        """
        observed, cut = self.whole.observed, _OneGroup(self, coordinates, entries, prune)
        alone, own = cut.snapshot(theta, position)
        weights, jacobian = observed.weights[own], observed.log_jacobian[own]
        candidate = Candidate(
            None,
            potentials={x.name: self.roles[x.name] for x in alone.potentials},
            latent=self.latent,
            weights=weights if (weights != 1).any() else None,
            log_jacobian=jacobian if jacobian.any() else None,
        )
        found = read_snapshot(alone, candidate, [], self.whole.backend, False)
        # Other groups' rows, and those that the whole model is given to match another candidate.
        if (given := found.observed.scored & ~(entries & observed.scored)[own]).any():
            return found.with_observed(found.observed.conditioned_on(given))
        return found

    def __getstate__(self) -> dict[str, object]:
        return {name: x for name, x in vars(self).items() if name != "graph"}


class _OneGroup:
    """By the whole model's placeholders: the `places` of one group's elements, and its `own`."""

    def __init__(
        self, reader: GroupReader, coordinates: np.ndarray, entries: np.ndarray, prune: bool
    ) -> None:
        self.reader, self.prune, self.places = reader, prune, {}
        whole, (self.graph, self.inside) = reader.whole, reader.graph
        for parameter in whole.layout.parameters:
            variable, box = parameter.variable, parameter.box
            if (mask := coordinates[parameter.span].reshape(box.lower.shape)).any():
                core = max(_core_ndim(variable.dist), not box.elementwise)
                self.places[variable.value] = _block(mask, variable.start.shape, core)
        for part in whole.scored:
            if (mask := (entries & whole.observed.present)[reader.entries[part.value]]).any():
                core = 0 if part.dist is None else _core_ndim(part.dist)
                places = _block(mask, mask.shape, core)
                # A CustomDist's graph has been built for its number of axes.
                lost = (mask.ndim - places.ndim) * (part.dist is not None and is_custom(part.dist))
                self.places[part.value] = places.reshape((1,) * lost + places.shape)
        self.own = {x: pt.TensorType(x.dtype, y.shape)(x.name) for x, y in self.places.items()}
        self.restriction = Restriction(self.graph, self._leaf)

    def snapshot(self, theta: np.ndarray, position: int | None) -> tuple[Snapshot, np.ndarray]:
        """The group's snapshot, and for each of its entries that of the whole model."""
        reader, whole = self.reader, self.reader.whole
        free = [self._free(x) for x in reader.snapshot.free if x.value in self.places]
        outcomes = [self._observed(x) for x in reader.snapshot.observed if x.value in self.places]
        rows = {part.outcome.name: part for part in whole.scored if part.dist is None}
        potentials = [x for x in reader.snapshot.potentials if x.name not in rows]
        for name, part in rows.items():
            if (places := self.places.get(part.value)) is not None:
                potentials.append(self._named(name, (None,) * places.ndim, part.terms, places))
        shown = []
        for x in reader.deterministics:
            if position is None:
                break
            axis, inner = x.dims.index(reader.dim), self.inside[x.expression]
            places = np.asarray(self.graph.positions(inner).take(position, axis))
            shown.append(
                self._named(x.name, x.dims[:axis] + x.dims[axis + 1 :], x.expression, places)
            )

        graphs = [x.dist for x in free] + [x.dist for x in outcomes]
        graphs += [x.expression for x in potentials + shown]
        new = iter(substitute(graphs, self._stand_ins(theta)))
        alone = Snapshot(
            [replace(x, dist=next(new)) for x in free],
            [replace(x, dist=next(new)) for x in outcomes],
            [replace(x, expression=next(new)) for x in potentials],
            [replace(x, expression=next(new)) for x in shown],
            reader.snapshot.coords,
        )
        kept = (part.value for part in whole.scored if part.value in self.places)
        entries = [reader.entries[x].ravel()[self.places[x].ravel()] for x in kept]
        return alone, np.concatenate(entries)

    def _leaf(self, x: Variable, index: np.ndarray) -> Variable:
        if x in self.places and np.isin(index, self.places[x]).all():
            return pick(self.own[x], np.searchsorted(self.places[x].ravel(), index))
        return x.ravel()[index]

    def _take(self, x: Variable, index: np.ndarray) -> Variable:
        if self.prune or self.inside[x] not in self.graph.varying:
            return self.restriction.take(self.inside[x], index)
        return x.ravel()[index]

    def _named(
        self, name: str, dims: tuple[str | None, ...], x: Variable, places: np.ndarray
    ) -> NamedExpression:
        return NamedExpression(name, dims, pt.broadcast_to(self._take(x, places), places.shape))

    def _dist(self, x: FreeVariable | Observed) -> Variable:
        places, shape, core = self.places[x.value], x.value.type.shape, _core_ndim(x.dist)
        rows = (
            np.unravel_index(
                places.reshape(*places.shape[: places.ndim - core], -1)[..., 0], shape
            )[: len(shape) - core]
            if shape
            else ()
        )
        return self.reader.distributions[x.value].at(
            tuple(map(np.asarray, rows)), self._take, lambda y: self.graph.shapes[self.inside[y]]
        )

    def _dims(self, x: FreeVariable | Observed) -> tuple[str | None, ...]:
        """Those along which the group has every element."""
        places, shape = self.places[x.value], x.value.type.shape
        if not shape or len(x.dims) != len(shape):
            return (None,) * places.ndim
        along = zip(x.dims, np.unravel_index(places, shape), shape, strict=True)
        kept = [(name, length) for name, at, length in along if len(np.unique(at)) == length > 1]
        fits = tuple(length for _, length in kept) == places.shape
        return tuple(name for name, _ in kept) if fits else (None,) * places.ndim

    def _free(self, x: FreeVariable) -> FreeVariable:
        start = np.asarray(x.start.ravel()[self.places[x.value]])
        return replace(
            x, dims=self._dims(x), value=self.own[x.value], dist=self._dist(x), start=start
        )

    def _observed(self, x: Observed) -> Observed:
        places = self.places[x.value]
        try:
            dist = self._dist(x)
        except UnsupportedModelError as error:
            _log.debug("The other groups' rows are kept, and not scored: %s", error)
            self.places[x.value] = flat_positions(x.data.shape)
            self.own[x.value] = x.value
            return replace(x, dims=(None,) * x.data.ndim, present=None)
        source = x.source.ravel()[places] if self.reader.linked and x.source is not None else None
        data = np.asarray(x.data.ravel()[places])
        return Observed(x.name, self._dims(x), self.own[x.value], dist, data, None, source)

    def _stand_ins(self, theta: np.ndarray) -> dict[Variable, Variable]:
        """For whatever is still computed whole: the group's own elements among constant others."""
        whole, layout = self.reader.whole, self.reader.whole.layout
        values = evaluate(list(layout.values.values()), {layout.theta: theta})
        found = {holder: array for array, holder in self.reader.linked.items()}
        for x, value in (dict(zip(layout.values, values, strict=True)) | whole.data).items():
            if self.own.get(x) is not x:
                flat = pt.constant(np.asarray(value, dtype=x.dtype).ravel())
                flat = (
                    flat[self.places[x].ravel()].set(self.own[x].ravel()) if x in self.own else flat
                )
                found[x] = pt.specify_shape(flat.reshape(x.type.shape), x.type.shape)
        return found


def _core_ndim(dist: Variable) -> int:
    return core_distribution(dist).owner.op.ndim_supp


def _block(mask: np.ndarray, shape: tuple[int, ...], core: int) -> np.ndarray:
    """The masked elements' flat positions, with whole `core` axes. A slice keeps its shape."""
    places = flat_positions(shape)
    mask = mask.any(axis=tuple(range(len(shape) - core, mask.ndim)))
    if mask.shape != shape[: len(shape) - core]:
        raise UnsupportedModelError(
            "A variable of which only some elements are free cannot be cut down to one group. "
            "Declare the free elements as a variable of their own."
        )
    for axis, used in enumerate(map(np.unique, np.nonzero(mask)) if mask.ndim else ()):
        if len(used) == 1 and mask.take(used[0], axis).all():
            return np.asarray(places.take(used[0], axis))
    return places[mask] if mask.ndim else places
