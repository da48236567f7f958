"""A list of ops, run as one."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from visgraft.augment.backends import BACKENDS
from visgraft.augment.declared import build_ops, describe_ops
from visgraft.augment.engine import Engine, common_size
from visgraft.augment.explain import explain
from visgraft.augment.inputs import Images, checked_images
from visgraft.augment.mindspore import translate
from visgraft.augment.mixing import Mixing
from visgraft.augment.ops.compose import as_ops
from visgraft.augment.ops.scale import Normalize
from visgraft.augment.presets import IMAGENET_MEAN, IMAGENET_STD, standalone_entries
from visgraft.augment.stored import FORMAT_VERSION, reading, split_config, write_config
from visgraft.core.batch import Batch
from visgraft.core.checks import one_of, whole_number
from visgraft.core.errors import PipelineError
from visgraft.core.files import PathLike
from visgraft.core.padding import with_checked_map
from visgraft.core.sample import Sample

_LAYOUTS = ("nchw", "nhwc", "channels_last")
_DTYPES = ("float32", "float16", "bfloat16", "uint8")

Indices = Sequence[int] | None


class Pipeline:
    """Turns uint8 images of 1, 3 or 4 channels into one batch tensor. Each sample has its own draws.

    Args:
        ops: Applied in order. Without Rescale or Normalize, values stay on 0..255.
        backend: "numba" (fused CPU kernels), "torch" (any device), "triton" (CUDA), or "auto".
        layout: "nchw", "nhwc", or "channels_last", which is NCHW in shape and NHWC in memory.
        dtype: float32, float16, bfloat16 or uint8, as a torch dtype or its name.
    """

    def __init__(
        self,
        ops: Iterable[Any],
        backend: str = "auto",
        *,
        layout: str = "nchw",
        dtype: torch.dtype | str = torch.float32,
    ) -> None:
        self.ops = as_ops(ops)
        self.backend = one_of("backend", backend, BACKENDS, PipelineError)
        self.layout = one_of("layout", layout, _LAYOUTS, PipelineError)
        dtype_name = one_of("dtype", str(dtype).removeprefix("torch."), _DTYPES, PipelineError)
        self.dtype: torch.dtype = getattr(torch, dtype_name)
        self._engine = Engine(self.ops, self.backend, self.layout, self.dtype)
        # The dry run also finds a wrong op order now, not at the first batch.
        if self._engine.outline().rescaled and self.dtype == torch.uint8:
            raise PipelineError("uint8 output cannot hold the result of Rescale or Normalize. Use a float dtype.")

    @overload
    def __call__(self, images: Images, seed: int = 0, *, epoch: int = 0, indices: Indices = None) -> Tensor: ...
    @overload
    def __call__(
        self, images: Images, seed: int = 0, *, epoch: int = 0, indices: Indices = None, labels: Any
    ) -> tuple[Tensor, Tensor]: ...
    def __call__(
        self, images: Images, seed: int = 0, *, epoch: int = 0, indices: Indices = None, labels: Any = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Augment a uint8 NHWC array or tensor, or a list of HWC images. The result is on the images' device.

        The draws are a function of (seed, epoch, index), so the same call gives the same batch. `indices` are the
        images' places in their dataset, 0, 1, 2... by default; with them, any sample of a `Loader` can be rebuilt.
        With `labels` it returns (images, labels), and Mosaic, MixUp and CutMix make those soft.
        """
        engine, pixels = self._engine, checked_images(images)
        params = engine.draw(pixels, seed, epoch, _checked_key(seed, epoch, indices, len(pixels)))
        size = common_size(params, lambda position: f"image {position}")
        if labels is not None and (labels := torch.as_tensor(labels)).shape[:1] != (len(pixels),):
            raise PipelineError(f"there are {len(pixels)} images, but the labels have the shape {tuple(labels.shape)}.")
        mixing = Mixing.of(params)
        labels = mixing.labels(labels, size[0] * size[1])
        out = engine.allocate(len(pixels), pixels[0].shape[2], size, torch.device(pixels[0].device))
        engine.render(pixels, params.passes, params.scaling, out)
        mixing.apply(out)
        return engine.laid_out(out) if labels is None else (engine.laid_out(out), labels)

    def batch(
        self, samples: Sequence[Any], seed: int = 0, *, epoch: int = 0, indices: Indices = None, pad_multiple: int = 1
    ) -> Batch:
        """Augment Samples or images of any sizes on the CPU into a padded `Batch`. Their targets follow the pixels."""
        given = [each if isinstance(each, Sample) else Sample(str(at), each) for at, each in enumerate(samples)]
        images = checked_images([sample.image for sample in given])
        if not isinstance(images[0], np.ndarray):
            raise PipelineError(f"padded batches are made on the CPU, but the images are on {images[0].device}.")
        given = [replace(sample, image=np.asarray(image)) for sample, image in zip(given, images, strict=True)]
        return self._engine.padded_batch(
            [with_checked_map(sample, sample.image.shape[:2]) for sample in given],
            seed,
            epoch,
            _checked_key(seed, epoch, indices, len(given)),
            whole_number("pad_multiple", pad_multiple, 1, PipelineError),
        )

    def explain(self, device: torch.device | str = "cpu") -> str:
        """Which op runs where, and in how many passes, in a `Loader` that delivers unpadded batches to `device`."""
        return explain(self._engine, device)

    @classmethod
    def preset(
        cls,
        name: str,
        size: int | Sequence[int] | None = None,
        *,
        mean: float | Sequence[float] = IMAGENET_MEAN,
        std: float | Sequence[float] = IMAGENET_STD,
        backend: str = "auto",
        layout: str = "nchw",
        dtype: torch.dtype | str = torch.float32,
        **options: Any,
    ) -> "Pipeline":
        """A named recipe, with Normalize.

        Args:
            name: none, flip, default, imagenet, randaugment, trivialaugment, detr or evaluation.
            size: The output's side: 224, or for detr a shorter side of up to 800.
            **options: The preset's own, such as `interpolation`.
        """
        ops = build_ops(standalone_entries(name, options), {} if size is None else {"size": size})
        # After Normalize, an erased box has the mean colour.
        at = len(ops) - ops[-1].erases
        return cls([*ops[:at], Normalize(mean, std), *ops[at:]], backend, layout=layout, dtype=dtype)

    def to_config(self) -> dict[str, Any]:
        """Plain data from which `from_config` builds the same pipeline. A plain function has no such form."""
        options = {"backend": self.backend, "layout": self.layout, "dtype": str(self.dtype).removeprefix("torch.")}
        return {"format_version": FORMAT_VERSION, **options, "ops": describe_ops(self.ops)}

    @classmethod
    def from_config(cls, config: Any, *, trust_code: bool = False) -> "Pipeline":
        """Build from what `to_config` gave, or from a list of ops. Only `trust_code` lets it import what it names."""
        entries, options = split_config(config)
        return cls(build_ops(entries, {}, trust_code=trust_code), **options)

    def save(self, path: PathLike) -> None:
        """Write `to_config()` as JSON if the name ends in .json, and else as YAML."""
        config = self.to_config()
        self.from_config(config)  # A file that could not be read back is never written.
        write_config(config, path)

    @classmethod
    def load(cls, path: PathLike, *, trust_code: bool = False) -> "Pipeline":
        """`from_config` of a YAML or JSON file."""
        with reading(path) as config:
            return cls.from_config(config, trust_code=trust_code)

    @classmethod
    def from_mindspore(
        cls, path: Any, *, column: str | None = None, backend: str = "auto", dtype: torch.dtype | str | None = None
    ) -> "Pipeline":
        """The maps on the images of a MindSpore pipeline. The output has the layout and type that it has there.

        Args:
            path: The JSON file of `dataset.serialize` or of the offload form, or its parsed content.
            column: The column of the images, if it is not "image" and several have image ops.
            dtype: Another type for the output.
        """

        def build(document: Any) -> "Pipeline":
            ops, layout, own_dtype = translate(document, column)
            return cls(ops, backend, layout=layout, dtype=dtype or own_dtype)

        if not isinstance(path, str | os.PathLike):
            return build(path)
        with reading(path) as document:
            return build(document)

    def __repr__(self) -> str:
        return f"Pipeline({list(self.ops)}, backend={self.backend!r}, layout={self.layout!r}, dtype={self.dtype})"


def _checked_key(seed: int, epoch: int, indices: Indices, count: int) -> list[int]:
    whole_number("seed", seed, 0, PipelineError)
    whole_number("epoch", epoch, 0, PipelineError)
    places = np.arange(count) if indices is None else np.asarray(indices)
    if places.shape != (count,) or places.dtype.kind not in "iu":
        raise PipelineError(f"indices must be {count} whole numbers, one for each image, not {indices!r}.")
    return places.tolist()
