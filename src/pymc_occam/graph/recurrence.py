"""A linear recurrence as one operation."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op, Variable


class Recurrence(Op):
    """``out[t] = x[t] + Σ decay[j] * out[t - 1 - j]`` on the last axis, with no Scan to compile.

    If `decay` has one axis more than `x`, it is ``decay[t, j]``.
    """

    __props__ = ()

    def make_node(self, x: Variable, decay: Variable) -> Apply:
        return Apply(self, [x, decay], [x.type()])

    def perform(
        self, node: Apply, inputs: list[np.ndarray], outputs: list[list[np.ndarray]]
    ) -> None:
        outputs[0][0] = solve_recurrence(*inputs)

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        (x, decay), lags = inputs, range(1, inputs[1].type.shape[-1] + 1)
        if timed := decay.ndim > x.ndim:
            decay = pt.stack([pt.roll(decay[..., ::-1, j - 1], j, axis=-1) for j in lags], axis=-1)
        backward = self(cotangents[0][..., ::-1], decay)[..., ::-1]
        slopes = [backward[..., lag:] * outputs[0][..., :-lag] for lag in lags]
        slopes = [
            pt.zeros_like(x)[..., lag:].set(slope) if timed else slope.sum(axis=-1)
            for lag, slope in zip(lags, slopes, strict=True)
        ]
        return [backward, pt.stack(slopes, axis=-1)]


def solve_recurrence(x: np.ndarray, decay: np.ndarray) -> np.ndarray:
    """All the series end to end, as one banded triangular system. Leading axes broadcast."""
    from scipy.linalg.blas import dtbsv

    lags, decay = decay.shape[-1], decay if decay.ndim > x.ndim else decay[..., None, :]
    x, decay = np.broadcast_arrays(x[..., None], decay)
    band = np.zeros((*x.shape[:-1], lags + 1))
    for lag in range(1, lags + 1):
        band[..., :-lag, lag] = -decay[..., lag:, lag - 1]
    band, lines = band.reshape(-1, *band.shape[-2:]), x[..., 0].reshape(-1, x.shape[-2])

    def solve(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
        return dtbsv(lags, matrix.reshape(-1, lags + 1).T, values.ravel(), lower=1, diag=1)

    solved = solve(band, lines).reshape(lines.shape)
    # A series that overflows spoils all those after it.
    for i in np.flatnonzero(~np.isfinite(solved[:, -1])):
        solved[i] = solve(band[i], lines[i])
    return solved.reshape(x.shape[:-1])
