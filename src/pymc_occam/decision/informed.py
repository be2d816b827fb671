"""Fits under an informative prior: each model maximises its expected log score under F_n.

The base measure keeps each unit's covariates and draws its outcome.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from pymc_occam.decision.tails import finite_start
from pymc_occam.decision.units import Units
from pymc_occam.dp.nodes import Nodes, make_nodes
from pymc_occam.errors import IncomparableError, UnsupportedModelError, naming
from pymc_occam.likelihood.augmented import Augmented
from pymc_occam.likelihood.fit import Fit
from pymc_occam.likelihood.measure import BaseMeasure
from pymc_occam.likelihood.protocol import Likelihood
from pymc_occam.likelihood.sample import Data, Kind


@dataclass(frozen=True)
class Imagined:
    """The base measure as one candidate sees it.

    Attributes
    ----------
    data, shares
        Data sets, and each of their terms' share of the base's mass.
    atoms
        For each of those terms, the atom of the base that it belongs to; -1 if none.
    start
        A point where the expected score is finite. None if there is no such point.
    """

    data: Data
    shares: np.ndarray
    atoms: np.ndarray
    start: np.ndarray | None

    def scores(self, fit: Fit, count: int) -> np.ndarray:
        """The fitted model's log score at each atom of the base."""
        target = fit.optimum.likelihood
        terms = target.terms(fit.optimum.theta[None])[0, len(fit.terms) :]
        used = self.atoms.ravel() >= 0
        return np.bincount(self.atoms.ravel()[used], terms[used], count)


@dataclass(frozen=True)
class Base:
    """A base measure as atoms that all the candidates share."""

    masses: np.ndarray
    nodes: Nodes | None
    imagined: dict[str, Imagined]

    def error(self, scores: np.ndarray) -> float:
        """The numerical error of a model's mean score under the base."""
        return (
            0.0
            if self.nodes is None
            else self.nodes.error(scores.reshape(self.nodes.weights.shape))
        )


def imagine(measure: BaseMeasure, likelihoods: Mapping[str, Likelihood], units: Units) -> Base:
    """Lay the base over the units."""
    for name, likelihood in likelihoods.items():
        with naming(name):
            _check_meaning(measure, likelihood, units)
    if units.name == "trial":
        return _over_trials(measure, likelihoods, units)
    exchangeable = all(
        _is_exchangeable(name, likelihood, units) for name, likelihood in likelihoods.items()
    )
    nodes = make_nodes(measure, len(units.counts), exchangeable)
    imagined = {}
    for name, likelihood in likelihoods.items():
        data = _as_data(nodes.values, name, units)
        atoms = np.arange(nodes.weights.size).reshape(nodes.weights.shape)[:, units.of_term[name]]
        shares = np.where(units.of_term[name] >= 0, nodes.weights.ravel()[atoms], 0.0)
        with naming(name):
            start = finite_start(
                measure, nodes, likelihood, partial(_as_data, name=name, units=units)
            )
        imagined[name] = Imagined(data, shares, np.where(shares > 0, atoms, -1), start)
    return Base(nodes.weights.ravel(), nodes, imagined)


def fit_informed(
    likelihood: Likelihood,
    imagined: Imagined,
    concentration: float,
    start: np.ndarray | None = None,
) -> Fit:
    """The fit under F_n. `imagined.start` must not be None."""
    target = Augmented(likelihood, imagined.data, concentration * imagined.shares, concentration)
    return Fit.of(likelihood, imagined.start if start is None else start, target)


def _check_meaning(measure: BaseMeasure, likelihood: Likelihood, units: Units) -> None:
    sample = likelihood.sample
    sizes = np.bincount(units.of_entry)
    mixed = sample.by_trial and any(outcome.trials is None for outcome in sample.outcomes)
    causes = {
        "the unit is a group of rows, and the base draws one observation": units.name == "group",
        "a series' steps depend on one another, and the base draws them independently": any(
            outcome.given.any() for outcome in sample.outcomes
        ),
        "the data inside a Potential cannot be replaced": (sample.kinds == Kind.UNKNOWN).any(),
        "the transformation behind `log_jacobian` is not known": sample.log_jacobian.any(),
        "its counts of trials are not reweighted trial by trial here": mixed
        or (units.name != "trial" and any(o.trials is not None for o in sample.outcomes)),
        "its rows differ in length": units.name != "trial" and sizes.min() != sizes.max(),
    }
    for cause, applies in causes.items():
        if applies:
            raise UnsupportedModelError(
                f"A base measure has no meaning for this model: {cause}. Leave `prior` out, which "
                "gives the Bayesian bootstrap."
            )
    if measure.labelled:
        raise UnsupportedModelError(
            "The base measure is over labels, but the model observes their codes. Give the base "
            "over the codes 0, 1, 2 and so on."
        )
    expected = 1 if units.name == "trial" else sizes[0]
    if np.prod(measure.shape, dtype=int) != expected:
        raise IncomparableError(
            f"The base measure draws points of shape {measure.shape}, but one {units.name} of the "
            f"data has {expected} number(s). Give a base for one {units.name}."
        )
    if (
        not measure.discrete
        and not (sample.kinds == Kind.DENSITY).any()
        and (sample.kinds == Kind.MASS).any()
    ):
        raise IncomparableError(
            f"The base measure is continuous, but {sample.outcomes[0].name!r} is discrete and "
            "gives its draws zero probability. Use a discrete base."
        )


def _over_trials(measure: BaseMeasure, likelihoods: Mapping[str, Likelihood], units: Units) -> Base:
    """The base is the law of one trial, so it only adds counts to the terms that exist."""
    imagined, masses = {}, np.zeros(0)
    for name, likelihood in likelihoods.items():
        sample, shares = likelihood.sample, []
        for outcome in sample.outcomes:
            assert outcome.trials is not None
            categories = (
                np.arange(outcome.observed.shape[-1]) if outcome.core_ndim else np.array([1, 0])
            )
            probabilities = measure.cdf(categories + 0.25) - measure.cdf(categories - 0.25)
            if not measure.discrete or abs(probabilities.sum() - 1) > 1e-9:
                raise IncomparableError(
                    f"Model {name!r}: the unit of {outcome.name!r} is the trial, with outcomes "
                    f"0 to {len(categories) - 1}, but the base measure has mass elsewhere, where "
                    "the model gives zero probability. Give the base of one trial, such as "
                    "pm.Bernoulli.dist(0.5)."
                )
            share = np.outer(outcome.trials, probabilities).ravel() * outcome.scored_terms
            shares.append(share / units.n)
        share = np.concatenate(shares)
        position = np.zeros(len(sample.values), dtype=int)
        position[units.alignment.entries[name]] = np.arange(len(units.of_entry))
        atoms = 2 * position[sample.term_keys // 2] + sample.term_keys % 2
        masses = np.bincount(atoms, share, 2 * len(units.of_entry))
        start = likelihood.space.start
        imagined[name] = Imagined(sample.data, share[None], np.where(share > 0, atoms, -1), start)
    return Base(masses, None, imagined)


def _as_data(values: np.ndarray, name: str, units: Units) -> Data:
    """A candidate's data sets, from outcomes by unit: (data sets, units, numbers in a unit)."""
    sample, entries = units.alignment.samples[name], units.alignment.entries[name]
    by_unit = entries[np.argsort(units.of_entry, kind="stable")]
    source = np.full(len(sample.values), -1)
    source[by_unit] = np.arange(len(by_unit))
    flat, data = values.reshape(len(values), -1), []
    for outcome, index in zip(sample.outcomes, sample.by_outcome(source), strict=True):
        # PyMC may have cut the missing entries out of the variable.
        kept = (
            index if index.shape == outcome.observed.shape else index[outcome.kinds != Kind.MISSING]
        )
        kept = kept.reshape(outcome.observed.shape)
        part = np.where(kept >= 0, flat[:, kept], outcome.observed)
        if outcome.censoring is not None:
            part = np.clip(part, *outcome.censoring)
        if outcome.observed.dtype.kind != "f":
            # No count is negative, so this stands for any value that is not a whole number.
            part = np.where(part % 1 == 0, part, -(2**40)).astype(outcome.observed.dtype)
        data.append(part)
    return tuple(data)


def _is_exchangeable(name: str, likelihood: Likelihood, units: Units) -> bool:
    """Whether every unit has the same distribution, as it does in a model with no covariates."""
    sample = likelihood.sample
    observed = sample.values[units.alignment.entries[name]][
        np.argsort(units.of_entry, kind="stable")
    ]
    observed = observed.reshape(len(units.counts), -1)
    probes = np.broadcast_to(observed[[0, -1, len(observed) // 2], None], (3, *observed.shape))
    theta = np.vstack([likelihood.prior_draws(2, np.random.default_rng(0)), likelihood.space.start])
    # A small step off the start shows covariates even where the priors' draws overflow.
    theta[-1] += 1e-6 * likelihood.space.continuous * np.sin(np.arange(1, theta.shape[1] + 1))
    terms = likelihood.terms(theta, _as_data(probes, name, units))
    with np.errstate(invalid="ignore"):
        scores = np.array([units.sum_terms(name, row) for row in terms])
    same_limits = all(
        np.unique(limit).size == 1 for o in sample.outcomes for limit in o.censoring or ()
    )
    return same_limits and np.allclose(scores, scores[:, :1], rtol=1e-13, atol=0, equal_nan=True)
