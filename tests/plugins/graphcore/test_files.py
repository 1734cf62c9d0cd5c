"""Where PopART's files depart from the format."""

import numpy as np
import onnx
import pytest

import tenon
from support import Const, Op, assert_close, parse, random


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.uint16, np.bool_, np.uint32])
@pytest.mark.parametrize("packed", [False, True])
def test_narrow_tensors_are_packed_only_in_its_files(dtype, packed):
    array = np.array([1, 0, 3, 100, 7]).astype(dtype)
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.helper.make_tensor("w", code, array.shape, array)
    model = parse("g () => (float y) { y = Identity(w) }")
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", code, array.shape))
    if packed:
        field, entry = (tensor.uint64_data, np.uint64) if dtype == np.uint32 else (tensor.int32_data, np.int32)
        entries = 3 if dtype == np.float16 else 5
        field[:] = np.frombuffer(array.tobytes().ljust(entries * entry().itemsize, b"\0"), entry)
        model.metadata_props.add(key="__debug_id/input/w", value="1")
    model.graph.initializer.append(tensor)
    assert_close(tenon.InferenceSession(model).run(None, {})[0], array, 0)


def test_a_file_that_imports_no_default_domain_has_opset_11():
    model = parse("g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax(x) }")
    del model.opset_import[:]
    x = random(2, 3, 4)
    # Before opset 13, Softmax takes all the axes from 1 on as one.
    assert_close(tenon.InferenceSession(model).run(None, {"x": x})[0], np.exp(x) / np.exp(x).sum((1, 2), keepdims=True))


# Standard ops, as PopART writes them

MARKED = {"__debug_info_id": 1}


def test_unsigned_indices_and_narrow_shapes():
    x = random(4, 6)
    Op("Gather", x, np.uint32([3, 0])).check(x[[3, 0]])
    Op("Reshape", x, np.int32([3, 8])).check(x.reshape(3, 8))


def test_float16_beside_float32():
    x = random(2, 3, 4, dtype=np.float16)
    Op("Mul", x, np.float32([0.5]), fixed=True).check_values(x / 2)
    scale, bias, mean, variance = random(3, 1, dtype=np.float16), random(3, 1), random(3, 1), 1 + random(3, 1) ** 2
    case = Op("BatchNormalization", x, *(each[:, 0] for each in (scale, bias, mean, variance)))
    case.check_values((x.astype(float) - mean) / np.sqrt(variance + 1e-5) * scale + bias)


def test_resize_as_pytorch_does():
    x = random(1, 1, 3, 5)
    case = Op("Resize", x, None, Const(np.float32([1, 1, 1.2, 1.7])), nearest_mode="pytorch")
    case.check(x[..., (np.arange(8) / 1.7).astype(int)], wrt=[0])


def test_conv_transpose_cuts_the_other_end():
    x, w = random(1, 1, 3), random(1, 1, 2)
    whole = np.convolve(x[0, 0], w[0, 0])[None, None]
    Op("ConvTranspose", x, w, output_shape=[3]).check(whole[..., 1:])
    Op("ConvTranspose", x, w, output_shape=[3], **MARKED).check(whole[..., :-1])


def test_integer_operands():
    x = np.int32([[3, -4], [5, 6]])
    Op("ai.graphcore.Scale", x, scale=2.0).check_values(2 * x)
    Op("ai.graphcore.IdentityLoss", x, reduction="Sum").check_values(np.int32(10))
    Op("ai.graphcore.L1", x, reduction="Sum", **{"lambda": 2.0}).check_values(np.int32(36))


def test_bucketize_puts_nan_last():
    Op("ai.graphcore.Bucketize", np.float32([np.nan, 1.5]), np.float32([1, 2])).check_values(np.int32([2, 1]))
