"""What every other package stands on: samples, batches, keyed randomness, atomic files and errors."""
