"""The decision as the concentration varies."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import optimize, stats

import pymc_occam as oc
from models import Y5, binomial, built, normal

COIN = stats.bernoulli(0.5)


def coins(**rates):
    return {name: binomial(16, 20, p) for name, p in rates.items()}


@pytest.mark.parametrize(("penalty", "nats"), [("aic", 1), ("bic", np.log(20) / 2)])
def test_the_switch_lies_between_the_points_of_the_grid(penalty, nats):
    result = oc.sensitivity(coins(fair=0.5, biased=None), COIN, [1000, 0, 1], penalty=penalty)

    def lead(c):
        return 20 * (np.log(2) - stats.bernoulli((16 + c / 2) / (20 + c)).entropy()) - nats

    [(at, before, after)] = result.switches.itertuples(index=False)
    assert (at, before, after) == (pytest.approx(optimize.brentq(lead, 0, 1000)), "biased", "fair")
    assert result.best.to_dict() == {0: "biased", 1: "biased", 1000: "fair"}
    gaps = result.utility["biased"] - result.utility["fair"]
    np.testing.assert_allclose(gaps, [lead(c) for c in (0, 1, 1000)], atol=1e-8)
    assert "from biased to fair" in repr(result)


def test_a_winner_between_two_others_is_found():
    switches = oc.sensitivity(coins(high=0.8, middle=0.65, low=0.5), COIN, [0, 1e4]).switches
    assert list(switches["after"]) == ["middle", "low"]
    for at, (a, b) in zip(switches["concentration"], [(0.8, 0.65), (0.65, 0.5)], strict=True):
        even = np.log((1 - b) / (1 - a)) / np.log(a * (1 - b) / (b * (1 - a)))
        assert (16 + at / 2) / (20 + at) == pytest.approx(even)


def test_each_row_is_what_compare_gives():
    models = {
        "normal": normal(),
        "narrow": built(lambda: pm.Normal("y", pm.Normal("mu"), 2, observed=Y5)),
    }
    result = oc.sensitivity(models, base=pm.Normal.dist(0, 2), concentrations=[0, 5], random_seed=3)
    assert list(result.p_best.columns) == ["normal", "narrow"]
    for c in (0, 5):
        table = oc.compare(
            models, prior=oc.DirichletProcess(c, stats.norm(0, 2)), random_seed=3
        ).table
        pd.testing.assert_frame_equal(result.table.loc[c].loc[table.index], table, atol=1e-6)


def test_any_weight_on_a_cauchy_base_unseats_a_normal():
    y = np.linspace(-1, 1, 9)
    models = {
        "normal": normal(y),
        "cauchy": built(lambda: pm.Cauchy("y", pm.Normal("mu"), 1, observed=y)),
    }
    result = oc.sensitivity(models, stats.cauchy(), [0, 1], draws=10)
    assert result.switches.to_numpy().tolist() == [[0, "normal", "cauchy"]]
    assert result.notes[0].startswith("At c = 1: normal")


def test_the_default_grid_follows_n():
    chains = {"iid": oc.categorical("aaaaabbbbb" * 4), "markov": oc.markov_chain("aaaaabbbbb" * 4)}
    result = oc.sensitivity(chains, oc.DirichletProcess(3, {"a": 0.5, "b": 0.5}), penalty="nml")
    assert list(result.best.index[[0, 1, -1]]) == pytest.approx([0, 0.39, 3900])
    assert list(result.switches["after"]) == ["iid"]


@pytest.mark.parametrize("grid", [[], [-1], [np.inf], ["a"]])
def test_bad_grids(grid):
    with pytest.raises((TypeError, ValueError), match="concentrations"):
        oc.sensitivity(coins(a=0.5), COIN, grid)


def test_a_model_may_be_named_zero():
    def student(mu):
        return built(lambda: pm.StudentT("y", nu=2, mu=mu, sigma=3, observed=Y5))

    models = {2: normal(), 0: student(3), 1: student(0)}
    result = oc.sensitivity(models, stats.cauchy(), [0, 100], penalty={2: -9, 0: 0, 1: 0})
    assert result.switches.iloc[:, 1:].to_numpy().tolist() == [[2, 0], [0, 1]]
