"""A decision for each group, against `compare` on a model of each group alone."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc import HalfNormal, Normal, Uniform
from scipy import stats
from scipy.special import softmax

import pymc_occam as oc
from models import built
from pymc_occam.selection import group_fits, groups
from pymc_occam.selection.population import population

RNG = np.random.default_rng(0)
PEOPLE = ["a", "b", "c"]
X = np.linspace(-1, 1, 12)
Y = RNG.normal(np.outer([0, 2, 0.5], X), 1)
COUNTS = np.array([[[3, 9, 8], [12, 5, 3]], [[1, 4, 15], [14, 6, 0]], [[7, 7, 6], [6, 7, 7]]])
CHOICES, REWARDS = RNG.integers(2, size=(3, 8)), RNG.integers(2, size=(3, 8, 2)) * 1.0


def coins(who, own):
    pm.Binomial(
        "y", 20, Uniform("p", 0.5, 1, **own()), observed=np.array([9, 14, 20])[who], **own()
    )


def lines(who, own):
    mean = Normal("a", **own())[..., None] + Normal("b", **own())[..., None] * X
    pm.Deterministic("slope", 2 * pm.modelcontext(None)["b"], **own())
    Normal("y", mean, HalfNormal("s", **own())[..., None], observed=Y[who], **own("x"))


def ratings(who, own):
    shape = np.shape(np.arange(3)[who])
    rising = {
        "transform": pm.distributions.transforms.ordered,
        "initval": np.tile([0.0, 1], (*shape, 1)),
    }
    cuts, mean = Normal("c", **rising, **own("cut")), HalfNormal("d", **own())
    for i, cdf in enumerate(map(pm.math.invprobit, (cuts - mean[..., None], cuts))):
        p = pt.diff(pt.concatenate([np.zeros((*shape, 1)), cdf, np.ones((*shape, 1))], axis=-1))
        pm.Multinomial(f"y{i}", 20, p, observed=COUNTS[who, i], **own("rating"))


def simplexes(who, own):
    p = pm.Dirichlet("p", np.ones(3), **own("rating"))
    pm.Multinomial("y", 20, p, observed=COUNTS[who, 0], **own("rating"))


def censored(who, own):
    scale = pm.Truncated("s", pm.Gamma.dist(2, 1), 0.1, 9, **own())[..., None]
    base = pm.Weibull.dist(HalfNormal("k", **own())[..., None], scale)
    pm.Censored("y", base, None, 2.0, observed=np.minimum(np.exp(Y), 2)[who], **own("x"))


def inflated(who, own):
    arguments = (Uniform("psi", **own())[..., None], HalfNormal("mu", **own())[..., None])
    pm.ZeroInflatedPoisson("y", *arguments, observed=np.exp(Y).astype(int)[who], **own("x"))


def shifted(who, own):
    def dist(mu, shift, size):
        return shift + pm.LogNormal.dist(mu, 0.5, size=size)

    arguments = (Normal("mu", **own())[..., None], Uniform("t", 0, 0.9, **own())[..., None])
    pm.CustomDist("y", *arguments, dist=dist, observed=1 + np.exp(Y / 3)[who], **own("x"))


def series(who, own):
    rho, start = Normal("r", **own())[..., None], Normal.dist()
    pm.AR(
        "y", rho, HalfNormal("s", **own()), init_dist=start, ar_order=1, observed=Y[who], **own("x")
    )


def redundant(who, own):
    p = Uniform("a", **own()) * Uniform("b", **own())
    pm.Binomial("y", 20, p, observed=np.array([9, 14, 3])[who], **own())


def lagged(who, own):
    states = pm.Data("states", CHOICES[who])
    stay, go = (Uniform(name, **own())[..., None] for name in ("stay", "go"))
    pm.Bernoulli(
        "y", pt.switch(states[..., :-1], stay, go), observed=states[..., 1:], **own("step")
    )


def learners(who, own):
    def learn(choice, paid, q, rate):
        own = (pt.arange(3), choice) if choice.ndim else choice
        return q[own].inc(rate * (paid[own] - q[own]))

    choices, paid = pm.Data("choices", CHOICES[who]), np.moveaxis(REWARDS[who], -2, 0)
    start, rate = pt.constant(np.full(paid.shape[1:], 0.5)), Uniform("rate", **own())
    q = pytensor.scan(learn, [choices.T, pt.constant(paid)], [start], [rate], return_updates=False)
    lead = pt.concatenate([start[None], q[:-1]]) @ np.array([-1.0, 1.0])
    pm.Bernoulli(
        "y", logit_p=(Uniform("beta", 0, 8, **own()) * lead).T, observed=choices, **own("trial")
    )


COORDS = {"x": X, "cut": [0, 1], "rating": [0, 1, 2], "trial": range(8), "step": range(7)}


def everyone(declare):
    return built(
        lambda: declare(slice(None), lambda *x: {"dims": ("person", *x)}),
        coords=COORDS | {"person": PEOPLE},
    )


def alone(declare, who):
    return built(lambda: declare(who, lambda *x: {"dims": x}), coords=COORDS)


@pytest.mark.parametrize(
    ("declare", "penalty"),
    [
        (coins, "nml"),
        (lines, "tic"),
        (lines, "cv"),
        (ratings, "bic"),
        (simplexes, "nml"),
        (censored, "aicc"),
        (inflated, "aic"),
        (shifted, "aic"),
        (series, "snml"),
        (redundant, "aic"),
        (lagged, "nml"),
        (learners, "bic"),
    ],
)
def test_each_group_has_what_its_own_model_gives(declare, penalty):
    result = oc.compare_each(
        {"m": everyone(declare)}, "person", penalty=penalty, draws=50, random_seed=1
    )
    for who in (1, 2):
        expected = oc.compare({"m": alone(declare, who)}, penalty=penalty, draws=50, random_seed=1)
        assert result.each.m[PEOPLE[who]] == pytest.approx(expected.table.utility["m"], abs=1e-4)
    found, columns = result["c"], ["utility", "se", "k"]
    assert (found.n, found.unit) == (expected.n, expected.unit)
    np.testing.assert_allclose(found.table[columns], expected.table[columns], atol=2e-3)
    assert list(found.fits["m"].summary().index) == list(expected.fits["m"].summary().index)
    # The other groups are not computed along with it.
    width = found.fits["m"].likelihood.width
    assert width <= expected.fits["m"].likelihood.width or declare is lagged


def long_models(frame):
    codes, labels = pd.factorize(frame.person)
    models = {}
    for name in ("level", "line"):
        with pm.Model(coords={"person": labels}) as models[name]:
            mean = Normal("a", dims="person")[codes]
            if name == "line":
                mean += (np.eye(3)[codes] * frame.x.to_numpy()[:, None]) @ Normal(
                    "b", dims="person"
                )
            Normal("y", mean, HalfNormal("s", dims="person")[codes], observed=frame.y.to_numpy())
    return models


@pytest.fixture(scope="module")
def frame():
    table = pd.DataFrame({"person": np.repeat(PEOPLE, 12), "x": np.tile(X, 3), "y": Y.ravel()})
    return table.iloc[:-3].sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def result(frame):
    return oc.compare_each(
        long_models(frame), frame.person, penalty="bic", draws=100, random_seed=1
    )


def test_long_ragged_data_against_least_squares(frame, result, monkeypatch):
    for person, rows in frame.groupby("person"):
        for degree, name in enumerate(("level", "line")):
            residuals = rows.y - np.polyval(np.polyfit(rows.x, rows.y, degree), rows.x)
            score = stats.norm.logpdf(residuals, 0, residuals.std(ddof=0)).sum()
            penalty = (degree + 2) / 2 * np.log(len(rows))
            assert result.each.loc[person, name] == pytest.approx(score - penalty)
        assert result.estimates["level"].a.sel(person=person) == pytest.approx(
            rows.y.mean(), abs=1e-4
        )
    assert result.table.utility.to_dict() == pytest.approx(result.each.sum().to_dict())
    assert result.table.wins.to_dict() == result.best.value_counts().to_dict()
    monkeypatch.setattr(group_fits, "_fit_alone", pytest.fail)
    by_dim = oc.compare_each(long_models(frame), "person").with_penalty("bic")
    pd.testing.assert_frame_equal(by_dim.each.sort_index(), result.each.sort_index())
    assert by_dim["b"].fits["line"].likelihood.hints.unimodal


def test_missing_values_and_a_fit_that_fails():
    y = Y.copy()
    y[0, 5:], y[2] = np.nan, 1.0
    with pm.Model(coords={"person": PEOPLE, "x": X}) as model:
        mean, scale = Normal("m", dims="person"), HalfNormal("s", dims="person")
        with pytest.warns(pm.exceptions.ImputationWarning):
            Normal("y", mean[:, None], scale[:, None], observed=y, dims=("person", "x"))
    result = oc.compare_each({"m": model}, "person", penalty="none")
    assert result.each.m["a"] == pytest.approx(
        stats.norm.logpdf(y[0, :5], *stats.norm.fit(y[0, :5])).sum()
    )
    assert (result["a"].n, result.best["c"], result["c"].best) == (5, None, None)
    assert np.isnan([result.each.m["c"], result.estimates["m"].s[2]]).all()
    assert result.table.wins["m"] == 2
    assert any("1 of 3 groups (c)" in note and "without limit" in note for note in result.notes)


def test_groups_with_one_design_share_one_penalty(monkeypatch):
    calls, penalty_of = [], groups.penalty_of
    monkeypatch.setattr(groups, "penalty_of", lambda *x: calls.append(x) or penalty_of(*x))
    x = np.array([[0, 1, 2], [2, 0, 1], [0, 1, 3], [0, 1, 2]])
    y = np.array([[0, 1, 1], [1, 1, 0], [0, 1, 1], [0, 0, 0]])
    model = built(
        lambda: pm.Bernoulli("y", logit_p=Uniform("b", -2, 2, shape=(4, 1)) * x, observed=y)
    )
    result = oc.compare_each({"m": model}, range(4), penalty="nml")
    assert len(calls) == 2
    for i, penalty in enumerate(result.with_penalty("none").each.m - result.each.m):
        own = built(
            lambda i=i: pm.Bernoulli("y", logit_p=Uniform("b", -2, 2) * x[i], observed=y[i])
        )
        assert penalty == pytest.approx(oc.complexity(own).value, abs=1e-6)


def test_a_constraint_within_each_group():
    with pm.Model(coords={"person": PEOPLE}) as model:
        low, high = Uniform("low", dims="person", initval=[0.3] * 3), Uniform("high", dims="person")
        pm.Potential("order", pt.switch(low <= high, 0, -np.inf))
        pm.Binomial("first", 10, low, observed=[2, 8, 5], dims="person")
        pm.Binomial("second", 10, high, observed=[6, 4, 9], dims="person")
    candidate = oc.Candidate(model, potentials={"order": "constraint"})
    result = oc.compare_each({"m": candidate}, "person", penalty="none")
    expected = stats.binom.logpmf(
        [[2, 6], [8, 4], [5, 9]], 10, [[0.2, 0.6], [0.6, 0.6], [0.5, 0.9]]
    )
    np.testing.assert_allclose(result.each.m, expected.sum(axis=1), atol=1e-5)


def test_a_column_of_a_bambi_model(frame, result):
    bambi = pytest.importorskip("bambi")
    model = bambi.Model(bambi.Formula("y ~ 0 + person", "sigma ~ 0 + person"), frame)
    found = oc.compare_each({"m": model}, "person", penalty="bic").each.m
    assert found.to_dict() == pytest.approx(result.each.level.to_dict())


def test_the_frequencies_against_quadrature_and_a_dirichlet():
    utility, share = RNG.normal(size=(25, 2)) * 2, np.linspace(0, 1, 2000)
    weights = softmax(np.log(np.exp(utility) @ [share, 1 - share]).sum(axis=0))
    found = population(utility)
    assert found.frequency[0] == pytest.approx(weights @ share, abs=0.003)
    assert found.exceedance[0] == pytest.approx(weights @ (share > 0.5), abs=0.008)
    wins = np.array([9, 7, 2, 0])
    found = population(np.where(np.repeat(np.eye(4), wins, axis=0), 0, -np.inf))
    assert found.frequency == pytest.approx((wins + 1) / 22, abs=0.003)
    leaders = RNG.dirichlet(wins + 1, 100_000).argmax(axis=1)
    assert found.exceedance == pytest.approx(np.bincount(leaders, minlength=4) / 1e5, abs=0.01)


def test_the_saved_form(result, tmp_path):
    result.to_datatree().to_netcdf(tmp_path / "people.nc")
    saved = oc.from_datatree(tmp_path / "people.nc")
    assert repr(saved) == repr(result)
    pd.testing.assert_frame_equal(saved.with_penalty("aic").each, result.with_penalty("aic").each)
    assert saved.estimates["line"].equals(result.estimates["line"])
    pd.testing.assert_frame_equal(saved["b"].table, result["b"].table, atol=1e-4)
    assert saved["b"].with_penalty("aic").fits["line"].estimate.b == result.estimates["line"].b.sel(
        person="b"
    )
    with pytest.raises(oc.UnsupportedModelError, match="needs the models"):
        saved.with_penalty("tic")
    tree = result.to_datatree()
    del tree["evidence"]
    with pytest.raises(oc.OccamError, match="damaged"):
        oc.from_datatree(tree)
    assert pickle.loads(pickle.dumps(result))["b"].best == result.best["b"]


@pytest.mark.parametrize("backend", ["matplotlib", "bokeh", "plotly"])
def test_the_plot(result, backend):
    weights = oc.plot_each(result, backend=backend).data.weight
    assert weights.sel(group="b", model="line") == pytest.approx(softmax(result.each.loc["b"])[1])


def test_the_page_keeps_labels_as_text():
    labels = [f"<b>{i}</b>" for i in range(60)]
    models = {
        "<i>": built(
            lambda: pm.Binomial("y", 9, Uniform("p", shape=60), observed=np.arange(60) % 9)
        )
    }
    models["fair"] = built(lambda: pm.Binomial("y", 9, 0.5, observed=np.arange(60) % 9))
    result = oc.compare_each(models, labels)
    page = result.to_html()
    assert "&lt;b&gt;59&lt;/b&gt;" in page
    assert "<i>" not in page + result._repr_html_()
    assert "exceedance" in page


def test_refusals(result):
    coords = {"person": PEOPLE, "x": X}

    def refused(mean, scale, match, by="person", error=oc.UnsupportedModelError, **options):
        with pm.Model(coords=coords) as model:
            Normal("y", mean()[..., None], scale()[..., None], observed=Y, dims=("person", "x"))
        with pytest.raises(error, match=match):
            oc.compare_each({"m": model}, by, **options)

    own, scales = lambda: Normal("m", dims="person"), lambda: HalfNormal("s", dims="person")
    refused(own, lambda: HalfNormal("s"), "Model 'm': 's' is shared")
    refused(lambda: Normal("m", Normal("top"), dims="person"), scales, "'m' depends on 'top'")
    refused(lambda: Normal("z", dims="person") * HalfNormal("tau"), scales, "'tau' is shared")
    refused(own, scales, "is shared", by="x")
    refused(own, scales, "which rows belong", by="subject", error=ValueError)
    refused(own, scales, "by has 2 values", by=[0, 1], error=ValueError)
    refused(own, scales, "for posteriors", error=ValueError, penalty="loo")
    with pytest.raises(KeyError, match="no group 'z'"):
        result["z"]


def test_peaks_at_each_persons_own_place_are_found_in_the_batch(caplog):
    x, places = np.linspace(10, 50, 25), np.linspace(14, 46, 12)
    y = np.random.default_rng(1).normal(3 * np.exp(-((x - places[:, None]) ** 2) / 18), 0.3)
    with pm.Model(coords={"person": range(12), "x": x}) as model:
        at, height = (Normal(name, dims="person")[:, None] for name in ("at", "height"))
        Normal("y", height * pt.exp(-((x - at) ** 2) / 18), 0.3, observed=y, dims=("person", "x"))
    with caplog.at_level("INFO", group_fits.__name__):
        found = oc.compare_each({"m": model}, "person", penalty="none").each["m"]
    shapes = np.exp(-((x - np.linspace(10, 50, 8001)[:, None]) ** 2) / 18)
    explained = ((y @ shapes.T) ** 2 / np.sum(shapes**2, axis=1)).max(axis=1) / 0.18
    np.testing.assert_allclose(
        found, stats.norm(0, 0.3).logpdf(y).sum(axis=1) + explained, atol=1e-3
    )
    assert "12 of 12" not in caplog.text


def test_a_redundant_parameter_is_no_boundary():
    i, j = np.triu_indices(4, 1)
    chosen = np.random.default_rng(1).binomial(20, 0.5, (3, 6))
    with pm.Model(coords={"person": PEOPLE, "option": range(4), "pair": range(6)}) as model:
        value = Normal("value", dims=("person", "option"))
        logit = value[:, i] - value[:, j]
        pm.Binomial("y", 20, logit_p=logit, observed=chosen, dims=("person", "pair"))
    result = oc.compare_each({"m": model}, "person")
    assert result["a"].fits["m"].k == 3
    assert not result.notes


def test_what_is_missing_is_noted_and_a_bound_is_exact():
    with pm.Model(coords={"person": PEOPLE, "block": range(2)}) as model:
        p, seen = Uniform("p", dims="person"), np.array([[0, 0], [np.nan, np.nan], [3, np.nan]])
        pm.Binomial("y", 5, p[:, None], observed=seen, dims=("person", "block"))
    result = oc.compare_each({"m": model}, "person")
    notes = " ".join(oc.from_datatree(result.to_datatree()).notes)
    assert "no observation are left out: 1, such as b" in notes
    assert "Missing values of 'y' are left out: 3" in notes
    assert result.estimates["m"]["p"][0] == 0


def test_an_unchecked_likelihood_beside_a_checked_one_has_no_winner():
    hits, people = np.array([3, 9, 14]), {"person": PEOPLE}
    with pm.Model(coords=people) as checked:
        pm.Binomial("y", 20, Uniform("p", dims="person"), observed=hits, dims="person")
    with pm.Model(coords=people) as kernel:
        p = Uniform("p", dims="person")
        pm.Potential("y", hits * pt.log(p) + (20 - hits) * pt.log1p(-p), dims="person")
    kernel = oc.Candidate(kernel, potentials={"y": "likelihood"})
    result = oc.compare_each({"checked": checked, "kernel": kernel}, "person")
    assert result.best.isna().all()
    assert result["a"].best is None
    assert "could not be checked" in str(result)
