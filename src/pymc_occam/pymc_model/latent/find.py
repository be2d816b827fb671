"""Tells latent variables from parameters. Where a model can be read both ways, it is refused.

A variable is latent if its distribution has a free parameter, in its prior or as a scale applied
afterwards, or if it is a process. `constant_priors` has the rules for the remaining vectors.
"""

import logging
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from pytensor.graph import Variable

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families import family_of, parameters_of
from pymc_occam.families.composite import core_distribution, is_custom, limits_of, unwrap_custom
from pymc_occam.families.record import LOCATION, SCALE, Tail
from pymc_occam.graph.traversal import arguments_of, sources
from pymc_occam.marginal import LOO_REMEDY
from pymc_occam.pymc_model.candidate import Candidate
from pymc_occam.pymc_model.checks import is_random
from pymc_occam.pymc_model.latent.probe import (
    MANY,
    Graph,
    Probe,
    location_and_scale,
)
from pymc_occam.pymc_model.latent.processes import is_process
from pymc_occam.pymc_model.latent.scales import (
    Scaling,
    find_scaling,
    is_packed,
    meetings,
    reaches,
)
from pymc_occam.pymc_model.outcomes import (
    StartingPoint,
    score_observed,
    sort_potentials,
    starting_point,
)
from pymc_occam.pymc_model.snapshot import FreeVariable, Observed, Snapshot, reached_by
from pymc_occam.pymc_model.supports import read_support

logger = logging.getLogger(__name__)


@np.errstate(all="ignore")
def choose_latent(
    snapshot: Snapshot, candidate: Candidate, also: Collection[str] = ()
) -> tuple[list[FreeVariable], list[FreeVariable]]:
    """The variables to integrate out, and any latent ones that the user wants fixed.

    `also` names those that a comparison with other candidates makes latent.
    """
    at, roles = starting_point(snapshot), candidate.potentials or {}
    rows, others = sort_potentials(snapshot.potentials, roles, at)
    predictors = [potential.expression for potential in rows]
    predictors += [x for observed in snapshot.observed for x in _predictors(observed, at)]
    graph = Graph(snapshot.free, predictors, at)
    penalties = [x for name, x in others.items() if roles[name] == "prior"]
    noises = [x for observed in snapshot.observed if (x := _noise(observed.dist))]
    if candidate.latent is None:
        return _Classifier(graph, penalties, noises).latent(also), []
    named, found = _named(snapshot, candidate.latent, graph), []
    try:
        found = _Classifier(graph, penalties, noises).latent(also)
    except UnsupportedModelError as error:
        logger.debug("The latent variables are as named, and could not have been found: %s", error)
    return named, [variable for variable in found if variable not in named]


def _predictors(observed: Observed, at: StartingPoint) -> list[Variable]:
    """The distribution's free arguments; or its terms, if those may not show all that it does."""
    counts = [x for x in observed.dist.owner.inputs if getattr(x, "dtype", "") == "int64"]
    counts = [x for x in counts if not is_random(x)]
    arguments = [x for x in arguments_of(observed.dist) + counts if not at.is_fixed(x)]
    hidden = (sources([observed.dist]) & at.starts.keys()) - sources(arguments)
    return [score_observed(observed, at).terms] if hidden or is_custom(observed.dist) else arguments


def _noise(dist: Variable) -> list[set[Variable]]:
    """What an outcome's location depends on, and what its scale does, if it has both."""
    while limited := limits_of(dist := unwrap_custom(core_distribution(dist))):
        dist = limited.base
    by_role = dict(zip(family_of(dist).roles, parameters_of(dist), strict=False))
    known = LOCATION in by_role and SCALE in by_role
    return [sources([by_role[role]]) for role in (LOCATION, SCALE)] if known else []


def _named(snapshot: Snapshot, given: Sequence[str], graph: Graph) -> list[FreeVariable]:
    """The variables that the user has named. A Deterministic stands for the effects in it."""
    known = {variable.name: [variable] for variable in snapshot.free if not variable.imputes}
    for node in snapshot.deterministics:
        inside = graph.variables_in([node.expression])
        largest = max((variable.start.size for variable in inside), default=0)
        if len(effects := [v for v in inside if v.start.size == largest]) == 1:
            known[node.name] = effects
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"latent names {unknown[0]!r}, but the model has {list(known)}.")
    chosen = {variable for name in given for variable in known[name]}
    return reached_by(graph.outputs, [v for v in snapshot.free if v in chosen])


def ask(name: str, reason: str, latent: Sequence[str]) -> UnsupportedModelError:
    """The refusal of a variable that could be meant either way, beside others that are latent."""
    return UnsupportedModelError(
        f"{name!r} {reason}, so it may be a random effect or a fixed one. Say which: "
        f"Candidate(model, latent={[*latent, name]}) integrates it out, and "
        f"Candidate(model, latent={list(latent)}) maximises over it. Or compare the models with "
        'penalty="loo", which needs no such choice.'
    )


def is_improper(variable: FreeVariable) -> bool:
    return family_of(core_distribution(variable.dist)).tail is Tail.FLAT


class _Classifier:
    """`direct` ends in the arguments of the outcomes' distributions; `graph` in the priors' too.

    `penalties` are the Potentials that are priors, and `noises` are from `_noise`.
    """

    def __init__(
        self, direct: Graph, penalties: list[Variable], noises: list[list[set[Variable]]]
    ) -> None:
        self.direct, self.noises = direct, noises
        parents = {v: direct.variables_in([v.dist]) for v in direct.free}
        reached = set(reached_by(direct.outputs, direct.free))
        self.free = [v for v in direct.free if v in reached and not v.imputes]
        priors = [x for v in self.free if parents[v] for x in arguments_of(v.dist)]
        self.graph = Graph(direct.free, direct.outputs + priors, direct.at)
        self.penalised = set(direct.variables_in(penalties))
        for inside in (direct.variables_in([penalty]) for penalty in penalties):
            for variable in (v for v in inside if v.start.size > 1):
                parents[variable] += [v for v in inside if v not in reached]
        self.parents = parents
        self.processes = [v for v in self.free if is_process(self.graph, v)]
        self.scalings = {v: Scaling() for v in direct.free} | self._scalings()
        self.blocked = [x for found in self.scalings.values() for x in found.arrays]

    def _scalings(self) -> dict[FreeVariable, Scaling]:
        graph = self.graph
        plain = (v for v in self.free if v.is_continuous and not self.parents[v])
        met = {v: meetings(graph, v) for v in plain if v not in self.processes}
        # Effects that were declared one by one, in a loop, have a scale in common.
        scalars = {
            v: {partner for found in met[v].values() for partner in found}
            for v in met
            if v.start.size == 1 and met[v] and graph.is_standard(v)
        }
        uses = Counter(partner for partners in scalars.values() for partner in partners)

        def may_be_scaled(v: FreeVariable) -> bool:
            if v.start.size == 1:
                return any(uses[partner] > 1 for partner in scalars.get(v, ()))
            has_prior = v in self.penalised or not is_improper(v)
            return bool(met[v]) and has_prior and not graph.bounds_of(v).tied

        found = {v: find_scaling(graph, v, met[v]) for v in met if may_be_scaled(v)}
        for v, scaling in found.items():
            for array, partners in scaling.sole.items():
                if shared := {x for x in partners if self._scales_the_noise(x, v, array)}:
                    scaling.products.setdefault(array, set()).update(shared)
        for v in (v for v in self.processes if not self.parents[v]):
            found[v] = Scaling(sole={x: set(own) for x, own in meetings(graph, v).items()})
        return found

    def _scales_the_noise(self, partner: FreeVariable, z: FreeVariable, array: Variable) -> bool:
        """Whether effects on an outcome's location are in units of its noise.

        A shape that is divided by each group's mean, as a Gamma outcome's is, only looks the same.
        """
        return any(
            array in location and partner.value in scale and z.value not in scale
            for location, scale in self.noises
        )

    def latent(self, also: Collection[str]) -> list[FreeVariable]:
        verdicts = {v: v.name in also or self._is_latent(v) for v in self.free}
        governing = {scale for v in self.free if verdicts[v] for scale in self._scales(v)}
        for v in governing:
            # The scales of other effects may be a total times its shares.
            if v in verdicts and not self.parents[v] and not self.graph.is_standard(v):
                verdicts[v] = v in self.processes
        latent = [variable for variable in self.free if verdicts[variable]]
        for variable in latent:
            self._refuse_depth(variable, latent)
        used = self.direct.variables_in(self.direct.outputs + [v.dist for v in latent])
        if unclear := [v for v in used if verdicts.get(v, False) is None]:
            variable = max(unclear, key=lambda v: v.start.size)
            scaling = self.scalings[variable]
            partners = scaling.scales.union(self.parents[variable], *scaling.gains.values())
            listed = ", ".join(repr(v.name) for v in self.free if v in partners)
            tie = "has a prior that depends on" if self.parents[variable] else "is multiplied by"
            raise ask(variable.name, f"{tie} {listed}", [v.name for v in latent])
        return latent

    def _is_latent(self, variable: FreeVariable) -> bool | None:
        """None if the model does not say."""
        if variable in self.processes:
            return True
        scaling, parents = self.scalings[variable], self.parents[variable]
        partners = set(parents) or scaling.scales
        hyper = [
            v
            for v in partners.union(*scaling.sole.values())
            if v in scaling.redundant or self._is_hyper(v, variable)
        ]
        if variable.start.size == 1:
            if hyper and parents:
                support = read_support(variable, self.graph.at.starts)
                bounds = self.graph.variables_in([support.lower, support.upper])
                hyper = [parent for parent in hyper if parent not in bounds]
            if any(self._governed(v) > 1 for v in hyper):
                return True
            return None if hyper and parents else False
        # Two that the noise has too are such as a total variance and the groups' share of it.
        if hyper or len(partners) > 1:
            return True
        if partners:
            # A conjugate prior leaves a regression's coefficients fixed.
            if Probe(self.graph, self.graph.outputs).by_group(variable) is None:
                return False
            return variable.start.size >= MANY or None
        gains = (v for found in scaling.gains.values() for v in found)
        return None if any(self._is_hyper(v, variable) for v in gains) else False

    def _is_hyper(self, partner: FreeVariable, variable: FreeVariable) -> bool:
        """Whether it acts on the variable, and on the data only as a scale or through priors."""
        outputs, size = self.direct.outputs, partner.start.size
        if not reaches(outputs, partner, self.blocked):
            return True
        if size == 1 or size > MANY or not partner.is_continuous:
            return False
        # One element of a vector may be the effects' scale, and another the noise.
        scaling = self.scalings[variable]
        own = scaling.arrays or arguments_of(variable.dist)
        inside, outside = Probe(self.graph, own), Probe(self.graph, outputs, self.blocked)

        def moves(probe: Probe, element: int) -> bool:
            return partner in probe.point and any(map(np.any, probe.moved_by(partner, element)))

        return any(moves(inside, i) and not moves(outside, i) for i in range(size))

    def _scales(self, variable: FreeVariable) -> set[FreeVariable]:
        if self.parents[variable]:
            return set(self.graph.variables_in(location_and_scale(variable)[1:]))
        return self.scalings[variable].scales

    def _governed(self, hyperparameter: FreeVariable) -> int:
        """How many values have this hyperparameter."""
        return sum(
            v.start.size
            for v in self.free
            if hyperparameter
            in self.scalings[v].scales.union(self.parents[v], *self.scalings[v].sole.values())
        )

    def _refuse_depth(self, variable: FreeVariable, latent: list[FreeVariable]) -> None:
        scales = self._scales(variable)
        for scale in (v for v in self.free if v in scales):
            if 1 < variable.start.size <= scale.start.size and not is_packed(scale):
                raise UnsupportedModelError(
                    f"Each element of {variable.name!r} has its own scale in {scale.name!r}, as "
                    "under a horseshoe prior, and that cannot be integrated out reliably. "
                    f"{LOO_REMEDY} For fixed effects, pass Candidate(model, latent=[])."
                )
        if deeper := [v.name for v in latent if v in scales]:
            raise UnsupportedModelError(
                f"The scale of the random effects {variable.name!r} depends on {deeper[0]!r}, "
                f"which is random too, and that cannot be integrated out reliably. {LOO_REMEDY} "
                "Or name the variables to integrate out with Candidate(model, latent=[...])."
            )
