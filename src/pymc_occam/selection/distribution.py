"""The posterior of F for each observed variable, beside what each model makes of it.

With covariates, a model's distribution function is its average over the observed rows.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from pymc_occam.core.observed import Kind, ObservedData, Outcome
from pymc_occam.dp.process import ConjugateProcess
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.notes import ComparisonNote, in_words
from pymc_occam.selection.calibration import calibration
from pymc_occam.selection.predictive import Predictive
from pymc_occam.selection.product_limit import posterior_moments, replicated
from pymc_occam.selection.units import Units

MOST_PANELS = 12
# Points on each curve, enough for it to look smooth.
_GRID = 120


@dataclass(frozen=True, eq=False)
class Distribution:
    """The posterior mean and variance of F on the grid `x`, and the curves that models have.

    `counted` is the number of observations if they are counts, and `follow_up` the last time at
    which any is censored from above. Each is 0 otherwise. `calibration` is that function's.
    """

    name: str
    discrete: bool
    x: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    curves: dict[str, np.ndarray]
    counted: float = 0.0
    follow_up: float = 0.0
    calibration: dict[str, np.ndarray] = field(default_factory=dict)

    def band(self, probability: float) -> tuple[np.ndarray, np.ndarray]:
        """An equal-tailed interval at each point. F(x) is Beta: exactly, unless groups differ."""
        from scipy.special import betaincinv

        with np.errstate(all="ignore"):
            weight = self.mean * (1 - self.mean) / self.variance - 1
            a, b = weight * self.mean, weight * (1 - self.mean)
        lower, upper = (
            np.where(
                self.variance < 1e-30, self.mean, betaincinv(a, b, (1 + side * probability) / 2)
            )
            for side in (-1, 1)
        )
        return lower, upper


@dataclass(frozen=True)
class Distributions:
    """`notes` says why a variable or a model's curve is left out."""

    panels: tuple[Distribution, ...]
    notes: tuple[str, ...]


def describe_distributions(
    units: Units, models: Mapping[str, Predictive], prior: ConjugateProcess | None = None
) -> Distributions:
    datasets = units.alignment.datasets
    prior = prior if prior is not None and prior.concentration else None
    if prior is not None and prior.base is not None and prior.base.shape:
        return Distributions((), in_words([ComparisonNote.NO_AXIS()]))
    # The data are shown on the scale on which the candidates are scored.
    shown = min(datasets, key=lambda name: (_is_indirect(datasets[name]), str(name)))
    position, notes = units.alignment.positions(shown), []
    panels: list[Distribution] = []
    for title, outcome, places in _variables(datasets[shown], position, units.name == "trial"):
        if len(panels) == MOST_PANELS:
            notes.append(ComparisonNote.FIRST_PANELS(count=MOST_PANELS))
            break
        by_trial = units.name == "trial" and outcome.trials is not None
        sides = _varying_limits(outcome)
        if all(sides):
            notes.append(ComparisonNote.CENSORED_BOTH_WAYS(name=title))
            continue
        describe = _of_trials if by_trial else _of_censored if any(sides) else _of_values
        wanted = places if by_trial else places[places >= 0]
        panel, curve_of = describe(title, outcome, wanted, shown, units, prior)
        panel = panel if by_trial else _with_kind(panel, outcome, places, units)
        panels.append(panel)
        for name, model in models.items():
            try:
                panel.curves[name] = curve_of(name, model)
            except UnsupportedModelError as error:
                notes.append(ComparisonNote.NO_CURVE(name=name, reason=str(error)))
        if all(_ends_at(1, panel, x) for x in panel.curves.values()) or outcome.trials is not None:
            drawn = {name: models[name] for name in panel.curves}
            panel.calibration.update(calibration(outcome, places, units, drawn))
    if not (panels or notes):
        notes.append(ComparisonNote.NO_DATA())
    return Distributions(tuple(panels), in_words(notes))


type _Described = tuple[Distribution, Callable[[str, Predictive], np.ndarray]]


def _ends_at(value: float, panel: Distribution, curve: np.ndarray) -> bool:
    return panel.discrete and bool(np.interp(value, panel.x, curve) > 1 - 1e-9)


def _with_kind(
    panel: Distribution, outcome: Outcome, places: np.ndarray, units: Units
) -> Distribution:
    if outcome.core_ndim:
        return panel
    values, kinds = (x[places >= 0] for x in (outcome.values, outcome.kinds))
    if (kinds == Kind.RIGHT_CENSORED).any() and values.min() >= 0:
        return replace(panel, follow_up=float(values.max()))
    counts = panel.discrete and values.min() >= 0 and values.max() > 1 and not outcome.levels
    return replace(panel, counted=float(counts * units.weights[places[places >= 0]].sum()))


def _is_indirect(observed: ObservedData) -> tuple[bool, bool]:
    return bool(np.isnan(observed.values[observed.scored]).any()), bool(observed.log_jacobian.any())


def _variables(
    observed: ObservedData, position: np.ndarray, by_trial: bool
) -> Iterator[tuple[str, Outcome, np.ndarray]]:
    """Each scalar variable, with its aligned position by entry; -1 for an entry not scored."""
    for outcome, places in zip(observed.outcomes, observed.by_outcome(position), strict=True):
        if np.isnan(outcome.values[outcome.scored]).any():
            continue
        whole = by_trial and outcome.trials is not None
        if outcome.core_ndim and places.ndim > outcome.core_ndim and not whole:
            columns = places.reshape(-1, places.shape[-1]).T
            parts = [(f"{outcome.name}[{i}]", column) for i, column in enumerate(columns)]
        else:
            parts = [(outcome.name, places)]
        yield from ((title, outcome, part) for title, part in parts if (part >= 0).any())


def _values_and_grid(
    places: np.ndarray, shown: str, units: Units
) -> tuple[np.ndarray, bool, np.ndarray]:
    """The values at these aligned places, whether they are counts, and where F is drawn."""
    observed, own = units.alignment.datasets[shown], units.alignment.entries[shown][places]
    values = observed.values[own]
    discrete = not (observed.kinds[own] == Kind.DENSITY).any() and not (values % 1).any()
    return values, discrete, _grid(values, units.weights[places], discrete)


def _of_values(
    title: str,
    outcome: Outcome,
    places: np.ndarray,
    shown: str,
    units: Units,
    prior: ConjugateProcess | None,
) -> _Described:
    datasets, entries = units.alignment.datasets, units.alignment.entries
    own = entries[shown][places]
    values, discrete, x = _values_and_grid(places, shown, units)
    unit_of, weights, copies = units.of_entry[places], units.weights[places], units.counts
    if units.name == "trial":
        copies = np.zeros(unit_of.max() + 1)
        copies[unit_of] = weights
    mean, variance = _bootstrap_moments(values, unit_of, units.within[places], copies, x)
    if prior is not None:
        lower, upper = (np.ravel(limit)[:1000] for limit in outcome.censoring or (-np.inf, np.inf))
        above, at_end = ((x[:, None] >= limit).mean(axis=1) for limit in (lower, upper))
        base = at_end + (above - at_end) * prior.cdf(x)
        mean, variance = _posterior_moments(mean, units.counts.sum(), base, prior.concentration)

    def curve_of(name: str, model: Predictive) -> np.ndarray:
        theirs = entries[name][places]
        log_slopes = datasets[name].log_jacobian[theirs] - datasets[shown].log_jacobian[own]
        if units.alignment.recodings:
            knots, first = np.unique(values, return_index=True)
            codes = datasets[name].values[theirs][first]
            upper, lower = (_weighted_cdf(model, theirs, weights, codes - h) for h in (0, 0.5))
            return (knots <= x[:, None]) @ (upper - lower)
        if np.allclose(log_slopes, 0):
            return _weighted_cdf(model, theirs, weights, x)
        moved, rising = _transformed(x, values, datasets[name].values[theirs], log_slopes)
        curve, known = np.full(len(x), np.nan), ~np.isnan(moved)
        curve[known] = _weighted_cdf(model, theirs, weights, moved[known])
        return curve if rising else 1 - curve

    return Distribution(title, discrete, x, mean, variance, {}), curve_of


def _weighted_cdf(
    model: Predictive, entries: np.ndarray, weights: np.ndarray, grid: np.ndarray
) -> np.ndarray:
    """A mean over entries with whole weights, from a plain mean for each of their binary digits."""
    powers = 2 ** np.arange(int(weights.max()).bit_length())
    digits = {power: own for power in powers if len(own := entries[weights // power % 2 == 1])}
    shares = [power * len(own) for power, own in digits.items()]
    return np.average([model.cdf(own, grid) for own in digits.values()], axis=0, weights=shares)


def _varying_limits(outcome: Outcome) -> tuple[bool, ...]:
    """For each side, whether rows are censored there at different limits."""
    return tuple(len(np.unique(limit)) > 1 for limit in outcome.censoring or (0, 0))


def _of_censored(
    title: str,
    outcome: Outcome,
    places: np.ndarray,
    shown: str,
    units: Units,
    prior: ConjugateProcess | None,
) -> _Described:
    """By the product-limit estimate. Censoring from below is its mirror image."""
    datasets, entries = units.alignment.datasets, units.alignment.entries
    from_below = _varying_limits(outcome)[0]
    sign, kind = (-1, Kind.LEFT_CENSORED) if from_below else (1, Kind.RIGHT_CENSORED)
    values, discrete, x = _values_and_grid(places, shown, units)
    # F(x) includes x itself, so its mirror image must leave it out.
    grid = np.nextafter(-x, -np.inf) if from_below else x
    times, events = sign * values, datasets[shown].kinds[entries[shown][places]] != kind
    unit_of, counts = units.of_entry[places], units.counts
    sample = times, events, unit_of, units.within[places], counts
    if prior is not None:
        # The base's mass between points of the grid, as observations that are not censored.
        points, masses = sign * np.append(x, np.inf), np.diff(prior.cdf(x), prepend=0, append=1)
        more = (
            points,
            np.ones(len(points), bool),
            len(counts) + np.arange(len(points)),
            np.ones(len(points)),
            prior.concentration * masses,
        )
        sample = tuple(map(np.append, sample, more))  # type: ignore[assignment]
    mean, variance = posterior_moments(*sample, grid)

    def curve_of(name: str, model: Predictive) -> np.ndarray:
        theirs = entries[name][places]
        limits = [
            np.broadcast_to(
                x.censoring[not from_below] if x.censoring else sign * np.inf, x.values.shape
            )
            for x in datasets[name].outcomes
        ]
        # The last row is the model's own limits, which are on the scale of its replicates.
        drawn = np.vstack([model.replicates, np.concatenate(limits, axis=None)])[:, theirs]
        own = datasets[name].values[theirs]
        if not np.array_equal(own, values):
            # A model of transformed times. Beyond the data's range, only the side matters.
            order = np.argsort(own)
            beyond = np.array([-np.inf, np.inf]) * np.sign(values[order[-1]] - values[order[0]])
            drawn = np.interp(drawn, own[order], values[order], *beyond)
        curve = replicated(
            sign * drawn[:-1], sign * drawn[-1], times, events, units.weights[places], grid
        )
        return 1 - curve if from_below else curve

    mean = 1 - mean if from_below else mean
    return Distribution(title, discrete, x, mean, variance, {}), curve_of


def _of_trials(
    title: str,
    outcome: Outcome,
    places: np.ndarray,
    shown: str,
    units: Units,
    prior: ConjugateProcess | None,
) -> _Described:
    """The outcome of one trial: its category, or 1 for a success and 0 for a failure."""
    assert outcome.trials is not None
    places, trials = places.reshape(outcome.trials.size, -1), outcome.trials.ravel()
    scored = (places >= 0).all(axis=1)
    weights = units.weights[places[scored, 0]]
    places, trials = places[scored], trials[scored] * weights

    def accumulate(counts: np.ndarray) -> np.ndarray:
        shares = counts / trials.sum()
        shares = shares if outcome.core_ndim else np.append(1 - shares, shares)
        return np.clip(np.cumsum([0.0, *shares, 0.0]), 0, 1)

    values = units.alignment.datasets[shown].values[units.alignment.entries[shown][places]]
    mean = accumulate(weights @ values)
    x = np.arange(len(mean)) - 1.0
    # The base spreads its weight over the trials of all variables.
    c = 0.0 if prior is None else prior.concentration * trials.sum() / units.n
    mean, variance = _posterior_moments(
        mean, trials.sum(), mean if prior is None else prior.cdf(x), c
    )

    def curve_of(name: str, model: Predictive) -> np.ndarray:
        return accumulate(trials @ model.chances(units.alignment.entries[name][places]))

    return Distribution(f"one trial of {title}", True, x, mean, variance, {}), curve_of


def _grid(values: np.ndarray, weights: np.ndarray, discrete: bool) -> np.ndarray:
    """Even steps and the data's own quantiles, leaving out the farthest tails."""
    steps = np.quantile(
        values, np.linspace(0.001, 0.999, _GRID), method="inverted_cdf", weights=weights
    )
    margin = 1.0 if discrete else 0.08 * (steps[-1] - steps[0]) or 1.0
    even = np.linspace(steps[0] - margin, steps[-1] + margin, _GRID)
    return np.union1d(steps, np.round(even) if discrete else even)


def _bootstrap_moments(
    values: np.ndarray, unit_of: np.ndarray, within: np.ndarray, copies: np.ndarray, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The share of the values up to each point, and its variance when units are reweighted."""
    sizes = np.bincount(unit_of, within, len(copies))
    total, count = copies @ sizes, copies[sizes > 0].sum()
    masses = np.bincount(np.searchsorted(x, values), copies[unit_of] * within, len(x))
    mean = np.cumsum(masses[: len(x)]) / total
    if count == total:
        return mean, mean * (1 - mean) / (count + 1)
    below = (np.bincount(unit_of, within * (values <= at), len(copies)) for at in x)
    squares = [copies @ (b - f * sizes) ** 2 for b, f in zip(below, mean, strict=True)]
    variance = np.array(squares) / total**2 * count / (count + 1)
    return mean, variance if count > 1 else np.full(len(x), np.nan)


def _posterior_moments(
    empirical: np.ndarray, n: float, base: np.ndarray, concentration: float
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of F(x), which is Beta under the Dirichlet process."""
    mean = (n * empirical + concentration * base) / (n + concentration)
    return mean, mean * (1 - mean) / (n + concentration + 1)


def _transformed(
    x: np.ndarray, shown: np.ndarray, modelled: np.ndarray, log_slopes: np.ndarray
) -> tuple[np.ndarray, bool]:
    """g(x) for a model of z = g(y), by monotone cubic interpolation, and whether g rises."""
    from scipy.interpolate import CubicHermiteSpline

    knots, first = np.unique(shown, return_index=True)
    chords = np.diff(modelled[first]) / np.diff(knots)
    rising = bool((chords >= 0).all())
    if not len(chords) or not (rising or (chords <= 0).all()):
        raise UnsupportedModelError("Its data are not one monotone function of those shown.")
    # No steeper than thrice the chords beside it, which keeps the cubic monotone.
    steepest = np.pad(3 * np.abs(chords), 1, mode="edge")
    slopes = np.minimum(np.exp(log_slopes[first]), np.minimum(steepest[:-1], steepest[1:]))
    spline = CubicHermiteSpline(knots, modelled[first], slopes if rising else -slopes)
    return spline(x, extrapolate=False), rising
