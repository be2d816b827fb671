"""From fits to utilities: common data, common units, penalties and the ranking."""
