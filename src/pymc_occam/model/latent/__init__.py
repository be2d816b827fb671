"""Finds a model's random effects, and prepares them to be integrated out."""
