"""Low-rank adapters, as peft and loralib save them."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from visgraft.core.errors import first_few
from visgraft.weights.checkpoint import ADAPTER_CONFIG
from visgraft.weights.folding.folded import Folded
from visgraft.weights.matching.refusal import Refusal
from visgraft.weights.steps import step

Config = Mapping[str, object]

_PIECE = re.compile(
    r"(?P<owner>.*\.)?lora_(?P<embedding>embedding_)?(?P<piece>A|B|magnitude_vector)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.(?P<leaf>weight|bias))?"
)
_PREFIX = "base_model.model."
_BASE = re.compile(r"(?<![^.])base_layer\.")
_SAVED = re.compile(r"(?<![^.])modules_to_save\.([^.]+)\.")
_REPLACED = re.compile(r"(?<![^.])original_module\.")
# With any of these a layer computes something other than its weight plus B @ A.
_VARIANTS = (
    *("use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config", "kasa_config"),
    *("layer_replication", "target_parameters", "trainable_token_indices"),
)
_MERGE = "merge it where it was made, as peft's merge_and_unload() does, and save that model"


def fold_adapters(file: Folded, config: Config | None, model: Collection[str], left_out: Collection[str]) -> None:
    """Add each adapter to its layer's weight, and take peft's wrappers out of the names."""
    if any(_PIECE.fullmatch(name) or _BASE.search(name) for name in model):
        return
    names = [name for name in file if name not in left_out]
    pieces = {name: match for name in names if "lora_" in name and (match := _PIECE.fullmatch(name))}
    if not pieces and not any(_BASE.search(name) or _SAVED.search(name) for name in names):
        return
    adapters = {match["adapter"] for match in pieces.values() if match["adapter"]}
    adapters |= {match[1] for name in names if (match := _SAVED.search(name))}
    if len(adapters) > 1:
        raise Refusal(
            f"the file has the adapters {first_few(sorted(adapters))}, and does not say which are active",
            f"Keep one and name the others in `skip`, with its {ADAPTER_CONFIG} beside the file.",
        )
    _unwrap(file, [name for name in names if name not in pieces])
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for name, match in pieces.items():
        layers[_plain(match["owner"] or "")]["bias" if match["leaf"] == "bias" else match["piece"]] = name
    for owner, layer in layers.items():
        candidates = (owner + leaf for leaf in ("weight", "in_proj_weight", "conv.weight"))
        if (base := next((name for name in candidates if name in file), None)) is None:
            raise Refusal(
                f"the file has an adapter for {owner[:-1]}, but not the weight that it was trained on",
                f"Put the base model beside it as model.safetensors, under the adapter's names, or {_MERGE}.",
            )
        try:
            _fold_layer(file, base, owner, layer, config)
        except Refusal as refusal:
            # It may belong to a part of the file that the model does not need.
            for name in layer.values():
                file.drop(name)
            file.problems[base] = refusal


def _plain(name: str) -> str:
    return _SAVED.sub("", _BASE.sub("", name.removeprefix(_PREFIX)))


def _unwrap(file: Folded, names: Collection[str]) -> None:
    """A module that was trained whole takes the place of the base model's."""
    wrappers = {name[: match.start()] for name in names if (match := _BASE.search(name))}
    if any(map(_SAVED.search, names)):
        for name in filter(_REPLACED.search, names):
            file.drop(name)
    for name in sorted((name for name in names if name in file), key=lambda name: bool(_SAVED.search(name))):
        if _plain(name) != name:
            file.fold(_plain(name), [name])
    for name in names:
        for depth in range(name.count(".") + 1):
            owner = "".join(f"{segment}." for segment in name.split(".")[:depth])
            if owner in wrappers and not name.startswith(f"{owner}base_layer."):
                problem = Refusal(f"{name} belongs to an adapter that is not LoRA", f"First {_MERGE}.")
                file.problems[_plain(owner) + "weight"] = problem


def _fold_layer(file: Folded, base: str, owner: str, layer: Mapping[str, str], config: Config | None) -> None:
    if not {"A", "B"} <= layer.keys() or ("bias" in layer and owner + "bias" not in file):
        raise Refusal(f"the adapter of {owner[:-1]} is not whole", f"Save it again, or {_MERGE}.")
    shape, down, up = file.shape(base), file.shape(layer["A"]), file.shape(layer["B"])
    is_bare = not layer["A"].endswith(".weight") and "lora_embedding" not in layer["A"]
    if (
        min(len(shape), len(down), len(up)) < 2
        or not 0 < down[0] == math.prod(up[1:])
        or up[0] * math.prod(down[1:]) != math.prod(shape)
        or (len(shape) == 2 and up[0] not in shape)
    ):
        raise Refusal(f"the adapter of {owner[:-1]} is not one low-rank product of its shape", f"First {_MERGE}.")
    scale = 0.0
    if file[layer["B"]].any() or "bias" in layer:
        # loralib widens a convolution's rank by the size of its kernel.
        rank = down[0] // shape[-1] if is_bare and len(shape) > 2 else down[0]
        scale = _scale(config, owner[:-1], rank, has_own_base=any(map(_BASE.search, file.origins(base))))
    is_turned = len(shape) == 2 and (
        up[0] != shape[0]
        or "lora_embedding" in layer["A"]
        or (shape[0] == shape[1] and bool((config or {}).get("fan_in_fan_out")))
    )
    if is_bare and scale and _seems_merged(file, base, layer, scale, is_turned):
        raise Refusal(
            f"{base} seems to hold its adapter already, as loralib's layers do in eval mode",
            'If so, pass skip=["lora_A", "lora_B"]. Otherwise add the adapter in a `transform`.',
        )
    turn = ["transpose at 0"] * is_turned
    pieces, steps = [base, layer["A"], layer["B"]], [*turn, step("lora", scale)]
    if "magnitude_vector" in layer:
        rows = shape[-1] if is_turned else shape[0]
        pieces.append(layer["magnitude_vector"])
        steps += [step("reshape", rows, *[1] * (len(shape) - 1), at=1), "weightnorm"]
    if "bias" in layer:
        file.fold(owner + "bias", [owner + "bias", layer["bias"]], step("add", scale))
    file.fold(base, pieces, *steps, *turn)
    file.notes["the file's low-rank adapters are added to its weights"] = None


def _seems_merged(file: Folded, base: str, layer: Mapping[str, str], scale: float, is_turned: bool) -> bool:
    """Whether the weight holds nearer to one of the adapter's product than to none."""
    change = scale * (file[layer["B"]].flatten(1).float() @ file[layer["A"]].flatten(1).float()).flatten()
    weight = (file[base].t() if is_turned else file[base]).flatten().float()
    return bool(weight @ change > change @ change / 2)


def _scale(config: Config | None, module: str, rank: int, *, has_own_base: bool) -> float:
    if config is None:
        raise Refusal(
            f"the file has a low-rank adapter for {module}, and nothing says how it is scaled",
            f'Load it from a file with {ADAPTER_CONFIG} beside it, which needs only {{"r": {rank}, "lora_alpha": '
            f"ALPHA}}, or {_MERGE}.",
        )
    variants = [key for key in _VARIANTS if config.get(key)]
    variants += ["peft_type"] * (str(config.get("peft_type", "LORA")).upper() != "LORA")
    # These take the adapter's first values out of the base weights, which then are not the published ones.
    if not has_own_base and config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        variants.append("init_lora_weights")
    if variants:
        raise Refusal(f"{ADAPTER_CONFIG} has a {variants[0]} that cannot be folded in", f"First {_MERGE}.")
    alpha = _for_module(config, "alpha_pattern", module, config.get("lora_alpha"))
    stated = _for_module(config, "rank_pattern", module, config.get("r", rank))
    if isinstance(alpha, bool) or not isinstance(alpha, int | float) or not abs(alpha) < 1e9:
        raise Refusal(f"{ADAPTER_CONFIG} has no number as lora_alpha", "Use the one that was saved with the adapter.")
    if stated != rank:
        raise Refusal(
            f"{ADAPTER_CONFIG} gives {module} the rank {stated!r}, and its adapter has {rank}",
            "Use the one that was saved with the adapter.",
        )
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _for_module(config: Config, key: str, module: str, default: object) -> object:
    """The value of the first pattern that fits the end of the module's name."""
    patterns = config.get(key) or {}
    try:
        if not isinstance(patterns, dict):
            raise re.error("it is not an object")
        for pattern, value in patterns.items():
            # Matching these can take years.
            if re.search(r"\)[*+{]", pattern) or len(re.findall(r"[*+?{]", pattern)) > 4:
                raise re.error(f"{pattern[:60]!r} has too many repeats")
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
    except re.error as error:
        raise Refusal(f"the {key} of {ADAPTER_CONFIG} is at fault: {error}", "Name the layers plainly.") from error
    return default
