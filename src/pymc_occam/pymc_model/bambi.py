"""Finds the PyMC model in a Candidate or a Bambi model, and reads what Bambi did to the data."""

import copy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_occam.core.observed import FRAME_COLUMNS, FRAME_ROWS, Outcome, Source
from pymc_occam.core.sparse import flat_positions
from pymc_occam.core.weights import WeightsError
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families.composite import limits_of
from pymc_occam.graph.internals import BaseModel
from pymc_occam.pymc_model.candidate import Candidate

if TYPE_CHECKING:
    import bambi

# Bambi's code for the status "interval".
_INTERVAL = 2


@dataclass(frozen=True, eq=False)
class Centring:
    """Bambi's PyMC model holds the intercept at the predictors' means; users expect it at zero."""

    intercept: str
    slopes: list[str]
    means: np.ndarray

    def undo(self, value_of: Callable[[str], Variable]) -> Variable:
        intercept = value_of(self.intercept)
        slopes = [value_of(name).reshape((-1, intercept.size)) for name in self.slopes]
        return intercept - (self.means @ pt.concatenate(slopes)).reshape(intercept.shape)

    def apply(self, draws: Mapping[str, np.ndarray]) -> np.ndarray:
        """Draws of the PyMC model's intercept, from those that Bambi reports."""
        intercept = draws[self.intercept]
        slopes = [draws[x].reshape(len(intercept), -1, intercept[0].size) for x in self.slopes]
        return intercept + (self.means @ np.concatenate(slopes, axis=1)).reshape(intercept.shape)


def unwrap(given: object) -> tuple[Candidate, BaseModel, list[Centring]]:
    """What the user gave as a Candidate, the PyMC model in it, and any intercepts centred."""
    candidate = given if isinstance(given, Candidate) else Candidate(given)
    model = candidate.model
    centrings: list[Centring] = []
    if is_bambi(model):
        _check_response(model)
        _check_formulas(model)
        if model.response_term.is_weighted:
            if candidate.weights is not None:
                raise WeightsError("The response is already `weighted`. Leave `weights` out.")
            candidate = replace(candidate, weights=_by_frame_row(model))
            model = _unweighted(model)
        model, centrings = unwrap_bambi(model)
    if not isinstance(model, BaseModel):
        raise TypeError(f"Expected a PyMC model, a Bambi model or a Candidate, not {type(model)}.")
    return candidate, model, centrings


def is_bambi(model: object) -> bool:
    return any(cls.__module__.split(".")[0] == "bambi" for cls in type(model).__mro__)


def unwrap_bambi(model: "bambi.Model") -> tuple[BaseModel, list[Centring]]:
    if not model.built:
        # Building stores a backend on the model, and the user's must stay as it is.
        model = copy.copy(model)
        model.build()
    centrings = []
    for component in model.backend.distributional_components.values():
        design, terms = component.design_matrix_without_intercept, component.component
        if design is not None:
            slopes = [term.alias or term.name for term in terms.common_terms.values()]
            intercept = terms.intercept_term.alias or terms.intercept_term.name
            centrings.append(Centring(intercept, slopes, design.mean(axis=0)))
    _check_whole(model)
    return model.backend.model, centrings


def with_more_rows(model: "bambi.Model", rows: pd.DataFrame) -> "bambi.Model":
    """A copy, still to be built, whose data are the rows that it uses and then these.

    Transforms such as `scale` and `bs` keep what they learnt from the old rows.
    """
    from bambi.utils import remove_common_intercept
    from formulae.matrices import DesignMatrices

    designs = {name: x.design for name, x in model.conditional_parameters.items()}
    columns = list(dict.fromkeys(x for design in designs.values() for x in design.data.columns))
    if lacking := [name for name in columns if name not in rows.columns]:
        raise ValueError(f"The new data have no column {lacking[0]!r}, which the model needs.")
    if (gaps := rows[columns].isna().any()).any():
        raise ValueError(f"The new data have missing values in {gaps.idxmax()!r}. Drop those rows.")
    old = model.data.loc[_kept_rows(model), columns]
    frame = pd.concat([old, rows[columns]], ignore_index=True)
    for name in old.select_dtypes("category"):
        levels = old[name].cat.categories.union(frame[name].astype(object).unique(), sort=False)
        frame[name] = pd.Categorical(frame[name].astype(object), levels, old[name].cat.ordered)

    other = copy.copy(model)
    other.data, other.built, other._components = frame, False, dict(model.parameters)
    for name, before in designs.items():
        # The namespaces hold modules, which cannot be copied.
        formula = copy.deepcopy(before.model, {id(x): x for x in before.env._namespaces})
        design = DesignMatrices(formula, frame[before.data.columns], before.env)
        known = model.parameters[name]
        # An ordinal model's thresholds stand in for the intercept of its formula.
        if design.common and "Intercept" in design.common.terms.keys() - known.terms.keys():
            design = remove_common_intercept(design)
        _check_same_columns(before, design)
        component = type(known)(name, design, {}, other, known.is_parent)
        other._components[name], component.alias = component, known.alias
        for key, term in known.terms.items():
            component.terms[key]._alias = term.alias
            if term.kind != "offset":
                component.terms[key].prior = term.prior
        if component.is_parent:
            other._response_component = type(model._response_component)(design.response, other)
            other.response_term._alias = model.response_term.alias
    if model.response_term.categorical and _levels(other) != _levels(model):
        raise UnsupportedModelError("The new data have a response that the fit has never seen.")
    return other


def _check_same_columns(before: Any, after: Any) -> None:
    for name in before.common.terms if before.common else ():
        old, new = before.common[name], after.common[name]
        if old.shape[1:] != new.shape[1:]:
            raise UnsupportedModelError(
                f"The new data have a level of {name!r} that the fit has never seen. Drop those "
                "rows, or make it a group effect."
            )
        if not np.allclose(old, new[: len(old)]):
            raise UnsupportedModelError(
                f"The term {name!r} changes with the other rows of the data. Use Bambi's own "
                "transforms, such as center() and scale(), or compute the column beforehand."
            )


def with_frame_labels(outcome: Outcome, model: "bambi.Model") -> Outcome:
    """The response with its rows' places in the data frame, and the labels of its categories."""
    term, kept = model.response_term, _kept_rows(model)
    if outcome.name != (term.alias or term.name) or outcome.values.shape[:1] != (kept.sum(),):
        return outcome
    shape = (len(kept), *outcome.values.shape[1:])
    dims = (FRAME_ROWS, FRAME_COLUMNS)[: len(shape)]
    labels = (model.data.index, *outcome.source.labels[1:])
    picked = None if kept.all() else flat_positions(shape)[kept].ravel()
    levels = None
    if term.categorical and term.success is not None:
        levels = {label: float(str(label) == str(term.success)) for label in _levels(model)}
    elif term.categorical:
        levels = {label: float(code) for code, label in enumerate(_levels(model))}
    source = Source(dims, shape, labels, picked, int(np.sum(~kept)))
    return replace(outcome, origin=source, levels=levels)


def _levels(model: "bambi.Model") -> list[Hashable]:
    """The response's labels as the data hold them. The term's own are text, or lacking."""
    term = model.response_term.term
    return list(getattr(term.components[0], "levels", None) or term.levels)


def _kept_rows(model: "bambi.Model", parameter: str | None = None) -> np.ndarray:
    """Mask of the frame's rows in which one parameter's formula has no missing value."""
    design = model.parameters[parameter or model.family.likelihood.parent].design
    return model.data[design.data.columns].notna().all(axis=1).to_numpy()


def _by_frame_row(model: "bambi.Model") -> np.ndarray:
    weights = np.zeros(len(model.data))
    weights[_kept_rows(model)] = model.response_term.term.data[:, 1]
    return weights


def _unweighted(model: "bambi.Model") -> "bambi.Model":
    """A copy that is still to be built, whose response is the first argument of `weighted`."""
    model = copy.copy(model)
    component = model._response_component = copy.copy(model._response_component)
    response = component.term = copy.copy(component.term)
    response.term = copy.copy(response.term)
    response.term.data, response.is_weighted, model.built = response.term.data[:, 0], False, False
    return model


def _check_response(model: "bambi.Model") -> None:
    """Refuse a response that Bambi would read as other data than it stands for."""
    from bambi.families.univariate import BinomialBaseFamily, UnivariateFamily

    term, family = model.response_term, model.family
    data, binomial = term.term.data, isinstance(family, BinomialBaseFamily)
    labelled, limited = hasattr(family, "get_data"), term.is_truncated or term.is_constrained
    columns = 3 if limited else 2 if term.is_censored or term.is_weighted else 0
    univariate, fault = isinstance(family, UnivariateFamily), ""
    if term.is_censored and (data[:, -1] == _INTERVAL).any():
        fault = (
            "ignores the upper ends of intervals. Write the model in PyMC, with "
            "pm.math.logdiffexp of the two ends' pm.logcdf in a Potential, and pass "
            'Candidate(model, potentials={name: "likelihood"})'
        )
    elif columns and (data.shape[1] != columns or binomial or labelled):
        fault = (
            "takes one of its columns for another. Use censored(y, status) with two arguments, "
            "on a family of plain numbers; and give any weights as Candidate(model, weights=w)"
        )
    elif binomial and data.ndim == 1:
        fault = "finds no numbers of trials. Write it as p(successes, trials)"
    elif term.term.kind == "proportion" and univariate and not binomial:
        fault = 'takes the trials for a second response. Use family="binomial" or "beta_binomial"'
    elif term.categorical and univariate and not labelled:
        fault = 'takes each level for a response. Give numbers, or use family="categorical"'
    elif term.categorical and "threshold" in model.parameters and (unused := _gaps(model)):
        fault = (
            f"numbers the unused levels {unused} but gives them no threshold. Remove them with "
            f"data[{term.name!r}].cat.remove_unused_categories()"
        )
    elif term.categorical and term.success is not None:
        levels = _levels(model)
        if str(term.success) not in map(str, levels):
            fault = f"finds no success, as the levels are {levels}. Name one of them"
        elif len(levels) > 2 and term.levels:
            fault = (
                f"sets {term.success!r} against all the other levels. If you mean that, write "
                f'{term.name}[{term.success!r}]; or else use family="categorical"'
            )
    if fault:
        raise UnsupportedModelError(f"In the response {term.name!r}, Bambi {fault}.")


def _gaps(model: "bambi.Model") -> list[Hashable]:
    """The levels that no row has. A cumulative model does without those above all the rest."""
    levels, cumulative = _levels(model), model.family.name == "cumulative"
    counts = np.bincount(model.response_term.data, minlength=0 if cumulative else len(levels))
    return [label for label, count in zip(levels, counts, strict=False) if not count]


def _check_formulas(model: "bambi.Model") -> None:
    for name in model.formula.additionals_lhs if model.dropna else ():
        if not np.array_equal(_kept_rows(model, name), _kept_rows(model)):
            raise UnsupportedModelError(
                f"With dropna=True, Bambi drops other rows from the formula of {name!r} than from "
                "the response's, so they no longer match. Drop incomplete rows from the data first."
            )


def _check_whole(model: "bambi.Model") -> None:
    """Bambi casts the data of a discrete family to integers before PyMC can object."""
    term, response = model.response_term, model.backend.model.observed_RVs[0]
    data = np.asarray(term.data, dtype=float)
    data = data[:, 0] if data.ndim > response.ndim > 0 else data
    discrete = (limited.base if (limited := limits_of(response)) else response).dtype.startswith(
        "int"
    )
    if discrete and (fractional := data % 1 > 0).any():
        raise UnsupportedModelError(
            f"{term.name!r} is discrete, but its data hold {data[fractional][0]:g}, which Bambi "
            "would truncate. Round the data, or use a continuous family."
        )
