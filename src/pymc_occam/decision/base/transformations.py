"""Recognises the transformation behind a `log_jacobian`, so that new data can undergo it."""

from dataclasses import dataclass

import numpy as np

from pymc_occam.decision.align import Alignment

UNKNOWN_TRANSFORMATION = (
    "the transformation behind `log_jacobian` is known only if it is a rescaling, a log or a "
    "log1p, and another candidate observes the data themselves (a distribution such as "
    "pm.LogNormal needs none)"
)


@dataclass(frozen=True)
class Transformation:
    """z = scale * g(y) + origin, where g(y) is log(y + shift), or y if there is no `shift`."""

    shift: float | None = None
    scale: float = 1.0
    origin: float = 0.0

    def forward(self, y: np.ndarray) -> np.ndarray:
        return y if self == IDENTITY else self.scale * self._inner(y) + self.origin

    def backward(self, z: np.ndarray) -> np.ndarray:
        inner = (z - self.origin) / self.scale
        return inner if self.shift is None else np.exp(inner) - self.shift

    def log_slope(self, y: np.ndarray) -> np.ndarray:
        bend = np.zeros(y.shape) if self.shift is None else self._inner(y)
        return np.log(abs(self.scale)) - bend

    def _inner(self, y: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return y if self.shift is None else np.log(y + self.shift)


IDENTITY = Transformation()


def transformation_of(name: str, alignment: Alignment) -> Transformation | None:
    """The map from the data themselves to what a candidate observes; None if it is not known."""
    samples, entries = alignment.samples, alignment.entries
    if not samples[name].log_jacobian.any():
        return IDENTITY
    plain = next((key for key, sample in samples.items() if not sample.log_jacobian.any()), None)
    if plain is None:
        return None
    y, z = (samples[key].values[entries[key]] for key in (plain, name))
    for shift in (None, 0.0, 1.0):
        inner = Transformation(shift).forward(y)
        if not np.isfinite(inner + z).all() or len(np.unique(y)) < 3:
            continue
        scale = np.cov(inner, z, bias=True)[0, 1] / inner.var()
        found = Transformation(shift, scale, z.mean() - scale * inner.mean())
        slopes = samples[name].log_jacobian[entries[name]]
        fits = np.allclose(found.forward(y), z, rtol=0, atol=1e-6 * z.std())
        if fits and np.allclose(found.log_slope(y), slopes, rtol=0, atol=1e-6):
            return found
    return None
