"""The candidates' log scores and their posterior under the Dirichlet process."""

from dataclasses import dataclass, field, replace

import numpy as np

from pymc_occam.dp.weights import bootstrap_means
from pymc_occam.notes import ModelNote, Note, PosteriorNote
from pymc_occam.optimize.status import Status
from pymc_occam.runtime import Runner, seed_sequence, substream

# With fewer units the Bayesian bootstrap, which gives no weight to values that were not seen, is
# overconfident: between equal models, two units give a certain winner half of the time.
FEWEST_UNITS = 20
# So many atoms stand for a base measure to well within the Monte Carlo error of the draws.
_MOST_PRIOR_ATOMS = 4096


@dataclass(frozen=True, eq=False)
class WeightedScores:
    """A discrete distribution of log scores, a column for each model.

    The posterior of F puts Dirichlet(`counts`) weights on these rows.
    """

    scores: np.ndarray
    counts: np.ndarray

    def __add__(self, other: "WeightedScores") -> "WeightedScores":
        return WeightedScores(
            np.vstack([self.scores, other.scores]), np.append(self.counts, other.counts)
        )

    def of_models(self, chosen: np.ndarray) -> "WeightedScores":
        return self if chosen.all() else WeightedScores(self.scores[:, chosen], self.counts)

    def deviation(self, values: np.ndarray) -> float:
        """The exact posterior standard deviation of the mean of `values` under F."""
        if not np.isfinite(values).all():
            return np.nan
        total = self.counts.sum()
        centred = values - self.counts @ values / total
        return float(np.sqrt(self.counts @ centred**2 / total / (total + 1)))


@dataclass(frozen=True, eq=False)
class PosteriorScores:
    """What LOO and WAIC need of the posterior draws, by unit and model.

    Attributes
    ----------
    lppd
        The log of the posterior mean likelihood.
    samples
        The number of each model's posterior draws.
    methods, loo_mcse, waic_mcse
        By model: how its posterior was found, which is empty for a trace; and the Monte Carlo
        errors of the two totals.
    p_latent
        By model, what the latent variables add to the lppd and to either penalty.
    """

    lppd: np.ndarray
    p_loo: np.ndarray
    pareto_k: np.ndarray
    p_waic: np.ndarray
    samples: np.ndarray
    methods: np.ndarray
    loo_mcse: np.ndarray
    waic_mcse: np.ndarray
    p_latent: np.ndarray


@dataclass(frozen=True, eq=False)
class LogScores:
    """Plain arrays, with a position for each model in `names`.

    Attributes
    ----------
    log_score
        NaN for a fit that failed.
    log_score_error
        The numerical error of any integral over latent variables or a prior's base measure. It is
        infinite for a posterior that failed its diagnostics.
    units, labels
        The score of each observed unit, and what to call it. Trials that are alike share a row.
    effective_units
        The number of equal units that would give the same uncertainty.
    prior
        Scores under the base measure, with counts that add up to the concentration.
    draws
        The log score under each draw of F; NaN if there is no unit to reweight.
    posterior
        Set if the models offer their posterior predictives. The penalty then varies with the
        unit, so `units` holds scores from which it has already been taken.
    optimism
        Set under cross-validation: what has been taken from `units` to give held-out scores.
    diagnostics
        Further columns of the table.
    """

    names: tuple[str, ...]
    log_score: np.ndarray
    log_score_error: np.ndarray
    k: np.ndarray
    status: tuple[str, ...]
    n: int
    unit: str
    units: WeightedScores
    labels: np.ndarray
    effective_units: float
    prior: WeightedScores | None
    draws: np.ndarray
    seed: int | list[int]
    notes: tuple[Note, ...]
    posterior: PosteriorScores | None = None
    optimism: np.ndarray | None = None
    diagnostics: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def concentration(self) -> float:
        return 0.0 if self.prior is None else float(self.prior.counts.sum())

    @property
    def has_uncertainty(self) -> bool:
        return not np.isnan(self.draws).all()

    @property
    def has_few_units(self) -> bool:
        return self.effective_units + self.concentration < FEWEST_UNITS

    @property
    def unchecked(self) -> list[str]:
        """The models that may lack a constant which a rival is known to have."""
        names = [
            x for x, own in zip(self.names, self.status, strict=True) if own == Status.UNRELIABLE
        ]
        return names if len(names) < len(self.names) and not self.has_uncertainty else []

    def where_comparable(self) -> "LogScores":
        """The scores with no probabilities, if it is not known that all are on one measure."""
        doubts = (ModelNote.UNCHECKED, PosteriorNote.PILED)
        doubted = {name for note in self.notes if note.code in doubts for name in note.models}
        if not doubted or len(self.names) == 1:
            return self
        status = tuple(
            str(Status.UNRELIABLE) if name in doubted and own != Status.FAILED else own
            for name, own in zip(self.names, self.status, strict=True)
        )
        return replace(self, status=status, draws=np.full_like(self.draws, np.nan))

    def standard_errors(self, baseline: int | None = None) -> np.ndarray:
        """Of each log score, or of its difference from that of the model at `baseline`."""
        if not self.has_uncertainty:
            return np.full(len(self.names), np.nan)
        atoms = self.units if self.prior is None else self.units + self.prior
        base = 0.0 if baseline is None else atoms.scores[:, baseline]
        with np.errstate(invalid="ignore"):
            deviations = [atoms.deviation(column - base) for column in atoms.scores.T]
        return self.units.counts.sum() * np.array(deviations)


def held_out(
    scores: LogScores, optimism: np.ndarray | None, count: int, runner: Runner
) -> LogScores:
    """The scores with the spread of the fits' own less `optimism`, under the same draws of F."""
    if optimism is None and scores.optimism is None:
        return scores
    # Where there is no held-out score, the utility is not finite and has no spread.
    optimism = None if optimism is None else np.where(np.isfinite(optimism), optimism, 0.0)
    by_unit = scores.units.scores + (0.0 if scores.optimism is None else scores.optimism)
    units = WeightedScores(by_unit - (0.0 if optimism is None else optimism), scores.units.counts)
    seed = seed_sequence(scores.seed)
    draws = draw_log_scores(scores.log_score, units, None, count, seed, runner)
    draws = draws if scores.has_uncertainty else np.full_like(draws, np.nan)
    return replace(scores, units=units, draws=draws, optimism=optimism)


def draw_log_scores(
    log_score: np.ndarray,
    units: WeightedScores,
    prior: WeightedScores | None,
    draws: int,
    seed: np.random.SeedSequence,
    runner: Runner,
) -> np.ndarray:
    """Every model's log score under the same draws of F, (draws, models)."""
    finite = np.isfinite(log_score)
    result = np.tile(log_score, (draws, 1))
    if finite.any():
        atoms = units.of_models(finite)
        if prior is not None:
            atoms += _thinned(prior.of_models(finite), substream(seed))
        means = bootstrap_means(atoms.scores, atoms.counts, draws, seed, runner)
        expected = atoms.counts @ atoms.scores / atoms.counts.sum()
        result[:, finite] += units.counts.sum() * (means - expected)
    return result


def _thinned(
    prior: WeightedScores, rng: np.random.Generator, most: int = _MOST_PRIOR_ATOMS
) -> WeightedScores:
    """A stratified importance sample of the atoms: Gamma draws for tiny counts would be wasted.

    Atoms are chosen by their shares of the mass, the mean and the variance, so that every
    difference between models keeps its law, even if it rests on a few rows or on a long tail.
    """
    if len(prior.counts) <= most:
        return prior
    masses = prior.counts / prior.counts.sum()
    centred = prior.scores - masses @ prior.scores
    precision = np.linalg.pinv((centred.T * masses) @ centred, hermitian=True)
    leverage = np.abs(((centred @ precision) * centred).sum(axis=1))
    shares = masses, masses * np.abs(centred).sum(axis=1), masses * leverage
    chances = np.sum([share / (share.sum() or 1) for share in shares], axis=0)
    edges = np.cumsum(chances)
    # Even steps would fall in with any period of the atoms, such as failure, success, failure.
    levels = (np.arange(most) + rng.random(most)) * edges[-1] / most
    picks, repeats = np.unique(np.searchsorted(edges[:-1], levels), return_counts=True)
    counts = repeats * masses[picks] / chances[picks]
    return WeightedScores(prior.scores[picks], counts * prior.counts.sum() / counts.sum())
