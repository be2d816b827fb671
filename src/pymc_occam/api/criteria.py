"""Every criterion side by side."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from pymc_occam.api.arguments import Model, check_candidates, check_folds, read_all, read_options
from pymc_occam.api.traces import check_traces, trace_of_model
from pymc_occam.core.observed import ObservedData
from pymc_occam.errors import OccamError
from pymc_occam.notes import Note
from pymc_occam.optimize.fit import Fit
from pymc_occam.posterior.traces import Trace, is_trace
from pymc_occam.pymc_model.candidate import Candidate
from pymc_occam.report.criteria_table import Criteria
from pymc_occam.runtime import RandomSeed, Runner, seed_sequence
from pymc_occam.selection.candidates import fit_all, prepare, score_candidates, successful
from pymc_occam.selection.columns import Criterion, fitted_column, posterior_column, trace_columns
from pymc_occam.selection.penalties import (
    PENALTIES,
    FitPenalty,
    Penalty,
    PenaltyOptions,
    PosteriorPenalty,
    PredictivePenalty,
    read_penalty,
)
from pymc_occam.selection.units import UnitChoice, Units


@np.errstate(all="ignore")
def criteria(
    candidates: Mapping[str, Model],
    *,
    idata: Mapping[str, xr.DataTree | Candidate] | None = None,
    penalties: str | Sequence[str] | None = None,
    unit: UnitChoice = None,
    folds: int | ArrayLike | None = None,
    mcse: float | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    cores: int | None = None,
    executor: Executor | None = None,
    backend: str | None = None,
) -> Criteria:
    """Score every model by every criterion, on one scale and from one fit each.

    Parameters
    ----------
    candidates : mapping of str to pymc.Model, bambi.Model, Candidate or Fit
        Models of the same observations.
    idata : mapping of str to xarray.DataTree, optional
        Each model's posterior draws, from which LOO and WAIC are then ArviZ's. A missing
        log-likelihood is computed from the model, and the trace is left as it is.
    penalties : str or sequence of str, optional
        The columns, named as in `compare`. By default ``"aic"``, ``"bic"``, ``"tic"``, ``"nml"``
        and, given `idata`, ``"loo"`` and ``"waic"``. Those two and ``"evidence"`` need no `idata`:
        they share one posterior for each model. Where NML is infinite, ``"snml"`` is added if a
        closed form or little work gives it.
    unit, folds, mcse, random_seed, progressbar, cores, executor, backend
        As in `compare`. Where Monte Carlo is needed, each model has a stream of its own.

    Returns
    -------
    pandas.DataFrame
        Utilities in nats, a row a model and a column a criterion; higher is better. A cell is
        -inf if its penalty is infinite and NaN if it cannot be computed. The table also has

        - ``best``, each criterion's winner;
        - ``reasons``, why each such cell is so, and ``notes``, all caveats in plain words;
        - ``deviance()``, the same table times -2, as journals print it.

    Raises
    ------
    UnsupportedModelError
        If a model cannot be read. It names every such model.
    IncomparableError
        If the candidates' scores are not on one scale.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_occam as oc
    >>> with pm.Model() as fair:
    ...     y = pm.Binomial("heads", 100, 0.5, observed=41)
    >>> with pm.Model() as biased:
    ...     y = pm.Binomial("heads", 100, pm.Beta("p", 1, 1), observed=41)
    >>> oc.criteria({"fair": fair, "biased": biased}).best.to_dict()
    {'aic': 'biased', 'bic': 'fair', 'tic': 'biased', 'nml': 'fair'}
    """
    names = check_candidates(candidates)
    if traces := [name for name in names if is_trace(candidates[name])]:
        raise TypeError(
            f"Candidate {traces[0]!r} is posterior draws. Give the models as candidates, and their "
            "traces as idata={name: trace}."
        )
    _check_traces(idata, names)
    chosen = _read_columns(penalties, names, idata is not None)
    seed, runner = seed_sequence(random_seed), Runner(cores, executor, progressbar)

    options = read_options(mcse, folds, seed)
    check_folds(folds, chosen)
    of_fits = [x for x in chosen if not isinstance(x, PosteriorPenalty)]
    of_posteriors = [x for x in chosen if isinstance(x, PosteriorPenalty)]
    # Traces are scored as ArviZ scores them, unless a model without one is asked for by name.
    all_traced = idata is not None and (penalties is None or set(idata) == set(names))
    of_traces = [x for x in of_posteriors if all_traced and isinstance(x, PredictivePenalty)]
    columns, k, notes, units = {}, dict.fromkeys(names, np.nan), tuple[Note, ...](), None

    if of_fits or of_traces:
        aligned = prepare(read_all(candidates, backend), None, unit)
        results, units = fit_all(aligned, runner), aligned.units
        fitted = successful(results, units, options)
        scores = score_candidates(aligned, results, 1, seed, runner)
        columns = {x.name: fitted_column(x, scores, fitted, runner) for x in of_fits}
        infinite = penalties is None and -np.inf in columns["nml"].utility.values()
        if infinite and fitted.sequential.attempt(runner):
            chosen.insert(len(of_fits), PENALTIES["snml"])
            columns["snml"] = fitted_column(
                cast(FitPenalty, PENALTIES["snml"]), scores, fitted, runner
            )
        k, notes = dict(zip(names, scores.k.tolist(), strict=True)), scores.notes
        if of_traces and idata is not None:
            datasets = {name: aligned.likelihoods[name].as_traced() for name in idata}
            found = _read_traces(candidates, idata, datasets, backend)
            columns |= trace_columns(of_traces, found, datasets, units, unit, seed, runner)
    if rest := [x for x in of_posteriors if x not in of_traces]:
        models = {name: _with_trace(x, (idata or {}).get(name)) for name, x in candidates.items()}
        columns |= _model_columns(models, rest, units, unit, options, backend, runner)
    return Criteria.of({x.name: columns[x.name] for x in chosen}, k, notes)


def _read_traces(
    candidates: Mapping[str, Model],
    idata: Mapping[str, xr.DataTree | Candidate],
    datasets: Mapping[str, ObservedData],
    backend: str | None,
) -> dict[str, Trace | str]:
    """Each model's trace, or the reason that it has none."""
    found: dict[str, Trace | str] = dict.fromkeys(candidates, "`idata` has no trace of this model.")
    for name, given in idata.items():
        try:
            found[name] = trace_of_model(candidates[name], datasets[name], given, backend)
        except OccamError as error:
            found[name] = str(error)
    return found


def _with_trace(model: Model, trace: xr.DataTree | Candidate | None) -> Model:
    if trace is None or isinstance(model, Fit):
        return model
    tree = trace.model if isinstance(trace, Candidate) else trace
    return replace(model if isinstance(model, Candidate) else Candidate(model), idata=tree)


def _model_columns(
    models: Mapping[str, Model],
    penalties: list[PosteriorPenalty],
    fitted: Units | None,
    unit: UnitChoice,
    options: PenaltyOptions,
    backend: str | None,
    runner: Runner,
) -> dict[str, Criterion]:
    """From one posterior for each model. A score that one lacks spoils no other's cells."""
    # A table of fitted models does not wait for this import.
    from pymc_occam.api.posteriors import find_posteriors

    check_traces(models, penalties[0])
    posteriors = find_posteriors(models, penalties, unit, options, backend, runner, strict=False)
    columns = {}
    for penalty in penalties:
        able, reasons = posteriors.that_have(penalty)
        columns[penalty.name] = Criterion(reasons=reasons)
        if able.members:
            ranking = able.ranking(penalty, 1, runner)
            columns[penalty.name] = posterior_column(ranking, fitted, reasons)
    return columns


def _check_traces(idata: Mapping[str, xr.DataTree | Candidate] | None, names: list[str]) -> None:
    if idata is None:
        return
    if is_trace(idata) or not isinstance(idata, Mapping):
        raise TypeError("idata must map each model's name to its trace, as in {name: trace}.")
    for name, trace in idata.items():
        if name not in names:
            raise ValueError(f"idata has a trace for {name!r}, but the models are {names}.")
        if not is_trace(trace):
            raise TypeError(f"idata[{name!r}] must be a DataTree, not {type(trace).__name__}.")


def _read_columns(
    penalties: str | Sequence[str] | None, names: list[str], sampled: bool
) -> list[Penalty]:
    if penalties is None:
        usual = (x for x in PENALTIES.values() if x.usual)
        return [x for x in usual if sampled or not isinstance(x, PosteriorPenalty)]
    given = list(penalties) if pd.api.types.is_list_like(penalties) else [penalties]
    if not given or not all(isinstance(penalty, str) for penalty in given):
        raise TypeError(f'penalties must be names, as in ["aic", "nml"], not {penalties!r}.')
    return [read_penalty(key, names) for key in dict.fromkeys(str(x).lower() for x in given)]
