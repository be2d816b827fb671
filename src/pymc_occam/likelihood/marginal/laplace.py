"""Laplace's approximation, for components with too many effects for quadrature."""

import numpy as np
from scipy.special import logsumexp

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.likelihood.marginal import LOO_REMEDY
from pymc_occam.likelihood.marginal.arrays import sum_by
from pymc_occam.likelihood.marginal.factor import positive
from pymc_occam.likelihood.marginal.modes import AboutModes
from pymc_occam.likelihood.marginal.rules import gauss_hermite
from pymc_occam.likelihood.sample import Data

# Beyond this many nats for each effect, their distributions given the data are far from Normal.
_WORST_ERROR = 0.05


class Laplace(AboutModes):
    @property
    def points(self) -> int:
        return 4 * len(self.stencil.offsets)

    def integrate(
        self, theta: np.ndarray, data: Data | None = None, weights: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        pattern, peak = self.pattern, self.peak(theta, data)
        values = peak.height - peak.factor.log_determinant / 2
        if weights is None:
            return values, None
        rows, columns = pattern.ends
        share = weights.take(pattern.of_effect[rows], axis=1) * np.where(rows == columns, 0.5, 1)
        on_precision = -share * peak.factor.covariance()
        return values, self.follow(peak, weights, np.zeros(pattern.size), on_precision)

    def review(self, theta: np.ndarray) -> str:
        self.refuse_other_peaks(theta, reach=1.0)
        error = abs(self._error(theta))
        if not error < max(1.0, _WORST_ERROR * self.pattern.size):
            raise UnsupportedModelError(
                f"too many are tied together for quadrature, and the data say so little about "
                f"each that Laplace's approximation is off by about {error:.2g} nats. {LOO_REMEDY}"
            )
        return (
            f"by Laplace's approximation, whose error here is roughly {max(error, 1e-3):.1g} nats"
        )

    def _error(self, theta: np.ndarray) -> float:
        """What quadrature along each effect in turn would add, with the others at their modes."""
        pattern, peak = self.pattern, self.peak(theta[None], None)
        nodes, log_weights = gauss_hermite(15)
        scale = positive(peak.precision[0, : pattern.size]) ** -0.5
        top, total = self.counted(peak.z[:, None], peak.theta, None)[0], 0.0
        for direction, slots in zip(pattern.directions, pattern.slots, strict=True):
            move = nodes[:, None] * scale * direction
            values = self.counted((peak.z + move)[None], peak.theta, None)[0] - top
            # A constraint holds the mode on a slope.
            rise = sum_by(slots, values, pattern.size) - move * (peak.z + peak.slope + move / 2)
            rise = np.nan_to_num(rise[:, direction > 0], nan=-np.inf)
            total += logsumexp(rise + log_weights[:, None], axis=0).sum()
        return total
