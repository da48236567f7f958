"""A model as a folder for timm or transformers. It is put in place only once that library gives the same outputs."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from visgraft.core.checks import one_of
from visgraft.core.errors import ConfigError, ModelError
from visgraft.core.extras import require_extra
from visgraft.core.files import PathLike, expanded, write_errors
from visgraft.core.outputs import Output
from visgraft.inference.export import require_original, silence
from visgraft.inference.libraries import Inexpressible, library_scores, opened, write_files
from visgraft.inference.model_card import model_card
from visgraft.models.file import read_model
from visgraft.models.head import head_names
from visgraft.models.providers import construct, provider_of
from visgraft.models.spec import ModelSpec, describe_fault
from visgraft.runs.saved_model import MODEL_FILE, stated_metrics
from visgraft.tasks.table import task_named

LIBRARIES = ("timm", "transformers")
_FILES = ("config.json", "model.safetensors", "preprocessor_config.json", "README.md")
# As a share of the outputs' size; and in levels of 255, between two framings of a smooth picture.
_TOLERANCE, _LEVELS = 1e-4, 3


def export_folder(
    model: PathLike, out: PathLike, library: str, *, trust_code: bool = False, overwrite: bool = False
) -> float:
    """Returns how far the library's outputs are from ours, as a share of their size."""
    folder, source = expanded(out), expanded(model)
    if folder.is_file() or folder.suffix.lower() == ".onnx" or (folder / "run.json").exists():
        raise ConfigError(f"cannot export to {out}. For the format {library}, give --out a folder that is no run's.")
    require_original(model)
    outputs = {name: Output(folder / name, "export", inputs=[source], overwrite=overwrite) for name in _FILES}
    if one_of("format", library, LIBRARIES) == "transformers":
        require_extra("detect", "the format transformers", "transformers")
    module, spec = read_model(model, trust_code=trust_code)
    finds_boxes = provider_of(spec.model).finds_boxes
    with tempfile.TemporaryDirectory() as name, torch.no_grad(), torch.random.fork_rng(devices=[]):
        draft = Path(name)
        try:
            with silence(), write_errors(draft):
                write_files(library, _in_units(module, spec), spec, draft)
                difference = _compare(module, spec, library, draft, finds_boxes)
        except Inexpressible as reason:
            raise ModelError(
                f"cannot export {model} for {library}: {reason}. Nothing was written. "
                f"ONNX takes the model as it is: visgraft export {model} --out model.onnx"
            ) from reason.__cause__
        metrics = stated_metrics(source.parent if source.name == MODEL_FILE else source)
        card = model_card(spec, library, metrics or {}, finds_boxes)
        (draft / "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")
        for file, output in outputs.items():
            if (draft / file).exists():
                with output.writing() as partial:
                    shutil.copyfile(draft / file, partial)
            else:  # That of an earlier export would be read in place of this one's.
                output.path.unlink(missing_ok=True)
    return difference


def _in_units(module: nn.Module, spec: ModelSpec) -> nn.Module:
    """A model of values gets their scale into the weights of its head."""
    if (scale := spec.output_scale) is None:
        return module
    if any(scale.log):
        raise Inexpressible("its last layer gives the logarithm of a value, which the library would not undo")
    plain = construct(spec.model, spec.options).eval()
    plain.load_state_dict(module.state_dict())
    for name in head_names(plain):
        head: Any = plain.get_submodule(name)
        head.weight.flatten(1).mul_(torch.tensor(scale.spread)[:, None])
        if head.bias is not None:
            head.bias.mul_(torch.tensor(scale.spread)).add_(torch.tensor(scale.centre))
    return plain


def _compare(module: nn.Module, spec: ModelSpec, library: str, folder: Path, finds_boxes: bool) -> float:
    framing = task_named(spec.task).framing(spec, module)
    noise = np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)
    picture = Image.fromarray(noise).resize((640, 480), Image.Resampling.BICUBIC)
    ours = framing.pipeline()([np.asarray(picture)])
    try:
        theirs = opened(library, folder, finds_boxes)
        found = theirs.scores(ours)
        pixels = theirs.prepare(picture.convert("L") if library == "timm" and framing.channels == 1 else picture)
    except Exception as error:  # The libraries share no base class for what they cannot do.
        raise Inexpressible(f"{library} cannot open or run it ({describe_fault(error)})") from error
    if spec.preprocessing.pad_size:
        pixels = pixels[:, :, : ours.shape[2], : ours.shape[3]]
    if pixels.shape != ours.shape or (pixels - ours).abs().mean() * max(framing.normalisation[1]) * 255 > _LEVELS:
        raise Inexpressible(f"{library} would prepare images otherwise")
    wanted = library_scores(module, ours)
    difference = float((found - wanted).abs().max() / wanted.abs().max().clamp(min=1))
    if not difference <= _TOLERANCE:
        raise Inexpressible(f"{library}'s outputs would differ by {difference:.1e} of their size")
    return difference
