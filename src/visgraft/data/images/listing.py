"""Finding the image files in a folder, among whatever else lies there."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from visgraft.core.errors import DataError
from visgraft.core.files import PathLike

# HEIC and JPEG XL cannot be decoded. They are listed so that such photos are reported, not silently left out.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".jxl"),
)

_LITTER_NAMES = frozenset(
    {"__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir"}
    | {"$recycle.bin", "#recycle", "system volume information", "lost+found"}
)
_LITTER_ENDINGS = ("~", ".bak", ".tmp", ".part", ".partial", ".crdownload", ":zone.identifier")
# TIFF's signature is left out because cameras' raw files share it.
_IMAGE_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0", re.DOTALL)


def find_images(paths: PathLike | Iterable[PathLike]) -> Iterator[Path]:
    """Yield each given file, and the images under each given folder in sorted order.

    A path that does not exist raises before anything is yielded; a folder without images raises when it is reached.
    """
    given = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    for path in given:
        if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long
            raise DataError(f"{path} does not exist. Give image files, or folders that hold them.")
    return (image for path in given for image in _images_at(path))


def list_images(folder: Path) -> tuple[list[str], list[str]]:
    """The images at any depth under `folder`, and the other files that are not litter.

    Both are sorted, relative to `folder`, and written with forward slashes. Links are followed.
    """
    images: list[str] = []
    others: list[str] = []
    pending: list[tuple[str, tuple[str, ...]]] = [("", ())]
    while pending:
        prefix, ancestors = pending.pop()
        real = os.path.realpath(folder / prefix)
        if real in ancestors:  # A link back to a folder above would list the same files for ever.
            continue
        for entry in visible_entries(folder / prefix):
            if entry.is_dir():
                pending.append((f"{prefix}{entry.name}/", (*ancestors, real)))
            else:
                (images if _is_image(entry) else others).append(prefix + entry.name)
    return sorted(images), sorted(others)


def visible_entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """What `folder` holds, without hidden files and the litter of operating systems, in no fixed order."""
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                name = entry.name.lower()
                if not (name.startswith(".") or name in _LITTER_NAMES or name.endswith(_LITTER_ENDINGS)):
                    entry.is_dir()  # The answer is kept; asking here turns a failure into the error below.
                    yield entry
    except OSError as error:
        raise DataError(
            f"cannot list {error.filename or folder}: {error.strerror or error}. Check the path and permissions."
        ) from error


def _images_at(path: Path) -> Iterable[Path]:
    if not path.is_dir():
        return [path]
    names, _ = list_images(path)
    if not names:
        raise DataError(f"{path} holds no images. Give image files, or folders that hold them.")
    return (path / name for name in names)


def _is_image(entry: os.DirEntry[str]) -> bool:
    if entry.name.lower().endswith(IMAGE_SUFFIXES):
        # A broken link counts, so that it is reported as a missing image.
        return entry.is_file() or not Path(entry).exists()
    if not entry.is_file():
        return False
    try:
        with Path(entry).open("rb", buffering=0) as file:
            return _IMAGE_SIGNATURE.match(file.read(12)) is not None
    except OSError:
        return False
