"""Checks that a base measure suits the candidates' unit, and gives each a finite expected score."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from pymc_occam.core.base_measure import BaseMeasure
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import Data, Kind, ObservedData, Outcome
from pymc_occam.core.sparse import ranks_within
from pymc_occam.dp.finite import FiniteMeasure
from pymc_occam.dp.quadrature import Nodes, tail_points
from pymc_occam.dp.scipy_bases import as_measure
from pymc_occam.errors import FitError, IncomparableError, UnsupportedModelError, naming
from pymc_occam.selection.align import Alignment
from pymc_occam.selection.new_data import UNKNOWN_TRANSFORMATION, transformation_of
from pymc_occam.selection.pairing import recoded
from pymc_occam.selection.units import Units

# A mean exists below a Pareto shape of 1, but a sample finds it only below about this.
_HEAVIEST_TAIL = 0.75


def base_for_units(
    measure: BaseMeasure, likelihoods: Mapping[str, Likelihood], units: Units
) -> BaseMeasure:
    """The base as the law of the numbers in one unit."""
    for name, likelihood in likelihoods.items():
        with naming(name):
            _check_unit(name, likelihood, units)
    trials = units.name == "trial"
    measure = (
        as_measure(measure.of_one_trial())
        if trials
        else _coded(measure, likelihoods, units.alignment)
    )
    for name, likelihood in likelihoods.items():
        with naming(name):
            _check_points(measure, likelihood.observed, units)
    return measure


def places(units: Units) -> tuple[np.ndarray, int]:
    """Each aligned entry's place within its unit, and the number of places in a whole unit."""
    alignment, count = units.alignment, len(units.counts)
    groups, entries = units.of_entry, np.arange(len(units.of_entry))
    for name in (alignment.reference, *alignment.datasets):
        rows = alignment.datasets[name].rows
        if np.count_nonzero(np.bincount(rows[alignment.entries[name]])) == count:
            # A row that is partly missing keeps its gaps.
            groups, entries = rows, alignment.entries[name]
            break
    widths = np.bincount(groups)[groups[entries]]
    if widths.min() != widths.max():
        raise UnsupportedModelError(_meaningless("its rows differ in length"))
    return ranks_within(groups)[entries], int(widths[0])


def _meaningless(cause: str) -> str:
    return (
        f"A base measure has no meaning for this model: {cause}. Leave `prior` out, which gives "
        "the Bayesian bootstrap."
    )


def _check_unit(name: str, likelihood: Likelihood, units: Units) -> None:
    observed = likelihood.observed
    causes = {
        "the unit is a group of rows, and the base draws one observation": units.name == "group",
        "a series' steps depend on one another, and the base draws them independently": any(
            map(_is_series, observed.outcomes)
        ),
        "the data inside a Potential cannot be replaced": any(
            outcome.family == "Potential" for outcome in observed.outcomes
        ),
        UNKNOWN_TRANSFORMATION: transformation_of(name, units.alignment) is None,
        "some of its units are trials and others are not": units.name == "trial"
        and any(outcome.trials is None for outcome in observed.outcomes),
    }
    for cause, applies in causes.items():
        if applies:
            raise UnsupportedModelError(_meaningless(cause))


def _is_series(outcome: Outcome) -> bool:
    """A series has no terms for its first values, unlike a model that was only cut to match.

    A chain is none, since the base replaces each step's outcome and keeps its context.
    """
    given = outcome.given.ravel()
    return bool(
        given.any() and not given[outcome.term_keys // 2].any() and outcome.contexts is None
    )


def _coded(
    measure: BaseMeasure, likelihoods: Mapping[str, Likelihood], alignment: Alignment
) -> BaseMeasure:
    """A base over labels, as one over the numbers that stand for them."""
    levels = {name: x.observed.outcomes[0].levels for name, x in likelihoods.items()}
    chains = {
        name: found
        for name, found in levels.items()
        if found
        and (measure.labelled or likelihoods[name].observed.outcomes[0].contexts is not None)
    }
    if alignment.recodings and not measure.labelled:
        raise IncomparableError(
            "The base measure is over numbers, but the candidates code their categories in "
            "different ways. Give them one coding, or a base that maps labels to probabilities."
        )
    if not chains or measure.atoms is None or measure.shape:
        return measure
    values, masses = measure.atoms
    meanings = []
    for name, number_of in chains.items():
        numeric = any(isinstance(label, int | float) for label in number_of)
        if not measure.labelled and not numeric:
            number_of = dict(enumerate(number_of.values()))
        if unknown := [label for label in values.tolist() if label not in number_of]:
            raise IncomparableError(
                f"Model {name!r}: the base measure has mass on {unknown[0]!r}, which is not among "
                "the model's states. List it in `states=`, or give as base a mapping from each "
                "state to its probability."
            )
        numbers = np.array([number_of[label] for label in values.tolist()])
        meanings.append(recoded(numbers, alignment.recodings.get(name, {})).tolist())
    if any(meaning != meanings[0] for meaning in meanings):
        raise IncomparableError(
            "The base measure is over codes, but the chains list their states in different "
            "orders. Give as base a mapping from each state to its probability."
        )
    return FiniteMeasure(np.array(meanings[0]), masses)


def _check_points(measure: BaseMeasure, observed: ObservedData, units: Units) -> None:
    if measure.labelled:
        raise UnsupportedModelError(
            "The base measure is over labels, but the model observes their codes. Give the base "
            "over the codes 0, 1, 2 and so on."
        )
    expected = 1 if units.name == "trial" else places(units)[1]
    if np.prod(measure.shape, dtype=int) != expected:
        such = "pm.Categorical.dist(p)" if units.name == "trial" else "a multivariate one"
        raise IncomparableError(
            f"The base measure draws points of shape {measure.shape}, but one {units.name} of the "
            f"data has {expected} number(s). Give a base for one {units.name}"
            + (f", such as {such}." if units.name == "trial" or expected > 1 else ".")
        )
    discrete = (observed.kinds == Kind.MASS).any() and not (observed.kinds == Kind.DENSITY).any()
    if discrete and not measure.discrete:
        raise IncomparableError(
            f"The base measure is continuous, but {observed.outcomes[0].name!r} is discrete and "
            "gives its draws zero probability. Use a discrete base."
        )
    several = any(o.trials is not None and (o.trials > 1).any() for o in observed.outcomes)
    if several and units.name == "row" and not measure.shape and measure.support == (0, 1):
        raise IncomparableError(
            "The base measure looks like that of one trial, but the unit here is the row, so it "
            "must draw a row's count, as pm.Binomial.dist(n, p) does."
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
    used = likelihood.observed.counts > 0

    def scores(theta: np.ndarray, values: np.ndarray) -> np.ndarray:
        """By data set and counted term. Numbers stand for data sets that hold nothing else."""
        if values.ndim == 1:
            values = np.broadcast_to(values[:, None, None], (len(values), *nodes.values.shape[1:]))
        return likelihood.terms_at(np.tile(theta, (len(values), 1)), as_data(values))[:, used]

    constraints = likelihood.constraints
    if constraints and constraints.edges:
        if np.isfinite(measure.support).all() or _has_room(measure, scores, points):
            return points[0]
        raise IncomparableError(
            f"The support of {constraints.edges[0]!r} ends at a parameter, but the base measure "
            "has no such end, so the model gives part of it zero density. Use a bounded base."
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
        elif not nodes.sampled or _tail_index(-at_nodes.ravel()) < _HEAVIEST_TAIL:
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
        names = ", ".join(repr(outcome.name) for outcome in likelihood.observed.outcomes)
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
