"""tenon.onnxruntime does what onnxruntime does: each test runs on both."""

import subprocess
import sys
import threading

import numpy as np
import onnx
import onnxruntime
import pytest

import tenon
import tenon.onnxruntime
from support import BUILD, assert_close, parse, random

W = np.float32([[1, 2], [3, 4], [5, 6]])


def serialized(text):
    model = parse(text, opset=21)
    model.ir_version, model.producer_name, model.model_version = 10, "maker", 7
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    return model.SerializeToString()


MODEL = serialized("g (float[N, 3] x) => (float[N, 2] y) <float[3, 2] w = {1, 2, 3, 4, 5, 6}> { y = MatMul(x, w) }")


@pytest.fixture(params=[onnxruntime, tenon.onnxruntime], ids=["onnxruntime", "tenon"])
def ort(request):
    return request.param


@pytest.mark.filterwarnings("ignore")
def test_a_session_with_all_its_arguments(ort):
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [("CUDAExecutionProvider", {"device_id": 99}), "CPUExecutionProvider"]
    session = ort.InferenceSession(MODEL, sess_options=options, providers=providers)
    x = random(4, 3)
    assert_close(session.run(None, {"x": x})[0], x @ W)
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert "CPUExecutionProvider" in ort.get_available_providers()
    assert [(each.name, each.shape, each.type) for each in session.get_inputs()] == [("x", ["N", 3], "tensor(float)")]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.graph_name, meta.version) == ("maker", "g", 7)
    assert meta.custom_metadata_map == {"character": "a\nb"}


def test_values_and_bindings(ort):
    session, x, y = ort.InferenceSession(MODEL), random(4, 3), np.zeros((4, 2), np.float32)
    value = ort.OrtValue.ortvalue_from_numpy(x)
    assert (value.shape(), value.data_type(), value.device_name()) == ([4, 3], "tensor(float)", "cpu")
    assert_close(session.run_with_ort_values(["y"], {"x": value})[0].numpy(), x @ W)
    assert_close(session.run(["y"], {"x": value})[0], x @ W)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    value.update_inplace(np.ones((4, 3), np.float32))
    session.run_with_iobinding(binding)
    assert y.tolist() == binding.copy_outputs_to_cpu()[0].tolist() == [[9, 12]] * 4


def test_an_initializer_is_replaced(ort):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(-W)
    options.add_initializer("w", value)
    assert_close(ort.InferenceSession(MODEL, options).run(None, {"x": np.eye(3, dtype=np.float32)})[0], -W)


def test_exceptions(ort, tmp_path):
    errors, session = ort.capi.onnxruntime_pybind11_state, ort.InferenceSession(MODEL)
    for feed in ({"x": random(2, 4)}, {"x": np.zeros((2, 3))}, {"x": random(2, 3), "z": random(1)}):
        with pytest.raises(errors.InvalidArgument):
            session.run(None, feed)
    with pytest.raises(ValueError, match="x"):
        session.run(None, {})
    with pytest.raises(errors.NoSuchFile):
        ort.InferenceSession(str(tmp_path / "absent.onnx"))
    with pytest.raises(errors.InvalidProtobuf):
        ort.InferenceSession(b"no model")


def test_another_thread_terminates_a_run(ort):
    endless = serialized("""g (float x, bool on) => (float y) { y = Loop("", on, x)
        <body = again (int64 i, bool go, float a) => (bool more, float b) { more = Identity(go)  b = Sin(a) }> }""")
    session, options = ort.InferenceSession(endless), ort.RunOptions()
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="terminate|interrupted"):
        session.run(None, {"x": np.array(1, np.float32), "on": np.array(True)}, options)


def run_python(code, folder):
    (folder / "model.onnx").write_bytes(MODEL)
    start = f"import sys; sys.path.insert(0, {str(BUILD / 'python')!r}); import tenon.onnxruntime\n"
    return subprocess.run([sys.executable, "-c", start + code], cwd=folder, check=True, capture_output=True, text=True)


def test_install(tmp_path):
    code = """tenon.onnxruntime.install()
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
import onnxruntime
print(onnxruntime.InferenceSession is tenon.onnxruntime.InferenceSession, issubclass(Fail, tenon.Error))"""
    assert run_python(code, tmp_path).stdout == "True True\n"


@pytest.mark.parametrize("threads", [1, 3])
def test_thread_counts_take_effect(threads, tmp_path):
    code = f"""import os, numpy as np
x, options = np.ones((1 << 20, 3), np.float32), tenon.onnxruntime.SessionOptions()
options.intra_op_num_threads = {threads}
before = len(os.listdir("/proc/self/task"))
session = tenon.onnxruntime.InferenceSession("model.onnx", options)
session.run(None, dict(x=x))
print(len(os.listdir("/proc/self/task")) - before + 1)"""
    assert int(run_python(code, tmp_path).stdout) == threads


def test_tenons_own_session_passes_over_an_absent_device():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        providers = [("CUDAExecutionProvider", {"device_id": 99}), "CPUExecutionProvider"]
        assert tenon.InferenceSession(MODEL, providers=providers).get_providers() == ["CPUExecutionProvider"]
