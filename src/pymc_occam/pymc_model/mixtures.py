"""A mixture's components: starts that tell them apart, and maxima where one has collapsed."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable
from scipy.special import softmax

from pymc_occam.core.observed import Outcome
from pymc_occam.families.composite import mixture_of, point_masses
from pymc_occam.graph.numeric.program import evaluate
from pymc_occam.pymc_model.outcomes import OutcomeTerms

# A component has collapsed if it is so many times narrower than the widest, and has fewer than so
# many observations for each one that a location and a scale need.
_COLLAPSED = ((1e6, np.inf), (10, 5), (3, 1.3))
# Each component starts with this much of a row spread over all rows, so that none is collapsed.
_SMOOTHING = 0.3


def component_scores(dist: Variable, value: Variable) -> list[Variable]:
    """The log-weights, and each observation's log-density under each component (last axis)."""
    mixed = mixture_of(dist)
    assert mixed is not None
    weights, components, _ = mixed
    if len(components) > 1:
        return [pt.log(weights), pt.stack([pm.logp(c, value) for c in components], axis=-1)]
    axis = -components[0].owner.op.ndim_supp - 1
    return [pt.log(weights), pm.logp(components[0], pt.expand_dims(value, axis))]


def is_clusterable(dist: Variable | None) -> bool:
    """Whether it is a mixture in which any component could explain any observation."""
    mixed = None if dist is None else mixture_of(dist)
    return mixed is not None and not mixed.hurdle and not point_masses(dist)


def labelled_terms(part: OutcomeTerms) -> Variable:
    """The log-probability of each observation together with each label that it might have."""
    clustered = is_clusterable(part.dist)
    return pt.add(*component_scores(part.dist, part.value)) if clustered else part.terms


def random_labels(
    part: OutcomeTerms, point: dict[Variable, np.ndarray], count: int, rng: np.random.Generator
) -> np.ndarray:
    """Weights for `labelled_terms`: rows go to the nearest of some ascending centres."""
    outcome = part.outcome
    counts = outcome.counts(outcome.observed[None]) * outcome.term_frequencies
    if not is_clusterable(part.dist):
        return np.repeat(counts, count, axis=0)
    components = evaluate([labelled_terms(part)], point)[0].shape[-1]
    labels = cluster_rows(outcome.observed.reshape(counts.size, -1), components, count, rng)
    return ((np.eye(components)[labels] + _SMOOTHING / counts.size) * counts.T).reshape(count, -1)


def cluster_rows(
    rows: np.ndarray, components: int, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Random clusterings, (count, rows): each row's nearest among some ascending centres."""
    from scipy.spatial.distance import cdist

    rows = rows / np.where(rows.std(axis=0) > 0, rows.std(axis=0), 1.0)
    labels = []
    for member in range(count):
        centres = rows[rng.integers(len(rows), size=1)]
        for _ in range(components - 1):
            # Every other clustering favours distant centres, as k-means++ does.
            odds = cdist(rows, centres).min(axis=1) ** (2 * (member % 2)) + 1e-12
            centres = np.vstack([centres, rows[rng.choice(len(rows), p=odds / odds.sum())]])
        labels.append(cdist(rows, centres[np.argsort(centres[:, 0])]).argmin(axis=1))
    return np.array(labels)


def has_collapsed(outcome: Outcome, log_weights: np.ndarray, densities: np.ndarray) -> np.ndarray:
    """Whether a component is much narrower than the widest, and has few observations to show it.

    These are spurious maxima, which lie near the points where the likelihood is unbounded.
    """
    count, components = max(len(log_weights), len(densities)), densities.shape[-1]
    log_weights = log_weights.reshape(len(log_weights), -1, components)
    densities = densities.reshape(len(densities), -1, components)
    dimension = outcome.observed.size / densities.shape[1]
    with np.errstate(all="ignore"):
        shares = softmax(log_weights + densities, axis=-1) * outcome.term_frequencies[:, None]
        members = shares.sum(axis=1)
        height = np.where(shares > 0, shares * densities, 0.0).sum(axis=1) / members
        occupied = members > 0.5
        widest = np.where(occupied, height, np.inf).min(axis=1, keepdims=True)
        narrower = np.exp((height - widest) / dimension)
    few = members / (1 + dimension)
    collapsed = np.any([(narrower > ratio) & (few < most) for ratio, most in _COLLAPSED], axis=0)
    return np.broadcast_to((collapsed & occupied).any(axis=1), count)
