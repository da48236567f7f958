"""The network that a `config.json` of timm or transformers describes. The library builds it, from plain values only."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from visgraft.weights.network import CannotRun, Network
from visgraft.weights.steps import grid_of
from visgraft.weights.tracing.twin import call, quiet_run
from visgraft.weights.trust import harmless_part, size_limited

CONFIG = "config.json"

Config = Mapping[str, Any]

# They say nothing of what the layers compute at one size, in eval mode.
_BESIDE_THE_POINT = r"^_|label|drop|architectures|dtype|version|image_size|num_channels|problem_type"
_TRAINING_ONLY = r"^_|training|drop|momentum|num_classes|out_features|checkpointing"
_INITIALISERS = r"(.*(uniform|normal)|erfinv|mul|add|clamp|fill|zero)_"


class NotItsConfig(CannotRun):
    """The config describes a network with other tensors than the file's."""


def describes(config: Config, model: nn.Module) -> bool:
    """Whether `model` was built from this very config, so that comparing the two would show nothing."""
    if "architecture" in config:
        built_as = getattr(model, "pretrained_cfg", {}).get("architecture")
        if built_as != config["architecture"] or config.get("model_args"):
            return False
        import timm

        # timm keeps no record of the options that a model was built with, but its layers show them.
        with torch.device("meta"), _Uninitialised(), quiet_run():
            return _settings(timm.create_model(built_as)) == _settings(model)
    own: Any = next((module.config for module in model.modules() if hasattr(module, "config")), None)
    if not hasattr(own, "to_dict") or config.get("model_type", "?") != own.model_type:
        return False
    return _is_same(config, own.to_dict(), type(own)().to_dict())


def _settings(model: nn.Module) -> dict[tuple[str, str], object]:
    """The kind and the plain attributes of each module, but for those that a new head or dropout changes."""
    found: dict[tuple[str, str], object] = {}
    for name, module in model.named_modules():
        if "drop" not in name.rpartition(".")[2]:
            plain = {key: value for key, value in vars(module).items() if isinstance(value, int | float | str | tuple)}
            found |= {(name, key): value for key, value in plain.items() if not re.search(_TRAINING_ONLY, key)}
            found[name, ""] = type(module)
    return found


def _is_same(stated: Config, own: Config, defaults: Config) -> bool:
    for key, value in own.items():
        theirs = stated.get(key, defaults.get(key))
        if isinstance(value, dict) and isinstance(theirs, dict) and key.endswith("_config"):
            if not _is_same(theirs, value, value):
                return False
        elif not re.search(_BESIDE_THE_POINT, key) and json.dumps(value, default=str) != json.dumps(
            theirs, default=str
        ):
            return False
    return True


def described_network(config: Config) -> Network | None:
    """None if the config is neither library's."""
    if "architecture" not in config and "model_type" not in config:
        return None
    built: dict[tuple[int, ...], nn.Module] = {}

    def run(tensors: Mapping[str, Tensor], images: Tensor) -> object:
        size = tuple(images.shape[2:])
        if size not in built:
            build = _timm_model if "architecture" in config else _transformers_model
            with size_limited(tensors, CONFIG):
                built[size] = build(config, tensors, size).eval()
        return _image_outputs(built[size], images)

    return Network(CONFIG, run)


def _image_outputs(model: nn.Module, images: Tensor) -> object:
    if not hasattr(model, "config"):
        return model(images)
    # A model that also reads text runs on images alone through this method.
    return call(getattr(model, "get_image_features", model), {"pixel_values": images})


def _timm_model(config: Config, tensors: Mapping[str, Tensor], size: tuple[int, ...]) -> nn.Module:
    import timm

    name, pretrained = str(config["architecture"]), config.get("pretrained_cfg", config)
    if not name.replace("_", "").isalnum() or not timm.is_model(name):
        raise CannotRun(f"timm {timm.__version__} has no model {name[:40]!r}")
    stated = {"num_classes": config.get("num_classes", 0), "in_chans": pretrained.get("input_size", [3])[0]}
    stated |= {key: config[key] for key in ("global_pool",) if isinstance(config.get(key), str)}
    options: dict[str, Any] = harmless_part(stated | (config.get("model_args") or {}))
    if pretrained.get("fixed_input_size"):
        options["img_size"] = size[0] if size[0] == size[1] else size
    with _without_values(), _Uninitialised():
        model = timm.create_model(name, **options)
    wanted = model.state_dict()
    if lacking := [name for name, _ in model.named_parameters() if name not in tensors]:
        raise NotItsConfig(f"the file lacks its {lacking[0]}")
    fitted = {name: tensors[name] for name in wanted if name in tensors}
    # A table of 7x28 positions has the shape of one of 14x14.
    is_reshaped = size[0] != size[1] and list(size) != list(pretrained.get("input_size", ()))[1:]
    for name, tensor in fitted.items():
        if tensor.shape != wanted[name].shape or (is_reshaped and name.endswith("pos_embed")):
            fitted[name] = _at_size(tensor, wanted[name].shape, size)
    model.load_state_dict(fitted, strict=False, assign=True)
    return model


def _transformers_model(config: Config, tensors: Mapping[str, Tensor], size: tuple[int, ...]) -> nn.Module:
    if find_spec("transformers") is None:
        raise CannotRun("transformers is not installed")
    import transformers

    kind = str(config["model_type"])
    if kind not in transformers.CONFIG_MAPPING or kind.startswith("timm_"):
        raise CannotRun(f"transformers {transformers.__version__} has no model {kind[:40]!r}")
    # A masked autoencoder would otherwise drop most of the image.
    settings = harmless_part(config) | ({"mask_ratio": 0.0} if "mask_ratio" in config else {})
    settings["num_labels"] = len(config.get("id2label") or "01")
    own = transformers.CONFIG_MAPPING[kind].from_dict(settings)
    named = [getattr(transformers, str(name), None) for name in config.get("architectures") or ()]
    classes: Any = [each for each in named if isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)]
    model_class: Any = classes[0] if classes else transformers.MODEL_MAPPING[type(own)]
    with _silenced(transformers.logging):
        model, found = model_class.from_pretrained(
            None, config=own, state_dict=dict(tensors), dtype=torch.float32, output_loading_info=True
        )
    # What the library had to invent would make the comparison meaningless, wherever it then runs.
    invented = {name for name in found["missing_keys"] if "num_batches" not in name}
    if 2 * len(invented) > len(tensors):
        raise NotItsConfig(f"the file lacks its {min(invented)}")
    for name, parameter in model.named_parameters():
        if name in invented:
            parameter.data.fill_(torch.nan)
    _take_size(model, size)
    return model


def _take_size(model: nn.Module, size: tuple[int, ...]) -> None:
    """Resample a table of positions for `size` as the plan does. The library's own way gives other values."""
    for module in model.modules():
        table, patches = getattr(module, "position_embeddings", None), getattr(module, "patch_embeddings", None)
        stated, patch = getattr(patches, "image_size", None), getattr(patches, "patch_size", None)
        if isinstance(table, nn.Parameter) and isinstance(stated, tuple | list) and tuple(stated) != size and patch:
            old, new = ((sides[0] // patch[0]) * (sides[1] // patch[1]) for sides in (stated, size))
            shape = (1, table.shape[1] - old + new, table.shape[2])
            module.position_embeddings = nn.Parameter(_at_size(table, shape, size), requires_grad=False)
            module.image_size, patches.image_size, patches.num_patches = size, size, new  # type: ignore[union-attr, assignment]
            # Some resample the table again for any image that is not square, as if the table were.
            module.interpolate_pos_encoding = lambda *_, fitted=module.position_embeddings: fitted  # type: ignore[assignment]


def _at_size(tensor: Tensor, shape: tuple[int, ...], size: tuple[int, ...]) -> Tensor:
    """A square table of positions, resampled to `shape` for images of `size`."""
    from timm.layers import resample_abs_pos_embed

    leading = tensor.shape[1] - int(tensor.shape[1] ** 0.5) ** 2 if tensor.ndim == 3 else 0
    height, width = grid_of(max(shape[1] - leading, 0), size[1] / size[0]) if tensor.ndim == 3 else (0, 0)
    if tensor.ndim != 3 or height * width + leading != shape[1]:
        raise CannotRun("it is made for another image size")
    return resample_abs_pos_embed(tensor, [height, width], num_prefix_tokens=leading)


class _Uninitialised(TorchFunctionMode):
    """Passes over writes to tensors that hold no values. On those, torch takes longer to pretend than to do it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensor = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(tensor, Tensor) and tensor.is_meta and re.fullmatch(_INITIALISERS, getattr(func, "__name__", "")):
            return tensor
        return func(*args, **(kwargs or {}))


@contextmanager
def _without_values() -> Iterator[None]:
    """Parameters take no memory and no time to initialise. Buffers, which a file may lack, are still computed."""
    builder = get_ident()

    def emptied(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        return None if parameter is None or get_ident() != builder else nn.Parameter(parameter.to("meta"), False)

    with register_module_parameter_registration_hook(emptied):  # type: ignore[arg-type]
        yield


@contextmanager
def _silenced(logging: Any) -> Iterator[None]:
    level, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bar:
            logging.enable_progress_bar()
