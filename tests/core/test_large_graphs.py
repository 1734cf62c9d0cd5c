"""Nothing recurses on a graph's depth, and a session's memory does not grow with its calls."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tenon
from support import assert_close, parse, random
from support.large_graphs import GRAPHS
from support.training import CROSS_ENTROPY, WITH_DROPOUT, samples, with_weights

NODES = 4000
STACK_BYTES = 128 << 10  # 32 bytes for each node, which is less than any call's frame


@pytest.fixture
def small_stack():
    """Runs a function in a thread with that stack."""
    usual = threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as pool:
        yield lambda work: pool.submit(work).result()
    threading.stack_size(usual)


@pytest.mark.parametrize("name", GRAPHS)
def test_a_large_graph_runs_and_trains_on_a_small_stack(name, small_stack):
    model, x = GRAPHS[name](NODES).SerializeToString(), np.float32([[1, 2]])
    training = {"loss": {"type": "mse", "output": "y", "target": "t"}, "optimizer": "sgd"}
    assert_close(small_stack(lambda: tenon.InferenceSession(model).run(None, {"x": x})), [x])
    gradients = small_stack(lambda: tenon.TrainingSession(model, **training).gradients({"x": x, "t": 0 * x}))
    # y = x w, so the mean of its two squares has the gradient x^2 w.
    assert_close(gradients["w"], np.float32([1, 4]), 1e-3)


def resident_mib():
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024


@pytest.mark.unsanitized("the sanitizer keeps freed memory aside")
def test_memory_stays_flat_over_calls_with_changing_shapes():
    text = """g (float[N, T, 8] x) => (y, found) {
        t = Transpose <perm = [0, 2, 1]> (x)  p = MatMul(x, t)  y = Softmax(p)  found = NonZero(x)
    }"""
    session, x = tenon.InferenceSession(parse(text)), random(100, 100, 8)
    session.run(None, {"x": x})
    shapes = np.random.default_rng(0).permutation([(n, t) for n in range(1, 101) for t in range(1, 101)])
    marks = []
    for part in np.split(shapes, 10):
        for n, t in part:
            session.run(None, {"x": x[:n, :t]})
        marks.append(resident_mib())
    print("MiB after each 1,000 calls:", *map(round, marks))
    # A plan takes over 4 KiB, so keeping each would add more than 35 MiB.
    assert np.median(marks[-3:]) - np.median(marks[:3]) < 10


@pytest.mark.unsanitized("the sanitizer keeps freed memory aside")
def test_memory_stays_flat_over_training_steps():
    model = with_weights(WITH_DROPOUT, w=random(5, 3), b=random(3))
    session, batch = tenon.TrainingSession(model, loss=CROSS_ENTROPY, optimizer="adam", threads=1), samples(8)
    marks = []
    for _ in range(10):
        for _ in range(10_000):
            session.step(batch)
        marks.append(resident_mib())
    # The smallest block that malloc gives, lost in each step, would add 2.7 MiB.
    assert marks[-1] - marks[0] < 2
