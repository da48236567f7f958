"""What is known about each image: one module for each kind of target."""
