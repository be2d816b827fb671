"""Gives each outcome that is written by hand the law that is found for it, or refuses it."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from pytensor.tensor.math import Sum

from pymc_occam.core.observed import Kind
from pymc_occam.core.rows import held_entries
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.graph.numeric.program import evaluate
from pymc_occam.graph.traversal import op_of, strip_views
from pymc_occam.notes import ModelNote, Note
from pymc_occam.pymc_model.law import UNEXPECTED, Law, NotNormalisedError, Point
from pymc_occam.pymc_model.normalisation import find_law
from pymc_occam.pymc_model.outcomes import OutcomeTerms
from pymc_occam.pymc_model.potentials import potential_law

_log = logging.getLogger(__name__)


def check_handwritten(
    scored: list[OutcomeTerms], points: Callable[[], list[Point]]
) -> tuple[list[OutcomeTerms], list[Note]]:
    """The outcomes with their true kinds and any missing constants, as found at the `points`."""
    checked, notes = list(scored), []
    for i in np.flatnonzero([part.is_handwritten for part in scored]):
        part, name = scored[i], scored[i].outcome.name
        try:
            with np.errstate(all="ignore"):
                checked[i], law, partial = _checked(part, points())
        except NotNormalisedError as error:
            raise _refusal(part, str(error)) from None
        except UNEXPECTED as error:
            _log.debug("%r could not be checked.", name, exc_info=True)
            known = isinstance(error, NotImplementedError)
            reason = str(error) if known else "it fails at values other than the data"
            notes.append(ModelNote.UNCHECKED(name=name, reason=reason))
            continue
        if partial:
            reason = "its total is below one, and the rest was not found"
            notes.append(ModelNote.UNCHECKED(name=name, reason=reason))
        if law.joint:
            notes.append(ModelNote.JOINT(name=name))
        if np.any(law.missing):
            constant = float(max(np.ravel(law.missing), key=abs))
            notes.append(ModelNote.COMPLETED(name=name, constant=constant))
    return checked, notes


def _refusal(part: OutcomeTerms, found: str) -> UnsupportedModelError:
    name = part.outcome.name
    if part.dist is None:
        return UnsupportedModelError(
            f"The Potential {name!r} is not the log-probability of any data in it: its total is "
            f"{found}. Write it with pm.logp, which keeps every term. Give weights or a Jacobian "
            'to Candidate(weights=, log_jacobian=), and a penalty the role "prior". '
            "For truncation, use pm.Truncated."
        )
    return UnsupportedModelError(
        f"The log-probability of {name!r} is not normalised: its total should be 1, but is "
        f"{found}. Put back the terms that were left out, those in the data alone too. Use "
        "pm.Truncated for truncation and Candidate(weights=) for weights, and at a point mass give "
        "only its probability."
    )


def _checked(part: OutcomeTerms, points: list[Point]) -> tuple[OutcomeTerms, Law, bool]:
    """The outcome as its law has it; that law; and whether it is only a part of one."""
    if part.dist is None:
        return *_potential(part, points), False
    outcome, terms = part.outcome, part.terms
    data, entries = outcome.observed, held_entries(outcome)
    scored = outcome.scored.ravel()[entries]
    # A sum of the entries' own terms is checked entry by entry, unless they are tied by their sum.
    if isinstance(op_of(strip_views(terms)), Sum) and outcome.core_ndim:
        inner = strip_views(terms).owner.inputs[0]
        tied = data.ndim > 1 and np.allclose(data.sum(axis=-1), data.sum(axis=-1).flat[0])
        terms = inner if not tied and evaluate([inner], points[0])[0].shape == data.shape else terms
    try:
        law, partial = find_law(terms, [part.value], data, scored, points), False
    except NotNormalisedError as error:
        if error.partial is None:
            raise
        law, partial = error.partial, True

    def declared(by_number: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
        whole = otherwise.copy()
        whole.flat[entries.ravel()] = by_number.ravel()
        return np.where(outcome.kinds == Kind.MISSING, otherwise, whole)

    kinds = declared(law.kinds, outcome.kinds)
    censored = np.isin(outcome.kinds, [Kind.LEFT_CENSORED, Kind.RIGHT_CENSORED])
    at_end = None if law.at_end is None else declared(law.at_end, np.zeros_like(censored))
    outcome = replace(outcome, kinds=np.where(censored, outcome.kinds, kinds), at_end=at_end)
    return _with_constant(replace(part, outcome=outcome), law), law, partial


def _with_constant(part: OutcomeTerms, law: Law) -> OutcomeTerms:
    if not np.any(law.missing):
        return part
    missing, shape = np.asarray(law.missing), part.outcome.observed.shape
    if missing.ndim:
        missing = missing.reshape(*shape[: part.terms.ndim], -1).sum(axis=-1)
    return replace(
        part, terms=part.terms + missing, outcome=replace(part.outcome, constants=missing)
    )


def _potential(part: OutcomeTerms, points: list[Point]) -> tuple[OutcomeTerms, Law]:
    outcome = part.outcome
    law, data = potential_law(part.terms, outcome.values.shape, points)
    kinds = law.kinds.reshape(outcome.values.shape).astype(np.int8)
    at_end = None if law.at_end is None else law.at_end.reshape(kinds.shape)
    values = outcome.values if data is None else data.astype(float)
    outcome = replace(outcome, values=values, kinds=kinds, at_end=at_end)
    return _with_constant(replace(part, outcome=outcome), law), law
