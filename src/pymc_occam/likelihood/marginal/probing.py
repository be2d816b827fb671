"""Finds which effects each term depends on, by moving them and watching."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.likelihood.marginal import LOO_REMEDY
from pymc_occam.likelihood.protocol import Differentiable

# Up to the first number of colours always; up to the second if a pass over them stays this small.
FEW_COLOURS, _MOST_COLOURS, MOST_ELEMENTS = 16, 400, 3e6
TOO_DENSE = (
    "too many are tied together, as in a long latent series or a Gaussian process. "
    f"{LOO_REMEDY} Or, if it applies, write a Gaussian process with pm.gp.Marginal, or effects "
    "less their mean with pm.ZeroSumNormal."
)


@dataclass(frozen=True)
class Witness:
    """A function of the effects and the parameters whose first values move when the terms would.

    Attributes
    ----------
    width
        The size of the largest array that one evaluation makes.
    used
        Mask of the terms that count.
    step
        How far to move an effect.
    """

    function: Differentiable
    width: int
    used: np.ndarray
    step: float

    def probe(self, z: np.ndarray, theta: np.ndarray) -> csr_array:
        """The incidence of the terms (rows) on the effects, near one point.

        Ranges of effects are halved level by level. Ranges that share no term are moved together,
        so the number of evaluations grows only with the logarithm of the number of effects.
        """

        def values(z: np.ndarray) -> np.ndarray:
            # One at a time: within a batch, equal inputs may be rounded differently.
            return self.function(np.append(z, theta)[None])[0, : len(self.used)]

        size, base = len(z), values(z)
        moves = self.step * np.random.default_rng(0).uniform(0.5, 1.0, size)
        terms = np.flatnonzero(self.used)
        ranges = np.zeros(len(terms), dtype=int)
        for shift in reversed(range(max(1, (size - 1).bit_length()))):
            halves = np.arange(size) >> shift
            colours = colour(_incidence(terms, ranges, (len(base), halves[-1] // 2 + 1)))
            if colours.max() >= np.clip(MOST_ELEMENTS / self.width, FEW_COLOURS, _MOST_COLOURS):
                raise UnsupportedModelError(TOO_DENSE)
            trials = 2 * colours[halves // 2] + halves % 2
            moved = (values(z + moves * (trials == i)) for i in range(2 * colours.max() + 2))
            changed = np.array([np.abs(x - base) > 1e-14 * np.abs(base) for x in moved])
            side, pair = np.nonzero(changed[2 * colours[ranges] + [[0], [1]], terms])
            terms, ranges = terms[pair], 2 * ranges[pair] + side
        return _incidence(terms, ranges, (len(base), size))


def colour(incidence: csr_array) -> np.ndarray:
    """A colour for each column, such that no row meets a colour twice."""
    size = incidence.shape[1]
    if np.diff(incidence.indptr).max() == size:
        return np.arange(size)
    graph = (incidence.T @ incidence).tocsr()
    neighbours, ends = graph.indices.tolist(), graph.indptr.tolist()
    colours = [-1] * size
    for column in range(size):
        taken = {colours[other] for other in neighbours[ends[column] : ends[column + 1]]}
        colours[column] = next(c for c in range(len(taken) + 1) if c not in taken)
    return np.array(colours)


def _incidence(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    return csr_array((np.ones(len(rows), dtype=bool), (rows, columns)), shape=shape)
