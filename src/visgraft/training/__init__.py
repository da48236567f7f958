"""Fine-tuning: the recipe, the loop, and the run folder that they fill."""

from visgraft.tasks.optimizers import OPTIMIZERS

__all__ = ["OPTIMIZERS"]
