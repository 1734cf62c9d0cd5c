import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support import Const, Op, assert_close, in_bf16, random


def stages(q, k, bias=0.0, causal=False, offset=0, scale=None, softcap=None):
    """The scores, then capped, then masked, and the weights."""
    k = k.repeat(q.shape[1] // k.shape[1], 1).astype(np.float64)
    scores = q @ k.swapaxes(2, 3) * (scale or q.shape[3] ** -0.5)
    capped = softcap * np.tanh(scores / softcap) if softcap else scores
    masked = np.where(np.tri(*scores.shape[2:], offset) if causal else True, capped + bias, -np.inf)
    powers = np.exp(masked - masked.max(3, keepdims=True, initial=-1e30))
    return scores, capped, masked, powers / np.maximum(powers.sum(3, keepdims=True), 1)


def attention(q, k, v, *settings, **named):
    return stages(q, k, *settings, **named)[3] @ v.repeat(q.shape[1] // v.shape[1], 1)


def as_bias(seen):
    return np.where(seen, 0, -np.inf).astype(np.float32)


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


@pytest.mark.parametrize("stage", range(4))
def test_the_softcap_comes_before_the_mask(stage):
    q, k, v, bias = random(1, 2, 3, 4), random(1, 2, 5, 4), random(1, 2, 5, 4), random(3, 5)
    case = Op("Attention", q, k, v, bias, softcap=1.5, is_causal=1, qk_matmul_output_mode=stage)
    case.check(attention(q, k, v, bias, True, softcap=1.5), k, v, stages(q, k, bias, True, softcap=1.5)[stage])


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize(("causal", "left", "right"), [(1, -1, -1), (1, 1, -1), (0, 2, 1), (0, -1, 0)])
@pytest.mark.parametrize("lengths", [None, [2, 7]])
def test_positions_count_from_the_end_of_what_a_cache_holds(lengths, causal, left, right, softcap):
    q, k, v = random(2, 4, 3, 4), random(2, 2, 8, 4), random(2, 2, 8, 4)
    filled = np.reshape(lengths or 8, (-1, 1, 1, 1))
    ahead = np.arange(8) - (np.arange(3)[:, None] + (filled - 3 if lengths else 0))
    most = 0 if causal else right if right >= 0 else 99
    seen = (np.arange(8) < filled) & (ahead <= most) & (ahead >= (-left if left >= 0 else -99))
    settings = {"is_causal": causal, "left_window_size": left, "right_window_size": right, "softcap": softcap}
    Op("Attention", q, k, v, None, None, None, lengths, **settings).check(
        attention(q, k, v, as_bias(seen), softcap=softcap)
    )


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("form", [np.asarray, as_bias])
def test_a_query_that_sees_no_key_gives_zero(form, causal, softcap):
    q, k, v, seen = random(2, 2, 4, 3), random(2, 2, 4, 3), random(2, 2, 4, 3), np.ones((2, 1, 4, 4), bool)
    seen[0, 0, 2] = seen[1, 0, :, :2] = False
    expected = attention(q, k, v, as_bias(seen), causal, softcap=softcap)
    assert not expected[0, :, 2].any()
    Op("Attention", q, k, v, form(seen), is_causal=causal, softcap=softcap).check(expected, wrt=[0, 1, 2])


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("rubbish", [np.nan, np.inf])
@pytest.mark.parametrize("hiding", [[np.arange(20) < 13], [as_bias(np.arange(20) < 13)], [None, None, None, [13, 13]]])
def test_what_hidden_keys_hold_does_not_matter(hiding, rubbish, softcap, optimize):
    q, k, v, dy = random(2, 4, 3, 5), random(2, 2, 20, 5), random(2, 2, 20, 5), random(2, 4, 3, 5)
    clean = Op("Attention", q, k.copy(), v.copy(), *hiding, softcap=softcap)
    k[:, :, 13:] = v[:, :, 13:] = rubbish
    case = Op("Attention", q, k, v, *hiding, softcap=softcap)
    assert_close(case.run(optimize=optimize)[0], attention(q, k[:, :, :13], v[:, :, :13], softcap=softcap))
    assert_close(case.gradients(dy, wrt=[0, 1, 2], optimize=optimize), clean.gradients(dy, wrt=[0, 1, 2]))


def test_nan_in_a_key_that_is_seen_is_not_hidden():
    q, k, v = random(1, 1, 2, 4), random(1, 1, 3, 4), random(1, 1, 3, 4)
    k[0, 0, 2] = np.nan
    (y,) = Op("Attention", q, k, v, np.array([[True, True, False], [True, False, True]])).run()
    assert np.isnan(y[0, 0]).all(1).tolist() == [False, True]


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
    Op("Attention", q, q, q, left_window_size=-2).refuses("left_window_size is -2")
    Op("Attention", q, q, q, None, q).refuses("past_value")
    Op("RotaryEmbedding", q, random(9, 4), random(9, 4), [[0, 1, 9]]).refuses("9")
    Op("RotaryEmbedding", q, random(9, 3), random(9, 3), [[0, 1, 2]], fixed=True).refuses("cos_cache", "4 pairs")


LOWEST = np.finfo(np.float32).min


def hiding_masks(length):
    ahead = np.arange(length) - np.arange(length)[:, None]
    padding = np.arange(length) < np.reshape([length - 70, length], (2, 1, 1, 1))
    return {
        "causal": ahead <= 0,
        "window": (ahead <= 5) & (ahead > -40),
        "padding": padding,
        "causal after padding": (ahead <= 0) & padding[..., ::-1],
    }


@pytest.mark.parametrize("fill", [-np.inf, -1e4])
@pytest.mark.parametrize("name", hiding_masks(1))
def test_blocks_of_keys_that_a_mask_hides(name, fill):
    q, k, v = random(2, 1, 205, 6), random(2, 1, 205, 6), random(2, 1, 205, 19)
    seen = hiding_masks(205)[name]
    # A row that is lowered everywhere would lose its scores' digits in float32.
    bias = np.where(seen | (~seen.any(-1, keepdims=True) & (fill > -np.inf)), random(*seen.shape), np.float32(fill))
    case = Op("Attention", q, k, v, bias)
    case.check(attention(q, k, v, bias), wrt=[0, 1, 2, 3] if fill > -np.inf else [0, 1, 2])
    dy = random(*v.shape)
    assert_close(case.gradients(dy, threads=3), case.gradients(dy, threads=1), 0)


@pytest.mark.parametrize("wrap", [np.asarray, Const])
def test_a_huge_score_outweighs_a_finite_mask(wrap):
    q, k, v = np.abs(random(1, 1, 100, 4)) + 1, random(1, 1, 100, 4), random(1, 1, 100, 4)
    k[..., 99, :] = 1e4
    bias = np.where(np.tri(100), 0, -1e4).astype(np.float32)
    Op("Attention", q, k, v, wrap(bias), fixed=True).check_values(np.broadcast_to(v[:, :, 99:], v.shape))


def test_a_row_that_is_lowered_everywhere_sees_every_key():
    q, k, v = random(1, 1, 100, 4), random(1, 1, 100, 4), random(1, 1, 100, 4)
    bias = np.where(np.tri(100, k=-1), 0, LOWEST).astype(np.float32)
    expected = attention(q, k, v, bias)
    expected[0, 0, 0] = v[0, 0].mean(0)
    Op("Attention", q, k, v, bias).check_values(expected)


@pytest.mark.parametrize("causal", [0, 1])
def test_bf16_rounds_the_operands(causal):
    q, k, v = random(2, 3, 101, 9), random(2, 3, 101, 9), random(2, 3, 101, 21)
    case = Op("Attention", q, k, v, is_causal=causal, fixed=True, options={"precision": "bf16", "device": "cpu"})
    (y,) = case.run()
    expected = in_bf16(stages(in_bf16(q), in_bf16(k), causal=causal)[3]) @ in_bf16(v)
    # A weight that lies near a tie may round the other way.
    assert_close(y, expected, 4e-3)
    assert np.median(np.abs(y - expected)) < 1e-6
