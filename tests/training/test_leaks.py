"""No figure of a run or of `evaluate` counts an image that the model has seen."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from box_support import coco
from hypothesis import given
from hypothesis import strategies as st
from leak_support import CHANGES, draw_scenes, draw_shots, part, save, scene, sides
from PIL import Image
from pin_support import DETECTOR
from table_support import write_table
from training_support import assert_same_run, tiny, train, train_until

import visgraft
from visgraft.core.errors import DataError
from visgraft.core.pixel_rules import FIRST_RULES
from visgraft.data import check_data, pack_dataset
from visgraft.data.division import divide
from visgraft.data.inventory import Inventory
from visgraft.data.leaks import known
from visgraft.data.leaks.known import KnownImages
from visgraft.data.open import with_model_classes
from visgraft.inference.held_out import evaluation_data
from visgraft.models import ModelSpec


def load(model):
    return visgraft.load(model, device="cpu", trust_code=True)


def scored(model, data, split=None, **options):
    """What the model file alone lets `evaluate` take."""
    return evaluation_data(data, load(model).spec, None, split, None, {}, **options)[0]


def summary(run):
    return json.loads((run / "summary.json").read_text())


def test_labels_that_mean_nothing_cannot_be_looked_up_from_another_shot(tmp_path):
    owners = draw_shots(tmp_path / "data", CHANGES["shifted"])
    result = train(tmp_path / "data", tmp_path / "run", "epochs=1")
    listed = Inventory.read(result.folder)
    assert not set(map(owners.get, listed.train.keys)) & set(map(owners.get, listed.val.keys))
    assert [listed.train.keys, listed.val.keys] == sides(tmp_path / "data")
    assert load(result.folder).evaluate(tmp_path / "data") == result.metrics and result.metrics["count"] == 18
    for name, key in (("trained", listed.train.keys[0]), ("held", listed.val.keys[0])):
        save(scene(owners[key]).crop((1, 1, 89, 89)), tmp_path / "data" / key[0] / f"one more of the {name}.jpg")
    assert load(result.folder).evaluate(tmp_path / "data")["count"] == 19


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A lone model file, its data, and the names that it held out."""
    home = tmp_path_factory.mktemp("leaks")
    run = train(data := draw_scenes(home / "data", range(40)), home / "run", "epochs=1").folder
    return shutil.copy(run / "model.safetensors", home / "lone.safetensors"), data, numbers(sides(data)[1])


def numbers(keys):
    return {int("".join(filter(str.isdigit, key.rpartition("/")[2]))) for key in keys}


def renamed(data):
    for path in list(data.glob("*/*")):
        path.rename(path.with_name(f"new {path.name}"))
    return data


def as_table(data):
    rows = [(path.relative_to(data), path.parent.name) for path in data.glob("*/*")]
    return write_table(data / "labels.csv", ["path", "label"], rows)


def as_pack(data):
    pack_dataset(data, data.with_name("pack"), max_side=24)
    return data.with_name("pack")


def resized(data):
    for path in list(data.glob("*/*")):
        save(Image.open(path).resize((72, 72), Image.Resampling.LANCZOS), path.with_suffix(".jpg"), 85)
        path.unlink()
    return data


@pytest.mark.parametrize("change", [lambda data: data, renamed, as_table, as_pack, resized])
def test_a_lone_model_file_knows_its_images(trained, tmp_path, change):
    model, data, held = trained
    data = change(draw_scenes(shutil.copytree(data, tmp_path / "data"), [99]))
    assert numbers(scored(model, data).key_list()) == numbers(scored(model, data, "val").key_list()) == held | {99}
    assert numbers(scored(model, data, "train").key_list()) == set(range(40)) - held
    assert load(model).evaluate(data)["count"] == 9


def test_a_model_knows_the_images_of_the_file_that_it_went_on_from(trained, tmp_path):
    model, data, held = trained
    words = draw_scenes(tmp_path / "more", range(50, 70)), tmp_path / "run", f"model.name={model}"
    train_until(1, *words, "model.pretrained=true", "checkpoint.every_steps=1", trust_code=True)
    assert numbers(scored(tmp_path / "run", data).key_list()) == held
    train(*words, "model.pretrained=true", trust_code=True)
    assert numbers(scored(tmp_path / "run", data).key_list()) == held


def test_an_image_is_known_under_other_boxes(tmp_path):
    files = [save(scene(number), tmp_path / f"data/{number}.png").name for number in range(10)]

    def with_boxes(box):
        document = coco(files, [(number, 0, box, {}) for number in range(10)])
        document["images"] = [each | {"width": 96, "height": 96} for each in document["images"]]
        (path := tmp_path / "data/boxes.json").write_text(json.dumps(document))
        return path

    config = {"model": DETECTOR | {"pretrained": False}, "image_size": 16, "epochs": 1, "device": "cpu"}
    run = visgraft.train(path := with_boxes([5, 5, 20, 20]), out=tmp_path / "run", config=config).folder
    held = sides(path)[1]
    assert scored(run, with_boxes([6, 5, 20, 21])).key_list() == held


def test_shared_images_leave_the_figures_of_the_run_and_of_evaluate(tmp_path, caplog):
    draw_scenes((data := tmp_path / "data") / "train", range(20))
    draw_scenes(data / "val", [0, *range(20, 26)])
    save(scene(1).resize((64, 64)), data / "val/b/small.jpg")
    save(scene(2).crop((2, 1, 96, 95)), data / "val/a/shifted.jpg")
    result = train(data, tmp_path / "run")
    said = "3 of the 9 validation images are training images too"
    assert said in caplog.text and said in (result.folder / "report.html").read_text()
    assert said in check_data(data).notes[0] and (summary(result.folder)["val_left_out"], result.metrics["count"]) == (
        3,
        6,
    )
    assert (
        load(result.folder).evaluate(data) == load(result.folder / "model.safetensors").evaluate(data) == result.metrics
    )
    train_until(2, data, tmp_path / "stopped", "checkpoint.every_steps=1")
    assert_same_run(train(data, tmp_path / "stopped").folder, result.folder)


def test_look_alikes_are_never_left_out(tmp_path):
    for number in range(120):
        folder = ("train", "train", "val", "new")[number // 2 % 4]
        save(part(number), tmp_path / ("data" if folder != "new" else "") / folder / "ab"[number % 2] / f"{number}.jpg")
    result = train(tmp_path / "data", tmp_path / "run", "epochs=1")
    assert result.metrics["count"] == len(scored(result.folder, tmp_path / "new")) == 30


def test_validation_on_the_training_images_goes_on_with_a_warning(tmp_path, caplog):
    data = draw_scenes(tmp_path / "data", range(8))
    result = train(data, tmp_path / "run", "epochs=1", val=data)
    assert "the validation data is the training data" in caplog.text and summary(result.folder)["val_left_out"] == 0
    assert load(result.folder).evaluate(data) == result.metrics and "may be too good" in caplog.text
    with pytest.raises(DataError, match=r"trained on all 8.*--split train"):
        scored(result.folder, data)


@pytest.mark.parametrize(
    ("shared", "setting", "left_out"),
    [(2, "null", 2), (2, "none", 0), (6, "null", 0), (6, "patient", 6), (8, "patient", 0)],
)
def test_a_group_on_both_of_the_users_sides(tmp_path, caplog, shared, setting, left_out):
    draw_scenes(tmp_path, range(20))
    rows = [
        (f"{'ab'[n % 2]}/{n}.png", "ab"[n % 2], "train" if n < 12 else "val", n - 12 if 12 <= n < 12 + shared else n)
        for n in range(20)
    ]
    data = write_table(tmp_path / "labels.csv", ["path", "label", "split", "patient"], rows)
    result = train(data, tmp_path / "run", "epochs=1", f"data.group_column={setting}")
    assert (summary(result.folder)["val_left_out"], result.metrics["count"]) == (left_out, 8 - left_out)
    assert (f"{shared} of the 8 validation images have the 'patient'" in caplog.text) == (setting != "none")
    assert load(result.folder).evaluate(data) == result.metrics


def test_a_run_goes_on_with_the_division_that_it_made(tmp_path, monkeypatch):
    draw_shots(data := tmp_path / "data", CHANGES["shifted"], 10)
    whole = train(data, tmp_path / "whole").folder
    train_until(2, data, tmp_path / "run", "checkpoint.every_steps=1")
    monkeypatch.setattr("visgraft.data.division.find_groups", lambda keys, *_: np.arange(len(keys)))
    assert_same_run(train(data, tmp_path / "run").folder, whole)


def test_a_test_split_and_other_data_are_guarded_as_validation_is(tmp_path, caplog):
    def rows(name, split, numbers, herd):
        return [[save(scene(n), tmp_path / f"{name}{n}.png").name, "ab"[n % 2], herd(n), split] for n in numbers]

    header, later = ["image", "label", "herd", "split"], rows("t", "test", range(30, 40), lambda n: n - 12)
    earlier = rows("a", "train", range(20), int) + rows("v", "val", range(20, 30), lambda n: n + 50)
    later[-1][0] = save(CHANGES["darkened"](scene(1), 1), tmp_path / "darker.png").name
    run = train(write_table(tmp_path / "all.csv", header, earlier + later), tmp_path / "run", "data.group_column=herd")
    assert load(run.folder).evaluate(tmp_path / "all.csv", split="test")["count"] == 7
    assert (
        load(run.folder).evaluate(write_table(tmp_path / "new.csv", header[:3], [r[:3] for r in later]))["count"] == 7
    )
    assert "3 of the 10 validation images" in caplog.text and "have the 'herd' of a training image" in caplog.text


def test_look_alikes_that_were_converted_are_known_by_name_and_nearness(tmp_path):
    for number in range(40):
        name = f"{'ab'[number % 2]}/{number}"
        save(Image.open(save(part(number), tmp_path / f"data/{name}.jpg")), tmp_path / f"converted/{name}.png")
        save(part(100 + number), tmp_path / f"next/{name}.png")
    predictor = load(train(tmp_path / "data", tmp_path / "run", "epochs=1").folder)
    assert [predictor.evaluate(tmp_path / name)["count"] for name in ("converted", "next")] == [8, 40]


@pytest.mark.parametrize("pattern", ["IMG_{}_jpg.rf.{:08x}.jpg", "{1}-{0}.jpg"])
def test_augmented_copies_in_the_users_validation_are_left_out_if_their_names_prove_it(tmp_path, caplog, pattern):
    draw_scenes(tmp_path / "data/val", range(50, 56))
    for number in range(20):
        for at, split in enumerate(["train", "val"][: 1 + (number < 10)]):
            image = scene(number).transpose(Image.Transpose.FLIP_LEFT_RIGHT) if at else scene(number)
            save(image, tmp_path / "data" / split / "ab"[number % 2] / pattern.format(number, 100 * at + number))
    count = train(tmp_path / "data", tmp_path / "run", "epochs=1").metrics["count"]
    assert (count, "look like mirrored" in caplog.text) == ((6, False) if ".rf." in pattern else (16, True))


def test_going_on_from_the_first_release_validates_on_nothing_that_its_split_trained_on(tmp_path, caplog):
    draw_shots(data := tmp_path / "data", CHANGES["shifted"])
    spec = ModelSpec(
        model="training_support:tiny", options={"num_classes": 2}, classes=["a", "b"], pixel_rules=FIRST_RULES
    )
    visgraft.models.save_model(tiny(2), spec, tmp_path / "old.safetensors")
    result = visgraft.train(data, tmp_path / "old.safetensors", epochs=0, out=tmp_path / "run", trust_code=True)
    unseen = set(divide(visgraft.open_dataset(data), 0.2, version=1)[1].key_list()) & set(sides(data)[1])
    assert result.metrics["count"] == len(unseen) < 18 and "give --val new images" in caplog.text


def test_classes_that_the_model_lacks_follow_its_own(trained, tmp_path):
    for number, name in enumerate(["b", "zebra", "ant"]):
        save(scene(200 + number), tmp_path / name / "1.png")
    dataset = scored(trained[0], tmp_path)
    assert dataset.classes == ["a", "b", "ant", "zebra"] and [each.label for each in dataset] == [2, 1, 3]
    respelt = with_model_classes(visgraft.open_dataset(tmp_path), ["Zebra", "owl"])
    assert respelt.classes == ["Zebra", "owl", "ant", "b"]
    shutil.rmtree(tmp_path / "b")
    with pytest.raises(DataError, match="classes that the model lacks"):
        scored(trained[0], tmp_path)


@given(*[st.lists(st.integers(2**24, 2**64 - 1), max_size=30).map(lambda each: np.array(each, np.uint64))] * 2)
def test_the_list_survives_its_text_in_any_order_and_when_it_is_narrowed(first, second):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(known, "MOST_PRECISE", 20)
        text = (KnownImages.of(first) | KnownImages.of(second)).as_text()
        assert text == KnownImages.of(second[::-1], first).as_text()
    assert KnownImages.from_text(text, "").has(np.append(first, second)).all() and len(text) <= 4 + 8 * 60


@pytest.mark.parametrize("text", ["1:6:abc", "2:6:", "nonsense"])
def test_a_damaged_list_is_said_aloud(trained, caplog, text):
    spec = replace(load(trained[0]).spec, trained_on=text)
    assert len(evaluation_data(trained[1], spec, None, None, None, {})[0]) == 40 and "is damaged" in caplog.text
