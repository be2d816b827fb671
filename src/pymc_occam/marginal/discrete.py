"""Plans the sum over discrete latent variables, by variable elimination in all groups at once.

A *label* is one element of such a variable, and a *factor* is a log-probability that depends on
a few labels. Labels of one colour share no factor, so they can run through their values together.
A table with an axis for each colour then holds every factor at every value of its labels.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from pymc_occam.core.incidence import NONE, components, greedy_colours
from pymc_occam.core.observed import ObservedData
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.marginal import LOO_REMEDY

# A table may always have the first number of rows, and more if it stays within the second.
_FEW_COMBINATIONS, _MOST_CELLS = 32, 1e7
# Each round sums out at least one level of nesting, but only the ends of a chain.
_MOST_ROUNDS = 4


@dataclass(frozen=True)
class Summation:
    """Adds up the factors of each of some labels, and sums over that label's values.

    Attributes
    ----------
    axis
        The labels' colour.
    merged, into
        The factors that are used up, and the new factor to which each adds.
    kept
        The other factors, which follow the new ones.
    last
        No label of this colour is left, so the table loses the axis.
    """

    axis: int
    merged: np.ndarray
    into: np.ndarray
    kept: np.ndarray
    last: bool


@dataclass(frozen=True)
class Elimination:
    """The steps that leave one factor for each group: its marginal log-probability.

    Attributes
    ----------
    shape
        By colour, the most values that one of its labels has.
    colours
        By label.
    slots
        (colours, factors): the label of each colour on which each factor depends, or -1.
    groups
        By factor.
    """

    shape: tuple[int, ...]
    colours: np.ndarray
    slots: np.ndarray
    steps: tuple[Summation, ...]
    groups: np.ndarray

    @property
    def ranks(self) -> np.ndarray:
        """(combinations, labels): which of its values each label has in each row of the table."""
        return np.indices(self.shape).reshape(len(self.shape), -1).T[:, self.colours]


def plan_sum(incidence: csr_array, sizes: np.ndarray) -> Elimination | None:
    """From the incidence of factors (rows) on labels, and each label's number of values.

    None if the labels are not nested, but form a chain or cross.
    """
    # Each further colour multiplies the size of the table.
    colours, count = greedy_colours(incidence), incidence.shape[0]
    shape = tuple(int(sizes[colours == c].max()) for c in range(colours.max() + 1))
    combinations = math.prod(shape)
    if combinations > _FEW_COMBINATIONS and combinations * count > _MOST_CELLS:
        raise UnsupportedModelError(
            f"{combinations:,} combinations of their values for each of {count:,} terms are too "
            f"many. {LOO_REMEDY}"
        )
    first = np.full((len(shape), count), NONE)
    factors, labels = incidence.nonzero()
    first[colours[labels], factors] = labels

    slots, groups, steps = first, np.arange(count), []
    for axis in [*reversed(range(len(shape)))] * _MOST_ROUNDS:
        if found := _eliminate(slots, axis):
            step, slots = found
            moved = np.empty(len(step.merged) + len(step.kept), dtype=int)
            moved[step.merged] = step.into
            moved[step.kept] = step.into.max() + 1 + np.arange(len(step.kept))
            groups = moved[groups]
            steps.append(step)
    if (slots != NONE).any():
        return None
    return Elimination(shape, colours, first, tuple(steps), groups)


def _eliminate(slots: np.ndarray, axis: int) -> tuple[Summation, np.ndarray] | None:
    """Sum out the labels of one colour whose factors, together, meet no other colour twice."""
    own = np.flatnonzero(slots[axis] != NONE)
    labels, owner = np.unique(slots[axis, own], return_inverse=True)
    met = np.full((len(slots), len(labels)), NONE)
    np.maximum.at(met.T, owner, slots[:, own].T)
    clashes = ((slots[:, own] != NONE) & (slots[:, own] != met[:, owner])).any(axis=0)
    ready = np.bincount(owner, clashes, len(labels)) == 0
    if not ready.any():
        return None
    met[axis] = NONE
    merged, into = own[ready[owner]], (np.cumsum(ready) - 1)[owner[ready[owner]]]
    kept = np.setdiff1d(np.arange(slots.shape[1]), merged, assume_unique=True)
    step = Summation(axis, merged, into, kept, bool(ready.all()))
    return step, np.hstack([met[:, ready], slots[:, kept]])


def joined_into_blocks(observed: ObservedData, groups: np.ndarray, cause: str) -> ObservedData:
    """The data in which the terms of each group lie in one block. A term of group -1 has none."""
    terms, count = np.flatnonzero(groups != NONE), observed.blocks.max() + 1
    ends = observed.term_blocks[terms], count + groups[terms]
    joined = components(*ends, count + groups.max() + 1)[:count]
    if joined.max() + 1 == count:
        return observed
    return replace(observed, blocks=joined[observed.blocks], by_trial=False, dependence=cause)
