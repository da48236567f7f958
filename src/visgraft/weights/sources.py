"""Where weights lie: a file, a folder, or a repository on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from visgraft.core.console import hiding_secrets_of
from visgraft.core.documents import parse_yaml
from visgraft.core.errors import ConfigError, WeightsError, first_few, suggest
from visgraft.core.files import PathLike
from visgraft.core.urls import hide_secrets
from visgraft.weights.download import DownloadError
from visgraft.weights.retries import http_status, with_retries

INDEX_SUFFIX = ".index.json"

# As in the Hub's own paths, a slash in a revision is written %2F, but for those of refs/pr/1 and the like.
_REVISION = r"refs/[\w.-]+/[\w.%+-]+|[\w.%+-]+"
_HUB_ID = re.compile(rf"hf:(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>{_REVISION}))?(/(?P<file>.+))?")
_HUB_TIMEOUT_SECONDS = 10
_CARD_LENGTH = 2**20
_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SUFFIXES = (INDEX_SUFFIX, ".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".nnp", ".h5", ".protobuf", ".npz")
# These count only where there is none of the above: they often lie beside the weights, as exports or as other data.
_OTHER_SUFFIXES = (".keras", ".hdf5", ".msgpack", ".onnx", ".torchscript", ".pkl")


@dataclass(frozen=True)
class Location:
    """A folder or a Hub repository, and perhaps one file in it that the user named.

    Attributes:
        name: As the user gave it.
        files: The names of the files that it holds.
        fetch: Gives the local path of one of them, downloading it if need be.
        chosen: The file that the user named.
    """

    name: str
    files: tuple[str, ...]
    fetch: Callable[[str], Path]
    chosen: str | None = None

    def weight_file(self) -> str:
        """The file that holds the weights, or that lists their shards."""
        if usual := self.chosen or next((name for name in _USUAL_NAMES if name in self.files), None):
            return usual
        visible = [name for name in self.files if not name.startswith(".")]
        kinds = (INDEX_SUFFIX, _SUFFIXES, _OTHER_SUFFIXES)
        found = next(filter(None, ([name for name in visible if name.lower().endswith(kind)] for kind in kinds)), [])
        if len(found) > 1:
            raise WeightsError(
                f"{self.name} holds several weight files: {first_few(found)}. "
                f"Name one, as in {self.name.rstrip('/')}/{found[0]}."
            )
        if not found:
            raise WeightsError(
                f"{self.name} holds no model.safetensors or other weight file. "
                "Name the file itself. A run folder has its model once training has finished."
            )
        return found[0]

    def read_config(self) -> dict[str, Any]:
        """The `config.json` beside the weights, also where the user named only their file."""
        name = str(PurePosixPath(self.chosen or "").with_name("config.json")) if self.chosen else "config.json"
        is_beside = not is_hub_id(self.name) and self.fetch(name).is_file()
        return replace(self, files=(*self.files, *[name] * is_beside)).read_json(name)

    def read_card(self) -> dict[str, object]:
        """The licence's fields at the top of its README.md, as in the Hub's model cards. Weights load without them."""
        if "README.md" not in self.files:
            return {}
        try:
            with self.fetch("README.md").open(encoding="utf-8-sig", errors="replace") as file:
                start = file.read(_CARD_LENGTH).lstrip()
        except (OSError, DownloadError):
            return {}
        header = start.partition("\n---")[0] if start.startswith("---") else ""
        # Only these are parsed: the rest is often long, and not always YAML.
        lines = "".join(re.findall(r"^license(?:_name)?:.*\n(?:[ -].*\n)*", f"{header}\n", re.MULTILINE))
        with suppress(ConfigError):
            if isinstance(fields := parse_yaml(lines[:4096], "README.md", as_text=True), dict):
                return fields
        return {}

    def read_json(self, file: str) -> dict[str, Any]:
        """The object in one of its JSON files, or {} if it has no such file."""
        if file not in self.files:
            return {}
        try:
            content = json.loads(self.fetch(file).read_bytes())
            if not isinstance(content, dict):
                raise ValueError("it is not a JSON object")
        except (OSError, ValueError, RecursionError) as error:
            raise WeightsError(f"cannot read {file} of {self.name}: {error}. Download or copy it again.") from error
        return content


def is_hub_id(source: object) -> bool:
    return isinstance(source, str) and source.startswith("hf:")


def locate(source: PathLike) -> Location:
    """Find a path, or "hf:org/name" with an optional "@revision" and then an optional "/file"."""
    name = os.fspath(source)
    if is_hub_id(name):
        return _locate_on_hub(name)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    try:
        if name and path.is_dir():
            return Location(name, _list_files(path), path.joinpath)
        if path.is_file():
            return Location(name, (path.name,), path.parent.joinpath, path.name)
        near = suggest(path.name, _list_files(path.parent)) if path.parent.is_dir() else ""
    except (OSError, ValueError) as error:
        raise WeightsError(f"cannot read {name}: {error}. Check the path and its permissions.") from error
    if not near and not path.parent.exists() and _HUB_ID.fullmatch(f"hf:{name}") and name.count("/") == 1:
        near = f" For a model on the Hugging Face Hub, write hf:{name}."
    raise WeightsError(
        f"cannot read {name or repr(name)}: there is no such file or folder.{near or ' Check the path.'}"
    )


def _list_files(folder: Path) -> tuple[str, ...]:
    return tuple(sorted(path.name for path in folder.iterdir() if not path.is_dir()))


def _locate_on_hub(name: str) -> Location:
    import huggingface_hub as hub
    from huggingface_hub import errors

    parts = _HUB_ID.fullmatch(name)
    if parts is None:
        raise WeightsError(f"{name} is not a Hub id. Write hf:org/name, hf:org/name@revision or hf:org/name/file.")
    repository, revision, chosen = parts["repository"], unquote(parts["revision"] or "") or None, parts["file"]

    @cache  # Each call would ask the Hub again whether the file has changed.
    def fetch(file: str) -> Path:
        attempt = partial(hub.hf_hub_download, repository, file, revision=revision)
        try:
            with hiding_secrets_of("huggingface_hub", "httpx"):  # The Hub hands its files out by signed links.
                return Path(with_retries(attempt, name))
        except Exception as error:  # Its HTTP library, and so its errors' base class, changes between versions.
            if http_status(error) in (401, 403):
                raise _gated(name, repository) from None
            raise _unreachable(f"{file} of {name}", error) from None

    def find() -> Location:
        try:
            # One request with a time limit: a download would retry for a long while before it gave up.
            listing = hub.model_info(repository, revision=revision, timeout=_HUB_TIMEOUT_SECONDS).siblings or []
        except Exception:
            if cached := _locate_in_hub_cache(name, repository, revision, chosen):
                return cached
            raise
        return Location(name, tuple(item.rfilename for item in listing), fetch, chosen)

    try:
        location = with_retries(find, name)
    except errors.GatedRepoError:
        raise _gated(name, repository) from None
    except errors.RevisionNotFoundError:
        raise DownloadError(f"hf:{repository} has no revision {revision}. Name a branch, tag or commit.") from None
    except Exception as error:
        if http_status(error) in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise DownloadError(
                f"the Hugging Face Hub has no {name} that you may read. "
                "Check the name; for a private or gated model, run `hf auth login`."
            ) from None
        raise _unreachable(name, error) from None
    if chosen and chosen not in location.files and location.fetch is fetch:
        raise WeightsError(f"hf:{repository} has no file {chosen}.{suggest(chosen, location.files)}")
    return location


def _locate_in_hub_cache(name: str, repository: str, revision: str | None, chosen: str | None) -> Location | None:
    import huggingface_hub as hub

    try:
        # The empty pattern list keeps it from asking that every file of the repository be there.
        folder = Path(hub.snapshot_download(repository, revision=revision, local_files_only=True, allow_patterns=[]))
        cached = Location(name, _list_files(folder), folder.joinpath, chosen)
        return cached if cached.fetch(cached.weight_file()).is_file() else None
    except (OSError, ValueError, WeightsError):
        return None


def _gated(name: str, repository: str) -> DownloadError:
    return DownloadError(
        f"{name} is gated, and you have no access yet. Accept its terms on https://huggingface.co/{repository}, then "
        "run `hf auth login` with a token that may read gated repositories. Or give the path of a local copy."
    )


def _unreachable(what: str, error: Exception) -> DownloadError:
    cause = hide_secrets(str(error)).partition("\n")[0][:160].rstrip(".") or type(error).__name__
    return DownloadError(
        f"cannot download {what} from the Hugging Face Hub ({cause}). "
        "Check the network, or give the path of a local copy."
    )
