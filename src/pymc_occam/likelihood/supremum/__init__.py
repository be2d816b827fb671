"""From ascents to the supremum: the global search, the count k and the status."""
