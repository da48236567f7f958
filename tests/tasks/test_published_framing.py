"""A published model gets the pixels that its own library would give it, or is refused."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

import visgraft
from visgraft.core.errors import ModelError
from visgraft.models import ModelSpec, Preprocessing, graft_model
from visgraft.models.first_release import as_first_release
from visgraft.models.processors import read_processor
from visgraft.models.timm_models import TimmModels
from visgraft.models.transformers_models import TransformersModels
from visgraft.tasks.framing import Framing
from visgraft.weights.sources import locate

CLASSES = {
    model_type: names["torchvision"]
    for model_type in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    if "torchvision" in (names := IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type) or {})
}
# Of the families' defaults, these cannot be described.
REFUSED = ("Donut", "Gemma3", "ImageGPT", "MobileViT", "Perceiver", "PPLCNet", "Siglip2", "TextNet")
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def photo(height, width):
    """With enough detail that a shift by one pixel shows."""
    coarse = np.random.default_rng(0).integers(40, 216, (height // 6, width // 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


PHOTOS = [photo(300, 400), photo(333, 250), photo(200, 407), photo(241, 289)]


def assert_same_pixels(known, theirs):
    """As the description is read back from a model file."""
    spec = ModelSpec(model="any", classes=[], preprocessing=Preprocessing(**known))
    ours = ModelSpec.from_metadata(spec.to_metadata(), "the file").preprocessing
    pipeline = Framing(ours).pipeline()
    for image in PHOTOS:
        grey_levels = (pipeline([np.asarray(image)])[0] - theirs(image)).abs() * min(ours.std) * 255
        assert grey_levels.mean() < 0.5


def assert_same_as_processor(stated, name, model_type=""):
    processor = getattr(transformers, name).from_dict(stated)
    known, inexact = read_processor(stated, model_type)
    assert inexact is None
    assert_same_pixels(known, lambda image: processor(image, return_tensors="pt").pixel_values[0])


@pytest.mark.parametrize("name", sorted(set(CLASSES.values())))
def test_each_family_with_its_defaults(name):
    saved = json.loads(getattr(transformers, name)().to_json_string())
    if name.removesuffix("ImageProcessor") in REFUSED:
        try:
            reason = read_processor(saved, "")[1]
        except ValueError as error:
            reason = str(error)
        assert name in reason or "colour" in reason
        return
    assert_same_as_processor(saved, name)
    # A file that states nothing else means the same, with its kind or with only the model's type.
    assert read_processor({"image_processor_type": name + "Fast"}, "") == read_processor(saved, "")
    for model_type in (kind for kind, each in CLASSES.items() if each == name and kind != "metaclip_2"):
        assert read_processor({"do_resize": True}, model_type) == read_processor(saved, "")


@pytest.mark.parametrize(
    ("family", "stated"),
    [
        ("Beit", {"size": 224, "crop_size": 224, "do_center_crop": False, "resample": 2}),
        ("Beit", {"size": 256, "do_center_crop": True}),
        ("Bit", {"size": {"shortest_edge": 256}, **IMAGENET}),
        ("Bit", {"size": 232, "do_normalize": False}),
        ("CLIP", {"size": 336, "crop_size": 336}),
        ("ConvNext", {"size": 224, "crop_pct": 0.875, **IMAGENET}),
        ("ConvNext", {"size": {"shortest_edge": 288}, "crop_pct": 0.95}),
        ("DeiT", {"size": 384, "crop_size": 384, "do_center_crop": False}),
        ("DeiT", {"size": {"height": 64, "width": 128}, "crop_size": {"height": 56, "width": 112}}),
        ("EfficientNet", {"size": {"height": 224, "width": 224}, "resample": 0, **IMAGENET}),
        ("EfficientNet", {"include_top": False, "do_center_crop": True}),
        ("EfficientNet", {"size": 64, "rescale_offset": True, "rescale_factor": 1 / 127.5, "do_normalize": False}),
        ("EfficientNet", {"size": 64, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("Levit", {"size": 224, "do_center_crop": True}),
        ("Levit", {"size": {"height": 256, "width": 256}}),
        ("MobileNetV2", {"size": {"shortest_edge": 192}, "crop_size": {"height": 160, "width": 160}}),
        ("MobileViT", {"do_flip_channel_order": False}),
        ("PoolFormer", {"size": 224, "crop_pct": 0.95}),
        ("PoolFormer", {"size": {"height": 224, "width": 224}}),
        ("Segformer", {"size": 128, "reduce_labels": False}),
        ("ViT", {"size": 224, "crop_size": 200}),
        ("ViT", {"size": [32, 128], "image_mean": 0.4, "image_std": 0.3}),
        ("ViT", {"do_rescale": False}),
    ],
)
def test_settings_as_repositories_have_them(family, stated):
    stated = stated | {"feature_extractor_type": f"{family}FeatureExtractor"}
    assert_same_as_processor(stated, f"{family}ImageProcessor")


@pytest.mark.parametrize(
    ("stated", "said"),
    [
        ({"do_resize": False}, "size of its own"),
        ({"size": {"shortest_edge": 32}}, "keeps each image's shape"),
        ({"size": 64, "crop_size": {"height": 32, "width": 48}, "do_center_crop": True}, "another share"),
        ({"size": 32, "resample": 1}, "filter 1"),
        ({"size": 32, "image_processor_type": "MyImageProcessor"}, "unknown kind MyImageProcessor"),
    ],
)
def test_what_cannot_be_described_is_refused_for_predicting_and_can_still_be_tuned(tmp_path, stated, said):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes)).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stated | IMAGENET))
    with pytest.raises(ModelError, match=f"{said}.*fine-tune it first"):
        visgraft.load(tmp_path)
    own = graft_model(tmp_path, weights=False, num_classes=3).preprocessing
    assert (own.size, list(own.std)) == ((32, 32), IMAGENET["image_std"])


def timm_folder(folder, **stated):
    config = {"input_size": [3, 48, 48], "interpolation": "bicubic", "mean": [0.2, 0.5, 0.7], "std": [0.3] * 3} | stated
    (folder / "config.json").write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": config}))
    save_file({"unused": torch.zeros(1)}, folder / "model.safetensors")
    return config


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("crop_pct", [0.875, 1.0, 1.15])
@pytest.mark.parametrize("size", [(48, 48), (32, 96)])
def test_timms_crop_modes(tmp_path, crop_mode, crop_pct, size):
    config = timm_folder(tmp_path, crop_mode=crop_mode, crop_pct=crop_pct, input_size=[3, *size])
    assert_same_pixels(TimmModels().read_preprocessing(locate(tmp_path)), timm.data.create_transform(**config))


def test_a_run_of_the_first_release_goes_on_with_what_it_read(tmp_path):
    timm_folder(tmp_path, crop_mode="border", crop_pct=1.15)
    with as_first_release(True):
        own = graft_model(tmp_path, weights=False, num_classes=2).preprocessing
        assert (own.crop_mode, own.crop_fraction) == ("center", 1.0)
        (tmp_path / "config.json").write_text("{}")
        transformers.EfficientNetImageProcessor().save_pretrained(tmp_path)
        assert TransformersModels().read_preprocessing(locate(tmp_path))["std"] == (0.5,) * 3
    assert TransformersModels().read_preprocessing(locate(tmp_path))["std"] == (0.25,) * 3


def test_a_detectors_size_is_not_an_input_size():
    known, _ = read_processor({"size": 800, "max_size": 1333, "image_mean": [0.4] * 3, "image_std": [0.2] * 3}, "detr")
    assert known == {"mean": (0.4,) * 3, "std": (0.2,) * 3}
