"""The penalties that come from minimum description length: NML and its relatives."""

from collections.abc import Mapping

import numpy as np

from pymc_occam.errors import naming
from pymc_occam.likelihood.fit import Fit
from pymc_occam.nml.criteria import fia, jeffreys_evidence, lucky_maximum
from pymc_occam.nml.fisher import stable_from
from pymc_occam.nml.normaliser import normalise
from pymc_occam.nml.result import Complexity
from pymc_occam.runtime import Runner

MCSE = 0.02

type Found = tuple[dict[str, Complexity], tuple[str, ...]]

_NAMES = {
    "nml": "log NML",
    "lnml": "log luckiness NML",
    "fia": "FIA's approximation to log NML",
    "jeffreys": "the marginal likelihood under Jeffreys' prior",
}


def normalised_penalties(penalty: str, fits: Mapping[str, Fit], n: int, runner: Runner) -> Found:
    """Each model draws from its own stream, so neither its rivals nor its data change its value."""
    found, volumes, notes = {}, [], []
    for name, fit in fits.items():
        with naming(name):
            if penalty == "fia":
                found[name], volume = fia(fit.likelihood, MCSE, None, runner)
                volumes.append(volume)
            elif penalty == "jeffreys":
                found[name] = _jeffreys(_at_maximum(fit))
            else:
                found[name] = normalise(
                    fit.likelihood, luckiness=penalty == "lnml", mcse=MCSE, runner=runner
                )
                if penalty == "lnml":
                    found[name] = _with_luck(found[name], fit)
    if n < (least := stable_from(volumes, n)):
        notes.append(
            f"FIA's order of complexity is stable only from n = {least:,}, and n is {n:,}: here a "
            'model with more parameters is penalised less than one with fewer. Use penalty="nml".'
        )
    if any(fit.optimum.likelihood is not fit.likelihood for fit in fits.values()):
        notes.append(
            f"With a concentration above 0 the utility is not {_NAMES[penalty]}: the penalty is "
            "the same, but the score is taken under the prior's base measure as well as the data."
        )
    return found, tuple(notes)


def _at_maximum(fit: Fit) -> Fit:
    return fit if fit.optimum.likelihood is fit.likelihood else Fit.of(fit.likelihood)


def _jeffreys(fit: Fit) -> Complexity:
    value, error = jeffreys_evidence(fit.likelihood, fit.optimum.theta, MCSE)
    return Complexity(0.0 - value, error, "monte-carlo" if error else "exact", "")


def _with_luck(normaliser: Complexity, fit: Fit) -> Complexity:
    """The penalty that leaves the log of the luckiest likelihood, less the log normaliser."""
    if np.isinf(normaliser.value) or not fit.likelihood.space.size:
        return normaliser
    fit = _at_maximum(fit)
    cost = fit.log_likelihood - lucky_maximum(fit)
    return Complexity(
        normaliser.value + cost, normaliser.mcse, normaliser.method, normaliser.reason
    )
