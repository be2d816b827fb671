"""A decision for each person, or other group."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pymc_occam.api.arguments import Model, check_candidates, read_options
from pymc_occam.api.group_comparison import GroupComparison
from pymc_occam.errors import UnsupportedModelError, for_each
from pymc_occam.optimize.fit import Fit
from pymc_occam.posterior.traces import is_trace
from pymc_occam.pymc_model.bambi import is_bambi
from pymc_occam.pymc_model.candidate import Candidate
from pymc_occam.pymc_model.groups.model import GroupedGraph, StackedModel
from pymc_occam.report.records import GroupRecord
from pymc_occam.runtime import RandomSeed, Runner, check_draws, check_numbers, seed_sequence
from pymc_occam.selection.align import Alignment, align
from pymc_occam.selection.group_fits import fit_groups
from pymc_occam.selection.group_ranking import GroupRanking
from pymc_occam.selection.groups import FittedGroups
from pymc_occam.selection.penalties import PenaltyChoice, read_fit_penalty
from pymc_occam.selection.units import find_units, read_unit_labels


@np.errstate(all="ignore")
def compare_each(
    candidates: Mapping[str, Model],
    by: str | ArrayLike,
    *,
    penalty: PenaltyChoice = "aic",
    folds: int | None = None,
    mcse: float | None = None,
    draws: int = 4000,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    cores: int | None = None,
    executor: Executor | None = None,
    backend: str | None = None,
) -> GroupComparison:
    """Rank the models for each person, or other group, and say how common each model is.

    Each candidate is one model of everybody, in which each group has parameters of its own. A
    group's result is what `compare` gives on a model of that group alone.

    Parameters
    ----------
    candidates : mapping of str to pymc.Model, bambi.Model or Candidate
        Models of the same observations.
    by : str or array_like
        A dim of the observed variables or of the parameters; a column of Bambi's data; or a label
        for each row.
    penalty : str, callable or mapping, default "aic"
        As in `compare`, but not those for posteriors. ``"nml"`` and ``"fia"`` are computed once
        for all the groups with one design.
    folds : int, optional
        For ``"cv"``, the number of folds within each group.
    mcse, draws, random_seed, progressbar, cores, executor, backend
        As in `compare`.

    Returns
    -------
    GroupComparison

    Raises
    ------
    UnsupportedModelError
        If groups share a parameter, or a model has latent variables.
    IncomparableError
        If the candidates' scores are not on one scale.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_occam as oc
    >>> people, correct = {"person": ["Ada", "Bo", "Cy"]}, [11, 18, 19]
    >>> with pm.Model(coords=people) as guessing:
    ...     y = pm.Binomial("correct", 20, 0.5, observed=correct, dims="person")
    >>> with pm.Model(coords=people) as skilled:
    ...     p = pm.Uniform("p", 0.5, 1, dims="person")
    ...     y = pm.Binomial("correct", 20, p, observed=correct, dims="person")
    >>> oc.compare_each({"guessing": guessing, "skilled": skilled}, "person").best.to_dict()
    {'Ada': 'guessing', 'Bo': 'skilled', 'Cy': 'skilled'}
    """
    names = check_candidates(candidates)
    draws, seed = check_draws(draws), seed_sequence(random_seed)
    check_numbers(draws, len(names), "candidates")
    chosen, runner = read_fit_penalty(penalty, names), Runner(cores, executor, progressbar)
    if folds is not None and (chosen.name != "cv" or not isinstance(folds, Integral)):
        raise ValueError('folds must be a number of folds, and is only for penalty="cv".')
    options = read_options(mcse, folds, seed)
    for name, model in candidates.items():
        if isinstance(model, Fit) or is_trace(model):
            raise TypeError(f"Candidate {name!r} must be a model, since each group is fitted anew.")
    title = by if isinstance(by, str) else str(getattr(by, "name", None) or "group")
    by = _column(candidates, by) if isinstance(by, str) else by

    dim = by if isinstance(by, str) else None
    stacked = for_each(lambda model: StackedModel(model, dim, backend), candidates)
    units = find_units(align({name: x.whole.observed for name, x in stacked.items()}))
    alignment = units.alignment
    codes, labels = _on_dim(stacked, alignment, dim) if dim else _by_label(by, alignment)
    # A group with no observation has nothing to decide.
    used, codes = np.unique(codes, return_inverse=True)
    if len(np.unique(units.of_entry * len(used) + codes)) > units.of_entry.max() + 1:
        raise UnsupportedModelError(
            "Some observations that are scored together lie in different groups, so the groups "
            "cannot be fitted one by one. Give each row of counts, or each vector, to one group."
        )
    labels, empty = labels[used], np.delete(labels, used)
    models = for_each(
        lambda name: GroupedGraph(
            stacked[name], alignment.datasets[name], alignment.entries[name], codes, labels
        ),
        {x: x for x in names},
    )
    fitted = FittedGroups(
        models, for_each(lambda x: fit_groups(x, len(labels), runner), models), options
    )
    scores = fitted.scores(title, labels, empty, units, draws, seed)
    ranking = GroupRanking(scores, fitted.penalties(chosen, scores, runner))
    record = GroupRecord(fitted.estimates())
    return GroupComparison(ranking, record, fitted, replace(runner, executor=None))


def _column(candidates: Mapping[str, Model], name: str) -> str | pd.Series:
    """The column of that name in Bambi's data, if there is one."""
    models: list[Any] = [x.model if isinstance(x, Candidate) else x for x in candidates.values()]
    return next((x.data[name] for x in models if is_bambi(x) and name in x.data), name)


def _by_label(by: ArrayLike, alignment: Alignment) -> tuple[np.ndarray, np.ndarray]:
    """For each aligned entry a code, and the labels, in sorted order."""
    codes, labels = read_unit_labels(by, alignment, "by")
    try:
        order = np.argsort(labels)
    except TypeError:  # Labels of mixed kinds stay as they first appear.
        return codes, labels
    return np.argsort(order)[codes], labels[order]


def _on_dim(
    stacked: Mapping[str, StackedModel], alignment: Alignment, dim: str
) -> tuple[np.ndarray, np.ndarray]:
    """For each aligned entry its position on the dim, and the dim's labels."""
    for name in sorted(stacked, key=str):
        positions = stacked[name].positions()
        if positions is not None and (positions := positions[alignment.entries[name]]).min() >= 0:
            return positions, stacked[name].labels(positions.max() + 1)
    raise ValueError(
        f"by is {dim!r}, but no candidate shows which rows belong to each {dim}. Give the observed "
        f"variables that dim, as in dims={dim!r}, or give `by` as a label for each row."
    )
