import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from image_sets import encode, make_classes, noise
from training_support import draw_photos, train

from visgraft.core.errors import ConfigError, DataError
from visgraft.core.files import cache_folder
from visgraft.data import screening
from visgraft.data.images.files import ImageFiles
from visgraft.data.open import open_dataset
from visgraft.data.screening import check_images, fingerprint, screen
from visgraft.data.targets.annotation import AnnotationTable
from visgraft.data.targets.boxes import Boxes
from visgraft.data.threads import map_blocks
from visgraft.data.views import Subset


@pytest.fixture
def reads(monkeypatch):
    """The keys of the files that have been read."""
    keys, encoded = set(), ImageFiles.encoded
    monkeypatch.setattr(ImageFiles, "encoded", lambda self, index: keys.add(self.key(index)) or encoded(self, index))
    return keys


@pytest.fixture
def damaged(tmp_path):
    make_classes(tmp_path, 30)
    (tmp_path / "cat/cat3.png").write_bytes(encode(noise(0, 64, 64), "JPEG")[:-300])
    (tmp_path / "dog/dog0.png").write_bytes(b"")
    (tmp_path / "dog/gone.png").symlink_to("nowhere")
    return open_dataset(tmp_path)


def test_every_damaged_file_is_named_every_time(damaged):
    for _ in range(2):
        with pytest.raises(DataError, match=r"(?s)3 of 61 images.*cat3\.png.*dog0\.png.*gone\.png.*on_error=skip"):
            screen(damaged)


@pytest.mark.parametrize("workers", [0, 3])
def test_skipping_is_counted_and_repeatable(damaged, workers, caplog):
    kept, skipped = screen(damaged, "skip", workers=workers)
    assert [sample.key for sample in skipped] == ["cat/cat3.png", "dog/dog0.png", "dog/gone.png"]
    assert [sample.label for sample in kept] == kept.labels.tolist() == [0] * 29 + [1] * 29
    assert "skipping 3 of 61" in caplog.text
    again, skipped_again = screen(damaged, "skip")
    assert skipped_again == skipped and fingerprint(again) == fingerprint(kept)


def test_skipping_everything_and_an_unknown_policy_are_refused(tmp_path):
    (tmp_path / "1.jpg").write_bytes(b"")
    with pytest.raises(DataError, match="1 of 1 images"):
        screen(open_dataset(tmp_path), "skip")
    with pytest.raises(ConfigError, match="raise or skip"):
        screen(open_dataset(tmp_path), "ignore")


def test_only_changed_files_are_read_again_even_if_size_and_date_are_kept(tmp_path, reads):
    dataset = open_dataset(make_classes(tmp_path))
    assert screen(dataset) == (dataset, []) and len(reads) == 10
    reads.clear()
    screen(open_dataset(tmp_path, "val")), fingerprint(dataset)
    assert not reads
    path = tmp_path / "cat/cat1.png"
    before = path.stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DataError, match=r"cat1\.png"):
        screen(dataset)
    assert reads == {"cat/cat1.png"}


def test_a_damaged_or_unwritable_cache_only_costs_time(tmp_path, monkeypatch):
    monkeypatch.setenv("VISGRAFT_CACHE", str(tmp_path / "cache"))
    dataset = open_dataset(make_classes(tmp_path / "set"))
    expected = fingerprint(dataset)
    (record,) = cache_folder("checks").iterdir()
    record.write_bytes(record.read_bytes()[:-5])
    assert fingerprint(dataset) == expected
    monkeypatch.setenv("VISGRAFT_CACHE", str(record))
    assert fingerprint(dataset) == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda root: (root / "cat/cat0.png").unlink(),
        lambda root: (root / "cat/cat0.png").rename(root / "cat/cat0b.png"),
        lambda root: (root / "cat/cat0.png").write_bytes(encode(noise(0))),
        lambda root: (root / "dog").rename(root / "wolf"),
    ],
)
def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path, change):
    original = fingerprint(open_dataset(make_classes(tmp_path / "a")))
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    assert fingerprint(open_dataset(copy)) == original
    change(copy)
    assert fingerprint(open_dataset(copy)) != original


def test_the_fingerprint_notices_a_changed_label(tmp_path):
    make_classes(tmp_path, 1)
    prints = set()
    for first, second in ("ab", "ba"):
        (tmp_path / "labels.csv").write_text(f"path,label\ncat/cat0.png,{first}\ndog/dog0.png,{second}\n")
        prints.add(fingerprint(open_dataset(tmp_path / "labels.csv")))
    assert len(prints) == 2


@pytest.fixture
def work(monkeypatch):
    """The location of each file as it is read by the check, and as it is decoded."""
    read, decoded, read_sample, decode = [], [], screening._read_sample, screening.as_pixels
    monkeypatch.setattr(
        screening, "_read_sample", lambda *each: read.append(each[0].location(each[1])) or read_sample(*each)
    )
    monkeypatch.setattr(screening, "as_pixels", lambda *each: decoded.append(each[1]) or decode(*each))
    return read, decoded


def test_moved_data_is_not_read_and_a_fresh_copy_in_its_place_is_not_decoded(tmp_path, work):
    read, decoded = work
    expected = fingerprint(open_dataset(make_classes(tmp_path / "a")))
    assert len(read) == len(decoded) == 10
    assert fingerprint(open_dataset((tmp_path / "a").rename(tmp_path / "b"))) == expected and len(read) == 10
    shutil.copytree((tmp_path / "b").rename(tmp_path / "c"), tmp_path / "b")
    assert fingerprint(open_dataset(tmp_path / "b")) == expected and (len(read), len(decoded)) == (20, 10)


def test_without_a_cache_a_start_reads_each_image_once(tmp_path, work, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VISGRAFT_CACHE", str(tmp_path / "file"))
    train(draw_photos(tmp_path / "data", 5), tmp_path / "run", "epochs=1")
    assert len(work[0]) == len(set(work[0])) == 15


def test_files_with_one_status_are_told_apart_by_name(tmp_path, monkeypatch):
    expected = fingerprint(open_dataset(make_classes(tmp_path / "a")))
    monkeypatch.setattr("visgraft.data.images.files.file_state", lambda status: (1, 0, 0, 0))
    assert [fingerprint(open_dataset(tmp_path / "a")) for _ in range(2)] == [expected] * 2


class Rank:
    """Threads that stand for the processes of a job."""

    def __init__(self, rank, values, barrier):
        self.rank, self.size, self._values, self._barrier = rank, len(values), values, barrier

    def gather(self, value):
        self._values[self.rank] = value
        self._barrier.wait(60)
        values = list(self._values)
        self._barrier.wait(60)
        return values


def checked_by_ranks(folders):
    shared = [None] * len(folders), threading.Barrier(len(folders))
    with ThreadPoolExecutor(len(folders)) as pool:
        worlds = [Rank(rank, *shared) for rank in range(len(folders))]
        return list(pool.map(lambda at, world: check_images(open_dataset(at), "skip", world=world), folders, worlds))


def test_ranks_that_see_the_same_files_share_the_reading(damaged, tmp_path, work, monkeypatch):
    monkeypatch.setenv("VISGRAFT_CACHE", os.devnull)
    found = checked_by_ranks([tmp_path] * 3)
    assert len(work[0]) == len(set(work[0])) == 61
    alone = check_images(damaged, "skip")
    assert all((each.fingerprint, each.skipped) == (alone.fingerprint, alone.skipped) for each in found)


def test_a_machines_own_copy_is_checked_by_its_own_ranks(tmp_path, work):
    first = make_classes(tmp_path / "a", 20)
    second = shutil.copytree(first, tmp_path / "b")
    (second / "cat/cat0.png").write_bytes(b"")
    found = checked_by_ranks([first, first, second, second])
    assert len(work[0]) == len(set(work[0])) == 80 and [len(each.skipped) for each in found] == [0, 0, 1, 1]
    checked_by_ranks([first] * 3)
    assert len(work[0]) == 80


def test_keys_and_stamps_in_bulk_are_those_of_each_sample(damaged, tmp_path_factory):
    joined = open_dataset([damaged, make_classes(tmp_path_factory.mktemp("more"))])
    part = Subset(joined, np.random.default_rng(0).integers(len(joined), size=200))
    sound = [index for index in range(200) if "gone" not in part.key(index)]
    assert part.key_list() == [part.key(index) for index in range(200)] and len(sound) < 200
    assert np.flatnonzero(part.stamps(np.arange(200))).tolist() == sound
    assert part.stamps(np.array(sound)).tolist() == list(map(part.stamp, sound))


def test_a_slow_file_system_is_asked_from_several_threads():
    threads = set()

    def slowly(indices):
        threads.add(threading.get_ident())
        time.sleep(len(indices) * 60e-6)
        return indices.astype(np.uint64)

    assert map_blocks(slowly, 6000, "", 3).tolist() == list(range(6000)) and len(threads) > 2


def test_the_cheap_stamp_of_boxes_follows_all_that_the_fingerprint_does():
    def stamps(image=(), box=(), corners=(1, 2, 5, 6), label=0, turned=False):
        table = AnnotationTable()
        table.add_image("")
        table.add_image("", **{"height": 8, "width": 9, "text": "a cat"} | dict(image))
        boxes = [(list(corners), {"spans": [[0, 1]], "area": 3} | dict(box)), ([0, 0, 3, 3], {})]
        for each, fields in boxes[:: -1 if turned else 1]:
            table.add_box("", "cat", each, **fields)
        table.add_image("")
        return Boxes([(table, np.array([label, 0]))], ["cat", "dog"]).image_stamps().tolist()

    changes = [{}, {"corners": (1, 2, 5, 7)}, {"corners": (2, 1, 5, 6)}, {"label": 1}, {"turned": True}]
    changes += [{"box": each} for each in ({"crowd": True}, {"difficult": True}, {"area": 4}, {"spans": [[0, 2]]})]
    fields = {"height": 7, "width": 7, "text": "a dog", "extras": {"a": 1}, "box_extras": {"a": [1, 2]}}
    found = [stamps(**each) for each in (*changes, *({"image": [field]} for field in fields.items()))]
    assert [len(set(column)) for column in zip(*found, strict=True)] == [1, len(found), 1]
