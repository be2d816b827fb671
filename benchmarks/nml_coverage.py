"""Whether the stated Monte Carlo errors are honest.

Monte Carlo is forced on models whose normaliser is known exactly. Over many seeds, about 95% of
the estimates should lie within two stated errors of it, and the errors should average to zero.

    python benchmarks/nml_coverage.py [seeds]
"""

import sys

import numpy as np
import pymc as pm
from pymc.distributions.transforms import ordered

import pymc_occam as oc

Y = np.arange(1.0, 21)
X = np.repeat(np.arange(-7.0, 8), 4)


def rising_rates():
    return pm.Uniform("p", 0, 0.5, shape=3, transform=ordered, initval=[0.1, 0.2, 0.3])


CASES = {
    "Bernoulli, n 10": lambda: pm.Binomial("y", 10, pm.Uniform("p"), observed=3),
    "multinomial, n 50, K 10": lambda: pm.Multinomial(
        "y", 50, pm.Dirichlet("p", np.ones(10)), observed=[5] * 10
    ),
    "one rate, at most 1/2": lambda: pm.Binomial("y", 60, pm.Uniform("p", 0, 0.5), observed=21),
    "three ordered rates": lambda: pm.Binomial("y", 20, rising_rates(), observed=[5, 7, 9]),
    "logistic regression": lambda: pm.Bernoulli(
        "y", logit_p=pm.Normal("a") + pm.Normal("b") * X, observed=X > 0
    ),
    "bounded Normal": lambda: pm.Normal(
        "y", pm.Uniform("mean", -5, 5), pm.Uniform("scale", 0.5, 4), observed=Y
    ),
    "bounded Poisson": lambda: pm.Poisson("y", pm.Uniform("rate", 0, 10), observed=Y),
    "bounded exponential": lambda: pm.Exponential(
        "y", pm.Uniform("rate", 0.1, 10), observed=Y[:10]
    ),
}


def standardised_errors(declare, seeds):
    with pm.Model() as model:
        declare()
    truth = oc.complexity(model, method="exact", progressbar=False).value
    results = (
        oc.complexity(model, method="monte-carlo", random_seed=seed, progressbar=False)
        for seed in range(seeds)
    )
    return np.array([(result.value - truth) / result.mcse for result in results])


def show(name, z):
    within = np.mean(np.abs(z) < 2)
    print(
        f"{name:24} {within:6.1%} of {len(z)} within two errors; in errors, mean {z.mean():+.2f}, "
        f"spread {z.std():.2f}, worst {np.abs(z).max():.1f}",
        flush=True,
    )


def main(seeds=40):
    errors = []
    for name, declare in CASES.items():
        errors.append(standardised_errors(declare, seeds))
        show(name, errors[-1])
    show("all", np.concatenate(errors))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
