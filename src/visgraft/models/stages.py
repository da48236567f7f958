"""Divide any backbone into a stem and stages, from its structure alone."""

import re
from collections import defaultdict, deque

from torch import nn

from visgraft.core.errors import ModelError
from visgraft.core.modules import plain_name, unwrap
from visgraft.models.head import find_head


def list_stages(model: nn.Module) -> list[list[str]]:
    """The parameter names of the stem, and then of each stage. The head and its neck are in none.

    The stages are the outermost numbered siblings that hold most of the model: `layer1` to `layer4` of a ResNet,
    each block of a ViT. What lies between two of them goes with the later one.
    """
    model = unwrap(model)
    head = find_head(model)
    in_head = set() if head is None else set(head.parameters())
    siblings = _main_sequence(model)
    number_of = {parameter: number for number, stage in enumerate(siblings, 1) for parameter in stage.parameters()}
    stages: list[list[str]] = [[] for _ in range(len(siblings) + 1)]
    waiting: list[str] = []
    for name, parameter in model.named_parameters():
        if parameter in in_head:
            continue
        if parameter in number_of:
            number = number_of[parameter]
            stages[number if any(stages) else 0] += waiting
            stages[number].append(plain_name(name))
            waiting = []
        else:
            waiting.append(plain_name(name))
    # Where the stem is itself the first of the numbered siblings, nothing comes before them.
    return [stage for stage in stages if stage]


def stage_layers(model: nn.Module) -> list[list[nn.Module]]:
    """For each stage after the stem, the modules that the model calls for it. A mere list gives its members."""

    def called(module: nn.Module) -> list[nn.Module]:
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
        return [each for child in module.children() for each in called(child)] if is_list else [module]

    return [called(stage) for stage in _main_sequence(unwrap(model))]


def _main_sequence(model: nn.Module) -> list[nn.Module]:
    total = _count_parameters(model)
    queue = deque([model])
    while queue:
        parent = queue.popleft()
        families: dict[str, list[nn.Module]] = defaultdict(list)
        for name, child in parent.named_children():
            if _count_parameters(child):
                families[re.sub(r"\d+[a-z]?", "#", name)].append(child)
                queue.append(child)
        for family in families.values():
            if len(family) > 1 and 2 * sum(map(_count_parameters, family)) > total:
                return _without_lone_norms(family)
    raise ModelError(f"{type(model).__name__} has no numbered stages. Freeze its parts by name with `freeze`.")


def _without_lone_norms(family: list[nn.Module]) -> list[nn.Module]:
    """In a flat list such as VGG's, a norm layer belongs with the convolution before it."""
    stages: list[nn.Module] = []
    for member in family:
        if stages and all(parameter.ndim < 2 for parameter in member.parameters()):
            stages[-1] = nn.ModuleList([stages[-1], member])
        else:
            stages.append(member)
    return stages


def _count_parameters(module: nn.Module) -> int:
    return sum(1 for _ in module.parameters())
