"""Fine-tuning: the recipe, the loop, and the run folder that they fill."""

from visgraft.training.optimizers import OPTIMIZERS

__all__ = ["OPTIMIZERS"]
