"""Label tables: a CSV file with a row for each image."""
