"""Simulates data from each fitted candidate, refits all of them, and counts the choices."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import xarray as xr

from pymc_occam.decision.align import Alignment
from pymc_occam.decision.base.transfer import as_data, as_entries, censoring_limits, log_slopes
from pymc_occam.decision.base.transformations import UNKNOWN_TRANSFORMATION, transformation_of
from pymc_occam.decision.penalties import (
    COUNTING,
    PenaltyChoice,
    Setting,
    by_count,
    compute_penalties,
)
from pymc_occam.decision.ranking import TIE
from pymc_occam.decision.refits.recovery import Recovery
from pymc_occam.decision.refits.refit import Refitter
from pymc_occam.errors import IncomparableError, UnsupportedModelError, naming
from pymc_occam.likelihood.chain import Chain
from pymc_occam.likelihood.frequencies import maximum, parameter_count, probabilities
from pymc_occam.likelihood.protocol import select, select_data
from pymc_occam.likelihood.transitions import ChainLikelihood
from pymc_occam.runtime import substream

# The name of the model that makes the data, how many data sets, and their generator.
type Block = tuple[str, int, np.random.Generator]

_COUNTS_AT_ONCE = 2**22


def recover(setting: Setting, penalties: Mapping[str, PenaltyChoice], draws: int) -> Recovery:
    fits, names = setting.fits, list(setting.fits)
    only_chains = all(isinstance(fit.likelihood, ChainLikelihood) for fit in fits.values())
    trial = _Chains.of(setting) if only_chains else _Models.of(setting)
    fixed = {
        label: compute_penalties(penalty, setting)
        for label, penalty in penalties.items()
        if not (isinstance(penalty, str) and penalty.lower() in COUNTING)
    }
    blocks = [
        (name, min(trial.block_size, draws - at), substream(setting.seed, _key(name, names), at))
        for name in names
        for at in range(0, draws, trial.block_size)
    ]
    done = setting.runner.map(type(trial).run, trial, blocks, description="Refitting")  # type: ignore[arg-type]
    # Each is (true, data set, candidate).
    scores, k = (np.vstack(x).reshape(len(names), draws, -1) for x in zip(*done, strict=True))

    wins = []
    for label, penalty in penalties.items():
        if label in fixed:
            cost = np.array([fixed[label].by_model[name].value for name in names])
        else:
            levels, level = np.unique(k, return_inverse=True)
            rule = str(penalty).lower()
            cost = np.array([by_count(rule, x, setting.units.n).value for x in levels])[level]
        utility = scores - cost
        leading = (utility >= utility.max(axis=-1, keepdims=True) - TIE) & np.isfinite(utility)
        wins.append((leading / np.maximum(leading.sum(axis=-1, keepdims=True), 1)).mean(axis=1))
    labels = np.fromiter(names, object)
    coords = {"penalty": list(penalties), "true": labels, "chosen": labels}
    confusion = xr.DataArray(np.array(wins), coords, tuple(coords), name="confusion")
    failed = (1 - confusion.sum("chosen")).round(12).clip(min=0).rename("failed")

    notes = [*setting.units.alignment.notes, *(note for x in fixed.values() for note in x.notes)]
    notes += [
        f"{name}: {share:.2%} of the refits did not converge. No model is chosen on those data."
        for name, share in zip(names, np.isnan(scores).mean(axis=(0, 1)), strict=True)
        if share
    ]
    notes += [
        f"{name}: the penalty {label!r} is infinite, so it is never chosen. {x.reason}".strip()
        for label, each in fixed.items()
        for name, x in each.by_model.items()
        if np.isinf(x.value)
    ]
    notes += [
        f"The penalty {label!r} is that of the fit to the real data, and is not computed again."
        for label, penalty in penalties.items()
        if callable(penalty)
    ]
    return Recovery(confusion, failed, draws, tuple(dict.fromkeys(notes)))


def _key(name: str, names: list[str]) -> int:
    """A model's stream does not depend on the order in which the candidates are given."""
    return sorted(names, key=str).index(name)


@dataclass(frozen=True)
class _Models:
    """Any models: their covariates, trials, censoring limits and gaps stay as they are."""

    refitters: dict[str, Refitter]
    k: np.ndarray
    alignment: Alignment

    @classmethod
    def of(cls, setting: Setting) -> "_Models":
        fits, alignment = setting.fits, setting.units.alignment
        censoring_limits(alignment)
        jacobians = {
            name: x.log_jacobian[alignment.entries[name]] for name, x in alignment.samples.items()
        }
        for name, fit in fits.items():
            shared = all(np.allclose(jacobians[name], other) for other in jacobians.values())
            if not shared and transformation_of(name, alignment) is None:
                raise IncomparableError(
                    f"Model {name!r} cannot be given new data: {UNKNOWN_TRANSFORMATION}."
                )
            with naming(name):
                if fit.likelihood.chain is not None and not isinstance(
                    fit.likelihood, ChainLikelihood
                ):
                    raise UnsupportedModelError(
                        "Whole sequences cannot be simulated from a chain that has been altered. "
                        "Pass the model as `markov_chain` returned it."
                    )
                fit.likelihood.simulate(fit.optimum.theta[None], np.random.default_rng(0))
        refitters = {name: Refitter.of(fit.optimum, new_data=True) for name, fit in fits.items()}
        return cls(refitters, np.array([fit.k for fit in fits.values()]), alignment)

    @property
    def block_size(self) -> int:
        return min(refitter.block_size for refitter in self.refitters.values())

    def run(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Each candidate's maximum on each data set, NaN if it was not found, and its k."""
        true, count, rng = block
        optimum = self.refitters[true].optimum
        theta = np.tile(optimum.diagnosis.snapped, (count, 1))
        values = as_entries(optimum.likelihood.simulate(theta, rng), true, self.alignment)
        scores = []
        for name, refitter in self.refitters.items():
            likelihood, data = refitter.optimum.likelihood, as_data(values, name, self.alignment)
            weights, constant = likelihood.sample.counts[None], np.zeros(count)
            if any(outcome.trials is not None for outcome in likelihood.sample.outcomes):
                weights, constant = (
                    likelihood.default_weights(data),
                    likelihood.sample.offset_of(data),
                )
            if likelihood.sample.log_jacobian.any():
                constant = constant + log_slopes(values, name, self.alignment).sum(axis=1)
            # Counts that do not fit the trials are impossible, like any other data of no density.
            possible = np.flatnonzero(np.isfinite(constant))
            score = np.full(count, -np.inf)
            if possible.size:
                found = refitter(select(weights, possible), select_data(data, possible))
                known = found.converged | (found.value == -np.inf)
                score[possible] = np.where(known, found.value + constant[possible], np.nan)
            scores.append(score)
        return np.transpose(scores), np.tile(self.k, (count, 1))


@dataclass(frozen=True)
class _Chains:
    """Chains alone: whole sequences are simulated, and only their counts are kept."""

    longest: Chain
    tables: dict[str, np.ndarray]
    declared_k: list[int | None]

    @classmethod
    def of(cls, setting: Setting) -> "_Chains":
        chains = {
            name: x.likelihood.chain for name, x in setting.fits.items() if x.likelihood.chain
        }
        longest = max(chains.values(), key=lambda chain: chain.order)
        if not all(np.array_equal(chain.states, longest.states) for chain in chains.values()):
            raise IncomparableError(
                "The chains list different states, so one may not score what another simulates. "
                "Give them all the same `states=`."
            )
        tables = {
            name: probabilities(setting.fits[name].optimum.theta[None], chain.shape)[0]
            for name, chain in chains.items()
        }
        return cls(longest, tables, [fit.likelihood.declared_k for fit in setting.fits.values()])

    @property
    def block_size(self) -> int:
        each = max(
            int(np.prod(self.longest.shape)), len(self.longest.starts) * self.longest.shape[1]
        )
        return int(np.clip(_COUNTS_AT_ONCE // each, 1, 1000))

    def run(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        true, count, rng = block
        # A lower order ignores the earliest states, which are a context's leading digits.
        p = np.tile(self.tables[true], (self.longest.shape[0] // len(self.tables[true]), 1))
        counts = self.longest.simulate_counts(p, count, rng)
        own = [counts.reshape(count, -1, *x.shape).sum(axis=1) for x in self.tables.values()]
        k = [
            parameter_count(x) if declared is None else np.full(count, declared)
            for x, declared in zip(own, self.declared_k, strict=True)
        ]
        return np.transpose([maximum(x) for x in own]), np.transpose(k)
