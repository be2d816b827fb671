"""Operations with no gradient, beside the same models written out."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats
from scipy.integrate import odeint

import pymc_occam as oc

TIMES = np.arange(1.0, 25)


def closed_form(rates, m=np):
    absorption, elimination, volume = rates[0], rates[1], rates[2]
    waves = m.exp(-elimination * TIMES) - m.exp(-absorption * TIMES)
    return 100 / volume * absorption / (absorption - elimination) * waves


def solved(rates, tolerance=1e-8):
    def change(amount, _):
        return [-rates[0] * amount[0], rates[0] * amount[0] - rates[1] * amount[1]]

    amounts = odeint(change, [100.0, 0.0], np.r_[0, TIMES], rtol=tolerance, atol=tolerance)
    return amounts[1:, 1] / rates[2]


def black_box(function, calls=None):
    def counted(x):
        if calls is not None:
            calls.append(x)
        return function(x)

    return pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])(counted)


Y = closed_form([1.2, 0.15, 20.0]) + np.random.default_rng(1).normal(0, 0.15, 24)


def kinetics(curve):
    with pm.Model() as model:
        rates = pm.LogNormal("rates", np.log([1.0, 0.2, 15.0]), 0.3)
        pm.Normal("y", curve(rates), pm.HalfNormal("sigma"), observed=Y)
    return model


@pytest.fixture(scope="module")
def written_out():
    return oc.fit(kinetics(lambda rates: closed_form(rates, pt)))


@pytest.mark.parametrize(
    ("curve", "error"),
    [
        (solved, 1e-5),
        (lambda rates: solved(rates, 1e-6), 1e-3),
        (lambda rates: closed_form(rates).astype("float32").astype(float), 1e-4),
    ],
    ids=["solver", "coarse solver", "single precision"],
)
def test_a_solver_gives_the_fit_of_its_closed_form_in_few_calls(written_out, curve, error):
    calls = []
    fit = oc.fit(kinetics(black_box(curve, calls)))
    assert len(calls) < 1500
    assert (fit.status, fit.k) == ("ok", 4)
    assert fit.log_likelihood == pytest.approx(written_out.log_likelihood, abs=error)
    np.testing.assert_allclose(fit.summary(), written_out.summary(), rtol=0.02)


def test_bootstrap_draws_are_those_of_the_closed_form():
    found, expected = (
        oc.posterior_bootstrap(kinetics(curve), draws=20, random_seed=1).posterior["sigma"]
        for curve in (black_box(closed_form), lambda rates: closed_form(rates, pt))
    )
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_a_black_box_that_gives_the_log_likelihood_itself():
    y = np.random.default_rng(0).gamma(3, 2, 50)
    total = black_box(lambda x: stats.gamma.logpdf(y, x[0], scale=x[1]).sum(keepdims=True))
    with pm.Model() as model:
        pm.Potential("y", total(pm.HalfNormal("x", 3, shape=2)).sum())
    fit = oc.fit(oc.Candidate(model, potentials={"y": "likelihood"}))
    np.testing.assert_allclose(fit.estimate["x"], stats.gamma.fit(y, floc=0)[::2], rtol=1e-5)


def test_starts_that_agree_on_a_plateau_do_not_end_the_search():
    x, truth, rng = np.linspace(0, 10, 50), np.array([3, 6, 0.7, 1]), np.random.default_rng(8)

    def peak(p):
        return p[0] * np.exp(-(((x - p[1]) / p[2]) ** 2)) + p[3]

    y = peak(truth) + rng.normal(0, 0.2, 50)
    with pm.Model() as model:
        p = pm.LogNormal("p", np.log(truth) + rng.normal(0, 1.76, 4), 1.76)
        pm.Normal("y", black_box(peak)(p), pm.HalfNormal("sigma", 0.6), observed=y)
    expected = optimize.least_squares(lambda p: peak(p) - y, truth).x
    np.testing.assert_allclose(oc.fit(model).estimate["p"], expected, rtol=1e-4)


def test_a_corner_inside_a_black_box_gives_no_standard_error():
    y = np.random.default_rng(0).laplace(1, 1, 31)
    terms = black_box(lambda x: stats.laplace.logpdf(y, *x))
    with pm.Model() as model:
        pm.Potential("y", terms(pt.stack([pm.Normal("centre"), pm.HalfNormal("scale")])))
    fit = oc.fit(oc.Candidate(model, potentials={"y": "likelihood"}))
    assert float(fit.estimate["centre"]) == pytest.approx(np.median(y), abs=1e-4)
    assert np.isnan(fit.summary().loc["centre", "se"])


def test_a_black_box_that_draws_random_numbers_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(oc.FitError, match="fix its seed"):
        oc.fit(kinetics(black_box(lambda rates: closed_form(rates) + rng.normal(0, 0.02, 24))))


def test_random_effects_pass_through_a_black_box():
    rng, calls = np.random.default_rng(0), []
    y = np.exp(-np.outer(rng.lognormal(-2, 0.3, 8), TIMES)).ravel() + rng.normal(0, 0.05, 192)

    def fitted(curve):
        with pm.Model() as model:
            logs = pm.Normal("logs", pm.Normal("mu", -2), pm.HalfNormal("tau"), shape=8)
            pm.Normal("y", curve(pt.exp(logs)), pm.HalfNormal("sigma", 0.1), observed=y)
        return oc.fit(model)

    found = fitted(black_box(lambda rates: np.exp(-np.outer(rates, TIMES)).ravel(), calls))
    expected = fitted(lambda rates: pt.exp(-rates[:, None] * TIMES).ravel())
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-3)
    assert len(calls) < 4000
