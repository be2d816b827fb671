"""The values that discrete latent variables can take."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
from pytensor.graph import Variable

from pymc_occam.errors import UnsupportedModelError, explaining
from pymc_occam.families.composite import core_distribution, count_range, unwrap_custom
from pymc_occam.graph.traversal import has_loop, sources
from pymc_occam.marginal import LOO_REMEDY
from pymc_occam.pymc_model.outcomes import starting_point
from pymc_occam.pymc_model.snapshot import FreeVariable, Snapshot

# An unbounded count is first cut so many times above the counts that it explains, plus so many.
_CUT_FACTOR, _CUT_MARGIN = 3, 30
# A chain of more variables than this is refused before each is read, which is slow.
_LONGEST_CHAIN = 16

CHAINED = (
    "they depend on each other along a chain or across groups, as in a hidden Markov model. "
    f"{LOO_REMEDY}"
)


@dataclass(frozen=True, eq=False)
class Range:
    """For each element of a variable: its least value, how many are summed, and if more exist."""

    lower: np.ndarray
    count: np.ndarray
    cut: np.ndarray

    def doubled(self) -> "Range":
        return replace(self, count=np.where(self.cut, 2 * self.count, self.count))


def summing(names: list[str]) -> AbstractContextManager[None]:
    listed = ", ".join(map(repr, names[:3])) + (" and others" if names[3:] else "")
    return explaining(f"The discrete variables {listed} cannot be summed out")


def read_ranges(snapshot: Snapshot, labels: list[FreeVariable]) -> dict[Variable, Range]:
    """The values over which to sum, by placeholder."""
    at, values = starting_point(snapshot), {variable.value for variable in labels}

    def fixed(x: Variable) -> np.ndarray | None:
        return at(x) if sources([x]).isdisjoint(at.starts | at.data) else None

    def read(variable: FreeVariable) -> Range:
        dist, shape = unwrap_custom(core_distribution(variable.dist)), variable.start.shape
        if has_loop(dist):
            raise UnsupportedModelError(CHAINED)
        lower, upper = count_range(dist, fixed)
        if dist.owner.op.ndim_supp or np.isinf(lower).any():
            raise UnsupportedModelError(
                f"the values of {variable.name!r} cannot be listed one element at a time. Write it "
                f"as a pm.Categorical, or a count with a fixed least value. Or: {LOO_REMEDY}"
            )
        counts = [
            np.nanmax(observed.data)
            for observed in snapshot.observed
            if not observed.value.dtype.startswith("float")
            and (
                observed.name == variable.imputes or not values.isdisjoint(sources([observed.dist]))
            )
        ]
        largest = max([0, *counts, variable.start.max() * at.is_fixed(dist)])
        cut = np.isinf(upper)
        count = np.where(cut, _CUT_FACTOR * largest + _CUT_MARGIN, upper - lower + 1)
        lower, count, cut = (np.broadcast_to(x, shape).ravel() for x in (lower, count, cut))
        return Range(lower.astype(int), count.astype(int), cut)

    with summing([variable.name for variable in labels]):
        if sum(not values.isdisjoint(sources([v.dist])) for v in labels) > _LONGEST_CHAIN:
            raise UnsupportedModelError(CHAINED)
        return {variable.value: read(variable) for variable in labels}
