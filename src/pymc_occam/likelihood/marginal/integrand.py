"""A function of the effects and the parameters, evaluated at many effects for each parameter."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pymc_occam.likelihood.protocol import Differentiable, select_data
from pymc_occam.likelihood.sample import Data

_CHUNK_ELEMENTS = 1 << 15


@dataclass(frozen=True)
class Integrand:
    """`z` is (batch, points, effects) and `theta` (batch, p); `function` takes them joined.

    Attributes
    ----------
    width
        The size of the largest array that one evaluation makes.
    """

    function: Differentiable
    width: int

    def __call__(self, z: np.ndarray, theta: np.ndarray, data: Data | None = None) -> np.ndarray:
        """The values, (batch, points, m)."""
        parts = [self.function(x, others) for _, x, others in self._chunks(z, theta, data)]
        values = np.concatenate(parts) if len(parts) > 1 else parts[0]
        return values.reshape(len(theta), z.shape[1], -1)

    def pullback(
        self, z: np.ndarray, theta: np.ndarray, weights: np.ndarray, data: Data | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """At each point, the gradients of the weighted values in the effects and the parameters."""
        weights = weights.reshape(-1, weights.shape[-1])
        parts = [
            self.function.pullback(x, weights[part], others)[1]
            for part, x, others in self._chunks(z, theta, data)
        ]
        slopes = np.concatenate(parts).reshape(len(theta), z.shape[1], -1)
        return slopes[..., : z.shape[-1]], slopes[..., z.shape[-1] :]

    def _chunks(
        self, z: np.ndarray, theta: np.ndarray, data: Data | None
    ) -> Iterator[tuple[slice, np.ndarray, Data | None]]:
        z = np.broadcast_to(z, (len(theta), *z.shape[1:]))
        members, points = np.divmod(np.arange(len(theta) * z.shape[1]), z.shape[1])
        step = max(1, _CHUNK_ELEMENTS // self.width)
        for start in range(0, len(members), step):
            part = slice(start, start + step)
            joined = np.hstack([z[members[part], points[part]], theta[members[part]]])
            yield part, joined, select_data(data, members[part])
