"""Jobs that fit again and again: the posterior bootstrap, recovery and sensitivity."""
