"""Each op against NumPy or PyTorch, and its standard form in ONNX Runtime against the same values."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from support import Const, Op, assert_close, cli, random


def gc(name, *inputs, **attributes):
    return Op(f"ai.graphcore.{name}", *inputs, **attributes)


@pytest.fixture
def check(tmp_path):
    def check_both(case, *expected, tolerance=None, **options):
        case.check(*expected, tolerance=tolerance, **options)
        onnx.save(case.model, tmp_path / "model.onnx")
        cli("convert", tmp_path / "model.onnx", "--standard", "-o", tmp_path / "standard.onnx")
        found = onnxruntime.InferenceSession(tmp_path / "standard.onnx").run(None, case.feed)
        assert_close(found, expected, tolerance, "the standard form")

    return check_both


FUNCTIONS = {
    "Gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "GeluErf": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "Swish": lambda x: x / (1 + np.exp(-x)),
    "Expm1": np.expm1,
    "Log1p": np.log1p,
    "Nop": lambda x: x,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(check, name, dtype):
    x = random(3, 5, dtype=dtype, low=-0.9, high=3)
    check(gc(name, x), FUNCTIONS[name](x.astype(float)))


@pytest.mark.parametrize("name", ["Expm1", "Log1p"])
def test_accuracy_near_zero_and_at_the_ends(check, name):
    x = np.array([1e-30, -1e-9, 3e-6, 0, 80, np.inf], np.float32)
    np.testing.assert_allclose(gc(name, x).run()[0], FUNCTIONS[name](x), rtol=1e-6)
    check(gc(name, x), FUNCTIONS[name](x), wrt=[])


def test_rounding(check):
    x = np.array([-2.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 2.6, 8388609, np.inf], np.float32)
    check(gc("Round", x), [-3, -1, 0, 1, 2, 3, 3, 8388609, np.inf], wrt=[], tolerance=0)
    check(gc("NearbyInt", x), np.rint(x), wrt=[], tolerance=0)
    for name in ("Round", "NearbyInt", "Detach"):
        assert not gc(name, x).gradients(np.ones_like(x))[0].any()


def test_scaling(check):
    a, b = random(2, 3), random(2, 3)
    check(gc("Scale", a, scale=-1.5), -1.5 * a)
    check(gc("Scale", np.float16([0.001]), scale=1e5), [100.04], wrt=[])
    check(gc("ScaledAdd", a, b, scale0=2.0, scale1=0.5), 2 * a + b / 2)
    check(gc("ScaledAdd", a, b, None, [3.0], scale1=0.5), a + 3 * b)


def test_atan2(check):
    y, x = random(4, 1), random(2, 1, 3)
    check(gc("Atan2", y, x), np.arctan2(y, x))
    edges = np.array([0, -0.0, 1, -1, np.inf, -np.inf], np.float32)
    check(gc("Atan2", edges[:, None], edges), np.arctan2(edges[:, None], edges), wrt=[])
    assert_close(gc("Atan2", [0.0], [0.0]).gradients(np.ones(1, np.float32)), [[0], [0]])


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_remainders(check, dtype):
    a, b = random(4, 6, dtype=dtype, low=-20, high=20), np.array([[3], [-3], [7], [-2]], dtype)
    check(gc("Fmod", a, b), np.fmod(a, b))
    check(gc("Remainder", a, b), np.remainder(a, b))
    check(gc("IncrementMod", a, increment=2.0, modulus=5.0), np.fmod(a + 2, 5))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_bitwise(check, dtype):
    a, b = random(2, 3, dtype=dtype, low=0, high=1 << 30), random(3, dtype=dtype, low=0, high=1 << 30)
    for name, expected in {"And": a & b, "Or": a | b, "Xor": a ^ b, "Xnor": ~(a ^ b)}.items():
        check(gc(f"Bitwise{name}", a, b), expected)
    check(gc("BitwiseNot", a), ~a)


def test_movement(check):
    x = random(2, 4, 5)
    check(gc("Reshape", x, shape=[0, -1, 2]), x.reshape(2, 10, 2))
    check(gc("Reverse", x, dimensions=[-1, 0]), x[::-1, :, ::-1])
    check(gc("Slice", x, starts=[-3, 1], ends=[99, -1], axes=[2, 1]), x[:, 1:-1, -3:])
    check(gc("Slice", x, starts=[1], ends=[2]), x[1:])
    check(gc("Subsample", x, strides=[1, 3, 2]), x[:, ::3, ::2])
    check(gc("TensorRemap", x, x, remap_type=1), x)
    image = random(1, 8, 2, 3)
    check(gc("DepthToSpace", image, blocksize=2, mode="CRD"), F.pixel_shuffle(torch.tensor(image), 2).numpy())


@pytest.mark.parametrize(("axes", "keepdims"), [([1], 1), ([-1, 0], 0), (None, 1), (None, 0)])
def test_reduce_median(check, axes, keepdims):
    x = random(3, 4, 2)
    reduced = sorted(axis % 3 for axis in axes or range(3))
    rows = np.moveaxis(x, reduced, range(-len(reduced), 0))
    values, indices = torch.tensor(rows.reshape(*rows.shape[: -len(reduced)], -1)).median(-1)
    expected = [np.expand_dims(part.numpy(), reduced if keepdims else ()) for part in (values, indices.int())]
    check(gc("ReduceMedian", x, axes=axes, keepdims=keepdims), *expected)


@pytest.mark.parametrize("shape", [(3, 12), (2, 12, 5), (2, 12, 2, 3)])
def test_group_normalization(check, shape):
    x, scale, bias = random(*shape), random(12), random(12)
    y = F.group_norm(torch.tensor(x), 3, torch.tensor(scale), torch.tensor(bias), 0.01).numpy()
    rows = x.reshape(shape[0] * 3, -1)
    case = gc("GroupNormalization", x, scale, bias, num_groups=3, epsilon=0.01)
    check(case, y, rows.mean(1), 1 / np.sqrt(rows.var(1) + 0.01))


@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 2, 2)])
def test_batch_normalization(check, shape):
    inputs = [random(*shape), random(3), random(3), random(3), random(3, low=0.5, high=2)]
    x, scale, bias, mean, var = map(torch.tensor, inputs)
    check(gc("BatchNormalization", *inputs), F.batch_norm(x, mean, var, scale, bias).numpy())
    y = F.batch_norm(x, mean, var, scale, bias, training=True, momentum=0.25)
    channels = x.transpose(0, 1).flatten(1)
    expected = [part.numpy() for part in (y, mean, var, channels.mean(1), channels.var(1))]
    check(gc("BatchNormalization", *inputs, momentum=0.75, unbiased_variance=0), *expected)


@pytest.mark.parametrize(("image_type", "dtype"), [(np.uint8, np.float16), (np.float32, np.float32)])
def test_normalize_image(check, image_type, dtype):
    image, offsets, scales = random(2, 4, 3, dtype=image_type, low=0, high=255), *random(2, 3, dtype=dtype)
    expected = np.pad((image / 256 - offsets) * scales, [(0, 0), (0, 0), (0, 1)]).astype(dtype)
    check(gc("NormalizeImage", image, offsets, scales, scale=1 / 256), expected, wrt=[])


def test_multi_conv(check):
    inputs = [random(2, 4, 7), random(6, 2, 3), None, random(1, 2, 3, 4), random(3, 2, 2, 2), random(3)]
    x0, w0, x1, w1, b1 = (torch.tensor(value) for value in inputs if value is not None)
    spread = torch.zeros(1, 2, 7, 4)
    spread[:, :, ::3] = x1
    y0 = F.conv1d(F.pad(x0, [1, 2]), w0, stride=2, groups=2)
    y1 = F.pad(F.conv2d(F.pad(spread, [0, 1, 1, 0]), w1, dilation=(1, 2)), [0, 2, 1, 0]) + b1[:, None, None]
    lists = {"strides": [2, 1, 1], "dilations": [1, 1, 2], "inDilations": [1, 3, 1]}
    pads = {"pads": [1, 2, 1, 0, 0, 1], "outPads": [0, 0, 1, 0, 0, 2]}
    check(gc("MultiConv", *inputs, fixed=True, numConvs=2, **lists, **pads), y0.numpy(), y1.numpy())


@pytest.mark.parametrize(("number", "dtype"), [(0, np.uint8), (7, np.int64), (10, bool), (11, np.float32)])
def test_init_uses_poparts_numbers(check, number, dtype):
    check(gc("Init", shape=[2, 3], data_type=number, init_type=0), np.zeros((2, 3), dtype))


X = np.ones((2, 3), np.float32)
V = np.ones(3, np.float32)
REFUSALS = [
    ("ScaledAdd", [X, V], {}, ["[3]", "[2, 3]"]),
    ("ScaledAdd", [X, X, V], {}, ["s0", "scalar"]),
    ("IncrementMod", [[1]], {"increment": 1.0, "modulus": 0.0}, ["zero"]),
    ("Reverse", [X], {"dimensions": [1, -1]}, ["dimensions", "twice"]),
    ("Subsample", [X], {"strides": [1, 0]}, ["strides", "positive"]),
    ("Subsample", [X], {"strides": [2]}, ["strides", "[2, 3]"]),
    ("ReduceMedian", [X[:0]], {}, ["empty"]),
    ("GroupNormalization", [X, V, V], {"num_groups": 2}, ["2", "3"]),
    ("BatchNormalization", [X, V, V, V, V], {"outputs": 3}, ["1 or 5"]),
    ("NormalizeImage", [X.T, V, V], {}, ["[3, 2]"]),
    ("NormalizeImage", [X.astype(np.uint8), V, V], {}, ["float16"]),
    ("MultiConv", [X[None], X[None]], {"numConvs": 2}, ["numConvs"]),
    ("MultiConv", [X[None], X[None]], {"numConvs": 1, "pads": [0]}, ["pads", "need 2"]),
    ("ShapedDropout", [X], {"shape": [2]}, ["[2]", "[2, 3]"]),
    ("ShapedDropout", [X], {"shape": [3], "ratio": 1.0}, ["ratio"]),
    ("Init", [], {"shape": [1], "data_type": 15, "init_type": 1}, ["data_type", "15"]),
    ("PrintTensor", [X], {"floatFormat": 4}, ["floatFormat"]),
    ("CopyVarUpdate", [X, X], {}, ["initializer"]),
    ("CopyVarUpdate", [Const(X), V], {}, ["[3]", "[2, 3]"]),
]


@pytest.mark.parametrize(("name", "inputs", "attributes", "words"), REFUSALS)
def test_refusals(name, inputs, attributes, words):
    gc(name, *inputs, fixed=True, **attributes).refuses(name, *words)
