"""`provenance.json`: what it would take to repeat a run."""

import hashlib
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from visgraft import __version__
from visgraft.core.console import log
from visgraft.core.errors import RunError
from visgraft.core.files import PathLike, atomic_path, write_json
from visgraft.core.urls import without_secrets

FORMAT_VERSION = 1
MAX_DIFF_BYTES = 16 * 2**20

_GIT_SECONDS = 20
_MOST_NAMES = 100
_PACKAGES = (
    *("torchvision", "timm", "transformers", "numpy", "numba", "safetensors"),
    *("pillow", "simplejpeg", "tifffile", "imagecodecs"),
)
_SECRET_OPTION = re.compile(r"[\w.-]*(?<![a-z])(?:token|password|secret|api[-_]?key)", re.IGNORECASE)


def write_provenance(
    folder: PathLike,
    *,
    seed: int,
    fingerprints: Mapping[str, str] | None = None,
    device: str | torch.device = "cpu",
    processes: int = 1,
    save_diff: bool = False,
) -> None:
    """Record the command, the working directory's git state, versions and hardware. Call it on rank 0.

    If the folder has a record, that stays as it is, and this start is added to its "restarts".
    Uncommitted changes may hold a key, so their diff is saved only with `save_diff`, for its owner alone to read.
    """
    path = Path(folder) / "provenance.json"
    first = _read_record(path)
    diff_name = "git.diff" if first is None else f"git.restart-{len(first['restarts']) + 1}.diff"
    start = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": shareable(sys.argv),
        "working_directory": str(Path.cwd()),
        "git": _git_state(Path(folder) / diff_name if save_diff else None),
        "versions": _versions(),
        "hardware": _hardware(torch.device(device), processes),
        "seed": seed,
        "fingerprints": dict(fingerprints or {}),
    }
    if first is None:
        write_json(path, {"format_version": FORMAT_VERSION, **start, "restarts": []})
    else:
        # The start before this one ended about when it wrote its last line.
        with suppress(OSError):
            _note_seconds(first, (Path(folder) / "metrics.jsonl").stat().st_mtime)
        write_json(path, first | {"restarts": [*first["restarts"], start]})


def note_the_end(folder: Path, seconds: float) -> None:
    """The latest start has taken that long."""
    if record := _read_record(folder / "provenance.json"):
        [record, *record["restarts"]][-1]["seconds"] = round(seconds, 1)
        write_json(folder / "provenance.json", record)


def seconds_taken(folder: Path) -> float | None:
    """Over all starts, or None if the record does not say."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / "provenance.json").read_bytes())
        starts = [record, *record["restarts"]]
        return float(sum(start.get("seconds", 0) for start in starts[:-1]) + starts[-1]["seconds"])
    return None


def _note_seconds(record: dict[str, Any], ended: float) -> None:
    with suppress(ValueError, KeyError, TypeError):
        latest = [record, *record["restarts"]][-1]
        latest.setdefault("seconds", round(max(ended - datetime.fromisoformat(latest["started"]).timestamp(), 0), 1))


def fingerprint_tensors(tensors: Mapping[str, torch.Tensor]) -> str:
    """A SHA-256 of names, types, shapes and values. Order, device and memory layout do not count."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        tensor = tensors[name]
        if isinstance(tensor, torch.Tensor):  # A state dict may also hold a layer's extra state.
            digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
            values = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
            digest.update(values.view(torch.uint8).numpy().data)
    return f"sha256:{digest.hexdigest()}"


def _read_record(path: Path) -> dict[str, Any] | None:
    try:
        record = json.loads(path.read_text(encoding="utf-8", errors="surrogateescape"))
        if record["format_version"] > FORMAT_VERSION:
            raise RunError(f"{path} was written by a newer visgraft. Upgrade visgraft to continue this run.")
        return record | {"restarts": list(record["restarts"])}
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError):
        aside = path.replace(path.with_name(f"{path.name}.damaged"))
        log.warning("%s cannot be read. It is kept as %s, and a new record begins.", path, aside.name)
        return None


def shareable(command: list[str]) -> list[str]:
    """Hide the secrets of URLs, and the values of options such as --token."""
    words = []
    for previous, word in zip(["", *command], command, strict=False):
        name, equals, _ = word.partition("=")
        if previous.startswith("-") and _SECRET_OPTION.fullmatch(previous):
            word = "***"
        elif equals and _SECRET_OPTION.fullmatch(name):
            word = f"{name}=***"
        words.append(without_secrets(word))
    return words


def _git(*arguments: str) -> bytes | None:
    """None if there is no git, no repository or no answer."""
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-c", "core.quotePath=false", *arguments]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout


def _git_state(diff_path: Path | None) -> dict[str, Any] | None:
    status = _git("status", "--porcelain", "--untracked-files=normal")
    if status is None:
        return None
    lines = os.fsdecode(status).splitlines()
    untracked = [line.removeprefix("?? ") for line in lines if line.startswith("?? ")]
    commit = os.fsdecode(_git("rev-parse", "--verify", "HEAD") or b"").strip() or None
    changed = [line[3:] for line in lines if not line.startswith("?? ")]
    diff = None
    if changed:
        # A user's settings could colour the diff or change its prefixes, and `git apply` would then refuse it.
        plain = ["--no-ext-diff", "--no-textconv", "--no-color", "--no-relative", "--src-prefix=a/", "--dst-prefix=b/"]
        diff = _git("diff", "--binary", *plain, commit or "--cached", "--")
    return {
        "commit": commit,
        "branch": os.fsdecode(_git("symbolic-ref", "--short", "HEAD") or b"").strip() or None,
        "dirty": bool(changed),
        "changed": changed[:_MOST_NAMES],
        "diff_sha256": hashlib.sha256(diff).hexdigest() if diff else None,
        "diff": _save_diff(diff, diff_path) if diff and diff_path else None,
        "untracked": untracked[:_MOST_NAMES],
    }


def _save_diff(diff: bytes, path: Path) -> str | None:
    if len(diff) > MAX_DIFF_BYTES:
        log.warning("the uncommitted changes are over %d MiB, so their diff is not saved.", MAX_DIFF_BYTES // 2**20)
        return None
    with atomic_path(path) as partial:
        path.unlink(missing_ok=True)  # One that a killed start left would hand on its mode.
        partial.touch(0o600)
        partial.write_bytes(diff)
    return path.name


def _versions() -> dict[str, str | None]:
    versions = {
        "visgraft": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
    }
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _hardware(device: torch.device, processes: int) -> dict[str, Any]:
    processor = platform.machine()
    with suppress(OSError):
        named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        processor = named[1] if named else processor
    return {
        "system": platform.platform(),
        "processor": processor,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "device": str(device),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "processes": processes,
    }
