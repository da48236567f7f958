"""From a name and options to a newly initialised model. Nothing here uses the network."""

from collections.abc import Mapping
from typing import Any

import timm
from torch import nn

from visgraft.core.errors import ModelError, VisgraftError, suggest
from visgraft.models import detectors, factories, timm_models, transformers_models
from visgraft.models.spec import describe_fault


def construct(name: str, options: Mapping[str, Any]) -> nn.Module:
    """`options` names the class count, channels and size `num_classes`, `in_channels` and `image_size`."""
    try:
        if name in factories.MODELS or ":" in name:
            return factories.construct(name, options)
        if detectors.is_detector(name):
            return detectors.construct(name, options)
        if name.startswith(transformers_models.PREFIX):
            return transformers_models.construct(name, options)
        if timm_models.has_model(name):
            return timm_models.construct(name, options)
    except VisgraftError:
        raise
    except Exception as error:  # Constructors refuse an option with errors of every kind, assertions included.
        raise ModelError(
            f"cannot build {name} with the options {dict(options)}: {describe_fault(error)}. "
            "Check the options and the image size."
        ) from error
    raise unknown_model(name)


def unknown_model(name: str) -> ModelError:
    if factories.is_torchvision_classifier(f"torchvision.models:{name}"):
        hint = f" For torchvision's, write torchvision.models:{name}."
    elif name.count("/") == 1 and not name.startswith((".", "/")):
        hint = f" There is no such folder; for a model on the Hugging Face Hub, write hf:{name}."
    else:
        hint = suggest(name.partition(".")[0], [*timm.list_models(), *factories.MODELS.names()])
    forms = " Give a timm name, hf:org/name, package.module:factory, a registered name or a run folder."
    return ModelError(f"unknown model {name!r}.{hint or forms}")
