"""Crossed designs with skewed integrands. Given the columns' effects, rows are independent."""

import itertools

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_occam as oc
from pymc_occam.marginal import corrections

ROWS, COLUMNS = 7, 3
RNG = np.random.default_rng(3)
NODES, WEIGHTS = special.roots_hermitenorm(32)


def binary(u, v, seen):
    pm.Bernoulli("y", logit_p=3 * (u + v), observed=seen)
    return lambda u, v: special.log_expit((2 * seen - 1) * 3 * (u + v))


def scattered(u, v, seen):
    pm.Normal("y", 0.5 * u, np.exp(0.4 * v), observed=seen)
    return lambda u, v: stats.norm.logpdf(seen, 0.5 * u, np.exp(0.4 * v))


@pytest.mark.parametrize(
    ("write", "seen"),
    [
        (binary, RNG.binomial(1, 0.85, (ROWS, COLUMNS))),
        (scattered, RNG.normal(size=(ROWS, COLUMNS))),
    ],
)
@pytest.mark.parametrize("sampled", [False, True])
def test_the_integral_and_draws_of_the_effects(write, seen, sampled, monkeypatch):
    if sampled:
        # Pairs of sites then claim so large an error that importance sampling takes their place.
        monkeypatch.setattr(corrections, "_SHARE", 10.0)
    with pm.Model() as model:
        terms = write(pm.Normal("u", shape=ROWS)[:, None], pm.Normal("v", shape=COLUMNS), seen)
    index = np.array(list(itertools.product(range(len(NODES)), repeat=COLUMNS)))
    v, log_weights = NODES[index], np.log(WEIGHTS / WEIGHTS.sum())
    given = [terms(u, v[:, None]).sum(axis=2) + x for u, x in zip(NODES, log_weights, strict=True)]
    parts = special.logsumexp(given, axis=0).sum(axis=1) + log_weights[index].sum(axis=1)

    fit = oc.fit(oc.Candidate(model, latent=["u", "v"]))
    assert fit.log_likelihood == pytest.approx(special.logsumexp(parts), abs=0.05)
    drawn = fit.to_datatree(3000, random_seed=1).posterior["v"].values[0]
    for power in (1, 2):
        expected = special.softmax(parts) @ v**power
        np.testing.assert_allclose(np.mean(drawn**power, axis=0), expected, atol=0.1)
