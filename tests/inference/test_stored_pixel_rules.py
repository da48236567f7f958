"""A run's pixel rules reach everything that uses its model."""

import json

import numpy as np
import pytest
from image_sets import encode, noise
from manual_support import PAGES, blocks
from PIL import Image
from pixel_support import IMAGES, drawing, p3_profile, ramp, save_classes, tiff
from training_support import assert_same_run, train, train_until

import visgraft
from visgraft.core.pixel_rules import FIRST_RULES
from visgraft.data import PixelRules
from visgraft.data.images import survey
from visgraft.data.images.decode import decode_image
from visgraft.inference.export_metadata import describe
from visgraft.models import ModelSpec
from visgraft.tasks.table import task_named


def frames(low):
    """Cool and warm in turn."""
    return [ramp(low + 400 * (number % 2), low + 100 + 400 * (number % 2) + number) for number in range(20)]


@pytest.fixture(scope="module")
def thermal(tmp_path_factory):
    root = tmp_path_factory.mktemp("thermal")
    train(save_classes(root / "data", frames(30000)), root / "run", "model.fit_head=true", "epochs=0")
    return root


def test_a_frame_alone_is_put_on_the_scale_of_the_training_set(thermal, tmp_path):
    predictor = visgraft.load(thermal / "run", trust_code=True)
    assert predictor.spec.pixel_rules == visgraft.open_dataset(thermal / "data").pixel_rules != PixelRules()
    for frame, label in zip(frames(30000), "ab", strict=False):
        for given in (frame, Image.fromarray(frame), encode(frame)):
            assert predictor.predict(given)[0].label == label
        # Alone, the frames of either class would get the same scale.
        (tmp_path / label / label).mkdir(parents=True)
        Image.fromarray(frame + 1).save(tmp_path / label / label / "1.png")
        assert predictor.predict(tmp_path / label)[0].label == label
        for data in (tmp_path / label, visgraft.open_dataset(tmp_path / label)):
            assert predictor.evaluate(data)["accuracy"] == 1


def test_a_run_goes_on_with_its_rules_though_others_would_be_chosen_now(thermal, tmp_path, monkeypatch, caplog):
    train(thermal / "data", tmp_path / "whole")
    assert "become black to white" in caplog.text
    train_until(2, thermal / "data", tmp_path / "run", "checkpoint.every_steps=1")
    monkeypatch.setattr(survey, "_rules_for", lambda images: PixelRules())
    train(thermal / "data", tmp_path / "run")
    assert_same_run(tmp_path / "whole", tmp_path / "run")


def turned(image, format, **options):
    (exif := Image.Exif())[0x0112] = 6
    return encode(image, format, exif=exif, **options)


FILES = {
    "16 bits": encode(ramp(0, 5000)),
    "floats": encode(ramp(0, 1, np.float32), "TIFF"),
    "12 bits": (IMAGES / "grey12_declared.tif").read_bytes(),
    "white is zero": (IMAGES / "grey16_white_is_zero.tif").read_bytes(),
    "white": encode(drawing("white")),
    "grey": encode(drawing("grey").convert("LA")),
    "palette": encode(drawing("red"), "GIF"),
    "infrared": tiff(np.dstack([noise(0), noise(1)[..., 0]]), photometric="rgb", extrasamples=[0]),
    "unused alpha": encode(np.dstack([noise(0), np.zeros((12, 16), np.uint8)])),
    "no data": tiff(ramp(0, 4000), extratags=[(42113, "s", 0, "4000")]),
    "turned deep TIFF": tiff(ramp(0, 4000), extratags=[(274, "H", 1, 6)]),
    "turned deep PNG": turned(ramp(0, 4000), "PNG"),
    **{
        name: (IMAGES / name).read_bytes()
        for name in (
            *("rgb12_opencv.png", "rgb12_opencv_four_bands.png", "grey12_opaque.png", "grey12.pgm", "rgb12.tif"),
            *("compressed_planes.tif", "four_bands_gdal.tif", "portrait_p3.heic"),
        )
    },
    "phone": turned(noise(0), "JPEG", icc_profile=p3_profile()),
    "profiled drawing": encode(drawing((200, 60, 50, 200)), icc_profile=p3_profile()),
    "broken profile": encode(noise(0), "JPEG", icc_profile=b"junk" * 50),
    "turned TIFF": turned(noise(0), "TIFF"),
    "XMP": encode(noise(0), "JPEG", xmp=b'<x tiff:Orientation="6"/>'),
}


def read_as_documented(path, rules):
    spec = ModelSpec(model="tiny", classes=["a", "b"], pixel_rules=rules)
    task, module = task_named("classify"), visgraft.build_model("training_support:tiny", weights=False)
    framing = task.framing(spec, module)
    metadata, _ = describe(spec, framing, task.presenter(spec).exported(module))
    exec(blocks(PAGES["export.md"], "python")[0].content, names := {})
    return np.asarray(names["read"](path, json.loads(metadata["preprocessing"])).convert("RGB"))


@pytest.mark.parametrize("rules", [PixelRules(), PixelRules((100, 4095), 128)], ids=["usual", "told"])
@pytest.mark.parametrize("name", FILES)
def test_the_manual_reads_an_image_for_an_export_as_predict_does(tmp_path, name, rules):
    (tmp_path / "image").write_bytes(FILES[name])
    expected = decode_image(FILES[name], name, rules=rules).astype(int)
    np.testing.assert_allclose(read_as_documented(tmp_path / "image", rules), expected, atol=1)


@pytest.mark.parametrize("name", ["16 bits", "white", "phone"])
def test_so_it_does_for_a_model_of_the_first_release(tmp_path, name):
    (tmp_path / "image").write_bytes(FILES[name])
    expected = decode_image(FILES[name], name, rules=FIRST_RULES)
    np.testing.assert_array_equal(read_as_documented(tmp_path / "image", FIRST_RULES), expected)


def test_the_manual_refuses_five_bands_as_predict_does():
    with pytest.raises(ValueError, match="Save it as a PNG"):
        read_as_documented(IMAGES / "five_bands.tif", PixelRules((0, 4095)))
