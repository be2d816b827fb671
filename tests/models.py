"""Small models that many tests share."""

import numpy as np
import pymc as pm

Y5 = np.array([1.0, 2.0, 3.0, 4.0, 10.0])


def built(declare, **options):
    """The model that `declare` fills in."""
    with pm.Model(**options) as model:
        declare()
    return model


def normal(y=Y5, name="y"):
    return built(lambda: pm.Normal(name, pm.Normal("mu"), pm.HalfNormal("sigma"), observed=y))


def lognormal(y=Y5):
    return built(lambda: pm.LogNormal("y", pm.Normal("mu"), pm.HalfNormal("sigma"), observed=y))


def bernoulli(y, p=None):
    return built(lambda: pm.Bernoulli("y", pm.Beta("p", 1, 1) if p is None else p, observed=y))


def binomial(y, n, p=None):
    return built(lambda: pm.Binomial("y", n, pm.Beta("p", 1, 1) if p is None else p, observed=y))


def poisson(y):
    return built(lambda: pm.Poisson("y", pm.Exponential("rate", 1), observed=y))


def regression(family, design, y):
    """A regression on the columns of `design`, with the family's usual link."""
    with pm.Model() as model:
        eta = pm.math.dot(np.asarray(design, float), pm.Normal("beta", shape=np.shape(design)[1]))
        match family:
            case "normal":
                pm.Normal("y", eta, pm.HalfNormal("sigma"), observed=y)
            case "laplace":
                pm.Laplace("y", eta, pm.HalfNormal("scale"), observed=y)
            case "logistic":
                pm.Bernoulli("y", logit_p=eta, observed=y)
            case "poisson":
                pm.Poisson("y", pm.math.exp(eta), observed=y)
            case "negbin":
                pm.NegativeBinomial("y", pm.math.exp(eta), pm.HalfNormal("alpha"), observed=y)
            case "zip":
                pm.ZeroInflatedPoisson("y", pm.Beta("psi", 1, 1), pm.math.exp(eta), observed=y)
    return model


def with_intercept(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])
