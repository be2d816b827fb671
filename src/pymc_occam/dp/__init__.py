"""The Dirichlet process: its weights, its random distributions and their information."""
