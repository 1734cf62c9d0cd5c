"""What the CUDA pack does besides computing. These run under tests/gpu/stand-in, whose counters they read."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

import tenon
from support import Const, Op, Text, assert_close, in_bf16, random
from support.command import TENON
from support.training import CROSS_ENTROPY, LINEAR, cut, reference_sgd, samples, weights_of, with_weights

pytestmark = pytest.mark.skipif("STAND_IN" not in os.environ, reason="needs tests/gpu/stand-in")
CUDA = {"device": "cuda", "fallback": "error"}


@pytest.fixture(scope="module")
def driver():
    library = ctypes.CDLL("libcuda.so.1")
    library.stand_in_counter.restype = ctypes.c_long
    return library


@pytest.fixture
def counting(driver):
    """counting(name) starts at 0, and gives a function that reads the counter."""

    def start(name):
        before = driver.stand_in_counter(name.encode())
        return lambda: driver.stand_in_counter(name.encode()) - before

    return start


def assert_trains_rightly():
    weights, batches = {"w": random(5, 3), "b": random(3)}, [samples(8) for _ in range(4)]
    optimizer = {"type": "sgd", "lr": 0.1}
    session = tenon.TrainingSession(with_weights(LINEAR, **weights), loss=CROSS_ENTROPY, optimizer=optimizer, **CUDA)
    expected, _ = reference_sgd(weights, [[batch] for batch in batches], [0.1] * 4)
    assert [session.step(batch) for batch in batches] == pytest.approx(expected, 1e-5)


def test_a_repeated_step_is_replayed(counting):
    replays = counting("replays")
    assert_trains_rightly()
    assert replays() > 0


def test_a_spoiled_capture_is_launched_directly(counting, monkeypatch):
    monkeypatch.setenv("STAND_IN_SPOILS_CAPTURES", "1")
    captures, replays = counting("captures"), counting("replays")
    assert_trains_rightly()
    assert captures() > 0 and replays() == 0


def test_the_callers_context_is_restored(driver):
    own, current = ctypes.c_void_p(), ctypes.c_void_p()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(own), 1)
    for context in (own, ctypes.c_void_p()):
        driver.cuCtxSetCurrent(context)
        assert_trains_rightly()
        driver.cuCtxGetCurrent(ctypes.byref(current))
        assert current.value == context.value


def test_a_body_uploads_its_captures_once(counting):
    model = """g (float[64] first, float[50, 64] xs, float[64, 64] w) => (float[64] last) {
        last = Scan <num_scan_inputs = 1, body = step (float[64] h, float[64] x) => (float[64] next) {
            mixed = MatMul(h, w)  next = Add(mixed, x) }> (first, xs) }"""
    first, xs, w = random(64), random(50, 64), random(64, 64) / 16
    uploaded = counting("uploaded bytes")
    (last,) = Text(model, first=first, xs=xs, w=w).run(**CUDA)
    for x in xs:
        first = first @ w + x
    assert_close(last, first, 1e-4)
    assert uploaded() < 3 * (w.nbytes + xs.nbytes)


@pytest.mark.parametrize("lack", ["support", "determinism"])
def test_a_convolution_that_cudnn_lacks(lack, counting, monkeypatch):
    monkeypatch.setenv("STAND_IN_CUDNN_LACKS", lack)
    case = Op("Conv", random(2, 6, 7, 9), random(4, 3, 3, 2), random(4), group=2, pads=[1] * 4)
    plain = counting("kernel convolve")
    (y,) = case.run(**CUDA)
    assert_close(y, case.run(device="cpu")[0], 1e-4)
    assert_close(case.gradients(y, **CUDA), case.gradients(y, device="cpu"), 1e-2)
    assert plain() > 0


def test_products_round_only_when_asked(counting):
    a, b = random(150, 130), random(130, 140)
    case = Op("MatMul", a, b)
    tf32, bf16 = counting("tf32 products"), counting("bf16 products")
    assert_close(case.run(**CUDA)[0], a @ b, 1e-4)
    assert (tf32(), bf16()) == (0, 0)
    assert 1e-4 < np.abs(case.run(**CUDA, options={"cuda": {"tf32": True}})[0] - a @ b).max() < 0.05
    assert_close(case.run(**CUDA, precision="bf16")[0], in_bf16(a) @ in_bf16(b), 1e-4)
    assert (tf32(), bf16()) == (1, 1)


def test_elementwise_ops_are_one_launch(counting):
    model = "g (float[9, 70] x, float[70] b) => (float[9, 70] y) { s = Add(x, b)  t = Tanh(s)  y = Mul(t, x) }"
    x, b = random(9, 70), random(70)
    chains, singles = counting("kernel chain"), counting("kernel elementwise")
    assert_close(Text(model, x=x, b=b).run(**CUDA)[0], np.tanh(x + b) * x)
    assert (chains(), singles()) == (1, 0)


def test_many_rows_of_one_index_are_summed_in_parallel(counting):
    rows = random(5000, 3)
    blocks = counting("kernel combine_blocks")
    (slopes,) = Op("Gather", random(4, 3), Const(np.full(5000, 2))).gradients(rows, **CUDA)
    assert_close(slopes, np.outer(np.arange(4) == 2, rows.astype(float).sum(axis=0)), 1e-3)
    assert blocks() > 0


def test_nvrtc_is_found_under_cuda_home(project, tmp_path):
    """The loader's path then has only the driver, as after NVIDIA's own installer."""
    folder = tmp_path / "driver"
    folder.mkdir()
    (folder / "libcuda.so.1").symlink_to(f"{os.environ['STAND_IN']}/libcuda.so.1")
    (tmp_path / "lib64").symlink_to(os.environ["STAND_IN"])
    places = {"LD_LIBRARY_PATH": folder, "CUDA_HOME": tmp_path, "XDG_CACHE_HOME": tmp_path / "cache"}
    # Without its cache, the loader does not find a real toolkit either.
    loader = next(word for word in Path("/proc/self/maps").read_text().split() if "/ld-linux" in word)
    command = [loader, "--inhibit-cache", TENON, "run", "relu.onnx", "-i", "train.npz", "--device", "cuda"]
    (tmp_path / "relu.onnx").write_bytes(
        with_weights("g (float[N, 5] x, int64[N] label) => (float[N, 5] y) { y = Relu(x) }").SerializeToString()
    )
    subprocess.run([*command, "-o", "y.npz"], cwd=tmp_path, env=os.environ | places, check=True)
    assert_close(np.load(tmp_path / "y.npz")["y"], np.maximum(project.samples["x"], 0))


@pytest.mark.parametrize(
    "settings, environment, transfer",
    [
        ([], {}, "ncclAllReduce"),
        (["train.shard_optimizer=true"], {}, "ncclReduceScatter"),
        (["options.cuda.nccl=false"], {}, None),
        ([], {"STAND_IN_NCCL_FAILS": "1"}, None),
    ],
)
def test_each_replica_takes_its_own_gpu(settings, environment, transfer, project, tmp_path):
    (tmp_path / "counters").mkdir()
    environment = os.environ | environment | {"STAND_IN_COUNTERS": str(tmp_path / "counters")}
    project.train("replicas=2", "device=cuda", "fallback=error", *settings, env=environment)
    steps = [[batch] for batch in cut(project.samples, 4)]
    losses, weights = reference_sgd(project.weights, steps, [0.1] * len(steps))
    assert project.logged("loss") == pytest.approx(losses, 1e-5)
    assert_close(weights_of(project.output / "model.onnx")["w"], weights["w"], 1e-5)
    replicas = [yaml.safe_load(file.read_text()) for file in (tmp_path / "counters").iterdir()]
    assert sorted(name for counters in replicas for name in counters if name.startswith("gpu")) == ["gpu 0", "gpu 1"]
    for counters in replicas:
        assert transfer in counters if transfer else not any(name.startswith("nccl") for name in counters)
