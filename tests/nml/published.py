"""The published models on which NML and FIA are checked."""

import itertools

import numpy as np
import pymc as pm
from pymc.distributions.transforms import ordered
from scipy.special import logsumexp

OLD, HITS = np.array([240, 600, 1200, 1800, 2160]), np.array([145, 402, 868, 1490, 1861])
NEW, FALSE_ALARMS = OLD[::-1], np.array([170, 211, 275, 194, 94])


def recognition(kind="two", order=False, people=1):
    """Threshold models of Bröder & Schütz (2009, experiment 3), with counts over `people`."""
    with pm.Model() as model:
        old = pm.Uniform("Do")
        new = pm.Uniform("Dn") if kind == "two" else {"equal": old, "one": 0.0}[kind]
        rising = {"transform": ordered, "initval": np.linspace(0.1, 0.9, 5)} if order else {}
        g = pm.Uniform("g", shape=5, **rising)
        pm.Binomial("hits", OLD // people, old + (1 - old) * g, observed=HITS // people)
        pm.Binomial("alarms", NEW // people, (1 - new) * g, observed=FALSE_ALARMS // people)
    return model


def three_rates(kind, y=(5, 7, 9)):
    """The three Binomials of Heck, Moshagen & Erdfelder (2014)."""
    with pm.Model() as model:
        if kind == "free":
            p = pm.Uniform("p", shape=3)
        elif kind == "ordered":
            p = pm.Uniform("p", 0, 0.5, shape=3, transform=ordered, initval=[0.1, 0.2, 0.3])
        else:
            p = pm.Uniform("p", 0, 0.5)
            p = p if kind == "shared" else pm.math.stack([p, p, 0.5])
        pm.Binomial("y", 20, p, observed=y)
    return model


def logistic(x=None):
    x = np.repeat(np.arange(-7.0, 8), 4) if x is None else x
    with pm.Model() as model:
        eta = pm.Normal("a") + pm.Normal("b") * x
        pm.Bernoulli("y", logit_p=eta, observed=np.arange(len(x)) % 2)
    return model


def brute_force(rows, log_luck=0.0):
    """log C over every sequence, from each row's probabilities (grid of parameters, values)."""
    with np.errstate(divide="ignore"):
        logs = [np.log(row) for row in rows]
    sequences = itertools.product(*(row.T for row in logs))
    return logsumexp([np.max(sum(sequence) + log_luck) for sequence in sequences])
