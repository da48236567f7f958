"""`visgraft.load`: a trained model, ready to predict and to be evaluated."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import nn

from visgraft.core.checks import whole_number
from visgraft.core.console import log, progress
from visgraft.core.devices import pick_device
from visgraft.core.errors import ConfigError, DataError, ModelError
from visgraft.core.files import PathLike, expanded
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.screening import screen
from visgraft.inference.held_out import evaluation_data
from visgraft.inference.images import GivenImages
from visgraft.loading.loader import Loader
from visgraft.models.detectors import resized
from visgraft.models.file import read_model
from visgraft.models.spec import ModelSpec
from visgraft.models.trial import require_size
from visgraft.tasks.classify import Classification
from visgraft.tasks.detect import Detection
from visgraft.tasks.placement import place

_DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class Prediction:
    """`path` is "image 0", "image 1"... for images in memory. `top` has the likeliest (label, confidence) pairs."""

    path: str
    label: str
    confidence: float
    top: list[tuple[str, float]]


@dataclass(frozen=True)
class Box:
    """One object. `box` is x1, y1, x2, y2 in the pixels of the upright photo."""

    label: str
    confidence: float
    box: tuple[float, ...]


@dataclass(frozen=True)
class Detections:
    """What a detector finds in one image, from the likeliest down. The size is that of the upright photo."""

    path: str
    width: int
    height: int
    boxes: list[Box]


def load(
    model: PathLike, *, device: str | torch.device = "auto", image_size: int | None = None, trust_code: bool = False
) -> "Predictor":
    """Open a run folder, a model file or "hf:org/name".

    `image_size` replaces the model's own: a classifier's side, or a detector's shorter side.
    A file that names code of its own, such as "package.module:factory", opens only with `trust_code`.
    """
    chosen = pick_device(device)
    module, spec = read_model(model, trust_code=trust_code)
    if image_size is not None:
        spec = _at_size(module, spec, whole_number("image_size", image_size, 1))
    path = expanded(model)
    return Predictor(module, spec, chosen, path if path.is_dir() else path.parent if path.exists() else None)


def _at_size(module: nn.Module, spec: ModelSpec, side: int) -> ModelSpec:
    own = spec.preprocessing
    preprocessing = resized(own, side) if spec.task == "detect" else replace(own, size=(side, side))
    require_size(module, spec.model, len(own.mean), side)
    return replace(spec, preprocessing=preprocessing)


class Predictor:
    """A model with its preprocessing and classes. `load` makes it.

    Attributes:
        module: The `torch.nn.Module`, in eval mode.
        spec: Its description: `classes`, `preprocessing`, and how it is built.
    """

    def __init__(self, module: nn.Module, spec: ModelSpec, device: torch.device, folder: Path | None) -> None:
        self.module, self.spec = module, spec
        self._device, self._folder = device, folder
        layout = place(module, device)
        self._task: Classification | Detection = (
            Detection(spec, module, layout=layout) if spec.task == "detect" else Classification(spec, layout=layout)
        )

    def predict(self, images: Any, **options: Any) -> list[Any]:
        """A `Prediction`, or a detector's `Detections`, for each image. `options` are those of `stream`.

        `images` are files, folders, Pillow images or uint8 arrays: one, or a list.
        """
        return list(self.stream(images, **options))

    def stream(
        self,
        images: Any,
        *,
        top_k: int = 1,
        threshold: float | None = None,
        batch_size: int = 32,
        workers: int | None = None,
        on_error: str = "raise",
    ) -> Iterator[Any]:
        """Like `predict`, but yields each result when it is ready.

        Args:
            top_k: How many labels a classifier gives.
            threshold: The least confidence at which a detector gives a box; 0.5 by default.
            on_error: "skip" leaves out damaged files.
        """
        if isinstance(self._task, Detection):
            if top_k != 1:
                raise ConfigError("top_k is for classifiers, and this model is a detector. Use threshold.")
            threshold = _DEFAULT_THRESHOLD if threshold is None else threshold
            if not isinstance(threshold, Real) or not 0 <= threshold <= 1:
                raise ConfigError(f"threshold is {threshold!r}. Give a confidence from 0 to 1.")
            loader = self._loader(GivenImages(images), batch_size, workers, on_error)
            return self._detections(self._task, loader, threshold)
        if threshold is not None:
            raise ConfigError("threshold is for detectors, and this model is a classifier. Leave it out.")
        top_k = min(whole_number("top_k", top_k, 1), len(self.spec.classes))
        return self._predictions(self._task, self._loader(GivenImages(images), batch_size, workers, on_error), top_k)

    def evaluate(
        self,
        data: Any,
        *,
        split: str | None = None,
        batch_size: int = 32,
        workers: int | None = None,
        on_error: str | None = None,
        world: World | None = None,
        **columns: str | None,
    ) -> dict[str, Any]:
        """The metrics on labelled `data`, whose classes are matched to the model's by name.

        By default it takes the data's val split, or else all of it. Given the very data that a run was trained on,
        it reads it as the run did, and takes only the part that the run held out.
        With the `world` of `visgraft.setup`, the processes share the work, and all get the result.
        """
        dataset, on_error = evaluation_data(data, self.spec.classes, self._folder, split, on_error, columns)
        if self.spec.task == "detect":
            if dataset.labels is not None:
                raise DataError(f"{dataset.source} has no boxes, but the model is a detector. Give COCO or VOC data.")
        elif dataset.labels is None:
            raise DataError(f"{dataset.source} has boxes, but the model is a classifier. Give class folders.")
        log.info("Evaluating on %d images from %s.", len(dataset), dataset.source)
        loader = self._loader(dataset, batch_size, workers, on_error, world)
        evaluation = self._task.evaluate(self.module, loader, world, self._device)
        self._require_finite(evaluation.predictions["confidences"])
        return evaluation.metrics

    def _loader(
        self, dataset: Dataset, batch_size: int, workers: int | None, on_error: str, world: World | None = None
    ) -> Loader:
        if on_error != "raise":
            dataset, _ = screen(dataset, on_error, workers=workers)
        rank, processes = (world.rank, world.size) if world else (0, 1)
        is_detector = self.spec.task == "detect"
        if is_detector:  # It sees one image at a time, so a larger batch would only hold padding.
            batch_size = min(whole_number("batch_size", batch_size, 1), processes)
        return Loader(
            dataset, self._task.evaluation_pipeline(), batch_size, shuffle=False, workers=workers, cache="off",
            pin_memory=self._device.type == "cuda", rank=rank, world_size=processes, pad=is_detector,
        )  # fmt: skip

    def _detections(self, task: Detection, loader: Loader, threshold: float) -> Iterator[Detections]:
        self.module.eval()
        with progress("Predicting", len(loader.dataset)) as advance:
            for batch in loader.epoch(0):
                results = task.detect(self.module, batch.to(self._device, non_blocking=True))
                for key, target, found in zip(batch.keys, batch.targets or (), results, strict=True):
                    self._require_finite(found["confidences"])
                    rows = zip(*(found[name].tolist() for name in ("box_labels", "confidences", "boxes")), strict=True)
                    boxes = [Box(self.spec.classes[label], value, tuple(box)) for label, value, box in rows]
                    height, width = target["original_size"]
                    yield Detections(key, width, height, [box for box in boxes if box.confidence >= threshold])
                advance(len(batch))

    def _predictions(self, task: Classification, loader: Loader, top_k: int) -> Iterator[Prediction]:
        self.module.eval()
        with progress("Predicting", len(loader.dataset)) as advance:
            for batch in loader.epoch(0):
                with torch.no_grad():
                    scores = task.outputs(self.module, batch.images.to(self._device, non_blocking=True))
                confidences, labels = scores.softmax(dim=1).cpu().topk(top_k)
                self._require_finite(confidences)
                for key, row_labels, row in zip(batch.keys, labels.tolist(), confidences.tolist(), strict=True):
                    top = [(self.spec.classes[label], value) for label, value in zip(row_labels, row, strict=True)]
                    yield Prediction(key, *top[0], top)
                advance(len(batch))

    def _require_finite(self, confidences: Any) -> None:
        if not torch.as_tensor(confidences).isfinite().all():
            raise ModelError(f"this {self.spec.model} gives scores that are not finite. Its weights are damaged.")
