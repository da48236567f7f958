"""What differs between kinds of problem: inputs, loss, predictions and metrics."""
