import base64
import json
import multiprocessing
import os
import shutil
from itertools import count
from pathlib import Path

import pytest
from tsv_samples import image_bytes, snapshot, usual_rows, write_dataset

from visgraft.core.errors import ConfigError, DataError, WriteError
from visgraft.data.formats.table import read_splits
from visgraft.data.open import open_dataset, open_splits
from visgraft.data.pack import write as pack
from visgraft.data.pack.write import pack_dataset
from visgraft.data.views import Subset

FIXTURE = Path(__file__).parents[1] / "fixtures" / "packed_v1"


def make_folder(root, prefixes=("",), classes=("no", "7", "=é t"), each=5):
    shades = count()
    for folder in (root / prefix / name for prefix in prefixes for name in classes):
        folder.mkdir(parents=True)
        for number in range(each):
            (folder / f"{number}.png").write_bytes(image_bytes(next(shades)))
    return root


def described(dataset):
    labels = None if dataset.labels is None else dataset.labels.tolist()
    return dataset.classes, labels, [(dataset.key(n), dataset.encoded(n)) for n in range(len(dataset))]


def all_splits(path):
    return {split: described(dataset) for split, dataset in read_splits(path).items()}


@pytest.mark.parametrize("shards", [1, 4, 100])
@pytest.mark.parametrize("prefixes", [("",), ("train", "valid", "test")])
def test_a_pack_is_its_folder(tmp_path, prefixes, shards):
    source = make_folder(tmp_path / "source", prefixes, each=6 // len(prefixes))
    pack_dataset(source, tmp_path / "out", shards=shards)
    assert all_splits(tmp_path / "out") == all_splits(source)
    assert list(map(described, open_splits(tmp_path / "out"))) == list(map(described, open_splits(source)))


def test_odd_class_names_and_an_unlabelled_split(tmp_path):
    source = make_folder(tmp_path / "source", ["train"], classes=("a ", "a", "__background__", "[1]"), each=1)
    make_folder(source, classes=["test"], each=2)
    pack_dataset(source, tmp_path / "out")
    assert all_splits(tmp_path / "out") == all_splits(source)


def test_other_tools_can_read_it(tmp_path):
    source = make_folder(tmp_path / "source", ["train"], classes=["cat"], each=1)
    assert pack_dataset(source, out := tmp_path / "out") == {out / "train.yaml": 1}
    key = "train/cat/0.png"
    assert usual_rows(out / "train.tsv") == [[key, base64.b64encode(image_bytes(0)).decode()]]
    assert usual_rows(out / "train.label.tsv") == [[key, json.dumps([{"class": "cat"}])]]
    assert usual_rows(out / "train.hw.tsv") == [[key, json.dumps([{"height": 8, "width": 12}])]]


def test_only_large_images_are_shrunk(tmp_path):
    source = make_folder(tmp_path / "source", classes=["cat"], each=1)
    (source / "cat/big.png").write_bytes(image_bytes(200, (30, 90)))
    pack_dataset(source, tmp_path / "out", max_side=12)
    dataset = open_dataset(tmp_path / "out")
    assert dataset.encoded(0) == image_bytes(0)
    assert dataset[1].image.shape == (12, 4, 3)
    assert dataset[1].image[5, 2].tolist() == pytest.approx([200, 55, 7], abs=3)


def test_captions_flags_and_parts_of_datasets_are_kept(tmp_path):
    pack_dataset(write_dataset(tmp_path, [[], [{"caption": "a\tcat"}]]), tmp_path / "out")
    assert [sample.text for sample in open_dataset(tmp_path / "out")] == [None, "a\tcat"]
    box = {"class": "a", "rect": [1, 1, 4, 4], "iscrowd": 1, "diff": 1, "area": 2.5}
    pack_dataset(Subset(open_dataset(write_dataset(tmp_path, [[], [box]])), [1]), tmp_path / "out")
    found = open_dataset(tmp_path / "out").annotation(0)
    assert (found.boxes.tolist(), *found.crowd, *found.difficult, *found.areas) == ([box["rect"]], True, True, 2.5)


def test_repacking_replaces_only_the_earlier_pack(tmp_path):
    source, out = make_folder(tmp_path / "source", ["train", "val"], each=1), tmp_path / "out"
    pack_dataset(source, out, shards=2)
    expected = all_splits(out)
    (out / "README").write_text("mine")
    pack_dataset(out, out, overwrite=True)
    assert all_splits(out) == expected
    assert [name for name in snapshot(out) if "0000" in name or name == "README"] == ["README"]
    (out / "data.tsv").write_text("mine")
    with pytest.raises(WriteError, match=r"data\.tsv exists"):
        pack_dataset(source / "train", out)
    assert ((out / "data.tsv").read_text(), all_splits(out)) == ("mine", expected)


def test_a_failure_leaves_the_earlier_pack(tmp_path, monkeypatch):
    source, out = make_folder(tmp_path / "source"), tmp_path / "out"
    pack_dataset(source, out)
    before = snapshot(out)
    for name, content, cause in (("z.png", b"junk", r"cannot decode .*z\.png"), ("a\tb.png", image_bytes(0), "Rename")):
        (source / "no" / name).write_bytes(content)
        with pytest.raises(DataError, match=cause):
            pack_dataset(source, out)
        (source / "no" / name).unlink()

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(pack, "write_text", full_disk)
    with pytest.raises(WriteError, match="No space left"):
        pack_dataset(source, out, max_side=4)
    assert (snapshot(out), sorted(path.name for path in out.iterdir())) == (before, sorted(before))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_rename_leaves_the_old_pack_or_the_new(tmp_path):
    old = make_folder(tmp_path / "old", ["train", "val"], classes=["a"], each=1)
    new = make_folder(tmp_path / "new", ["train"], classes=["b"], each=2)
    pack_dataset(old, tmp_path / "first")

    def pack_until(out, renames):
        calls = count()
        for name in ("replace", "rename"):
            real = getattr(os, name)
            setattr(os, name, lambda *paths, real=real: os._exit(9) if next(calls) == renames else real(*paths))
        pack_dataset(new, out)

    outcomes = []
    for renames in count():
        out = shutil.copytree(tmp_path / "first", tmp_path / f"out{renames}")
        child = multiprocessing.get_context("fork").Process(target=pack_until, args=(out, renames))
        child.start()
        child.join()
        outcomes.append([all_splits(old), all_splits(new)].index(all_splits(out)))
        if child.exitcode != 9:
            break
    assert child.exitcode == 0
    assert outcomes == sorted(outcomes) and outcomes.count(0) > 5 < outcomes.count(1)
    pack_dataset(new, tmp_path / "out3")
    assert sorted(path.name for path in (tmp_path / "out3").iterdir()) == sorted(snapshot(out))


@pytest.mark.parametrize("option", [{"shards": 0}, {"max_side": -1}, {"quality": 101}])
def test_impossible_options(tmp_path, option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        pack_dataset(tmp_path, tmp_path / "out", **option)


def test_format_1_still_opens():
    splits = read_splits(FIXTURE)
    found = {name: [(each.key, each.label, each.image[0, 0, 0]) for each in part] for name, part in splits.items()}
    assert splits["val"].classes == ["cat", "dog"]
    assert found == {"train": [("train/cat/0.png", 0, 0), ("train/dog/0.png", 1, 1)], "val": [("val/dog/0.png", 1, 2)]}
