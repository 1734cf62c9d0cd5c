"""What ONNX Runtime's quantizers write stays quantized, gives its results, and can be trained through."""

import json

import numpy as np
import onnx
import pytest

import tenon
from support import Text, assert_close, cli, random
from support.microsoft import run_in_onnxruntime
from support.training import with_weights

quantization = pytest.importorskip("onnxruntime.quantization")

IMAGE_NETWORK = """g (float[2, 3, 16, 16] x) => (float[2, 10] y) {
    stem = Conv <pads = [1, 1, 1, 1]> (x, w0, b0)
    active = Relu(stem)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
    spread = Conv <group = 24, pads = [1, 1, 1, 1]> (pooled, w1, b1)
    mixed = Conv(spread, w2)
    sum = Add(mixed, pooled)
    both = Concat <axis = 1> (sum, spread)
    smaller = AveragePool <kernel_shape = [2, 2]> (both)
    means = GlobalAveragePool(smaller)
    flat = Flatten(means)
    y = Gemm <transB = 1> (flat, w3, b3)
}"""
TEXT_NETWORK = """g (int64[2, 5] x) => (float[2, 5, 40] y) {
    rows = Gather(table, x)
    shifted = Add(rows, shift)
    first = MatMul(shifted, w0)
    active = Tanh(first)
    y = MatMul(active, w1)
}"""
FLOAT_PRODUCTS = {"MatMul", "FusedMatMul", "PackedConv", "ChannelsLastConv"}


def save(text, path, **shapes):
    weights = {name: random(*shape) / np.float32(np.prod(shape[1:]) ** 0.5) for name, shape in shapes.items()}
    model = with_weights(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    del model.opset_import[1:]
    model.opset_import[0].version = 21
    onnx.save(model, path)
    return path


def ops_that_run(path, feed):
    np.savez(path.with_suffix(".npz"), **feed)
    cli("bench", path, "-i", path.with_suffix(".npz"), "--seconds=0.01", "--profile", path.with_suffix(".json"))
    return {
        event["name"].rpartition(".")[2] for event in json.loads(path.with_suffix(".json").read_text())["traceEvents"]
    }


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.left = [feed]

    def get_next(self):
        return self.left.pop() if self.left else None


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("activations", ["QUInt8", "QInt8"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_an_image_network_stays_in_bytes(tmp_path, form, activations, per_channel):
    shapes = {"w0": (24, 3, 3, 3), "b0": (24,), "w1": (24, 1, 3, 3), "b1": (24,), "w2": (24, 24, 1, 1)}
    given, path = save(IMAGE_NETWORK, tmp_path / "float.onnx", **shapes, w3=(10, 48), b3=(10,)), tmp_path / "bytes.onnx"
    feed = {"x": random(2, 3, 16, 16)}
    options = {"activation_type": quantization.QuantType[activations], "per_channel": per_channel, "reduce_range": True}
    quantization.quantize_static(given, path, Samples(feed), quantization.QuantFormat[form], **options)
    model = onnx.load(path)
    (y,) = Text(model, **feed).run()
    # The means of four codes are often ties, which ONNX Runtime breaks by its rounding errors.
    step = next(onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer if tensor.name == "y_scale")
    assert np.rint(np.abs(y - run_in_onnxruntime(model, feed)[0]) / step).max() <= 1
    ran = ops_that_run(path, feed)
    assert {"QuantizedConv", "QuantizedPool", "QuantizedArithmetic", "QuantizedMatMul"} <= ran
    assert not ran & (FLOAT_PRODUCTS | {"ChannelsLastMaxPool", "ChannelsLastAveragePool", "ReduceMean", "Add", "Cast"})


def quantize_text(given, path, how):
    if how == "dynamic":
        return quantization.quantize_dynamic(given, path, reduce_range=True, per_channel=True)
    if how == "bnb4":
        quantizer = pytest.importorskip("onnxruntime.quantization.matmul_bnb4_quantizer").MatMulBnb4Quantizer(
            onnx.load(given), 1, 32
        )
    else:
        module = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
        ops = ("MatMul", "Gather") if how == "QOperator" else ("MatMul",)
        options = {"block_size": 32, "quant_format": quantization.QuantFormat[how], "op_types_to_quantize": ops}
        quantizer = module.MatMulNBitsQuantizer(onnx.load(given), **options)
    quantizer.process()
    return quantizer.model.save_model_to_file(str(path), False)


@pytest.mark.parametrize("how", ["dynamic", "QOperator", "QDQ", "bnb4"])
def test_a_text_network_stays_quantized_and_trains(tmp_path, how):
    given = save(TEXT_NETWORK, tmp_path / "float.onnx", table=(50, 64), shift=(64,), w0=(64, 96), w1=(96, 40))
    path, feed = tmp_path / "quantized.onnx", {"x": random(2, 5, dtype=np.int64, low=0, high=50)}
    quantize_text(given, path, how)
    model = onnx.load(path)
    assert_close(Text(model, **feed).run(), run_in_onnxruntime(model, feed), 1e-3)
    assert not ops_that_run(path, feed) & FLOAT_PRODUCTS

    batch = feed | {"target": random(2, 5, 40)}
    recipe = {
        "loss": {"type": "mse", "output": "y", "target": "target"},
        "trainable": ["shift"],
        "optimizer": {"type": "sgd", "lr": 0.1},
    }
    found, plain, exact = (
        tenon.TrainingSession(file, optimize=optimize, **recipe).gradients(batch)["shift"]
        for file, optimize in [(path, True), (path, False), (given, True)]
    )
    assert_close(found, plain)
    assert relative_error(found, exact) < 0.3


@pytest.mark.parametrize("product", ["MatMul(x, w)", "Gemm(x, w)"])
def test_weights_of_a_float16_model_stay_quantized(tmp_path, product):
    text = f"""g (float16[3, 64] x) => (float16[3, 40] y) {{
        w = DequantizeLinear <axis = 0, block_size = 32> (codes, scales)
        y = {product}
    }}"""
    codes, scales = random(64, 40, dtype=np.int8, low=-99, high=99), random(2, 40, dtype=np.float16) / 500
    model, x = with_weights(text, codes=codes, scales=scales), random(3, 64, dtype=np.float16)
    Text(model, x=x).check_values(x @ (codes * scales.astype(float).repeat(32, 0)))
    onnx.save(model, tmp_path / "halves.onnx")
    assert "PackedDequantizeMatMul" in ops_that_run(tmp_path / "halves.onnx", {"x": x})
