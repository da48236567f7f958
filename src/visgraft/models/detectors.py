"""Object detectors from transformers. They go by the name "transformers/<model type>", with their config as options.

`read_model` gives a `TransformersDetector` in eval mode, and a spec whose `task` is "detect":

    scores, boxes = module(images)                  # or module(images, padding_mask), True on padding

`images` is float (count, 3, height, width), resized and normalised as `spec.preprocessing` says. `scores` is
(count, queries, classes): probabilities, without the "no object" column. `boxes` is (count, queries, 4): x1, y1, x2, y2
as shares of each image's width and height, not clipped.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from visgraft.core.errors import ModelError
from visgraft.core.extras import require_extra
from visgraft.models import timm_models
from visgraft.models.blueprint import Blueprint
from visgraft.models.detector_head import class_loss
from visgraft.models.detector_numerics import keep_boxes_in_float32, repeatable_kernels
from visgraft.models.detector_processors import read_processor, resized
from visgraft.models.first_release import is_first_release
from visgraft.models.frozen_norm import normalise_in_place
from visgraft.models.memory_layout import is_layout_safe
from visgraft.models.provider import ModelProvider, Options, checked_preprocessing, reading
from visgraft.models.spec import Preprocessing
from visgraft.models.transformers_models import PREFIX, PROCESSOR_FILE, stated_settings
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.sources import Location
from visgraft.weights.trust import is_plain, only_shapes_layers

_TASK = "detect"
# These score the classes against a last one for "no object". The others give each class a sigmoid.
_SOFTMAX_TYPES = ("detr", "table-transformer", "yolos")
# These measure boxes within the unpadded image. The others measure within the whole tensor.
_MASKED_TYPES = ("detr", "table-transformer", "conditional_detr", "dab-detr", "deformable_detr")
# With `auxiliary_loss`, these put a norm between their decoder's layers, which their weights were not trained with.
_ALTERED_TYPES = ("detr", "table-transformer", "conditional_detr")
_REAL_TIME_TYPES = ("rt_detr", "rt_detr_v2", "d_fine")
_TYPES = {*_SOFTMAX_TYPES, *_MASKED_TYPES, *_REAL_TIME_TYPES}
# Settings that say how the model was saved or where its backbone came from, and nothing about its layers.
_BOOKKEEPING = (
    *("architectures", "auto_map", "dtype", "torch_dtype", "id2label", "label2id", "num_labels", "problem_type"),
    *("return_dict", "transformers_version", "attn_implementation", "use_pretrained_backbone", "use_timm_backbone"),
)
_NAMES_A_PART = re.compile(r"out_features|stage_names|\w*activation_function|decoder_method")
_BACKBONE_TYPES = ("timm_backbone", "resnet", "rt_detr_resnet", "hgnet_v2", "swin", "convnext", "convnextv2")


class TransformersDetector(nn.Module):
    """Takes images and gives scores and boxes. `model` is the model from transformers."""

    takes_padding = True

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.has_no_object_class = model.config.model_type in _SOFTMAX_TYPES
        self._takes_mask = model.config.model_type in _MASKED_TYPES
        # Deformable attention samples its maps with `grid_sample`.
        self.is_repeatable_on_cuda = model.config.model_type not in ("deformable_detr", *_REAL_TIME_TYPES)
        self.pad_size: tuple[int, int] | None = None

    @property
    def prefers_channels_last(self) -> bool:
        """Its convolutions are nearly all in its backbone, which decides."""
        return any(map(is_layout_safe, self.modules()))

    def forward(
        self, images: Tensor, padding_mask: Tensor | None = None, targets: list[dict[str, Any]] | None = None
    ) -> tuple[Tensor, ...]:
        """Scores and boxes. With a `Batch`'s targets there is a third result: the loss, in the order of `normalisers`.

        Its two terms are sums, not means, since only the caller knows the size of the whole step.
        """
        images, padding_mask = self._padded(images, padding_mask)
        # A processor that pads to a fixed size gives its boxes as shares of that.
        measures_padding = self.pad_size is not None or not self._takes_mask
        inputs: dict[str, Any] = {"pixel_values": images}
        if self._takes_mask and padding_mask is not None:
            inputs["pixel_mask"] = (~padding_mask).long()
        if targets is not None:
            frames = _extents(images, None if measures_padding else padding_mask)
            inputs["labels"] = [_as_label(target, frame) for target, frame in zip(targets, frames, strict=True)]
        with repeatable_kernels(images):
            output = self.model(**inputs)

        logits, boxes = output.logits.float(), _corners(output.pred_boxes)
        scores = logits.softmax(dim=-1)[..., :-1] if self.has_no_object_class else logits.sigmoid()
        if padding_mask is not None and measures_padding:
            boxes = boxes * (_extents(images, None) / _extents(images, padding_mask))[:, None]
        return (scores, boxes) if targets is None else (scores, boxes, self._loss_sums(output, targets))

    def normalisers(self, image_count: int, box_count: int) -> tuple[float, float]:
        """What the model's own loss divides by: the total weight of all queries, and the box count."""
        if not self.has_no_object_class:
            return 1.0, max(box_count, 1)
        queries = getattr(self.model.config, "num_queries", None) or self.model.config.num_detection_tokens
        unmatched = max(image_count * queries - box_count, 0)
        return box_count + self.model.config.eos_coefficient * unmatched or 1.0, max(box_count, 1)

    def _padded(self, images: Tensor, padding_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """At `pad_size`, or else at the least size that the model can take."""
        sides, config = list(images.shape[2:]), self.model.config
        wanted = [least if side <= least else side for side, least in zip(sides, self.pad_size or sides, strict=True)]
        if config.model_type in _REAL_TIME_TYPES:
            # Each of their maps must be exactly twice the next.
            fine, coarse = min(config.feat_strides), max(config.feat_strides)
            wanted = [side + -side % coarse if -(-side // fine) % (coarse // fine) else side for side in wanted]
        if wanted == sides:
            return images, padding_mask
        margins = (0, wanted[1] - sides[1], 0, wanted[0] - sides[0])
        inside = torch.ones_like(images[:, 0]) if padding_mask is None else (~padding_mask).float()
        return nn.functional.pad(images, margins), nn.functional.pad(inside, margins) == 0

    def _loss_sums(self, output: Any, targets: list[dict[str, Any]]) -> Tensor:
        # transformers has averaged over this call's images alone, which is undone here.
        over_queries = output.loss.new_zeros(())
        if self.has_no_object_class:
            over_queries = sum(value for name, value in output.loss_dict.items() if name.startswith("loss_ce"))
        weight, boxes = self.normalisers(len(targets), sum(len(target["labels"]) for target in targets))
        return torch.stack([over_queries * weight, (output.loss - over_queries) * boxes]).float()


class QueryDetector(TransformersDetector):
    """DETR, whose one class layer can also train alone, from the queries that `encode` gave for unpadded images."""

    def encode(self, images: Tensor) -> list[Tensor]:
        output = self.model(pixel_values=images)
        # A cache has half the precision, so the boxes come in two parts.
        boxes = _corners(output.pred_boxes)
        rounded = boxes.bfloat16().float()
        return [output.last_hidden_state, rounded, boxes - rounded]

    def forward(
        self,
        images: Tensor,
        padding_mask: Tensor | None = None,
        targets: list[dict[str, Any]] | None = None,
        features: Sequence[Tensor] | None = None,
    ) -> tuple[Tensor, ...]:
        if features is None or targets is None:
            return super().forward(images, padding_mask, targets)
        logits = self.model.class_labels_classifier(features[0]).float()
        boxes, frames = features[1].float() + features[2].float(), _extents(images, padding_mask)
        loss = class_loss(logits, boxes * frames[:, None], targets, self.model.config.eos_coefficient)
        return logits.softmax(dim=-1)[..., :-1], boxes, torch.stack([loss, torch.zeros_like(loss)])


class TransformersDetectors(ModelProvider):
    """Owns the names and repositories of the detectors' model types."""

    finds_boxes = True

    def owns(self, name: str) -> bool:
        return name.startswith(PREFIX) and name.removeprefix(PREFIX) in _TYPES

    def construct(self, name: str, options: Options) -> TransformersDetector:
        config_class = _config_class(name)
        from transformers import MODEL_FOR_OBJECT_DETECTION_MAPPING

        # A detector takes any size. `own_image_size` is the one that its position embeddings were made for.
        renamed = {"in_channels": "num_channels", "num_classes": "num_labels", "own_image_size": "image_size"}
        settings = {renamed.get(key, key): _copied(value) for key, value in options.items() if key != "image_size"}
        if settings.get("num_labels") == 0:
            raise ModelError(f"{name} is a detector, which cannot do without its head. Give one class or more.")
        model_class: Any = MODEL_FOR_OBJECT_DETECTION_MAPPING[config_class]
        model = model_class(config_class(**settings))
        normalise_in_place(model)
        if not is_first_release():
            keep_boxes_in_float32(model)
        # transformers freezes some backbones by itself, which would overrule `model.freeze`.
        for parameter_name, parameter in model.named_parameters():
            if "backbone" in parameter_name.split("."):
                parameter.requires_grad_()
        return (QueryDetector if name == f"{PREFIX}detr" else TransformersDetector)(model)

    def describe(self, name: str) -> Blueprint:
        return Blueprint(name, task=_TASK)

    def describe_repository(self, location: Location) -> Blueprint | None:
        if not self._owns_repository(location):
            return None
        with reading("config.json", location):
            blueprint = _describe_config(location.read_json("config.json"))
        return replace(blueprint, preprocessing=self.read_preprocessing(location))

    def read_preprocessing(self, location: Location) -> dict[str, Any]:
        if not self._owns_repository(location):
            return {}
        with reading(PROCESSOR_FILE, location):
            nested = {} if is_first_release() else location.read_json("processor_config.json")
            processor = nested.get("image_processor") or location.read_json(PROCESSOR_FILE)
            if not processor and not is_first_release():
                return {}
            return checked_preprocessing(read_processor(processor, location.read_json("config.json")["model_type"]))

    def preprocessing(self, blueprint: Blueprint, size: Any) -> Preprocessing:
        own = read_processor({}, blueprint.name.removeprefix(PREFIX))
        return resized(Preprocessing(**own | blueprint.preprocessing), size)

    def fine_tuning_options(self, blueprint: Blueprint) -> dict[str, Any]:
        """Options under which a short run learns sooner: no dropout, and a loss on every decoder layer."""
        defaults = _config_class(blueprint.name)().to_dict()
        would_spoil = blueprint.weights is not None and blueprint.name.removeprefix(PREFIX) in _ALTERED_TYPES
        wanted = {"dropout": 0.0} | ({} if would_spoil and not is_first_release() else {"auxiliary_loss": True})
        # YOLOS has the second setting, but no decoder for it to act on.
        return {key: value for key, value in wanted.items() if key in defaults and "decoder_layers" in defaults}

    def with_present_names(self, module: Any, checkpoint: Checkpoint) -> Checkpoint:
        """transformers saves many layers under the names that they once had, and keeps a table of those."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        rules = [rule for rule in get_model_conversion_mapping(module.model) if isinstance(rule, WeightRenaming)]
        known, tensors = module.model.state_dict(), {}
        for name, tensor in checkpoint.tensors.items():
            present = name
            for rule in rules:
                present, _ = rule.rename_source_key(present)
            tensors[f"model.{present}" if present in known else name] = tensor
        # Should two names have become one, the matcher gets the file as it is.
        return replace(checkpoint, tensors=tensors) if len(tensors) == len(checkpoint.tensors) else checkpoint

    def is_harmless(self, key: str, value: object) -> bool:
        return _is_harmless(key, value)

    def _owns_repository(self, location: Location) -> bool:
        return self.owns(f"{PREFIX}{location.read_json('config.json').get('model_type')}")


def _is_harmless(key: str, value: object, *, nested: bool = False) -> bool:
    """A detector describes its backbone too: by timm's name for it, or by a config of its own."""
    if key == "backbone" and isinstance(value, str):
        return timm_models.has_model(value)
    if key == "backbone_config" and isinstance(value, Mapping) and not nested:
        settings_are_plain = all(_is_harmless(*item, nested=True) for item in value.items())
        return settings_are_plain and value.get("model_type") in _BACKBONE_TYPES
    if key == "freeze_backbone_batch_norms" or _NAMES_A_PART.fullmatch(key):
        return is_plain(value, words=True)
    return only_shapes_layers(key, value)


def _describe_config(config: Mapping[str, Any]) -> Blueprint:
    """From the `config.json` that transformers writes."""
    name = PREFIX + config["model_type"]
    options = _layer_settings(config, _config_class(name)().to_dict())
    if config.get("backbone") and not config.get("backbone_config"):  # Older files name a timm backbone here.
        options["backbone"] = config["backbone"]
    options.pop("model_type", None)
    options["in_channels"] = options.pop("num_channels", 3)
    if "image_size" in options:
        options["own_image_size"] = options.pop("image_size")
    labels = config.get("id2label") or {str(index): f"LABEL_{index}" for index in range(2)}
    classes = [str(labels[str(index)]) for index in range(len(labels))]
    return Blueprint(name, options | {"num_classes": len(classes)}, classes=classes, task=_TASK)


def _layer_settings(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the model knows, and that are not at their defaults."""
    stated = stated_settings(config, _BOOKKEEPING)
    options = {key: value for key, value in stated.items() if key in defaults and value != defaults[key]}
    if backbone := options.pop("backbone_config", None):
        options["backbone_config"] = stated_settings(backbone, _BOOKKEEPING)
    return options


def _copied(value: Any) -> Any:
    # transformers takes keys out of the mappings that it is given.
    return dict(value) if isinstance(value, Mapping) else value


def _corners(boxes: Tensor) -> Tensor:
    centres, sides = boxes.float().split(2, dim=-1)
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=-1)


def _extents(images: Tensor, padding_mask: Tensor | None) -> Tensor:
    """(count, 4): each image's width, height, width, height."""
    if padding_mask is None:
        return images.new_tensor(images.shape[2:][::-1] * 2, dtype=torch.float32).expand(len(images), 4)
    pixels = ~padding_mask
    return torch.stack([pixels[:, 0, :].sum(dim=1), pixels[:, :, 0].sum(dim=1)] * 2, dim=1).float()


def _as_label(target: Mapping[str, Any], frame: Tensor) -> dict[str, Tensor]:
    near, far = (target["boxes"] / frame).split(2, dim=1)
    return {"class_labels": target["labels"], "boxes": torch.cat([(near + far) / 2, far - near], dim=1)}


def _config_class(name: str) -> Any:
    require_extra("detect", name, "transformers", "scipy", error=ModelError)
    from transformers import CONFIG_MAPPING

    if name.removeprefix(PREFIX) not in CONFIG_MAPPING:
        raise ModelError(f"this version of transformers lacks {name}. Run: pip install --upgrade transformers")
    return CONFIG_MAPPING[name.removeprefix(PREFIX)]
