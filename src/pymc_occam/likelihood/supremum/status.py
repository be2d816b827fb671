"""A fit's status, and the notes that explain it."""

from enum import StrEnum

import numpy as np

from pymc_occam.likelihood.local.maximise import Maxima
from pymc_occam.likelihood.protocol import Likelihood
from pymc_occam.likelihood.supremum.diagnose import Diagnosis
from pymc_occam.likelihood.supremum.rank import Identification
from pymc_occam.likelihood.supremum.search import Summit


class Status(StrEnum):
    """What kind of maximum was found."""

    OK = "ok"
    BOUNDARY = "boundary"
    NON_REGULAR = "non-regular"
    LOCAL = "local"
    FAILED = "failed"

    def __repr__(self) -> str:
        return repr(self.value)


def describe(
    likelihood: Likelihood,
    summit: Summit,
    best: Maxima,
    identification: Identification,
    diagnosis: Diagnosis,
) -> tuple[Status, tuple[str, ...]]:
    """The most serious status that applies, and a note for each thing that was seen."""
    space, walls = likelihood.space, likelihood.walls
    name, everything = space.describe, np.ones(space.size, dtype=bool)
    edges = ", ".join(map(repr, walls.edges)) if walls else ""
    limits = ", ".join(map(repr, walls.constraints)) if walls else ""
    redundant = np.abs(identification.null).sum(axis=0) > 0
    findings: list[tuple[bool | np.bool, Status, str]] = [
        (
            summit.unbounded,
            Status.LOCAL,
            "The likelihood is unbounded: it rises without limit as a scale or an edge closes in "
            "on single observations. This is the best regular maximum in "
            f"{name(space.continuous)}.",
        ),
        (
            bool(edges),
            Status.NON_REGULAR,
            f"The support of {edges} depends on the parameters ({name(everything)}), so the "
            "large-sample theory behind AIC, BIC and standard errors may not hold.",
        ),
        (
            diagnosis.on_bound.any(),
            Status.BOUNDARY,
            f"The estimate of {name(diagnosis.on_bound)} is held by a bound of its prior. If that "
            "bound is not meant, widen the prior.",
        ),
        (
            diagnosis.runaway.any(),
            Status.BOUNDARY,
            f"The supremum lies at infinity or on a plateau in {name(diagnosis.runaway)}: the "
            "log-likelihood is its limit, and the estimate is only a point on the way.",
        ),
        (
            bool(best.walled[0]) and not edges,
            Status.BOUNDARY,
            f"The estimate of {name(space.continuous)} is held by "
            + (f"the constraint {limits}." if limits else "the valid range of a distribution."),
        ),
        (
            diagnosis.kinked.any(),
            Status.OK,
            f"The maximum is a corner of the likelihood in {name(diagnosis.kinked)}, where "
            "curvature gives no standard errors.",
        ),
        (
            diagnosis.vague and not (diagnosis.kinked | diagnosis.runaway).any(),
            Status.OK,
            "The likelihood is too far from quadratic at its maximum to give standard errors.",
        ),
        (
            redundant.any(),
            Status.OK,
            f"The data cannot identify {name(redundant)} separately: k leaves out "
            f"{len(identification.null)}, and those estimates are one choice of many."
            + (
                ""
                if likelihood.unimodal
                else " If that is a surprise, give a start with `initvals=`."
            ),
        ),
        (
            bool(space.choices),
            Status.OK,
            f"Every value of {name(~space.continuous)} was tried. Each such parameter counts once "
            "in k, which may understate the freedom of a search.",
        ),
        (
            summit.lonely,
            Status.OK,
            "The likelihood has several maxima, and only one start led to this one. A higher one "
            "may exist: try others with `initvals=`.",
        ),
        (
            diagnosis.noise > 1e-4,
            Status.OK,
            f"Rounding error limits the log-likelihood to about {diagnosis.noise:.1g} nats.",
        ),
    ]
    seen = [(status, note) for found, status, note in findings if found]
    return (seen[0][0] if seen else Status.OK), tuple(note for _, note in seen)
