"""Our own neck and heads on the feature maps of any backbone: a detector and a segmenter."""
