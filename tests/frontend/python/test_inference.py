import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest

import tenon
from support import BUILD, Op, assert_close, parse, random

MODEL = parse(
    "g (float[N, 3] x) => (float[N, 3] negated, float[?, 3] squared) { negated = Neg(x) squared = Mul(x, x) }"
)


@pytest.fixture
def session():
    return tenon.InferenceSession(MODEL)


def test_ways_to_give_a_model(tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    (tmp_path / "s.yaml").write_text("model: m.onnx")
    x = random(2, 3)
    for source in (MODEL.SerializeToString(), tmp_path / "m.onnx", str(tmp_path / "m.onnx"), tmp_path / "s.yaml"):
        assert_close(tenon.InferenceSession(source, threads=1).run(["squared", "negated"], {"x": x}), [x * x, -x])


def test_descriptions(session):
    described = [(value.name, value.type, value.shape) for value in session.get_inputs() + session.get_outputs()]
    assert described[:2] == [("x", "tensor(float)", ["N", 3]), ("negated", "tensor(float)", ["N", 3])]


def test_providers():
    with pytest.warns(UserWarning, match="TensorrtExecutionProvider"):
        session = tenon.InferenceSession(MODEL, providers=["TensorrtExecutionProvider", "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_ways_to_give_an_array(session):
    x = random(4, 3)
    unaligned = np.frombuffer(b" " + x.tobytes(), np.float32, offset=1).reshape(4, 3)
    strided = np.repeat(x, 2, axis=0)[::2]
    for given in (np.asfortranarray(x), x.astype(">f4"), unaligned, strided, x.tolist(), OnlyDLPack(x)):
        assert_close(session.run(None, {"x": given})[0], -x, 0)


@pytest.mark.parametrize(
    "dtype",
    [np.bool_, np.longlong, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, ml_dtypes.uint2],
)
def test_element_types(dtype):
    x = np.array([1, 0, 1]).astype(dtype)
    assert_close(Op("Identity", x).run()[0], x, 0)


def test_sequences_and_optionals():
    session = tenon.InferenceSession(
        parse("g (optional(seq(float[N])) x) => (optional(seq(float[N])) y) { y = Identity(x) }")
    )
    items = [random(2), random(3)]
    assert session.get_inputs()[0].type == "optional(seq(tensor(float)))"
    assert_close(session.run(None, {"x": items})[0], items)
    assert session.run(None, {"x": []}) == [[]]
    assert session.run(None, {"x": None}) == [None]


def test_outputs_are_the_callers_own():
    text = "g (float[2] x) => (float[2] x, float[2] c, float[2] y) <float[2] c = {1, 2}> { y = Neg(x) }"
    session, x = tenon.InferenceSession(parse(text)), np.array([3, 4], np.float32)
    for output in session.run(None, {"x": x}):
        output[:] = 0
    kept = session.run(None, {"x": x})
    session.run(None, {"x": x * 2})
    del session
    gc.collect()
    assert_close(kept, [[3, 4], [1, 2], [-3, -4]])


@pytest.mark.parametrize(
    ("names", "feed", "words"),
    [
        (None, {}, "'x'"),
        (None, {"z": random(1, 3)}, "'z'"),
        (None, {"x": np.zeros((1, 3))}, "'x'.*float64"),
        (None, {"x": random(3)}, "'x'"),
        (None, {"x": None}, "'x'"),
        (None, {"x": np.array(["a"])}, "'x'.*str"),
        (None, {"x": [[1], [2, 3]]}, "'x' is not an array"),
        (None, [random(1, 3)], "mapping"),
        (["negate"], {"x": random(1, 3)}, "'negated'"),
    ],
)
def test_mistakes_leave_the_session_usable(session, names, feed, words):
    with pytest.raises(tenon.Error, match=words):
        session.run(names, feed)
    assert_close(session.run(None, {"x": [[1, 2, 3]]})[0], [[-1, -2, -3]])


def test_keywords_are_checked():
    with pytest.raises(tenon.Error, match="'threads'"):
        tenon.InferenceSession(MODEL, thread=2)
    with pytest.raises(tenon.Error, match="threads.*many"):
        tenon.InferenceSession(MODEL, threads="many")
    with pytest.raises(tenon.Error, match="int"):
        tenon.InferenceSession(3)


def test_concurrent_calls(session):
    inputs = [random(1 + i % 7 * 500, 3) for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda x: session.run(None, {"x": x})[1], inputs)), [x * x for x in inputs], 0)


def test_backend_runs_a_node():
    x = random(2, 3)
    assert_close(tenon.backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [x])[0], -x)
    assert tenon.backend.supports_device("CPU") and not tenon.backend.supports_device("ABACUS")


@pytest.mark.parametrize("order", ["tenon, onnx, onnxruntime", "onnxruntime, onnx, tenon"])
def test_it_shares_a_process_with_other_copies_of_protobuf(tmp_path, order):
    onnx.save(MODEL, tmp_path / "m.onnx")
    script = f"import {order}; print(tenon.InferenceSession(onnx.load('m.onnx')).run(None, {{'x': [[1, 2, 3]]}})[0])"
    environment = os.environ | {"PYTHONPATH": str(BUILD / "python")}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert printed == "[[-1. -2. -3.]]\n"
