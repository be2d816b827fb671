"""Decision-theoretic model selection for PyMC."""

from importlib.metadata import version

from pymc_occam.api.comparing import compare
from pymc_occam.api.comparison import Comparison
from pymc_occam.api.fitting import fit
from pymc_occam.api.information import entropy, kl_divergence, mutual_information
from pymc_occam.api.process import DirichletProcess, RandomDistributions
from pymc_occam.errors import FitError, IncomparableError, OccamError, UnsupportedModelError
from pymc_occam.likelihood.fit import Fit
from pymc_occam.model.candidate import Candidate

__version__ = version("pymc-occam")

__all__ = [
    "Candidate",
    "Comparison",
    "DirichletProcess",
    "Fit",
    "FitError",
    "IncomparableError",
    "OccamError",
    "RandomDistributions",
    "UnsupportedModelError",
    "compare",
    "entropy",
    "fit",
    "kl_divergence",
    "mutual_information",
]
