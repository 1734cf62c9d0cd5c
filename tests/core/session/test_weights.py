"""Weights are held once: in their file, or in the one form that kernels want."""

import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import tenon
from support import assert_close, random
from support.training import with_weights

MODEL = (
    """g (int64[N] i) => (y, raw) { rows = Gather(table, i)  p = MatMul(rows, w)  y = Add(p, b)  raw = Identity(b) }"""
)


def save(model, file, shift=0, **keywords):
    """`shift` moves the embedded weights to another alignment."""
    model.producer_name = "x" * (1 + shift)
    onnx.save(model, file, **keywords)
    return file


def weights():
    return {"table": random(4000, 64), "w": random(64, 5000), "b": random(5000)}


def expected(values, rows):
    return [values["table"][rows].astype(float) @ values["w"] + values["b"], values["b"]]


@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize("optimize", [True, False])
def test_weights_at_any_address(tmp_path, shift, optimize):
    values = weights()
    file = save(with_weights(MODEL, **values), tmp_path / "m.onnx", shift)
    assert_close(
        tenon.InferenceSession(file, optimize=optimize).run(None, {"i": [0, 3999]}), expected(values, [0, 3999])
    )
    trainer = tenon.TrainingSession(file, loss={"type": "mse", "output": "y", "target": "t"}, trainable=["w"])
    assert_close(trainer.run(None, {"i": [7]}), expected(values, [7]))


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("harm", ["truncate", "overwrite", "remove"])
def test_a_file_may_change_under_a_session_and_its_forked_child(tmp_path, external, harm):
    values = weights()
    file = save(with_weights(MODEL, **values), tmp_path / "m.onnx", save_as_external_data=external, location="data")
    session, victim = tenon.InferenceSession(file), tmp_path / ("data" if external else "m.onnx")
    before = session.run(None, {"i": [3999]})
    (wait, go), (hear, tell) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        os.write(tell, b"!")
        os.read(wait, 1)
        os._exit(0 if np.array_equal(session.run(None, {"i": [3999]})[0], before[0]) else 1)
    os.read(hear, 1)
    if harm == "remove":
        victim.unlink()
    else:
        victim.write_bytes(bytes(victim.stat().st_size if harm == "overwrite" else 0))
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0
    assert_close(session.run(None, {"i": [3999, 2000]}), expected(values, [3999, 2000]))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rows", [1, 2, 3, 40])
@pytest.mark.parametrize("transposed", [0, 1])
def test_products_with_weights_of_16_bits(dtype, rows, transposed):
    name = "float16" if dtype is np.float16 else "bfloat16"
    x, w, b = random(rows, 401), (random(401, 333) / 20).astype(dtype), random(333).astype(dtype)
    w[0, 0] = np.inf
    text = f"""g ({name}[N, 401] x) => (y) {{ p = Gemm <transB = {transposed}> (x, w, b)  y = Cast <to = 1> (p) }}"""
    x = x.astype(dtype)
    session = tenon.InferenceSession(with_weights(text, w=w.T.copy() if transposed else w, b=b))
    assert_close(session.run(None, {"x": x}), [x.astype(float) @ w.astype(float) + b.astype(float)])


def test_a_loop_reads_a_weight_that_is_widened_outside_it():
    x, w = random(1, 64), (random(64, 64) / 8).astype(np.float16)
    text = """g (float[1, 64] x, int64 trips) => (y) { wide = Cast <to = 1> (w)  turned = Transpose(wide)
        y = Loop(trips, , x) <body = h (int64 i, bool on, float[] a) => (bool on, float[] b) { b = MatMul(a, turned) }>
    }"""
    found = tenon.InferenceSession(with_weights(text, w=w)).run(None, {"x": x, "trips": 2})
    assert_close(found, [x @ w.T.astype(float) @ w.T.astype(float)])


MEASURE = """
import re, sys, numpy, tenon
def mebibytes(key): return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
feed = {"i": numpy.arange(3)}
tenon.InferenceSession(sys.argv[2]).run(None, feed)
start = mebibytes("VmRSS")
if sys.argv[3] == "infer":
    session = tenon.InferenceSession(sys.argv[1])
    session.run(None, feed)
    print(mebibytes("VmHWM") - start)
else:
    loss = {"type": "mse", "output": "y", "target": "t"}
    session = tenon.TrainingSession(sys.argv[1], loss=loss, trainable=["b"], optimizer="sgd")
    batch = feed | {"t": session.run(None, feed)[0]}
    session.evaluate(batch), session.step(batch)
    print(mebibytes("RssAnon") - start)
"""


@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="a sanitizer keeps freed memory")
@pytest.mark.parametrize(("dtype", "use"), [(np.float32, "infer"), (np.float16, "infer"), (np.float32, "train")])
def test_memory_is_that_of_the_matrices_once(tmp_path, dtype, use):
    def chain(file, width):
        products = " ".join(f"h{k + 1} = MatMul(h{k}, w{k})" for k in range(16))
        values = {f"w{k}": (random(width, width) / width).astype(dtype) for k in range(16)}
        text = f"g (int64[N] i) => (y) {{ h0 = Gather(table, i) {products} y = Add(h16, b) }}"
        return save(
            with_weights(text, table=random(16 * width, width).astype(dtype), b=random(width).astype(dtype), **values),
            file,
        )

    command = [
        sys.executable,
        "-c",
        MEASURE,
        chain(tmp_path / "large.onnx", 1024),
        chain(tmp_path / "small.onnx", 8),
        use,
    ]
    environment = os.environ | {"PYTHONPATH": str(Path(tenon.__file__).parents[1])}
    matrices = 16 * np.dtype(dtype).itemsize
    assert float(subprocess.run(command, check=True, capture_output=True, env=environment).stdout) < 1.4 * matrices
