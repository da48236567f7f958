"""The ways in which datasets are stored. `table` lists them; none knows another."""
