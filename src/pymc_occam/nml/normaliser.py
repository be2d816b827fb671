"""Chooses how to find a model's NML normaliser: by argument, exactly, or by Monte Carlo."""

from functools import partial

import numpy as np

from pymc_occam.errors import FitError, UnsupportedModelError
from pymc_occam.likelihood.protocol import Likelihood
from pymc_occam.likelihood.structure import Structure, Table
from pymc_occam.nml.closed_forms import bounded_families, gaussian_luckiness
from pymc_occam.nml.counts import Counts
from pymc_occam.nml.enumeration import list_data_sets, sum_suprema
from pymc_occam.nml.experiment import Experiment
from pymc_occam.nml.memory import remembered
from pymc_occam.nml.monte_carlo import estimate
from pymc_occam.nml.multinomial import log_multinomial_complexity
from pymc_occam.nml.parts import child_seed, distinct, is_free
from pymc_occam.nml.result import Complexity
from pymc_occam.nml.sequences import normalise_chain
from pymc_occam.runtime import Runner

# The most data sets to fit one by one, by the method asked for.
MOST_ENUMERATED = {"auto": 30_000, "exact": 2_000_000}


def normalise(
    likelihood: Likelihood,
    *,
    method: str = "auto",
    luckiness: bool = False,
    mcse: float = 0.02,
    seed: np.random.SeedSequence | None = None,
    runner: Runner,
) -> Complexity:
    """`method` is "auto", "exact" or "monte-carlo". With no seed, the model supplies its own."""
    if likelihood.chain is not None:
        return normalise_chain(likelihood.chain, method, luckiness, mcse, seed, runner)
    structure = likelihood.structure()
    if not likelihood.space.size:
        return Complexity(0.0, 0.0, "exact", "The model has no free parameter.")
    if reason := structure.divergence(luckiness):
        return Complexity(np.inf, 0.0, "exact", reason)
    compute = partial(_finite, likelihood, structure, method, luckiness, mcse, runner)
    return remembered(structure, (method, mcse), luckiness, seed, compute)


def _finite(
    likelihood: Likelihood,
    structure: Structure,
    method: str,
    luckiness: bool,
    mcse: float,
    runner: Runner,
    seed: np.random.SeedSequence,
) -> Complexity:
    luck, space = structure.log_prior if luckiness else None, likelihood.space
    tables = structure.tables(whole=luckiness, formulas=method == "monte-carlo")
    if tables is None:
        value = None if method == "monte-carlo" else _closed_form(likelihood, structure, luckiness)
        exact = [] if value is None else [(value, "a closed form")]
        left = [] if exact else [(Experiment(likelihood, luck), 1)]
    else:
        exact, left = [], []
        for table, copies in distinct(tables):
            if not luckiness and method != "monte-carlo" and is_free(table, space):
                exact.append((copies * _free(table), "the formula for free multinomials"))
                continue
            experiment = Experiment(Counts(table, space), luck)
            if found := _enumerated(experiment, table, method, runner):
                exact.append((copies * found[0], found[1]))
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
        part = estimate(experiment, allowed, child_seed(seed, index), runner)
        value, variance = value + copies * part.value, variance + (copies * part.mcse) ** 2
        ways.append(part.reason)
    how = " and ".join(list(dict.fromkeys(ways))[:3]) or "the data's indifference to the parameters"
    kind = "monte-carlo" if left else "exact"
    return Complexity(float(value), float(np.sqrt(variance)), kind, f"From {how}.")


def _free(table: Table) -> float:
    shapes, counts = np.unique([table.trials, table.sizes], axis=1, return_counts=True)
    return float(counts @ [log_multinomial_complexity(n, size) for n, size in shapes.T.tolist()])


def _enumerated(
    experiment: Experiment, table: Table, method: str, runner: Runner
) -> tuple[float, str] | None:
    listed = list_data_sets(table, MOST_ENUMERATED[method]) if method in MOST_ENUMERATED else None
    if listed is None:
        return None
    try:
        return sum_suprema(
            experiment, *listed, runner
        ), f"fits to {len(listed[0]):,} sets of counts"
    except FitError:
        if method == "exact":
            raise
        return None


def _closed_form(likelihood: Likelihood, structure: Structure, luckiness: bool) -> float | None:
    if luckiness:
        scales = structure.normal_prior_scales
        return None if scales is None else gaussian_luckiness(structure.rows(), scales)
    return None if structure.constraints else bounded_families(structure.rows(), likelihood.space)
