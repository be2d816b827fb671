"""Closed forms: bounded Normal, Poisson and scale families, and Gaussian luckiness."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtr, gammaln, logsumexp, pdtr, pdtrc, xlogy

from pymc_occam.core.numerics import IN_CACHE
from pymc_occam.core.space import ParameterSpace
from pymc_occam.core.structure import ClosedForm, LinearPredictor, Rows

# Past this count, Stirling's series and the midpoint rule are exact to rounding.
_SUMMED_COUNTS = 100_000
# A term so many nats below the sum is lost to rounding, with all the smaller ones after it.
_NEGLIGIBLE_NATS = 60


@dataclass(frozen=True)
class _RowGroup:
    """Rows of one family, and their arguments' forms."""

    family: ClosedForm
    forms: list[LinearPredictor]

    def __getitem__(self, rows: np.ndarray) -> "_RowGroup":
        forms = [LinearPredictor(f.matrix[rows], f.offset[rows], f.link) for f in self.forms]
        return _RowGroup(self.family, forms)


def bounded_families(outcomes: list[Rows], space: ParameterSpace) -> float | None:
    """The log normaliser, if the rows fall into groups that each have a closed form."""
    part = _stacked(outcomes)
    if part is None:
        return None
    uses = np.any([form.matrix != 0 for form in part.forms], axis=0)
    patterns, group = np.unique(uses, axis=0, return_inverse=True)
    if (patterns.sum(axis=0) > 1).any():
        return None
    values = [_group(part[group == i], space) for i in np.flatnonzero(patterns.any(axis=1))]
    return None if None in values else float(sum(filter(None, values)))


def gaussian_luckiness(outcomes: list[Rows], prior_scales: np.ndarray) -> float | None:
    """The log luckiness normaliser of a linear model with known scales and Normal priors.

    It is the posterior's greatest log-density, which is the same for all data.
    """
    part = _stacked(outcomes)
    if part is None or part.family.statistic != "normal":
        return None
    mean, scale = part.forms
    if mean.link != "identity" or scale.matrix.any():
        return None
    design = np.vstack(
        [mean.matrix / scale.linked(scale.offset)[:, None], np.diag(1 / prior_scales)]
    )
    heights = np.abs(np.diagonal(np.linalg.qr(design, mode="r"))) / np.sqrt(2 * np.pi)
    return float(np.log(heights).sum())


def _stacked(outcomes: list[Rows]) -> _RowGroup | None:
    family = outcomes[0].closed_form
    if family is None or any(rows.closed_form is not family for rows in outcomes):
        return None
    forms = []
    for found in zip(*(rows.linear for rows in outcomes), strict=True):
        same = [form for form in found if form and found[0] and form.link == found[0].link]
        if len(same) < len(found):
            return None
        matrix, offset = np.vstack([f.matrix for f in same]), np.hstack([f.offset for f in same])
        forms.append(LinearPredictor(matrix, offset, same[0].link))
    return _RowGroup(family, forms)


def _group(part: _RowGroup, space: ParameterSpace) -> float | None:
    varying = [i for i, form in enumerate(part.forms) if form.matrix.any()]
    family, n = part.family, len(part.forms[0].offset)
    if family.statistic == "normal":
        return _normal(part.forms[0], part.forms[1], space)
    if len(varying) > 1 or (ends := _proportional(part.forms[varying[0]], space)) is None:
        return None
    if family.statistic == "poisson":
        return _poisson(*np.sort(ends.sum(axis=1)))
    if varying != [family.scale]:
        return None
    shapes = None if family.shape is None else part.forms[family.shape]
    shape = shapes.linked(shapes.offset).sum() if shapes else n / family.power
    return float(np.log(_scale_family(shape, family.power * np.ptp(np.log(ends[:, 0])))))


def _normal(mean: LinearPredictor, scale: LinearPredictor, space: ParameterSpace) -> float | None:
    """The log normaliser of Normal rows with a bounded mean and a bounded scale.

    The data whose best mean is at a bound contribute as much as a family with a known mean.
    """
    n, moving = len(mean.offset), np.flatnonzero(mean.matrix.any(axis=0))
    fixed = np.tile(scale.linked(scale.offset), (2, 1))
    ends = _proportional(scale, space) if scale.matrix.any() else fixed
    if ends is None or scale.matrix[:, moving].any() or len(moving) > 1:
        return None
    if moving.size and mean.link != "identity":
        return None
    least, most = ends.min(axis=0), ends.max(axis=0)
    ratio = most[0] / least[0]
    known_mean = _scale_family(n / 2, 2 * np.log(ratio))
    if not moving.size:
        return float(np.log(known_mean))
    width = (space.upper - space.lower)[moving[0]]
    length = width * np.linalg.norm(mean.matrix[:, moving[0]] / least) / np.sqrt(2 * np.pi)
    # The residual sum of squares is below, within or above the range of the scale.
    below = chdtr(n - 1, n) if n > 1 else 1.0
    density = 2 * np.exp((n - 1) / 2 * np.log(n / 2) - n / 2 - gammaln((n - 1) / 2))
    spread = below + density * (1 - 1 / ratio) + (1 - below) / ratio
    return float(np.log(known_mean + length * spread))


def _scale_family(shape: float, log_ratio: float) -> float:
    """The normaliser when the sufficient statistic is Gamma, with a scale between two bounds."""
    return float(1 + log_ratio * np.exp(shape * np.log(shape) - shape - gammaln(shape)))


def _poisson(least: float, most: float) -> float:
    """The log normaliser of Poisson rows, from the range of their expected total."""
    first, last = np.floor(least) + 1, np.floor(most)
    counts = np.arange(first, min(last, _SUMMED_COUNTS) + 1)
    inside = np.exp(xlogy(counts, counts) - counts - gammaln(counts + 1)).sum()
    if last > _SUMMED_COUNTS:
        edges = np.array([max(first, _SUMMED_COUNTS + 1) - 0.5, last + 0.5])
        inside += np.diff(2 * np.sqrt(edges) + 1 / (6 * np.sqrt(edges)))[0] / np.sqrt(2 * np.pi)
    return float(np.log(pdtr(first - 1, least) + inside + pdtrc(last, most)))


def _proportional(form: LinearPredictor, space: ParameterSpace) -> np.ndarray | None:
    """The rows' values at both bounds of their one coordinate, if they keep fixed ratios."""
    moving = np.flatnonzero(form.matrix.any(axis=0))
    if len(moving) > 1 or not form.matrix[:, moving].all():
        return None
    slopes = form.matrix[:, moving[0]]
    shared = slopes if form.link == "exp" else form.offset / slopes
    if not np.allclose(shared, shared[0], rtol=1e-13, atol=0):
        return None
    bounds = [space.lower[moving[0]], space.upper[moving[0]]]
    ends = form.linked(form.offset + np.outer(bounds, slopes))
    return ends if (ends >= 0).all() and np.isfinite(ends).all() else None


def log_multinomial_complexity(n: int, categories: int) -> float:
    """The log NML normaliser of `n` trials, in about sqrt(n * categories) steps.

    The normaliser is a terminating hypergeometric series, whose term k is the one before times
    (1 - (k - 1)/n) (1 + (categories - 2)/k). Those ratios fall, so the sum can stop once the
    terms have shrunk past rounding error.
    """
    total = last = 0.0
    done, step = 0, min(IN_CACHE, 16 + math.isqrt(128 * n))
    while categories > 1 and done < n and last > total - _NEGLIGIBLE_NATS:
        k = np.arange(done + 1, min(done + step, n) + 1, dtype=float)
        terms = last + np.cumsum(np.log1p((1 - k) / n) + np.log1p((categories - 2) / k))
        total, last, done = np.logaddexp(total, logsumexp(terms)), terms[-1], done + step
    return float(total)


def log_multinomial_volume(n: int, categories: int) -> float:
    """The log integral of the root determinant of the information in `n` trials."""
    if not n:
        return 0.0
    sphere = categories / 2 * np.log(np.pi) - gammaln(categories / 2)
    return float((categories - 1) / 2 * np.log(n) + sphere)


def log_jeffreys_sequence(counts: np.ndarray) -> float:
    """The log-probability of one sequence with these counts, under a Dirichlet(½) prior."""
    half = len(counts) / 2
    cells = np.sum(gammaln(counts + 0.5) - gammaln(0.5))
    return float(cells + gammaln(half) - gammaln(counts.sum() + half))
