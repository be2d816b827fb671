"""Reads a model's structure from its graph, never from its names."""

from pymc_occam.model.structure.reader import GraphStructure as read_structure

__all__ = ["read_structure"]
