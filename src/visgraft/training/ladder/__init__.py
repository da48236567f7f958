"""A run that climbs from a fitted head towards tuning every layer, for as long as the training images show a gain."""
