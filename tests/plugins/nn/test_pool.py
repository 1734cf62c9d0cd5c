import numpy as np
import pytest

from support import Const, Op, Text, assert_close, random
from support.windows import windows

WINDOWS = [
    ((2, 3, 9), [3], {"strides": [2], "pads": [1, 0]}),
    ((2, 70, 6, 7), [3, 2], {"strides": [2, 1], "pads": [1, 1, 1, 0]}),
    ((1, 2, 7, 8), [2, 3], {"dilations": [3, 2], "pads": [1, 2, 0, 1]}),
    ((1, 2, 4, 5, 4), [2, 2, 3], {"strides": [2, 2, 1]}),
    ((0, 2, 4, 4), [2, 2], {}),
]


@pytest.mark.parametrize(("shape", "kernel", "window"), WINDOWS)
def test_pools(shape, kernel, window):
    x = random(*shape)
    padded = windows(x, kernel, **window)
    inside = windows(np.ones_like(x), kernel, **window).sum(-1)
    Op("MaxPool", x, kernel_shape=kernel, **window).check(windows(x, kernel, fill=-np.inf, **window).max(-1))
    Op("AveragePool", x, kernel_shape=kernel, **window).check(padded.sum(-1) / inside)
    Op("AveragePool", x, kernel_shape=kernel, count_include_pad=1, **window).check(padded.mean(-1))
    for p in (1, 2, 3):
        Op("LpPool", x, kernel_shape=kernel, p=p, **window).check(np.linalg.norm(padded, p, -1))


def test_ceil_mode_counts_pads_but_not_the_overhang():
    x = np.float32([[[1, 2, 3, 4]]])
    window = {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1}
    Op("AveragePool", x, count_include_pad=1, **window).check([[[1, 3, 2]]])
    Op("AveragePool", x, **window).check([[[1.5, 3, 4]]])
    Op("MaxPool", x[..., :3], kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1).check([[[1, 3]]])


@pytest.mark.parametrize("order", [0, 1])
def test_indices(order):
    x = random(2, 3, 4, 5)
    planes = np.arange(20).reshape(4, 5, order="F" if order else "C") + 20 * np.arange(6).reshape(2, 3, 1, 1)
    values = windows(x, [2, 3])
    indices = np.take_along_axis(windows(planes, [2, 3]), values.argmax(-1)[..., None], -1)[..., 0]
    Op("MaxPool", x, kernel_shape=[2, 3], storage_order=order).check(values.max(-1), indices.astype(np.int64))


def test_maximum_keeps_nan_and_gives_ties_to_the_first():
    x = np.float32([[[2, 2, np.nan, 5, -np.inf, -np.inf]]]).repeat(33, 1)
    case = Op("MaxPool", x, kernel_shape=[2], strides=[2])
    case.check_values(x[..., ::2])
    assert_close(case.gradients(np.ones((1, 33, 3), np.float32))[0][0], [[1, 0, 1, 0, 1, 0]] * 33)
    assert_close(Op("GlobalMaxPool", x[:, :1, :2]).gradients(np.float32([[[3]]]))[0], [[[3, 0]]])


def test_max_pool_of_bytes():
    x = random(1, 2, 5, dtype=np.int8, low=-128, high=0)
    Op("MaxPool", x, kernel_shape=[2], pads=[1, 1]).check(
        windows(x, [2], pads=[1, 1], fill=-999).max(-1).astype(np.int8)
    )


def test_a_norm_of_zeros_has_no_gradient():
    x = np.zeros((1, 1, 2), np.float32)
    assert_close(Op("LpPool", x, kernel_shape=[2]).gradients(np.float32([[[1]]]))[0], x)


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 5), (2, 40, 3, 4)])
def test_global_pools(shape):
    x, axes = random(*shape), tuple(range(2, len(shape)))
    Op("GlobalAveragePool", x).check(x.mean(axes, keepdims=True))
    Op("GlobalMaxPool", x).check(x.max(axes, keepdims=True))
    Op("GlobalLpPool", x, p=3).check((abs(x) ** 3).sum(axes, keepdims=True) ** (1 / 3))


def test_max_unpool_restores_an_odd_image():
    x = random(2, 2, 5, 5)
    maxima = windows(x, [2, 2], [2, 2]).max(-1).repeat(2, 2).repeat(2, 3)
    model = """g (float[N, C, H, W] x) => (float[N, C, H, W] y) {
        pooled, indices = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
        shape = Shape(x)
        y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (pooled, indices, shape)
    }"""
    Text(model, x=x).check(np.where(x == np.pad(maxima, [(0, 0), (0, 0), (0, 1), (0, 1)]), x, 0))


def test_refusals():
    x = random(1, 1, 4)
    Op("MaxPool", x).refuses("kernel_shape")
    Op("MaxPool", x, kernel_shape=[2, 2]).refuses("rank 4")
    Op("AveragePool", x, kernel_shape=[0]).refuses("[0]", "positive")
    Op("AveragePool", x, kernel_shape=[6]).refuses("window of 6", "size 4")
    Op("LpPool", x, kernel_shape=[2], p=0).refuses("p is 0")
    Op("MaxUnpool", x, Const([[[0, 1, 2, 50]]]), kernel_shape=[2]).refuses("50")
