"""Where to look first: a wide proposal that does not depend on the observed data."""

import numpy as np

from pymc_occam.nml.counts import Counts
from pymc_occam.nml.experiment import Experiment
from pymc_occam.nml.information import Information
from pymc_occam.nml.proposal import Mixture

# On an interval, about the spread of Jeffreys' prior for a probability.
_SPREAD = 1.4


def opening_proposal(experiment: Experiment, rng: np.random.Generator) -> Mixture:
    """Two parts: one on the scale at which a single trial's distribution changes, one wider."""
    likelihood, warp = experiment.likelihood, experiment.warp
    bounded = warp.bounded
    centre = warp.from_box(likelihood.space.start)
    near = wide = np.diag(np.where(bounded, _SPREAD, 1 + np.abs(centre)))
    if experiment.luck is not None and not isinstance(likelihood, Counts):
        z = warp.from_box(likelihood.prior_draws(400, rng))
        centre = np.median(z, axis=0)
        near = np.diag(1.5 * np.median(np.abs(z - centre), axis=0) + 1e-12)
        wide = np.where(bounded, np.maximum(near, wide), near)
    elif isinstance(likelihood, Counts):
        if (logits := likelihood.table.logits) and not bounded.any() and experiment.luck is None:
            centre = np.linalg.lstsq(logits.matrix, -logits.offset)[0]
        # Nudged, since a product of parameters that start at zero has no slope there.
        points = centre + 1e-4 * rng.standard_normal((8, len(centre))) * (logits is None)
        information = Information(experiment)(points) / likelihood.table.trials.sum()
        precision = np.nan_to_num(information, posinf=0.0, neginf=0.0).mean(axis=0) / 4
        near = _root_of_inverse(precision + np.diag(bounded / _SPREAD**2))
        wide = _root_of_inverse(precision * np.outer(~bounded, ~bounded) + np.diag(bounded / 2.0))
    middle = np.where(warp.interval, 0.0, centre)
    return Mixture.single(centre, near, 3.0).joined(
        Mixture.single(middle, wide, 5.0 if warp.interval.all() else 1.0), 0.5
    )


def _root_of_inverse(precision: np.ndarray) -> np.ndarray:
    """A direction in which nothing changes gets the scale of its coordinates."""
    scales = np.sqrt(np.diagonal(precision))
    scales = np.where(scales > 0, scales, 1.0)
    values, vectors = np.linalg.eigh(precision / np.outer(scales, scales))
    return vectors / np.sqrt(np.where(values > 1e-10, values, 1.0)) / scales[:, None]
