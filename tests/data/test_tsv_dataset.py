import base64
import json
import pickle

import numpy as np
import pytest
from tsv_samples import image_cell, write_dataset, write_rows

from visgraft.core.errors import DataError
from visgraft.data.formats.tsv import rows as tsv_rows
from visgraft.data.formats.tsv.dataset import is_tsv_dataset, open_tsv_splits

BOX = {"class": "cat", "rect": [1, 2, 5, 6]}


def open_one(path):
    return open_tsv_splits(path)[None]


def contents(dataset):
    return [(sample.key, sample.image[0, 0, 0], dataset.classes[sample.label]) for sample in dataset]


def test_the_public_sample_opens_as_it_is(shared_data):
    (dataset,) = open_tsv_splits(shared_data / "tsv").values()
    assert dataset.classes == ["Dog", "Cat"]
    assert [sample.image.shape[:2] for sample in dataset] == [(480, 640), (336, 500), (360, 640)]
    assert (dataset[2].key, dataset[2].box_labels.tolist()) == ("000000391895", [0, 1])
    assert dataset[2].boxes.tolist() == [[1, 1, 30, 40], [2, 3, 100, 100]]


@pytest.mark.parametrize(
    "label",
    [
        lambda name, number: [{"class": name}],
        lambda name, number: {"objects": [{"class": name, "conf": 1}]},
        lambda name, number: {"class": number},
        lambda name, number: [name],
        lambda name, number: name,
        lambda name, number: number,
        lambda name, number: f'"[{{""class"": ""{name}""}}]"',
    ],
)
def test_spellings_of_a_class(tmp_path, label):
    (tmp_path / "map.txt").write_bytes(b"\xef\xbb\xbfno\r\n cat \r\n\r\n")
    dataset = open_one(write_dataset(tmp_path, [label("cat", 1), label("no", 0), label("cat", 1)], labelmap="map.txt"))
    assert dataset.classes == ["no", "cat"]
    assert contents(dataset) == [("k0", 0, "cat"), ("k1", 1, "no"), ("k2", 2, "cat")]


def test_a_json_labelmap_keeps_its_numbers(tmp_path):
    (tmp_path / "map.json").write_text(json.dumps({"label_to_idx": {"a": 5, "b": 1, "__background__": 0}}))
    dataset = open_one(write_dataset(tmp_path, [5, "b"], labelmap="map.json"))
    assert (dataset.classes, dataset.labels.tolist()) == (["b", "a"], [1, 0])


def test_an_image_file_alone(tmp_path):
    three = write_rows(
        tmp_path / "a.tsv", [("x", "dog", image_cell(3)), ("y", [{"class": "cat"}], image_cell(4)), [""]]
    )
    assert contents(open_one(three)) == [("x", 3, "dog"), ("y", 4, "cat")]
    two = write_rows(tmp_path / "b.img.tsv", [("x", image_cell(3))])
    assert (open_one(two).labels, open_one(two).annotation(0)) == (None, None)
    write_rows(tmp_path / "b.label.tsv", [("x", "dog")])
    assert contents(pickle.loads(pickle.dumps(open_one(two)))) == [("x", 3, "dog")]


def test_a_linelist_selects_and_repeats(tmp_path):
    (tmp_path / "some.tsv").write_text("2\n0\n2\n")
    dataset = open_one(write_dataset(tmp_path, ["a", "[bad", "c"], linelist="some.tsv"))
    assert contents(dataset) == [("k2", 2, "c"), ("k0", 0, "a"), ("k2", 2, "c")]
    assert dataset.stamp(0) == dataset.stamp(2) != dataset.stamp(1)


def test_composite_shards(tmp_path):
    (tmp_path / "parts").mkdir()
    write_dataset(tmp_path / "parts", ["a", "b"], "one")
    write_dataset(tmp_path / "parts", ["c", "d", "e"], "two")
    (tmp_path / "img.txt").write_text("parts/one.tsv\nparts\\two.tsv\n")
    (tmp_path / "label.txt").write_text("parts/one.label.tsv\nparts/two.label.tsv\n")
    (tmp_path / "rows.tsv").write_text("1\t2\n0\t1\n1\t0\n")
    (path := tmp_path / "all.yaml").write_text("composite: true\nimg: img.txt\nlabel: label.txt\n")
    assert [name for *_, name in contents(open_one(path))] == list("abcde")
    path.write_text(path.read_text() + "linelist: rows.tsv\n")
    assert contents(open_one(path)) == [("k2", 2, "e"), ("k1", 1, "b"), ("k0", 0, "c")]


@pytest.mark.parametrize("size", [[{"height": 8, "width": 12}], {"height": "8", "width": "12"}, "8 12"])
def test_boxes_and_sizes(tmp_path, size):
    write_rows(tmp_path / "hw.tsv", [(f"k{row}", size) for row in range(4)])
    labels = [[], [BOX, {"class": "indoor"}], {"objects": [BOX | {"class": "ant"}]}, [BOX] * 300]
    dataset = open_one(write_dataset(tmp_path, labels, hw="hw.tsv"))
    assert (dataset.labels, dataset.classes, dataset.annotation(0).size) == (None, ["ant", "cat"], (8, 12))
    assert [sample.boxes.shape for sample in dataset] == [(0, 4), (1, 4), (1, 4), (300, 4)]
    assert (dataset[1].boxes.tolist(), dataset[1].box_labels.tolist()) == ([[1, 2, 5, 6]], [1])
    assert '1 of the labels have no "rect"' in dataset.notes[0]


def test_captions_and_grounding(tmp_path):
    captioned = open_one(write_dataset(tmp_path, [[], [{"caption": "a cat"}], []]))
    assert [(sample.text, sample.boxes) for sample in captioned] == [(None, None), ("a cat", None), (None, None)]
    glip = {"caption": "a cat", "bboxes": [[1, 2, 5, 6]], "tokens_positive": [[[2, 5]]], "img_w": 12, "img_h": 8}
    sample = open_one(write_dataset(tmp_path, [glip]))[0]
    assert (sample.text, sample.spans, sample.boxes.tolist()) == ("a cat", [[(2, 5)]], [[1, 2, 5, 6]])


def test_splits_share_one_class_list(tmp_path):
    write_dataset(tmp_path, ["b", "a", "c"], "my_train")
    write_dataset(tmp_path, ["c"], "Validation")
    (tmp_path / "settings.yaml").write_text("img: 640\n")
    splits = open_tsv_splits(tmp_path)
    assert {name: (part.classes, part.labels.tolist()) for name, part in splits.items()} == {
        "train": (["a", "b", "c"], [1, 0, 2]),
        "val": (["a", "b", "c"], [2]),
    }
    write_dataset(tmp_path, ["a"], "other_train")
    with pytest.raises(DataError, match=r"several files for the train split: my_train\.yaml, other_train\.yaml"):
        open_tsv_splits(tmp_path)


def test_a_table_of_paths_is_not_a_tsv_dataset(tmp_path):
    table = write_rows(tmp_path / "labels.tsv", [("path", "label", "sha256"), ("a/1.jpg", "cat", "ab" * 32)])
    assert not is_tsv_dataset(table) and not is_tsv_dataset(tmp_path)
    assert is_tsv_dataset(write_rows(tmp_path / "a.tsv", [("k", image_cell(0))])) and is_tsv_dataset(tmp_path)


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ('[{"class": "cat"', "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("caat", "'caat' is not in .*map.txt. Did you mean cat"),
        (7, "'7' is not in"),
        ([], "no class"),
        ([{"label": "cat"}], 'no "class"'),
        ([{"class": None}], "must be a name"),
        (["cat", "dog"], "2 classes"),
        ({"objects": 3}, "must be a list"),
        ([{"class": "cat", "rect": [1, 2, 3]}], "four numbers"),
        ([{"class": "cat", "rect": [1, 2, 3, float("nan")]}], "nan"),
        ([{"rect": [1, 2, 3, 4]}], "must be a name"),
        ({"caption": "a", "bboxes": [[1, 2, 3, 4]], "tokens_positive": []}, "one entry a box"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_label_is_named(tmp_path, label, cause):
    (tmp_path / "map.txt").write_text("cat\ndog\n")
    with pytest.raises(DataError, match=rf"train\.label\.tsv, row 2.*{cause}"):
        open_one(write_dataset(tmp_path, ["cat", label], labelmap="map.txt"))


def test_a_short_row_is_named(tmp_path):
    path = write_dataset(tmp_path, ["a", "b"])
    write_rows(tmp_path / "train.label.tsv", [("k0", "a"), ("k1",)])
    with pytest.raises(DataError, match=r"train\.label\.tsv, row 2 is short"):
        open_one(path)
    for text, cause in (("k0,a\nk1,b\n", "row 1 is short: it has no tab"), ("k0\ta\n\nk1\tb\n", "row 2 is blank")):
        (tmp_path / "train.label.tsv").write_text(text)
        with pytest.raises(DataError, match=cause):
            open_one(path)
    with pytest.raises(DataError, match="row 2 is short: its label is empty"):
        open_one(write_dataset(tmp_path, [[BOX], ""]))
    with pytest.raises(DataError, match=r"a\.tsv, row 1 is short"):
        open_one(write_rows(tmp_path / "a.tsv", [("y", image_cell(4)), ("x", "dog", image_cell(3))]))
    with pytest.raises(DataError, match=r"a\.tsv, row 2 is short"):
        open_one(write_rows(tmp_path / "a.tsv", [("x", "dog", image_cell(3)), ("y", image_cell(4))]))


@pytest.mark.parametrize("compared_early", [2, 2000])
def test_keys_out_of_step_are_both_named(tmp_path, monkeypatch, compared_early):
    monkeypatch.setattr(tsv_rows, "_KEYS_COMPARED_EARLY", compared_early)
    path = write_dataset(tmp_path, list("abcd"))
    for order in ([0, 2, 1, 3], [0, 2, 3]):
        write_rows(tmp_path / "train.label.tsv", [(f"k{row}", "a") for row in order])
        with pytest.raises(DataError, match=r"train\.tsv, row 2 has 'k1', but .*train\.label\.tsv, row 2 has 'k2'"):
            list(open_one(path))
    write_rows(tmp_path / "train.label.tsv", [(f"k{row}", "a") for row in range(3)])
    with pytest.raises(DataError, match=r"4 rows, but .* has 3: .*row 4, with the key 'k3'"):
        open_one(path)


def test_a_damaged_image_fails_alone(tmp_path):
    rows = [("a", "!!!!"), ("b", "QUJD"), ("c", image_cell(9))]
    dataset = open_one(write_rows(tmp_path / "a.tsv", rows))
    for index, cause in enumerate(["row 1.*base64", "cannot decode .*row 2"]):
        with pytest.raises(DataError, match=cause):
            dataset[index]
    assert dataset[2].image[0, 0, 0] == 9


def test_features_are_not_taken_for_images(tmp_path):
    features = base64.b64encode(np.random.default_rng(0).random(2054, np.float32).tobytes()).decode()
    with pytest.raises(DataError, match="float32 features"):
        open_one(write_rows(tmp_path / "a.tsv", [("k", "1", features)]))


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BOMB + "img: *a29", r"bad\.yaml, line \d+.*aliases expand"),
        ("", "no `img`"),
        ("img: gone.tsv", r"bad\.yaml, img: there is no file .*gone\.tsv"),
        ("img: [train.tsv]", "not a path"),
        ("img: train.tsv\nlabels: train.label.tsv", "Did you mean label"),
        ("img: train.tsv\nvisgraft_format: 3", "newer format"),
        ("img: train.tsv\nlinelist: list.txt", r"list\.txt, line 2: there is no row 2 among 2"),
        ("img: train.tsv\nlinelist: train.label.tsv", "line 1.*not a row number"),
        ("img: train.tsv\nlabelmap: list.txt", "'2' twice"),
        ("img: empty.tsv", "no rows"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_yaml_is_named(tmp_path, text, cause):
    write_dataset(tmp_path, ["a", "b"])
    (tmp_path / "list.txt").write_text("0\n2\n2\n")
    (tmp_path / "empty.tsv").touch()
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(DataError, match=cause):
        open_one(tmp_path / "bad.yaml")
