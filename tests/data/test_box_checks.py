import pytest
from detection_support import draw_scenes, rewrite_boxes

from visgraft import VisgraftError
from visgraft.data.open import open_splits


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda *box: [value / 130 for value in box], "look normalised"),
        (lambda x, y, width, height: [x + width, y + height, -width, -height], "6 of 6 .* end before they begin"),
        (lambda *box: [0, 0, 0, 0], "none of these 6 images"),
    ],
)
def test_boxes_in_another_convention_are_refused(tmp_path, change, message):
    path = draw_scenes(tmp_path / "scenes", 6)
    rewrite_boxes(path, change)
    with pytest.raises(VisgraftError, match=message):
        open_splits(path, path)


def test_corners_in_place_of_sizes_get_a_warning(tmp_path, caplog):
    path = draw_scenes(tmp_path / "scenes", 12, sizes=[(70, 70)])
    open_splits(path, path)
    assert "convention" not in caplog.text
    rewrite_boxes(path, lambda x, y, width, height: [x, y, x + width, y + height])
    open_splits(path, path)
    assert "COCO's bbox is x, y, width, height" in caplog.text
