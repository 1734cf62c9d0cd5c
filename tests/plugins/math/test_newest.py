"""What opsets 27 to 29 added to this pack."""

import numpy as np
import pytest

from support import Const, Op, random
from support.peers import reference_outputs


def test_functions_near_zero():
    x = random(3, 7, low=-0.9, high=2)
    Op("Expm1", x, opset=29).check(np.expm1(x))
    Op("Log1p", x, opset=29).check(np.log1p(x))
    for op in ("Expm1", "Log1p"):
        assert Op(op, np.float32([1e-20]), opset=29).run()[0] == np.float32(1e-20)


def test_gated_units():
    a, b = random(3, 19), random(3, 19)
    Op("SwiGLU", a, b, opset=28, alpha=1.5).check(a / (1 + np.exp(-1.5 * a)) * b)
    for approximate in ("none", "tanh"):
        case = Op("GeGLU", a, b, opset=29, approximate=approximate)
        case.check(*reference_outputs(case))
    Op("SwiGLU", a, b[:1], opset=28, fixed=True).refuses("B", "[1, 19]")


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_log_cum_sum_exp(axis):
    x = 30 * random(3, 4, 5)
    Op("LogCumSumExp", x, opset=29, axis=axis).check(np.logaddexp.accumulate(x.astype(float), axis))


def test_log_cum_sum_exp_of_infinities():
    x = np.float32([-np.inf, -np.inf, 1, np.inf, 2, np.nan, 3])
    Op("LogCumSumExp", x, opset=29).check_values(np.float32([-np.inf, -np.inf, 1, np.inf, np.inf, np.nan, np.nan]))
    (dx,) = Op("LogCumSumExp", x[:3], opset=29).gradients(np.float32([0, 0, 1]))
    np.testing.assert_array_equal(dx, [0, 0, 1])


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("rows", [0, 1, 9])
def test_grouped_matmul(transposed, rows):
    x, weights, bias = random(rows, 4), random(5, 4, 19), random(5, 19)
    groups = random(rows, 2, dtype=np.int64, low=0, high=4)
    expected = np.einsum("mk,mskn->msn", x, weights[groups]) + bias[groups]
    stored = weights.swapaxes(1, 2).copy() if transposed else weights
    Op("GroupedMatMul", x, stored, groups, bias, opset=29, transB=transposed).check(expected)


def test_a_group_out_of_range():
    case = Op("GroupedMatMul", random(1, 2), random(3, 2, 2), [[-1]], opset=29, options={"device": "cpu"})
    case.refuses("group index -1", "3 groups")


def test_gemm_of_a_stack_or_a_vector():
    a, b, c = random(2, 4, 3), random(4, 5), random(5)
    Op("Gemm", a, Const(b), c, opset=29, transA=1, alpha=0.5).check(0.5 * a.swapaxes(1, 2) @ b + c)
    Op("Gemm", a[0, :, 0], b, opset=29, transA=1).check(a[0, :, 0] @ b)
    Op("Gemm", a, b, opset=28, transA=1).refuses("A has rank 3")


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64])
def test_shifts_of_signed_integers(dtype):
    x, by = dtype([[-100], [-1], [5], [100]]), dtype([0, 1, 6, 7, 64])
    Op("BitShift", x, by, opset=28, direction="LEFT").check(np.left_shift(x, by))
    Op("BitShift", x, by, opset=28, direction="RIGHT").check(np.right_shift(x, by))


def test_a_remainder_of_zero_has_the_divisors_sign():
    (y,) = Op("Mod", np.float32([0, 4, -4]), np.float32([-2, -2, 2]), opset=28).run()
    np.testing.assert_array_equal(np.signbit(y), [True, True, False])


def test_hamming_window():
    Op("HammingWindow", 9, opset=29, periodic=0).check(np.hamming(9))
    Op("HammingWindow", 9, opset=29, periodic=0, alpha=0.5, beta=0.5).check(np.hanning(9))
