"""Which class each value of a set of masks stands for."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from visgraft.core.errors import ConfigError, DataError, first_few, suggest
from visgraft.data.targets.class_column import spelling_key
from visgraft.data.targets.mask_values import GREY
from visgraft.data.targets.polygons import BACKGROUND, is_background

# What may follow `masks:` as the format: all values but 0 are one class, or each is a class whatever it looks like.
BINARY, CLASSES = READINGS = ("binary", "classes")
NOTHING = "none"

_VOID = re.compile(r"void|unlabell?ed|unannotated|ignored?|ignore (index|label)|no ?data|don'?t ?care")
_WHITES = (255, 65535)
_VOC_BORDER = 0xE0E0C0
_CHANNEL = r"\s*(\d{1,3})\s*"

Unlabelled = int | str | Sequence[int | str | Sequence[int]] | None


class Entry(NamedTuple):
    name: str
    value: int | None = None
    colour: int | None = None


@dataclass(frozen=True)
class ClassList:
    source: str
    entries: Sequence[Entry]

    @property
    def is_bare(self) -> bool:
        return all(entry.value is None and entry.colour is None for entry in self.entries)

    @property
    def colours(self) -> dict[int, str]:
        return {entry.colour: entry.name for entry in self.entries if entry.colour is not None}


class Legend(NamedTuple):
    """`names` has the class of each value, or None for unlabelled. It lacks a value that the class list lacks."""

    classes: list[str]
    names: dict[int, str | None]
    notes: list[str]


def read_colour(text: str) -> int | None:
    """0xRRGGBB, from "#804080", "128,64,128" or "(128, 64, 128)"."""
    if re.fullmatch("#[0-9a-fA-F]{6}", text := text.strip()):
        return int(text[1:], 16)
    found = re.fullmatch(rf"(?:rgb)?[(\[]?{_CHANNEL}[, ]{_CHANNEL}[, ]{_CHANNEL}[)\]]?", text)
    return int.from_bytes(bytes(map(int, found.groups()))) if found and max(map(int, found.groups())) < 256 else None


def value_name(value: int, *, is_colour: bool) -> str:
    return f"#{value:06x}" if is_colour else str(value)


def unlabelled_words(unlabelled: Unlabelled) -> list[str]:
    """Each number, colour or name of the option, spelt as classes are."""
    items = [] if unlabelled is None else unlabelled if isinstance(unlabelled, list | tuple | set) else [unlabelled]
    texts = (str(list(item) if isinstance(item, tuple) else item).strip() for item in items)
    return [text if (colour := read_colour(text)) is None else value_name(colour, is_colour=True) for text in texts]


def make_legend(
    values: Collection[int], listed: ClassList | None, known: Sequence[str], unlabelled: Unlabelled, source: str,
    *, is_colour: bool,
) -> Legend:  # fmt: skip
    """`values` are those of all splits. `known` has the classes of the model or the training data, if there is one."""
    words, notes = unlabelled_words(unlabelled), []
    if is_colour and len(words) == 3 and all(map(str.isdigit, words)):
        words = unlabelled_words(",".join(words))
    said = set(map(spelling_key, words))

    def spellings(value: int) -> set[str]:
        grey = value // GREY if is_colour else value
        is_grey = 0 <= grey < 256 and (not is_colour or value % GREY == 0)
        own = value_name(value, is_colour=is_colour)
        return {own, str(grey), value_name(grey * GREY, is_colour=True)} if is_grey else {own}

    chosen = {value for value in values if spellings(value) & said}
    rest = sorted(value for value in values if value >= 0 and value not in chosen)
    if listed and is_colour and not listed.colours:
        notes.append(f"{listed.source} gives no colours, so the classes of the masks are named by theirs.")
        listed = None
    has_defaults = NOTHING not in said
    void = _void(rest, known, listed, is_colour=is_colour) if has_defaults else None
    shown = [value for value in rest if value != void]
    if listed:
        names = {**_listed_names(listed, shown, is_colour=is_colour)}
        names = {value: name for value, name in names.items() if not spellings(value) & said}
    else:
        names = _own_names(shown, known, source, is_colour=is_colour)
    if (
        void == 255
        and void not in names
        and len(shown) > 1
        and (min(filter(None, shown)) > 31 or (len(shown) == 2 and not (listed or known)))
    ):
        notes.append(
            f"{source}: the value 255 of the masks is taken as unlabelled, beside the classes "
            f"{first_few(map(str, shown))}. If it is a class, set data.unlabelled={NOTHING}."
        )
    kept = {
        value: name
        for value, name in names.items()
        if value >= 0 and spelling_key(name) not in said and not (has_defaults and name not in known and _is_void(name))
    }
    met = {NOTHING, *map(spelling_key, names.values())}.union(*map(spellings, values))
    if not known and (unmet := [word for word in words if spelling_key(word) not in met]):
        present = list(dict.fromkeys(names.values()))
        message = f"data.unlabelled has {unmet[0]!r}, which the masks of {source} lack. They have {first_few(present)}."
        if not re.fullmatch(r"-?\d+|#\w{6}", unmet[0]):
            raise ConfigError(f"{message}{suggest(unmet[0], present)}")
        notes.append(message)
    unnamed = {value for value in values if value not in shown} | names.keys()
    return Legend(list(dict.fromkeys(kept.values())), {**dict.fromkeys(unnamed), **kept}, notes)


def _is_void(name: str) -> bool:
    return _VOID.fullmatch(name.casefold().replace("_", " ").strip()) is not None


def _void(values: Sequence[int], known: Sequence[str], listed: ClassList | None, *, is_colour: bool) -> int | None:
    """The value that is unlabelled by custom, unless a class list names it."""
    last = _VOC_BORDER if is_colour else max(values, default=0)
    if last not in values or value_name(last, is_colour=is_colour) in known or not (is_colour or last in _WHITES):
        return None
    if listed and listed.is_bare and len(listed.entries) == len(values) and max(values[:-1], default=0) >= len(values):
        return None  # Levels of grey, with a name for each.
    # A second folder may lack all classes but 0.
    has_two_classes = len(listed.entries if listed else known) <= 2
    return None if not is_colour and set(values) <= {0, last} and has_two_classes else last


def _own_names(values: Sequence[int], known: Sequence[str], source: str, *, is_colour: bool) -> dict[int, str]:
    names = {value: value_name(value, is_colour=is_colour) for value in values}
    if not known or set(names.values()) <= set(known):
        return names
    is_binary = not is_colour and len(set(values) - {0}) <= 1 and set(values) <= {0, 1, *_WHITES}
    if is_binary and len(known) == 2 and (known[0] == "0" or is_background(known[0])):
        return {value: known[value > 0] for value in values}
    if not any(re.fullmatch(r"\d+|#\w{6}", name) for name in known):
        raise DataError(
            f"the masks of {source} have the values {first_few(names.values())}, and nothing says which of "
            f"{first_few(map(repr, known))} each is. Put the class list beside them, such as a classes.csv with rows "
            f"like `{next(iter(names.values()))},{known[0]}`."
        )
    return names


def _listed_names(listed: ClassList, values: Sequence[int], *, is_colour: bool) -> dict[int, str]:
    if is_colour:
        return listed.colours
    names = [entry.name for entry in listed.entries]
    given = {entry.value: entry.name for entry in listed.entries if entry.value is not None}
    is_binary = len(values) <= 2 and set(values) <= {0, 1, *_WHITES} and len(names) <= 2
    if is_binary and any(values) and (not given or set(given) <= {0, 1, *_WHITES}):
        ordered = [given[value] for value in sorted(given)] or names
        return dict(zip((0, max(values)), [BACKGROUND, *ordered][-2:], strict=True))
    if given:
        return {0: BACKGROUND} | given if 0 in values and min(given) == 1 else given
    if not values or values[-1] < len(names):
        return dict(enumerate(names))
    if len(values) == len(names) and listed.is_bare:
        return dict(zip(values, names, strict=True))
    if values[-1] == len(names) and values[0] > 0:
        return dict(enumerate(names, 1))
    if values[-1] == len(names) and not is_background(names[0]):
        raise DataError(
            f"{listed.source} has {len(names)} names, and the masks have values from 0 to {values[-1]}. Add a first "
            "line `background` if 0 is that, or a last line `void` if the last value is unlabelled."
        )
    return dict(enumerate(names))
