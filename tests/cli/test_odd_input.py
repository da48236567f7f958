import json
import shutil

import pytest
from training_support import train, train_command

from visgraft import open_dataset
from visgraft.data.screening import screen


@pytest.mark.parametrize("setting", ["data.cache_gib=1e308", "epochs=" + "9" * 399, "batch_size=" + "9" * 30], ids=len)
def test_a_number_past_all_use_is_refused(visgraft, photos, tmp_path, setting):
    status, _, error = visgraft(*train_command(photos, tmp_path / "r", setting)[3:])
    assert status == 2 and setting.partition("=")[0] in error and "less than" in error


def test_a_batch_has_no_more_parts_than_samples(photos, tmp_path):
    runs = (train(photos, tmp_path / str(parts), "epochs=1", f"optim.accumulate={parts}") for parts in (8, 10**9))
    assert len({(run.folder / "model.safetensors").read_bytes() for run in runs}) == 1


@pytest.mark.parametrize("sizes", [{}, {"width": 20, "height": 20}])
@pytest.mark.parametrize("name", ["a\ud800.png", "a" * 5000 + ".png"], ids=len)
def test_a_name_that_no_file_can_have_is_an_unreadable_image(visgraft, photos, tmp_path, name, sizes):

    shutil.copytree(photos / "train/red", tmp_path, dirs_exist_ok=True)
    names = ["0.png", "2.png", "4.png", "6.png"]
    images = [{"id": number, "file_name": each} for number, each in enumerate([*names, name])]
    images[-1] |= sizes
    boxes = [{"id": n + 1, "image_id": n, "category_id": 1, "bbox": [1, 1, 9, 9]} for n in range(5)]
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "dot\ud800"}]}
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    status, output, error = visgraft("data", "check", tmp_path / "coco.json")
    assert status == 2 and "damaged: 1" in output and "1 of 5 images cannot be read" in error
    assert [each.key for each in screen(open_dataset(tmp_path / "coco.json"), "skip")[1]] == [name]


def test_many_damaged_images_make_a_short_message(visgraft, photos, tmp_path):
    data = shutil.copytree(photos / "train", tmp_path / "d")
    for number in range(60):
        (data / f"red/junk{number}.jpg").write_text("junk")
    status, _, error = visgraft(*train_command(data, tmp_path / "r")[3:])
    assert status == 2 and error.count("junk") == 10 and "more, which `visgraft data check` lists" in error


def test_a_damaged_test_image_fails_the_check_with_advice_that_fits(visgraft, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "d")
    shutil.copytree(data / "val", data / "test")
    (data / "test/red/junk.jpg").write_text("junk")
    status, _, error = visgraft("data", "check", data)
    assert status == 2 and "Training does not read the test split" in error and "--skip-damaged" in error


def test_one_of_a_thing_is_singular(photos, tmp_path, caplog):
    train(photos, tmp_path, "epochs=1", "batch_size=32")
    assert ": 1 step on" in caplog.text
