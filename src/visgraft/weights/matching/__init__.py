"""Deciding which layer of a file belongs to which layer of a model. Only names and shapes are read, never values."""
