import json

import numpy as np
import pytest
import torch
from detection_support import COLOURS, draw_scenes, publish, rewrite_boxes, settings, train
from PIL import Image
from training_support import command, lines_of, run, weights_of

import visgraft
from visgraft import VisgraftError
from visgraft.models import read_model
from visgraft.training.stepper import Stepper

EVERYTHING = [
    "checkpoint.every_steps=1",
    "optim.accumulate=2",
    "model.options.dropout=0.1",
    "model.unfreeze=[{epoch: 1}]",
    "augment=[{name: RandomSizeCrop, min_size: 30, max_size: 60}, {name: RandomResize, sizes: [48, 64]}]",
]


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detr")
    publish(folder)
    return folder


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return draw_scenes(tmp_path_factory.mktemp("scenes") / "data", 7)


@pytest.fixture(scope="module")
def unbroken(scenes, detr, tmp_path_factory):
    return train(scenes, detr, tmp_path_factory.mktemp("unbroken"), *EVERYTHING)


def finds_red(images, padding_mask=None, targets=None):
    """Stands in for a perfect detector: it puts one box around the red pixels."""
    red = images[0, 0] - images[0, 1] > 1.5
    (rows,), (columns,) = red.any(dim=1).nonzero(as_tuple=True), red.any(dim=0).nonzero(as_tuple=True)
    box = torch.stack([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]) / torch.tensor(red.shape[::-1] * 2)
    found = torch.tensor([[[0.0, 0.0, 0.9, 0.0]]]), box[None, None]
    return found if targets is None else (*found, torch.zeros(2))


def test_a_run_is_scored_as_its_model_file_is(scenes, unbroken):
    assert unbroken.metrics["count"] == 7 and list(unbroken.metrics["per_class"]) == list(COLOURS)
    assert json.loads((unbroken.folder / "summary.json").read_text())["metrics"] == unbroken.metrics
    assert {"val_ap", "val_ap50", "val_loss"} <= lines_of(unbroken.folder)[-1].keys()
    predictor = visgraft.load(unbroken.folder)
    assert predictor.spec.preprocessing.size == (64, 106)
    assert predictor.evaluate(scenes, workers=0) == predictor.evaluate(scenes, workers=3) == unbroken.metrics


def test_it_learns_to_find_boxes(detr, tmp_path):
    scenes = draw_scenes(tmp_path / "data", 3)
    overrides = ["epochs=80", "validate_every=80", "optim.lr=3e-3", "augment=[]"]
    assert train(scenes, detr, tmp_path / "run", *overrides).metrics["ap50"] > 0.7


def test_the_backbone_is_frozen_unless_the_user_says_otherwise(scenes, detr, tmp_path):
    before = read_model(detr)[0].state_dict()
    for folder, overrides in (("frozen", []), ("free", ["model.freeze=[]"])):
        after = weights_of(train(scenes, detr, tmp_path / folder, "epochs=1", *overrides).folder)
        moved = {name: (after[name] - value).abs().max() for name, value in before.items() if "class_l" not in name}
        backbone = max(change for name, change in moved.items() if "backbone" in name)
        assert backbone / max(moved.values()) == pytest.approx(0.1 if overrides else 0, rel=0.1)


@pytest.mark.parametrize("step", [2, 3, 5])
def test_resuming_is_exact(scenes, detr, tmp_path, unbroken, step):
    take_step = Stepper.step

    def crash(self, current, *rest):
        if current == step:
            raise KeyboardInterrupt
        return take_step(self, current, *rest)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stepper, "step", crash)
        train(scenes, detr, tmp_path, *EVERYTHING, "workers=0")
    train(scenes, detr, tmp_path, *EVERYTHING, "workers=3")
    for name in ("model.safetensors", "metrics.jsonl", "summary.json"):
        assert (tmp_path / name).read_bytes() == (unbroken.folder / name).read_bytes(), name


def test_two_processes_train_as_one_does(detr, tmp_path):
    # The ranks get unequal box counts, and the last step leaves one without an image. One size means no padding.
    scenes = draw_scenes(tmp_path / "data", 7, sizes=[(80, 120)])
    overrides = ["optim.name=sgd", "optim.lr=1e-3", "optim.lr_scales={}", "final_model=last"]
    one = train(scenes, detr, tmp_path / "one", *overrides).folder
    sets = [word for override in settings(detr, *overrides) for word in ("--set", override)]
    job = run(command("train", scenes, "--val", scenes, "--out", tmp_path / "two", *sets, processes=2))
    assert job.returncode == 0, job.stderr
    torch.testing.assert_close(weights_of(one), weights_of(tmp_path / "two"), atol=1e-5, rtol=0)
    torch.testing.assert_close(lines_of(one), lines_of(tmp_path / "two"), atol=1e-4, rtol=0)


def test_evaluation_does_not_depend_on_the_process_count(detr, tmp_path):
    # The truth is the model's own answer, moved a little, so that any change in its boxes shows in the AP.
    scenes = draw_scenes(tmp_path / "data", 7)
    predictor, content = visgraft.load(detr), json.loads(scenes.read_text())
    content["categories"] = [{"id": label, "name": name} for label, name in enumerate(predictor.spec.classes)]
    content["annotations"] = []
    for number in range(7):
        best = predictor.predict(scenes.parent / f"{number}.png", threshold=0)[0].boxes[0]
        (left, top, right, bottom), label = best.box, predictor.spec.classes.index(best.label)
        box = [left, top, (right - left) * (1 - number / 15), bottom - top]
        content["annotations"].append({"id": number, "image_id": number, "category_id": label, "bbox": box})
    scenes.write_text(json.dumps(content))
    job = run(command("evaluate", detr, scenes, "--json", processes=2))
    assert job.returncode == 0, job.stderr
    assert json.loads(job.stdout) == predictor.evaluate(scenes)
    assert 0.1 < json.loads(job.stdout)["ap"] < 1


@pytest.mark.parametrize("drawn_upright", [True, False])
def test_boxes_are_in_the_upright_photos_pixels_in_every_orientation(detr, tmp_path, monkeypatch, drawn_upright):
    upright = np.full((900, 1500, 3), 120, np.uint8)
    upright[100:500, 800:1400] = COLOURS["red"]
    turns = [
        None,
        "FLIP_LEFT_RIGHT",
        "ROTATE_180",
        "FLIP_TOP_BOTTOM",
        "TRANSPOSE",
        "ROTATE_90",
        "TRANSVERSE",
        "ROTATE_270",
    ]
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "Red"}]}
    for orientation, turn in enumerate(turns, 1):
        stored, exif = Image.fromarray(upright), Image.Exif()
        stored = stored.transpose(Image.Transpose[turn]) if turn else stored
        exif[0x0112] = orientation
        stored.save(tmp_path / f"{orientation}.jpg", exif=exif)
        # Only a changed size can tell that the boxes were drawn on the pixels as stored.
        seen = upright if drawn_upright or orientation < 5 else np.asarray(stored)
        left, top, right, bottom = Image.fromarray(seen[..., 0] > 200).getbbox()
        size = {"height": seen.shape[0], "width": seen.shape[1]}
        content["images"].append({"id": orientation, "file_name": f"{orientation}.jpg", **size})
        box = [left, top, right - left, bottom - top]
        content["annotations"].append({"id": orientation, "image_id": orientation, "category_id": 1, "bbox": box})
    (tmp_path / "boxes.json").write_text(json.dumps(content))

    predictor = visgraft.load(detr, image_size=180)
    monkeypatch.setattr(predictor.module, "forward", finds_red)
    assert predictor.evaluate(tmp_path / "boxes.json")["ap"] == pytest.approx(1)
    results = predictor.predict(tmp_path)
    assert [(each.width, each.height, len(each.boxes)) for each in results] == [(1500, 900, 1)] * 8
    assert all(each.boxes[0].box == pytest.approx((800, 100, 1400, 500), abs=5) for each in results)


def test_empty_images_flat_boxes_and_more_boxes_than_queries_train(detr, tmp_path, caplog):
    scenes = draw_scenes(tmp_path / "data", 4)
    content = json.loads(scenes.read_text())
    more = [[number % 50, number // 50, 10, 10 * (number < 300)] for number in range(302)]
    content["annotations"] += [
        {"id": 9 + n, "image_id": 1, "category_id": 0, "bbox": box} for n, box in enumerate(more)
    ]
    scenes.write_text(json.dumps(content))
    result = train(scenes, detr, tmp_path / "run", "epochs=1", "batch_size=1")
    assert "2 zero-area boxes" in caplog.text
    assert result.metrics["per_class"]["blue"]["boxes"] == 304  # The flat ones count, as in pycocotools.
    assert [0 < line["loss"] < 100 for line in lines_of(result.folder)] == [True] * 4


def test_mistakes_are_named_before_anything_is_written(scenes, photos, detr, tmp_path):
    normalised = draw_scenes(tmp_path / "data", 4)
    rewrite_boxes(normalised, lambda *box: [value / 130 for value in box])
    for data, overrides, message in (
        (normalised, [], "look normalised"),
        (photos, [], "is a detector"),
        (scenes, ["optim.label_smoothing=0.1"], "does not apply to the task detect"),
        (scenes, ["preset=probe"], "preset does not apply"),
        (scenes, ["augment=[MixUp]"], "not a padded batch"),
    ):
        with pytest.raises(VisgraftError, match=message):
            train(data, detr, tmp_path / "run", *overrides)
    assert not (tmp_path / "run").exists()


def test_predict_writes_boxes_and_pictures(scenes, unbroken, tmp_path):
    from typer.testing import CliRunner

    from visgraft.cli.app import app

    photos = [scenes.parent / "1.png", scenes.parent / "4.png", scenes.parent / "1.png"]
    words = ["predict", unbroken.folder, *photos, "--threshold", 0.1]
    for more in (["--out", tmp_path / "boxes.json", "--draw", tmp_path / "pictures"], []):
        result = CliRunner().invoke(app, [str(word) for word in (*words, *more)], catch_exceptions=False)
    entries = json.loads((tmp_path / "boxes.json").read_text())
    assert [(entry["width"], entry["height"]) for entry in entries] == [(120, 80), (70, 130), (120, 80)]
    rows = [
        ",".join(map(str, [entry["path"], box["label"], box["confidence"], *box["box"]]))
        for entry in entries
        for box in entry["boxes"]
    ]
    assert rows and result.stdout.splitlines() == ["path,label,confidence,x1,y1,x2,y2", *rows]
    sizes = {path.name: Image.open(path).size for path in (tmp_path / "pictures").iterdir()}
    assert sizes == {"1.boxes.jpg": (120, 80), "4.boxes.jpg": (70, 130), "1.boxes-2.jpg": (120, 80)}


@pytest.mark.parametrize(
    ("options", "message"), [({"threshold": 50}, "from 0 to 1"), ({"top_k": 2}, "top_k does not apply")]
)
def test_options_that_cannot_work_are_refused(scenes, detr, options, message):
    with pytest.raises(VisgraftError, match=message):
        visgraft.load(detr).predict(scenes.parent, **options)


@pytest.mark.hub
def test_the_real_detr_finds_what_transformers_finds(shared_data):
    import transformers

    name, path = "facebook/detr-resnet-50", min((shared_data / "coco").rglob("*.jpg"))
    size = {"shortest_edge": 256, "longest_edge": 426}
    processor, photo = transformers.AutoImageProcessor.from_pretrained(name, size=size), Image.open(path).convert("RGB")
    model = transformers.AutoModelForObjectDetection.from_pretrained(name)
    with torch.no_grad():
        output = model(**processor(photo, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(output, 0.5, [photo.size[::-1]])
    best = expected["scores"].argmax()
    found = visgraft.load(f"hf:{name}", image_size=256).predict(path)[0].boxes[0]
    assert found.label == model.config.id2label[int(expected["labels"][best])]
    assert found.box == pytest.approx(expected["boxes"][best].tolist(), abs=3)


def test_predict_gives_more_boxes_than_the_metric_counts(scenes, detr, tmp_path):
    train(scenes, detr, tmp_path, "epochs=1", "model.pretrained=false", "model.options.num_queries=130")
    (found,) = visgraft.load(tmp_path).predict(scenes.parent / "0.png", threshold=0)
    assert len(found.boxes) == 130
