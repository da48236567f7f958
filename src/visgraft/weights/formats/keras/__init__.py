"""The files of Keras 2 and 3, and the network that their config describes."""
