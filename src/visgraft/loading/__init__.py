"""From a dataset to batches: ordered prefetch on threads, and a cache of decoded pixels."""
