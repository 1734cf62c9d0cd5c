import numpy as np
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import tenon
from support import Const, Op, assert_close, in_bf16, random
from support.ops import parse
from support.windows import conv, per_channel

CONVOLUTIONS = {
    "1d": ((2, 3, 11), (5, 3, 3), {"strides": [2], "pads": [1, 2]}),
    "2d": ((2, 3, 7, 6), (4, 3, 3, 2), {"pads": [1, 0, 2, 1]}),
    "3d": ((1, 2, 4, 5, 6), (3, 2, 2, 3, 2), {"strides": [1, 2, 3], "pads": [1, 0, 1, 0, 1, 1]}),
    "dilated groups": ((2, 6, 9, 8), (4, 3, 2, 3), {"group": 2, "dilations": [3, 2], "pads": [2, 1, 0, 3]}),
    "pointwise": ((2, 19, 5, 7), (37, 19, 1, 1), {}),
    "pointwise groups": ((2, 8, 5, 3), (6, 4, 1, 1), {"group": 2}),
    "strided pointwise": ((1, 8, 7, 7), (9, 8, 1, 1), {"strides": [2, 2]}),
    "pads beyond the kernel": ((1, 2, 3, 4), (3, 2, 2, 1), {"pads": [3, 2, 2, 1]}),
    "depthwise": ((2, 43, 6, 13), (43, 1, 3, 3), {"group": 43, "pads": [1, 1, 1, 1]}),
    "strided depthwise": ((1, 80, 7, 21), (80, 1, 5, 5), {"group": 80, "pads": [2] * 4, "strides": [1, 2]}),
    "dilated depthwise": ((1, 3, 17), (3, 1, 3), {"group": 3, "pads": [7, 2], "dilations": [3]}),
    "channel multiplier": ((1, 3, 5, 5), (6, 1, 3, 3), {"group": 3}),
    "few pixels": ((1, 70, 3, 3), (150, 70, 3, 3), {"pads": [1] * 4}),
    "many pixels": ((3, 4, 30, 31), (20, 4, 3, 3), {"strides": [1, 2]}),
    "winograd": ((2, 33, 21, 26), (37, 33, 3, 3), {"pads": [1, 0, 1, 2]}),
    "winograd in blocks": ((3, 48, 30, 27), (64, 48, 3, 3), {"pads": [1] * 4}),
    "winograd 5": ((2, 33, 23, 25), (35, 33, 5, 5), {"pads": [2, 1, 0, 3]}),
    "winograd 4": ((3, 65, 24, 24), (67, 65, 4, 4), {"pads": [2, 1, 1, 2]}),
    "dilated winograd": ((2, 33, 23, 34), (37, 33, 3, 3), {"pads": [2, 3, 2, 1], "dilations": [2, 3]}),
    "strided winograd": ((2, 19, 31, 34), (37, 19, 5, 5), {"pads": [2, 3, 2, 1], "strides": [2, 2]}),
    "1d winograd": ((2, 35, 203), (133, 35, 3), {"pads": [2, 2], "dilations": [2]}),
    "strided 1d winograd": ((2, 69, 403), (43, 69, 5), {"pads": [3, 2], "strides": [2]}),
    "strided": ((2, 9, 31, 30), (10, 9, 3, 3), {"pads": [1, 0, 1, 2], "strides": [2, 2]}),
    "strided groups": ((2, 18, 9, 11), (6, 9, 3, 4), {"group": 2, "strides": [2, 3], "dilations": [3, 2]}),
    "strided 3d": ((1, 8, 5, 6, 7), (3, 8, 2, 3, 1), {"strides": [3, 2, 2], "pads": [1, 0, 1, 0, 3, 1]}),
    "strided 3 x 3 depthwise": ((2, 11, 9, 20), (11, 1, 3, 3), {"group": 11, "pads": [1] * 4, "strides": [2, 2]}),
    "interleaved depthwise": ((2, 12, 9, 33), (12, 1, 7, 5), {"group": 12, "pads": [4] * 4, "dilations": [1, 2]}),
    "empty batch": ((0, 3, 5, 5), (4, 3, 3, 3), {}),
}
WEIGHTED_SUM = "{ weighted = Mul(y0, dy)  y = ReduceSum <keepdims = 0> (weighted) }"


def filters(shape):
    return random(*shape) / np.float32(np.prod(shape[1:])) ** 0.5


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_conv(name, fixed):
    image, shape, attributes = CONVOLUTIONS[name]
    x, w, b = random(*image), filters(shape), random(shape[0])
    Op("Conv", x, w, b, fixed=fixed, **attributes).check(conv(x, w, b, **attributes))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_results_do_not_depend_on_the_threads(name):
    image, shape, attributes = CONVOLUTIONS[name]
    case = Op("Conv", random(*image), Const(filters(shape)), fixed=True, **attributes)
    dy = random(*case.run()[0].shape)
    one, three = (case.run(threads=n) + case.gradients(dy, threads=n) for n in (1, 3))
    assert_close(one, three, 0)


@pytest.mark.parametrize("name", [name for name in CONVOLUTIONS if "winograd" in name])
def test_without_winograd_a_nan_reaches_only_its_own_windows(name):
    image, shape, attributes = CONVOLUTIONS[name]
    x, w = random(*image), filters(shape)
    x[(0, 0, *[6] * (x.ndim - 2))] = np.nan
    expected = conv(x, w, **attributes)
    case = Op("Conv", x, w, fixed=True, options={"device": "cpu"}, **attributes)
    plain = {"options": {"nn": {"winograd": False}}}
    assert not np.array_equal(case.run()[0], case.run(**plain)[0], equal_nan=True)
    assert_close(case.run(**plain)[0], expected)
    dy = random(*expected.shape)
    dy[(1, 0, *[5] * (x.ndim - 2))] = np.nan
    assert_close(case.gradients(dy, **plain), case.gradients(dy, optimize=False), 1e-4)


@pytest.mark.parametrize("name", ["1d", "dilated groups", "pointwise", "few pixels", "strided", "strided groups"])
@pytest.mark.parametrize("wrap", [np.asarray, Const])
def test_bf16_rounds_the_operands(name, wrap):
    image, shape, attributes = CONVOLUTIONS[name]
    x, w, b = random(*image), filters(shape), random(shape[0])
    case = Op("Conv", x, wrap(w), b, fixed=True, options={"precision": "bf16", "device": "cpu"}, **attributes)
    case.check_values(conv(in_bf16(x), in_bf16(w), b, **attributes))


@pytest.mark.parametrize("name", ["dilated groups", "pointwise", "strided", "strided groups", "many pixels"])
def test_bf16_rounds_the_operands_of_the_gradients(name):
    image, shape, attributes = CONVOLUTIONS[name]
    x, w = random(*image), filters(shape)
    case = Op("Conv", x, w, fixed=True, **attributes)
    dy = random(*case.run()[0].shape)
    loss = parse(f"g (float{list(dy.shape)} y0, float{list(dy.shape)} dy) => (float y) {WEIGHTED_SUM}")
    graph = case.model.graph
    graph.node.extend(loss.graph.node)
    graph.input.append(loss.graph.input[1])
    graph.output[0].CopyFrom(loss.graph.output[0])
    graph.initializer.extend([numpy_helper.from_array(x, "x0"), numpy_helper.from_array(w, "x1")])
    del graph.input[:2]
    trainer = tenon.TrainingSession(case.model, loss={"output": "y"}, optimizer={"type": "sgd"}, precision="bf16")
    found = trainer.gradients({"dy": dy})
    exact = Op("Conv", in_bf16(x), in_bf16(w), **attributes).gradients(in_bf16(dy))
    assert_close([found["x0"], found["x1"]], exact, 1e-4)


@pytest.mark.parametrize(
    ("mode", "pads"), [("SAME_UPPER", [1, 0, 2, 1]), ("SAME_LOWER", [2, 1, 1, 0]), ("VALID", None)]
)
@pytest.mark.parametrize("strides", [[1, 1], [2, 3]])
def test_auto_pad(mode, pads, strides):
    x, w = random(1, 2, 7, 7), random(3, 2, 4, 2)
    Op("Conv", x, Const(w), auto_pad=mode, strides=strides).check(conv(x, w, pads=pads, strides=strides))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_types(dtype):
    x, w = random(1, 4, 5, 5, dtype=dtype), random(2, 2, 3, 3, dtype=dtype)
    Op("Conv", x, w, group=2).check(conv(x, w, group=2))


def test_refusals():
    x, w = random(1, 4, 5, 5), random(6, 4, 3, 3)
    Op("Conv", x, w[:, :3]).refuses("4 channels", "[6, 3, 3, 3]")
    Op("Conv", x, w[:, :1], group=4).refuses("group is 4", "[6, 1, 3, 3]")
    Op("Conv", x, w, group=0).refuses("group is 0")
    Op("Conv", x, w, random(5)).refuses("B", "[5]", "[6]")
    Op("Conv", x, w, kernel_shape=[2, 2]).refuses("kernel_shape", "[2, 2]")
    Op("Conv", x, w, strides=[0, 1]).refuses("strides", "[0, 1]")
    Op("Conv", x, w, pads=[1, 1]).refuses("pads", "4 values")
    Op("Conv", x, w, dilations=[3, 1]).refuses("window of 7", "size 5")
    Op("Conv", x[0], w).refuses("rank 4")
    Op("ConvTranspose", x, w).refuses("ConvTranspose", "4", "6")


def conv_transpose(x, w, group, strides, dilations, crop, size):
    """Spreads the input out, and convolves it with the mirrored filters."""
    spread = np.zeros(x.shape[:2] + tuple((n - 1) * s + 1 for n, s in zip(x.shape[2:], strides, strict=True)))
    spread[(..., *(slice(None, None, s) for s in strides))] = x
    mirrored = np.flip(np.concatenate([part.swapaxes(0, 1) for part in np.split(w, group)]), range(2, w.ndim))
    reach = [(k - 1) * d for k, d in zip(w.shape[2:], dilations, strict=True)]
    full = conv(spread, mirrored, group=group, dilations=dilations, pads=reach + [r + 4 for r in reach])
    return full[(..., *(slice(start, start + n) for start, n in zip(crop, size, strict=True)))]


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(("group", "outputs"), [(1, 3), (2, 3), (2, 9), (4, 1)])
@pytest.mark.parametrize(
    ("attributes", "crop", "size"),
    [
        ({}, [0, 0], [9, 12]),
        ({"pads": [1, 2, 0, 1], "output_padding": [1, 2]}, [1, 2], [9, 11]),
        ({"output_shape": [8, 13]}, [1, 0], [8, 13]),
        ({"auto_pad": "SAME_UPPER"}, [1, 0], [6, 12]),
        ({"auto_pad": "SAME_LOWER"}, [2, 0], [6, 12]),
    ],
)
def test_conv_transpose(attributes, crop, size, group, outputs, fixed):
    x, w, b = random(2, 4, 3, 4), random(4, outputs, 3, 3), random(group * outputs)
    window = {"group": group, "strides": [2, 3], "dilations": [2, 1]}
    expected = conv_transpose(x, w, crop=crop, size=size, **window) + per_channel(b, 4)
    Op("ConvTranspose", x, w, b, fixed=fixed, **window, **attributes).check(expected)


@pytest.mark.parametrize(("size", "stride", "dilation"), [(3, 1, 2), (4, 2, 1), (5, 2, 1), (7, 2, 1), (2, 4, 1)])
def test_wide_conv_transpose(size, stride, dilation):
    x, w = random(3, 33, 15, 16), filters((33, 19, size, size))
    window = {"group": 1, "strides": [stride] * 2, "dilations": [dilation] * 2}
    extents = [(n - 1) * stride + (size - 1) * dilation + 1 - 3 for n in x.shape[2:]]
    expected = conv_transpose(x, w, crop=[3, 0], size=extents, **window)
    Op("ConvTranspose", x, Const(w), fixed=True, pads=[3, 0, 0, 3], **window).check_values(expected)


@pytest.mark.parametrize(("group", "inputs"), [(1, 150), (2, 150), (4, 28)])
@pytest.mark.parametrize("fixed", [False, True])
def test_integer_convolutions_are_exact(group, inputs, fixed):
    x = random(2, group * inputs, 4, 4, dtype=np.uint8, low=200, high=256)
    w = random(4, inputs, 3, 3, dtype=np.int8, low=99, high=128)
    x_zero, w_zero = np.uint8(3), np.int8([-128, 0, 5, -7])
    window = {"group": group, "pads": [1, 0, 0, 1]}
    sums = conv(x - 3.0, w - per_channel(w_zero, 5).astype(float), **window)
    Op("ConvInteger", x, w, x_zero, w_zero, fixed=fixed, **window).check(sums.astype(np.int32))

    scales, bias = np.float32([1, 2, 4, 8]) / 2**12, np.int32([5, -9000, 70000, 0])
    expected = np.rint((sums + per_channel(bias, 4)) * per_channel(scales, 4) / 2**8) + 10
    operands = x, np.float32(0.5), x_zero, Const(w), scales, w_zero, np.float32(128), np.uint8(10), bias
    Op("QLinearConv", *operands, fixed=fixed, **window).check(expected.clip(0, 255).astype(np.uint8))


def test_deform_conv():
    x, w, offset, b, mask = random(2, 4, 5, 6), random(6, 2, 2, 3), random(2, 24, 3, 4), random(6), random(2, 12, 3, 4)
    window = {"group": 2, "strides": [2, 1], "pads": [1, 0, 1, 0]}
    case = Op("DeformConv", x, w, offset, b, mask, offset_group=2, **window)
    case.check(*ReferenceEvaluator(case.model).run(None, case.feed))
    Op("DeformConv", x, w, 0 * offset, offset_group=2, **window).check_values(conv(x, w, **window))


def test_col2im():
    columns = random(2, 3 * 4, 3 * 2)
    window = {"strides": [2, 3], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    case = Op("Col2Im", columns, [5, 6], [2, 2], fixed=True, **window)
    case.check(*ReferenceEvaluator(case.model).run(None, case.feed))
    Op("Col2Im", columns, Const([9, 6]), Const([2, 2]), **window).refuses("Col2Im")
