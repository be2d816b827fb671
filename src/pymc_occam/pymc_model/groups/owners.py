"""Which group each coordinate, term or constraint belongs to."""

import numpy as np

from pymc_occam.core.differentiable import Differentiable, sketch_jacobian
from pymc_occam.core.incidence import narrow_owners
from pymc_occam.core.space import ParameterSpace

_SPREADS = (0.9, 0.3, 1e-3)


def owners_of_inputs(
    function: Differentiable, space: ParameterSpace, of_output: np.ndarray, width: int
) -> np.ndarray:
    """By coordinate, the group of the outputs in which it has a slope."""
    rng = np.random.default_rng(0)
    points = space.generic_points(_SPREADS, rng)
    points = points if function.has_gradient else points[[1, 1]]

    def has_slope(mask: np.ndarray) -> np.ndarray:
        return (np.abs(sketch_jacobian(function, points, width, rng, mask)) > 0).any(axis=0)

    return list(narrow_owners(has_slope, of_output))[-1]


def owners_of_outputs(
    function: Differentiable, space: ParameterSpace, of_input: np.ndarray
) -> np.ndarray:
    """By output, the group of the coordinates that move it."""
    rng = np.random.default_rng(0)
    here, there = (space.generic_points(_SPREADS, rng) for _ in range(2))
    before = function(here)

    def moves(mask: np.ndarray) -> np.ndarray:
        after = function(np.where(mask, there, here))
        return ((after != before) & ~(np.isnan(after) & np.isnan(before))).any(axis=0)

    return list(narrow_owners(moves, of_input))[-1]
