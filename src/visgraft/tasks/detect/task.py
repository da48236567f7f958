"""The task `detect`."""

from visgraft.tasks.detect.objective import Detection
from visgraft.tasks.detect.recipe import DetectRecipe
from visgraft.tasks.detect.results import DetectPresenter
from visgraft.tasks.figures import Metric
from visgraft.tasks.task import Task

DETECT = Task("detect", (Metric("ap"), Metric("ap50")), DetectRecipe(), Detection, DetectPresenter, is_dense=True)
