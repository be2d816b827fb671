"""Recovery of three nested regressions from 1,000 data sets each, beside a statsmodels loop.

Run with ``python benchmarks/recovery.py``. Our time includes building and fitting the models. The
loop is warm-started, timed on a tenth of the data sets and scaled up.
"""

import numpy as np
import pymc as pm
import statsmodels.api as sm
from harness import report, timed
from scipy.special import expit

import pymc_occam as oc

ROWS, DRAWS, PEER_DRAWS, SIZES = 200, 1000, 100, (1, 2, 3)
DESIGN = np.column_stack([np.ones(ROWS), np.random.default_rng(0).normal(size=(ROWS, 2))])
SIMULATE = {
    "logistic": lambda eta, rng: rng.binomial(1, expit(eta)),
    "Poisson": lambda eta, rng: rng.poisson(np.exp(eta)),
    "linear": lambda eta, rng: rng.normal(eta),
}


def by_occam(family, y):
    models = {}
    for size in SIZES:
        with pm.Model() as models[size]:
            eta = DESIGN[:, :size] @ pm.Normal("beta", shape=size)
            if family == "logistic":
                pm.Bernoulli("y", logit_p=eta, observed=y)
            elif family == "Poisson":
                pm.Poisson("y", pm.math.exp(eta), observed=y)
            else:
                pm.Normal("y", eta, pm.HalfNormal("sigma"), observed=y)
    assert not oc.recovery(models, draws=DRAWS, random_seed=1).failed.any()


def by_statsmodels(family, y):
    def fit(y, size, start=None):
        if family == "linear":
            return sm.OLS(y, DESIGN[:, :size]).fit()
        peer = sm.Logit if family == "logistic" else sm.Poisson
        return peer(y, DESIGN[:, :size]).fit(start, disp=False)

    rng, estimates = np.random.default_rng(1), {size: fit(y, size).params for size in SIZES}
    for true in SIZES:
        for _ in range(PEER_DRAWS):
            new = SIMULATE[family](DESIGN[:, :true] @ estimates[true], rng)
            min(SIZES, key=lambda size: fit(new, size, estimates[size]).aic)


def run(family):
    y = SIMULATE[family](DESIGN @ [0.2, 0.4, 0.2], np.random.default_rng(2))
    ours = timed(lambda: by_occam(family, y), 2)
    theirs = timed(lambda: by_statsmodels(family, y), 2) * DRAWS / PEER_DRAWS
    report(f"{family} regressions", ours, "statsmodels loop", theirs, 5)


if __name__ == "__main__":
    for family in SIMULATE:
        run(family)
