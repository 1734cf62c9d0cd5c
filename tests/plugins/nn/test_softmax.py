import numpy as np
import pytest

from support import Op, random


def log_softmax(x, axis):
    shifted = x.astype(np.float64) - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@pytest.mark.parametrize(
    ("shape", "axis"), [((5,), 0), ((3, 37), -1), ((3, 4, 19), 1), ((6, 2, 3), 0), ((3, 90, 111), 1), ((300, 70), 1)]
)
def test_softmax(shape, axis):
    x = 3 * random(*shape)
    Op("Softmax", x, axis=axis).check(np.exp(log_softmax(x, axis)))
    Op("LogSoftmax", x, axis=axis).check(log_softmax(x, axis))
    Op("Hardmax", x, axis=axis).check(np.float32(x == x.max(axis, keepdims=True)))


@pytest.mark.parametrize("length", [1, 3, 4, 7, 8, 15, 16])
def test_short_lines_stay_apart(length):
    x = 3 * random(37, length)
    x[5, -1], x[20, 0] = np.nan, 1e30
    Op("Softmax", x).check_values(np.exp(log_softmax(x, -1)))
    Op("LogSoftmax", x).check_values(log_softmax(x, -1))


def test_old_opsets_flatten():
    x = random(2, 3, 4)
    expected = log_softmax(x.reshape(2, 12), 1).reshape(x.shape)
    Op("LogSoftmax", x, opset=11).check(expected)
    Op("Softmax", x, opset=6, axis=2).check(np.exp(log_softmax(x, 2)))


def test_extremes():
    x = np.float32([[1e30, 1e30, -np.inf], [-1e30, -np.inf, -2e30], [np.nan, 0, 0]])
    Op("Softmax", x).check_values([[0.5, 0.5, 0], [1, 0, 0], [np.nan] * 3])
    Op("LogSoftmax", x[:2]).check_values([[-np.log(2), -np.log(2), -np.inf], [0, -np.inf, -1e30]])
    Op("Softmax", random(0, 3)).check(np.zeros((0, 3)))
    Op("Hardmax", np.float32([2, 2])).check_values([1, 0])


def test_refuses_an_axis_out_of_range():
    for opset in (11, 13):
        Op("Softmax", random(2, 3), axis=2, opset=opset).refuses("axis 2", "rank 2")
