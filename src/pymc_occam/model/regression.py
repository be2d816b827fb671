"""Recognises generalised linear models, whose likelihoods have one maximum."""

import pytensor.scalar as ps
from pytensor.scalar.math import Sigmoid
from pytensor.tensor.random.basic import BernoulliRV, BinomialRV, NormalRV, PoissonRV

from pymc_occam.model.graphs import affine_variables, dependents, peel, without_link
from pymc_occam.model.outcomes import Scored
from pymc_occam.model.parameters import Layout


def is_unimodal(scored: list[Scored], layout: Layout) -> bool:
    """Whether the log-likelihood is concave, or is a Normal linear model with one free scale."""
    if any(part.dist is None for part in scored):
        return False
    for part in scored:
        [dist] = layout.bind([part.dist])
        op, arguments = dist.owner.op, dist.owner.inputs[2:]
        affine = affine_variables([dist], [layout.theta])
        varying = dependents([dist], [layout.theta])
        if isinstance(op, BernoulliRV | BinomialRV):
            predictor = without_link(arguments[-1], Sigmoid)
        elif isinstance(op, PoissonRV):
            predictor = without_link(arguments[0], ps.Exp)
        elif isinstance(op, NormalRV):
            predictor, scale = arguments[0], peel(arguments[1])
            if scale in varying and not (len(scored) == 1 and _is_own(part, layout)):
                return False
        else:
            return False
        if predictor in varying and predictor not in affine:
            return False
    return True


def _is_own(part: Scored, layout: Layout) -> bool:
    """Whether a Normal's scale is a scalar parameter that does not enter the mean."""
    assert part.dist is not None
    mean, scale = part.dist.owner.inputs[2], peel(part.dist.owner.inputs[3])
    is_parameter = scale in layout.values and not scale.ndim
    return is_parameter and mean not in dependents([mean], [scale])
