"""Fits under an informative prior: each model maximises its expected log score under F_n.

The base measure keeps each unit's covariates and draws its outcome.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pymc_occam.core.base_measure import BaseMeasure
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import Data
from pymc_occam.core.sparse import flat_positions
from pymc_occam.dp.quadrature import UnitLayout, make_nodes
from pymc_occam.errors import naming
from pymc_occam.notes import FitNote
from pymc_occam.optimize.fit import Fit
from pymc_occam.optimize.optimum import Optimum
from pymc_occam.selection.augmented import Augmented
from pymc_occam.selection.new_data import (
    as_data,
    as_entries,
    censoring_limits,
    check_trials,
    counts_and_offsets,
    log_slopes,
    trial_shares,
)
from pymc_occam.selection.units import NOTABLE_ERROR, Units
from pymc_occam.selection.validate_base import base_for_units, finite_start, places

# Atoms of less mass than this lie in the far tails, where no draw ever falls.
_FAR_MASS = 1e-14


@dataclass(frozen=True)
class PseudoData:
    """The base measure as weighted data sets, in one candidate's layout.

    Attributes
    ----------
    data
        Data sets that hold the base's atoms.
    atoms, counts, offsets
        For each term of each data set: its atom, how often it occurs there, and its constant.
    start
        A point where the expected score is finite. None if there is no such point.
    """

    data: Data
    atoms: np.ndarray
    counts: np.ndarray
    offsets: np.ndarray
    start: np.ndarray | None

    def term_weights(self, weights: np.ndarray) -> np.ndarray:
        """Weights by term, (draws, data sets × terms), from those of the atoms."""
        return weights[:, self.atoms.ravel()] * self.counts.ravel()


@dataclass(frozen=True)
class DiscretisedBase:
    """A base measure as atoms that all the candidates share.

    Attributes
    ----------
    error_weights
        Other masses, whose results scatter about that of `masses` as its error does.
    size
        The number of observed units, against which a concentration is weighed.
    """

    masses: np.ndarray
    error_weights: tuple[np.ndarray, ...]
    size: float
    pseudo_data: dict[str, PseudoData]

    def of(self, name: str) -> "DiscretisedBase":
        """The part that concerns one candidate."""
        return replace(self, pseudo_data={name: self.pseudo_data[name]})

    def target(self, name: str, likelihood: Likelihood, concentration: float) -> Augmented:
        """What a candidate maximises under F_n."""
        own, weights = self.pseudo_data[name], concentration * self.masses
        counts, offsets = (weights[own.atoms] * x for x in (own.counts, own.offsets))
        return Augmented(likelihood, own.data, counts, offsets)

    def with_error_note(self, name: str, fit: Fit, concentration: float) -> Fit:
        """The fit, with a note if its integral's error would show in a printed table."""
        error = self.error(self.scores(name, fit.optimum), concentration)
        if error < NOTABLE_ERROR:
            return fit
        note = FitNote.BASE_ERROR(error=error)
        return replace(fit, optimum=replace(fit.optimum, notes=(*fit.optimum.notes, note)))

    def scores(self, name: str, optimum: Optimum) -> np.ndarray:
        """The fitted model's log score at each atom."""
        own = self.pseudo_data[name]
        terms = optimum.likelihood.terms(optimum.theta_hat[None])[0, -own.atoms.size :]
        used = own.counts.ravel() * self.masses[own.atoms.ravel()] > 0
        scores = np.where(used, terms, 0.0) * own.counts.ravel() + own.offsets.ravel()
        return np.bincount(own.atoms.ravel(), scores, len(self.masses))

    def has_remote_variance(self, scores: np.ndarray) -> bool:
        """Whether the variance of these scores lies so far out that it may have no limit."""
        squares = self.masses * (scores - self.masses @ scores) ** 2
        return bool(squares[self.masses < _FAR_MASS].sum() > 0.1 * squares.sum())

    def error(self, scores: np.ndarray, concentration: float) -> float:
        """The numerical error of the log score of a model with these scores at the atoms."""
        shifts = np.array([(masses - self.masses) @ scores for masses in self.error_weights])
        error = np.sqrt(shifts @ shifts / max(len(shifts) * (len(shifts) - 1), 1))
        return float(error * self.size * concentration / (self.size + concentration))


def discretise_base(
    measure: BaseMeasure,
    likelihoods: Mapping[str, Likelihood],
    units: Units,
    budget: int | None = None,
) -> DiscretisedBase:
    """Turn the base into weighted data sets for each candidate, on about `budget` atoms at most."""
    measure = base_for_units(measure, likelihoods, units)
    if units.name == "trial":
        return _over_trials(measure, likelihoods, units)
    place, width = places(units)

    def data_of(name: str, values: np.ndarray) -> Data:
        data = as_data(values[:, units.of_entry, place], name, units.alignment)
        return tuple(map(np.ascontiguousarray, data))

    nodes = make_nodes(measure, _layout(likelihoods, units, place, width, data_of), budget)
    node = flat_positions(nodes.weights.shape)
    pseudo_data = {}
    for name, likelihood in likelihoods.items():
        observed, data = likelihood.observed, data_of(name, nodes.values)
        # By block, since a term of no observed trials may have some under the base.
        unit = units.of_blocks(name)[observed.term_blocks]
        with naming(name):
            check_trials(observed, data)
            start = finite_start(measure, nodes, likelihood, partial(data_of, name))
        counts, offsets = counts_and_offsets(observed, data)
        if observed.log_jacobian.any():
            slopes = log_slopes(nodes.values[:, units.of_entry, place], name, units.alignment)
            scored = np.flatnonzero(counts[0])
            first_terms = scored[np.unique(unit[scored], return_index=True)[1]]
            np.add.at(offsets.T, first_terms[units.of_entry], slopes.T)
        pseudo_data[name] = PseudoData(data, node.take(unit, axis=1), counts, offsets, start)
    error_weights = tuple(weights.ravel() for weights in nodes.error_weights)
    return DiscretisedBase(
        nodes.weights.ravel(), error_weights, float(units.counts.sum()), pseudo_data
    )


def _layout(
    likelihoods: Mapping[str, Likelihood],
    units: Units,
    place: np.ndarray,
    width: int,
    data_of: Callable[[str, np.ndarray], Data],
) -> UnitLayout:
    alignment, count = units.alignment, len(units.counts)
    observed = alignment.observed
    entries = alignment.order
    values, limits = np.full((count, width), np.nan), np.empty((2, count, width))
    values[units.of_entry, place] = as_entries(observed.data, alignment.reference, alignment)[0]
    limits[:, units.of_entry, place] = censoring_limits(alignment)
    probes = np.repeat(values[[0, -1, count // 2], None], count, axis=1)
    alike = not np.isnan(values).any() and bool((limits == limits[:, :1]).all())
    return UnitLayout(
        shares=units.counts / units.counts.sum(),
        rows=observed.rows[entries[np.unique(units.of_entry, return_index=True)[1]]],
        row_count=len(observed.blocks),
        limits=limits[..., 0],
        exchangeable=alike
        and all(
            _scores_alike(name, x, units, data_of(name, probes)) for name, x in likelihoods.items()
        ),
        smooth=all(x.hints.smooth and not x.hints.mixture for x in likelihoods.values()),
    )


def _scores_alike(name: str, likelihood: Likelihood, units: Units, probes: Data) -> bool:
    """Whether every unit has the same distribution, as it does in a model with no covariates."""
    if any(outcome.trials is not None for outcome in likelihood.observed.outcomes):
        return False
    rng = np.random.default_rng(0)
    # A small step off the start shows covariates even where the priors' draws overflow.
    theta = np.vstack([likelihood.prior_draws(2, rng), likelihood.space.generic_points(1e-6, rng)])
    with np.errstate(invalid="ignore"):
        scores = np.array([units.sum_terms(name, row) for row in likelihood.terms(theta, probes)])
    same = np.allclose(scores, scores[:, :1], rtol=1e-13, atol=0, equal_nan=True)
    return bool(same and np.isfinite(scores).any())


def _over_trials(
    measure: BaseMeasure, likelihoods: Mapping[str, Likelihood], units: Units
) -> DiscretisedBase:
    """The base is the law of one trial, so it only adds counts to the terms that exist."""
    pseudo_data, masses, size = {}, np.zeros(0), 2 * len(units.of_entry)
    for name, likelihood in likelihoods.items():
        observed, atoms = likelihood.observed, units.alignment.term_keys(name)
        scored = observed.scored_terms[None]
        if name == units.alignment.reference:
            with naming(name):
                shares = trial_shares(measure, observed.outcomes) / units.n
            masses = np.array([np.bincount(atoms, share, size) for share in shares])
        start = likelihood.space.start
        pseudo_data[name] = PseudoData(
            observed.data, atoms[None], 1.0 * scored, 0.0 * scored, start
        )
    return DiscretisedBase(
        masses.mean(axis=0), tuple(masses) if len(masses) > 1 else (), units.n, pseudo_data
    )
