"""TSV files with line indexes, and the datasets that are made of them."""
