"""Files that speak of many images of a folder, and may mean that its subfolders are not the classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from pathlib import PurePosixPath

from visgraft.core.errors import DataError, first_few
from visgraft.data.formats.delimited.layout import read_text_lines
from visgraft.data.formats.format import NO_OPTIONS, DataFormat, DataOptions
from visgraft.data.formats.label_table.in_folder import TABLE_SUFFIXES, holds_predictions
from visgraft.data.formats.label_table.submission import is_submission
from visgraft.data.formats.mentions import Contents, Mention, are_many
from visgraft.data.formats.reading import Reading, read_at
from visgraft.data.splits import split_name
from visgraft.data.targets.boxes import Boxes
from visgraft.data.targets.class_column import spelling_key

# Tables whose text cannot be searched.
_CLOSED_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".feather", ".mat")
_LINES_TRIED = 1000
_OF_LABELS = re.compile("(?i)label|anno|truth|metadata")
_CHECKSUM_OR_ADDRESS = re.compile(r"[0-9a-fA-F]{32,}|\w+://\S+")


def require_no_other_labels(
    reading: Reading,
    contents: Contents,
    formats: Sequence[DataFormat],
    options: DataOptions,
    weighed: tuple[str, ...] = (),
) -> None:
    """Raise if a file that the folder's reading leaves says more of many images than their folders do.

    `weighed` are the endings of the files that another reading has been made of, and that has agreed or been ruled out.
    """
    if options.format or options.version == 1 or not reading.leaves_files:
        return
    if not reading.can_train:
        _require_legible_tables(contents)
        return
    if set(classes := next(iter(reading.splits.values())).classes) <= set(options.names):
        return
    root, are_parts = contents.root, _are_numbered_parts(classes)
    folders = f"pass --format folder if the folders ({first_few(classes)}) are the classes."
    for file in (each for each in contents.files if each.lower().endswith(_CLOSED_SUFFIXES)):
        if are_parts or _OF_LABELS.search(PurePosixPath(file).stem):
            raise DataError(f"{root / file} may hold the labels. Save it as CSV and give that file, or {folders}")
    files = [file for file in contents.texts if file not in reading.lists and not file.lower().endswith(weighed)]
    parts = [part for part in reading.splits.values() if part.truth is not None and files]
    label_of = {part.key(row): part.truth.text(row) or "" for part in parts if part.truth for row in range(len(part))}
    for file in files:
        found = [each for each in contents.mentions(file) if not each.key or each.key in label_of]
        if not are_many(found, len(label_of)):
            continue
        if is_submission(root / file):
            _require_no_test_class(contents, file, found, label_of)
            continue
        if (_is_of_one_class(file, found, label_of) and not are_parts) or _holds_answers(contents, file):
            continue
        of_boxes = [each for each in formats if each.tasks == (Boxes.task,)]
        has_boxes = any(not each.fault for each in read_at(root / file, of_boxes, NO_OPTIONS))
        says_more = _says_more(found, label_of, are_parts=are_parts, has_splits=None not in reading.splits)
        if says_more or (has_boxes and options.task in (None, Boxes.task)):
            can_open = has_boxes or file.lower().endswith(TABLE_SUFFIXES)
            use = "give that file" if can_open else "save them as a CSV table with the columns path and label"
            raise DataError(
                f"{root / file} names many of the images, and is not read with their folders. If it has their labels "
                f"or splits, {use}. Else {folders}"
            )


def _require_legible_tables(contents: Contents) -> None:
    """Where the folders teach nothing, a table that was passed over for its encoding is the reason."""
    for file in (each for each in contents.texts if each.lower().endswith(TABLE_SUFFIXES)):
        try:
            list(islice(read_text_lines(contents.root / file), _LINES_TRIED))
        except DataError as fault:
            if are_many([each for each in contents.mentions(file) if each.cells], len(contents.images)):
                raise DataError(f"{fault} If it holds no labels, pass --format folder.") from fault


def _are_numbered_parts(classes: Collection[str]) -> bool:
    """As the parts of a large download, or cameras, are. A bare number, n01440764 or class_3 is a class."""
    shapes = {re.sub(r"\d+", "0", name) for name in classes}
    return len(shapes) == 1 and not re.fullmatch(r"(?i)(class|label|[a-z])?[\W_]*0", shapes.pop())


def _is_of_one_class(file: str, found: Sequence[Mention], label_of: Mapping[str, str]) -> bool:
    """Whether a file lies with the images of one class, or of a split without class folders, and names no others."""
    folder = file.removesuffix(PurePosixPath(file).name)
    homes = {key.rpartition("/")[0] for key in label_of if key.startswith(folder)}
    return len(homes) == 1 and all(key.startswith(folder) for key, _ in found if key)


def _holds_answers(contents: Contents, file: str) -> bool:
    if file.lower().endswith(TABLE_SUFFIXES) and holds_predictions(contents.root / file, NO_OPTIONS):
        return True
    return any('"confidence"' in line for line in contents.lines(file)[:20])


def _require_no_test_class(
    contents: Contents, file: str, found: Sequence[Mention], label_of: Mapping[str, str]
) -> None:
    labels = Counter(label_of[key] for key, _ in found if key)
    if len(labels) == 1 and 2 * labels.total() > Counter(label_of.values())[name := next(iter(labels))]:
        raise DataError(
            f"{contents.root / file} asks for the labels of the images in {name}, which would be a class. Move that "
            "folder away, or pass --format folder if it is one."
        )


def _says_more(found: Sequence[Mention], label_of: Mapping[str, str], *, are_parts: bool, has_splits: bool) -> bool:
    """False for a bare list, checksums, and a file that repeats the classes."""
    records = _words(found)
    # The last record also has what closes the file.
    if all(record == records[0] for record in records[:-1]):
        return False
    splits = {split_name(word) for record in records for word in record} - {None}
    if are_parts or (len(splits) > 1 and not has_splits):
        return True
    labelled = [(label_of[key], cells, words) for (key, cells), words in zip(found, records, strict=True) if key]
    if 2 * len(labelled) < len(found):
        return True
    if all(spelling_key(label) in map(spelling_key, (*cells, *words)) for label, cells, words in labelled):
        return False
    # A class may go by another name or by a number: some place in the record must then tell the classes apart.
    pairs = defaultdict(list)
    for label, _, words in labelled:
        for place, word in enumerate(reversed(words)):
            pairs[place].append((label, word))
    return not any(len(each) == len(labelled) and _is_one_to_one(set(each)) for each in pairs.values())


def _words(found: Sequence[Mention]) -> list[list[str]]:
    """Those of each record, without checksums, addresses and the rows' numbers."""
    records = [_CHECKSUM_OR_ADDRESS.sub("", " ".join(cells)).split() for _, cells in found]
    are_counted = any(all(each[:1] == [str(row)] for row, each in enumerate(records[:-1], first)) for first in (0, 1))
    return [each[are_counted:] for each in records]


def _is_one_to_one(pairs: Collection[tuple[str, str]]) -> bool:
    return len(pairs) == len({label for label, _ in pairs}) == len({word for _, word in pairs}) > 1
