"""What a horizontal flip does to a caption."""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from numbers import Integral
from typing import Any

from visgraft.core.sample import SPAN_EXTRAS, Sample

# Whole words, so "bright" and "leftover" stay. "leftmost" and "rightwards" name a side too.
_SIDE = re.compile(r"(?<![^\W_])(?a:left|right)(?=(?:most|wards?|hand)?(?![^\W_]))", re.IGNORECASE)


def swap_left_right(sample: Sample) -> Sample:
    """Swap "left" and "right" in the caption and in answers that are text. Every span moves with its words."""
    if sample.text is None:
        return sample
    move = _position_map(sample.text)

    def changed(name: str, value: Any) -> Any:
        if name in SPAN_EXTRAS:
            return _move_spans(value, move)
        return _swap_words(value) if "answer" in name and isinstance(value, str) else value

    return replace(
        sample,
        text=_swap_words(sample.text),
        spans=_move_spans(sample.spans, move),
        extras={name: changed(name, value) for name, value in sample.extras.items()},
        box_extras={name: changed(name, value) for name, value in sample.box_extras.items()},
    )


def _swap_words(text: str) -> str:
    return _SIDE.sub(lambda found: _opposite(found[0]), text)


def _opposite(word: str) -> str:
    other = "right" if word.lower() == "left" else "left"
    return other.upper() if word.isupper() else other.capitalize() if word[0].isupper() else other


def _position_map(text: str) -> Callable[[int], int]:
    """From a position between the characters of `text` to the same place in the swapped text."""
    words = list(_SIDE.finditer(text))
    ends = [word.end() for word in words]
    growth = [0, *accumulate(len(_opposite(word[0])) - len(word[0]) for word in words)]
    return lambda position: position + growth[bisect_right(ends, position)]


def _move_spans(spans: Any, move: Callable[[int], int]) -> Any:
    """Move (start, end) pairs, however they are nested."""
    spans = spans.tolist() if hasattr(spans, "tolist") else spans
    if not isinstance(spans, list | tuple):
        return spans
    if len(spans) == 2 and all(isinstance(position, Integral) for position in spans):
        return move(spans[0]), move(spans[1])
    return [_move_spans(inner, move) for inner in spans]
