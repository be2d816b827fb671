"""Traces from closed-form posteriors, and comparisons that several files share."""

import matplotlib
import numpy as np
import pymc as pm
import pytest
from arviz_base import from_dict
from scipy import stats

import models
import pymc_occam as oc

matplotlib.use("agg")


def _normal_trace(y, seed=0, sigma=None, shape=(2, 300), name="y", dims=None, **groups):
    """Exact draws under a flat prior on the mean and, unless it is given, on the log scale."""
    rng, y = np.random.default_rng(seed), np.asarray(y, float)
    posterior = {}
    if sigma is None:
        posterior["sigma"] = np.sqrt(y.size * y.var() / rng.chisquare(y.size - 1, shape))
    scale = posterior.get("sigma", np.full(shape, sigma))
    posterior["mu"] = rng.normal(y.mean(), scale / np.sqrt(y.size))
    spread = (..., *[None] * y.ndim)
    scores = stats.norm.logpdf(y, posterior["mu"][spread], scale[spread])
    whole = {"posterior": posterior, "log_likelihood": {name: scores}, "observed_data": {name: y}}
    kept = {group: values for group, values in (whole | groups).items() if values is not None}
    return from_dict(kept, dims={name: dims} if dims else None)


@pytest.fixture(scope="session")
def normal_trace():
    return _normal_trace


@pytest.fixture(scope="session")
def y():
    return np.random.default_rng(1).gamma(4.0, 0.5, 40)


@pytest.fixture(scope="session")
def traces(y):
    return {"free": _normal_trace(y), "wide": _normal_trace(y, seed=1, sigma=2.0)}


@pytest.fixture(scope="session")
def fitted(y):
    candidates = {
        "normal": models.normal(y),
        "lognormal": models.lognormal(y),
        "fixed": models.built(lambda: pm.Exponential("y", 0.5, observed=y)),
    }
    return oc.compare(candidates, draws=400, random_seed=1)


@pytest.fixture(scope="session")
def awkward(fitted):
    """Twelve models, with names that are long, markup or not text, and one infinite penalty."""
    names = ["<script>alert(1)</script>", "$a_b$", r"$$\frac{$$", "a/b ü", ("ar", 2), 7, "_hidden"]
    names += [f"a rather long description of candidate {i}, with all its terms" for i in range(5)]
    fits = list(fitted.fits.values())
    candidates = {name: fits[i % 3] for i, name in enumerate(names)}
    costs = {name: np.inf if name == 7 else 0.7 * i for i, name in enumerate(names)}
    return oc.compare(candidates, penalty=costs, draws=200, random_seed=2**80)
