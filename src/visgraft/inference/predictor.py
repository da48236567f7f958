"""A trained model, ready to predict and to be evaluated."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from visgraft.core.batch import Batch
from visgraft.core.checks import one_of, whole_number
from visgraft.core.console import log
from visgraft.core.errors import ConfigError, DataError
from visgraft.core.figures import counted
from visgraft.core.files import PathLike, expanded
from visgraft.core.products import quick_products
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.screening import screen
from visgraft.data.views import Subset
from visgraft.inference.embeddings import features_file, write_features
from visgraft.inference.evaluation import Assessment, evaluation_files
from visgraft.inference.held_out import evaluation_data
from visgraft.inference.images import GivenImages, in_chunks, is_stream, readable
from visgraft.inference.job import Job
from visgraft.inference.neighbours import training_neighbours
from visgraft.inference.output import drawings_in, explanations_in, files_in, is_table, predictions_file
from visgraft.loading.loader import Loader
from visgraft.models.embedding import embedder, recorder
from visgraft.models.file import without_classes
from visgraft.models.spec import ModelSpec
from visgraft.tasks.evaluate import Watch, evaluate, unpadded_batches
from visgraft.tasks.explaining import Explainer
from visgraft.tasks.figures import Metrics
from visgraft.tasks.placement import place
from visgraft.tasks.presenter import PredictOptions, Result
from visgraft.tasks.review import Reviewed, Reviewer, watching
from visgraft.tasks.table import task_named
from visgraft.weights.checksum import checksum

Value = TypeVar("Value")
Work = Callable[[Batch], Sequence[Result]]

# The entry of `Presenter.predict_options` that an option goes with, where it has none of its own.
_OPTIONS = {"explain": "review"}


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

    def rows(self, images: Any, **options: Any) -> list[dict[str, object]]:
        """The rows that `visgraft predict` writes, as `pandas.DataFrame` takes them."""
        results = self.stream(images, **options)
        columns = self._columns(options.get("top_k", 1), options.get("review") or options.get("max_error"))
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
        review: bool = False,
        max_error: float | None = None,
        batch_size: int = 32,
        workers: int | None = None,
        on_error: str = "raise",
    ) -> Iterator[Any]:
        """Like `predict`, but yields each result when it is ready. A generator is drawn from a batch at a time.

        Args:
            top_k: How many labels a classifier gives.
            threshold: The least confidence at which a box or a tag is given. By default the model's own.
            review: Each result also has a `novelty` from 0 to 1, and a `review`: "unsure", "unfamiliar" or "".
            max_error: The share of wrong answers to allow among those that are not marked, 0.02 by default.
            on_error: "skip" leaves out damaged files.
        """
        work = self._predicting(top_k, threshold, review, max_error)
        if not is_stream(images):
            return self._results(self._loader(self._given(images), batch_size, workers, on_error), work)
        chunks = in_chunks(images, self.spec.pixel_rules, whole_number("batch_size", batch_size, 1))
        sound = (readable(each, one_of("on_error", on_error, ("raise", "skip")), workers) for each in chunks)
        return (each for part in sound for each in self._results(self._loader(part, batch_size, workers), work))

    def write(
        self,
        images: Any,
        out: PathLike | None = None,
        *,
        draw: PathLike | None = None,
        explain: PathLike | None = None,
        top_k: int = 1,
        threshold: float | None = None,
        review: bool = False,
        max_error: float | None = None,
        batch_size: int = 32,
        workers: int | None = None,
        on_error: str = "raise",
        overwrite: bool = False,
    ) -> None:
        """Write the results of `stream` to a .csv or .json file, atomically, or as CSV to standard output.

        For a segmenter, any other `out` is a folder, which gets a PNG for each image.
        After an interruption, the same call goes on where it stopped.
        With `draw`, each image is also saved in that folder, with its boxes or its mask.
        With `explain`, that folder gets a picture of where the model looked, beside the nearest training images.
        Without `overwrite`, only earlier predictions and pictures that nobody has changed are replaced.
        """
        self._require_options(draw=draw is not None, explain=explain is not None)
        work, given = self._predicting(top_k, threshold, review, max_error), self._given(images)
        presenter, columns = self._presenter, self._columns(top_k, review or max_error)
        has_files = "files" in presenter.predict_options and out is not None and not is_table(out)
        folder, draw, explain = (expanded(each) if each else None for each in (has_files and out, draw, explain))
        for path in filter(None, (folder, draw, explain)):
            given.leave_out_drawings(path)
        output = None if folder else predictions_file(out, overwrite, given.paths())
        savers = [files_in(folder, presenter, given, overwrite)] if folder else []
        if draw:
            savers.append(drawings_in(draw, presenter, given, overwrite))
        if explain:
            savers.append(explanations_in(explain, self._explainer(), columns, given, overwrite))
        sound, skipped = (given, []) if on_error == "raise" else screen(given, on_error, workers=workers)
        job = Job(
            given, sound.indices.tolist() if isinstance(sound, Subset) else range(len(given)), skipped, savers,
            lambda some: self._results(self._loader(some, batch_size, workers), work), overwrite,
        )  # fmt: skip
        options = (columns, threshold, max_error, draw, explain, output and output.path.suffix.lower())
        if output:
            job.to_file(output, columns, (self._identity(), options))
        elif folder:
            job.to_folder(folder, (self._identity(), options))
        else:
            job.to_standard_output(columns)

    def evaluate(
        self,
        data: Any,
        *,
        split: str | None = None,
        out: PathLike | None = None,
        max_error: float | None = None,
        batch_size: int = 32,
        workers: int | None = None,
        on_error: str | None = None,
        overwrite: bool = False,
        world: World | None = None,
        **columns: str | int | Sequence[str | int] | None,
    ) -> Metrics:
        """The metrics on labelled `data`, whose classes are matched to the model's by name.

        By default it takes the data's val split, or else all of it. The images that the model was trained on are left
        out, unless `split` is "train". With a run folder, its own data is read as the run read it.
        The folder `out` gets report.html and predictions.csv. With `max_error`, the result's `review` tests that limit.
        With the `world` of `visgraft.setup`, the processes share the work, and all get the result.
        """
        self._require_classes()
        on_main = world.on_main if world else lambda work: work()
        files = None if out is None else on_main(lambda: evaluation_files(out, overwrite))
        dataset, on_error = evaluation_data(data, self.spec, self._folder, split, on_error, columns, workers, world)
        log.info("Evaluating on %s from %s.", counted(len(dataset), "image"), dataset.source)
        loader = self._loader(dataset, batch_size, workers, on_error, world)
        has_use = self.spec.familiar and (files or len(dataset.classes) > len(self.spec.classes))
        reviewer = Reviewer(self.spec, max_error, self._name) if has_use or max_error is not None else None
        watch = [self._watch(reviewer)] if reviewer else []
        evaluation = evaluate(self._objective, self.module, loader, self._device, world, *watch)
        for values in evaluation.predictions.values():
            self._presenter.require_finite(values)
        found = Assessment.of(self._presenter, loader.dataset, evaluation, reviewer, max_error is not None)
        for note in (*found.cautions, *evaluation.notes):
            log.warning("%s", note)
        if files:
            report, rows = files
            on_main(lambda: found.write(report, rows, self._name, self._explainer()))
            log.info("Wrote %s and %s.", report.path, rows.path)
        return found.metrics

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

    def _require_options(self, **given: object) -> None:
        self._require_classes()
        for name in filter(given.get, given):
            if _OPTIONS.get(name, name) not in self._presenter.predict_options:
                raise ConfigError(f"{name} does not apply to this model, whose task is {self.spec.task}. Leave it out.")

    def _columns(self, top_k: int, review: object) -> list[str]:
        own, added = self._presenter.columns(PredictOptions(top_k)), Reviewed.COLUMNS * bool(review)
        return [*(f"{name} ({self._presenter.noun[0]})" if name in added else name for name in own), *added]

    def _predicting(self, top_k: int, threshold: float | None, review: bool, max_error: float | None) -> Work:
        review = review or max_error is not None
        self._require_options(top_k=top_k != 1, threshold=threshold is not None, review=review)
        if threshold is not None and not (isinstance(threshold, Real) and 0 <= threshold <= 1):
            raise ConfigError(f"threshold is {threshold!r}. Give a confidence from 0 to 1.")
        options, presenter = PredictOptions(whole_number("top_k", top_k, 1), threshold), self._presenter
        if not review:
            return lambda batch: presenter.results(self._objective.outputs(self.module, batch), batch, options)
        if threshold is not None:
            raise ConfigError("a review knows the errors only at the model's own thresholds. Leave out threshold.")
        watch = self._watch(reviewer := Reviewer(self.spec, max_error, self._name))

        def reviewed(batch: Batch) -> list[Reviewed]:
            outputs, noted = watch(partial(self._objective.outputs, self.module, batch), batch.images)
            marks = reviewer.marks(noted, presenter.confidences(outputs))
            return list(map(Reviewed, presenter.results(outputs, batch, options), *marks))

        return reviewed

    def _watch(self, reviewer: Reviewer) -> Watch:
        return partial(watching, recorder(self.module, self._objective.framing.example(self._device)), reviewer.centres)

    def _explainer(self) -> Explainer:
        neighbours = None if self._task.is_dense else training_neighbours(self.spec, self._folder)
        return Explainer(self.module, self._objective, self._presenter, self._device, neighbours)

    def _identity(self) -> object:
        """Whatever of the model decides its results. An exported file has no tensors, but a checksum."""
        tensors = {name: each.cpu() for name, each in self.module.state_dict().items() if isinstance(each, Tensor)}
        return self.spec, checksum(tensors) if tensors else getattr(self.module, "checksum", None)

    def _loader(
        self,
        dataset: Dataset,
        batch_size: int,
        workers: int | None,
        on_error: str = "raise",
        world: World | None = None,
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

    def _results(self, loader: Loader, work: Work) -> Iterator[Result]:
        for results in self._for_each_batch(loader, "Predicting", work):
            yield from results

    def _for_each_batch(self, loader: Loader, title: str, work: Callable[[Batch], Value]) -> Iterator[Value]:
        self.module.eval()
        for _, batch in unpadded_batches(loader, self._device, title):
            with torch.no_grad(), quick_products(self._device):
                value = work(batch)
            yield value
