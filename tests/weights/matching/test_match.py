"""Equal output, across libraries that name and nest the same network differently."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from torch import nn
from torchvision import models
from weight_models import chain, prefixed, refusal, small_resnet, small_vit, their_resnet, their_vit
from weight_oracle import error, images, output, randomise, shuffled

from visgraft import load_weights, match_weights, read_weights

FIXTURES = Path(__file__).parents[2] / "fixtures"
WIDTHS = [8, 16, 32, 64]


def hf(name, **options):
    config = getattr(transformers, f"{name}Config")(num_labels=10, **options)
    return getattr(transformers, f"{name}ForImageClassification")(config)


def timm_swin():
    sizes = {"img_size": 32, "embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2), "window_size": 2}
    return timm.create_model("swin_tiny_patch4_window7_224", num_classes=10, **sizes)


def timm_convnext():
    return timm.create_model("convnext_tiny", dims=WIDTHS, depths=(2, 1, 3, 1), num_classes=10)


PAIRS = {
    "resnet": (their_resnet, small_resnet),
    "vit": (their_vit, small_vit),
    "torchvision vit": (lambda: models.VisionTransformer(32, 8, 3, 2, 24, 96, num_classes=10), their_vit),
    "swin": (lambda: hf("Swin", image_size=32, embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=2), timm_swin),
    "torchvision swin": (lambda: models.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [2, 2], num_classes=10), timm_swin),
    "convnext": (lambda: hf("ConvNext", hidden_sizes=WIDTHS, depths=[2, 1, 3, 1], layer_norm_eps=1e-6), timm_convnext),
    "mobilenet v3": (models.mobilenet_v3_small, lambda: timm.create_model("mobilenetv3_small_100", bn_eps=1e-3)),
    # The first block has no expansion, so there timm's "bn1" is another norm than in all the others.
    "efficientnet": (
        lambda: hf("EfficientNet", width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280),
        lambda: timm.create_model("tf_efficientnet_b0", num_classes=10),
    ),
    "regnet": (models.regnet_x_400mf, lambda: timm.create_model("regnetx_004_tv")),
    "beit": (
        lambda: hf(
            "Beit",
            image_size=32,
            hidden_size=24,
            intermediate_size=96,
            num_hidden_layers=2,
            num_attention_heads=2,
            use_relative_position_bias=True,
            layer_norm_eps=1e-6,
        ),
        lambda: timm.create_model(
            "beit_base_patch16_224", img_size=32, embed_dim=24, depth=2, num_heads=2, num_classes=10
        ),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_libraries_load_each_others_weights(name):
    one, other = (build() for build in PAIRS[name])
    for seed, (source, model) in enumerate([(one, other), (other, one)]):
        randomise(source, images(), seed)
        assert error(model, source, images()) > 0.01
        plan = load_weights(model, shuffled(source))
        assert (plan.status, plan.initialised) == ("inferred", ())
        assert error(model, source, images()) < 2e-5


@pytest.mark.hub
@pytest.mark.parametrize("build", [models.resnet50, lambda: timm.create_model("resnet50")])
def test_real_resnet(build):
    reference = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    model = build()
    load_weights(model, "hf:microsoft/resnet-50")
    assert error(model, reference, images(64)) < 2e-5


@pytest.mark.hub
def test_real_dinov2_at_another_size():
    reference = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    model = timm.create_model("vit_small_patch14_dinov2", dynamic_img_size=True).eval()
    assert load_weights(model, "hf:facebook/dinov2-small").unused == ("embeddings.mask_token",)
    assert torch.equal(model.blocks[7].ls2.gamma, reference.state_dict()["encoder.layer.7.layer_scale2.lambda1"])
    with torch.no_grad():
        tokens = torch.randn(1, 5, 384)
        expected = tokens
        for layer in reference.encoder.layer:
            expected = layer(expected)
        assert (model.norm(model.blocks(tokens)) - reference.layernorm(expected)).abs().max() < 2e-4


@pytest.mark.hub
def test_real_detr_backbone():
    model = timm.create_model("resnet50", num_classes=256)
    # The head has the shape of DETR's input projection, and must not be taken for it.
    assert load_weights(model, "hf:facebook/detr-resnet-50").initialised == ("fc.weight", "fc.bias")
    tensors = read_weights("hf:facebook/detr-resnet-50")
    assert torch.equal(model.layer3[4].bn2.bias, tensors["model.backbone.conv_encoder.model.layer3.4.bn2.bias"])


def test_a_backbone_under_other_names_inside_a_larger_checkpoint():
    source, model = their_resnet(), small_resnet()
    detector = prefixed("model.backbone.", shuffled(source.resnet)) | prefixed("model.neck.", shuffled(small_vit()))
    assert load_weights(model, detector).initialised == ("fc.weight", "fc.bias")
    assert (output(model[:-3], images()) - output(source.resnet, images())).abs().max() < 2e-5


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_a_model_that_stops_early(stages):
    source, model = their_resnet(), small_resnet()[: 4 + stages]
    assert load_weights(model, shuffled(source)).initialised == ()
    expected = source.resnet(images(), output_hidden_states=True).hidden_states[stages]
    assert (output(model, images()) - expected).abs().max() < 2e-5


def test_timm_feature_extractors():
    source, whole = their_vit(), small_vit()
    load_weights(whole, shuffled(source))
    model = small_vit(features_only=True, out_indices=(0, 1))
    load_weights(model, shuffled(source))
    assert torch.equal(model(images())[1], whole.forward_intermediates(images(), intermediates_only=True)[1])

    source = randomise(PAIRS["convnext"][0]())
    model = timm.create_model("convnext_tiny", dims=WIDTHS, depths=(2, 1, 3, 1), features_only=True, out_indices=(1,))
    load_weights(model, shuffled(source))
    expected = source.convnext(images(), output_hidden_states=True).hidden_states[2]
    assert (model.eval()(images())[0] - expected).abs().max() < 2e-5


class Residual(nn.Sequential):
    def forward(self, x):
        return torch.relu(x + super().forward(x))


def conv(inputs=8, **options):
    return nn.Conv2d(inputs, 8, 3, padding=1, **{"bias": False} | options)


def mindspore_net(style):
    if style == "same":
        start = {"conv1": conv(3), "bn1": nn.BatchNorm2d(8), "relu": nn.ReLU()}
        body = {"layer1": nn.Sequential(*(models.resnet.BasicBlock(8, 8) for _ in range(2)))}
    else:
        start = {"stem": nn.Sequential(conv(3), nn.BatchNorm2d(8), nn.ReLU())}
        blocks = [Residual(conv(), nn.BatchNorm2d(8), nn.ReLU(), conv(), nn.BatchNorm2d(8)) for _ in range(2)]
        body = {"blocks": nn.Sequential(*blocks)} if style == "lists" else {"lower": blocks[0], "upper": blocks[1]}
    head = {"classifier" if style == "same" else "out": nn.Linear(8, 5)}
    return chain(**start, **body, pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), **head)


@pytest.mark.parametrize("style", ["same", "lists", "words"])
@pytest.mark.parametrize(
    ("file", "key"),
    [
        *((f"tiny{kind}.ckpt", "output") for kind in ("", "_append", "_crc", "_sliced", "_train_ema")),
        ("tiny.safetensors", "output"),
        ("tiny_train_ema.ckpt", "output_ema"),
        ("tiny_fp16.ckpt", "output_fp16"),
        ("tiny_bf16.ckpt", "output_bf16"),
    ],
)
def test_mindspore_outputs(file, key, style):
    folder, ema = FIXTURES / "mindspore/ckpt", key == "output_ema"
    truth = np.load(folder / "tiny_io.npz")
    for source, options in ((folder / file, {"ema": ema}), (read_weights(folder / file, ema=ema), {})):
        model = mindspore_net(style)
        load_weights(model, source, **options)
        assert np.abs(output(model, torch.tensor(truth["input"])).numpy() - truth[key]).max() < 1e-5


def nnabla_net(style):
    convs = [conv(3), conv(stride=2, bias=True), conv(stride=2, bias=True)]
    blocks = [chain(conv=layer, bn=nn.BatchNorm2d(8), relu=nn.ReLU()) for layer in convs]
    rest = [conv(groups=8, bias=True), nn.Flatten(), nn.Linear(128, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU()]
    layers = [*blocks, *rest, nn.Linear(16, 5)]
    if style == "flat":
        return nn.Sequential(*(layer for block in blocks for layer in block), *layers[3:])
    if style == "nested":
        return chain(features=nn.Sequential(*layers[:5]), classifier=nn.Sequential(*layers[5:]))
    names = (
        "stem block2 block10 dw f fc1 r fc2 s head" if style == "same" else "entry down deeper mix f wide r mid s out"
    )
    return chain(**dict(zip(names.split(), layers, strict=True)))


@pytest.mark.parametrize("style", ["same", "flat", "nested", "words"])
@pytest.mark.parametrize("file", ["tiny.h5", "tiny.protobuf", "tiny.nnp", "tiny_pb.nnp"])
def test_nnabla_outputs(file, style):
    path, truth = FIXTURES / "nnabla" / file, np.load(FIXTURES / "nnabla/io.npz")
    for source in (path, dict(sorted(read_weights(path).items()))):
        model = nnabla_net(style)
        load_weights(model, source)
        assert np.abs(output(model, torch.tensor(truth["x"]).float()).numpy() - truth["y"]).max() < 1e-5


def mindcv_name(name):
    """What torchvision calls a tensor of MindCV's ResNet."""
    for theirs, ours in [("gamma", "weight"), ("beta", "bias"), ("moving_mean", "running_mean")]:
        name = name.replace(theirs, ours)
    return name.replace("moving_variance", "running_var").replace("down_s", "downs").replace("classifier", "fc")


@pytest.mark.parametrize(
    ("file", "name"),
    [("resnet18",) * 2, ("resnet50",) * 2, ("mobilenet_v2_100", "mobilenet_v2"), ("vit_b_32_224", "vit_b_32")],
)
def test_mindcv_lists_map_onto_torchvision(file, name):
    listed = json.loads((FIXTURES / f"mindspore/mindcv/{file}.params.json").read_text())
    with torch.device("meta"):
        model = models.get_model(name)
    plan = match_weights(model, {key: torch.zeros(()).expand(shape) for key, shape in sorted(listed)})
    assert (plan.initialised, plan.unused) == ((), ())
    sources = [entry.sources[0] for entry in plan.entries]
    assert all(mindcv_name(e.sources[0]).rpartition(".")[2] in e.target for e in plan.entries if "." in e.sources[0])
    if name.startswith("resnet"):
        assert [mindcv_name(source) for source in sources] == [entry.target for entry in plan.entries]
    else:
        # Both list their layers in running order, but for the place of the position table.
        layers = [[key.rpartition(".")[0] for key in keys if "." in key] for keys in (sources, dict(listed))]
        assert layers[0] == layers[1]


def test_resnet101_into_resnet50_is_refused():
    with torch.device("meta"):
        tensors = {name: torch.zeros(()).expand(value.shape) for name, value in models.resnet101().state_dict().items()}
    assert "layer3 has 23 blocks in the file and 6 in the model" in refusal(models.resnet50(), tensors)
