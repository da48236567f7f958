"""The last stages alone and the pooled head, on architectures of many kinds: right, or else unavailable."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from threading import Barrier

import pytest
import torch
from ladder_support import Job, draw, save_weights, steered, summary_of
from torch import nn
from training_support import weights_of

import visgraft
from visgraft.core.errors import ModelError
from visgraft.inference.export import export_onnx
from visgraft.models.file import write_model
from visgraft.models.pooling import Pooling, pooled
from visgraft.models.providers import construct
from visgraft.models.spec import ModelSpec, Preprocessing
from visgraft.models.stages import stage_layers
from visgraft.models.tail import find_tail
from visgraft.tasks.linear_head import find_linear_head
from visgraft.training.features import Features, _parts, poolable_stages

_HF_VIT = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "patch_size": 8,
}
_SMALL = {"depth": 3, "embed_dim": 24, "num_heads": 2, "patch_size": 8}
# The options, whether the tail is found, and the channels of the pooled stages.
ARCHITECTURES = {
    "test_vit": (_SMALL, True, [24] * 3),
    "test_vit3": (_SMALL, True, [24] * 3),
    "test_vit_relpos": (_SMALL, True, [24] * 3),
    "eva02_tiny_patch14_224": (_SMALL, True, [24] * 3),
    "test_resnet": ({}, True, [32, 48, 192, 96]),
    "test_convnext": ({}, True, [24, 32, 48, 64]),
    "test_efficientnet": ({}, True, [24, 32, 48, 64]),
    "mambaout_femto": ({"dims": [12, 24, 36, 48], "depths": [1] * 4}, True, [12, 24, 36, 48]),
    "swin_tiny_patch4_window7_224": (
        {"embed_dim": 8, "depths": [1] * 3, "num_heads": [1] * 3, "window_size": 2}, True, [8, 16, 32]
    ),
    "pit_ti_224": ({"depth": [1] * 3, "base_dims": [4] * 3}, False, [8, 16, 32]),
    "dla46_c": ({}, True, []),
    "torchvision.models:shufflenet_v2_x0_5": ({}, True, [48, 96, 192]),
    "torchvision.models:VisionTransformer": (
        {"patch_size": 8, "num_layers": 3, "num_heads": 2, "hidden_dim": 16, "mlp_dim": 16}, True, [16] * 3
    ),
    "torchvision.models:DenseNet": (
        {"growth_rate": 8, "block_config": [2] * 3, "num_init_features": 8}, False, [8] * 3
    ),
    "transformers/vit": (_HF_VIT, True, [16] * 3),
    "transformers/resnet": (
        {"embedding_size": 8, "hidden_sizes": [8, 16, 24], "depths": [1] * 3}, True, [8, 16, 24]
    ),
}  # fmt: skip


def built(name):
    torch.manual_seed(0)
    model = construct(name, {"num_classes": 3, "image_size": 32, **ARCHITECTURES[name][0]})
    return model.eval(), torch.randn(5, 3, 32, 32)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_tail_gives_the_scores_and_gradients_of_the_whole_model(name):
    model, images = built(name)
    layers, (_, has_tail, _) = stage_layers(model), ARCHITECTURES[name]
    found = find_tail(model, len(layers) - 1, images[:1])
    assert bool(found) == has_tail
    if found:
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += torch.randn_like(parameter) / 20
        with found[0].recording() as seen:
            scores = model(images)
        results = [
            (each, torch.autograd.grad(each.sum(), list(layers[-1][-1].parameters())))
            for each in (scores, found[0](seen[0]), model(images))
        ]
        torch.testing.assert_close(results[1:], results[:1] * 2)


class Shortcut(nn.Module):
    """Its head also reads the first stage, which a tail would know only for the blank image."""

    def __init__(self):
        super().__init__()
        self.blocks, self.fc = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(3)), nn.Linear(3, 3)
        nn.init.constant_(self.fc.bias, 1e5)

    def forward(self, images):
        first = self.blocks[0](images)
        return self.fc((first + self.blocks[2](self.blocks[1](first))).mean((2, 3)))


def test_a_model_with_a_way_around_its_tail_has_none():
    assert find_tail(Shortcut(), 2, torch.ones(1, 3, 4, 4)) is None


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_pooled_head_reads_the_features_that_it_was_fitted_on(name):
    (model, images), channels = built(name), ARCHITECTURES[name][2]
    head = find_linear_head(model, model, images[:1])
    stages = poolable_stages(model, head, images[:1])
    features = Features(_parts(model, head, stages, images), stages)
    assert [part.shape[1] for part in features.parts[1:]] == channels * 2
    for kind in ("mean", "mean+max") if stages else ():
        wide = deepcopy(model)
        features.pooling(kind).attach(wide)
        alone = find_linear_head(wide, wide, images[:1]).run(images[-1:])[0]
        torch.testing.assert_close(alone, torch.cat(features.of_kind(kind), 1)[-1:], rtol=1e-3, atol=1e-4)


def test_maps_that_were_joined_from_branches_are_pooled_over_their_places():
    maps = torch.randn(2, 10, 4, 4)
    branches = nn.ModuleList([nn.Conv2d(3, 4, 1), nn.Conv2d(3, 6, 1)])
    torch.testing.assert_close(pooled(branches, maps, maxima=True), [maps.mean((2, 3)), maps.amax((2, 3))])


@pytest.mark.parametrize("options", [([9], 64), ([-1], 64), ("all", 64), ([1], None), ([1], -3), ([1, 1], 192)])
def test_pooling_that_a_model_cannot_have_is_refused(options):
    with pytest.raises(ModelError):
        construct("test_vit", {"num_classes": 3, "pooled_stages": options[0], "pooled_width": options[1]})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The job and the folder of a run that ended with a pooled head."""
    folder = tmp_path_factory.mktemp("pooled")
    weights = save_weights(folder / "start.safetensors")
    job = Job(draw(folder / "data", images=32, side=8), weights, more=("stages=head",))
    with steered(pools=True):
        job.train(folder / "run")
    assert Pooling.from_options(visgraft.load(folder / "run").spec.options).maxima
    return job, folder / "run"


def test_a_pooled_model_file_predicts_and_exports(run, tmp_path):
    job, folder = run
    accuracy = visgraft.load(folder / "model.safetensors").evaluate(job.data)["accuracy"]
    assert accuracy == summary_of(folder)["metrics"]["accuracy"] > 0.8
    assert export_onnx(folder, tmp_path / "model.onnx").difference < 1e-4


def test_threads_can_share_a_pooled_model(run):
    """Each waits before the head until the other has pooled its own stages."""
    model, batches, barrier = visgraft.build_model(run[1]).eval(), torch.randn(2, 3, 3, 16, 16), Barrier(2, timeout=60)
    wanted = [model(each) for each in batches]
    model.norm.register_forward_hook(lambda *_: [barrier.wait(), None][1])
    with ThreadPoolExecutor(2) as threads:
        torch.testing.assert_close(list(threads.map(model, batches)), wanted)


def test_a_pooled_model_gives_its_backbone(run):
    images, plain = torch.randn(2, 3, 16, 16), visgraft.build_model(run[1], num_classes=0).eval()
    maps = visgraft.build_model(run[1], features_only=True).eval()(images)
    assert plain(images).shape == (2, 16) and maps[-1].shape == (2, 16, 4, 4)
    torch.testing.assert_close(plain.state_dict(), visgraft.read_weights(run[0].weights), check_stride=False)
    assert visgraft.build_model(run[1], num_classes=5)(images).shape == (2, 5)


@pytest.mark.parametrize("name", ["torchvision.models:shufflenet_v2_x0_5", "transformers/resnet"])
def test_pooled_models_of_other_libraries_give_their_backbones_too(name, tmp_path):
    options, images = {"num_classes": 2, **ARCHITECTURES[name][0]}, torch.randn(2, 3, 32, 32)
    options |= Pooling((0,), False, 1024 + 48 if "torchvision" in name else 24 + 8).as_options()
    spec = ModelSpec(model=name, options=options, task="classify", classes=["a", "b"], preprocessing=Preprocessing())
    write_model(construct(name, options).state_dict(), spec.to_metadata(), path := tmp_path / "model.safetensors")
    assert visgraft.build_model(path).eval()(images).shape == (2, 2)
    assert visgraft.build_model(path, num_classes=0).eval()(images).flatten(1).shape[1] in (1024, 24)
    assert visgraft.build_model(path, features_only=True).eval()(images)[-1].ndim == 4


@pytest.mark.parametrize("role", ["model", "model with its own head", "weights"])
def test_a_pooled_model_starts_another_run(run, role, tmp_path):
    job, folder = run
    tuning = ["stages=[head, last_blocks]", "epochs=1", f"model.own_head={role != 'model'}"]
    with steered():
        if role == "weights":
            job.but(*tuning, weights=folder).train(tmp_path)
        else:
            visgraft.train(job.data, folder, out=tmp_path, overrides=[*tuning, "device=cpu", "seed=1"])
    before, after = weights_of(folder), weights_of(tmp_path)
    assert torch.equal(before["pos_embed"], after["pos_embed"])
    assert after["head.weight"].shape == (before["head.weight"].shape if role == "model" else (3, 16))
    assert visgraft.load(tmp_path).evaluate(job.data)["accuracy"] == summary_of(tmp_path)["metrics"]["accuracy"]
