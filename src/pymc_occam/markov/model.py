"""Writes a Markov chain as a PyMC model, and knows that model when it comes back."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import cast

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import SimplexTransform
from pytensor.graph import Variable
from pytensor.graph.basic import equal_computations

from pymc_occam.core.likelihood import Likelihood
from pymc_occam.core.weights import WeightsError
from pymc_occam.families.record import parameters_of
from pymc_occam.graph.traversal import op_of, strip_views
from pymc_occam.markov.align import on_same_steps
from pymc_occam.markov.chain import Chain
from pymc_occam.markov.likelihood import OUTCOME, PARAMETER, ChainLikelihood, table_dims
from pymc_occam.notes import Note
from pymc_occam.pymc_model.candidate import Candidate


def build_model(chain: Chain, concentration: Variable | None = None) -> pm.Model:
    """With a flat Dirichlet prior, unless a `concentration` is given."""
    dims, states = table_dims(chain.order), len(chain.states)
    steps = chain.after(chain.given)
    contexts = pt.constant(chain.cells(steps) // states, name="context") if chain.order else None
    # With no parent, so that a call inside the user's `with` block leaves their model alone.
    with pm.Model(coords=dict.fromkeys(dims, chain.states), model=None) as model:
        flat = np.ones((states,) * len(dims))
        p = pm.Dirichlet(PARAMETER, flat if concentration is None else concentration, dims=dims)
        y = pm.Categorical(OUTCOME, _rows(p, contexts, chain), observed=chain.codes[steps])
    # On the data's constant, the tag outlives copying and pickling.
    model.rvs_to_values[y].tag.chain = chain, contexts
    return model


def read_chain_likelihood(model: object) -> ChainLikelihood | None:
    """The likelihood of a model that `build_model` made, if nothing has been changed."""
    candidate = model if isinstance(model, Candidate) else Candidate(model)
    chain = _tagged_chain(candidate)
    if chain is None or not chain.free or candidate.model.deterministics:
        return None
    numeric = chain.states.dtype.kind in "biuf"
    numbers = chain.states if numeric else np.arange(len(chain.states))
    return ChainLikelihood(
        chain, numbers.astype(float), declared_k=candidate.k, declared_n=candidate.n
    )


def models_on_same_steps[Given](
    candidates: Mapping[str, Given],
) -> tuple[dict[str, Given | Candidate], tuple[Note, ...]]:
    """With each lower-order chain written anew, to observe only the steps that the highest does."""
    chains = {name: x for name in candidates if (x := read_chain_likelihood(candidates[name]))}
    [matched, *_], notes = on_same_steps(chains, pool=True)
    models: dict[str, Given | Candidate] = dict(candidates)
    for name, own in chains.items():
        chain, given = cast(ChainLikelihood, matched[name]).chain, candidates[name]
        candidate = given if isinstance(given, Candidate) else Candidate(given)
        if chain.given > own.chain.given and candidate.idata is None:
            [concentration] = parameters_of(candidate.model[PARAMETER])
            models[name] = replace(candidate, model=build_model(chain, concentration))
    return models, notes


def remember_chain(model: object, likelihood: Likelihood) -> None:
    """Keep NML from taking the earlier states of an altered chain for fixed covariates."""
    chain = _tagged_chain(model if isinstance(model, Candidate) else Candidate(model))
    if chain is not None and chain.order:
        from pymc_occam.markov.normaliser import ChainNormaliser

        likelihood.normaliser = ChainNormaliser(chain)


def predictive_of_chain(model: object) -> dict[Hashable, float] | None:
    """A chain's flat priors predict every state alike. None for any other model."""
    if (likelihood := read_chain_likelihood(model)) is None:
        return None
    return dict.fromkeys(likelihood.chain.states.tolist(), 1 / len(likelihood.chain.states))


def _tagged_chain(candidate: Candidate) -> Chain | None:
    model = candidate.model
    for rv in getattr(model, "observed_RVs", ()):
        if tag := getattr(model.rvs_to_values[rv].tag, "chain", None):
            chain, contexts = tag
            return chain if _is_intact(candidate, chain, contexts) else replace(chain, free=False)
    return None


def _is_intact(candidate: Candidate, chain: Chain, contexts: Variable | None) -> bool:
    model = candidate.model
    if candidate.weights is not None:
        if chain.order:
            raise WeightsError(
                "`weights` repeat independent rows, but the steps of a chain are not that. Repeat "
                "whole sequences in the list that `markov_chain` is given."
            )
        return False
    if candidate.log_jacobian is not None or candidate.latent or candidate.potentials:
        return False
    if model.potentials or len(model.free_RVs) != 1 or len(model.observed_RVs) != 1:
        return False
    [p], [y] = model.free_RVs, model.observed_RVs
    return (
        candidate.var_names in (None, (y.name,))
        and isinstance(op_of(p), pm.Dirichlet.rv_type)
        and isinstance(model.rvs_to_transforms[p], SimplexTransform)
        and isinstance(op_of(y), pm.Categorical.rv_type)
        and equal_computations([strip_views(y.owner.inputs[-1])], [_rows(p, contexts, chain)])
    )


def _rows(p: Variable, contexts: Variable | None, chain: Chain) -> Variable:
    return p if contexts is None else p.reshape(chain.shape)[contexts]
