"""The candidates' penalties in one order of the observations, or averaged over random ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import permutations
from typing import NamedTuple

import numpy as np

from pymc_occam.core.numerics import IN_MEMORY, chunk_size, chunks
from pymc_occam.errors import FitError, UnsupportedModelError, naming
from pymc_occam.nml.sequential.refitting import Refitting
from pymc_occam.nml.sequential.steps import Method, Plan, first_sums
from pymc_occam.runtime import Runner, substream

# In `Method.seconds`: work that is done unasked, to better the error; the
# most that is done by default; and the most that is done at all.
_CHEAP, _USUAL, _MOST = 0.3, 30.0, 1800.0
# In nats: the default error, and what is sought while the work is cheap.
MCSE, _SMALL_ERROR = 0.1, 0.002
# The fewest random orders whose spread is trusted, the most, and the most units for all orders.
_PILOT, _MOST_ORDERS, _MOST_PERMUTED = 64, 4_000_000, 9
# A batch is about so many seconds of work.
_BATCH = 1.0
# So few steps are all taken.
_ALL_TAKEN = 30
# The relative tolerance of the normalisers: with no sampling error, and otherwise at most.
_FINE, _COARSE = 3e-4, 0.02
# In nats, a spread that is no more than rounding error.
_ROUNDING = 1e-9
_OTHERWISE = 'use another penalty, such as "aic" or "bic"'


class Averages(NamedTuple):
    """By candidate, the penalty and its error; the steps given, on average; and the orders."""

    values: np.ndarray
    errors: np.ndarray
    given: float
    orders: int


class _Batch(NamedTuple):
    """By order: each candidate's penalty and its stand-in's, the steps given, and the first."""

    penalties: np.ndarray
    stand_ins: np.ndarray
    given: np.ndarray
    firsts: np.ndarray


@dataclass(frozen=True)
class Sequence:
    """The candidates' methods, for steps that run through the same `units`, numbered from zero.

    The steps of one unit stay together. If the sequence is `ordered`, so do the units.
    """

    methods: Mapping[str, Method]
    units: np.ndarray
    ordered: bool

    @property
    def dense(self) -> int:
        most = max(method.steps.likelihood.space.size for method in self.methods.values())
        few = self.ordered or len(self.units) <= _ALL_TAKEN
        return len(self.units) if few else max(3 * most, 8)

    def seconds(self, dense: int) -> float:
        """Of one order."""
        shuffling = 2e-8 * len(self.units) * any(x.reads_all for x in self.methods.values())
        return shuffling + sum(method.seconds(dense) for method in self.methods.values())

    @property
    def least_seconds(self) -> float:
        return self.seconds(self.dense) * (1 if self.ordered else _PILOT)

    def is_cheap(self, budget: float) -> bool:
        """A call of the general maximiser takes long, however little work it has."""
        general = any(x.is_general for x in self.methods.values())
        return self.least_seconds < budget / 2 and not general

    def average(self, mcse: float | None, runner: Runner, budget: float | None = None) -> Averages:
        """To the error `mcse`, or a refusal. With none, or with a `budget`, as near as it can."""
        count, seed = int(self.units[-1]) + 1, np.random.SeedSequence(0)
        if self.least_seconds > _MOST:
            raise UnsupportedModelError(
                f"Sequential NML would take about {self.least_seconds / 60:,.0f} minutes of refits "
                f"for these {len(self.units):,} observations. Use fewer, or {_OTHERWISE}."
            )
        work = math.factorial(min(count, _MOST_PERMUTED + 1)) * self.seconds(self.dense)
        every = count <= _MOST_PERMUTED and work < (budget or _USUAL) / 6
        if self.ordered or every:
            ranks = np.array([range(count)] if self.ordered else list(permutations(range(count))))
            plan = Plan(len(self.units), _FINE * max(1, count / 100), seed)
            found = self._checked(self._run(np.argsort(ranks[:, self.units], kind="stable"), plan))
            values = found.penalties.mean(axis=0)
            return Averages(values, np.zeros(len(values)), float(found.given.mean()), len(ranks))

        goal, limit = mcse or MCSE, budget or (_MOST if mcse else _USUAL)
        plan = Plan(self.dense, float(np.clip(goal / 5, _FINE, _COARSE)), seed)
        expected = None
        batches: list[_Batch] = []
        done, wanted = 0, int(np.clip(_CHEAP / 4 / self.seconds(plan.dense), _PILOT, 1000))
        while True:
            each = self.seconds(plan.dense)
            size = min(max(int(_BATCH / each), _PILOT), chunk_size(self._length, IN_MEMORY))
            parts = -(-(wanted - done) // size)
            task = partial(_run_random, plan, -(-(wanted - done) // parts))
            keys = range(len(batches), len(batches) + parts)
            batches += runner.map(task, self, keys, description="Normalising")
            found = self._checked(_Batch(*map(np.concatenate, zip(*batches, strict=True))))
            if not done and self._stand_in and self._is_tracked(found):
                expected = self._stand_in.average(goal / 4, runner, limit / 4)
            done, (values, errors) = len(found.given), self._controlled(found, expected)
            # Steps that diverge must not be skipped, so the dense ones reach well past the usual.
            plan = replace(plan, dense=max(plan.dense, int(1.5 * np.quantile(found.given, 0.75))))
            variance, most = done * errors.max() ** 2, min(limit / each, _MOST_ORDERS)
            if mcse and not budget and variance / mcse**2 > most:
                raise FitError(
                    f"An mcse of {mcse:g} would take about {variance / mcse**2:,.0f} orders of the "
                    f"observations. Ask for {2 * np.sqrt(variance / most):.1g} or more, or "
                    f"{_OTHERWISE}."
                )
            unasked = min(variance / _SMALL_ERROR**2, _CHEAP / each)
            needed = max(min(variance / goal**2, most), unasked)
            if done >= needed:
                return Averages(values, errors, float(found.given.mean()), done)
            wanted = int(min(1.05 * needed + 1, 10 * done))

    @cached_property
    def _stand_in(self) -> "Sequence | None":
        """Closed forms in place of refits. Their penalties serve as control variates."""
        methods = {name: x.stand_in() for name, x in self.methods.items()}
        return None if methods == self.methods else replace(self, methods=methods)

    def _is_tracked(self, found: _Batch) -> bool:
        """Whether some refitted penalty follows its stand-in's, and so would gain from its mean."""
        refitted = [isinstance(x, Refitting) for x in self.methods.values()]
        with np.errstate(all="ignore"):
            left = np.var(found.penalties - found.stand_ins, axis=0)
        return bool(np.any(left < found.penalties.var(axis=0) / 2, where=refitted))

    @property
    def _length(self) -> int:
        """How much of each order is drawn at first."""
        count, head = len(self.units), 2 * self.dense
        whole = any(x.reads_all for x in self.methods.values()) or self.units[-1] < count - 1
        return count if whole or head**2 > count else head

    def _run(self, orders: np.ndarray, plan: Plan) -> _Batch | None:
        """None if the orders are cut short, and more of them is needed."""
        count, given, scanned = len(self.units), np.zeros(len(orders), dtype=int), {}
        # The model that gives most away saves the others that work.
        sizes = {name: x.steps.likelihood.space.size for name, x in self.methods.items()}
        for name in sorted(sizes, key=lambda x: -sizes[x]):
            with naming(name):
                given, scanned[name] = self.methods[name].scan(orders, given, plan)
        if orders.shape[1] < count and given.max() > orders.shape[1]:
            return None
        penalties, given = np.full((len(orders), len(self.methods)), np.inf), given - 1
        units = np.pad(self.units[orders], [(0, 0), (1, 1)], constant_values=-1)
        is_edge, lines = np.diff(units, axis=1) != 0, np.arange(len(orders))
        while (short := np.isinf(penalties).any(axis=1) & (given < orders.shape[1])).any():
            given = np.minimum(given + short, count)
            while not (whole := is_edge[lines, given]).all():
                given += ~whole
            for i, (name, method) in enumerate(self.methods.items()):
                offsets = first_sums(method.steps.offsets[orders[:, : given.max()]], given)
                penalties[:, i] = method.penalty(orders, given, scanned[name]) + offsets
        other = not self.ordered and self._stand_in and self._stand_in._run(orders, plan)
        return _Batch(
            penalties, other.penalties if other else penalties, given, orders[:, : self.dense]
        )

    def _checked(self, batch: _Batch | None) -> _Batch:
        assert batch is not None
        if batch.given.min() == len(self.units) or not np.isfinite(batch.penalties).all():
            raise UnsupportedModelError(
                "Some candidate's normaliser is still infinite at the last observation, so "
                "sequential NML has none to score. Drop a model that has a parameter for nearly "
                f"every observation, or {_OTHERWISE}."
            )
        return batch

    def _controlled(
        self, found: _Batch, expected: Averages | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The means and their errors, by regression on the stand-in and the first steps' scores."""
        count, sizes = len(found.given), np.bincount(self.units)
        firsts = found.firsts[:, : int(np.median(found.given)) // sizes[0] * sizes[0]]
        values, errors = np.empty((2, len(self.methods)))
        for i, steps in enumerate(method.steps for method in self.methods.values()):
            scores, controls = steps.scores + steps.offsets, np.zeros((count, 2))
            if np.ptp(sizes) == 0 and firsts.shape[1] % sizes[0] == 0:
                controls[:, 0] = (scores - scores.mean())[firsts].sum(axis=1)
            if expected and np.isfinite(found.stand_ins[:, i]).all():
                controls[:, 1] = found.stand_ins[:, i] - expected.values[i]
            controls *= controls.std(axis=0) > _ROUNDING
            slopes = np.linalg.lstsq(controls - controls.mean(axis=0), found.penalties[:, i])[0]
            rest = found.penalties[:, i] - controls @ slopes
            inherited = slopes[1] * expected.errors[i] if expected else 0.0
            values[i], errors[i] = rest.mean(), np.hypot(rest.std(ddof=3) / count**0.5, inherited)
        return values, np.where(errors > _ROUNDING, errors, 0.0)


def _run_random(plan: Plan, count: int, sequence: Sequence, key: int) -> _Batch:
    rng, units, length = substream(plan.seed, 0, key), sequence.units, sequence._length
    plan = replace(plan, seed=np.random.SeedSequence(0, spawn_key=(1, key)))
    heads = np.zeros((count, 0), dtype=int)
    with np.errstate(all="ignore"):
        if length < len(units):
            heads, repeated = np.zeros((count, length), dtype=int), np.ones(count, dtype=bool)
            while repeated.any():
                heads[repeated] = rng.integers(len(units), size=(repeated.sum(), length))
                repeated = (np.diff(np.sort(heads), axis=1) == 0).any(axis=1)
            if found := sequence._run(heads, plan):
                return found
        batches = []
        for part in chunks(count, len(units), IN_MEMORY):
            keys = rng.random((len(heads[part]), units[-1] + 1))
            np.put_along_axis(keys, heads[part], np.arange(-heads.shape[1], 0.0), axis=1)
            orders = np.argsort(keys[:, units], stable=bool(units[-1] < len(units) - 1))
            batches.append(sequence._run(orders, plan))
    return _Batch(*map(np.concatenate, zip(*filter(None, batches), strict=True)))
