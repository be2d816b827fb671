"""Chooses how one model's steps are normalised."""

import numpy as np

from pymc_occam.core.structure import SampleSpace
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.nml.normaliser import is_free
from pymc_occam.nml.sequential.closed_forms import Fixed, FreeTable, LinearNormal
from pymc_occam.nml.sequential.refitting import Refitting
from pymc_occam.nml.sequential.steps import Method, Steps

# Further starts for each fit of a model that may have several maxima: if it has a peak or a
# frequency to find, or few values at a step and only one order; and otherwise.
_THOROUGH, _QUICK = 4, 1


def choose_method(steps: Steps, ordered: bool, refit: bool) -> Method:
    """A closed form if there is one; otherwise refits, or without `refit` a refusal."""
    likelihood = steps.likelihood
    if not likelihood.space.size:
        return Fixed(steps)
    structure = likelihood.structure()
    if regression := structure.normal_regression():
        values = steps.observed.values[steps.observed.term_keys // 2]
        residuals, constants = (x[0, steps.terms] for x in regression.residuals(values[None]))
        basis = regression.basis[steps.terms]
        return LinearNormal(steps, basis, residuals, constants, regression.has_scale)
    space, trial = structure.sample_space()[steps.entries], steps.is_trial
    space = SampleSpace(
        np.where(trial, 0, space.lower),
        np.where(trial, steps.cells[1] - 1, space.upper),
        space.discrete,
        space.atoms,
    )
    finite = (space.discrete & np.isfinite(space.upper)).all()
    tables = structure.tables() if finite and (trial | (steps.cells[1] == 1)).all() else None
    # Rows that belong to no table have no parameter.
    covered = tables and sum(table.trials.sum() for table in tables) == len(steps.terms)
    if tables and covered and all(is_free(table, likelihood.space) for table in tables):
        return _free_table(steps, space)
    if not refit:
        raise UnsupportedModelError("Sequential NML has no closed form for this model.")
    thorough = (ordered and finite) or likelihood.space.locations
    searches = 0 if likelihood.hints.unimodal else _THOROUGH if thorough else _QUICK
    return Refitting(steps, space, structure.row_model(), searches)


def _free_table(steps: Steps, space: SampleSpace) -> FreeTable:
    """The groups are independent, so rows with one first probability are of one group."""
    likelihood = steps.likelihood
    theta = likelihood.space.generic_points([0.3, 0.3], np.random.default_rng(0))
    firsts = likelihood.terms(theta, tuple(map(np.zeros_like, likelihood.observed.data)))
    groups = np.unique(firsts[:, steps.cells[0]].round(11), axis=1, return_inverse=True)[1]
    return FreeTable(steps, groups, steps.values.astype(int), space.upper.astype(int) + 1)
