"""Penalties for complexity, in nats. Each is one record in `PENALTIES`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.structure import Complexity, Normaliser
from pymc_occam.errors import UnsupportedModelError, for_each_name, naming
from pymc_occam.notes import Code, ComparisonNote, Note, PosteriorNote
from pymc_occam.optimize.fit import Fit
from pymc_occam.optimize.optimum import find_optimum
from pymc_occam.posterior.psis import pareto_limit
from pymc_occam.runtime import Runner, Seed
from pymc_occam.selection.scores import PosteriorScores
from pymc_occam.selection.takeuchi import takeuchi_trace
from pymc_occam.selection.units import Units

if TYPE_CHECKING:
    from pymc_occam.selection.sequential import SequentialNML

type PenaltyChoice = str | Callable[[Fit], float] | Mapping[str, float]

# The Monte Carlo error asked of NML and its relatives, in nats.
MCSE = 0.02


@dataclass(frozen=True)
class PenaltyValue:
    """One model's penalty.

    Attributes
    ----------
    method
        Set where there is more than one way to compute it.
    dimension
        The number of parameters that an asymptotic penalty assumes.
    by_unit
        Set if the penalty varies with the unit: that of one unit of each atom.
    """

    value: float
    mcse: float = 0.0
    method: str = ""
    reason: str = ""
    dimension: int = 0
    notes: tuple[Note, ...] = ()
    by_unit: np.ndarray | None = None


@dataclass(frozen=True)
class Penalties:
    """The penalty of each model that was fitted, and what a reader should know about them."""

    name: str
    by_model: dict[str, PenaltyValue]
    notes: tuple[Note, ...] = ()


class PenaltyOptions(NamedTuple):
    """What the user asked of the penalties. With no `mcse`, each method has its own default."""

    mcse: float | None = None
    folds: int | ArrayLike | None = None
    seed: Seed = np.random.SeedSequence(0)


@dataclass(frozen=True)
class FittedCandidates:
    """Fits to the same units. `fits` leaves out any that failed."""

    fits: dict[str, Fit]
    units: Units
    options: PenaltyOptions = field(default_factory=PenaltyOptions)

    @property
    def mcse(self) -> float:
        return self.options.mcse or MCSE

    @property
    def n(self) -> int:
        return self.units.sample_size

    @cached_property
    def sequential(self) -> "SequentialNML":
        from pymc_occam.selection.sequential import SequentialNML

        estimates = {name: _theta_hat(fit) for name, fit in self.fits.items()}
        return SequentialNML(self.fits, estimates, self.options.mcse)


class FitFigures(Protocol):
    """What a saved comparison still knows of a fit."""

    @property
    def k(self) -> int: ...


@dataclass(frozen=True)
class CountPenalty:
    """A penalty that needs only the numbers of parameters and observations, k and n."""

    name: str
    of_counts: Callable[[float, int], PenaltyValue]
    usual: bool = False

    def of_fit(self, name: str, fit: FitFigures, n: int) -> PenaltyValue:
        return self.of_counts(fit.k, n)


@dataclass(frozen=True)
class CustomPenalty:
    """The user's own: a function of a fit, or a mapping from model name to nats."""

    given: Callable[..., float] | Mapping[str, float]
    name: str = "custom"

    def of_fit(self, name: str, fit: FitFigures, n: int) -> PenaltyValue:
        return _as_nats(self.given(fit) if callable(self.given) else self.given[name], name)


@dataclass(frozen=True)
class ModelPenalty:
    """A penalty that needs the model itself.

    Attributes
    ----------
    by_design
        It depends on neither the observed values nor the estimate, so one computation serves all.
    meaning
        What the utility is under the Bayesian bootstrap, if it is that under no other prior.
    review
        Gives notes on the values of all the models together, at a sample size.
    """

    name: str
    of_model: Callable[[str, FittedCandidates, Runner], PenaltyValue]
    usual: bool = False
    by_design: bool = False
    meaning: str = ""
    review: Callable[[Mapping[str, PenaltyValue], int], Iterator[Note]] | None = None


@dataclass(frozen=True)
class PosteriorPenalty:
    """A criterion of each model's posterior under its own priors. This one is the evidence."""

    name: str
    usual: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class PredictivePenalty(PosteriorPenalty):
    """A penalty on the posterior predictive, which varies with the unit.

    Attributes
    ----------
    optimism, diagnostic, mcse
        The fields of `PosteriorScores` that hold the penalty, its diagnostic and its error.
    limit, doubt
        The highest diagnostic that so many draws allow, and the note on one that is higher.
    """

    optimism: str
    diagnostic: str
    mcse: str
    limit: Callable[[np.ndarray], np.ndarray]
    doubt: Code

    def by_unit(self, posterior: PosteriorScores) -> tuple[np.ndarray, np.ndarray]:
        return getattr(posterior, self.optimism), getattr(posterior, self.diagnostic)


type FitPenalty = CountPenalty | CustomPenalty | ModelPenalty
type Penalty = FitPenalty | PosteriorPenalty


def _aicc(k: float, n: int) -> PenaltyValue:
    if k and n <= k + 1:
        return PenaltyValue(np.inf, reason=f"AICc needs n > k + 1, but n is {n} and k is {k}.")
    return PenaltyValue(float(k and k * n / (n - k - 1)))


def _tic(name: str, fitted: FittedCandidates, _: Runner) -> PenaltyValue:
    value, unmeasured = takeuchi_trace(fitted.fits[name], name, fitted.units)
    notes = (ComparisonNote.TIC_UNMEASURED(count=unmeasured, unit=fitted.units.name).about(name),)
    return PenaltyValue(value, notes=notes if unmeasured else ())


def _cv(name: str, fitted: FittedCandidates, runner: Runner) -> PenaltyValue:
    # A comparison by any other penalty does not wait for this import.
    from pymc_occam.selection.cross_validation import CrossValidator
    from pymc_occam.selection.folds import read_folds

    fit, units = fitted.fits[name], fitted.units
    if fit.base_weight:
        raise UnsupportedModelError(
            "Only observed units can be held out, not the draws of a prior's base measure. Leave "
            '`prior` out, or use penalty="tic".'
        )
    folds = read_folds(fitted.options.folds, units, fitted.options.seed)
    validator = CrossValidator.of(fit.optimum, name, units, folds)
    optimism, unseen, lacking = validator(folds, runner)
    names = fit.likelihood.space.describe(lacking)
    findings = (
        (ComparisonNote.UNSEEN_LEVEL, unseen),
        (ComparisonNote.REFIT_FAILED, np.isnan(optimism) & ~unseen),
        (ComparisonNote.HELD_OUT_IMPOSSIBLE, optimism == np.inf),
    )
    reason = " ".join(
        str(code(where=units.listed(x), names=names)) for code, x in findings if x.any()
    )
    return PenaltyValue(float(units.counts @ optimism), reason=reason, by_unit=optimism)


def normaliser_of(likelihood: Likelihood) -> Normaliser:
    # Importing NML takes longer than most comparisons do.
    from pymc_occam.nml.normaliser import GeneralNormaliser

    return likelihood.normaliser or GeneralNormaliser(likelihood.repeated())


def _nml(name: str, fitted: FittedCandidates, runner: Runner) -> PenaltyValue:
    normaliser = normaliser_of(fitted.fits[name].likelihood)
    return _from(normaliser.complexity("auto", False, fitted.mcse, None, runner))


def _luckiness_nml(name: str, fitted: FittedCandidates, runner: Runner) -> PenaltyValue:
    """What leaves the maximum of the log-likelihood plus the log prior, less the log normaliser."""
    fit = fitted.fits[name]
    normaliser = normaliser_of(fit.likelihood)
    found = _from(normaliser.complexity("auto", True, fitted.mcse, None, runner))
    if np.isinf(found.value) or not fit.likelihood.space.size:
        return found
    return replace(found, value=found.value + normaliser.luckiness_regret(_theta_hat(fit)))


def _sequential_nml(name: str, fitted: FittedCandidates, runner: Runner) -> PenaltyValue:
    found = fitted.sequential.of(name, runner)
    return PenaltyValue(found.value, found.mcse, found.method, notes=(found.note,))


def _fia(name: str, fitted: FittedCandidates, runner: Runner) -> PenaltyValue:
    found, dimension = normaliser_of(fitted.fits[name].likelihood).fia(fitted.mcse, None, runner)
    return replace(_from(found), dimension=dimension)


def _fia_stability(values: Mapping[str, PenaltyValue], n: int) -> Iterator[Note]:
    """Note if n is too small for FIA to order the models as their dimensions do."""
    finite = [(name, x) for name, x in values.items() if np.isfinite(x.value)]
    log_factors = {
        (larger, smaller): 2 * (b.value - a.value) / (a.dimension - b.dimension)
        for larger, a in finite
        for smaller, b in finite
        if a.dimension > b.dimension
    }
    for larger, smaller in sorted(log_factors, key=log_factors.__getitem__)[-1:]:
        least = int(np.ceil(n * np.exp(min(log_factors[larger, smaller], 40))))
        if n < least:
            yield ComparisonNote.FIA_UNSTABLE(least=least, n=n, larger=larger, smaller=smaller)


def _jeffreys(name: str, fitted: FittedCandidates, _: Runner) -> PenaltyValue:
    fit = fitted.fits[name]
    value, error = normaliser_of(fit.likelihood).jeffreys_regret(_theta_hat(fit), fitted.mcse)
    return PenaltyValue(value, error, "monte-carlo" if error else "exact")


def _theta_hat(fit: Fit) -> np.ndarray:
    """The maximum-likelihood estimate, which a fit under an informative prior is not."""
    return (find_optimum(fit.likelihood) if fit.base_weight else fit.optimum).theta


def _from(complexity: Complexity) -> PenaltyValue:
    return PenaltyValue(complexity.value, complexity.mcse, complexity.method, complexity.reason)


# Past this posterior variance of a log-likelihood, WAIC fails (Vehtari, Gelman and Gabry 2017).
_WAIC_LIMIT = 0.4

# A penalty that is `usual` has a column in `criteria` by default.
_RECORDS: tuple[CountPenalty | ModelPenalty | PosteriorPenalty, ...] = (
    CountPenalty("none", lambda k, n: PenaltyValue(0.0)),
    CountPenalty("aic", lambda k, n: PenaltyValue(float(k)), usual=True),
    CountPenalty("aicc", _aicc),
    CountPenalty("bic", lambda k, n: PenaltyValue(float(k * np.log(n) / 2)), usual=True),
    ModelPenalty("tic", _tic, usual=True),
    ModelPenalty("cv", _cv),
    ModelPenalty("nml", _nml, usual=True, by_design=True, meaning="log NML"),
    ModelPenalty("lnml", _luckiness_nml, meaning="log luckiness NML"),
    ModelPenalty("snml", _sequential_nml, meaning="log sequential NML"),
    ModelPenalty(
        "fia", _fia, by_design=True, meaning="FIA's approximation to log NML", review=_fia_stability
    ),
    ModelPenalty("jeffreys", _jeffreys, meaning="the marginal likelihood under Jeffreys' prior"),
    PredictivePenalty(
        "loo",
        "p_loo",
        "pareto_k",
        "loo_mcse",
        pareto_limit,
        PosteriorNote.HIGH_PARETO_K,
        usual=True,
    ),
    PredictivePenalty(
        "waic",
        "p_waic",
        "p_waic",
        "waic_mcse",
        lambda draws: np.full(len(draws), _WAIC_LIMIT),
        PosteriorNote.HIGH_VARIANCE,
        usual=True,
    ),
    PosteriorPenalty("evidence"),
)
PENALTIES = {record.name: record for record in _RECORDS}
CROSS_VALIDATION = PENALTIES["cv"]


def penalty_names(wanted: Callable[[Penalty], bool]) -> str:
    """Some of the penalties, for a message."""
    return ", ".join(repr(name) for name, record in PENALTIES.items() if wanted(record))


def read_penalty(choice: PenaltyChoice, names: Sequence[str]) -> Penalty:
    """The record of what the user asked for. A bad choice is refused before any work is done."""
    if isinstance(choice, str):
        if choice.lower() not in PENALTIES:
            raise ValueError(
                f"Unknown penalty {choice!r}. Use one of {penalty_names(bool)}; a function of a "
                "Fit; or a mapping from model name to nats."
            )
        return PENALTIES[choice.lower()]
    if isinstance(choice, Mapping | pd.Series):
        if set(choice.keys()) != set(names):
            raise ValueError(
                f"The penalty has values for {list(choice.keys())}, but the models are "
                f"{list(names)}."
            )
        return CustomPenalty({name: _as_nats(choice[name], name).value for name in names})
    if not callable(choice):
        raise TypeError(f"penalty must be a name, a function or a mapping, not {choice!r}.")
    return CustomPenalty(choice)


def penalty_of(
    penalty: FitPenalty, name: str, fitted: FittedCandidates, runner: Runner
) -> PenaltyValue:
    """One model's penalty. It draws from its own stream, so no rival changes its value."""
    with naming(name):
        if isinstance(penalty, ModelPenalty):
            return penalty.of_model(name, fitted, runner)
        fit = fitted.fits[name]
        if fit.likelihood.observed.outcomes[0].family == "Potential":
            check_size_is_known(penalty, fitted.n)
        return penalty.of_fit(name, fit, fitted.n)


def check_size_is_known(penalty: Penalty, n: int) -> None:
    """Refuse BIC of a single term that may be a total, for which it would charge nothing."""
    if n == 1 and penalty.name == "bic":
        raise UnsupportedModelError(
            "BIC needs the number of observations, which a likelihood of one number does not "
            "show. Call compare with Candidate(model, n=...)."
        )


def compute_penalties(
    penalty: FitPenalty,
    fitted: FittedCandidates,
    runner: Runner,
    known: Mapping[str, PenaltyValue] | None = None,
) -> Penalties:
    """Every model's penalty, with notes. Those that are `known` are not computed again."""
    values = for_each_name(
        lambda name: (known or {}).get(name) or penalty_of(penalty, name, fitted, runner),
        fitted.fits,
    )
    notes = [note for value in values.values() for note in value.notes]
    if isinstance(penalty, ModelPenalty):
        notes += penalty.review(values, fitted.units.n) if penalty.review else ()
        if penalty.meaning and any(fit.base_weight for fit in fitted.fits.values()):
            notes.append(ComparisonNote.UNDER_BASE(meaning=penalty.meaning))
    return Penalties(penalty.name, values, tuple(notes))


def _as_nats(value: object, name: str) -> PenaltyValue:
    array = np.asarray(value, dtype=None if np.isscalar(value) else object)
    if array.ndim or not isinstance(number := array[()], Real):
        raise TypeError(f"The penalty of {name!r} must be a number of nats, not {value!r}.")
    if not float(number) > -np.inf:
        raise ValueError(f"The penalty of {name!r} is {number}. It must be a number, or +inf.")
    return PenaltyValue(float(number))


def read_fit_penalty(choice: PenaltyChoice, names: Sequence[str]) -> FitPenalty:
    penalty = read_penalty(choice, names)
    if isinstance(penalty, PosteriorPenalty):
        raise ValueError(
            f"The penalty {choice!r} is for posteriors, and this call ranks fitted models. Its "
            f"counterpart for those is {'jeffreys' if penalty.name == 'evidence' else 'cv'!r}."
        )
    return penalty
