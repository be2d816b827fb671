"""Makes sure that each outcome written by hand is a log-probability, and finds its measure.

PyMC's own distributions are taken as they are. Any other, and any likelihood Potential, is summed
or integrated near a rough fit.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable
from scipy.special import expit

from pymc_occam.core.rows import assemble_observed
from pymc_occam.errors import OccamError, UnsupportedModelError
from pymc_occam.families.composite import covariance_of
from pymc_occam.graph.numeric.program import evaluate
from pymc_occam.graph.traversal import flatten, op_of, sources, substitute
from pymc_occam.notes import Note
from pymc_occam.optimize.maximise import maximise
from pymc_occam.optimize.optimum import find_optimum
from pymc_occam.optimize.starts import ROUGHLY
from pymc_occam.pymc_model.likelihood import GraphLikelihood
from pymc_occam.pymc_model.outcomes import OutcomeTerms, StartingPoint
from pymc_occam.pymc_model.parameters import describe_space, lay_out, read_boxes
from pymc_occam.pymc_model.snapshot import FreeVariable

# The most coordinates for which a rough fit is worth its cost.
_MOST_FITTED = 300
# The nats for each row that the points of the check give up, to be unlike the fit and each other.
_LOSSES = (0.5, 0.05)
# The least eigenvalue of a correlation matrix that is not the work of a jitter.
_SINGULAR = 1e-5
# At a point where the mean log-probability is this low, no mass or jump can be told from zero.
_UNDERFLOW = -700.0


def check_measure(
    scored: list[OutcomeTerms],
    free: list[FreeVariable],
    potentials: dict[str, Variable],
    at: StartingPoint,
) -> tuple[list[OutcomeTerms], list[Note]]:
    """The outcomes with their true kinds and any missing constants; or a refusal.

    Variables that are not in `free` stay at their starts.
    """
    for part in scored:
        _check_proper(part)
        _check_full_rank(part, at)
    if not any(part.is_handwritten for part in scored):
        return scored, []
    # Most models need none of this, and should not wait for its import.
    from pymc_occam.pymc_model.handwritten import check_handwritten

    return check_handwritten(scored, cache(partial(_points, scored, free, potentials, at)))


def _points(
    scored: list[OutcomeTerms],
    free: list[FreeVariable],
    potentials: dict[str, Variable],
    at: StartingPoint,
) -> list[Mapping[Variable, np.ndarray]]:
    """Points in general position that suit the data; and last, one with small scales and means."""
    if not free:
        return [at.starts | at.data] * 2
    moved = {variable.value for variable in free}
    held = {v: pt.constant(x).astype(v.dtype) for v, x in at.starts.items() if v not in moved}
    needed = substitute([*(part.terms for part in scored), *potentials.values()], held)
    parts = [replace(part, terms=x, dist=None) for part, x in zip(scored, needed, strict=False)]
    layout = lay_out(read_boxes(free, needed, at.starts), at.starts)
    space = describe_space(layout, flatten(needed[: len(parts)]), [], {}, at)
    observed = assemble_observed([part.outcome for part in scored], None)
    limits = dict(zip(potentials, needed[len(parts) :], strict=True))
    problem = GraphLikelihood(space, observed, layout, parts, {}, limits, NotImplemented)
    rng, weights = np.random.default_rng(0), observed.counts[None]

    def value(theta: np.ndarray) -> np.ndarray:
        return np.nan_to_num(problem.value(theta, weights), nan=-np.inf, neginf=-np.inf)

    fit = space.start[None]
    lost = not np.isfinite(value(fit)[0])
    if not lost and space.size <= _MOST_FITTED:
        fit = maximise(problem, fit, weights, settings=ROUGHLY).theta
        # A single term is a total, which may rightly be that low.
        lost = observed.n > 1 and value(fit)[0] < _UNDERFLOW * observed.n
    if lost:
        try:
            fit = find_optimum(problem).theta[None]
        except OccamError as error:
            if not np.isfinite(value(fit)[0]):
                raise NotImplementedError(
                    "no parameters were found at which it is finite"
                ) from error
    spans = [parameter.span for parameter in layout.parameters]
    targets = space.generic_points([0.5] * len(_LOSSES), rng)
    thetas = [
        _towards(value, fit[0], target, spans, loss * observed.n)
        for target, loss in zip(targets, _LOSSES, strict=True)
    ]
    room = np.minimum(space.start - space.lower, 1)
    small = np.where(np.isfinite(space.lower), space.lower + room / 10, space.start - 2)
    thetas.append(np.where(space.continuous, small, space.start))
    values = (evaluate(list(layout.values.values()), {layout.theta: theta}) for theta in thetas)
    return [at.starts | at.data | dict(zip(layout.values, x, strict=True)) for x in values]


def _towards(
    value: Callable[[np.ndarray], np.ndarray],
    fit: np.ndarray,
    target: np.ndarray,
    spans: list[slice],
    loss: float,
) -> np.ndarray:
    """Move each variable from the fit towards the target, by bisection, for its share of a loss.

    A fit may lie at infinity, where the rounding errors of a right formula would be blamed on it.
    """
    if not spans:
        return fit
    masks = np.zeros((len(spans), len(fit)), dtype=bool)
    for mask, span in zip(masks, spans, strict=True):
        mask[span] = True

    def moved(logits: np.ndarray) -> np.ndarray:
        return np.where(masks, expit(logits) * target + expit(-logits) * fit, fit)

    least, logits = value(fit[None])[0] - loss / len(spans), np.full((len(spans), 1), -32.0)
    for step in 32 / 2 ** np.arange(8):
        logits += step * (value(moved(logits + step)) >= least)[:, None]
    point = np.where(target == fit, fit, (moved(logits) * masks).sum(axis=0))
    return point if np.isfinite(value(point[None])[0]) else fit


def _check_proper(part: OutcomeTerms) -> None:
    ops = () if part.dist is None else map(op_of, sources([part.dist]))
    if any(isinstance(op, pm.Flat.rv_type | pm.HalfFlat.rv_type) for op in ops):
        raise UnsupportedModelError(
            f"The distribution of {part.outcome.name!r} is or has a Flat one, which gives data no "
            "probability. Use pm.Uniform, or leave the variable out with Candidate(var_names=...)."
        )


def _check_full_rank(part: OutcomeTerms, at: StartingPoint) -> None:
    """Refuse a Normal on a subspace, whose density is set by rounding error or by a jitter."""
    if part.dist is None or (cov := covariance_of(part.dist)) is None:
        return
    size = part.outcome.observed.shape[-1]
    data = part.outcome.observed.reshape(-1, size)

    def is_singular(matrix: np.ndarray) -> bool:
        scale = np.sqrt(np.outer(np.diag(matrix), np.diag(matrix)))
        return bool((scale > 0).all() and np.linalg.eigvalsh(matrix / scale)[0] < _SINGULAR)

    flat = len(data) > size > 1 and is_singular(np.cov(data.T))
    if flat and is_singular(at(cov).reshape(-1, size, size)[0]):
        raise UnsupportedModelError(
            f"The data and the covariance of {part.outcome.name!r} lie in a subspace, so it has no "
            "density on the whole space. Leave out of every candidate a column that the others "
            "fix, or use pm.ZeroSumNormal."
        )
