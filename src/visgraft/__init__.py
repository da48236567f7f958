"""Graft any pretrained vision weights onto any model, and fine-tune it on your images."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that `import visgraft` costs neither torch nor numba.
_HOMES = {
    "VisgraftError": "core.errors",
    "WeightsError": "core.errors",
    "Sample": "core.sample",
    "Batch": "core.batch",
    "pad_images": "core.padding",
    "collate": "core.padding",
    "resize_masks": "core.padding",
    "ground": "loading.grounding",
    "offload": "loading.wrap",
    "Registry": "core.registry",
    "setup": "core.world",
    "read_weights": "weights.read",
    "match_weights": "weights.load",
    "load_weights": "weights.load",
    "WeightPlan": "weights.plan",
    "open_dataset": "data.open",
    "Sampler": "data.sampler",
    "Run": "runs.run",
    "build_model": "models.build",
    "freeze": "models.freeze",
    "unfreeze": "models.freeze",
    "Loader": "loading.loader",
    "load_config": "config.load",
    "load": "inference.load",
    "train": "training.train",
}
_PACKAGES = ("augment", "config", "data", "models", "runs", "training")

__all__ = [*_HOMES, *_PACKAGES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
