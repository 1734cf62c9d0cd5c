"""The graphs that exporters build around a recurrent node give the same results once it has absorbed them."""

import os

import numpy as np
import onnx
import pytest

from support import Text, cli, random

BATCH_FIRST_TAILS = {
    "forward": "axis = Constant <value = int64[1] {1}> ()  joined = Squeeze(states, axis)",
    "bidirectional": """by_batch = Transpose <perm = [0, 2, 1, 3]> (states)
        shape = Constant <value = int64[3] {0, 0, -1}> ()
        joined = Reshape(by_batch, shape)""",
}


def exported(op, direction):
    """A layer that has the batch first, as PyTorch writes it."""
    directions, rows = 1 + (direction == "bidirectional"), {"LSTM": 24, "GRU": 18}[op]
    model = f"""g (float[B, T, 5] x, float[{directions}, {rows}, 5] w, float[{directions}, {rows}, 6] r,
            int32[B] lengths) => (float[B, T, N] y, float[D, B, 6] h) {{
        steps = Transpose <perm = [1, 0, 2]> (x)
        batch = Shape <end = 1> (x)
        one = Constant <value = int64[1] {{1}}> ()
        zero = Constant <value = float[{directions}, 1, 6] {{{", ".join(["0"] * 6 * directions)}}}> ()
        state_shape = Concat <axis = 0> (one, batch, one)
        zeros = Expand(zero, state_shape)
        states, h = {op} <hidden_size = 6, direction = "{direction}"> (steps, w, r, , lengths, zeros)
        {BATCH_FIRST_TAILS[direction]}
        y = Transpose <perm = [1, 0, 2]> (joined)
    }}"""
    weights = {"w": random(directions, rows, 5) / 3, "r": random(directions, rows, 6) / 3}
    return Text(model, x=random(3, 4, 5), lengths=np.int32([2, 4, 3]), **weights)


@pytest.mark.parametrize("op", ["LSTM", "GRU"])
@pytest.mark.parametrize("direction", BATCH_FIRST_TAILS)
def test_results_stay(op, direction):
    case = exported(op, direction)
    case.check(*case.run(optimize=False))


@pytest.mark.parametrize("direction, output_transposes", [("forward", 1), ("bidirectional", 2)])
def test_every_transpose_is_absorbed(direction, output_transposes, tmp_path):
    case = exported("LSTM", direction)
    onnx.save(case.model, tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", **case.feed)
    log = cli(
        "run", tmp_path / "model.onnx", "-i", tmp_path / "x.npz", env=os.environ | {"SPDLOG_LEVEL": "debug"}
    ).stderr
    assert log.count("absorb a Transpose of X") == log.count("drop states of zeros") == 1
    assert log.count("absorb a Transpose of Y") == output_transposes
