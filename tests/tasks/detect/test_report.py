import json
import re

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from report_support import Page, as_page

import visgraft
from visgraft.data.targets.annotation import Annotation
from visgraft.tasks.detect.report import detector_sections
from visgraft.tasks.detect.verdicts import judge


def pycocotools_verdict(truth, boxes, labels):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def index(corners, classes, crowds):
        coco = COCO()
        coco.dataset = {"images": [{"id": 0}], "categories": [{"id": 0}, {"id": 1}], "annotations": []}
        for number, (box, label, crowd) in enumerate(zip(corners.tolist(), classes.tolist(), crowds, strict=True), 1):
            row = {"id": number, "image_id": 0, "category_id": label, "iscrowd": int(crowd), "area": 1}
            row |= {"bbox": [*box[:2], box[2] - box[0], box[3] - box[1]], "score": 1 / number}
            coco.dataset["annotations"].append(row)
        coco.createIndex()
        return coco

    scorer = COCOeval(index(truth.boxes, truth.box_labels, truth.crowd), index(boxes, labels, labels * 0), "bbox")
    scorer.params.areaRng = [[0, np.inf]]
    scorer.evaluate()
    false, missed = [], []
    for each in filter(None, scorer.evalImgs):
        false += np.array(each["dtIds"])[each["dtMatches"][0] == 0].tolist()
        missed += np.array(each["gtIds"])[(each["gtMatches"][0] == 0) & (each["gtIgnore"] == 0)].tolist()
    return sorted(false), sorted(missed)


@given(st.integers(0, 10_000))
def test_false_and_missed_boxes_are_those_of_pycocotools(seed):
    rng = np.random.default_rng(seed)
    wanted, boxes = (rng.uniform(0, 12, (rng.integers(0, 7), 4)) + np.array([0, 0, 20, 20]) for _ in range(2))
    count, labels = len(wanted), rng.integers(0, 2, len(boxes))
    crowd, difficult = rng.random(count) < 0.2, np.zeros(count, bool)
    truth = Annotation(wanted, rng.integers(0, 2, count), crowd, difficult, np.ones(count), None, None, None)
    verdict = judge(truth, boxes, labels)
    ours = tuple((np.flatnonzero(each) + 1).tolist() for each in (verdict.false, verdict.missed))
    assert ours == pycocotools_verdict(truth, boxes, labels)


def test_the_worst_images_come_first_and_a_turned_photo_is_judged_upright(tmp_path):
    names = ["turned.jpg", "missed.jpg", "false.jpg", "lost.jpg"]
    for name in names:
        exif = Image.Exif()
        exif[0x0112] = 6 if name == "turned.jpg" else 1
        Image.new("RGB", (80, 40)).save(tmp_path / name, exif=exif)
    coco = {
        "images": [{"id": id_, "file_name": name, "width": 80, "height": 40} for id_, name in enumerate(names)],
        "annotations": [{"id": id_, "image_id": id_, "category_id": 1, "bbox": [0, 0, 30, 10]} for id_ in range(4)],
        "categories": [{"id": 1, "name": "cell"}, {"id": 2, "name": "dust"}],
    }
    (tmp_path / "val.json").write_text(json.dumps(coco))
    val = visgraft.open_dataset(tmp_path / "val.json")
    (tmp_path / "lost.jpg").unlink()
    predictions = {
        "image_indices": np.array([0, 1, 2, 2, 3]),
        "boxes": np.array([[30, 0, 40, 30], [0, 0, 30, 10], [40, 20, 70, 35], [0, 0, 30, 10], [50, 0, 60, 10]], float),
        "box_labels": np.array([0, 0, 1, 0, 0]),
        "confidences": np.array([0.99, 0.4, 0.9, 0.8, 0.6]),
    }
    page = Page(as_page(detector_sections({"per_class": {"cell": {"ap": 0.25, "boxes": 4}}}, predictions, val, 0.5)))
    assert re.findall(r"(false|lost|missed)\.jpg", page.text["mistakes"]) == ["false", "lost", "missed"]
    assert "false 1 \N{MULTIPLICATION SIGN} dustmissed nonefalse.jpgcould not be read" in page.text["mistakes"]
    # The false box's lower edge, at 6.5 times the size: on the right half only.
    worst = np.asarray(page.pictures()["false.jpg"])
    assert worst[226, 526 + 350].max() > 100 and worst[226, 350].max() < 20
    assert page.rows["classes"][1:] == [["cell", "4", "0.250"], ["dust", "0", "\N{EN DASH}"]]
