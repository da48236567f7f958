"""Bringing datasets to one task and one class list."""

from collections.abc import Sequence

from visgraft.core.errors import ConfigError, DataError, first_few
from visgraft.data.dataset import Dataset, Paired
from visgraft.data.formats.format import DataOptions, Splits
from visgraft.data.targets.class_column import spelling_key
from visgraft.data.targets.class_maps import ClassMaps
from visgraft.data.targets.legend import NOTHING, unlabelled_words
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.values import Values
from visgraft.data.views import Joined, Prefixed, Relabelled

# These are read with data.unlabelled, since it may also name values that have no class.
_OF_MASK_IMAGES = ("masks", "parquet", "webdataset", "")


def for_task(dataset: Dataset, task: str | None) -> Dataset:
    """The dataset with its targets as `task` takes them."""
    if dataset.truth is None or task in (None, dataset.task):
        return dataset
    if (truth := dataset.truth.as_task(str(task))) is None:
        raise DataError(
            f"{dataset.source} has {dataset.truth.noun}, so its task is {dataset.task} and cannot be {task}. "
            "Give data for that task, or leave --task out."
        )
    return Paired(dataset, truth, notes=dataset.notes)


def without_classes(splits: Splits, options: DataOptions) -> Splits:
    """The splits, with the pixels of the classes that are called `unlabelled` made so."""
    first = next((part for part in splits.values() if part.truth is not None), next(iter(splits.values())))
    if first.task != ClassMaps.task:
        raise ConfigError(f"data.unlabelled is set, but {first.source} is not read as masks. Leave the option out.")
    words = set(map(spelling_key, unlabelled_words(options.unlabelled))) - {NOTHING}
    kept = [name for name in first.classes if spelling_key(name) not in words]
    if kept != first.classes:
        return {split: Relabelled(part, kept) for split, part in splits.items()}
    if words and not options.names and first.format not in _OF_MASK_IMAGES:
        raise ConfigError(
            f"data.unlabelled names no class of {first.source}. Give one of {first_few(map(repr, first.classes))}."
        )
    return splits


def join_sources(sources: Sequence[tuple[str, Splits]], source: str) -> Splits:
    """Join named sources split by split, with classes matched by name. Each name goes before its source's keys.

    A source without splits counts as training data if another has splits.
    """
    parts = [(name, split, part) for name, splits in sources for split, part in splits.items() if len(part)]
    labelled = [part for _, _, part in parts if part.truth is not None]
    if labelled:
        task = Tags.task if any(part.task == Tags.task for part in labelled) else labelled[0].task
        classes = _common_classes(labelled)
        parts = [(name, split, Relabelled(for_task(part, task), classes)) for name, split, part in parts]
    has_splits = any(split for _, split, _ in parts)
    by_split: dict[str | None, list[Dataset]] = {}
    for name, split, part in parts:
        by_split.setdefault(split or ("train" if has_splits else None), []).append(Prefixed(part, f"{name}/"))
    for split, members in by_split.items():
        if bare := [part for part in members if part.truth is None and any(each.truth for each in members)]:
            if split != "test":
                raise DataError(f"{bare[0].source} has no labels, unlike the other data. Label it, or leave it out.")
            by_split[split] = [part for part in members if part not in bare]
            for part in by_split[split]:
                part.notes = [*part.notes, f"{bare[0].source}: left out the test split, which has no labels."]
    return {split: Joined(members, source) for split, members in by_split.items()}


def _common_classes(parts: Sequence[Dataset]) -> list[str]:
    """The first source's list if it has them all, since that may be numbered on purpose."""
    first = parts[0]
    names = list(first.classes)
    for part in parts[1:]:
        if isinstance(part.truth, Values):
            part.truth.respelt(names).require_names(names, part.source, first.source)
        else:
            taken = set(map(spelling_key, names))
            names += [name for name in part.classes if spelling_key(name) not in taken]
    return names if names == first.classes else sorted(names)
