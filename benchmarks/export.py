"""The size, speed and score of each precision of an export, beside the float32 file and the model.

python benchmarks/export.py RUN... [--data DATA] [--threads 1]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from measure import describe_machine, medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--data", help="by default each run's own")
    parser.add_argument("--threads", type=int, help="by default torch's")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    describe_machine("onnxruntime")

    import torch

    import visgraft
    from visgraft.inference.export import PRECISIONS, export_onnx

    torch.set_num_threads(options.threads or torch.get_num_threads())
    for run in options.runs:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            files = {name: Path(scratch, f"{name}.onnx") for name in PRECISIONS}
            measured = {
                name: export_onnx(run, file, precision=name, data=options.data).measured for name, file in files.items()
            }
            predictors = {name: visgraft.load(path, device="cpu") for name, path in (files | {"torch": run}).items()}
            spec = predictors["fp32"].spec
            images = torch.randn(8, len(spec.preprocessing.mean), *spec.preprocessing.size)
            alone, together = (
                medians({name: partial(call, each.module, batch) for name, each in predictors.items()}, rounds)
                for batch, rounds in ((images[:1], options.rounds), (images, options.rounds // 4 + 1))
            )
            print(f"\n{run}: {spec.model} at {spec.preprocessing.size}, threads: {torch.get_num_threads()}")
            for name in predictors:
                line = f"  {name:6}{alone[name] * 1e3:8.1f} ms {alone['fp32'] / alone[name]:5.2f}x"
                line += f", in batches of {len(images)} {together['fp32'] / together[name]:5.2f}x"
                if name in files:
                    size, full = (files[each].stat().st_size for each in (name, "fp32"))
                    line += f"; {size / 1e6:5.1f} MB, {size / full:.2f} of fp32"
                if found := measured.get(name):
                    line += f"; {found.change} on {found.count} images; {found.form}"
                print(line, flush=True)


def call(module, images, _):
    module(images)


if __name__ == "__main__":
    main()
