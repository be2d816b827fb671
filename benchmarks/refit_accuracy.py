"""How often a batched refit ends below `fit` of the same data, in models with several maxima.

Each model is fitted, and then refitted to data from itself, to data from a simpler rival, and
under other weights. The last refits of each batch, which no pilot sees, are set beside fits made
one at a time. Give a seed, and name models to run only those.
"""

import sys
import time

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_occam as oc
from pymc_occam.optimize.refit import Refitter

N, H, U = pm.Normal, pm.HalfNormal, pm.Uniform
X = np.linspace(0.25, 10, 40)
SETS, CHECKED, TOLERANCE = 300, 30, 0.01
# To `fit`, a weight is so many copies of a row, which can hold up a component on a single value.
COLLAPSIBLE = ("two_scales", "labels", "three_scales")


def curve(mean, truth, sd):
    """A Normal regression, whose rival is a straight line."""

    def data(rng, count, rival=False):
        centre = np.polyval(np.polyfit(X, truth, 1), X) if rival else truth
        return rng.normal(centre, sd, (count, len(X)))

    return lambda y: N("y", mean(), H("sd"), observed=y), data


def clusters(declare, centres, sd=1.0):
    """Its rival is one Normal distribution."""

    def data(rng, count, rival=False):
        if rival:
            return rng.normal(np.mean(centres), np.hypot(np.std(centres), sd), (count, 60))
        return rng.normal(rng.choice(centres, (count, 60)), sd)

    return declare, data


def heavy_tailed(declare, rows):
    def data(rng, count, rival=False):
        return rng.standard_cauchy((count, rows)) + 6 * rival * rng.integers(2, size=(count, rows))

    return declare, data


def mixture(y, components, scales):
    weights = pm.Dirichlet("w", np.ones(components))
    means = N("m", np.linspace(-1, 1, components), 3)
    pm.NormalMixture("y", weights, means, H("sd", shape=scales), observed=y)


def labelled(y):
    z = pm.Categorical("z", pm.Dirichlet("w", np.ones(2)), shape=len(y))
    N("y", N("m", [-1, 1], 3)[z], H("sd", shape=2)[z], observed=y)


def hill():
    power = H("power", 3)
    return N("a") + N("b", 0, 5) * X**power / (H("half", 5) ** power + X**power)


def wave():
    phase = 2 * np.pi * X / U("period", 0.6, 10)
    return N("a") + N("b") * pt.sin(phase) + N("c") * pt.cos(phase)


def decay(name):
    return N(name, 0, 5) * pt.exp(-H(f"rate_{name}", 2) * X)


def bump():
    return N("b", 0, 3) * pt.exp(-(((X - U("at", 0, 10)) / U("width", 0.3, 4)) ** 2))


MODELS = {
    "emax": curve(lambda: N("a") + N("b", 0, 5) * X / (H("half", 5) + X), 3 * X / (2 + X), 0.5),
    "hill": curve(hill, 3 * X**2 / (9 + X**2), 0.5),
    "power": curve(lambda: N("a") + N("b") * X ** N("c"), 1 + X**0.4, 0.5),
    "decay": curve(lambda: N("a") + decay("b"), 3 * np.exp(-X / 2), 0.4),
    "two_decays": curve(lambda: decay("a") + decay("b"), 3 / np.exp(X) + 2 / np.exp(X / 5), 0.3),
    "logistic": curve(
        lambda: H("top", 5) * pt.sigmoid(N("b") * (X - N("at", 5, 3))), 3 / (1 + np.exp(4 - X)), 0.6
    ),
    "wave": curve(wave, np.sin(2 * X), 0.8),
    "peak": curve(lambda: N("a") + bump(), 2 * np.exp(-((X - 4) ** 2)), 0.6),
    "hinge": curve(
        lambda: N("a") + N("b") * X + N("c") * pt.maximum(X - U("at", 1, 9), 0),
        np.maximum(X - 6, 0),
        0.6,
    ),
    "step": curve(lambda: pt.where(U("at", 1, 9) > X, N("a"), N("b")), 1.0 * (X > 6), 0.6),
    "gompertz": curve(
        lambda: H("top", 5) * pt.exp(-H("b", 5) * pt.exp(-H("rate") * X)),
        3 - 3 / np.exp(X / 3),
        0.6,
    ),
    "damped": curve(lambda: decay("a") * pt.cos(U("speed", 0, 6) * X), np.cos(2 * X) / X**0.5, 0.5),
    "rational": curve(lambda: (N("a") + N("b") * X) / (1 + H("c") * X**2), 4 * X / (1 + X**2), 0.4),
    "kinetics": curve(
        lambda: H("dose", 5) * (pt.exp(-H("out") * X) - pt.exp(-H("in", 3) * X)),
        4 * (np.exp(-X / 4) - np.exp(-X)),
        0.5,
    ),
    "outliers": clusters(
        lambda y: pm.Mixture(
            "y",
            pm.Dirichlet("w", np.ones(2)),
            [N.dist(N("m", 0, 3), 1), pm.Cauchy.dist(N("c", 0, 3), 1)],
            observed=y,
        ),
        [0, 0, 0, 5],
    ),
    "two_scales": clusters(lambda y: mixture(y, 2, 2), [0, 3]),
    "three_means": clusters(lambda y: mixture(y, 3, ()), [-3, 0, 3]),
    "labels": clusters(labelled, [0, 3]),
    "three_scales": clusters(lambda y: mixture(y, 3, 3), [-3, 0, 3]),
    "cauchy": heavy_tailed(lambda y: pm.Cauchy("y", N("m", 0, 5), 0.5, observed=y), 12),
    "student": heavy_tailed(
        lambda y: pm.StudentT("y", 1.5, N("a") + N("b") * X[::2], sigma=H("sd"), observed=y), 20
    ),
}


def fitted(declare, y, weights=None):
    with pm.Model() as model:
        declare(y)
    try:
        return oc.fit(oc.Candidate(model, weights=weights))
    except oc.OccamError:
        return None


def study(name, rng):
    """For each kind of refit: the fit's lead, NaN if either failed; and each side's seconds."""
    declare, data = MODELS[name]
    [y] = data(rng, 1)
    optimum = fitted(declare, y).optimum
    for kind in ("own", "rival", "weights")[: 2 if name in COLLAPSIBLE else 3]:
        if kind == "weights":
            sets, weights = None, rng.poisson(3 * rng.exponential(size=(SETS, len(y)))) + 1.0
            cases = [(y, w) for w in weights[-CHECKED:]]
        else:
            sets, weights = (data(rng, SETS, kind == "rival"),), optimum.likelihood.counts()
            cases = [(x,) for x in sets[0][-CHECKED:]]
        start = time.perf_counter()
        try:
            with np.errstate(all="ignore"):
                refits = Refitter.of(optimum, new_data=kind != "weights")(weights, sets)
        except oc.FitError:
            print(f"{name:13}{kind:8} refused")
            continue
        middle = time.perf_counter()
        fits = [fitted(declare, *case) for case in cases]
        seconds = (middle - start) / SETS, (time.perf_counter() - middle) / CHECKED
        heights = np.where(refits.converged, refits.value, np.nan)[-CHECKED:]
        yield kind, np.array([x.log_likelihood if x else np.nan for x in fits]) - heights, *seconds


def tally(leads):
    return (
        f"of {len(leads)}: {np.sum(leads > TOLERANCE)} below the fit (by at most "
        f"{np.nanmax(leads, initial=0):.2f}), {np.sum(leads < -TOLERANCE)} above, "
        f"{np.isnan(leads).sum()} failed in either"
    )


if __name__ == "__main__":
    seed, everything = int(sys.argv[1]) if sys.argv[1:] else 0, []
    for name in sys.argv[2:] or MODELS:
        rng = np.random.default_rng([seed, list(MODELS).index(name)])
        for kind, leads, ours, alone in study(name, rng):
            speed = f"{1000 * ours:.1f} ms each, {alone / ours:.0f}x"
            print(f"{name:13}{kind:8} {tally(leads)}; {speed}", flush=True)
            everything.append(leads)
    print("All", tally(np.concatenate(everything)))
