import json

import pytest
from image_sets import encode, make_classes, make_files, noise, pixels_of
from typer.testing import CliRunner

from visgraft.cli.data import app
from visgraft.core.errors import DataError
from visgraft.data.check import check_data
from visgraft.data.open import open_dataset
from visgraft.data.screening import fingerprint, screen


@pytest.fixture
def messy(tmp_path):
    make_classes(tmp_path / "train", 3), make_files(tmp_path, "val/cat/1.png")
    (tmp_path / "val/cat/leak.bmp").write_bytes(encode(pixels_of("cat/cat0.png"), "BMP"))
    (tmp_path / "train/dog/torn.png").write_bytes(encode(pixels_of("cat/cat1.png")))
    (tmp_path / "train/dog/tall.png").write_bytes(encode(noise(0, 50, 4)))
    return tmp_path


def test_the_report_has_counts_sizes_and_duplicates(messy):
    result = CliRunner().invoke(app, ["check", str(messy), "--json"])
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["damaged"] == report["errors"] == []
    assert {name: split["classes"] for name, split in report["splits"].items()} == {
        "train": {"cat": 3, "dog": 5},
        "val": {"cat": 2},
    }
    assert report["sizes"]["height"] == {"min": 12, "median": 12, "max": 50}
    assert [
        ([copy["key"] for copy in group["copies"]], group["across_splits"], group["conflicting_labels"])
        for group in report["duplicates"]
    ] == [
        (["train/cat/cat0.png", "val/cat/leak.bmp"], True, False),
        (["train/cat/cat1.png", "train/dog/torn.png"], False, True),
    ]


def test_what_would_stop_training_fails_the_command_after_the_table(messy):
    (messy / "train/cat/bad.jpg").write_bytes(b"")
    make_files(messy, "val/[red]\x1b[2J/1.png")
    result = CliRunner().invoke(app, ["check", str(messy)])
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["cat", "4", "2"] in rows and ["[red]\\x1b[2J", "0", "1"] in rows and ["(images)", "9", "3"] in rows
    assert "bad.jpg: the file is empty" in result.stdout
    assert "2 (1 across splits, 1 with conflicting labels)" in result.stdout
    assert isinstance(result.exception, DataError)
    assert "train/cat/bad.jpg" in str(result.exception) and "classes that the training data lacks" in str(
        result.exception
    )


def write_boxes(folder):
    make_files(folder, "1.png", "2.png")
    content = {
        "images": [{"id": id, "file_name": f"{id}.png", "width": 16, "height": 12} for id in (1, 2)],
        "categories": [{"id": 7, "name": "cat"}],
        "annotations": [
            {"id": id, "image_id": 1, "category_id": 7, "bbox": bbox}
            for id, bbox in enumerate([(1, 1, 4, 4), (2, 2, 0, 3), (9, 9, 50, 2)], 1)
        ],
    }
    (folder / "boxes.json").write_text(json.dumps(content))
    return folder / "boxes.json"


def test_boxes_are_counted_and_odd_ones_noted(tmp_path):
    report = check_data(write_boxes(tmp_path))
    counts = report.splits["all"]
    assert (counts.images, counts.boxes, counts.images_without_boxes, counts.classes) == (2, 3, 1, {"cat": 3})
    assert "1 zero-area box" in str(report.notes) and "1 out-of-range box" in str(report.notes)


def test_changed_annotations_are_screened_again_and_change_the_fingerprint(tmp_path):
    path = write_boxes(tmp_path)
    clean, text = fingerprint(screen(open_dataset(path))[0]), path.read_text()
    path.write_text(text.replace("[1, 1, 4, 4]", "[1, 1, 4, 5]"))
    assert fingerprint(open_dataset(path)) != clean
    path.write_text(text.replace('"width": 16', '"width": 20'))
    with pytest.raises(DataError, match=r"1\.png .* is 16 x 12"):
        screen(open_dataset(path))
