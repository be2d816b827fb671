"""Finds the data of which a likelihood Potential is the log-probability.

Nothing marks them, so each array of the Potential's own shape is tried in turn, and then each that
has a vector for every term. A Potential is called wrong only if its data cannot be anywhere else.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable, clone_replace
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_occam.core.observed import Kind
from pymc_occam.graph.numeric.program import evaluate
from pymc_occam.graph.operations import core_op
from pymc_occam.graph.traversal import dependents, has_loop, op_of, sources, strip_views, substitute
from pymc_occam.pymc_model.law import UNEXPECTED, Law, NotNormalisedError, Point
from pymc_occam.pymc_model.normalisation import MOST_LEVELS, find_law, law_of_choices

_log = logging.getLogger(__name__)

# The most arrays that are tried as the data.
_MOST_ARRAYS = 12
_UNTOLD = "its data could not be told from its other numbers"


def potential_law(
    terms: Variable, shape: tuple[int, ...], points: list[Point]
) -> tuple[Law, np.ndarray | None]:
    """The law, and its data unless several arrays could be those. Raises as `find_law` does."""
    terms = _with_slices_taken(terms, shape)
    constants = [v for v in sources([terms]) if isinstance(v, Constant) and np.size(v.data) > 1]
    try:
        return _law_by_number(terms, shape, constants, points)
    except NotImplementedError:
        wider = (
            v for v in constants if v.ndim > len(shape) and v.data.shape[: len(shape)] == shape
        )
        for _, inputs in sorted(_copies(wider).items())[:_MOST_ARRAYS]:
            data = inputs[0].data.astype(float)
            try:
                law = find_law(terms, inputs, data, np.ones(data.shape, dtype=bool), points)
            except (NotNormalisedError, *UNEXPECTED) as error:
                _log.debug("An array of a Potential is not a vector for each term: %s", error)
            else:
                return replace(_throughout(law.kinds.flat[0], shape), missing=law.missing), None
        raise


def with_data_as_input(terms: Variable, data: np.ndarray) -> tuple[Variable, Variable] | None:
    """The terms with one input in place of every copy of some whole-number data; and that input."""
    terms = _with_slices_taken(terms, data.shape)
    constants = (v for v in sources([terms]) if isinstance(v, Constant) and np.size(v.data) > 1)
    copies = [v for v in constants if np.array_equal(v.data, data)]
    if not copies or (data % 1).any():
        return None
    holder = pt.tensor(dtype="int64", shape=data.shape)
    return substitute([terms], {v: holder.astype(v.dtype) for v in copies})[0], holder


def _with_slices_taken(terms: Variable, shape: tuple[int, ...]) -> Variable:
    """Data may be a column of a table, or a series without its first value."""
    moving = dependents(
        [terms], [v for v in sources([terms]) if not (v.owner or isinstance(v, Constant))]
    )
    slices = [
        v
        for v in sources([terms]) - moving
        if isinstance(op_of(v), Subtensor) and v.ndim == len(shape)
    ]
    taken = {
        v: v.type.filter_variable(pt.constant(x))
        for v, x in zip(slices, evaluate(slices), strict=True)
        if shape and x.shape == shape
    }
    return substitute([terms], taken)[0]


def _copies(constants: Iterable[Variable]) -> dict[bytes, list[Variable]]:
    copies: dict[bytes, list[Variable]] = {}
    for v in constants:
        if (v.data != 1).any():
            copies.setdefault(v.data.astype(float).tobytes(), []).append(v)
    return copies


def _law_by_number(
    terms: Variable, shape: tuple[int, ...], constants: list[Variable], points: list[Point]
) -> tuple[Law, np.ndarray | None]:
    """The law if each term scores one number."""
    copies = _copies(v for v in constants if v.data.shape == shape)
    arrays = [copies[key] for key in sorted(copies)]
    if not 0 < len(arrays) <= _MOST_ARRAYS:
        raise NotImplementedError(_UNTOLD)

    found = ((law_of_choices(*_as_data(terms, x, arrays), points), x[0].data) for x in arrays)
    if choices := [(law, x.astype(float)) for law, x in found if law]:
        return choices[0] if len(choices) == 1 else (_throughout(Kind.MASS, shape), None)

    laws, faults, untried = [], [], False
    for inputs in arrays:
        try:
            laws.append(_law_of(*_as_data(terms, inputs, arrays), points))
        except NotNormalisedError as error:
            faults.append((error, inputs[0].data))
        except UNEXPECTED as error:
            _log.debug("An array of a Potential is not its data: %s", error)
            untried = True
    short = [(law, x) for law, x in laws if np.any(law.missing)]
    if whole := [(law, x) for law, x in laws if law.totalled and not np.any(law.missing)]:
        law, data = whole[0]
        if all(np.allclose(x, data) for _, x in whole):
            return law, data
        dense = any((law.kinds == Kind.DENSITY).any() for law, _ in whole)
        return _throughout(Kind.UNKNOWN if dense else Kind.MASS, shape), None
    # A weight, too, takes a probability from 1 to 0, and so does a covariate.
    weighted = any(_is_continuous(x) for _, x in [*faults, *short])
    tails = [(law, x) for law, x in laws if not law.totalled]
    if any(not (weighted and _is_factor(terms, copies[x.tobytes()], points[0])) for _, x in tails):
        return tails[0] if len(arrays) == 1 else (_throughout(Kind.MASS, shape), None)

    if short and len(constants) == len(arrays[0]):
        return short[0]
    if untried or _may_hide_data(terms, constants, arrays, points[0]):
        raise NotImplementedError(_UNTOLD)
    if len(short) == 1:
        return short[0]
    # Where two outcomes are scored together, the total over one is the density of the other.
    alone = [e for e, x in faults if e.finite and not (e.by_row or e.partial) and _is_continuous(x)]
    joint = sum(e.finite and e.by_row for e, _ in faults) > 1 or any(e.partial for e, _ in faults)
    if not faults or (joint and not alone):
        raise NotImplementedError(_UNTOLD)
    raise (alone or [faults[0][0]])[0]


def _throughout(kind: Kind, shape: tuple[int, ...]) -> Law:
    return Law(np.full(shape, kind), np.full(shape, kind == Kind.MASS))


def _is_continuous(x: np.ndarray) -> bool:
    return len(np.unique(x)) > MOST_LEVELS and bool((x % 1).any())


def _as_data(
    terms: Variable, inputs: list[Variable], arrays: list[list[Variable]]
) -> tuple[Variable, list[Variable], np.ndarray]:
    """The terms with what NumPy worked out from an array tied to it; its copies; and its values."""
    y, nodes = inputs[0], (v.owner for v in sources([terms]) if v.owner)
    indices = sources(x for n in nodes if isinstance(n.op, AdvancedSubtensor) for x in n.inputs[1:])
    is_index = y.dtype.startswith(("int", "uint")) and (y in indices or has_loop(terms))
    data = y.data.astype(int if is_index else float)
    z = y.astype("float64")
    forms = [z, 1 - z, 1 + z, z**2, pt.log(z), pt.log1p(-z), pt.gammaln(z + 1)]
    forms += [-form for form in forms]
    tied = {
        v: pt.specify_shape(form.astype(v.dtype), data.shape)
        for form, value in zip(forms, evaluate(forms), strict=True)
        for others in arrays
        if others is not inputs and np.allclose(others[0].data, value, rtol=1e-9, atol=0)
        for v in others
    }
    [terms] = substitute([terms], tied)
    if is_index or y.dtype.startswith("float"):
        return terms, inputs, data
    # Integer arithmetic would truncate the values between the data.
    real = pt.constant(data, dtype="float64")
    return clone_replace(terms, dict.fromkeys(inputs, real), rebuild_strict=False), [real], data


def _law_of(
    terms: Variable, inputs: list[Variable], data: np.ndarray, points: list[Point]
) -> tuple[Law, np.ndarray]:
    """The law with this array, or its exponential, as the data."""
    rows, z = np.ones(data.shape, dtype=bool), inputs[0].astype("float64")
    try:
        return find_law(terms, inputs, data, rows, points), data.astype(float)
    except NotNormalisedError as error:
        # The array may be the logarithm of the data, with the Jacobian written out.
        try:
            law = find_law(terms + z, inputs, data, rows, points) if _is_continuous(data) else None
        except NotNormalisedError:
            law = None
        if law is None or np.any(law.missing) or (law.kinds != Kind.DENSITY).any():
            raise error from None
        return law, np.exp(data)


def _changed(
    terms: Variable, inputs: list[Variable], value: np.ndarray, point: Point
) -> np.ndarray:
    return evaluate([terms], {**point, **dict.fromkeys(inputs, value)})[0]


def _is_factor(terms: Variable, inputs: list[Variable], point: Point) -> bool:
    once, twice = (_changed(terms, inputs, i * inputs[0].data.astype(float), point) for i in (1, 2))
    return np.allclose(2 * once, twice)


def _may_hide_data(
    terms: Variable, constants: list[Variable], arrays: list[list[Variable]], point: Point
) -> bool:
    """Whether the data may be in another shape, in the order of rows, or partly worked out."""
    nodes = [v.owner for v in sources([terms]) if v.owner]
    designs = {strip_views(x) for n in nodes if isinstance(core_op(n), Dot) for x in n.inputs}
    values, [before] = [inputs[0].data for inputs in arrays], evaluate([terms], point)
    others = (v.data for v in constants if v.data.shape != before.shape and v not in designs)
    if any(x.size >= before.size for x in others):
        return True
    if any(_is_function(x, y) for x in values for y in values if x is not y):
        return True
    for inputs, x in zip(arrays, values, strict=True):
        if x.dtype.kind == "f":
            middle = np.arange(x.size).reshape(x.shape) == x.size // 2
            moved = np.abs(_changed(terms, inputs, x + middle, point) - before)
            # An array that is only added, such as log binomial coefficients, came from the data.
            added = len(arrays) > 1 and np.allclose(moved[middle], 1)
            # Rows that depend on each other, as in a partial likelihood, have data in their order.
            if added or (moved[~middle] > 0).any():
                return True
    return False


def _is_function(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether y may be a function of x: it has its ties, and turns less often than noise does."""
    order = np.argsort(x.ravel())
    runs, rises = (np.diff(z.ravel()[order].astype(float)) for z in (x, y))
    if not runs.all():
        return bool(rises.any() and not rises[runs == 0].any())
    turns = np.count_nonzero(np.diff(np.sign(rises[rises != 0])))
    return bool(rises.any() and turns <= np.count_nonzero(rises) / 4)
