"""Complete, partial or no pooling: how should an estimate for one clinic use the others?

The data are simulated: recovery scores of patients in 30 clinics of unequal size.
"""

import numpy as np
import pymc as pm

import pymc_occam as oc

rng = np.random.default_rng(3)
clinics = [f"clinic {i + 1}" for i in range(30)]
clinic = np.repeat(np.arange(len(clinics)), rng.integers(2, 9, len(clinics)))
dose = rng.uniform(0, 4, len(clinic))
score = 50 + rng.normal(0, 3, len(clinics))[clinic] + 2 * dose + rng.normal(0, 5, len(clinic))


def observe(baseline):
    mean = baseline + pm.Normal("slope", 0, 10) * dose
    pm.Normal("score", mean, pm.HalfNormal("sigma", 10), observed=score)


with pm.Model() as complete:
    observe(pm.Normal("mean", 50, 20))

with pm.Model(coords={"clinic": clinics}) as partial:
    mean, spread = pm.Normal("mean", 50, 20), pm.HalfNormal("spread", 10)
    observe(pm.Normal("baseline", mean, spread, dims="clinic")[clinic])

# The same model, with a baseline fitted to each clinic in place of their distribution.
none = oc.Candidate(partial, latent=[])

candidates = {"complete": complete, "partial": partial, "none": none}
result = oc.compare(candidates, penalty="bic", random_seed=1)
print(result, end="\n\n")

print("AIC charges each fitted baseline one nat, and so favours the model that knows its clinics:")
print(result.with_penalty("aic").table[["utility", "log_score", "k"]].round(1), end="\n\n")
print(result.fits["partial"], end="\n\n")

baselines = result.fits["none"].estimate["baseline"].to_dataframe("no pooling")
baselines["partial pooling"] = result.fits["partial"].estimate["baseline"]
baselines["patients"] = np.bincount(clinic)
print("Small clinics are drawn furthest towards the mean:")
print(baselines.sort_values("patients").iloc[[0, 1, 2, -3, -2, -1]].round(1))
