"""The neck and heads: any backbone, the loss, final boxes and tiles."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.ops import batched_nms, generalized_box_iou_loss

from visgraft.core.errors import ModelError
from visgraft.models import MODELS
from visgraft.models.dense.box_loss import giou_loss, loss_sums
from visgraft.models.dense.edges import sampled
from visgraft.models.dense.graft import graft_dense
from visgraft.models.dense.suppression import Found, suppressed
from visgraft.models.dense.tiles import joined_across_seams, tile_corners
from visgraft.models.providers import construct
from visgraft.tasks.optimizers import muon
from visgraft.tasks.segment import objective
from visgraft.tasks.segment.objective import class_map, image_losses

SWIN = {"embed_dim": 8, "depths": [1, 1, 1, 1], "num_heads": [1, 1, 1, 1]}
BACKBONES = [
    ("test_resnet", {}), ("test_vit", {}), ("test_convnext", {}), ("test_efficientnet", {}),
    ("swin_tiny_patch4_window7_224", SWIN), ("torchvision.models:shufflenet_v2_x0_5", {}),
    ("transformers/vit", {"hidden_size": 8, "num_hidden_layers": 4, "num_attention_heads": 1, "intermediate_size": 8}),
]  # fmt: skip


@pytest.mark.parametrize(("name", "options"), BACKBONES)
def test_any_backbone_takes_a_head_and_is_built_again_from_its_description(name, options, task):
    graft = graft_dense(name, task=task, classes="abc", image_size=(70, 100), weights=False, options=options)
    twin = construct(graft.name, graft.options).eval()
    twin.load_state_dict(graft.module.state_dict())
    images = torch.randn(2, 3, *graft.preprocessing.size)
    outputs = graft.module.eval()(images)
    torch.testing.assert_close(twin(images), outputs)
    torch.testing.assert_close(twin(images, features=twin.encode(images)), outputs)
    assert all(side % stride == 0 for side in graft.preprocessing.size for stride in twin.backbone.strides)


def test_a_model_without_maps_is_refused_with_names_that_have_them(monkeypatch):
    def flat(num_classes=0):
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 5))

    monkeypatch.setitem(MODELS._factories, "flat", flat)
    with pytest.raises(ModelError, match=r"flat gives no feature maps.*resnet50"):
        graft_dense("flat", task="detect", classes="a", image_size=(64, 64), weights=False)


@given(st.integers(0, 1000))
def test_suppression_is_torchvisions_for_each_image_and_class(seed):
    generator = torch.Generator().manual_seed(seed)
    near, sides = torch.rand(2, 2, 60, 2, generator=generator)
    boxes = torch.cat([near / 5, near / 5 + 0.3 + sides / 2], dim=2)
    found = Found(boxes, torch.rand(2, 60, generator=generator), torch.randint(3, (2, 60), generator=generator) * 16)
    for scores, *own in zip(suppressed(found).scores, *found, strict=True):
        assert scores.nonzero()[:, 0].tolist() == sorted(batched_nms(*own, 0.55).tolist())


def test_the_loss_teaches_even_a_box_that_holds_no_point_and_adds_up_over_images():
    points = torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0)) * 8 + 4
    boxes = torch.cat([points - 9, points + 9], dim=1).repeat(3, 1, 1).requires_grad_()
    logits = torch.full((3, 16, 2), -5.0, requires_grad=True)
    truths = [[[5, 5, 7, 7]], [], [[0, 0, 32, 32], [0, 0, 32, 32]]]
    targets = [{"boxes": torch.tensor(each).float().view(-1, 4), "labels": torch.arange(len(each))} for each in truths]
    sums_of = partial(loss_sums, points=points, refined=lambda found, _: found + 1)
    sums = sums_of(logits, boxes, targets=targets)
    parts = [sums_of(logits[at, None], boxes[at, None], targets=targets[at : at + 1]) for at in range(3)]
    torch.testing.assert_close(sums, sum(parts))
    sums.sum().backward()
    assert (logits.grad[0] < 0).nonzero().tolist() == [[0, 0]] and boxes.grad[0, 0].abs().min() > 0
    assert (logits.grad[1] > 0).all() and (logits.grad[2] < 0).any(dim=0).all()


@given(st.integers(1, 200), st.integers(0, 900), st.integers(1, 200))
def test_tiles_cover_the_input_and_overlap(side, more, other):
    more = min(more, 10 * side)
    tops = sorted({top for top, _ in tile_corners((side + more, other), (side, other))})
    assert tops[0] == 0 and tops[-1] == more and (np.diff(tops) <= side * 0.85 + 1).all()


def test_too_many_tiles_are_refused():
    with pytest.raises(ModelError, match="the limit is 256"):
        tile_corners((16384, 16384), (32, 32))


def test_the_pieces_of_an_object_become_one_box_and_its_neighbours_stay():
    first, second, third = [0, 0, 0.4, 1], [0.3, 0, 0.7, 1], [0.6, 0, 1, 1]
    rows = [
        ([0.2, 0.1, 0.4, 0.2], first, 0), ([0.3, 0.1, 0.7, 0.2], second, 0), ([0.6, 0.1, 0.8, 0.2], third, 0),
        ([0.32, 0.21, 0.5, 0.3], second, 0), ([0.3, 0.1, 0.5, 0.2], second, 1), ([0.38, 0.22, 0.4, 0.26], first, 0),
    ]  # fmt: skip
    boxes, views, labels = (torch.tensor([each]) for each in zip(*rows, strict=True))
    scores = torch.tensor([[0.9, 0.8, 0.7, 0.9, 0.9, 0.9]])
    found = suppressed(joined_across_seams(Found(boxes, scores, labels), views, (40, 100), (40, 40)))
    expected = torch.tensor([[0.2, 0.1, 0.8, 0.2], rows[3][0], rows[4][0]])
    torch.testing.assert_close(found.boxes[found.scores > 0], expected)


def test_a_map_is_the_same_however_many_classes_are_resized_at_once(monkeypatch):
    logits = torch.randn(1, 7, 5, 6, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(objective, "_VALUES_AT_ONCE", 2 * 33 * 47)
    assert torch.equal(
        class_map(logits, (33, 47)).long(), F.interpolate(logits, (33, 47), mode="bilinear")[0].argmax(0)
    )


def test_the_loss_of_masks_is_cross_entropy_and_soft_iou_over_the_labelled_pixels():
    generator = torch.Generator().manual_seed(0)
    logits, maps = torch.randn(2, 4, 3, 5, generator=generator), torch.randint(-1, 3, (2, 12, 20), generator=generator)
    maps[1] = -1
    full = F.interpolate(logits[:1], scale_factor=4)
    given, wanted = full[0].softmax(0)[:, maps[0] >= 0], F.one_hot(maps[0][maps[0] >= 0]).T
    overlaps = (given[:3] * wanted).sum(1) / (given[:3] + wanted - given[:3] * wanted).sum(1)
    expected = F.cross_entropy(full, maps[:1], ignore_index=-1) + 1 - overlaps.mean()
    torch.testing.assert_close(image_losses(logits, maps), torch.stack([expected, torch.tensor(0.0)]))


@given(st.integers(0, 1000))
def test_maps_are_sampled_as_by_grid_sample(seed):
    generator = torch.Generator().manual_seed(seed)
    maps, grid = torch.randn(2, 3, 4, 5, generator=generator), torch.randn(2, 6, 7, 2, generator=generator)
    found = sampled(maps, torch.arange(2).view(2, 1, 1), *((grid + 1) / 2).unbind(3))
    torch.testing.assert_close(found.permute(0, 3, 1, 2), F.grid_sample(maps, grid, align_corners=False))


@given(st.integers(0, 1000))
def test_the_box_loss_is_torchvisions(seed):
    corners = torch.rand(2, 20, 2, 2, generator=torch.Generator().manual_seed(seed)).sort(dim=2).values.flatten(2) * 99
    torch.testing.assert_close(giou_loss(*corners), generalized_box_iou_loss(*corners))


@pytest.mark.parametrize("shape", [(8, 20), (20, 8), (200, 200)])
def test_muon_steps_as_torchs_does_and_leaves_wide_matrices_to_adamw(shape):
    torch.manual_seed(0)
    ours, theirs = (nn.Parameter(torch.zeros(shape)) for _ in range(2))
    torchs = partial(torch.optim.Muon, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    oracle = (torchs if 8 in shape else torch.optim.AdamW)([theirs], 0.1, weight_decay=0.1)
    optimizers = muon([{"params": [ours], "weight_decay": 0.1}], 0.1), oracle
    for gradient in torch.randn(3, *shape):
        ours.grad, theirs.grad = gradient, gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
