"""What a base measure means for the candidates' unit, or why it means nothing."""

from collections.abc import Mapping

import numpy as np

from pymc_occam.decision.base.transformations import UNKNOWN_TRANSFORMATION, transformation_of
from pymc_occam.decision.units import Units
from pymc_occam.dp.base import as_measure
from pymc_occam.dp.finite import FiniteMeasure
from pymc_occam.errors import IncomparableError, UnsupportedModelError, naming
from pymc_occam.likelihood.measure import BaseMeasure
from pymc_occam.likelihood.protocol import Likelihood
from pymc_occam.likelihood.sample import Kind, Outcome, Sample
from pymc_occam.likelihood.transitions import ChainLikelihood


def interpret(
    measure: BaseMeasure, likelihoods: Mapping[str, Likelihood], units: Units
) -> BaseMeasure:
    """The base as the law of the numbers in one unit."""
    for name, likelihood in likelihoods.items():
        with naming(name):
            _check_unit(name, likelihood, units)
    trials = units.name == "trial"
    measure = as_measure(measure.of_one_trial()) if trials else _coded(measure, likelihoods)
    for name, likelihood in likelihoods.items():
        with naming(name):
            _check_points(measure, likelihood.sample, units)
    return measure


def places(units: Units) -> tuple[np.ndarray, int]:
    """Each aligned entry's place within its unit, and the number of places in a whole unit."""
    alignment, count = units.alignment, len(units.counts)
    groups, entries = units.of_entry, np.arange(len(units.of_entry))
    for name in (alignment.reference, *alignment.samples):
        rows = alignment.samples[name].rows
        if np.count_nonzero(np.bincount(rows[alignment.entries[name]])) == count:
            # A row that is partly missing keeps its gaps.
            groups, entries = rows, alignment.entries[name]
            break
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
    place = np.empty(len(groups), dtype=int)
    place[order] = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    widths = sizes[groups[entries]]
    if widths.min() != widths.max():
        raise UnsupportedModelError(_meaningless("its rows differ in length"))
    return place[entries], int(widths[0])


def _meaningless(cause: str) -> str:
    return (
        f"A base measure has no meaning for this model: {cause}. Leave `prior` out, which gives "
        "the Bayesian bootstrap."
    )


def _check_unit(name: str, likelihood: Likelihood, units: Units) -> None:
    sample = likelihood.sample
    causes = {
        "the unit is a group of rows, and the base draws one observation": units.name == "group",
        "a series' steps depend on one another, and the base draws them independently": (
            not isinstance(likelihood, ChainLikelihood) and any(map(_is_series, sample.outcomes))
        ),
        "the data inside a Potential cannot be replaced": (sample.kinds == Kind.UNKNOWN).any(),
        UNKNOWN_TRANSFORMATION: transformation_of(name, units.alignment) is None,
        "some of its units are trials and others are not": units.name == "trial"
        and any(outcome.trials is None for outcome in sample.outcomes),
    }
    for cause, applies in causes.items():
        if applies:
            raise UnsupportedModelError(_meaningless(cause))


def _is_series(outcome: Outcome) -> bool:
    """A series has no terms for its first values, unlike a model that was only cut to match."""
    return bool(outcome.given.any() and not outcome.given.ravel()[outcome.term_keys // 2].any())


def _coded(measure: BaseMeasure, likelihoods: Mapping[str, Likelihood]) -> BaseMeasure:
    """A base over a chain's labels, as one over the numbers that stand for them."""
    chains = {name: x for name, x in likelihoods.items() if isinstance(x, ChainLikelihood)}
    if not chains or measure.atoms is None or measure.shape:
        return measure
    values, masses = measure.atoms
    meanings = []
    for name, x in chains.items():
        states = x.chain.states
        by_position = not measure.labelled and not any(
            isinstance(s, int | float) for s in states.tolist()
        )
        number_of = dict(zip(range(len(states)) if by_position else states, x.numbers, strict=True))
        if unknown := [label for label in values.tolist() if label not in number_of]:
            raise IncomparableError(
                f"Model {name!r}: the base measure has mass on {unknown[0]!r}, which is not among "
                "the model's states. List it in `states=`, or give as base a mapping from each "
                "state to its probability."
            )
        meanings.append([number_of[label] for label in values.tolist()])
    if any(meaning != meanings[0] for meaning in meanings):
        raise IncomparableError(
            "The base measure is over codes, but the chains list their states in different "
            "orders. Give as base a mapping from each state to its probability."
        )
    return FiniteMeasure(np.array(meanings[0]), masses)


def _check_points(measure: BaseMeasure, sample: Sample, units: Units) -> None:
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
    discrete = (sample.kinds == Kind.MASS).any() and not (sample.kinds == Kind.DENSITY).any()
    if discrete and not measure.discrete:
        raise IncomparableError(
            f"The base measure is continuous, but {sample.outcomes[0].name!r} is discrete and "
            "gives its draws zero probability. Use a discrete base."
        )
    several = any(o.trials is not None and (o.trials > 1).any() for o in sample.outcomes)
    if several and units.name == "row" and not measure.shape and measure.support == (0, 1):
        raise IncomparableError(
            "The base measure looks like that of one trial, but the unit here is the row, so it "
            "must draw a row's count, as pm.Binomial.dist(n, p) does."
        )
