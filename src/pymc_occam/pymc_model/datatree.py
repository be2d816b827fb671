"""Draws of a model's variables as a DataTree, laid out as `pm.sample` and Bambi lay out theirs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from pymc_occam.core.draws import as_dataset
from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import FRAME_ROWS
from pymc_occam.graph import internals
from pymc_occam.graph.internals import BaseModel
from pymc_occam.marginal.integral import Integral

# A Deterministic with more numbers than this is left out; PyMC computes it again when it is needed.
_MOST_NUMBERS = 20_000_000


@dataclass(frozen=True)
class TraceLayout:
    """What a trace of a model holds besides its draws, as the model stood when it was read.

    Attributes
    ----------
    data
        The groups ``observed_data`` and ``constant_data``.
    free
        The names of the free variables.
    """

    data: dict[str, dict[str, np.ndarray]]
    coords: dict[Hashable, ArrayLike]
    dims: dict[Hashable, Sequence[Hashable]]
    free: frozenset[str]
    is_bambi: bool

    @classmethod
    def of(cls, model: BaseModel, is_bambi: bool) -> "TraceLayout":
        data = {
            "observed_data": internals.find_observations(model),
            "constant_data": internals.find_constants(model),
        }
        coords, dims = internals.coords_and_dims_for_inferencedata(model)
        return cls(data, coords, dims, frozenset(x.name for x in model.free_RVs), is_bambi)

    def datatree(
        self,
        likelihood: Likelihood,
        theta: np.ndarray,
        chains: int,
        rng: np.random.Generator | None,
        method: str,
    ) -> xr.DataTree:
        """Latent variables are drawn given the data; or without `rng`, put at their modes."""
        # Importing ArviZ takes as long as a small comparison.
        from arviz_base import dict_to_dataset

        variables = [
            v
            for v in likelihood.space.variables
            if v.name in self.free
            or (FRAME_ROWS not in v.dims and len(theta) * np.prod(v.shape) <= _MOST_NUMBERS)
        ]
        if isinstance(likelihood, Integral):
            # The chains that draw the effects run through all the points.
            theta, likelihood = likelihood.given_the_data(theta, rng), likelihood.joint.likelihood
        posterior = as_dataset(likelihood, variables, theta, chains, rng)
        # A variable that the likelihood does not use is left for PyMC to draw from its prior.
        posterior = posterior.drop_vars([x for x in posterior if posterior[x].isnull().all()])
        posterior.attrs = {"inference_library": "pymc_occam", "method": method}
        if self.is_bambi:
            groups = [dim for dim in posterior.dims if str(dim).endswith("__factor_dim")]
            posterior = posterior.transpose(..., *groups).assign_attrs(modeling_interface="bambi")
        data = {
            name: dict_to_dataset(arrays, coords=self.coords, dims=self.dims, sample_dims=[])
            for name, arrays in self.data.items()
            if arrays
        }
        return xr.DataTree.from_dict({"posterior": posterior, **data})
