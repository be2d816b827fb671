"""Sequential NML with no refits: for fixed distributions, free tables and Normal regressions."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaln, xlogy

from pymc_occam.core.numerics import IN_MEMORY, chunks
from pymc_occam.core.sparse import ranks_within
from pymc_occam.nml.sequential.steps import Method, Plan, Steps, first_sums

# A row within this share of its length of the span of earlier ones lies in it.
_IN_THE_SPAN = 1e-8
_TAU_E = 2 * np.pi * np.exp(1)


class Fixed(Method):
    """A model with no parameter, whose every normaliser is one."""

    reads_all = False

    def seconds(self, dense: int) -> float:
        return 2e-7

    def penalty(self, orders: np.ndarray, given: np.ndarray, scanned: object) -> np.ndarray:
        return first_sums(self.steps.scores[orders], given)


class FreeTable(Method):
    """Each step falls in one of the `cells` of one of the `groups`, which have so many `sizes`.

    A trial in a cell with count c, of a group with count N, raises the maximum by φ(c) - φ(N), for
    φ(c) = (c + 1) ln(c + 1) - c ln c.
    """

    def __init__(
        self, steps: Steps, groups: np.ndarray, cells: np.ndarray, sizes: np.ndarray
    ) -> None:
        super().__init__(steps)
        self.groups, self.cells, self.sizes = groups, groups * sizes.max() + cells, sizes

    def seconds(self, dense: int) -> float:
        return 2e-7 * len(self.groups)

    def penalty(self, orders: np.ndarray, given: np.ndarray, scanned: object) -> np.ndarray:
        counts, lines = np.arange(orders.shape[1] + 2.0), np.arange(len(orders))[:, None]
        rise = np.diff(xlogy(counts, counts))
        groups, cells = (
            (x[orders] + lines * (x.max() + 1)).ravel() for x in (self.groups, self.cells)
        )
        in_group, in_cell = ranks_within(groups), ranks_within(cells)
        # The sum of exp φ over a group's cells changes only in the cell of each step.
        growth, by_group = np.diff(np.exp(rise))[in_cell], np.argsort(groups, kind="stable")
        before = np.cumsum(growth[by_group]) - growth[by_group]
        totals = self.sizes[orders].ravel().astype(float)
        totals[by_group] += before - before[np.arange(len(before)) - in_group[by_group]]
        is_given = (np.arange(orders.shape[1]) < given[:, None]).ravel()
        each = np.where(is_given, rise[in_cell], np.log(totals)) - rise[in_group]
        return each.reshape(orders.shape).sum(axis=1)


@dataclass(eq=False)
class LinearNormal(Method):
    """A step with leverage h has a normaliser proportional to (1 - h) ** -½.

    The product of those is the root of a ratio of determinants of X'X. With an unknown scale the
    other factor is the same for all data, as the integrand is a Student density.

    The arrays are by step. The columns of `basis` are orthonormal, so that X'X of all the rows has
    a determinant of one; and `constants` are what a log-density has besides a standard Normal's.
    """

    reads_all = False

    basis: np.ndarray
    residuals: np.ndarray
    constants: np.ndarray
    has_scale: bool

    def __post_init__(self) -> None:
        basis, residuals, self.rank = self.basis, self.residuals, self.basis.shape[1]
        self.squares = float(residuals @ residuals) or 1.0
        self.matrix = np.column_stack([basis, residuals / np.sqrt(self.squares)])
        t = np.arange(2.0, len(residuals) + 1)
        logs = np.diff(xlogy(t, t), prepend=0) / 2 + betaln(0.5, (t - 1) / 2)
        self.later = np.cumsum(np.append(0, (logs - np.log(_TAU_E) / 2)[::-1]))[::-1]

    def seconds(self, dense: int) -> float:
        return 1e-6 + 2e-8 * (self.rank + 2) ** 2.5

    def scan(self, orders: np.ndarray, given: np.ndarray, plan: Plan) -> tuple[np.ndarray, None]:
        """Steps are given until the rows span the design, and the residuals if they set a scale."""
        size = self.rank + self.has_scale
        rows = self.matrix[:, :size]
        needed = np.full(len(orders), orders.shape[1] + 1 if size else 0)
        i, ranks = np.flatnonzero(needed), np.zeros(len(orders), dtype=int)
        axes = np.zeros((len(orders), size, size))
        for t in range(orders.shape[1]):
            if not i.size:
                break
            rest = row = rows[orders[i, t]]
            for _ in range(2):  # Gram and Schmidt's method needs a second pass to keep its digits.
                rest = rest - np.vecmat(np.matvec(axes, rest), axes)
            lengths = np.sqrt(np.vecdot(rest, rest))
            floor = _IN_THE_SPAN * np.sqrt(np.vecdot(row, row) + 1e-8 / len(rows))
            new = np.flatnonzero(lengths > floor)
            axes[new, ranks[new]], ranks[new] = rest[new] / lengths[new, None], ranks[new] + 1
            if (full := ranks == size).any():
                needed[i[full]] = t + 1
                i, axes, ranks = i[~full], axes[~full], ranks[~full]
        return np.maximum(given, needed), None

    def penalty(self, orders: np.ndarray, given: np.ndarray, scanned: object) -> np.ndarray:
        size, longest = self.rank + 1, given.max()
        logs = np.empty((len(orders), size))
        for part in chunks(len(orders), size * (longest + 1), IN_MEMORY):
            is_given = np.arange(longest) < given[part, None]
            first = self.matrix[orders[part, :longest]] * is_given[:, :, None]
            triangle = np.linalg.qr(np.pad(first, [(0, 0), (0, 1), (0, 0)]), mode="r")
            logs[part] = np.log(np.abs(np.diagonal(triangle, axis1=1, axis2=2)))
        squares = self.squares * np.exp(2 * logs[:, -1])
        if self.has_scale:
            top = self.later[given - 1] - given / 2 * np.log(_TAU_E * squares / given)
        else:
            top = -(given * np.log(2 * np.pi) + squares) / 2
        return top + first_sums(self.constants[orders], given) - logs[:, :-1].sum(axis=1)
