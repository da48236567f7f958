import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from onnx import helper, numpy_helper
from torch import nn
from weights.formats.foreign_models import images_of, keras_convnet

from visgraft import WeightsError, load_weights, read_weights
from visgraft.weights.network import CannotRun
from visgraft.weights.read import open_checkpoint

KERAS = Path(__file__).parents[2] / "fixtures/keras"
IMAGES = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)


def vit():
    sizes = {"img_size": 12, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2, "mlp_ratio": 1}
    return timm.create_model("vit_tiny_patch16_224", **sizes, num_classes=5).eval()


def exported(model, path, **options):
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    torch.onnx.export(model, (IMAGES[:1],), path, verbose=False, **{"dynamo": False} | options)
    return model(IMAGES)


def graph_file(path, nodes, opset=18, **constants):
    """From the input x to the output y. It has one weight, since a file without any is refused."""
    constants["first.weight"] = np.random.default_rng(0).normal(size=(4, 3, 1, 1)).astype("f4")
    graph = helper.make_graph(
        [helper.make_node("Conv", ["images", "first.weight"], ["x"]), *nodes],
        "graph",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["n", 3, 12, 12])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), path)
    return path


def run(path):
    checkpoint = open_checkpoint(path)
    return checkpoint.network.run(checkpoint.tensors, IMAGES)


def floats(*shape):
    return np.random.default_rng(1).normal(size=shape).astype("f4")


@pytest.mark.parametrize(
    "options", [{}, {"opset_version": 14, "do_constant_folding": False}, {"dynamo": True}], ids=["old", "14", "dynamo"]
)
def test_square_matrices_without_names_load_the_right_way_round(tmp_path, options):
    expected = exported(vit(), tmp_path / "a.onnx", **options)
    plan = load_weights(model := vit(), tmp_path / "a.onnx")
    torch.testing.assert_close(model(IMAGES), expected)
    torch.testing.assert_close(run(tmp_path / "a.onnx"), expected)
    assert plan.status == "verified"


def test_equal_parameters_that_were_stored_once_load(tmp_path):
    torch.onnx.export(origin := vit(), (IMAGES,), tmp_path / "a.onnx", dynamo=False)
    load_weights(model := vit(), tmp_path / "a.onnx")
    torch.testing.assert_close(model.state_dict(), origin.state_dict())


def test_tf2onnx_gives_keras_own_output():
    truth = np.load(KERAS / "truth2.npz")
    checkpoint = open_checkpoint(KERAS / "weights2.onnx")
    assert checkpoint.network.normalisation == ((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))
    model = keras_convnet(norm=False)
    assert load_weights(model, checkpoint).status == "verified"
    torch.testing.assert_close(model(images_of(truth["pixels"])).softmax(1), torch.tensor(truth["weights"]))


def test_norms_that_were_merged_into_convolutions_are_refused(tmp_path):
    exported(keras_convnet(), tmp_path / "a.onnx")
    for path in (tmp_path / "a.onnx", KERAS / "weights2.onnx"):
        with pytest.raises(WeightsError, match="merged BatchNorm into the convolutions"):
            load_weights(keras_convnet(), path)


def test_the_export_that_the_refusal_advises_loads(tmp_path):
    expected = exported(keras_convnet(), tmp_path / "a.onnx", dynamo=True, optimize=False)
    plan = load_weights(model := keras_convnet(), tmp_path / "a.onnx")
    assert plan.status == "verified"
    torch.testing.assert_close(model(IMAGES), expected)


def test_quantised_weights_are_refused(tmp_path):
    nodes = [helper.make_node("DequantizeLinear", ["q", "scale"], ["w"]), helper.make_node("MatMul", ["x", "w"], ["y"])]
    graph_file(tmp_path / "a.onnx", nodes, q=np.ones((12, 2), "i1"), scale=np.float32(0.1))
    with pytest.raises(WeightsError, match=r"quantised \(DequantizeLinear\)"):
        read_weights(tmp_path / "a.onnx")


def test_data_is_read_only_from_beside_the_file(tmp_path):
    (folder := tmp_path / "model").mkdir()
    expected = read_weights(path := graph_file(folder / "a.onnx", [helper.make_node("Relu", ["x"], ["y"])]))
    onnx.save(model := onnx.load(path), path, save_as_external_data=True, location="data", size_threshold=0)
    torch.testing.assert_close(read_weights(folder), expected)
    (folder / "data").rename(tmp_path / "data")
    (folder / "link").symlink_to(tmp_path / "data")
    for location, cause in {"data": "missing", "../data": "outside", "link": "outside"}.items():
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(WeightsError, match=cause):
            read_weights(path)


def case(kind, *constants, opset=18, **attributes):
    named = {f"c{number}": value for number, value in enumerate(constants) if value is not None}
    inputs = ["" if value is None else f"c{number}" for number, value in enumerate(constants)]
    return pytest.param(helper.make_node(kind, ["x", *inputs], ["y"], **attributes), opset, named, id=kind)


@pytest.mark.parametrize(
    ("node", "opset", "constants"),
    [
        case("Conv", floats(6, 2, 3, 3), floats(6), group=2, strides=[2, 1], auto_pad="SAME_LOWER"),
        case("Conv", floats(2, 4, 3, 3), dilations=[2, 1], pads=[0, 1, 2, 3]),
        case("ConvTranspose", floats(4, 3, 3, 3), floats(3), strides=[2, 2], pads=[1, 0, 1, 0], output_padding=[1, 1]),
        case("MaxPool", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
        case("MaxPool", kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
        case("AveragePool", kernel_shape=[3, 3], pads=[0, 0, 1, 1]),
        case("AveragePool", kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1),
        case("InstanceNormalization", floats(4), floats(4), epsilon=0.1),
        case("LayerNormalization", floats(12, 12), axis=2),
        case("PRelu", floats(4, 1, 1)),
        case("Clip", None, np.float32(0.5)),
        case("Clip", opset=9, min=-1.0),
        case("Softmax", opset=11),
        case("LogSoftmax", axis=1),
        case("ReduceL2", [2, 3], keepdims=0),
        case("ReduceMax", opset=13, axes=[1]),
        case("Slice", [-1, 1], [-(2**62), 2**62], [1, -1], [-1, 3]),
        case("Slice", opset=9, starts=[1], ends=[-1], axes=[2]),
        case("Gather", [[0, -1]], axis=1),
        case("Pad", [0, 0, 1, 2, 0, 0, 3, 0], mode="reflect"),
        case("Pad", [1, 2], np.float32(3), [1]),
        case("Resize", None, np.float32([1, 1, 2, 2]), mode="linear"),
        case("Resize", None, None, [2, 4, 17, 5], mode="cubic", coordinate_transformation_mode="align_corners"),
        case("Reshape", [0, -1, 6]),
        case("Unsqueeze", [-1, 1]),
        case("Tile", [1, 2, 1, 1]),
        case("Flatten", axis=2),
        case("Max"),
        case("Min", floats(12), floats(12, 1)),
        case("CastLike", np.float32(0)),
        case("GatherND", [[[0, -1], [1, 2]]]),
        case("ScatterND", [[0, 1], [1, -1]], floats(2, 12, 12)),
        case("DepthToSpace", blocksize=2),
        case("SpaceToDepth", blocksize=3),
        case("Einsum", floats(4, 5), equation="bchw,cd->bdwh"),
        case("CumSum", np.int64(-2)),
        case("ReduceProd", [0, -3], keepdims=0),
        case("RMSNormalization", floats(12), opset=23),
        *(case(kind) for kind in ("Selu", "Celu", "Sign", "Round", "Softsign")),
        *(case(kind) for kind in ("HardSigmoid", "HardSwish", "LeakyRelu", "Elu", "Mish", "Softplus", "GlobalMaxPool")),
    ],
)
def test_an_operator_gives_what_onnxruntime_does(tmp_path, node, opset, constants):
    path = graph_file(tmp_path / "a.onnx", [node], opset, **constants)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"images": IMAGES.numpy()})
    torch.testing.assert_close(run(path), torch.tensor(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("node", "opset", "constants"),
    [
        case("Expand", [10**6, 2, 4, 12, 12]),
        case("Tile", [1, 1, 10**4, 10**4]),
        case("Pad", [0, 0, 0, 0, 0, 0, 10**5, 10**5]),
        case("Conv", floats(4, 4, 3, 3), pads=[10**5] * 4),
        case("ConvTranspose", floats(4, 4, 3, 3), strides=[10**4] * 2),
        case("MaxPool", kernel_shape=[2000, 2000], pads=[0, 0, 3000, 3000]),
        case("Resize", None, None, [2, 4, 10**5, 10**5], mode="linear"),
        case("Einsum", np.zeros(2**18, "f4"), equation="bchw,d->bchwd"),
        case("GatherND", np.zeros((2**18, 1), "i8")),
        case("Add", np.zeros((2**18, 1, 1, 1, 1), "f4")),
    ],
)
def test_a_graph_past_the_limits_is_not_run(tmp_path, node, opset, constants):
    with pytest.raises(CannotRun, match="too large"):
        run(graph_file(tmp_path / "a.onnx", [node], opset, **constants))


def test_an_operator_that_is_not_known_is_named(tmp_path):
    with pytest.raises(CannotRun, match="it has a LRN node"):
        run(graph_file(tmp_path / "a.onnx", [helper.make_node("LRN", ["x"], ["y"], size=3)]))


@pytest.mark.parametrize("sizes", [None, 5, [3, 7, 2]], ids=str)
def test_a_piece_of_a_sequence_is_onnxruntimes(tmp_path, sizes):
    given = {} if sizes is None else {"sizes": sizes}
    split = helper.make_node("SplitToSequence", ["x", *given], ["s"], axis=2, keepdims=int(sizes is not None))
    nodes = [split, helper.make_node("SequenceAt", ["s", "last"], ["y"])]
    path = graph_file(tmp_path / "a.onnx", nodes, last=-1, **given)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"images": IMAGES.numpy()})
    torch.testing.assert_close(run(path), torch.tensor(expected))


class Reader(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.maps = nn.Sequential(nn.Conv2d(3, 4, 3, stride), nn.ReLU(), nn.Conv2d(4, 4, 3))
        self.rnn = nn.LSTM(4, 2, batch_first=True)

    def forward(self, images):
        return self.rnn(self.maps(images).mean(2).transpose(1, 2))[0]


def test_a_graph_is_compared_as_far_as_it_runs(tmp_path):
    exported(Reader(1), tmp_path / "a.onnx", do_constant_folding=False)
    plan = load_weights(Reader(1), tmp_path / "a.onnx")
    assert plan.evidence == "consistent" and "LSTM node" in plan.grounds and "not tested: rnn" in plan.grounds
    with pytest.raises(WeightsError, match="the stride is 1 in the source and 2 in the model"):
        load_weights(Reader(2), tmp_path / "a.onnx")


def test_without_onnx_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(WeightsError, match=r"visgraft\[onnx\]"):
        read_weights(KERAS / "weights2.onnx")
