"""Reads PyMC models. Nothing outside this package knows PyTensor."""
