"""Penalties for complexity, in nats."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pymc_occam.decision.units import Units
from pymc_occam.errors import UnsupportedModelError, naming
from pymc_occam.likelihood.fit import Fit
from pymc_occam.likelihood.supremum.standard_errors import whitened_scores
from pymc_occam.runtime import Runner

type PenaltyChoice = str | Callable[[Fit], float] | Mapping[str, float]


@dataclass(frozen=True)
class Penalty:
    """One model's penalty. `method` is set where there is more than one way to compute it."""

    value: float
    mcse: float = 0.0
    method: str = ""
    reason: str = ""


@dataclass(frozen=True)
class Penalties:
    """The penalty of each model that was fitted, and what a reader should know about them."""

    name: str
    by_model: dict[str, Penalty]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Setting:
    """What a penalty may depend on. `fits` leaves out any that failed."""

    fits: dict[str, Fit]
    units: Units
    seed: np.random.SeedSequence
    runner: Runner = field(default_factory=Runner)


type Rule = Callable[[Setting], tuple[dict[str, Penalty], tuple[str, ...]]]


def _each(rule: Callable[[str, Setting], Penalty]) -> Rule:
    def apply(setting: Setting) -> tuple[dict[str, Penalty], tuple[str, ...]]:
        penalties = {}
        for name in setting.fits:
            with naming(name):
                penalties[name] = rule(name, setting)
        return penalties, ()

    return apply


def by_count(name: str, k: float, n: int) -> Penalty:
    """One of the `COUNTING` penalties, which depend on nothing but k and n."""
    if name == "aicc" and k and n <= k + 1:
        return Penalty(np.inf, reason=f"AICc needs n > k + 1, but n is {n} and k is {k}.")
    correction = n / (n - k - 1) if name == "aicc" and k else 1.0
    return Penalty(float({"none": 0.0, "bic": np.log(n) / 2}.get(name, correction) * k))


def _counting(penalty: str) -> Rule:
    return _each(lambda name, setting: by_count(penalty, setting.fits[name].k, setting.units.n))


def _takeuchi(name: str, setting: Setting) -> Penalty:
    """The trace of the scores' covariance over the curvature, with scores summed by unit."""
    fit, units = setting.fits[name], setting.units
    optimum = fit.optimum
    regular = fit.status in ("ok", "local") and optimum.has_curvature
    if not regular or optimum.likelihood.space.choices or not units.exist:
        cause = " ".join(optimum.notes) if units.exist else "There are no independent units."
        raise UnsupportedModelError(
            f'TIC needs a smooth interior maximum. {cause} Use penalty="aic" or "bic".'
        )
    scores = (units.sum_terms(name, column) for column in whitened_scores(optimum, fit.likelihood))
    spread = sum(units.counts @ (s - np.average(s, weights=units.counts)) ** 2 for s in scores)
    return Penalty(float(spread))


def _normalised(penalty: str) -> Rule:
    def apply(setting: Setting) -> tuple[dict[str, Penalty], tuple[str, ...]]:
        from pymc_occam.decision.normalised import normalised_penalties

        found, notes = normalised_penalties(penalty, setting.fits, setting.units.n, setting.runner)
        return {name: Penalty(**vars(result)) for name, result in found.items()}, notes

    return apply


COUNTING = ("none", "aic", "aicc", "bic")
RULES: dict[str, Rule] = {name: _counting(name) for name in COUNTING} | {"tic": _each(_takeuchi)}
RULES |= {name: _normalised(name) for name in ("nml", "lnml", "fia", "jeffreys")}


def check_penalty(penalty: PenaltyChoice, names: list[str]) -> None:
    """Refuse a bad choice before any work is done."""
    if isinstance(penalty, str):
        if penalty.lower() not in RULES:
            raise ValueError(
                f"Unknown penalty {penalty!r}. Use one of {', '.join(map(repr, RULES))}; 'loo' or "
                "'waic' for traces; a function of a Fit; or a mapping from model name to nats."
            )
    elif isinstance(penalty, Mapping | pd.Series):
        if set(penalty.keys()) != set(names):
            raise ValueError(
                f"The penalty has values for {list(penalty.keys())}, but the models are {names}."
            )
        for name in names:
            _as_nats(penalty[name], name)
    elif not callable(penalty):
        raise TypeError(f"penalty must be a name, a function or a mapping, not {penalty!r}.")


def compute_penalties(penalty: PenaltyChoice, setting: Setting) -> Penalties:
    if isinstance(penalty, str):
        return Penalties(penalty.lower(), *RULES[penalty.lower()](setting))
    given = {
        name: penalty(fit) if callable(penalty) else penalty[name]
        for name, fit in setting.fits.items()
    }
    return Penalties("custom", {name: _as_nats(value, name) for name, value in given.items()})


def _as_nats(value: Any, name: str) -> Penalty:
    number = np.asarray(value)[()] if np.ndim(value) == 0 else value
    if not isinstance(number, Real):
        raise TypeError(f"The penalty of {name!r} must be a number of nats, not {value!r}.")
    if not float(number) > -np.inf:
        raise ValueError(f"The penalty of {name!r} is {number}. It must be a number, or +inf.")
    return Penalty(float(number))
