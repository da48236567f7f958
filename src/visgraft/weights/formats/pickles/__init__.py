"""The formats that are pickles: PyTorch, TorchScript and plain ones. One reader serves them all, and calls nothing."""
