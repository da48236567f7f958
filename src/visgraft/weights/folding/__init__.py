"""Weights that a file keeps in pieces: adapters, masks and norms. Each becomes one tensor before matching."""
