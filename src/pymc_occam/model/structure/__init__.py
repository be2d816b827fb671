"""Reads a model's structure from its graph."""

from typing import Any

from pymc_occam.likelihood.structure import Structure


def read_structure(likelihood: Any) -> Structure:
    raise NotImplementedError
