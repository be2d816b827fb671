"""The NML normaliser by adaptive importance sampling, with a check of the weights' tail."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from pymc_occam.core.numerics import IN_MEMORY, chunk_size
from pymc_occam.core.structure import Complexity
from pymc_occam.core.student_mixture import StudentMixture, effective_size, fit_mixture, tempered
from pymc_occam.errors import FitError, UnsupportedModelError
from pymc_occam.nml.experiment import Experiment
from pymc_occam.nml.importance import SamplingPlan, Weights, draw_weights
from pymc_occam.nml.logistic import SEPARATED
from pymc_occam.runtime import Runner, substream

MOST_PARAMETERS = 60
MOST_ELEMENTS = 2_000_000
MOST_DATA_SETS = 3_000_000
_LEAST_DATA_SETS = 2000
# With a larger error, too few weights count for the error itself to be trusted.
_GREATEST_ERROR = 0.05
_MOST_ROUNDS = 14
# The points behind a marginal likelihood are doubled, up to the first, until worth the second.
_MOST_POINTS, _LEAST_ESS = 256, 6
# The share of the normaliser near the limit of arithmetic above which more may lie beyond it.
_MOST_EXTREME = 2e-3
# A source of error below this share of the mcse is negligible. The ascents and the count of the
# separable data sets are asked for the other two shares, since their errors are cheap to lessen.
_NEGLIGIBLE, _ASCENT_SHARE, _SEPARABLE_SHARE = 0.1, 0.01, 0.25
_LOOSEST_ASCENT = 1e-4
# The first batch is this share of what the pilot's noisy variance predicts, so as not to overshoot.
_FIRST_SHARE = 0.7
# A later batch aims this far past the need, and makes the sample grow by a factor within these.
_OVERSHOOT, _GROWTH = 1.05, (1.1, 2.0)
# How often the sample is doubled in the hope that a heavy tail thins.
_MOST_DOUBLINGS = 4
# The least and the most data sets in a batch, and the most that are not worth splitting in two.
_BATCH_SIZES, _UNSPLIT = (8, 1024), 512
# Saturated draws are small, and a batch takes as many passes as its slowest fit.
_SATURATED_BATCH = 6000
# The pilot's first points for each marginal likelihood; its data sets, and more for each parameter.
_FIRST_POINTS, _PILOT, _PILOT_PER_PARAMETER = 32, 300, 50
# The sizes of the pilots of saturated draws, and the number of them that must count.
_SATURATED_PILOTS, _LEAST_PILOT_ESS = (2000, 10_000), 15
# Those draws are used at once if their relative variance is below the first number. They are also
# used if it is within the second of the model's own, since they are cheap and have no tail.
_SMALL_VARIANCE, _SATURATED_ADVANTAGE = 60.0, 15.0
# The pilot's weights are tempered until they are worth this share of its data sets.
_TEMPERED_SHARE = 1 / 12
# Another round must save the first number of pilots, and cut the variance to the second share.
_LEAST_SAVING, _LEAST_FALL = 4, 0.8
# A variance is taken to be small only if it was so in this many rounds in a row.
_STEADY_ROUNDS = 5
# The defensive component: how much wider than the main one, its degrees of freedom, and its share.
_WIDENING, _HEAVY_TAIL, _DEFENSIVE_SHARE = 1.3, 2.0, 0.15
# The pilot for the number of starts: the numbers tried, and its data sets over 1 / mcse, within.
_STARTS_TRIED, _STARTS_PILOT, _STARTS_PILOT_RANGE = (6, 16, 48), 4, (200, 2000)
# A largest weight below this share of the error leaves no tail to examine.
_NO_TAIL = 0.3
# By the Pareto shape that the weights stay below, the factor on their error. Past ½ they have no
# variance, and their spread understates it.
_TAIL_FACTORS = {0.5: 1.0, 0.7: 1.5, 0.9: 2.0}
_OTHERWISE = 'penalty="fia", "aic" or "bic"'


class _Separable(NamedTuple):
    """The log count of the separable data sets, which are not simulated, and its error."""

    log: float
    error: float


def estimate(
    experiment: Experiment, mcse: float, seed: np.random.SeedSequence, runner: Runner
) -> Complexity:
    """The log normaliser to a standard error of `mcse`, or a refusal."""
    if experiment.size > MOST_PARAMETERS or experiment.likelihood.width > MOST_ELEMENTS:
        raise UnsupportedModelError(
            f"Monte Carlo NML is limited to {MOST_PARAMETERS} parameters that are estimated "
            f"together, and to arrays of {MOST_ELEMENTS:,} elements. This model has "
            f"{experiment.size} ({experiment.names}) and {experiment.likelihood.width:,}. Use "
            'penalty="aic" or "bic".'
        )
    sampler, mcse = _WeightSampler(experiment, seed, runner), min(mcse, _GREATEST_ERROR)
    found = (
        experiment.count_separable(_SEPARABLE_SHARE * mcse, sampler.rng)
        if experiment.size > 2
        else None
    )
    separable = _Separable(*found) if found else _Separable(-np.inf, 0.0)
    plan, variance = _choose_plan(sampler, separable, mcse)
    parts: list[Weights] = []
    wanted, patience = max(_LEAST_DATA_SETS, _FIRST_SHARE * variance / mcse**2), _MOST_DOUBLINGS
    while True:
        if wanted > MOST_DATA_SETS:
            raise FitError(
                f"An mcse of {mcse:g} would take about {wanted:,.0f} simulated data sets, and the "
                f"limit is {MOST_DATA_SETS:,}. Ask oc.complexity for a larger `mcse` and pass the "
                f"values as the penalty, or use {_OTHERWISE}."
            )
        count = sum(len(part.tries) for part in parts)
        parts.append(sampler.draw(plan, int(wanted) - count, keep=False))
        weights = Weights.joined(parts)
        count, (value, error, shares) = len(weights.tries), _summed(weights, separable)
        unbounded = error <= mcse and not plan.saturated
        allowance = _tail_allowance(shares, error, mcse) if unbounded else 1.0
        error *= allowance
        if error <= mcse:
            break
        if np.isfinite(allowance):
            wanted = count * np.clip(_OVERSHOOT * (error / mcse) ** 2, *_GROWTH)
        elif patience:
            wanted, patience = 2 * count, patience - 1
        else:
            raise FitError(
                f"A few of {count:,} simulated data sets carry too much of the normaliser for its "
                f"error to be known. Narrow the range of {experiment.names}, or use {_OTHERWISE}."
            )
    if shares @ weights.unsettled > _NEGLIGIBLE * mcse:
        raise FitError(
            f"For too many simulated data sets the ascent in {experiment.names} did not finish, "
            f"which would make the normaliser too small. Bound them, or use {_OTHERWISE}."
        )
    return Complexity(value, error, "monte-carlo", f"{count:,} simulated data sets")


class _WeightSampler:
    """Draws importance weights in batches, each with its own stream wherever it is run."""

    def __init__(
        self, experiment: Experiment, seed: np.random.SeedSequence, runner: Runner
    ) -> None:
        self.experiment, self.seed, self.runner, self.batches = experiment, seed, runner, 0
        self.rng = substream(seed, 0)

    def draw(self, plan: SamplingPlan, count: int, keep: bool = True) -> Weights:
        """Without `keep`, the posterior draws are let go."""
        experiment = self.experiment
        bulk = 2 * experiment.likelihood.width + (plan.points + experiment.size) * experiment.size
        most = int(np.clip(chunk_size(bulk, IN_MEMORY // 2), *_BATCH_SIZES))
        unsplit = _UNSPLIT
        if plan.saturated:
            most = unsplit = _SATURATED_BATCH
        # An even number of equal batches keeps two workers busy to the end.
        batches = 1 if count <= min(most, unsplit) else 2 * -(-count // (2 * most))
        keys = range(self.batches, self.batches + batches)
        self.batches += batches
        task = partial(_draw_batch, plan, -(-count // batches), self.seed, keep)
        return Weights.joined(self.runner.map(task, experiment, keys, description="Normalising"))


def _draw_batch(
    plan: SamplingPlan,
    count: int,
    seed: np.random.SeedSequence,
    keep: bool,
    experiment: Experiment,
    key: int,
) -> Weights:
    with np.errstate(all="ignore"):
        weights = draw_weights(experiment, plan, count, substream(seed, 1, key))
    return weights if keep else replace(weights, posterior=np.empty((count, 0, 0)))


def _choose_plan(
    sampler: _WeightSampler, separable: _Separable, mcse: float
) -> tuple[SamplingPlan, float]:
    """The plan that reaches the error sooner, and the relative variance of one weight under it."""
    plan = SamplingPlan(
        sampler.experiment.initial_proposal(sampler.rng),
        _FIRST_POINTS,
        1,
        min(_LOOSEST_ASCENT, _ASCENT_SHARE * mcse),
        SEPARATED if separable.error else np.inf,
    )
    saturated, bounded = replace(plan, saturated=True), np.inf
    if sampler.experiment.draw_saturated(0, sampler.rng):
        bounded = _pilot_variance(sampler, saturated)
    feasible = 2 * bounded / mcse**2 < MOST_DATA_SETS
    if not (feasible and bounded < _SMALL_VARIANCE):
        plan, variances = _adapt(sampler, plan, separable, mcse)
        if not (feasible and bounded < _SATURATED_ADVANTAGE * np.mean(variances[1:][-3:])):
            return _with_enough_starts(sampler, plan, mcse), variances[-1]
    return _with_enough_starts(sampler, saturated, mcse, 1 + bounded), bounded


def _pilot_variance(sampler: _WeightSampler, plan: SamplingPlan) -> float:
    """The relative variance of one weight; infinite if too few count for it to be known."""
    for count in _SATURATED_PILOTS:
        if (ess := effective_size(sampler.draw(plan, count).logs)) > _LEAST_PILOT_ESS:
            return count / ess - 1
        if ess * _SATURATED_PILOTS[-1] < count * _LEAST_PILOT_ESS:
            break
    return np.inf


def _adapt(
    sampler: _WeightSampler, plan: SamplingPlan, separable: _Separable, mcse: float
) -> tuple[SamplingPlan, list[float]]:
    """A plan that draws data from the model, and the relative variance of a weight by round."""
    experiment, initial, size = sampler.experiment, plan.proposal, sampler.experiment.size
    count, variances, settled = _PILOT + _PILOT_PER_PARAMETER * size, [np.inf], 0
    for _ in range(_MOST_ROUNDS):
        weights = sampler.draw(plan, count)
        shares, flattened = tempered(weights.logs, _TEMPERED_SHARE * count)
        z, ess = weights.posterior.reshape(-1, size), 1 / (shares @ shares)
        kept = weights.posterior.shape[1]
        fitted = fit_mixture(z, np.repeat(shares / kept, kept), ess, sampler.rng)
        plan = replace(plan, proposal=_defensive_mixture(fitted, initial))
        if shares @ weights.ess < _LEAST_ESS and plan.points < _MOST_POINTS:
            plan = replace(plan, points=2 * plan.points)
        variances.append(count * _summed(weights, separable._replace(error=0.0))[1] ** 2)
        settled += not flattened
        # Adapting pays only while it shortens the run by more than it costs.
        saved = (variances[-2] - variances[-1]) / mcse**2
        stalled = saved < _LEAST_SAVING * count or variances[-1] > _LEAST_FALL * variances[-2]
        cheap = max(variances[-_STEADY_ROUNDS:]) / mcse**2 < _LEAST_DATA_SETS
        if (settled >= 2 and stalled) or cheap:
            break
    _refuse_extremes(experiment, z, np.repeat(softmax(weights.logs) / kept, kept))
    return plan, variances[1:]


def _defensive_mixture(fitted: StudentMixture, initial: StudentMixture) -> StudentMixture:
    """Heavy tails bound the weights of the data sets that the pilot has not seen."""
    main = int(np.argmax(fitted.shares))
    wider = StudentMixture.single(fitted.centres[main], _WIDENING * fitted.roots[main], _HEAVY_TAIL)
    return fitted.joined(wider.joined(initial, 0.5), _DEFENSIVE_SHARE)


def _with_enough_starts(
    sampler: _WeightSampler, plan: SamplingPlan, mcse: float, variance: float = 1.0
) -> SamplingPlan:
    """The fewest starts that lose a negligible part of what twice as many or more would find."""
    if sampler.experiment.unimodal:
        return plan
    count = int(np.clip(_STARTS_PILOT / mcse * variance, *_STARTS_PILOT_RANGE))
    for most in _STARTS_TRIED:
        weights = sampler.draw(replace(plan, starts=most), count)
        totals = logsumexp(weights.by_start, axis=1)
        enough = 1 + int(np.argmax(totals[-1] - totals < _NEGLIGIBLE * mcse))
        if 2 * enough <= most:
            # Where a second start was ever needed, the pilot may have missed the need for one more.
            return replace(plan, starts=enough + (enough > 1))
    raise FitError(
        f"The likelihood has so many maxima in {sampler.experiment.names} that more starts keep "
        f"finding higher ones. Narrow their range, or use {_OTHERWISE}."
    )


def _refuse_extremes(experiment: Experiment, z: np.ndarray, shares: np.ndarray) -> None:
    if shares @ experiment.is_extreme(experiment.transform.to_box(z)) > _MOST_EXTREME:
        raise FitError(
            f"The priors of {experiment.names} are so wide that the normaliser rests on scales or "
            "rates beyond 1e-11 to 1e11, where the likelihood cannot be computed. Narrow them."
        )


def _summed(weights: Weights, separable: _Separable) -> tuple[float, float, np.ndarray]:
    """The log normaliser, its standard error, and each weight's share of the normaliser."""
    logs = weights.logs - np.log(weights.tries.sum())
    value = float(np.logaddexp(logsumexp(logs), separable.log))
    shares = np.exp(logs - value)
    simulated = np.linalg.norm(shares - shares.sum() * weights.tries / weights.tries.sum())
    return value, float(np.hypot(simulated, (1 - shares.sum()) * separable.error)), shares


def _tail_allowance(shares: np.ndarray, error: float, mcse: float) -> float:
    """What to multiply the error by for the weights' tail; infinity if it cannot be trusted."""
    if shares.max() < _NO_TAIL * error:
        return 1.0
    from arviz_stats.base import array_stats

    shape = array_stats.pareto_khat(shares, chain_axis=None, tail="right", r_eff=1.0)
    heaviest = max(_TAIL_FACTORS.values()) if shares.max() < _NEGLIGIBLE * mcse else np.inf
    return next((factor for limit, factor in _TAIL_FACTORS.items() if shape < limit), heaviest)
