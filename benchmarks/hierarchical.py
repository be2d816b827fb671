"""A model with correlated random intercepts and slopes, against pm.sample and MixedLM."""

import time
import tracemalloc

import numpy as np
import pymc as pm
from harness import in_new_process, report, timed

import pymc_occam as oc

ROWS_IN_A_GROUP = 10
# Ten times the groups may cost this many times as much, and still be called linear.
LINEAR = 12


def simulate(groups):
    rng = np.random.default_rng(0)
    group, day = np.divmod(np.arange(groups * ROWS_IN_A_GROUP), ROWS_IN_A_GROUP)
    lines = rng.multivariate_normal([250, 10], [[600, 10], [10, 35]], groups)
    return group, day, lines[group, 0] + lines[group, 1] * day + rng.normal(0, 25, len(group))


def build(groups):
    group, day, y = simulate(groups)
    with pm.Model() as model:
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(0.05))
        lines = pm.Normal("beta", 0, 300, shape=2) + pm.Normal("z", shape=(groups, 2)) @ chol.T
        mean = lines[group, 0] + lines[group, 1] * day
        pm.Normal("y", mean, pm.HalfNormal("sigma", 50), observed=y)
    return model


def first_call(sampling):
    """Seconds from a built model to a result, with whatever that has to import or compile."""
    model = build(100)
    start = time.perf_counter()
    if sampling:
        pm.sample(model=model, random_seed=1, progressbar=False)
    else:
        oc.fit(model).summary()
    return time.perf_counter() - start


def against_mixed_lm(model):
    from statsmodels.regression.mixed_linear_model import MixedLM

    group, day, y = simulate(1000)
    design = np.column_stack([np.ones(len(day)), day])

    def theirs():
        return MixedLM(y, design, group, design).fit(reml=False).llf

    def ours():
        return oc.fit(model).log_likelihood

    print(f"log-likelihoods: {ours():.4f} and {theirs():.4f}")
    report("1,000 groups, second call", timed(ours, 3), "MixedLM", timed(theirs, 3), 2)


def cost(model):
    """Seconds, and the peak of extra megabytes in a run of its own."""
    seconds = timed(lambda: oc.fit(model), 3)
    tracemalloc.start()
    oc.fit(model)
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return np.array([seconds, megabytes])


def main():
    ours, theirs = in_new_process(first_call, False), in_new_process(first_call, True)
    report("100 groups, new process", ours, "pm.sample", theirs, 10)
    model = build(1000)
    against_mixed_lm(model)
    for unit, small, large in zip(("s", "MB"), cost(model), cost(build(10_000)), strict=True):
        verdict = "met" if large / small <= LINEAR else "MISSED"
        print(
            f"1,000 to 10,000 groups: {small:.3g} {unit} to {large:.3g} {unit}; "
            f"{large / small:.3g}x (linear is at most {LINEAR}x, {verdict})"
        )


if __name__ == "__main__":
    main()
