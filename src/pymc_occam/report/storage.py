"""A comparison as a DataTree of plain arrays and JSON, which netCDF and Zarr can hold.

Models are stored by position, because their names may be anything. The groups ``table`` and
``draws`` are for other readers: when a file is opened they are computed again, as a check.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pymc_occam.errors import FormatError
from pymc_occam.notes import ComparisonNote, Note, in_words
from pymc_occam.report.labels import from_json, object_array, packed, to_json, unpacked
from pymc_occam.report.records import FitRecord, Record
from pymc_occam.selection.distribution import Distribution, Distributions
from pymc_occam.selection.penalties import PENALTIES, Penalties, PenaltyValue, PosteriorPenalty
from pymc_occam.selection.ranking import Ranking
from pymc_occam.selection.scores import LogScores, PosteriorScores, WeightedScores

FORMAT = "pymc-occam comparison"
FORMAT_VERSION = 1

_FACTS = ("names", "status", "n", "unit", "seed")
_PENALTY_FACTS = ("value", "mcse", "method", "reason")
_BY_MODEL = ("log_score", "log_score_error", "k")
_BY_UNIT = ("lppd", "p_loo", "pareto_k", "p_waic")
# With their values in a file of the first release, which took only traces.
_BY_POSTERIOR = {
    "samples": 0,
    "methods": "",
    "loo_mcse": np.nan,
    "waic_mcse": np.nan,
    "p_latent": 0.0,
}
_FIT_ARRAYS = ("estimate", "errors", "pointwise")


def write_tree(record: Record) -> xr.DataTree:
    ranking, scores = record.ranking, record.ranking.scores
    names, penalties = scores.names, ranking.penalties
    if len(set(from_json(to_json(names)))) < len(names):
        raise ValueError("Two models' names have the same text. Name the models with strings.")
    groups = _write_scores(scores)
    groups["evidence"].attrs["penalties"] = to_json(
        {
            "name": penalties.name,
            "by_model": [
                (name, {key: getattr(penalty, key) for key in _PENALTY_FACTS})
                for name, penalty in penalties.by_model.items()
            ],
            "notes": in_words(penalties.notes),
        }
    )
    for name, fit in record.fits.items():
        groups |= _write_fit(fit, f"fits/model_{names.index(name)}")
    groups["distributions"] = xr.Dataset(attrs={"notes": to_json(record.distributions.notes)})
    for i, panel in enumerate(record.distributions.panels):
        groups[f"distributions/variable_{i}"] = _write_panel(panel, names)

    shown = {"model": object_array(map(str, ranking.table.index))}
    groups["table"] = xr.Dataset(
        {name: ("model", column.to_numpy(copy=True)) for name, column in ranking.table.items()},
        shown,
    )
    groups["draws"] = ranking.draws.copy().assign_coords(shown).to_dataset()
    groups["/"] = xr.Dataset(
        attrs={
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "prior": record.prior,
            "versions": to_json(dict(record.versions)),
        }
    )
    return xr.DataTree.from_dict(groups)


def read_tree(tree: xr.DataTree) -> Record:
    if tree.attrs.get("format") != FORMAT:
        raise FormatError(
            "This DataTree is not a saved comparison: those come from Comparison.to_datatree(). "
            'To rank posterior draws, use compare(traces, penalty="loo").'
        )
    with reading(tree, FORMAT_VERSION):
        record = _read_record(tree)
        saved, computed = np.asarray(tree["table"]["utility"]), record.ranking.table["utility"]
        np.testing.assert_allclose(saved, computed, err_msg="the table does not match the scores")
        np.testing.assert_allclose(tree["draws"]["utility"], record.ranking.draws)
    return record


@contextmanager
def reading(tree: xr.DataTree, version: int) -> Iterator[None]:
    """Refuse a tree of a later version, and one in whose reading anything goes wrong."""
    if (found := int(tree.attrs.get("format_version", version))) > version:
        raise FormatError(
            f"This comparison was saved in format version {found}, but this pymc-occam reads "
            f"versions up to {version}. Upgrade pymc-occam to open it."
        )
    try:
        yield
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(
            f"This saved comparison is incomplete or damaged ({type(error).__name__}). Save the "
            "whole tree again with to_datatree(), and open it unchanged."
        ) from error


def open_file(path: str | os.PathLike[str]) -> xr.DataTree:
    path = Path(path).expanduser().resolve(strict=True)
    try:
        with xr.open_datatree(path) as opened:
            return opened.load()
    except (ImportError, KeyError, OSError, RuntimeError, ValueError) as error:
        raise FormatError(
            f"{path.name!r} could not be read ({error}). If it is damaged, save the comparison "
            "again. A netCDF file needs this package's `netcdf` extra."
        ) from error


def _read_record(tree: xr.DataTree) -> Record:
    scores = _read_scores(tree)
    stored = from_json(tree["evidence"].attrs["penalties"])
    by_model = {name: PenaltyValue(**penalty) for name, penalty in stored["by_model"]}
    fitted = not isinstance(PENALTIES.get(stored["name"]), PosteriorPenalty)
    fits = {
        name: _read_fit(tree, f"fits/model_{i}")
        for i, name in enumerate(scores.names)
        if fitted and scores.status[i] != "failed"
    }
    panels = [
        _read_panel(group_of(tree, f"distributions/variable_{i}"), scores.names)
        for i in range(len(tree["distributions"].children))
    ]
    return Record(
        Ranking(scores, Penalties(stored["name"], by_model, as_notes(stored["notes"]))),
        fits,
        Distributions(tuple(panels), from_json(tree["distributions"].attrs["notes"])),
        str(tree.attrs["prior"]),
        from_json(tree.attrs["versions"]),
    )


def as_notes(texts: Iterable[str]) -> tuple[Note, ...]:
    """A file holds notes in words, so that it reads the same whatever their wording becomes."""
    return tuple(ComparisonNote.TEXT(text=text) for text in texts)


def group_of(tree: xr.DataTree, path: str) -> xr.Dataset:
    """In memory, and sharing none of it with the tree."""
    dataset = tree[path].to_dataset()
    return unpacked(dataset).assign_attrs(dataset.attrs)


def _write_scores(scores: LogScores) -> dict[str, xr.Dataset]:
    arrays: dict[str, Any] = {name: ("model", getattr(scores, name)) for name in _BY_MODEL}
    arrays |= {name: ("model", values) for name, values in scores.diagnostics.items()}
    arrays |= {"draws": (("draw", "model"), scores.draws), "labels": ("unit", scores.labels)}
    for dim, atoms in (("unit", scores.units), ("prior", scores.prior)):
        if atoms is not None:
            arrays[f"{dim}_scores"] = ((dim, "model"), atoms.scores)
            arrays[f"{dim}_counts"] = (dim, atoms.counts)
    if scores.optimism is not None:
        arrays["optimism"] = (("unit", "model"), scores.optimism)
    if scores.posterior is not None:
        arrays |= {x: (("unit", "model"), getattr(scores.posterior, x)) for x in _BY_UNIT}
        arrays |= {x: ("model", getattr(scores.posterior, x)) for x in _BY_POSTERIOR}
    facts = {name: getattr(scores, name) for name in _FACTS} | {"notes": in_words(scores.notes)}
    attrs = {"facts": to_json(facts), "diagnostics": to_json(list(scores.diagnostics))}
    return {
        "evidence": packed(xr.Dataset(arrays)).assign_attrs(
            attrs, effective_units=scores.effective_units
        )
    }


def _read_scores(tree: xr.DataTree) -> LogScores:
    dataset = group_of(tree, "evidence")
    arrays: dict[str, Any] = {str(name): array.values for name, array in dataset.items()}
    prior, posterior = None, None
    if "prior_scores" in arrays:
        prior = WeightedScores(arrays["prior_scores"], arrays["prior_counts"])
    if "samples" in arrays:
        arrays = {x: np.full(len(arrays["samples"]), y) for x, y in _BY_POSTERIOR.items()} | arrays
        posterior = PosteriorScores(**{name: arrays[name] for name in (*_BY_UNIT, *_BY_POSTERIOR)})
    facts = from_json(dataset.attrs["facts"])
    return LogScores(
        **facts | {"notes": as_notes(facts["notes"])},
        **{name: arrays[name] for name in (*_BY_MODEL, "draws", "labels")},
        units=WeightedScores(arrays["unit_scores"], arrays["unit_counts"]),
        # The first release did not save it.
        effective_units=float(dataset.attrs.get("effective_units", arrays["unit_counts"].sum())),
        prior=prior,
        posterior=posterior,
        optimism=arrays.get("optimism"),
        diagnostics={name: arrays[name] for name in from_json(dataset.attrs["diagnostics"])},
    )


def _write_fit(fit: FitRecord, path: str) -> dict[str, xr.Dataset]:
    facts = {f.name: getattr(fit, f.name) for f in fields(fit) if f.name not in _FIT_ARRAYS}
    # Some file formats forget the order of the variables.
    attrs = {"facts": to_json(facts), "variables": to_json(list(fit.estimate.data_vars))}
    return {
        path: xr.Dataset(attrs=attrs),
        f"{path}/estimate": packed(fit.estimate),
        f"{path}/errors": packed(fit.errors),
        f"{path}/pointwise": packed(fit.pointwise.to_dataset(name="log_likelihood")),
    }


def _read_fit(tree: xr.DataTree, path: str) -> FitRecord:
    attrs = tree[path].attrs
    order = from_json(attrs["variables"])
    return FitRecord(
        **from_json(attrs["facts"]),
        estimate=group_of(tree, f"{path}/estimate")[order],
        errors=group_of(tree, f"{path}/errors")[order],
        pointwise=group_of(tree, f"{path}/pointwise")["log_likelihood"],
    )


def _write_panel(panel: Distribution, names: tuple[str, ...]) -> xr.Dataset:
    arrays = {"x": panel.x, "mean": panel.mean, "variance": panel.variance}
    arrays |= {f"model_{names.index(name)}": curve for name, curve in panel.curves.items()}
    dataset = xr.Dataset({name: ("point", values) for name, values in arrays.items()})
    for name, bins in panel.calibration.items():
        dataset[f"calibration_{names.index(name)}"] = (f"bin_{names.index(name)}", "column"), bins
    return packed(dataset).assign_attrs(
        facts=to_json([panel.name, panel.discrete]),
        counted=panel.counted,
        follow_up=panel.follow_up,
    )


def _read_panel(dataset: xr.Dataset, names: tuple[str, ...]) -> Distribution:
    arrays: dict[Any, np.ndarray] = {name: array.values for name, array in dataset.items()}
    curves, calibration = (
        {name: arrays[key] for i, name in enumerate(names) if (key := f"{stem}_{i}") in arrays}
        for stem in ("model", "calibration")
    )
    name, discrete = from_json(dataset.attrs["facts"])
    x, mean, variance = (arrays[key] for key in ("x", "mean", "variance"))
    counted, follow_up = (float(dataset.attrs.get(key, 0.0)) for key in ("counted", "follow_up"))
    return Distribution(name, discrete, x, mean, variance, curves, counted, follow_up, calibration)
