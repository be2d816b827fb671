"""Three claims about NML in Karabatsos & Walker (2006), in numbers."""

import numpy as np
import pymc as pm

import pymc_occam as oc


def built(declare):
    with pm.Model() as model:
        declare()
    return model


def normal(mean):
    return built(lambda: pm.Normal("y", mean(), 1, observed=[0.3, 1.1]))


print("1. The penalty of a Normal with unknown mean is infinite, even for two observations.")
print(oc.complexity(normal(lambda: pm.Normal("mean"))))
print("Bounding the mean makes it finite, but the bound then decides its size:")
for bound in (1, 100, 10_000):
    model = normal(lambda bound=bound: pm.Uniform("mean", -bound, bound))
    print(f"  |mean| <= {bound:<6} {oc.complexity(model).value:.3f}")

print("\n2. The penalty depends on the sample space, and not only on what was seen.")
print("Three successes in twelve trials have one likelihood, however the trials were stopped:")


def rate():
    return pm.Uniform("rate", 0.05, 1)


designs = {
    "twelve trials": built(lambda: pm.Binomial("y", 12, rate(), observed=3)),
    "until three successes": built(lambda: pm.Geometric("y", rate(), observed=[5, 3, 4])),
}
for name, model in designs.items():
    result = oc.complexity(model, mcse=0.005)
    print(f"  {name:22} {result.value:.3f} ({result.method})")
print("Categories that never occur count too. The same 20 draws, with more categories declared:")
for size in (2, 3, 10):
    with pm.Model():
        pm.Categorical("y", pm.Dirichlet("p", np.ones(size)), observed=[0, 1] * 10)
        print(f"  {size:2} categories {oc.complexity().value:.3f}")

print("\n3. NML nears the Bayes factor under Jeffreys' prior only as n grows.")
print("Log evidence for a biased coin over a fair one, with 40% heads:")
print(f"{'n':>8} {'NML':>10} {'Jeffreys':>10} {'gap':>7}")
for n in (5, 50, 500, 5000, 50_000):
    with pm.Model() as biased:
        pm.Binomial("heads", n, pm.Uniform("p"), observed=2 * n // 5)
    with pm.Model() as fair:
        pm.Binomial("heads", n, 0.5, observed=2 * n // 5)
    result = oc.compare({"biased": biased, "fair": fair}, penalty="nml", random_seed=1)
    utilities = (x.table["utility"] for x in (result, result.with_penalty("jeffreys")))
    nml, jeffreys = (utility["biased"] - utility["fair"] for utility in utilities)
    print(f"{n:8} {nml:10.3f} {jeffreys:10.3f} {jeffreys - nml:7.3f}")
