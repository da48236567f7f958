"""Several tags in one cell, and how to tell them from one class with a comma or a space in its name."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
# The least share of the rows with several parts that must bear out a separator, when the task is not given.
_ENOUGH = {";": 0.5, "|": 0.5, ",": 0.5, " ": 0.9}

Lists = dict[str, list[str]]


def split_tags(texts: Sequence[str], known: Collection[str] = ()) -> Lists:
    """The tags in each distinct cell of a column that is known to hold tags. A `known` name is never split."""
    counts = Counter(texts)
    written = {text: _written_list(text) for text in counts if text not in known}
    lists = {text: tags for text, tags in written.items() if tags is not None}
    plain = {text: [text] if text else [] for text in counts if text not in lists}
    has_separator = bool(lists)
    for separator in _ENOUGH:
        finer = _split(plain, separator, known)
        if finer == plain:
            continue
        recurring, alone = _evidence(plain, finer, counts)
        if has_separator:  # Then a second one is more likely part of a name.
            splits = separator in ";|" or (separator == "," and alone >= _ENOUGH[","])
        else:
            splits = separator != " " or recurring > 0 or _has_lone_part(plain, finer) or _are_known(finer, known)
        if splits:
            plain, has_separator = finer, True
    return lists | plain


def holds_tags(texts: Sequence[str], *, is_plural: bool) -> bool | None:
    """Whether a column of labels holds tags rather than one class a cell. None if it could be either."""
    counts = Counter(filter(None, texts))
    if counts and all(_written_list(text) is not None for text in counts):
        return True
    whole = {text: [text] for text in counts}
    in_doubt = False
    for separator, enough in _ENOUGH.items():
        parts = _split(whole, separator, ())
        if parts == whole:
            continue
        recurring, alone = _evidence(whole, parts, counts)
        several = [tags for tags in parts.values() if len(tags) > 1]
        if separator == " ":
            # "red car", "red bus", "blue car" and "blue bus" are classes, and so is one "hot dog".
            varies = len(set(map(len, parts.values()))) > 1
            if (alone >= enough and (is_plural or len(several) > 1)) or (recurring >= enough and is_plural and varies):
                return True
        elif recurring >= enough:
            return True
        elif _has_lone_part(whole, parts):
            if is_plural or separator != ",":
                return True
            # ImageNet has "maillot" and "maillot, tank suit" among hundreds of names with a comma.
            in_doubt |= 2 * sum(any(tag in counts for tag in tags) for tags in several) >= len(several)
    return None if in_doubt else False


def _split(lists: Lists, separator: str, known: Collection[str]) -> Lists:
    if not any(separator in text for text in lists):
        return lists

    def parts(tag: str) -> list[str]:
        return [tag] if tag in known else [part.strip() for part in tag.split(separator) if part.strip()]

    return {text: [part for tag in tags for part in parts(tag)] for text, tags in lists.items()}


def _evidence(coarse: Lists, fine: Lists, counts: Mapping[str, int]) -> tuple[float, float]:
    """Of the rows that split further, the shares whose parts all occur in other cells too, and all occur unsplit."""
    cells_with = Counter(tag for tags in fine.values() for tag in set(tags))
    unsplit = {tag for tags in coarse.values() for tag in tags}
    split = [text for text in fine if len(fine[text]) > len(coarse[text])]
    recurring = sum(counts[text] for text in split if all(cells_with[tag] > 1 for tag in fine[text]))
    alone = sum(counts[text] for text in split if unsplit.issuperset(fine[text]))
    rows = max(sum(counts[text] for text in split), 1)
    return recurring / rows, alone / rows


def _has_lone_part(coarse: Lists, fine: Lists) -> bool:
    unsplit = {tag for tags in coarse.values() for tag in tags}
    return any(tag in unsplit and tag not in coarse[text] for text, tags in fine.items() for tag in tags)


def _are_known(lists: Lists, known: Collection[str]) -> bool:
    return all(tag in known for tags in lists.values() for tag in tags)


def _written_list(text: str) -> list[str] | None:
    """The items of a list as JSON, Python or NumPy writes it, or None for other text."""
    if text[:1] + text[-1:] not in ("[]", "()", "{}"):
        return None
    inner = text[1:-1]
    if not (quoted := _QUOTED.findall(inner)):
        items = inner.split("," if "," in inner or re.search(r"[^\d\s]", inner) else None)
    elif _QUOTED.sub("", inner).strip(", \r\n"):
        return None
    else:
        try:
            # Each is one string literal, so nothing can run or nest.
            items = [json.loads(item) if item.startswith('"') else ast.literal_eval(item) for item in quoted]
        except (ValueError, SyntaxError):
            return None
    return [item.strip() for item in items if item.strip()]
