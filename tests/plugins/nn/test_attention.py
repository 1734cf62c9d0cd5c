import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support import Op, random


def attention(q, k, v, bias=0.0, causal=False, offset=0, scale=None, softcap=None):
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1).astype(np.float64) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * (scale or q.shape[3] ** -0.5) + bias
    if causal:
        scores = np.where(np.tri(*scores.shape[2:], offset), scores, -np.inf)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    return weights / weights.sum(3, keepdims=True) @ v


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(("queries", "keys", "key_heads"), [(1, 5, 4), (7, 3, 2), (110, 210, 1), (101, 64, 4)])
def test_attention(queries, keys, key_heads, causal, fixed):
    q, k, v = random(2, 4, queries, 9), random(2, key_heads, keys, 9), random(2, key_heads, keys, 5)
    Op("Attention", q, k, v, is_causal=causal, fixed=fixed).check(attention(q, k, v, causal=causal))


@pytest.mark.parametrize("shape", [(6,), (3, 6), (4, 3, 6), (2, 1, 1, 6), (2, 4, 3, 6)])
@pytest.mark.parametrize("causal", [0, 1])
def test_masks(shape, causal):
    q, k, v, bias = random(2, 4, 3, 8), random(2, 2, 6, 8), random(2, 2, 6, 8), random(*shape)
    Op("Attention", q, k, v, bias, scale=0.5, is_causal=causal).check(attention(q, k, v, bias, causal, scale=0.5))
    keep = bias > 0
    keep[..., 0] = True
    Op("Attention", q, k, v, keep, is_causal=causal).check(attention(q, k, v, np.where(keep, 0, -np.inf), causal))


def test_short_masks_and_lengths_hide_the_last_keys():
    q, k, v = random(2, 2, 3, 4), random(2, 2, 6, 4), random(2, 2, 6, 4)
    expected = np.concatenate([attention(q[[i]], k[[i], :, :n], v[[i], :, :n]) for i, n in enumerate([2, 4])])
    Op("Attention", q, k, v, np.ones((3, 4), bool), None, None, [2, 5]).check(expected)


def test_cache_and_packed_heads():
    q, k, v = random(2, 4, 3, 5), random(2, 2, 7, 5), random(2, 2, 7, 6)

    def packed(x):
        return x.swapaxes(1, 2).reshape(2, 3, -1)

    inputs = packed(q), packed(k[:, :, 4:]), packed(v[:, :, 4:]), None, k[:, :, :4], v[:, :, :4]
    expected = packed(attention(q, k, v, causal=True, offset=4))
    Op("Attention", *inputs, q_num_heads=4, kv_num_heads=2, is_causal=1).check(expected, k, v)


def test_softcap_and_scores():
    q, k, v = random(1, 2, 3, 4), random(1, 2, 5, 4), random(1, 2, 5, 4)
    Op("Attention", q, k, v, softcap=1.5).check(attention(q, k, v, softcap=1.5), k, v, q @ k.swapaxes(2, 3) / 2)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("shape", "rotated"), [((2, 3, 5, 8), 0), ((2, 5, 24), 4)])
def test_rotary_embedding(shape, rotated, interleaved):
    cos, sin = random(2, 9, (rotated or 8) // 2)
    positions = random(2, 5, dtype=np.int64, low=0, high=9)
    attributes = {"interleaved": interleaved, "rotary_embedding_dim": rotated, "num_heads": 3}
    for tables in ((cos, sin, positions), (cos[positions], sin[positions])):
        case = Op("RotaryEmbedding", random(*shape), *tables, **attributes)
        case.check(*ReferenceEvaluator(case.model).run(None, case.feed))


def test_refusals():
    q = random(1, 4, 3, 8)
    Op("Attention", q, q[..., :7], q).refuses("head sizes", "8", "7")
    Op("Attention", q, q, q[:, :, :2]).refuses("lengths of K and V")
    Op("Attention", q, q[:, :3], q[:, :3], fixed=True).refuses("4 query heads", "3 key heads")
    Op("Attention", q[0], q[0], q[0]).refuses("q_num_heads")
    Op("Attention", q, q, q, None, q).refuses("past_value")
    Op("RotaryEmbedding", q, random(9, 4), random(9, 4), [[0, 1, 9]]).refuses("9")
    Op("RotaryEmbedding", q, random(9, 3), random(9, 3), [[0, 1, 2]], fixed=True).refuses("cos_cache", "4 pairs")
