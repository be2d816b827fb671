"""Draws from distributions, a batch of parameter values at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_occam.model.numeric import Program


class Sampler:
    """Draws `dist` once for each member of a batch of its `inputs`."""

    def __init__(
        self,
        dist: Variable,
        inputs: Mapping[Variable, np.ndarray],
        fixed: Mapping[Variable, np.ndarray] | None = None,
    ) -> None:
        roots = [v for v in ancestors([dist]) if isinstance(v.type, RandomType) and not v.owner]
        generators: dict[Variable, Any] = dict.fromkeys(roots, np.random.default_rng(0))
        self._generators = len(generators)
        self._program = Program({**inputs, **generators}, [dist], fixed)

    def __call__(self, count: int, rng: np.random.Generator, *inputs: np.ndarray) -> np.ndarray:
        # Operations that run one member at a time copy their generator, so each needs its own.
        streams = [
            np.array(rng.spawn(count) if self._program.loops else [rng] * count, dtype=object)
            for _ in range(self._generators)
        ]
        [draws] = self._program(*inputs, *streams)
        return np.broadcast_to(draws, (count, *draws.shape[1:]))
