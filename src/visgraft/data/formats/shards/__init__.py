"""Shards: files that hold images together with their labels, as Parquet and WebDataset do."""
