import numpy as np

from visgraft.report.draw import draw_boxes


def test_a_box_is_drawn_on_its_edge_in_a_copy():
    pixels = np.zeros((100, 200, 3), np.uint8)
    drawn = np.asarray(draw_boxes(pixels, [[50, 40, 150, 90]], ["cat"], [0.9])).any(axis=2)
    assert not pixels.any()
    assert np.flatnonzero(drawn[60]).tolist() == [50, 149]
    assert np.flatnonzero(drawn[:, 140]).tolist() == [40, 89]
    assert drawn[30:40, 50:70].all(axis=0).any()


def test_no_boxes_flat_boxes_and_odd_names_are_fine():
    pixels = np.zeros((8, 8, 3), np.uint8)
    assert not np.asarray(draw_boxes(pixels, [], [])).any()
    assert np.asarray(draw_boxes(pixels, [[3, 3, 3, 3]] * 2, ["", "猫\n" * 500])).any()
