"""NML and its relatives for a Markov chain, whose earlier states are not fixed covariates."""

import numpy as np
from scipy.special import gammaln, xlogy

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.likelihood.chain import Chain
from pymc_occam.nml.markov import chain_complexity
from pymc_occam.nml.multinomial import log_jeffreys_sequence
from pymc_occam.nml.result import Complexity
from pymc_occam.runtime import Runner


def normalise_chain(
    chain: Chain,
    method: str,
    luckiness: bool,
    mcse: float,
    seed: np.random.SeedSequence | None,
    runner: Runner,
) -> Complexity:
    seed = np.random.SeedSequence(0) if seed is None else seed
    value, error, how = chain_complexity(chain, method=method, mcse=mcse, seed=seed, runner=runner)
    reason = "For all sequences that begin with the given states."
    return Complexity(value + luckiness * log_flat_prior(chain), error, how, reason)


def log_flat_prior(chain: Chain) -> float:
    """A chain's prior is uniform, so its luckiness is this constant."""
    contexts, states = chain.shape
    return float(contexts * gammaln(states))


def chain_evidence(chain: Chain) -> float:
    """The log marginal likelihood under Jeffreys' prior, less the greatest log-likelihood."""
    if chain.order or not chain.free:
        raise UnsupportedModelError(
            "Jeffreys' prior is not computed for a Markov chain, whose earlier states are not "
            'fixed covariates. Use penalty="nml", "fia" or "bic".'
        )
    counts = np.bincount(chain.codes[chain.after(chain.given)], minlength=chain.shape[1])
    return log_jeffreys_sequence(counts) - float(xlogy(counts, counts / counts.sum()).sum())
