"""Model recovery, against exact sampling distributions."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_occam as oc
from models import Y5, binomial, built, lognormal, normal, poisson, regression, with_intercept


def assert_share(result, expected, **where):
    error = np.sqrt(expected * (1 - expected) / result.draws)
    assert result.confusion.sel(**where) == pytest.approx(expected, abs=4 * error + 1e-9)


def test_nested_regressions_follow_the_f_distribution():
    n, rng = 30, np.random.default_rng(0)
    x = rng.normal(size=n)
    y = 0.4 * x + rng.normal(size=n)
    models = {"line": regression("normal", with_intercept(x), y), "flat": normal(y, name="z")}
    result = oc.recovery(models, draws=4000, random_seed=0)
    estimate = oc.fit(models["line"]).estimate
    shift = float((estimate["beta"][1] / estimate["sigma"]) ** 2) * n * x.var()
    for penalty, nats in {"aic": 1, "bic": np.log(n) / 2}.items():
        critical = (n - 2) * np.expm1(2 * nats / n)
        assert_share(
            result, stats.f(1, n - 2).sf(critical), penalty=penalty, true="flat", chosen="line"
        )
        assert_share(
            result,
            stats.ncf(1, n - 2, shift).sf(critical),
            penalty=penalty,
            true="line",
            chosen="line",
        )
    np.testing.assert_allclose(result.table.sum(axis=1), 1)
    np.testing.assert_allclose(result.mcse**2, result.confusion * (1 - result.confusion) / 4000)
    assert result.table.loc[("bic", "flat"), "line"] == result.confusion[1, 1, 0]


def test_coins_under_every_kind_of_penalty():
    models, heads = {"fair": binomial(3, 10, 0.5), "biased": binomial(3, 10)}, np.arange(11)
    penalties = {"nml": "nml", "cost": {"fair": 0, "biased": 0.1}, "k": lambda fit: 3 * fit.k}
    result = oc.recovery(models, penalties=penalties, draws=4000, random_seed=0)
    gain = stats.binom(10, heads / 10).logpmf(heads) - stats.binom(10, 0.5).logpmf(heads)
    for (label, nats), (true, p) in itertools.product(
        {"nml": 1.539062, "cost": 0.1, "k": 3}.items(), {"fair": 0.5, "biased": 0.3}.items()
    ):
        assert_share(
            result,
            stats.binom(10, p).pmf(heads) @ (gain > nats),
            penalty=label,
            true=true,
            chosen="biased",
        )
    assert not result.failed.any()


def test_the_constants_of_counts_are_kept():
    y = np.array([1, 2, 4])
    result = oc.recovery(
        {"binomial": binomial(y, 5), "poisson": poisson(y)},
        penalties="none",
        draws=3000,
        random_seed=0,
    )
    sets = np.array(list(itertools.product(range(6), repeat=3)))
    mean = sets.mean(axis=1, keepdims=True)
    lead = (stats.binom(5, mean / 5).logpmf(sets) - stats.poisson(mean).logpmf(sets)).sum(axis=1)
    wins = (lead > 1e-9) + 0.5 * (np.abs(lead) <= 1e-9)
    assert_share(
        result,
        stats.poisson(7 / 3).pmf(sets).prod(axis=1) @ wins,
        true="poisson",
        chosen="binomial",
    )
    assert not result.failed.any()


def test_data_outside_a_support_count_against_that_model():
    result = oc.recovery(
        {"normal": normal(), "log": lognormal()}, penalties="aic", draws=2000, random_seed=0
    )
    y = np.random.default_rng(0).normal(4, np.sqrt(10), (100_000, 5))
    logs = np.log(np.abs(y))
    wins = (y > 0).all(axis=1) & (
        np.log(logs.std(axis=1)) + logs.mean(axis=1) < np.log(y.std(axis=1))
    )
    assert_share(result, wins.mean(), true="normal", chosen="log")
    assert not result.failed.any()


def test_a_model_of_log_y_is_recovered_like_the_lognormal():
    logged = oc.Candidate(normal(np.log10(Y5)), log_jacobian=-np.log(Y5 * np.log(10)))
    models = {"normal": normal(), "logged": logged, "log": lognormal()}
    table = oc.recovery(models, penalties="aic", draws=300, random_seed=0).table
    np.testing.assert_allclose(table["logged"], table["log"])
    np.testing.assert_allclose(table.sum(axis=1), 1)
    assert (table["log"] > 0.1).all()


def test_a_supremum_at_infinity_is_no_failure():
    y = np.random.default_rng(0).poisson(4, 300)
    design = np.ones((300, 1))
    models = {family: regression(family, design, y) for family in ("poisson", "negbin")}
    result = oc.recovery(models, penalties="aic", draws=600, random_seed=0)
    assert_share(result, 0.07, true="poisson", chosen="negbin")
    assert not result.failed.any()


def test_chains_are_simulated_as_whole_sequences():
    observed = (0, 0, 0, 0, 1, 1, 1, 1, 1, 0, 0)
    chains = {"iid": oc.categorical(observed), "markov": oc.markov_chain(observed)}
    result = oc.recovery(chains, penalties=[{"iid": 0, "markov": 1}], draws=8000, random_seed=0)
    sequences = np.array([(0, *rest) for rest in itertools.product((0, 1), repeat=10)])
    cells = 2 * sequences[:, :-1] + sequences[:, 1:]
    tables = (cells[..., None] == np.arange(4)).sum(axis=1).reshape(-1, 2, 2)
    independent = tables.sum(axis=1)[:, None] * tables.sum(axis=2)[..., None] / 10
    wins = special.rel_entr(tables, independent).sum(axis=(1, 2)) > 1
    for true, p in {"iid": [0.5] * 4, "markov": [0.8, 0.2, 0.2, 0.8]}.items():
        assert_share(result, np.array(p)[cells].prod(axis=1) @ wins, true=true, chosen="markov")


def test_categorical_ties_with_itself_written_by_hand():
    y = np.arange(60) % 3
    hand = built(lambda: pm.Categorical("y", pm.Dirichlet("p", np.ones(3)), observed=y))
    result = oc.recovery({"ready": oc.categorical(y), "hand": hand}, draws=50, random_seed=0)
    np.testing.assert_allclose(result.confusion, 0.5)


def test_order_and_workers_change_nothing():
    models = {"normal": normal(), "log": lognormal()}
    first = oc.recovery(models, draws=100, random_seed=5).confusion
    with ThreadPoolExecutor(2) as pool:
        second = oc.recovery(
            dict(reversed(models.items())), draws=100, random_seed=5, executor=pool
        )
    np.testing.assert_array_equal(first, second.confusion[:, ::-1, ::-1])


def test_a_refit_with_no_maximum_is_counted_and_not_hidden():
    """If the only exact value lies above the limit of the rest, the scale can shrink to zero."""
    y, limits = [1, 1, 0.2, 2], np.array([1, 1, 1, 50])

    def censored():
        dist = pm.Normal.dist(pm.Normal("m"), pm.HalfNormal("s"))
        pm.Censored("y", dist, None, limits, observed=y)

    result = oc.recovery({"free": built(censored)}, penalties="aic", draws=200, random_seed=0)
    estimate = stats.norm.fit(stats.CensoredData([0.2, 2], right=[1, 1]))
    expected = stats.norm.sf(1, *estimate) ** 4
    np.testing.assert_allclose(result.confusion.sum("chosen") + result.failed, 1)
    assert result.failed.item() == pytest.approx(expected, abs=3 * result.mcse.item())
    assert "free: " in repr(result)


def test_refusals():
    with pytest.raises(ValueError, match="computed again for each data set"):
        oc.recovery({"a": normal()}, penalties=["aic", "tic"])
    logged = oc.Candidate(normal(np.sqrt(Y5)), log_jacobian=-np.log(4 * Y5) / 2)
    with pytest.raises(oc.IncomparableError, match="transformation"):
        oc.recovery({"a": normal(), "b": logged})
    with pytest.raises(oc.UnsupportedModelError, match="'chain'.*ordinary model"):
        oc.recovery({"chain": oc.markov_chain([0, 1, 1, 0]), "b": poisson([0, 1, 1, 0])})


def test_random_effects_are_drawn_afresh_and_integrated_out():
    groups = np.arange(40) // 4
    rng = np.random.default_rng(0)
    y = 0.7 * rng.normal(size=10)[groups] + rng.normal(size=40)
    with pm.Model() as grouped:
        effects = pm.Normal("u", 0, pm.HalfNormal("tau"), shape=10)
        pm.Normal("y", pm.Normal("mu") + effects[groups], pm.HalfNormal("sigma"), observed=y)
    result = oc.recovery({"pooled": normal(y), "grouped": grouped}, penalties="aic", random_seed=0)
    # In a balanced design the gain is a function of the F ratio of the analysis of variance.
    ratio = np.linspace(10 / 9, 6, 5000)
    between = 9 * ratio / (9 * ratio + 30)
    critical = ratio[np.argmax(-5 * np.log(4 * between) - 15 * np.log(4 / 3 * (1 - between)) > 1)]
    estimate = oc.fit(grouped).estimate
    for true, scale in {
        "pooled": 1,
        "grouped": 1 + 4 * (estimate["tau"] / estimate["sigma"]) ** 2,
    }.items():
        assert_share(
            result, stats.f(9, 30).sf(critical / float(scale)), true=true, chosen="grouped"
        )


@pytest.mark.parametrize("scale", [pm.HalfNormal, lambda x: pm.math.exp(pm.Normal(x) / 2), len])
def test_projections_agree_with_the_general_maximiser(scale, monkeypatch):
    rng = np.random.default_rng(0)
    x, y, models, seen = rng.normal(size=(30, 2)), rng.lognormal(size=30), {}, []
    for size in (1, 2):
        with pm.Model() as models[size]:
            mean = 1 + x[:, :size] @ pm.Normal("b", shape=size)
            pm.LogNormal("y", mean, scale("s") * np.linspace(1, 2, 30), observed=y)
    penalties = ["aic", lambda fit: seen.append(fit.summary()) or 0.0]
    quick = oc.recovery(models, penalties=penalties, draws=200, random_seed=1)
    monkeypatch.setattr("pymc_occam.selection.recovery._regression", lambda _: None)
    general = oc.recovery(models, penalties=penalties, draws=200, random_seed=1)
    np.testing.assert_allclose(quick.confusion, general.confusion)
    np.testing.assert_allclose(seen[1], seen[3], rtol=1e-4)


TIMES = np.arange(40.0)
# For each: the range of its nonlinear parameter, and the columns that a value of it gives.
SHAPES = {
    "wave": ((0.2, 3.0), lambda w, xp: [xp.sin(w * TIMES), xp.cos(w * TIMES)]),
    "peak": ((0.0, 39.0), lambda c, xp: [xp.exp(-(((TIMES - c) / 2) ** 2))]),
    "hinge": ((3.0, 36.0), lambda c, xp: [xp.maximum(TIMES - c, 0) / 10]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_flexible_model_overfits_noise_as_often_as_a_grid_search_does(shape):
    (low, high), columns = SHAPES[shape]
    rng = np.random.default_rng(0)
    y = 4 * columns((2 * low + high) / 3, np)[0] + rng.normal(size=40)

    def curve():
        basis = columns(pm.Uniform("at", low, high), pm.math)
        pm.Normal("y", sum(pm.Normal(f"b{i}") * x for i, x in enumerate(basis)), 1, observed=y)

    noise = rng.normal(size=(4000, 40))
    spans = (np.linalg.qr(np.transpose(columns(x, np)))[0] for x in np.linspace(low, high, 600))
    gains = np.max([np.sum((noise @ span) ** 2, axis=1) / 2 for span in spans], axis=0)
    models = {"curve": built(curve), "noise": built(lambda: pm.Normal("y", 0, 1, observed=y))}
    price = {"curve": np.median(gains), "noise": 0.0}
    result = oc.recovery(models, penalties={"price": price}, draws=400, random_seed=0)
    assert_share(result, 0.5, penalty="price", true="noise", chosen="curve")
