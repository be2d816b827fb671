"""Gaussian Markov random fields on a map, whose precision is as sparse as its neighbours."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor.elemwise import DimShuffle

from pymc_occam.core.incidence import components
from pymc_occam.errors import UnsupportedModelError
from pymc_occam.families.record import Family, Form
from pymc_occam.families.special import LOG_ROOT_TAU
from pymc_occam.graph.internals import check_parameters
from pymc_occam.graph.numeric.program import evaluate
from pymc_occam.graph.traversal import op_of

# An intrinsic field's precision is made definite by this much. Its sum is held at zero, so that
# only the other directions are left, in which it is far below the precision's own eigenvalues.
_JITTER = 1e-9


@dataclass(frozen=True, kw_only=True)
class Field(Form):
    """Along its last axis, `z` has the precision D - `dependence` W, where D holds W's row sums.

    Attributes
    ----------
    edges, strengths
        The pairs of neighbours, (2, count), and their elements of W.
    """

    edges: np.ndarray
    strengths: np.ndarray
    dependence: Variable


def _neighbours(adjacency: Variable) -> tuple[np.ndarray, np.ndarray]:
    """Each pair once, and its strength."""
    # A copy in double precision would be the largest array of the whole fit.
    while isinstance(op_of(adjacency), DimShuffle | ps.Cast):
        adjacency = adjacency.owner.inputs[0]
    [matrix] = evaluate([adjacency])
    matrix = matrix.reshape(matrix.shape[-2:])
    rows, columns = matrix.nonzero()
    if not np.allclose(matrix[rows, columns], matrix[columns, rows]):
        raise UnsupportedModelError("its matrix of neighbours is not symmetric.")
    edges = np.array([rows, columns], dtype=int)[:, rows < columns]
    return edges, np.ravel(np.asarray(matrix[*edges], dtype=float))


def _parts(edges: np.ndarray, size: int) -> int:
    """Into how many parts the map falls."""
    return int(components(edges[0], edges[1], size).max()) + 1


def _car_form(
    z: Variable, mu: Variable, adjacency: Variable, alpha: Variable, tau: Variable, _: Variable
) -> Field:
    edges, strengths = _neighbours(adjacency)
    if len(np.unique(edges)) < z.type.shape[-1]:
        raise UnsupportedModelError(
            "some areas have no neighbour, so their distribution is improper. Join each of them "
            "to its nearest area in W."
        )
    value = mu + z / pt.sqrt(tau.reshape(()))
    return Field(value, edges=edges, strengths=strengths, dependence=alpha.reshape(()))


def _icar_form(z: Variable, adjacency: Variable, sigma: Variable, _: Variable) -> Field:
    """PyMC holds the sum near zero only to help its samplers; here it is zero."""
    edges, strengths = _neighbours(adjacency)
    if (parts := _parts(edges, z.type.shape[-1])) > 1:
        raise UnsupportedModelError(
            f"the map falls into {parts} parts, whose levels have no proper distribution. Join "
            "the parts in W, or give each its own pm.ICAR."
        )
    dependence = pt.constant(1 - _JITTER, dtype="float64")
    value = sigma[..., None] * z
    return Field(value, zero_sum_axes=1, edges=edges, strengths=strengths, dependence=dependence)


def _squared_differences(x: Variable, edges: np.ndarray, strengths: np.ndarray) -> Variable:
    return pt.sum(strengths * (x[..., edges[0]] - x[..., edges[1]]) ** 2, axis=-1)


def _dense(edges: np.ndarray, strengths: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """W and its row sums."""
    matrix = np.zeros((size, size))
    matrix[*edges] = matrix[*edges[::-1]] = strengths
    return matrix, matrix.sum(axis=0)


def _car_logp(
    value: Variable, mu: Variable, adjacency: Variable, alpha: Variable, tau: Variable, _: Variable
) -> Variable:
    """With the constants that PyMC leaves out."""
    (edges, strengths), size = _neighbours(adjacency), value.type.shape[-1]
    (matrix, degrees), x = _dense(edges, strengths, size), value - mu
    alpha, tau = alpha.reshape(()), tau.reshape(())
    spectrum = np.linalg.eigvalsh(matrix / np.sqrt(np.outer(degrees, degrees)))
    log_det = size * pt.log(tau) + np.log(degrees).sum() + pt.log1p(-alpha * spectrum).sum()
    square = alpha * _squared_differences(x, edges, strengths) + (1 - alpha) * x**2 @ degrees
    logp = (log_det - tau * square) / 2 - size * LOG_ROOT_TAU
    return check_parameters(logp, alpha > -1, alpha < 1, tau > 0, msg="-1 < alpha < 1, tau > 0")


def _icar_logp(value: Variable, adjacency: Variable, sigma: Variable, width: Variable) -> Variable:
    """With the constants and the log σ that PyMC leaves out, and its Normal density for the sum."""
    (edges, strengths), size = _neighbours(adjacency), value.type.shape[-1]
    if _parts(edges, size) > 1:
        raise UnsupportedModelError(
            "An observed ICAR on a map with separate parts has no proper density. Join the parts "
            "in W, or give each its own pm.ICAR."
        )
    matrix, degrees = _dense(edges, strengths, size)
    log_det = np.log(np.linalg.eigvalsh(np.diag(degrees) - matrix)[1:]).sum()
    contrasts = log_det / 2 - (size - 1) * (pt.log(sigma) + LOG_ROOT_TAU)
    contrasts -= _squared_differences(value, edges, strengths) / (2 * sigma**2)
    level = pm.logp(pm.Normal.dist(0, width * np.sqrt(size)), value.sum(axis=-1) / np.sqrt(size))
    return check_parameters(contrasts + level, sigma > 0, msg="sigma > 0")


# They have no example, since their densities differ from PyMC's and an ICAR cannot be drawn.
Family(pm.CAR, logp=_car_logp, standard_form=_car_form).register()
Family(pm.ICAR, logp=_icar_logp, standard_form=_icar_form).register()
