"""The notes on what is irregular about a maximum, and the status that they imply."""

from collections.abc import Iterable, Iterator
from enum import StrEnum

import numpy as np

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.notes import Code, FitNote, Note
from pymc_occam.optimize.diagnosis import (
    Diagnosis,
    held_by_prior,
)
from pymc_occam.optimize.global_search import MultistartResult
from pymc_occam.optimize.identification import Identification


class Status(StrEnum):
    """What kind of maximum was found."""

    OK = "ok"
    BOUNDARY = "boundary"
    NON_REGULAR = "non-regular"
    LOCAL = "local"
    FAILED = "failed"
    UNRELIABLE = "unreliable"

    def __repr__(self) -> str:
        return repr(self.value)


def findings(
    likelihood: Likelihood,
    searched: MultistartResult,
    constrained: bool,
    identification: Identification,
    diagnosis: Diagnosis,
) -> Iterator[Note]:
    """A note for each irregularity, the most serious first."""
    space, constraints = likelihood.space, likelihood.constraints
    name, continuous = space.describe, space.describe(space.continuous)
    if searched.unbounded:
        yield FitNote.UNBOUNDED(names=continuous)
    if constraints and constraints.edges:
        yield FitNote.MOVING_SUPPORT(outcomes=constraints.edges, names=name(np.ones(space.size)))
    # No wider prior would free a variance.
    vanished = diagnosis.on_bound & (diagnosis.theta_hat < space.upper / 2)
    vanished &= np.isin(np.arange(space.size), space.variances)
    if vanished.any():
        yield FitNote.ZERO_VARIANCE(names=name(vanished))
    held = held_by_prior(likelihood, diagnosis) & ~vanished
    if held.any():
        yield FitNote.ON_BOUND(names=name(held))
    if (on_edge := diagnosis.on_bound & ~vanished & ~held).any():
        yield FitNote.ON_EDGE(names=name(on_edge))
    if diagnosis.diverging.any():
        yield FitNote.AT_INFINITY(names=name(diagnosis.diverging))
    if constrained and constraints and not constraints.edges:
        code = FitNote.ON_CONSTRAINT if constraints.declared else FitNote.ON_VALID_RANGE
        yield code(names=continuous, constraints=constraints.declared)
    if diagnosis.kinked.any():
        yield FitNote.CORNER(names=name(diagnosis.kinked))
    elif diagnosis.non_quadratic and not diagnosis.diverging.any():
        yield FitNote.NOT_QUADRATIC()
    if (redundant := identification.null.any(axis=0)).any():
        code = FitNote.REDUNDANT if likelihood.hints.unimodal else FitNote.REDUNDANT_OR_FLAT
        yield code(names=name(redundant), count=len(identification.null))
    if space.choices:
        yield FitNote.ENUMERATED(names=name(~space.continuous))
    if searched.unconfirmed:
        yield FitNote.UNCONFIRMED()
    if diagnosis.noise > _NOTABLE_NOISE:
        yield FitNote.ROUNDING(error=diagnosis.noise)


# The status that each note implies, the most serious first.
_STATUSES: dict[Code, Status] = {
    FitNote.UNBOUNDED: Status.LOCAL,
    FitNote.UNCONFIRMED: Status.LOCAL,
    FitNote.MOVING_SUPPORT: Status.NON_REGULAR,
}
_STATUSES |= dict.fromkeys(
    (
        FitNote.ZERO_VARIANCE,
        FitNote.ON_BOUND,
        FitNote.ON_EDGE,
        FitNote.AT_INFINITY,
        FitNote.SHAPE_AT_INFINITY,
        FitNote.ON_CONSTRAINT,
        FitNote.ON_VALID_RANGE,
        FitNote.EMPTY_CELLS,
    ),
    Status.BOUNDARY,
)
# Rounding error, in nats, that is worth a note.
_NOTABLE_NOISE = 1e-4


def status_of(notes: Iterable[Note]) -> Status:
    codes = {note.code for note in notes}
    return next((status for code, status in _STATUSES.items() if code in codes), Status.OK)
