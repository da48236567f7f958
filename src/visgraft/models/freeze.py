"""Freeze and unfreeze parts of a model by name, with their BatchNorm statistics held."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from visgraft.core.errors import ModelError, first_few, suggest
from visgraft.core.modules import plain_name, unwrap
from visgraft.models.stages import list_stages

Pattern = str | Iterable[str]

_WRAPPER_PREFIX = re.compile(r"^\^?((module|_orig_mod)\\?\.)+")
_TOKEN = re.compile(r"\\.\*?|\[[^\]]*\]\*?|\.[*+]|\)\*|.")


def matching_parameters(model: nn.Module, pattern: Pattern) -> list[str]:
    """The names of the parameters that `freeze(model, pattern)` would freeze.

    A pattern matches whole segments of a dotted name, so `layer1` leaves `layer10` alone. A plain name that the
    model has at its top level means that one (`conv1` is the stem); all else matches at any depth (`bias`, `*conv1`).
    `|`, `*` and regular expressions work, but a dot is always a dot.

    Raises:
        ModelError: The pattern, or one of its alternatives, matches nothing.
    """
    return [name for name, tensor in _select(model, pattern).items() if isinstance(tensor, nn.Parameter)]


def freeze(model: nn.Module, pattern: Pattern, *, hold_statistics: bool = True) -> list[str]:
    """Stop training the parameters that match (see `matching_parameters`), and return their names.

    A norm layer whose parameters are all frozen stays in eval mode through `model.train()`,
    unless `hold_statistics` is False.
    """
    return _set_frozen(model, _select(model, pattern), frozen=True, hold=hold_statistics)


def unfreeze(model: nn.Module, pattern: Pattern) -> list[str]:
    """Undo `freeze` for the parameters that match, and return their names.

    Under DistributedDataParallel, call this and `freeze` on every rank, between steps, and pass the wrapper:
    it has to learn which parameters to synchronise.
    """
    return _set_frozen(model, _select(model, pattern), frozen=False, hold=False)


def freeze_stages(model: nn.Module, count: int, *, hold_statistics: bool = True) -> list[str]:
    """Freeze the stem and the first `count` stages of `list_stages`: 2 is a ResNet up to and including `layer2`."""
    stages = list_stages(model)
    if not 0 <= count < len(stages):
        raise ModelError(f"cannot freeze {count} stages: the model has {len(stages) - 1}. Give 0 for the stem alone.")
    names = {name for stage in stages[: count + 1] for name in stage}
    chosen = {name: tensor for name, tensor in _named_tensors(model).items() if name in names}
    return _set_frozen(model, chosen, frozen=True, hold=hold_statistics)


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters, and the running means, by which a norm layer without parameters can be named."""
    model = unwrap(model)
    means = [item for item in model.named_buffers(remove_duplicate=False) if item[0].endswith("running_mean")]
    return {plain_name(name): tensor for name, tensor in (*model.named_parameters(remove_duplicate=False), *means)}


def _select(model: nn.Module, pattern: Pattern) -> dict[str, Tensor]:
    tensors = _named_tensors(model)
    chosen: set[str] = set()
    for text in [pattern] if isinstance(pattern, str) else pattern:
        for alternative in _alternatives(text):
            found = _match(alternative, tensors) or _match(_WRAPPER_PREFIX.sub("", alternative), tensors)
            if not found:
                raise ModelError(f"the pattern {alternative!r} matches no parameter.{_hint(alternative, tensors)}")
            chosen.update(found)
    return {name: tensor for name, tensor in tensors.items() if name in chosen}


def _alternatives(pattern: str) -> Iterator[str]:
    """Split at each `|` or comma outside brackets, so that a typo in one part cannot hide behind the others."""
    depth = start = 0
    for position, character in enumerate(pattern):
        depth += (character in "([{") - (character in ")]}")
        if character in "|," and depth == 0:
            yield pattern[start:position].strip()
            start = position + 1
    yield pattern[start:].strip()


def _match(alternative: str, names: Iterable[str]) -> list[str]:
    alternative = re.sub(r"\\?\.$", "", alternative)
    plain = alternative.replace("\\.", ".")
    if at_top := [name for name in names if f"{name}.".startswith(f"{plain}.")]:
        return at_top
    # After a number, ".*" must not go on with it: "layer1.*" is not meant to take layer10.
    rewritten = {".": r"\.", "*": ".*", ".*": r"(?!(?<=\d)\d).*", ".+": r"(?!(?<=\d)\d).+"}
    body = "".join(rewritten.get(token, token) for token in _TOKEN.findall(alternative))
    try:
        expression = re.compile(rf"(?<![^.])(?:{body})(?![^.])")
    except re.error as error:
        raise ModelError(f"the pattern {alternative!r} is ill-formed: {error.msg}. Try layer1|layer2.") from error
    return [name for name in names if expression.search(name)]


def _hint(alternative: str, names: Iterable[str]) -> str:
    depth = alternative.count(".") + 1
    paths = [name.split(".") for name in names]
    runs = {".".join(path[start : start + depth]) for path in paths for start in range(len(path))}
    top = dict.fromkeys(path[0] for path in paths)
    return suggest(alternative, sorted(runs)) or f" The model's parts are {first_few(top, 12)}."


@contextmanager
def _keeping_ranks_equal(model: nn.Module) -> Iterator[None]:
    """DistributedDataParallel fixes its list of synchronised parameters when it wraps, so make it wrap again."""
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    for wrapper in wrappers:
        if wrapper.process_group is not torch.distributed.group.WORLD or getattr(wrapper, "_comm_hooks", None):
            raise ModelError(
                "cannot freeze or unfreeze through a DistributedDataParallel with its own process group or "
                "communication hook. Pass model.module instead, and then wrap it anew."
            )
    yield
    for wrapper in wrappers:
        if any(parameter.requires_grad for parameter in wrapper.parameters()):
            wrapper._remove_autograd_hooks()
            # Restoring its own state is how it builds a new reducer around the same module.
            wrapper.__setstate__(wrapper.__getstate__())


def _set_frozen(model: nn.Module, chosen: dict[str, Tensor], *, frozen: bool, hold: bool) -> list[str]:
    parameters = {name: tensor for name, tensor in chosen.items() if isinstance(tensor, nn.Parameter)}
    with _keeping_ranks_equal(model):
        for parameter in parameters.values():
            parameter.requires_grad_(not frozen and (parameter.is_floating_point() or parameter.is_complex()))
            if frozen:
                # Optimisers skip a parameter only when it has no gradient; a zero one still gets weight decay.
                parameter.grad = None
    touched = {id(tensor) for tensor in chosen.values()}
    for layer in model.modules():
        own = list(layer.parameters(recurse=False))
        mean = getattr(layer, "running_mean", None)
        if mean is None or not any(id(tensor) in touched for tensor in (*own, mean)):
            continue
        if hold and not any(parameter.requires_grad for parameter in own):
            # An attribute of the layer, unlike a new class or a closure, survives deepcopy and pickling.
            layer.__dict__["train"] = partial(_train_all_but_statistics, layer)
            layer.training = False
        elif layer.__dict__.pop("train", None):
            layer.training = unwrap(model).training
    return list(parameters)


def _train_all_but_statistics(layer: nn.Module, mode: bool = True) -> nn.Module:
    type(layer).train(layer, mode)
    layer.training = False
    return layer
