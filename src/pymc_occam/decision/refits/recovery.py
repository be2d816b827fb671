"""How often each penalty finds the model that made the data."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr


@dataclass(frozen=True, repr=False, eq=False)
class Recovery:
    """Choices on data simulated from each fitted candidate. Printing it gives their shares.

    Attributes
    ----------
    confusion : xarray.DataArray
        The share of the data sets from each ``true`` model on which each ``penalty`` picks the
        ``chosen`` one. Ties are shared. A row falls short of 1 by its share of `failed`.
    failed : xarray.DataArray
        The share on which no choice was made, by penalty and true model: a refit did not
        converge, or every utility is -inf.
    draws : int
        The number of data sets from each model.
    notes : tuple of str
        Caveats, in plain words.
    """

    confusion: xr.DataArray
    failed: xr.DataArray
    draws: int
    notes: tuple[str, ...] = ()

    @property
    def mcse(self) -> xr.DataArray:
        """The Monte Carlo standard error of each share in `confusion`."""
        variance = (self.confusion * (1 - self.confusion)).clip(min=0) / self.draws
        return (variance**0.5).rename("mcse")

    @property
    def table(self) -> pd.DataFrame:
        """`confusion` with a row for each penalty and true model, and a column for each choice."""
        penalties, names = (self.confusion[dim].to_numpy() for dim in ("penalty", "true"))
        return pd.DataFrame(
            self.confusion.to_numpy().reshape(-1, len(names)).copy(),
            pd.MultiIndex.from_product([penalties, names], names=["penalty", "true"]),
            pd.Index(names, name="chosen", tupleize_cols=False),
        )

    def __repr__(self) -> str:
        heading = (
            f"Share of {self.draws:,} simulated data sets on which each model is chosen "
            f"(Monte Carlo error at most {np.max(self.mcse.to_numpy()):.3f})"
        )
        return "\n".join([heading, self.table.to_string(float_format="{:.3f}".format), *self.notes])
