"""Pairs two candidates' observations: by dims and labels where both have them, and by value."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from pymc_occam.core.observed import Kind, ObservedData, Source, is_positional
from pymc_occam.core.sparse import ranks_within
from pymc_occam.errors import IncomparableError

# The relative rounding error of data that were stored in single and in double precision.
_SINGLE, _DOUBLE = 2e-7, 1e-12

_WEIGHTS_DIFFER = (
    "have different data once their `weights` are counted. Give every candidate the same rows "
    "and weights. Rows that are written out must be in np.repeat's order, unless one model's "
    "covariates are all among the other's."
)
_ROWS_DIFFER = (
    "score different rows, though their values may agree. Give every candidate the same rows "
    "under the same labels, and drop those with missing values from all of them beforehand."
)


class Pairing(NamedTuple):
    """Entries of the reference and of a candidate that are the same observations.

    Attributes
    ----------
    recoding
        The reference's number for each of the candidate's, if they code categories differently.
    by_label
        Whether labels put the rows in another order than their positions would.
    """

    own: np.ndarray
    other: np.ndarray
    recoding: Mapping[float, float]
    by_label: bool


def recoded(values: np.ndarray, recoding: Mapping[float, float]) -> np.ndarray:
    """The values under another coding; NaN for one that it lacks."""
    if not recoding:
        return values
    places = pd.Index(list(recoding)).get_indexer(values.ravel()).reshape(values.shape)
    return np.array([*recoding.values(), np.nan])[places]


def pair(reference: str, name: str, datasets: Mapping[str, ObservedData]) -> Pairing:
    """Refuses unless the two have the same observations, with the same weights."""
    first, second = datasets[reference], datasets[name]
    if first is second:
        return Pairing(entries := np.flatnonzero(first.present), entries, {}, False)
    labelled, binding = _by_labels(first, second)
    options = itertools.chain(
        labelled, _by_covariates(first, second), () if binding else _by_position(first, second)
    )
    fault = ""
    for index, (own, other) in enumerate(options):
        by_label = index < len(labelled)
        recoding = _recoding(first, own, second, other)
        if recoding is None or not _same_data(first, own, second, other, recoding):
            continue
        if not np.array_equal(first.weights[own], second.weights[other]):
            fault = _WEIGHTS_DIFFER
        elif _other_rows(first, own, second, other, by_label):
            if binding or first.present.sum() == second.present.sum():
                fault = _WEIGHTS_DIFFER if _has_weights(first, second) else _ROWS_DIFFER
        else:
            order = np.argsort(own, kind="stable")
            moved = by_label and bool((np.diff(other[order]) < 0).any())
            return Pairing(own[order], other[order], recoding, moved)
    raise IncomparableError(
        f"Models {reference!r} (observing {_names(first)}) and {name!r} (observing "
        f"{_names(second)}) {fault or _difference(first, second, binding)}"
    )


def _recoding(
    first: ObservedData, own: np.ndarray, second: ObservedData, other: np.ndarray
) -> dict[float, float] | None:
    """The first's code for each of the second's categories; None if no such map is one to one.

    Labels that both have decide. If only one has labels, or they share none, the data do.
    """
    a, b = _levels(first), _levels(second)
    # A chain comes in each coding that it allows.
    chain = any(x.outcomes[0].contexts is not None for x in (first, second))
    if shared := a.keys() & b.keys():
        pairs = {(b[label], a[label]) for label in shared}
    elif (a or b) and not chain and not np.isnan(first.values[own] + second.values[other]).any():
        codes = pd.unique(second.values[other] + 1j * first.values[own])
        pairs = {(code.real, code.imag) for code in codes.tolist()}
    else:
        return {}
    if not len(pairs) == len({x for x, _ in pairs}) == len({y for _, y in pairs}):
        return None
    return {} if all(x == y for x, y in pairs) else dict(pairs)


def _levels(observed: ObservedData) -> Mapping[Hashable, float]:
    return (len(observed.outcomes) == 1 and observed.outcomes[0].levels) or {}


def _by_labels(
    first: ObservedData, second: ObservedData
) -> tuple[list[tuple[np.ndarray, np.ndarray]], bool]:
    """The pairing by dims and labels, if those say more than positions do; and whether it binds.

    Labels that merely count from 0 are a guess, which gives way to the values.
    """
    own, other = _variables(first), _variables(second)
    if own.keys() != other.keys() or first.is_repeated != second.is_repeated:
        return [], False
    sources = [(own[name][0], other[name][0]) for name in own]
    named = all(None not in a.dims and Counter(a.dims) == Counter(b.dims) for a, b in sources)
    if not named or all(_laid_alike(a, b) for a, b in sources):
        return [], False
    pairs, binding = [], True
    for name, (a, b) in zip(own, sources, strict=True):
        own_keys, other_keys, sure = _keys(a, b)
        binding &= sure
        i, j = own[name][1], other[name][1]
        left, right = first.present[i], second.present[j]
        _, at, to = np.intersect1d(own_keys[left], other_keys[right], return_indices=True)
        pairs.append([i[left][at], j[right][to]])
    own_entries, other_entries = np.hstack(pairs)
    return [(own_entries, other_entries)], binding


def _variables(observed: ObservedData) -> dict[str, tuple[Source, np.ndarray]]:
    """Each outcome's source and entries. The name of an only outcome does not matter."""
    parts = zip(observed.outcomes, observed.by_outcome(np.arange(len(observed.rows))), strict=True)
    several = len(observed.outcomes) > 1
    return {x.name if several else "": (x.source, entries.ravel()) for x, entries in parts}


def _laid_alike(a: Source, b: Source) -> bool:
    same_labels = (
        x is None or y is None or x.equals(y) for x, y in zip(a.labels, b.labels, strict=True)
    )
    return a.dims == b.dims and all(same_labels) and not (a.dropped or b.dropped)


def _keys(a: Source, b: Source) -> tuple[np.ndarray, np.ndarray, bool]:
    """A number for each entry that is equal where all labels are, and whether those are sure."""
    places = [np.unravel_index(x.entries, x.shape) for x in (a, b)]
    keys, sure = [np.zeros(len(x.entries), dtype=int) for x in (a, b)], True
    for i, dim in enumerate(a.dims):
        j = b.dims.index(dim)
        own, other = a.labels[i], b.labels[j]
        codes = np.concatenate([np.arange(a.shape[i]), np.arange(b.shape[j])])
        if own is None or other is None or own.equals(other):
            sure &= a.shape[i] == b.shape[j]
        elif not own.to_flat_index().isin(other.to_flat_index()).any():
            sure = False
        else:
            labels = own.to_flat_index().append(other.to_flat_index())
            codes = pd.factorize(labels, use_na_sentinel=False)[0]
            # Rows that share a label are told apart only by their order.
            codes += len(codes) * np.concatenate(
                list(map(ranks_within, np.split(codes, [len(own)])))
            )
            codes = pd.factorize(codes)[0]
            sure &= all(x.dropped or not is_positional(y) for x, y in ((a, own), (b, other)))
        keys[0] = keys[0] * len(codes) + codes[places[0][i]]
        keys[1] = keys[1] * len(codes) + codes[a.shape[i] + places[1][j]]
    if a.repeated:
        keys = [key * (len(a.entries) + len(b.entries)) + ranks_within(key) for key in keys]
    return keys[0], keys[1], sure


def _by_covariates(
    first: ObservedData, second: ObservedData
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pair the copies of weighted rows with rows that are written out in any order.

    Rows are sorted by their values and by the covariates that both models have. That settles the
    pairing if one of the models cannot tell apart the rows that are then tied.
    """
    size = first.present.sum()
    if first.is_repeated == second.is_repeated or size != second.present.sum():
        return
    keys, covariates, terms, entries = [], [], [], []
    for side in (first, second):
        source, present = side.outcomes[0].source, np.flatnonzero(side.present)
        if source.features is None:
            return
        rows = source.entries[present]
        columns, scores = (x[rows].T for x in source.features())
        keys.append(_ranks(side.values[present]))
        # Ranks are the same for a covariate that one model has centred or scaled.
        covariates.append(sorted(map(_ranks, columns), key=bytes))
        terms.append(scores if scores.size and np.isfinite(scores).all() else rows[None])
        entries.append(present)
    for a, b in itertools.product(*covariates):
        finer = keys[0] * size + a, keys[1] * size + b
        if a.max() == b.max() and np.array_equal(*map(np.sort, finer)):
            keys = list(map(_ranks, finer))
    firsts = (np.unique(key, return_index=True)[1][key] for key in keys)
    if any(np.allclose(x, x[:, at], 1e-13, 0) for x, at in zip(terms, firsts, strict=True)):
        own, other = (at[np.argsort(x, kind="stable")] for at, x in zip(entries, keys, strict=True))
        yield own, other


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _by_position(
    first: ObservedData, second: ObservedData
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for keep_first, keep_second in (
        (first.present, second.present),
        (first.scored, second.scored),
        (first.scored, second.present),
        (first.present, second.scored),
    ):
        if keep_first.sum() == keep_second.sum():
            for own in itertools.islice(_orders(first), 3):
                for other in _orders(second):
                    yield own[keep_first[own]], other[keep_second[other]]


def _other_rows(
    first: ObservedData, own: np.ndarray, second: ObservedData, other: np.ndarray, by_label: bool
) -> bool:
    """Whether equal values hide that each candidate leaves out different rows of one table."""
    if by_label:
        sides = (first, own), (second, other)
        return any(np.delete(x.scored & ~x.certain, paired).any() for x, paired in sides)
    a, b = first.outcomes[0].source, second.outcomes[0].source
    columns = len(first.outcomes) == len(second.outcomes) == len(a.shape) == 1
    alike = columns and a.shape == b.shape and a.repeated == b.repeated
    return alike and not np.array_equal(a.entries[own], b.entries[other])


def _orders(observed: ObservedData) -> Iterator[np.ndarray]:
    """The ways to list the entries: by variable or by row, and in any order of variables."""
    blocks = observed.by_outcome(np.arange(len(observed.values)))
    arrangements = itertools.permutations(blocks) if len(blocks) <= 5 else [tuple(blocks)]
    for arrangement in arrangements:
        by_variable = np.concatenate([block.ravel() for block in arrangement])
        yield by_variable
        yield by_variable[np.argsort(observed.rows[by_variable], kind="stable")]
        if any(block.ndim > 1 for block in arrangement):
            yield np.concatenate([block.T.ravel() for block in arrangement])


def _same_data(
    first: ObservedData,
    own: np.ndarray,
    second: ObservedData,
    other: np.ndarray,
    recoding: Mapping[float, float],
) -> bool:
    x, y = first.values[own], second.values[other]
    known, y = ~np.isnan(x + y), recoded(y, recoding)
    log_slope = (second.log_jacobian[other] - first.log_jacobian[own])[known]
    x, y = x[known], y[known]
    if np.allclose(log_slope, 0, atol=1e-9):
        # Data that have been through single precision are still the same data.
        rounded = [z.astype(np.float32) for z in (x, y)]
        was_single = any(np.array_equal(a, b) for a, b in zip((x, y), rounded, strict=True))
        whole = np.array_equal(x, np.round(x)) and np.array_equal(y, np.round(y))
        return np.allclose(x, y, rtol=_SINGLE if was_single and not whole else _DOUBLE, atol=0)
    scored = (first.scored[own] & second.scored[other])[known]
    # A mass or a tail in either, since the check of kinds has the better message if they disagree.
    kinds = np.maximum(first.kinds[own], second.kinds[other])[known]
    return _is_transform(x[scored], y[scored], log_slope[scored], kinds[scored])


def _is_transform(x: np.ndarray, y: np.ndarray, log_slope: np.ndarray, kinds: np.ndarray) -> bool:
    """Whether y is x rescaled row by row, or a monotone function of x with these slopes.

    Only a density needs a slope. A tail must keep its place in the order, and a mass its identity.
    """
    dense, mass = kinds == Kind.DENSITY, kinds == Kind.MASS
    rescaled = np.isclose(np.abs(y), np.abs(x) * np.exp(log_slope), rtol=1e-6, atol=0)
    by_row = len(np.unique(log_slope[dense])) > 1
    if (rescaled | by_row & ~dense & (log_slope == 0)).all():
        return True
    if len({len(np.unique(z[mass])) for z in (x, y, x + 1j * y)}) > 1:
        return False
    order = np.flatnonzero(~mass)[np.argsort(x[~mass])]
    rises = np.diff(y[order])[np.diff(x[order]) > 1e-6 * np.abs(x[order][1:])]
    if not ((rises >= 0).all() or (rises <= 0).all()):
        return False
    order = order[dense[order]]
    runs, rises, log_slope = np.diff(x[order]), np.diff(y[order]), log_slope[order]
    apart = runs > 1e-6 * np.abs(x[order][1:])
    # A chord's slope lies between those at its ends, unless it spans a point of inflection.
    with np.errstate(divide="ignore"):
        chords = np.log(np.abs(rises[apart]) / runs[apart])
    ends = np.stack([log_slope[:-1], log_slope[1:]])[:, apart]
    outside = (chords < ends.min(axis=0) - 1e-3) | (chords > ends.max(axis=0) + 1e-3)
    return bool(outside.sum() <= (len(chords) > 2) + 0.01 * len(chords))


def _names(observed: ObservedData) -> str:
    return ", ".join(repr(outcome.name) for outcome in observed.outcomes)


def _has_weights(*datasets: ObservedData) -> bool:
    return any(x.is_repeated or (x.weights != 1).any() for x in datasets)


def _difference(first: ObservedData, second: ObservedData, by_label: bool) -> str:
    """How the data differ, and what to do."""
    x, y = first.values[first.present], second.values[second.present]
    if _has_weights(first, second) and (
        len(x) != len(y) or first.is_repeated or second.is_repeated
    ):
        return _WEIGHTS_DIFFER
    if len(x) == len(y) and (_levels(first) or _levels(second)):
        return (
            "have different data: their rows differ in order or in category, or they put "
            "different labels together. Give every candidate the same rows and categories."
        )
    if (
        by_label
        and len(x) == len(y)
        and not (first.log_jacobian.any() or second.log_jacobian.any())
    ):
        return (
            "have different data at the same labels. Give every candidate the same observations, "
            "under the same coords or index. If one models a transformation such as log y, pass "
            "it as Candidate(model, log_jacobian=-np.log(y))."
        )
    if len(x) != len(y) and any(o.family == "Potential" for o in first.outcomes + second.outcomes):
        return (
            f"have different data: {len(x):,} values against {len(y):,}, where each element of a "
            "Potential is one value. Give it a term for each of the other's values; or, if it "
            "scores vectors, write it as a CustomDist with `observed=`."
        )
    if len(x) != len(y):
        return (
            f"have different data: {len(x):,} values against {len(y):,}. Give every "
            "candidate the same rows, aggregated in the same way; drop rows with missing "
            "covariates from all of them; or pick variables with Candidate(var_names=...)."
        )
    if np.allclose(np.sort(x), np.sort(y)) and not np.allclose(x, y):
        return (
            "have the same data in a different order, so their rows cannot be "
            "paired. Give every candidate the rows in one order."
        )
    if any(outcome.family == "Potential" for outcome in (*first.outcomes, *second.outcomes)):
        return (
            "have data that cannot be paired: a Potential's rows follow those of the observed "
            "variables. Give every candidate the same data in that order, or write censoring "
            "with pm.Censored, which keeps the rows in place."
        )
    if first.log_jacobian.any() or second.log_jacobian.any():
        return (
            "have data that their `log_jacobian` does not connect. For a model of "
            "z = g(y) it is log |dz/dy| row by row: -np.log(y) for a model of log y."
        )
    at = int(np.argmax(np.abs(x - y) > _DOUBLE * np.abs(x)))
    return (
        f"have different data: {x[at]:.10g} against {y[at]:.10g} at position {at}. "
        "Give every candidate the same observations. If one models a transformation such as "
        "log y, pass it as Candidate(model, log_jacobian=-np.log(y))."
    )
