"""Which columns of shards hold the targets and the splits."""

import re
from collections.abc import Sequence

from visgraft.core.errors import DataError, first_few, suggest
from visgraft.data.formats.delimited.layout import name_words
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.masks.rules import WORD, says_mask
from visgraft.data.formats.shards.shard import Shard
from visgraft.data.targets.class_maps import ClassMaps

ROWS_TRIED = 200

# These match the last part of a column's name, in lower case and with spaces between its words.
CLASS_NAME = re.compile(r"cls|(class|category|label)( ?(id|idx|index|name))?|classes|categories|labels|species|breed")
_LABEL_NAME = re.compile(rf"{CLASS_NAME.pattern}|targets?|tags?")
_BOX_NAME = re.compile(r"(b ?|bounding ?)?box(es|s)?")
_NEVER_A_TARGET = re.compile(
    r"(.* )?(id|idx|index|key|uid|fold|seed|width|height|size|time|timestamp|weight)"
    r"|index level.*|is (train|val|test).*|split|partition"
)
_CAPTION_WORDS = 4


def last_name(column: str) -> str:
    return name_words(column.rpartition(".")[2])


def is_label_name(column: str) -> bool:
    return bool(_LABEL_NAME.fullmatch(last_name(column)))


def is_mask_name(column: str) -> bool:
    return any(map(says_mask, WORD.findall(column.lower())))


def box_columns(shard: Shard) -> list[str]:
    """The columns with a list of boxes in each row."""
    return [
        column
        for column in shard.columns
        if _BOX_NAME.fullmatch(last_name(column))
        and not any(isinstance(cell, list) and cell and not isinstance(cell[0], list) for cell in _tried(shard, column))
    ]


def named_columns(shard: Shard, names: str | Sequence[str]) -> list[str]:
    """The columns that an option names. On a command line, commas separate several."""
    if isinstance(names, str):
        names = [names] if names in shard.columns else [name.strip() for name in names.split(",")]
    boxes = {column.rpartition(".")[0]: column for column in box_columns(shard)}
    spellings = {**boxes, **{column.casefold(): column for column in shard.columns}, **{c: c for c in shard.columns}}
    spellings |= {name: name for name in shard.other_images}
    for name in names:
        if name not in spellings and name.casefold() not in spellings:
            raise DataError(f"{shard.path} has no column {name!r}.{suggest(name, shard.columns)} {_listing(shard)}")
    return [spellings.get(name) or spellings[name.casefold()] for name in names]


def target_columns(shard: Shard, options: DataOptions, taken: Sequence[str], notes: list[str]) -> list[str]:
    """The columns of the targets, as the first shard shows them. Empty if it has only images."""
    if options.label_column:
        return named_columns(shard, options.label_column)
    if options.task == ClassMaps.task and shard.other_images:
        return [_mask_column(shard, options)]
    free = [column for column in shard.columns if column not in taken]
    if options.task == "regress" and options.names and set(options.names) <= set(free):
        return list(options.names)
    boxes = box_columns(shard)
    if boxes and options.task == "detect":
        return [_only(shard, boxes)]
    # A list inside a struct tells of objects, and not of the image.
    inner = [each for each in free if "." in each and any(isinstance(cell, list) for cell in _tried(shard, each))]
    whole = [column for column in free if column not in boxes and column not in inner]
    labels = _label_columns(shard, whole, options)
    if boxes and options.task is None:
        if any(not isinstance(cell, list) for column in labels for cell in _tried(shard, column)):
            raise DataError(
                f"{shard.path} has both boxes, in {boxes[0]!r}, and labels of whole images, in {labels[0]!r}. "
                "Pass --task detect for the boxes, or --task classify for the labels."
            )
        return [_only(shard, boxes)]
    chosen = [_one_label(shard, labels, options)] if labels else _by_content(shard, whole, options)
    if boxes and not chosen:
        return boxes[:1]
    if not chosen and shard.other_images:
        return [_mask_column(shard, options)]
    if not chosen and (rest := [column for column in free if not _NEVER_A_TARGET.fullmatch(last_name(column))]):
        hint = " It has captions, which no task here can use." if any(_is_caption(shard, each) for each in rest) else ""
        raise DataError(
            f"{shard.path} has no label column.{hint} {_listing(shard)} Name one with the label_column option."
        )
    others = [column for column in (*labels, *shard.other_images) if column not in chosen]
    if chosen and (others or not (labels or chosen == ["txt"])):
        unused = f", and not {first_few(map(repr, others))}" if others else ""
        notes.append(
            f"{shard.path}: taking {first_few(map(repr, chosen), 8)} as the targets{unused}. "
            "The label_column option names others."
        )
    return chosen


def _label_columns(shard: Shard, columns: list[str], options: DataOptions) -> list[str]:
    """Those that are declared as classes, or called so."""
    labels = [column for column in columns if shard.columns[column] or is_label_name(column)]
    if options.task == "regress":
        return [
            column
            for column in labels
            if not shard.columns[column]
            if re.fullmatch("(label|target)s?", last_name(column))
            or any(isinstance(cell, float) for cell in _tried(shard, column))
        ]
    return labels


def _one_label(shard: Shard, labels: list[str], options: DataOptions) -> str:
    """Columns that differ are the user's to choose between, unless a model's names or the task tell."""
    is_list = {column: any(isinstance(cell, list) for cell in _tried(shard, column)) for column in labels}
    known = set(options.names)
    for preferred in (
        [column for column in labels if known and set(shard.columns[column] or ()) & known],
        [column for column in labels if options.task and is_list[column] == (options.task == "multilabel")],
        [column for column in labels if column.casefold() in ("label", "labels", "cls")],
    ):
        labels = [column for column in labels if column in preferred] or labels
    if len(labels) > 1:
        # Of a number and a name for the same thing, the name.
        cells = [list(map(repr, shard.cells(column))) for column in labels]
        if {len(set(each)) for each in cells} == {len(set(zip(*cells, strict=True)))}:
            return max(labels, key=lambda each: (each == "cls", isinstance(next(iter(_tried(shard, each)), 0), str)))
    return "cls" if "cls" in labels else _only(shard, labels)


def _by_content(shard: Shard, columns: list[str], options: DataOptions) -> list[str]:
    if bare := [column for column in columns if column in ("txt", "text", "json") and not _is_caption(shard, column)]:
        return bare[:1]
    tried = {each: _tried(shard, each) for each in columns if not _NEVER_A_TARGET.fullmatch(last_name(each))}
    numbers = [each for each, cells in tried.items() if cells and all(isinstance(cell, int | float) for cell in cells)]
    flags = [column for column in numbers if set(tried[column]) <= {-1, 0, 1}]
    floats = [each for each in numbers if each not in flags and any(isinstance(cell, float) for cell in tried[each])]
    if options.task == "regress":
        return floats or [column for column in numbers if column not in flags and not is_label_name(column)]
    if len(flags) > 1 and (options.task or not floats):
        return flags
    # What is measured of a captioned image, such as a similarity, is no target.
    is_plain = options.task is None and len(flags) < 2 and not any(_is_caption(shard, each) for each in tried)
    return floats if is_plain and not shard.other_images else []


def _is_caption(shard: Shard, column: str) -> bool:
    texts = [cell for cell in _tried(shard, column) if isinstance(cell, str)]
    distinct = set(texts)
    return 2 * len(distinct) > len(texts) > 0 and 2 * sum(
        len(each.split()) >= _CAPTION_WORDS for each in distinct
    ) > len(distinct)


def _tried(shard: Shard, column: str) -> list[object]:
    return [cell for cell in shard.cells(column, ROWS_TRIED) if cell is not None]


def _only(shard: Shard, columns: list[str]) -> str:
    if len(columns) > 1:
        raise DataError(
            f"{shard.path} has several columns that could hold the labels, and they differ: "
            f"{first_few(map(repr, columns), 8)}. Choose one with the label_column option."
        )
    return columns[0]


def _mask_column(shard: Shard, options: DataOptions) -> str:
    named = [each for each in shard.other_images if is_mask_name(each)]
    if options.task != ClassMaps.task and (options.task or not named):
        raise DataError(
            f"{shard.path} has a second image for each sample, {shard.other_images[0]!r}. If that is a mask, pass "
            f"--task {ClassMaps.task}. If another column has labels, name it with the label_column option."
        )
    return _only(shard, named or shard.other_images)


def _listing(shard: Shard) -> str:
    return f"Beside its images it has {first_few(map(repr, shard.columns), 12) or 'nothing'}."
