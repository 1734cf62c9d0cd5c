"""Where PopART's files depart from the format."""

import numpy as np
import onnx
import pytest

import tenon
from support import assert_close, parse, random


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
