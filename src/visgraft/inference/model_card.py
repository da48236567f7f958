"""The README.md of an exported folder, in the form that the Hugging Face Hub reads."""

import json
import re
from collections.abc import Mapping
from typing import Any

from visgraft.core.figures import figure
from visgraft.models.spec import ModelSpec

_USES = {
    "timm": """import timm

model = timm.create_model("local-dir:PATH", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
scores = model(transform(image.convert("RGB"))[None])
names = model.pretrained_cfg["label_names"]""",
    "transformers": """from transformers import pipeline

found = pipeline("{kind}", model="PATH")(image)""",
}


def model_card(spec: ModelSpec, library: str, metrics: Mapping[str, Any], finds_boxes: bool) -> str:
    """It names no path and no image. Names that users chose stay in code, where they are plain text."""
    kind = "object-detection" if finds_boxes else "image-classification"
    front = {"library_name": library, "pipeline_tag": kind, "tags": [library, "visgraft"]}
    front |= {"license": spec.license} if spec.license else {}
    numbers = {name: figure(value) for name, value in metrics.items() if isinstance(value, int | float)}
    rules = spec.pixel_rules.in_words()
    parts = [
        "---\n" + "".join(f"{name}: {json.dumps(value)}\n" for name, value in front.items()) + "---",
        f"# {spec.model}",
        f"A model for the task `{spec.task}`, exported by visgraft. It runs without visgraft.",
        "## Use",
        f"```python\n{_USES[library].format(kind=kind)}\n```",
        "`PATH` is this folder, and `image` is an upright Pillow image in sRGB."
        + f" In the training images, {rules}, which {library} does not do." * bool(rules),
        "## Validation",
        _listed(numbers) if numbers else "The exported file came without its run, so its figures are not known.",
        "## Outputs",
        "In order, each with the confidence from which visgraft gives it:" if spec.thresholds else "In order:",
        _listed(dict(zip(spec.classes, spec.thresholds, strict=True)) if spec.thresholds else spec.classes),
        "## Licence",
        "The starting weights have this licence, which may also bind the model:" if spec.license
        else "No licence is known for the starting weights. Check their source before you share the model.",
        *([_listed([spec.license])] if spec.license else []),
    ]  # fmt: skip
    return "\n\n".join(parts) + "\n"


def _listed(entries: Mapping[str, object] | list[str]) -> str:
    lines = [f"{name}: {value}" for name, value in entries.items()] if isinstance(entries, Mapping) else entries
    text = "\n".join(line if line.isprintable() else ascii(line) for line in lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
