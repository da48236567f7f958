import numpy as np
import pytest
from image_sets import noise

from visgraft import Sample, open_dataset
from visgraft.data import pack_dataset
from visgraft.data.screening import fingerprint


def packed(samples, folder):
    pack_dataset(samples, folder)
    return open_dataset(folder)


def test_extras_survive_packing_twice_and_the_rest_is_named(tmp_path, capfd, caplog):
    boxed = Sample(
        "a", noise(0), boxes=[[2, 2, 2, 5], [1, 1, 6, 4]], box_labels=[0, 1], masks=np.ones((2, 12, 16)),
        extras={"answer": np.int64(4), "handle": object()}, box_extras={"ids": np.array([7, 8])},
    )  # fmt: skip
    once = packed([boxed, Sample("b", noise(1), boxes=[], box_labels=[])], tmp_path / "once")
    assert "leaves out handle, masks" in capfd.readouterr().err + caplog.text
    for dataset in (once, packed(tmp_path / "once", tmp_path / "twice")):
        assert (dataset[0].extras, dataset[0].box_extras) == ({"answer": 4}, {"ids": [8]})
        assert (dataset[0].boxes.tolist(), dataset[1].extras) == ([[1, 1, 6, 4]], {})


@pytest.mark.parametrize("label", [None, 0])
def test_captions_and_extras_of_whole_images_reach_the_loaders_samples(tmp_path, label):
    samples = [Sample("a", noise(0), label), Sample("b", noise(1), label, text="a cat", extras={"id": 5})]
    dataset = packed(samples, tmp_path)
    found = [dataset.sample(index, dataset.image(index)) for index in range(2)]
    assert [(each.label, each.text, each.extras) for each in found] == [(label, None, {}), (label, "a cat", {"id": 5})]


class Wandering:
    """A white square and its box, in a new place at each reading."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        left, image = int(self.rng.integers(14)), np.zeros((4, 16, 3), np.uint8)
        image[:2, left : left + 2] = 255
        return Sample(str(index), image, boxes=[[left, 0, left + 2, 2]], box_labels=[0])


def test_a_random_transform_keeps_packed_boxes_on_their_objects(tmp_path):
    for sample in packed(Wandering(0), tmp_path):
        assert sample.image[0, :, 0].argmax() == sample.boxes[0, 0]


def test_the_fingerprint_ignores_a_random_transform_but_not_a_moved_box():
    assert fingerprint(open_dataset(Wandering(0))) == fingerprint(open_dataset(Wandering(1)))
    first, moved = ([Sample("a", noise(0), boxes=[[left, 0, 5, 5]], box_labels=[0])] for left in (0, 1))
    assert fingerprint(open_dataset(first)) != fingerprint(open_dataset(moved))
