"""The task `classify`."""

from visgraft.tasks.classify.audit import AUDITOR
from visgraft.tasks.classify.objective import Classification
from visgraft.tasks.classify.recipe import ClassifyRecipe
from visgraft.tasks.classify.results import ClassifyPresenter
from visgraft.tasks.figures import Metric
from visgraft.tasks.losses import focal
from visgraft.tasks.task import Task

CLASSIFY = Task(
    "classify",
    (Metric("accuracy"), Metric("balanced_accuracy"), Metric("f1")),
    ClassifyRecipe(),
    Classification,
    ClassifyPresenter,
    auditor=AUDITOR,
    losses={"focal": focal},
)
