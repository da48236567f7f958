"""Our dense models go by their backbone's name and their head's: "resnet50+boxes", "resnet50+masks"."""

from collections.abc import Callable
from typing import Any

from torch import nn

from visgraft.core.errors import ModelError
from visgraft.models.blueprint import Blueprint
from visgraft.models.dense.detector import DenseDetector
from visgraft.models.dense.neck import DenseModel, spaced_depths
from visgraft.models.dense.segmenter import Segmenter
from visgraft.models.memory_layout import prefers_channels_last
from visgraft.models.provider import ModelProvider, Options
from visgraft.models.spec import describe_fault

# By the task.
ENDINGS = {"detect": "+boxes", "segment": "+masks"}


def backbone_of(name: str) -> str | None:
    """None unless `name` is that of a dense model."""
    return name.rpartition("+")[0] if name.endswith(tuple(ENDINGS.values())) else None


def backbone_options(options: Options) -> dict[str, Any]:
    """The backbone sees one tile."""
    own = {name: value for name, value in options.items() if name != "tile_size"} | {"num_classes": 0}
    return own | ({"image_size": options["tile_size"]} if options.get("tile_size") else {})


class DenseModels(ModelProvider):
    """`provider_of` gives the provider of a backbone."""

    def __init__(self, provider_of: Callable[[str], ModelProvider]) -> None:
        self._provider_of = provider_of

    def owns(self, name: str) -> bool:
        return bool(backbone := backbone_of(name)) and backbone_of(backbone or "") is None

    def construct(self, name: str, options: Options) -> DenseModel:
        backbone = name.rpartition("+")[0]
        return self.around(self._provider_of(backbone).construct(backbone, backbone_options(options)), name, options)

    def around(self, classifier: nn.Module, name: str, options: Options) -> DenseModel:
        """The model `name` with the weights of `classifier`, which is its backbone as a model without classes."""
        if not options.get("num_classes"):
            raise ModelError(f"{name} cannot do without its head. Give one class or more.")
        backbone = self._maps(classifier, Blueprint(name.rpartition("+")[0], backbone_options(options)))
        common = backbone, options["num_classes"], options.get("in_channels", 3), prefers_channels_last(classifier)
        if name.endswith(ENDINGS["segment"]):
            return Segmenter(*common)
        tile = options.get("tile_size")
        return DenseDetector(*common, (tile[0], tile[1]) if tile else None)

    def describe(self, name: str) -> Blueprint:
        return Blueprint(name, task=next(task for task, ending in ENDINGS.items() if name.endswith(ending)))

    def imports_code(self, name: str) -> bool:
        backbone = name.rpartition("+")[0]
        return self._provider_of(backbone).imports_code(backbone)

    def _maps(self, classifier: nn.Module, blueprint: Blueprint) -> nn.Module:
        # A library's own choice among the blocks of a transformer is its last three, which are much alike.
        listed = getattr(classifier, "feature_info", None)
        has_one_scale = isinstance(listed, list) and len({each["reduction"] for each in listed}) == 1
        depths = spaced_depths(len(listed or ())) if has_one_scale else None
        try:
            return self._provider_of(blueprint.name).features(classifier, blueprint, depths)
        except Exception as error:  # Tracing runs the model's own code.
            raise ModelError(
                f"{blueprint.name} gives no feature maps, which boxes and masks need: {describe_fault(error)}. "
                "Use a model that has them, such as resnet50, convnext_tiny or vit_small_patch14_dinov2."
            ) from error
