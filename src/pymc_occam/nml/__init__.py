"""Normalised maximum likelihood and its relatives: luckiness, FIA and Jeffreys' prior."""
