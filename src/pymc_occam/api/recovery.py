"""How often each penalty finds the model that made the data."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from numbers import Real

import numpy as np

from pymc_occam.api.arguments import Model, check_candidates, read_all
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.errors import FitError, for_each
from pymc_occam.optimize.fit import Fit
from pymc_occam.pymc_model.structure.feedback import with_feedback
from pymc_occam.runtime import RandomSeed, Runner, check_draws, check_numbers, seed_sequence
from pymc_occam.selection.candidates import fit_all, prepare
from pymc_occam.selection.penalties import (
    CROSS_VALIDATION,
    FitPenalty,
    FittedCandidates,
    ModelPenalty,
    Penalty,
    PenaltyChoice,
    PosteriorPenalty,
    penalty_names,
    read_penalty,
)
from pymc_occam.selection.recovery import Recovery, recover, with_projections


@np.errstate(all="ignore")
def recovery(
    candidates: Mapping[str, Model],
    *,
    penalties: PenaltyChoice | Sequence[PenaltyChoice] | Mapping[str, PenaltyChoice] = (
        "aic",
        "bic",
    ),
    draws: int = 1000,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    cores: int | None = None,
    executor: Executor | None = None,
    backend: str | None = None,
) -> Recovery:
    """Simulate from each fitted candidate, refit them all, and count which one is chosen.

    Covariates, numbers of trials, censoring limits and missing rows stay as they are. Markov
    chains, and models in which earlier outcomes feed later ones, make whole new sequences.

    Parameters
    ----------
    candidates : mapping of str to pymc.Model, bambi.Model, Candidate or Fit
        Each is simulated at its maximum-likelihood estimate.
    penalties : penalty, sequence of penalties, or mapping from label to penalty
        Each is ``"none"``, ``"aic"``, ``"aicc"``, ``"bic"``, ``"cv"``, ``"nml"`` or ``"fia"``, a
        mapping from model name to nats, or a function of a `Fit`, which is called once on the real
        fit. ``"cv"`` holds out each unit of each data set.
    draws : int, default 1000
        The number of data sets from each candidate.
    random_seed, progressbar, cores, executor, backend
        As in `compare`.

    Returns
    -------
    Recovery

    Raises
    ------
    UnsupportedModelError
        If data cannot be simulated from a candidate.
    FitError
        If a candidate cannot be fitted to the real data.

    Examples
    --------
    >>> import pymc_occam as oc
    >>> days = "ssssrrrsssssrrrrssssssrrrsssrrrr" * 4
    >>> chains = {"iid": oc.categorical(days), "markov": oc.markov_chain(days)}
    >>> result = oc.recovery(chains, penalties="bic", random_seed=1)
    >>> bool(result.confusion.sel(penalty="bic", true="markov", chosen="markov") > 0.99)
    True
    """
    labelled = _read_penalties(penalties, check_candidates(candidates))
    draws, seed = check_draws(draws), seed_sequence(random_seed)
    check_numbers(draws, len(candidates) ** 2, "candidates")
    runner = Runner(cores, executor, progressbar)

    aligned, fits = prepare(for_each(_following_new_data, read_all(candidates, backend))), {}
    for name, fit in fit_all(with_projections(aligned), runner).items():
        if isinstance(fit, FitError):
            raise FitError(f"Model {name!r} has no estimate to simulate from. {fit}") from fit
        fits[name] = fit
    return recover(FittedCandidates(fits, aligned.units), labelled, draws, seed, runner)


def _following_new_data(read: Likelihood | Fit) -> Likelihood | Fit:
    """Earlier outcomes that feed the model must be the simulated ones."""
    likelihood = read.likelihood if isinstance(read, Fit) else read
    linked = with_feedback(likelihood)
    return read if linked is likelihood else linked


def _read_penalties(penalties: object, names: list[str]) -> dict[str, FitPenalty]:
    in_nats = isinstance(penalties, Mapping) and any(
        isinstance(x, Real) for x in penalties.values()
    )
    if in_nats or isinstance(penalties, str) or not isinstance(penalties, Sequence | Mapping):
        penalties = [penalties]
    if isinstance(penalties, Mapping):
        labelled = dict(penalties)
    else:
        labelled = {}
        for penalty in penalties:
            label = penalty.lower() if isinstance(penalty, str) else "custom"
            taken = label in labelled and not isinstance(penalty, str)
            labelled[f"{label} {len(labelled) + 1}" if taken else label] = penalty
    if not labelled:
        raise ValueError('penalties is empty. Give at least one, such as "aic".')
    return {label: _reusable(read_penalty(penalty, names)) for label, penalty in labelled.items()}


def _reusable(penalty: Penalty) -> FitPenalty:
    if isinstance(penalty, PosteriorPenalty) or _is_out_of_reach(penalty):
        raise ValueError(
            f"The penalty {penalty.name!r} would have to be computed again for each data set, "
            f"which would take too long. Use {penalty_names(lambda x: not _is_out_of_reach(x))}."
        )
    return penalty


def _is_out_of_reach(penalty: Penalty) -> bool:
    return (
        not penalty.by_design and penalty is not CROSS_VALIDATION
        if isinstance(penalty, ModelPenalty)
        else isinstance(penalty, PosteriorPenalty)
    )
