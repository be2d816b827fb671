"""As n grows BIC finds the true nested model, while AIC keeps a spare parameter one time in six.

At small n, BIC is the more likely to leave out a parameter that is needed. The three claims are
those of Huizhen Yu's notes "Likelihood and Maximum Likelihood Estimation" (Helsinki, 2010).
"""

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import pymc_occam as oc

DEGREES = {"too small": 0, "true": 1, "too large": 2}


def polynomial(x, y, degree):
    with pm.Model() as model:
        mean = np.vander(x, degree + 1) @ pm.Normal("beta", shape=degree + 1)
        pm.Normal("y", mean, 1, observed=y)
    return model


def choices(n):
    """How often each penalty picks each model, when the line made the data."""
    x = np.linspace(-1, 1, n)
    # Data without noise make the fitted line, from which recovery simulates, the intended one.
    candidates = {name: polynomial(x, 0.6 * x, degree) for name, degree in DEGREES.items()}
    result = oc.recovery(candidates, penalties=("aic", "bic"), draws=2000, random_seed=n)
    return result.table.xs("true", level="true")


shares = pd.concat({n: choices(n) for n in (20, 100, 500, 2000)}, names=["n"])
print(shares.swaplevel().sort_index().to_string(float_format="{:.3f}".format))
print(
    f"\nAIC overfits when a chi-squared variable exceeds 2, which has probability "
    f"{stats.chi2(1).sf(2):.3f}.\nFor BIC the threshold is ln n, so that probability falls to 0."
)
