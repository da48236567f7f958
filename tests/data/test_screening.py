import os
import shutil

import pytest
from image_sets import encode, make_classes, noise

from visgraft.core.errors import ConfigError, DataError
from visgraft.core.files import cache_folder
from visgraft.data.images.files import ImageFiles
from visgraft.data.open import open_dataset
from visgraft.data.screening import fingerprint, screen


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
