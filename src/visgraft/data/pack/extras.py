"""What a pack keeps of a sample beyond its label, boxes and caption."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from visgraft.core.console import log
from visgraft.core.errors import first_few
from visgraft.core.sample import Sample
from visgraft.data.dataset import Dataset
from visgraft.data.formats.in_memory.samples import AdaptedSamples
from visgraft.data.formats.tsv.labels import BOX_EXTRAS_KEY, EXTRAS_KEY
from visgraft.data.targets.annotation import Annotation
from visgraft.data.views import Relabelled, Subset


class ExtrasPacker:
    """Turns extras into JSON's types, and remembers the fields that have no such form."""

    def __init__(self) -> None:
        self._left_out: set[str] = set()

    def fields(self, extras: Mapping[str, Any], box_extras: Mapping[str, Any], masks: Any) -> dict[str, Any]:
        """The entries for a label. Arrays and tensors become lists."""
        if masks is not None:
            self._left_out.add("masks")
        plain = {EXTRAS_KEY: self._plain(extras), BOX_EXTRAS_KEY: self._plain(box_extras)}
        return {key: values for key, values in plain.items() if values}

    def warn(self, source: str) -> None:
        if self._left_out:
            names = first_few(sorted(self._left_out), 20)
            log.warning(
                "the pack of %s leaves out %s: it holds no masks of single objects, and only extras that JSON can.",
                source,
                names,
            )

    def _plain(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        plain = {}
        for name, value in fields.items():
            try:
                plain[name] = json.loads(json.dumps(value, default=lambda array: array.tolist()))
            except (AttributeError, TypeError, ValueError, RecursionError):
                self._left_out.add(name)
        return plain


def has_own_samples(dataset: Dataset) -> bool:
    """Whether a user's code makes the samples."""
    while isinstance(dataset, Subset | Relabelled):
        dataset = dataset.dataset
    return isinstance(dataset, AdaptedSamples)


def annotation_of(sample: Sample) -> Annotation:
    assert sample.boxes is not None
    assert sample.box_labels is not None
    boxes, (height, width, _) = sample.boxes, sample.image.shape
    unset = np.zeros(len(boxes), bool)
    return Annotation(
        boxes, sample.box_labels, crowd=unset, difficult=unset,
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(axis=1, dtype=np.float64), size=(height, width), text=sample.text,
        spans=None if sample.text is None else _plain_spans(sample.spans or [[] for _ in boxes]),
        extras=sample.extras, box_extras=sample.box_extras,
    )  # fmt: skip


def _plain_spans(spans: Any) -> list[list[tuple[int, int]]]:
    return [[(int(start), int(stop)) for start, stop in each] for each in spans]
