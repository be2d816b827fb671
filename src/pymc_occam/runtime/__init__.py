"""Seeds, workers and progress: how work is run, with no knowledge of what it is."""

from pymc_occam.runtime.randomness import (
    RandomSeed,
    Seed,
    check_draws,
    check_numbers,
    plain_seed,
    seed_sequence,
    substream,
)
from pymc_occam.runtime.runner import Runner

__all__ = [
    "RandomSeed",
    "Runner",
    "Seed",
    "check_draws",
    "check_numbers",
    "plain_seed",
    "seed_sequence",
    "substream",
]
