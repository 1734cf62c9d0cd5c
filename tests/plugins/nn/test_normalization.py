import math

import numpy as np
import pytest

from support import Const, Op, Text, assert_close, random
from support.windows import per_channel, windows


def standardize(x, axes, epsilon=1e-5):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis", "parameters"),
    [((3, 37), -1, (37,)), ((2, 3, 5), 1, (3, 5)), ((2, 3, 5), 1, (5,)), ((2, 4), 1, (2, 1)), ((400, 64), 1, (64,))],
)
def test_layer_and_rms_normalization(shape, axis, parameters, fixed):
    x, scale, bias = random(*shape), random(*parameters), random(*parameters)
    axes = tuple(range(axis % len(shape), len(shape)))
    Op("LayerNormalization", x, scale, bias, axis=axis, fixed=fixed).check(standardize(x, axes) * scale + bias)
    rms = np.sqrt((x**2).mean(axes, keepdims=True) + 0.5)
    Op("RMSNormalization", x, scale, axis=axis, epsilon=0.5, fixed=fixed).check(x / rms * scale)


def test_layer_normalization_statistics():
    x, scale = random(3, 8), random(8)
    inverse = 1 / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    Op("LayerNormalization", x, scale, stash_type=1).check(standardize(x, 1) * scale, x.mean(1, keepdims=True), inverse)


def test_a_large_mean_costs_no_digits():
    x, ones = np.float32(4096 + random(3000, 24, dtype=np.int32, low=-8, high=8)), np.ones(24, np.float32)
    Op("LayerNormalization", x, ones, fixed=True).check_values(standardize(x, 1), tolerance=1e-4)
    training = Op("BatchNormalization", x, ones, 0 * ones, ones, ones, training_mode=1)
    training.check_values(standardize(x, 0), tolerance=1e-4)


def test_instance_and_group_normalization():
    x, scale, bias = random(2, 6, 3, 5), random(6), random(6)
    Op("InstanceNormalization", x, scale, bias).check(
        standardize(x, (2, 3)) * per_channel(scale, 4) + per_channel(bias, 4)
    )
    grouped = standardize(x.reshape(2, 3, -1), 2)
    expected = grouped.reshape(x.shape) * per_channel(scale, 4) + per_channel(bias, 4)
    Op("GroupNormalization", x, scale, bias, num_groups=3).check(expected)
    expected = grouped * per_channel(scale[:3], 3) + per_channel(bias[:3], 3)
    Op("GroupNormalization", x, scale[:3], bias[:3], num_groups=3, opset=18).check(expected.reshape(x.shape))


def test_other_normalizations():
    x = random(2, 5, 3, 2)
    for p in (1, 2):
        Op("LpNormalization", x, p=p, axis=1).check(x / np.linalg.norm(x, p, 1, keepdims=True))
    Op("LpNormalization", 0 * x).check_values(0 * x)
    Op("MeanVarianceNormalization", x).check(standardize(x, (0, 2, 3), 0))
    means = np.moveaxis(windows(np.moveaxis(x**2, 1, -1), [1, 4], pads=[0, 1, 0, 2]).mean(-1), -1, 1)
    Op("LRN", x, size=4, alpha=0.5, beta=0.75, bias=2.0).check(x / (2 + 0.5 * means) ** 0.75)


@pytest.mark.parametrize("shape", [(7, 3), (2, 19, 5), (5, 33, 20, 11)])
def test_batch_normalization(shape):
    x, (scale, bias, mean), variance = random(*shape), random(3, shape[1]), random(shape[1], low=0.5, high=2)
    gain, shift, center, spread = (per_channel(vector, x.ndim) for vector in (scale, bias, mean, variance))
    inputs = x, scale, bias, mean, variance
    for opset in (7, 15):
        Op("BatchNormalization", *inputs, opset=opset).check((x - center) / np.sqrt(spread + 1e-5) * gain + shift)

    axes = (0, *range(2, x.ndim))
    running = mean * 0.75 + x.mean(axes) / 4, variance * 0.75 + x.var(axes) / 4
    expected = standardize(x, axes) * gain + shift, *running
    Op("BatchNormalization", *inputs, momentum=0.75, training_mode=1).check(*expected)
    Op("BatchNormalization", *inputs, momentum=0.75, opset=9).check(*expected)


def test_batch_normalization_per_element():
    x, (scale, bias, mean), variance = random(4, 3, 2), random(3, 3, 2), random(3, 2, low=0.5, high=2)
    expected = (x - mean) / np.sqrt(variance + 1e-5) * scale + bias
    Op("BatchNormalization", x, scale, bias, mean, variance, spatial=0, opset=7).check(expected)


def test_an_empty_batch_keeps_the_running_statistics():
    scale, bias, mean, variance = random(4, 3)
    case = Op("BatchNormalization", random(0, 3, 2), scale, bias, mean, variance, training_mode=1)
    case.check_values(np.zeros((0, 3, 2)), mean, variance)


def test_batch_normalization_takes_in_a_relu():
    x, (scale, bias, ones) = random(3, 11, 4, 5), random(3, 11)
    model = """g (float[N, 11, H, W] x, float[11] scale, float[11] bias, float[11] s) => (float[N, 11, H, W] y) {
        z, mean, variance = BatchNormalization <training_mode = 1> (x, scale, bias, s, s)
        y = Relu(z)
    }"""
    expected = standardize(x, (0, 2, 3)) * per_channel(scale, 4) + per_channel(bias, 4)
    Text(model, x=x, scale=scale, bias=bias, s=ones).check(expected.clip(0))


def test_gradients_do_not_depend_on_the_threads():
    x, dy, vector = random(2000, 40), random(2000, 40), random(40)
    layer = Op("LayerNormalization", x, Const(vector), Const(vector))
    for case in (layer, Op("BatchNormalization", x, *[vector] * 4, training_mode=1)):
        assert_close(case.gradients(dy, threads=1), case.gradients(dy, threads=3), 0)


def test_refusals():
    x, three = random(2, 4, 5), random(3)
    Op("LayerNormalization", x, Const(three)).refuses("scale", "[3]", "[5]")
    Op("LayerNormalization", x, random(5), axis=3).refuses("axis 3")
    Op("LayerNormalization", x, random(5), stash_type=7).refuses("stash_type", "int64")
    Op("BatchNormalization", x, *[three] * 4, fixed=True).refuses("scale", "[3]", "[4]")
    Op("InstanceNormalization", x, three, three, fixed=True).refuses("[3]", "[4]")
    Op("GroupNormalization", x, three, three, num_groups=3, fixed=True).refuses("size 4", "3 groups")
    Op("LpNormalization", x, p=3).refuses("p is 3")
    Op("LRN", x, size=0).refuses("size is 0")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_layer_normalization_before_onnx_had_it(dtype):
    x, scale = random(3, 5), random(5, dtype=dtype)
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * scale
    Op("LayerNormalization", x, scale, opset=13).check_values(expected.astype(dtype))


@pytest.mark.parametrize("smooth", ["none", "swish", "gelu"])
@pytest.mark.parametrize("shape", [(2, 3, 2, 6), (3, 150, 18), (0, 4, 6)])
def test_groups_of_channels_last(shape, smooth):
    x, scale, bias = random(*shape) + 2, random(shape[-1]), random(shape[-1])
    grouped = x.astype(float).reshape(shape[0], np.prod(shape[1:-1]), 3, shape[-1] // 3)
    mean, variance = grouped.mean((1, 3), keepdims=True), grouped.var((1, 3), keepdims=True)
    y = ((grouped - mean) / np.sqrt(variance + 1e-5)).reshape(shape) * scale + bias
    erf = np.vectorize(math.erf, otypes=[float])
    gate = {"none": 1, "swish": 1 / (1 + np.exp(-y)), "gelu": (1 + erf(y / 2**0.5)) / 2}[smooth]
    case = Op("ai.tenon.NormalizeGroups", x, scale, bias, groups=3, smooth=smooth)
    case.check(y * gate, mean[:, 0, :, 0], variance[:, 0, :, 0])
