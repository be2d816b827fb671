"""Which of a model's observed numbers are observations, and how many times each counts."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from pytensor.graph import Variable
from pytensor.tensor import TensorConstant

from pymc_occam.core.observed import ObservedData, Source
from pymc_occam.core.rows import assemble_observed
from pymc_occam.core.weights import with_weights
from pymc_occam.graph.traversal import sources
from pymc_occam.notes import ModelNote, Note
from pymc_occam.pymc_model.bambi import is_bambi, with_frame_labels
from pymc_occam.pymc_model.candidate import Candidate
from pymc_occam.pymc_model.exposure import certain_entries
from pymc_occam.pymc_model.outcomes import OutcomeTerms, StartingPoint
from pymc_occam.pymc_model.weighted import have_parents, without_empty_rows


def mark_observations(
    scored: list[OutcomeTerms],
    candidate: Candidate,
    coords: Mapping[str, np.ndarray],
    at: StartingPoint,
) -> list[OutcomeTerms]:
    """The outcomes with their labels and weights, and without the rows that say nothing."""
    outcomes = []
    for outcome in (part.outcome for part in scored):
        labels = tuple(
            pd.Index(coords[dim], tupleize_cols=False)
            if dim is not None and len(coords.get(dim, ())) == length
            else None
            for dim, length in zip(outcome.dims, outcome.values.shape, strict=True)
        )
        outcomes.append(replace(outcome, origin=Source(outcome.dims, outcome.values.shape, labels)))
    if is_bambi(candidate.model):
        outcomes[0] = with_frame_labels(outcomes[0], candidate.model)
    if len(outcomes) == outcomes[0].values.ndim == 1:
        source = outcomes[0].source
        features = partial(_features, scored[0].terms, source, at)
        outcomes[0] = replace(outcomes[0], origin=replace(source, features=features))
    if candidate.weights is not None:
        outcomes = with_weights(assemble_observed(outcomes, None), candidate.weights)
    marked = [replace(part, outcome=x) for part, x in zip(scored, outcomes, strict=True)]
    if candidate.weights is not None:
        linked = have_parents(marked)
        marked = [without_empty_rows(part, at, linked) for part in marked]
        outcomes = [part.outcome for part in marked]
    certain = [certain_entries(part, at) for part in marked]
    if all((x.scored <= mask).all() for x, mask in zip(outcomes, certain, strict=True)):
        # A model that is sure of everything is still judged on those rows.
        return marked
    return [
        replace(part, outcome=replace(x, certain=mask, given=x.given | mask))
        if mask.any()
        else part
        for part, x, mask in zip(marked, outcomes, certain, strict=True)
    ]


def _features(terms: Variable, source: Source, at: StartingPoint) -> tuple[np.ndarray, np.ndarray]:
    def by_row(arrays: Iterable[np.ndarray]) -> np.ndarray:
        rows = len(source.entries)
        columns = [x.reshape(rows, -1) for x in arrays if x.shape[:1] == (rows,)]
        whole = np.zeros((source.shape[0], sum(x.shape[1] for x in columns)))
        whole[source.entries] = np.hstack([np.zeros((rows, 0)), *columns])
        return whole

    constants = (v.data for v in sources([terms]) if isinstance(v, TensorConstant))
    return by_row(constants), by_row([at.nearby()(terms)])


def count_observations(scored: list[OutcomeTerms], candidate: Candidate) -> ObservedData:
    observed = assemble_observed([part.outcome for part in scored], candidate.log_jacobian)
    return replace(observed, declared_n=candidate.n)


def counting_notes(observed: ObservedData) -> Iterator[Note]:
    for outcome in observed.outcomes:
        if dropped := outcome.source.dropped:
            yield ModelNote.DROPPED(count=dropped)
        if outcome.certain is not None:
            yield ModelNote.CERTAIN(name=outcome.name, count=int(outcome.certain.sum()))
