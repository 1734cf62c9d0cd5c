import math

import ml_dtypes
import numpy as np
import pytest

from support import Const, Op, assert_close, random

erf = np.vectorize(math.erf)
erfc = np.vectorize(math.erfc)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def gelu_tanh(x):
    return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


# The op, its attributes, its formula and the range of its inputs.
FUNCTIONS = [
    ("Neg", {}, np.negative, -4, 4),
    ("Abs", {}, np.abs, -4, 4),
    ("Sign", {}, np.sign, -4, 4),
    ("Floor", {}, np.floor, -4, 4),
    ("Ceil", {}, np.ceil, -4, 4),
    ("Round", {}, np.rint, -4, 4),
    ("Reciprocal", {}, np.reciprocal, 0.5, 4),
    ("Sqrt", {}, np.sqrt, 0.5, 4),
    ("Exp", {}, np.exp, -4, 4),
    ("Log", {}, np.log, 0.5, 4),
    ("Erf", {}, erf, -4, 4),
    ("Sin", {}, np.sin, -4, 4),
    ("Cos", {}, np.cos, -4, 4),
    ("Tan", {}, np.tan, -1, 1),
    ("Asin", {}, np.arcsin, -0.9, 0.9),
    ("Acos", {}, np.arccos, -0.9, 0.9),
    ("Atan", {}, np.arctan, -4, 4),
    ("Sinh", {}, np.sinh, -4, 4),
    ("Cosh", {}, np.cosh, -4, 4),
    ("Asinh", {}, np.arcsinh, -4, 4),
    ("Acosh", {}, np.arccosh, 1.1, 4),
    ("Atanh", {}, np.arctanh, -0.9, 0.9),
    ("Tanh", {}, np.tanh, -4, 4),
    ("Sigmoid", {}, sigmoid, -4, 4),
    ("Softplus", {}, lambda x: np.logaddexp(0, x), -4, 4),
    ("Softsign", {}, lambda x: x / (1 + abs(x)), -4, 4),
    ("Mish", {}, lambda x: x * np.tanh(np.logaddexp(0, x)), -4, 4),
    ("Swish", {"alpha": 1.5}, lambda x: x * sigmoid(1.5 * x), -4, 4),
    ("Gelu", {}, lambda x: x / 2 * erfc(-x / math.sqrt(2)), -4, 4),
    ("Gelu", {"approximate": "tanh"}, gelu_tanh, -4, 4),
    ("Relu", {}, lambda x: x.clip(0), -4, 4),
    ("LeakyRelu", {"alpha": 0.25}, lambda x: np.where(x > 0, x, x / 4), -4, 4),
    ("Elu", {"alpha": 0.5}, lambda x: elu(x, 0.5), -4, 4),
    ("Selu", {"alpha": 2.0, "gamma": 3.0}, lambda x: 3 * elu(x, 2), -4, 4),
    ("Celu", {"alpha": 2.0}, lambda x: 2 * elu(x / 2, 1), -4, 4),
    ("Celu", {"alpha": -2.0}, lambda x: x.clip(0) + np.minimum(0, -2 * np.expm1(x / -2)), -4, 4),
    ("ThresholdedRelu", {"alpha": 0.5}, lambda x: x * (x > 0.5), -4, 4),
    ("Shrink", {"bias": 0.25, "lambd": 1.0}, lambda x: (x - np.sign(x) / 4) * (abs(x) > 1), -4, 4),
    ("HardSigmoid", {"alpha": 0.25, "beta": 0.375}, lambda x: (x / 4 + 0.375).clip(0, 1), -4, 4),
    ("HardSwish", {}, lambda x: x * (x / 6 + 0.5).clip(0, 1), -4, 4),
]


@pytest.mark.parametrize("op, attributes, formula, low, high", FUNCTIONS, ids=[row[0] for row in FUNCTIONS])
def test_values_and_gradients(op, attributes, formula, low, high):
    x = random(3, 7, low=low, high=high)
    Op(op, x, **attributes).check(formula(x.astype(float)))
    for dtype in (np.float16, np.float64):
        Op(op, x.astype(dtype), **attributes).check_values(formula(x.astype(dtype).astype(float)))


@pytest.mark.parametrize(
    "op, formula",
    [
        ("Exp", np.exp),
        ("Log", np.log),
        ("Sin", np.sin),
        ("Cos", np.cos),
        ("Erf", erf),
        ("Tanh", np.tanh),
        ("Sigmoid", sigmoid),
        ("Softplus", lambda x: np.logaddexp(0, x)),
        ("Elu", lambda x: elu(x, 1)),
        ("Relu", lambda x: np.maximum(x, 0)),
    ],
)
def test_vector_functions_are_accurate_over_all_floats(op, formula):
    x = np.arange(0, 2**32, 40_001, dtype=np.uint32).view(np.float32)
    x = np.append(x[~(abs(x) < 1e-37)], np.float32([0, np.inf, -np.inf, np.nan, 88.7]))
    with np.errstate(all="ignore"):
        expected = formula(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(Op(op, x).run()[0], expected, rtol=6e-7, atol=2e-38)


@pytest.mark.parametrize(
    "op, attributes", [("Gelu", {}), ("Gelu", {"approximate": "tanh"}), ("Swish", {}), ("HardSwish", {})]
)
def test_gated_activations_reach_their_limits(op, attributes):
    x = np.float32([-np.inf, -1e30, -200, 0, 200, 1e30, np.inf, np.nan])
    Op(op, x, **attributes).check_values(np.maximum(x, 0))
    assert_close(Op(op, x[1:6], **attributes).gradients(np.ones(5, np.float32))[0], [0, 0, 0.5, 1, 1])


@pytest.mark.parametrize(
    "op, attributes, x, slopes",
    [
        ("Relu", {}, [0], [0]),
        ("Abs", {}, [0], [0]),
        ("LeakyRelu", {"alpha": 0.25}, [0], [0.25]),
        ("Elu", {"alpha": 0.5}, [0], [0.5]),
        ("HardSigmoid", {"alpha": 0.25}, [-2, 2], [0, 0]),
        ("HardSwish", {}, [-3, 3], [0, 1]),
        ("Clip", {"opset": 6, "min": 0.0, "max": 6.0}, [0, 6], [1, 1]),
    ],
)
def test_gradients_at_corners(op, attributes, x, slopes):
    assert_close(Op(op, np.float32(x), **attributes).gradients(np.ones(len(x), np.float32))[0], slopes)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint8, np.uint64])
def test_integers(dtype):
    x = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 5], dtype)
    Op("Abs", x).check(np.abs(x))
    Op("Sign", x).check(np.sign(x))
    Op("Clip", x, dtype(1), dtype(4)).check(x.clip(1, 4))
    Op("Clip", x, None, dtype(4)).check(np.minimum(x, 4))
    if x[0] < 0:
        Op("Neg", x).check(-x)
        Op("Relu", x).check(np.maximum(x, 0))


def test_round_takes_halves_to_even():
    Op("Round", [-2.5, -0.5, 0.5, 1.5, 2.5]).check_values([-2, 0, 0, 2, 2])


def test_scalars_and_empty_tensors():
    Op("Exp", np.float32(1)).check(math.e)
    Op("Tanh", random(2, 0)).check(np.zeros((2, 0)))


def test_clip():
    x = random(4, 5)
    Op("Clip", x, -0.5, 0.25).check(x.clip(-0.5, 0.25))
    Op("Clip", x, Const(-0.5)).check(x.clip(-0.5))
    Op("Clip", x, None, 0.25).check(x.clip(None, 0.25))
    Op("Clip", x, 1.0, -1.0).check(np.full_like(x, -1))
    Op("Clip", x).check(x)
    Op("Clip", [np.nan, np.inf], 0.0).check_values([np.nan, np.inf])
    Op("Clip", x, [0.0, 1.0]).refuses("min", "[2]")


def test_prelu():
    x, slope = random(2, 3, 3), random(3)
    Op("PRelu", x, slope).check(np.where(x > 0, x, x * slope))
    Op("PRelu", x, slope, opset=6).check(np.where(x > 0, x, x * slope[:, None]))
    Op("PRelu", [-3, 4], [2]).check([-6, 4])
    Op("PRelu", slope, x, fixed=True).refuses("slope", "[2, 3, 3]")


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ml_dtypes.float8_e5m2])
def test_special_values_are_found(dtype):
    x = np.array([1, np.nan, np.inf, -np.inf], dtype)
    Op("IsNaN", x).check([False, True, False, False])
    Op("IsInf", x).check([False, False, True, True])
    Op("IsInf", x, detect_negative=0).check([False, False, True, False])
    Op("IsInf", x, detect_positive=0).check([False, False, False, True])


def test_refusals():
    Op("Gelu", random(2), approximate="sigmoid").refuses("approximate", "sigmoid")
    Op("Celu", random(2), alpha=0.0).refuses("alpha is 0")
    Op("Sqrt", [4]).refuses("Sqrt", "int64")


def test_second_derivative_of_elu_where_its_exponential_overflows():
    Op("Elu", np.float64([800, -1])).check(np.float64([800, np.expm1(-1)]))
