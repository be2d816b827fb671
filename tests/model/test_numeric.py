"""The batched NumPy evaluator against PyTensor's own, and the facts about PyMC it relies on."""

import logging
from contextlib import suppress

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile import Mode
from scipy import stats

import pymc_occam as oc
from models import built, regression, with_intercept
from pymc_occam.graph.numeric.program import Program
from pymc_occam.graph.recurrence import Recurrence, solve_recurrence
from pymc_occam.pymc_model.read import read_likelihood

COUNTS = np.random.default_rng(0).poisson(3, 600)

EXPRESSIONS = {
    "reductions": lambda x, i: x.prod(axis=0) + x.max(axis=0) + x.mean() + pt.logsumexp(x, axis=1),
    "slices": lambda x, i: x[1:, ::-1][0] * x[:, 2] + x.T.reshape((9,))[2:5],
    "fixed indices": lambda x, i: x[[0, 0, 2], 1:].sum(axis=1) + x[np.eye(3, dtype=bool)],
    "changing indices": lambda x, i: pt.take_along_axis(x, i[:, None], 1)[:, 0] + x[i].sum(0),
    "inner changing index": lambda x, i: x[:, i] + x[i[0]],
    "writes": lambda x, i: x[i].inc(x[0] ** 2)[1:, 0].set(x[0, 0])[[0, 2], [1, 1]].set(x[2, :2]),
    "joins": lambda x, i: (
        pt.concatenate([x, np.ones((1, 3))]).cumsum(0) * pt.stack([x[0, 0], 2, i[1]])
    ),
    "recurrences": lambda x, i: Recurrence()(x, x[:, :2]) + Recurrence()(x[0], x[:, :2]),
    "powers": lambda x, i: x**2 + x**-2 + x**0.5 + x**3 + 2**x + x ** i[None],
    "branches": lambda x, i: (
        pt.switch(x > 1, pt.softplus(-x), pt.log1mexp(-x)) + pt.clip(x, 0.8, 1.2)
    ),
    "products": lambda x, i: np.arange(6.0).reshape(2, 3) @ x[0] + (x @ x.T)[0, :2] + x[0] @ x[1],
    "factors": lambda x, i: pt.linalg.solve_triangular(
        pt.linalg.cholesky(x @ x.T + np.eye(3)), x, lower=True
    ),
    "solves": lambda x, i: pt.linalg.solve(x + 3 * np.eye(3), x[0]) + pt.linalg.det(x) + pt.diag(x),
    "solves that read part": lambda x, i: (
        pt.linalg.solve(x + 3 * np.eye(3), x[0], assume_a="sym", lower=True)
        + pt.linalg.solve(x + 4 * np.eye(3), x[0], assume_a="pos")
        + pt.linalg.solve(x + 5 * np.eye(3), x[0], assume_a="tridiagonal")
    ),
    "crossed limits": lambda x, i: pt.clip(x, 1.0, x) + pt.clip(x, x[0], x[1]),
    "changing lengths": lambda x, i: x[: i[0] + 1].mean(axis=0) + x[x > x.mean()].prod(),
    "stacked factors": lambda x, i: pt.linalg.cholesky(
        pt.stack([x @ x.T, x.T @ x]) + pt.diag(x[0])
    ),
    "median": lambda x, i: pt.median(x, axis=0),
    "no kernel": lambda x, i: pt.sort(x, axis=1) + pt.linalg.expm(x / 3),
    "few distinct values": lambda x, i: (
        pt.gammaln(COUNTS + x[0, 0]) * (COUNTS % 2) + x[1, 1] * np.arange(600)
    ),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_values_and_gradients_match_pytensor(name):
    x, i = pt.matrix(shape=(3, 3)), pt.vector(shape=(3,), dtype="int64")
    value = EXPRESSIONS[name](x, i)
    weights = value.type()
    outputs = [value, pt.grad(None, x, known_grads={pt.sin(value) / x[0, 0]: weights})]
    rng = np.random.default_rng(0)
    points, indices = rng.uniform(0.5, 1.5, (4, 3, 3)), rng.integers(3, size=(4, 3))
    shape = Program({x: points[0], i: indices[0]}, [value]).shapes[0]
    inputs = {x: points, i: indices, weights: rng.normal(size=(4, *shape))}
    with pytensor.config.change_flags(cxx=""):
        reference = pytensor.function(
            list(inputs), outputs, mode=Mode("vm", None), on_unused_input="ignore"
        )
        expected = [reference(*member) for member in zip(*inputs.values(), strict=True)]
    results = Program({v: a[0] for v, a in inputs.items()}, outputs, None, weights)(
        *inputs.values()
    )
    for result, wanted in zip(results, zip(*expected, strict=True), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-9, atol=1e-12)


def test_pymcs_functions_of_one_matrix_match_pytensor():
    x, points = pt.matrix(shape=(3, 3)), np.random.default_rng(0).uniform(0.1, 0.9, (3, 3, 3))
    outputs = {}
    for name in set(pm.math.__all__) - {"logbern", "log1mexp"}:
        with suppress(Exception):  # It takes other arguments.
            outputs[name] = getattr(pm.math, name)(x).astype("float64").sum()
    assert len(outputs) > 60
    with pytensor.config.change_flags(cxx=""), np.errstate(all="ignore"):
        reference = pytensor.function([x], list(outputs.values()), mode=Mode("vm", None))
        expected = np.transpose([reference(point) for point in points])
    results = Program({x: points[0]}, list(outputs.values())).run(points)
    for name, result, wanted in zip(outputs, results, expected, strict=True):
        np.testing.assert_allclose(np.broadcast_to(result, 3), wanted, rtol=1e-9, err_msg=name)


@pytest.mark.parametrize("family", ["negbin", "zip", "normal"])
def test_a_common_model_never_runs_member_by_member(family, caplog):
    likelihood = read_likelihood(regression(family, np.ones((600, 1)), COUNTS))
    with caplog.at_level(logging.DEBUG, logger="pymc_occam.graph"):
        data = likelihood.simulate(start := likelihood.space.start[None], np.random.default_rng(0))
        likelihood.terms.pullback(start, np.ones((1, 600)), data)
    assert not caplog.text


def test_an_invalid_member_spoils_only_itself():
    def declare():
        pm.MvNormal("y", np.zeros(2), pm.Normal("v") * np.eye(2), observed=np.ones((3, 2)))

    values = read_likelihood(built(declare)).log_likelihood(np.array([[2.0], [-1.0], [1.0]]))
    expected = [6 * stats.norm(0, np.sqrt(2)).logpdf(1), -np.inf, 6 * stats.norm.logpdf(1)]
    np.testing.assert_allclose(values, expected)


@pytest.mark.parametrize("shape", [0.01, 3.0, 999.0, 1001.0, 1e5])
@pytest.mark.parametrize(
    ("declare", "peer"),
    [
        (
            lambda a: pm.NegativeBinomial("y", 3.0, a, observed=COUNTS),
            lambda a: stats.nbinom(a, a / (a + 3)).logpmf,
        ),
        (
            lambda a: pm.BetaBinomial("y", a, 2 * a, 12, observed=COUNTS),
            lambda a: stats.betabinom(12, a, 2 * a).logpmf,
        ),
        (
            lambda a: pm.StudentT("y", a, 1, sigma=2, observed=COUNTS),
            lambda a: stats.t(a, 1, 2).logpdf,
        ),
    ],
)
def test_precise_families_match_scipy(declare, peer, shape):
    likelihood = read_likelihood(built(lambda: declare(pm.HalfNormal("a"))))
    np.testing.assert_allclose(
        likelihood.terms(np.array([[shape]]))[0], peer(shape)(COUNTS), atol=1e-8
    )


@pytest.mark.parametrize("shape", [2.0, 9999.0, 10_001.0, 1e14])
def test_precise_tails_match_scipy(shape):
    def censored(family, limits, y):
        model = built(lambda: pm.Censored("y", family(pm.HalfNormal("a")), *limits, observed=y))
        return read_likelihood(model).terms(np.array([[shape]]))[0]

    tails = censored(lambda nu: pm.StudentT.dist(nu, 1, sigma=2), (-3, 9), [-3.0, 9.0])
    np.testing.assert_allclose(tails, stats.t(shape).logcdf([-2, -4]), atol=1e-7)
    tails = censored(lambda a: pm.NegativeBinomial.dist(3.0, a), (2, 30), [2, 30])
    peer = stats.poisson(3) if shape > 1e12 else stats.nbinom(shape, shape / (shape + 3))
    np.testing.assert_allclose(tails, [peer.logcdf(2), peer.logsf(29)], atol=1e-7)


def test_weighted_counts_keep_their_digits_at_the_poisson_limit():
    y, weights = np.array([2, 3, 3, 4, 9, 2]), np.array([4, 7, 3, 6, 0, 2])
    with pm.Model() as model:
        pm.NegativeBinomial("y", pm.HalfNormal("mu"), 1 / pm.HalfNormal("s"), observed=y)
    exact = weights @ stats.poisson(np.average(y, weights=weights)).logpmf(y)
    assert oc.fit(oc.Candidate(model, weights=weights)).log_likelihood == pytest.approx(exact)


@pytest.mark.parametrize("family", ["negbin", "zip", "normal"])
def test_exact_hessians_match_differences(family):
    rng = np.random.default_rng(0)
    design = with_intercept(*rng.normal(size=(9, 600)))
    likelihood = read_likelihood(regression(family, design, COUNTS))
    theta, weights = rng.uniform(0.05, 0.2, (40, 11)), rng.exponential(size=(40, 600))
    slopes = [
        [likelihood.terms.pullback(theta + side * step, weights)[1] for step in 1e-6 * np.eye(11)]
        for side in (1, -1)
    ]
    expected = np.subtract(*slopes).transpose(1, 0, 2) / 2e-6
    np.testing.assert_allclose(
        likelihood.hessian(theta, weights, None), expected, rtol=1e-4, atol=1e-2
    )


def test_simulated_data_follow_each_members_parameters():
    likelihood = read_likelihood(regression("zip", np.ones((600, 1)), COUNTS))
    theta = np.array([[0.0, 0.5], [np.log(10), 0.9]])
    [data] = likelihood.simulate(theta, np.random.default_rng(0))
    np.testing.assert_allclose(data.mean(axis=1), [0.5, 9], rtol=0.15)


def test_a_simulated_series_keeps_its_first_values():
    y, first = np.linspace(5, 6, 4000), pm.Normal.dist(shape=2)
    model = built(
        lambda: pm.AR(
            "y", pm.Normal("rho", shape=3), 1.0, constant=True, init_dist=first, observed=y
        )
    )
    rho = np.array([[1.0, 0.5, -0.3], [0.0, -0.2, 0.6]])
    [series] = read_likelihood(model).simulate(rho, np.random.default_rng(0))
    np.testing.assert_allclose(series[:, :2], [y[:2]] * 2)
    for drawn, expected in zip(series, rho, strict=True):
        design = with_intercept(drawn[1:-1], drawn[:-2])
        np.testing.assert_allclose(np.linalg.lstsq(design, drawn[2:])[0], expected, atol=0.07)

    walk = built(
        lambda: pm.GaussianRandomWalk("y", pm.Normal("mu"), init_dist=pm.Normal.dist(), observed=y)
    )
    [[drawn]] = read_likelihood(walk).simulate(np.array([[2.0]]), np.random.default_rng(0))
    assert (drawn[0], np.diff(drawn).mean()) == pytest.approx((5, 2), abs=0.05)


def test_a_series_that_overflows_leaves_the_others_alone():
    decays = np.array([[0.5], [1e300], [-0.2]])
    solved = solve_recurrence(np.ones((3, 5)), decays)
    np.testing.assert_allclose(solved[::2], np.cumsum(decays[::2] ** np.arange(5), axis=1))
