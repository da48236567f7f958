import io
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from visgraft import VisgraftError, open_dataset
from visgraft.core.errors import DataError
from visgraft.data.images import colour, survey
from visgraft.data.images.decode import decode_image


def png(image):
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def drawings():
    noise = np.random.default_rng(0).integers(0, 256, (23, 17, 4), np.uint8)
    white, late, unused = np.full_like(noise, 255), np.full_like(noise, 255), noise.copy()
    white[..., 3] = late[..., 3] = noise[..., 3]
    late[-1, -1] = (0, 0, 0, 255)
    unused[..., 3] = 0
    yield from map(Image.fromarray, (noise, white, late, unused, np.zeros_like(noise), noise[..., :2], noise[..., 0]))
    yield Image.fromarray(noise).quantize(16)


@pytest.mark.parametrize("encoded", list(map(png, drawings())), ids=range(8))
def test_strips_give_the_pixels_of_the_whole(encoded, monkeypatch):
    whole = decode_image(encoded, "a.png")
    monkeypatch.setattr(colour, "_STRIP_PIXELS", 17 * 4)
    assert np.array_equal(decode_image(encoded, "a.png"), whole)


def test_a_transparent_image_is_not_copied_whole(monkeypatch):
    encoded = png(Image.new("RGBA", (1000, 1000), (200, 30, 30, 128)))
    monkeypatch.setattr(colour, "_STRIP_PIXELS", 2**14)
    decode_image(encoded, "a.png")
    tracemalloc.start()
    try:
        pixels = decode_image(encoded, "a.png")
        assert tracemalloc.get_traced_memory()[1] < 1.2 * pixels.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [(5, 9), (300, 257), (1, 1000), (901, 385), (640, 512)])
def test_the_survey_thins_an_image_as_it_does_an_array(shape):
    bands = np.random.default_rng(0).integers(0, 256, (*shape, 4), np.uint8)
    assert np.array_equal(survey._thinned_image(Image.fromarray(bands)), survey._thinned(bands))


def test_running_out_of_memory_names_the_file_and_does_not_call_it_damaged(tmp_path, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    (tmp_path / "huge.png").write_bytes(encoded := png(next(drawings())))
    monkeypatch.setattr(colour, "_strips", exhausted)
    for read in (lambda: decode_image(encoded, "huge.png"), lambda: open_dataset(tmp_path).pixel_rules):
        with pytest.raises(VisgraftError, match=r"out of memory for .*huge\.png") as raised:
            read()
        assert not isinstance(raised.value, DataError)
