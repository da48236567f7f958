"""Data as `evaluate` reads it for a model that knows none of its images."""

from visgraft.data.formats.table import read_splits
from visgraft.data.open import part_for_evaluation, with_model_classes


def open_for_evaluation(data, classes, task=None, split=None):
    return with_model_classes(part_for_evaluation(read_splits(data, task, classes), split, 0.2, None), classes)
