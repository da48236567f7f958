"""The default recipe for segmentation. docs/dense.md gives the reasons."""

from visgraft.config.request import Request
from visgraft.data.dataset import Dataset
from visgraft.tasks.dense_recipe import SMALLEST_SIDE, DenseRecipe, shaped, typical_side

_LARGEST_SIDE, _ON_AN_ACCELERATOR = 294, 672


class SegmentRecipe(DenseRecipe):
    good_enough, well_learnt, head_rate = ("miou", 0.6), 0.6, 3e-2
    unusable = (*DenseRecipe.unusable, "tile_size")

    def sizes(self, request: Request, train: Dataset, on_cpu: bool) -> dict[str, object]:
        side = min(typical_side(train), _LARGEST_SIDE if on_cpu else _ON_AN_ACCELERATOR)
        return {"image_size": shaped(max(side, SMALLEST_SIDE), train)}
