"""Posterior draws as candidates, scored by LOO or WAIC."""
