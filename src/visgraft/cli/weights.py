"""`visgraft weights`: look into a checkpoint, or convert it into a model file."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from visgraft.core.errors import ConfigError, first_few
from visgraft.core.figures import counted

app = typer.Typer(help="Look into a checkpoint, or convert it into a model file.", no_args_is_help=True)

Source = Annotated[str, typer.Argument(help="A file, a folder, an http(s) URL or hf:org/name.")]
Ema = Annotated[bool, typer.Option("--ema", help="Take the averaged weights of a training checkpoint.")]
Checksum = Annotated[str | None, typer.Option(help="The file's SHA-256, or at least its first 8 digits.")]


@app.command()
def show(source: Source, ema: Ema = False, checksum: Checksum = None) -> None:
    """List a checkpoint's tensors, with their types and shapes."""
    from visgraft.models.spec import ModelSpec
    from visgraft.weights.read import open_checkpoint
    from visgraft.weights.table import printable

    checkpoint = open_checkpoint(source, ema=ema, checksum=checksum)
    tensors = checkpoint.tensors
    values = sum(tensor.numel() for tensor in tensors.values())
    sizes = counted(len(tensors), "tensor", grouped=True), counted(values, "value", grouped=True)
    lines = [f"{checkpoint.name}: {checkpoint.format}, {', '.join(sizes)}"]
    if spec := ModelSpec.from_metadata(checkpoint.metadata, checkpoint.name):
        height, width = spec.preprocessing.size
        lines.append(f"model: {spec.model}, for {height}x{width} images")
        lines.append(f"{counted(len(spec.classes), 'class', 'classes', grouped=True)}: {first_few(spec.classes)}")
    if checkpoint.set_aside:
        groups = Counter(name.partition(".")[0] for name in checkpoint.set_aside)
        names = (name if count == 1 else f"{name}.* ({count})" for name, count in groups.items())
        lines.append(f"set aside: {first_few(names, 20)}")
    column = min(max(map(len, tensors), default=0), 80)
    for name in tensors if checkpoint.order.is_whole else sorted(tensors, key=_in_counting_order):
        kind = str(tensors[name].dtype).removeprefix("torch.")
        lines.append(f"{name:{column}}  {kind:8}  {list(tensors[name].shape)}")
    print("\n".join(map(printable, lines)))


@app.command()
def convert(
    source: Source,
    into: Annotated[str, typer.Option(help="A timm name, hf:org/name or package.module:factory.", metavar="NAME")],
    out: Annotated[Path, typer.Option(help="The model file to write, as safetensors.", metavar="FILE")],
    num_classes: Annotated[int | None, typer.Option(min=0, help="By default, as many as the source has.")] = None,
    image_size: Annotated[int | None, typer.Option(min=1, help="By default, the source's or the model's.")] = None,
    rename: Annotated[
        list[str] | None, typer.Option(help="A name of the source, and the model's.", metavar="OLD=NEW")
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(help="Tensors to leave out.", metavar="PATTERN")] = None,
    ema: Ema = False,
    checksum: Checksum = None,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Let a model file given as --into run code.")
    ] = False,
    no_check: Annotated[bool, typer.Option("--no-check", help="Load weights that compute something else.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out if it exists.")] = False,
) -> None:
    """Load a checkpoint into a model, print the plan, and save a model file with that model's names."""
    if out.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt", ".h5", ".npz", ".onnx"):
        raise ConfigError(
            f"a model file is safetensors, not {out.suffix}. Write --out {out.with_suffix('.safetensors')}."
        )
    if wrong := [pair for pair in rename or () if "=" not in pair]:
        raise ConfigError(f"--rename {wrong[0]} has no '='. Write --rename OLD=NEW.")

    from visgraft.models.convert import convert_weights

    plan = convert_weights(
        source,
        into,
        out,
        num_classes=num_classes,
        image_size=image_size,
        rename=dict(pair.split("=", 1) for pair in rename or ()),
        skip=skip or (),
        ema=ema,
        checksum=checksum,
        trust_code=trust_code,
        overwrite=overwrite,
        check=False if no_check else None,
    )
    print(f"{plan}\nwrote {out}")


def _in_counting_order(name: str) -> str:
    """Sorts layer2 before layer10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)
