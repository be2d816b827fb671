"""The main job: ranking candidates."""

from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

from pymc_occam.api.candidates import check_candidates, read_all
from pymc_occam.api.comparison import Comparison
from pymc_occam.decision.penalties import PenaltyChoice, Setting, check_penalty, compute_penalties
from pymc_occam.decision.ranking import Ranking
from pymc_occam.decision.units import UnitChoice
from pymc_occam.decision.weigh import check_prior, fit_all, prepare, weigh
from pymc_occam.dp.process import DirichletProcess
from pymc_occam.likelihood.fit import Fit
from pymc_occam.runtime import RandomSeed, Runner, check_draws, seed_sequence


def compare(
    candidates: Mapping[str, Any],
    *,
    penalty: PenaltyChoice = "aic",
    prior: DirichletProcess | None = None,
    unit: UnitChoice = None,
    draws: int = 4000,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    cores: int | None = None,
    executor: Executor | None = None,
    backend: str | None = None,
) -> Comparison:
    """Rank models by posterior expected log score less a penalty for complexity.

    Parameters
    ----------
    candidates : mapping of str to pymc.Model, bambi.Model, Candidate or Fit
        Models of the same observations.
    penalty : str, callable or mapping, default "aic"
        ``"none"``, ``"aic"``, ``"aicc"``, ``"bic"`` or ``"tic"``; a function from a `Fit` to
        nats; or a mapping from model name to nats.
    prior : DirichletProcess, optional
        The prior on the true distribution. By default, the Bayesian bootstrap.
    unit : "row" or array_like, optional
        Reweight whole rows, or the groups that these labels give, one label a row. By default,
        the finest unit over which every candidate factorises.
    draws : int, default 4000
        Draws of the true distribution, which all models share. Only ``p_best`` and ``weight``
        depend on them.
    random_seed : int, sequence of int or numpy.random.Generator, optional
    progressbar : bool, default True
        Show a bar for work that takes over a second.
    cores : int, optional
        The number of local worker processes. By default, work stays in this process.
    executor : concurrent.futures.Executor, optional
        Runs the work in place of local workers. The result is the same wherever it runs.
    backend : {"numba", "c", "jax"}, optional
        As in `fit`.

    Returns
    -------
    Comparison

    Raises
    ------
    IncomparableError
        If the candidates' scores are not on one scale.
    UnsupportedModelError
        If a model has no likelihood that can be maximised correctly, or no such penalty.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_occam as oc
    >>> with pm.Model() as fair:
    ...     y = pm.Binomial("heads", 10, 0.5, observed=3)
    >>> with pm.Model() as biased:
    ...     y = pm.Binomial("heads", 10, pm.Beta("p", 1, 1), observed=3)
    >>> oc.compare({"fair": fair, "biased": biased}, random_seed=1).best
    'fair'
    """
    check_penalty(penalty, check_candidates(candidates))
    check_prior(prior)
    draws, seed = check_draws(draws), seed_sequence(random_seed)
    runner = Runner(cores, executor, progressbar)

    field = prepare(read_all(candidates, backend), prior, unit)
    results = fit_all(field, runner)
    fits = {name: fit for name, fit in results.items() if isinstance(fit, Fit)}
    setting = Setting(fits, field.units, seed, runner)
    penalties = compute_penalties(penalty, setting)
    return Comparison(Ranking(weigh(field, results, draws, seed, runner), penalties), setting)
