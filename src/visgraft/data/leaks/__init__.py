"""Images that tell about each other: copies, near-copies and groups, within a dataset and against a model."""
