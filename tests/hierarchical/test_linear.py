"""Linear Gaussian models, against statsmodels and dense matrices."""

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from hierarchical.grouped import (
    GROUPS,
    ITEMS,
    ROWS,
    build,
    by_group,
    by_item,
    centred,
    cholesky,
    design,
    fit,
    gaussian_supremum,
    group,
    item,
    line,
    normal,
    sloped,
    standard,
    x,
    y,
)

import pymc_occam as oc


@pytest.fixture(scope="module")
def intercepts():
    return sm.MixedLM(y, design, group).fit(reml=False, gtol=1e-8)


@pytest.fixture(scope="module")
def slopes():
    return sm.MixedLM(y, design, group, design).fit(reml=False, gtol=1e-8)


def with_dims(effects):
    pm.modelcontext(None).add_coord("row", range(ROWS))
    rows = pmd.Data("rows", group, dims="row")
    mean = pmd.Normal("a") + pmd.Normal("b") * pmd.Data("x", x, dims="row")
    observed = pmd.as_xtensor(y, dims="row")
    pmd.Normal("y", mean + effects.isel(group=rows), pmd.HalfNormal("sigma"), observed=observed)


def in_a_loop():
    sd = pm.HalfNormal("sd")
    normal(pt.stack([pm.Normal(f"u{i}", 0, sd) for i in range(GROUPS)])[group])


def by_shares():
    total, share = pm.HalfNormal("total"), pm.Beta("share", 1, 1)
    mean = line() + (total * pt.sqrt(share) * standard())[group]
    pm.Normal("y", mean, total * pt.sqrt(1 - share), observed=y)


def by_correlation():
    first, second, rho = standard("z1"), standard("z2"), pm.Uniform("rho", -1, 1)
    slope = pm.HalfNormal("sd2") * (rho * first + pt.sqrt(1 - rho**2) * second)
    normal((pm.HalfNormal("sd1") * first)[group] + slope[group] * x)


INTERCEPTS = {
    "centred": lambda: normal(centred()[group]),
    "precision": lambda: normal(pm.Normal("u", tau=pm.Gamma("tau", 1, 1), shape=GROUPS)[group]),
    "deterministic": lambda: normal(pm.Deterministic("u", pm.HalfNormal("sd") * standard())[group]),
    "log scale": lambda: normal((pt.exp(pm.Normal("log_sd")) * standard())[group]),
    "variance": lambda: normal(standard()[group] * pt.sqrt(pm.HalfNormal("var"))),
    "divided": lambda: normal(standard()[group] / pt.sqrt(pm.Gamma("tau", 1, 1))),
    "one-hot": lambda: normal(by_group @ standard() * pm.Uniform("sd", 0, 10)),
    "dims": lambda: with_dims(pmd.Normal("u", 0, pmd.HalfNormal("sd"), dims="group")),
    "dims, scaled": lambda: with_dims(pmd.Normal("z", dims="group") * pmd.HalfNormal("sd")),
    "scalars": in_a_loop,
    "shares": by_shares,
}

SLOPES = {
    "centred": lambda: normal(sloped(pm.MvNormal("u", 0, chol=cholesky(), shape=(GROUPS, 2)))),
    "chol @ z": lambda: normal(sloped((cholesky() @ standard(shape=(2, GROUPS))).T)),
    "einsum": lambda: normal(
        sloped(pt.einsum("ij,gj->gi", cholesky(), standard(shape=(GROUPS, 2))))
    ),
    "correlation": by_correlation,
}


def test_three_groups_pooled_partly_and_not_at_all():
    def declare():
        means = pm.Normal("means", pm.Normal("mu"), pm.HalfNormal("tau"), shape=3)
        pm.Normal("y", means[[0, 0, 1, 1, 2, 2]], pm.HalfNormal("s"), observed=[1, 3, 4, 6, 8, 10])

    partial, fixed = fit(declare), fit(declare, latent=[])
    assert (partial.log_likelihood, partial.k) == (pytest.approx(-13.75333, abs=1e-5), 3)
    assert (fixed.log_likelihood, fixed.k) == (pytest.approx(-8.51363, abs=1e-5), 4)
    assert "'means' are integrated out exactly" in partial.notes[0]


@pytest.mark.parametrize("spelling", INTERCEPTS)
def test_random_intercepts(spelling, intercepts):
    found = fit(INTERCEPTS[spelling])
    assert found.log_likelihood == pytest.approx(intercepts.llf, abs=1e-6)
    assert (found.k, found.n, found.status, found.pointwise.size) == (4, ROWS, "ok", GROUPS)


@pytest.mark.parametrize("spelling", SLOPES)
def test_correlated_slopes(spelling, slopes):
    found = fit(SLOPES[spelling])
    assert found.log_likelihood == pytest.approx(slopes.llf, abs=1e-5)
    assert (found.k, found.status) == (6, "ok")


@pytest.mark.parametrize("seed", [0, 1, 17])
def test_a_scale_at_zero_is_left_when_there_is_no_global_search(seed, monkeypatch):
    """From a start far from the data, one ascent ends some 50 nats short, with no intercepts."""
    monkeypatch.setattr("pymc_occam.marginal.likelihood._SEARCH_WIDTH", 0)
    rng, (subject, day) = np.random.default_rng(seed), np.divmod(np.arange(1000), 10)
    covariance = [10, -100, 100][seed % 3]
    lines = rng.multivariate_normal([250, 10], [[600, covariance], [covariance, 35]], 100)
    times = lines[subject, 0] + lines[subject, 1] * day + rng.normal(0, 25, 1000)
    with pm.Model() as model:
        sd = pm.Exponential.dist([0.05, 1][seed % 2])
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=sd)
        b = pm.Normal("beta", 0, 300, shape=2) + pm.Normal("z", shape=(100, 2)) @ chol.T
        pm.Normal("y", b[subject, 0] + b[subject, 1] * day, pm.HalfNormal("s", 50), observed=times)
    columns = sm.add_constant(day)
    peer = sm.MixedLM(times, columns, subject, columns).fit(reml=False)
    assert oc.fit(model).log_likelihood == pytest.approx(peer.llf, abs=0.01)


def test_estimates_and_conditional_modes(intercepts):
    found = fit(lambda: normal(pm.Normal("u", 0, pm.HalfNormal("sd"), dims="group")[group]))
    modes = [intercepts.random_effects[i].iloc[0] for i in range(GROUPS)]
    np.testing.assert_allclose(found.estimate["u"], modes, atol=1e-4)
    assert found.estimate["u"].coords["group"].values[0] == "g0"
    assert found.estimate["sd"] ** 2 == pytest.approx(intercepts.cov_re[0, 0], rel=1e-4)
    summary = found.summary()
    assert list(summary.index) == ["sd", "beta[0]", "beta[1]", "sigma"]
    np.testing.assert_allclose(summary["se"].iloc[1:3], intercepts.bse_fe, rtol=1e-3)
    errors = [intercepts.random_effects_cov[i].iloc[0, 0] ** 0.5 for i in range(GROUPS)]
    np.testing.assert_allclose(found.summary("u")["se"], errors, rtol=1e-3)


def test_conditional_errors_of_a_function_of_crossed_effects():
    def declare():
        normal(pm.Deterministic("both", centred()[group] + centred("v", ITEMS)[item]))

    found = fit(declare)
    sd_u, sd_v, sigma = (found.estimate[name].item() for name in ("sd_u", "sd_v", "sigma"))
    loadings = np.hstack([sd_u * by_group, sd_v * by_item])
    inner = np.linalg.inv(np.eye(GROUPS + ITEMS) + loadings.T @ loadings / sigma**2)
    expected = np.diag(loadings @ inner @ loadings.T) ** 0.5
    np.testing.assert_allclose(found.summary("both")["se"], expected, rtol=1e-6)


def test_bambi():
    data = pd.DataFrame({"y": y, "x": x, "g": group.astype(str)})
    model = bmb.Model("y ~ x + (x | g)", data)
    expected = gaussian_supremum(by_group @ by_group.T, by_group @ by_group.T * np.outer(x, x))
    found = oc.fit(model)
    assert (found.log_likelihood, found.k) == (pytest.approx(expected, abs=1e-5), 5)
    assert found.estimate["x|g"].shape == (GROUPS,)
    named = oc.fit(oc.Candidate(model, latent=["1|g", "x|g"]))
    assert named.log_likelihood == pytest.approx(expected, abs=1e-5)


def nested(parents):
    parent = parents[np.arange(GROUPS * ITEMS) // ITEMS]
    normal(pm.Normal("child", parent, pm.HalfNormal("sd"))[group * ITEMS + item])


def less_their_mean():
    u = centred()
    normal((u - u.mean())[group])


SAME_GROUP, SAME_ITEM = by_group @ by_group.T, by_item @ by_item.T
ZERO_SUM = SAME_GROUP - 1 / GROUPS
WAVES = np.cos(np.outer(x, np.arange(1, 7)))
STRUCTURES = {
    "crossed": (
        lambda: normal(centred()[group] + centred("v", ITEMS)[item]),
        [SAME_GROUP, SAME_ITEM],
        1,
    ),
    "nested": (lambda: nested(centred()), [SAME_GROUP, SAME_GROUP * SAME_ITEM], GROUPS),
    "nested, both spellings": (
        lambda: nested(pm.HalfNormal("s") * standard()),
        [SAME_GROUP, SAME_GROUP * SAME_ITEM],
        GROUPS,
    ),
    "zero sum": (
        lambda: normal(pm.ZeroSumNormal("u", pm.HalfNormal("sd"), shape=GROUPS)[group]),
        [ZERO_SUM],
        1,
    ),
    "zero sum, scaled": (
        lambda: normal(pm.HalfNormal("sd") * pm.ZeroSumNormal("z", shape=GROUPS)[group]),
        [ZERO_SUM],
        1,
    ),
    "zero sum, two axes": (
        lambda: normal(
            centred()[group]
            + pm.ZeroSumNormal("w", pm.HalfNormal("sd"), shape=(GROUPS, 2), n_zerosum_axes=2)[
                group, 1 * (x > 0)
            ]
        ),
        [SAME_GROUP, ZERO_SUM * (np.equal.outer(x > 0, x > 0) - 1 / 2)],
        1,
    ),
    "less their mean": (less_their_mean, [ZERO_SUM], 1),
    "ridge": (
        lambda: normal(np.hstack([by_item, WAVES]) @ centred(shape=12)),
        [SAME_ITEM + WAVES @ WAVES.T],
        1,
    ),
    "cumulative": (
        lambda: normal((pm.HalfNormal("sd") * standard().cumsum())[group]),
        [np.minimum.outer(group, group) + 1.0],
        1,
    ),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_effects_that_tie_groups(name):
    declare, kernels, units = STRUCTURES[name]
    found = fit(declare)
    assert found.log_likelihood == pytest.approx(gaussian_supremum(*kernels), abs=1e-5)
    assert (found.k, found.pointwise.size) == (3 + len(kernels), units)
    assert "exactly" in found.notes[0]


TIMES = np.arange(25.0)
SERIES = np.sin(TIMES / 4) + 0.3 * x[:25]


def covariance():
    return pm.HalfNormal("eta") ** 2 * pm.gp.cov.ExpQuad(1, pm.Gamma("length", 5, 1))


def walk_from_a_parameter(size):
    return pm.GaussianRandomWalk("f", 0, pm.HalfNormal("t"), init_dist=pm.Normal.dist(), shape=size)


def steps_from_an_intercept(size):
    steps = pm.HalfNormal("t") * pm.Normal("z", shape=size - 1)
    return pm.Normal("a") + pt.concatenate([[0.0], steps.cumsum()])


@pytest.mark.parametrize(
    ("level", "size", "noise", "seed"),
    [
        (walk_from_a_parameter, 6, 0.05, 1),
        (walk_from_a_parameter, 6, 0.5, 5),
        (steps_from_an_intercept, 5, 0.3, 5),
        (steps_from_an_intercept, 15, 0.3, 0),
    ],
)
def test_the_spike_at_a_series_first_value_is_no_maximum(level, size, noise, seed):
    rng = np.random.default_rng(seed)
    series = rng.normal(size=size).cumsum() + noise * rng.normal(size=size)
    with pytest.raises(oc.FitError, match="rises without limit"):
        fit(lambda: pm.Normal("y", level(size), pm.HalfNormal("s"), observed=series))


def test_latent_processes_match_their_marginal_forms():
    def observe(f):
        pm.Normal("y", f, pm.HalfNormal("s"), observed=SERIES)

    def marginal():
        process = pm.gp.Marginal(cov_func=covariance())
        process.marginal_likelihood("y", TIMES[:, None], SERIES, pm.HalfNormal("s"))

    exact = fit(marginal).log_likelihood
    latent = fit(lambda: observe(pm.gp.Latent(cov_func=covariance()).prior("f", TIMES[:, None])))
    basis = fit(
        lambda: observe(pm.gp.HSGP([20], c=3.0, cov_func=covariance()).prior("f", TIMES[:, None]))
    )
    assert (latent.log_likelihood, latent.k) == (pytest.approx(exact, abs=1e-4), 3)
    assert (basis.log_likelihood, basis.k) == (pytest.approx(exact, abs=0.02), 3)

    def walk_marginal():
        cov = pm.HalfNormal("step") * (1 + np.minimum.outer(TIMES, TIMES))
        pm.MvNormal("y", pm.Normal("first"), cov + pm.HalfNormal("s") * np.eye(25), observed=SERIES)

    def series(first):
        step = pm.HalfNormal("step")
        observe(pm.GaussianRandomWalk("f", 0, step, init_dist=first(step), shape=25))

    # So short a series has no maximum but the spike at which its start meets the first value.
    with pytest.raises(oc.FitError, match="one step from a parameter"):
        fit(lambda: series(lambda _: pm.Normal.dist(0, 2)))
    walk = fit(lambda: series(lambda step: pm.Normal.dist(pm.Normal("start"), step)))
    assert walk.log_likelihood == pytest.approx(fit(walk_marginal).log_likelihood, abs=1e-5)


@pytest.mark.parametrize("scale", [lambda: pm.HalfNormal("sd"), lambda: pt.exp(pm.Normal("sd"))])
def test_variance_at_zero(scale):
    rich = np.column_stack([x, by_group])
    flat = y - rich @ np.linalg.lstsq(rich, y)[0]
    found = fit(lambda: normal(pm.Normal("u", 0, scale(), shape=GROUPS)[group], flat))
    assert found.log_likelihood == pytest.approx(sm.OLS(flat, design).fit().llf, abs=1e-6)
    assert (found.k, found.status) == (4, "boundary")
    np.testing.assert_allclose(found.estimate["u"], 0, atol=1e-6)
    assert "'sd'" in found.notes[1]
    assert not any("widen" in note for note in found.notes)


def test_another_bound_keeps_its_note_beside_a_variance_at_zero():
    flat = y - by_group @ np.linalg.lstsq(by_group, y)[0]

    def declare():
        u = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=GROUPS)
        pm.Normal("y", u[group], pm.Uniform("noise", 50, 60), observed=flat)

    [held] = [note for note in fit(declare).notes if "widen" in note]
    assert "'noise'" in held
    assert "'sd'" not in held


def test_a_variance_that_cannot_be_told_from_the_noise_is_not_counted():
    found = fit(lambda: normal(centred(shape=ROWS)))
    assert found.log_likelihood == pytest.approx(sm.OLS(y, design).fit().llf, abs=1e-6)
    assert (found.k, found.pointwise.dims) == (3, ("row",))


@pytest.mark.parametrize(("shift", "unit"), [(1e8, 1e3), (0.0, 1e-6)])
def test_units_do_not_matter(shift, unit, intercepts):
    found = fit(lambda: normal(centred()[group], shift + unit * y))
    assert found.log_likelihood + ROWS * np.log(unit) == pytest.approx(intercepts.llf, abs=1e-5)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_missing_rows_and_an_empty_group():
    kept = (group != 3) & (np.arange(ROWS) % 10 > 0)
    found = oc.fit(build(lambda: normal(centred()[group], np.where(kept, y, np.nan))))
    expected = sm.MixedLM(y[kept], design[kept], group[kept]).fit(reml=False, gtol=1e-8).llf
    assert found.log_likelihood == pytest.approx(expected, abs=1e-6)
    assert (found.n, found.pointwise.size, found.estimate["u"][3]) == (kept.sum(), GROUPS - 1, 0)
