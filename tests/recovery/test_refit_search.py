import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_occam as oc
from models import built
from pymc_occam.optimize import refit_search
from pymc_occam.optimize.refit import Refitter


def refitted(fit, sets):
    return Refitter.of(fit.optimum, new_data=True)(fit.likelihood.counts(), (sets,))


def free_mixture(y):
    weights = pm.Dirichlet("w", np.ones(2))
    pm.NormalMixture(
        "y", weights, pm.Normal("m", [-1, 1], 3), pm.HalfNormal("s", shape=2), observed=y
    )


def labelled_mixture(y):
    z = pm.Categorical("z", pm.Dirichlet("w", np.ones(2)), shape=len(y))
    pm.Normal("y", pm.Normal("m", [-1, 1], 3)[z], pm.HalfNormal("s", shape=2)[z], observed=y)


def cauchy(y):
    return built(lambda: pm.Cauchy("y", pm.Normal("centre", 0, 5), 0.5, observed=y))


@pytest.mark.parametrize("mixture", [free_mixture, labelled_mixture])
def test_refits_reject_the_collapsed_components_that_fits_do(mixture):
    rng = np.random.default_rng(0)
    fit = oc.fit(built(lambda: mixture(rng.normal(np.repeat([0, 3], 30)))))
    sets = rng.normal(1.5, 1.8, (5, 60))
    fits = [oc.fit(built(lambda y=y: mixture(y))).log_likelihood for y in sets]
    np.testing.assert_allclose(refitted(fit, sets).value, fits, atol=0.01)


@pytest.mark.parametrize("centres", [[0], [0, 6], [2, 14, 14]])
def test_maxima_that_only_new_data_have_are_found_in_every_data_set(centres):
    rng = np.random.default_rng(0)
    fit = oc.fit(cauchy(rng.normal(0, 0.3, 12)))
    assert not len(Refitter.of(fit.optimum, new_data=True).rivals)
    sets = rng.standard_cauchy((200, 12)) + rng.choice(centres, (200, 12))
    grid = stats.cauchy.logpdf(sets[..., None], np.linspace(-5, 20, 1000), 0.5).sum(axis=1)
    assert (refitted(fit, sets).value > grid.max(axis=1) - 0.01).all()


def test_two_decays_are_refitted_to_a_line_as_well_as_by_a_grid_of_rates():
    x, rng = np.linspace(0.25, 10, 40), np.random.default_rng(0)
    y = rng.normal(3 * np.exp(-x) + 2 * np.exp(-x / 5), 0.3)

    def curve():
        decays = pm.math.exp(-x[:, None] * pm.HalfNormal("rates", [3, 1]))
        pm.Normal("y", decays @ pm.Normal("sizes", 0, 5, shape=2), 0.3, observed=y)

    sets, rates = rng.normal(2.6 - 0.3 * x, 0.3, (30, 40)), np.geomspace(0.003, 10, 30)
    designs = (np.exp(-np.outer(x, [a, b])) for a in rates for b in rates if a < b)
    fitted = (sets @ design @ np.linalg.pinv(design) for design in designs)
    grid = np.max([stats.norm.logpdf(sets, mean, 0.3).sum(axis=1) for mean in fitted], axis=0)
    assert (refitted(oc.fit(built(curve)), sets).value > grid - 0.01).all()


def test_a_search_that_is_still_finding_maxima_when_it_ends_is_refused(monkeypatch):
    monkeypatch.setattr(refit_search, "_MOST_ROUNDS", 1)
    y = np.random.default_rng(0).standard_cauchy(12)
    models = {"narrow": cauchy(y), "wide": built(lambda: pm.Normal("y", 0, 5, observed=y))}
    with pytest.raises(oc.FitError, match="'narrow'.*so many maxima.*'centre'.*bounded priors"):
        oc.recovery(models, draws=200, random_seed=0)


@pytest.mark.parametrize("seed", range(4))
def test_held_out_scores_come_from_each_folds_highest_maximum(seed):
    y = np.random.default_rng(seed).normal(np.repeat([0, 3, 7], 5), 0.7)
    terms = stats.cauchy.logpdf(y[:, None], np.linspace(-2, 9, 200_000), 0.5)
    expected = terms[range(15), (terms.sum(axis=0) - terms).argmax(axis=1)].sum()
    table = oc.compare({"m": cauchy(y)}, penalty="cv").table
    assert (table.log_score - table.penalty).item() == pytest.approx(expected, abs=1e-3)
