"""Casts and quantization."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tenon
from support import Const, Op, Text, assert_close, random

PLAIN = [bool, np.uint8, np.int8, np.int16, np.uint32, np.int32, np.int64, np.uint64]
PLAIN += [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
FLOAT8 = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz]

FLOAT6 = [ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn]


def number_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def check_cast(x, expected, **attributes):
    assert_close(Op("Cast", x, to=number_of(expected.dtype), **attributes).run()[0], expected, 0)


@pytest.mark.parametrize("source", PLAIN)
def test_cast_between_plain_types(source):
    x = np.append(random(300, low=0, high=127), np.float32(0)).astype(source)
    for target in PLAIN:
        check_cast(x, x.astype(np.float64).astype(target))


def test_integers_wrap_and_keep_every_bit():
    x = np.array([200, -1, 2**53 + 1, -(2**63)])
    for target in (np.int8, np.uint16, np.int32, np.uint64, bool):
        check_cast(x, x.astype(target))
    check_cast(np.float32([-1.9, 1.9, -128] * 7), np.int8([-1, 1, -128] * 7))
    check_cast(np.float64([2.0**63, 2.0**64 - 2048]), np.uint64([2**63, 2**64 - 2048]))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, *FLOAT8])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_narrow_float_and_the_ties_between(dtype):
    size = np.dtype(dtype).itemsize
    every = np.arange(256**size, dtype=f"u{size}").view(dtype)
    check_cast(every, every.astype(np.float32))
    values = np.unique(every.astype(np.float32))
    ties = values[1:] / 2 + values[:-1] / 2
    x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), 1.2 * values])
    check_cast(x, x.astype(dtype), saturate=0)


@pytest.mark.parametrize("dtype", [*FLOAT8, *FLOAT6, ml_dtypes.float4_e2m1fn])
def test_small_floats_saturate(dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    check_cast(np.float32([np.inf, -1e9, 1.5]), np.array([top, -top, 1.5], dtype))


@pytest.mark.parametrize("dtype", FLOAT6)
def test_floats_of_six_bits(dtype):
    every = np.arange(63, dtype=np.uint8).view(dtype)
    values = np.unique(every.astype(np.float32))
    ties = values[1:] / 2 + values[:-1] / 2
    x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
    check_cast(x, x.astype(dtype))
    # A file packs them across bytes, or gives each an entry.
    case = Op("Cast", Const(every), to=TensorProto.FLOAT)
    case.check_values(every.astype(np.float32))
    case.model.graph.initializer[0].CopyFrom(helper.make_tensor("x0", number_of(dtype), [63], every.astype(float)))
    case.check_values(every.astype(np.float32))
    saved = onnx.load_from_string(tenon.Builder(case.model).to_bytes())
    assert_close(onnx.numpy_helper.to_array(saved.graph.initializer[0]), every)


@pytest.mark.parametrize(("mode", "expected"), [("up", [2, 2, 4]), ("down", [1, 1, 4]), ("nearest", [1, 2, 4])])
def test_powers_of_two(mode, expected):
    check_cast(np.float32([1.1, 1.5, 4]), np.array(expected, ml_dtypes.float8_e8m0fnu), round_mode=mode)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2])
def test_small_integers(dtype):
    x = np.arange(-9, 17, dtype=np.int32)
    check_cast(x, x.astype(dtype))
    check_cast(x.astype(dtype), x.astype(dtype).astype(np.float32))
    whole, limits = np.trunc(x / 2), ml_dtypes.iinfo(dtype)
    check_cast(np.float32(x / 2), np.where(whole == whole.clip(limits.min, limits.max), whole, 0).astype(dtype))


def test_a_double_is_rounded_once():
    check_cast(np.float64([1 + 2**-11 + 2**-40]), np.float16([1 + 2**-10]))


def test_only_an_exact_cast_is_skipped():
    model = "g ({0}[N] x) => ({0}[N] y) {{ a = Cast <to = {1}> (x) y = CastLike(a, x) }}"
    x = random(9)
    Text(model.format("float", TensorProto.FLOAT16), x=x).check_values(x.astype(np.float16).astype(np.float32))
    Text(model.format("float", TensorProto.DOUBLE), x=x).check(x)


def test_cast_gradient_has_the_inputs_type():
    dy = random(3, dtype=np.float64)
    assert_close(Op("Cast", random(3), to=TensorProto.DOUBLE).gradients(dy)[0], dy.astype(np.float32), 0)


def test_bit_cast():
    x = random(2, 3)
    Op("BitCast", x, to=TensorProto.INT32).check(x.view(np.int32))
    Op("BitCast", x, to=TensorProto.INT64).refuses("32 bits", "64")
    Op("BitCast", x.astype(float), to=TensorProto.STRING).refuses("strings")


def spread(parameter, shape, axis, block):
    """A scale or a zero point for each element."""
    if block:
        return parameter.repeat(block, axis).take(range(shape[axis]), axis)
    return parameter.reshape([-1 if k == axis else 1 for k in range(len(shape))])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, ml_dtypes.int4])
@pytest.mark.parametrize(
    ("parameters", "axis", "block"),
    [((), 1, 0), ((3,), 0, 0), ((37,), 1, 0), ((21,), 2, 0), ((3, 10, 21), 1, 4), ((3, 37, 3), 2, 8)],
)
def test_quantize_and_dequantize(dtype, parameters, axis, block):
    x = 40 * random(3, 37, 21)
    scale = random(*parameters, low=0.2, high=2)
    zero = random(*parameters, dtype=np.int32, low=0, high=7).astype(dtype)
    scales, zeros = (spread(p.astype(np.float32), x.shape, axis, block) for p in (scale, zero))
    limits = ml_dtypes.iinfo(dtype)
    q = (np.rint(x / scales) + zeros).clip(limits.min, limits.max)
    Op("QuantizeLinear", x, scale, zero, axis=axis, block_size=block).check_values(q.astype(dtype))
    dequantize = Op("DequantizeLinear", q.astype(dtype), scale, zero, axis=axis, block_size=block)
    dequantize.check_values((q - zeros) * scales)

    # y is linear in the scale, so the gradient's product with any other scale is the sum that that one gives.
    dy, other = random(*x.shape), random(*parameters)
    expected = (dy * (q - zeros) * spread(other, x.shape, axis, block)).sum(dtype=np.float64)
    assert_close((dequantize.gradients(dy)[0] * other).sum(), expected, 1e-2)


def test_quantize_rounds_halves_to_even():
    Op("QuantizeLinear", [0.5, 1.5, 2.5, -3.0, 999.0], 1.0).check_values(np.uint8([0, 2, 2, 0, 255]))


def test_quantize_refusals():
    Op("QuantizeLinear", random(2, 3), [1.0, 2.0]).refuses("scale", "[2]", "[3]")
    Op("QuantizeLinear", random(2), 1.0, np.int8(0), output_dtype=TensorProto.UINT8).refuses("output_dtype", "int8")


@pytest.mark.parametrize(("low", "high"), [(-1, 3), (1, 2), (-5, -4)])
def test_dynamic_quantize(low, high):
    x = random(40001, low=low, high=high)
    scale = (max(x.max(), 0) - min(x.min(), 0)) / np.float32(255)
    zero = np.rint(-min(x.min(), 0) / scale)
    y = (np.rint(x / scale) + zero).clip(0, 255)
    Op("DynamicQuantizeLinear", x).check_values(y.astype(np.uint8), scale, np.uint8(zero))


def test_dynamic_quantize_of_zeros():
    Op("DynamicQuantizeLinear", [0.0, 0.0]).check_values(np.uint8([0, 0]), np.float32(1), np.uint8(0))
