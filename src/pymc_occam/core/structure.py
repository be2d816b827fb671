"""What is certain about a model's sample space and families, in plain arrays and functions."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from pymc_occam.core.differentiable import Differentiable, InequalityConstraints
from pymc_occam.core.observed import Data
from pymc_occam.core.regression import NormalRegression
from pymc_occam.runtime import Runner, Seed

type Matrix = list[list[np.ndarray | float]]


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    """A vector that is exactly ``link(matrix @ theta + offset)``."""

    matrix: np.ndarray
    offset: np.ndarray
    link: Literal["identity", "exp", "reciprocal"] = "identity"

    def linked(self, values: np.ndarray) -> np.ndarray:
        link = {"identity": np.positive, "exp": np.exp, "reciprocal": np.reciprocal}[self.link]
        with np.errstate(all="ignore"):
            return link(values)


@dataclass(frozen=True, eq=False)
class MultinomialTable:
    """Independent multinomials whose parameters appear nowhere else in the model.

    Rows that certainly have one distribution are pooled into a *group*, and each value that a
    group's trials can take is a *cell*.

    Attributes
    ----------
    coordinates
        Their positions in the model's box. The functions here take only these.
    sizes, trials
        By group.
    counts
        The observed count of each cell.
    log_p
        The cells' log-probabilities. None if `free`.
    free
        Every group can have any probabilities, whatever the others have.
    logits
        By cell, if each group is a softmax of affine functions.
    signature
        Equal for tables of one model that are the same but for their coordinates and counts.
    """

    coordinates: np.ndarray
    sizes: np.ndarray
    trials: np.ndarray
    counts: np.ndarray
    log_p: Differentiable | None = None
    constraints: InequalityConstraints | None = None
    free: bool = False
    smooth: bool = True
    logits: LinearPredictor | None = None
    signature: Hashable = None

    @property
    def firsts(self) -> np.ndarray:
        """The position of each group's first cell."""
        return np.cumsum(self.sizes) - self.sizes


@dataclass(frozen=True, eq=False)
class ClosedForm:
    """The law of a family's sufficient statistic, where that gives NML in closed form.

    Each family has its own instance, so that rows of different families are never pooled.

    Attributes
    ----------
    scale, shape, power
        For "gamma": a datum to this `power`, or its reciprocal, has a Gamma distribution. `scale`
        and `shape` are positions among the arguments; with no `shape` it is 1 / `power`.
    logarithmic
        For "normal": it is the logarithm of a datum that is Normal.
    """

    statistic: Literal["normal", "poisson", "gamma"]
    scale: int = 0
    shape: int | None = None
    power: int = 1
    logarithmic: bool = False


@dataclass(frozen=True)
class Rows:
    """The scored rows of one outcome, independent and of one standard family.

    Attributes
    ----------
    arguments
        The family's arguments, one after another, each with a value for every row. None if the
        outcome is of no standard family.
    linear
        For each argument, its form if that is known.
    information
        From the arguments to one row's expected Fisher information about them, if that is known.
    """

    name: str
    count: int
    arguments: Differentiable | None = None
    linear: tuple[LinearPredictor | None, ...] = ()
    information: Callable[..., Matrix] | None = None
    closed_form: ClosedForm | None = None


@dataclass(frozen=True)
class SampleSpace:
    """By entry, the values that it could have taken.

    Attributes
    ----------
    atoms
        A row of the values that have a mass of their own, or are the ends of a count's range; NaN
        where there are fewer.
    """

    lower: np.ndarray
    upper: np.ndarray
    discrete: np.ndarray
    atoms: np.ndarray

    def __getitem__(self, entries: np.ndarray) -> "SampleSpace":
        return SampleSpace(*(part[entries] for part in vars(self).values()))


class RowModel(Protocol):
    """Terms that are each one function of their own row's linear predictors, value and constants.

    The functions take those in that order, as arrays of one shape.

    Attributes
    ----------
    designs, coordinates
        By predictor: its matrix, with a row for each term; and the coordinate of each column.
    operations
        How many the derivatives take for each row.
    """

    designs: list[np.ndarray]
    coordinates: list[np.ndarray]
    values: np.ndarray
    constants: list[np.ndarray]
    operations: int

    def logs(self, *inputs: np.ndarray) -> np.ndarray: ...

    def derivatives(
        self, *inputs: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray], list[list[np.ndarray]]]:
        """The terms, their slopes in the predictors, and the lower triangle of their Hessian."""


class Structure(Protocol):
    """Each part is worked out when it is first asked for."""

    @property
    def shareable(self) -> bool:
        """Whether two models with one fingerprint are certainly the same model."""

    def with_feedback[Read](self, likelihood: Read) -> Read:
        """This structure's likelihood, in which earlier outcomes change with the data.

        Refuses a model whose other possible data sets are not well defined.
        """

    def fingerprint(self, luckiness: bool) -> bytes:
        """A digest of everything but the observed values and, unless `luckiness`, the priors."""

    def divergence(self, luckiness: bool) -> str:
        """Why the normaliser is infinite; empty if it is finite. Refuses if neither is shown."""

    def tables(self, whole: bool = False, formulas: bool = False) -> list[MultinomialTable] | None:
        """The independent parts, if the model is made of cells.

        With `whole` there is only one, and with `formulas` even a free one has its `log_p`.
        """

    def sequences(self, most: int) -> Data | None:
        """Every possible data set, unless there are more than `most`."""

    def rows(self) -> list[Rows]:
        """Each outcome, for a model that is not made of cells."""

    @property
    def is_series(self) -> bool:
        """Whether earlier outcomes feed later ones, so that the rows have an order."""

    def sample_space(self) -> SampleSpace: ...

    def normal_regression(self) -> NormalRegression | None: ...

    def row_model(self) -> RowModel | None: ...

    def is_valid(self, theta: np.ndarray) -> np.ndarray:
        """Mask of the points at which every distribution's arguments are valid."""

    def extremity(self, theta: np.ndarray) -> np.ndarray:
        """The largest log of a location, scale, rate or shape, or of a scale's reciprocal."""

    @property
    def constraints(self) -> Differentiable | None:
        """Margins that are negative where the user has forbidden the parameters."""

    @property
    def log_prior(self) -> Differentiable:
        """One value: the declared prior's log-density, on the variables' natural scales."""

    @property
    def normal_prior_scales(self) -> np.ndarray | None:
        """By coordinate, if all have independent Normal priors and no constraint."""

    @property
    def periodic(self) -> bool:
        """Whether a parameter passes through a periodic function."""


@dataclass(frozen=True)
class Complexity:
    """A model's complexity: the log of its greatest likelihood, summed over all possible data.

    Attributes
    ----------
    value : float
        In nats. It is ``inf`` if the sum diverges.
    mcse : float
        The Monte Carlo standard error of `value`; 0 if it is exact. For FIA it is the error of
        the integral, and not of the approximation.
    method : str
        ``"exact"``, ``"monte-carlo"`` or ``"fia"``.
    reason : str
        How the value was found or, if it is infinite, the parameter at fault and the remedies.
    """

    value: float
    mcse: float
    method: str
    reason: str

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        error = f" ± {self.mcse:.2g}" if self.mcse else ""
        return f"Complexity {self.value:.6g}{error} nats ({self.method}). {self.reason}"


class Normaliser(Protocol):
    """A model's sums over all the data that it could have met: NML and its relatives.

    With no seed, the model supplies its own.
    """

    def complexity(
        self, method: str, luckiness: bool, mcse: float, seed: Seed | None, runner: Runner
    ) -> Complexity:
        """The log normaliser. `method` is "auto", "exact" or "monte-carlo"."""

    def fia(self, mcse: float, seed: Seed | None, runner: Runner) -> tuple[Complexity, int]:
        """Its Fisher information approximation, and the dimension that this assumes."""

    def jeffreys_regret(self, theta_hat: np.ndarray, mcse: float) -> tuple[float, float]:
        """The maximum log-likelihood less the log evidence under Jeffreys' prior, and its error."""

    def luckiness_regret(self, theta_hat: np.ndarray) -> float:
        """The maximum log-likelihood less the maximum of its sum with the log prior."""
