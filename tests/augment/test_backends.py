"""The fused backend against the torch one, and both against running the ops one at a time."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import Process

from visgraft import augment as A
from visgraft.augment.backends import fused as fused_backend

sides = st.integers(1, 45)
sizes = st.tuples(sides, sides)
filters = st.sampled_from(["bilinear", "bicubic", "nearest", "nearest-exact", "area"])
samplings = st.sampled_from(["nearest", "bilinear"])
spreads = st.sampled_from([0.0, 0.4, 1.0])
sizing_ops = st.one_of(
    st.builds(A.RandomResizedCrop, sizes, interpolation=filters),
    st.builds(A.Resize, sizes, filters, antialias=st.booleans()),
    st.builds(A.RandomCrop, sizes, st.integers(0, 50)),
    st.builds(A.CenterCrop, sizes),
)
ops = st.one_of(
    sizing_ops,
    st.builds(A.Resize, st.integers(1, 12), filters),
    st.builds(A.HorizontalFlip),
    st.builds(A.VerticalFlip),
    st.builds(A.ColorJitter, spreads, spreads, spreads, st.sampled_from([0.0, 0.5])),
    st.builds(A.Sharpness),
    st.builds(A.Grayscale),
    st.builds(A.GaussianBlur, st.sampled_from([1, 3, 23])),
    st.builds(
        A.RandomAffine, st.just(180), st.just((0.3, 0.3)), st.just((0.5, 2)), st.just(30), samplings, st.just(77)
    ),
    st.builds(A.RandomErasing, st.just(0.8)),
)
ops = st.one_of(ops, ops, st.builds(A.RandomApply, st.lists(ops, max_size=2)))
# A rounding error can tip these over a threshold, so they come first, on whole levels.
jumpy_ops = st.sampled_from(
    [[], [A.Solarize()], [A.Posterize(3)], [A.Equalize()], [A.AutoContrast()], [A.RandAugment(1)], [A.TrivialAugment()]]
)


def noise(shapes, seed=0, channels=3):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 256, (*shape, channels), dtype=np.uint8) for shape in shapes]


@settings(max_examples=500)
@given(
    jumpy_ops,
    st.lists(ops, max_size=7),
    st.lists(sizes, min_size=1, max_size=3),
    st.sampled_from([1, 3, 3, 4]),
    st.sampled_from(["nchw", "nhwc", "channels_last"]),
    st.integers(0, 99),
)
def test_backends_agree_on_any_pipeline(first, rest, shapes, channels, layout, seed):
    images = noise(shapes, seed, channels)
    fused, plain = (A.Pipeline(first + rest, name, layout=layout).batch(images, seed) for name in ("numba", "torch"))
    torch.testing.assert_close(fused.images, plain.images, atol=0.05, rtol=0)


@pytest.mark.parametrize("width", [224, 221])
def test_a_batch_too_large_for_the_caches_equals_its_parts(width):
    images, pipeline = noise([(224, width)] * 12), A.Pipeline([A.VerticalFlip(), A.Sharpness(), A.Normalize(0.5, 0.2)])
    parts = [pipeline([image], indices=[index]) for index, image in enumerate(images)]
    assert torch.equal(pipeline(images), torch.cat(parts))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_backends_agree_on_long_chains_of_every_step(channels):
    recipe = [A.RandomResizedCrop((33, 29)), A.RandAugment(6, interpolation="bilinear"), A.Normalize(0.5, 0.25)]
    recipe.append(A.RandomErasing(value="random"))
    images = noise([(40, 51)] * 100, channels=channels)
    fused, plain = (A.Pipeline(recipe, backend)(images) for backend in ("numba", "torch"))
    assert ((fused - plain).abs() > 1e-2).float().mean() < 2e-3


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_grey_is_treated_as_rgb_and_a_fourth_channel_only_moves(backend):
    (image,) = noise([(20, 30)], channels=4)
    moves, colours = [A.RandomResizedCrop(17), A.RandomRotation(40)], [A.ColorJitter(0.4, 0.4, 0.4), A.Sharpness()]
    pipeline = A.Pipeline([*moves, *colours, A.GaussianBlur()], backend)
    out = pipeline([image])
    torch.testing.assert_close(out[:, :3], pipeline([image[..., :3]]), atol=1e-3, rtol=0)
    torch.testing.assert_close(out[:, 3:], A.Pipeline(moves, backend)([image[..., 3:]]), atol=1e-3, rtol=0)
    torch.testing.assert_close(pipeline([image[..., :1]]), pipeline([image[..., [0] * 3]])[:, :1], atol=0.1, rtol=0)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("shape", [(375, 500), (1200, 1601), (60, 41), (3, 900)])
def test_backends_agree_at_real_sizes(shape, interpolation):
    recipe = [
        A.RandomResizedCrop(224, interpolation=interpolation),
        A.HorizontalFlip(),
        A.ColorJitter(0.4, 0.4, 0.4, 0.1),
        A.Sharpness(),
        A.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    images = noise([shape] * 3)
    fused, plain = (A.Pipeline(recipe, backend)(images, 1) for backend in ("numba", "torch"))
    torch.testing.assert_close(fused, plain, atol=2e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("layout", ["nchw", "nhwc", "channels_last"])
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_output_types_round_the_float_result(backend, layout, dtype):
    recipe, images = [A.Resize((13, 21)), A.ColorJitter(0.4)], noise([(30, 40)] * 2)
    floats = A.Pipeline(recipe, backend)(images)
    out = A.Pipeline(recipe, backend, layout=layout, dtype=dtype)(images)
    expected = floats.round().to(dtype) if dtype == torch.uint8 else floats.to(dtype)
    assert torch.equal(out, expected.permute(0, 2, 3, 1) if layout == "nhwc" else expected)
    assert out.is_contiguous(
        memory_format=torch.channels_last if layout == "channels_last" else torch.contiguous_format
    )


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_strided_and_read_only_images(backend):
    (image,) = noise([(20, 40)])
    view = image[::-1, ::2, ::-1]
    view.flags.writeable = False
    assert torch.equal(A.Pipeline([], backend)([view])[0], torch.from_numpy(view.copy()).permute(2, 0, 1).float())


GUARDED = """
import ctypes, mmap, numpy as np
from visgraft import augment as A
page, libc = mmap.PAGESIZE, ctypes.CDLL(None)
memory = np.frombuffer(mmap.mmap(-1, 4 * page), np.uint8)
for guard in (0, 3):
    assert libc.mprotect(ctypes.c_void_p(memory.ctypes.data + guard * page), page, 0) == 0
recipes = [[], [A.HorizontalFlip(1.0)], [A.Resize((5, 9), "bicubic")], [A.CenterCrop(50), A.Resize(7)], [A.Resize(70)]]
for width in range(1, 41):
    for height in (1, 2, 7):
        channels = (1, 3, 3, 4)[(width + height) % 4]
        size = height * width * channels
        for start in (page, 3 * page - size):
            for recipe in recipes:
                A.Pipeline(recipe, "numba")([memory[start : start + size].reshape(height, width, channels)])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_kernels_never_read_past_an_image():
    """Each image touches a page that may not be read, so one byte too many ends the process."""
    assert Process([sys.executable, "-c", GUARDED]).wait() == 0


def test_a_second_process_loads_the_kernel_instead_of_compiling():
    A.Pipeline([A.Sharpness()], "numba")(noise([(4, 4)]))
    script = """
import numpy as np, torch
from visgraft import augment as A
from visgraft.augment.backends.fused.kernel import run_pass
threads = torch.get_num_threads()
A.Pipeline([A.Resize(3), A.Sharpness()])(np.zeros((2, 4, 4, 3), np.uint8))
print(len(run_pass.stats.cache_hits), len(run_pass.stats.cache_misses), torch.get_num_threads() == threads)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1", "0", "True"]


BITS = """
import hashlib, numpy as np
from visgraft import augment as A
ops = [A.ColorJitter(0.4, 0.4, 0.4, 0.1), A.Sharpness(), A.GaussianBlur(5), A.TrivialAugment(interpolation="bilinear")]
for channels in (1, 3):
    images = np.random.default_rng(0).integers(0, 256, (32, 50, 70, channels), np.uint8)
    for op in [A.HorizontalFlip(), *ops]:
        for layout in ("nchw", "channels_last"):
            recipe = [A.RandomResizedCrop(45), op, A.Normalize([0.4] * channels, [0.3] * channels)]
            print(hashlib.sha256(A.Pipeline(recipe, "numba", layout=layout)(images).numpy().tobytes()).hexdigest())
"""


def test_the_process_that_compiles_the_kernel_gets_the_bits_of_those_that_load_it(tmp_path):
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    cold, warm = (
        subprocess.run([sys.executable, "-c", BITS], env=variables, capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    assert "Compiling" in cold.stderr and "Compiling" not in warm.stderr
    assert cold.stdout == warm.stdout and len(cold.stdout.split()) == 20


@pytest.mark.parametrize("seed", range(4))
def test_a_pipeline_without_steps_needs_only_the_plain_kernel_and_gets_the_same_bits(seed, monkeypatch):
    images = noise([(50, 70), (33, 20), (9, 90)])
    ops = [A.RandomResizedCrop(21 + seed), A.HorizontalFlip(), A.RandomCrop(20, padding=3)]
    pipeline, whole_kernel = A.Pipeline(ops, "numba"), fused_backend.run_pass
    monkeypatch.setattr(fused_backend, "run_pass", None)
    plain = pipeline(images, seed)
    monkeypatch.setattr(fused_backend, "run_plain_pass", whole_kernel)
    assert torch.equal(pipeline(images, seed), plain)


@pytest.mark.cuda
def test_cuda_images_give_what_cpu_images_give():
    images = torch.from_numpy(np.stack(noise([(50, 60)] * 4)))
    pipeline = A.Pipeline(
        [A.RandomResizedCrop(32), A.HorizontalFlip(), A.ColorJitter(0.4, 0.4, 0.4, 0.1), A.Sharpness()]
    )
    out = pipeline(images.cuda())
    assert out.is_cuda
    torch.testing.assert_close(out.cpu(), pipeline(images), atol=0.05, rtol=0)
