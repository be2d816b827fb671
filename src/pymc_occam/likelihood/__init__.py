"""Likelihoods as NumPy functions, and how they are maximised."""
