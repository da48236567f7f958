"""MindSpore's operations as ours. Its CPU ops are what is matched, not its offload cells, which differ from them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from visgraft.augment.declared import MAX_NESTING, MAX_OPS
from visgraft.augment.mindspore_graph import image_operations, operation_name
from visgraft.augment.ops.base import Op
from visgraft.augment.ops.color import ColorJitter, Sharpness
from visgraft.augment.ops.compose import RandomApply, RandomChoice
from visgraft.augment.ops.crop import CenterCrop, HorizontalFlip, RandomCrop, VerticalFlip
from visgraft.augment.ops.erase import CutOut
from visgraft.augment.ops.options import listed
from visgraft.augment.ops.resize import RandomResizedCrop, Resize
from visgraft.augment.ops.scale import Normalize, Rescale
from visgraft.core.console import log
from visgraft.core.errors import PipelineError, suggest

# By MindSpore's number: our name, and whether it antialiases.
_FILTERS = (("bilinear", False), ("nearest", False), ("bicubic", False), ("area", False), ("bicubic", True))
_DTYPES = ("uint8", "float16", "float32")
_SET_THE_OUTPUT = ("Normalize", "Rescale", "ToTensor", "TypeCast", "HwcToChw", "HWC2CHW")
_TAKE_CHW = ("Normalize", "Rescale", "TypeCast", "CutOut", "Compose", "RandomApply", "RandomChoice")


def translate(document: Any, column: str | None) -> tuple[list[Op], str, str]:
    """The ops, layout and dtype that give what MindSpore gives."""
    if document is None:
        log.warning("This MindSpore pipeline offloads nothing, so it leaves images as they are.")
    translator = _Translator()
    ops = translator.ops(image_operations([] if document is None else document, column))
    return ops, translator.layout, translator.dtype


class _Translator:
    """Follows the layout, type and scale of the images from one operation to the next."""

    def __init__(self) -> None:
        self.layout, self.dtype = "nhwc", "uint8"
        self._is_scaled = False
        self._count = self._depth = self._random_depth = 0
        self._makers: dict[str, Callable[..., list[Op]]] = {
            "CenterCrop": lambda size: [CenterCrop(size, rounding="floor")],
            "Compose": lambda transforms: self.ops(transforms),
            "CutOut": self._cut_out,
            "Decode": _decode,
            "HWC2CHW": self._to_chw,
            "HorizontalFlip": lambda: [HorizontalFlip(1.0)],
            "HwcToChw": self._to_chw,
            "Normalize": self._normalize,
            "RandomApply": lambda transforms, prob: [RandomApply(self._random_ops(transforms), prob)],
            "RandomChoice": lambda transforms: [RandomChoice([self._random_ops([one]) for one in listed(transforms)])],
            "RandomColorAdjust": self._colour_adjust,
            "RandomCrop": self._random_crop,
            "RandomCropDecodeResize": _random_resized_crop,
            "RandomHorizontalFlip": lambda prob: [HorizontalFlip(prob)],
            "RandomResizedCrop": _random_resized_crop,
            "RandomSharpness": lambda degrees: self._on_levels(Sharpness(degrees)),
            "RandomVerticalFlip": lambda prob: [VerticalFlip(prob)],
            "Rescale": self._rescale,
            "Resize": lambda size, interpolation: [Resize(size, **_filter(interpolation))],
            "ToTensor": lambda output_type: self._rescale(1 / 255, 0.0) + self._to_chw() + self._cast(output_type),
            "TypeCast": self._cast,
            "VerticalFlip": lambda: [VerticalFlip(1.0)],
        }

    def ops(self, operations: Any) -> list[Op]:
        self._count += len(listed(operations))
        self._depth += 1
        if self._count > MAX_OPS or self._depth > MAX_NESTING:
            raise PipelineError(f"it has more than {MAX_OPS} operations, or nests them more than {MAX_NESTING} deep.")
        ops = [op for operation in listed(operations) for op in self._translate(operation)]
        self._depth -= 1
        return ops

    def _translate(self, operation: Any) -> list[Op]:
        name = operation_name(operation)
        if "python_module" in operation:
            raise PipelineError(
                f"{name} is a Python function, whose code the file does not hold. Leave it out of the map, and add "
                "the function to the pipeline's ops yourself."
            )
        if name not in self._makers:
            raise PipelineError(
                f"MindSpore's {name} is not supported.{suggest(name, self._makers)} Leave it out of the map, and add "
                "an op of visgraft.augment in its place."
            )
        given = operation.get("tensor_op_params") or {}
        if not isinstance(given, Mapping):
            raise PipelineError(f"the tensor_op_params of {name} must be a mapping, not {given!r:.80}.")
        options = {key: value for key, value in given.items() if key != "device_target"}
        try:
            _check_options(self._makers[name], options)
            if self._random_depth and name in _SET_THE_OUTPUT:
                raise PipelineError("it cannot be random, since a batch has one scale, type and layout.")
            if self.layout == "nchw" and name not in _TAKE_CHW:
                raise PipelineError("it takes HWC images, but follows HwcToChw or ToTensor. Put it before.")
            return self._makers[name](**options)
        except PipelineError as error:
            raise PipelineError(f"in {name}, {error}") from None

    def _random_ops(self, operations: Any) -> list[Op]:
        self._random_depth += 1
        ops = self.ops(operations)
        self._random_depth -= 1
        return ops

    def _on_levels(self, op: Op) -> list[Op]:
        if self._is_scaled:
            raise PipelineError("pixels on 0..255 are due, but Rescale or Normalize came first. Put it before them.")
        return [op]

    def _require_layout(self, is_hwc: Any) -> None:
        if is_hwc and self.layout == "nchw":
            raise PipelineError("is_hwc is true, but the images are CHW by then. Set it to false.")
        if not is_hwc and self.layout == "nhwc":
            raise PipelineError(
                "is_hwc is false, but the op that made the images CHW, such as ToTensor, is not in the file, so "
                "their scale is unknown. Give the whole pipeline, from mindspore.dataset.serialize."
            )

    def _to_chw(self) -> list[Op]:
        self.layout = "nchw"
        return []

    def _cast(self, data_type: Any) -> list[Op]:
        if data_type not in _DTYPES:
            raise PipelineError(f"images cannot become {data_type}. Use one of {', '.join(_DTYPES)}.")
        if data_type == "uint8" and self._is_scaled:
            raise PipelineError("uint8 cannot hold the result of Rescale or Normalize. Use a float type.")
        self.dtype = data_type
        return []

    def _rescale(self, rescale: Any, shift: Any) -> list[Op]:
        self._is_scaled, self.dtype = True, "float32"
        return [Rescale(rescale, shift)]

    def _normalize(self, mean: Any, std: Any, is_hwc: Any = True) -> list[Op]:
        self._require_layout(is_hwc)
        # Their mean is on the scale of the input, and so is ours after a Rescale.
        unit = [] if self._is_scaled else [Rescale(1.0)]
        self._is_scaled, self.dtype = True, "float32"
        return [*unit, Normalize(mean, std)]

    def _cut_out(self, length: Any, num_patches: Any, is_hwc: Any = True) -> list[Op]:
        self._require_layout(is_hwc)
        return [CutOut(length, num_patches)]

    def _colour_adjust(self, brightness: Any, contrast: Any, saturation: Any, hue: Any) -> list[Op]:
        return self._on_levels(ColorJitter(brightness, contrast, saturation, hue))

    def _random_crop(self, size: Any, padding: Any, pad_if_needed: Any, fill_value: Any, padding_mode: Any) -> list[Op]:
        crop = RandomCrop(size, padding)
        if not (pad_if_needed or any(crop.padding)):
            return [crop]
        if padding_mode != 0 or any(listed(fill_value)):
            raise PipelineError("only black padding is supported. Use padding_mode CONSTANT and fill_value 0.")
        return self._on_levels(crop)


def _check_options(maker: Callable[..., Any], options: Mapping[str, Any]) -> None:
    parameters = inspect.signature(maker).parameters
    for key in options:
        if key not in parameters:
            raise PipelineError(f"the parameter {key!r} is not supported.{suggest(str(key), parameters)}")
    for key, parameter in parameters.items():
        if key not in options and parameter.default is parameter.empty:
            raise PipelineError(f"the parameter {key!r} is missing. Serialize the dataset again.")


def _filter(interpolation: Any) -> dict[str, Any]:
    if type(interpolation) is not int or not 0 <= interpolation < len(_FILTERS):
        raise PipelineError(f"the interpolation must be a number from 0 to {len(_FILTERS) - 1}, not {interpolation!r}.")
    name, antialias = _FILTERS[interpolation]
    return {"interpolation": name, "antialias": antialias}


def _decode(rgb: Any = True) -> list[Op]:
    if not rgb:
        raise PipelineError("rgb is false, but images are always decoded to RGB. Set it to true.")
    return []


def _random_resized_crop(size: Any, scale: Any, ratio: Any, interpolation: Any, max_attempts: Any = 10) -> list[Op]:
    return [RandomResizedCrop(size, scale, ratio, **_filter(interpolation))]
