import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tenon
from support import Const, Op, assert_close, random
from support.training import with_weights

MODEL = """g (float[N, 64] x, int64 trips, float[1] scale, int64[1] row) => (y, found, picked) <float[1] scale = {1}> {
    p = MatMul(x, w)
    y = Loop(trips, , p) <body = h (int64 i, bool on, float[] a) => (bool on, float[] b) { b = Mul(a, scale) }>
    positive = Relu(x)
    found = NonZero(positive)
    picked = Gather(x, row)
}"""


def test_callers_share_a_session_with_loops_fed_weights_changing_shapes_and_mistakes():
    w = random(64, 64) / 8
    session = tenon.InferenceSession(with_weights(MODEL, w=w), threads=2)
    inputs = [random(1 + i * 37 % 300, 64) for i in range(400)]

    def call(i):
        x, trips, scale = inputs[i], i % 3, 1 + i % 2
        feed = {"x": x, "trips": trips, "row": [0]} | ({"scale": [2]} if scale == 2 else {})
        if i % 10 == 0:
            with pytest.raises(tenon.Error, match="Gather"):
                session.run(None, feed | {"row": [len(x)]})
        assert_close(session.run(None, feed), [x.astype(float) @ w * scale**trips, np.array(np.nonzero(x > 0)), x[:1]])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(len(inputs))))


def test_a_team_whose_threads_share_one_core_gives_one_threads_result():
    operands = random(40, 4, 64), Const(random(1, 2048, 64) / 8), Const(random(1, 2048, 512) / 24)
    alone, team = (Op("LSTM", *operands, hidden_size=512, options={"threads": n, "device": "cpu"}) for n in (1, 2))
    team.run()  # starts the worker
    cores = os.sched_getaffinity(0)

    def pin(allowed):
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), allowed)

    pin({min(cores)})
    try:
        assert_close(team.run(), alone.run(), tolerance=0)
    finally:
        pin(cores)
