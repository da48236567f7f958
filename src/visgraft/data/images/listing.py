"""Finding the image files in a folder, among whatever else lies there."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from visgraft.core.errors import DataError
from visgraft.core.files import PathLike
from visgraft.data.archives.path import ArchivePath, Entry, exists, is_file, locate, scan, through_archive
from visgraft.data.splits import split_name

# JPEG XL cannot be decoded. It is listed so that such photos are reported, not silently left out.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".hif", ".jxl"),
)

_LITTER_NAMES = frozenset(
    {"__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir"}
    | {"$recycle.bin", "#recycle", "system volume information", "lost+found"}
)
_LITTER_ENDINGS = ("~", ".bak", ".tmp", ".part", ".partial", ".crdownload", ":zone.identifier")
# TIFF's signature is left out because cameras' raw files share it.
_IMAGE_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0", re.DOTALL)


def find_images(paths: PathLike | Iterable[PathLike], others: list[str] | None = None) -> Iterator[Path]:
    """Yield each given file, and the images under each given folder or archive in sorted order.

    A path that does not exist raises before anything is yielded; a folder without images raises when it is reached.
    `others` gets the paths of the files there that are no images.
    """
    given = [_image_or_folder(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    for path in given:
        if not exists(path):
            raise DataError(f"{path} does not exist. Give image files, or folders that hold them.")
    return (image for path in given for image in _images_at(path, [] if others is None else others))


def list_images(folder: Path) -> tuple[list[str], list[str]]:
    """The images at any depth under `folder`, and the other files that are not litter.

    Both are sorted, relative to `folder`, and written with forward slashes. Links are followed.
    """
    images: list[str] = []
    others: list[str] = []
    pending: list[tuple[str, tuple[str, ...]]] = [("", (os.path.realpath(folder),))]
    while pending:
        prefix, real_paths = pending.pop()
        here = folder / prefix
        with _listing(here):
            entries = list(scan(here))
            if names := _only_photos(entries):
                images += [prefix + name for name in sorted(names)]
                continue
            inner = []
            for entry in (each for each in entries if not is_litter(each.name)):
                if entry.is_dir():
                    inner.append(entry)
                else:
                    (images if _is_image(here, entry) else others).append(prefix + entry.name)
        # In this order the images arrive nearly sorted.
        for entry in sorted(inner, key=lambda each: each.name, reverse=True):
            real = os.path.join(real_paths[-1], entry.name)  # noqa: PTH118 - a Path costs several times as much
            real = (
                os.path.realpath(real)
                if isinstance(entry, os.DirEntry) and (entry.is_symlink() or os.name == "nt")
                else real
            )
            if real not in real_paths:  # A link back to a folder above would list the same files for ever.
                pending.append((f"{prefix}{entry.name}/", (*real_paths, real)))
    return sorted(images), sorted(others)


def visible_entries(folder: Path, endings: tuple[str, ...] = ()) -> Iterator[Entry]:
    """What `folder` holds, without hidden files and the litter of operating systems, in no fixed order.

    With `endings`, in lower case, all else is passed over quickly.
    """
    with _listing(folder):
        for entry in scan(folder):
            if (not endings or entry.name.lower().endswith(endings)) and not is_litter(entry.name):
                entry.is_dir()  # The answer is kept; asking here turns a failure into our error.
                yield entry


@contextmanager
def _listing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"cannot list {error.filename or folder}: {error.strerror or error}. Check the path and permissions."
        ) from error


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system or an editor."""
    name = name.lower()
    return name.startswith(".") or name in _LITTER_NAMES or name.endswith(_LITTER_ENDINGS)


def starts_as_image(content: bytes) -> bool:
    return _IMAGE_SIGNATURE.match(content) is not None


def packed_folder(path: Path) -> Path:
    """For an archive, the folder that was packed into it: below a lone top folder. Any other path stays."""
    if not isinstance(path, ArchivePath) or (place := locate(path)) is None or place.name:
        return path
    folder = ""
    while len(held := [each for each in place.archive.folders[folder].items() if not is_litter(each[0])]) == 1:
        name, is_folder = held[0]
        # `tar -cf a.tar data/photos` has an entry for photos and none for data.
        if not is_folder or (folder and (folder in place.archive.listed_folders or split_name(name))):
            break
        folder = f"{folder}/{name}".lstrip("/")
    return path / folder


def _image_or_folder(path: PathLike) -> Path:
    # A long list of photos is not opened one by one to look for archives.
    is_photo = os.fspath(path).lower().endswith(IMAGE_SUFFIXES) and is_file(Path(path))
    return Path(path) if is_photo else through_archive(path)


def _images_at(path: Path, others: list[str]) -> Iterable[Path]:
    if not path.is_dir():
        return [path]
    names, rest = list_images(path)
    others += (os.fspath(path / name) for name in rest)
    if not names:
        raise DataError(f"{path} holds no images. Give image files, or folders that hold them.")
    return (path / name for name in names)


def _only_photos(entries: list[Entry]) -> list[str]:
    """The names, if all are of visible image files with one ending. That is usual, and can be told for all at once."""
    ending = entries[0].name[entries[0].name.rfind(".") :] if entries else ""
    if ending.lower() not in IMAGE_SUFFIXES:
        return []
    names = [entry.name for entry in entries if entry.name[0] != "." and entry.is_file()]
    return names if f"{'/'.join(names)}/".count(f"{ending}/") == len(entries) else []


def _is_image(folder: Path, entry: Entry) -> bool:
    if entry.name.lower().endswith(IMAGE_SUFFIXES):
        # A broken link counts, so that it is reported as a missing image.
        return entry.is_file() or not (folder / entry.name).exists()
    if not entry.is_file():
        return False
    try:
        with (folder / entry.name).open("rb", buffering=0) as file:
            return starts_as_image(file.read(12))
    except OSError:
        return False
