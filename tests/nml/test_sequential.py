"""Sequential NML, against its definition worked out with SciPy and statsmodels."""

import itertools

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc import HalfNormal, Normal, Uniform
from scipy import integrate, optimize, stats
from scipy.special import digamma, logsumexp, xlogy

import pymc_occam as oc
from models import Y5, bernoulli, binomial, built, lognormal, normal, poisson, regression
from pymc_occam.nml.sequential import methods
from pymc_occam.pymc_model.structure.reader import GraphStructure

RNG = np.random.default_rng


def table(*models, **options):
    result = oc.compare(dict(enumerate(models)), penalty="snml", draws=10, **options)
    return result.table.sort_index()


def utility(model):
    return table(model).utility[0]


def over_orders(function, count):
    return np.mean([function(list(order)) for order in itertools.permutations(range(count))])


@pytest.fixture(params=["closed form", "by row", "general"])
def method(request, monkeypatch):
    """Each way to the same answer."""
    if request.param != "closed form":
        monkeypatch.setattr(GraphStructure, "normal_regression", lambda _: None)
        monkeypatch.setattr(methods, "is_free", lambda *_: False)
    if request.param == "general":
        monkeypatch.setattr(GraphStructure, "row_model", lambda _: None)
    return request.param


@pytest.mark.parametrize("n", [2, 50, 5000])
def test_the_normal_example_of_the_paper(n):
    y = RNG(n).normal(0.3, 1, n)
    free, null = (
        built(lambda m=m: Normal("y", m(), 1, observed=y)) for m in (lambda: Normal("m"), float)
    )
    found = table(free, null)
    gap = n * y.mean() ** 2 / 2 - np.log(n) / 2 - np.mean(y**2) / 2
    assert found.utility[0] - found.utility[1] == pytest.approx(gap, abs=1e-8)
    assert found.log_score[1] == pytest.approx(stats.norm.logpdf(y).sum())


def student_predictions(x, y, given):
    """Sequentially normalised least squares: a Student density with t - 1 degrees of freedom."""
    total = 0.0
    for t in range(given, len(y)):
        beta = np.linalg.lstsq(x[:t], y[:t])[0]
        spread = 1 + x[t] @ np.linalg.solve(x[:t].T @ x[:t], x[t])
        scale = np.sqrt(np.sum((y[:t] - x[:t] @ beta) ** 2) * spread / t)
        total += stats.t.logpdf(y[t], t, x[t] @ beta, scale)
    return total


def test_an_autoregression_is_taken_in_its_own_order(method):
    y = RNG(1).normal(size=22).cumsum()
    x = np.column_stack([np.ones(20), y[1:-1], y[:-2]])
    with pm.Model() as second:
        start = Normal.dist(shape=2)
        pm.AR(
            "y", Normal("r", shape=3), HalfNormal("s"), constant=True, init_dist=start, observed=y
        )
    with pm.Model() as first:
        Normal("y", Normal("a") + Normal("b") * y[1:-1], HalfNormal("s"), observed=y[2:])
    assert utility(second) == pytest.approx(student_predictions(x, y[2:], 4), abs=2e-3)
    found = table(first, regression("normal", x, y[2:]))
    expected = [student_predictions(x[:, :size], y[2:], 4) for size in (2, 3)]
    assert found.utility.tolist() == pytest.approx(expected, abs=2e-3)
    assert found.penalty_mcse.tolist() == [0, 0]


def test_a_regression_is_averaged_over_orders():
    rng = RNG(2)
    x = np.column_stack([np.ones(12), rng.normal(size=12)])
    y = x @ [1, 2] + rng.normal(size=12)
    orders = [rng.permutation(12) for _ in range(150)]
    values = [student_predictions(x[i], y[i], 3) for i in orders]
    found = table(regression("normal", x, y), mcse=0.01)
    assert 0 < found.penalty_mcse[0] <= 0.01
    assert found.utility[0] == pytest.approx(np.mean(values), abs=3 * stats.sem(values))
    exact = over_orders(lambda i: student_predictions(x[i], y[i], 3), 5)
    assert utility(regression("normal", x[:5], y[:5])) == pytest.approx(exact)


def test_ties_and_rare_levels_are_given_until_the_normaliser_is_finite():
    x = np.column_stack([np.ones(6), [0, 0, 0, 0, 1, 1]])
    y = np.array([1.0, 1, 2, 4, 3, 7])

    def one(i):
        whole = np.column_stack([x, y])[i]
        given = next(t for t in range(1, 7) if np.linalg.matrix_rank(whole[:t]) == 3)
        return student_predictions(x[i], y[i], given)

    assert utility(regression("normal", x, y)) == pytest.approx(over_orders(one, 6))


def test_a_transformed_outcome_is_scored_on_the_original_scale():
    of_logs = oc.Candidate(normal(np.log(Y5)), log_jacobian=-np.log(Y5))
    assert np.ptp(table(lognormal(), of_logs).utility) < 1e-9


def coin_steps(y, contexts):
    total, counts = 0.0, np.zeros((2, 2))
    for context, value in zip(contexts, y, strict=True):
        options = counts[context] + np.eye(2)
        tops = xlogy(options, options / options[0].sum()).sum(axis=1)
        total += tops[value] - logsumexp(tops)
        counts[context, value] += 1
    return total


def test_a_coin_however_it_is_written(method):
    y = np.array([1, 1, 0, 0, 0])
    expected = over_orders(lambda i: coin_steps(y[i], [0] * 5), 5)
    assert utility(bernoulli(y)) == pytest.approx(expected, abs=1e-3)
    assert utility(binomial(2, 5)) == pytest.approx(expected + np.log(10), abs=1e-3)
    weighted = oc.Candidate(bernoulli([1, 0]), weights=[2, 3])
    assert utility(weighted) == pytest.approx(expected, abs=1e-3)


def test_chains():
    y = (RNG(3).random(60) < 0.3).astype(int)
    found = table(oc.markov_chain(y), oc.categorical(y))
    expected = [coin_steps(y[1:], y[:-1]), coin_steps(y[1:], [0] * 59)]
    assert found.utility.tolist() == pytest.approx(expected)
    lagged = built(lambda: pm.Bernoulli("y", Uniform("p", shape=2)[y[:-1]], observed=y[1:]))
    assert utility(lagged) == pytest.approx(expected[0])


@pytest.mark.parametrize("y", [[0, 3, 1, 7], [250, 300, 280]])
def test_a_poisson_by_brute_force(y, method):
    y, values = np.array(y), np.arange(3000)

    def one(i):
        total = 0.0
        for t in range(1, len(y)):
            rates = (y[i][:t].sum() + values) / (t + 1)
            tops = stats.poisson.logpmf(y[i][:t, None], rates).sum(0) + stats.poisson.logpmf(
                values, rates
            )
            total += tops[y[i][t]] - logsumexp(tops)
        return total

    assert utility(poisson(y)) == pytest.approx(over_orders(one, len(y)), abs=1e-3)


def test_a_poisson_series_with_a_covariate_by_brute_force():
    counts = np.array([4, 9, 2, 6, 3, 8, 5, 3, 7, 4, 6])
    x, y, values = np.column_stack([np.ones(10), counts[:-1]]), counts[1:], np.arange(150)
    total = 0.0
    for t in range(2, 10):
        data = np.column_stack([np.tile(y[:t], (150, 1)), values])
        beta = np.linalg.lstsq(x[: t + 1], np.log(data.T + 0.5))[0].T
        for _ in range(40):
            rates = np.exp(beta @ x[: t + 1].T)
            bend = (x[: t + 1].T * rates[:, None]) @ x[: t + 1]
            beta += np.linalg.solve(bend, ((data - rates) @ x[: t + 1])[..., None])[..., 0]
        tops = stats.poisson.logpmf(data, rates).sum(axis=1)
        total += tops[y[t]] - logsumexp(tops)
    assert utility(regression("poisson", x, y)) == pytest.approx(total, abs=2e-3)


def test_an_exponential_and_a_gamma():
    def exponential(y):
        sums, t = np.cumsum(y), np.arange(1, len(y))
        return np.sum(np.log(t) + t * np.log(sums[:-1]) - (t + 1) * np.log(sums[1:]))

    model = built(lambda: pm.Exponential("y", HalfNormal("rate"), observed=Y5))
    assert utility(model) == pytest.approx(over_orders(lambda i: exponential(Y5[i]), 5), abs=1e-3)

    def top(y):
        gap = np.log(np.mean(y)) - np.mean(np.log(y))
        shape = optimize.brentq(lambda a: np.log(a) - digamma(a) - gap, 1e-6, 1e9)
        return stats.gamma.logpdf(y, shape, scale=np.mean(y) / shape).sum()

    def last_step(y):
        logs = np.log(y[:2]).mean() + np.sinh(np.linspace(-6, 6, 241))
        heights = [top([*y[:2], np.exp(x)]) + x for x in logs]
        slopes = np.cosh(np.linspace(-6, 6, 241))
        return top(y) - np.log(integrate.trapezoid(np.exp(heights) * slopes, dx=0.05))

    y = Y5[[0, 2, 4]]
    model = built(lambda: pm.Gamma("y", HalfNormal("a"), HalfNormal("b"), observed=y))
    expected = np.mean([last_step(np.roll(y, i)) for i in range(3)])
    assert utility(model) == pytest.approx(expected, abs=5e-3)


def test_atoms_and_bounds():
    # Censoring beyond the range of the mean loses nothing of the normaliser.
    base = lambda: Normal.dist(Uniform("m", 1, 3), 1)  # noqa: E731
    found = table(built(lambda: pm.Censored("y", base(), 0, 4, observed=[2.5])))
    assert found.penalty[0] == pytest.approx(np.log1p(2 / np.sqrt(2 * np.pi)), abs=1e-3)
    # With the top as its parameter, step t of a uniform has the normaliser t / (t - 1).
    found = table(built(lambda: Uniform("y", 0, HalfNormal("top", initval=20), observed=Y5[:3])))
    assert found.penalty[0] == pytest.approx(np.log(3) - np.log(Y5[:3]).mean(), abs=5e-3)


def test_a_learning_model():
    rng = RNG(4)
    reward, choices = (rng.random((15, 2)) < [0.8, 0.2]) * 1.0, (rng.random(15) < 0.3) * 1
    rates, betas = np.linspace(0, 1, 201), np.linspace(0, 10, 401)[:, None]
    value, scores, expected = np.full((2, 201), 0.5), 0.0, 0.0
    for choice, paid in zip(choices, reward, strict=True):
        options = [scores - np.logaddexp(0, betas * (value[1 - i] - value[i])) for i in (0, 1)]
        expected += options[choice].max() - logsumexp([x.max() for x in options])
        value[choice] += rates * (paid[choice] - value[choice])
        scores = options[choice]

    def learn(choice, paid, q, rate):
        return q[choice].inc(rate * (paid[choice] - q[choice]))

    with pm.Model() as learner:
        start, series = pt.full(2, 0.5, dtype="float64"), map(pt.as_tensor, (choices, reward))
        q = pytensor.scan(learn, [*series], [start], [Uniform("rate")], return_updates=False)
        q = pt.concatenate([start[None], q[:-1]])
        pm.Bernoulli("y", logit_p=Uniform("beta", 0, 10) * (q[:, 1] - q[:, 0]), observed=choices)
    assert utility(learner) == pytest.approx(expected, abs=2e-3)


def test_sampled_steps_agree_with_the_closed_form(monkeypatch):
    rng = RNG(5)
    x = np.column_stack([np.ones(80), rng.normal(size=80), np.arange(80) < 6])
    with pm.Model() as model:
        Normal("y", x @ Normal("b", shape=3), 0.25, observed=rng.normal(0, 0.25, 80))
    exact = table(model, mcse=0.01)
    monkeypatch.setattr(GraphStructure, "normal_regression", lambda _: None)
    found = table(model, mcse=0.15)
    assert found.penalty[0] == pytest.approx(exact.penalty[0], abs=3.5 * found.penalty_mcse[0])


def test_a_stand_in_cuts_the_error_and_keeps_the_mean(monkeypatch):
    x = np.column_stack([np.ones(20), RNG(0).normal(size=20)])
    model = regression("normal", x, RNG(1).normal(size=20))
    exact = table(model, mcse=0.01).iloc[0]
    monkeypatch.setattr(GraphStructure, "normal_regression", lambda _: None)
    found = table(model, mcse=0.3).iloc[0]
    assert abs(found.penalty - exact.penalty) < 3 * found.penalty_mcse + 0.02 < 0.3


def test_a_weibull_series_whose_first_steps_are_fitted_almost_exactly():
    # The fit to the first three has a density that underflows at the fourth.
    y = np.exp([0.0, 1.0, 1.5, 1.7505, 3.5, 2.0])

    def top(logs):
        def loss(p):
            z = (logs[1:] - p[0] - p[1] * logs[:-1]) * np.exp(p[2])
            return -np.sum(p[2] + z - np.exp(z) - logs[1:])

        line = np.polyfit(logs[:-1], logs[1:], 1)
        spread = np.std(logs[1:] - np.polyval(line, logs[:-1]))
        return -optimize.minimize(loss, [*line[::-1], -np.log(spread)], method="Nelder-Mead").fun

    with pm.Model() as model:
        scale = pm.math.exp(Normal("a") + Normal("b") * np.log(y[:-1]))
        pm.Weibull("y", HalfNormal("k"), scale, observed=y[1:])
    found = table(model).iloc[0]
    assert found.log_score == pytest.approx(top(np.log(y)), abs=1e-3)
    assert np.isfinite(found.penalty)


def test_criteria_adds_the_column_where_nml_is_infinite_and_it_is_cheap():
    found = oc.criteria({"normal": normal(), "log": lognormal()})
    assert found["snml"].tolist() == pytest.approx(table(normal(), lognormal()).utility.tolist())
    assert 'penalty="snml"' in found.reasons["nml"]["normal"]
    assert "snml" in oc.criteria({"m": poisson(RNG(0).poisson(3, 40))})
    assert "snml" not in oc.criteria({"m": poisson(RNG(0).poisson(3, 4000))})
    assert "snml" not in oc.criteria({"m": bernoulli([0, 1, 1])})


def test_refusals():
    with pytest.raises(oc.UnsupportedModelError, match="none to score"):
        table(normal(Y5[:2]))
    pairs = built(lambda: pm.MvNormal("y", Normal("m", shape=2), np.eye(2), observed=np.eye(3, 2)))
    with pytest.raises(oc.UnsupportedModelError, match="is a vector"):
        table(pairs)
    with pytest.raises(oc.FitError, match="would take about"):
        table(normal(RNG(0).normal(size=30)), mcse=1e-6)


def test_a_peak_is_found_for_every_prefix():
    t, y = np.arange(10), np.array([0, 0, 1, 1, 1, 0, 1, 0, 0, 0])

    def logit(height, centre, xp):
        return -1 + height * xp.exp(-(((t - centre) / 1.5) ** 2))

    grid = np.meshgrid(np.linspace(-3, 3, 31), np.linspace(0, 9, 91))
    signed = (2 * y - 1) * logit(*(x.reshape(-1, 1) for x in grid), np)
    own, other, expected = -np.logaddexp(0, -signed), -np.logaddexp(0, signed), 0.0
    for count in range(10):
        steps = []
        for first in map(list, itertools.combinations(t, count)):
            before = own[:, first].sum(axis=1, keepdims=True)
            seen, unseen = ((before + np.delete(x, first, 1)).max(axis=0) for x in (own, other))
            steps.append(seen - np.logaddexp(seen, unseen))
        expected += np.mean(steps)

    def peak():
        pm.Bernoulli("y", logit_p=logit(Uniform("h", -3, 3), Uniform("c", 0, 9), pt), observed=y)

    assert table(built(peak), mcse=0.02).utility[0] == pytest.approx(expected, abs=0.06)
