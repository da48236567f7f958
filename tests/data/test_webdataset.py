"""WebDataset, and the finding of shards, which is the same for Parquet."""

import gzip
import pickle

import pytest
from archive_support import pack, write_tar
from image_sets import make_classes
from shard_support import SHARDS, picture, targets, write_shard

from visgraft.core.errors import DataError
from visgraft.data.open import open_dataset
from visgraft.data.screening import fingerprint


def shards(root, *names):
    for number, name in enumerate(names, 1):
        write_shard(root / f"{name}.tar", [number], cls=[number])
    return root


def test_a_shard_that_the_webdataset_library_wrote():
    data = pickle.loads(pickle.dumps(open_dataset(SHARDS / "shard.tar")))
    assert targets(data) == {1: "1", 2: "0"} and data.key(0) == "shard.tar/sample1.png"
    assert targets(open_dataset(SHARDS / "shard.tar", task="regress")) == {1: [1.5], 2: [2.5]}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"cls": ["10\n", " 2", "\ufeff10\r\n"]}, ["10", "2", "10"]),
        ({"cls": ["cat", "dog", "cat"]}, ["cat", "dog", "cat"]),
        ({"txt": ["hot dog", "cat\n", "hot dog"]}, ["hot dog", "cat", "hot dog"]),
        ({"txt": ["0.5", "1.25", "3"]}, [[0.5], [1.25], [3]]),
        ({"cls": [1, 0, 1], "txt": [f"a photo of thing {n}" for n in range(3)]}, ["1", "0", "1"]),
        ({"json": [{"label": n % 2, "width": 80} for n in range(3)]}, ["0", "1", "0"]),
        ({"json": [{"meta": {"className": name}} for name in "aba"]}, ["a", "b", "a"]),
        ({"json": [{"tags": ["a", "b"]}, {"tags": []}, {"tags": ["b"]}]}, [{"a", "b"}, set(), {"b"}]),
        ({"json": [["a"], ["a", "b"], []]}, [{"a"}, {"a", "b"}, set()]),
        ({"json": [{"score": n + 0.5} for n in range(3)]}, [[0.5], [1.5], [2.5]]),
        (
            {"json": [{"objects": [{"bbox": [8, 4, 32, 16], "area": 512, "label": "a"}] * n} for n in (0, 1, 0)]},
            [[], [("a", 8, 4, 40, 20)], []],
        ),
    ],
)
@pytest.mark.parametrize("opened", ["a.tar", ""])
def test_labels_in_each_kind_of_member(tmp_path, fields, expected, opened):
    write_shard(tmp_path / "a.tar", [1, 2, 3], **fields)
    data = open_dataset(tmp_path / opened)
    assert list(targets(data).values()) == expected
    assert fingerprint(open_dataset(tmp_path / opened, task=data.task)) == fingerprint(data)


def test_a_shard_without_a_single_box_is_background(tmp_path):
    write_shard(tmp_path / "0.tar", [1], json=[{"objects": [{"bbox": [8, 4, 40, 20], "label": "a"}]}])
    write_shard(tmp_path / "1.tar", [2], json=[{"objects": []}])
    assert targets(open_dataset(tmp_path, format="webdataset:xyxy")) == {1: [("a", 8, 4, 40, 20)], 2: []}


def test_class_numbers_sort_as_numbers_or_take_the_names_beside_them(tmp_path):
    write_shard(tmp_path / "train/0.tar", [1, 2, 3], cls=[10, 2, 0])
    assert open_dataset(tmp_path).classes == ["0", "2", "10"]
    (tmp_path / "classnames.txt").write_text("\n".join("abcdefghijk"))
    assert targets(open_dataset(tmp_path)) == {1: "k", 2: "c", 3: "a"}
    (tmp_path / "classnames.txt").write_text("a\nb")
    with pytest.raises(DataError, match="names 2 classes from 0, but a sample has class 10"):
        open_dataset(tmp_path)


def test_members_in_any_order_with_dots_and_litter(tmp_path):
    members = {"./x.v1.png": picture(1), "d/1.JPG": picture(2), "._1.jpg": "", "x.v2.png": picture(3), "README": ""}
    labels = {"x.v2.cls": "2", "x.v1.cls": "0", "d/1.CLS": "1", "lost.cls": "1", "d/1.mask.png": picture(9)}
    data = open_dataset(write_tar(tmp_path / "a.tar", members | labels | {"bare.png": picture(4)}))
    assert targets(data) == {1: "0", 2: "1", 3: "2"}
    assert all(name in " ".join(data.notes) for name in ("lost.cls", "bare.png", "mask.png"))


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"1.txt": "a photo of a cat"}, "has captions"),
        ({"1.json": "{"}, r"cannot read the \.json of .*a\.tar/1\.png"),
        ({"1.cls": "0", "1.json": "[" * 100_000}, r"cannot read the \.json"),
        ({"1.cls": b"\xff"}, r"cannot read the \.cls"),
        ({"1.cls": "0", "1.jpg": picture(2)}, "'png', 'jpg'.*path_column"),
        ({"1.cls": "0", "../2.png": picture(2)}, "leaves the archive"),
        ({"1.cls": "0", "2.tar": ""}, "holds another archive"),
    ],
)
@pytest.mark.parametrize("opened", ["a.tar", ""])
def test_shards_that_are_refused(tmp_path, members, cause, opened):
    write_tar(tmp_path / "a.tar", {"1.png": picture(1), **members})
    with pytest.raises(DataError, match=cause):
        open_dataset(tmp_path / opened)


def test_a_shard_that_is_cut_short_is_named(tmp_path):
    path = shards(tmp_path, "train-0", "train-1") / "train-1.tar"
    path.write_bytes(path.read_bytes()[:1024])
    with pytest.raises(DataError, match=r"train-1\.tar is damaged or cut short"):
        open_dataset(tmp_path)


def test_a_packed_folder_with_files_beside_its_images_is_no_shard(tmp_path):
    for image in list(make_classes(tmp_path / "data").rglob("*.png")):
        image.with_suffix(".txt").write_text("a note")
    archive = pack(tmp_path / "data", "tar")
    assert open_dataset(archive).classes == ["cat", "dog"]
    archive.rename(tmp_path / "data/download.tar")
    assert open_dataset(tmp_path / "data").classes == ["cat", "dog"]
    yolo = {"1.png": picture(1), "1.txt": "0 0.3 0.3 0.4 0.4", "classes.txt": "disc"}
    assert targets(open_dataset(write_tar(tmp_path / "yolo.tar", yolo))) == {1: [("disc", 8, 4, 40, 20)]}


@pytest.mark.parametrize(
    "names",
    [
        ("train-000000", "train-000001", "val-000000"),
        ("imagenet1k-train-0", "imagenet1k-train-1", "imagenet1k-validation-0", "imagenet1k-test-0"),
        ("Train/0", "Train/1", "valid/0"),
        ("train_a", "train_b", "dev"),
        ("trainset0", "trainset1", "eval0"),
        ("data/train-00000-of-00002-ab12", "data/train-00001-of-00002-cd34", "data/val-00000-of-00001", "data/extra-0"),
        ("default/partial-train/0000", "default/partial-train/0001", "default/partial-val/0000"),
        ("train-0", "train-1", "val-0", "val_hard-0", "trainval-0"),
    ],
)
def test_splits_by_the_names_of_shards_or_their_folders(tmp_path, names):
    shards(tmp_path, *names)
    assert [list(targets(open_dataset(tmp_path, split))) for split in ("train", "val")] == [[1, 2], [3]]
    if len(names) > 3 and "test" not in names[3]:
        assert names[3] in open_dataset(tmp_path).notes[0]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (("full/train-0", "small/train-0"), "several configurations does: full, small"),
        (("train-00000-of-00001", "train-00000-of-00002", "train-00001-of-00002"), "several sets of shards for train"),
        (("train-00000-of-00001-ab", "train-00000-of-00001-cd"), "several sets of shards for train"),
    ],
)
def test_shards_that_may_not_belong_together(tmp_path, names, cause):
    with pytest.raises(DataError, match=cause):
        open_dataset(shards(tmp_path, *names))


def test_missing_shards_are_counted(tmp_path):
    assert "only 1 of the 3 shards" in open_dataset(shards(tmp_path, "train-00001-of-00003")).notes[0]


@pytest.mark.parametrize(
    ("pattern", "numbers"),
    [("a/s-{08..10}", [1, 2, 3]), ("a/s-{08,10}", [1, 3]), ("{a,b}/s-08", [1, 4]), ("*/s-0*", [1, 2, 4])],
)
def test_patterns(tmp_path, pattern, numbers):
    shards(tmp_path / "[x]", "a/s-08", "a/s-09", "a/s-10", "b/s-08")
    assert list(targets(open_dataset(f"{tmp_path}/[x]/{pattern}.tar"))) == numbers


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("s-{0..2}", r"s-1\.tar does not exist"), ("s-{0..99999999999}", "past the limit"), ("s-{0", "do not pair")],
)
def test_patterns_that_are_refused(tmp_path, pattern, cause):
    with pytest.raises(DataError, match=cause):
        open_dataset(shards(tmp_path, "s-0") / f"{pattern}.tar")


def test_compressed_shards_say_what_to_do(tmp_path):
    (tmp_path / "s-0.tar.gz").write_bytes(gzip.compress((SHARDS / "shard.tar").read_bytes()))
    with pytest.raises(DataError, match=r"s-0\.tar\.gz is a compressed tar"):
        open_dataset(tmp_path / "s-*.tar.gz")
