"""A trained model, ready to predict and to be evaluated."""

from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from visgraft.core.batch import Batch
from visgraft.core.checks import whole_number
from visgraft.core.console import log
from visgraft.core.errors import ConfigError, DataError
from visgraft.core.figures import counted
from visgraft.core.files import PathLike, expanded
from visgraft.core.products import quick_products
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.screening import screen
from visgraft.inference.embeddings import features_file, write_features
from visgraft.inference.held_out import evaluation_data
from visgraft.inference.images import GivenImages
from visgraft.inference.output import files_in, is_table, pictures_in, predictions_file, write_results
from visgraft.loading.loader import Loader
from visgraft.models.embedding import embedder
from visgraft.models.file import without_classes
from visgraft.models.spec import ModelSpec
from visgraft.tasks.evaluate import evaluate, unpadded_batches
from visgraft.tasks.figures import Metrics
from visgraft.tasks.placement import place
from visgraft.tasks.presenter import PredictOptions, Result
from visgraft.tasks.table import task_named

Value = TypeVar("Value")


class Predictor:
    """A model with its preprocessing and classes. `load` makes it.

    Attributes:
        module: The `torch.nn.Module`, in eval mode.
        spec: Its description: `task`, `classes`, `preprocessing`, `pixel_rules`, and how it is built.
    """

    def __init__(
        self, module: nn.Module, spec: ModelSpec, device: torch.device, folder: Path | None, name: str = ""
    ) -> None:
        self.module, self.spec = module, spec
        self._device, self._folder, self._name = device, folder, name or spec.model
        self._task = task_named(spec.task)
        self._objective = self._task.objective(spec, module, self._task.framing(spec, module, place(module, device)))
        self._presenter = self._task.presenter(spec)

    def predict(self, images: Any, **options: Any) -> list[Any]:
        """The task's result for each image, such as a `Prediction` or `Detections`. `options` are those of `stream`.

        `images` are paths, folders, open files, Pillow images or uint8 arrays: one, a list, or a dataset of them.
        """
        return list(self.stream(images, **options))

    def rows(self, images: Any, *, top_k: int = 1, **options: Any) -> list[dict[str, object]]:
        """The rows that `visgraft predict` writes, as `pandas.DataFrame` takes them."""
        columns, results = (
            self._presenter.columns(self._options(top_k, None)),
            self.stream(images, top_k=top_k, **options),
        )
        return [dict(zip(columns, row, strict=True)) for result in results for row in result.as_rows()]

    def probabilities(self, images: Any, *, batch_size: int = 32, workers: int | None = None) -> NDArray[np.float32]:
        """Of a classifier or a model of tags: a row for each image, and a column for each of `spec.classes`."""
        self._require_classes()
        if (activation := self._presenter.probabilities) is None:
            raise ConfigError(f"a model whose task is {self.spec.task} has no row of probabilities. Use predict.")
        loader = self._loader(self._given(images), batch_size, workers, "raise")
        found = self._matrix(loader, lambda batch: activation(self._objective.outputs(self.module, batch)))
        return found.reshape(-1, len(self.spec.classes))

    def embed(self, images: Any, *, batch_size: int = 32, workers: int | None = None) -> NDArray[np.float32]:
        """A row of features for each image: what the model's head reads, or the output of a bare backbone."""
        return self._matrix(self._loader(self._given(images), batch_size, workers, "raise"), self._embedder())

    def write_embeddings(
        self,
        images: Any,
        out: PathLike,
        *,
        batch_size: int = 32,
        workers: int | None = None,
        on_error: str = "raise",
        overwrite: bool = False,
    ) -> None:
        """Write the arrays `paths` and `features` to an .npz file, atomically, without holding the features."""
        given = self._given(images)
        output, loader = (
            features_file(out, overwrite, given.paths()),
            self._loader(given, batch_size, workers, on_error),
        )
        if not len(loader.dataset):
            raise DataError("there is no image to embed. Give some files or folders.")
        write_features(output, loader.dataset.key_list(), self._row_batches(loader, self._embedder()))
        log.info("Wrote the features of %s to %s.", counted(len(loader.dataset), "image"), out)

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
            threshold: The least confidence at which a box or a tag is given. By default the model's own.
            on_error: "skip" leaves out damaged files.
        """
        options = self._options(top_k, threshold)
        return self._results(self._loader(self._given(images), batch_size, workers, on_error), options)

    def write(
        self,
        images: Any,
        out: PathLike | None = None,
        *,
        draw: PathLike | None = None,
        top_k: int = 1,
        threshold: float | None = None,
        overwrite: bool = False,
        **options: Any,
    ) -> None:
        """Write the results of `stream` to a .csv or .json file, atomically, or as CSV to standard output.

        For a segmenter, any other `out` is a folder, which gets a PNG for each image.
        With `draw`, each image is also saved in that folder, with its boxes or its mask.
        Without `overwrite`, only earlier predictions and pictures that nobody has changed are replaced.
        """
        columns = self._presenter.columns(self._options(top_k, threshold, draws=draw is not None))
        given = self._given(images)
        folder = out if "files" in self._presenter.predict_options and out is not None and not is_table(out) else None
        savers = [(save, expanded(path)) for save, path in ((files_in, folder), (pictures_in, draw)) if path]
        for _, path in savers:
            given.leave_out_drawings(path)
        output = None if folder else predictions_file(out, overwrite, given.paths())
        steps = [save(path, self._presenter, given, overwrite) for save, path in savers]
        results = self.stream(given, top_k=top_k, threshold=threshold, **options)
        for step in steps:
            results = step(results)
        if folder:
            log.info("Wrote %s to %s.", counted(sum(1 for _ in results), "mask"), folder)
        else:
            write_results(results, columns, output)

    def evaluate(
        self,
        data: Any,
        *,
        split: str | None = None,
        batch_size: int = 32,
        workers: int | None = None,
        on_error: str | None = None,
        world: World | None = None,
        **columns: str | int | Sequence[str | int] | None,
    ) -> Metrics:
        """The metrics on labelled `data`, whose classes are matched to the model's by name.

        By default it takes the data's val split, or else all of it. With a run folder, the images that the run
        was trained on are left out, unless `split` is "train", and its own data is read as the run read it.
        With the `world` of `visgraft.setup`, the processes share the work, and all get the result.
        """
        self._require_classes()
        dataset, on_error = evaluation_data(data, self.spec, self._folder, split, on_error, columns, workers, world)
        log.info("Evaluating on %s from %s.", counted(len(dataset), "image"), dataset.source)
        loader = self._loader(dataset, batch_size, workers, on_error, world)
        evaluation = evaluate(self._objective, self.module, loader, self._device, world)
        for values in evaluation.predictions.values():
            self._presenter.require_finite(values)
        for note in evaluation.notes:
            log.warning("%s", note)
        return evaluation.metrics

    def _require_classes(self) -> None:
        if not self.spec.classes:
            raise without_classes(self._name)

    def _given(self, images: Any) -> GivenImages:
        return images if isinstance(images, GivenImages) else GivenImages(images, self.spec.pixel_rules)

    def _embedder(self) -> Callable[[Batch], Tensor]:
        embed = embedder(self.module, self._objective.framing.example(self._device), bool(self.spec.classes))
        return lambda batch: embed(batch.images)

    def _matrix(self, loader: Loader, rows_of: Callable[[Batch], Tensor]) -> NDArray[np.float32]:
        matrix, filled = np.empty((0, 0), np.float32), 0
        for rows in self._row_batches(loader, rows_of):
            matrix = matrix if filled else np.empty((len(loader.dataset), rows.shape[1]), np.float32)
            matrix[filled : (filled := filled + len(rows))] = rows
        return matrix

    def _row_batches(self, loader: Loader, rows_of: Callable[[Batch], Tensor]) -> Iterator[NDArray[np.float32]]:
        for rows in self._for_each_batch(loader, "Running the model", lambda batch: rows_of(batch).cpu()):
            self._presenter.require_finite(rows)
            yield rows.numpy()

    def _options(self, top_k: int, threshold: float | None, *, draws: bool = False) -> PredictOptions:
        self._require_classes()
        given = {"top_k": top_k != 1, "threshold": threshold is not None, "draw": draws}
        for name in filter(given.get, given):
            if name not in self._presenter.predict_options:
                raise ConfigError(f"{name} does not apply to this model, whose task is {self.spec.task}. Leave it out.")
        if threshold is not None and not (isinstance(threshold, Real) and 0 <= threshold <= 1):
            raise ConfigError(f"threshold is {threshold!r}. Give a confidence from 0 to 1.")
        return PredictOptions(whole_number("top_k", top_k, 1), threshold)

    def _loader(
        self, dataset: Dataset, batch_size: int, workers: int | None, on_error: str, world: World | None = None
    ) -> Loader:
        if on_error != "raise":
            dataset, _ = screen(dataset, on_error, workers=workers)
        rank, processes = (world.rank, world.size) if world else (0, 1)
        if self._task.is_dense:  # It sees one image at a time, so a larger batch would only hold padding.
            batch_size = min(whole_number("batch_size", batch_size, 1), processes)
        return Loader(
            dataset, self._objective.framing.pipeline(), batch_size, shuffle=False, workers=workers, cache="off",
            pin_memory=self._device.type == "cuda", rank=rank, world_size=processes, pad=self._task.is_dense,
        )  # fmt: skip

    def _results(self, loader: Loader, options: PredictOptions) -> Iterator[Result]:
        def results_of(batch: Batch) -> Sequence[Result]:
            return self._presenter.results(self._objective.outputs(self.module, batch), batch, options)

        for results in self._for_each_batch(loader, "Predicting", results_of):
            yield from results

    def _for_each_batch(self, loader: Loader, title: str, work: Callable[[Batch], Value]) -> Iterator[Value]:
        self.module.eval()
        for _, batch in unpadded_batches(loader, self._device, title):
            with torch.no_grad(), quick_products(self._device):
                value = work(batch)
            yield value
