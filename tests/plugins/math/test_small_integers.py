"""The vector loops of integers under 64 bits, on lengths that fill vectors and leave a rest."""

import numpy as np
import pytest

from support import Op, random

SMALL = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32]


def whole_range(dtype, *shape):
    limits = np.iinfo(dtype)
    x = random(*shape, dtype=np.int64, low=limits.min, high=limits.max + 1).astype(dtype)
    x.flat[:3] = limits.min, limits.max, 0
    return x


@pytest.mark.parametrize("dtype", SMALL)
def test_elementwise(dtype):
    a, b = whole_range(dtype, 3, 333), whole_range(dtype, 333)[::-1].copy()
    formulas = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Min": np.minimum, "Max": np.maximum}
    formulas |= {"Less": np.less, "GreaterOrEqual": np.greater_equal, "BitwiseXor": np.bitwise_xor}
    for op, formula in formulas.items():
        Op(op, a, b).check(formula(a, b))
    Op("Abs", a).check(np.abs(a))
    Op("Sign", a).check(np.sign(a))
    Op("Clip", a, dtype(3), dtype(100)).check(a.clip(3, 100))
    if np.iinfo(dtype).min < 0:
        Op("Neg", a).check(-a)
        Op("Relu", a).check(a.clip(0))


@pytest.mark.parametrize("dtype", SMALL)
def test_division(dtype):
    a = whole_range(dtype, 2000, 1)
    b = np.concatenate([whole_range(dtype, 100), np.arange(-50, 50).astype(dtype)])
    Op("Div", a, b).refuses("divided by zero")
    b = b[b != 0]
    wide = a.astype(np.int64)
    Op("Div", a, b).check(((wide - np.fmod(wide, b)) // b).astype(dtype))


@pytest.mark.parametrize("dtype", SMALL)
@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_extremes(dtype, axes):
    x = whole_range(dtype, 300, 77)
    Op("ReduceMax", x, axes, keepdims=0).check(x.max(axes))
    Op("ReduceMin", x, axes, keepdims=0).check(x.min(axes))
    Op("ReduceMin", x[:0], [0], keepdims=0).check(np.full(77, np.iinfo(dtype).max, dtype))
