"""The Triton kernel against the torch backend: in Triton's interpreter, compiled for sm_90, and on a GPU.

Triton decides whether to interpret when it is imported, so the checks without a GPU run this file as a program.
"""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from visgraft import augment as A
from visgraft.augment.backends import choose_backend, reference
from visgraft.core.errors import PipelineError

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")

COVERED = [
    A.ColorJitter(0.9, 0.9, 0.9, 0.5),
    A.ColorJitter(contrast=0.9),
    A.Sharpness(),
    A.Grayscale(0.5),
    A.RandomErasing(0.9, value=300),
    A.RandomApply([A.ColorJitter(0.5, 0.5), A.RandomErasing(1.0, value=-40)]),
]
OTHERS = [A.Sharpness(), A.GaussianBlur(3), A.RandomRotation(30), A.RandomResizedCrop((5, 7)), A.VerticalFlip()]
# A rounding error can tip these over a threshold, so they come first, on whole levels.
JUMPY = [[], [], [A.Solarize(100)], [A.Posterize(3)], [A.Equalize(0.5)]]
ENDINGS = [[], [A.Rescale()], [A.Normalize(0.4, 0.3), A.RandomErasing(1.0, value="random")]]
SIZES = [(1, 1), (1, 7), (3, 1), (3, 3), (18, 5), (3, 259)]
LAYOUTS = ["nchw", "nhwc", "channels_last"]
FLIPS = [A.HorizontalFlip(), A.VerticalFlip()]


def noise(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8))


def compare(ops, images, device, seed=0, **options):
    expected = A.Pipeline(ops, "torch", **options)(images, seed)
    out = A.Pipeline(ops, "triton", **options)(images.to(device), seed)
    assert out.stride() == expected.stride()
    atol = 1 if out.dtype == torch.uint8 else 2e-5 * max(float(expected.abs().max()), 10)
    rtol = 0 if out.dtype == torch.uint8 else torch.finfo(out.dtype).eps
    torch.testing.assert_close(out.cpu(), expected, atol=atol, rtol=rtol, msg=lambda text: f"{text}\n{seed} {ops}")
    return out


def check_random_pipelines(device="cpu", rounds=1, sizes=SIZES):
    for seed, (size, channels) in enumerate(list(product(sizes, (1, 3, 4))) * rounds):
        rng = np.random.default_rng(seed)
        middle = [COVERED[at] for at in rng.permutation(len(COVERED))[: rng.integers(2, 6)]]
        if seed % 4 == 3:
            middle.insert(rng.integers(len(middle)), OTHERS[rng.integers(len(OTHERS))])
        ops = [*FLIPS, *JUMPY[seed % len(JUMPY)], *middle, *ENDINGS[rng.integers(len(ENDINGS))]]
        compare(ops, noise(2, *size, channels, seed=seed), device, seed, layout=LAYOUTS[rng.integers(3)])


def check_types_and_paths(device="cpu"):
    images = noise(2, 4, 10, 3)
    for dtype, layout in zip(("float16", "bfloat16", "uint8"), LAYOUTS, strict=True):
        compare([A.ColorJitter(0.9), A.Sharpness()], images, device, dtype=dtype, layout=layout)
    halved = compare([A.ColorJitter((0.5, 0.5))], images, device, dtype="uint8", layout="nhwc")
    assert torch.equal(halved.cpu(), (images / 2).round().byte())
    compare([], images[:, :, ::3], device)
    compare([A.SingleChannel(), A.ColorJitter(0.4), A.Normalize(0.4, 0.2)], images, device)
    compare([A.Sharpness(), A.ColorJitter(0.4), A.Sharpness()], images, device)

    scale = A.Normalize((0.1, 0.2, 0.3), (0.4, 0.5, 0.6))
    ops = [*FLIPS, A.Solarize(), A.Posterize(), *COVERED, scale, A.RandomErasing(1.0, value="random")]
    expected = A.Pipeline(ops, "torch")(images)
    with patch.object(reference, "render", side_effect=AssertionError("the kernel covers all of these ops")):
        for given in (images.to(device), list(images.to(device))):
            torch.testing.assert_close(A.Pipeline(ops, "triton")(given).cpu(), expected, atol=1e-3, rtol=0)

    uneven = [images[0], images[1, :3]]
    padded, plain = (A.Pipeline(COVERED, backend).batch(uneven).images for backend in ("triton", "torch"))
    torch.testing.assert_close(padded, plain, atol=0.05, rtol=0)


def check_compilation():
    """Take each launch as far as the machine code, with the arguments that the backend really passes."""
    import triton
    from triton.backends.compiler import GPUTarget

    from visgraft.augment.backends import triton_pass

    target, kernel, compiled = GPUTarget("cuda", 90, 32), triton_pass.photometric_pass, set()
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    class CompileOnly:
        def __getitem__(self, grid):
            return lambda *values, **options: compiled.add(kernel.warmup(*values, grid=grid, **options))

    triton_pass.photometric_pass = CompileOnly()
    with patch("visgraft.augment.engine.choose_backend", return_value=triton_pass.render):
        A.Pipeline(COVERED)(noise(2, 224, 224, 3))
        A.Pipeline(COVERED[2:4], layout="nhwc")(noise(1, 1, 129, 3))
        assert len(compiled) == 2
        A.Pipeline(COVERED[2:4], dtype="uint8")(noise(1, 1, 1, 1))
        A.Pipeline([A.Resize(3), A.Sharpness()], dtype="bfloat16")(noise(1, 1, 1, 4))
    assert len(compiled) == 4
    for each in compiled:
        assert each.asm["cubin"].startswith(b"\x7fELF")
        # The compiler works out by itself what a loop carries. Two rows of sums and a pixel make ten values.
        assert max(map(int, re.findall(r":(\d+) = scf\.for", each.asm["ttir"]))) >= 10


@pytest.mark.parametrize(
    ("check", "interpret"),
    [("check_random_pipelines", "1"), ("check_types_and_paths", "1"), ("check_compilation", "0")],
)
def test_the_kernel_without_a_gpu(check, interpret, tmp_path):
    settings = {"TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, __file__, check], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def test_the_backend_is_only_used_when_asked_for():
    assert choose_backend("auto", torch.device("cuda")) is reference.render
    assert choose_backend("triton", torch.device("cuda")).__module__.endswith("triton_pass")
    assert choose_backend("triton", torch.device("cpu")) is choose_backend("numba", torch.device("cpu"))
    with pytest.raises(PipelineError, match="needs CUDA"):
        choose_backend("triton", torch.device("mps"))


@pytest.mark.cuda
def test_the_kernel_on_a_gpu():
    check_random_pipelines("cuda", 2, [*SIZES, (2, 2), (45, 33), (224, 224)])
    check_types_and_paths("cuda")
    pipeline, images = A.Pipeline(COVERED, "triton"), noise(64, 224, 224, 3).cuda()
    assert torch.equal(pipeline(images), pipeline(images))


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_host_never_waits_for_the_gpu(backend):
    pipeline = A.Pipeline([*FLIPS, *OTHERS, A.RandAugment(), *COVERED, *ENDINGS[-1]], backend)
    images = noise(32, 20, 20, 3).cuda()
    expected = pipeline(images)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = pipeline(images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, expected)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
