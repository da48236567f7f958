"""How an image becomes a model's input, with or without a user's ops."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from visgraft.augment import CenterCrop, Normalize, Pipeline, Rescale, Resize, SingleChannel
from visgraft.augment.declared import build_ops
from visgraft.augment.ops.base import Op
from visgraft.config.schema import image_size_of
from visgraft.core.errors import ConfigError, ModelError
from visgraft.models.channels import with_channels
from visgraft.models.detector_processors import resized
from visgraft.models.input_sizes import nearest_sizes
from visgraft.models.spec import Preprocessing
from visgraft.tasks.published_ops import CropOrFill, CropRoundingDown, ResizeAsProcessor, ResizeToCover, ResizeToFit

Sides = dict[str, int]

ONE_SIDE = "a detector's image_size is the shorter side of its images. Give one number."


def checked_size(given: object) -> int | tuple[int, int]:
    """An `image_size` that was given outside the settings."""
    try:
        size = image_size_of(None if isinstance(given, bool) else given)
    except ValueError as error:
        raise ConfigError(f"image_size is {given!r}: it {error}.") from None
    return size if isinstance(size, int) else (size[0], size[1])


@dataclass(frozen=True)
class Framing:
    """With `pads`, batches are padded. `channels` and the memory `layout` are those that the model takes."""

    preprocessing: Preprocessing
    pads: bool = False
    channels: int = 3
    layout: str = "nchw"

    @property
    def normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and the std."""
        fitting = with_channels(self.preprocessing, 1) if self.channels == 1 else self.preprocessing
        return fitting.mean, fitting.std

    @property
    def fill(self) -> list[int] | None:
        """The colour around an image that is smaller than the crop, unless it is black."""
        is_filled = self.preprocessing.crop_mode == "border"
        return [round(255 * value) for value in self.normalisation[0]] if is_filled else None

    def at_side(self, side: int) -> Self:
        """For squares of another side, or, where images keep their shape, for another shorter side."""
        present = self.preprocessing
        return replace(self, preprocessing=resized(present, side) if self.pads else replace(present, size=(side, side)))

    def at_size(self, size: int | tuple[int, int]) -> Self:
        """As `at_side`, or for that height and width."""
        if isinstance(size, int):
            return self.at_side(size)
        if self.pads:
            raise ConfigError(ONE_SIDE)
        return replace(self, preprocessing=replace(self.preprocessing, size=size))

    def scaled(self, factor: float, multiple: int = 1) -> Self:
        """The same shape with sides about `factor` times as long, in the model's `size_multiple`."""
        height, width = self.preprocessing.size
        size = nearest_sizes(height * width * factor**2, width / height, multiple)[0]
        if height == width:
            size = (max(round(height * factor / multiple), 1) * multiple,) * 2
        return replace(self, preprocessing=replace(self.preprocessing, size=size))

    def ops(self, augment: Sequence[str | Mapping[str, object]]) -> list[Op]:
        """Those of `augment` alone. Where they state no size or interpolation, they take the model's."""
        return build_ops(augment, self._op_defaults())

    def pipeline(self, augment: Sequence[str | Mapping[str, object]] = ()) -> Pipeline:
        """The ops of `augment` with the model's normalisation. Unless one resizes, evaluation's framing comes first."""
        if self.channels not in (1, 3):
            raise ModelError(
                f"the model takes {self.channels} channels, and images are read with 3. Build it for 3 or 1."
            )
        ops = self.ops(augment)
        if any(op.scales for op in ops):
            raise ConfigError("leave Normalize and Rescale out of `augment`: the model's own normalisation is added.")
        if not any(op.resizes for op in ops):
            is_cropped = self.geometry()[1] is None or any(op.crops for op in ops)
            ops = [self._resize(), *([] if is_cropped else [self._crop()]), *ops]
        # Erasing fills with the mean colour or with noise, so it comes after the normalisation.
        at = next((position for position, op in enumerate(ops) if op.erases), len(ops))
        grey = [SingleChannel()] if self.channels == 1 else []
        return Pipeline([*grey, *ops[:at], Rescale(), Normalize(*self.normalisation), *ops[at:]], layout=self.layout)

    def geometry(self) -> tuple[Sides, Sides | None]:
        """Evaluation's resize and crop, in pixels, so that no other program has to round as we do."""
        height, width = self.preprocessing.size
        if self.preprocessing.crop_mode == "bounded":
            return {"shorter_side": height, "max_longer_side": width}, None
        if self.preprocessing.keeps_shape:
            return {"max_height": height, "max_width": width} if self.preprocessing.crop_mode == "within" else {}, None
        size = {"height": height, "width": width}
        if self.pads or self.preprocessing.is_whole:
            return size, None
        enlarged = {name: math.floor(side / self.preprocessing.crop_fraction) for name, side in size.items()}
        if self.preprocessing.crop_mode == "squash":
            return enlarged, size
        if self.preprocessing.crop_mode == "border":
            return {f"fit_{name}": side for name, side in enlarged.items()}, size
        if height == width:
            return {"shorter_side": enlarged["height"]}, size
        return {f"min_{name}": side for name, side in enlarged.items()}, size

    def example(self, device: torch.device | str) -> torch.Tensor:
        """A batch of one image, which is always the same and draws on no generator."""
        shape = (1, self.channels, *self.preprocessing.size)
        return torch.arange(math.prod(shape), device=device).sin().view(shape)

    def _op_defaults(self) -> dict[str, object]:
        size, is_bounded = self.preprocessing.size, self.preprocessing.keeps_shape
        sizes = {"size": size[0], "max_size": size[1]} if is_bounded else {"size": size}
        return {**sizes, "interpolation": self._filter}

    @property
    def _filter(self) -> str:
        """The ops' "nearest" is torch's, which is half a pixel off Pillow's."""
        return self.preprocessing.interpolation.replace("nearest", "nearest-exact")

    def _crop(self) -> Op:
        if self.fill:
            return CropOrFill(self.preprocessing.size, self.fill)
        return (CropRoundingDown if self.preprocessing.crop_rounding else CenterCrop)(self.preprocessing.size)

    def _resize(self) -> Op:
        interpolation = self._filter
        own = self.preprocessing
        if own.keeps_shape and (own.crop_mode != "bounded" or own.round_down_to):
            return ResizeAsProcessor(own)
        match self.geometry()[0]:
            case {"shorter_side": side, **more}:
                return Resize(side, interpolation, max_size=more.get("max_longer_side"))
            case {"min_height": height, "min_width": width}:
                return ResizeToCover((height, width), interpolation)
            case {"fit_height": height, "fit_width": width}:
                return ResizeToFit((height, width), interpolation)
            case sides:
                return Resize((sides["height"], sides["width"]), interpolation)
