"""The task `segment`."""

from visgraft.tasks.segment.objective import Segmentation
from visgraft.tasks.segment.recipe import SegmentRecipe
from visgraft.tasks.segment.results import SegmentPresenter
from visgraft.tasks.task import Metric, Task

_METRICS = (Metric("miou"), Metric("pixel_accuracy"))
SEGMENT = Task("segment", _METRICS, SegmentRecipe(), Segmentation, SegmentPresenter, is_dense=True)
