"""Weights in pieces. The truth is the output of torch's own wrappers, and of layers that compute as peft's do."""

import json
import math
import warnings

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import utils
from torch.nn.utils import parametrizations, prune
from weight_models import chain, prefixed, refusal, small_resnet, small_vit, their_vit
from weight_oracle import error, images, randomise, shuffled

from visgraft import WeightPlan, load_weights


class Lora(nn.Module):
    """peft's names, and its unmerged way of computing."""

    def __init__(self, base, rank, scale, dora=False):
        super().__init__()
        self.base_layer, self.scale, rows = base, scale, len(base.weight)
        if isinstance(base, nn.Conv2d):
            down = nn.Conv2d(base.in_channels, rank, base.kernel_size, base.stride, base.padding, bias=False)
            up = nn.Conv2d(rank, rows, 1, bias=False)
        else:
            down, up = nn.Linear(base.in_features, rank, bias=False), nn.Linear(rank, rows, bias=False)
        self.lora_A, self.lora_B = nn.ModuleDict({"default": down}), nn.ModuleDict({"default": up})
        self.lora_magnitude_vector = nn.ParameterDict({"default": torch.rand(rows) + 0.5} if dora else {})

    @property
    def weight(self):
        return self.base_layer.weight

    def forward(self, x):
        low = nn.Sequential(self.lora_A.default, self.lora_B.default)
        y = self.base_layer(x) + self.scale * low(x)
        if not self.lora_magnitude_vector:
            return y
        norm = (self.base_layer.weight + self.scale * low(torch.eye(x.shape[-1])).T).norm(dim=1)
        return (y - self.base_layer.bias) * self.lora_magnitude_vector.default / norm + self.base_layer.bias


def adapted(model, scales, **options):
    torch.manual_seed(0)
    for name, module in list(model.named_modules()):
        if (leaf := name.rpartition(".")[2]) in scales:
            model.set_submodule(name, Lora(module, *scales[leaf], **options))
    return model


def saved(folder, tensors, name="model.safetensors", **config):
    save_file(tensors, folder / name)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config))
    return folder / name


@pytest.mark.parametrize(
    ("scales", "config"),
    [
        ({"q_proj": (4, 2), "v_proj": (4, 2)}, {}),
        ({"k_proj": (4, 8 / math.sqrt(4)), "projection": (4, 4)}, {"use_rslora": True}),
        ({"q_proj": (2, 4), "fc1": (4, 0.25)}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"mlp\.fc1": 1}}),
        ({"v_proj": (4, 2), "fc2": (4, 2)}, {"use_dora": True}),
    ],
    ids=["plain", "rslora", "patterns", "dora"],
)
def test_adapters_are_added_also_by_a_saved_plan(tmp_path, scales, config):
    source, model = adapted(their_vit(), scales, dora="use_dora" in config), small_vit()
    path = saved(tmp_path, prefixed("base_model.model.", shuffled(source)), **config)
    plan = load_weights(model, path)
    assert plan.unused == () and error(model, source, images()) < 2e-5
    plan.save(tmp_path / "plan.json")
    WeightPlan.load(tmp_path / "plan.json").apply(again := small_vit(), path)
    assert error(again, model, images()) == 0


def test_an_adapter_and_its_head_go_onto_the_base_beside_them(tmp_path):
    source, model = randomise(small_vit()), small_vit()
    base = {name: tensor.clone() for name, tensor in source.state_dict().items()}
    randomise(adapted(source, {"qkv": (4, 2)}).head, seed=3)
    own = {name.replace(".default", ""): t for name, t in shuffled(source).items() if "lora" in name or "head" in name}
    path = saved(tmp_path, prefixed("base_model.model.", own), "adapter_model.safetensors")
    assert "not the weight that it was trained on" in refusal(model, path)
    save_file(base, tmp_path / "model.safetensors")
    assert "whether the adapter is merged" in refusal(model, tmp_path)
    load_weights(model, path)
    assert error(model, source, images()) < 2e-5


def test_the_network_of_a_config_is_run_with_the_adapter_in_it(tmp_path):
    source, model = adapted(their_vit(), {"q_proj": (4, 2)}), small_vit()
    source.config.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"architectures": [type(source).__name__]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    path = saved(tmp_path, prefixed("base_model.model.", shuffled(source)))
    assert load_weights(model, path).status == "verified" and error(model, source, images()) < 2e-5
    assert "config.json" in refusal(small_vit(num_heads=4), path)


def test_a_module_that_was_trained_whole_replaces_the_original(tmp_path):
    source, model = adapted(randomise(small_vit()), {"qkv": (4, 2)}), small_vit()
    tensors = {name.replace("head.", "head.modules_to_save.default."): t for name, t in shuffled(source).items()}
    load_weights(model, saved(tmp_path, tensors | prefixed("head.original_module.", model.head.state_dict())))
    assert error(model, source, images()) < 2e-5


def test_what_leaves_an_adapter_open_is_refused(tmp_path):
    source, model = adapted(randomise(small_vit()), {"qkv": (4, 2)}), small_vit()
    tensors = shuffled(source)
    assert '{"r": 4, "lora_alpha"' in refusal(model, tensors)
    assert "rank 8" in refusal(model, saved(tmp_path, tensors, r=8))
    assert "no number" in refusal(model, saved(tmp_path, tensors, lora_alpha="8"))
    assert "use_qalora" in refusal(model, saved(tmp_path, tensors, use_qalora=True))
    assert "alpha_pattern" in refusal(model, saved(tmp_path, tensors, alpha_pattern={"(.*)*x": 1}))
    second = {name.replace("default", "night"): t + 1 for name, t in tensors.items() if "lora" in name}
    path = saved(tmp_path, tensors | second)
    assert "adapters default, night" in refusal(model, path)
    load_weights(model, path, skip=["night"])
    assert error(model, source, images()) < 2e-5


def test_a_model_with_adapters_of_its_own_gets_them_apart():
    source, model = adapted(randomise(small_vit()), {"qkv": (4, 2)}), adapted(small_vit(), {"qkv": (4, 2)})
    load_weights(model, shuffled(randomise(source)))
    assert error(model, source, images()) == 0


def test_bare_adapters_that_are_merged_already_are_not_added_twice(tmp_path):
    source, model = small_resnet(), small_resnet(seed=1)
    down, up = torch.randn(4, 64), torch.randn(10, 4)
    tensors = shuffled(source) | {"fc.lora_A": down, "fc.lora_B": up}
    load_weights(model, saved(tmp_path, tensors))
    assert torch.allclose(model.fc.weight, source.fc.weight + 2 * up @ down)
    merged = tensors | {"fc.weight": model.fc.weight.detach().clone()}
    assert "already" in refusal(model, saved(tmp_path, merged))


def convolutions():
    layers = {"a": nn.Conv2d(3, 4, 3), "b": nn.ConvTranspose2d(4, 4, 3), "c": nn.Conv2d(4, 5, (1, 2))}
    return randomise(chain(**layers))


WRAPPERS = {
    "pruned": lambda layer: prune.random_unstructured(prune.random_unstructured(layer, "weight", 0.5), "bias", 1),
    **{
        f"{name} {dim}": lambda layer, wrap=wrap, dim=dim: wrap(layer, dim=dim)
        for name, wrap in (("old norm", utils.weight_norm), ("norm", parametrizations.weight_norm))
        for dim in (0, 1, 3, None)
    },
    "old spectral": utils.spectral_norm,
    "spectral": parametrizations.spectral_norm,
    "pruned norm": lambda layer: prune.random_unstructured(utils.weight_norm(layer), "weight_v", 0.3),
}


def wrapped(kind, seed=0):
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = convolutions().train()
        for layer in model:
            WRAPPERS[kind](layer)
        for parameter in model.parameters():
            parameter *= 0.5 + torch.rand(parameter.shape)
        for _ in range(20):
            model(images(8))
    return model.eval()


@pytest.mark.parametrize("kind", WRAPPERS)
def test_torch_wrappers_are_folded_unless_the_model_has_them(kind):
    source = wrapped(kind)
    for model in (convolutions(), wrapped(kind, seed=1)):
        plan = load_weights(model, shuffled(source))
        # Stacked hooks of the old kind lag one call behind.
        model(images(8))
        assert plan.unused == plan.initialised == () and error(model, source, images(8)) < 2e-5


def test_one_spelling_of_weight_norm_goes_into_the_other():
    source, model = wrapped("old norm 0"), wrapped("norm 0", seed=1)
    load_weights(model, shuffled(source))
    assert error(model, source, images(8)) < 2e-5


def test_an_unknown_parametrization_is_refused():
    source = chain(a=parametrizations.orthogonal(nn.Linear(4, 3), use_trivialization=False))
    assert "remove_parametrizations" in refusal(chain(a=nn.Linear(4, 3)), shuffled(source))


def swin():
    options = {"img_size": 32, "window_size": 2, "embed_dim": 16, "depths": (2, 2), "num_heads": (1, 2)}
    return randomise(timm.create_model("swin_tiny_patch4_window7_224", **options))


def test_stored_masks_and_indices_are_passed_over_under_any_name_and_learned_tensors_are_not():
    source = swin()
    stored = {name[:-2]: buffer.float() for name, buffer in source.named_buffers()}
    assert set(load_weights(swin(), shuffled(source) | stored).unused) == stored.keys()
    learned = {name: tensor + torch.rand_like(tensor) for name, tensor in stored.items()}
    assert "no place" in refusal(swin(), shuffled(source) | learned)


def test_openmmlab_merges_patches_in_the_order_of_unfold():
    source, model = swin(), swin()
    merging = source.layers[1].downsample

    def unfolded(x):
        patches = nn.functional.unfold(x.permute(0, 3, 1, 2), 2, stride=2).transpose(1, 2)
        return merging.reduction(merging.norm(patches)).unflatten(1, (x.shape[1] // 2, -1))

    merging.forward = unfolded
    load_weights(model, {name.replace("attn", "attn.w_msa"): tensor for name, tensor in shuffled(source).items()})
    assert error(model, source, images()) < 2e-5


def test_a_mask_that_prunes_is_not_passed_over():
    tensors = shuffled(source := small_resnet())
    mask = source.layer2[0].conv1.weight > 0
    assert "mask" in refusal(small_resnet(), tensors | {"layer2.0.conv1.mask": mask})
