"""The licence that comes with pretrained weights, and so binds what is trained from them."""

import re
from collections.abc import Mapping
from contextlib import suppress

from visgraft.core.console import log
from visgraft.core.errors import WeightsError
from visgraft.models.spec import ModelSpec
from visgraft.weights.checkpoint import Checkpoint

_LONGEST_NAME = 200
# SPDX's and the Hub's names for those that ask for no more than credit.
_PERMISSIVE = re.compile(
    r"(apache|mit|isc|zlib|ncsa|afl|ecl|bsl|cc0|cc-by|odc-by|pddl|unlicense|wtfpl|cdla-permissive)(-[\d.]+)?"
    r"|0?bsd(-[23]-clause(-clear)?)?"
)


def license_of(checkpoint: Checkpoint, stated: str | None = None) -> str | None:
    """From a model file, a library's word (`stated`) or the files beside the weights. The strictest counts."""
    spec = ModelSpec.from_metadata(checkpoint.metadata, checkpoint.name)
    found = [spec and spec.license, stated, *_in_card(checkpoint.read_card())]
    with suppress(WeightsError):
        timm_config = checkpoint.read_config().get("pretrained_cfg")
        found.append(timm_config.get("license") if isinstance(timm_config, Mapping) else None)
    names = [each.strip()[:_LONGEST_NAME] for each in found if isinstance(each, str) and each.strip()]
    return min(names, key=is_permissive, default=None)


def is_permissive(name: str) -> bool:
    return _PERMISSIVE.fullmatch(re.sub(r"[ _]+(licen[cs]e\b[ _]*)?", "-", name.lower()).strip("-")) is not None


def warn_of_license(name: str | None, source: object) -> None:
    if name is not None and not is_permissive(name):
        log.warning(
            "the weights of %s have the licence %r, which may forbid commercial use or set other terms, also for "
            "models that are trained from them. Read it before you use or share this model.", source, name,
        )  # fmt: skip


def _in_card(card: Mapping[str, object]) -> list[object]:
    """A card may list several, and calls one that the Hub does not know "other"."""
    listed = card.get("license")
    names = listed if isinstance(listed, list) else [listed]
    return [card.get("license_name") or each if each == "other" else each for each in names]
