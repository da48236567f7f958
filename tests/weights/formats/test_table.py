import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from visgraft import WeightsError, read_weights
from visgraft.weights.read import open_checkpoint

FIXTURES = Path(__file__).parents[2] / "fixtures"
TENSORS = {"conv.weight": torch.arange(600.0).reshape(2, 3, 10, 10), "conv.bias": torch.tensor([1.0, 2.0])}


def save_npz(tensors, path):
    with path.open("wb") as file:
        np.savez_compressed(file, **{name: tensor.numpy().astype(">f4") for name, tensor in tensors.items()})


WRITERS = {
    "safetensors": save_file,
    "torch": torch.save,
    "torch-legacy": lambda tensors, path: torch.save(tensors, path, _use_new_zipfile_serialization=False),
    "npz": save_npz,
    "pickle": lambda tensors, path: path.write_bytes(pickle.dumps({name: t.numpy() for name, t in tensors.items()})),
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    for kind, write in WRITERS.items():
        write(TENSORS, folder / kind)
    fixtures = [FIXTURES / "mindspore/ckpt/tiny.ckpt", *sorted(FIXTURES.glob("nnabla/tiny*"))]
    fixtures += [FIXTURES / "keras" / name for name in ("convnet2.h5", "convnet3.keras", "weights2.onnx")]
    fixtures += [FIXTURES / "flax/convnet_training.msgpack"]
    return folder, [path.read_bytes() for path in [*sorted(folder.iterdir()), *fixtures]]


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("name", ["my weights.CKPT", "model.safetensors"])
def test_the_content_decides_the_format(tmp_path, kind, name):
    WRITERS[kind](TENSORS, tmp_path / name)
    checkpoint = open_checkpoint(tmp_path / name)
    assert checkpoint.format == kind.removesuffix("-legacy")
    torch.testing.assert_close(checkpoint.tensors, TENSORS)


@pytest.mark.parametrize("kind", WRITERS)
def test_changing_a_tensor_leaves_the_file_alone(tmp_path, kind):
    WRITERS[kind](TENSORS, tmp_path / "a")
    open_checkpoint(tmp_path / "a").tensors["conv.weight"].zero_()
    torch.testing.assert_close(read_weights(tmp_path / "a"), TENSORS)


def test_what_was_read_can_be_saved_over_its_file(tmp_path):
    torch.save(TENSORS, tmp_path / "a")
    torch.save(read_weights(tmp_path / "a"), tmp_path / "a")
    torch.testing.assert_close(read_weights(tmp_path / "a"), TENSORS)


@pytest.mark.parametrize("share", [0.01, 0.37, 0.999])
def test_a_file_cut_short_is_refused(samples, share):
    folder, contents = samples
    for content in contents:
        (folder / "cut").write_bytes(content[: int(len(content) * share)])
        with pytest.raises(WeightsError, match=r"cannot read .*cut: it is damaged or cut short"):
            read_weights(folder / "cut")


@given(data=st.data())
def test_damage_gives_our_error_or_tensors(samples, data):
    folder, contents = samples
    content = bytearray(data.draw(st.sampled_from(contents)))
    for position in data.draw(st.lists(st.integers(-300, 300), min_size=1, max_size=4)):
        content[position] = data.draw(st.integers(0, 255))
    (folder / "damaged").write_bytes(content)
    try:
        assert all(isinstance(tensor, torch.Tensor) for tensor in read_weights(folder / "damaged").values())
    except WeightsError as error:
        assert "damaged" in str(error)


def test_a_flipped_bit_in_a_torch_file_fails_its_crc(tmp_path):
    torch.save(TENSORS, tmp_path / "a.pth")
    content = bytearray((tmp_path / "a.pth").read_bytes())
    content[content.index(TENSORS["conv.weight"].numpy().tobytes()) + 100] ^= 1
    (tmp_path / "a.pth").write_bytes(content)
    with pytest.raises(WeightsError, match="CRC"):
        read_weights(tmp_path / "a.pth")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "web page"),
        (b"\nsome notes\n", "not a checkpoint"),
        (b"\x89PNG\r\n\x1a\n" + bytes(99), "not a checkpoint"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, cause):
    (tmp_path / "a.pth").write_bytes(content)
    with pytest.raises(WeightsError, match=cause):
        read_weights(tmp_path / "a.pth")


def test_a_zip_of_something_else(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("model.pth", "...")
    with pytest.raises(WeightsError, match="Unpack it"):
        read_weights(tmp_path / "a.zip")


def test_pickled_objects_in_an_npz_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", weights=np.array({"model": 1}))
    with pytest.raises(WeightsError, match="run code"):
        read_weights(tmp_path / "a.npz")
