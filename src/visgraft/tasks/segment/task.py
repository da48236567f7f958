"""The task `segment`."""

from visgraft.tasks.figures import Metric
from visgraft.tasks.losses import focal
from visgraft.tasks.segment.objective import Segmentation
from visgraft.tasks.segment.recipe import SegmentRecipe
from visgraft.tasks.segment.results import SegmentPresenter
from visgraft.tasks.task import Task

_METRICS = (Metric("miou"), Metric("pixel_accuracy"))
SEGMENT = Task(
    "segment", _METRICS, SegmentRecipe(), Segmentation, SegmentPresenter, is_dense=True, losses={"focal": focal}
)
