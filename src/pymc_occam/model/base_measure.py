"""PyMC distributions and prior predictives as base measures. Nothing here waits for a compiler."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.distributions.shape_utils import change_dist_size
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Variable, ancestors, clone_replace, vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.basic import CategoricalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.sharedvar import TensorSharedVariable
from pytensor.tensor.type_other import NoneTypeT

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.likelihood.measure import (
    MAX_LISTED_ATOMS,
    Atoms,
    BaseMeasure,
    SimulatedMeasure,
    least_where,
)

_NUMBERS_AT_ONCE = 2**20
# Past this many simulated numbers in one call, several points are taken from each data set.
_NUMBERS_IN_ALL = 2**25
_MIN_DATA_SETS = 1024

# SciPy is exact far into the tails, where many of PyMC's distribution functions round to 0 or 1.
_SCIPY: dict[str, Callable] = {
    "asymmetriclaplace": lambda s, b, kappa, mu: s.laplace_asymmetric(kappa, mu, 1 / b),
    "bernoulli": lambda s, p: s.bernoulli(p),
    "beta": lambda s, a, b: s.beta(a, b),
    "beta_binomial": lambda s, n, a, b: s.betabinom(n, a, b),
    "binomial": lambda s, n, p: s.binom(n, p),
    "cauchy": lambda s, loc, scale: s.cauchy(loc, scale),
    "discrete_uniform": lambda s, lower, upper: s.randint(lower, upper + 1),
    "exgaussian": lambda s, mu, sigma, nu: s.exponnorm(nu / sigma, mu, sigma),
    "exponential": lambda s, scale: s.expon(scale=scale),
    "gamma": lambda s, shape, scale: s.gamma(shape, scale=scale),
    "geometric": lambda s, p: s.geom(p),
    "gumbel": lambda s, loc, scale: s.gumbel_r(loc, scale),
    "halfcauchy": lambda s, scale: s.halfcauchy(scale=scale),
    "halfnormal": lambda s, loc, scale: s.halfnorm(loc, scale),
    "hypergeometric": lambda s, good, bad, n: s.hypergeom(good + bad, good, n),
    "invgamma": lambda s, shape, scale: s.invgamma(shape, scale=scale),
    "laplace": lambda s, loc, scale: s.laplace(loc, scale),
    "logistic": lambda s, loc, scale: s.logistic(loc, scale),
    "lognormal": lambda s, mu, sigma: s.lognorm(sigma, scale=np.exp(mu)),
    "moyal": lambda s, loc, scale: s.moyal(loc, scale),
    "negative_binomial": lambda s, n, p: s.nbinom(n, p),
    "normal": lambda s, mu, sigma: s.norm(mu, sigma),
    "pareto": lambda s, shape, scale: s.pareto(shape, scale=scale),
    "poisson": lambda s, mu: s.poisson(mu),
    "rice": lambda s, b, sigma: s.rice(b, scale=sigma),
    "skewnormal": lambda s, mu, sigma, alpha: s.skewnorm(alpha, mu, sigma),
    "skewstudentt": lambda s, a, b, mu, sigma: s.jf_skew_t(a, b, mu, sigma),
    "t": lambda s, nu, mu, sigma: s.t(nu, mu, sigma),
    "triangular": lambda s, low, c, up: s.triang((c - low) / (up - low), low, up - low),
    "truncated_normal": lambda s, mu, sd, a, b: s.truncnorm((a - mu) / sd, (b - mu) / sd, mu, sd),
    "uniform": lambda s, lower, upper: s.uniform(lower, upper - lower),
    "wald": lambda s, mu, lam, shift: s.invgauss(mu / lam, shift, lam),
    "weibull": lambda s, shape, scale: s.weibull_min(shape, scale=scale),
}


def read_base(base: Any) -> Any:
    """Turn a PyMC distribution or model into a `BaseMeasure` or SciPy's equal. Pass on the rest."""
    if hasattr(base, "observed_RVs"):
        predictive = PriorPredictive(base)
        row, *others = predictive.rows
        if others or predictive.points_per_data_set > 1 or predictive.shape:
            return predictive
        return _in_closed_form(row, ()) or predictive
    if not isinstance(base, Variable):
        return base
    if not (
        _is_random(base) or isinstance(base.owner and base.owner.op, pm.SymbolicRandomVariable)
    ):
        raise TypeError("base is a tensor with nothing random in it. Use pm.X.dist(...).")
    (base,) = _snapshot([base])
    simulated = Simulated([base], base.ndim)
    return _in_closed_form(base, simulated.shape) or simulated


class Simulated(SimulatedMeasure):
    """A point picked at random from a draw of `rows`; its last `point_ndim` axes are one point."""

    def __init__(self, rows: Sequence[Variable], point_ndim: int) -> None:
        self.rows = rows
        self._draw = _sampler(rows)
        try:
            drawn = self._draw(1, np.random.default_rng(0))
        except NotImplementedError as error:
            raise UnsupportedModelError(
                f"The base cannot be drawn from ({error}). Give it proper distributions."
            ) from error
        except ValueError as error:
            reason = str(error).splitlines()[0]
            raise ValueError(f"The base has invalid parameters: {reason}") from error
        shapes = {values.shape[values.ndim - point_ndim :] for values in drawn}
        if len(shapes) > 1:
            raise UnsupportedModelError(f"The base's observations differ in shape: {shapes}.")
        self.shape = shapes.pop()
        self.discrete = all(values.dtype.kind in "biu" for values in drawn)
        self._numbers = sum(values.size for values in drawn)
        self.points_per_data_set = self._numbers // int(np.prod(self.shape))

    def sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        affordable = max(_NUMBERS_IN_ALL // self._numbers, _MIN_DATA_SETS)
        each = min(-(-size // affordable), self.points_per_data_set)
        data_sets, step = -(-size // each), max(1, _NUMBERS_AT_ONCE // self._numbers)
        points = []
        for start in range(0, data_sets, step):
            count = min(step, data_sets - start)
            pooled = np.hstack([x.reshape(count, -1, *self.shape) for x in self._draw(count, rng)])
            picks = rng.integers(self.points_per_data_set, size=(count, each))
            points.append(pooled[np.arange(count)[:, None], picks].reshape(-1, *self.shape))
        return rng.permutation(np.concatenate(points))[:size]

    @cached_property
    def support(self) -> tuple[float, float]:
        """Bounds found from the density, under many draws of any parameters that are random."""
        if self.shape:
            return -np.inf, np.inf
        x = pt.scalar(dtype="int64" if self.discrete else "float64")
        try:
            densities = [pm.logp(row, pt.full(row.shape, x), warn_rvs=False) for row in self.rows]
        except (NotImplementedError, RuntimeError):
            return -np.inf, np.inf
        density = _sampler([pt.max(each) for each in densities], x)
        draws = int(np.clip(2**14 // self._numbers, 8, 256))

        def possible(at: float) -> bool:
            found = density(draws, np.random.default_rng(0), int(at) if self.discrete else at)
            return any((each > -np.inf).any() for each in found)

        inside = self.sample(1024, np.random.default_rng(0))
        lower = -_reach(lambda at: possible(-at), -float(inside.min()), self.discrete)
        return lower + 0.0, _reach(possible, float(inside.max()), self.discrete)

    def __repr__(self) -> str:
        return f"<PyMC {self.rows[0].owner.op}>"


class PriorPredictive(Simulated):
    """The law of one observation, picked at random from a data set that a model's priors make."""

    def __init__(self, model: Any) -> None:
        if not model.observed_RVs:
            raise UnsupportedModelError(
                "The base model has no observed variable, so it predicts nothing. Give one "
                "observed= (only the shape matters), or use pm.X.dist(...) as the base."
            )
        if model.potentials:
            raise UnsupportedModelError(
                f"The base model has the Potential {model.potentials[0].name!r}, which a prior "
                "predictive would ignore. Express it as a distribution."
            )
        rows = _snapshot(model.observed_RVs)
        self._observed = {rv.name: row for rv, row in zip(model.observed_RVs, rows, strict=True)}
        ndim, *others = {getattr(row.owner.op, "ndim_supp", 0) for row in rows}
        if others:
            raise UnsupportedModelError("The base model observes both scalars and vectors.")
        super().__init__([_one_row(rows[0], ndim)] if len(rows) == 1 else rows, ndim)

    def data_sets(self, count: int, rows: int, rng: np.random.Generator) -> np.ndarray | None:
        if self.points_per_data_set != rows or rows == 1:
            return None
        drawn = self.simulate(count, rng).values()
        return np.hstack([x.reshape(count, -1, *self.shape) for x in drawn])

    def simulate(self, draws: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Draw whole data sets, each row with its own covariates: (draws, ...) for each name."""
        return dict(zip(self._observed, self._simulator(draws, rng), strict=True))

    @cached_property
    def _simulator(self) -> Callable:
        return _sampler(list(self._observed.values()))

    def __repr__(self) -> str:
        return f"<prior predictive of {', '.join(self._observed)}>"


class Derived(BaseMeasure):
    """A scalar distribution with fixed parameters, whose distribution function PyMC can derive."""

    def __init__(self, variable: Variable) -> None:
        x = pt.scalar()
        at = pt.floor(x) if variable.dtype.startswith(("int", "uint")) else x
        logs = [log(variable, at, warn_rvs=False).sum() for log in (pm.logcdf, pm.logccdf, pm.logp)]
        if any(map(_is_random, logs)):
            raise NotImplementedError("The parameters are random.")
        points = pt.vector()
        self._log_cdf, self._log_survival, self._log_mass = (
            _function([points], _batched([log], points.shape[0], {x: points})[0]) for log in logs
        )
        self._simulated = Simulated([variable], 0)
        self.discrete = self._simulated.discrete
        # PyMC often has a tail only as one minus the rest, so it is as good as the total mass.
        with np.errstate(all="ignore"):
            (log_total,) = self._log_cdf([2.0**50 if self.discrete else 1e50])
        self.resolution = float(np.fmax(1e-13, 10 * abs(log_total)))

    @property
    def support(self) -> tuple[float, float]:
        return self._simulated.support

    @cached_property
    def atoms(self) -> Atoms | None:
        if not self.discrete or self.support[1] - self.support[0] >= MAX_LISTED_ATOMS:
            return None
        values = np.arange(int(self.support[0]), int(self.support[1]) + 1)
        masses = _exp(self._log_mass, values, 0, 0)
        return Atoms(values[masses > 0], masses[masses > 0] / masses.sum())

    def sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return self._simulated.sample(size, rng)

    def cdf(self, x: ArrayLike) -> np.ndarray:
        return _exp(self._log_cdf, x, 0, 1)

    def survival(self, x: ArrayLike) -> np.ndarray:
        survival = _exp(self._log_survival, x, 1, 0)
        return np.where(np.isnan(survival), 1 - self.cdf(x), survival)

    def __repr__(self) -> str:
        return repr(self._simulated)


def _exp(log: Callable, x: ArrayLike, far_left: float, far_right: float) -> np.ndarray:
    x = np.asarray(x, dtype=float)
    result = np.select([x < 0, x > 0], [far_left, far_right], np.nan)
    with np.errstate(all="ignore"):
        result[np.isfinite(x)] = np.exp(log(x[np.isfinite(x)]))
    return np.minimum(result, 1)


def _in_closed_form(variable: Variable, shape: tuple[int, ...]) -> Any:
    """Give the variable's distribution if it has an exact distribution function, else None."""
    from scipy import stats

    op = variable.owner.op
    # A CustomDist may bear any name.
    name = None if "Custom" in type(op).__name__ else getattr(op, "name", None)
    if name in {*_SCIPY, "categorical", "diracdelta", "multivariate_normal"}:
        parameters = list(op.dist_params(variable.owner))
        if any(map(_is_random, parameters)):
            return None
        values = [value.astype(float).squeeze() for value in _function([], parameters)()]
        if name in _SCIPY and len(shape) < 2:
            return _SCIPY[name](stats, *(np.broadcast_to(value, shape)[()] for value in values))
        if name == "multivariate_normal" and len(shape) == 1 and shape[0] > 1:
            return stats.multivariate_normal(*values, allow_singular=True)
        if name == "categorical" and not shape:
            return dict(enumerate(values[0].ravel()))
        if name == "diracdelta" and not shape:
            return {values[0].item(): 1.0}
    try:
        return None if shape else Derived(variable)
    except (NotImplementedError, RuntimeError):
        return None


def _one_row(variable: Variable, point_ndim: int) -> Variable:
    """Shrink a variable to one row, which works only if all its rows have the same parameters."""
    try:
        row = change_dist_size(variable, (1,) * (variable.ndim - point_ndim))
        (drawn,) = _sampler([row])(2, np.random.default_rng(0))
    except (ValueError, TypeError, AssertionError, NotImplementedError):
        return variable
    return row if set(drawn.shape[1 : drawn.ndim - point_ndim]) <= {1} else variable


def _snapshot(variables: Sequence[Variable]) -> list[Variable]:
    """Copy a graph with its present data, so that a later `set_data` cannot change the base."""
    shared = [each for each in ancestors(variables) if isinstance(each, TensorSharedVariable)]
    copies = {each: pytensor.shared(each.get_value(), shape=each.type.shape) for each in shared}
    return clone_replace(list(variables), copies)


def _reach(possible: Callable[[float], bool], start: float, discrete: bool) -> float:
    """Find the greatest possible value, going up from one that is."""
    # A density that outlasts this has no bound; further out, its logarithm might overflow.
    far = start + (2.0**50 if discrete else 1e50)
    with np.errstate(all="ignore"):
        if possible(far):
            return np.inf
    cut = np.floor if discrete else float
    beyond = least_where(lambda x, _: np.array([not possible(cut(x[0]))]), np.zeros(1), start, far)
    last = float(cut(np.nextafter(beyond[0], -np.inf)))
    # An open bound, such as the 1 of a Beta, is the rounder of the two floats.
    bound = last if discrete else min(last, float(beyond[0]), key=lambda x: len(repr(x)))
    return bound if abs(bound) > 1e-300 else 0.0


def _is_random(variable: Variable) -> bool:
    return any(isinstance(each.type, RandomType) for each in ancestors([variable]))


def _function(inputs: list, outputs: Any, **options: Any) -> Callable:
    # Whatever the mode, a batched operation would compile its core with any C compiler it knows.
    with pytensor.config.change_flags(cxx=""):
        return pytensor.function(
            inputs, outputs, mode="FAST_COMPILE", on_unused_input="ignore", **options
        )


def _sampler(variables: Sequence[Variable], *inputs: Variable) -> Callable[..., list[np.ndarray]]:
    """Give a function of (draws, rng, *inputs) that leaves the variables' own generators alone."""
    draws = pt.lscalar()
    batch = _batched(variables, draws, {})
    generators = [each for each in ancestors(batch) if isinstance(each.type, RandomType)]
    stand_ins = {each: each.type() for each in generators if each.owner is None}
    function = _function([draws, *inputs, *stand_ins.values()], batch, givens=stand_ins)

    def sample(count: int, rng: np.random.Generator, *values: Any) -> list[np.ndarray]:
        streams = np.random.default_rng(rng.integers(2**63, size=2)).spawn(len(stand_ins))
        return function(count, *values, *streams)

    return sample


def _categorical(p: Any, size: Any) -> Variable:
    """Draw categories by inversion, as PyTensor's own sampler loops in Python."""
    size = p.shape[:-1] if isinstance(getattr(size, "type", None), NoneTypeT) else size
    _, uniform = pt.random.shared_rng(seed=0).uniform(size=tuple(size))
    return (uniform[..., None] > pt.cumsum(p, axis=-1)[..., :-1]).sum(axis=-1, dtype="int64")


def _batched(outputs: Sequence[Variable], draws: Variable, new: dict) -> list[Variable]:
    """Rebuild a graph so that all that is random in it has a leading axis of independent draws."""
    for node in toposort(outputs, blockers=list(new)):
        op, inputs = node.op, [new.get(each, each) for each in node.inputs]
        tensors = [each for each in node.inputs if each in new and hasattr(each.type, "ndim")]
        varying = any(new[each].ndim > each.ndim for each in tensors)
        random = any(isinstance(each.type, RandomType) for each in inputs)
        if isinstance(op, RandomVariable):
            _, size, *parameters = inputs
            if not isinstance(size.type, NoneTypeT):
                size = (draws, *size)
            elif not varying:
                one = op.make_node(*inputs).default_output()
                size = change_dist_size(one, (draws,), expand=True).owner.inputs[1]
            results = list(op.make_node(pt.random.shared_rng(seed=0), size, *parameters).outputs)
            if isinstance(op, CategoricalRV):
                results[1] = _categorical(parameters[0], size)
        elif random and not varying and isinstance(op, pm.SymbolicRandomVariable):
            rebuilt = op.make_node(*inputs).default_output()
            new[node.default_output()] = change_dist_size(rebuilt, (draws,), expand=True)
            continue
        elif (random or varying) and isinstance(op, OpFromGraph):
            inner = op.fgraph.bind(dict(zip(op.fgraph.inputs, node.inputs, strict=True)))
            results = _batched(inner, draws, new)
        elif random:
            raise UnsupportedModelError(
                f"The base draws by a loop ({op}) whose parameters are random, as a time series or "
                "a Truncated distribution may. Fix those parameters, or use another distribution."
            )
        elif varying and isinstance(op, Shape | Shape_i):
            results = [inputs[0].shape[1:] if isinstance(op, Shape) else inputs[0].shape[op.i + 1]]
        elif varying:
            results = vectorize_graph(node.outputs, {each: new[each] for each in tensors})
        elif any(each in new for each in node.inputs):
            results = op.make_node(*inputs).outputs
        else:
            continue
        new.update(zip(node.outputs, results, strict=True))
    return [new.get(each, each) for each in outputs]
