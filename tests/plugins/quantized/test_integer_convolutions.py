import numpy as np
import pytest

from support import Const, Op, assert_close, random
from support.windows import conv, per_channel

CONVOLUTIONS = {
    "1d": ((2, 3, 11), (5, 3, 3), {"strides": [2], "pads": [1, 2]}),
    "3d": ((1, 2, 4, 5, 6), (3, 2, 2, 3, 2), {"strides": [1, 2, 3], "pads": [1, 0, 1, 0, 1, 1]}),
    "dilated groups": ((2, 6, 9, 8), (4, 3, 2, 3), {"group": 2, "dilations": [3, 2], "pads": [2, 1, 0, 3]}),
    "wide groups": ((1, 40, 4, 4), (140, 20, 3, 3), {"group": 2, "pads": [1] * 4}),
    "many narrow groups": ((1, 36, 5, 4), (48, 3, 3, 3), {"group": 12, "pads": [1] * 4}),
    "pointwise": ((2, 20, 5, 7), (37, 20, 1, 1), {}),
    "odd pointwise groups": ((2, 6, 5, 3), (6, 3, 1, 1), {"group": 2}),
    "pointwise groups": ((2, 8, 5, 3), (6, 4, 1, 1), {"group": 2}),
    "strided pointwise": ((1, 8, 7, 7), (9, 8, 1, 1), {"strides": [2, 2]}),
    "pads beyond the kernel": ((1, 2, 3, 4), (3, 2, 2, 1), {"pads": [3, 2, 2, 1]}),
    "depthwise": ((2, 83, 16, 13), (83, 1, 3, 3), {"group": 83, "pads": [1] * 4}),
    "dilated depthwise": ((1, 3, 17), (3, 1, 3), {"group": 3, "pads": [7, 2], "dilations": [3], "strides": [2]}),
    "pointwise depthwise": ((1, 5, 3, 3), (5, 1, 1, 1), {"group": 5}),
    "channel multiplier": ((1, 3, 5, 5), (6, 1, 3, 3), {"group": 3}),
    "few pixels": ((1, 70, 3, 3), (150, 70, 3, 3), {"pads": [1] * 4}),
    "many pixels": ((3, 4, 30, 31), (20, 4, 3, 3), {"strides": [1, 2]}),
    "empty batch": ((0, 3, 5, 5), (4, 3, 3, 3), {}),
}


def any_bytes(dtype, *shape):
    return random(*shape, dtype=dtype, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max + 1)


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("x_type, w_type", [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_sums_are_exact(name, x_type, w_type):
    x_shape, w_shape, window = CONVOLUTIONS[name]
    x, w, x_zero, w_zero = (
        any_bytes(x_type, *x_shape),
        any_bytes(w_type, *w_shape),
        any_bytes(x_type),
        any_bytes(w_type, w_shape[0]),
    )
    Op("ConvInteger", x, w, **window).check(conv(x, w, **window).astype(np.int32))
    sums = conv(x.astype(float) - x_zero, w.astype(float) - per_channel(w_zero, w.ndim + 1), **window)
    case = Op("ConvInteger", x, Const(w), x_zero, Const(w_zero), **window)
    for threads in (1, 3):
        assert_close(case.run(threads=threads)[0], sums.astype(np.int32))


@pytest.mark.parametrize("name", ["1d", "wide groups", "pointwise", "depthwise"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_requantization_rounds_to_even_and_saturates(name, dtype):
    x_shape, w_shape, window = CONVOLUTIONS[name]
    x, w = any_bytes(dtype, *x_shape), random(*w_shape, dtype=np.int8, low=-2, high=3)
    scales = 2 ** -random(len(w), dtype=np.int64, low=0, high=4).astype(np.float32)
    bias = random(len(w), dtype=np.int32, low=-99, high=99)
    steps = np.rint(conv(x - 3.0, w, bias, **window) * per_channel(scales, x.ndim) / 2)
    constants = 0.5, dtype(3), w, scales, np.int8(0), 1.0, dtype(11), bias
    expected = (steps + 11).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    Op("QLinearConv", x, *map(Const, constants), **window).check_values(expected)


def test_parameters_that_do_not_fit_are_named():
    x, w, zero = any_bytes(np.uint8, 1, 4, 3, 3), Const(any_bytes(np.int8, 6, 4, 1, 1)), np.uint8(0)
    Op("ConvInteger", x, w, zero, any_bytes(np.int8, 4)).refuses("w_zero_point", "[4]", "6")
    Op("ConvInteger", x, w, any_bytes(np.uint8, 4)).refuses("zero_point", "[4]")
    Op("ConvInteger", x, w, group=2).refuses("4 channels", "8")
    Op("QLinearConv", x, 1.0, zero, w, Const(random(4)), np.int8(0), 1.0, zero).refuses("w_scale", "[4]")
    Op("QLinearConv", x, 1.0, zero, w, 1.0, np.int8(0), 1.0, zero, Const(np.int32([1]))).refuses("B", "6 filters")
