"""Tiny random detectors, and pictures of coloured rectangles with their COCO file."""

import json

import numpy as np
import torch
import transformers
from PIL import Image

import visgraft

COLOURS = {"blue": (30, 50, 220), "red": (230, 40, 30)}
OLD_CLASSES = ["N/A", "cat", "Red", "dog"]

_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1], "layer_type": "basic"}
_LAST = _RESNET | {"model_type": "resnet", "out_indices": [4]}
_THREE = _RESNET | {"model_type": "resnet", "out_indices": [2, 3, 4]}
_DECODER = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 32, "decoder_attention_heads": 2, "num_queries": 6}
_DETR = _DECODER | {"encoder_layers": 1, "encoder_ffn_dim": 32, "encoder_attention_heads": 2}
_REAL_TIME = _DETR | {
    "encoder_hidden_dim": 32, "encoder_in_channels": [8, 16, 16], "decoder_in_channels": [32] * 3, "num_denoising": 4,
    "backbone_config": _THREE | {"model_type": "rt_detr_resnet"},
}  # fmt: skip
SETTINGS = {
    "detr": _DETR | {"backbone_config": _LAST},
    "table-transformer": _DETR | {"backbone_config": _LAST},
    "conditional_detr": _DETR | {"backbone_config": _LAST},
    "dab-detr": {key.replace("d_model", "hidden_size"): value for key, value in _DETR.items()}
    | {"backbone_config": _LAST},
    "deformable_detr": _DETR | {"backbone_config": _THREE, "num_feature_levels": 3},
    "yolos": {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    | {"num_detection_tokens": 6, "image_size": [64, 96]},
    "rt_detr": _REAL_TIME,
    "rt_detr_v2": _REAL_TIME,
    "d_fine": _REAL_TIME,
}


def publish(folder, kind="detr", processor=None, **changes):
    """Save a detector as transformers does, with a processor's file, and return it."""
    torch.manual_seed(0)
    settings = json.loads(json.dumps(SETTINGS[kind] | changes))
    config = transformers.AutoConfig.for_model(kind, id2label=dict(enumerate(OLD_CLASSES)), **settings)
    model = transformers.AutoModelForObjectDetection.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # As initialised, all queries give nearly one answer.
            parameter.add_(torch.randn_like(parameter) * 0.1)
        for name, buffer in model.named_buffers():
            if "backbone" in name and buffer.is_floating_point():
                buffer.add_(torch.rand_like(buffer) * 0.2)
    model.save_pretrained(folder)
    is_square = SETTINGS[kind] is _REAL_TIME
    size = {"height": 64, "width": 64} if is_square else {"shortest_edge": 64, "longest_edge": 106}
    processor = processor or {"size": size, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return model


def draw_scenes(folder, count, seed=0, sizes=((80, 120), (90, 90), (130, 70))):
    """Image n has n % 3 rectangles. Returns the path of the COCO file."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True)
    images, boxes = [], []
    for number in range(count):
        height, width = sizes[number // 2 % len(sizes)]
        pixels = rng.integers(100, 140, (height, width, 3), np.uint8)
        for label, colour in list(enumerate(COLOURS.values()))[: number % 3]:
            left, top, across, down = (int(value) for value in (*rng.integers(0, 35, 2), *rng.integers(20, 35, 2)))
            pixels[top : top + down, left : left + across] = colour
            box = {"image_id": number, "category_id": label, "bbox": [left, top, across, down], "area": across * down}
            boxes.append(box | {"id": len(boxes), "iscrowd": 0})
        Image.fromarray(pixels).save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "height": height, "width": width})
    categories = [{"id": label, "name": name} for label, name in enumerate(COLOURS)]
    path = folder / "boxes.json"
    path.write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    return path


def rewrite_boxes(path, change):
    content = json.loads(path.read_text())
    content["annotations"] = [box | {"bbox": change(*box["bbox"])} for box in content["annotations"]]
    path.write_text(json.dumps(content))


def settings(model, *overrides):
    return [f"model.name={model}", "image_size=64", "device=cpu", "epochs=2", "batch_size=3", "seed=1", *overrides]


def train(data, model, out, *overrides):
    """Validates on the training images."""
    return visgraft.train(data, val=data, out=out, overrides=settings(model, *overrides))
