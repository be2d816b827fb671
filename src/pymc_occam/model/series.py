"""Time series scored one step at a time, given their first values."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Apply, Op, Variable

from pymc_occam.model import names

SeriesOp = names.AutoRegressiveRV | names.RandomWalkRV | names.GARCH11RV | names.EulerMaruyamaRV


def score_steps(dist: Variable, value: Variable) -> tuple[Variable, int]:
    """The log-density of each step, with time last, and how many first values are given."""
    op, inputs = dist.owner.op, dist.owner.inputs
    if isinstance(op, names.RandomWalkRV):
        time = -op.ndim_supp
        steps = pt.moveaxis(pt.diff(value, axis=time), time, 0)
        return pt.moveaxis(pm.logp(inputs[1], steps), 0, -1), 1
    if isinstance(op, names.AutoRegressiveRV):
        rho, given, first = inputs[0], op.ar_order, int(op.constant_term)
        lags = [
            rho[..., first + i, None] * value[..., given - i - 1 : -i - 1] for i in range(given)
        ]
        mean, scale = sum(lags, rho[..., :1] if first else 0.0), inputs[1][..., None]
    elif isinstance(op, names.GARCH11RV):
        omega, alpha, beta, initial = (x.astype("float64")[..., None] for x in inputs[:4])
        shocks = omega + alpha * value[..., :-1] ** 2
        first = pt.broadcast_to(initial**2, shocks[..., :1].shape)
        variance = Recurrence()(pt.concatenate([first, shocks], axis=-1), beta + 0 * first)
        mean, scale, given = 0.0, pt.sqrt(variance[..., 1:]), 1
    else:
        drift, diffusion = op.sde_fn(value[..., :-1], *(x[..., None] for x in inputs[2:-1]))
        mean, scale, given = value[..., :-1] + op.dt * drift, np.sqrt(op.dt) * diffusion, 1
    return pm.logp(pm.Normal.dist(mean, scale), value[..., given:]), given


class Recurrence(Op):
    """``out[t] = x[t] + decay * out[t - 1]`` along the last axis, with no Scan to compile."""

    __props__ = ()

    def make_node(self, x: Variable, decay: Variable) -> Apply:
        return Apply(self, [x, decay], [x.type()])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[Any]) -> None:
        from scipy.signal import lfilter

        x, decay = inputs
        rows = zip(x.reshape(decay.size, -1), decay.ravel(), strict=True)
        filtered = [lfilter([1.0], [1.0, -rate], row) for row, rate in rows]
        outputs[0][0] = np.reshape(filtered, x.shape)

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        backward = self(cotangents[0][..., ::-1], inputs[1])[..., ::-1]
        return [backward, (backward[..., 1:] * outputs[0][..., :-1]).sum(axis=-1, keepdims=True)]
