"""Tells a regular maximum of a mixture from one where a component sits on a few points."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable
from scipy.special import softmax

from pymc_occam.likelihood.sample import Outcome


def component_scores(dist: Variable, value: Variable) -> list[Variable]:
    """The log-weights, and each observation's log-density under each component (last axis)."""
    _, weights, *components = dist.owner.inputs
    if len(components) > 1:
        return [pt.log(weights), pt.stack([pm.logp(c, value) for c in components], axis=-1)]
    axis = -components[0].owner.op.ndim_supp - 1
    return [pt.log(weights), pm.logp(components[0], pt.expand_dims(value, axis))]


def has_collapsed(outcome: Outcome, log_weights: np.ndarray, densities: np.ndarray) -> np.ndarray:
    """Whether a component is much narrower than the widest, and has few observations to show it.

    Such maxima are accidents of the sample, on the slopes of the likelihood's singularities.
    """
    count, components = max(len(log_weights), len(densities)), densities.shape[-1]
    log_weights = log_weights.reshape(len(log_weights), -1, components)
    densities = densities.reshape(len(densities), -1, components)
    dimension = outcome.observed.size / densities.shape[1]
    with np.errstate(all="ignore"):
        shares = softmax(log_weights + densities, axis=-1) * outcome.scored_terms[:, None]
        members = shares.sum(axis=1)
        height = np.where(shares > 0, shares * densities, 0.0).sum(axis=1) / members
        occupied = members > 0.5
        widest = np.where(occupied, height, np.inf).min(axis=1, keepdims=True)
        narrower = np.exp((height - widest) / dimension)
    few = members / (1 + dimension)
    collapsed = (narrower > 1e6) | ((few < 5) & (narrower > 10)) | ((few < 1.3) & (narrower > 3))
    return np.broadcast_to((collapsed & occupied).any(axis=1), count)
