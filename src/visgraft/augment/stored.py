"""A pipeline as a YAML or JSON document."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ruamel.yaml import YAML

from visgraft.core.checks import whole_number
from visgraft.core.documents import read_document
from visgraft.core.errors import ConfigError, PipelineError, suggest
from visgraft.core.files import PathLike, expanded, write_json, write_text

FORMAT_VERSION = 1
_OPTIONS = ("backend", "layout", "dtype")
_KEYS = ("format_version", *_OPTIONS, "ops")


def split_config(config: Any) -> tuple[list[Any], dict[str, Any]]:
    """The entries of the ops, and the pipeline's own options. A bare list is the entries."""
    config = {"ops": config} if isinstance(config, list | tuple) else config
    if not isinstance(config, Mapping):
        raise PipelineError(f"a pipeline is a list of ops, or a mapping with `ops`, not {config!r:.80}.")
    if whole_number("format_version", config.get("format_version", 1), 1, PipelineError) > FORMAT_VERSION:
        raise PipelineError(f"the pipeline has format_version {config['format_version']}. Upgrade visgraft to read it.")
    if "op_type" in config:
        raise PipelineError("this is a MindSpore pipeline. Read it with Pipeline.from_mindspore.")
    for key in config:
        if key not in _KEYS:
            hint = suggest(str(key), _KEYS) or f" It has {', '.join(_KEYS)}."
            raise PipelineError(f"a pipeline has no setting {key!r}.{hint}")
    if not isinstance(entries := config.get("ops"), list | tuple):
        raise PipelineError(f"`ops` must be a list, such as [HorizontalFlip], not {entries!r:.80}.")
    return list(entries), {key: config[key] for key in _OPTIONS if key in config}


def write_config(config: Mapping[str, Any], path: PathLike) -> None:
    """JSON if the name ends in .json, and else YAML."""
    path = expanded(path)
    if path.suffix.lower() == ".json":
        write_json(path, config)
        return
    yaml = YAML(typ="safe", pure=True)
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(config, text := io.StringIO())
    write_text(path, text.getvalue())


@contextmanager
def reading(path: PathLike) -> Iterator[Any]:
    """Yield the file's document. An error within the block names the file."""
    try:
        document = read_document(path)
    except ConfigError as error:
        raise PipelineError(str(error)) from error
    try:
        yield document
    except PipelineError as error:
        raise PipelineError(f"cannot use {path}: {error}") from error
