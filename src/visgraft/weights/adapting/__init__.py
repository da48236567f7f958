"""From pairs of layers to the entries of a plan."""
