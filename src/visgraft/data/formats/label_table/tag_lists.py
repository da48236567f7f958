"""Several tags in one cell, and how to tell them from one class with a comma or a space in its name."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_WRAPPED = re.compile(r"(?:set|frozenset|array|tensor)\((|[\[{].*[\]}])(?:, dtype=[^()]*)?\)", re.DOTALL)
_SCALAR = re.compile(r"np\.[a-z]+[0-9_]*\(([^()]*)\)")
_GROUPED_NUMBER = re.compile(r"[1-9][0-9]{0,2}(?: [0-9]{3})+")
# The least share of the rows with several parts that must bear out a separator, when the task is not given.
_ENOUGH = {";": 0.5, "|": 0.5, ",": 0.5, " ": 0.9}

Lists = dict[str, list[str]]


def split_tags(texts: Sequence[str], known: Collection[str] = ()) -> Lists:
    """The tags in each distinct cell of a column that is known to hold tags. A `known` name is never split."""
    counts = Counter(texts)
    written = {text: written_list(text) for text in counts if text not in known}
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
        elif separator != " " or _are_known(finer, known) or _are_ids(finer):
            splits = True
        else:
            phrases = _phrases(finer, counts, known)
            splits = recurring > 0 or (_has_lone_part(plain, finer) and not phrases)
            finer |= {text: [text] for text in phrases}
        if splits:
            plain, has_separator = finer, True
    return lists | plain


def holds_tags(texts: Sequence[str], *, is_plural: bool) -> bool | None:
    """Whether a column of labels holds tags rather than one class a cell. None if it could be either."""
    counts = Counter(filter(None, texts))
    if holds_ids(counts) or (counts and all(written_list(text) is not None for text in counts)):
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


def holds_ids(texts: Collection[str]) -> bool:
    """Whether cells list whole numbers between spaces, as "1 6" does. "1 600" may be one number, and a slip is none."""
    distinct = set(texts) - {""}
    several = [text for text in distinct if " " in text]
    lists = sum(not _GROUPED_NUMBER.fullmatch(text) for text in several)
    are_digits = all(text.replace(" ", "").isdecimal() for text in distinct)
    return are_digits and lists > max(1, len(several) / 10) and len({len(text.split()) for text in distinct}) > 1


def without_types(text: str) -> str:
    """A list without the names that Python prints in it or around it: set(), array([1, 0]) or [np.str_('a')]."""
    if "(" not in text:
        return text
    whole = _WRAPPED.fullmatch(text)
    return _SCALAR.sub(r"\1", (whole[1] or "[]") if whole else text)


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


def _phrases(words: Lists, counts: Mapping[str, int], known: Collection[str]) -> list[str]:
    """The cells that repeat and whose words occur in no other, such as "traffic light"."""
    cells_with = Counter(word for each in words.values() for word in set(each))
    return [
        text
        for text, each in words.items()
        if len(each) > 1 and counts[text] > 1 and all(cells_with[word] == 1 and word not in known for word in each)
    ]


def _are_ids(lists: Lists) -> bool:
    return all(tag.isdecimal() for tags in lists.values() for tag in tags)


def _are_known(lists: Lists, known: Collection[str]) -> bool:
    return all(tag in known for tags in lists.values() for tag in tags)


def written_list(text: str) -> list[str] | None:
    """The items of a list as JSON, Python or NumPy writes it, or None for other text."""
    text = without_types(text)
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
