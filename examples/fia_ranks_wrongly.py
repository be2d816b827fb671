"""In small samples FIA can call a model simpler than one that it contains.

The case is from Heck, Moshagen & Erdfelder (2014): three Binomials of 20 trials.
"""

import pandas as pd
import pymc as pm
from pymc.distributions.transforms import ordered

import pymc_occam as oc


def model_of(rates):
    with pm.Model() as model:
        # Made-up counts that one shared rate fits perfectly.
        pm.Binomial("successes", 20, rates(), observed=[7, 7, 7])
    return model


def two_shared():
    rate = pm.Uniform("rate", 0, 0.5)
    return pm.math.stack([rate, rate, 0.5])


def three_ordered():
    return pm.Uniform("rate", 0, 0.5, shape=3, transform=ordered, initval=[0.1, 0.2, 0.3])


candidates = {
    "three free": model_of(lambda: pm.Uniform("rate", shape=3)),
    "one shared": model_of(lambda: pm.Uniform("rate", 0, 0.5)),
    "two shared, one fixed": model_of(two_shared),
    "three ordered": model_of(three_ordered),
}

by_fia = oc.compare(candidates, penalty="fia", random_seed=1)
by_nml = by_fia.with_penalty("nml")
print(pd.DataFrame({"FIA": by_fia.table["penalty"], "exact NML": by_nml.table["penalty"]}).round(3))
print(f"\nFIA picks {by_fia.best!r}, though it contains 'one shared' and fits no better.")
print(f"NML picks {by_nml.best!r}.\n")
print(*(note for note in by_fia.notes if "FIA" in note), sep="\n")
