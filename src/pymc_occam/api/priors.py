"""The public Dirichlet process, which also takes PyMC's distributions and models as its base."""

from collections.abc import Mapping
from concurrent.futures import Executor

import numpy as np
from numpy.typing import ArrayLike

from pymc_occam.api.arguments import Model, check_candidates, read_all
from pymc_occam.dp import process
from pymc_occam.markov.model import predictive_of_chain
from pymc_occam.pymc_model.base_measure import read_base
from pymc_occam.runtime import RandomSeed, Runner, check_draws, check_numbers, seed_sequence
from pymc_occam.selection.candidates import check_prior, prepare
from pymc_occam.selection.penalties import PenaltyChoice, read_fit_penalty
from pymc_occam.selection.sensitivity import ConcentrationPath, Sensitivity
from pymc_occam.selection.units import UnitChoice


class DirichletProcess(process.ConjugateProcess):
    """A distribution over distributions: what is believed about the F that made the data.

    Parameters
    ----------
    concentration : float
        How many observations the base is worth. With 0 the posterior is the Bayesian bootstrap.
    base : optional
        The expected F, needed unless `concentration` is 0. One of

        - a PyMC distribution, such as ``pm.Normal.dist(0, 2)``;
        - a SciPy distribution with its parameters, univariate or multivariate;
        - a mapping, Series, DataArray or two-column frame from label to probability;
        - a PyMC model, which stands for its prior predictive: the law of one observation picked
          at random from a simulated data set. Its `cdf` is estimated from 262,144 draws.

    Attributes
    ----------
    concentration : float
    base : BaseMeasure or None
    n : int
        The number of observations conditioned on.
    is_posterior : bool

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_occam as oc
    >>> prior = oc.DirichletProcess(5, pm.Normal.dist(0, 2))
    >>> posterior = prior.posterior([1, 2, 3, 4, 10])
    >>> float(posterior.cdf(0))
    0.25
    >>> posterior.sample(1000, random_seed=1).quantile([0.25, 0.75]).shape
    (1000, 2)
    """

    def __init__(self, concentration: float, base: object = None) -> None:
        super().__init__(concentration, predictive_of_chain(base) or read_base(base))


@np.errstate(all="ignore")
def sensitivity(
    candidates: Mapping[str, Model],
    base: object,
    concentrations: ArrayLike | None = None,
    *,
    penalty: PenaltyChoice = "aic",
    unit: UnitChoice = None,
    draws: int = 4000,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    cores: int | None = None,
    executor: Executor | None = None,
    backend: str | None = None,
) -> Sensitivity:
    """Compare models under DP(c, base) for many c, and find where the winner changes.

    Parameters
    ----------
    candidates : mapping of str to pymc.Model, bambi.Model, Candidate or Fit
    base
        The prior's base measure, as in `DirichletProcess`; or a process, whose base is used.
    concentrations : array_like, optional
        The values of c. By default, 0 and nine values from n / 100 to 100 n. A winner that both
        comes and goes between two neighbours with the same winner is not seen.
    penalty, unit, draws, random_seed, progressbar, cores, executor, backend
        As in `compare`, which gives the same figures at each c for the same seed.

    Returns
    -------
    Sensitivity

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_occam as oc
    >>> with pm.Model() as fair:
    ...     y = pm.Binomial("heads", 20, 0.5, observed=16)
    >>> with pm.Model() as biased:
    ...     y = pm.Binomial("heads", 20, pm.Beta("p", 1, 1), observed=16)
    >>> result = oc.sensitivity({"fair": fair, "biased": biased}, pm.Bernoulli.dist(0.5), [0, 50])
    >>> list(result.best), round(float(result.switches["concentration"][0]), 2)
    (['biased', 'fair'], 18.27)
    """
    chosen = read_fit_penalty(penalty, check_candidates(candidates))
    if isinstance(base, DirichletProcess):
        check_prior(base)
        base = base.base
    prior = DirichletProcess(1, base)
    grid = None if concentrations is None else _read_grid(concentrations)
    draws, seed = check_draws(draws), seed_sequence(random_seed)
    check_numbers(draws, len(candidates), "candidates")
    runner = Runner(cores, executor, progressbar)

    aligned = prepare(read_all(candidates, backend), prior, unit)
    grid = grid or [0.0, *(aligned.units.counts.sum() * np.logspace(-2, 2, 9)).tolist()]
    return ConcentrationPath(aligned, chosen, seed, runner).follow(grid, draws)


def _read_grid(concentrations: ArrayLike) -> list[float]:
    values = np.atleast_1d(concentrations)
    if values.dtype.kind not in "iuf" or values.ndim > 1:
        raise TypeError(f"concentrations must be a list of numbers, not {concentrations!r}.")
    if not (values.size and np.isfinite(values).all() and (values >= 0).all()):
        raise ValueError(
            f"concentrations must be finite numbers of at least 0, not {concentrations!r}."
        )
    return np.unique(values).astype(float).tolist()
