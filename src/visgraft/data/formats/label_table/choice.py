"""Which columns of a label table hold the targets, and of which kind they are."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from visgraft.core.errors import DataError
from visgraft.data.formats.csv_out import unguard
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.delimited.layout import missing_column, plain_name
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.label_table.flags import flag_share, is_one_hot, unlabelled_column
from visgraft.data.formats.label_table.headers import (
    CLASS_NAME,
    ENDS_AS_LABEL,
    NEVER_A_TARGET,
    TAG_LIST,
    header_words,
)
from visgraft.data.formats.label_table.kinds import (
    are_codes,
    are_whole,
    columns_of_flags,
    columns_of_numbers,
    is_bookkeeping,
    is_plural,
    looks_like_names,
    looks_like_tags,
    with_numbered,
)
from visgraft.data.formats.label_table.numbers import number_counts
from visgraft.data.formats.label_table.readers import (
    Reader,
    class_cells,
    flag_columns,
    tag_cells,
    value_columns,
)
from visgraft.data.formats.label_table.submission import asked_columns
from visgraft.data.formats.label_table.tag_lists import holds_tags, split_tags
from visgraft.data.formats.label_table.vectors import vector_reader
from visgraft.data.images.images import Images
from visgraft.data.targets.class_column import FEW_CLASSES, look_like_classes
from visgraft.data.targets.targets import Targets

TASKS = ("classify", "multilabel", "regress")

_ROWS_TRIED = 100


@dataclass(frozen=True)
class Choice:
    """`listed` has tags that count even if no row has them. The column `unlabelled` marks rows without a label."""

    columns: list[int]
    read: Reader
    notes: Sequence[str] = ()
    listed: Sequence[str] = ()
    unlabelled: int | None = None

    def targets(self, cells: Cells, rows: list[int], options: DataOptions) -> Targets:
        part = cells.part(rows, self.columns)
        return tag_cells(part, options, self.listed) if self.listed else self.read(part, options)


def choose_targets(cells: Cells, images: Images, options: DataOptions, taken: Sequence[int]) -> Choice:
    """`images` has one for each row. The columns of the paths and the splits are `taken`."""
    return _apart_from_unlabelled(cells, _choose(cells, images, options, taken))


def same_targets(cells: Cells, taken: Sequence[int], first: Cells, choice: Choice) -> Choice | None:
    """The choice that was made for the `first` table, if this one has such columns. Classes may come and go."""
    free = {column: plain_name(cells.name(column)) for column in cells.columns if column not in taken}
    wanted = [plain_name(first.name(column)) for column in choice.columns]
    columns = [column for column, name in free.items() if name in wanted]
    if choice.read is flag_columns and columns:
        known = {plain_name(first.name(column)) for column in first.columns if column != choice.unlabelled}
        columns += columns_of_flags(cells, [column for column, name in free.items() if name not in known])
    elif len(columns) != len(wanted):
        return None
    return _apart_from_unlabelled(cells, Choice(columns, choice.read, listed=choice.listed))


def _apart_from_unlabelled(cells: Cells, choice: Choice) -> Choice:
    if choice.read is not flag_columns or (column := unlabelled_column(cells, choice.columns)) is None:
        return choice
    return replace(choice, columns=[each for each in choice.columns if each != column], unlabelled=column)


def _choose(cells: Cells, images: Images, options: DataOptions, taken: Sequence[int]) -> Choice:
    layout, task = cells.layout, options.task
    free = [column for column in cells.columns if column not in taken]
    tag_lists = [column for column in free if TAG_LIST.fullmatch(header_words(cells, column))]
    likeliest = layout.label or tag_lists or [column for column in free if not is_bookkeeping(cells, column)]
    if len(likeliest) == 1 and (reader := vector_reader(cells, likeliest[0], options)):
        return Choice(likeliest, reader)
    if options.label_column:
        return _from_named(cells, layout.label, layout.label_count, options)
    if task in (None, "multilabel") and (listed := predicted_tags(cells, free)):
        return Choice([1], tag_cells, listed=listed)
    if not layout.label and (asked := asked_columns(cells, free)):
        return _from_form(cells, asked, options)
    # Its classes may have any name, even "target" or "id".
    flags = [column for column in free if flag_share(cells.columns[column]) == 1]
    is_possible = task != "regress" and options.version > 1 and len(flags) > 2 and set(layout.label) <= set(flags)
    if is_possible and is_one_hot(cells, flags):
        return Choice(flags, flag_columns)
    if task == "regress":
        return _choose_values(cells, images, options, free)
    if not layout.label and not tag_lists and (column := _called_a_label(cells, free, task)) is not None:
        return _noted(cells, free, [column], _from_label(cells, column, task).read)
    if task == "multilabel":
        return _choose_tags(cells, free, tag_lists)
    if layout.label:
        choice = _from_label(cells, _label_column(cells, layout.label), task)
        return choice if task else _among_its_like(cells, images, options, free, choice)
    if tag_lists:
        return Choice([_label_column(cells, tag_lists)], class_cells if task else tag_cells)
    return _from_other_columns(cells, images, options, free)


def _called_a_label(cells: Cells, free: list[int], task: str | None) -> int | None:
    """The one column of words with a name such as "Finding Labels". Columns of flags go before one of classes."""
    named = [column for column in free if ENDS_AS_LABEL.fullmatch(header_words(cells, column))]
    flags = columns_of_flags(cells, free)
    texts = [each for each in named if each not in flags and number_counts(cells.columns[each]) is None]
    if len(texts) != 1 or not any(cells.columns[texts[0]]):
        return None
    return texts[0] if len(flags) < 2 or task == "classify" or looks_like_tags(cells, texts[0]) else None


def _among_its_like(cells: Cells, images: Images, options: DataOptions, free: list[int], choice: Choice) -> Choice:
    """A column called `label` or `target` may be one of several flags, or of several values."""
    (column,) = choice.columns
    if choice.read is value_columns:
        numbers = list(columns_of_numbers(cells, images, free))
        return _noted(cells, free, with_numbered(cells, column, numbers), value_columns)
    flags = [each for each in columns_of_flags(cells, free) if flag_share(cells.columns[each]) == 1]
    if options.version == 1 or column not in flags or len(flags) == 1 or asked_columns(cells, free) == [column]:
        return choice
    # Beside other facts about the image, more flags are likely to be such facts too.
    if len(flags) > 2 and all(each in flags or is_bookkeeping(cells, each) for each in free):
        raise DataError(
            f"the task of {cells.table} is unclear: {cells.listed(flags)} all say yes or no. Pass --task multilabel "
            f"for a tag each, or --task classify for {cells.listed([column])} alone."
        )
    note = f"{cells.table}: taking {cells.listed([column])} alone as the classes."
    return replace(choice, notes=[f"{note} For a tag each of {cells.listed(flags)}, pass --task multilabel."])


def _from_form(cells: Cells, columns: list[int], options: DataOptions) -> Choice:
    """The columns that a competition asks for. Many whole numbers are a score, unless they are called ids."""
    numbers = number_counts(cells.columns[columns[0]])
    is_open = options.task is None and len(columns) == 1 and not is_bookkeeping(cells, columns[0])
    if is_open and numbers and are_whole(numbers) and len(numbers) > FEW_CLASSES:
        raise _say_which(cells, columns, "regress", "classify")
    return _from_named(cells, columns, len(columns), options)


def _from_named(cells: Cells, columns: list[int], count: int, options: DataOptions) -> Choice:
    """`count` names led to these columns."""
    task = options.task
    if count == 1:
        columns = [_label_column(cells, columns)]
    are_flags = all(flag_share(cells.columns[column]) > 0.5 or not any(cells.columns[column]) for column in columns)
    if task == "regress":
        return Choice(columns, value_columns)
    if len(columns) == 1 and not (task == "multilabel" and are_flags):
        return _from_label(cells, columns[0], task)
    if task or are_flags:
        return Choice(columns, flag_columns)
    numbers = [number_counts(cells.columns[column]) for column in columns]
    if all(each is not None and are_whole(each) for each in numbers):
        raise _say_which(cells, columns)
    return Choice(columns, value_columns)


def _from_label(cells: Cells, column: int, task: str | None) -> Choice:
    """One column that is known to hold the targets."""
    if task is not None:
        return Choice([column], tag_cells if task == "multilabel" else class_cells)
    texts, name = cells.columns[column], header_words(cells, column)
    tags = bool(TAG_LIST.fullmatch(name)) or holds_tags(texts, is_plural=is_plural(cells, column))
    numbers = None if CLASS_NAME.fullmatch(name) else number_counts(texts)
    # "1,2" is two tags or one number.
    has_lists = numbers is None or is_plural(cells, column) or any(text.count(",") > 1 or " " in text for text in texts)
    if tags and (has_lists or not any("," in text for text in texts)):
        return Choice([column], tag_cells)
    if numbers is None and tags is None:
        raise _say_which(cells, [column], "classify", "multilabel")
    if numbers is None or are_codes(texts) or (are_whole(numbers) and look_like_classes(numbers)):
        return Choice([column], class_cells)
    if are_whole(numbers):
        raise _say_which(cells, [column], "regress", "classify")
    if tags:
        raise _say_which(cells, [column], "regress", "multilabel")
    return Choice([_value_column(cells, cells.layout.label or [column])], value_columns)


def _from_other_columns(cells: Cells, images: Images, options: DataOptions, free: list[int]) -> Choice:
    """A table with no column of a usual name, when the task is classify or not given."""
    flags = columns_of_flags(cells, free)
    numbers = columns_of_numbers(cells, images, free)
    # Small counts are often 0 and 1 as well.
    counts = [column for column in flags if set(numbers.get(column, ())) - {-1, 0, 1}]
    flags = [column for column in flags if column not in counts or flag_share(cells.columns[column]) > 0.85]
    values = [column for column in numbers if column not in flags]
    if len(flags) > 1 and (options.task or not values):
        return _noted(cells, free, flags, flag_columns)
    candidates = sorted([*flags, *values])
    rest = [column for column in free if column not in candidates]
    lists = [] if options.task else [column for column in rest if looks_like_tags(cells, column)]
    texts = [column for column in rest if column in lists or looks_like_names(cells, column)]
    if len(texts) == 1 and not candidates:
        return _noted(cells, free, texts, tag_cells if lists else class_cells)
    if len(lists) == 1 and values and not flags:
        raise _say_which(cells, [*lists, *values], "multilabel", "regress")
    if texts and not options.task:
        raise missing_column(cells.table, cells.layout.header, "label")
    all_whole = all(map(are_whole, numbers.values()))
    if len(candidates) == 1 and all_whole:
        if options.task or (candidates == values and look_like_classes(numbers[values[0]], strictly=True)):
            return _noted(cells, free, candidates, class_cells)
        if flags and len(set(cells.columns[flags[0]])) == 2:
            return _noted(cells, free, flags, flag_columns if "" in cells.columns[flags[0]] else class_cells)
        raise _say_which(
            cells, candidates, "regress", "multilabel" if looks_like_tags(cells, candidates[0]) else "classify"
        )
    if not candidates or options.task:
        hint = f" To predict the numbers in {cells.listed(values)}, pass --task regress." if values else ""
        raise missing_column(cells.table, cells.layout.header, "label", hint=hint)
    if len(flags) > 1:
        raise _say_which(cells, candidates, "multilabel", "regress")
    if all_whole:
        raise _say_which(cells, candidates)
    return _noted(cells, free, list(numbers), value_columns)


def _choose_values(cells: Cells, images: Images, options: DataOptions, free: list[int]) -> Choice:
    wanted = set(map(plain_name, options.names))
    known = [column for column in free if plain_name(cells.name(column)) in wanted]
    if known:
        return Choice(known, value_columns)
    numbers = columns_of_numbers(cells, images, free)
    labels = [column for column in cells.layout.label if not CLASS_NAME.fullmatch(header_words(cells, column))]
    labels = [column for column in labels if column in numbers]
    others = [column for column in numbers if column not in cells.layout.label]
    if labels and others and are_whole(numbers[labels[0]]) and len(numbers[labels[0]]) <= FEW_CLASSES:
        raise cells.ambiguous("label", [*labels, *others])
    if labels or others:
        return _noted(
            cells, free, with_numbered(cells, _value_column(cells, labels), others) if labels else others, value_columns
        )
    # The reader names the first cell that is no number.
    rest = cells.layout.label or [column for column in free if not is_bookkeeping(cells, column)]
    if not cells.layout.label and len(rest) != 1:
        raise missing_column(cells.table, cells.layout.header, "label", hint=" No column holds numbers to regress.")
    return Choice(rest[:1], value_columns)


def _choose_tags(cells: Cells, free: list[int], tag_lists: list[int]) -> Choice:
    labels = cells.layout.label
    if any(holds_tags(cells.columns[column], is_plural=True) for column in labels):
        return Choice([_label_column(cells, labels)], tag_cells)
    if tag_lists:
        return Choice([_label_column(cells, tag_lists)], tag_cells)
    flags = columns_of_flags(cells, free)
    if len(flags) > 1 and (others := [column for column in labels if column not in flags]):
        raise cells.ambiguous("label", [*others, *flags])
    if len(flags) > 1 or (flags and not labels):
        return _noted(cells, free, flags, flag_columns)
    if not labels:
        if lists := [column for column in free if looks_like_tags(cells, column)]:
            return _noted(cells, free, [_label_column(cells, lists)], tag_cells)
        raise missing_column(cells.table, cells.layout.header, "label", hint=" No column holds tags, or 0 and 1.")
    texts = cells.columns[column := _label_column(cells, labels)]
    if (numbers := number_counts(texts)) and not are_whole(numbers) and any("." in text for text in texts):
        raise DataError(
            f"the column {cells.listed([column])} of {cells.table} holds measurements, not tags. Pass --task regress."
        )
    return Choice([column], tag_cells)


def predicted_tags(cells: Cells, free: list[int]) -> list[str]:
    """Every tag of a table as `predict` writes it. For other tables, none."""
    if not cells.layout.starts_as_predictions:
        return []
    numbers = {column: number_counts(cells.columns[column][:_ROWS_TRIED]) for column in free if column > 1}
    names = [cells.name(column) for column, each in numbers.items() if each and 0 <= min(each) <= max(each) <= 1]
    if not names:
        return []
    lists = split_tags([unguard(text) for text in set(cells.columns[1])], set(names))
    tags = {tag for each in lists.values() for tag in each}
    # A model that found no tag at all leaves only the probabilities to go by.
    return names if tags <= set(names) and (tags or len(names) == len(numbers)) else []


def _label_column(cells: Cells, candidates: list[int]) -> int:
    """Of two columns that say the same, such as an id and a name, the one with words."""
    columns = [cells.columns[column] for column in candidates]
    combinations = len(set(zip(*columns, strict=True)))
    if any(len(set(texts)) != combinations for texts in columns):
        raise cells.ambiguous("label", candidates)
    return min(
        candidates, key=lambda column: all(re.fullmatch(r"-?[\d.]*", text) for text in set(cells.columns[column]))
    )


def _value_column(cells: Cells, candidates: list[int]) -> int:
    if any(cells.columns[column] != cells.columns[candidates[0]] for column in candidates):
        raise cells.ambiguous("label", candidates)
    return candidates[0]


def _noted(cells: Cells, free: list[int], columns: list[int], read: Reader) -> Choice:
    """Columns that were chosen by their content. The user is told if there was a choice to make."""
    rest = [column for column in free if column not in columns and number_counts(cells.columns[column])]
    is_plain = read is flag_columns or (read is value_columns and len(columns) == 1)
    # Among flags, one that is left out for its name may be a tag all the same.
    is_plain &= read is not flag_columns or all(flag_share(cells.columns[column]) < 1 for column in rest)
    if is_plain and all(NEVER_A_TARGET.fullmatch(header_words(cells, column)) for column in rest):
        return Choice(columns, read)
    what = "classes" if read is class_cells else "targets"
    note = (
        f"{cells.table}: taking {cells.listed(columns)} as the {what}{', and not ' * bool(rest)}{cells.listed(rest)}."
    )
    are_numbers = number_counts(cells.columns[columns[0]]) is not None
    other_task = " For numbers to predict, pass --task regress." if read is class_cells and are_numbers else ""
    return Choice(columns, read, [f"{note} The label_column option names others.{other_task}"])


def _say_which(cells: Cells, columns: list[int], *tasks: str) -> DataError:
    meanings = {"classify": "for one class an image", "multilabel": "for tags", "regress": "for numbers to predict"}
    offers = ", or ".join(f"--task {task} {meanings[task]}" for task in tasks or ["regress"])
    texts = list(dict.fromkeys(filter(None, cells.columns[columns[0]])))
    examples = ", ".join(repr(text[:40]) for text in sorted(texts[:50], key=len, reverse=True)[:3])
    is_named = set(columns) <= set(cells.layout.label)
    start = f"the task of {cells.table} is unclear" if is_named else f"{cells.table} has no label column"
    return DataError(
        f"{start}: {cells.listed(columns)} could be read in several ways, with cells such as {examples}. "
        f"Pass {offers}. The label_column option names other columns."
    )
