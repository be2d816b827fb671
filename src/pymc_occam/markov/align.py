"""Puts Markov chains of any order, and other models of their sequences, on the same steps."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.observed import Kind, ObservedData
from pymc_occam.errors import IncomparableError
from pymc_occam.markov.chain import Chain
from pymc_occam.markov.likelihood import ChainLikelihood
from pymc_occam.notes import ComparisonNote, Note


def on_same_steps(
    given: Mapping[str, Likelihood], pool: bool
) -> tuple[list[Mapping[str, Likelihood]], tuple[Note, ...]]:
    """The likelihoods with every chain among them conditioned on the same first states.

    They are given in each form that another model might observe, the likeliest first. With `pool`,
    chains alone keep one row for each kind of step.
    """
    chains = {name: x for name, x in given.items() if isinstance(x, ChainLikelihood)}
    if not chains:
        return [given], ()
    deepest = min(chains, key=lambda name: (-chains[name].chain.order, str(name)))
    leader, numbers = chains[deepest].chain, _common_numbers(chains, deepest)
    matched = {}
    for name, x in chains.items():
        chain = replace(x.chain, starts=leader.starts, ends=leader.ends, given=leader.order)
        matched[name] = replace(x, chain=chain, numbers=numbers[name], pooled=None, hidden=0)
    lower = tuple(name for name, x in chains.items() if x.chain.order < leader.order)
    note = ComparisonNote.SAME_CHAIN_STEPS(n=leader.n, order=leader.order, names=lower)
    alone = pool and len(chains) == len(given)
    forms = [_pooled(matched, leader)] if alone else _beside_others(given, matched)
    return forms, (note,) if lower else ()


def _common_numbers(chains: Mapping[str, ChainLikelihood], deepest: str) -> dict[str, np.ndarray]:
    """Numbers for each chain's states, equal where the labels are. The sequences must agree."""
    leader = chains[deepest].chain
    labels = [x for name in (deepest, *chains) for x in chains[name].chain.states]
    numeric = all(x.chain.states.dtype.kind in "biuf" for x in chains.values())
    number_of = {x: float(x if numeric else i) for i, x in enumerate(dict.fromkeys(labels))}
    numbers = {name: np.array([number_of[s] for s in x.chain.states]) for name, x in chains.items()}
    for name, likelihood in chains.items():
        recoded = pd.Index(numbers[deepest]).get_indexer(numbers[name])
        if not _same_sequences(leader, likelihood.chain, recoded):
            raise IncomparableError(
                f"Models {deepest!r} and {name!r} have different data: their sequences differ in "
                "length, order or labels. Give every candidate the same sequences."
            )
    return numbers


def _same_sequences(leader: Chain, chain: Chain, recoded: np.ndarray) -> bool:
    same_labels = np.array_equal(recoded, np.arange(len(recoded)))
    codes = (
        chain.codes
        if same_labels
        else np.append(np.where(recoded < 0, -2, recoded), -1)[chain.codes]
    )
    # Where one sequence ends and the next begins matters only to a chain with a memory.
    return np.array_equal(codes, leader.codes) and (
        not chain.order or np.array_equal(chain.starts, leader.starts)
    )


def _pooled(chains: Mapping[str, ChainLikelihood], leader: Chain) -> Mapping[str, Likelihood]:
    """Steps that the highest order cannot tell apart are one row, whatever their number."""
    steps = leader.after(leader.given)
    kinds, _ = pd.factorize(leader.cells(steps))
    counts = np.bincount(kinds).astype(float)
    firsts = np.searchsorted(np.maximum.accumulate(kinds), np.arange(len(counts)))
    positions = np.flatnonzero(steps)[firsts]
    return {name: replace(x, pooled=(positions, counts)) for name, x in chains.items()}


def _beside_others(
    given: Mapping[str, Likelihood], chains: Mapping[str, ChainLikelihood]
) -> list[Mapping[str, Likelihood]]:
    """Another model may leave out the first states, and may observe codes in place of labels."""
    sizes = {
        int((x.observed.kinds != Kind.MISSING).sum())
        for name, x in given.items()
        if name not in chains
    }
    chain = next(iter(chains.values())).chain
    hidden = next((i for i in range(chain.given + 1) if replace(chain, given=i).n in sizes), 0)
    labelled = {name: replace(x, hidden=hidden) for name, x in chains.items()}
    other = next((x.observed for name, x in given.items() if name not in chains), None)
    coded = {name: replace(x, numbers=_codes(x, other)) for name, x in labelled.items()}
    return [{**given, **labelled}, {**given, **coded}]


def _codes(likelihood: ChainLikelihood, other: ObservedData | None) -> np.ndarray:
    """The states' positions or, for text, whichever one-to-one coding another model observes."""
    chain, positions = likelihood.chain, np.arange(len(likelihood.numbers), dtype=float)
    if other is None or chain.states.dtype.kind in "biuf":
        return positions
    own = chain.codes[chain.after(likelihood.hidden)]
    values = other.values[other.kinds != Kind.MISSING]
    if len(own) != len(values):
        return positions
    codes = values.max() + 1 + positions
    codes[own] = values
    return codes if len(np.unique(codes)) == len(codes) else positions
