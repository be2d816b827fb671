"""Fits under an informative prior, whose base measure draws outcomes for each unit."""
