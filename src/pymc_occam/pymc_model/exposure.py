"""Finds the rows whose outcome is certain whatever the parameters, as with no exposure."""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar import math as special
from pytensor.tensor.special import LogSoftmax, Softmax

from pymc_occam.core.observed import Kind, Outcome
from pymc_occam.families import family_of
from pymc_occam.families.composite import censoring_of, is_custom
from pymc_occam.graph.kinks import kinks
from pymc_occam.graph.traversal import arguments_of, dependents, op_of
from pymc_occam.pymc_model.outcomes import OutcomeTerms, StartingPoint

# A log-probability that is 0 but for the rounding of its log-gamma terms.
_ROUNDING = 1e-12
# Functions that round to their limits at a finite argument, and arguments at which none does.
_SATURATING = (
    ps.Exp | ps.Expm1 | ps.Tanh | ps.Pow | special.Sigmoid | special.Softplus | special.Erf
) | (special.Erfc | special.GammaInc | special.GammaIncC | Softmax | LogSoftmax)
_MODERATE = 3.0
# The relative moves from the start that are tried. Some may leave the support.
_SPREADS = (0.5, -0.5, 0.1, 1e-3)


def certain_entries(part: OutcomeTerms, at: StartingPoint) -> np.ndarray:
    """Mask of the scored entries that have probability 1 at every value of the parameters.

    A smooth function that is exactly 0 at points in general position is 0 everywhere, provided
    that it has not merely underflowed there.
    """
    outcome = part.outcome
    certain = np.zeros(outcome.values.shape, dtype=bool)
    if part.dist is None or family_of(part.dist).step_logp:
        return certain
    if outcome.trials is not None:
        certain |= _by_entry(outcome, outcome.trials == 0)
    if censored := censoring_of(part.dist):
        # Censored at once, at the least value that there is.
        least = family_of(censored.base).support[0]
        certain |= (outcome.kinds == Kind.RIGHT_CENSORED) & (outcome.values == least)
    masses = outcome.kinds == Kind.MASS
    if masses.any() and (sure := np.abs(_scores(outcome, at(part.terms))) < _ROUNDING).any():
        certain |= masses & _by_entry(outcome, sure & _stays_sure(part, part.dist, at))
    return certain & outcome.scored


def _stays_sure(part: OutcomeTerms, dist: Variable, at: StartingPoint) -> np.ndarray | bool:
    """Mask of the rows whose log-probability is 0 near the start. A step might hide elsewhere."""
    graphs = [part.terms] if is_custom(dist) else arguments_of(dist)
    discrete = [x for x, start in at.starts.items() if start.dtype.kind != "f"]
    if part.terms in dependents([part.terms], discrete):
        return False
    if any(True for graph in graphs for _ in kinks(graph, at.starts.keys())):
        return False
    terms = _unsaturated(part.terms, at)
    scores = [_scores(part.outcome, at.nearby(spread)(terms)) for spread in (0.0, *_SPREADS)]
    # Where no row is possible, the move has left the support.
    scores = [x for x in scores if np.isfinite(x).any()]
    return len(scores) > 1 and (np.abs(scores) < _ROUNDING).all(axis=0)


def _unsaturated(terms: Variable, at: StartingPoint) -> Variable:
    """The terms with every finite argument of a saturating function moved into its steep part."""
    moving, nodes = dependents([terms], at.starts.keys()), list(toposort([terms]))
    steep = {
        x
        for node in nodes
        if isinstance(op := op_of(node.outputs[0]), _SATURATING) and node.outputs[0] in moving
        for x in node.inputs[isinstance(op, ps.Pow) :]
    }
    new: dict[Variable, Variable] = {}

    def current(x: Variable) -> Variable:
        value = new.get(x, x)
        if x not in steep:
            return value
        moderate = pt.switch(pt.isinf(value), value, pt.clip(value, -_MODERATE, _MODERATE))
        return moderate.astype(x.dtype)

    for node in nodes:
        copy = node.clone_with_new_inputs(list(map(current, node.inputs)), strict=False)
        new |= zip(node.outputs, copy.outputs, strict=True)
    return new[terms]


def _scores(outcome: Outcome, terms: np.ndarray) -> np.ndarray:
    """The log-probability of each row."""
    data = outcome.observed[None]
    counts = outcome.counts(data)[0]
    cells = np.where(counts > 0, terms.ravel(), 0.0) * counts + outcome.log_coefficients(data)[0]
    return cells if outcome.trials is None else cells.reshape(outcome.trials.size, -1).sum(axis=1)


def _by_entry(outcome: Outcome, rows: np.ndarray) -> np.ndarray:
    entries = np.repeat(rows, outcome.observed.size // rows.size)
    return outcome.by_entry(entries[None]).reshape(outcome.values.shape) == 1
