"""Attention as a decoder has it: grouped heads, a cache that grows, and one query at a time."""

import io
import json

import numpy as np
import pytest
import torch

import tenon
from support import Op, assert_close, cli, random
from support.training import with_weights


class Layer(torch.nn.Module):
    def __init__(self, groups):
        super().__init__()
        self.groups = groups

    def repeat(self, x):
        batch, heads, length, width = x.shape
        return x[:, :, None].expand(batch, heads, self.groups, length, width).reshape(batch, -1, length, width)

    def forward(self, q, k, v, mask, past_k, past_v):
        k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
        scores = q @ self.repeat(k).transpose(2, 3) * 0.25 + mask
        return scores.softmax(-1) @ self.repeat(v), k, v


def operands(groups, new, past):
    shapes = {
        "q": (2, 3 * groups, new, 40),
        "k": (2, 3, new, 40),
        "v": (2, 3, new, 24),
        "mask": (2, 1, new, past + new),
    }
    shapes |= {"past_k": (2, 3, past, 40), "past_v": (2, 3, past, 24)}
    return {name: random(*shape) for name, shape in shapes.items()}


def exported(groups):
    example, file = operands(groups, 2, 4), io.BytesIO()
    axes = {name: {0: "batch", 2: "past" if "past" in name else "new"} for name in example}
    axes["mask"][3] = "all"
    arguments = tuple(map(torch.from_numpy, example.values()))
    names = {"input_names": list(example), "output_names": ["y", "next_k", "next_v"]}
    torch.onnx.export(Layer(groups), arguments, file, dynamic_axes=axes, dynamo=False, **names)
    return file.getvalue()


def standard(groups):
    text = f"""g (float[B, {3 * groups}, N, 40] q, float[B, 3, N, 40] k, float[B, 3, N, 24] v, float[B, 1, N, A] mask,
        float[B, 3, P, 40] past_k, float[B, 3, P, 24] past_v) => (y, next_k, next_v) {{
        y, next_k, next_v = Attention <scale = 0.25> (q, k, v, mask, past_k, past_v) }}"""
    return with_weights(text)


def reference(groups, feed):
    return [x.numpy() for x in Layer(groups)(*(torch.from_numpy(x).double() for x in feed.values()))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("spelling", [exported, standard])
@pytest.mark.parametrize("groups", [1, 3, 10])
def test_a_prompt_and_then_tokens(spelling, groups):
    session = tenon.InferenceSession(spelling(groups))
    talk, past = (
        session.with_state({"past_*": "next_*"}),
        {"past_k": random(2, 3, 0, 40), "past_v": random(2, 3, 0, 24)},
    )
    for new in (5, 1, 1, 248, 1, 1, 1, 2, 300, 1):
        fresh = operands(groups, new, past["past_k"].shape[2])
        fresh["mask"][0, :, :, :3] = -np.inf
        feed = fresh | past
        y, *cache = reference(groups, feed)
        assert_close(session.run(None, feed), [y, *cache])
        assert_close(talk.run(None, {name: feed[name] for name in ("q", "k", "v", "mask")}), [y])
        past = {name: array.astype(np.float32) for name, array in zip(past, cache, strict=True)}


@pytest.mark.filterwarnings("ignore")
def test_heads_are_not_repeated(tmp_path):
    (tmp_path / "m.onnx").write_bytes(exported(3))
    np.savez(tmp_path / "x.npz", **operands(3, 1, 7))
    cli("bench", tmp_path / "m.onnx", "-i", tmp_path / "x.npz", "--seconds", "0.01", "--profile", tmp_path / "t.json")
    ran = {event["name"] for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]}
    assert ran == {"Concat", "ai.tenon.GroupedAttention"}


@pytest.mark.parametrize("keys", [1, 17, 600])
@pytest.mark.parametrize("mask_length", ["all", 1])
def test_one_query_over_pieces_of_unequal_weight(keys, mask_length):
    q, k, v = 8 * random(1, 4, 1, 20), random(1, 2, keys, 20), random(1, 2, keys, 5)
    mask = random(1, 4, 1, keys if mask_length == "all" else 1)
    mask[..., : mask.shape[-1] // 2] = -np.inf
    scores = q.astype(float) @ k.repeat(2, 1).swapaxes(2, 3) + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = weights / weights.sum(-1, keepdims=True) @ v.repeat(2, 1)
    Op("ai.tenon.GroupedAttention", q, k, v, mask, groups=2).check_values(expected)


def test_one_query_that_sees_no_key_gives_zero_and_hidden_nan_stays_hidden():
    q, k, v = random(2, 2, 1, 32), random(2, 2, 300, 32), random(2, 2, 300, 8)
    seen = np.ones((2, 1, 1, 300), bool)
    seen[0], seen[1, ..., 0] = False, False
    expected = torch.nn.functional.scaled_dot_product_attention(
        *map(torch.from_numpy, (q, k[:, :, 1:], v[:, :, 1:]))
    ).numpy()
    expected[0], k[:, :, 0], v[:, :, 0] = 0, np.nan, np.nan
    Op("Attention", q, k, v, seen).check_values(expected)
