"""Users' own map-style datasets."""
