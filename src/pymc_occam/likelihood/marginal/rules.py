"""Rules for an integral over the real line, of a function near the standard Normal's shape.

Each gives nodes and log-weights, scaled so that exp(-x²/2) integrates to exactly one.
"""

import numpy as np
from scipy.special import logsumexp, roots_hermitenorm

type Rule = tuple[np.ndarray, np.ndarray]


def gauss_hermite(count: int) -> Rule:
    nodes, weights = roots_hermitenorm(count)
    return _scaled(nodes, np.log(weights) + nodes**2 / 2)


def stretched(count: int) -> Rule:
    """The trapezoid rule under a sinh map, for long tails and sharp shoulders.

    Gauss-Hermite's reach and its resolution both grow only as the root of the number of nodes.
    """
    grid = np.linspace(-1, 1, count) * (1.45 * np.log(count) - 1.2)
    return _scaled(1.5 * np.sinh(grid), np.log(np.cosh(grid)))


def product(rule: Rule, dimension: int) -> Rule:
    """The rule along each axis; the nodes are (points, dimension)."""
    index = np.indices((len(rule[0]),) * dimension).reshape(dimension, -1).T
    return rule[0][index], rule[1][index].sum(axis=1)


def _scaled(nodes: np.ndarray, log_weights: np.ndarray) -> Rule:
    return nodes, log_weights - logsumexp(log_weights - nodes**2 / 2)
