"""NML's relatives for a whole model: FIA, and the scores under luckiness or Jeffreys' prior."""

from functools import partial

import numpy as np

from pymc_occam.errors import FitError, UnsupportedModelError
from pymc_occam.likelihood.fit import Fit
from pymc_occam.likelihood.local.ascent import Settings
from pymc_occam.likelihood.protocol import Likelihood
from pymc_occam.likelihood.structure import Structure, Table
from pymc_occam.nml import fisher
from pymc_occam.nml.experiment import DataSets, Experiment
from pymc_occam.nml.fisher import Volume
from pymc_occam.nml.memory import remembered
from pymc_occam.nml.parts import distinct, is_free
from pymc_occam.nml.result import Complexity
from pymc_occam.nml.sequences import chain_evidence, log_flat_prior, normalise_chain
from pymc_occam.runtime import Runner, substream

_LUCKY_STARTS = 24


def fia(
    likelihood: Likelihood, mcse: float, seed: np.random.SeedSequence | None, runner: Runner
) -> tuple[Complexity, Volume]:
    """The Fisher information approximation to the log normaliser, and the volume behind it."""
    if (chain := likelihood.chain) is not None:
        found, k = (
            normalise_chain(chain, "fia", False, mcse, seed, runner),
            chain.shape[0] * (chain.shape[1] - 1),
        )
        return found, Volume(found.value + k / 2 * np.log(2 * np.pi), found.mcse, k)
    structure = likelihood.structure()
    if reason := structure.divergence(False):
        infinite = Complexity(
            np.inf, 0.0, "fia", f"FIA has nothing finite to approximate. {reason}"
        )
        return infinite, Volume(np.inf, 0.0, likelihood.space.size)
    volume = _volume(likelihood, structure, mcse, seed)
    reason = f"An approximation for large samples, from the Fisher information (k = {volume.k})."
    return Complexity(volume.fia, volume.mcse, "fia", reason), volume


def jeffreys_evidence(
    likelihood: Likelihood, estimate: np.ndarray, mcse: float
) -> tuple[float, float]:
    """The log marginal likelihood under Jeffreys' prior, less its maximum, and its error."""
    if likelihood.chain is not None:
        return chain_evidence(likelihood.chain), 0.0
    structure, space = likelihood.structure(), likelihood.space
    if reason := structure.divergence(False):
        raise UnsupportedModelError(
            "Jeffreys' prior is improper, or cannot be shown to be proper, so it gives no marginal "
            f"likelihood. {reason}"
        )
    volume, tables = (
        _volume(likelihood, structure, mcse / np.sqrt(2), None),
        _parts(likelihood, structure),
    )
    total, variance = -volume.log, volume.mcse**2
    rng = substream(np.random.SeedSequence(int.from_bytes(structure.fingerprint(False))), 1)
    for table in tables:
        if table is not None and is_free(table, space):
            total += fisher.free_evidence(table) + fisher.free_volume(table).log
            continue
        information = fisher.information_of(likelihood, structure, table)
        value, error = fisher.evidence(information, estimate, mcse / np.sqrt(2 * len(tables)), rng)
        total, variance = total + value, variance + error**2
    return total, float(np.sqrt(variance))


def lucky_maximum(fit: Fit) -> float:
    """The greatest log of the observed data's likelihood times the prior's density."""
    likelihood, estimate = fit.likelihood, fit.optimum.theta
    if likelihood.chain is not None:
        return fit.log_likelihood + log_flat_prior(likelihood.chain)
    experiment = Experiment(likelihood, likelihood.structure().log_prior)
    warp, sample = experiment.warp, likelihood.sample
    starts = np.vstack([estimate, likelihood.space.start])
    starts = np.vstack([starts, likelihood.prior_draws(_LUCKY_STARTS, np.random.default_rng(0))])
    found = experiment.climb(
        warp.inside(warp.from_box(starts)), DataSets(sample.counts[None], sample.data), Settings()
    )
    values = np.nan_to_num(found.value, nan=-np.inf, neginf=-np.inf)
    if not (found.converged & (values > values.max() - 1e-6)).any():
        raise FitError(
            f"The maximum of the likelihood times the prior was not found in {experiment.names}. "
            "Rescale the covariates, or narrow the priors."
        )
    return float(values.max() + sample.offsets.sum())


def _parts(likelihood: Likelihood, structure: Structure) -> list[Table] | list[None]:
    """The tables, or None for a whole model that is not made of cells."""
    tables = structure.tables() if likelihood.space.size else []
    return [None] if tables is None else tables


def _volume(
    likelihood: Likelihood, structure: Structure, mcse: float, seed: np.random.SeedSequence | None
) -> Volume:
    compute = partial(_integrated, likelihood, structure, mcse)
    return remembered(structure, ("volume", mcse), False, seed, compute)


def _integrated(
    likelihood: Likelihood, structure: Structure, mcse: float, seed: np.random.SeedSequence
) -> Volume:
    tables = structure.tables() if likelihood.space.size else []
    parts: list[tuple[Table | None, int]] = [(None, 1)] if tables is None else [*distinct(tables)]
    log, variance, k = 0.0, 0.0, 0
    for index, (table, copies) in enumerate(parts):
        if table is not None and is_free(table, likelihood.space):
            part = fisher.free_volume(table)
        else:
            information = fisher.information_of(likelihood, structure, table)
            allowed = mcse / np.sqrt(copies * sum(count for _, count in parts))
            part = fisher.volume(information, allowed, substream(seed, index))
        log, k = log + copies * part.log, k + copies * part.k
        variance += (copies * part.mcse) ** 2
    return Volume(log, float(np.sqrt(variance)), k)
