"""Shapes, constants and generated tensors."""

import numpy as np
import pytest
from onnx import TensorProto

from support import Const, Op, Text, random


@pytest.mark.parametrize(("start", "end"), [(None, None), (1, None), (-2, -1), (-9, 9), (2, 1)])
def test_shape(start, end):
    Op("Shape", random(2, 3, 4), start=start, end=end).check(np.array([2, 3, 4])[start:end])


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_size(shape):
    Op("Size", random(*shape)).check(np.int64(np.prod(shape)))


@pytest.mark.parametrize(
    ("shape", "given", "result"),
    [
        ((2, 3, 4), [4, -1], (4, 6)),
        ((2, 3, 4), [0, -1, 2], (2, 6, 2)),
        ((1, 1), [], ()),
        ((), [1, -1], (1, 1)),
        ((0, 3, 4), [0, -1], (0, 12)),
        ((0, 3, 4), [-1, 6], (0, 6)),
    ],
)
@pytest.mark.parametrize("wrap", [Const, np.int64])
def test_reshape(shape, given, result, wrap):
    x = random(*shape)
    Op("Reshape", x, wrap(given)).check(x.reshape(result))


def test_reshape_with_a_literal_zero():
    Op("Reshape", random(3, 0), [0, 5], allowzero=1).check(random(0, 5))


@pytest.mark.parametrize(
    ("given", "words"), [([4, 2], ["[2, 3]", "[4, 2]"]), ([-1, 4], ["[-1, 4]"]), ([-1, -1], ["-1"]), ([-2, -3], ["-2"])]
)
def test_reshape_refusals(given, words):
    Op("Reshape", random(2, 3), given).refuses("Reshape", *words)


@pytest.mark.parametrize(("axis", "rows"), [(0, 1), (1, 2), (-1, 6), (3, 24)])
def test_flatten(axis, rows):
    x = random(2, 3, 4)
    Op("Flatten", x, axis=axis).check(x.reshape(rows, -1))


def test_squeeze_and_unsqueeze():
    x = random(1, 3, 1, 2)
    Op("Squeeze", x).check(x.squeeze())
    Op("Squeeze", x, [-2]).check(x.squeeze(-2))
    Op("Squeeze", x, opset=11, axes=[0]).check(x[0])
    Op("Unsqueeze", x, [-1, 1]).check(np.expand_dims(x, (-1, 1)))
    Op("Unsqueeze", x, opset=11, axes=[4]).check(x[..., None])
    Op("Squeeze", x, [1]).refuses("axis 1", "size 1")
    Op("Unsqueeze", x, [1, -5]).refuses("twice")


def test_constants():
    table = random(2, 3)
    Op("Constant", value=table).check(table)
    Op("Constant", value_float=1.5).check(np.float32(1.5))
    Op("Constant", value_ints=[2**53 + 1, 2]).check(np.array([2**53 + 1, 2]))
    Op("Constant", value_int=1, value_float=1.0).refuses("exactly one")
    Op("Constant", value_string="text").check("text")
    Op("ConstantOfShape", [2, 3]).check(np.zeros((2, 3), np.float32))
    Op("ConstantOfShape", [], value=np.int32([7])).check(np.int32(7))
    Op("ConstantOfShape", [2, -3]).refuses("negative", "-3")


@pytest.mark.parametrize("bounds", [(0, 5, 1), (10, 3, -3), (4, 4, 1), (4, 1, 2), (-(2**62), 2**62, 2**62)])
def test_integer_range(bounds):
    Op("Range", *bounds).check(np.array(range(*bounds), np.int64))


def test_float_range():
    Op("Range", 0.5, 2.1, 0.5).check([0.5, 1, 1.5, 2])
    Op("Range", 1, 5, 0).refuses("delta")
    Op("Range", 0.0, np.float32(np.inf), 1.0).refuses("inf")


@pytest.mark.parametrize("k", [-5, -1, 0, 2])
def test_diagonals(k):
    x = random(2, 3, 4)
    Op("Trilu", x, k).check(np.triu(x, k))
    Op("Trilu", x > 0, k, upper=0).check(np.tril(x > 0, k))
    Op("EyeLike", x[0], k=k, dtype=TensorProto.INT32).check(np.eye(3, 4, k, np.int32))


@pytest.mark.parametrize("axis", [0, 1, -1, -2])
def test_one_hot(axis):
    hot = np.array([[[0, 1, 0], [0, 0, 1]], [[0, 0, 0], [0, 0, 0]]], bool)
    Op("OneHot", [[1, -1], [3, -4]], 3, [2.0, 5.0], axis=axis).check(np.moveaxis(np.where(hot, 5.0, 2.0), -1, axis))


@pytest.mark.parametrize(("last", "first"), [(0, 0), (3, 2)])
def test_a_computed_size_that_turns_out_as_zero_copies_the_inputs(last, first):
    model = """g (float[2, 1, n, m] x) => (int64[1] y) <int64[1] rest = {-1}> {
        sizes = Shape <start = 2> (x)  target = Concat <axis = 0> (rest, sizes)
        r = Reshape(x, target)  y = Shape <end = 1> (r) }"""
    Text(model, x=random(2, 1, 16, last)).check_values([first])
