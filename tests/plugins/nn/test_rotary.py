"""ai.tenon.RotatePairs, and the spelling that exporters have for it."""

import json

import numpy as np
import onnx
import pytest

from support import Op, Text, cli, random


def turned(x, cos, sin):
    first, second = np.split(x, 2, -1)
    return x * cos + np.concatenate([-second, first], -1) * sin


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("per_channel", [0, 1])
@pytest.mark.parametrize("leading", [(2, 3, 5), (3, 1), (2, 3, 0)])
def test_rotate_pairs(leading, interleaved, per_channel):
    length, angles = leading[-1] if leading[-1] != 1 else 4, 10 if per_channel else 5
    x, cos, sin = random(*leading, 10), random(2, 1, length, angles), random(length, angles)
    halves = np.r_[0:10:2, 1:10:2] if interleaved else np.arange(10)
    tables = [table[..., halves] if per_channel else np.tile(table, 2) for table in (cos, sin)]
    expected = turned(x[..., halves], *tables)[..., np.argsort(halves)]
    Op("ai.tenon.RotatePairs", x, cos, sin, interleaved=interleaved, per_channel=per_channel).check(expected)


def test_angles_that_do_not_fit():
    Op("ai.tenon.RotatePairs", random(2, 6), random(2, 4), random(2, 4)).refuses("channels of X")
    Op("ai.tenon.RotatePairs", random(2, 5), random(2, 5), random(2, 5), per_channel=1).refuses("no pairs")


@pytest.mark.parametrize(("first", "second", "fuses"), [(0, 4, True), (4, 0, False), (1, 4, False)])
def test_exported_spelling(first, second, fuses, tmp_path):
    x, cos, sin = random(2, 3, 5, 8), random(2, 1, 5, 8), random(2, 1, 5, 8)
    case = Text(
        f"""g (float[B, 3, N, 8] x, float[B, 1, N, 8] cos, float[B, 1, N, 8] sin) => (y)
        <int64[1] a0 = {{{first}}}, int64[1] a1 = {{{first + 4}}}, int64[1] b0 = {{{second}}},
         int64[1] b1 = {{{second + 4}}}, int64[1] last = {{3}}> {{
          a = Slice(x, a0, a1, last)
          b = Slice(x, b0, b1, last)
          minus = Neg(b)
          crossed = Concat <axis = -1> (minus, a)
          left = Mul(x, cos)
          right = Mul(crossed, sin)
          y = Add(left, right)
        }}""",
        x=x,
        cos=cos,
        sin=sin,
    )
    case.check(x * cos + np.concatenate([-x[..., second : second + 4], x[..., first : first + 4]], -1) * sin)
    onnx.save(case.model, tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **case.feed)
    cli("bench", tmp_path / "m.onnx", "-i", tmp_path / "x.npz", "--seconds", "0.01", "--profile", tmp_path / "t.json")
    ran = {event["name"] for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]}
    assert (ran == {"ai.tenon.RotatePairs"}) == fuses
