"""PyMC distributions and models as base measures."""
