"""NML and recovery where earlier outcomes feed later ones."""

import itertools

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc import HalfNormal, Normal, Uniform
from scipy.special import logsumexp

import pymc_occam as oc
from models import bernoulli, built

RNG = np.random.default_rng


def lagged(y, container=pm.Data):
    with pm.Model() as model:
        states = container("states", y)
        pm.Bernoulli("next", Uniform("p", shape=2)[states[:-1]], observed=states[1:])
    return model


def test_a_lag_is_summed_over_whole_sequences():
    y = np.array([0] * 10 + [1])
    found = oc.complexity(lagged(y))
    assert (found.value, found.method) == (pytest.approx(2.259621, abs=1e-5), "exact")
    y = (RNG(0).random(41) < 0.2).astype(int)
    found, chain = oc.complexity(lagged(y)), oc.complexity(oc.markov_chain(y))
    assert found.value == pytest.approx(chain.value, abs=3.5 * found.mcse)


def test_a_learning_rule_against_a_grid():
    reward = (RNG(1).random((6, 2)) < [0.75, 0.25]) * 1.0
    paths = np.array(list(itertools.product([0, 1], repeat=6)))
    rates, betas, each = np.linspace(0, 1, 101), np.linspace(0, 6, 121), np.arange(64)
    value, scores = np.full((64, 2, 101), 0.5), 0.0
    for choice, paid in zip(paths.T, reward, strict=True):
        lead = value[each, choice] - value[each, 1 - choice]
        scores -= np.logaddexp(0, -betas * lead[:, :, None])
        value[each, choice] += rates * (paid[choice, None] - value[each, choice])

    def learn(choice, paid, q, rate):
        return q[choice].inc(rate * (paid[choice] - q[choice]))

    with pm.Model() as learner:
        choices, start = pm.Data("choices", paths[21]), pt.full(2, 0.5, dtype="float64")
        series = [choices, pt.as_tensor(reward)]
        q = pytensor.scan(learn, series, [start], [Uniform("rate")], return_updates=False)
        q = pt.concatenate([start[None], q[:-1]])
        pm.Bernoulli("y", logit_p=Uniform("beta", 0, 6) * (q[:, 1] - q[:, 0]), observed=choices)
    expected = logsumexp(scores.max(axis=(1, 2)))
    assert oc.complexity(learner).value == pytest.approx(expected, abs=1e-3)


RECODINGS = {
    "itself": lambda y: y,
    "signs": lambda y: 2.0 * y - 1,
    "running sum": np.cumsum,
    "running mean": lambda y: np.cumsum(y) / np.arange(1, len(y) + 1) - 0.5,
    "forgetting": lambda y: np.convolve(y, 0.7 ** np.arange(len(y)))[: len(y)],
    "window": lambda y: np.convolve(y, np.ones(5) / 5)[: len(y)],
    "streak": lambda y: np.array([i + 1 for _, x in itertools.groupby(y) for i, _ in enumerate(x)]),
    "wait": lambda y: np.array(list(itertools.accumulate(1 - y, lambda n, x: x * (n + 1)))),
    "switch": lambda y: np.abs(np.diff(y, prepend=0)),
}


@pytest.mark.parametrize("recode", RECODINGS.values(), ids=RECODINGS)
def test_an_array_that_repeats_the_outcome_is_refused_with_the_remedy(recode):
    y = RNG(2).integers(2, size=60)
    model = built(lambda: pm.Bernoulli("y", logit_p=Normal("b") * recode(y[:-1]), observed=y[1:]))
    for call in (oc.complexity, lambda m: oc.recovery({"m": m}, draws=5)):
        with pytest.raises(
            oc.UnsupportedModelError, match="repeats earlier values of 'y'.*pm.Data"
        ):
            call(model)


@pytest.mark.parametrize("curve", [np.square, lambda y: np.abs(y - 0.3)])
def test_a_curve_in_the_last_value_is_a_lag(curve):
    y = RNG(7).normal(size=40)
    model = built(lambda: Normal("y", 0, pm.math.exp(Normal("b") * curve(y[:-1])), observed=y[1:]))
    with pytest.raises(oc.UnsupportedModelError, match="repeats earlier values of 'y'"):
        oc.recovery({"m": model}, draws=5)


PRODUCTS = {
    "a binary lag, and a dose that is nowhere else": ("binary", False, lambda y, z: y * z),
    "signs": ("binary", False, lambda y, z: (2 * y - 1) * z),
    "a dose of either sign": ("binary", False, lambda y, z: y * (z - 1)),
    "counts": ("counts", False, lambda y, z: y * z),
    "a treatment": ("binary", True, lambda y, z: y * (z > 1)),
    "a positive lag": ("positive", True, lambda y, z: y * z),
    "centred": ("positive", True, lambda y, z: (y - y.mean()) * (z - z.mean())),
    "the last error": ("positive", True, lambda y, z: y - np.roll(z, 1)),
}


def interaction(kind, main_effect, product, seed, lagged=True):
    rng, mean = RNG(seed), {"binary": 0.5, "counts": 1.2}.get(kind)
    y, other = (
        rng.gamma(20, size=(2, 80))
        if mean is None
        else rng.poisson(mean, (2, 80)).clip(max=1 if kind == "binary" else None)
    )
    dose = rng.gamma(3, 1 / 3, 79)
    x = product((y if lagged else other)[:-1], dose)
    dose = 1.0 * (dose > 1) if kind == "binary" else dose
    with pm.Model() as model:
        eta = Normal("a") + Normal("b") * x + (Normal("c") * dose if main_effect else 0)
        if mean is None:
            Normal("y", eta, 5, observed=y[1:])
        else:
            pm.Poisson("y", pm.math.exp(eta), observed=y[1:])
    return model


@pytest.mark.parametrize("case", PRODUCTS.values(), ids=PRODUCTS)
def test_a_lag_times_a_covariate_is_a_lag_but_another_product_is_not(case):
    with pytest.raises(oc.UnsupportedModelError, match="repeats earlier values of 'y'"):
        oc.recovery({"m": interaction(*case, seed=0)}, draws=2)
    assert not oc.recovery({"m": interaction(*case, seed=0, lagged=False)}, draws=2).failed.any()


@pytest.mark.parametrize("far", [np.inf, 1e300])
def test_distant_limits_are_no_factor_of_a_lag(far):
    limits = np.resize([far, 1.0, far], 40)
    y = np.minimum(RNG(0).normal(size=40), limits)
    model = built(lambda: pm.Censored("y", Normal.dist(Normal("m")), None, limits, observed=y))
    assert np.isfinite(oc.compare({"m": model}, penalty="cv").table.penalty).all()


def test_covariates_that_only_resemble_the_outcome_are_fixed():
    x = np.repeat([0.0, 1.0], 10)
    perfect = built(lambda: pm.Bernoulli("y", Uniform("p", shape=2)[x.astype(int)], observed=x))
    assert oc.complexity(perfect).value == pytest.approx(2 * 1.539062)
    with pm.Model() as columns:
        table = pm.Data("table", np.column_stack([x, np.arange(20) % 3 == 0]).astype(int))
        pm.Bernoulli("y", Uniform("p", shape=2)[table[:, 0]], observed=table[:, 1])
    assert oc.complexity(columns).value == pytest.approx(2 * 1.539062)


def test_an_outcome_that_feeds_on_its_own_future_is_refused():
    with pm.Model() as model:
        y = pm.Data("y", RNG(3).integers(2, size=12))
        pm.Bernoulli("middle", logit_p=Normal("b") * (y[:-2] + y[2:]), observed=y[1:-1])
    with pytest.raises(oc.UnsupportedModelError, match="no order was found"):
        oc.complexity(model)


def test_recovery_simulates_the_feedback():
    y = (np.cumsum(RNG(4).random(81) < 0.35) % 2).astype(int)
    options = {"penalties": "aic", "draws": 1500, "random_seed": 1}
    found = oc.recovery({"iid": bernoulli(y[1:]), "lag": lagged(y)}, **options)
    chains = oc.recovery({"iid": oc.categorical(y), "lag": oc.markov_chain(y)}, **options)
    np.testing.assert_allclose(found.confusion, chains.confusion, atol=0.05)

    # A random walk is taken for a stationary series far more often than fixed lags would suggest.
    series, models = RNG(5).normal(size=61).cumsum(), {}
    for name in ("walk", "free"):
        with pm.Model() as models[name]:
            x = pm.Data("x", series)
            mean = x[:-1] if name == "walk" else Normal("a") + Normal("b") * x[:-1]
            Normal("y", mean, HalfNormal("s"), observed=x[1:])
    walks = series[0] + np.pad(RNG(6).normal(size=(20_000, 60)), [(0, 0), (1, 0)]).cumsum(axis=1)
    before, steps = walks[:, :-1] - walks[:, :-1].mean(axis=1, keepdims=True), np.diff(walks)
    gain = 60 * steps.mean(axis=1) ** 2 + np.vecdot(before, steps) ** 2 / np.vecdot(before, before)
    expected = np.mean(-30 * np.log1p(-gain / np.vecdot(steps, steps)) > 2)
    found = oc.recovery(models, **options).confusion.sel(true="walk", chosen="free")
    assert found.item() == pytest.approx(expected, abs=0.05)
