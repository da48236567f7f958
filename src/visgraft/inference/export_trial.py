"""Measures an export against its model on labelled images, and refuses one that has lost too much."""

import logging
import math
import statistics
import timeit
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from visgraft.core.console import log
from visgraft.core.errors import ConfigError, DataError, ModelError
from visgraft.core.figures import counted, figure
from visgraft.core.files import PathLike, expanded
from visgraft.data.dataset import Dataset
from visgraft.data.screening import examine
from visgraft.data.views import Subset
from visgraft.inference.held_out import evaluation_data
from visgraft.inference.load import OnnxPredictor, folder_of
from visgraft.inference.onnx_graph import INPUT, open_session, sealed
from visgraft.inference.onnx_model import onnx_model_of
from visgraft.inference.predictor import Predictor
from visgraft.models.spec import ModelSpec, describe_fault
from visgraft.runs.record import read_record
from visgraft.tasks.figures import Metric, Metrics
from visgraft.tasks.table import task_named

# A form that loses more than the first gives way to a more faithful one. No file may lose more than the second.
_SMALL_LOSS, _MOST_LOSS = 0.01, 0.02
_CALIBRATION_IMAGES = 64
_MOST_TURNS, _RUNS_A_TURN, _TIMING_SECONDS = 20, 4, 2.0


@dataclass(frozen=True)
class Change:
    """Of one metric, from the model to the file. An error has units, so its `loss` is a share of the model's."""

    name: str
    is_error: bool
    before: float
    after: float

    @property
    def loss(self) -> float:
        lost = (self.after - self.before) / max(self.before, 1e-30) if self.is_error else self.before - self.after
        # Rounded, so that one image of fifty is not a hair over 0.02.
        return math.inf if math.isnan(lost) else round(lost, 9)

    def __str__(self) -> str:
        change = f"{self.loss:+.1%}" if self.is_error else f"{0 - self.loss:+.4f}"
        return f"{self.name} {figure(self.after, 4)}, against the model's {figure(self.before, 4)} ({change})"


@dataclass(frozen=True)
class Measured:
    """`sizes`, in bytes, and `seconds`, for one image, are the file's and then the float32 file's."""

    form: str
    change: Change
    count: int
    sizes: tuple[int, int]
    seconds: tuple[float, float]

    def __str__(self) -> str:
        (size, full_size), (seconds, full_seconds) = self.sizes, self.seconds
        return (
            f"{self.form}\n"
            f"  size     {size / 1e6:.1f} MB, against {full_size / 1e6:.1f} in float32 ({size / full_size:.2f} of it)\n"
            f"  latency  {seconds * 1e3:.1f} ms an image on this CPU with {counted(torch.get_num_threads(), 'thread')}"
            f", against {full_seconds * 1e3:.1f} ({full_seconds / seconds:.2f}x the speed)\n"
            f"  score    {self.change} on {counted(self.count, 'image')}"
        )


class Trial:
    """It scores the model when it is made, so that a fault in the data shows before the slow part."""

    def __init__(self, source: PathLike, module: nn.Module, spec: ModelSpec, data: Any, precision: str) -> None:
        self._name, self._spec, self._precision, self._folder = str(source), spec, precision, folder_of(source)
        record = read_record(self._folder) if self._folder else None
        own = record.settings["data"] if record else {}
        self._trained_on = own.get("path")
        self._data = data if data is not None else self._own_data(own.get("val") or self._trained_on)
        task = task_named(spec.task)
        self._metric, self._pipeline = task.metrics[0], task.framing(spec, module).pipeline()
        # A predictor changes the memory layout of its module.
        self._before = Predictor(deepcopy(module), spec, torch.device("cpu"), self._folder).evaluate(self._data)
        if precision == "int8" and self._before["count"] < 1 / _MOST_LOSS:
            log.warning(
                "%d images cannot show a loss of %g. Measure on more with --data.", self._before["count"], _MOST_LOSS
            )
        with _quiet():
            self._scored = self._part(self._data, None)

    def best_file(self, model: Any) -> tuple[bytes, Measured]:
        """The quickest form of the float32 `ModelProto` that loses little, or else the one that loses least."""
        from visgraft.inference.quantise import forms

        tried: list[tuple[Change, str, bytes]] = []
        for form in forms(model, self._precision, self._calibration):
            log.info("Measuring the file with %s.", form.words)
            try:
                with _quiet():
                    change = self._change(content := sealed(form.build()))
            except (OSError, MemoryError, DataError):
                raise
            except Exception as error:  # The quantiser has no base class for what it cannot do.
                log.warning("the file does not work with %s: %s.", form.words, describe_fault(error))
                continue
            tried.append((change, form.words, content))
            if change.loss <= _SMALL_LOSS:
                break
            log.info("That gives %s.", change)
        fix = {"int8": " Try --precision fp16.", "fp16": " Use --precision fp32."}.get(self._precision, "")
        if not tried:
            raise ModelError(f"cannot export {self._name} in {self._precision}. Nothing was written.{fix}")
        change, words, content = min(tried, key=lambda each: each[0].loss)
        if change.loss > _MOST_LOSS:
            most = format(_MOST_LOSS, ".0%" if change.is_error else "g")
            raise ModelError(
                f"{self._name} in {self._precision} has {change} on {counted(self._before['count'], 'image')}, and "
                f"an export may lose at most {most}. Nothing was written.{fix}"
            )
        full = sealed(model)
        seconds = _latencies([content, full], self._inputs(self._scored, 1)[0])
        return content, Measured(words, change, self._before["count"], (len(content), len(full)), seconds)

    def _own_data(self, data: Any) -> Any:
        paths = [data] if isinstance(data, str) else data or []
        if missing := [each for each in paths if each != "demo" and not expanded(each).exists()]:
            reason = f"its run's are no longer at {missing[0]}"
        elif not paths:
            reason = "it has no run that names any"
        else:
            return data
        raise ConfigError(
            f"{self._name} in {self._precision} must be measured on labelled images, and {reason}. Pass --data DATA."
        )

    def _change(self, content: bytes) -> Change:
        name = f"{self._name} in {self._precision}"
        after = OnnxPredictor(*onnx_model_of(content, name), self._folder, name).evaluate(self._data)
        return _worst_change(self._metric, self._before, after)

    def _part(self, data: Any, split: str | None) -> Dataset:
        return evaluation_data(data, self._spec, self._folder, split, None, {})[0]

    def _calibration(self) -> list[NDArray[np.float32]]:
        """Training images of the data, or else of the run. Ranges fitted to scored images would flatter the file."""
        scored = examine(self._scored).digests
        for data in (self._data, self._trained_on):
            with suppress(DataError), _quiet():
                if data is not None:
                    some = _spread(self._part(data, "train"), 4 * _CALIBRATION_IMAGES)
                    if images := self._inputs(Subset(some, ~np.isin(examine(some).digests, scored))):
                        return images
        log.warning(
            "int8 convolutions need images besides those that are scored, so the file will be small but little "
            "quicker. Give --data that also has a train split."
        )
        return []

    def _inputs(self, dataset: Dataset, count: int = _CALIBRATION_IMAGES) -> list[NDArray[np.float32]]:
        """Batches of one, from all over the dataset."""
        some, found = _spread(dataset, _CALIBRATION_IMAGES), []
        for index in range(len(some)):
            with suppress(DataError):  # Scoring has dealt with the damaged images that count.
                found.append(self._pipeline([some.image(index)]).numpy().copy())
            if len(found) == count:
                break
        return found


def _spread(dataset: Dataset, most: int) -> Dataset:
    return Subset(dataset, np.linspace(0, len(dataset) - 1, min(most, len(dataset))).astype(np.intp))


def _worst_change(metric: Metric, before: Metrics, after: Metrics) -> Change:
    """Each target has its own units, and harm to a small one would vanish beside a large one."""
    name, targets = metric.name, before.get("per_target", {})
    pairs = {f"{name} of {each}": (targets[each], after["per_target"][each]) for each in targets if len(targets) > 1}
    changes = [
        Change(words, not metric.higher_is_better, old[name], new[name])
        for words, (old, new) in (pairs or {name: (before, after)}).items()
    ]
    # A target that the data never gives has no error to compare.
    return max([each for each in changes if not math.isnan(each.before)] or changes, key=lambda each: each.loss)


def _latencies(files: list[bytes], image: NDArray[np.float32]) -> tuple[float, float]:
    """The medians of two files. They take turns, so that other work on the machine slows both alike."""
    sessions = [open_session(each) for each in files]
    times: list[list[float]] = [[], []]
    for turn in range(_MOST_TURNS):
        if turn and sum(map(sum, times)) > _TIMING_SECONDS:
            break
        for session, own in zip(sessions, times, strict=True):
            session.run(None, {INPUT: image})  # The other file has just had the processor's caches.
            own += timeit.repeat(partial(session.run, None, {INPUT: image}), number=1, repeat=_RUNS_A_TURN)
    return statistics.median(times[0]), statistics.median(times[1])


@contextmanager
def _quiet() -> Iterator[None]:
    """Scoring the model has said all there is about the data, and the quantiser's advice is not for users."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    # The quantiser logs to the root, which would get a handler that stays if it had none.
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        logging.disable(before)
