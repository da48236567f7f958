"""`visgraft.load`: a trained model, ready to predict and to be evaluated."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from visgraft.core.checks import whole_number
from visgraft.core.console import log, progress
from visgraft.core.devices import pick_device
from visgraft.core.errors import DataError, ModelError
from visgraft.core.files import PathLike
from visgraft.data.dataset import Dataset
from visgraft.data.open import open_for_evaluation, open_splits
from visgraft.data.screening import screen
from visgraft.inference.images import GivenImages
from visgraft.loading.loader import Loader
from visgraft.models.file import read_model
from visgraft.models.spec import ModelSpec
from visgraft.runs.record import read_record
from visgraft.tasks.classify import Classification
from visgraft.tasks.placement import place


@dataclass(frozen=True)
class Prediction:
    """`path` is "image 0", "image 1"... for images in memory. `top` has the likeliest (label, confidence) pairs."""

    path: str
    label: str
    confidence: float
    top: list[tuple[str, float]]


def load(model: PathLike, *, device: str | torch.device = "auto", trust_code: bool = False) -> "Predictor":
    """Open a run folder, a model file or "hf:org/name".

    A file that names code of its own, such as "package.module:factory", opens only with `trust_code`.
    """
    chosen = pick_device(device)
    module, spec = read_model(model, trust_code=trust_code)
    path = Path(model).expanduser()
    record = read_record(path if path.is_dir() else path.parent) if path.exists() else None
    return Predictor(module, spec, chosen, record.settings["data"] if record else {})


class Predictor:
    """A model with its preprocessing and classes. `load` makes it.

    Attributes:
        module: The `torch.nn.Module`, in eval mode.
        spec: Its description: `classes`, `preprocessing`, and how it is built.
    """

    def __init__(self, module: nn.Module, spec: ModelSpec, device: torch.device, trained_on: dict[str, Any]) -> None:
        self.module, self.spec = module, spec
        self._device, self._trained_on = device, trained_on
        self._task = Classification(spec, layout=place(module, device))

    def predict(self, images: Any, **options: Any) -> list[Prediction]:
        """Classify files, folders, Pillow images or uint8 arrays: one, or a list. `options` are those of `stream`."""
        return list(self.stream(images, **options))

    def stream(
        self,
        images: Any,
        *,
        top_k: int = 1,
        batch_size: int = 32,
        workers: int | None = None,
        on_error: str = "raise",
    ) -> Iterator[Prediction]:
        """Like `predict`, but yields each result when it is ready. `on_error="skip"` leaves out damaged files."""
        top_k = min(whole_number("top_k", top_k, 1), len(self.spec.classes))
        return self._predictions(self._loader(GivenImages(images), batch_size, workers, on_error), top_k)

    def evaluate(
        self,
        data: Any,
        *,
        split: str | None = None,
        batch_size: int = 32,
        workers: int | None = None,
        on_error: str | None = None,
        **columns: str | None,
    ) -> dict[str, Any]:
        """The metrics on labelled `data`, whose classes are matched to the model's by name.

        By default it takes the data's val split, or else all of it. Given the very data that a run was trained on,
        it reads it as the run did, and takes only the part that the run held out.
        """
        options: dict[str, Any] = {}
        if self._is_training_data(data):
            options = {name: self._trained_on[name] for name in self._trained_on if name.endswith("_column")}
            options["val_fraction"] = self._trained_on["val_fraction"]
            on_error = on_error or self._trained_on["on_error"]
            if split is None and not self._trained_on["val"]:
                data = open_splits(data, **(options | columns))[1]
                options = columns = {}
        dataset = open_for_evaluation(data, self.spec.classes, split=split, **(options | columns))
        if dataset.labels is None:
            raise DataError(f"{dataset.source} has boxes, but the model is a classifier. Give class folders.")
        log.info("Evaluating on %d images from %s.", len(dataset), dataset.source)
        loader = self._loader(dataset, batch_size, workers, on_error or "raise")
        evaluation = self._task.evaluate(self.module, loader, None, self._device)
        self._require_finite(torch.tensor(evaluation.predictions["confidences"]))
        return evaluation.metrics

    def _is_training_data(self, data: Any) -> bool:
        known = self._trained_on.get("path")
        return bool(known) and isinstance(data, str | Path) and Path(data).resolve() == Path(str(known)).resolve()

    def _loader(self, dataset: Dataset, batch_size: int, workers: int | None, on_error: str) -> Loader:
        if on_error != "raise":
            dataset, _ = screen(dataset, on_error, workers=workers)
        pipeline, pinned = self._task.evaluation_pipeline(), self._device.type == "cuda"
        return Loader(dataset, pipeline, batch_size, shuffle=False, workers=workers, cache="off", pin_memory=pinned)

    def _predictions(self, loader: Loader, top_k: int) -> Iterator[Prediction]:
        self.module.eval()
        with progress("Predicting", len(loader.dataset)) as advance:
            for batch in loader.epoch(0):
                with torch.no_grad():
                    scores = self._task.outputs(self.module, batch.images.to(self._device, non_blocking=True))
                confidences, labels = scores.softmax(dim=1).cpu().topk(top_k)
                self._require_finite(confidences)
                for key, row_labels, row in zip(batch.keys, labels.tolist(), confidences.tolist(), strict=True):
                    top = [(self.spec.classes[label], value) for label, value in zip(row_labels, row, strict=True)]
                    yield Prediction(key, *top[0], top)
                advance(len(batch))

    def _require_finite(self, confidences: torch.Tensor) -> None:
        if not confidences.isfinite().all():
            raise ModelError(f"this {self.spec.model} gives scores that are not finite. Its weights are damaged.")
