"""Times every public call at three sizes, on models that the other benchmarks do not use.

Each job runs in a new process, twice, so the table shows the first call, the second call and the
peak memory. Where `peers.py` has an alternative, it then runs in that process, and a further line
compares it with the second call. Names on the command line pick jobs, and `name:size` one size.
`--peers` also runs the other benchmarks.
"""

import gc
import importlib
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pymc as pm
import xarray as xr
from harness import in_new_process, peak_megabytes, report, timed
from scipy import special

import pymc_occam as oc

RNG = np.random.default_rng(0)
JOBS = {}


def job(what, *sizes):
    """Register a function that prepares inputs of a size, and returns the call to time.

    It may return a peer too: a function of the module `peers` and of the call's result.
    """

    def register(prepare):
        JOBS[prepare.__name__] = (prepare, what, sizes)

    return register


def costs(rows, columns=4):
    x = RNG.normal(size=(rows, columns))
    return x, RNG.gamma(4, np.exp(1 + x @ RNG.normal(0, 0.5 / columns**0.5, columns)) / 4)


def cost_model(x, y, family="gamma"):
    with pm.Model() as model:
        eta = pm.Normal("a") + x @ pm.Normal("b", shape=x.shape[1])
        shape = pm.HalfNormal("shape")
        if family == "gamma":
            pm.Gamma("y", shape, shape / pm.math.exp(eta), observed=y)
        elif family == "weibull":
            pm.Weibull("y", shape, pm.math.exp(eta), observed=y)
        else:
            pm.LogNormal("y", eta, shape, observed=y)
    return model


def cost_models(x, y):
    return {family: cost_model(x, y, family) for family in ("gamma", "weibull", "lognormal")}


def grouped_counts(groups):
    group = np.repeat(np.arange(groups), 8)
    y = RNG.poisson(np.exp(1 + RNG.normal(0, 0.5, groups)[group]))
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mean"), pm.HalfNormal("sd"), shape=groups)
        pm.Poisson("y", pm.math.exp(effect[pm.Data("group", group)]), observed=pm.Data("seen", y))
    return model


def detections(levels):
    x = np.linspace(-2, 2, levels)
    return x, RNG.binomial(20, special.ndtr(x))


def psychometric(x, y):
    with pm.Model() as model:
        lapse = pm.Uniform("lapse", 0, 0.1)
        seen = pm.math.invprobit(pm.Uniform("slope", 0.2, 4) * (x - pm.Uniform("at", -2, 2)))
        pm.Binomial("y", 20, lapse + (1 - 2 * lapse) * seen, observed=y)
    return model


@job("rows", 100, 10_000, 100_000)
def fit(rows):
    model = cost_model(*costs(rows))
    return lambda: oc.fit(model).summary()


@job("coefficients", 20, 200)
def fit_wide(columns):
    model = cost_model(*costs(10_000, columns))
    return lambda: oc.fit(model).summary()


@job("levels of a factor", 100, 1000)
def fit_factor(levels):
    x, y = costs(20 * levels, 1)
    level = np.arange(len(y)) % levels
    with pm.Model() as model:
        eta = pm.Normal("level", shape=levels)[level] + pm.Normal("b") * x[:, 0]
        pm.LogNormal("y", eta, pm.HalfNormal("s"), observed=y)
    return lambda: oc.fit(oc.Candidate(model, latent=[])).summary()


@job("rows", 100, 1000, 10_000)
def fit_mixture(rows):
    y = RNG.normal(4 * RNG.integers(3, size=rows))
    with pm.Model() as model:
        weights, scales = pm.Dirichlet("w", np.ones(3)), pm.HalfNormal("s", shape=3)
        pm.NormalMixture("y", weights, pm.Normal("m", shape=3), scales, observed=y)
    return lambda: oc.fit(model)


@job("groups", 20, 200, 2000)
def fit_hierarchical(groups):
    model = grouped_counts(groups)
    return lambda: oc.fit(model)


@job("rows", 100, 10_000, 100_000)
def compare(rows):
    models = cost_models(*costs(rows))
    return lambda: oc.compare(models, penalty="tic")


@job("candidates", 5, 50)
def compare_many(count):
    x, y = costs(1000, 10)
    models = {i: cost_model(x[:, RNG.permutation(10)[:4]], y) for i in range(count)}
    return lambda: oc.compare(models)


@job("rows", 100, 1000, 10_000)
def compare_informed(rows):
    models, prior = cost_models(*costs(rows)), oc.DirichletProcess(5, pm.Gamma.dist(2, 0.5))
    return lambda: oc.compare(models, prior=prior)


@job("rows", 100, 1000, 10_000)
def sensitivity(rows):
    models = cost_models(*costs(rows))
    return lambda: oc.sensitivity(
        models, base=pm.Gamma.dist(2, 0.5), concentrations=[0, 1, 10, 100]
    )


@job("rows", 100, 1000, 10_000)
def criteria(rows):
    models = cost_models(*costs(rows))
    return lambda: oc.criteria(models)


@job("stimulus levels", 3, 8, 80)
def complexity(levels):
    model = psychometric(*detections(levels))
    return lambda: oc.complexity(model, mcse=0.05, random_seed=RNG)


@job("stimulus levels", 3, 8, 80)
def complexity_fia(levels):
    model = psychometric(*detections(levels))
    return lambda: oc.complexity(model, method="fia", random_seed=RNG)


@job("rows", 100, 1000, 10_000)
def posterior_bootstrap(rows):
    model = cost_model(*costs(rows))
    return lambda: oc.posterior_bootstrap(model)


@job("rows", 30, 300, 3000)
def recovery(rows):
    models = cost_models(*costs(rows))
    return lambda: oc.recovery(models, draws=200)


@job("observations", 100, 10_000, 100_000)
def process(rows):
    prior, y = oc.DirichletProcess(10, pm.Gumbel.dist(0, 1)), RNG.gumbel(size=rows)
    return lambda: prior.posterior(y).sample(1000).quantile([0.1, 0.5, 0.9])


@job("steps", 1000, 100_000, 1_000_000)
def chains(steps):
    text = RNG.choice(list("abcdefgh"), steps)
    return lambda: oc.compare({0: oc.categorical(text), 1: oc.markov_chain(text)}, penalty="bic")


@job("observations", 1000, 100_000, 1_000_000)
def information(rows):
    x, y, z = RNG.choice(list("abcdef"), (3, rows))
    return lambda: (oc.entropy(x), oc.kl_divergence(x, y), oc.mutual_information(x, y, given=z))


@job("points", 100, 1000, 10_000)
def compare_traces(points):
    y, traces = RNG.normal(size=points), {}
    for scale in (1.0, 1.1):
        mean = RNG.normal(y.mean(), scale / points**0.5, (4, 1000))
        scores = -0.5 * ((y - mean[..., None]) / scale) ** 2 - np.log(scale)
        groups = {
            "posterior": {"mean": (("chain", "draw"), mean)},
            "log_likelihood": {"y": (("chain", "draw", "row"), scores)},
            "observed_data": {"y": ("row", y)},
        }
        traces[scale] = xr.DataTree.from_dict({k: xr.Dataset(v) for k, v in groups.items()})
    return lambda: oc.compare(traces, penalty="loo")


@job("rows", 100, 10_000, 100_000)
def compare_loo(rows):
    models = cost_models(*costs(rows))
    return (
        lambda: oc.compare(models, penalty="loo"),
        lambda peers, result: peers.sampled_loo(models, "gamma", result),
    )


@job("rows", 100, 10_000, 100_000)
def compare_evidence(rows):
    models, particles = cost_models(*costs(rows)), {100: 2000, 10_000: 200}.get(rows)
    return (
        lambda: oc.compare(models, penalty="evidence"),
        particles
        and (lambda peers, result: peers.smc_evidence(models, "gamma", result, particles)),
    )


@job("groups", 20, 200, 2000)
def loo_hierarchical(groups):
    models = {"m": grouped_counts(groups)}

    def with_draws():
        result = oc.compare(models, penalty="loo")
        return result, result.posteriors

    return with_draws, lambda peers, found: peers.sampled_loo(models, "m", found[0])


@job("rows", 100, 10_000, 100_000)
def compare_cv(rows):
    models = cost_models(*(data := costs(rows)))
    return (
        lambda: oc.compare(models, penalty="cv"),
        lambda peers, result: peers.refitted_rows(*data, "gamma", result),
    )


@job("coefficients", 20, 200)
def cv_wide(columns):
    model = cost_model(*(data := costs(2000, columns)))
    return (
        lambda: oc.compare({"m": model}, penalty="cv"),
        lambda peers, result: peers.refitted_rows(*data, "m", result),
    )


@job("coefficients", 4, 20, 100)
def interval(columns):
    fit = oc.fit(cost_model(*(data := costs(5000, columns))))
    return fit.interval, lambda peers, table: peers.profiled_intercept(*data, table)


@job("groups", 20, 200, 2000)
def score(groups):
    fit = oc.fit(model := grouped_counts(groups))
    group = RNG.integers(groups + 5, size=groups)
    old = [*model["seen"].get_value().reshape(groups, -1), *np.zeros((5, 0))]
    new = [np.full(count, 3) for count in np.bincount(group, minlength=len(old))]
    return (
        lambda: fit.score({"group": group, "seen": np.full(groups, 3)}),
        lambda peers, scores: peers.integrated_groups(old, new, fit.estimate, scores),
    )


@job("groups", 20, 200, 2000)
def to_datatree(groups):
    fit = oc.fit(model := grouped_counts(groups))
    return lambda: fit.to_datatree(1000), lambda peers, tree: peers.sampled_effects(model, tree)


@job("stimulus levels", 8, 80, 800)
def goodness_of_fit(levels):
    fit = oc.fit(psychometric(*(data := detections(levels))))
    return fit.goodness_of_fit, lambda peers, test: peers.simulated_deviances(*data, test, RNG)


@job("rows", 30, 100)
def compare_snml(rows):
    models = cost_models(*(data := costs(rows)))
    del models["weibull"]
    return (
        lambda: oc.compare(models, penalty="snml", mcse=0.3),
        lambda peers, result: peers.sequential_refits(*data, result, 0.3, RNG),
    )


@job("people", 10, 100, 1000)
def compare_each(people):
    x, models = np.linspace(-2, 2, 7), {}
    y = RNG.binomial(20, special.expit(x - RNG.normal(0, 0.3, (people, 1))))
    for name, link in (("logit", pm.math.sigmoid), ("probit", pm.math.invprobit)):
        with pm.Model(coords={"person": range(people), "level": x}) as models[name]:
            at, slope = pm.Normal("at", dims="person"), pm.HalfNormal("slope", 3, dims="person")
            seen = link(slope[:, None] * (x - at[:, None]))
            pm.Binomial("y", 20, seen, observed=y, dims=("person", "level"))
    return (
        lambda: oc.compare_each(models, "person"),
        lambda peers, result: peers.fitted_people(x, y, result),
    )


@job("rows", 100, 10_000, 100_000)
def page_and_plots(rows):
    result = oc.compare(cost_models(*costs(rows)), draws=1000)
    return lambda: result.to_html(Path(tempfile.gettempdir()) / "pymc-occam-benchmark.html")


@job("rows", 100, 10_000, 100_000)
def exchange(rows):
    result = oc.compare(cost_models(*costs(rows)), draws=1000)
    return lambda: (oc.from_datatree(result.to_datatree()), result.to_elpd())


def measure(name, size):
    prepared, results = JOBS[name][0](size), []
    call, peer = prepared if isinstance(prepared, tuple) else (prepared, None)
    ours = timed(call), timed(lambda: results.append(call())), peak_megabytes()
    # Imported only now, so that neither the first call nor the memory has statsmodels or ArviZ.
    return *ours, peer and peer(importlib.import_module("peers"), *results)


def leak():
    """Kilobytes kept for each further comparison, once caches are warm."""
    kept = []
    tracemalloc.start()
    for _ in range(2):
        for _ in range(8):
            oc.compare(cost_models(*costs(500)), draws=100)
        gc.collect()
        kept.append(tracemalloc.get_traced_memory()[0])
    return (kept[1] - kept[0]) / 8e3


def import_seconds():
    code = "import pymc, time; t = time.time(); import pymc_occam; print(time.time() - t)"
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))


def main(names):
    print(f"{'call':20}{'size':>30}{'first s':>9}{'second s':>10}{'peak MB':>9}")
    chosen = [name.partition(":") for name in names if name != "--peers"]
    for name, _, only in chosen or [(name, "", "") for name in JOBS]:
        for size in [int(only)] if only else JOBS[name][2]:
            first, second, megabytes, peer = in_new_process(measure, name, size)
            label = f"{size:,} {JOBS[name][1]}"
            print(f"{name:20}{label:>30}{first:9.2f}{second:10.2f}{megabytes:9.0f}", flush=True)
            if peer:
                how, seconds, difference, tolerance = peer
                report("    ours", second, how, seconds, 2)
                verdict = "agree" if abs(difference) < tolerance else "DISAGREE"
                print(
                    f"    the answers {verdict}: {abs(difference):.1g}, of {tolerance:.1g} allowed"
                )
    if not chosen:
        print(f"Importing adds {import_seconds():.2f} s to importing PyMC (target under 0.3)")
        print(f"Each further comparison keeps {in_new_process(leak):.0f} kB", flush=True)
    if "--peers" in names:
        for script in sorted(Path(__file__).parent.glob("*.py")):
            if script.stem not in ("everything", "harness", "nist", "peers"):
                print(f"\n{script.name}", flush=True)
                subprocess.run([sys.executable, script], check=False)


if __name__ == "__main__":
    main(sys.argv[1:])
