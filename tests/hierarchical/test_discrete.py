"""Discrete latent variables are summed out, and missing covariates averaged over."""

import itertools
import pickle
import time

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats
from scipy.special import expit, logsumexp

import pymc_occam as oc
from models import built

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")

N, H, rng, approx = pm.Normal, pm.HalfNormal, np.random.default_rng, pytest.approx
QUIET = {"random_seed": 1, "progressbar": False}
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(60)
WEIGHTS = WEIGHTS / WEIGHTS.sum()


def share(name, **options):
    return pm.Beta(name, 1, 1, **options)


def agrees(model, log_likelihood, start, tolerance=1e-4):
    """The fit, once its maximum and k are those of the function written by hand."""
    fit, best = oc.fit(model), optimize.minimize(lambda t: -log_likelihood(t), start)
    assert (fit.log_likelihood, fit.k) == (approx(-best.fun, abs=tolerance), len(start))
    return fit


# Mixtures

TWO = np.concatenate([rng(0).normal(-2, 1, 50), rng(1).normal(3, 0.7, 30)])
X = rng(2).normal(size=80)
COUNTS = rng(3).poisson(3, 80) * (rng(4).random(80) < expit(0.5 + X))
SUCCESSES = rng(5).binomial(12, np.where(np.arange(80) % 3, 0.2, 0.7))
POINTS = np.column_stack([TWO, TWO / 2 + X])


def labelled(y=TWO, components=2):
    z = pm.Categorical("z", pm.Dirichlet("w", np.ones(components)), shape=len(y))
    N("y", N("mu", shape=components)[z], H("sd", shape=components)[z], observed=y)


def mixed(y=TWO, components=2):
    w = pm.Dirichlet("w", np.ones(components))
    pm.NormalMixture("y", w, N("mu", shape=components), H("sd", shape=components), observed=y)


def either(name="p"):
    p = share(name)
    return pt.stack([1 - p, p])


def flags(name="z", size=80):
    return pm.Bernoulli(name, share(f"{name}_p"), shape=size)


SPELLINGS = {
    "two components": (labelled, mixed),
    "one too many": (lambda: labelled(components=3), lambda: mixed(components=3)),
    "outliers": (
        lambda: N("y", N("b") * X, pt.switch(flags(), 5.0, H("s")), observed=TWO),
        lambda: pm.NormalMixture(
            "y", either(), (N("b") * X)[:, None], pt.stack([H("s"), 5.0]), observed=TWO
        ),
    ),
    "zero inflation": (
        lambda: pm.Poisson(
            "y", pm.Bernoulli("z", logit_p=N("a") + N("b") * X) * H("rate"), observed=COUNTS
        ),
        lambda: pm.ZeroInflatedPoisson(
            "y", pt.sigmoid(N("a") + N("b") * X), H("rate"), observed=COUNTS
        ),
    ),
    "trials": (
        lambda: pm.Binomial("y", 12, share("q", shape=2)[flags()], observed=SUCCESSES),
        lambda: pm.Mixture(
            "y", either(), pm.Binomial.dist(12, share("q", shape=2)), observed=SUCCESSES
        ),
    ),
    "vectors": (
        lambda: pm.MvNormal(
            "y", N("m", shape=(2, 2))[flags()], H("v") * np.eye(2), observed=POINTS
        ),
        lambda: pm.Mixture(
            "y",
            either(),
            pm.MvNormal.dist(N("m", shape=(2, 2)), H("v") * np.eye(2)),
            observed=POINTS,
        ),
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_labels_give_the_fit_of_the_mixture(name):
    ours, theirs = (oc.fit(built(declare)) for declare in SPELLINGS[name])
    assert ours.log_likelihood == approx(theirs.log_likelihood, abs=1e-5)
    assert (ours.k, ours.n, ours.status) == (theirs.k, theirs.n, theirs.status)
    np.testing.assert_allclose(ours.pointwise, theirs.pointwise, atol=1e-3)
    assert ours.pointwise.dims == ("row",)


def test_each_estimate_is_the_most_probable_label():
    fit = pickle.loads(pickle.dumps(oc.fit(built(labelled))))
    w, mu, sd = (fit.estimate[name].values for name in ("w", "mu", "sd"))
    want = np.argmax(w * stats.norm.pdf(TWO[:, None], mu, sd), axis=1)
    np.testing.assert_array_equal(fit.estimate["z"], want)
    assert len(fit.summary()) == 6
    assert "'z' are summed out exactly" in fit.notes[0]


def test_labels_are_compared_and_refitted_as_the_mixture_is():
    models = {"labels": built(labelled), "mixture": built(mixed)}
    table = oc.compare(models, penalty="tic", **QUIET).table
    assert table.utility["labels"] == approx(table.utility["mixture"], abs=1e-3)
    ours, theirs = (
        np.sort(oc.posterior_bootstrap(model, draws=50, **QUIET).posterior["mu"].values, axis=-1)
        for model in models.values()
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-2)


# Groups

PRESENT = rng(0).random(80) < expit(0.4 + X)
WIND = rng(1).normal(size=(80, 4))
SEEN = rng(2).binomial(PRESENT[:, None], expit(0.2 - WIND))


def occupancy(y=SEEN, wind=WIND):
    z = pm.Bernoulli("z", logit_p=N("a") + N("b") * X)
    pm.Bernoulli("y", z[:, None] * pt.sigmoid(N("c") + N("d") * wind), observed=y)


def sites(t, made=True):
    detected = np.where(made, stats.bernoulli.pmf(SEEN, expit(t[2] + t[3] * WIND)), 1).prod(axis=1)
    psi = expit(t[0] + t[1] * X)
    return np.log(psi * detected + (1 - psi) * ~(SEEN * made).any(axis=1)).sum()


def test_occupancy_has_sites_for_units():
    fit = agrees(built(occupancy), sites, np.zeros(4))
    assert (fit.n, fit.pointwise.sizes, fit.status) == (320, {"group": 80}, "ok")
    assert fit.estimate["z"].values[SEEN.any(axis=1)].all()


def test_visits_that_were_not_made():
    made = rng(3).random((80, 4)) < 0.8
    made[0] = False
    model = built(lambda: occupancy(np.where(made, SEEN, np.nan), np.where(made, WIND, np.nan)))
    assert agrees(model, lambda t: sites(t, made), np.zeros(4)).n == made.sum()


def test_simulated_sites_get_new_labels():
    models = {
        "occupancy": built(occupancy),
        "independent": built(lambda: pm.Bernoulli("y", share("p"), observed=SEEN)),
    }
    fit = oc.fit(models["occupancy"])
    a, b, c, d = theta = fit.optimum.theta
    [drawn] = fit.likelihood.simulate(np.tile(theta, (4000, 1)), rng(0))
    want = expit(a + b * X) * (1 - expit(-c - d * WIND).prod(axis=1))
    np.testing.assert_allclose(drawn.any(axis=2).mean(axis=0), want, atol=0.035)
    assert oc.compare(models, **QUIET).table.index[0] == "occupancy"


@pytest.mark.parametrize(("mean", "p", "alpha"), [(5, 0.4, None), (60, 0.25, None), (6, 0.5, 2)])
def test_abundance(mean, p, alpha):
    r, grid = rng(1), np.arange(500)
    true = r.poisson(mean * (r.gamma(alpha, 1 / alpha, 60) if alpha else np.ones(60)))
    y = r.binomial(true[:, None], p, (60, 5))

    def exact(t):
        mu, shape = np.exp(t[0]), np.exp(t[-1])
        prior = stats.nbinom(shape, shape / (shape + mu)) if alpha else stats.poisson(mu)
        seen = stats.binom.logpmf(y[..., None], grid, expit(t[1])).sum(axis=1)
        return logsumexp(prior.logpmf(grid) + seen, axis=1).sum()

    with pm.Model() as model:
        mu = H("mu", 10)
        n = (
            pm.NegativeBinomial("n", mu, H("a"), shape=60)
            if alpha
            else pm.Poisson("n", mu, shape=60)
        )
        pm.Binomial("y", n[:, None], share("p"), observed=y)
    fit = agrees(model, exact, [np.log(mean), -0.5, 0.5][: 3 if alpha else 2])
    assert (fit.estimate["n"] >= y.max(axis=1)).all()


def test_a_check_that_some_labels_fail_rules_out_only_those():
    true = rng(0).poisson(8, 50)
    first = rng(1).binomial(true, 0.5)
    second = rng(2).binomial(true - first, 0.5)
    with pm.Model(coords={"site": range(50)}) as removal:
        n, p = pm.Poisson("n", H("mu", 10), dims="site"), share("p")
        caught = pm.Binomial("first", n, p, observed=first, dims="site")
        pm.Binomial("second", n - caught, p, observed=second, dims="site")

    def exact(t):
        mu, p = np.exp(t[0]), expit(t[1])
        return stats.poisson.logpmf([first, second], [[mu * p], [mu * p * (1 - p)]]).sum()

    assert agrees(removal, exact, [2, 0]).n == 50


def test_latent_classes():
    classes = rng(0).random(200) < 0.4
    items = rng(1).binomial(2, np.where(classes, 0.75, 0.25)[:, None], (200, 4))

    def exact(t):
        logits = np.dstack([np.zeros((2, 4)), t[1:].reshape(2, 4, 2)])
        table = logits - logsumexp(logits, axis=-1, keepdims=True)
        people = table[:, np.arange(4), items].sum(axis=-1).T
        return logsumexp(people + np.log(expit([-t[0], t[0]])), axis=1).sum()

    with pm.Model() as model:
        table = pm.Dirichlet("table", np.ones((2, 4, 3)))
        pm.Categorical("y", table[flags(size=200)], observed=items)
    agrees(model, exact, np.r_[0, np.repeat([-0.5, 0.5], 8)], 1e-3)


def test_flags_nested_in_classes():
    group = rng(0).permutation(np.repeat(np.arange(12), 30))
    y = rng(1).normal(3.0 * (group % 2), np.where(rng(2).random(360) < 0.2, 4, 1))

    def exact(t):
        density = stats.norm.pdf(y[:, None, None], t[:2, None], np.exp(t[2:4]))
        rows = np.log(density @ expit([-t[4], t[4]]))
        groups = np.eye(12)[group].T @ rows
        return logsumexp(groups + np.log(expit([-t[5], t[5]])), axis=1).sum()

    with pm.Model() as model:
        mean, wide = N("mu", shape=2)[flags("kind", 12)][group], flags("wide", 360)
        N("y", mean, H("sd", shape=2)[wide], observed=y)
    assert agrees(model, exact, [0, 3, 0, 1.4, -1.4, 0]).pointwise.size == 12


def test_labels_whose_priors_depend_on_other_labels():
    used = rng(0).binomial(PRESENT[:, None], 0.6, (80, 3))
    y = rng(1).binomial(4 * used, 0.5)

    def exact(t):
        psi, theta, p = expit(t)
        total = (1 - psi) * ~y.any(axis=1)
        for a in map(np.array, itertools.product([0, 1], repeat=3)):
            joint = stats.bernoulli.pmf(a, theta) * stats.binom.pmf(y, 4, a * p)
            total += psi * joint.prod(axis=1)
        return np.log(total).sum()

    with pm.Model() as model:
        a = pm.Bernoulli("a", flags()[:, None] * share("theta"), shape=(80, 3))
        pm.Binomial("y", 4, a * share("p"), observed=y)
    agrees(model, exact, np.zeros(3))


def test_labels_are_summed_inside_the_integral_over_effects():
    region = np.arange(80) % 10
    present = rng(0).random(80) < expit(1.5 * rng(1).normal(size=10)[region])
    y = rng(2).binomial(present[:, None], 0.5, (80, 4))
    seen = y.sum(axis=1, keepdims=True)

    def exact(t):
        psi, p = expit(t[0] + t[1] * NODES), expit(t[2])
        site = np.log(psi * p**seen * (1 - p) ** (4 - seen) + (1 - psi) * (seen == 0))
        return logsumexp(np.eye(10)[region].T @ site, axis=1, b=WEIGHTS).sum()

    with pm.Model() as model:
        z = pm.Bernoulli("z", logit_p=N("u", N("m"), H("sd"), shape=10)[region])
        pm.Bernoulli("y", z[:, None] * share("p"), observed=y)
    assert agrees(model, exact, [0, 1, 0], 0.005).pointwise.size == 10


def test_values_for_a_rivals_groups_are_found_behind_the_labels():
    def regional(spread):
        z = pm.Bernoulli("z", logit_p=N("a") + N("u", 0, spread(), shape=8)[np.arange(80) % 8])
        pm.Bernoulli("y", z[:, None] * share("p"), observed=SEEN)

    models = {
        "learnt": built(lambda: regional(lambda: H("sd"))),
        "constant": built(lambda: regional(lambda: 1.0)),
    }
    assert oc.compare(models, **QUIET).table.k.to_dict() == {"learnt": 3, "constant": 2}


def test_labels_in_the_prior_of_effects():
    y = rng(0).normal(np.resize([-1.5, 1.5], 60) + rng(1).normal(size=60), 0.6, (4, 60)).T
    with pm.Model() as model:
        N("y", N("u", N("mu", shape=2)[flags(size=60)], H("tau"))[:, None], H("s"), observed=y)

    def exact(t):
        cov = t[2] ** 2 + t[3] ** 2 * np.eye(4)
        classes = [stats.multivariate_normal.logpdf(y - mu, cov=cov) for mu in t[:2]]
        return logsumexp(np.transpose(classes), axis=1, b=expit([-t[4], t[4]])).sum()

    fit = agrees(model, exact, [-1.5, 1.5, 1, 0.6, 0], 0.01)
    assert np.mean(fit.estimate["mu"].values[fit.estimate["z"]] * y.mean(axis=1) > 0) > 0.9


def test_weights_repeat_rows_with_labels_of_their_own():
    weights = np.arange(80) % 3
    ours = oc.fit(oc.Candidate(built(labelled), weights=weights))
    theirs = oc.fit(built(lambda: mixed(TWO.repeat(weights))))
    assert (ours.log_likelihood, ours.n) == (approx(theirs.log_likelihood, abs=1e-5), theirs.n)
    with pytest.raises(ValueError, match="tied by"):
        oc.fit(oc.Candidate(built(occupancy), weights=np.tile(weights, (4, 1)).T))


def test_a_count_that_follows_its_cut_is_refused():
    with pm.Model() as model:
        n = pm.Poisson("n", H("mu"), shape=(40, 1))
        pm.Binomial("y", n, share("p"), observed=rng(3).poisson(3, (40, 3)))
    with pytest.raises(oc.UnsupportedModelError, match="keep growing"):
        oc.fit(model)


def test_a_change_point_stays_a_parameter():
    with pm.Model() as model:
        before = np.arange(80) < pm.DiscreteUniform("at", 0, 79)
        N("y", pt.switch(before, -2, 3), pt.switch(flags(), 1.0, 0.7), observed=TWO)
    fit = oc.fit(model)
    assert (fit.estimate["at"], fit.k) == (50, 2)


def looped():
    moves, states = pm.Dirichlet("moves", np.ones((2, 2))), [pm.Bernoulli("z0", 0.5)]
    for t in range(1, 30):
        states.append(pm.Categorical(f"z{t}", moves[states[-1]]))
    N("y", N("mu", shape=2)[pt.stack(states)], observed=TWO[:30])


REFUSED = {
    "along a chain": lambda: N("y", (z := flags(size=81))[1:] + N("b") * z[:-1], observed=TWO),
    "hidden Markov": looped,
    "more than 20": lambda: N("y", N("b") * flags().cumsum(), observed=TWO),
    "too many": lambda: N(
        "y", pm.DiscreteUniform("z", 0, 99, shape=(80, 4)).sum(axis=1) * N("b"), observed=TWO
    ),
    "one element at a time": lambda: N(
        "y", pm.Multinomial("z", 1, either(), shape=(80, 2)) @ N("mu", shape=2), observed=TWO
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_summed_is_refused_at_once(message):
    model, began = built(REFUSED[message]), time.process_time()
    with pytest.raises(oc.UnsupportedModelError, match=f'{message}.*penalty="loo"'):
        oc.fit(model)
    assert time.process_time() - began < 2


def test_a_potential_on_the_labels_is_refused():
    with pm.Model() as model:
        labelled()
        pm.Potential("sticky", pt.eq(model["z"][1:], model["z"][:-1]).sum())
    with pytest.raises(oc.UnsupportedModelError, match="'sticky' depends on them"):
        oc.fit(oc.Candidate(model, potentials={"sticky": "prior"}))


# Missing covariates

KNOWN = np.arange(80) % 5 > 0
ROWS = {"coords": {"row": range(80), "column": range(2)}}


def gappy(x, known=KNOWN):
    return np.ma.masked_array(x, ~known)


def test_a_missing_covariate_of_counts():
    y = rng(0).poisson(np.exp(0.5 + 0.7 * X))

    def exact(t):
        x = np.where(KNOWN[:, None], X[:, None], t[0] + np.exp(t[1]) * NODES)
        counts = np.log(stats.poisson.pmf(y[:, None], np.exp(t[2] + t[3] * x)) @ WEIGHTS)
        return counts.sum() + stats.norm.logpdf(X[KNOWN], t[0], np.exp(t[1])).sum()

    with pm.Model(**ROWS) as model:
        x = N("x", N("m"), H("s"), observed=gappy(X), dims="row")
        pm.Poisson("y", pt.exp(N("a") + N("b") * x), observed=y, dims="row")
    fit = agrees(model, exact, [0, 0, 0.5, 0.7], 0.002)
    assert (fit.n, fit.pointwise.sizes) == (80, {"row": 80})
    np.testing.assert_array_equal(fit.estimate["x"][KNOWN], X[KNOWN])
    assert not any("left out" in note for note in fit.notes)


def test_a_missing_category():
    kind = rng(0).integers(3, size=80)
    y = rng(1).normal(2.0 * kind)

    def exact(t):
        w = np.exp(np.r_[0, t[:2]] - logsumexp(np.r_[0, t[:2]]))
        possible = (kind[:, None] == np.arange(3)) | ~KNOWN[:, None]
        return np.log((possible * stats.norm.pdf(y[:, None], t[2:5], np.exp(t[5]))) @ w).sum()

    with pm.Model(**ROWS) as model:
        x = pm.Categorical("x", pm.Dirichlet("w", np.ones(3)), observed=gappy(kind), dims="row")
        N("y", N("mu", shape=3)[x], H("s"), observed=y, dims="row")
    fit = agrees(model, exact, [0, 0, 0, 2, 4, 0])
    assert (fit.n, fit.pointwise.sizes) == (80, {"row": 80})
    assert np.mean(fit.estimate["x"][~KNOWN] == kind[~KNOWN]) > 0.6


def test_gaps_within_a_vector_of_covariates():
    known, y = rng(0).random((80, 2)) < 0.75, rng(1).normal(POINTS @ [0.5, -1])
    with pm.Model(**ROWS) as model:
        chol = pm.LKJCholeskyCov("chol", n=2, eta=1, sd_dist=H.dist())[0]
        x = pm.MvNormal(
            "x", N("m", shape=2), chol=chol, observed=gappy(POINTS, known), dims=("row", "column")
        )
        N("y", N("a") + x @ N("b", shape=2), H("s"), observed=y, dims="row")
    with pm.Model() as joint:
        chol = pm.LKJCholeskyCov("chol", n=3, eta=1, sd_dist=H.dist())[0]
        whole = np.column_stack([np.where(known, POINTS, np.nan), y])
        pm.MvNormal("all", N("m", shape=3), chol=chol, observed=whole)
    ours, theirs = oc.fit(model), oc.fit(joint)
    assert (ours.log_likelihood, ours.k, ours.n) == (approx(theirs.log_likelihood, abs=1e-4), 9, 80)


# Output


@pytest.mark.parametrize("compute_corr", [True, False])
def test_a_cholesky_factor_is_shown_as_deviations_and_correlations(compute_corr):
    with pm.Model() as model:
        chol = pm.LKJCholeskyCov("chol", n=2, eta=1, sd_dist=H.dist(), compute_corr=compute_corr)
        chol = chol[0] if compute_corr else pm.math.expand_packed_triangular(2, chol)
        pm.MvNormal("y", N("m", shape=2), chol=chol, observed=POINTS)
    fit, sd, r = oc.fit(model), POINTS.std(axis=0), np.corrcoef(POINTS.T)[0, 1]
    table = fit.summary()
    assert list(table.index[:4]) == ["chol_stds[0]", "chol_stds[1]", "chol_corr[0, 1]", "m[0]"]
    np.testing.assert_allclose(table.estimate[:3], [*sd, r], rtol=1e-5)
    np.testing.assert_allclose(table.se[:3], np.r_[sd / 2**0.5, 1 - r**2] / 80**0.5, rtol=1e-3)
    assert fit.estimate["chol"].shape == (3,)
    assert "chol_corr[0, 1]" in repr(fit)


@pytest.mark.parametrize(
    "spell",
    [
        lambda z, means: pt.repeat(pt.choose(z, [means[0], means[1]]), np.array([2, 1, 3, 2])),
        lambda z, means: pt.inc_subtensor(
            pt.zeros(8)[np.arange(8)], means[z][[0, 0, 1, 2, 2, 2, 3, 3]]
        ),
    ],
    ids=["choose and repeat", "increment"],
)
def test_labels_are_followed_through_rarer_operations(spell):
    seen, sizes = np.array([-2.1, -1.4, 2.2, 1.5, 2.9, 1.8, -2.4, -1.0]), [2, 1, 3, 2]
    with pm.Model():
        means = pm.Normal("half", 1) * np.array([-1, 1])
        pm.Normal("y", spell(pm.Bernoulli("z", 0.5, shape=4), means), observed=seen)
        fit = oc.fit(oc.Candidate(pm.modelcontext(None), latent="z"))
    each = stats.norm.logpdf(seen, fit.estimate["half"].item() * np.array([[-1], [1]]))
    by_label = np.add.reduceat(each, np.cumsum(sizes) - sizes, axis=1)
    assert fit.log_likelihood == pytest.approx(np.sum(np.logaddexp(*by_label) - np.log(2)))
