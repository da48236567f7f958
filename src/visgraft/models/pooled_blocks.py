"""A vision transformer whose head reads several blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn

from visgraft.core.errors import ModelError


class PooledBlocks(VisionTransformer):
    """The head takes the class token and the mean of the patches after each of `pooled_blocks`, normalised."""

    pooled_blocks: list[int]
    prefers_channels_last = True

    def forward(self, images: Tensor) -> Tensor:  # type: ignore[override]
        blocks: Any = self.forward_intermediates(
            images, self.pooled_blocks, return_prefix_tokens=True, norm=True, output_fmt="NLC", intermediates_only=True
        )
        pooled = [tokens for patches, prefix in blocks for tokens in (prefix[:, 0], patches.mean(dim=1))]
        return self.head(self.head_drop(torch.cat(pooled, dim=1)))


def with_pooled_blocks(model: nn.Module, name: str, blocks: Sequence[int]) -> nn.Module:
    """Change `model` in place. Its tensors keep their names, and only its head changes in shape."""
    if type(model) is not VisionTransformer or model.global_pool != "token":
        raise ModelError(
            f"pooled_blocks is for timm's plain ViTs with a class token, and {name} is none. Leave it out."
        )
    if sorted(set(blocks) & set(range(len(model.blocks)))) != list(blocks):
        raise ModelError(f"pooled_blocks is {list(blocks)}. Give rising numbers from 0 to {len(model.blocks) - 1}.")
    if model.num_classes:
        model.head = nn.Linear(2 * len(blocks) * model.embed_dim, model.num_classes)
    model.__class__ = PooledBlocks
    model.pooled_blocks = list(blocks)  # type: ignore[assignment]
    return model
