"""The task `classify`."""

from visgraft.tasks.classify.audit import AUDITOR
from visgraft.tasks.classify.objective import Classification
from visgraft.tasks.classify.recipe import ClassifyRecipe
from visgraft.tasks.classify.results import ClassifyPresenter
from visgraft.tasks.task import Metric, Task

CLASSIFY = Task("classify", (Metric("accuracy"),), ClassifyRecipe(), Classification, ClassifyPresenter, auditor=AUDITOR)
