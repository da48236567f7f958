"""Images of different sizes in one tensor, with their targets."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from numbers import Integral
from typing import Any

import numpy as np
import torch
from PIL import Image

from visgraft.core.batch import Batch
from visgraft.core.checks import whole_number
from visgraft.core.errors import ConfigError, DataError
from visgraft.core.sample import TARGET_FIELDS, UNLABELLED, Sample, box_count


def pad_images(images: Iterable[torch.Tensor], multiple: int = 1) -> Batch:
    """Put (channels, height, width) tensors at the top left of one tensor of zeros, whose sides divide by `multiple`.

    Grey among RGB images fills all three channels, and floats of several widths take the widest.
    Any other mixture is refused. The batch's keys are the positions "0", "1" and so on.
    """
    listed = list(images)
    return _pad(listed, [str(position) for position in range(len(listed))], multiple)


def collate(items: Sequence[Any], multiple: int = 1) -> Batch:
    """A `collate_fn` for a `DataLoader`, whose items are Samples, (image, target dict) or (image, label).

    An image is a (channels, height, width) tensor, a (height, width, channels) array or a Pillow image.
    Its values are not scaled. For another `multiple`, use `functools.partial(collate, multiple=128)`.
    """
    keys = [item.key if isinstance(item, Sample) else str(position) for position, item in enumerate(items)]
    parts = [_split(item, key) for item, key in zip(items, keys, strict=True)]
    batch = _pad([_planes(image, key) for (image, _, _), key in zip(parts, keys, strict=True)], keys, multiple)
    labels = _all_or_none([label for _, label, _ in parts], keys, "a label")
    targets = _all_or_none([target for _, _, target in parts], keys, "a target")
    maps = [
        with_checked_map(item, size).class_map if isinstance(item, Sample) else None
        for item, size in zip(items, batch.sizes.tolist(), strict=True)
    ]
    return replace(
        batch, labels=None if labels is None else stack_values(labels, "label", keys), targets=targets,
        class_maps=padded_maps(maps, keys, batch.images.shape[2:], partial(torch.empty, dtype=torch.int64)),
    )  # fmt: skip


def resize_masks(masks: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """Resize (..., height, width) masks of any type to `size`, by the nearest pixel centre. There may be none."""
    if not isinstance(masks, torch.Tensor) or masks.ndim < 2 or 0 in masks.shape[-2:]:
        raise DataError(f"masks must be a tensor of shape (..., height, width), not {_describe(masks)}.")
    if not hasattr(size, "__len__") or len(size) != 2:
        raise ConfigError(f"size must be (height, width), not {size!r}.")
    for axis, side in zip((-2, -1), size.tolist() if isinstance(size, torch.Tensor) else size, strict=True):
        length = whole_number("each side of size", side, 1)
        centres = 2 * torch.arange(length, device=masks.device) + 1
        masks = masks.index_select(axis, centres * masks.shape[axis] // (2 * length))
    return masks


def target_of(sample: Sample) -> dict[str, Any]:
    """A sample's entry in `Batch.targets`. Arrays become tensors, and `original_size` is that of `sample.image`."""
    count = box_count(sample)
    target: dict[str, Any] = {"original_size": tuple(sample.image.shape[:2])}
    if sample.boxes is not None:
        target["boxes"] = _tensor(sample.boxes).to(torch.float32).reshape(count, 4)
        # Grounding data may name its boxes by the caption alone.
        target["labels"] = _tensor([0] * count if sample.box_labels is None else sample.box_labels).to(torch.int64)
    if sample.masks is not None:
        target["masks"] = _tensor(sample.masks).to(torch.bool)
    if sample.tags is not None:
        target["tags"] = _tensor(sample.tags).to(torch.int64)
    target |= {name: value for name in ("text", "spans") if (value := getattr(sample, name)) is not None}
    for name, value in [*sample.extras.items(), *sample.box_extras.items()]:
        if name in TARGET_FIELDS or name in target:
            raise DataError(f"the sample {sample.key} has an extra called {name!r}, which is taken. Rename it.")
        target[name] = _tensor(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" else value
    return target


def with_checked_map(sample: Sample, size: Sequence[int]) -> Sample:
    """The sample with its class map, if it has one, as an array of signed numbers. `size` is that of its image."""
    if sample.class_map is None:
        return sample
    class_map = np.asarray(sample.class_map)
    if class_map.shape != tuple(size) or class_map.dtype.kind not in "biu":
        raise DataError(
            f"the class map of {sample.key} holds {class_map.dtype} in the shape {class_map.shape}, and its image is "
            f"{tuple(size)}. Give a whole number for each pixel: its class, or {UNLABELLED} where it is unlabelled."
        )
    return replace(sample, class_map=class_map if class_map.dtype.kind == "i" else class_map.astype(np.int64))


def padded_maps(
    maps: list[np.ndarray | None],
    keys: list[str],
    size: Sequence[int],
    empty: Callable[[tuple[int, ...]], torch.Tensor],
) -> torch.Tensor | None:
    """(count, *size) from `empty`, with each class map at the top left and the rest unlabelled. None without maps."""
    if (given := _all_or_none(maps, keys, "a class map")) is None:
        return None
    padded = empty((len(given), *size))
    for place, class_map in zip(padded.numpy(), given, strict=True):
        height, width = class_map.shape
        place[:height, :width] = class_map
        place[height:] = place[:height, width:] = UNLABELLED
    return padded


def padded_size(sizes: Iterable[Sequence[int]], multiple: int) -> tuple[int, int]:
    """The smallest (height, width) that holds each of `sizes` and divides by `multiple`."""
    height, width = (-(-max(sides) // multiple) * multiple for sides in zip((0, 0), *sizes, strict=True))
    return height, width


def padding_mask(sizes: Sequence[Sequence[int]], size: Sequence[int], device: Any = None) -> torch.Tensor:
    """bool (count, *size): True outside the top left corner that each of `sizes` fills."""
    mask = torch.ones((len(sizes), *size), dtype=torch.bool, device=device)
    for position, (height, width) in enumerate(sizes):
        mask[position, :height, :width] = False
    return mask


def stack_values(values: Sequence[Any], what: str, keys: Sequence[str]) -> torch.Tensor:
    """One tensor from each sample's number, array or tensor. Whole Python numbers become int64."""
    tensors: list[torch.Tensor] = []
    for value, key in zip(values, keys, strict=True):
        try:
            tensors.append(torch.tensor(int(value)) if isinstance(value, Integral) else _tensor(value))
        except (TypeError, ValueError, RuntimeError):
            raise DataError(f"the {what} of sample {key} is {value!r:.80}. Give a number or a tensor.") from None
        if tensors[-1].shape != tensors[0].shape:
            raise DataError(
                f"the {what} of sample {key} has the shape {tuple(tensors[-1].shape)}, but that of sample {keys[0]} "
                f"has {tuple(tensors[0].shape)}. Give them one shape."
            )
    return torch.stack(tensors)


def _pad(images: list[Any], keys: list[str], multiple: int) -> Batch:
    multiple = whole_number("multiple", multiple, 1)
    if not images:
        raise DataError("there are no images to pad. Give at least one.")
    for image, key in zip(images, keys, strict=True):
        _check_image(image, key, images[0], keys[0])
    sizes = [tuple(image.shape[1:]) for image in images]
    size = padded_size(sizes, multiple)
    dtype = reduce(torch.promote_types, (image.dtype for image in images))
    padded = torch.zeros((len(images), max(map(len, images)), *size), dtype=dtype, device=images[0].device)
    for position, (image, (height, width)) in enumerate(zip(images, sizes, strict=True)):
        padded[position, :, :height, :width] = image
    return Batch(padded, None, keys, torch.tensor(sizes), padding_mask=padding_mask(sizes, size, padded.device))


def _check_image(image: Any, key: str, first: torch.Tensor, first_key: str) -> None:
    if not isinstance(image, torch.Tensor) or image.ndim != 3 or not image.numel():
        raise DataError(f"image {key} is {_describe(image)}. Give a tensor of shape (channels, height, width).")
    if image.shape[2] in (1, 3) and len(image) > 16 and image.shape[1] > 16:
        raise DataError(f"image {key} is {_describe(image)}, so its channels seem last. Use permute(2, 0, 1).")
    if len(image) != len(first) and {len(image), len(first)} != {1, 3}:
        raise DataError(
            f"image {key} has {len(image)} channels and image {first_key} has {len(first)}. Convert them to RGB."
        )
    if image.dtype != first.dtype and not (image.is_floating_point() and first.is_floating_point()):
        raise DataError(
            f"image {key} is {image.dtype} and image {first_key} is {first.dtype}, so their values may be on "
            "different scales. Convert them to one type."
        )
    if image.device != first.device:
        raise DataError(f"image {key} is on {image.device} and image {first_key} on {first.device}. Use one device.")


def _split(item: Any, key: str) -> tuple[Any, Any, dict[str, Any] | None]:
    """An item's image, label and target."""
    if isinstance(item, Sample):
        described = item.boxes is not None or item.text is not None or item.masks is not None or item.extras
        label = item.label if item.values is None else _tensor(item.values).to(torch.float32)
        # A sample does not know how many tags there are, so its own go into its target.
        return item.image, label, target_of(item) if described or item.tags is not None else None
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise DataError(
            f"item {key} of the batch is {_describe(item)}. Give a Sample, (image, target dict) or (image, label)."
        )
    image, about = item
    return (image, None, dict(about)) if isinstance(about, Mapping) else (image, about, None)


def _planes(image: Any, key: str) -> Any:
    """Channels first, from an array or a Pillow image."""
    if isinstance(image, Image.Image):
        if image.mode not in ("L", "RGB"):
            raise DataError(f'image {key} has the Pillow mode {image.mode}. Give mode "RGB" or "L", or a tensor.')
        image = np.asarray(image)
    if not isinstance(image, np.ndarray) or image.ndim not in (2, 3):
        return image
    if image.ndim == 3 and len(image) in (1, 3) and image.shape[2] > 4:  # Already channels first.
        return _tensor(image)
    return _tensor(np.atleast_3d(image)).permute(2, 0, 1)


def _all_or_none(values: list[Any], keys: list[str], what: str) -> list[Any] | None:
    given = [value is not None for value in values]
    if any(given) and not all(given):
        raise DataError(
            f"sample {keys[given.index(True)]} has {what} and sample {keys[given.index(False)]} has none. "
            "Give every sample the same fields; an image without objects has boxes of shape (0, 4)."
        )
    return values if all(given) else None


def _tensor(value: Any) -> torch.Tensor:
    # torch cannot share the memory of a flipped or read-only array.
    if isinstance(value, np.ndarray) and (not value.flags.writeable or min(value.strides, default=0) < 0):
        value = value.copy()
    return torch.as_tensor(value)


def _describe(value: Any) -> str:
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    return f"a {type(value).__name__}{shape}"
