"""Load one library's weights into another's model, with no hints and the keys shuffled, and compare the outputs.

    python benchmarks/weights_pairs.py [WORD ...]     only the pairs whose title holds one of the words

These are the full-sized pairs that the matcher was built against. It exits with 1 if any load was silently wrong.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import timm
import torch
import transformers
from torch import nn
from torchvision import models

import visgraft

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from weight_oracle import images, output, randomise, shuffled


class Side(NamedTuple):
    title: str
    build: Callable[[], nn.Module]
    hub: str | None = None


class Case(NamedTuple):
    source: Side
    target: Side
    size: int = 64
    tolerance: float = 2e-5
    run_source: Callable = output
    run_target: Callable = output
    differs: str | None = None  # How the two libraries compute different things from the same layers.


def tv(name, **options):
    return Side(f"torchvision {name}", partial(models.get_model, name, **options))


def tm(name, **options):
    return Side(f"timm {name}", partial(timm.create_model, name, **options))


def hf(name, head="ForImageClassification", **options):
    def build():
        config = getattr(transformers, f"{name}Config")(num_labels=1000, **options)
        return getattr(transformers, name + head)(config)

    return Side(f"transformers {name}", build)


def hub(name, loader="AutoModelForImageClassification"):
    return Side(name, lambda: getattr(transformers, loader).from_pretrained(name), f"hf:{name}")


def both_ways(one, other, *args, **options):
    return [Case(one, other, *args, **options), Case(other, one, *args, **options)]


def detr_features(model, inputs):
    return model.model.backbone.model(inputs)[-1]


def features(model, inputs):
    return model.forward_features(inputs)


def on_features(other, timm_side, run_other=output, size=64, run_timm=features):
    return [
        Case(other, timm_side, size, 2e-4, run_other, run_timm),
        Case(timm_side, other, size, 2e-4, run_timm, run_other),
    ]


def pooled(model, inputs):
    return model(inputs).pooler_output


def pretrained_vit():
    model = timm.create_model("vit_base_patch16_224")
    visgraft.load_weights(model, "hf:google/vit-base-patch16-224")
    return model


RESNET, VIT = hub("microsoft/resnet-50"), hub("google/vit-base-patch16-224")
TIMM_RESNET = Side("timm/resnet50.a1_in1k", tm("resnet50.a1_in1k", pretrained=True).build, "hf:timm/resnet50.a1_in1k")
REAL = [
    Case(RESNET, tv("resnet50"), 224),
    Case(RESNET, tm("resnet50"), 224),
    Case(VIT, tm("vit_base_patch16_224"), 224, 2e-4),
    Case(VIT, tv("vit_b_16"), 224, 2e-4),
    Case(hub("facebook/dinov2-small", "AutoModel"), tm("vit_small_patch14_dinov2"), 518, 2e-4, output, features),
    Case(hub("facebook/detr-resnet-50", "DetrForObjectDetection"), tm("resnet50"), 224, 2e-5, detr_features, features),
    Case(TIMM_RESNET, hf("ResNet"), 224),
    Case(Side("Google's ViT as timm names it", pretrained_vit, "itself"), hf("ViT"), 224, 2e-4),
]

REGNET_Y = {"depths": [2, 6, 12, 2], "hidden_sizes": [128, 192, 512, 1088], "groups_width": 64}
RANDOM = [
    *both_ways(tv("mobilenet_v3_large"), tm("mobilenetv3_large_100", bn_eps=1e-3)),
    *both_ways(tv("efficientnet_b0"), tm("efficientnet_b0")),
    *both_ways(tv("convnext_tiny"), tm("convnext_tiny")),
    *both_ways(tv("swin_t"), tm("swin_tiny_patch4_window7_224"), 224),
    *both_ways(tv("regnet_y_800mf"), tm("regnety_008_tv")),
    *both_ways(tv("densenet121"), tm("densenet121")),
    *both_ways(tv("vgg16_bn"), tm("vgg16_bn"), 224),
    *both_ways(hf("ConvNext"), tm("convnext_tiny"), 64, 2e-4),
    *both_ways(hf("Swin"), tm("swin_tiny_patch4_window7_224"), 224),
    *both_ways(hf("RegNet", **REGNET_Y), tm("regnety_040")),
    *both_ways(hf("MobileNetV2", tf_padding=False, layer_norm_eps=1e-5), tm("mobilenetv2_100")),
]

SMALL_VIT = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768, "layer_norm_eps": 1e-6}
RANDOM += [
    *both_ways(tv("mobilenet_v2"), tm("mobilenetv2_100")),
    *both_ways(tv("mobilenet_v3_small"), tm("mobilenetv3_small_100", bn_eps=1e-3)),
    *both_ways(tv("efficientnet_v2_s"), tm("tf_efficientnetv2_s", pad_type="")),
    *both_ways(tv("mnasnet1_0"), tm("mnasnet_100")),
    *both_ways(tv("regnet_x_400mf"), tm("regnetx_004_tv")),
    *both_ways(tv("swin_v2_t"), tm("swinv2_tiny_window8_256"), 256),
    *both_ways(tv("vit_b_32"), tm("vit_base_patch32_224"), 224),
    *both_ways(hf("ResNet", layer_type="basic", depths=[3, 4, 6, 3], hidden_sizes=[64, 128, 256, 512]), tv("resnet34")),
    *both_ways(hf("ConvNextV2"), tm("convnextv2_tiny"), 64, 2e-4),
    *both_ways(hf("Swinv2", image_size=256, window_size=8), tm("swinv2_tiny_window8_256"), 256),
    *both_ways(
        hf("DeiT", "ForImageClassificationWithTeacher", **SMALL_VIT), tm("deit_tiny_distilled_patch16_224"), 224
    ),
    *both_ways(
        hf("Beit", use_relative_position_bias=True, **SMALL_VIT),
        tm("beit_base_patch16_224", embed_dim=192, num_heads=3),
        224,
    ),
    # transformers normalises before it pools and timm after, so the two agree only up to the head.
    *on_features(hf("PoolFormer"), tm("poolformer_s12"), lambda model, inputs: model.poolformer(inputs)[0]),
    *both_ways(hf("FocalNet"), tm("focalnet_tiny_srf")),
    *both_ways(hf("MobileViT"), tm("mobilevit_s"), 128),
    *both_ways(hf("PvtV2"), tm("pvt_v2_b0"), 64, 2e-4),
    *both_ways(hf("Bit", layer_type="preactivation"), tm("resnetv2_50x1_bit", num_classes=1000)),
]

SMALL_TIMM = {"embed_dim": 192, "num_heads": 3}
SMALL_DINO = {"hidden_size": 192, "num_attention_heads": 3, "image_size": 56, "patch_size": 14}
RANDOM += [
    *both_ways(hf("MobileNetV1", tf_padding=False, layer_norm_eps=1e-5), tm("mobilenetv1_100")),
    *both_ways(hf("MobileViTV2"), tm("mobilevitv2_100"), 128),
    *both_ways(
        hf("Data2VecVision", use_relative_position_bias=True, **SMALL_VIT),
        tm("beit_base_patch16_224", **SMALL_TIMM),
        224,
    ),
    *both_ways(hf("SwiftFormer"), tm("swiftformer_xs"), differs="softmax against a unit norm in attention"),
    *both_ways(hf("Levit", "ForImageClassificationWithTeacher"), tm("levit_128"), 224),
    *both_ways(hf("Hiera", depths=[1, 2, 7, 2]), tm("hiera_tiny_224"), 224),
    *both_ways(
        hf("RegNet", layer_type="x", depths=[1, 1, 4, 7], hidden_sizes=[24, 56, 152, 368], groups_width=8),
        tm("regnetx_002"),
    ),
    *both_ways(hf("Swin"), tv("swin_t"), 224),
    *both_ways(hf("ConvNext"), tv("convnext_tiny"), 64, 2e-4),
    *both_ways(hf("MobileNetV2", tf_padding=False, layer_norm_eps=1e-5), tv("mobilenet_v2")),
    *both_ways(hf("ResNet", depths=[3, 4, 23, 3]), tm("resnet101")),
    *on_features(
        hf("CLIPVision", "Model", hidden_act="gelu", **SMALL_VIT | {"layer_norm_eps": 1e-5}),
        tm("vit_base_patch32_clip_224", num_classes=0, **SMALL_TIMM),
        pooled,
        224,
        output,
    ),
    *on_features(
        hf("SiglipVision", "Model", hidden_act="gelu", **SMALL_VIT),
        tm("vit_base_patch16_siglip_224", **SMALL_TIMM),
        pooled,
        224,
        output,
    ),
    *on_features(
        hf("IJepa", "Model", **SMALL_VIT), tm("vit_base_patch16_gap_224", fc_norm=False, **SMALL_TIMM), size=224
    ),
    *on_features(
        hf("Dinov2", "Model", **SMALL_DINO), tm("vit_small_patch14_dinov2", img_size=56, **SMALL_TIMM), size=56
    ),
]

EFFICIENTNET = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 64}
RANDOM += [
    *both_ways(hf("EfficientNet", **EFFICIENTNET), tm("tf_efficientnet_b0")),
    *both_ways(tv("efficientnet_b2"), tm("efficientnet_b2")),
    *both_ways(
        tv("regnet_y_1_6gf"), hf("RegNet", depths=[2, 6, 17, 2], hidden_sizes=[48, 120, 336, 888], groups_width=24)
    ),
    *both_ways(tv("vgg11"), tm("vgg11"), 224),
    *both_ways(hf("ResNet", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]), tm("resnet18")),
    *on_features(
        hf("Dinov2WithRegisters", "Model", **SMALL_DINO),
        tm("vit_small_patch14_reg4_dinov2", img_size=56, **SMALL_TIMM),
        size=56,
    ),
    *on_features(hf("ViTMSN", "Model", **SMALL_VIT), tm("vit_tiny_patch16_224", num_classes=0), size=224),
    *on_features(
        hf("Dinov2", "Model", use_swiglu_ffn=True, **SMALL_DINO),
        tm("vit_giant_patch14_dinov2", img_size=56, depth=12, **SMALL_TIMM),
        size=56,
    ),
]

MOBILEVIT_XXS = {"hidden_sizes": [64, 80, 96], "neck_hidden_sizes": [16, 16, 24, 48, 64, 80, 320], "expand_ratio": 2.0}
RANDOM += [
    *both_ways(hf("EfficientNet", **EFFICIENTNET | {"depth_coefficient": 1.1}), tm("tf_efficientnet_b1")),
    *both_ways(hf("MobileViT", **MOBILEVIT_XXS), tm("mobilevit_xxs"), 128),
    *both_ways(tv("efficientnet_b1"), tm("efficientnet_b1")),
    *both_ways(tv("mnasnet0_75"), tm("mnasnet_075")),
    *both_ways(
        tv("regnet_x_800mf"),
        hf("RegNet", layer_type="x", depths=[1, 3, 7, 5], hidden_sizes=[64, 128, 288, 672], groups_width=16),
    ),
]

SMALL_AIM = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 3, "num_attention_heads": 2}
RANDOM += [
    *both_ways(hf("HGNetV2"), tm("hgnetv2_b4", head_hidden_size=None), 64, 2e-4),
    *on_features(hf("DINOv3ConvNext", "Model"), tm("convnext_tiny", num_classes=0), pooled, run_timm=output),
    *on_features(
        hf("Aimv2Vision", "Model", use_head=False, **SMALL_AIM),
        tm("aimv2_large_patch14_224", embed_dim=128, depth=3, num_heads=2),
        size=224,
    ),
    *both_ways(tv("inception_v3", init_weights=False, aux_logits=False), tm("inception_v3"), 96),
    *both_ways(tv("resnext50_32x4d"), tm("resnext50_32x4d")),
]

GROUPS = {
    "Real weights": REAL,
    "Random weights": RANDOM,
}


def run(case):
    """Return the verdict, and the error or the reason for the refusal."""
    inputs = images(case.size, count=2 if case.size > 128 else 4)
    source, target = case.source.build().eval(), case.target.build().eval()
    if case.source.hub is None:
        randomise(source, inputs)
    from_file = case.source.hub and case.source.hub.startswith("hf:")
    try:
        plan = visgraft.load_weights(target, case.source.hub if from_file else shuffled(source))
    except visgraft.WeightsError as refusal:
        return "refused", str(refusal).split(": ", 1)[1].splitlines()[0]
    with torch.no_grad():
        error = (case.run_target(target, inputs) - case.run_source(source, inputs)).abs().max().item()
    if case.differs and error > case.tolerance:
        try:
            visgraft.load_weights(target, shuffled(source), check=(inputs, source))
        except visgraft.WeightsError:
            return "loads; only `check` refuses it", case.differs
    return plan.status if error <= case.tolerance else "WRONG", f"{error:.0e}"


def main(wanted):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    wrong = 0
    for group, cases in GROUPS.items():
        titles = [f"{group} {case.source.title} {case.target.title}" for case in cases]
        chosen = [
            case for case, title in zip(cases, titles, strict=True) if not wanted or any(w in title for w in wanted)
        ]
        if chosen:
            print(f"\n### {group}\n\n| Weights | Model | Result | Largest error |\n|---|---|---|---|")
        for case in chosen:
            verdict, detail = run(case)
            wrong += verdict == "WRONG"
            print(f"| {case.source.title} | {case.target.title} | {verdict} | {detail} |", flush=True)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
