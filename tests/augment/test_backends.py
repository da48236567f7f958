"""The fused backend against the torch one, and both against running the ops one at a time."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from visgraft import augment as A

sides = st.integers(1, 45)
sizes = st.tuples(sides, sides)
filters = st.sampled_from(["bilinear", "bicubic"])
spreads = st.sampled_from([0.0, 0.4, 1.0])
sizing_ops = st.one_of(
    st.builds(A.RandomResizedCrop, sizes, interpolation=filters),
    st.builds(A.Resize, sizes, filters),
    st.builds(A.CenterCrop, sizes),
)
ops = st.one_of(
    sizing_ops,
    st.builds(A.Resize, st.integers(1, 12), filters),
    st.builds(A.HorizontalFlip),
    st.builds(A.VerticalFlip),
    st.builds(A.ColorJitter, spreads, spreads, spreads, st.sampled_from([0.0, 0.5])),
    st.builds(A.Sharpness),
)


def noise(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 256, (*shape, 3), dtype=np.uint8) for shape in shapes]


@settings(max_examples=300)
@given(
    st.lists(ops, max_size=4),
    sizing_ops,
    st.lists(ops, max_size=4),
    st.lists(sizes, min_size=1, max_size=3),
    st.sampled_from(["nchw", "nhwc", "channels_last"]),
    st.integers(0, 99),
)
def test_backends_agree_on_any_pipeline(before, sizing, after, shapes, layout, seed):
    images = noise(shapes, seed)
    fused, plain = (
        A.Pipeline([*before, sizing, *after], backend, layout=layout)(images, seed) for backend in ("numba", "torch")
    )
    torch.testing.assert_close(fused, plain, atol=0.05, rtol=0)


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
        size = height * width * 3
        for start in (page, 3 * page - size):
            for recipe in recipes:
                A.Pipeline(recipe, "numba")([memory[start : start + size].reshape(height, width, 3)])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_kernels_never_read_past_an_image():
    """Each image touches a page that may not be read, so one byte too many ends the process."""
    assert subprocess.run([sys.executable, "-c", GUARDED], check=False).returncode == 0


def test_a_second_process_loads_the_kernel_instead_of_compiling():
    A.Pipeline([], "numba")(noise([(4, 4)]))
    script = """
import numpy as np, torch
from visgraft import augment as A
from visgraft.augment.backends.fused.kernel import run_pass
threads = torch.get_num_threads()
A.Pipeline([A.Resize(3), A.Sharpness()])(np.zeros((2, 4, 4, 3), np.uint8))
print(len(run_pass.stats.cache_hits), len(run_pass.stats.cache_misses), torch.get_num_threads() == threads)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1", "0", "True"]


@pytest.mark.cuda
def test_cuda_images_give_what_cpu_images_give():
    images = torch.from_numpy(np.stack(noise([(50, 60)] * 4)))
    pipeline = A.Pipeline(
        [A.RandomResizedCrop(32), A.HorizontalFlip(), A.ColorJitter(0.4, 0.4, 0.4, 0.1), A.Sharpness()]
    )
    out = pipeline(images.cuda())
    assert out.is_cuda
    torch.testing.assert_close(out.cpu(), pipeline(images), atol=0.05, rtol=0)
