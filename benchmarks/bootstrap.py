"""4,000 posterior-bootstrap fits, beside the fastest loop of warm-started fits.

Run with ``python benchmarks/bootstrap.py``. Each peer is timed on a tenth of the draws and scaled
up, after any compiling. The new process counts that compiling, and neither side's imports.
"""

import time

import numpy as np
import pymc as pm
import statsmodels.api as sm
from harness import in_new_process, report, timed
from scipy import optimize
from sklearn.linear_model import LogisticRegression

import pymc_occam as oc

ROWS, DRAWS, PEER_DRAWS = 3000, 4000, 400
TARGETS = {"logistic": 5, "negative binomial": 3, "curve": 3}


def make_data(job):
    rng = np.random.default_rng(0)
    if job == "curve":
        x = rng.uniform(0, 5, ROWS)
        return x, 3 * (1 - np.exp(-0.8 * x)) + rng.normal(0, 0.3, ROWS)
    x = np.column_stack([np.ones(ROWS), rng.normal(size=(ROWS, 4))])
    odds = np.exp(x @ [0.3, 0.6, -0.4, 0.2, 0.0])
    if job == "logistic":
        return x, rng.binomial(1, odds / (1 + odds))
    return x, rng.negative_binomial(2, 2 / (2 + odds))


def make_model(job, x, y):
    with pm.Model() as model:
        if job == "curve":
            mean = pm.Normal("a", 1) * (1 - pm.math.exp(-pm.HalfNormal("b") * x))
            pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
        elif job == "logistic":
            pm.Bernoulli("y", logit_p=x @ pm.Normal("beta", shape=5), observed=y)
        else:
            mean = pm.math.exp(x @ pm.Normal("beta", shape=5))
            pm.NegativeBinomial("y", mean, pm.HalfNormal("alpha"), observed=y)
    return model


def pymc_refit(job, x, y):
    """A compiled value and gradient of the weighted log-likelihood, under L-BFGS-B."""
    import pytensor.tensor as pt
    from pymc.pytensorf import join_nonshared_inputs

    model, weights = make_model(job, x, y), pt.vector("weights")
    loss = -weights @ model.logp(model.observed_RVs, sum=False)[0]
    point = model.initial_point()
    [loss], theta = join_nonshared_inputs(point, [loss], model.value_vars)
    function = pm.compile([theta, weights], [loss, pt.grad(loss, theta)], trust_input=True)

    def refit(w, start):
        return optimize.minimize(function, start, (w,), "L-BFGS-B", jac=True).x

    best = refit(np.ones(ROWS), np.concatenate([np.ravel(v) for v in point.values()]))
    return lambda w: refit(w, best)


def statsmodels_refit(job, x, y):
    start = sm.Logit(y, x).fit(disp=False).params
    return lambda w: sm.GLM(y, x, sm.families.Binomial(), var_weights=w).fit(start).params


def sklearn_refit(job, x, y):
    peer = LogisticRegression(alpha=0, fit_intercept=False, warm_start=True).fit(x, y)
    return lambda w: peer.fit(x, y, sample_weight=w).coef_


def scipy_refit(job, x, y):
    def curve(x, a, b):
        return a * (1 - np.exp(-b * x))

    start = optimize.curve_fit(curve, x, y)[0]
    return lambda w: optimize.curve_fit(curve, x, y, start, sigma=w**-0.5)[0]


# statsmodels has no weights for a negative binomial whose dispersion is free.
PEERS = {
    "logistic": {"PyMC": pymc_refit, "statsmodels": statsmodels_refit, "sklearn": sklearn_refit},
    "negative binomial": {"PyMC": pymc_refit},
    "curve": {"PyMC": pymc_refit},
}
# It leaves the scale out and fits only least squares, so it is shown apart from the general peers.
SPECIALISED = {"curve": {"SciPy's curve_fit": scipy_refit}}


def peer_seconds(job, peer):
    """The time to prepare, and that of all the draws."""
    rng, began = np.random.default_rng(1), time.perf_counter()
    refit = (PEERS[job] | SPECIALISED.get(job, {}))[peer](job, *make_data(job))
    prepared = time.perf_counter() - began
    loop = timed(lambda: [refit(rng.exponential(size=ROWS)) for _ in range(PEER_DRAWS)])
    return prepared, loop * DRAWS / PEER_DRAWS


def our_seconds(job):
    """The first call and the second."""

    def call():
        tree = oc.posterior_bootstrap(make_model(job, *make_data(job)), draws=DRAWS, random_seed=1)
        assert tree.sample_stats["converged"].all()

    return timed(call), timed(call)


if __name__ == "__main__":
    for job, target in TARGETS.items():
        first, second = in_new_process(our_seconds, job)
        peers = {peer: in_new_process(peer_seconds, job, peer) for peer in PEERS[job]}
        warm = min(peers, key=lambda peer: peers[peer][1])
        cold = min(peers, key=lambda peer: sum(peers[peer]))
        report(f"{job}, second call", second, warm, peers[warm][1], target)
        report(f"{job}, new process", first, cold, sum(peers[cold]), 1)
        for peer in SPECIALISED.get(job, {}):
            report(
                f"{job}, second call", second, peer, in_new_process(peer_seconds, job, peer)[1], 2
            )
