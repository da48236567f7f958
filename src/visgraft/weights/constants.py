"""Tensors that nobody learned: counters, indices, attention masks, fixed filters. Neither side need have them."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from visgraft.weights.matching.words import Path, words

_LEARNED = frozenset({"weight", "bias", "running_mean", "running_var"})
# What is added to an attention score to shut it out is -100 in some codebases, and less in the rest.
_SHUT_OUT = -50


def is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def constants_in_model(model: nn.Module, tensors: Mapping[str, Tensor], paths: Mapping[str, Path]) -> dict[str, None]:
    """Its stored buffers that are no part of a layer."""
    parameters = {id(parameter) for parameter in model.parameters()}
    return {
        name: None
        for name, tensor in tensors.items()
        if paths[name][-1] not in _LEARNED and not (id(tensor) in parameters and is_real(tensor))
    }


def constants_in_file(
    model: nn.Module,
    own: Mapping[str, Tensor],
    own_paths: Mapping[str, Path],
    tensors: Mapping[str, Tensor],
    paths: Mapping[str, Path],
) -> set[str]:
    """Those that the model has as a constant, by name or by value, and those whose values no training gives."""
    constants = constants_in_model(model, own, own_paths)
    computed = defaultdict(list)
    for module in model.modules():
        for leaf in module._non_persistent_buffers_set:
            computed[leaf].append(module._buffers.get(leaf))
    leaves = {own_paths[name][-1] for name in constants} | computed.keys()
    leaves -= {path[-1] for name, path in own_paths.items() if name not in constants}
    learned_sizes = {tensor.shape for name, tensor in own.items() if name not in constants}
    fixed = [*(own[name] for name in constants), *(each for alike in computed.values() for each in alike)]
    fixed += [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    by_size = defaultdict(list)
    for each in fixed:
        if each is not None and not each.is_meta:
            by_size[each.numel()].append(each)

    by_path = {path: name for name, path in paths.items()}
    found = set()
    for name, (*owner, leaf) in paths.items():
        if leaf in _LEARNED or (leaf in ("mean", "var") and {(*owner, "mean"), (*owner, "var")} <= by_path.keys()):
            continue
        tensor, weight = tensors[name], by_path.get((*owner, "weight"))
        if leaf in leaves:
            is_constant = not is_real(tensor) or _is_namesake(leaf, tensor, computed.get(leaf, ()))
        elif weight and tensor.ndim > 1 and "mask" in leaf and tensors[weight].shape == tensor.shape:
            # One that prunes a weight matters, unless the weight is pruned already.
            is_constant = not tensors[weight][tensor == 0].any()
        elif not is_real(tensor):
            is_constant = True
        else:
            is_constant = (
                tensor.shape not in learned_sizes
                and not (tensor.is_meta or tensor.is_complex() or tensor.layout != torch.strided)
                and (_is_mask_or_index(leaf, tensor) or any(_equals(each, tensor) for each in by_size[tensor.numel()]))
            )
        if is_constant:
            found.add(name)
    return found


def _is_namesake(leaf: str, tensor: Tensor, computed: Collection[Tensor | None]) -> bool:
    """What the file has learned and the model computes, such as positions, is a difference between them."""
    ours = [each for each in computed if each is not None]
    if tensor.is_meta or not tensor.numel() or any(each.is_meta or not each.numel() for each in ours):
        return True
    if alike := [each for each in ours if each.shape == tensor.shape]:
        return any(torch.allclose(each.cpu().float(), tensor.cpu().float(), 1e-2, 1e-2) for each in alike)
    # Sines and cosines for another image size have the same range.
    if ours and {"pos", "embed"} <= words([leaf]):
        return any(abs(each.abs().max().item() - tensor.abs().max().item()) < 1e-2 for each in ours)
    return True


def _is_mask_or_index(leaf: str, tensor: Tensor) -> bool:
    """Whether it is a square table of whole numbers, or has only zeros and the value that shuts attention out."""
    if tensor.ndim < 2 or not tensor.numel() or not torch.equal(tensor := tensor.float(), tensor.round()):
        return False
    least, most = tensor.min().item(), tensor.max().item()
    if least <= _SHUT_OUT and most == 0:
        return bool(((tensor == 0) | (tensor == least)).all())
    # A window that is not shifted shuts nothing out. A token that is still zero is as blank, but not square.
    if least == most == 0:
        return tensor.ndim > 2 and tensor.shape[-1] == tensor.shape[-2] > 1 and "mask" in words([leaf])
    return 0 <= least < most and most > 1 and tensor.shape[-1] == tensor.shape[-2]


def _equals(own: Tensor, tensor: Tensor) -> bool:
    """Up to half precision. Two tensors that are all one value agree by chance."""
    if own.is_complex() or tensor.numel() < 2:
        return False
    own, tensor = own.detach().cpu().flatten().float(), tensor.cpu().flatten().float()
    return bool(own.min() < own.max()) and torch.allclose(own, tensor, 1e-2, 1e-6)
