"""The patterns of `skip` and `rename`. They match whole segments, so "layer1" is not "layer10"."""

import re
from collections.abc import Collection, Mapping

from visgraft.core.errors import WeightsError, suggest
from visgraft.weights.matching.words import Path

# What torch.compile and the activation checkpointing and FSDP wrappers put into names, at any depth.
_INSERTED = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def split_name(name: str) -> Path:
    """The segments of a tensor's name, without those that wrappers added."""
    segments = [segment for segment in re.split(r"[./]", name) if segment and segment not in _INSERTED]
    return (*(segment for segment in segments[:-1] if segment != "module"), *segments[-1:]) or (name,)


def find(pattern: str, paths: Collection[Path], option: str) -> dict[Path, re.Match[str]]:
    """The names that start with the pattern or, if none does, the names that hold it anywhere."""
    if not isinstance(pattern, str):
        raise WeightsError(f"`{option}` takes names as text, not {pattern!r}.")
    found: dict[Path, re.Match[str]] = {}
    for choice in pattern.split("|"):
        text = ".".join(split_name(choice.strip() + ".x")[:-1])
        if not text:
            # An empty pattern, or a wrapper's name: it stands for the start of every name.
            return {path: match for path in paths if (match := re.match("", ".".join(path)))}
        body = "([^.]*)".join(map(re.escape, re.split(r"\*+", text))) + r"(?![^.])"
        for start in (r"^", r"(?<![^.])"):
            if here := {path: match for path in paths if (match := re.search(start + body, ".".join(path)))}:
                found |= here
                break
        else:
            known = {".".join(path[:depth]) for path in paths for depth in range(1, len(path) + 1)}
            raise WeightsError(
                f"{choice!r} in `{option}` matches no name.{suggest(text, known)} "
                "A pattern is whole segments of a name, with * for any part of one segment."
            )
    return found


def rename_paths(paths: Mapping[str, Path], rename: Mapping[str, str]) -> dict[str, Path]:
    """Apply to each name the longest entry that matches it. Entries do not chain, so two names can swap."""
    renamed: dict[Path, Path] = {}
    for pattern in sorted(rename, key=lambda pattern: len(str(pattern))):
        replacement = rename[pattern]
        if not isinstance(replacement, str) or replacement.count("*") > str(pattern).count("*"):
            raise WeightsError(f"`rename` cannot turn {pattern!r} into {replacement!r}. Give text with no more *.")
        for path, match in find(pattern, set(paths.values()), "rename").items():
            middle = replacement
            for part in match.groups():
                middle = middle.replace("*", part, 1)
            renamed[path] = split_name(f"{match.string[: match.start()]}.{middle}.{match.string[match.end() :]}")
    return {name: renamed.get(path, path) for name, path in paths.items()}
