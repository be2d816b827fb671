"""Moves made-up data between one candidate's layout and the order that all candidates share."""

import numpy as np

from pymc_occam.decision.align import Alignment
from pymc_occam.decision.base.transformations import IDENTITY, Transformation, transformation_of
from pymc_occam.errors import IncomparableError
from pymc_occam.likelihood.sample import Data, Kind

# No count is negative, so this stands for any value that a discrete variable cannot hold.
_NOT_A_COUNT = -(2**40)


def as_data(values: np.ndarray, name: str, alignment: Alignment) -> Data:
    """A candidate's data sets, from (data sets, aligned entries). What is not scored stays."""
    data, values = [], _transformation(name, alignment).forward(values)
    for outcome, source in zip(
        alignment.samples[name].outcomes, _sources(name, alignment), strict=True
    ):
        part = np.where(source >= 0, values[:, source], outcome.observed)
        if outcome.censoring is not None:
            part = np.clip(part, *outcome.censoring)
        if outcome.observed.dtype.kind != "f":
            whole = (np.floor(part) == part) & (np.abs(part) <= 2.0**62)
            part = np.where(whole, part, _NOT_A_COUNT).astype(outcome.observed.dtype)
        data.append(part)
    return tuple(data)


def as_entries(data: Data, name: str, alignment: Alignment) -> np.ndarray:
    """The aligned entries of a candidate's data sets."""
    values = np.empty((len(data[0]), len(alignment.entries[name])))
    for part, source in zip(data, _sources(name, alignment), strict=True):
        values[:, source[source >= 0]] = part[:, source >= 0]
    return _transformation(name, alignment).backward(values)


def log_slopes(values: np.ndarray, name: str, alignment: Alignment) -> np.ndarray:
    """A candidate's log-Jacobian at other values of the aligned entries."""
    return _transformation(name, alignment).log_slope(values)


def censoring_limits(alignment: Alignment) -> np.ndarray:
    """The lower and upper limit (rows) of each aligned entry, on which all candidates agree."""
    limits = {}
    for name, sample in alignment.samples.items():
        found = np.repeat([[-np.inf], [np.inf]], len(alignment.entries[name]), axis=1)
        for outcome, source in zip(sample.outcomes, _sources(name, alignment), strict=True):
            if outcome.censoring is not None:
                found[:, source[source >= 0]] = np.stack(outcome.censoring)[:, source >= 0]
        limits[name] = found
    for name, found in limits.items():
        if not np.array_equal(found, limits[alignment.reference]):
            raise IncomparableError(
                f"Models {alignment.reference!r} and {name!r} are censored at different limits, so "
                "they would not score new data alike. Give every candidate the same censoring."
            )
    return limits[alignment.reference]


def _transformation(name: str, alignment: Alignment) -> Transformation:
    """One that is not known is allowed only where all candidates share it, so that it cancels."""
    return transformation_of(name, alignment) or IDENTITY


def _sources(name: str, alignment: Alignment) -> list[np.ndarray]:
    """For each outcome, the aligned entry of each observed number; -1 if it is not scored."""
    sample, entries = alignment.samples[name], alignment.entries[name]
    source = np.full(len(sample.values), -1)
    source[entries] = np.arange(len(entries))
    return [
        # PyMC may have cut the missing entries out of the variable.
        index
        if index.shape == outcome.observed.shape
        else index[outcome.kinds != Kind.MISSING].reshape(outcome.observed.shape)
        for outcome, index in zip(sample.outcomes, sample.by_outcome(source), strict=True)
    ]
