"""What a COCO file holds. That of a large file is kept, since parsing it takes ten times as long as loading that."""

import json
import os
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from visgraft.core.errors import WriteError
from visgraft.core.files import atomic_path, cache_folder
from visgraft.data.archives.archive import file_state
from visgraft.data.formats.coco.categories import Category, Id
from visgraft.data.targets.annotation import AnnotationTable
from visgraft.data.targets.outlines import Outlines

# Raise it when the same file is read into anything else. Each installation also starts afresh.
_VERSION = 2
_KEPT_FROM_BYTES = 8 << 20


@dataclass
class CocoFile:
    """The boxes in `table` are named by their category's id until the classes of all splits are settled.

    Attributes:
        has_outlines: Whether some segmentation says more than a box does.
        outlines: One for each box, or None if they were not asked for.
    """

    path: Path
    table: AnnotationTable
    files: list[str]
    image_ids: list[Id]
    categories: dict[Id, Category]
    is_grounding: bool
    has_annotations: bool
    has_outlines: bool
    outlines: Outlines | None = None


def parsed_once(
    path: Path, is_literal: bool, with_outlines: bool, parse: Callable[[Path, bool, bool], CocoFile]
) -> CocoFile:
    """A cache that is stale, damaged or cannot be written only costs time."""
    try:
        status = path.stat()
    except OSError:
        return parse(path, is_literal, with_outlines)  # That reports it.
    if status.st_size < _KEPT_FROM_BYTES:
        return parse(path, is_literal, with_outlines)
    name = sha256(os.fsencode(path.absolute()) + b"\0outlines" * with_outlines).hexdigest()[:32]
    kept = cache_folder("annotations") / f"{name}.npz"
    # The table's messages hold the path as it was typed.
    state = [_VERSION, Path(__file__).stat().st_mtime_ns, str(path), is_literal, *file_state(status)]
    damage = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile)
    with suppress(*damage), kept.open("rb") as file, NpzFile(file) as arrays:
        stored, files, image_ids, categories, *flags, rest = json.loads(arrays["about"].tobytes())
        if stored == state:
            named = {number: Category(*category) for number, category in categories}
            content = CocoFile(path, AnnotationTable.restored(arrays, rest), files, image_ids, named, *flags)
            content.outlines = Outlines.restored(arrays) if with_outlines else None
            return content

    content = parse(path, is_literal, with_outlines)
    numbers, rest = content.table.stored()
    numbers |= content.outlines.stored() if content.outlines else {}
    about = [state, content.files, content.image_ids, list(content.categories.items())]
    text = json.dumps([*about, content.is_grounding, content.has_annotations, content.has_outlines, rest])
    with suppress(WriteError), atomic_path(kept, durable=False) as partial, partial.open("wb") as out:
        np.savez(out, about=np.frombuffer(text.encode(), np.uint8), **numbers)  # type: ignore[arg-type]
    return content
