import numpy as np
import pytest
from onnx import numpy_helper

from support import Const, Op, Text, parse, random


def any_bytes(dtype, *shape):
    return random(*shape, dtype=dtype, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max + 1)


def product(a, b, a_zero=0, b_zero=0):
    return (a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero)


@pytest.mark.parametrize("a_type", [np.uint8, np.int8])
@pytest.mark.parametrize("b_type", [np.uint8, np.int8])
@pytest.mark.parametrize("m, n, k", [(1, 1, 1), (5, 70, 7), (9, 300, 258), (203, 21, 130), (2, 3, 0)])
def test_products_are_exact(a_type, b_type, m, n, k):
    a, b, a_zero, b_zero = any_bytes(a_type, m, k), any_bytes(b_type, k, n), any_bytes(a_type), any_bytes(b_type, n)
    Op("MatMulInteger", a, b).check(product(a, b))
    Op("MatMulInteger", a, Const(b), a_zero, Const(b_zero)).check(product(a, b, a_zero, b_zero))


def test_the_left_sides_rank_may_be_unknown():
    a, b = any_bytes(np.uint8, 2, 3, 16), any_bytes(np.int8, 16, 5)
    case = Op("MatMulInteger", a, Const(b))
    case.model.graph.input[0].type.tensor_type.ClearField("shape")
    case.check(product(a, b))


@pytest.mark.parametrize("weight", [-128, 127])
def test_extreme_values_do_not_saturate(weight):
    a, b = np.full((7, 1000), 255, np.uint8), np.full((1000, 20), weight, np.int8)
    Op("MatMulInteger", a, Const(b)).check(np.full((7, 20), 255_000 * weight, np.int32))


def test_a_few_large_weights_among_small_ones():
    a, b = random(11, 200, dtype=np.uint8, low=250, high=256), random(200, 70, dtype=np.int8, low=-64, high=65)
    b[10:12, 3], b[70:72, 20], b[198:, 69], b[4:6, 0] = (64, 65), (-128, -1), (127, 127), (-128, 127)
    a[0] = 255
    Op("MatMulInteger", a, Const(b)).check(product(a, b))


@pytest.mark.parametrize("bound", [31, 32, 33, -32, -33])
def test_weights_around_the_size_at_which_rows_are_added_in_16_bits(bound):
    a, b = random(9, 203, dtype=np.uint8, low=0, high=256), random(203, 70, dtype=np.int8, low=-20, high=21)
    a[0], b[:, 3], b[40:52, 69] = 255, bound, 2 * bound
    Op("MatMulInteger", a, Const(b)).check(product(a, b))


def test_batches_and_zero_points_per_row():
    a, b = any_bytes(np.uint8, 2, 1, 4, 4), any_bytes(np.int8, 3, 4, 4)
    rows, columns = any_bytes(np.uint8, 4), any_bytes(np.int8, 3, 1, 4)
    Op("MatMulInteger", a, b, rows[0]).check(product(a, b, rows[0]))
    Op("MatMulInteger", a, b, rows, columns).check(product(a, b, rows[:, None], columns))
    Op("MatMulInteger", a, b, None, any_bytes(np.int8, 3)).refuses("b_zero_point", "[3]")


@pytest.mark.parametrize("scale_shape", [(), (40,)])
def test_dynamically_quantized_layer(scale_shape):
    model = parse("""g (float[2, T, 40] x) => (float[2, T, 40] y) {
        quantized, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(quantized, w, zero)
        converted = Cast <to = 1> (sums)
        scales = Mul(scale, w_scale)
        scaled = Mul(converted, scales)
        shifted = Add(bias, scaled)
        sum = Add(shifted, x)
        y = Tanh(sum)
    }""")
    x, w, bias = random(2, 9, 40), any_bytes(np.int8, 40, 40), random(40)
    w_scale = random(*scale_shape, low=0.001, high=0.002)
    constants = {"w": w, "w_scale": w_scale, "bias": bias}
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    scale = (x.max() - x.min()) / np.float32(255)
    zero = np.rint(-x.min() / scale)
    centred = (np.rint(x / scale) + zero).clip(0, 255) - zero
    Text(model, x=x).check_values(np.tanh(centred.astype(float) @ w * scale * w_scale + bias + x))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_qlinear_matmul(dtype):
    a, b, zero = any_bytes(dtype, 2, 5, 6), any_bytes(dtype, 6, 7), dtype(11)
    b_scale = 2 ** -random(7, low=4, high=9, dtype=np.int64).astype(np.float32)
    expected = np.rint(product(a, b, zero, zero) * b_scale / 4) + 11
    expected = expected.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    Op("QLinearMatMul", a, 0.5, zero, Const(b), b_scale, zero, 2.0, zero).check(expected)
