"""Pools rows of cells into groups, and splits the groups into independent tables."""

import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
import scipy.sparse
from pymc.distributions.dist_math import check_parameters
from pytensor.graph import Variable

from pymc_occam.core.differentiable import InequalityConstraints
from pymc_occam.core.hashing import combine, scramble
from pymc_occam.core.incidence import linked
from pymc_occam.core.numerics import IN_MEMORY, chunks
from pymc_occam.core.sparse import ranks_within
from pymc_occam.core.structure import LinearPredictor, MultinomialTable
from pymc_occam.graph.elements import Elements
from pymc_occam.graph.functions import GraphFunction
from pymc_occam.graph.hashing import Identities
from pymc_occam.graph.kinks import kinks
from pymc_occam.graph.linear import read_affine
from pymc_occam.graph.restriction import Restriction, pick
from pymc_occam.graph.traversal import flatten, substitute
from pymc_occam.pymc_model.likelihood import GraphLikelihood
from pymc_occam.pymc_model.parameters import Parameter
from pymc_occam.pymc_model.structure.cells import CellRows, line_names, lines_of

_log = logging.getLogger(__name__)

# Elements times coordinates, past which independent parts are not looked for.
_MOST_TRACING = 300_000_000


@dataclass(frozen=True)
class _Groups:
    """For each group: the outcome and the line that stand for it, its size and its trials."""

    outcome: np.ndarray
    line: np.ndarray
    sizes: np.ndarray
    trials: np.ndarray
    counts: list[np.ndarray]


class TableReader:
    """`limits` are the slacks of the declared constraints, by name."""

    def __init__(
        self, likelihood: GraphLikelihood, cells: list[CellRows], limits: dict[str, list[Variable]]
    ) -> None:
        layout, self.space = likelihood.layout, likelihood.space
        self.smooth = likelihood.hints.smooth
        self.cells, self.limits, self.point = cells, limits, (layout.theta, self.space.start)
        simplexes = [layout.values[p.variable.value] for p in layout.parameters if _simplex(p)]
        expressions = layout.bind([part.expression for part in cells])
        self.graph = Elements([*expressions, *simplexes], self.point, {})
        self.expressions = self.graph.outputs[: len(cells)]
        self.seeds = combine(7, np.arange(self.space.size))
        self.names = self.graph.interpret(Identities(), self.seeds[None])
        self.groups = self._pool()

    def whole(self) -> MultinomialTable:
        """All the groups as one table."""
        return self._table(np.arange(len(self.groups.line)), np.arange(self.space.size))

    def split(self, formulas: bool) -> list[MultinomialTable]:
        """Tables that share no coordinate; with `formulas`, none is marked as saturated."""
        if self.limits:
            return [self.whole()]
        sources, count = self._free_sources, len(self.groups.line)
        sources = np.zeros_like(sources) if formulas else sources
        if sources.all() and len(np.unique(sources)) == count:
            return [self._free(np.arange(count), np.arange(self.space.size))]
        if self.graph.width * self.space.size > _MOST_TRACING:
            _log.debug("The table is too large to search for independent parts.")
            return [self.whole()]
        incidence = self._incidence()
        of_group, of_coordinate = linked(incidence)
        # Named by its place within its own part, a coordinate matches its like in another part.
        places = ranks_within(of_coordinate)
        bounds = (x.astype(float).view(np.uint64) for x in (self.space.lower, self.space.upper))
        local = combine(self._group_names(combine(places, *bounds)[None])[0], self.groups.trials)
        tables = []
        for label in np.intersect1d(of_group, of_coordinate):
            groups, own = np.flatnonzero(of_group == label), np.flatnonzero(of_coordinate == label)
            if len(groups) == 1 and sources[groups[0]]:
                tables.append(self._free(groups, own))
            else:
                tables.append(self._table(groups, own, np.sort(local[groups]).tobytes()))
        return tables

    def _elements(self, expression: Variable, index: np.ndarray) -> Variable:
        """Some elements by flat position. If they are few, the others are not computed."""
        if 2 * len(np.unique(index)) > self.graph.sizes[expression]:
            return pick(expression, index).astype("float64")
        found = Restriction(self.graph, pick).take(expression, index)
        return pt.broadcast_to(found, index.shape).astype("float64")

    def _pool(self) -> _Groups:
        """Merge the rows whose probabilities have the same formula."""
        lines, names = [], []
        for cells, expression in zip(self.cells, self.expressions, strict=True):
            lines.append(lines_of(cells, self.graph.shapes[expression]))
            names.append(
                combine(line_names(cells, self.names(expression))[0, lines[-1]], cells.sizes)
            )
        outcome = np.repeat(np.arange(len(lines)), list(map(len, lines)))
        _, first, group = np.unique(np.concatenate(names), return_index=True, return_inverse=True)
        first, group = np.sort(first), np.argsort(np.argsort(first))[group]
        sizes = np.concatenate([cells.sizes for cells in self.cells])[first]
        trials = np.bincount(group, np.concatenate([c.trials for c in self.cells])).astype(int)
        starts, counts = np.cumsum(sizes) - sizes, np.zeros(sizes.sum())
        for i, cells in enumerate(self.cells):
            own = starts[group[outcome == i]]
            if cells.observed.ndim == 1:
                np.add.at(counts, own + np.clip(cells.observed, 0, cells.sizes - 1), 1)
            else:
                np.add.at(counts, own[:, None] + np.arange(cells.observed.shape[1]), cells.observed)
        used = np.flatnonzero(trials)
        by_group = [counts[starts[g] : starts[g] + sizes[g]] for g in used]
        line = np.concatenate(lines)[first]
        return _Groups(outcome[first][used], line[used], sizes[used], trials[used], by_group)

    def _group_names(self, seeds: np.ndarray) -> np.ndarray:
        known = self.graph.interpret(Identities(), seeds)
        names = np.zeros((len(seeds), len(self.groups.line)), dtype=np.uint64)
        for i, (cells, expression) in enumerate(zip(self.cells, self.expressions, strict=True)):
            own = self.groups.outcome == i
            names[:, own] = line_names(cells, known(expression))[:, self.groups.line[own]]
        return names

    def _incidence(self) -> scipy.sparse.csr_array:
        """Which groups depend on which coordinates: those whose hash changes when one's does."""
        size, plain, blocks = self.space.size, self._group_names(self.seeds[None]), []
        for part in chunks(size, self.graph.width, IN_MEMORY):
            renamed = np.arange(size)[part, None] == np.arange(size)
            names = self._group_names(np.where(renamed, scramble(self.seeds), self.seeds))
            blocks.append(scipy.sparse.csr_array(names != plain))
        return scipy.sparse.vstack(blocks).T.tocsr()

    @cached_property
    def _free_sources(self) -> np.ndarray:
        """For each group, the name of the unit interval or whole simplex that it is, or zero."""
        unit = self.seeds[(self.space.lower == 0) & (self.space.upper == 1)]
        simplexes = self.graph.outputs[len(self.cells) :]
        whole = [scramble(self.names(x)[0]).sum(axis=-1).ravel() for x in simplexes]
        sources = np.zeros(len(self.groups.line), dtype=np.uint64)
        for i, (cells, expression) in enumerate(zip(self.cells, self.expressions, strict=True)):
            own, names = self.groups.outcome == i, self.names(expression)[0]
            if cells.form in ("success", "probabilities"):
                if not cells.binary:
                    # An impossible cell adds nothing to the sum, but the formula would count it.
                    names = scramble(names).sum(axis=-1) * names.all(axis=-1)
                names = names.ravel()[self.groups.line[own]]
                known = unit if cells.binary else np.concatenate([unit[:0], *whole])
                sources[own] = np.where(np.isin(names, known), names, np.uint64(0))
        return sources

    def _free(self, groups: np.ndarray, coordinates: np.ndarray) -> MultinomialTable:
        counts = np.concatenate([np.zeros(0), *(self.groups.counts[g] for g in groups)])
        sizes, trials = self.groups.sizes[groups], self.groups.trials[groups]
        return MultinomialTable(coordinates, sizes, trials, counts, free=True)

    def _table(
        self, groups: np.ndarray, coordinates: np.ndarray, signature: bytes | None = None
    ) -> MultinomialTable:
        # The groups are already in the order of their outcomes.
        owners = self.groups.outcome[groups]
        parts = [self._part(i, groups[owners == i], coordinates) for i in np.unique(owners)]
        logs, slack, logits, kept = zip(*parts, strict=True)
        slack = [m for found in (*slack, *self.limits.values()) for m in found]
        theta, start = self.point
        own = pt.tensor("theta", dtype="float64", shape=(len(coordinates),))
        whole = own if len(coordinates) == len(start) else pt.constant(start)[coordinates].set(own)

        def function(parts: list[Variable]) -> GraphFunction:
            [expression] = substitute([flatten(parts).astype("float64")], {theta: whole})
            return GraphFunction(expression, (own, start[coordinates]), {})

        linear = None
        if all(logits):
            matrix = np.vstack([form.matrix for form in logits])
            linear = LinearPredictor(matrix, np.concatenate([form.offset for form in logits]))
        log_p, possible = function(list(logs)), np.concatenate(kept)
        plain = self._free(groups, coordinates)
        return MultinomialTable(
            coordinates,
            np.add.reduceat(possible.astype(int), plain.firsts),
            plain.trials,
            plain.counts[possible],
            log_p,
            InequalityConstraints(function(slack), (), tuple(self.limits)) if slack else None,
            smooth=self.smooth or next(kinks(log_p.expression, [own]), None) is None,
            logits=linear,
            signature=signature,
        )

    def _part(
        self, outcome: int, groups: np.ndarray, coordinates: np.ndarray
    ) -> tuple[Variable, list[Variable], LinearPredictor | None, np.ndarray]:
        """One outcome's log-probabilities, slacks and logits, and the mask of possible cells."""
        cells, expression = self.cells[outcome], self.expressions[outcome]
        lines, sizes = self.groups.line[groups], self.groups.sizes[groups]
        possible, index = np.ones(sizes.sum(), dtype=bool), lines
        if not cells.binary:
            steps = np.arange(self.graph.shapes[expression][-1])
            index = (lines[:, None] * len(steps) + steps)[steps < sizes[:, None]]
        if cells.form == "probabilities":
            possible = self.names(expression).ravel()[index] != 0
        x = self._elements(expression, index if cells.binary else index[possible])
        match cells.form:
            case "logit":
                form = read_affine(expression, self.point, np.repeat(index, 2), coordinates)
                success = np.arange(2 * len(index)) % 2 == 0
                form = form and LinearPredictor(
                    form.matrix * success[:, None], form.offset * success
                )
                return pt.stack([-pt.softplus(-x), -pt.softplus(x)], 1).ravel(), [], form, possible
            case "success":
                logs = pt.stack([pt.log(x), pt.log1p(-x)], axis=1).ravel()
                return check_parameters(logs, x >= 0, x <= 1), [x, 1 - x], None, possible
            case "softmax":
                logs = pt.special.log_softmax(x.reshape((len(lines), sizes[0])), axis=-1).ravel()
                form = read_affine(expression, self.point, index, coordinates)
                if form and (masked := np.isneginf(form.offset)).any():
                    return logs[np.flatnonzero(~masked)], [], None, ~masked
                return logs, [], form, possible
            case "probabilities":
                return check_parameters(pt.log(x), x >= 0), [x], None, possible
        return x, [], None, possible


def _simplex(parameter: Parameter) -> bool:
    """Stick-breaking is the only box of unit intervals with fewer coordinates than elements."""
    box = parameter.box
    unit = (box.lower == 0).all() and (box.upper == 1).all()
    return bool(unit and box.lower.size < parameter.variable.start.size)
