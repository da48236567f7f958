"""Boxes and class maps in batches of one size, which threads share and an accelerator may finish."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

import visgraft
from visgraft import Loader, Sample, VisgraftError
from visgraft import augment as A
from visgraft.data.dataset import Paired
from visgraft.data.targets.class_maps import ClassMaps, MapSource

SIZE = (40, 56)
OPS = [
    A.RandomResizedCrop(SIZE, (0.3, 1)),
    A.HorizontalFlip(),
    A.RandomAffine(10, (0.1, 0.1), (0.75, 1.3), interpolation="bilinear"),
    A.ColorJitter(0.2),
]
EXACT = InterpolationMode.NEAREST_EXACT


def scene(number):
    """A rectangle whose pixels are `number + 1`, as is its class. The rest is 100, and has class 0."""
    rng = np.random.default_rng(number)
    class_map = np.zeros(rng.integers(50, 90, 2), np.int16)
    left, top, right, bottom = box = [*rng.integers(0, 20, 2), *rng.integers(30, 50, 2)]
    class_map[top:bottom, left:right] = number + 1
    image = np.where(class_map, class_map, 100).astype(np.uint8)[..., None].repeat(3, axis=2)
    boxed = Sample(str(number), image, boxes=np.array([box], np.float32), box_labels=np.array([number + 1]))
    return boxed, class_map


class Arrays(MapSource):
    def __init__(self, maps):
        self.maps, self.readings = maps, 0

    def __len__(self):
        return len(self.maps)

    def read(self, index):
        self.readings += 1
        return self.maps[index].copy()

    def classes(self, index):
        return np.unique(self.maps[index])

    def digest(self, index):
        return self.maps[index].tobytes()


def with_maps(folder, images, source, suffix="png", classes=12):
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number:02}.{suffix}")
    return Paired(visgraft.open_dataset(folder), ClassMaps.of(source, list(map(str, range(classes)))))


SAMPLES, MAPS = zip(*map(scene, range(11)), strict=True)
BOXED = visgraft.open_dataset(list(SAMPLES))


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    return with_maps(tmp_path_factory.mktemp("scenes"), [sample.image for sample in SAMPLES], Arrays(MAPS))


@pytest.fixture(params=["boxes", "maps"])
def dataset(request, mapped):
    return BOXED if request.param == "boxes" else mapped


def batches(dataset, ops, backend="auto", *, size=9, start=0, **options):
    return list(Loader(dataset, A.Pipeline(ops, backend), size, 3, **{"workers": 0, **options}).epoch(1, start))


def targets(some):
    return [
        [{name: torch.as_tensor(value).tolist() for name, value in target.items()} for target in batch.targets]
        + [None if batch.class_maps is None else batch.class_maps.tolist()]
        for batch in some
    ]


@pytest.mark.parametrize("mix", [[], [A.Mosaic(0.7)]], ids=["plain", "mosaic"])
def test_every_way_gives_the_targets_of_the_torch_backend(dataset, mix):
    expected = batches(dataset, OPS + mix, "torch")
    for options in ({"workers": 3}, {"offload": True}, {"cache": "disk"}, {"start": 1}):
        found, wanted = batches(dataset, OPS + mix, **options), expected[options.get("start", 0) :]
        assert targets(found) == targets(wanted)
        for ours, theirs in zip(found, wanted, strict=True):
            torch.testing.assert_close(ours.images, theirs.images, atol=1.5, rtol=0)


def test_a_padded_batch_of_one_size_is_the_same(dataset):
    ops = [A.Resize(SIZE), *OPS[1:], A.Mosaic(0.5)]
    even, padded = batches(dataset, ops), batches(dataset, ops, pad=True)
    assert targets(even) == targets(padded) and torch.equal(even[0].images, padded[0].images)


def test_processes_share_the_same_targets(dataset):
    whole = batches(dataset, OPS, size=11)[0]
    parts = [batches(dataset, OPS, size=11, rank=rank, world_size=2)[0] for rank in range(2)]
    for part in parts:
        for position, key in enumerate(part.keys):
            same = whole.part(whole.keys.index(key), 11)
            assert targets([part.part(position, len(part))]) == targets([same])


def test_offload_leaves_all_on_the_device_and_never_waits(dataset, pretend_device):
    (batch, _) = batches(dataset, [*OPS, A.Mosaic()], device="cuda")
    moved = batch.targets[0]["boxes"] if batch.class_maps is None else batch.class_maps
    assert batch.images.is_cuda and moved.is_cuda and pretend_device.waits() == {}
    assert targets([batch.to("cpu")]) == targets(batches(dataset, [*OPS, A.Mosaic()])[:1])


def test_targets_move_as_in_torchvision(mapped):
    ops = [A.Resize((60, 70)), A.HorizontalFlip(1), A.CenterCrop(SIZE), A.RandomAffine((9, 9), None, (0.8, 0.8))]

    def theirs(target):
        return F.affine(F.center_crop(F.horizontal_flip(target), SIZE), 9.0, [0, 0], 0.8, [0.0, 0.0])

    boxed, with_map = (batches(each, ops, size=11, shuffle=False, offload=True)[0] for each in (BOXED, mapped))
    assert boxed.padding_mask.shape == (11, *SIZE) and not boxed.padding_mask.any()
    for sample, class_map, target, ours in zip(SAMPLES, MAPS, boxed.targets, with_map.class_maps, strict=True):
        boxes = tv_tensors.BoundingBoxes(sample.boxes, format="XYXY", canvas_size=class_map.shape)
        torch.testing.assert_close(target["boxes"], theirs(F.resize(boxes, [60, 70])), atol=1e-3, rtol=0)
        assert target["original_size"] == class_map.shape
        # A centre that lies exactly between two pixels may go to either.
        mask = tv_tensors.Mask(F.resize(torch.from_numpy(class_map + 1)[None], [60, 70], EXACT))
        assert ours.dtype == torch.int64 and (ours != theirs(mask)[0] - 1).float().mean() < 0.002


def test_slivers_are_dropped_unless_batches_are_padded():
    boxes = {
        "a twentieth": [0, 40, 21, 60], "a fifth": [0, 40, 25, 60], "cut thin": [18, 40, 21, 60],
        "small and whole": [40, 40, 41, 41], "outside": [0, 0, 9, 9], "fills the frame": [0, 0, 100, 100],
    }  # fmt: skip
    image, corners = np.zeros((100, 100, 3), np.uint8), np.array([*boxes.values()], np.float32)
    samples = [Sample("a", image, boxes=corners, box_labels=np.arange(6))]

    def kept(side, **options):
        (target,) = batches(samples, [A.CenterCrop(side)], **options)[0].targets
        return [list(boxes)[label] for label in target["labels"]]

    assert kept(60) == ["a fifth", "small and whole", "fills the frame"]
    assert kept(60, pad=True) == [name for name in boxes if name != "outside"]
    assert kept(20) == ["small and whole", "fills the frame"]


@pytest.mark.parametrize("ops", [[A.Resize(30)], [A.Resize(SIZE), A.RandomApply([A.CenterCrop(20)], 1e-6)]])
def test_sizes_that_may_vary_are_padded(mapped, ops):
    assert batches(mapped, ops)[0].padding_mask is not None


@pytest.mark.parametrize("cache", ["memory", "disk"])
@pytest.mark.parametrize("label", [127, 300])
def test_a_large_photo_is_decoded_smaller_and_its_map_read_once(tmp_path, cache, label):
    class_map = np.full((1051, 1603), -1, np.int16)
    class_map[100:500, 800:1400] = label
    source, image = Arrays([class_map]), np.uint8(255) * (class_map > 0)
    dataset = with_maps(tmp_path, [image], source, "jpg", label + 1)
    loader = Loader(dataset, A.Pipeline([A.Resize((101, 161))]), workers=0, cache=cache)
    expected = F.resize(torch.from_numpy(class_map)[None], [101, 161], EXACT)
    for epoch in range(2):
        (batch,) = loader.epoch(epoch)
        assert torch.equal(batch.class_maps, expected.long()) and batch.targets[0]["original_size"] == (1051, 1603)
        assert ((batch.images[:, 0] > 127) != (expected > 0)).sum() <= 4
    assert source.readings == 1 and loader.cached_bytes < 3 * class_map.size


NEAREST = [A.RandomResizedCrop(SIZE, interpolation="nearest"), A.RandomAffine(0, (0.2, 0.2), (0.7, 1.3))]


@pytest.mark.parametrize("mix", [[A.Mosaic(0.8)], [A.CutMix()], [A.Mosaic(), A.CutMix()]])
@pytest.mark.parametrize("size", [1, 3, 11])
def test_each_mixed_pixel_keeps_its_class(mapped, mix, size):
    for batch in batches(mapped, NEAREST + mix, size=size):
        pixels = batch.images[:, 0].long()
        assert torch.equal(batch.class_maps, torch.where(pixels == 0, -1, pixels % 100))


def test_a_mosaic_has_the_boxes_of_what_it_shows_at_their_scale():
    ops, joined = [A.Resize(SIZE, "nearest-exact")], 0
    plain, mixed = (batches(BOXED, ops + mix, size=11)[0] for mix in ([], [A.Mosaic()]))
    whole = {
        int(target["labels"]): (target["boxes"][0, 2:] - target["boxes"][0, :2]).prod() for target in plain.targets
    }
    for pixels, target in zip(mixed.images[:, 0], mixed.targets, strict=True):
        boxes = dict(zip(target["labels"].tolist(), target["boxes"], strict=True))
        joined += len(boxes) > 1
        for label in whole:
            places = (pixels == label).nonzero().flip(1)
            if label in boxes:
                shown = torch.cat([places.amin(0), places.amax(0) + 1]).float()
                torch.testing.assert_close(boxes[label], shown, atol=0.5, rtol=0)
                assert len(places) < 1.15 * whole[label]
            else:
                assert len(places) < 0.15 * whole[label]
    assert joined > 5


def test_a_mosaic_takes_masks_and_box_extras_along():
    samples = [
        replace(sample, masks=class_map[None] > 0, box_extras={"track": sample.box_labels * 10})
        for sample, class_map in zip(SAMPLES, MAPS, strict=True)
    ]
    batch = A.Pipeline([A.Resize(SIZE, "nearest-exact"), A.Mosaic()]).batch(samples)
    for pixels, target in zip(batch.images[:, 0], batch.targets, strict=True):
        assert torch.equal(target["masks"], pixels == target["labels"][:, None, None])
        assert torch.equal(target["track"], target["labels"] * 10)


def test_a_mosaic_shares_labels_by_area_and_keeps_to_its_probability():
    images = np.eye(4, dtype=np.uint8)[np.arange(400) % 4, None, None].repeat(12, axis=1).repeat(16, axis=2)
    out, soft = A.Pipeline([A.Mosaic(0.25, num_classes=4)])(images, labels=np.arange(400) % 4)
    torch.testing.assert_close(out.mean((2, 3)), soft)
    assert ((soft > 0).sum(1) == 4).float().mean() == pytest.approx(0.25, abs=0.06)


def test_what_cannot_be_mixed_is_refused(mapped):
    resize, captioned = A.Resize(SIZE), [replace(SAMPLES[0], text="a box")]
    for dataset, ops, options, message in [
        (BOXED, [resize, A.CutMix()], {}, "cannot mix images that have boxes. Use Mosaic"),
        (mapped, [resize, A.MixUp()], {}, "two classes"),
        (BOXED, [A.Resize(30), A.Mosaic()], {}, "Mosaic needs images of one size"),
        (BOXED, [resize, A.Mosaic()], {"pad_multiple": 32}, "Mosaic needs images of one size"),
        (BOXED, [A.Mosaic(), resize], {}, "Resize cannot follow Mosaic"),
        (BOXED, [resize, A.Mosaic(), A.Mosaic()], {}, "Keep one of them"),
        (captioned, [resize, A.Mosaic()], {}, "has a caption"),
    ]:
        with pytest.raises(VisgraftError, match=message):
            batches(dataset, ops, **options)
