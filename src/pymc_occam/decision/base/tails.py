"""Whether a model's expected log score under a base measure is finite at all."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pymc_occam.dp.nodes import Nodes, tail_points
from pymc_occam.errors import FitError, IncomparableError
from pymc_occam.likelihood.measure import BaseMeasure
from pymc_occam.likelihood.protocol import Likelihood, select_data
from pymc_occam.likelihood.sample import Data

HEAVY_TAILS = (
    "The expected log score is -inf, because the base measure's tails are too heavy for this "
    "model. Use a base with lighter tails, or a model with heavier ones."
)


def finite_start(
    measure: BaseMeasure,
    nodes: Nodes,
    likelihood: Likelihood,
    as_data: Callable[[np.ndarray], Data],
) -> np.ndarray | None:
    """A point at which the expected score is finite, or None if the tails forbid any."""
    space, rng = likelihood.space, np.random.default_rng(0)
    points = np.vstack([space.start, likelihood.prior_draws(8, rng)])
    used = likelihood.sample.counts > 0

    def scores(theta: np.ndarray, values: np.ndarray) -> np.ndarray:
        """By data set and counted term. Numbers stand for data sets that hold nothing else."""
        if values.ndim == 1:
            values = np.broadcast_to(values[:, None, None], (len(values), *nodes.values.shape[1:]))
        data, thetas = as_data(values), np.tile(theta, (len(values), 1))
        parts = likelihood.chunks(len(values))
        return np.vstack(
            [likelihood.terms(thetas[i], select_data(data, i))[:, used] for i in parts]
        )

    walls = likelihood.walls
    if walls and walls.edges:
        if np.isfinite(measure.support).all() or _has_room(measure, scores, points):
            return points[0]
        raise IncomparableError(
            f"The support of {walls.edges[0]!r} ends at a parameter, but the base measure has no "
            "such end, so the model gives part of it zero density. Use a bounded base."
        )
    # A shape that is finite only when small, such as a Weibull's, may escape the priors' draws.
    shrunk = np.where(space.continuous & (space.lower == 0), points[0] * [[0.3], [0.03]], points[0])
    points = np.vstack([points, shrunk])
    valid = points[np.isfinite(likelihood.log_likelihood(points))]
    far = None
    if measure.exact and not measure.shape and measure.atoms is None:
        far, masses = tail_points(measure)
    diverges = far is not None
    for attempt, theta in enumerate(valid if len(valid) else points[:1]):
        if not attempt or (far is None and nodes.sampled):
            at_nodes = scores(theta, nodes.values)
        if not attempt:
            _refuse_zero_density(measure, likelihood, at_nodes, partial(scores, theta))
            _refuse_crowded_ends(measure, partial(scores, points[-1]))
        if far is not None:
            near, beyond = -scores(theta, far.ravel()).min(axis=1).reshape(far.shape) * masses
            if np.all(np.isfinite(near) & ((beyond < 1e-9) | (beyond < 1e-2 * near))):
                return theta
            diverges &= bool(np.any(~(beyond < 0.9 * near) & ~(beyond < 1e-9)))
        elif not nodes.sampled or _tail_index(-at_nodes.ravel()) < 0.75:
            return theta
    if diverges:
        return None
    raise FitError(
        "The log scores under the base measure are so heavy-tailed that their mean cannot be "
        "computed, and may be -inf. Use a base with lighter tails: in a prior predictive, avoid "
        "Cauchy and other very wide priors."
    )


def _has_room(
    measure: BaseMeasure,
    scores: Callable[[np.ndarray, np.ndarray], np.ndarray],
    points: np.ndarray,
) -> bool:
    """Whether the model's support is open on each side where the base's is."""
    open_sides = np.array([-1e15, 1e15])[np.isinf(measure.support)]
    return any(np.isfinite(scores(theta, open_sides)).all() for theta in points)


def _refuse_zero_density(
    measure: BaseMeasure,
    likelihood: Likelihood,
    at_nodes: np.ndarray,
    scores: Callable[[np.ndarray], np.ndarray],
) -> None:
    """A score that drops to -inf from a moderate level is an edge, and not an overflow."""
    impossible = ~(at_nodes > -np.inf)
    edge = impossible.any() and not (at_nodes[~impossible] < -1e100).any()
    if not edge and not measure.shape and not measure.discrete:
        # The base may have too little mass beyond a usual edge for any node to fall there.
        lower, upper = measure.support
        for inside, outside in ((1e-9, -1e-9), (1 - 1e-9, 1 + 1e-9)):
            within, beyond = scores(np.array([inside, outside]))
            edge |= lower < outside < upper and (np.isfinite(within) & ~(beyond > -np.inf)).any()
    if edge:
        names = ", ".join(repr(outcome.name) for outcome in likelihood.sample.outcomes)
        raise IncomparableError(
            f"The base measure has mass where {names} has zero density, so the expected log score "
            "is -inf whatever the parameters. Use a base whose support lies within the model's."
        )


def _refuse_crowded_ends(measure: BaseMeasure, scores: Callable[[np.ndarray], np.ndarray]) -> None:
    """Mass that lies within rounding error of a bound is lost if the score is steep there."""
    if measure.shape or measure.discrete or not measure.exact:
        return
    for end, inward, tail in zip(
        measure.support, (1, -1), (measure.cdf, measure.survival), strict=True
    ):
        if np.isfinite(end) and end:
            points = end + inward * np.spacing(abs(end)) * np.array([1, 1e3])
            if tail(points[0]) > 1e-5 and not (np.ptp(scores(points), axis=0) < 0.01).all():
                raise FitError(
                    f"The base measure has so much mass within rounding error of {end:g} that its "
                    "expected log score cannot be computed. Use a base that is less steep there."
                )


def _tail_index(losses: np.ndarray) -> float:
    """Hill's estimate of the Pareto shape of the largest losses; from 1 on they have no mean."""
    largest = np.sort(losses - np.median(losses))[-int(np.sqrt(len(losses))) :]
    return float(np.mean(np.log(largest[1:] / largest[0]))) if largest[0] > 0 else 0.0
