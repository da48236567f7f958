"""Detectors' inputs, against transformers' own processors."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from detection_support import SETTINGS, draw_scenes, publish, train
from manual_support import documented_prepare
from PIL import Image
from transformers.image_transforms import get_size_with_aspect_ratio
from transformers.image_utils import get_image_size_for_max_height_width
from transformers.models.yolos.image_processing_yolos import get_size_with_aspect_ratio_yolos

import visgraft
from visgraft.inference.export_metadata import describe
from visgraft.models import ModelSpec, Preprocessing, read_model
from visgraft.models.build import graft_detector
from visgraft.models.detector_processors import framed_size, read_processor, resized
from visgraft.models.first_release import as_first_release
from visgraft.tasks.framing import Framing
from visgraft.tasks.presenter import ExportGraph

PROCESSORS = {
    "detr": "Detr", "table-transformer": "Detr", "conditional_detr": "ConditionalDetr", "dab-detr": "ConditionalDetr",
    "deformable_detr": "DeformableDetr", "yolos": "Yolos", "rt_detr": "RTDetr", "rt_detr_v2": "RTDetr",
    "d_fine": "RTDetr",
}  # fmt: skip
TUTORIAL = {"size": {"max_height": 64, "max_width": 96}, "do_pad": True, "pad_size": {"height": 64, "width": 96}}
FORMS = {
    "edges": {"size": {"shortest_edge": 50, "longest_edge": 83}},
    "fixed": {"size": {"height": 32, "width": 64}, "resample": 3},
    "within": {"size": {"max_height": 49, "max_width": 70}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3},
    "list": {"size": [32, 64], "do_normalize": True},
    "unresized": {"do_resize": False, "do_rescale": False, "do_normalize": False},
    "old": {"size": 50, "max_size": 83},
    "old without a cap": {"size": 50},
}
# RT-DETR's processor came after plain numbers had gone.
CASES = [(kind, form) for kind in PROCESSORS for form in FORMS if PROCESSORS[kind] != "RTDetr" or "old" not in form]


def photo(height, width):
    coarse = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def processor_of(kind, stated):
    return getattr(transformers, f"{PROCESSORS[kind]}ImageProcessor").from_dict(dict(stated))


@pytest.mark.parametrize(("kind", "form"), CASES)
def test_images_are_framed_as_by_the_processor(kind, form):
    """Both from the few settings that a person writes, and from all that the processor then saves."""
    theirs = processor_of(kind, FORMS[form])
    own = Preprocessing(**read_processor(FORMS[form], kind))
    assert own == Preprocessing(**read_processor(json.loads(theirs.to_json_string()), "detr"))
    pipeline = Framing(own, pads=True).pipeline()
    for image in (photo(97, 131), photo(211, 75)):
        expected = theirs(image, return_tensors="pt").pixel_values
        levels = 255 * own.std[0]
        torch.testing.assert_close(pipeline([np.array(image)]) * levels, expected * levels, atol=2.1, rtol=0)


@pytest.mark.parametrize("kind", ["detr", "yolos"])
@pytest.mark.parametrize("form", ["edges", "within", "unresized"])
def test_an_exports_description_gives_the_processors_pixels(tmp_path, kind, form):
    spec = ModelSpec(model="", classes=["a"], preprocessing=Preprocessing(**read_processor(FORMS[form], kind)))
    assert ModelSpec.from_metadata(spec.to_metadata(), "a file") == spec
    metadata, _ = describe(spec, Framing(spec.preprocessing, pads=True), ExportGraph(None, (), ""))
    for image in (photo(97, 131), photo(211, 75)):
        image.save(tmp_path / "a.png")
        ours = documented_prepare()(tmp_path / "a.png", json.loads(metadata["preprocessing"]))
        assert np.abs(ours - np.asarray(processor_of(kind, FORMS[form])(image).pixel_values[0])).max() < 0.04


def test_sizes_round_as_the_processors_round_them():
    sizes = np.random.default_rng(0).integers(100, 2500, (5000, 2)).tolist()
    detr, yolos = (Preprocessing(**read_processor({}, kind)) for kind in ("detr", "yolos"))
    within = replace(detr, size=(480, 640), crop_mode="within")
    for size in [*sizes, [89, 1335], [1335, 89], [800, 800], [900, 900], [1333, 800]]:
        assert framed_size(detr, *size) == get_size_with_aspect_ratio(size, 800, 1333)
        assert framed_size(yolos, *size) == get_size_with_aspect_ratio_yolos(size, 800, 1333)
        assert framed_size(within, *size) == get_image_size_for_max_height_width(size, 480, 640)


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_fixed_padding_gives_the_processors_inputs_labels_and_boxes(tmp_path, kind):
    theirs, image = publish(tmp_path, kind, TUTORIAL), photo(128, 100)
    objects = {"image_id": 0, "annotations": [{"bbox": [10, 20, 60, 40], "category_id": 1, "area": 2400}]}
    inputs = processor_of(kind, TUTORIAL)(image, objects, return_tensors="pt")
    predictor, seen = visgraft.load(tmp_path, device="cpu"), {}
    predictor.module.model.register_forward_pre_hook(lambda _, __, given: seen.update(given), with_kwargs=True)
    (found,) = predictor.predict(image, threshold=0)
    torch.testing.assert_close(seen["pixel_values"], inputs.pixel_values, atol=0.04, rtol=0)
    if kind not in ("yolos", "rt_detr", "rt_detr_v2", "d_fine"):
        assert torch.equal(seen["pixel_mask"], inputs.pixel_mask)
    # The photo is halved, so the padded 64x96 stands for 128x192 of its pixels.
    expected = processor_of(kind, TUTORIAL).post_process_object_detection(theirs(**seen), 0, [(128, 192)])[0]
    best = expected["boxes"][expected["scores"].argmax()].clamp(torch.zeros(4), torch.tensor([100, 128] * 2))
    assert found.boxes[0].box == pytest.approx(best.tolist(), abs=0.01)

    target = {"boxes": torch.tensor([[5.0, 10, 35, 30]]), "labels": torch.tensor([1])}
    predictor.module(torch.zeros(1, 3, 64, 50), None, [target])
    torch.testing.assert_close(seen["labels"][0]["boxes"], inputs.labels[0]["boxes"])


def test_the_padding_follows_the_image_size_and_can_be_switched_off():
    own = resized(Preprocessing(**read_processor(TUTORIAL, "detr")), 96)
    assert (own.size, own.crop_mode, own.pad_size) == ((96, 144), "within", (96, 144))
    old = {"pad_size": TUTORIAL["pad_size"], "pad_and_return_pixel_mask": False}
    assert [read_processor(each, "detr")["pad_size"] for each in (old, TUTORIAL | {"do_pad": False})] == [None] * 2


@pytest.mark.parametrize("kind", PROCESSORS)
def test_without_a_file_a_type_is_framed_as_its_processor_does_by_default(kind):
    assert read_processor({}, kind) == read_processor(json.loads(processor_of(kind, {}).to_json_string()), "detr")


@pytest.mark.parametrize("augment", ["[]", "[{name: RandomResize, sizes: [40, 72], max_size: 110}]"])
def test_rt_detr_trains_without_a_processor_and_at_any_size(tmp_path, augment):
    publish(tmp_path / "model", "rt_detr")
    (tmp_path / "model" / "preprocessor_config.json").unlink()
    scenes = draw_scenes(tmp_path / "data", 3)
    result = train(scenes, tmp_path / "model", tmp_path / "run", "epochs=1", f"augment={augment}")
    assert read_model(result.folder)[1].preprocessing == Preprocessing((64, 64), 1, "squash", mean=[0] * 3, std=[1] * 3)


def test_a_processor_inside_another_is_read_and_an_unknown_filter_is_refused(tmp_path):
    publish(tmp_path, processor={"resample": 1})
    with pytest.raises(visgraft.VisgraftError, match=r"preprocessor_config\.json.*resample is 1\. Set it to 2"):
        read_model(tmp_path)
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": {"size": {"longest_edge": 90}}}))
    assert read_model(tmp_path)[1].preprocessing.size == (90, 90)


@pytest.mark.parametrize(
    ("kind", "stated", "size", "mode"),
    [
        ("yolos", {"size": 60, "resample": 3, "pad_size": [100, 100]}, (60, 100), "bounded"),
        ("rt_detr", {"size": {"height": 64, "width": 64}, "do_resize": False}, (64, 64), "squash"),
    ],
)
def test_a_run_of_the_first_release_is_framed_as_it_began(tmp_path, kind, stated, size, mode):
    publish(tmp_path, kind, stated)
    with as_first_release(True):
        assert graft_detector(tmp_path, classes=["a"]).preprocessing == Preprocessing(size, 1, mode)


def test_the_empty_settings_of_older_configs_need_no_trust(tmp_path):
    old = {"pruned_heads": {}, "torchscript": False, "prefix": None, "max_length": 20, "tie_word_embeddings": True}
    publish(tmp_path / "detector")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "classifier")
    transformers.ConvNextImageProcessor().save_pretrained(tmp_path / "classifier")
    for path in tmp_path.glob("*/config.json"):
        content = json.loads(path.read_text()) | old
        content.get("backbone_config", {}).update(old)
        path.write_text(json.dumps(content))
        assert "pruned_heads" not in json.dumps(read_model(path.parent)[1].options)
    path = tmp_path / "classifier" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pruned_heads": {"0": [1]}}))
    with pytest.raises(visgraft.VisgraftError, match="pruned_heads"):
        read_model(path.parent)
