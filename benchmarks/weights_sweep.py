"""Load random weights under other names into models that the matcher was not built against, and judge by output.

    python benchmarks/weights_sweep.py [WORD ...]      only the loads whose line holds one of the words
    python benchmarks/weights_sweep.py --seed 1        other respellings
    python benchmarks/weights_sweep.py --prove         only show that each right load exists, without visgraft

Each pair is loaded from "names" (shuffled, wrapped and respelled), and a timm or transformers source also from a
"folder" with its config.json. `witness` first finds the right load from the running order of both models, which no
file holds. The exit status is 1 on any WRONG, PARTIAL or ERROR, or if either form loads under 95% of what it should.
"""

import argparse
import ast
import copy
import logging
import random
import re
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import timm
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision import models, ops
from torchvision.models import detection, segmentation

import visgraft

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from weight_oracle import images, randomise, shuffled

TOLERANCE = 2e-4


def first(model, x):
    return result if torch.is_tensor(result := model(x)) else result[0]


class Side(NamedTuple):
    title: str
    build: Callable[[], nn.Module]
    run: Callable = first  # Gives the tensors that the two sides must agree on.
    save: Callable | None = None


class Pair(NamedTuple):
    group: str
    source: Side
    target: Side
    size: int = 32
    forms: tuple[str, ...] = ("names", "folder")


def tm(name, run=first, note="", **options):
    save = partial(timm.models._hub.save_for_hf, model_args=options, safe_serialization=True)
    return Side(f"timm {name} {note}".strip(), partial(timm.create_model, name, **options), run, save)


def config(name, **options):
    return getattr(transformers, f"{name}Config")(**options)


def hf(name, run=first, note="", **options):
    def build():
        kind = getattr(transformers, name)
        return kind(kind.config_class(**copy.deepcopy({"num_labels": 10} | options)))

    return Side(f"hf {name} {note}".strip(), build, run, lambda model, folder: model.save_pretrained(folder))


def tv(title, build, *args, run=first, **options):
    return Side(f"tv {title}", partial(build, *args, **options), run)


def part(path="", pick=None, **options):
    """Run the module or method at `path`, and keep one item of what it gives."""

    def run(model, x):
        for name in filter(None, path.split(".")):
            model = getattr(model, name)
        return model(x, **options) if pick is None else model(x, **options)[pick]

    return run


def tokens(run):
    """Compare a map with its channels first to one with its channels last."""
    return lambda model, x: run(model, x).movedim(1, -1)


features, pooled, whole, last = part("forward_features"), part("", "pooler_output"), part(), part("", -1)

# Models that several pairs use.
VIT = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 128}
TEXT = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96, "vocab_size": 50}
VIT |= {"image_size": 32, "patch_size": 8, "layer_norm_eps": 1e-6}
CLIP = VIT | {"hidden_act": "gelu", "layer_norm_eps": 1e-5}
TIMM_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2}
SWIN = {"image_size": 32, "embed_dim": 16, "depths": [2, 2], "num_heads": [1, 2], "window_size": 2}
WIDTHS, DEPTHS, STAGES = [8, 16, 24, 40], [1, 2, 2, 1], ["stage1", "stage2", "stage3", "stage4"]
RESNET = {"embedding_size": 64, "hidden_sizes": [64, 128, 256, 512], "depths": [1, 2, 1, 1], "layer_type": "basic"}
RESNET_D = {"embedding_size": 64, "hidden_sizes": [32, 64, 96, 160], "depths": DEPTHS}
CONVNEXT = {"hidden_sizes": WIDTHS, "depths": DEPTHS}
MIT = {"hidden_sizes": WIDTHS, "depths": DEPTHS, "num_attention_heads": [1, 2, 2, 4], "decoder_hidden_size": 12}
DETR = {f"{side}coder_{key}": n for side in ("en", "de") for key, n in (("layers", 2), ("ffn_dim", 48))}
DETR |= {"d_model": 32, "num_queries": 5}
SAM = VIT | {"output_channels": 16, "window_size": 2, "global_attn_indexes": [1], "mlp_dim": 128}
BEIT = VIT | {"use_relative_position_bias": True}


def vit(name="vit_tiny_patch16_224", run=first, note="", **options):
    return tm(name, run, note, **TIMM_VIT | {"num_classes": 10} | options)


def clip(run=first, note="", **options):
    return vit("vit_base_patch32_clip_224", run, note, **{"num_classes": 0} | options)


def swin(run=first, note="", **options):
    sizes = {"img_size": 32, "window_size": 2, "embed_dim": 16, "depths": (2, 2), "num_heads": (1, 2)}
    return tm("swin_tiny_patch4_window7_224", run, note, **sizes | options)


def resnet(name="resnet18", run=first, note="", **options):
    return tm(name, run, note, **{"layers": RESNET["depths"], "num_classes": 10} | options)


def resnet_d(run=features, note="", **options):
    return resnet("resnet50d", run, note, layers=DEPTHS, channels=WIDTHS, **options)


def convnext(run=first, note="", **options):
    return tm("convnext_tiny", run, note, **{"dims": WIDTHS, "depths": DEPTHS, "num_classes": 10} | options)


def pvt(run=features):
    return tm("pvt_v2_b0", run, embed_dims=WIDTHS, depths=DEPTHS, num_heads=[1, 2, 2, 4], mlp_ratios=[4] * 4)


def mixer(block, **options):
    options |= {"img_size": 32, "patch_size": 8, "embed_dim": 24, "block_layer": getattr(timm.models.mlp_mixer, block)}
    return Side(f"timm MlpMixer of {block}s", partial(timm.models.MlpMixer, num_blocks=3, **options))


def plain_resnet(**options):
    return models.ResNet(models.resnet.BasicBlock, RESNET["depths"], **{"num_classes": 10} | options)


def tv_resnet(**options):
    def run(model, x):
        return nn.Sequential(*list(model.children())[:-2])(x)

    return tv("ResNet", plain_resnet, run=run, **options)


def tv_vit(title="VisionTransformer", **options):
    return tv(title, models.VisionTransformer, 32, 8, 3, 2, 32, 128, num_classes=10, **options)


def tv_swin(title="SwinTransformer", run=first, **options):
    return tv(title, models.SwinTransformer, [4, 4], 16, [2, 2], [1, 2], [2, 2], num_classes=10, run=run, **options)


def tv_convnext(run):
    stages = map(models.convnext.CNBlockConfig, WIDTHS, [*WIDTHS[1:], None], DEPTHS)
    return tv("ConvNeXt", models.ConvNeXt, list(stages), num_classes=10, run=run)


def detector(name, run, classes=5):
    def build():
        body = plain_resnet(norm_layer=ops.FrozenBatchNorm2d)
        layers = {f"layer{n + 1}": str(n) for n in range(4)}
        backbone = detection.backbone_utils.BackboneWithFPN(body, layers, RESNET["hidden_sizes"], 32)
        if not name.endswith("RCNN"):
            return getattr(detection, name)(backbone, classes)
        heads = {"box_head": detection.faster_rcnn.TwoMLPHead(32 * 49, 48)}
        heads["box_predictor"] = detection.faster_rcnn.FastRCNNPredictor(48, classes)
        if name == "MaskRCNN":
            heads["mask_head"] = detection.mask_rcnn.MaskRCNNHeads(32, (32,) * 4, 1)
            heads["mask_predictor"] = detection.mask_rcnn.MaskRCNNPredictor(32, 32, classes)
        if name == "KeypointRCNN":
            heads["keypoint_head"] = detection.keypoint_rcnn.KeypointRCNNHeads(32, (16,) * 8)
            heads["keypoint_predictor"] = detection.keypoint_rcnn.KeypointRCNNPredictor(16, 17)
        return getattr(detection, name)(backbone, **heads)

    return Side(f"tv {name}" + f" of {classes} classes" * (classes != 5), build, run)


def every_head(model, x, classes=True, kinds=("box", "mask", "keypoint")):
    """A detector's raw outputs, on fixed boxes: thresholds and suppression would hide most of them."""
    maps = model.backbone(x)
    if not hasattr(model, "rpn"):
        if classes:
            return model.head(list(maps.values()))
        return model.head.regression_head(list(maps.values())), model.head.classification_head.conv(maps["0"])
    heads, crops = model.roi_heads, ops.roi_align(maps["0"], [torch.tensor([[0.0, 1, 6, 7]])] * len(x), 7)
    results = [model.rpn.head(list(maps.values()))]
    for kind in kinds:
        if (head := getattr(heads, f"{kind}_head")) is not None:
            results.append(getattr(heads, f"{kind}_predictor")(head(crops)) if classes else head(crops))
    return results


def segmenter(name, run=whole, classes=5):
    def build():
        body = models._utils.IntermediateLayerGetter(plain_resnet(), {"layer3": "aux", "layer4": "out"})
        head = segmentation.fcn.FCNHead if name == "FCN" else segmentation.deeplabv3.DeepLabHead
        return getattr(segmentation, name)(body, head(512, classes), segmentation.fcn.FCNHead(256, classes))

    return Side(f"tv {name}" + f" of {classes} classes" * (classes != 5), build, run)


def before_classes(model, x):
    maps = model.backbone(x)
    heads = {"out": model.classifier, "aux": model.aux_classifier}
    return [nn.Sequential(*list(head)[:-1])(maps[key]) for key, head in heads.items()]


def detr(name, run, **options):
    return hf(name, run, backbone_config=config("ResNet", **RESNET, out_features=STAGES[1:]), **DETR | options)


def upernet(name, sizes, run, **options):
    options |= {"backbone_config": config(name, **sizes, out_features=STAGES), "auxiliary_channels": 12}
    return hf("UperNetForSemanticSegmentation", run, f"on {name}", hidden_size=12, **options)


def two_towers(name, run, vision=CLIP, text=TEXT, **options):
    return hf(name, run, vision_config=vision, text_config=text, projection_dim=20, **options)


def embedding(model, x):
    return model.visual_projection(model.vision_model(x).pooler_output)


def pooled_and_normed(model, x):
    return model.classifier[0](model.avgpool(model.features(x)))


def pre_logits(model, x):
    return model.forward_head(model.forward_features(x), pre_logits=True)


def boxes(model, x):
    result = model(x)
    return result.logits, result.pred_boxes


def both_ways(one, other, size=32):
    return [(one, other, size), (other, one, size)]


def itself(side, size=32):
    return side, side, size


def deepest(path):
    return lambda model, x: tree_leaves(part(path)(model, x))[-1]


def stage_output(path):
    """What a module inside the model gives first, while the backbone at the start of the path runs."""

    def run(model, x):
        backbone, _, inner = path.partition(":")
        seen, backbone = [], model.get_submodule(backbone)
        with backbone.get_submodule(inner).register_forward_hook(lambda _, __, y: seen.append(y)):
            backbone(x)
        return tree_leaves(seen)[0]

    return run


NARROW = {"num_classes": 10}
RT_DETR = DETR | {"encoder_in_channels": [64, 96, 160], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
RT_DETR |= {"backbone_config": config("RTDetrResNet", **RESNET_D, out_features=STAGES[1:]), "encoder_layers": 1}
MASKS = {"backbone_config": config("Swin", **SWIN, out_features=STAGES[:2]), "feature_size": 32, "hidden_dim": 32}
MASKS |= {"mask_feature_size": 32, "encoder_layers": 1, "decoder_layers": 3, "num_queries": 5}
MASKS |= {"encoder_feedforward_dim": 48, "dim_feedforward": 48}
DPT = {"neck_hidden_sizes": [8, 12, 20], "fusion_hidden_size": 16, "reassemble_factors": [2, 1, 0.5]}
DINO = config("Dinov2", **VIT, out_indices=[1, 2, 3], reshape_hidden_states=False)
HIERA = {"hidden_size": 8, "embed_dim_per_stage": [8, 16, 32, 64], "blocks_per_stage": DEPTHS}
HIERA |= {"global_attention_blocks": [4], "window_size_per_stage": [8, 4, 4, 2], "image_size": [64, 64]}
HIERA |= {"num_attention_heads_per_stage": [1, 2, 4, 8]}
V2 = {"block": models.swin_transformer.SwinTransformerBlockV2}
V2 |= {"downsample_layer": models.swin_transformer.PatchMergingV2}
SIGLIP = VIT | {"hidden_act": "gelu"}, TEXT | {"hidden_size": 32, "intermediate_size": 128}
INTERN = VIT | {"image_size": [32, 32], "patch_size": [8, 8], "attention_bias": True, "use_mean_pooling": False}
CLIPSEG = {"extract_layers": [0, 1], "reduce_dim": 16, "decoder_intermediate_size": 40}
MAE = VIT | {"mask_ratio": 0.0, "decoder_hidden_size": 16, "decoder_intermediate_size": 64}
DEPTH = DPT | {"backbone_config": DINO, "patch_size": 8, "reassemble_hidden_size": 32}
PROMPTS = {"prompt_encoder_config": {"hidden_size": 16, "image_size": 32, "patch_size": 8}}
PROMPTS["mask_decoder_config"] = {"hidden_size": 16, "mlp_dim": 40, "num_attention_heads": 2}
SR = {"image_size": 8, "embed_dim": 12, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}
TOWER = part("vision_model", 1)
BODY, NO_CLASSES = deepest("backbone.body"), partial(every_head, classes=False)
TIMM_SAM = vit("samvit_base_patch16", features, window_size=2, global_attn_indexes=[1], neck_chans=16, num_classes=0)
TIMM_HIERA = {"embed_dim": 8, "stages": DEPTHS, "global_att_blocks": [4], "window_spec": [8, 4, 4, 2]}
SWIN_STAGES = swin(last, "stages", features_only=True, out_indices=[0, 1])
FROZEN_BODY = Side("tv FasterRCNN's body", lambda: detector("FasterRCNN", None).build().backbone.body, deepest(""))
CONDITIONAL = partial(detr, "ConditionalDetrForObjectDetection", part("", "pred_boxes"))

ACROSS = [
    *both_ways(hf("ViTForImageClassification", **VIT), tv_vit()),
    *both_ways(vit(note="without qkv biases", qkv_bias=False), hf("ViTForImageClassification", **VIT, qkv_bias=False)),
    *both_ways(hf("RTDetrResNetBackbone", deepest(""), **RESNET_D), resnet_d(num_classes=0)),
    *both_ways(hf("SegformerModel", **MIT), pvt(), 64),
    *both_ways(hf("GLPNModel", **MIT), pvt(), 64),
    *both_ways(hf("SamVisionModel", **SAM), TIMM_SAM),
    (hf("Sam2HieraDetModel", **HIERA), tm("sam2_hiera_tiny", tokens(last), features_only=True, **TIMM_HIERA), 64),
    (tm("sam2_hiera_tiny", features, **TIMM_HIERA), hf("Sam2HieraDetModel", **HIERA), 64),
    *both_ways(hf("Swinv2ForImageClassification", **SWIN), tv_swin("SwinTransformer V2", **V2)),
    *both_ways(hf("DINOv3ConvNextModel", pooled, **CONVNEXT), tv_convnext(pooled_and_normed)),
    (hf("PPLCNetBackbone", deepest(""), scale=0.5), tm("lcnet_050", last, features_only=True)),
    (tm("lcnet_050", features), hf("PPLCNetBackbone", deepest(""), scale=0.5)),
    *both_ways(hf("BlipVisionModel", **VIT), vit(run=features, num_classes=0)),
    *both_ways(hf("ChineseCLIPVisionModel", pooled, **CLIP), clip()),
    *both_ways(hf("InternVLVisionModel", **INTERN), vit("vit_small_patch14_dinov2", features, num_classes=0)),
    (hf("FlavaImageModel", **VIT), vit(run=features, num_classes=0)),
    *both_ways(hf("Dinov2Model", **VIT), vit(run=features, note="with layer scales", init_values=0.1, num_classes=0)),
    *both_ways(
        tv("ResNet of narrow bottlenecks", models.ResNet, models.resnet.Bottleneck, DEPTHS, 10, width_per_group=8),
        resnet("wide_resnet50_2", layers=DEPTHS, base_width=8),
    ),
    (hf("DonutSwinModel", **SWIN), SWIN_STAGES),
]

BACKBONES = [
    (two_towers("CLIPModel", embedding), clip(note="with a projection", num_classes=20)),
    (two_towers("MetaClip2Model", TOWER), clip()),
    (two_towers("ChineseCLIPModel", TOWER), clip()),
    (two_towers("AltCLIPModel", TOWER, text=TEXT | {"project_dim": 24}), clip()),
    (two_towers("OwlViTForObjectDetection", part("owlvit.vision_model", 1)), clip()),
    (two_towers("Owlv2Model", TOWER), hf("CLIPVisionModel", pooled, **CLIP)),
    (two_towers("CLIPSegForImageSegmentation", part("clip.vision_model", 1), **CLIPSEG), clip()),
    (two_towers("SiglipModel", TOWER, *SIGLIP), vit("vit_base_patch16_siglip_224", num_classes=0)),
    (two_towers("BlipForImageTextRetrieval", part("vision_model", 0), VIT), vit(run=features)),
    (hf("GitModel", part("image_encoder", 0), vision_config=CLIP, **TEXT), clip(features)),
    (hf("LlavaModel", part("vision_tower", 1), vision_config=CLIP, text_config=TEXT), clip()),
    (hf("ViTMAEForPreTraining", lambda model, x: model.vit(x)[0][:, 0], **MAE), vit(num_classes=0)),
    (hf("ViTForMaskedImageModeling", part("vit", 0), **VIT, encoder_stride=8), vit(run=features)),
    (hf("SwinForMaskedImageModeling", part("swin", 0), **SWIN, encoder_stride=8), swin(features)),
    (hf("DPTForDepthEstimation", part("dpt", 0), **VIT, **DPT, backbone_out_indices=[0, 1, 2]), vit(run=features)),
    (hf("DepthAnythingForDepthEstimation", deepest("backbone"), **DEPTH), vit("vit_small_patch14_dinov2", features)),
    (hf("SamModel", part("vision_encoder", 0), vision_config=SAM, **PROMPTS), TIMM_SAM),
    (hf("Mask2FormerModel", stage_output("pixel_level_module.encoder:swin.encoder.layers.1"), **MASKS), SWIN_STAGES),
    (hf("SegformerForSemanticSegmentation", part("segformer", 0), **MIT), pvt(), 64),
    (hf("GLPNForDepthEstimation", part("glpn", 0), **MIT), hf("SegformerModel", **MIT), 64),
    (upernet("ConvNext", CONVNEXT, stage_output("backbone:encoder.stages.3")), convnext(last, features_only=True)),
    (upernet("ResNet", RESNET, deepest("backbone")), tv_resnet()),
    (detr("ConditionalDetrForObjectDetection", deepest("model.backbone.model")), tv_resnet()),
    (detr("DeformableDetrForObjectDetection", deepest("model.backbone.model")), resnet(run=features)),
    (hf("RTDetrForObjectDetection", deepest("model.backbone.model"), **RT_DETR), resnet_d()),
    (detector("FasterRCNN", BODY), resnet(run=features)),
    (detector("MaskRCNN", BODY), hf("ResNetModel", **RESNET)),
    (detector("RetinaNet", BODY), tv_resnet()),
    (detector("FCOS", BODY), resnet(run=last, note="features", features_only=True)),
    (segmenter("DeepLabV3", part("backbone", "out")), resnet(run=features)),
    (segmenter("FCN", part("backbone", "out")), hf("ResNetForImageClassification", part("resnet", 0), **RESNET)),
    (
        tv("LRASPP", segmentation.lraspp_mobilenet_v3_large, weights_backbone=None, run=part("backbone", "high")),
        tv("MobileNetV3", models.mobilenet_v3_large, dilated=True, run=part("features")),
    ),
    (hf("ResNetForImageClassification", part("resnet", 0), **RESNET), FROZEN_BODY),
    (resnet_d(note="with a head"), hf("RTDetrResNetBackbone", deepest(""), **RESNET_D)),
]

NEW_HEADS = [
    (hf("ViTForImageClassification", part("vit", 0), **VIT), vit(run=features, note="of 3 classes", num_classes=3)),
    (swin(features), hf("SwinForImageClassification", part("swin", 0), "of 3 classes", **SWIN, num_labels=3)),
    (tv_convnext(part("features")), convnext(features, "of 40 classes", num_classes=40)),
    (
        hf("BeitForImageClassification", part("beit", 1), **BEIT),
        vit("beit_base_patch16_224", pre_logits, num_classes=32),
    ),
    (clip(), two_towers("CLIPForImageClassification", TOWER)),
    (pvt(), hf("SegformerForImageClassification", part("segformer", 0), **MIT), 64),
    (detector("FasterRCNN", NO_CLASSES), detector("FasterRCNN", NO_CLASSES, 3)),
    (detector("MaskRCNN", NO_CLASSES), detector("MaskRCNN", NO_CLASSES, 3)),
    (detector("RetinaNet", NO_CLASSES), detector("RetinaNet", NO_CLASSES, 3)),
    (detector("MaskRCNN", partial(every_head, kinds=["box"])), detector("FasterRCNN", every_head)),
    (segmenter("DeepLabV3", before_classes), segmenter("DeepLabV3", before_classes, 3)),
    (CONDITIONAL(), CONDITIONAL(note="of 3 classes", num_labels=3)),
]

RESPELLED = [
    *(itself(detector(name, every_head)) for name in ("FasterRCNN", "KeypointRCNN", "RetinaNet", "FCOS")),
    itself(segmenter("FCN")),
    itself(tv("SSDlite", detection.ssdlite320_mobilenet_v3_large, weights_backbone=None, run=every_head), 64),
    itself(tv("GoogLeNet", models.googlenet, aux_logits=False, init_weights=False, num_classes=10)),
    itself(tv("ShuffleNetV2", models.ShuffleNetV2, [2, 3, 2], [8, 16, 32, 64, 80], 10)),
    itself(tv("SqueezeNet", models.squeezenet1_1, num_classes=10), 64),
    itself(tv("MaxVit", models.MaxVit, (32, 32), 8, 2, [16, 32], [1, 2], 8, 0.0, num_classes=10)),
    itself(vit("cait_xxs24_224")),
    itself(vit("xcit_nano_12_p8_224")),
    itself(vit("eva02_tiny_patch14_224")),
    itself(vit("convit_tiny", local_up_to_layer=2, embed_dim=16, num_heads=4)),
    itself(mixer("MixerBlock")),
    itself(mixer("SpatialGatingBlock", mlp_layer=timm.layers.GatedMlp, mlp_ratio=6)),
    itself(mixer("ResBlock", norm_layer=timm.models.mlp_mixer.Affine, mlp_ratio=4)),
    itself(Side("timm ConvMixer", partial(timm.models.ConvMixer, 16, 3))),
    itself(tm("pit_ti_224", img_size=64, base_dims=[8, 8, 8], depth=[1, 2, 1], heads=[1, 2, 4]), 64),
    itself(tm("davit_tiny", depths=DEPTHS, embed_dims=WIDTHS, num_heads=[1, 2, 2, 4], window_size=2), 64),
    itself(tm("edgenext_xx_small", depths=DEPTHS, dims=[8, 16, 24, 40]), 64),
    itself(tm("starnet_s050", **NARROW), 64),
    itself(tm("inception_next_atto", depths=DEPTHS, dims=WIDTHS)),
    itself(tm("mambaout_femto", depths=DEPTHS, dims=WIDTHS)),
    itself(tm("tiny_vit_5m_224", depths=DEPTHS, embed_dims=WIDTHS, num_heads=[1, 2, 2, 4], window_sizes=[2] * 4), 64),
    itself(tm("twins_svt_small", depths=[2] * 4, embed_dims=WIDTHS, num_heads=[1, 2, 2, 4], wss=[2] * 4), 64),
    itself(tm("fastvit_t8", layers=DEPTHS, embed_dims=[8, 16, 32, 64]), 64),
    itself(tm("repvit_m0_9", depth=[2, 2, 2, 1], embed_dim=[8, 16, 32, 64]), 64),
    itself(tm("efficientvit_b0", **NARROW), 64),
    itself(tm("ghostnet_050", **NARROW), 64),
    itself(tm("dla46_c", **NARROW), 64),
    itself(tm("res2net50_26w_4s", layers=DEPTHS, channels=[16, 32, 48, 80], **NARROW), 64),
    itself(tm("resnest14d", layers=DEPTHS, channels=[16, 32, 48, 80], **NARROW), 64),
    itself(tm("skresnet18", layers=DEPTHS, channels=[16, 32, 48, 80], **NARROW), 64),
    itself(tm("test_nfnet", **NARROW), 64),
    itself(hf("CvtForImageClassification", embed_dim=[8, 16, 24], num_heads=[1, 2, 2], depth=[1, 2, 3])),
    itself(hf("YolosForObjectDetection", boxes, **VIT | {"image_size": [32, 32]}, num_detection_tokens=5)),
    itself(hf("SegformerForSemanticSegmentation", **MIT), 64),
    itself(hf("Swin2SRForImageSuperResolution", **SR), 8),
    itself(detr("ConditionalDetrForObjectDetection", boxes), 64),
    itself(upernet("ConvNext", CONVNEXT, first, use_auxiliary_head=False), 64),
    itself(hf("DPTForDepthEstimation", stage_output(":head.head.3"), **VIT, **DPT, backbone_out_indices=[0, 1, 2])),
    itself(detr("TableTransformerForObjectDetection", boxes), 64),
]

# No assignment gives equal output, and the tensors show it.
MISFITS = [
    (hf("ViTForImageClassification", note="of 4 blocks", **VIT | {"num_hidden_layers": 4}), tv_vit()),
    (vit(note="of 2 blocks", depth=2), hf("ViTForImageClassification", **VIT)),
    (convnext(note="of other depths", depths=[1, 3, 2, 1]), tv_convnext(first)),
    (hf("ConvNextV2ForImageClassification", **CONVNEXT), convnext()),
    (resnet("seresnet18"), tv("ResNet", plain_resnet)),
    (resnet(note="with ECA", block_args={"attn_layer": "eca"}), hf("ResNetForImageClassification", **RESNET)),
    (vit(note="with qk norms", qk_norm=True), hf("ViTForImageClassification", **VIT)),
    (vit(note="with layer scales", init_values=0.1), tv_vit()),
    (clip(num_classes=10), hf("ViTForImageClassification", **VIT)),
    (vit(note="with registers", reg_tokens=2, no_embed_class=True), vit(no_embed_class=True)),
    (hf("SwinForImageClassification", note="with absolute positions", **SWIN, use_absolute_embeddings=True), tv_swin()),
    (detector("FasterRCNN", BODY), resnet(run=features, note="of fewer blocks", layers=[1] * 4)),
]

# No assignment gives equal output, and only config.json shows it.
OTHER_CONFIGS = [
    (hf("ViTForImageClassification", note="with ReLU", **VIT, hidden_act="relu"), tv_vit()),
    (vit(note="of 4 heads", num_heads=4), hf("ViTForImageClassification", **VIT)),
    (hf("SwinForImageClassification", note="with SiLU", **SWIN, hidden_act="silu"), swin(num_classes=10)),
    (resnet(note="of stride 8", output_stride=8), tv("ResNet", plain_resnet)),
    (hf("ResNetForImageClassification", note="with GELU", **RESNET, hidden_act="gelu"), resnet()),
    (two_towers("CLIPModel", TOWER, CLIP | {"num_attention_heads": 4}, note="of 4 heads"), clip()),
]

GROUPS = {"across": ACROSS, "backbone": BACKBONES, "new head": NEW_HEADS, "respelled": RESPELLED, "misfit": MISFITS}
PAIRS = [Pair(group, *pair) for group, pairs in GROUPS.items() for pair in pairs]
PAIRS += [Pair("misfit", *pair, forms=("folder",)) for pair in OTHER_CONFIGS]

# Words that codebases use for the same thing. A respelling takes one for each, and keeps to it.
SYNONYMS = [
    "blocks layers layer resblocks units",
    "stages levels",
    "encoder transformer trunk",
    "backbone body base",
    "attn attention mixer mhsa",
    "mlp ffn feed_forward",
    "norm ln layernorm",
    "bn batchnorm normalization",
    "conv convolution cv",
    "fc linear dense",
    "proj projection",
    "downsample down reduce",
    "shortcut skip residual",
    "head classifier predictor",
    "stem entry",
    "embed embedding embeddings emb",
    "qkv to_qkv query_key_value",
]
CONTAINERS = r"\b(blocks|layers?|resblocks|units|stages|levels|features)\.(\d+)\b"


def respelled(model, seed):
    """The model's tensors as another codebase would name them, in no order."""
    tensors, draw = shuffled(model), random.Random(seed)
    taken = {word for name in tensors for word in re.findall("[a-z]+", name)}
    words = {}
    for row in map(str.split, SYNONYMS):
        # Words that the model already uses are not handed out, so that no two layers come to share one.
        free = [word for word in row if word not in taken]
        for word in (word for word in row if word in taken):
            if free and draw.random() < 0.6:
                words[word] = free.pop(draw.randrange(len(free)))
    start, joint = draw.choice([(0, "."), (0, "."), (0, "_"), (1, "_"), (1, "")])
    case = draw.choice(["snake", "snake", "camel", "pascal"])
    prefix = draw.choice(["module.", "model.", "net.", "student.", "module.network.", "_orig_mod.model."])

    def spell(name):
        path, dot, leaf = name.rpartition(".")
        path = re.sub(CONTAINERS, lambda match: f"{match[1]}{joint}{int(match[2]) + start}", path)
        # "layer_norm" and "layer_scale" are terms, and name no container.
        path = re.sub("layer_[a-z]+|[a-z]+", lambda match: words.get(match[0], match[0]), path)
        if case != "snake":
            path = re.sub(r"_([a-z])", lambda match: match[1].upper(), path)
        if case == "pascal":
            path = re.sub(r"\b[a-z]", lambda match: match[0].upper(), path)
        return prefix + path + dot + leaf

    result = {spell(name): tensor for name, tensor in tensors.items()}
    assert len(result) == len(tensors), "the respelling gave two tensors one name"
    return result


class Uses(TorchDispatchMode):
    """Notes the names of a model's tensors in the order of their first use."""

    def __init__(self, model):
        super().__init__()
        self.waiting = {t.data_ptr(): name for name, t in model.state_dict().items() if t.is_floating_point()}
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        for value in tree_leaves(args):
            if torch.is_tensor(value) and (name := self.waiting.pop(value.data_ptr(), None)):
                self.names.append(name)
        return function(*args, **kwargs or {})


def trained(side, x):
    """A source in which every tensor counts, and the order in which it uses them."""

    def calibrate(norm, inputs):
        values = inputs[0].transpose(0, 1).flatten(1)
        norm.running_mean.copy_(values.mean(1))
        norm.running_var.copy_(values.var(1) + 0.1 + torch.rand(len(values)) / 10)

    model = randomise(side.build())
    norms = [module for module in model.modules() if getattr(module, "running_var", None) is not None]
    for norm in norms:  # A frozen norm keeps these as buffers.
        if norm.weight is not None:
            norm.weight.uniform_(0.6, 1.2)
            norm.bias.normal_(0, 0.2)
    hooks = [norm.register_forward_pre_hook(calibrate) for norm in norms]
    with Uses(model) as uses:
        side.run(model, x)
    for hook in hooks:
        hook.remove()
    return model, uses.names


def pieces(model, names, shortcuts_apart):
    """Views of the tensors by kind and shape, in running order, with fused projections cut up."""
    tensors, result = model.state_dict(), defaultdict(list)
    for name in names:
        kind = "weight" if not (match := re.search(r"bias$|running_mean|running_var", name)) else match[0]
        fused = re.search(r"(qkv|kv)(?=\.)|in_proj_", name)
        single = re.search(r"\b(q|k|v)(uery|ey|alue|_proj|_bias)?\b", name)
        roles = (fused[1] or "qkv") if fused else [single[1] if single else ""]
        apart = shortcuts_apart and bool(re.search(r"shortcut|downsample\.\d", name))
        for role, view in zip(roles, tensors[name].chunk(len(roles)) if fused else [tensors[name]], strict=True):
            result[kind, role, apart, view.squeeze().shape].append(view.squeeze())
    return result


def distance(results, expected):
    """The largest error of any output, as a share of that output's largest value."""
    pairs = list(zip(tree_leaves(results), tree_leaves(expected), strict=True))
    if any(one.numel() != other.numel() for one, other in pairs):
        return float("inf")
    errors = [(one.flatten() - other.flatten()).abs().max() / other.abs().max() for one, other in pairs]
    return torch.stack(errors).nan_to_num(float("inf")).max().item()


def witness(pair, source, order, blank, x, expected):
    """Give the nth tensor of a shape that the source uses to the nth that the target uses. Return the best result."""
    with Uses(probe := copy.deepcopy(blank)) as uses:
        pair.target.run(probe, x)
    tries = []
    for shortcuts_apart in (False, True):  # Libraries run a shortcut either before its block or after.
        given, model = pieces(source, order, shortcuts_apart), copy.deepcopy(blank)
        for key, views in pieces(model, uses.names, shortcuts_apart).items():
            for view, value in zip(views, given[key], strict=False):
                view.copy_(value)
        tries.append((distance(pair.target.run(model, x), expected), model.state_dict()))
        if tries[-1][0] < TOLERANCE:
            break
    return min(tries, key=lambda attempt: attempt[0])


def changed(tensors, before):
    return {name for name, tensor in tensors.items() if not torch.equal(tensor, before[name])}


def judge(pair, weights, blank, x, expected, due):
    """The verdict and its reason. `due` names the tensors that the right load changes."""
    model, before, rename, message = copy.deepcopy(blank), blank.state_dict(), {}, ""
    for _ in range(20):
        try:
            plan = visgraft.load_weights(model, weights, rename=rename or None)
        except visgraft.WeightsError as refusal:
            message = message or str(refusal)
            if changed(model.state_dict(), before):
                return "WRONG", f"the refusal changed the model: {refusal}"
            offers = [ast.literal_eval(offer) for offer in re.findall(r"rename=(\{'[^{}]*'\})", str(refusal))]
            if len(offers) != 1 or offers[0].items() <= rename.items():
                break
            rename |= offers[0]
            continue
        except Exception as error:
            return "ERROR", repr(error)
        after = f", after the offered rename={rename}" * bool(rename)
        if left := sorted(due - changed(model.state_dict(), before)):
            return "PARTIAL", f"{len(left)} tensors left as initialised, such as {left[0]} ({plan.status}){after}"
        error = distance(pair.target.run(model, x), expected)
        if error >= TOLERANCE:
            return "WRONG", f"off by {error:.0e} ({plan.status}){after}"
        return ("refused", f"right{after}: {message}") if rename else ("right", f"{error:.0e} ({plan.status})")
    return "refused", message


def sweep(pair, title, forms, options):
    """Yield the form, verdict and reason of each load."""
    torch.manual_seed(0)
    x = images(pair.size, count=4)
    (source, order), blank = trained(pair.source, x), pair.target.build().eval()
    expected = pair.source.run(source, x)
    error, right = witness(pair, source, order, blank, x, expected)
    fits = pair.group != "misfit"
    if (error < TOLERANCE) != fits:
        yield "proof", "ERROR", f"the witness is off by {error:.0e}"
    elif options.prove:
        yield "proof", "right", f"{error:.0e}"
    else:
        due = changed(right, blank.state_dict()) if fits else set()
        for form in forms:
            with tempfile.TemporaryDirectory() as folder:
                if form == "folder":
                    pair.source.save(source, folder)
                weights = folder if form == "folder" else respelled(source, title + options.seed)
                verdict, reason = judge(pair, weights, blank, x, expected, due)
            yield form, verdict, reason.replace(folder, "FOLDER")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--seed", default="")
    parser.add_argument("--prove", action="store_true")
    options = parser.parse_args()
    logging.captureWarnings(True)
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    totals = defaultdict(Counter)
    for pair in PAIRS:
        title = f"{pair.group}: {pair.source.title} > {pair.target.title}"
        forms = [form for form in pair.forms if form == "names" or pair.source.save]
        if forms := [form for form in forms if any(word in f"{title} [{form}]" for word in options.words)]:
            for form, verdict, reason in sweep(pair, title, forms, options):
                totals[form, pair.group != "misfit"][verdict] += 1
                print(f"{verdict:8}{title} [{form}]  {' '.join(reason.split())[:600]}", flush=True)
    failed = not totals
    for (form, fits), counts in sorted(totals.items()):
        share = counts["right"] / counts.total()
        failed |= bool(counts.keys() - {"right", "refused"}) or (fits and share < 0.95)
        summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
        print(f"{form}, {counts.total()} with {'a' if fits else 'no'} right load: {summary}" + f" ({share:.1%})" * fits)
    print(f"{time.process_time():.0f} s of CPU")
    return int(failed)


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
