"""Everything that needs a GPU, in one short call: the CUDA tests, then the three speed targets.

    python benchmarks/gpu.py [--skip-tests] [--dry-run]

It exits with 1 if a test fails or a target is missed, and with 2 if there is no GPU. `--dry-run` goes through the
same code on the CPU at a tiny size, with Triton's interpreter; its figures mean nothing.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice, repeat
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

from visgraft import Loader
from visgraft import augment as A

NORMALIZE = A.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CHAIN = [A.HorizontalFlip(), A.VerticalFlip(), A.ColorJitter(0.4, 0.0, 0.4), A.Sharpness((0.1, 1.9)), NORMALIZE]


@dataclass(frozen=True)
class Plan:
    device: str
    batch: int
    side: int
    repeats: int
    model: str
    steps: int


REAL = Plan("cuda", batch=256, side=224, repeats=20, model="resnet50", steps=20)
DRY = Plan("cpu", batch=2, side=8, repeats=1, model="test_resnet", steps=2)


def wall_seconds(work: Callable[[], object], plan: Plan) -> float:
    getattr(torch, plan.device).synchronize()
    started = time.perf_counter()
    work()
    getattr(torch, plan.device).synchronize()
    return time.perf_counter() - started


def device_seconds(work: Callable[[], object], plan: Plan) -> float:
    """The time that the GPU spends. It is kept busy while the host draws and launches, so that those do not count."""
    if plan.device == "cpu":
        return wall_seconds(work, plan)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(100_000_000)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def median(clock: Callable[..., float], work: Callable[[], object], plan: Plan) -> float:
    work()
    return statistics.median(clock(work, plan) for _ in range(plan.repeats))


def verdict(name: str, ratio: float, target: float) -> bool:
    print(f"{name}: {ratio:.3g} (target {target:g}): {'met' if ratio >= target else 'MISSED'}", flush=True)
    return ratio >= target


def kernel_targets(plan: Plan) -> list[bool]:
    images = torch.randint(0, 256, (plan.batch, plan.side, plan.side, 3), dtype=torch.uint8, device=plan.device)
    fused, plain = A.Pipeline(CHAIN, "triton"), A.Pipeline(CHAIN, "torch")
    out = fused(images)
    torch.testing.assert_close(out, plain(images), atol=1e-3, rtol=0)
    spare = torch.empty_like(out)
    bandwidth = 2 * out.nbytes / median(device_seconds, lambda: spare.copy_(out), plan)
    busy = median(device_seconds, lambda: fused(images), plan)
    fused_call, plain_call = (median(wall_seconds, lambda each=each: each(images), plan) for each in (fused, plain))
    print(
        f"copy: {bandwidth / 1e9:.0f} GB/s. Triton: {busy * 1e3:.3f} ms on the device, {fused_call * 1e3:.3f} ms a call"
    )
    print(f"torch backend: {plain_call * 1e3:.3f} ms a call")
    return [
        verdict("share of the copy bandwidth", (images.nbytes + out.nbytes) / busy / bandwidth, 0.6),
        verdict("speed over the torch backend, whole calls", plain_call / fused_call, 5),
    ]


def write_photos(folder: Path, plan: Plan) -> None:
    """Four batches of ImageNet's usual size. Once they are cached, what they show costs nothing."""
    rng = np.random.default_rng(0)
    for number in range(4 * plan.batch):
        (folder / f"class{number % 4}").mkdir(exist_ok=True)
        photo = Image.fromarray(rng.integers(0, 256, (12, 16, 3), dtype=np.uint8))
        photo.resize((plan.side * 500 // 224, plan.side * 375 // 224)).save(folder / f"class{number % 4}/{number}.jpg")


def training_targets(plan: Plan, folder: Path) -> list[bool]:
    torch.backends.cudnn.benchmark = True
    model = timm.create_model(plan.model, num_classes=4).to(plan.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def train(batches: Iterable) -> None:
        for batch in batches:
            with torch.autocast(plan.device, torch.bfloat16, enabled=plan.device == "cuda"):
                loss = torch.nn.functional.cross_entropy(model(batch.images), batch.labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def images_a_second(batches: Iterator) -> float:
        train(islice(batches, 4))
        return plan.steps * plan.batch / wall_seconds(lambda: train(islice(batches, plan.steps)), plan)

    speeds = {}
    for backend in ("auto", "triton"):
        pipeline = A.Pipeline([A.RandomResizedCrop(plan.side), *CHAIN], backend, layout="channels_last")
        loader = Loader(folder, pipeline, plan.batch, cache="memory", device=plan.device, offload=True)
        *_, resident = loader.epoch(0)
        speeds[backend] = images_a_second(chain.from_iterable(map(loader.epoch, count(1))))
    ceiling = images_a_second(repeat(resident))
    print(f"{plan.model} on a tensor that is already on the device: {ceiling:.0f} images/s")
    return [verdict(f'share of that with backend="{name}"', speed / ceiling, 0.95) for name, speed in speeds.items()]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--dry-run", action="store_true")
    options = parser.parse_args()
    plan = DRY if options.dry_run else REAL
    if plan is REAL and not torch.cuda.is_available():
        print(f"torch {torch.__version__} finds no GPU, so nothing was tested or measured.", file=sys.stderr)
        return 2
    print(torch.cuda.get_device_name() if plan is REAL else "a dry run on the CPU", "with torch", torch.__version__)

    tests = [sys.executable, "-m", "pytest", "-q", "-n0", "-m", "cuda"]
    passed = options.skip_tests or not subprocess.run(tests, cwd=Path(__file__).parents[1], check=False).returncode
    met = kernel_targets(plan)
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder), plan)
        met += training_targets(plan, Path(folder))
    return 0 if passed and (plan is DRY or all(met)) else 1


if __name__ == "__main__":
    # Triton reads this as it is imported, which timm has brought about by now.
    if "--dry-run" in sys.argv and os.environ.get("TRITON_INTERPRET") != "1":
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"TRITON_INTERPRET": "1"})
    sys.exit(main())
