"""The `segmentation` of COCO annotations. These are most of a file, so each is packed or dropped as it is parsed."""

import reprlib
from collections.abc import Mapping

from visgraft.core.errors import DataError
from visgraft.data.targets.outlines import polygon_outline, runs_outline

# Set on an annotation of CVAT's that was painted, and not drawn.
IS_PAINTED = "visgraft_has_mask"
_FIELD = "segmentation"


class Segmentations:
    """An `object_hook` for the JSON parser.

    Attributes:
        are_seen: Whether any says more than a box does. Many tools write the box's corners there.
    """

    def __init__(self, *, are_kept: bool) -> None:
        self._are_kept, self.are_seen = are_kept, False

    def take(self, entry: dict[str, object]) -> dict[str, object]:
        if (value := entry.pop(_FIELD, None)) is None:
            return entry
        if isinstance(value, dict) and "attributes" in entry:
            entry[IS_PAINTED] = True
        self.are_seen = self.are_seen or _is_shaped(value)
        if self._are_kept:
            try:
                entry[_FIELD] = _packed(value)
            except ValueError as error:
                entry[_FIELD] = str(error)  # Its place in the file is not known yet.
        return entry


def outline_of(entry: Mapping[str, object], place: str) -> bytes:
    """That of an annotation whose segmentation was kept. Empty if it has none."""
    if isinstance(outline := entry.get(_FIELD, b""), bytes):
        return outline
    raise DataError(f'{place}: the "{_FIELD}" {outline}. Correct it, or remove the annotation.')


def _packed(value: object) -> bytes:
    if not value:
        return b""
    if isinstance(value, dict) and "counts" in value:
        return runs_outline(value["counts"], value.get("size"))
    if isinstance(value, list):
        return polygon_outline(_parts(value))
    raise ValueError(f"is {reprlib.repr(value)}, which is neither a list of polygons nor run lengths")


def _parts(value: list[object]) -> list[object]:
    """Scripts often leave the outer list out, around x, y, x, y or around the points."""
    is_one = all(not isinstance(each, list | dict) for each in value) or all(
        isinstance(each, list) and len(each) == 2 for each in value
    )
    return [value] if is_one else value


def _is_shaped(value: object) -> bool:
    if not isinstance(value, list):
        return isinstance(value, dict) and bool(value.get("counts"))
    # A box has two values of x and two of y, perhaps with its first corner again.
    parts = (part for part in _parts(value) if isinstance(part, list))
    return any(len(part) > 10 or len(set(map(repr, part))) > 4 for part in parts)
