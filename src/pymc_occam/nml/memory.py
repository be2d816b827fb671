"""Remembers results, so that models which differ only in their observed values share one."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from pymc_occam.likelihood.structure import Structure

_MOST_RESULTS = 1024
_results: dict[Hashable, Any] = {}


def remembered[Result](
    structure: Structure,
    question: tuple[Hashable, ...],
    luckiness: bool,
    seed: np.random.SeedSequence | None,
    compute: Callable[[np.random.SeedSequence], Result],
) -> Result:
    """`compute` gets a seed that depends only on the model and on the seed given, if any."""
    fingerprint = structure.fingerprint(luckiness)
    words = [] if seed is None else seed.generate_state(4).tolist()
    own = np.random.SeedSequence([int.from_bytes(fingerprint), *words])
    if not structure.shareable:
        return compute(own)
    key = (fingerprint, question, luckiness, *words)
    if (result := _results.get(key)) is None:
        result = _results[key] = compute(own)
        for old in list(_results)[:-_MOST_RESULTS]:
            _results.pop(old, None)
    return result


def forget() -> None:
    _results.clear()
