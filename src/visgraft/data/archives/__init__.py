"""Zip and tar archives, read in place as the folders that were packed into them."""
