"""Packing any dataset into TSV files."""
