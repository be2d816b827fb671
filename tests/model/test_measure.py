"""Scores are on one measure: masses, subspaces and missing constants, however they are written."""

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from arviz_base import from_dict
from scipy import stats

import pymc_occam as oc
from pymc_occam.core.observed import Kind
from pymc_occam.pymc_model.read import read_likelihood

N, H = pm.Normal, pm.HalfNormal
rng = np.random.default_rng(0)
X = rng.normal(size=60)
REAL = 1 + X + rng.normal(size=60)
POSITIVE = rng.lognormal(0, 0.6, 60)
PILED = POSITIVE * (rng.random(60) < 0.7)
COUNTS = rng.poisson(3, 60)
EVENT = rng.random(60) < 0.7
LIMIT = np.where(EVENT, np.inf, POSITIVE)
SHARES = rng.dirichlet([4, 6, 3], 40)
CONTRASTS = SHARES - 1 / 3


def model(build, **options):
    with pm.Model(coords={"i": range(60)}) as built:
        build()
    roles = dict.fromkeys((potential.name for potential in built.potentials), "likelihood")
    return oc.Candidate(built, potentials=roles, **options)


def gap(*builds):
    models = [x if isinstance(x, oc.Candidate) else model(x) for x in builds]
    utility = oc.compare(dict(enumerate(models)), draws=1, progressbar=False).table["utility"]
    return utility[0] - utility[1]


def custom(logp, y, *priors, **options):
    def build():
        parameters = [prior(f"p{i}") for i, prior in enumerate(priors or (N, H))]
        pm.CustomDist("y", *parameters, logp=logp, observed=y, **options)

    return build


def share(name):
    return pm.Beta(name, 1, 1)


def normal(y, m, s):
    return pm.logp(N.dist(m, s), y)


def kernel(y, m, s):
    return -0.5 * ((y - m) / s) ** 2 - pt.log(s)


def poisson(y, m):
    return y * pt.log(m) - m - pt.gammaln(y + 1)


def survival(dist, y):
    return pt.log1mexp(pm.logcdf(dist, y))


def plain(y):
    return lambda: N("y", N("m"), H("s"), observed=y)


def tobit():
    pm.Censored("y", N.dist(N("m"), H("s")), 0, None, observed=PILED)


def hurdle():
    pm.HurdleLogNormal("y", share("p"), N("m"), H("s"), observed=PILED)


def weibull():
    pm.Censored("y", pm.Weibull.dist(H("k"), H("s")), None, LIMIT, observed=POSITIVE)


def weibull_terms(t, k, s):
    return EVENT * (pt.log(k / s) + (k - 1) * pt.log(t / s)) - (t / s) ** k


def hurdle_terms(is_zero):
    def logp(y, p, m, s):
        positive = pt.log(p) + pm.logp(pm.LogNormal.dist(m, s), y + PILED.max() * is_zero(y))
        return pt.switch(is_zero(y), pt.log1p(-p), positive)

    return custom(logp, PILED, share, N, H)


def dims_tobit():
    y = pmd.as_xtensor(PILED, dims=("i",))
    base = pmd.Normal.dist(pmd.Normal("m"), pmd.HalfNormal("s"))
    pmd.Censored("y", base, lower=0, observed=y, dims="i")


def spike_and_normal():
    p = share("p")
    parts = [pm.DiracDelta.dist(0.0), N.dist(N("m"), H("s"))]
    pm.Mixture("y", [1 - p, p], parts, observed=PILED)


def capped_poisson():
    pm.Censored("y", pm.Poisson.dist(H("m")), None, 4, observed=np.minimum(COUNTS, 4))


def capped_terms(y, m):
    return pt.switch(y >= 4, survival(pm.Poisson.dist(m), 3), poisson(y, m))


def rounded_terms(y, m, s):
    return pt.log(pm.math.invprobit((y + 0.5 - m) / s) - pm.math.invprobit((y - 0.5 - m) / s))


def dirichlet():
    pm.Dirichlet("y", H("a", shape=3), observed=SHARES)


def dirichlet_terms(y, a):
    return ((a - 1) * pt.log(y) - pt.gammaln(a)).sum(-1) + pt.gammaln(a.sum(-1))


def vectors(logp, y):
    return custom(logp, y, lambda name: H(name, shape=3), signature="(k)->(k)")


def smoothing(score):
    def logp(y, rate, s):
        def step(y, level, rate, s):
            return level + rate * (y - level), score(y, level, s)

        given = [rate.ravel()[0], s.ravel()[0]]
        return pytensor.scan(step, [y], [pt.zeros(()), None], given, return_updates=False)[1]

    return logp


NEARNESS = np.exp(-np.abs(X[:, None] - X)) + np.eye(60)


def process(y, s):
    s = s.ravel()[0]
    return -y @ np.linalg.inv(NEARNESS) @ y / s / 2 - 30 * pt.log(s)


def learning(as_potential):
    def build():
        def step(choice, reward, q, rate):
            return q[choice].inc(rate * (reward - q[choice]))

        choices, start = pm.Data("choices", COUNTS % 3), [pt.zeros(3, dtype="float64")]
        q = pytensor.scan(
            step, [choices, pt.as_tensor(X)], start, [share("rate")], return_updates=False
        )[:-1]
        if as_potential:
            pm.Potential("y", pt.special.log_softmax(q, axis=1)[np.arange(59), choices[1:]].sum())
        else:
            pm.Categorical("y", logit_p=q, observed=COUNTS[1:] % 3)

    return build


def ordered_probit():
    cuts, eta, y = pt.constant([-np.inf, -0.5, 0.5, np.inf]), N("b") * X, COUNTS % 3
    upper, lower = (pm.math.invprobit(cuts[i] - eta) for i in (y + 1, y))
    pm.Potential("y", pt.log(upper - lower))


TABLE, SCORES = stats.binom(13, 0.4).pmf(range(14)), np.arange(60) % 12

SAME = {
    "a missing constant in a loop": (
        custom(smoothing(normal), REAL, share, H),
        custom(smoothing(kernel), REAL, share, H),
    ),
    "choices in a Potential with a loop": (learning(False), learning(True)),
    "a long Normal vector": (
        lambda: pm.MvNormal("y", np.zeros(60), H("s") * NEARNESS, observed=REAL),
        custom(process, REAL, H),
    ),
    "a missing constant in short vectors": (
        lambda: pm.MvNormal("y", 0, pt.diag(H("s", shape=3) ** 2), observed=REAL.reshape(-1, 3)),
        vectors(lambda y, s: kernel(y, 0, s).sum(-1) + 1, REAL.reshape(-1, 3)),
    ),
    "hurdle by equality": (hurdle, hurdle_terms(lambda y: pt.eq(y, 0))),
    "hurdle by a threshold": (hurdle, hurdle_terms(lambda y: y < 1e-9)),
    "hurdle by a flag": (hurdle, hurdle_terms(lambda y: PILED == 0)),
    "tobit by a switch": (
        tobit,
        custom(
            lambda y, m, s: pt.switch(y > 0, normal(y, m, s), pm.logcdf(N.dist(m, s), y)), PILED
        ),
    ),
    "tobit with dims": (tobit, dims_tobit),
    "a spike in a mixture": (
        spike_and_normal,
        custom(
            lambda y, p, m, s: pt.switch(pt.eq(y, 0), pt.log1p(-p), pt.log(p) + normal(y, m, s)),
            *(PILED, share, N, H),
        ),
    ),
    "censoring by a flag": (weibull, custom(weibull_terms, POSITIVE, H, H)),
    "censoring in a Potential": (
        weibull,
        lambda: pm.Potential("y", weibull_terms(pm.Data("t", POSITIVE), H("k"), H("s"))),
    ),
    "counts as floats": (
        lambda: pm.Poisson("y", H("m"), observed=COUNTS),
        custom(poisson, COUNTS, H),
    ),
    "integer arithmetic on counts": (
        lambda: pm.Geometric("y", 1 / (1 + N("m", 1)), observed=1 + COUNTS),
        lambda: pm.Potential("y", pm.logp(pm.Geometric.dist(1 / (1 + N("m", 1))), 1 + COUNTS)),
    ),
    "censored counts": (capped_poisson, custom(capped_terms, np.minimum(COUNTS, 4), H)),
    "a table of probabilities": (
        lambda: pm.Categorical("y", pm.Dirichlet("p", np.ones(3)), observed=COUNTS % 3),
        lambda: pm.CustomDist(
            "y",
            pm.Dirichlet("p", np.ones(3)),
            logp=lambda y, p: pt.log(p.ravel()[y]),
            observed=COUNTS % 3,
            dtype="int64",
            signature="(k)->()",
        ),
    ),
    "a longer table, with an unseen outcome": (
        lambda: pm.Categorical("y", TABLE * (p := share("p")) + (1 - p) / 14, observed=SCORES),
        lambda: pm.CustomDist(
            "y",
            TABLE * (p := share("p")) + (1 - p) / 14,
            logp=lambda y, p: pt.log(p.ravel()[y]),
            observed=SCORES,
            dtype="int64",
            signature="(k)->()",
        ),
    ),
    "cutpoints picked by y and y + 1": (
        lambda: pm.OrderedProbit("y", N("b") * X, np.array([-0.5, 0.5]), observed=COUNTS % 3),
        ordered_probit,
    ),
    "truncation with no check": (
        lambda: pm.TruncatedNormal("y", N("m"), H("s"), lower=-2.5, observed=REAL),
        custom(lambda y, m, s: normal(y, m, s) - survival(N.dist(m, s), -2.5), REAL),
    ),
    "a missing constant": (plain(REAL), custom(kernel, REAL)),
    "a missing constant in a Potential": (
        lambda: N("y", N("m") * X, H("s"), observed=REAL),
        lambda: pm.Potential("y", kernel(REAL, N("m") * X, H("s")).sum()),
    ),
    "a Potential with its Jacobian": (
        lambda: pm.LogNormal("y", N("m"), H("s"), observed=POSITIVE),
        lambda: pm.Potential("y", normal(np.log(POSITIVE), N("m"), H("s")) - np.log(POSITIVE)),
    ),
    "a simplex": (dirichlet, vectors(dirichlet_terms, SHARES)),
}


@pytest.mark.parametrize("case", SAME)
def test_equal_models_tie(case):
    assert gap(*SAME[case]) == pytest.approx(0, abs=1e-3)


def tobit_mixture():
    parts = pm.Censored.dist(N.dist(N("m", [-1, 1.0]), H("s")), 0, None)
    pm.Mixture("y", pm.Dirichlet("w", [1, 1.0]), parts, observed=PILED)


def tobit_by_maximum():
    def dist(m, s, size):
        return pt.maximum(N.dist(m, s, size=size), 0)

    pm.CustomDist("y", N("m"), H("s"), dist=dist, observed=PILED)


UNLIKE = {
    "a hurdle": (plain(PILED), SAME["hurdle by equality"][1]),
    "a maximum": (plain(PILED), tobit_by_maximum),
    "censored components": (plain(PILED), tobit_mixture),
    "dims": (plain(PILED), dims_tobit),
    "censoring by a flag": (plain(POSITIVE), SAME["censoring by a flag"][1]),
    "counts as floats": (plain(COUNTS), custom(poisson, COUNTS, H)),
    "rounding": (plain(3 * COUNTS + EVENT), custom(rounded_terms, 3 * COUNTS + EVENT)),
    "counts in a Potential": (
        plain(COUNTS),
        lambda: pm.Potential("y", pm.logp(pm.Poisson.dist(H("m")), COUNTS)),
    ),
    "a wide density on counts": (
        lambda: pm.Poisson("y", H("m"), observed=COUNTS),
        custom(normal, COUNTS),
    ),
    "a zero sum": (plain(CONTRASTS), lambda: pm.ZeroSumNormal("y", H("s"), observed=CONTRASTS)),
    "a simplex": (lambda: pm.Beta("y", H("a"), H("b"), observed=SHARES), dirichlet),
    "a simplex by hand": (plain(SHARES), vectors(dirichlet_terms, SHARES)),
}


@pytest.mark.parametrize("case", UNLIKE)
def test_different_measures_are_not_ranked(case):
    with pytest.raises(oc.IncomparableError, match="density"):
        gap(*UNLIKE[case])


def test_a_singular_normal_is_refused():
    def build():
        pm.MvNormal("y", np.zeros(3), H("s") * (np.eye(3) - 1 / 3), observed=CONTRASTS)

    with pytest.raises(oc.UnsupportedModelError, match="subspace"):
        oc.fit(model(build))


def test_a_density_is_not_added_to_a_mass():
    positive, zeros = PILED[PILED > 0], np.mean(PILED == 0)
    expected = stats.norm(*stats.norm.fit(positive)).logpdf(positive).sum()
    expected -= len(PILED) * stats.bernoulli(zeros).entropy()
    assert oc.fit(model(spike_and_normal)).log_likelihood == pytest.approx(expected)


NO_LAWS = {
    "no log scale": custom(lambda y, m, s: kernel(y, m, s) + pt.log(s), REAL),
    "no factorial": custom(lambda y, m: y * pt.log(m) - m, COUNTS, H, dtype="int64"),
    "no Jacobian": custom(lambda y, m, s: normal(pt.log(y), m, s), POSITIVE),
    "tempered": custom(lambda y, m, s: normal(y, m, s) / 2, REAL),
    "cut off": custom(
        lambda y, m, s: pt.switch(y < 100.1 + REAL.max(), normal(y, m, s), -np.inf), REAL + 100
    ),
    "vectors": vectors(lambda y, s: (-pt.abs(y) / s - pt.log(s)).sum(-1) + 1, REAL.reshape(-1, 3)),
    "least squares": lambda: pm.Potential("y", -((REAL - N("m") * X) ** 2) / H("s")),
    "weights": lambda: pm.Potential("y", POSITIVE * normal(REAL, N("m"), H("s"))),
    "a loop with no log scale": custom(
        smoothing(lambda y, m, s: kernel(y, m, s) + pt.log(s)), REAL, share, H
    ),
    "a long vector with no determinant": custom(
        lambda y, s: process(y, s) + pt.log(s).sum(), REAL, H
    ),
    "truncation by a Potential": lambda: (
        plain(POSITIVE)(),
        pm.Potential("cut", -pm.logcdf(N.dist(-pm.modelcontext(None)["m"], 1), np.zeros(60))),
    ),
    "a Jacobian beside the data": lambda: (
        plain(np.log(POSITIVE))(),
        pm.Potential("jacobian", -pt.log(POSITIVE)),
    ),
}


@pytest.mark.parametrize("case", NO_LAWS)
def test_what_is_no_log_probability_is_refused(case):
    with pytest.raises(oc.UnsupportedModelError, match=r"not normalised|not the log-probability"):
        read_likelihood(model(NO_LAWS[case]))


def by_family(family, y, *priors, **options):
    return custom(lambda y, *x: pm.logp(family(*x), y), y, *priors, **options)


def two_peaks(y, m, s):
    return pt.logaddexp(normal(y, m, s), normal(y, 1e3 * m, s / 100)) - np.log(2)


def autoregression(y, m, s):
    return normal(y, m * pt.concatenate([[0.0], y[:-1]]), s)


AWKWARD = {
    "narrow and far": custom(normal, 1e6 + 1e-3 * REAL),
    "tiny": custom(normal, 1e-12 * REAL),
    "huge": custom(normal, 1e12 * REAL),
    "heavy tails": by_family(lambda m, s: pm.StudentT.dist(0.3, mu=m, sigma=s), REAL**5),
    "infinite at zero": by_family(pm.Gamma.dist, rng.gamma(0.05, 1, 60), H, H),
    "infinite at both ends": by_family(pm.Beta.dist, rng.beta(0.2, 0.2, 60), H, H),
    "two peaks": custom(two_peaks, REAL),
    "no check of the support": custom(lambda y, r: pt.log(r) - r * y, POSITIVE, H),
    "a circle": custom(lambda y, m, k: k * pt.cos(y - m) - pt.log(2 * np.pi * pt.i0(k)), REAL / 2),
    "an end known by its log": custom(
        lambda y, a: pt.log(a) + a * np.log(2.5) - (a + 1) * pt.log(y), 2.5 + POSITIVE, H
    ),
    "a series": custom(autoregression, REAL),
    "large counts": by_family(pm.NegativeBinomial.dist, 10**5 * COUNTS + 7, H, H, dtype="int64"),
    "a limit at infinity": by_family(pm.NegativeBinomial.dist, 2 + EVENT, H, H, dtype="int64"),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_a_right_density_is_left_alone(case):
    likelihood = read_likelihood(model(AWKWARD[case]))
    [outcome] = likelihood.observed.outcomes
    assert not likelihood.notes
    assert set(outcome.kinds) == {Kind.MASS if outcome.observed.dtype == int else Kind.DENSITY}


def cured(t, p, rate):
    return pt.switch(EVENT, pt.log(p * rate) - rate * t, pt.log(1 - p + p * pt.exp(-rate * t)))


def two_causes(t, a, b):
    return (COUNTS % 3 == 1) * pt.log(a) + (COUNTS % 3 == 2) * pt.log(b) - (a + b) * t


def test_the_cured_hold_the_rest_of_the_mass():
    models = {"cure": model(custom(cured, POSITIVE, share, H)), "weibull": model(weibull)}
    assert oc.compare(models, draws=10).table["p_best"].sum() == pytest.approx(1)


def test_a_second_outcome_is_scored_by_all_or_by_none():
    causes = custom(two_causes, POSITIVE, H, H)
    assert gap(
        causes, lambda: pm.Potential("y", two_causes(POSITIVE, H("a"), H("b")))
    ) == pytest.approx(0, abs=1e-6)
    times = custom(lambda t, a: (COUNTS % 3 > 0) * pt.log(a) - a * t, POSITIVE, H)
    with pytest.raises(oc.IncomparableError, match="second outcome"):
        gap(causes, times)


def partial_likelihood():
    risk = N("b") * X
    pm.Potential("y", EVENT * (risk - pt.log(pt.cumsum(pt.exp(risk)))))


@pytest.mark.parametrize("penalty", ["aic", "waic"])
@pytest.mark.parametrize(
    "build",
    [partial_likelihood, custom(lambda t, r: EVENT * pt.log(r / (1 + r)) - r * t, POSITIVE, H)],
)
def test_what_cannot_be_checked_gets_no_probability(build, penalty):
    def compare(**options):
        models = {"doubtful": model(build, **options), "weibull": model(weibull)}
        return oc.compare(models, penalty=penalty, draws=10, mcse=0.5, random_seed=0)

    result = compare()
    assert "could not be checked" in str(result)
    assert result.table["p_best"].isna().all()
    assert result.table["status"]["doubtful"] == "unreliable"
    if penalty == "aic":
        assert result.best is None
        assert oc.from_datatree(result.to_datatree()).best is None
        assert oc.criteria(result.fits, penalties="bic").best["bic"] is None
    assert compare(normalised=True).table["p_best"].notna().all()


def total(y, m, s):
    """The Normal log-likelihood as a textbook has it: one number, and no sum of rows."""
    return -30 * pt.log(2 * np.pi * s**2) - ((y - m) ** 2).sum() / s**2 / 2


TOTALS = {
    "inside": (lambda: N("a") + N("b") * X, 3),
    "on a bound": (lambda: N("a") + N("b") * X - H("c") * REAL**3, 4),
    "a spare intercept": (lambda: N("a") + N("b") * X + N("c"), 3),
}


@pytest.mark.parametrize("case", TOTALS)
def test_a_total_has_the_parameters_of_its_rows(case):
    (mean, k), y = TOTALS[case], 1e-3 * REAL
    fit = oc.fit(model(lambda: pm.Potential("y", total(y, mean(), H("s")))))
    line = stats.linregress(X, y)
    residuals = y - line.intercept - line.slope * X
    assert fit.k == k
    assert fit.log_likelihood == pytest.approx(
        stats.norm(0, residuals.std()).logpdf(residuals).sum()
    )


def test_a_total_meets_rows_as_a_custom_dist():
    with pytest.raises(oc.IncomparableError, match="CustomDist"):
        gap(plain(REAL), lambda: pm.Potential("y", total(REAL, N("m"), H("s"))))
    advised = custom(lambda y, m, s: total(y, m[0], s[0]), REAL)
    assert gap(plain(REAL), advised) == pytest.approx(0, abs=1e-6)


def test_a_total_with_a_corner_keeps_its_parameters():
    fit = oc.fit(model(custom(lambda y, m, s: (-abs(y - m) / s - pt.log(s)).sum(), REAL)))
    expected = stats.laplace(*stats.laplace.fit(REAL)).logpdf(REAL).sum()
    assert (fit.k, fit.log_likelihood) == (2, pytest.approx(expected))


def test_bic_asks_for_the_size_of_a_total(tmp_path):
    def poisson_process():
        rate = H("rate")
        pm.Potential("y", 60 * pt.log(rate) - 2 * rate)

    with pytest.raises(oc.UnsupportedModelError, match="n=..."):
        oc.compare({"a": model(poisson_process)}, penalty="bic")
    oc.compare({"a": model(poisson_process)}).to_datatree().to_netcdf(tmp_path / "total.nc")
    with pytest.raises(oc.UnsupportedModelError, match="n=..."):
        oc.from_datatree(tmp_path / "total.nc").with_penalty("bic")
    result = oc.compare({"a": model(poisson_process, n=60)}, penalty="bic")
    assert result.table["utility"]["a"] == pytest.approx(60 * np.log(30) - 60 - np.log(60) / 2)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("seen", [[0, 1, 2], [0, 4], [2, 3]])
def test_empty_categories_count_in_k_without_a_sampler(seen, first):
    y = np.resize(seen, 25)

    def logp(y, p):
        return pt.switch(y >= first, pt.log(p.ravel()[y - first]), -np.inf)

    def simplex(name):
        return pm.Dirichlet(name, np.ones(5))

    written = custom(logp, y + first, simplex, dtype="int64", signature="(k)->()")
    assert oc.fit(model(written)).k == 4
    assert oc.fit(model(lambda: pm.Categorical("y", simplex("p"), observed=y))).k == 4


@pytest.mark.parametrize(
    "terms",
    [
        lambda p, y: pt.log(p[y]),
        lambda p, y: pm.logp(pm.Categorical.dist(p), y),
        lambda p, y: pt.log(p)[pt.as_tensor(np.column_stack([y, y[::-1] + 7]))[:, 0]],
    ],
)
def test_empty_categories_count_in_k_of_a_potential(terms):
    y = np.resize([0, 3, 3, 1], 25)
    written = model(lambda: pm.Potential("y", terms(pm.Dirichlet("p", np.ones(6)), y)))
    assert oc.fit(written).k == 5


def test_values_beyond_the_support_identify_nothing():
    def logp(y, a, b):
        return a * y + b * y**2 - pt.softplus(a + b)

    assert oc.fit(model(custom(logp, 1 * EVENT, N, N, dtype="int64"))).k == 1


def lognormal_survival(t):
    return lambda: pm.Censored(
        "y", pm.LogNormal.dist(N("m"), H("s")), None, np.where(EVENT, np.inf, t), observed=t
    )


def log_survival():
    pm.Censored("y", N.dist(N("m"), H("s")), None, np.log(LIMIT), observed=np.log(POSITIVE))


def log_survival_terms(z, m, s):
    return pt.switch(EVENT, normal(z, m, s), survival(N.dist(m, s), z))


@pytest.mark.parametrize("on_censored_rows", [0, 1])
@pytest.mark.parametrize(
    "build",
    [
        log_survival,
        custom(log_survival_terms, np.log(POSITIVE)),
        lambda: pm.Potential("y", log_survival_terms(np.log(POSITIVE), N("m"), H("s"))),
    ],
)
def test_a_censored_row_takes_no_jacobian(build, on_censored_rows):
    on_logs = model(build, log_jacobian=-np.log(POSITIVE) * np.maximum(EVENT, on_censored_rows))
    assert gap(lognormal_survival(POSITIVE), on_logs) == pytest.approx(0, abs=1e-3)


DRAWS = {"m": rng.normal(0.8, 0.05, (2, 200)), "s": rng.uniform(0.9, 1.1, (2, 200))}
LAW = stats.norm(DRAWS["m"][..., None], DRAWS["s"][..., None])


def trace(y, terms, posterior=DRAWS, **groups):
    scores = {"log_likelihood": {"y": terms}, "observed_data": {"y": y}}
    return from_dict({"posterior": posterior} | scores | groups)


def test_loo_takes_the_models_constant():
    renamed = {"p0": DRAWS["m"], "p1": DRAWS["s"]}
    idata = {
        "whole": trace(REAL, LAW.logpdf(REAL)),
        "short": trace(REAL, LAW.logpdf(REAL) + np.log(2 * np.pi) / 2, renamed),
    }
    models = {"whole": model(plain(REAL)), "short": model(custom(kernel, REAL))}
    loo = oc.criteria(models, idata=idata, penalties="loo")["loo"]
    assert loo["short"] == pytest.approx(loo["whole"], abs=1e-3)


def test_loo_takes_the_models_censoring():
    z = np.log(POSITIVE)
    terms = np.where(EVENT, LAW.logpdf(z), LAW.logsf(z))
    idata = {"t": trace(POSITIVE, terms - z * EVENT), "log": trace(z, terms)}
    models = {"t": model(lognormal_survival(POSITIVE)), "log": model(log_survival, log_jacobian=-z)}
    loo = oc.criteria(models, idata=idata, penalties="loo")["loo"]
    assert loo["log"] == pytest.approx(loo["t"])


@pytest.mark.parametrize("unit", [None, np.arange(60) % 6])
def test_loo_counts_weighted_rows_as_repeated_ones(unit):
    weights = 1 + COUNTS
    y, groups = np.repeat(REAL, weights), None if unit is None else np.repeat(unit, weights)
    options = {"idata": {"a": trace(y, LAW.logpdf(y))}, "penalties": "waic"}
    expected = oc.criteria({"a": model(plain(y))}, unit=groups, **options)["waic"]["a"]
    weighted = {"a": model(plain(REAL), weights=weights)}
    assert oc.criteria(weighted, unit=unit, **options)["waic"]["a"] == pytest.approx(expected)
    unweighted = oc.criteria(weighted, idata={"a": trace(REAL, LAW.logpdf(REAL))}, penalties="loo")
    assert np.isnan(unweighted["loo"]["a"])


def piled_traces(shift, replicated=False):
    terms = LAW.logpdf(PILED - shift)
    drawn = LAW.rvs((2, 200, 60), random_state=0) + shift
    censored = np.where(PILED == 0, LAW.logcdf(-shift), terms)
    groups = [{"posterior_predictive": {"y": x}} for x in (drawn, np.maximum(drawn, 0))]
    density, mass = groups if replicated else ({}, {})
    return {"density": trace(PILED, terms, **density), "mass": trace(PILED, censored, **mass)}


@pytest.mark.parametrize("traces", [piled_traces(0.0), piled_traces(X, replicated=True)])
def test_traces_that_show_a_mass_and_a_density_are_refused(traces):
    with pytest.raises(oc.IncomparableError, match="observation 0 "):
        oc.compare(traces, penalty="loo")


def test_traces_that_cannot_show_it_give_no_probability():
    result = oc.compare(piled_traces(X), penalty="loo")
    assert "pile up at 0" in str(result)
    assert result.table["p_best"].isna().all()
    assert set(result.table["status"]) == {"unreliable"}


def test_the_units_of_a_trace_are_paired_with_its_coords():
    def dse(unit, **options):
        traces = {}
        for shift in (0, 0.3):
            groups = {
                "log_likelihood": {"y": LAW.logpdf(REAL - shift)},
                "observed_data": {"y": REAL},
            }
            traces[shift] = from_dict({"posterior": DRAWS} | groups, dims={"y": ["i"]}, **options)
        return oc.compare(traces, penalty="waic", unit=unit, draws=1).table["dse"].max()

    sites, labels = np.arange(60) // 2, np.arange(100, 160)
    shuffled = pd.Series(sites, labels).sample(frac=1, random_state=0)
    assert dse(shuffled, coords={"i": labels}) == pytest.approx(dse(sites))
    with pytest.raises(ValueError, match="shuffled index"):
        dse(shuffled.rename(lambda label: label - 100))
