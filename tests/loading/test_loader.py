import errno
import shutil
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from training_support import draw_photos

from visgraft import Loader, Sample, VisgraftError, open_dataset
from visgraft import augment as A
from visgraft.loading import source
from visgraft.loading.cache import DiskCache, MemoryCache

PIPELINE = A.Pipeline(
    [A.RandomResizedCrop(12), A.HorizontalFlip(), A.ColorJitter(0.4, 0.4, 0.4), A.Normalize(0.5, 0.2)]
)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return open_dataset(draw_photos(tmp_path_factory.mktemp("loader"), 25))


def images_of(loader, epoch=0, start=0):
    return torch.cat([batch.images for batch in loader.epoch(epoch, start)])


def count_decodes(monkeypatch, dataset):
    calls, decode = [], dataset.image
    monkeypatch.setattr(dataset, "image", lambda *arguments: calls.append(1) or decode(*arguments))
    return calls


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("cache", ["auto", "memory", "disk", "off"])
def test_every_sample_is_what_the_pipeline_makes_of_it(dataset, workers, cache):
    loader = Loader(dataset, PIPELINE, 20, seed=5, workers=workers, cache=cache)
    places = {dataset.key(index): index for index in range(len(dataset))}
    for epoch in range(2):
        batches = list(loader.epoch(epoch))
        assert [len(batch) for batch in batches] == [20, 20, 20, 15]
        assert sorted(key for batch in batches for key in batch.keys) == sorted(places)
        for batch in batches:
            indices = [places[key] for key in batch.keys]
            samples = [dataset[index] for index in indices]
            assert torch.equal(
                batch.images, PIPELINE([each.image for each in samples], 5, epoch=epoch, indices=indices)
            )
            assert batch.labels.tolist() == [each.label for each in samples]
            assert batch.sizes.tolist() == [[12, 12]] * len(batch)


def test_starting_later_skips_the_work_too(dataset, monkeypatch):
    loader = Loader(dataset, PIPELINE, 20, cache="off")
    whole = images_of(loader, 3)
    decodes = count_decodes(monkeypatch, dataset)
    assert torch.equal(images_of(loader, 3, start=3), whole[60:])
    assert len(decodes) == 15
    assert list(loader.epoch(3, start=4)) == []


def test_ranks_together_see_the_batch_of_one_process(dataset):
    alone = list(Loader(dataset, PIPELINE, 37).epoch(0))
    for rank in range(3):
        for part, batch in zip(Loader(dataset, PIPELINE, 37, rank=rank, world_size=3).epoch(0), alone, strict=True):
            assert part.keys == batch.keys[rank::3]
            assert part.images.flatten().tolist() == batch.images[rank::3].flatten().tolist()


def test_a_kept_batch_is_never_overwritten(dataset):
    loader = Loader(dataset, PIPELINE, 5, workers=2)
    kept = [(batch.images[1:], batch.images[1:].clone()) for step, batch in enumerate(loader.epoch(0)) if step % 4 == 0]
    for _ in loader.epoch(1):
        pass
    assert all(torch.equal(view, copy) for view, copy in kept)


@pytest.mark.parametrize("cache", ["memory", "disk"])
def test_the_cache_spares_decoding_within_its_budget(dataset, monkeypatch, cache):
    decodes = count_decodes(monkeypatch, dataset)
    for budget, fewest, most in ((None, 0, 0), (100_000, 20, 60), (0, 75, 75)):
        loader = Loader(dataset, PIPELINE, 20, cache=cache, cache_bytes=budget)
        first = images_of(loader)
        decodes.clear()
        assert torch.equal(images_of(loader), first)
        assert fewest <= len(decodes) <= most
        assert budget is None or loader.cached_bytes <= budget


@pytest.mark.parametrize(
    ("memory", "disk", "kind"), [(10**6, 10**6, MemoryCache), (10**4, 10**6, DiskCache), (10**4, 10**4, type(None))]
)
def test_auto_takes_the_first_place_that_fits(dataset, monkeypatch, memory, disk, kind):
    monkeypatch.setattr(source, "memory_budget", lambda: memory)
    monkeypatch.setattr(source, "disk_budget", lambda: disk)
    assert type(Loader(dataset, PIPELINE)._source.cache) is kind


def test_a_full_disk_only_turns_the_cache_off(dataset, caplog):
    loader = Loader(dataset, PIPELINE, 20, cache="disk", workers=0)
    next(loader.epoch(0))

    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    loader._source.cache._file.write = fail
    assert torch.equal(images_of(loader), images_of(Loader(dataset, PIPELINE, 20, cache="off")))
    assert loader.cached_bytes == 0 and "is full" in caplog.text


@pytest.mark.parametrize("cache", ["memory", "disk"])
def test_the_cache_notices_a_changed_file(tmp_path, cache):
    folder = draw_photos(tmp_path, 1)
    loader = Loader(folder, A.Pipeline([A.Resize((4, 4))]), shuffle=False, cache=cache)
    before = images_of(loader)
    shutil.copy2(folder / "red/0.png", folder / "blue/0.png")
    assert torch.equal(images_of(loader), before[[2, 1, 2]])


def test_a_damaged_image_is_named_when_its_batch_is_due(tmp_path):
    folder = draw_photos(tmp_path, 4)
    (folder / "green/1.jpg").write_bytes((folder / "green/1.jpg").read_bytes()[:300])
    batches = Loader(folder, PIPELINE, 4, shuffle=False, workers=2).epoch(0)
    assert next(batches).labels.tolist() == [0] * 4
    with pytest.raises(VisgraftError, match=r"green.1\.jpg"):
        next(batches)


def test_mixed_sizes_name_two_files(dataset):
    with pytest.raises(VisgraftError, match=r"0\.png comes out as .*1\.jpg as"):
        next(Loader(dataset, A.Pipeline([]), shuffle=False, workers=0).epoch(0))


def test_leaving_an_epoch_early_ends_its_threads(dataset):
    before = threading.active_count()
    for _ in Loader(dataset, PIPELINE, 2, workers=3).epoch(0):
        assert threading.active_count() > before
        break
    assert threading.active_count() == before


def test_big_photos_are_decoded_smaller_to_nearly_the_same_batch(tmp_path):
    rng = np.random.default_rng(0)
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.fromarray(rng.integers(0, 256, (9, 12, 3), dtype=np.uint8)).resize((2800, 2100)).save(
            tmp_path / name / "0.jpg"
        )
    pipeline = A.Pipeline([A.Resize(72), A.CenterCrop(64)])
    reduced, whole = (Loader(tmp_path, pipeline, cache="memory", reduce_large=reduce) for reduce in (True, False))
    assert (images_of(reduced) - images_of(whole)).abs().mean() < 1
    assert reduced.cached_bytes < whole.cached_bytes / 15
    assert Loader(tmp_path, A.Pipeline([A.HorizontalFlip(), A.CenterCrop(64), A.Resize(8)])).min_side is None


def test_a_plain_list_of_pairs_is_a_dataset():
    pairs = [(np.full((5, 6, 3), value, np.uint8), value % 2) for value in range(4)]
    (batch,) = Loader(pairs, A.Pipeline([]), shuffle=False).epoch(0)
    assert (batch.images[:, 0, 0, 0].tolist(), batch.labels.tolist()) == ([0, 1, 2, 3], [0, 1, 0, 1])


@pytest.mark.parametrize("layout", ["nchw", "nhwc", "channels_last"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_offloading_changes_only_the_rounding(dataset, device, layout):
    ops = [A.RandomResizedCrop(12), A.HorizontalFlip(), A.ColorJitter(0.4, 0.4, 0.4), A.Rescale(), A.RandomErasing()]
    pipeline = A.Pipeline([*ops, A.RandomChoice([A.MixUp(), A.CutMix()])], layout=layout)
    whole, offloaded = Loader(dataset, pipeline, 40), Loader(dataset, pipeline, 40, device=device, offload=True)
    for expected, batch in zip(whole.epoch(0), offloaded.epoch(0), strict=True):
        assert batch.images.device.type == batch.labels.device.type == device
        assert batch.images.stride() == expected.images.stride()
        assert 0 < (batch.images.cpu() - expected.images).abs().max() < 2.5 / 255
        torch.testing.assert_close(batch.labels.cpu(), expected.labels)


def test_mixing_spans_the_chunks_of_a_batch(dataset):
    pipeline = A.Pipeline([A.Resize((8, 8)), A.MixUp(num_classes=3), A.CutMix()])
    (batch,) = Loader(dataset, pipeline, 75, shuffle=False, workers=3).epoch(0)
    images, labels = pipeline([sample.image for sample in dataset], labels=dataset.labels)
    assert torch.equal(batch.images, images) and torch.equal(batch.labels, labels)


@pytest.mark.parametrize("cache", ["memory", "off"])
def test_box_data_comes_padded_and_grouped(shared_data, cache):
    coco = open_dataset(shared_data / "coco/annotations/instances_val2017.json")
    pipeline = A.Pipeline([A.HorizontalFlip(), A.RandomResize([40, 48], max_size=70)])
    loader = Loader(coco, pipeline, 8, seed=2, cache=cache, pad_multiple=16, group_by_aspect=True)
    for epoch in range(2):
        batch = list(loader.epoch(epoch))[1]
        indices = [target["index"] for target in batch.targets]
        expected = pipeline.batch([coco[index] for index in indices], 2, epoch=epoch, indices=indices, pad_multiple=16)
        torch.testing.assert_close(
            (batch.images, batch.padding_mask, [target["boxes"] for target in batch.targets]),
            (expected.images, expected.padding_mask, [target["boxes"] for target in expected.targets]),
        )


@pytest.mark.cuda
def test_batches_can_be_pinned(dataset):
    assert next(Loader(dataset, PIPELINE, pin_memory=True).epoch(0)).images.is_pinned()


def test_the_pixels_and_boxes_of_a_users_sample_come_from_one_reading():
    class Moving(list):
        readings = 0

        def __getitem__(self, index):
            self.readings += 1
            left, pixels = self.readings % 20, np.zeros((8, 32, 3), np.uint8)
            pixels[:, left : left + 4] = 255
            return Sample(str(index), pixels, boxes=[[left, 0, left + 4, 8]], box_labels=[0])

    batch = next(Loader(Moving([0] * 3), A.Pipeline([A.Resize((8, 32))]), workers=0).epoch(0))
    for image, target in zip(batch.images, batch.targets, strict=True):
        columns = (image[0, 0] > image.min()).nonzero().flatten().tolist()
        assert target["boxes"].tolist() == [[columns[0], 0, columns[-1] + 1, 8]]
