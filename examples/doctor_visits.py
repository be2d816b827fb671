"""Which count regression best predicts visits to a doctor?

The data are 20,190 person-years of the RAND Health Insurance Experiment, as shipped with
statsmodels (Cameron & Trivedi 2005, Microeconometrics).
"""

import time

import pymc as pm
import statsmodels.api as sm

import pymc_occam as oc

data = sm.datasets.randhie.load_pandas()
design, visits = sm.add_constant(data.exog), data.endog
coords = {"term": design.columns}


def expected_visits():
    return pm.math.exp(design.to_numpy() @ pm.Normal("beta", dims="term"))


with pm.Model(coords=coords) as poisson:
    pm.Poisson("visits", expected_visits(), observed=visits)

with pm.Model(coords=coords) as negative_binomial:
    pm.NegativeBinomial("visits", expected_visits(), pm.Exponential("alpha", 1), observed=visits)

with pm.Model(coords=coords) as zero_inflated:
    pm.ZeroInflatedPoisson("visits", pm.Beta("psi", 1, 1), expected_visits(), observed=visits)

candidates = {
    "poisson": poisson,
    "negative binomial": negative_binomial,
    "zero-inflated": zero_inflated,
}
start = time.perf_counter()
result = oc.compare(candidates, penalty="aic", random_seed=1)
print(result, end="\n\n")
print(result.fits[result.best], end="\n\n")
print(f"Three fits and 4,000 posterior draws took {time.perf_counter() - start:.1f} s.\n")
