"""The sources of models, and the way from a name to a newly initialised model."""

from torch import nn

from visgraft.core.errors import ModelError, VisgraftError, suggest
from visgraft.models.dense.provider import DenseModels
from visgraft.models.detectors import TransformersDetectors
from visgraft.models.factories import Factories
from visgraft.models.given import GivenModules
from visgraft.models.pooling import Pooling, without_pooling
from visgraft.models.provider import ModelProvider, Options
from visgraft.models.spec import describe_fault
from visgraft.models.timm_models import TimmModels
from visgraft.models.transformers_models import TransformersModels

DENSE = DenseModels(lambda backbone: provider_of(backbone))
# The first that owns a name, or that can describe a repository, gets it.
PROVIDERS: list[ModelProvider] = [
    DENSE,
    GivenModules(),
    Factories(),
    TransformersDetectors(),
    TransformersModels(),
    TimmModels(),
]


def provider_of(name: str) -> ModelProvider:
    """The provider that builds `name`, or a `ModelError` with the names that are near."""
    for provider in PROVIDERS:
        if provider.owns(name):
            return provider
    raise ModelError(f"unknown model {name!r}.{_hint(name)}")


def construct(name: str, options: Options) -> nn.Module:
    """A newly initialised model. Nothing here uses the network."""
    provider = provider_of(name)
    try:
        module = provider.construct(name, without_pooling(options))
        if pooling := Pooling.from_options(options):
            pooling.attach(module)
        return module
    except VisgraftError:
        raise
    except Exception as error:  # Constructors refuse an option with errors of every kind, assertions included.
        raise ModelError(
            f"cannot build {name} with the options {dict(options)}: {describe_fault(error)}. "
            "Check the options and the image size."
        ) from error


def _hint(name: str) -> str:
    known = [each for provider in PROVIDERS for each in provider.names()]
    if prefixed := [each for each in known if each.endswith(f":{name}")]:
        return f" Did you mean {prefixed[0]}?"
    if name.count("/") == 1 and not name.startswith((".", "/")):
        return f" There is no such folder; for a model on the Hugging Face Hub, write hf:{name}."
    forms = " Give a timm name, hf:org/name, package.module:factory, a registered name or a run folder."
    return suggest(name.partition(".")[0], known) or forms
