"""Fine-tuning: the recipe, the loop, and the run folder that they fill."""

from visgraft.tasks.losses import LOSSES
from visgraft.tasks.optimizers import OPTIMIZERS
from visgraft.training.schedules import SCHEDULES

__all__ = ["LOSSES", "OPTIMIZERS", "SCHEDULES"]
