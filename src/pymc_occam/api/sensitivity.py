"""The sensitivity of a decision."""

from pymc_occam.decision.sensitivity import Sensitivity

__all__ = ["Sensitivity"]
