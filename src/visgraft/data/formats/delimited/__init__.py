"""What tables of labels and of boxes share: their rows, their header, and the images that they name."""
