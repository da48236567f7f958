"""What a source of models must be able to do. Only `owns` and `construct` have no default."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from visgraft.core.errors import ModelError
from visgraft.models.blueprint import Blueprint
from visgraft.models.features import blank_images, traced_features
from visgraft.models.spec import Preprocessing, describe_fault
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.load import load_weights
from visgraft.weights.plan import WeightPlan
from visgraft.weights.sources import Location
from visgraft.weights.trust import only_shapes_layers

# What a user passes on to a constructor or to `load_weights`.
Options = Mapping[str, Any]
Size = int | Sequence[int]


class ModelProvider(ABC):
    """Builds the models of one library. A model file is no provider: it names a model of one.

    Attributes:
        finds_boxes: Its models are `Detector`s. Otherwise they give one score for each of `num_classes` outputs.
        may_load_weights: Its constructors may load weights by themselves, so having none to load is no error.
    """

    finds_boxes = False
    may_load_weights = False

    @abstractmethod
    def owns(self, name: str) -> bool:
        """Whether `name` is of this provider's form."""

    @abstractmethod
    def construct(self, name: str, options: Options) -> nn.Module:
        """A new model, without the network. The common options are `num_classes`, `in_channels` and `image_size`."""

    def names(self) -> Sequence[str]:
        """The names to suggest for a mistyped one."""
        return ()

    def describe(self, name: str) -> Blueprint:
        """What is known about a name that it owns."""
        return Blueprint(name)

    def describe_repository(self, location: Location) -> Blueprint | None:
        """The model, task, classes and preprocessing that the files beside some weights state, if they are its own."""
        return None

    def read_preprocessing(self, location: Location) -> dict[str, Any]:
        """The fields of `Preprocessing` in such files, even if it cannot build their model. Empty for others' files."""
        return {}

    def with_common_names(self, options: Options) -> dict[str, Any]:
        """A user's options, with its library's words for the three common ones translated."""
        return dict(options)

    def fine_tuning_options(self, blueprint: Blueprint) -> dict[str, Any]:
        """Options that suit training on new classes. The user's own overrule them."""
        return {}

    def preprocessing(self, blueprint: Blueprint, size: Size | None) -> Preprocessing:
        """What is known, at the user's `size` if there is one, and completed with ImageNet's."""
        known = dict(blueprint.preprocessing)
        size = size if size is not None else known.get("size") or blueprint.options.get("image_size")
        if size is not None:
            known["size"] = (size, size) if isinstance(size, int) else tuple(size)
        return Preprocessing(**known)

    def with_present_names(self, module: nn.Module, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint after the renamings that its library is known to have made."""
        return checkpoint

    def load_own(self, module: nn.Module, blueprint: Blueprint, checkpoint: Checkpoint, options: Options) -> WeightPlan:
        """Load the weights that were published for this very model."""
        return load_weights(module, self.with_present_names(module, checkpoint), **options)

    def features(self, module: nn.Module, blueprint: Blueprint, out_indices: Sequence[int] | None) -> nn.Module:
        """A backbone with the weights of `module`, which gives NCHW maps and has `channels` and `strides`."""
        size = blueprint.options.get("image_size") or getattr(module, "image_size", 224)
        return traced_features(module, blank_images(blueprint, size), out_indices)

    def imports_code(self, name: str) -> bool:
        """Whether building `name` would run code that the name itself chooses."""
        return False

    def is_harmless(self, key: str, value: object) -> bool:
        """Whether a stranger's file may set this option."""
        return only_shapes_layers(key, value)


@contextmanager
def reading(file: str, location: Location) -> Iterator[None]:
    """Around the use of a repository's file: whatever is wrong in it becomes an error that names it."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError, ModelError) as error:
        detail = str(error) if isinstance(error, ModelError) else f"{describe_fault(error)}."
        raise ModelError(f"cannot use {file} of {location.name}: {detail}") from error


def checked_preprocessing(known: dict[str, Any]) -> dict[str, Any]:
    """`known`, or a `ModelError` if a field cannot work."""
    Preprocessing(**known)
    return known
