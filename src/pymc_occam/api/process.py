"""The public Dirichlet process, which also takes PyMC's distributions and models as its base."""

from typing import Any

from pymc_occam.dp import process
from pymc_occam.dp.distributions import RandomDistributions
from pymc_occam.model.base.measure import read_base

__all__ = ["DirichletProcess", "RandomDistributions"]


class DirichletProcess(process.DirichletProcess):
    """A distribution over distributions: what is believed about the F that made the data.

    Parameters
    ----------
    concentration : float
        How many observations the base is worth. With 0 the posterior is the Bayesian bootstrap.
    base : optional
        The expected F, needed unless `concentration` is 0. One of

        - a PyMC distribution, such as ``pm.Normal.dist(0, 2)``;
        - a SciPy distribution with its parameters, univariate or multivariate;
        - a mapping or Series from label to probability;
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

    def __init__(self, concentration: float, base: Any = None) -> None:
        super().__init__(concentration, read_base(base))
