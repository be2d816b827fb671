"""Chooses how to find a model's NML normaliser: by argument, exactly, or by Monte Carlo."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import cast

import numpy as np

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.numerics import unit_length
from pymc_occam.core.space import ParameterSpace
from pymc_occam.core.structure import Complexity, MultinomialTable, Structure
from pymc_occam.errors import FitError, UnsupportedModelError
from pymc_occam.nml import fisher
from pymc_occam.nml.closed_forms import (
    bounded_families,
    gaussian_luckiness,
    log_multinomial_complexity,
)
from pymc_occam.nml.enumeration import sum_suprema
from pymc_occam.nml.experiment import Experiment
from pymc_occam.nml.fisher import Volume
from pymc_occam.nml.model_experiment import ModelExperiment
from pymc_occam.nml.monte_carlo import estimate
from pymc_occam.nml.table_experiment import TableExperiment
from pymc_occam.optimize.bfgs import AscentSettings
from pymc_occam.optimize.multistart import CONFIDENCE, MOST_ROUNDS, Starts
from pymc_occam.runtime import Runner, Seed, substream

# The most data sets to fit one by one, by the method asked for.
MOST_ENUMERATED = {"auto": 30_000, "exact": 2_000_000}
# A whole sequence takes as long to fit as so many sets of counts.
_SEQUENCE_COST = 7
# Draws from the priors in one round of the search for the penalised maximum.
_PRIOR_STARTS = 24
_MOST_CACHED = 1024

_cache: dict[Hashable, object] = {}
_log = logging.getLogger(__name__)


class GeneralNormaliser:
    """Implements `Normaliser` for any model that has a `Structure`."""

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood = likelihood.structure().with_feedback(likelihood)
        self.structure = self.likelihood.structure()

    def complexity(
        self, method: str, luckiness: bool, mcse: float, seed: Seed | None, runner: Runner
    ) -> Complexity:
        likelihood, structure = self.likelihood, self.structure
        if not likelihood.space.size:
            return Complexity(0.0, 0.0, "exact", "The model has no free parameter.")
        if reason := structure.divergence(luckiness):
            return Complexity(np.inf, 0.0, "exact", reason)
        compute = partial(_log_normaliser, likelihood, structure, method, luckiness, mcse, runner)
        return _cached(structure, (method, mcse), luckiness, seed, compute)

    def fia(self, mcse: float, seed: Seed | None, runner: Runner) -> tuple[Complexity, int]:
        if reason := self.structure.divergence(False):
            reason = f"FIA has nothing finite to approximate. {reason}"
            return Complexity(np.inf, 0.0, "fia", reason), self.likelihood.space.size
        volume = _volume(self.likelihood, self.structure, mcse, seed)
        reason = (
            f"An approximation for large samples, from the Fisher information (k = {volume.k})."
        )
        return Complexity(volume.fia, volume.mcse, "fia", reason), volume.k

    def jeffreys_regret(self, theta_hat: np.ndarray, mcse: float) -> tuple[float, float]:
        likelihood, structure = self.likelihood, self.structure
        if reason := structure.divergence(False):
            raise UnsupportedModelError(
                "Jeffreys' prior is improper, or cannot be shown to be proper, so it gives no "
                f"marginal likelihood. {reason}"
            )
        volume = _volume(likelihood, structure, mcse / np.sqrt(2), None)
        tables, regret, variance = _parts(likelihood, structure), volume.log, volume.mcse**2
        rng = substream(np.random.SeedSequence(int.from_bytes(structure.fingerprint(False))), 1)
        for table in tables:
            if table is not None and is_free(table, likelihood.space):
                regret -= fisher.free_evidence(table) + fisher.free_volume(table).log
                continue
            experiment = fisher.experiment_for(likelihood, structure, table)
            value, error = fisher.evidence(
                experiment, theta_hat, mcse / np.sqrt(2 * len(tables)), rng
            )
            regret, variance = regret - value, variance + error**2
        return regret, float(np.sqrt(variance))

    def luckiness_regret(self, theta_hat: np.ndarray) -> float:
        likelihood = self.likelihood
        experiment = ModelExperiment(likelihood, self.structure.log_prior)
        transform, rng = experiment.transform, np.random.default_rng(0)
        search = experiment.search(experiment.observed(theta_hat)[0], AscentSettings())

        def generate(_: np.ndarray) -> Starts:
            draws = likelihood.prior_draws(_PRIOR_STARTS, rng)
            theta = np.vstack([theta_hat, likelihood.space.start, draws])
            return Starts(transform.inside(transform.from_box(theta)), 0, np.arange(len(theta)) > 1)

        search.run([generate], CONFIDENCE, MOST_ROUNDS)
        if not (search.at_top & search.ends.converged).any():
            raise FitError(
                f"The maximum of the likelihood times the prior was not found in "
                f"{experiment.names}. Rescale the covariates, or narrow the priors."
            )
        return float(likelihood.log_likelihood(theta_hat[None])[0] - search.top[0])


def _log_normaliser(
    likelihood: Likelihood,
    structure: Structure,
    method: str,
    luckiness: bool,
    mcse: float,
    runner: Runner,
    seed: np.random.SeedSequence,
) -> Complexity:
    log_prior, space = structure.log_prior if luckiness else None, likelihood.space
    tables = structure.tables(whole=luckiness, formulas=method == "monte-carlo")
    left: list[tuple[Experiment, int]]
    if tables is None:
        value = None if method == "monte-carlo" else _closed_form(likelihood, structure, luckiness)
        exact = [] if value is None else [(value, "a closed form")]
        if not exact:
            whole = ModelExperiment(likelihood, log_prior)
            exact = _enumerated(whole, method, runner)
        left = [] if exact else [(whole, 1)]
    else:
        exact, left = [], []
        for table, copies in _distinct(tables):
            if not luckiness and method != "monte-carlo" and is_free(table, space):
                exact.append(
                    (copies * _free_complexity(table), "the formula for free multinomials")
                )
                continue
            experiment: Experiment = TableExperiment(table, space, log_prior)
            if found := _enumerated(experiment, method, runner):
                exact += [(copies * value, how) for value, how in found]
            else:
                left.append((experiment, copies))
    if left and method == "exact":
        raise UnsupportedModelError(
            f"The normaliser over {left[0][0].names} has no closed form, and its possible data "
            f'sets cannot be listed (the limit is {MOST_ENUMERATED["exact"]:,}). Use method="auto".'
        )
    value, variance, ways = sum(x for x, _ in exact), 0.0, [how for _, how in exact]
    for index, (experiment, copies) in enumerate(left):
        allowed = mcse / np.sqrt(copies * sum(count for _, count in left))
        own = np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, index))
        part = estimate(experiment, allowed, own, runner)
        value, variance = value + copies * part.value, variance + (copies * part.mcse) ** 2
        ways.append(part.reason)
    how = " and ".join(list(dict.fromkeys(ways))[:3]) or "the data's indifference to the parameters"
    kind = "monte-carlo" if left else "exact"
    return Complexity(float(value), float(np.sqrt(variance)), kind, f"From {how}.")


def _free_complexity(table: MultinomialTable) -> float:
    shapes, counts = np.unique([table.trials, table.sizes], axis=1, return_counts=True)
    return float(counts @ [log_multinomial_complexity(n, size) for n, size in shapes.T.tolist()])


def _enumerated(experiment: Experiment, method: str, runner: Runner) -> list[tuple[float, str]]:
    """The exact value and how it was found, if the data sets can be listed and fitted."""
    cost = _SEQUENCE_COST if isinstance(experiment, ModelExperiment) and method == "auto" else 1
    listed = method in MOST_ENUMERATED and experiment.listed(MOST_ENUMERATED[method] // cost)
    if not listed:
        return []
    sets = listed[0]
    how = f"fits to {len(sets):,} {'sets of counts' if sets.data is None else 'sequences'}"
    try:
        return [(sum_suprema(experiment, *listed, runner), how)]
    except FitError as error:
        if method == "exact":
            raise
        _log.info("Enumeration gives way to Monte Carlo: %s", error)
        return []


def _closed_form(likelihood: Likelihood, structure: Structure, luckiness: bool) -> float | None:
    if luckiness:
        scales = structure.normal_prior_scales
        return None if scales is None else gaussian_luckiness(structure.rows(), scales)
    return None if structure.constraints else bounded_families(structure.rows(), likelihood.space)


def _parts(likelihood: Likelihood, structure: Structure) -> list[MultinomialTable] | list[None]:
    """The tables, or None for a whole model that is not made of cells."""
    tables = structure.tables() if likelihood.space.size else []
    return [None] if tables is None else tables


def _volume(
    likelihood: Likelihood, structure: Structure, mcse: float, seed: np.random.SeedSequence | None
) -> Volume:
    compute = partial(_integrate_volume, likelihood, structure, mcse)
    return _cached(structure, ("volume", mcse), False, seed, compute)


def _integrate_volume(
    likelihood: Likelihood, structure: Structure, mcse: float, seed: np.random.SeedSequence
) -> Volume:
    tables = structure.tables() if likelihood.space.size else []
    parts: list[tuple[MultinomialTable | None, int]] = (
        [(None, 1)] if tables is None else [*_distinct(tables)]
    )
    log, variance, k = 0.0, 0.0, 0
    for index, (table, copies) in enumerate(parts):
        if table is not None and is_free(table, likelihood.space):
            part = fisher.free_volume(table)
        else:
            experiment = fisher.experiment_for(likelihood, structure, table)
            allowed = mcse / np.sqrt(copies * sum(count for _, count in parts))
            part = fisher.volume(experiment, allowed, substream(seed, index))
        log, k = log + copies * part.log, k + copies * part.k
        variance += (copies * part.mcse) ** 2
    return Volume(log, float(np.sqrt(variance)), k)


def is_free(table: MultinomialTable, space: ParameterSpace) -> bool:
    """Whether every group can have any probabilities: so declared, or by saturated logits."""
    if table.free or not len(table.sizes):
        return True
    own, logits = table.coordinates, table.logits
    unbounded = np.isinf([space.lower[own], space.upper[own]]).all()
    if logits is None or table.constraints or not unbounded or len(own) < np.sum(table.sizes - 1):
        return False
    contrasts = logits.matrix - np.repeat(logits.matrix[table.firsts], table.sizes, axis=0)
    rank = np.linalg.matrix_rank(unit_length(contrasts, 0), rtol=1e-11)
    return bool(rank == np.sum(table.sizes - 1))


def _distinct(tables: list[MultinomialTable]) -> list[tuple[MultinomialTable, int]]:
    """One of each kind of table, and how many of that kind there are."""
    keys = [i if table.signature is None else table.signature for i, table in enumerate(tables)]
    return [(tables[keys.index(key)], count) for key, count in Counter(keys).items()]


def _cached[Result](
    structure: Structure,
    question: tuple[Hashable, ...],
    luckiness: bool,
    seed: np.random.SeedSequence | None,
    compute: Callable[[np.random.SeedSequence], Result],
) -> Result:
    """Compute once for each model, with a seed that depends only on it and on any seed given."""
    fingerprint = structure.fingerprint(luckiness)
    words = [] if seed is None else seed.generate_state(4).tolist()
    own = np.random.SeedSequence([int.from_bytes(fingerprint), *words])
    if not structure.shareable:
        return compute(own)
    key = (fingerprint, question, luckiness, *words)
    if (result := _cache.get(key)) is None:
        result = _cache[key] = compute(own)
        for old in list(_cache)[:-_MOST_CACHED]:
            _cache.pop(old, None)
    return cast("Result", result)


def clear_cache() -> None:
    _cache.clear()
