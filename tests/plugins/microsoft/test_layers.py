import itertools

import numpy as np
import pytest

from support import Const, random
from support.microsoft import Microsoft


@pytest.mark.parametrize("op, has_bias", [("Gelu", False), ("BiasGelu", True), ("FastGelu", False), ("FastGelu", True)])
def test_gelu(op, has_bias):
    Microsoft(op, random(2, 3, 19), *[random(19)] * has_bias).agrees()


@pytest.mark.parametrize("alpha", [None, 1.0, -0.5])
def test_quick_gelu(alpha):
    Microsoft("QuickGelu", random(3, 19), alpha=alpha).agrees()


@pytest.mark.parametrize("flags", list(itertools.product([0, 1], repeat=4)))
def test_fused_matmul(flags):
    attributes = dict(zip(["transA", "transB", "transBatchA", "transBatchB"], flags, strict=True))
    Microsoft("FusedMatMul", random(3, 3, 3, 3), random(3, 3, 3, 3), alpha=0.5, **attributes).agrees()


def test_fused_matmul_does_not_transpose_a_vector():
    Microsoft("FusedMatMul", random(4), random(2, 3, 4), transA=1, transB=1).agrees()


@pytest.mark.parametrize(
    "activation, parameters",
    [
        *((name, {}) for name in ["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"]),
        *((name, {"activation_alpha": 0.3}) for name in ["Elu", "LeakyRelu", "ThresholdedRelu"]),
        *(
            (name, {"activation_alpha": 0.3, "activation_beta": 0.6})
            for name in ["HardSigmoid", "ScaledTanh", "ParametricSoftplus"]
        ),
        ("Selu", {"activation_alpha": 1.3, "activation_gamma": 0.6}),
    ],
)
def test_fused_gemm(activation, parameters):
    attributes = {"transA": 1, "transB": 1, "alpha": 0.5, "beta": 2.0, "activation": activation}
    Microsoft("FusedGemm", random(5, 3), Const(random(4, 5)), random(4), **attributes, **parameters).agrees()


@pytest.mark.parametrize(
    "activation, parameters",
    [
        *((name, None) for name in [None, "Relu", "Sigmoid", "Tanh"]),
        ("LeakyRelu", [0.2]),
        ("Clip", [-1.0, 0.5]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_conv(activation, parameters):
    attributes = {"group": 2, "pads": [1, 0, 0, 1], "strides": [2, 1], "dilations": [1, 2]}
    attributes |= {"activation": activation, "activation_params": parameters}
    x, w = random(2, 4, 5, 6), Const(random(6, 2, 2, 2))
    Microsoft("FusedConv", x, w, **attributes).agrees()
    Microsoft("FusedConv", x, w, random(6), random(2, 6, 3, 5), **attributes).agrees()


def test_an_unknown_activation_is_named():
    x = random(1, 1, 2, 2)
    Microsoft("FusedConv", x, x, activation="Mish").refuses("FusedConv", "Mish")
    Microsoft("FusedConv", x, x, activation="Clip").refuses("activation_params", "Clip")


@pytest.mark.parametrize("skip_shape", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize("has_beta, has_bias", [(False, False), (True, False), (False, True), (True, True)])
def test_skip_layer_normalization(skip_shape, has_beta, has_bias):
    operands = random(2, 3, 8), random(*skip_shape), random(8), random(8) if has_beta else None
    Microsoft("SkipLayerNormalization", *operands, random(8) if has_bias else None, outputs=4, epsilon=0.1).agrees()


@pytest.mark.parametrize("shape", [(2, 3, 8), (5, 8)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_skip_simplified_layer_normalization(shape, has_bias):
    operands = random(*shape), random(*shape), random(8), random(8) if has_bias else None
    Microsoft("SkipSimplifiedLayerNormalization", *operands, outputs=4).agrees()


def test_a_sum_of_halves_is_normalized_before_it_is_rounded():
    x, gamma = random(1, 2, 8, low=3e4, high=6e4, dtype=np.float16), random(8, dtype=np.float16)
    case = Microsoft("SkipLayerNormalization", x, x, gamma)
    case.check_values(*case.reference())


@pytest.mark.parametrize("axis, scale_shape", [(None, (8,)), (1, (3, 8))])
def test_simplified_layer_normalization(axis, scale_shape):
    attributes = {"domain": "", "opset": 14, "outputs": 2, "axis": axis, "epsilon": 0.1, "stash_type": 1}
    Microsoft("SimplifiedLayerNormalization", random(2, 3, 8), random(*scale_shape), **attributes).agrees()


def ids(count, *shape):
    return random(*shape, dtype=np.int32, low=0, high=count)


MASK = np.int32([[1, 1, 1, 1], [1, 1, 0, 0]])


@pytest.mark.parametrize("has_segments, mask", [(False, None), (True, MASK)])
@pytest.mark.parametrize("position_shape", [None, (1, 4), (2, 4)])
def test_embed_layer_normalization(has_segments, mask, position_shape):
    segments, segment_table = (ids(2, 2, 4), random(2, 8)) if has_segments else (None, None)
    tables = Const(random(9, 8)), random(6, 8), segment_table, random(8), random(8)
    positions = position_shape and ids(6, *position_shape)
    Microsoft(
        "EmbedLayerNormalization", ids(9, 2, 4), segments, *tables, mask, positions, outputs=3, fixed=True
    ).agrees()


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("has_segments, mask", [(False, None), (True, MASK)])
def test_quantized_embed_layer_normalization(dtype, has_segments, mask):
    def each(make):
        shapes = [(9, 8), (6, 8), (2, 8) if has_segments else None, (8,), (8,)]
        return [shape and Const(make(shape)) for shape in shapes]

    codes = each(lambda shape: random(*shape, dtype=dtype, low=0, high=100))
    scales = each(lambda _: random(low=0.01, high=0.02))
    zero_points = each(lambda _: random(dtype=dtype, low=40, high=60))
    operands = ids(9, 2, 4), ids(2, 2, 4) if has_segments else None, *codes, mask, *scales, *zero_points
    Microsoft("QEmbedLayerNormalization", *operands, outputs=2).agrees(wrt=[])


@pytest.mark.parametrize(
    "op, attributes",
    [
        ("Affine", {"alpha": 2.0, "beta": -1.0}),
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("Crop", {"border": [1, 2, 0, 1]}),
        ("Crop", {"border": [2, 1, 0, 0], "scale": [3, 2]}),
    ],
)
def test_experimental_image_ops(op, attributes):
    Microsoft(op, random(2, 3, 5, 6), domain="", opset=8, **attributes).agrees()


def test_operands_that_do_not_fit_are_named():
    x = random(2, 3, 5, 6)
    Microsoft("Crop", x, domain="", border=[0, 0, 0, 0], scale=[6, 2], fixed=True).refuses("Crop", "6", "5")
    Microsoft("Crop", x, domain="", border=[0, 0, 0, 0], scale=[6, 2]).refuses("Crop")
    Microsoft("ImageScaler", x, domain="", bias=[1.0], fixed=True).refuses("bias", "3 channels")
    Microsoft("BiasGelu", x, random(1), fixed=True).refuses("bias", "[6]")
    Microsoft("SkipLayerNormalization", x[0], x[0], random(5), fixed=True).refuses("gamma", "[6]")
