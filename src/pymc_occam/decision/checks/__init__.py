"""Fitted models beside the posterior of F: whether even the winner is any good."""
