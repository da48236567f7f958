import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from box_support import IMAGE, coco, write_files
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import visgraft
from visgraft.core import console
from visgraft.data.targets.annotation import Annotation
from visgraft.tasks.detect.metrics import average_precision

A, B = [10, 10, 30, 30], [50, 50, 90, 80]


def truth(*boxes, crowd=(), difficult=()):
    count = len(boxes)
    flags = [np.isin(np.arange(count), chosen) for chosen in (crowd, difficult)]
    corners = np.array(boxes, np.float32).reshape(-1, 4)
    return Annotation(corners, np.zeros(count, np.int64), *flags, np.ones(count), (100, 100), None, None)


def found(*rows):
    """Each row is (image, label, confidence, box)."""
    names = ("image_indices", "box_labels", "confidences", "boxes")
    return {name: np.array([row[column] for row in rows]) for column, name in enumerate(names)}


def test_the_first_box_counts_and_absent_classes_do_not():
    metrics = average_precision([truth(A), truth()], found((0, 0, 0.9, A), (1, 1, 0.9, A)), ["a", "b"])
    assert metrics["ap"] == pytest.approx(1) and metrics["count"] == 2
    assert list(metrics["per_class"]) == ["a"] and metrics["per_class"]["a"]["boxes"] == 1


@pytest.mark.parametrize("truths", [[truth(A)], [truth()]])
def test_no_detections_score_zero(truths):
    metrics = average_precision(truths, found(), ["a"])
    assert (metrics["ap"], metrics["ap50"], metrics["ap75"]) == (0, 0, 0)


@pytest.mark.parametrize("flag", ["crowd", "difficult"])
@pytest.mark.parametrize("more", [[], [(0, 0, 0.9, B)]])
def test_crowds_and_difficult_objects_are_neither_hits_nor_misses(flag, more):
    metrics = average_precision([truth(A, B, **{flag: [1]})], found((0, 0, 0.5, A), *more), ["a"])
    assert metrics["ap"] == pytest.approx(1) and metrics["per_class"]["a"]["boxes"] == 1


def pycocotools_figures(path, guesses):
    reference = COCO(path)
    reference.dataset.setdefault("info", {})
    scorer = COCOeval(reference, reference.loadRes(guesses), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return pytest.approx(scorer.stats[:3], abs=1e-6)


@pytest.mark.parametrize("odd", [[60, 10, 40, 20], [-15, -5, 30, 20], [90, 5, 10, 10], [5, 5, 0, 4]])
def test_boxes_past_the_image_or_without_area_score_as_in_pycocotools(tmp_path, odd):
    boxes = np.array([[8, 4, 32, 16], odd], float)
    rows = [{"id": n, "image_id": 1, "category_id": 1, "bbox": box} for n, box in enumerate(boxes.tolist(), 1)]
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": 80, "height": 40}],
        "annotations": [row | {"area": row["bbox"][2] * row["bbox"][3], "iscrowd": 0} for row in rows],
        "categories": [{"id": 1, "name": "a"}],
    }
    path = write_files(tmp_path, {"a.json": content}) / "a.json"
    seen = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]).clip(0, [80, 40, 80, 40])
    guesses = [rows[0] | {"bbox": [*box[:2], *box[2:] - box[:2]], "score": 0.5} for box in seen]
    ours = average_precision([visgraft.open_dataset(path).annotation(0)], found(*((0, 0, 0.5, b) for b in seen)), ["a"])
    assert [ours["ap"], ours["ap50"], ours["ap75"]] == pycocotools_figures(path, guesses) and ours["ap"] < 0.6


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("absent", "incomplete", "has_box", "ap"),
    [([], [], False, 1), ([0], [], False, 0.5), ([], [], True, 2 / 3), ([], [0], True, 1)],
    ids=["not searched", "absent", "present", "incomplete"],
)
def test_lvis_counts_a_false_box_only_where_its_class_was_verified(tmp_path, packed, absent, incomplete, has_box, ap):
    boxes = [(image, 0, [10, 10, 20, 20], {}) for image in range(1 + has_box)]
    content = coco(["a.png", "b.png"], boxes, neg_category_ids=[])
    content["images"][1] |= {"neg_category_ids": absent, "not_exhaustive_category_ids": incomplete}
    path = write_files(tmp_path / "set", {"a.json": content, "a.png": IMAGE, "b.png": IMAGE})
    if packed:
        visgraft.data.pack_dataset(path, path := tmp_path / "pack")
    dataset = visgraft.open_dataset(path)
    guesses = found((1, 0, 0.9, [40, 5, 70, 35]), *((image, 0, 0.5, A) for image in range(1 + has_box)))
    assert average_precision([dataset.annotation(0), dataset.annotation(1)], guesses, ["disc"])["ap"] == pytest.approx(
        ap
    )


def test_it_agrees_with_pycocotools_on_the_file_itself(shared_data):
    path = shared_data / "coco/annotations/instances_val2017.json"
    dataset, content, rng = visgraft.open_dataset(path), json.loads(path.read_text()), np.random.default_rng(0)
    position = {dataset.key(index).rpartition("/")[2]: index for index in range(len(dataset))}
    images = {image["id"]: position[image["file_name"]] for image in content["images"]}
    labels = {category["id"]: dataset.classes.index(category["name"]) for category in content["categories"]}
    guesses, rows = [], []
    for box in content["annotations"] * 2:
        x, y, width, height = (np.array(box["bbox"]) * rng.uniform(0.95, 1.05, 4)).tolist()
        image, category, score = box["image_id"], box["category_id"], rng.random()
        guesses.append({"image_id": image, "category_id": category, "bbox": [x, y, width, height], "score": score})
        rows.append((images[image], labels[category], score, [x, y, x + width, y + height]))
    ours = average_precision([dataset.annotation(n) for n in range(len(dataset))], found(*rows), dataset.classes)
    assert [ours["ap"], ours["ap50"], ours["ap75"]] == pycocotools_figures(path, guesses)
    assert 0.2 < ours["ap"] < 0.9


@pytest.mark.parametrize("seed", range(25))
def test_random_scenes_score_as_in_pycocotools_class_by_class(tmp_path, seed):
    """Coarse boxes and confidences tie often. One image has more detections of a class than are scored."""
    rng, names = np.random.default_rng(seed), list("abcde")

    def rows(count):
        boxes = np.hstack([rng.integers(0, 3, (count, 2)), rng.integers(4, 8, (count, 2))]).tolist()
        places = zip(rng.integers(0, 8, count).tolist(), rng.integers(0, 5, count).tolist(), boxes, strict=True)
        return [{"image_id": image, "category_id": label, "bbox": box} for image, label, box in places]

    wanted = [row | {"id": n, "area": 1, "iscrowd": int(rng.random() < 0.2)} for n, row in enumerate(rows(20), 1)]
    flood = [row | {"image_id": seed % 8, "category_id": wanted[0]["category_id"]} for row in rows(110)]
    guesses = [row | {"score": int(rng.integers(6)) / 5} for row in rows(80) + flood]
    content = {
        "images": [{"id": n, "file_name": f"{n}.png", "width": 10, "height": 10} for n in range(8)],
        "annotations": wanted, "categories": [{"id": n, "name": name} for n, name in enumerate(names)], "info": {},
    }  # fmt: skip
    path = write_files(tmp_path, {"a.json": content}) / "a.json"
    dataset = visgraft.open_dataset(path)
    corners = [[*row["bbox"][:2], *np.add(row["bbox"][:2], row["bbox"][2:])] for row in guesses]
    offered = [(row["image_id"], row["category_id"], row["score"], corners[n]) for n, row in enumerate(guesses)]
    ours = average_precision([dataset.annotation(n) for n in range(8)], found(*offered), names)
    reference = COCO(path)
    scorer = COCOeval(reference, reference.loadRes(guesses), "bbox")
    scorer.params.areaRng, scorer.params.maxDets = scorer.params.areaRng[:1], [100]
    scorer.evaluate()
    scorer.accumulate()
    theirs = dict(zip(names, scorer.eval["precision"].mean(axis=(0, 1)).ravel(), strict=True))
    theirs = {name: ap for name, ap in theirs.items() if ap >= 0}
    assert {name: each["ap"] for name, each in ours["per_class"].items()} == pytest.approx(theirs, abs=1e-12)
    assert 0 < ours["ap"] == pytest.approx(np.mean(list(theirs.values())), abs=1e-12)


def test_scoring_shows_progress_and_spends_nothing_on_pairs_of_image_and_class_without_a_box(monkeypatch, caplog):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0)
    truths = [replace(truth(A), box_labels=np.array([n])) for n in range(10)] + [truth()] * 3000
    guesses = found(*((n, n, 0.9, A) for n in range(10)))
    tracemalloc.start()
    try:
        metrics = average_precision(truths, guesses, [str(n) for n in range(200)])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert metrics["ap"] == pytest.approx(1) and peak < 8 * 3000 * 200
    assert "Scoring boxes: 20/20" in caplog.text
