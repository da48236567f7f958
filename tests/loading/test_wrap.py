from collections import namedtuple
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from visgraft import augment as A
from visgraft.core.errors import VisgraftError
from visgraft.loading.wrap import offload

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 6, 7, 3), dtype=np.uint8)
LABELS = np.arange(4)
FLIP = A.Pipeline([A.HorizontalFlip(1.0)], "torch")
JITTER = A.Pipeline([A.ColorJitter(0.5)], "torch")
MIX = A.Pipeline([A.MixUp(num_classes=4)], "torch")
FLIPPED = torch.from_numpy(IMAGES).flip(2).permute(0, 3, 1, 2).float()
Row = namedtuple("Row", "target photo")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def drawn(batches):
    return [float(batch.sum()) for batch in batches]


@devices
@pytest.mark.parametrize(
    ("batch", "images", "place"),
    [
        ((IMAGES,), None, 0),
        ([torch.from_numpy(IMAGES), LABELS, "text"], None, 0),
        ((LABELS, LABELS, list(IMAGES)), -1, 2),
        ({"label": LABELS, "image": IMAGES}, None, "image"),
        ({"photo": IMAGES[::-1].copy()[::-1]}, "photo", "photo"),
        (Row(LABELS, IMAGES), "photo", 1),
    ],
)
def test_a_batch_keeps_its_structure(batch, images, place, device):
    before = batch[place]
    (out,) = offload([batch], FLIP, device=device, images=images)
    assert type(out) is type(batch) and len(out) == len(batch) and batch[place] is before
    assert out[place].device.type == device and torch.equal(out[place].cpu(), FLIPPED)


@devices
def test_other_columns_are_only_moved(device):
    names, wide = np.array(["a", "b"]), torch.ones(1).expand(3)
    others = {"mask": IMAGES, "deep": [{"odd": LABELS.astype(">i4")}], "names": names, "wide": wide}
    (out,) = offload([MappingProxyType({"images": IMAGES, **others})], FLIP, device=device)
    assert out["names"] is names and out["wide"].tolist() == [1, 1, 1]
    assert torch.equal(out["mask"], torch.from_numpy(IMAGES).to(device))
    assert torch.equal(out["deep"][0]["odd"], torch.arange(4, dtype=torch.int32, device=device))


@devices
def test_labels_become_the_shares_of_their_images(device):
    flat = torch.arange(4, dtype=torch.uint8)[:, None, None, None].expand(4, 2, 2, 3) * 50
    loader = DataLoader(TensorDataset(flat, torch.arange(4)), batch_size=4)
    ((images, labels),) = offload(loader, MIX, device=device)
    assert labels.shape == (4, 4) and labels.max() < 1
    torch.testing.assert_close(images[:, 0, 0, 0], labels @ (torch.arange(4.0, device=device) * 50))


def test_no_step_pass_seed_or_rank_repeats_a_draw(monkeypatch):
    wrapped = offload([IMAGES] * 3, JITTER)
    sums = drawn(wrapped) + drawn(wrapped) + drawn(offload([IMAGES] * 3, JITTER, seed=1))
    monkeypatch.setenv("RANK", "1")
    sums += drawn(wrapped.epoch(0))
    assert len(wrapped) == 3 and len(set(sums)) == 12


@devices
def test_a_resumed_loop_gets_the_same_draws(device):
    batches = [IMAGES // 2, IMAGES, IMAGES // 3]
    wrapped = offload(batches, JITTER, device=device)
    _, second, third = (drawn(wrapped) for _ in range(3))
    resumed = offload(batches, JITTER, device=device, epoch=1, start=2)
    assert drawn(resumed) + drawn(resumed) == second[2:] + third
    assert drawn(wrapped.epoch(1, start=1)) == second[1:]
    assert drawn(offload(batches[1:], JITTER, device=device, epoch=1, start=1, skip=False)) == second[1:]


@devices
def test_an_iterator_goes_on_and_its_error_comes_when_due(device):
    def failing():
        yield from [IMAGES, IMAGES]
        raise OSError("the disk is gone")

    wrapped = offload(failing(), JITTER, device=device)
    assert drawn([next(iter(wrapped)), next(wrapped)]) == drawn(offload([IMAGES] * 2, JITTER, device=device))
    with pytest.raises(OSError, match="disk"):
        next(wrapped)


@pytest.mark.cuda
def test_a_copy_never_overwrites_a_batch_that_a_slow_step_still_reads():
    batches = ((IMAGES, torch.full((1 << 20,), step)) for step in range(20))
    seen = []
    for _, column in offload(batches, FLIP, device="cuda"):
        torch.cuda._sleep(20_000_000)
        seen.append(torch.stack(column.aminmax()))
    assert torch.stack(seen).tolist() == [[step, step] for step in range(20)]


@pytest.mark.parametrize(
    ("batch", "pipeline", "options", "message"),
    [
        ({"img": IMAGES}, FLIP, {}, "keys 'img'.*images="),
        ({"image": IMAGES, "images": IMAGES}, FLIP, {}, "images="),
        ((IMAGES,), FLIP, {"images": "image"}, "1 column"),
        ((IMAGES,), MIX, {}, "labels="),
        ((IMAGES, LABELS + 1), MIX, {}, "from 0 to 3"),
        ((IMAGES.transpose(0, 3, 1, 2),), FLIP, {}, "NHWC"),
        ((IMAGES / 255,), FLIP, {}, "uint8"),
        (7, FLIP, {}, "tuples, lists"),
        (IMAGES, FLIP, {"start": -1}, "start"),
        (IMAGES, [A.HorizontalFlip()], {}, "Pipeline"),
    ],
)
def test_bad_input_is_named(batch, pipeline, options, message):
    with pytest.raises(VisgraftError, match=message):
        list(offload([batch], pipeline, **options))
