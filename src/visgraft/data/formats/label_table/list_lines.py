"""The forms that the lines of a list of images and labels take."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from visgraft.data.images.listing import IMAGE_SUFFIXES

# From a line to its path and its label, or to None if it has another form.
Form = Callable[[str], tuple[str, str] | None]

ENDING = re.compile(rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?=[\s,;|\"']|$)", re.IGNORECASE)
FLAGS = re.compile(r"[01](?:(?:, ?|\s+)[01])+")
NUMBERS = re.compile(r"[0-9]+(?:\s+[0-9]+){1,2}")  # Four would be a box.

# A second file name is a mask or an annotation, and many words are a caption.
_NO_FILE = r"(?<!\.[a-z]{3})(?<!\.json)"
_WORD = r"[^\s,;|\"]+"
_NAME = rf"(?=.*[^\W\d_e]){_WORD}(?: {_WORD}){{0,3}}|{_WORD}"
_ID = r"[^\s,;|]+"
_WHOLE = r"-?[0-9]+"
# MXNet has a counter in front, and writes its classes as floats.
_LABEL_FIRST = re.compile(rf"(?:[0-9]+\t({_WHOLE})(?:\.0+)?\t|({_WHOLE}) +)([^\s,;|][^\t,;|]*)")


def find_form(lines: Sequence[str], *, is_for_a_split: bool) -> Form | None:
    """The form of most lines that hold a path. With a tab behind the path, they are a table."""
    with_paths = list(filter(ENDING.search, lines))
    has_header = not any(ENDING.search(text) for text in lines[:1])
    lines = with_paths or lines

    def fits(form: Form) -> bool:
        return 2 * sum("\t" not in text and form(text) is not None for text in lines) > len(lines)

    def behind(label: str) -> Form:
        return _behind(label, _WHOLE if with_paths else label)

    rows = [row for row in map(behind(_NAME), lines) if row]
    labels = [label for _, label in rows]
    # Without extensions, any two words have the form of an id and a name.
    may_be_named = with_paths or (is_for_a_split and all(re.search("[0-9]", path) for path, _ in rows))
    are_names = may_be_named and 2 * sum(bool(re.fullmatch(_WHOLE, label)) for label in labels) < len(labels)
    is_one_word = with_paths and fits(behind(_WORD))
    # The same number of words on every line are columns, such as a label and a split.
    are_names = are_names and (
        any(" " not in label for label in labels) or len({each.count(" ") for each in labels}) > 1
    )
    if are_names and fits(behind(_NAME)) and (is_one_word or len(set(labels)) < len(labels)):
        return behind(_NAME)
    forms = [behind(_WORD if with_paths else _WHOLE)]
    if with_paths or is_for_a_split:
        forms.append(behind(f"{FLAGS.pattern}|{NUMBERS.pattern}"))
    if form := next(filter(fits, forms), None):
        return form
    # Numbers that never repeat are ids.
    numbers = [row[1] for row in map(_label_first, () if has_header else with_paths) if row]
    return _label_first if 2 * len(numbers) > len(lines) and len(set(numbers)) < len(numbers) else None


def one_word(text: str) -> tuple[str, str] | None:
    return _behind(_WORD, _WHOLE)(text)


def _behind(after_path: str, after_id: str) -> Form:
    label = re.compile(rf"[\"']?\s+({after_path}){_NO_FILE}", re.IGNORECASE)
    return partial(_path_first, label, re.compile(rf"({_ID}) +({after_id}){_NO_FILE}", re.IGNORECASE))


def _path_first(after_path: re.Pattern[str], with_id: re.Pattern[str], text: str) -> tuple[str, str] | None:
    """A path may hold spaces, so it ends where its extension does."""
    if (ending := ENDING.search(text)) and (label := after_path.fullmatch(text, ending.end())):
        return text[: ending.end()].removeprefix(text[ending.end()].strip()), label[1]
    return (parts[1], parts[2]) if not ending and (parts := with_id.fullmatch(text)) else None


def _label_first(text: str) -> tuple[str, str] | None:
    parts = _LABEL_FIRST.fullmatch(text) if text.lower().endswith(IMAGE_SUFFIXES) else None
    return (parts[3], parts[1] or parts[2]) if parts else None
