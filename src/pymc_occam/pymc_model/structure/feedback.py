"""Models in which earlier outcomes feed later ones, as a lag or a learning rule does.

A fit may take the earlier outcomes for covariates. Other data sets may not: there they must change
too. The graph shows this when `observed` and the distribution are cut from one `pm.Data`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import apply_ancestors
from pytensor.tensor.elemwise import CAReduce

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import Data
from pymc_occam.core.sparse import flat_positions
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families import family_of
from pymc_occam.families.real import NORMAL
from pymc_occam.graph.functions import GraphFunction
from pymc_occam.graph.numeric.program import evaluate
from pymc_occam.graph.numeric.reference import perform
from pymc_occam.graph.operations import VIEWS, rearranged_inputs, value_inputs
from pymc_occam.graph.traversal import flatten, op_of, sources, substitute
from pymc_occam.pymc_model.latent.constant_priors import Reading
from pymc_occam.pymc_model.likelihood import GraphLikelihood
from pymc_occam.pymc_model.outcomes import OutcomeTerms
from pymc_occam.pymc_model.structure.repeats import find_repeat

# The steps at which an order is tested: from each on, the data are replaced.
_CUTS = 24

# By the array that outcomes are cut from, and by their names: each entry's flat position in it.
type _Links = dict[Variable, dict[str, np.ndarray]]


@dataclass(frozen=True)
class LinkedOutcomes:
    """The outcomes as functions of their own data, and the step at which each entry is drawn."""

    scored: list[OutcomeTerms]
    steps: list[np.ndarray]


class FeedbackLikelihood(GraphLikelihood):
    """Its terms follow the earlier outcomes of any data set, and it draws them step by step."""

    def __init__(self, frozen: GraphLikelihood, feedback: LinkedOutcomes) -> None:
        super().__init__(
            frozen.space,
            frozen.observed,
            frozen.layout,
            feedback.scored,
            frozen.reported,
            frozen.potentials,
            frozen._read_structure,
            frozen.backend,
        )
        self.steps, self.notes, self.declared_k = feedback.steps, frozen.notes, frozen.declared_k

    def simulate(self, theta: np.ndarray, rng: np.random.Generator) -> Data:
        """If each entry has its own random numbers, redrawing all soon reaches a fixed point."""
        data = [np.repeat(part, len(theta), axis=0) for part in self.observed.data]
        families = [family_of(part.dist) for part in self.scored]
        coupled = all(x is NORMAL or (x.cells and not x.one_trial) for x in families)
        pairs = zip(self.observed.outcomes, self.steps, strict=True)
        steps = [np.where(x.given, -1, own) if x.given.any() else own for x, own in pairs]
        seed = rng.integers(2**63)
        for step in np.unique(np.concatenate([own[own >= 0] for own in steps])):
            stream, settled = np.random.default_rng(seed) if coupled else rng, coupled
            for i, part in enumerate(self.scored):
                if coupled or (steps[i] == step).any():
                    sampler = self._once(part.value, partial(self._data_sampler, part))
                    drawn = sampler(len(theta), stream, theta, *data)
                    drawn = np.where(steps[i] >= step, drawn, data[i])
                    settled, data[i] = settled and np.array_equal(drawn, data[i]), drawn
            if settled:
                break
        return tuple(data)


def with_feedback(likelihood: Likelihood) -> Likelihood:
    """The likelihood in which earlier outcomes change with the data; itself if none feeds back."""
    if type(likelihood) is not GraphLikelihood:
        if not likelihood.observed.is_weighted and (links := _links(likelihood)):
            raise UnsupportedModelError(
                f"Earlier values of {_names(links)} feed the model, and whole sequences are not "
                "simulated where there are latent variables too. Give each person parameters of "
                "their own, or compare the models of one person."
            )
        return likelihood
    feedback = find_feedback(likelihood)
    linked = likelihood if feedback is None else FeedbackLikelihood(likelihood, feedback)
    if repeat := find_repeat(linked):
        raise UnsupportedModelError(
            f"{repeat.array} repeats earlier values of {repeat.outcome!r}, so it would differ in "
            "other data, but the graph does not show how. Cut both from one container, as in "
            'y = pm.Data("series", y), with y[:-1] in the model and observed=y[1:]. Or use '
            'penalty="snml", which takes the model as it is.'
        )
    return linked


def feeds_back(likelihood: GraphLikelihood) -> bool:
    """Whether earlier outcomes feed the model, in its graph or as an array that repeats them."""
    return bool(find_feedback(likelihood) or find_repeat(likelihood))


def linked_arrays(likelihood: Likelihood) -> list[Variable]:
    """The constants from which both some observed data and a distribution's arguments are cut."""
    return [x for x in _links(likelihood) if isinstance(x, Constant)]


def find_feedback(likelihood: GraphLikelihood) -> LinkedOutcomes | None:
    """None unless the graph shows feedback. An outcome that feeds on its own future is refused."""
    if likelihood.observed.is_repeated or not (links := _links(likelihood)):
        return None
    scored = likelihood.scored
    pasts = {part.outcome.name: part.value.type() for part in scored}
    graphs = [x for part in scored for x in (part.terms, part.dist) if x is not None]
    summaries = _summaries(graphs, links, likelihood)
    graphs = substitute(graphs, summaries)
    graphs = substitute(graphs, {x: _written(x, places, pasts) for x, places in links.items()})
    if sources(graphs).isdisjoint(pasts.values()):
        return None
    if all(part.dist is not None and not family_of(part.dist).step_logp for part in scored):
        data = likelihood.data | {pasts[p.outcome.name]: p.outcome.observed for p in scored}
        [expression] = likelihood.layout.bind([flatten(graphs[::2])])
        terms = GraphFunction(expression, likelihood.point, data, likelihood.backend)
        for steps in _orders(scored):
            if _is_causal(likelihood, terms, steps):
                new = iter(substitute(graphs, {pasts[p.outcome.name]: p.value for p in scored}))
                return LinkedOutcomes(
                    [replace(p, terms=next(new), dist=next(new)) for p in scored], steps
                )
    raise UnsupportedModelError(
        f"The data of {_names(links)} feed the model, but no order was found in which each value "
        "depends on earlier ones alone, so other data cannot be drawn. Put time on the first or "
        'the last axis, with a standard distribution for each step; or use penalty="aic" or "bic".'
    )


def _names(links: _Links) -> str:
    return ", ".join(repr(name) for places in links.values() for name in places)


def _links(likelihood: Likelihood) -> _Links:
    """The arrays of which some element is both observed and used by a distribution."""
    if not isinstance(reading := likelihood.source, Reading):
        return {}
    used = sources([observed.dist for observed in reading.snapshot.observed])
    links: _Links = {}
    for observed in reading.snapshot.observed:
        if observed.source is None or used.isdisjoint(sources([observed.source])):
            continue
        array, places = _origins(observed.source)
        for x in (x for x in used if x.owner and array in value_inputs(x.owner)):
            # Another column of the same table is an ordinary covariate.
            origin, theirs = _origins(x) if _picks(x, array) else (array, places)
            if origin is array and np.isin(theirs, places).any():
                links.setdefault(array, {})[observed.name] = places
    return links


def _picks(x: Variable, array: Variable) -> bool:
    roots = (y for y in sources(x.owner.inputs[1:]) if not y.owner)
    return rearranged_inputs(x.owner) == [array] and all(hasattr(y, "data") for y in roots)


def _origins(x: Variable) -> tuple[Variable, np.ndarray]:
    """The array of which a constant expression is a rearrangement, and its elements' positions."""
    if isinstance(op_of(x), ps.Cast | VIEWS):
        return _origins(x.owner.inputs[0])
    if x.owner and len(rearranged_inputs(x.owner)) == 1:
        array, places = _origins(x.owner.inputs[0])
        return array, np.asarray(perform(x.owner, [places, *evaluate(x.owner.inputs[1:])])[0])
    shape = np.shape(evaluate([x])[0])
    return x, flat_positions(shape)


def _summaries(
    graphs: list[Variable], links: _Links, likelihood: GraphLikelihood
) -> dict[Variable, Variable]:
    """A number made from a whole series, such as the mean that centres it, stays as it is."""
    moving = [*likelihood.layout.starts, *likelihood.data]
    least = min(own.size for places in links.values() for own in places.values())
    found = {}
    for node in apply_ancestors(graphs):
        if isinstance(node.op, CAReduce) and not node.outputs[0].ndim:
            used = sources(node.inputs)
            if used.isdisjoint(moving) and not used.isdisjoint(links):
                whole, value = evaluate([node.inputs[0], node.outputs[0]])
                if np.size(whole) >= least:
                    found[node.outputs[0]] = pt.constant(value, dtype=node.outputs[0].dtype)
    return found


def _written(
    array: Variable, places: dict[str, np.ndarray], pasts: dict[str, Variable]
) -> Variable:
    """The array with placeholders for its observed elements, of whose values no trace is left."""
    [values] = evaluate([array])
    rest = np.array(values, dtype=array.dtype).ravel()
    rest[np.concatenate([own.ravel() for own in places.values()])] = 0
    flat = pt.constant(rest)
    for name, own in places.items():
        flat = flat[own.ravel()].set(pasts[name].ravel().astype(array.dtype))
    return flat.reshape(np.shape(values))


def _orders(scored: list[OutcomeTerms]) -> Iterator[list[np.ndarray]]:
    """Time is the first or the last axis. Outcomes take turns in each step, or come one by one."""
    count, longest = len(scored), max(part.outcome.observed.size for part in scored)
    turns = list(dict.fromkeys([tuple(range(count)), tuple(reversed(range(count)))]))
    for (stride, gap), turn, axis in product([(count, 1), (1, longest)][:count], turns, (0, -1)):
        steps = []
        for place, outcome in zip(turn, (part.outcome for part in scored), strict=True):
            shape = outcome.observed.shape
            times = np.indices(shape)[: len(shape) - outcome.core_ndim]
            steps.append(
                stride * (times[axis] if len(times) else np.zeros(shape, int)) + gap * place
            )
        yield steps


def _is_causal(likelihood: GraphLikelihood, terms: GraphFunction, steps: list[np.ndarray]) -> bool:
    """Whether no term moves when the values that feed it are replaced from its own step on."""
    space, observed, rng = likelihood.space, likelihood.observed, np.random.default_rng(0)
    pairs = zip(observed.outcomes, steps, strict=True)
    of_term = np.concatenate([x.by_entry(own[None])[0][x.term_keys // 2] for x, own in pairs])
    cuts = np.quantile(of_term, np.linspace(0, 1, _CUTS), method="nearest")
    before, other = (likelihood.simulate(np.tile(space.start, (_CUTS, 1)), rng) for _ in range(2))
    after = [
        np.where(own >= cuts.reshape(-1, *(1,) * own.ndim), new, old)
        for own, new, old in zip(steps, other, before, strict=True)
    ]
    theta = space.generic_points(np.resize([0.5, 0.05], _CUTS), rng)
    old, new = (terms(theta, (*before, *past)) for past in (before, after))
    return bool(np.isclose(old, new, 1e-12, 0, equal_nan=True)[of_term <= cuts[:, None]].all())
