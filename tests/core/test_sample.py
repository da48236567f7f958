from dataclasses import replace

import numpy as np
import pytest
import torch

from visgraft import Sample, VisgraftError

SAMPLE = Sample(
    "a",
    np.zeros((2, 2, 3), np.uint8),
    boxes=np.arange(12, dtype=np.float32).reshape(3, 4),
    box_labels=np.array([4, 5, 6]),
    spans=[[(0, 1)], [(1, 2)], [(2, 3)]],
    masks=np.arange(12).reshape(3, 2, 2) > 5,
    extras={"three_things": [1, 2, 3]},
    box_extras={"ids": ["x", "y", "z"], "isfinal": torch.tensor([0, 0, 1])},
)


@pytest.mark.parametrize("chosen", [[0, 2], np.array([True, False, True]), torch.tensor([0, 2])], ids=type)
def test_a_dropped_box_takes_only_its_own_fields(chosen):
    kept = SAMPLE.keep_boxes(chosen)
    assert (kept.boxes[:, 0].tolist(), kept.box_labels.tolist(), kept.spans) == ([0, 8], [4, 6], [[(0, 1)], [(2, 3)]])
    assert (kept.masks.sum((1, 2)).tolist(), kept.extras) == ([0, 4], {"three_things": [1, 2, 3]})
    assert (kept.box_extras["ids"], kept.box_extras["isfinal"].tolist()) == (["x", "z"], [0, 1])


def test_no_box_may_be_left():
    kept = SAMPLE.keep_boxes([]).keep_boxes([])
    assert (kept.boxes.shape, kept.masks.shape, kept.spans, kept.box_labels.dtype) == ((0, 4), (0, 2, 2), [], np.int64)


def test_a_field_of_another_length_is_named():
    with pytest.raises(VisgraftError, match="3 boxes, but its spans has 1 entries"):
        replace(SAMPLE, spans=[[]]).keep_boxes([0])
