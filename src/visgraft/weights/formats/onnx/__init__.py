"""ONNX files: the weights in a graph, and the network that it describes."""
