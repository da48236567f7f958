"""A model as the files that timm or transformers opens by itself."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from safetensors.torch import save
from torch import Tensor, nn

from visgraft.models.dense.provider import backbone_of
from visgraft.models.detectors import TransformersDetector
from visgraft.models.pooling import Pooling
from visgraft.models.spec import ModelSpec, Preprocessing
from visgraft.models.timm_models import has_model, timm_arguments
from visgraft.models.transformers_models import PROCESSOR_FILE, TransformersClassifier

_PROBLEMS = {"multilabel": "multi_label_classification", "regress": "regression"}
_PILLOW_FILTERS = {"nearest": 0, "bilinear": 2, "bicubic": 3}
_DETECTOR_PROCESSORS = {
    "conditional_detr": "ConditionalDetr", "dab-detr": "ConditionalDetr", "deformable_detr": "DeformableDetr",
    "yolos": "Yolos", "rt_detr": "RTDetr", "rt_detr_v2": "RTDetr", "d_fine": "RTDetr",
}  # fmt: skip


class Inexpressible(Exception):
    """Why the library cannot build or feed a model."""


@dataclass(frozen=True)
class Opened:
    """A folder as its library opens it. `prepare` gives a batch of one."""

    prepare: Callable[[Image.Image], Tensor]
    scores: Callable[[Tensor], Tensor]


def write_files(library: str, module: Any, spec: ModelSpec, folder: Path) -> None:
    """transformers runs timm's models too, from timm's own files."""
    if Pooling.from_options(spec.options):
        raise Inexpressible(
            "its head also reads earlier stages. A run with --set model.own_head=true keeps to the model's own head"
        )
    if backbone_of(spec.model):
        raise Inexpressible("its neck and head are visgraft's own")
    if has_model(spec.model):
        config = _timm_config(module, spec)
        config |= {"model_type": "timm_wrapper", **_problem(spec)} if library == "transformers" else {}
        _write_json(folder / "config.json", config)
        tensors = {
            name: value.clone(memory_format=torch.contiguous_format) for name, value in module.state_dict().items()
        }
        (folder / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    elif library == "transformers" and isinstance(module, TransformersClassifier | TransformersDetector):
        model: Any = module.model
        names = dict(enumerate(spec.classes))
        model.config.update({"id2label": names, "label2id": {name: at for at, name in names.items()}, **_problem(spec)})
        is_detector = isinstance(module, TransformersDetector)
        sizing = (
            _detector_sizing(spec.preprocessing, model.config.model_type)
            if is_detector
            else _sizing(spec.preprocessing)
        )
        _write_json(folder / PROCESSOR_FILE, sizing | _scaling(spec.preprocessing))
        model.save_pretrained(folder, max_shard_size="1000GB")
    else:
        is_of_the_other = isinstance(module, TransformersClassifier | TransformersDetector)
        raise Inexpressible(f"{library} has no {spec.model}" + ". --format transformers takes it" * is_of_the_other)


def opened(library: str, folder: Path, finds_boxes: bool) -> Opened:
    if library == "timm":
        model: Any = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return Opened(lambda image: transform(image)[None], model)
    from transformers import AutoImageProcessor, AutoModelForImageClassification, AutoModelForObjectDetection

    model = (AutoModelForObjectDetection if finds_boxes else AutoModelForImageClassification).from_pretrained(folder)
    processor = AutoImageProcessor.from_pretrained(folder)
    return Opened(
        lambda image: processor(image, return_tensors="pt")["pixel_values"],
        lambda images: model(pixel_values=images).logits,
    )


def library_scores(module: nn.Module, images: Tensor) -> Tensor:
    """What `Opened.scores` must give."""
    return module.model(pixel_values=images).logits if isinstance(module, TransformersDetector) else module(images)


def _timm_config(module: Any, spec: ModelSpec) -> dict[str, Any]:
    own, arguments = spec.preprocessing, timm_arguments(spec.model, spec.options)
    if arguments.pop("eps", None) is not None:
        raise Inexpressible("timm's config has no place for its option eps")
    arguments.pop("num_classes", None)
    published = module.pretrained_cfg
    described = {
        "input_size": [len(own.mean), *own.size], "fixed_input_size": "img_size" in arguments,
        "interpolation": own.interpolation, "crop_pct": own.crop_fraction, "crop_mode": own.crop_mode,
        "mean": own.mean, "std": own.std, "num_classes": len(spec.classes), "license": spec.license,
        "first_conv": published.get("first_conv"), "classifier": published.get("classifier"),
    }  # fmt: skip
    return {
        "architecture": spec.model.partition(".")[0], "num_classes": len(spec.classes),
        "num_features": module.num_features, "label_names": spec.classes, "model_args": arguments,
        "pretrained_cfg": {name: value for name, value in described.items() if value is not None},
    }  # fmt: skip


def _problem(spec: ModelSpec) -> dict[str, str]:
    """It tells the pipeline what to apply to the scores."""
    return {"problem_type": _PROBLEMS[spec.task]} if spec.task in _PROBLEMS else {}


def _sizing(own: Preprocessing) -> dict[str, Any]:
    size = dict(zip(("height", "width"), own.size, strict=True))
    resized = {name: math.floor(side / own.crop_fraction) for name, side in size.items()}
    if own.crop_mode == "border" or (own.crop_mode == "center" and size["height"] != size["width"]):
        raise Inexpressible(
            "no processor frames an image as it does. A run with --set framing=whole has a plain resize"
        )
    return {
        "image_processor_type": "BitImageProcessor", "do_center_crop": not own.is_whole, "crop_size": size,
        "size": {"shortest_edge": resized["height"]} if own.crop_mode == "center" else resized,
    }  # fmt: skip


def _detector_sizing(own: Preprocessing, model_type: str) -> dict[str, Any]:
    names = {"bounded": ("shortest_edge", "longest_edge"), "within": ("max_height", "max_width")}
    return {
        "image_processor_type": f"{_DETECTOR_PROCESSORS.get(model_type, 'Detr')}ImageProcessor",
        "size": dict(zip(names.get(own.crop_mode, ("height", "width")), own.size, strict=True)),
        "do_resize": own.crop_mode != "none", "do_pad": own.keeps_shape or own.pad_size is not None,
        "pad_size": own.pad_size and dict(zip(("height", "width"), own.pad_size, strict=True)),
    }  # fmt: skip


def _scaling(own: Preprocessing) -> dict[str, Any]:
    return {
        "resample": _PILLOW_FILTERS[own.interpolation], "do_rescale": True, "rescale_factor": 1 / 255,
        "do_normalize": True, "image_mean": own.mean, "image_std": own.std,
    }  # fmt: skip


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="ascii")
