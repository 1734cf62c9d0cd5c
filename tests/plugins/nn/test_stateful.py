"""The layers of opsets 27 to 29 that carry a state from call to call, and FlexAttention."""

import numpy as np
import pytest
from onnx import parser

from support import Op, assert_close, random
from support.peers import reference_outputs


@pytest.mark.parametrize(("taps", "dilation"), [(1, 1), (4, 1), (3, 2), (10, 1)])
@pytest.mark.parametrize("length", [0, 1, 6])
@pytest.mark.parametrize("fixed", [False, True])
def test_causal_convolution(taps, dilation, length, fixed):
    x, weight, bias, past = random(2, 3, length), random(3, 1, taps), random(3), random(2, 3, (taps - 1) * dilation)
    padded = np.concatenate([past, x], 2)
    z = sum(weight[:, :, j] * padded[:, :, j * dilation : j * dilation + length] for j in range(taps)) + bias[:, None]
    case = Op("CausalConvWithState", x, weight, bias, past, opset=29, fixed=fixed, dilation=dilation, activation="silu")
    case.check(z / (1 + np.exp(-z)), padded[:, :, length:])


def linear_attention(rule, heads, length, wide_gates, has_past=True):
    query, key, value = heads
    q, k, v = random(2, length, query * 4), random(2, length, key * 4) / 2, random(2, length, (value or key) * 3)
    states = value or key
    past = random(2, states, 4, 3) if has_past else None
    decay = random(2, length, states * (4 if wide_gates else 1), low=-1, high=0) if "gated" in rule else None
    beta = random(2, length, states if wide_gates else 1, low=0, high=1) if "delta" in rule else None
    attributes = {"q_num_heads": query, "kv_num_heads": key, "v_num_heads": value, "update_rule": rule}
    return Op("LinearAttention", q, k, v, past, decay, beta, opset=29, outputs=3, **attributes)


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize(("heads", "wide_gates"), [((4, 2, 0), False), ((2, 2, 6), True)])
def test_linear_attention(rule, heads, wide_gates):
    case = linear_attention(rule, heads, 3, wide_gates, has_past=wide_gates)
    case.check(*reference_outputs(case))


def test_linear_attention_without_tokens():
    case = linear_attention("gated_delta", (2, 2, 0), 0, False)
    y, state, states = case.run()
    assert y.shape == (2, 0, 6) and states.shape == (2, 0, 2, 4, 3)
    assert_close(state, case.feed["x3"])


def test_refusals():
    x = random(1, 2, 4)
    Op("LinearAttention", x, x, x, opset=27, q_num_heads=2, kv_num_heads=2).refuses("decay must be given")
    Op("LinearAttention", x, x, x, opset=27, fixed=True, q_num_heads=3, kv_num_heads=3).refuses("3 heads")
    Op("CausalConvWithState", x, random(3, 1, 2), opset=27, fixed=True).refuses("weight", "[3, 1, 2]")


def test_flex_attention():
    q, k, v = random(2, 4, 3, 8), random(2, 2, 5, 8), random(2, 2, 5, 6)
    cap = parser.parse_graph("cap (float[B, H, L, S] s) => (float[B, H, L, S] t) { t = Tanh(s) }")
    scores = np.exp(np.tanh(q @ k.repeat(2, 1).swapaxes(2, 3) / np.sqrt(8)))
    expected = scores / scores.sum(-1, keepdims=True) @ v.repeat(2, 1)
    Op("ai.onnx.preview.FlexAttention", q, k, v, score_mod=cap).check(expected)
