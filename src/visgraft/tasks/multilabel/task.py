"""The task `multilabel`."""

from visgraft.tasks.figures import Metric
from visgraft.tasks.losses import focal
from visgraft.tasks.multilabel.audit import AUDITOR
from visgraft.tasks.multilabel.objective import Tagging
from visgraft.tasks.multilabel.results import MultilabelPresenter
from visgraft.tasks.task import Task
from visgraft.tasks.whole_image import WholeImageRecipe


class MultilabelRecipe(WholeImageRecipe):
    augment = ({"name": "HorizontalFlip"},)


MULTILABEL = Task(
    "multilabel",
    (Metric("map"), Metric("f1")),
    MultilabelRecipe(),
    Tagging,
    MultilabelPresenter,
    auditor=AUDITOR,
    losses={"focal": focal},
)
