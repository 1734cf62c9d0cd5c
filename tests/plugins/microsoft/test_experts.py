import numpy as np
import pytest

from support import Const, random
from support.microsoft import Microsoft

EXPERTS, HIDDEN, INNER = 4, 32, 64
ACTIVATIONS = [
    *({"activation_type": name} for name in ["relu", "gelu", "silu", "identity"]),
    {"activation_type": "swiglu", "swiglu_fusion": 1},
    {
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "activation_alpha": 1.7,
        "activation_beta": 1.0,
        "swiglu_limit": 0.8,
    },
]


def inner_size(attributes):
    return INNER * (2 if attributes.get("swiglu_fusion") else 1)


def layer(outputs, inputs, has_bias=True):
    return random(EXPERTS, outputs, inputs) / np.float32(inputs**0.5), random(EXPERTS, outputs) if has_bias else None


@pytest.mark.parametrize("attributes", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("tokens, k, normalize", [((5,), 1, 0), ((2, 3), 2, 1), ((1,), 3, 0)])
def test_mixture(attributes, tokens, k, normalize):
    layers = *layer(inner_size(attributes), HIDDEN, k > 1), *layer(HIDDEN, INNER, k > 1)
    operands = random(*tokens, HIDDEN), random(np.prod(tokens), EXPERTS), Const(layers[0]), *layers[1:]
    Microsoft("MoE", *operands, k=k, normalize_routing_weights=normalize, fixed=True, **attributes).agrees()


def test_every_layout_of_the_gate():
    """ONNX Runtime's CPU kernel takes only the interleaved one."""
    start, (w, b), second = (random(5, HIDDEN), random(5, EXPERTS)), layer(2 * INNER, HIDDEN), layer(HIDDEN, INNER)
    attributes = {"k": 2, "activation_type": "swiglu", "fixed": True}
    expected = Microsoft("MoE", *start, w, b, *second, swiglu_fusion=1, **attributes).reference()
    gate, up = (w[:, ::2], b[:, ::2]), (w[:, 1::2], b[:, 1::2])
    halves = [np.concatenate(parts, 1) for parts in zip(gate, up, strict=True)]
    Microsoft("MoE", *start, *halves, *second, swiglu_fusion=2, **attributes).check(*expected)
    Microsoft("MoE", *start, *gate, *second, *up, **attributes).check(*expected)
    Microsoft("MoE", *start, *gate, *second, *up, **attributes | {"activation_type": "silu"}).check(*expected)


def test_activations_that_onnxruntime_has_only_on_gpus():
    x, (w, _), (v, _) = random(5, HIDDEN), layer(2 * INNER, HIDDEN), layer(HIDDEN, INNER)
    router = np.tile(np.float32([0, 1, 0, 0]), (5, 1))
    gate, up = np.split(x.astype(float) @ w[1].T, 2, 1)
    gelu = gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)))

    def check(hidden, first, **attributes):
        case = Microsoft("MoE", x, router, first, None, v, normalize_routing_weights=1, fixed=True, **attributes)
        case.check(hidden @ v[1].T, wrt=[0])

    check(gate.clip(0) ** 2, w[:, :INNER], activation_type="relu2")
    check(gelu * up, w, activation_type="geglu", swiglu_fusion=2)
    limits = {"swiglu_limit": 0.5, "swiglu_limit_after_activation": 1}
    hidden = np.minimum(gate / (1 + np.exp(-gate)), 0.5) * up.clip(-0.5, 0.5)
    check(hidden, w, activation_type="swiglu", swiglu_fusion=2, **limits)


def test_sparse_mixer():
    """Only experts within 2% of a choice share its softmax."""
    logits = np.float32([[5, 4.95, 1, 0.99], [1, -2, 3, 0.995]])
    gains = np.float32([1, 10, 100, 1000])[:, None, None]
    near = 1 / (1 + np.exp(-np.float64([logits[0, 0] - logits[0, 1], logits[1, 0] - logits[1, 3]])))
    operands = np.ones((2, 1), np.float32), logits, gains, None, np.ones_like(gains)
    Microsoft("MoE", *operands, k=2, use_sparse_mixer=1, fixed=True).check([[near[0] + 10], [100 + near[1]]])


def quantized_layer(outputs, inputs, bits, block_size, has_options, dtype):
    """The weights with their scales and bias, and the zero points."""
    shape = (EXPERTS, outputs, inputs // block_size) if block_size else (EXPERTS, outputs)
    codes = random(EXPERTS, outputs, inputs * bits // 8, dtype=np.uint8, low=0, high=256)
    zero_points = random(*shape[:-1], -(-shape[-1] * bits // 8), dtype=np.uint8, low=0, high=256)
    parts = (
        Const(codes),
        Const(random(*shape, low=0.3, high=0.5, dtype=dtype) / 2**bits),
        random(EXPERTS, outputs) if has_options else None,
    )
    return parts, Const(zero_points) if has_options and bits != 3 else None


def quantized(bits=4, block_size=None, has_options=False, router_weights=None, dtype=np.float32, **attributes):
    first, first_zeros = quantized_layer(inner_size(attributes), HIDDEN, bits, block_size, has_options, dtype)
    second, second_zeros = quantized_layer(
        HIDDEN, INNER, attributes.get("fc2_expert_weight_bits", bits), block_size, has_options, dtype
    )
    operands = (
        random(5, HIDDEN, dtype=dtype),
        random(5, EXPERTS, dtype=dtype),
        *first,
        *second,
        None,
        None,
        None,
        first_zeros,
        second_zeros,
    )
    return Microsoft(
        "QMoE", *operands, None, router_weights, k=2, expert_weight_bits=bits, block_size=block_size, **attributes
    )


@pytest.mark.parametrize("attributes", ACTIVATIONS, ids=str)
def test_quantized_activations(attributes):
    quantized(**attributes).agrees(wrt=[0, 1])


@pytest.mark.parametrize("bits, block_size", [(2, None), (4, None), (8, None), (4, 16), (4, 32)])
@pytest.mark.parametrize("has_options", [False, True])
def test_quantized_weights(bits, block_size, has_options):
    quantized(bits, block_size, has_options, **ACTIVATIONS[-1]).agrees(wrt=[0, 1])


@pytest.mark.parametrize("bits", [2, 8])
def test_blocks_of_other_widths(bits):
    """ONNX Runtime rounds the activations for these."""
    case = quantized(bits, 32, True)
    case.check_values(*case.reference(), tolerance=0.02)


def test_three_bits():
    """ONNX Runtime takes these only in halves."""
    case = quantized(3, 32, dtype=np.float16, weights_prepacked=0, **ACTIVATIONS[-1])
    case.check(*case.reference(), wrt=[0])


@pytest.mark.parametrize("normalize", [0, 1])
def test_separate_router_weights(normalize):
    given = random(5, EXPERTS, low=0.1, high=1)
    quantized(router_weights=given, normalize_routing_weights=normalize).agrees(wrt=[0, 14])


def test_what_does_not_fit_is_named():
    quantized(quant_type="fp4").refuses("QMoE", "quant_type", "fp4")
    quantized(block_size=16, fc1_expert_weight_bits=2).refuses("QMoE", "fc1_scales")
    Microsoft("MoE", random(5, 4), random(5, 3), random(2, 4, 4), None, random(2, 4, 4), fixed=True).refuses(
        "router_probs"
    )
