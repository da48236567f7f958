"""Replacing the many files of a packed dataset as one.

They are written to a hidden folder, and one rename marks it as ready. Then they move into place. If that is cut
short, whoever next opens or packs the folder completes it, so a reader sees the earlier pack or the new one.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from visgraft.core.errors import WriteError
from visgraft.core.files import inherit_mode, sync_folder, write_errors, write_text
from visgraft.core.outputs import require_replaceable
from visgraft.data.formats.split_files import read_lines
from visgraft.data.formats.tsv.lineidx import INDEX_SUFFIXES

_WRITING = ".visgraft-pack.partial"
_READY = ".visgraft-pack.ready"
_LOCK = ".visgraft-pack.lock"
# The names of the files that the next pack may replace or delete.
_MANIFEST = ".visgraft-pack"


@contextmanager
def replacing_pack(folder: Path, names: list[str], inputs: Iterable[str], overwrite: bool) -> Iterator[Path]:
    """Yield a folder in which to write the files `names`. They replace the pack in `folder` if the block succeeds."""
    writing = folder / _WRITING
    with write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / _LOCK).acquire(blocking=False)
        except Timeout:
            raise WriteError(f"another process is packing into {folder}. Wait for it, or choose another.") from None
        with lock:
            _move_into_place(folder)
            listed = _listed(folder)
            require_replaceable(
                (folder / name for name in sorted({*names, *listed})), "data pack", inputs=inputs, overwrite=overwrite,
                is_own=lambda path: path.name in listed and not _is_edited(path),
            )  # fmt: skip
            shutil.rmtree(writing, ignore_errors=True)
            writing.mkdir()
            try:
                yield writing
                for name in names:
                    inherit_mode(folder / name, writing / name)
                write_text(writing / _MANIFEST, "".join(f"{name}\n" for name in names))
                writing.rename(folder / _READY)
            finally:
                shutil.rmtree(writing, ignore_errors=True)
            _move_into_place(folder)


def has_unfinished_pack(folder: Path) -> bool:
    """Whether a complete pack is waiting to be moved into place."""
    return (folder / _READY).is_dir()


def finish_pack(folder: Path) -> None:
    """Move a waiting pack into place."""
    if has_unfinished_pack(folder):
        with write_errors(folder), FileLock(folder / _LOCK):
            _move_into_place(folder)


def _move_into_place(folder: Path) -> None:
    ready = folder / _READY
    if (ready / _MANIFEST).exists():
        sync_folder(folder)
        names = _listed(ready)
        waiting = {name for name in names if (ready / name).exists()}
        # Other tools know nothing of this, so their way in, the YAML files, goes first and comes back last.
        for name in sorted(_listed(folder) - (names - waiting), key=lambda name: not name.endswith(".yaml")):
            (folder / name).unlink(missing_ok=True)
        for name in [*sorted(waiting, key=lambda name: name.endswith(".yaml")), _MANIFEST]:
            (ready / name).replace(folder / name)
        sync_folder(folder)
    with suppress(FileNotFoundError):
        ready.rmdir()


def _is_edited(path: Path) -> bool:
    """The list of a pack's files is written last. Indexes may be newer, as readers mend them."""
    is_newer = path.stat().st_mtime_ns > path.with_name(_MANIFEST).stat().st_mtime_ns
    return is_newer and not path.name.endswith(INDEX_SUFFIXES)


def _listed(folder: Path) -> set[str]:
    manifest = folder / _MANIFEST
    return {Path(name).name for _, name in read_lines(manifest)} if manifest.exists() else set()
