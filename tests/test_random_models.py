"""Properties of models built at random from families, links, censoring, weights and spellings.

Set RANDOM_MODELS to a range such as ``0:2000`` for a longer run.
"""

import os
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_occam as oc

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SEEDS = range(*map(int, os.environ.get("RANDOM_MODELS", "0:16").split(":")))

# By kind of outcome: each family, from its mean and a positive spread.
FAMILIES = {
    "real": {
        "normal": lambda m, s: pm.Normal.dist(m, s),
        "logistic": lambda m, s: pm.Logistic.dist(m, s),
        "laplace": lambda m, s: pm.Laplace.dist(m, s),
        "gumbel": lambda m, s: pm.Gumbel.dist(m, s),
        "student": lambda m, s: pm.StudentT.dist(5, mu=m, sigma=s),
    },
    "positive": {
        "lognormal": lambda m, s: pm.LogNormal.dist(pt.log(m), s),
        "gamma": lambda m, s: pm.Gamma.dist(s**-2, s**-2 / m),
        "weibull": lambda m, s: pm.Weibull.dist(1 / s, m),
        "exponential": lambda m, s: pm.Exponential.dist(1 / m),
    },
    "count": {
        "poisson": lambda m, s: pm.Poisson.dist(m),
        "negative binomial": lambda m, s: pm.NegativeBinomial.dist(m, 1 / s),
        "geometric": lambda m, s: pm.Geometric.dist(1 / (1 + m)),
    },
    "binary": {"bernoulli": lambda m, s: pm.Bernoulli.dist(m)},
}
LINKS = {
    "real": {"identity": lambda x: x},
    "positive": {"log": pt.exp},
    "count": {"log": pt.exp, "softplus": pt.softplus, "identity": lambda x: x},
    "binary": {
        "logit": pm.math.invlogit,
        "probit": pm.math.invprobit,
        "cloglog": lambda x: -pt.expm1(-pt.exp(x)),
    },
}
PREDICTORS = {
    "matrix": lambda X: X @ pm.Normal("b", [1, *[0] * (X.shape[1] - 1)]),
    "scalars": lambda X: sum(pm.Cauchy(f"b{i}", float(i == 0), 3) * x for i, x in enumerate(X.T)),
    "data": lambda X: pm.Deterministic(
        "eta", (pm.Data("X", X) * (pm.Flat("b", shape=X.shape[1]) + np.eye(X.shape[1])[0])).sum(1)
    ),
}
SPREADS = {
    "scale": lambda: pm.HalfNormal("s"),
    "logarithm": lambda: pt.exp(pm.Normal("log_s")),
    "precision": lambda: pm.Gamma("tau", 2, 1) ** -0.5,
}


@dataclass(frozen=True)
class Data:
    kind: str
    X: np.ndarray
    y: np.ndarray
    limits: tuple[float | None, float | None]
    weights: np.ndarray | None

    def repeated(self):
        rows = np.repeat(np.arange(len(self.y)), 1 if self.weights is None else self.weights)
        return replace(self, X=self.X[rows], y=self.y[rows], weights=None)

    def in_other_units(self, rng):
        factor = 10 ** rng.uniform(-4, 4) if self.kind in ("real", "positive") else 1
        units = np.append(1, 10 ** rng.uniform(-3, 3, self.X.shape[1] - 1))
        limits = tuple(limit and factor * limit for limit in self.limits)
        return replace(self, X=self.X * units, y=self.y * factor, limits=limits)


def pick(rng, options):
    return list(options)[rng.integers(len(options))]


def random_data(rng):
    kind, n = pick(rng, FAMILIES), rng.integers(25, 120)
    X = np.column_stack([np.ones(n), rng.uniform(-1, 1, (n, rng.integers(3)))])
    eta = X @ rng.normal(0.5, 0.5, X.shape[1])
    y = {
        "real": eta + rng.standard_t(6, n),
        "positive": np.exp(eta) * rng.gamma(3, 1 / 3, n),
        "count": 1 + rng.poisson(np.exp(eta) * rng.gamma(3, 1 / 3, n)),
        "binary": (eta > rng.logistic(size=n)).astype(int),
    }[kind]
    low, high = np.quantile(y, [0.2, 0.8], method="nearest")
    limits = pick(rng, [(None, None), (None, None), (low, None), (None, high), (low, high)])
    limits = (None, None) if kind == "binary" or low == high else limits
    weights = rng.integers(0, 5, n) if rng.random() < 0.3 else None
    return Data(kind, X, np.clip(y, *limits), limits, weights)


def random_spelling(rng, data, family, link):
    def distribution(mean, spread):
        dist = FAMILIES[data.kind][family](mean, spread)
        return dist if data.limits == (None, None) else pm.Censored.dist(dist, *data.limits)

    bounded = data.kind == "count" and link == "identity" and data.weights is not None
    with pm.Model() as model:
        mean = LINKS[data.kind][link](PREDICTORS[pick(rng, PREDICTORS)](data.X))
        arguments = mean, SPREADS[pick(rng, SPREADS)]()
        if (spelling := rng.random()) < 0.25:
            logp = lambda value, *x: pm.logp(distribution(*x), value)  # noqa: E731
            pm.CustomDist("y", *arguments, logp=logp, observed=data.y, dtype=str(data.y.dtype))
        # A row of weight 0 in a Potential is refused if it could bound the parameters.
        elif spelling < 0.35 and data.limits == (None, None) and not bounded:
            pm.Potential("y", pm.logp(distribution(*arguments), data.y))
            return oc.Candidate(model, weights=data.weights, potentials={"y": "likelihood"})
        else:
            model.register_rv(distribution(*arguments), "y", observed=data.y)
    return oc.Candidate(model, weights=data.weights)


def random_model(rng, data):
    return pick(rng, FAMILIES[data.kind]), pick(rng, LINKS[data.kind])


@pytest.mark.parametrize("seed", sorted({*SEEDS, 59, 60}))
def test_equal_models_tie(seed):
    rng = np.random.default_rng([0, seed])
    data = random_data(rng)
    model = random_model(rng, data)
    first, second = (oc.fit(random_spelling(rng, x, *model)) for x in (data, data.repeated()))
    assert (first.k, first.n) == (second.k, second.n)
    assert first.log_likelihood == pytest.approx(second.log_likelihood, abs=1e-3)


@pytest.mark.parametrize("seed", sorted({*SEEDS, 1030, 1101, 2111, 3051}))
def test_units_change_no_ranking(seed):
    rng = np.random.default_rng([1, seed])
    data = random_data(rng)
    models = [random_model(rng, data) for _ in range(2)]
    gaps = []
    for held in (data, data.in_other_units(rng)):
        held = held.repeated() if rng.random() < 0.5 else held
        candidates = {i: random_spelling(rng, held, *x) for i, x in enumerate(models)}
        utility = oc.compare(candidates, draws=1).table["utility"]
        gaps.append(utility[0] - utility[1])
    assert gaps[0] == pytest.approx(gaps[1], abs=2e-3)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_failure_is_a_refusal(seed):
    """On spoilt data a call may answer or refuse, but it never crashes, warns or gives NaN."""
    rng = np.random.default_rng([2, seed])
    data = random_data(rng)
    y, X, rows = data.y.copy(), data.X.copy(), slice(None)
    match rng.integers(6):
        case 0:
            y[:] = y[0]
        case 1:
            y[rng.integers(len(y))] = pick(rng, [0, -1, 10**12])
        case 2:
            X[rng.integers(len(y)), -1] = pick(rng, [np.inf, 1e200])
        case 3:
            X = np.column_stack([X, X[:, -1]])
        case 4:
            rows = slice(rng.integers(1, 4))
        case 5:
            X[:, -1] += 1e9
    data = replace(data, X=X[rows], y=y[rows], weights=None)
    candidates = {i: random_spelling(rng, data, *random_model(rng, data)) for i in range(2)}
    penalty = pick(rng, ["aic", "aicc", "bic", "tic"])
    try:
        result = oc.compare(candidates, penalty=penalty, draws=10)
    except oc.OccamError:
        return
    table = result.table
    assert table["utility"].isna().equals(table["status"] == "failed")
    assert str(result)
    assert all(str(fit) for fit in result.fits.values())
