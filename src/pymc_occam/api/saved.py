"""Opens a saved result of either kind."""

import os

import xarray as xr

from pymc_occam.api.comparison import Comparison
from pymc_occam.api.group_comparison import GroupComparison
from pymc_occam.report import group_storage
from pymc_occam.report.storage import open_file


def from_datatree(tree: xr.DataTree | str | os.PathLike[str]) -> Comparison | GroupComparison:
    """Open a comparison that `to_datatree` saved. It needs no model, and no pickle.

    Parameters
    ----------
    tree : xarray.DataTree, str or path-like
        The tree, or the file that it was written to.

    Returns
    -------
    Comparison or GroupComparison
        Whichever was saved.

    Raises
    ------
    OccamError
        If the tree is not a saved comparison, is damaged, or has a format newer than this
        package. It is also a `ValueError`.
    """
    tree = open_file(tree) if isinstance(tree, str | os.PathLike) else tree
    if isinstance(tree, xr.DataTree) and tree.attrs.get("format") == group_storage.FORMAT:
        return GroupComparison(*group_storage.read_tree(tree))
    return Comparison.from_datatree(tree)
