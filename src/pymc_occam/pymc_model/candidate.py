"""A model together with what cannot be read from it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

import xarray as xr
from numpy.typing import ArrayLike

POTENTIAL_ROLES = ("likelihood", "prior", "constraint")


@dataclass(frozen=True, eq=False)
class Candidate:
    """A model with what cannot be read from it. It is accepted wherever a model is.

    Parameters
    ----------
    model : pymc.Model or bambi.Model
    log_jacobian : array_like, optional
        If the model observes z = g(y), ``log|dz/dy|`` for each observation, as in ``az.loo``.
        The model is then scored on y. For a model of log y this is ``-np.log(y)``.
    potentials : mapping of str to str, optional
        What each Potential is. ``"likelihood"``: each element is an observation's log-likelihood.
        ``"prior"``: it is dropped, except that it still forbids what it gives -inf.
        ``"constraint"``: it is 0 where the parameters are allowed and -inf elsewhere.
    latent : sequence of str, optional
        The variables to integrate out, in place of those that are found. ``[]`` asks for fixed
        effects.
    var_names : str or sequence of str, optional
        The observed variables to score. The others are treated as covariates.
    k : int, optional
        The number of parameters, in place of the count.
    weights : array_like, optional
        Frequency weights: the whole number of times that each row was observed. Every result is
        that of the data with the rows repeated.
    n : int, optional
        The sample size that BIC and AICc use in place of the number of observations, such as the
        number of events or of subjects. In a comparison it holds for every candidate.
    normalised : bool, default False
        Your word that a hand-written log-probability keeps all its constants, or lacks the same
        ones as its rivals, as partial likelihoods do. It matters only where that cannot be checked.
    idata : xarray.DataTree, optional
        The model's posterior draws, which ``"loo"``, ``"waic"`` and ``"evidence"`` then use in
        place of their own.

    Examples
    --------
    >>> Candidate(model_of_log_y, log_jacobian=-np.log(y))  # doctest: +SKIP
    """

    model: Any
    _: KW_ONLY
    log_jacobian: ArrayLike | None = None
    potentials: Mapping[str, str] | None = None
    latent: Sequence[str] | None = None
    var_names: Sequence[str] | None = None
    k: int | None = None
    weights: ArrayLike | None = None
    n: int | None = None
    normalised: bool = False
    idata: xr.DataTree | None = None

    def __post_init__(self) -> None:
        for field in ("latent", "var_names"):
            if (names := getattr(self, field)) is not None:
                object.__setattr__(
                    self, field, (names,) if isinstance(names, str) else tuple(names)
                )
        if not isinstance(self.potentials, Mapping | None):
            raise TypeError(
                'potentials must map each name to a role, as in {"name": "likelihood"}, not be '
                f"{self.potentials!r}."
            )
        for name, role in (self.potentials or {}).items():
            if role not in POTENTIAL_ROLES:
                raise ValueError(
                    f"Potential {name!r} has role {role!r}; use one of {POTENTIAL_ROLES}."
                )
        if not isinstance(self.idata, xr.DataTree | None):
            raise TypeError(f"idata must be a DataTree, not {type(self.idata).__name__}.")
        if self.k is not None and not (isinstance(self.k, Integral) and self.k >= 0):
            raise ValueError(f"k must be a whole number, at least 0, not {self.k!r}.")
        if self.n is not None:
            number = isinstance(self.n, Real) and not isinstance(self.n, bool)
            if not (number and self.n >= 1 and self.n % 1 == 0):
                raise ValueError(f"n must be a whole number, at least 1, not {self.n!r}.")
            object.__setattr__(self, "n", int(self.n))
