"""The time of a match, its growth with depth, the peak memory of a load, and the cost of checking it.

    python benchmarks/weights_speed.py [--quick]

Weights have transformers' names and models timm's, so that structure, not names, has to pair every layer.
Memory is measured in a fresh process, beside load_state_dict of a file that needs no matching. It needs Linux.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch
import timm
import torch

from visgraft import load_weights, match_weights


def their_model(family, **options):
    import transformers

    config = getattr(transformers, f"{family}Config")(num_labels=1000, **options)
    return getattr(transformers, f"{family}ForImageClassification")(config)


def resnet(depth=6):
    return their_model("ResNet", depths=[3, 4, depth, 3]), timm.create_model("resnet50", layers=(3, 4, depth, 3))


def vit(depth=12):
    return their_model("ViT", num_hidden_layers=depth), timm.create_model("vit_base_patch16_224", depth=depth)


def time_match(build, depth, repeats):
    with torch.device("meta"):
        source, model = build(depth)
    # Matching reads no values, so one zero can stand for them all.
    tensors = {name: torch.zeros((), dtype=t.dtype).expand(t.shape) for name, t in sorted(source.state_dict().items())}
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        match_weights(model, tensors)
        seconds.append(time.perf_counter() - started)
    return len(tensors), statistics.median(seconds)


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def measure_load(name, path, loader):
    """Print the peak memory above that of the built model, as a multiple of the file's size."""
    model = timm.create_model(name)
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before = resident("VmRSS")
    if loader == "visgraft":
        load_weights(model, path)
    else:
        model.load_state_dict(safetensors.torch.load_file(path))
    print(f"{(resident('VmHWM') - before) / Path(path).stat().st_size:.2f}")


def measure_check(name, folder, check):
    """Print the seconds of a load, and the peak memory of the process in MB."""
    if check == "warm":
        from transformers import ResNetModel, ViTModel  # noqa: F401
    model = timm.create_model(name)
    started = time.perf_counter()
    plan = load_weights(model, folder, check=check != "False")
    print(time.perf_counter() - started, resident("VmHWM") / 2**20, plan.evidence)


def compare_checks(repeats):
    print("\n| Model | Unchecked | Checked | Evidence | Added | With transformers imported | Peak memory |")
    print("|---" * 7 + "|")
    for name, build in (("resnet50", resnet), ("vit_base_patch16_224", vit)):
        with tempfile.TemporaryDirectory() as folder:
            theirs = build()[0]
            theirs.config.layer_norm_eps = 1e-6
            theirs.save_pretrained(folder)

            def fastest(check, name=name, folder=folder):
                command = [sys.executable, __file__, "--check", name, folder, str(check)]
                runs = [subprocess.check_output(command, text=True).split() for _ in range(repeats)]
                return min((float(seconds), float(peak), evidence) for seconds, peak, evidence in runs)

            (plain, plain_peak, _), (checked, peak, evidence) = fastest(False), fastest(True)
            added = f"{checked - plain:.2f} s | {fastest('warm')[0] - plain:.2f} s"
            figures = f"{plain:.2f} s | {checked:.2f} s | {evidence} | {added} | {peak / plain_peak:.2f}x"
            print(f"| {name} | {figures} |", flush=True)


def main(quick):
    print("| Model | Blocks | Tensors | Match | Per 1,000 tensors |\n|---|---|---|---|---|")
    for title, build, depth in (("ResNet-50, third stage", resnet, 6), ("ViT-B", vit, 12)):
        for factor in (1, 8) if quick else (1, 2, 4, 8, 16, 32):
            count, seconds = time_match(build, depth * factor, 1 if quick else 5)
            print(f"| {title} | {depth * factor} | {count} | {seconds:.3f} s | {1000 * seconds / count:.3f} s |")

    print("\n| Model | File | Peak above the model, in files | load_state_dict |\n|---|---|---|---|")
    for name, build in (("resnet50", resnet), ("vit_base_patch16_224", vit)):
        with tempfile.TemporaryDirectory() as folder:
            theirs, ours = build()
            safetensors.torch.save_file(theirs.state_dict(), f"{folder}/theirs.safetensors")
            safetensors.torch.save_file(ours.state_dict(), f"{folder}/ours.safetensors")
            torch.save(theirs.state_dict(), f"{folder}/theirs.pth")

            def peak(file, loader, name=name, folder=folder):
                command = [sys.executable, __file__, "--measure", name, f"{folder}/{file}", loader]
                return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

            peer = peak("ours.safetensors", "torch")
            for file in ("theirs.safetensors",) if quick else ("theirs.safetensors", "theirs.pth"):
                print(f"| {name} | {Path(file).suffix} | {peak(file, 'visgraft')} | {peer} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure_load(*sys.argv[2:])
    elif sys.argv[1:2] == ["--check"]:
        measure_check(*sys.argv[2:])
    else:
        main("--quick" in sys.argv)
        compare_checks(2 if "--quick" in sys.argv else 5)
