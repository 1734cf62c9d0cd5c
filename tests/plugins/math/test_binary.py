import numpy as np
import pytest

from support import Const, Op, assert_close, random

ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}
COMPARISONS = {
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
}
INTEGERS = [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64]


def any_integers(dtype, *shape):
    return random(*shape, dtype=np.uint64, low=0, high=2**63).astype(dtype) * dtype(3)


@pytest.mark.parametrize("op, formula", [*ARITHMETIC.items(), ("Div", np.divide), ("Pow", np.power)])
def test_floats(op, formula):
    a, b = random(2, 1, 3, low=0.5, high=2), random(4, 1, low=0.5, high=2)
    Op(op, a, b).check(formula(a, b))


@pytest.mark.parametrize(
    "first, second",
    [
        ((), ()),
        ((0, 3), (3,)),
        ((70_001,), (70_001,)),
        ((70_001,), ()),
        ((300, 131), (131,)),
        ((300, 131), (300, 1)),
        ((37, 1500), (1, 1500)),
        ((9, 1, 700), (1, 11, 1)),
        ((3, 5, 49, 49), (5, 1, 1)),
        ((2, 1, 3, 1, 7), (100, 1, 20, 1)),
    ],
)
def test_broadcasting(first, second):
    a, b = random(*first), random(*second)
    Op("Sub", a, b).check_values(a - b)
    Op("Less", b, a).check_values(b < a)
    Op("Where", a > 0, b, Const(7.0)).check_values(np.where(a > 0, b, np.float32(7)))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_around(dtype):
    a, b = any_integers(dtype, 5, 1), any_integers(dtype, 4)
    bitwise = {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}
    for op, formula in (ARITHMETIC | COMPARISONS | bitwise).items():
        Op(op, a, b).check(formula(a, b))
    Op("BitwiseNot", a).check(~a)
    b |= 1
    Op("Mod", a, b).check(np.mod(a, b))
    Op("Mod", a, b, fmod=1).check(np.fmod(a, b))
    Op("Div", a, b).check((a - np.fmod(a, b)) // b)


def test_integer_division_never_traps():
    lowest = np.iinfo(np.int64).min
    Op("Div", [lowest], [-1]).check([lowest])
    Op("Mod", [lowest], [-1]).check([0])
    Op("Div", [7], [0]).refuses("7", "divided by zero")
    Op("Mod", [7], [0]).refuses("divided by zero")
    Op("Pow", [0], [-1]).refuses("negative power")


def test_float_remainders():
    a, b = random(3, 4, low=-9, high=9), np.float32([2.5, -1.5, 0.7, -3])
    Op("Mod", a, b, fmod=1).check(np.fmod(a, b))
    Op("Mod", a, b).check(np.mod(a, b))


@pytest.mark.parametrize("exponent", [-1, 0, 1, 2, 3, 4])
def test_constant_powers_of_negative_bases(exponent):
    x = random(6, low=-2, high=-0.5)
    Op("Pow", x, Const(float(exponent))).check(x**exponent, wrt=[0])
    Op("Pow", x, Const([[exponent]])).check(x[None] ** exponent)


@pytest.mark.parametrize("exponent", [0.5, -0.5, 1.5])
def test_constant_roots(exponent):
    x = random(6, low=0.5, high=2)
    Op("Pow", x, Const(exponent)).check(x**exponent)


def test_powers_of_mixed_types():
    Op("Pow", [3, -1, 2, -2], np.int32([39, -3, -1, 3])).check([3**39, -1, 0, -8])
    Op("Pow", np.int32([9, 2]), [0.5, 3.0]).check(np.int32([3, 8]), wrt=[])
    Op("Pow", [-1.0], [2**24 + 1]).check_values([-1])


def test_power_gradients_at_zero():
    dx, dy = Op("Pow", [0.0, 0.0], [0.0, 2.0]).gradients(np.ones(2, np.float32))
    assert_close([dx, dy], [[0, 0], [0, 0]])


def test_comparisons_and_nan():
    a, b = np.float32([1, 2, 3, np.nan, 0]), np.float32([2, 2, 2, 0, np.nan])
    for op, formula in (COMPARISONS | {"Max": np.maximum, "Min": np.minimum}).items():
        Op(op, a, b).check_values(formula(a, b))


def test_ties_share_the_gradient():
    da, db = Op("Max", [1.0, 2.0], [1.0, 1.0]).gradients(np.ones(2, np.float32))
    assert_close([da, db], [[0.5, 1], [0.5, 0]])


def test_variadic_ops():
    a, b, c = random(2, 3), random(3), random(2, 1)
    Op("Sum", a, b, c).check(a + b + c)
    Op("Mean", a, b, c).check((a + b + c) / 3)
    Op("Min", a, b, c).check(np.minimum(np.minimum(a, b), c))
    Op("Max", a).check(a)


def test_logic():
    a, b = np.array([[False], [True]]), np.array([False, True])
    for op, formula in {"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "Equal": np.equal}.items():
        Op(op, a, b).check(formula(a, b))
    Op("Not", b).check(~b)


def test_shifts():
    Op("BitShift", np.uint8([129, 1]), np.uint8([1, 8]), direction="LEFT").check(np.uint8([2, 0]))
    Op("BitShift", np.uint64([2**63, 5]), np.uint64([63, 64]), direction="RIGHT").check(np.uint64([1, 0]))
    Op("BitShift", np.uint8([1]), np.uint8([1]), direction="UP").refuses("direction", "UP")


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.float32, np.int64])
def test_where(dtype):
    condition, x, y = random(2, 1, 4) > 0, (3 * random(3, 1)).astype(dtype), (3 * random(4)).astype(dtype)
    Op("Where", condition, x, y).check(np.where(condition, x, y))


def test_legacy_broadcasting():
    a, b = random(2, 3, 3), random(3)
    Op("Mul", a, b, opset=6, broadcast=1, axis=1).check(a * b[:, None])
    Op("Less", a, b, opset=6, broadcast=1).check(a < b)
    Op("Add", a, a, opset=6, broadcast=1, axis=1).refuses("does not fit", "axis 1")


def test_shapes_that_do_not_broadcast():
    Op("Add", random(2, 3), random(4)).refuses("Add", "[2, 3]", "[4]")
