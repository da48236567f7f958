"""Testing a plan before anything is overwritten."""
