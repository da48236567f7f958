from types import SimpleNamespace

import numpy as np
import pytest
from report_support import Page

from visgraft.report.data_check import DataCheck, Split
from visgraft.report.page import Report, write_report
from visgraft.report.pictures import Picture, draw_gallery
from visgraft.tasks.classify.metrics import class_metrics
from visgraft.tasks.classify.report import classifier_sections

MARKUP = "</style></title>\"'><i onclick=x>&amp; 猫"


def written(path, classes, results, text="plain", skipped=1):
    report = Report(
        title=text, subtitle=text, classes=classes, metrics={"accuracy": 0.5, text: 1}, steps=2, model_step=2,
        curves={text: ([1, 2], [0.5, 0.25])}, results=results, weight_plan=text, settings=[(text, text)],
        data=DataCheck([Split("train", text, 9, {classes[0]: 9})], "images", [text], [text] * skipped),
        provenance=[(text, text)],
    )  # fmt: skip
    write_report(report, path)
    return Page(path)


def classified(classes, labels, predicted):
    val = SimpleNamespace(classes=classes, truth=SimpleNamespace(rows=lambda: labels))
    found = {"predicted": predicted, "confidences": np.ones(len(labels))}
    metrics = class_metrics(labels, *found.values(), classes)

    def show(chosen):
        return draw_gallery([Picture(np.zeros((4, 4, 3), np.uint8), str(index), facts) for index, facts in chosen])

    return classifier_sections(metrics, found, val, len(classes), show)


def test_figures_are_those_worked_out_by_hand(tmp_path):
    classes = ["a", "b", "c", "unseen"]
    results = classified(classes, np.array([0, 0, 0, 0, 1, 1, 2]), np.array([0, 0, 0, 1, 1, 0, 0]))
    page = written(tmp_path / "report.html", classes, results)
    assert page.rows["confusion"][1:4] == [["a", "3", "1", "", ""], ["b", "1", "1", "", ""], ["c", "1", "", "", ""]]
    assert page.rows["classes"][1:] == [
        ["c", "1", "0.000", "0.000", "0.000"],
        ["b", "2", "0.500", "0.500", "0.500"],
        ["a", "4", "0.600", "0.750", "0.667"],
    ]
    assert "No validation image has unseen" in page.text["classes"]
    assert "The train split has no images of b, c, unseen." in page.text["data"]


@pytest.mark.parametrize("count", [2, 30])
def test_users_text_stays_text_and_nothing_is_fetched(tmp_path, count):
    classes = [f"{MARKUP}{number}" for number in range(count)]
    pictures = [Picture(np.zeros((4, 4, 3), np.uint8), MARKUP + "\udcff", [("labelled", MARKUP)])]
    results = classified(classes, np.array([0, 1]), np.array([1, 1])) | {"Pictures": draw_gallery(pictures)}
    page = written(tmp_path / "report.html", classes, results, MARKUP)
    assert not page.all("i") and not page.all("script") and not page.all("link")
    assert all(MARKUP.lower() in text.lower() for text in page.text.values())
    for _, attributes in page.elements:
        assert "onclick" not in attributes
        assert attributes.get("src", "data:").startswith("data:") and attributes.get("href", "#").startswith("#")
    assert "url(" not in page.text[""] and "@import" not in page.text[""]


def test_a_thousand_classes_stay_small_and_none_is_lost(tmp_path):
    rng = np.random.default_rng(0)
    classes, labels = [f"class number {number}" for number in range(1000)], np.repeat(np.arange(1000), 50)
    predicted = np.where(rng.random(len(labels)) < 0.5, labels, rng.integers(0, 1000, len(labels)))
    predicted[labels == 7] = 900
    page = written(tmp_path / "report.html", classes, classified(classes, labels, predicted), skipped=50_000)
    assert (tmp_path / "report.html").stat().st_size < 400_000
    assert page.rows["confusion"][1] == [classes[7], classes[900], "50 of 50"]
    assert all(sum(int(cell or 0) for cell in row[1:]) == 50 for row in page.rows["confusion"][-20:])
    assert {row[0] for row in page.rows["classes"]} == {"Class", *classes}
    assert "49,800 more" in page.text["data"]
    overview = np.asarray(page.pictures()["The whole confusion matrix"])
    assert overview[7 // 5, 900 // 5, 3] > overview[900 // 5, 7 // 5, 3] + 50


def test_many_classes_without_a_mistake(tmp_path):
    labels = np.arange(40)
    classes = list(map(str, labels))
    page = written(tmp_path / "report.html", classes, classified(classes, labels, labels))
    assert np.array_equal(np.asarray(page.pictures()["The whole confusion matrix"])[..., 3], np.eye(40) * 255)
    assert "Every validation image" in page.text["mistakes"]
