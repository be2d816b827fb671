"""Observed counts and fitted probabilities by cell, for a model's divergence from the data.

A *stratum* is a set of rows with one fitted distribution, and a *cell* an outcome within one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pymc_occam.core.base_measure import BaseMeasure
from pymc_occam.core.columns import read_frame, read_rows
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.lookup import read_labels
from pymc_occam.core.observed import Kind
from pymc_occam.dp.cells import listed
from pymc_occam.dp.data import as_rows, tie_rows
from pymc_occam.dp.process import ConjugateProcess
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.optimize.fit import Fit
from pymc_occam.selection.align import align
from pymc_occam.selection.candidates import check_prior
from pymc_occam.selection.new_data import as_data, counts_and_offsets, trial_shares
from pymc_occam.selection.units import Units, find_units
from pymc_occam.selection.validate_base import base_for_units, places

MOST_CELLS = 50_000_000
_NAME = "model"


class FittedCells(NamedTuple):
    """By cell: its Dirichlet parameter, its fitted log-probability and its stratum."""

    counts: np.ndarray
    log_probabilities: np.ndarray
    strata: np.ndarray


def fitted_cells(fit: Fit, prior: ConjugateProcess | None, given: ArrayLike | None) -> FittedCells:
    """The cells of the fit's own data. `given` splits the strata further."""
    likelihood, units = _discrete(fit.likelihood)
    observed = likelihood.observed
    length = 0 if given is None else len(read_rows(given, "given"))
    by_copy = length == observed.n > len(observed.rows)
    if observed.is_weighted and (by_copy or units.name == "trial"):
        likelihood, units = _discrete(likelihood.repeated())
    concentration, base = check_prior(prior), None
    if prior is not None and prior.base is not None and concentration:
        base = base_for_units(prior.base, {_NAME: likelihood}, units)
    if units.name == "trial":
        counts, pseudo_data, log_q = _by_trial(fit, likelihood, base)
    else:
        counts, pseudo_data, log_q = _by_row(fit, likelihood, units, base)
    keys = [np.round(log_q, 10)]
    if (contexts := likelihood.observed.outcomes[0].contexts) is not None:
        keys.append(contexts[:, None])
    elif units.name == "trial" and (counts.sum(axis=1) > 1).any():
        # Whoever kept rows of trials apart means them to be conditions.
        keys.append(np.arange(len(counts))[:, None])
    if given is not None:
        keys.append(_read_given(given, likelihood, units))
    strata, firsts = tie_rows(np.hstack(keys))
    if len(firsts) > max(1, units.n / 2):
        raise UnsupportedModelError(
            f"The {units.n:,} observations fall into {len(firsts):,} patterns of covariates, too "
            "many to show how the outcome varies within one. Bin the covariates, or use `compare` "
            "against a more flexible model."
        )
    totals = np.zeros((len(firsts), counts.shape[1]))
    np.add.at(totals, strata, counts + concentration * pseudo_data)
    return FittedCells(
        totals.ravel(), log_q[firsts].ravel(), np.arange(len(firsts)).repeat(counts.shape[1])
    )


def log_probabilities(fit: Fit, points: np.ndarray) -> np.ndarray:
    """The fitted log-probability of any outcomes, for a model whose rows are all alike."""
    likelihood, units = _discrete(fit.likelihood)
    outcome = likelihood.observed.outcomes[0]
    # Numbers are a chain's own states, but the codes of any other model's categories.
    if (number_of := outcome.levels) and (outcome.contexts is not None or points.dtype == object):
        points = np.array([number_of.get(label, np.nan) for label in points.tolist()])
    if points.dtype == object:
        raise ValueError("The data are labels, but the model observes numbers. Give the codes.")
    if units.name != "trial":
        if as_rows(points).shape[1] != (width := places(units)[1]):
            raise ValueError(f"Each row of the model has {width} number(s), but not of the data.")
        log_q = _scores(fit, likelihood, units, as_rows(points).astype(float))
        if np.allclose(log_q, log_q[:1], rtol=0, atol=1e-10):
            return log_q[0]
    raise UnsupportedModelError(
        "The model's rows have covariates or trials, so it is no one distribution to set beside "
        "other data. Call kl_divergence(fit), which uses the model's own rows."
    )


def _discrete(likelihood: Likelihood) -> tuple[Likelihood, Units]:
    likelihood = likelihood.by_row()
    observed = likelihood.observed
    if (observed.kinds[observed.scored] != Kind.MASS).any():
        raise UnsupportedModelError(
            "The divergence from a fitted model needs discrete, uncensored data: F is discrete, "
            "so its divergence from a density is infinite. Use `compare` to rank such models."
        )
    units = find_units(align({_NAME: observed}))
    mixed = len({outcome.trials is None for outcome in observed.outcomes}) > 1
    if units.name == "group" or mixed:
        raise UnsupportedModelError(
            "The divergence from a fitted model needs independent rows of one kind, but this "
            "model has groups, or mixes trials with other rows. Use `compare` to rank it."
        )
    return likelihood, units


def _by_row(
    fit: Fit, likelihood: Likelihood, units: Units, base: BaseMeasure | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Counts, the base's masses and fitted log-probabilities, each (rows, outcomes)."""
    place, width = places(units)
    rows = len(units.counts)
    points, masses = np.zeros((rows, width)), np.zeros(rows)
    points[units.of_entry, place] = likelihood.observed.values[units.alignment.entries[_NAME]]
    if base is not None:
        atoms = listed(base)
        points = np.vstack([points, as_rows(atoms.values)])
        masses = np.append(masses, atoms.probabilities)
    codes, firsts = tie_rows(points)
    log_q = _scores(fit, likelihood, units, points[firsts])
    counts = codes[:rows, None] == np.arange(len(firsts))
    copies = units.counts[:, None]
    return counts * copies, np.bincount(codes, masses) * copies / copies.sum(), log_q


def _scores(fit: Fit, likelihood: Likelihood, units: Units, points: np.ndarray) -> np.ndarray:
    rows, place = len(units.counts), places(units)[0]
    if rows * len(points) > MOST_CELLS:
        raise UnsupportedModelError(
            f"{len(points):,} outcomes for each of {rows:,} rows are past the limit of "
            f"{MOST_CELLS:,} cells. Bin the outcomes."
        )
    theta, scores = fit.optimum.diagnosis.theta_hat[None], []
    for part in likelihood.chunks(len(points)):
        data = as_data(points[part][:, place], _NAME, units.alignment)
        terms = likelihood.terms(theta.repeat(len(data[0]), axis=0), data)
        terms = terms + counts_and_offsets(likelihood.observed, data)[1]
        scores += [units.sum_terms(_NAME, row) for row in np.where(np.isnan(terms), -np.inf, terms)]
    return np.transpose(scores)


def _by_trial(
    fit: Fit, likelihood: Likelihood, base: BaseMeasure | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    observed, [terms] = likelihood.observed, likelihood.terms(fit.optimum.diagnosis.theta_hat[None])
    shares = np.zeros(len(observed.counts))
    if base is not None:
        shares = trial_shares(base, observed.outcomes).mean(axis=0) / observed.n
    rows = observed.term_blocks
    _, firsts, row_of = np.unique(rows, return_index=True, return_inverse=True)
    columns = np.arange(len(rows)) - firsts[row_of]
    table = np.zeros((3, rows.max() + 1, columns.max() + 1))
    table[:, rows, columns] = observed.counts, shares, terms
    counts, pseudo_data, log_q = table[:, table[0].any(axis=1)]
    return counts, pseudo_data, log_q


def _read_given(given: ArrayLike, likelihood: Likelihood, units: Units) -> np.ndarray:
    """Codes, (rows, variables), for the rows that are scored."""
    observed, columns = likelihood.observed, read_frame(given)
    if columns is None:
        table = read_rows(given, "given")
        several = table.raw.ndim == 2 and table.raw.shape != observed.outcomes[0].source.shape
        columns = [table.column(i) for i in range(table.raw.shape[1])] if several else None
    variables: Sequence[object] = columns or (given,)
    codes = np.stack([read_labels(x, "given", observed)[0] for x in variables], axis=1)
    entries = units.alignment.entries[_NAME]
    return codes[entries[np.unique(observed.rows[entries], return_index=True)[1]]]
