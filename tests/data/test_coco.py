import json
import shutil

import numpy as np
import pytest
from pin_support import FIXTURES
from tsv_samples import image_bytes

from visgraft.core.errors import DataError
from visgraft.data.formats.coco import dataset as coco_format
from visgraft.data.formats.coco.dataset import is_coco, open_coco_splits
from visgraft.data.open import open_dataset


def document():
    return {
        "images": [{"id": n, "file_name": f"{n}.png", "height": 8, "width": 12} for n in (7, 3)],
        "annotations": [
            {"id": 0, "image_id": "3", "category_id": 90, "bbox": [1, 2, 3, 4], "area": 5},
            {"id": 1, "image_id": 3, "category_id": "2", "bbox": [0, 0, 6, 6], "iscrowd": 1},
        ],
        "categories": [{"id": 90, "name": "ant"}, {"id": 2, "name": "bee"}],
    }


def write(root, file, images, content=None, shade=0):
    for folder in ((root / file).parent, root / images):
        folder.mkdir(parents=True, exist_ok=True)
    (root / file).write_text(json.dumps(content or document()), encoding="utf-8-sig")
    for name in ("7.png", "3.png"):
        (root / images / name).write_bytes(image_bytes(shade))
    return root / file


def test_the_public_sample_agrees_with_pycocotools(shared_data):
    truth = pytest.importorskip("pycocotools.coco").COCO(shared_data / "coco/annotations/instances_val2017.json")
    dataset = open_coco_splits(shared_data / "coco")["val"]
    assert (len(dataset), dataset.image_ids, dataset.category_ids) == (79, truth.getImgIds(), truth.getCatIds())
    for index, image_id in enumerate(dataset.image_ids):
        expected, found, sample = truth.imgToAnns[image_id], dataset.annotation(index), dataset[index]
        boxes = np.array([entry["bbox"] for entry in expected]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        np.testing.assert_allclose(found.boxes, boxes, atol=1e-3)
        np.testing.assert_allclose(sample.boxes, boxes[~found.crowd], atol=0.02)
        assert [dataset.classes[n] for n in found.box_labels] == [
            truth.cats[e["category_id"]]["name"] for e in expected
        ]
        assert list(zip(found.crowd, found.areas, strict=True)) == [(e["iscrowd"], e["area"]) for e in expected]
    assert "5 crowd boxes" in dataset.notes[-2]


def test_the_public_grounding_sample_opens_without_images(shared_data):
    truth = json.loads((shared_data / "grounding/RefDrone_test_mdetr.json").read_text())
    (dataset,) = open_coco_splits(shared_data / "grounding").values()
    found = [dataset.annotation(index) for index in range(len(dataset))]
    assert len({dataset.key(index) for index in range(len(dataset))}) == 3432
    assert [each.text for each in found] == [image["caption"] for image in truth["images"]]
    real = sorted((entry for entry in truth["annotations"] if not entry["empty"]), key=lambda entry: entry["image_id"])
    assert [spans for each in found for spans in each.spans] == [list(map(tuple, e["tokens_positive"])) for e in real]
    with pytest.raises(DataError, match=r"cannot read .*0000198\.jpg \(image 1 of .*mdetr\.json"):
        dataset[0]


@pytest.mark.parametrize(
    ("file", "images", "split"),
    [
        ("annotations/instances_val2017.json", "val2017", "val"),
        ("annotations/instances_train2017.json", "images/train2017", "train"),
        ("Annotations/instances_default.json", "images", None),
        ("result.json", ".", None),
        ("labels.JSON", "data", None),
        ("train.json", "train", "train"),
        ("valid/_annotations.coco.json", "valid", "val"),
    ],
)
def test_layouts(tmp_path, file, images, split):
    path = write(tmp_path, file, images)
    assert is_coco(tmp_path) and is_coco(path)
    for dataset in (open_coco_splits(tmp_path)[split], open_coco_splits(path)[None]):
        assert (dataset.classes, dataset.category_ids, dataset.image_ids) == (["bee", "ant"], [2, 90], [7, 3])
        assert (dataset[0].boxes.shape, dataset[0].box_labels.shape) == ((0, 4), (0,))
        assert (dataset[1].boxes.tolist(), dataset[1].box_labels.tolist()) == ([[1, 2, 4, 6]], [1])
        assert (dataset.annotation(1).crowd.tolist(), dataset.annotation(1).areas.tolist()) == ([0, 1], [5, 36])


def test_splits_get_their_own_images_and_one_class_list(tmp_path):
    renumbered = document() | {"categories": [{"id": 2, "name": "ant"}, {"id": 90, "name": "bee"}]}
    write(tmp_path, "annotations/instances_train.json", "train", shade=1)
    write(tmp_path, "annotations/captions_train.json", ".", shade=2)
    write(tmp_path, "annotations/instances_val.json", "val", renumbered, shade=3)
    train, val = open_coco_splits(tmp_path).values()
    assert (train[1].image[0, 0, 0], val[1].image[0, 0, 0]) == (1, 3)
    assert (val.classes, val[1].box_labels.tolist(), val.category_ids) == (["bee", "ant"], [0], [90, 2])
    renumbered["categories"][0]["name"] = "ants"
    write(tmp_path, "annotations/instances_val.json", "val", renumbered)
    with pytest.raises(DataError, match=r"val\.json, annotation 2: the class 'ants'.*Did you mean ant"):
        open_coco_splits(tmp_path)


def test_other_json_does_not_make_a_folder_coco(tmp_path):
    (tmp_path / "classes.json").write_text('{"images": 40, "names": ["a"]}')
    assert not is_coco(tmp_path)
    (tmp_path / "instances_val.json").touch()
    assert is_coco(tmp_path)


@pytest.mark.parametrize("name", [None, " "])
def test_a_category_without_a_name_goes_by_its_id(tmp_path, name):
    content = document()
    content["categories"][0]["name"] = name
    assert open_coco_splits(write(tmp_path, "a.json", ".", content))[None].classes == ["bee", "90"]


@pytest.mark.parametrize(
    ("section", "change", "cause"),
    [
        ("annotations", {"image_id": 4}, "annotation 2: no image has the id 4"),
        ("annotations", {"category_id": 4}, "annotation 2: the category_id 4 is unknown"),
        ("annotations", {"category_id": [4]}, 'annotation 2 has no "category_id"'),
        ("annotations", {"bbox": []}, "annotation 2: the box is"),
        ("annotations", {"bbox": [0, 0, "wide", 1]}, "annotation 2: the box coordinate is 'wide'"),
        ("images", {"id": 7}, "image 2: image 1 has the id 7 too"),
        ("images", {"file_name": None}, 'image 2 has no "file_name"'),
        ("images", {"width": 1e99}, "image 2: the width is"),
        ("categories", {"id": 90}, "category 2: the id 90 is both"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, section, change, cause):
    content = document()
    content[section][1] |= change
    with pytest.raises(DataError, match=rf"a\.json, {cause}"):
        open_coco_splits(write(tmp_path, "a.json", ".", content))


def test_a_span_outside_the_caption_is_named(tmp_path):
    content = document()
    content["images"][1]["caption"] = "an ant"
    content["annotations"][0]["tokens_positive"] = [[7, 9]]
    with pytest.raises(DataError, match=r"annotation 1: tokens_positive.*6 characters"):
        open_coco_splits(write(tmp_path, "a.json", ".", content))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'{\n"images": [', "line 2.*not valid JSON"),
        (b"[]", "not a COCO"),
        (b"[" * 10**6, "nested"),
        (b'"\xe9"', "UTF-8"),
    ],
    ids=["cut", "list", "deep", "latin"],
)
def test_a_bad_file_is_named(tmp_path, text, cause):
    (tmp_path / "a.json").write_bytes(text)
    with pytest.raises(DataError, match=rf"a\.json.*{cause}"):
        open_coco_splits(tmp_path / "a.json")


@pytest.mark.parametrize("name", ["coco.json", "mdetr.json", "lvis.json"])
def test_a_large_file_is_parsed_once_and_again_when_it_changes(tmp_path, monkeypatch, name):
    def opened():
        data = open_dataset(path)
        fields = [repr(data.annotation(index)) for index in range(len(data))]
        return fields, data.key_list(), data.classes, data.image_ids, data.category_ids, data.notes

    path = shutil.copytree(FIXTURES / "data_v1", tmp_path / "data") / name
    document = json.loads(path.with_name(name.replace("lvis", "coco")).read_text())
    if name == "lvis.json":
        document["images"][0]["neg_category_ids"] = [document["categories"][0]["id"]]
    path.write_text(json.dumps(document))
    expected, parses, parse = opened(), [], coco_format._read_json
    monkeypatch.setenv("VISGRAFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("visgraft.data.formats.coco.parsed._KEPT_FROM_BYTES", 0)
    monkeypatch.setattr(coco_format, "_read_json", lambda *given: parses.append(given) or parse(*given))
    assert opened() == opened() == expected and len(parses) == 1
    (kept,) = (tmp_path / "cache/annotations").iterdir()
    kept.write_bytes(kept.read_bytes().replace(b".png", b".pnG"))
    assert opened() == expected and len(parses) == 2
    document["annotations"][0]["bbox"][0] += 1
    path.write_text(json.dumps(document))
    assert opened()[0] != expected[0]
