"""Products and lookups whose weights come through DequantizeLinear, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

from support import Const, Op, Text, assert_close, random
from support.training import with_weights

# Only the CPU rounds activations.
INT8_ACTIVATIONS = {"device": "cpu", "options": {"quantized": {"activations": "int8"}}}
CODE_TYPES = [np.uint8, np.int8, ml_dtypes.uint4, ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.int2]


def any_codes(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return random(*shape, dtype=np.int64, low=limits.min, high=limits.max + 1).astype(dtype)


class Weights:
    """A [k, n] matrix. A block_size of 0 is a scale for each column."""

    def __init__(self, k, n, dtype=ml_dtypes.int4, block_size=32, varies=False):
        shape = (-(-k // block_size), n) if block_size else (n,)
        self.block_size = block_size
        self.codes = any_codes(dtype, k, n)
        self.scales = random(*shape, low=0.5, high=1) / np.float32(ml_dtypes.iinfo(dtype).max * max(k, 1) ** 0.5)
        self.zero_points = any_codes(dtype, *shape) if varies else np.full(shape, 1, dtype)
        spread = [np.repeat(x, block_size, 0)[:k] if block_size else x for x in (self.zero_points, self.scales)]
        self.floats = (self.codes.astype(float) - spread[0].astype(float)) * spread[1]

    def case(self, x, rest="y = MatMul(x, w)", transposed=False, options=None, **more):
        axis = int(transposed == bool(self.block_size))
        parts = {"codes": self.codes, "scales": self.scales, "zeros": self.zero_points}
        text = f"""g ({"float" if x.dtype == np.float32 else "int64"}[{", ".join("?" * x.ndim)}] x) => (float[] y) {{
            w = DequantizeLinear <axis = {axis}, block_size = {self.block_size}> (codes, scales, zeros)
            {rest}
        }}"""
        parts = {name: part.T.copy() if transposed else part for name, part in parts.items()}
        return Text(with_weights(text, **parts, **more), x=x, options=options)


def rounded(x, block_size):
    """Each block of each row to 8 bits."""
    parts = np.split(x, range(block_size, x.shape[-1], block_size), -1)
    sizes = [np.abs(part).max(-1, keepdims=True) for part in parts]
    return np.concatenate(
        [np.rint(p * (np.float32(127) / s)) * (s / 127.0) for p, s in zip(parts, sizes, strict=True)], -1
    )


def check(weights, x, transposed=False):
    case = weights.case(x, "y = Gemm <transB = 1> (x, w)" if transposed else "y = MatMul(x, w)", transposed)
    for threads in (1, 3):
        assert_close(case.run(threads=threads)[0], x @ weights.floats)
    expected = rounded(x, weights.block_size or x.shape[-1]) @ weights.floats
    assert_close(case.run(threads=2, **INT8_ACTIVATIONS)[0], expected)


@pytest.mark.parametrize("dtype", CODE_TYPES)
@pytest.mark.parametrize("block_size, varies", [(0, False), (0, True), (16, True), (32, False), (48, True)])
def test_every_type_and_granularity(dtype, block_size, varies):
    weights = Weights(107, 70, dtype, block_size, varies)
    check(weights, random(3, 107))
    check(weights, random(20, 107), transposed=True)


@pytest.mark.parametrize("dtype", [ml_dtypes.uint4, np.int8])
def test_every_edge_of_the_tiles(dtype):
    weights = Weights(64, 33, dtype, varies=True)
    for rows in range(1, 15):
        check(weights, random(rows, 64))


@pytest.mark.parametrize("m, k, n", [(1, 900, 700), (13, 900, 300), (210, 400, 90), (300, 40, 1)])
def test_products_of_several_pieces(m, k, n):
    weights, x, dy = Weights(k, n, block_size=128), random(m, k), random(m, n)
    check(weights, x)
    assert_close(weights.case(x).gradients(dy, wrt=["x"])[0], dy @ weights.floats.T)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_values_do_not_saturate(bits, sign):
    codes, x = Const(np.full((20, 32 * bits), 255, np.uint8)), np.full((7, 256), sign, np.float32)
    case = Op("ai.tenon.DequantizeMatMul", x, codes, Const(np.float32([[1]])), transB=1, bits=bits, int8_activations=1)
    case.check_values(np.full((7, 20), sign * 256.0 * (2**bits - 1)))


@pytest.mark.parametrize("rows", [2, 20])
def test_a_table_of_levels_and_the_transpose(rows):
    codes, scales, levels = any_codes(np.uint8, 37, 24), random(37, 3), random(16)
    floats = levels[np.stack([codes >> 4, codes & 15], -1).reshape(37, 48)].astype(float) * scales.repeat(16, 1)
    attributes = {"transB": 1, "bits": 4, "high_first": 1, "block_size": 16, "levels": levels.tolist()}
    x = random(rows, 48)
    Op("ai.tenon.DequantizeMatMul", x, Const(codes), Const(scales), **attributes).check(x @ floats.T, wrt=[0])
    Op("ai.tenon.DequantizeMatMul", x, codes, scales, **attributes).check(x @ floats.T)


@pytest.mark.parametrize("rows, options", [(2, None), (20, None), (7, INT8_ACTIVATIONS)])
def test_epilogue(rows, options):
    weights, x, bias = Weights(400, 400), random(rows, 400), random(400)
    rest = "p = MatMul(x, w)  s = Add(p, bias)  r = Sin(x)  t = Add(s, r)  y = Tanh(t)"
    case = weights.case(x, rest, bias=bias, options=options)
    case.model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 400
    assert_close(case.run()[0], np.tanh((rounded(x, 32) if options else x) @ weights.floats + bias + np.sin(x)))


@pytest.mark.parametrize("options", [None, INT8_ACTIVATIONS])
def test_what_is_not_finite_stays_in_its_row(options):
    x = random(4, 40)
    x[0, 3], x[1, 39], x[2] = np.nan, np.inf, 0
    (y,) = Weights(40, 5).case(x, options=options).run()
    assert not np.isfinite(y[:2]).any() and not y[2].any() and np.isfinite(y[3]).all()


def test_empty_operands():
    assert Weights(32, 5).case(random(0, 32)).run()[0].shape == (0, 5)
    Weights(0, 5, block_size=0).case(random(2, 0)).check_values(np.zeros((2, 5)))


@pytest.mark.parametrize("block_size, transposed", [(0, False), (0, True), (32, False), (32, True)])
def test_lookups(block_size, transposed):
    weights, indices = Weights(70, 40, block_size=block_size, varies=True), np.int64([[3, -1], [39, 3]])
    table = weights.floats.T if transposed else weights.floats
    weights.case(indices, "y = Gather(w, x)", transposed).check_values(table[indices])


def test_weights_that_do_not_fit_are_named():
    x, codes = random(2, 32), Const(any_codes(np.uint8, 32, 5))
    Op("ai.tenon.DequantizeMatMul", x, codes, Const(random(3, 5)), block_size=16).refuses("scales", "[3, 5]", "[2, 5]")
    Op("ai.tenon.DequantizeMatMul", x, codes, Const(random(3, 5)), block_size=8).refuses("scales", "[4, 5]")
    Op("ai.tenon.DequantizeMatMul", x, codes, Const(random(1, 5)), K=33).refuses("K is 33", "[32, 5]")
    Op("ai.tenon.DequantizeMatMul", x, codes, Const(random(1, 5)), bits=4).refuses("bits is 4")
