"""What cannot be fitted correctly is refused, with the variable and the remedy."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_occam as oc
from models import Y5, built, normal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

GAPPY = np.array([1.0, np.nan, 3.0, 4.0, 5.0])

REFUSED = {
    "Minibatch": lambda: pm.Normal(
        "y", pm.Normal("mu"), observed=pm.Minibatch(Y5, batch_size=2), total_size=5
    ),
    "total_size": lambda: pm.Normal("y", pm.Normal("mu"), observed=Y5, total_size=50),
    "Simulator": lambda: pm.Simulator(
        "y", lambda rng, mu, size: rng.normal(mu, 1, size), pm.Normal("mu"), observed=Y5
    ),
    "no observed data": lambda: pm.Normal("mu"),
    "variable selection": lambda: pm.Normal(
        "y", np.vander(Y5) @ pm.Bernoulli("used", 0.5, shape=5), observed=Y5
    ),
    r"covariate of 'y'.*position \(1,\)": lambda: pm.Normal(
        "y", pm.Normal("b") * GAPPY, observed=Y5
    ),
    "covariate of 'y' is NaN": lambda: pm.Normal(
        "y", pm.math.switch(pt.as_tensor(GAPPY) > 2, *pm.Normal("m", shape=2)), observed=Y5
    ),
    "covariate of 'y'.*'x'": lambda: pm.Poisson(
        "y", pm.math.exp(pm.Data("x", [[1, np.inf]]) @ pm.Normal("b", shape=2)), observed=[1]
    ),
    "'x' has missing values.*point masses": lambda: pm.Normal(
        "y", pm.Normal("b") * pm.HurdleGamma("x", 0.5, 2, 1, observed=GAPPY), observed=Y5
    ),
    "Potential 'extra'.*potentials=": lambda: (
        pm.Potential("extra", -((m := pm.Normal("m")) ** 2)),
        pm.Normal("y", m, observed=Y5),
    ),
    "unnamed": lambda: pm.Normal("y", pm.Normal("mu") + pm.Normal.dist(), observed=Y5),
    "too many to try": lambda: pm.Binomial("y", pm.Poisson("n", 20), 0.5, observed=[3, 4]),
    "would truncate": lambda: pm.Poisson("y", pm.HalfNormal("r"), observed=pm.Data("d", [1.5, 2])),
    "number of trials": lambda: pm.Binomial("y", 3, pm.Beta("p", 1, 1), observed=[1, 4]),
    "infinite value": lambda: pm.Normal("y", pm.Normal("mu"), observed=[1, np.inf]),
    "broadcast": lambda: pm.Normal("y", pm.Normal("b") * Y5, observed=Y5[:, None]),
    "within a series": lambda: pm.AR(
        "y", pm.Normal("r", shape=1), init_dist=pm.Normal.dist(), observed=GAPPY
    ),
    "only in steps": lambda: pm.Normal(
        "y", pt.floor(Y5 * pm.Normal("b")) + pm.Normal("a"), observed=Y5
    ),
    "censoring limits": lambda: pm.Censored(
        "y", pm.Normal.dist(), None, pm.HalfNormal("limit", 20), observed=Y5
    ),
    "not one interval": lambda: pm.Normal(
        "y",
        pm.Mixture("mu", [0.5, 0.5], [pm.DiracDelta.dist(0.0), pm.Uniform.dist(5, 6)]),
        observed=Y5,
    ),
    "gives data no probability": lambda: pm.Flat("y", observed=Y5),
    "limit is 5,000": lambda: pm.Normal("y", pm.Normal("mu", shape=10**6), observed=np.ones(10**6)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusal_names_the_model_and_the_cause(message):
    with pytest.raises(oc.UnsupportedModelError, match=f"Model 'odd'.*{message}"):
        oc.compare({"odd": built(REFUSED[message])})


def test_a_soft_penalty_is_not_a_constraint():
    model = normal()
    with model:
        pm.Potential("soft", -(model["mu"] ** 2))
    with pytest.raises(oc.UnsupportedModelError, match='"prior"'):
        oc.fit(oc.Candidate(model, potentials={"soft": "constraint"}))


@pytest.mark.parametrize(
    "options",
    [
        {"potentials": {"a": "data"}},
        {"potentials": {"absent": "prior"}},
        {"k": -1},
        {"log_jacobian": [1, 2]},
    ],
)
def test_bad_declarations(options):
    with pytest.raises(ValueError, match="role|no Potential|k must|log_jacobian"):
        oc.fit(oc.Candidate(normal(), **options))


@pytest.mark.parametrize("roles", ["likelihood", ["a"]])
def test_potentials_need_their_names_and_roles(roles):
    with pytest.raises(TypeError, match="each name to a role"):
        oc.Candidate(normal(), potentials=roles)


def test_what_is_no_model():
    with pytest.raises(TypeError, match="PyMC model"):
        oc.fit("model")
