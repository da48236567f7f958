"""Weights: read a checkpoint of any format, plan how it fits a model, and apply the plan."""
