"""Runs PyTensor graphs on batches with NumPy, so that no job waits for a compiler."""

from pymc_occam.model.numeric.program import Program, evaluate

__all__ = ["Program", "evaluate"]
