"""Fits the new head on frozen features, so that fine-tuning starts from a good classifier and not from noise."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from visgraft.core.console import progress
from visgraft.core.rng import permutation
from visgraft.core.world import World
from visgraft.data.dataset import Dataset
from visgraft.data.views import Subset
from visgraft.loading.loader import Loader
from visgraft.models.head import Layer, find_head
from visgraft.tasks.classify import Classification

# More images than this barely improve a head that fine-tuning will change anyway.
_MOST_SAMPLES = 20_000
# Times the squared weights, over the sample count, for features of unit length on average. A head that fits
# the training images more tightly leaves no errors for fine-tuning to learn from.
_PENALTY = 0.1
# Up to this many multiplications an iteration, the fit runs to convergence in float64.
_SMALL_PROBLEM = 1e8


def fittable_head(model: nn.Module, task: Classification, device: torch.device) -> Layer | None:
    """The linear layer that gives the scores, if there is one and it may be trained."""
    example = task.example(device)
    head = find_head(model.eval(), example=example)
    return head if head and head.weight.requires_grad and _gives_the_scores(model, task, head, example) else None


def fit_head(
    model: nn.Module,
    head: Layer,
    task: Classification,
    dataset: Dataset,
    world: World,
    batch_size: int,
    workers: int | None,
) -> None:
    """Set the head by L-BFGS, equally on every rank."""
    model.eval()
    dataset = _manageable_part(dataset, world.seed)
    loader = Loader(
        dataset, task.evaluation_pipeline(), batch_size, shuffle=False, workers=workers, cache="off",
        rank=world.rank, world_size=world.size,
    )  # fmt: skip
    parts = [torch.empty(0, head.weight[0].numel())]
    with task.sped_up(model, world.device), progress("Fitting the head", len(loader)) as advance, world.autocast():
        for batch in loader.epoch(0):
            if len(batch):
                parts.append(_features(model, task, head, batch.images.to(world.device))[0].float().cpu())
            advance()
    features = torch.empty(len(dataset), parts[0].shape[1])
    for indices, part in world.gather((np.concatenate(list(loader.sampler.batches(0))), torch.cat(parts))):
        features[indices] = part

    device = world.device if world.device.type == "cuda" else torch.device("cpu")
    labels = torch.as_tensor(dataset.labels, device=device)
    weight, bias = world.on_main(lambda: _fit(features.to(device), labels, task, has_bias=head.bias is not None))
    with torch.no_grad():
        head.weight.copy_(weight.view_as(head.weight))
        if head.bias is not None:
            head.bias.copy_(bias)


@torch.no_grad()
def _features(model: nn.Module, task: Classification, head: Layer, images: Tensor) -> tuple[Tensor, Tensor]:
    """What the head takes in, one row an image, and the model's scores."""
    inputs: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        scores = task.outputs(model, images)
    return inputs[-1].flatten(1) if inputs else scores[:, :0], scores


def _gives_the_scores(model: nn.Module, task: Classification, head: Layer, example: Tensor) -> bool:
    """False where something follows the head, such as pooling, an activation or a second head."""
    features, scores = _features(model, task, head, example)
    weight = head.weight.flatten(1)
    if weight.shape != (scores.shape[1], features.shape[1]):
        return False
    return torch.allclose(F.linear(features, weight, head.bias), scores, rtol=1e-2, atol=1e-3)


def _manageable_part(dataset: Dataset, seed: int) -> Dataset:
    """At most `_MOST_SAMPLES` samples, in the dataset's proportions but with every class among them."""
    if len(dataset) <= _MOST_SAMPLES:
        return dataset
    assert dataset.labels is not None
    order = permutation(seed, 0, len(dataset), "head samples")
    firsts = np.unique(dataset.labels[order], return_index=True)[1]
    return Subset(dataset, np.union1d(order[:_MOST_SAMPLES], order[firsts]))


def _fit(features: Tensor, labels: Tensor, task: Classification, has_bias: bool) -> tuple[Tensor, Tensor]:
    """Penalised logistic regression with the loss that fine-tuning will use."""
    classes = len(task.spec.classes)
    is_small = features.numel() * classes <= _SMALL_PROBLEM
    features = features.double() if is_small else features
    # One centre and one scale make the penalty mean the same for every backbone.
    centre = features.mean(dim=0) * has_bias
    spread = (features - centre).square().sum(dim=1).mean().sqrt().clamp(min=1e-12)
    inputs = (features - centre) / spread
    weight = inputs.new_zeros(classes, inputs.shape[1], requires_grad=True)
    bias = inputs.new_zeros(classes, requires_grad=True)
    solver = torch.optim.LBFGS(
        [weight, bias], max_iter=300 if is_small else 100, history_size=20, line_search_fn="strong_wolfe",
        tolerance_grad=1e-10, tolerance_change=1e-16,
    )  # fmt: skip

    def objective() -> Tensor:
        solver.zero_grad()
        loss = task.summed_loss(F.linear(inputs, weight, bias * has_bias), labels)
        loss = (loss + _PENALTY * weight.square().sum()) / len(inputs)
        loss.backward()
        return loss

    solver.step(objective)
    scaled = weight.detach() / spread
    return scaled.cpu(), (bias.detach() - scaled @ centre).cpu()
