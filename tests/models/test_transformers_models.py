import json

import pytest
import transformers
from PIL import Image
from torchvision.transforms import v2

from visgraft.models import Preprocessing
from visgraft.models.transformers_models import read_preprocessing


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {}),
        ("DeiT", {}),
        ("ConvNext", {}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("MobileNetV2", {}),
        ("Bit", {"do_normalize": False}),
        ("ViT", {"do_rescale": False}),
    ],
)
def test_preprocessing_gives_what_the_processor_gives(kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    ours = Preprocessing(**read_preprocessing(json.loads(processor.to_json_string())))
    image = Image.radial_gradient("L").resize((640, 480)).convert("RGB")
    side = round(ours.size[0] / ours.crop_fraction)
    resize = v2.Resize(side if ours.crop_mode == "center" else (side, side), v2.InterpolationMode(ours.interpolation))
    pixels = v2.functional.pil_to_tensor(v2.CenterCrop(ours.size)(resize(image))) / 255
    expected = processor(image, return_tensors="pt").pixel_values[0]
    grey_levels = (v2.Normalize(ours.mean, ours.std)(pixels) - expected).abs().mean() * ours.std[0] * 255
    assert grey_levels < 1


def test_a_detectors_size_is_not_an_input_size():
    known = read_preprocessing({"size": 800, "max_size": 1333, "image_mean": [0.4] * 3, "image_std": [0.2] * 3})
    assert known == {"mean": (0.4,) * 3, "std": (0.2,) * 3}
