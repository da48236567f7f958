"""Running the graph that a file describes, with our own functions and within limits."""
