import ml_dtypes
import numpy as np
import pytest

from support import Const, Op, assert_close, random
from support.microsoft import Microsoft, assert_within_a_step


def codes(*shape, dtype=np.uint8):
    return random(*shape, dtype=dtype, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max + 1)


def weights(*shape, dtype=np.int8):
    """Of 7 bits, since ONNX Runtime's products saturate on AVX2."""
    return Const(codes(*shape, dtype=dtype) // 2)


def scales(*shape):
    return Const(random(*shape, low=0.01, high=0.02))


def nbits(k, n, bits=4, block_size=16, zero_points=None, *more, rows=(2, 3), **attributes):
    blocks = -(-k // block_size)
    zero_points = {
        None: None,
        "packed": Const(codes(n, -(-blocks * bits // 8))),
        "floats": Const(random(n, blocks, low=0, high=2**bits)),
    }[zero_points]
    operands = random(*rows, k), Const(codes(n, blocks, block_size * bits // 8)), scales(n, blocks), zero_points, *more
    return Microsoft("MatMulNBits", *operands, K=k, N=n, bits=bits, block_size=block_size, **attributes)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zero_points", [None, "packed"])
@pytest.mark.parametrize("k, n, block_size", [(48, 37, 16), (75, 5, 32), (20, 3, 128)])
def test_matmul_nbits(bits, zero_points, k, n, block_size):
    nbits(k, n, bits, block_size, zero_points).agrees(wrt=[0])


def test_matmul_nbits_with_float_zero_points_and_a_bias():
    nbits(48, 37, 4, 16, "floats", None, random(37), fixed=True).agrees()


@pytest.mark.parametrize("zero_points", [None, "floats"])
def test_matmul_nbits_with_chosen_blocks(zero_points):
    """With packed zero points, ONNX Runtime's result is not the formula's."""
    nbits(64, 8, 4, 16, zero_points, Const(np.int32(np.arange(64) * 7 % 4))).agrees(wrt=[0])


def test_chosen_blocks_read_packed_zero_points_as_floats():
    a, b, scale, packed = random(3, 64), Const(codes(8, 4, 8)), scales(8, 4), codes(8, 2)
    floats = np.stack([packed & 15, packed >> 4], -1).reshape(8, 4).astype(np.float32)
    chosen, attributes = Const(np.int32(np.arange(64) * 7 % 4)), {"K": 64, "N": 8, "block_size": 16}
    expected = Microsoft("MatMulNBits", a, b, scale, Const(floats), chosen, **attributes).reference()
    Microsoft("MatMulNBits", a, b, scale, Const(packed), chosen, **attributes).check_values(*expected)


def test_matmul_nbits_in_halves():
    a, b, scale = random(3, 64, dtype=np.float16), Const(codes(9, 2, 16)), Const(random(9, 2, dtype=np.float16) / 50)
    case = Microsoft("MatMulNBits", a, b, scale, K=64, N=9, block_size=32)
    case.check(*case.reference(), wrt=[0])


def test_matmul_nbits_with_flat_parameters():
    operands = random(3, 48), Const(codes(5, 3, 8)), scales(15), Const(codes(10))
    Microsoft("MatMulNBits", *operands, K=48, N=5, block_size=16).agrees(wrt=[0])


def test_matmul_nbits_rounds_activations_only_if_it_may():
    case = nbits(256, 40, 4, 32, accuracy_level=4)
    (rounded,), (exact,) = case.reference(), case.run(options={"quantized": {"activations": "float32"}})
    assert_close(case.run(device="cpu")[0], rounded)
    assert 1e-4 < np.abs(rounded - exact).max() < 0.05


def test_matmul_nbits_without_weights():
    operands = random(3, 32), Const(codes(0, 2, 8)), scales(0, 2), None, None, Const(random(5))
    Microsoft("MatMulNBits", *operands, K=32, N=5, block_size=16).agrees(wrt=[5])


def test_weights_that_do_not_fit_are_named():
    a, b, scale, attributes = random(3, 48), Const(codes(5, 3, 8)), scales(5, 3), {"K": 48, "N": 5, "block_size": 16}

    def refuses(words, *operands, **changes):
        Microsoft("MatMulNBits", *operands, **attributes | changes).refuses("MatMulNBits", *words)

    refuses(["B", "[5, 3, 8]", "[6, 3, 8]"], a, b, scale, N=6)
    refuses(["B", "[5, 3, 16]"], a, b, scale, bits=8)
    refuses(["scales", "[5, 2]"], a, b, scales(5, 2))
    refuses(["zero_points", "[5, 3]", "[5, 2]"], a, b, scale, Const(codes(5, 3)))
    refuses(["bias"], a, b, scale, None, None, Const(random(4)))
    refuses(["47", "48"], a[:, 1:], b, scale)
    refuses(["bits", "5"], a, b, scale, bits=5)
    refuses(["block_size", "24"], a, b, scale, block_size=24)
    refuses(["weight_prepacked"], a, b, scale, weight_prepacked=1)
    refuses(["3"], a, b, scale, None, Const(np.full(48, 3, np.int32)))
    refuses([], a, codes(5, 2, 8), scale)
    bnb4 = attributes | {"quant_type": 1}
    Microsoft("MatMulBnb4", a, Const(codes(119)), scales(15), **bnb4).refuses("B", "120")
    Microsoft("MatMulBnb4", a, Const(codes(120)), scales(14), **bnb4).refuses("absmax", "15")
    table = Const(codes(5, 16)), [0]
    Microsoft("GatherBlockQuantized", *table, scales(5, 1), block_size=16).refuses("scales", "[5, 2]")
    Microsoft("GatherBlockQuantized", *table, scales(5, 2), Const(codes(5, 2)), block_size=16).refuses("zero_points")
    Microsoft("DynamicQuantizeMatMul", a, weights(48, 5), scales(4)).refuses("b_scale", "5 columns")


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize("k, n, block_size", [(64, 37, 32), (48, 5, 64), (20, 7, 16), (7, 5, 16)])
def test_matmul_bnb4(quant_type, k, n, block_size):
    operands = Const(codes(-(-n * k // 2))), Const(random(-(-n * k // block_size)))
    attributes = {"K": k, "N": n, "block_size": block_size, "quant_type": quant_type}
    Microsoft("MatMulBnb4", random(2, 3, k), *operands, **attributes).agrees(wrt=[0])
    # ONNX Runtime's CPU kernel gets transB = 0 wrong, so it only tells the weights.
    (floats,), a = (
        Microsoft("MatMulBnb4", np.eye(k, dtype=np.float32), *operands, **attributes).reference(),
        random(3, n),
    )
    Microsoft("MatMulBnb4", a, *operands, transB=0, training_mode=1, **attributes).check(a @ floats.T, wrt=[0])


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_gather_of_packed_codes(bits, has_zero_points):
    zero_points = Const(codes(7, -(-3 * bits // 8))) if has_zero_points else None
    operands = Const(codes(7, 6 * bits)), [[0, 6], [-2, 3], [7, -8]], scales(7, 3), zero_points
    Microsoft("GatherBlockQuantized", *operands, bits=bits, block_size=16).agrees()


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn])
@pytest.mark.parametrize("gather_axis, quantize_axis", [(0, 2), (1, 1), (-1, 1)])
def test_gather_along_any_axes(dtype, gather_axis, quantize_axis):
    shape, blocks = (3, 20, 34), [3, 20, 34]
    blocks[quantize_axis] = -(-blocks[quantize_axis] // 16)
    zero_points = Const(random(*blocks, low=0, high=7).astype(dtype)) if "int" in dtype.__name__ else None
    operands = Const(random(*shape, low=0, high=7).astype(dtype)), np.int32([2, -1]), scales(*blocks), zero_points
    case = Microsoft(
        "GatherBlockQuantized", *operands, gather_axis=gather_axis, quantize_axis=quantize_axis, block_size=16
    )
    case.check(*case.reference(), wrt=[2])


def test_gather_with_one_scale():
    table = Const(random(5, 40).astype(ml_dtypes.float8_e4m3fn))
    case = Microsoft("GatherBlockQuantized", table, [4, 1], scales(1, 1), block_size=0)
    case.check(*case.reference(), wrt=[2])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("columns", [(), (19,)])
@pytest.mark.parametrize("has_options", [False, True])
def test_products_of_bytes_as_floats(dtype, columns, has_options):
    b, scale = weights(37, 19, dtype=dtype), scales(*columns)
    a_zero, b_zero, bias = (codes(), weights(*columns, dtype=dtype), random(19)) if has_options else [None] * 3
    Microsoft("DynamicQuantizeMatMul", random(2, 3, 37), b, scale, b_zero, bias).agrees(wrt=[])
    Microsoft("MatMulIntegerToFloat", codes(2, 3, 37), b, np.float32(0.01), scale, a_zero, b_zero, bias).agrees(wrt=[])


def test_the_gradient_passes_through_dynamic_quantization():
    b, scale, zero, dy = weights(37, 19), scales(19), weights(19), random(3, 19)
    (found,) = Microsoft("DynamicQuantizeMatMul", random(3, 37), b, scale, zero).gradients(dy, wrt=[0])
    assert_close(found, dy @ ((b.value.astype(float) - zero.value) * scale.value).T)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("transposed, columns, c_shape", [(0, (), None), (1, (19,), (19,)), (0, (19,), (5, 1))])
def test_qgemm(dtype, transposed, columns, c_shape):
    a, b = codes(5, 37, dtype=dtype), weights(37, 19).value
    a, b = (a.T.copy(), b.T.copy()) if transposed else (a, b)
    c = c_shape and Const(random(*c_shape, dtype=np.int32, low=-9000, high=9000))
    operands = a, scales(), Const(dtype(7)), Const(b), scales(*columns), weights(*columns), c
    attributes = {"transA": transposed, "transB": transposed, "alpha": 0.5}
    Microsoft("QGemm", *operands, **attributes).agrees(wrt=[])
    Microsoft("QGemm", *operands, Const(0.1), Const(dtype(9)), **attributes).agrees_within_a_step()


@pytest.mark.parametrize("direction, count, per_channel", [("forward", 1, False), ("bidirectional", 2, True)])
def test_dynamic_quantize_lstm(direction, count, per_channel):
    shape = (count, 16) if per_channel else (count,)
    w, r, parameters = weights(count, 5, 16), weights(count, 4, 16), [scales(*shape), Const(np.zeros(shape, np.int8))]
    x, others = random(3, 2, 5), [random(count, 32), np.int32([3, 2]), *random(2, count, 2, 4) / 2, random(count, 12)]
    attributes = {"hidden_size": 4, "direction": direction, "outputs": 3}
    case = Microsoft("DynamicQuantizeLSTM", x, w, r, *others, *parameters, *parameters, **attributes)
    floats = [codes.value.transpose(0, 2, 1) * parameters[0].value.reshape(count, -1, 1) for codes in (w, r)]
    case.check(*Op("LSTM", x, *floats, *others, **attributes).run(), wrt=[0, 3, 5])
    # ONNX Runtime also rounds x and the state to 8 bits.
    assert_close(case.run(), case.reference(), 0.02)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
@pytest.mark.parametrize("axis, shape", [(None, ()), (0, (2,)), (-1, (5,))])
def test_quantize_and_dequantize(dtype, axis, shape):
    parameters = scales(*shape), Const(codes(*shape, dtype=dtype))
    Microsoft("QuantizeLinear", random(2, 3, 5), *parameters, axis=axis).agrees(wrt=[])
    Microsoft("DequantizeLinear", codes(2, 3, 5, dtype=dtype), *parameters, axis=axis).agrees(wrt=[])


def quantization(dtype, scale=None):
    scale = random(low=0.02, high=0.04) if scale is None else np.float32(scale)
    return Const(scale), Const(codes(dtype=dtype) // 2)


def operand(dtype, *shape):
    return codes(*shape, dtype=dtype), *quantization(dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
class TestQLinear:
    @pytest.mark.parametrize("op", ["QLinearAdd", "QLinearMul"])
    @pytest.mark.parametrize("shape", [(2, 3, 37), (3, 1), ()])
    def test_arithmetic(self, dtype, op, shape):
        operands = *operand(dtype, 2, 3, 37), *operand(dtype, *shape), *quantization(dtype, 0.07)
        Microsoft(op, *operands).agrees_within_a_step()

    def test_absent_zero_points_are_0(self, dtype):
        (a, scale, _), b, zero = operand(dtype, 37), codes(37, dtype=dtype), Const(dtype(0))
        (expected,) = Microsoft("QLinearAdd", a, scale, zero, b, scale, zero, Const(0.07), zero).reference()
        assert_within_a_step(Microsoft("QLinearAdd", a, scale, None, b, scale, None, Const(0.07)).run()[0], expected)

    @pytest.mark.parametrize(
        "op, scale, attributes",
        [
            ("QLinearSigmoid", 1 / 256, {}),
            ("QLinearLeakyRelu", 0.031, {"alpha": 0.2}),
            ("QLinearSoftmax", 1 / 256, {"opset": 13, "axis": 1}),
            ("QLinearSoftmax", 1 / 256, {"opset": 11, "axis": 2}),
            ("QLinearGlobalAveragePool", 0.01, {}),
            ("QLinearGlobalAveragePool", 0.01, {"channels_last": 1}),
            ("QLinearAveragePool", 0.02, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}),
            ("QLinearAveragePool", 0.02, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "count_include_pad": 1}),
            (
                "QLinearAveragePool",
                0.02,
                {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1, "channels_last": 1},
            ),
            ("QLinearAveragePool", 0.02, {"kernel_shape": [2, 3], "auto_pad": "SAME_UPPER"}),
        ],
    )
    def test_one_operand(self, dtype, op, scale, attributes):
        attributes = dict(attributes)
        opset = attributes.pop("opset", None)
        case = Microsoft(op, *operand(dtype, 2, 19, 5, 6), *quantization(dtype, scale), **attributes)
        if opset:
            case.model.graph.node[0].attribute.add(name="opset", type="INT", i=opset)
        case.agrees_within_a_step()

    def test_reduce_mean(self, dtype):
        """ONNX Runtime has only its schema."""
        x, scale, zero = operand(dtype, 2, 19, 5)
        case = Microsoft("QLinearReduceMean", x, scale, zero, Const(0.05), axes=[0, -1], keepdims=0)
        expected = np.rint((x.astype(float) - zero.value).mean((0, 2)) * scale.value / 0.05)
        assert_within_a_step(case.run()[0], expected.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype))

    def test_where(self, dtype):
        operands = random(2, 19) > 0, *operand(dtype, 2, 19), *operand(dtype, 19), *quantization(dtype)
        Microsoft("QLinearWhere", *operands).agrees_within_a_step()

    def test_concat(self, dtype):
        first = operand(dtype, 2, 19, 3)
        Microsoft("QLinearConcat", *first[1:], *first, *operand(dtype, 2, 5, 3), axis=-2).agrees_within_a_step()

    @pytest.mark.parametrize("channels_last", [0, 1])
    def test_conv(self, dtype, channels_last):
        filters = weights(6, 2, 3, 2), scales(6), Const(np.zeros(6, np.int8))
        bias = Const(random(6, dtype=np.int32, low=-999, high=999))
        operands = *operand(dtype, 2, 4, 5, 4), *filters, *quantization(dtype, 0.1), bias
        Microsoft(
            "QLinearConv", *operands, group=2, pads=[1, 0, 1, 1], channels_last=channels_last
        ).agrees_within_a_step()
