"""The recovery of a decision."""

from pymc_occam.decision.recovery import Recovery

__all__ = ["Recovery"]
