"""Chains against counting, and against the same models written by hand."""

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import pymc_occam as oc
from models import bernoulli, built, poisson

SHORT = [0, 0, 1, 1, 1, 0, 1, 1]
LONG = np.random.default_rng(0).choice(3, 200, p=[0.5, 0.3, 0.2])
# Rainfall on Alofi Island in three classes (Avery & Henderson 1999, Applied Statistics 48).
ALOFI = np.array([[362, 126, 60], [136, 90, 68], [50, 79, 124]])


def counted(sequences, order, given):
    steps = pd.DataFrame(
        [(str(list(s[t - order : t])), s[t]) for s in sequences for t in range(given, len(s))]
    )
    table = pd.crosstab(steps[0], steps[1]).to_numpy()
    return special.xlogy(table, table / table.sum(axis=1, keepdims=True)).sum()


def by_hand(sequence):
    return built(
        lambda: pm.Categorical(
            "z", pm.Dirichlet("q", np.ones((3, 3)))[sequence[:-1]], observed=sequence[1:]
        )
    )


def test_the_estimates_are_the_frequencies():
    fit = oc.fit(oc.markov_chain(SHORT))
    np.testing.assert_allclose(fit.estimate["p"].sel(state=1), [2 / 3, 3 / 4])
    assert (fit.log_likelihood, fit.k, fit.n, fit.status) == (
        pytest.approx(-4.15888, abs=1e-5),
        2,
        7,
        "ok",
    )
    np.testing.assert_allclose(
        np.exp(fit.pointwise), [1 / 3, 2 / 3, 3 / 4, 3 / 4, 1 / 4, 2 / 3, 3 / 4]
    )
    assert list(fit.pointwise["row"]) == list(range(1, 8))
    np.testing.assert_allclose(fit.summary()["se"], np.sqrt([2 / 27, 2 / 27, 3 / 64, 3 / 64]))


def test_alofi_from_its_transition_counts():
    pairs = np.argwhere(ALOFI).repeat(ALOFI.ravel(), axis=0)
    result = oc.compare({k: oc.markov_chain(pairs, k) for k in (0, 1)}, penalty="bic")
    np.testing.assert_allclose(result.fits[1].estimate["p"], ALOFI / ALOFI.sum(axis=1)[:, None])
    gain = result.table["log_score"][1] - result.table["log_score"][0]
    assert gain / 1095 == pytest.approx(0.0877048, abs=1e-7)
    assert oc.mutual_information(ALOFI) == pytest.approx(0.0877048, abs=1e-7)
    assert (result.best, result.n) == (1, 1095)


@pytest.mark.parametrize(
    "sequence",
    [
        "aabbbabb",
        iter("aabbbabb"),
        pd.Series(list("aabbbabb"), index=range(8, 0, -1)),
        pd.Series(list("aabbbabb"), dtype="category"),
        pd.DataFrame({"x": SHORT}),
        np.array(SHORT, dtype=bool),
        [np.nan, *SHORT, None],
        pd.array([*SHORT, None], dtype="Int64"),
        ["dry" if x == 0 else "wet" for x in SHORT],
        ["aabb", "bba", "abb"],
        [[0, 0, 1, 1], np.array([1, 1, 0]), (0, 1, 1), [1], []],
        {"one": "aabbb", "two": "babb"},
        [0, 0, 1, 1, 1, np.nan, 1, 0, 1, 1],
        pd.DataFrame({"id": [1, 2] * 4 + [1], "x": list("abaabbbbb")}).groupby("id")["x"],
    ],
)
def test_sequences_as_users_hold_them(sequence):
    fit = oc.fit(oc.markov_chain(sequence))
    np.testing.assert_allclose(fit.estimate["p"], [[1 / 3, 2 / 3], [1 / 4, 3 / 4]])
    assert fit.n == 7


def test_unseen_states_and_transitions():
    fit = oc.fit(oc.markov_chain("aabab", states="bca"))
    p = fit.estimate["p"]
    assert list(p["state"]) == ["b", "c", "a"]
    np.testing.assert_allclose(p, [[0, 0, 1], [np.nan] * 3, [2 / 3, 0, 1 / 3]])
    assert (fit.k, fit.status) == (4, "boundary")
    assert fit.log_likelihood == pytest.approx(np.log(4 / 27))
    assert "no estimate" in repr(fit)
    constant = oc.fit(oc.markov_chain("aaaa"))
    assert (constant.log_likelihood, constant.k) == (0, 0)


@pytest.mark.parametrize("sequences", [[LONG], [LONG[:2], LONG[2:90], LONG[90:]]])
def test_orders_are_compared_on_the_same_steps(sequences):
    chains = {k: oc.markov_chain(sequences, k) for k in (1, 3, 2)} | {0: oc.categorical(sequences)}
    result = oc.compare(chains, random_seed=0)
    assert result.n == sum(max(len(s) - 3, 0) for s in sequences)
    for order, fit in result.fits.items():
        assert fit.log_likelihood == pytest.approx(counted(sequences, order, 3))
        assert len(fit.pointwise) == result.n
    stepwise = oc.compare(chains, unit=np.arange(200), random_seed=0).table
    columns = ["utility", "se", "dse", "k"]
    np.testing.assert_allclose(result.table[columns], stepwise[columns], atol=1e-9)
    np.testing.assert_allclose(result.table["p_best"], stepwise["p_best"], atol=0.04)


@pytest.mark.parametrize("labels", [np.arange(3), np.array([2, 5, 9]), np.array(["z", "a", "m"])])
@pytest.mark.parametrize("penalty", ["aic", "tic"])
def test_a_chain_ties_with_itself_written_by_hand(labels, penalty):
    chains = {"chain": oc.markov_chain(labels[LONG]), "iid": oc.categorical(labels[LONG])}
    table = oc.compare(chains | {"hand": by_hand(LONG)}, penalty=penalty, draws=10).table
    columns = ["utility", "se", "k"]
    np.testing.assert_allclose(
        *(table.loc[x, columns].astype(float) for x in ("chain", "hand")), atol=1e-5
    )
    assert table.loc["iid", "log_score"] == pytest.approx(counted([LONG], 0, 1))


def test_ordinary_models_lose_the_given_states():
    counts = np.array([0, 2, 7])[LONG]
    result = oc.compare({"chain": oc.markov_chain(counts, 2), "poisson": poisson(counts)})
    expected = stats.poisson(counts[2:].mean()).logpmf(counts[2:]).sum()
    assert result.table.loc["poisson", "log_score"] == pytest.approx(expected)
    result = oc.compare({"second": oc.markov_chain(LONG, 2), "hand": by_hand(LONG)})
    assert result.table.loc["hand", "log_score"] == pytest.approx(counted([LONG], 1, 2))


@pytest.mark.parametrize(
    "other",
    [
        lambda: oc.markov_chain(SHORT[::-1], 2),
        lambda: oc.markov_chain([SHORT[:4], SHORT[4:]]),
        lambda: oc.categorical(SHORT[1:]),
        lambda: oc.categorical([x + 1 for x in SHORT]),
        lambda: bernoulli(1 - np.array(SHORT)),
    ],
)
def test_other_sequences_are_refused(other):
    with pytest.raises(oc.IncomparableError, match="different"):
        oc.compare({"a": oc.markov_chain(SHORT), "b": other()})


def test_a_base_over_labels_adds_pseudo_counts():
    prior = oc.DirichletProcess(4, {"c": 0.25, "a": 0.75})
    models = {order: oc.categorical("abba", states=order) for order in ("abc", "cba")}
    for fit in oc.compare(models, prior=prior).fits.values():
        p = np.array([5, 2, 1]) / 8
        np.testing.assert_allclose(fit.estimate["p"].sel(state=list("abc")), p)
        assert fit.log_score == pytest.approx(4 * p @ np.log(p))
    with pytest.raises(oc.IncomparableError, match="'c'.*states="):
        oc.fit(oc.categorical("abba"), prior=prior)


def test_a_ready_model_as_base_is_uniform_over_its_labels():
    model = oc.categorical([1, 1, 2, 5, 1])
    estimate = oc.fit(model, prior=oc.DirichletProcess(3, model)).estimate["p"]
    np.testing.assert_allclose(estimate, [0.5, 0.25, 0.25])


def test_a_base_keeps_the_previous_states():
    prior = oc.DirichletProcess(30, pm.Categorical.dist([0.1, 0.2, 0.7]))
    alone = oc.compare({"chain": oc.markov_chain(LONG)}, prior=prior, draws=10).table
    both = oc.compare(
        {"chain": oc.markov_chain(LONG), "hand": by_hand(LONG)}, prior=prior, draws=10
    ).table
    for column in ("utility", "se"):
        np.testing.assert_allclose(both[column], alone[column].iloc[0], atol=1e-5)


def test_the_mark_outlives_copies_but_not_changes():
    model = oc.markov_chain(LONG)
    exact = oc.complexity(oc.markov_chain(SHORT)).value
    short = oc.markov_chain(SHORT)
    for same in (
        short.copy(),
        cloudpickle.loads(cloudpickle.dumps(short)),
        oc.Candidate(short, k=9),
    ):
        assert oc.complexity(same).value == exact
    assert oc.fit(oc.Candidate(short, k=9)).k == 9
    with model:
        pm.Deterministic("stay", model["p"][0, 0])
    assert oc.fit(model).estimate["stay"] == pytest.approx(np.mean(LONG[1:][LONG[:-1] == 0] == 0))
    fixed = pm.do(short, {"p": np.full((2, 2), 0.5)})
    assert oc.fit(fixed).log_likelihood == pytest.approx(7 * np.log(0.5))
    with short:
        pm.Potential("sticky", pm.math.switch(short["p"][0, 0] > 0.5, 0, -np.inf))
    with pytest.raises(oc.UnsupportedModelError, match="altered"):
        oc.complexity(oc.Candidate(short, potentials={"sticky": "constraint"}))


def test_the_model_is_pymcs_own():
    with pm.Model() as outer:
        model = oc.markov_chain(LONG, 2)
    assert not outer.named_vars
    fit = oc.fit(model)
    logp = pm.logp(model["y"], LONG[2:], warn_rvs=False).sum()
    value = logp.eval({model["p"]: fit.estimate["p"].to_numpy()}, mode="FAST_COMPILE")
    assert value == pytest.approx(fit.log_likelihood)


def test_thousands_of_cells_need_no_iteration():
    sequence = np.random.default_rng(0).integers(120, size=50_000)
    fit = oc.fit(oc.markov_chain(sequence))
    assert (fit.k, len(fit.summary())) == (120 * 119, 120**2)
    assert fit.log_likelihood == pytest.approx(
        49_999
        * (
            oc.entropy(sequence[:-1])
            - oc.entropy(np.column_stack([sequence[:-1], sequence[1:]]), kind="data")
        )
    )


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (("ab", 2), {}, ValueError, "nothing to score"),
        (([],), {}, ValueError, "nothing to score"),
        (("ab", -1), {}, ValueError, "at least 0"),
        (("ab", 1.0), {}, TypeError, "whole number"),
        (("abcd" * 9, 30), {}, ValueError, "limit"),
        (("abc",), {"states": "ab"}, ValueError, "'c'"),
        (("abc",), {"states": "abca"}, ValueError, "once"),
        (([0.1, 0.25, 0.7],), {}, ValueError, "continuous"),
        (({1, 2},), {}, TypeError, "sequence"),
        ((pd.DataFrame({"a": [1], "b": [2]}),), {}, ValueError, "one column"),
        ((["abba", "abba", "baab"],), {}, ValueError, "states="),
    ],
)
def test_bad_sequences(arguments, options, error, message):
    with pytest.raises(error, match=message):
        oc.markov_chain(*arguments, **options)


def test_a_table_of_counts_is_not_taken_for_labels():
    counts = pd.Series(list("aaab")).value_counts()
    with pytest.raises(ValueError, match="value_counts"):
        oc.categorical(counts)
    fit = oc.fit(oc.categorical(counts.index.repeat(counts)))
    assert fit.estimate["p"].to_numpy() == pytest.approx([0.75, 0.25])


def test_orders_are_compared_by_evidence_on_the_same_steps():
    days = np.random.default_rng(0).integers(2, size=60)
    chains = {order: oc.markov_chain(days, order) for order in range(3)}
    result = oc.compare(chains, penalty="evidence", random_seed=1)
    for order in chains:
        windows = np.lib.stride_tricks.sliding_window_view(days[2 - order :], order + 1)
        counts = np.bincount(windows @ 2 ** np.arange(order + 1)[::-1]).reshape(-1, 2)
        exact = special.betaln(*(counts.T + 1)).sum()
        assert result.table["utility"][order] == pytest.approx(exact, abs=0.06)
    assert np.isfinite(result.with_penalty("loo").table["utility"]).all()
