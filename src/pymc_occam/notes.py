"""Every caveat that a result can carry: its code, and its wording.

Code that finds something calls a member of one of these enumerations with the details, and gets a
`Note`. Code that must know what was found looks at `Note.code`. Only `in_words` makes text.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum


class Code(Enum):
    """A kind of note. Its value is a format string, in which ``{x!r}`` quotes a list of names."""

    def __call__(self, **details: Hashable) -> "Note":
        return Note(self, tuple(details.items()))


@dataclass(frozen=True)
class Note:
    """A finding. `models` are those that it concerns, if the result has several."""

    code: Code
    details: tuple[tuple[str, Hashable], ...] = ()
    models: tuple[Hashable, ...] = ()

    def about(self, model: Hashable) -> "Note":
        return replace(self, models=(model,))

    def __str__(self) -> str:
        details = {key: _Names(x) if isinstance(x, tuple) else x for key, x in self.details}
        text = self.code.value.format(**details).strip()
        return f"{_Names(self.models)}: {text}" if self.models else text


class _Names(tuple[Hashable, ...]):
    def __str__(self) -> str:
        return ", ".join(map(str, self))

    def __repr__(self) -> str:
        return ", ".join(map(repr, self))


def merged(notes: Iterable[Note]) -> tuple[Note, ...]:
    """Each finding once, about all the models for which it was made."""
    models: dict[tuple[Note, bool], dict[Hashable, None]] = {}
    for note in notes:
        key = replace(note, models=()), bool(note.models)
        models.setdefault(key, {}).update(dict.fromkeys(note.models))
    return tuple(replace(note, models=tuple(names)) for (note, _), names in models.items())


def occurrences[Key](notes: Mapping[Key, Iterable[Note]]) -> dict[Note, tuple[Key, ...]]:
    """For each note of several results, the keys of those that have it."""
    where: dict[Note, tuple[Key, ...]] = {}
    for key, own in notes.items():
        for note in merged(own):
            where[note] = (*where.get(note, ()), key)
    return where


def in_words(notes: Iterable[Note]) -> tuple[str, ...]:
    return tuple(map(str, merged(notes)))


class ModelNote(Code):
    """What was found in reading a model."""

    UNUSED = (
        "The likelihood does not depend on {names!r}, which has no estimate and is not counted "
        "in k."
    )
    MISSING = "Missing values of {name!r} are left out: {count}."
    MISSING_STATES = "Missing values are left out: {count}."
    GAPS = "Missing values are left out, and the chain starts afresh after each gap: {count}."
    POTENTIAL_ROWS = (
        "Each element of the Potential {name!r} is taken as the log-likelihood of one "
        "observation: {count}."
    )
    FIXED_EFFECTS = (
        "Each element of {names!r} is fitted as a fixed effect, as `latent` asks. So this model "
        "is scored on the groups it was fitted to, and has no prediction for a new one."
    )
    SHARED_GROUPS = (
        "{names!r} has a value for each of the groups over which another candidate has random "
        "effects, so it is integrated out under its own prior: that is all it says of a new "
        "group. For fixed effects, pass Candidate(model, latent=[...]) without it."
    )
    SHRINKAGE = (
        "The priors of {names!r} would shrink this fit from {k} to about {effective:.1f} effective "
        "parameters, but a prior gives only its support here. If the shrinkage is part of the "
        'model, use penalty="loo".'
    )
    SUMMED = (
        "The discrete variables {names!r} are summed out{how}. They are not counted in k, and each "
        "estimate is the most probable value."
    )
    AVERAGED = (
        "Missing values of {name!r}, on which another variable depends, are averaged over under "
        "the model's own distribution for them: {count}."
    )
    COMPLETED = (
        "The log-probability of {name!r} lacks a constant, so {constant:.6g} is added to each "
        "term. It then has a total of one, and can be compared with other models."
    )
    UNCHECKED = (
        "It could not be checked that {name!r} is a log-probability with all its constants, "
        "because {reason}. If it is not, its rank means nothing, so no probability is given. "
        "If you know that it is, pass Candidate(model, normalised=True)."
    )
    JOINT = (
        "The log-probability of {name!r} is that of its value together with a second outcome, such "
        "as a cause or a choice."
    )
    DROPPED = "Bambi has dropped the rows with missing values: {count:,}."
    CERTAIN = (
        "Values of {name!r} that are certain whatever the parameters, as with no exposure or no "
        "trials, are left out unless another candidate is unsure of them: {count:,}."
    )


class FitNote(Code):
    """What was found in maximising a likelihood. `names` is text from `ParameterSpace.describe`."""

    UNBOUNDED = (
        "The likelihood is unbounded: it rises without limit as a scale or an edge closes in on "
        "single observations. This is the best regular maximum in {names}."
    )
    MOVING_SUPPORT = (
        "The support of {outcomes!r} depends on the parameters ({names}), so the large-sample "
        "theory behind AIC, BIC and standard errors may not hold."
    )
    ON_BOUND = (
        "The estimate of {names} is held by a bound of its prior. If that bound is not meant, "
        "widen the prior."
    )
    ZERO_VARIANCE = (
        "A variance in {names} is estimated at zero, so a model with fewer random effects fits "
        "as well."
    )
    AT_INFINITY = (
        "The supremum lies at infinity or on a plateau in {names}: the log-likelihood is its "
        "limit, and the estimate is only a point on the way."
    )
    SHAPE_AT_INFINITY = (
        "The supremum lies at infinity in {names}. Rounding error in the log-probability stops "
        "the fit about {gap:.1g} nats short of it."
    )
    ON_CONSTRAINT = "The estimate of {names} is held by the constraint {constraints!r}."
    ON_VALID_RANGE = "The estimate of {names} is held by the valid range of a distribution."
    CORNER = (
        "The maximum is a corner of the likelihood in {names}, where curvature gives no standard "
        "errors."
    )
    NOT_QUADRATIC = (
        "The likelihood is too far from quadratic at its maximum to give standard errors."
    )
    REDUNDANT = (
        "The data cannot identify {names} separately: k leaves out {count}, and those estimates "
        "are one choice of many."
    )
    REDUNDANT_OR_FLAT = REDUNDANT + " If that is a surprise, give a start with `initvals=`."
    ENUMERATED = (
        "Every value of {names} was tried. Each such parameter counts once in k, which may "
        "understate the freedom of a search."
    )
    ROUNDING = "Rounding error limits the log-likelihood to about {error:.1g} nats."
    EMPTY_CELLS = (
        "Outcomes that were never seen have an estimate of 0 ({count:,} in 'p'), and still count "
        "in k."
    )
    EMPTY_ROWS = (
        "No step was seen from {count:,} of the {rows:,} rows of 'p'. Those rows have no "
        "estimate, and are not counted in k."
    )
    INTEGRATED = (
        "The random effects {names} are integrated out {method}. They are not counted in k, and "
        "their estimates are conditional modes."
    )
    DRAWS_FAILED = (
        "{count:,} of {draws:,} refits did not converge. They are kept where they stopped, and "
        'sample_stats["converged"] is False for them.'
    )
    DRAWS_AT_INFINITY = (
        "The supremum lies at infinity in {names}, so large draws are only points on the way there."
    )
    DRAWS_REDUNDANT = (
        "The data cannot identify {names} separately, so their draws are one choice of many. Look "
        "at a Deterministic that is identified."
    )
    BASE_ERROR = "The integral over the base measure has a numerical error of {error:.2g} nats."
    ON_EDGE = "The estimate of {names} lies on the edge of its possible values."
    UNCONFIRMED = (
        "The likelihood has so many maxima that further starts kept finding new ones. This is the "
        "best that was found, and a higher one may exist."
    )


class ComparisonNote(Code):
    """What was found in setting candidates side by side."""

    # The reason for a refusal or an infinite penalty, or a note from a saved comparison.
    TEXT = "{text}"
    FAILED = "the fit failed, so no model is called best. {reason}"
    SAME_STEPS = (
        "All candidates are fitted and scored on the same {n:,} steps, so the first values are "
        "taken as given in {names!r} too."
    )
    SAME_CHAIN_STEPS = (
        "All chains are fitted and scored on the same {n:,} steps, so the first states that "
        "order {order} needs are taken as given in {names!r}."
    )
    UNREAD_POTENTIAL = (
        "The data inside a Potential cannot be read: only the number of its observations was "
        "checked against the other candidates."
    )
    UNEQUAL_N = "The candidates count their observations differently; all use n = {n:,}."
    ONE_UNIT = (
        "All observations are tied into one unit by {cause}. The ranking stands, but there is "
        "nothing to reweight, so its uncertainty cannot be given."
    )
    GROUPED = (
        "Rows are tied by {cause}, so for every candidate the unit is the group ({count:,} of "
        "them). Random effects are scored on predicting a new group; a fixed effect for each "
        "group is still scored on its own."
    )
    NEW_GROUP = (
        "{integrated} So each model is scored on predicting a new group, like the {count:,} in the "
        "data (or, if it has a fixed effect for each, on those groups again). To score new rows in "
        'known groups, use penalty="loo".'
    )
    NEW_ROW = (
        "{integrated} So each model is scored on predicting a new row, with effects of its own."
    )
    NEW_DATA_SET = (
        "{integrated} All observations are tied into one unit, so each model is scored on "
        "predicting a whole new data set. The ranking stands, but its uncertainty cannot be "
        'given. To score new rows among the present ones, use penalty="loo".'
    )
    HEAVY_TAILS = (
        "The expected log score is -inf, because the base measure's tails are too heavy for this "
        "model. Use a base with lighter tails, or a model with heavier ones."
    )
    REMOTE_VARIANCE = (
        "se and dse rest on values that the base measure almost never gives, and may be "
        "infinite. Go by p_best, or use a base with lighter tails."
    )
    CLOSE_CALL = (
        "Numerical (Monte Carlo or quadrature) error could change the winner: {leader} leads "
        "{other} by {gap:.2g} nats, with an error of {error:.2g}."
    )
    FIA_UNSTABLE = (
        "FIA's order of complexity is stable only from n = {least:,}, and n is {n:,}: here "
        '{larger} has more parameters than {smaller} but is penalised less. Use penalty="nml".'
    )
    TIC_UNMEASURED = (
        "no {unit} is left to measure the sampling error of {count:,} of the parameters, as when "
        "each belongs to one {unit}. TIC charges them one nat each, as AIC does."
    )
    UNSEEN_LEVEL = (
        "Without {where} no data are left on {names}, as when a level occurs only there. So they "
        "have no held-out score, and no model is called best. Merge rare levels, make them random "
        "effects, or choose other `folds`."
    )
    REFIT_FAILED = (
        "The refit without {where} did not converge, so no model is called best. Bound the "
        'parameters with their priors, or use penalty="loo".'
    )
    HELD_OUT_IMPOSSIBLE = (
        "The fit to the other data gives no probability to {where}, as for an outcome that it has "
        'never seen, so the utility is -inf. Use penalty="loo", under which the priors give some.'
    )
    UNDER_BASE = (
        "With a concentration above 0 the utility is not {meaning}: the penalty is the same, but "
        "the score is taken under the prior's base measure as well as the data."
    )
    AT_CONCENTRATIONS = "At c = {at}: {note}"
    UNDER_PENALTIES = "({penalties}) {note}"
    NO_CURVE = "{name} has no curve. {reason}"
    NO_AXIS = "The base measure is over vectors, so F has no single axis."
    CENSORED_BOTH_WAYS = (
        "{name!r} is censored on both sides at limits that vary, so F is not drawn."
    )
    NO_DATA = "The data cannot be read: they are in a Potential, or not in the traces."
    FIRST_PANELS = "Only the first {count} observed variables are shown."
    REFITS_FAILED = "{share:.2%} of the refits did not converge. No model is chosen on those data."
    NEVER_CHOSEN = "the penalty {penalty!r} is infinite, so it is never chosen. {reason}"
    PENALTY_FIXED = (
        "The penalty {penalty!r} is that of the fit to the real data, and is not computed again."
    )


class GroupNote(Code):
    """What was found in deciding group by group. `where` counts and lists the groups."""

    NO_UTILITY = "no finite utility for {where}. {reason}"
    STATUS = (
        "the fit has the status {status!r} for {where}. A group's own comparison, result[label], "
        "says why."
    )
    NO_DATA = "Groups with no observation are left out: {count:,}, such as {labels}."
    LEFT_OUT = "No model is best for {where}, which the summary leaves out."
    CLOSE_CALLS = (
        "The penalties' Monte Carlo error could change the winner for {where}. Ask for a smaller "
        "`mcse`."
    )


class SequentialNote(Code):
    """Which observations sequential NML takes as given."""

    IN_ORDER = (
        "Sequential NML takes the {n:,} observations in their own order, as they form a series. "
        "Of those, {given:,.0f} at the start are given, and not scored."
    )
    AVERAGED = (
        "Sequential NML is averaged over orders of the {n:,} observations. On average the first "
        "{given:,.1f} are given, and not scored."
    )
    MANY_GIVEN = AVERAGED + (
        " So many are needed where a parameter rests on a few rows, such as a rare level of a "
        "factor. Merge such levels, or use another penalty."
    )


class PosteriorNote(Code):
    """What was found in scoring posterior draws. `where` lists units."""

    MISSING = "Missing values are left out: {count}."
    UNREAD = (
        "There is no `observed_data` for the log-likelihood of {names!r}, so only the number of "
        "observations was checked against the other candidates."
    )
    GROUPS_LEFT_OUT = (
        "Each of the {count:,} groups is left out whole, so the question is how well a new group "
        "is predicted."
    )
    OTHER_UNIT = (
        "One of {count:,} {unit}s is left out at a time, given the rest and any random effects, "
        "but the unit of the fitted models is the {fitted}. The columns answer different questions."
    )
    UNDEFINED = (
        "the log-likelihood is NaN or +inf at {where}, so no model is called best. Check the "
        "model's parameters there, and compute the log-likelihood again."
    )
    IMPOSSIBLE = (
        "some draws give zero likelihood to {where}, or without them the posterior is improper, so "
        "the utility is -inf. Look for flat priors, underflow, or draws made from other data."
    )
    HIGH_PARETO_K = (
        "Pareto k is above {limit:.2f} at {where}, so LOO is unreliable and tends to flatter this "
        "model. Use more draws or a more robust model, or refit without them (az.reloo, "
        "az.loo_kfold)."
    )
    HIGH_VARIANCE = (
        "the log-likelihood's posterior variance is above {limit:.1f} at {where}, so WAIC is "
        'unreliable. Use penalty="loo".'
    )
    POTENTIAL_AS_PRIOR = (
        "the Potential {names!r} holds no data, so it is taken as a part of the prior. If it is a "
        "likelihood, say so with Candidate(model, potentials=...)."
    )
    FAILED_DIAGNOSTICS = (
        "the posterior failed its diagnostics ({fault}), so no model is called best. Reparametrise "
        "the model or tighten its priors; or sample it with care, and pass "
        "Candidate(model, idata=trace)."
    )
    VAGUE_PRIOR = (
        "the vague prior of {names!r}, which {leader} does without, costs about {cost:.1f} nats, "
        "and the gap is {gap:.1f}. So the width of that prior decides the result. Give it the "
        'width that you believe, or use penalty="loo".'
    )
    PILED = (
        "the data pile up at {values}, and the trace does not show whether the model gives that a "
        "probability mass (a hurdle, censoring) or a density. If the candidates differ in this, "
        "the ranking means nothing, so no probability is given. Add a `posterior_predictive` "
        "group with pm.sample_posterior_predictive, or use oc.criteria(models, idata=traces)."
    )
