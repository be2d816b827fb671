"""Knows a process, which is latent even if its hyperparameters are constants."""

import math

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pytensor.graph import Variable
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot

from pymc_occam.core.sparse import flat_positions
from pymc_occam.families import family_of
from pymc_occam.families.composite import core_distribution, is_custom
from pymc_occam.graph.operations import core_op
from pymc_occam.graph.traversal import all_ops, op_of, sources
from pymc_occam.pymc_model.latent.probe import (
    MANY,
    Graph,
    Probe,
    location_and_scale,
    proportional,
)
from pymc_occam.pymc_model.snapshot import FreeVariable

# How `pm.gp` ends the names of the standardised variables that it makes.
_GP_SUFFIXES = ("_rotated_", "_hsgp_coeffs", "_hsgp_coeffs_")
# An innovation in the middle of a series moves at least so many values.
_LEAST_MEMORY = 3
# A sum to zero gives less correlation than this. Single precision leaves the second number.
_LEAST_CORRELATION, _ROUNDING = 0.15, 1e-6


def is_process(graph: Graph, variable: FreeVariable) -> bool:
    """Whether it is a series or a field, or the innovations or basis coefficients of one."""
    dist = core_distribution(variable.dist)
    spatial = isinstance(op_of(dist), pm.CAR.rv_type | pm.ICAR.rv_type)
    if spatial or family_of(dist).step_logp or variable.name.endswith(_GP_SUFFIXES):
        return True
    if variable.start.size < MANY or not variable.is_continuous:
        return False
    if is_custom(dist) and any(isinstance(op, Scan | CumOp) for op in all_ops([dist])):
        return True
    tests = (_is_correlated, _accumulates, _is_spectral, _is_under_a_root)
    return any(test(graph, variable) for test in tests)


def _is_correlated(graph: Graph, variable: FreeVariable) -> bool:
    """Whether values by row or group, and not a regression's, have a full covariance matrix."""
    inputs = core_distribution(variable.dist).owner.inputs
    if not core_distribution(variable.dist).owner.op.ndim_supp:
        return False
    arguments = (graph.at(x) for x in inputs if getattr(x, "ndim", 0) > 1 and not _is_draw(x))
    matrices = (x for x in arguments if x.shape[-1] == x.shape[-2] >= MANY)
    full = any(np.triu(x, 1).any() for x in matrices)
    return full and Probe(graph, graph.outputs).by_group(variable) is not None


def _is_draw(x: Variable) -> bool:
    return hasattr(op_of(x), "ndim_supp")


def _accumulates(graph: Graph, z: FreeVariable) -> bool:
    """Whether some array of about z's length is triangular in it.

    A cumulative sum is, and a recursion, and a product or a solve with a Cholesky factor.
    """

    def as_long(length: int) -> bool:
        return any(abs(length - n) <= n / 4 for n in (z.start.size, *z.start.shape) if n >= MANY)

    arrays = [
        x
        for x in graph.downstream(z)
        if not isinstance(x.owner.op, Elemwise | DimShuffle)
        and (None in x.type.shape or as_long(math.prod(x.type.shape)))
    ]
    # Sums of positive steps are cutpoints or a monotone curve.
    if not arrays or not graph.bounds_of(z).signed or graph.bounds_of(z).tied:
        return False
    probe, shape = Probe(graph, arrays), z.start.shape
    lines = np.moveaxis(flat_positions(shape), np.argmax(shape), -1)
    line = lines.reshape(-1, max(shape))[z.start.size // max(shape) // 2]
    elements = line.take([0, len(line) - 1, *(len(line) // 2 + np.arange(-1, 2))], mode="clip")
    moved = np.array([[mask.sum() for mask in probe.moved_by(z, i)] for i in elements])
    triangular = (moved[:2].min(axis=0) <= 1) & (moved[2:].min(axis=0) >= _LEAST_MEMORY)
    value = graph.generic(z, 0.5)
    ahead, origin, behind = (probe({z: x * value}) for x in (1, 0, -2))
    for i in np.flatnonzero(triangular):
        op = core_op(arrays[i].owner)
        linear = proportional(behind[i] - origin[i], ahead[i] - origin[i], -2)
        # Before a design matrix, a triangular one only changes the basis of a regression.
        series = isinstance(op, CumOp) or not _enters_design(graph, arrays[i])
        if as_long(len(origin[i])) and (isinstance(op, Scan) or (linear and series)):
            return True
    return False


def _enters_design(graph: Graph, array: Variable) -> bool:
    products = (x for x in sources(graph.outputs) if x.owner and isinstance(core_op(x.owner), Dot))
    return any(array in sources(x.owner.inputs) for x in products)


def _is_spectral(graph: Graph, z: FreeVariable) -> bool:
    """Whether z weights sinusoids under the root of a spectral density, as an HSGP's basis does."""
    for product in (x for x in graph.downstream(z) if isinstance(core_op(x.owner), Dot)):
        parts = sources([product, z.dist])
        if any(isinstance(op_of(x), ps.Sin | ps.Cos) for x in parts):
            roots = (graph.at(x) for x in parts if isinstance(op_of(x), ps.Sqrt))
            if any(x.size == z.start.size and x.min() < x.max() / 10 for x in roots):
                return True
    return False


def _is_under_a_root(graph: Graph, z: FreeVariable) -> bool:
    """Whether z is multiplied by a kernel's symmetric root, or by its scaled eigenvectors."""
    own, found = {z.value, *graph.downstream(z)}, location_and_scale(z)
    for product in (x for x in own if found and x.owner and isinstance(core_op(x.owner), Dot)):
        side = int(product.owner.inputs[1] in own)
        factor, varying = product.owner.inputs[1 - side], product.owner.inputs[side]
        if factor in own or factor.ndim != 2 or _enters_design(graph, product):
            continue
        matrix = graph.at(factor) if side else graph.at(factor).T
        if not (len(matrix) >= matrix.shape[1] >= MANY and _has_axes(matrix)):
            continue
        probe, scales = Probe(graph, [varying]), np.broadcast_to(graph.at(found[1]), z.start.shape)
        [ahead], [origin] = (probe({z: x * scales.ravel()}) for x in (1, 0))
        widths = np.moveaxis((ahead - origin).reshape(graph.at(varying).shape), -1 - side, 0)
        if _is_root(matrix * widths.reshape(len(widths), -1)[:, 0]):
            return True
    return False


def _has_axes(matrix: np.ndarray) -> bool:
    """Whether it is symmetric or has orthogonal columns, and is dense, as contrasts are not."""
    one, other = (matrix @ (np.arange(matrix.shape[1]) % 2 == i) for i in range(2))
    orthogonal = abs(one @ other) < _ROUNDING * (one @ one + other @ other)
    symmetric = matrix.shape == matrix.T.shape and proportional(matrix, matrix.T, 1.0)
    return (orthogonal or symmetric) and np.mean(matrix[:, matrix.any(axis=0)] != 0) > 0.75


def _is_root(matrix: np.ndarray) -> bool:
    """Whether a square one correlates its rows, or a thin one has a spectrum that has died away.

    A stationary kernel gives all rows one variance, which principal components do not.
    """
    rows, columns = (np.linalg.norm(matrix, axis=axis) for axis in (1, 0))
    if 4 * len(columns) < 3 * len(rows):
        return columns.min() < columns.max() / 10 and rows.min() > 0.8 * rows.max()
    middle = len(rows) // 2
    return np.sort(np.abs(matrix @ matrix[middle]) / (rows * rows[middle]))[-2] > _LEAST_CORRELATION
