"""The helper passes what is right, and fails what is not."""

import numpy as np
import pytest

from support import Const, Op, Text, random


def test_right_values_and_gradients_pass():
    x, w = random(7, 5), random(5, 4)
    Op("MatMul", x, Const(w)).check(x @ w)
    Op("Split", w, axis=1, num_outputs=2).check(w[:, :2], None)
    Text("g (float[N, 5] x) => (float[N, 5] y) <float c = {3}> { y = Mul(x, c) }", x=x).check(3 * x)
    Op("MatMul", x, x).refuses("MatMul")


@pytest.mark.parametrize("expected", [[1.0, 2.001], [[1.0, 2.0]], np.array([1, 2], np.float16)])
def test_a_wrong_value_shape_or_type_fails(expected):
    with pytest.raises(AssertionError):
        Op("Abs", [-1.0, 2.0]).check(expected)


@pytest.mark.parametrize("size", [2, 100])
def test_a_gradient_that_differences_contradict_fails(size):
    """At its kink, Relu's gradient is 0, and the central difference one half."""
    x = np.arange(size, dtype=np.float32)
    with pytest.raises(AssertionError, match="against differences"):
        Op("Relu", x).check(x)
