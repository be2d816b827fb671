"""LOO and the evidence from models, against PyMC's samplers, with warm caches.

Name jobs to run only those. The samplers have every core, and our calls have one.
"""

import logging
import sys
import warnings
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
from harness import report, timed
from scipy import special

import pymc_occam as oc

COVERED = (
    "regression",
    "wide regression",
    "wide regression, unknown scale",
    "constrained means",
    "centred schools",
    "non-centred schools",
    "effect for each row",
    "grouped, by group",
    "mixture",
)
# A Normal posterior is refitted exactly, and then states no error.
ROUNDING = 1e-9
QUIETLY = {"progressbar": False, "random_seed": 1}


def sampled(model, **options):
    trace = pm.sample(model=model, chains=4, cores=2, **QUIETLY, **options)
    return pm.compute_log_likelihood(trace, model=model, progressbar=False)


def warm_up(model, **options):
    """Fill PyTensor's cache of compiled code."""
    sampled(model, draws=20, tune=20, **options)


def ours(models, **options):
    """Seconds for a second call, and its table."""
    tables = []
    seconds = timed(lambda: tables.append(oc.compare(models, **QUIETLY, **options).table), 2)
    return seconds, tables[-1]


def logistic_model(x, y):
    with pm.Model() as model:
        eta = pm.Normal("a", 0, 2.5) + x @ pm.Normal("b", 0, 2.5, shape=x.shape[1])
        pm.Bernoulli("y", logit_p=eta, observed=y)
    return model


def logistic_data(rows, columns):
    rng = np.random.default_rng(columns)
    x = rng.normal(size=(rows, columns))
    return x, rng.binomial(1, special.expit(0.3 + x @ (0.8 / np.arange(1, columns + 1) ** 2)))


def logistic():
    x, y = logistic_data(3000, 5)
    models = {k: logistic_model(x[:, :k], y) for k in (2, 4, 5)}
    seconds, table = ours(models, penalty="loo")
    found = []
    for model in models.values():
        warm_up(model)
    theirs = timed(
        lambda: found.append(
            az.compare({k: sampled(m) for k, m in models.items()}, round_to="none")
        )
    )
    report("LOO of three logistic regressions", seconds, "pm.sample and az.compare", theirs, 10)
    print(f"  largest difference: {(table['utility'] - found[0]['elpd']).abs().max():.2f} nats")


def multilevel():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(85), 1 + rng.geometric(0.1, 85))
    floor = rng.binomial(1, 0.2, len(group))
    y = 1.5 + rng.normal(0, 0.35, 85)[group] - 0.7 * floor + rng.normal(0, 0.75, len(group))

    def model_of(rows):
        with pm.Model() as model:
            level = pm.Normal("a", 0, 5) + pm.HalfNormal("tau") * pm.Normal("z", shape=85)
            mean = level[pm.Data("group", group[rows])] + pm.Normal("b", 0, 5) * pm.Data(
                "floor", floor[rows]
            )
            pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=pm.Data("seen", y[rows]))
        return model

    model, found = model_of(group >= 0), []
    warm_up(model)
    seconds, table = ours({"m": model}, penalty="loo")
    theirs = timed(lambda: found.append(az.loo(sampled(model)).elpd))
    report("LOO of 85 groups, by row", seconds, "pm.sample and az.loo", theirs, 10)
    print(f"  difference: {table['utility'].item() - found[0]:.2f} nats")
    seconds, _ = ours({"m": model}, penalty="loo", unit=group)
    theirs = timed(lambda: [sampled(model_of(group % 10 != fold)) for fold in range(10)])
    report("LOO of 85 groups, by group", seconds, "ten refits", theirs, 10)


def evidence():
    """The sampler's chains give its error. Where that is larger, its time is scaled up to 0.05."""
    for size in (3, 8, 20):
        model = logistic_model(*logistic_data(300, size - 1))
        seconds, table = ours({"m": model}, penalty="evidence", mcse=0.05)
        pm.sample_smc(50, model=model, chains=1, **QUIETLY)
        runs = []
        theirs = timed(
            lambda m=model, runs=runs: runs.append(
                pm.sample_smc(model=m, chains=4, cores=2, **QUIETLY)
            )
        )
        stages = runs[0].sample_stats["log_marginal_likelihood"].values.reshape(4, -1)
        values = [np.nanmin(np.hstack(chain).astype(float)) for chain in stages]
        error = np.std(values, ddof=1) / 2
        theirs *= max(1, (error / 0.05) ** 2)
        report(f"Evidence, {size} parameters", seconds, "pm.sample_smc", theirs, 10)
        print(
            f"  theirs - ours: {np.mean(values) - table['utility'].item():.2f} ± {error:.2f} nats"
        )


def needs_a_sampler():
    """A regularised horseshoe. The peer has the short steps without which it diverges."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 70))
    y = x[:, :3] @ [2.0, -1.0, 0.5] + rng.normal(size=300)
    with pm.Model() as model:
        local = pm.HalfCauchy("global", 0.01) * pm.HalfCauchy("local", 1, shape=70)
        beta = pm.Normal("z", shape=70) * 2 * local / pm.math.sqrt(4 + local**2)
        pm.Normal("y", x @ beta, pm.HalfNormal("sigma"), observed=y)
    warm_up(model, target_accept=0.95)
    theirs = timed(lambda: az.loo(sampled(model, target_accept=0.95)))
    found = []
    seconds = timed(
        lambda: found.append(oc.compare({"m": model}, penalty="loo", cores=2, **QUIETLY))
    )
    method = found[0].table["penalty_method"].item()
    report(f"LOO of a horseshoe, by {method}", seconds, "pm.sample and az.loo", theirs, 1 / 1.2)


def coverage(seeds=20):
    """How often the stated error covers, on the tests' models with exact answers."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from posterior.exact import CASES

    errors, stated = {"loo": [], "evidence": []}, {"loo": [], "evidence": []}
    for case in COVERED:
        known = CASES[case]()
        for seed in range(seeds):
            result = oc.compare(
                {"m": known.model}, penalty="loo", unit=known.unit, random_seed=seed, draws=1
            )
            for penalty in errors:
                row = result.with_penalty(penalty).table.iloc[0]
                errors[penalty].append(abs(row["utility"] - getattr(known, penalty)))
                stated[penalty].append(row["penalty_mcse"])
    for penalty, own in errors.items():
        share = np.mean(own < 2 * np.array(stated[penalty]) + ROUNDING)
        print(f"{penalty}: {share:.1%} of {len(own)} within two errors; at worst {max(own):.2f}")


JOBS = {job.__name__: job for job in (logistic, multilevel, evidence, needs_a_sampler, coverage)}

if __name__ == "__main__":
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or JOBS:
        JOBS[name]()
