import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from training_support import draw_photos, train

import visgraft
from visgraft import VisgraftError


@pytest.fixture(scope="module")
def predictor(photos, tmp_path_factory):
    return visgraft.load(
        train(photos, tmp_path_factory.mktemp("run"), "epochs=8").folder, device="cpu", trust_code=True
    )


def test_files_folders_and_images_in_memory_get_the_same_answer(predictor, photos):
    path = photos / "val/green/0.png"
    image = Image.open(path)
    (expected,) = predictor.predict(path, top_k=9)
    assert (expected.path, expected.label) == (str(path), "green")
    assert sum(confidence for _, confidence in expected.top) == pytest.approx(1)
    for given in (str(path), image, np.array(image), np.array(image)[None], [image], path.read_bytes()):
        (found,) = predictor.predict(given)
        assert (found.label, found.confidence) == ("green", pytest.approx(expected.confidence))
    assert [each.label for each in predictor.predict([photos / "val/red", image], batch_size=2)] == [
        "red",
        "red",
        "green",
    ]
    assert predictor.predict([]) == []


def test_a_class_missing_from_the_data_shifts_no_label(predictor, photos, tmp_path):
    for name in ("green", "red"):
        shutil.copytree(photos / "val" / name, tmp_path / name)
    assert predictor.evaluate(tmp_path).items() >= {"accuracy": 1.0, "count": 4}.items()
    shutil.move(tmp_path / "green/0.png", tmp_path / "red/green.png")
    assert predictor.evaluate(tmp_path, batch_size=3).items() >= {"accuracy": 0.75, "count": 4}.items()
    (tmp_path / "green").rename(tmp_path / "purple")
    assert predictor.evaluate(tmp_path).items() >= {"accuracy": 2 / 3, "count": 3, "unknown": 1}.items()
    (tmp_path / "red").rename(tmp_path / "pink")
    with pytest.raises(VisgraftError, match="purple"):
        predictor.evaluate(tmp_path)


def test_a_runs_own_data_is_evaluated_on_its_held_out_part(tmp_path):
    data = draw_photos(tmp_path / "data", 10)
    result = train(data, tmp_path / "run", "data.val_fraction=0.3")
    predictor = visgraft.load(result.folder / "model.safetensors", device="cpu", trust_code=True)
    assert predictor.evaluate(data) == result.metrics and result.metrics["count"] == 9
    assert predictor.evaluate(data, split="train")["count"] == 21
    assert predictor.evaluate(shutil.copytree(data, tmp_path / "copy")) == result.metrics
    assert predictor.evaluate(draw_photos(tmp_path / "other", 10, seed=5))["count"] == 30


def test_a_damaged_image_is_named_or_skipped_on_request(predictor, photos, tmp_path):
    shutil.copy(photos / "val/red/0.png", tmp_path)
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(VisgraftError, match=r"empty\.jpg"):
        predictor.predict(tmp_path)
    assert [each.label for each in predictor.predict(tmp_path, on_error="skip")] == ["red"]


@pytest.mark.hub
def test_predictions_match_timm_with_its_own_transform(shared_data):
    paths = sorted((shared_data / "flowers/val").glob("*/*.jpg"))[::9]
    model = timm.create_model("resnet18", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    resize, crop, to_tensor, normalize = transform.transforms
    images = [Image.open(path).convert("RGB") for path in paths]
    with torch.no_grad():
        expected = model(torch.stack([transform(image) for image in images])).softmax(1)
        # Pillow rounds and clips after each axis, which moves a confidence by up to 0.07. Tensors are resized whole.
        exact = model(torch.stack([normalize(crop(resize(to_tensor(each))).clamp(0, 1)) for each in images])).softmax(1)
    predictor = visgraft.load("hf:timm/resnet18.a1_in1k", device="cpu")
    found = predictor.predict(paths)
    assert [each.label for each in found] == [predictor.spec.classes[label] for label in expected.argmax(1)]
    assert [each.confidence for each in found] == pytest.approx(exact.amax(1).tolist(), abs=0.002)
