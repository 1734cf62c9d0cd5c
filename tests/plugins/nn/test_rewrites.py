"""The rewrites must apply where they should, and never change a result."""

import os
import re
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from support import Text, assert_close, cli, random


class Net:
    """Builds a model node by node. Arrays among the operands become initializers."""

    def __init__(self, **feed):
        self.feed, self.nodes, self.initializers = feed, [], []

    def __call__(self, op, *operands, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op, [self.name(operand) for operand in operands], names, **attributes))
        return names[0] if outputs == 1 else names

    def name(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.float32(operand) if isinstance(operand, float) else np.asarray(operand)
        self.initializers.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def conv(self, x, inputs, outputs, size=1, group=1, **window):
        filters = random(outputs, inputs // group, size, size) / np.float32(size * (inputs / group) ** 0.5)
        return self("Conv", x, filters, random(outputs), group=group, **{"pads": [size // 2] * 4} | window)

    def batch_norm(self, x, channels, **attributes):
        variance = random(channels, low=0.5, high=2)
        return self("BatchNormalization", x, *random(3, channels), variance, **attributes)

    def case(self, *outputs, free=()):
        """`free` lists the axes of the inputs whose sizes the model does not know."""
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [f"{name}{axis}" if axis in free else size for axis, size in enumerate(x.shape)],
            )
            for name, x in self.feed.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", inputs, results, self.initializers)
        return Text(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)]), **self.feed)


def assert_unchanged(case, gradients=True):
    plain = case.run(optimize=False)
    for threads in (1, 2, 3):
        for got, wanted in zip(case.run(threads=threads), plain, strict=True):
            assert_close(got, wanted, 2e-5 * max(1, np.abs(wanted).max(initial=0)))
    if gradients:
        seeds = [random(*y.shape) for y in plain]
        for got, wanted in zip(case.gradients(*seeds), case.gradients(*seeds, optimize=False), strict=True):
            assert_close(got, wanted, 1e-4 * max(1, np.abs(wanted).max(initial=0)))


@pytest.fixture
def rewrites(tmp_path):
    """How often each rewrite applies to a model."""

    def count(case):
        onnx.save(case.model, tmp_path / "model.onnx")
        np.savez(tmp_path / "in.npz", **case.feed)
        arguments = "run", "model.onnx", "-i", "in.npz", "-o", "out.npz"
        log = cli(*arguments, cwd=tmp_path, env=os.environ | {"SPDLOG_LEVEL": "debug"}).stderr
        return Counter(re.findall(r"rewrite (.+?) at ", log))

    return count


def hard_swish(net, x):
    return net("Div", net("Mul", x, net("Clip", net("Add", x, 3.0), 0.0, 6.0)), 6.0)


ACTIVATIONS = [
    lambda net, x: x,
    lambda net, x: net("Relu", x),
    lambda net, x: net("Clip", x, -0.5, 0.75),
    lambda net, x: net("Sigmoid", x),
    lambda net, x: net("LeakyRelu", x, alpha=0.25),
    lambda net, x: net("Mul", x, net("Sigmoid", x)),
    lambda net, x: net("Sub", net("Mul", 0.5, hard_swish(net, x)), 0.25),
    lambda net, x: net("Mul", net("HardSigmoid", x, alpha=1 / 6), x),
]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("size", "group"), [(1, 1), (3, 1), (3, 20), (5, 2)])
def test_a_residual_block_is_two_convolutions(activation, size, group, rewrites):
    net = Net(x=random(1, 20, 13, 11))
    inner = activation(net, net.batch_norm(net.conv("x", 20, 20, size, group), 20))
    case = net.case(activation(net, net("Add", "x", net.batch_norm(net.conv(inner, 20, 20, size, group), 20))))
    assert_unchanged(case)
    applied = rewrites(case)
    assert applied["fused convolution"] == 2
    assert "elementwise chains" not in applied


@pytest.mark.parametrize("shape", [(1, 8, 5, 5), (1, 8, 29, 30), (3, 8, 16, 150)])
@pytest.mark.parametrize(
    "window", [{}, {"strides": [2, 2]}, {"dilations": [2, 1], "strides": [3, 1]}, {"pads": [4] * 4}]
)
@pytest.mark.parametrize(("expands", "projects"), [(True, True), (True, False), (False, True)])
def test_separable_convolutions_run_as_one(shape, window, expands, projects, rewrites):
    net = Net(x=random(*shape))
    wide = 203 if expands else 8
    y = net("Clip", net.conv("x", 8, wide), 0.0, 6.0) if expands else "x"
    y = net("HardSwish", net.conv(y, wide, wide, 3, wide, **window))
    y = net.conv(y, wide, 8) if projects else y
    case = net.case(net("Add", y, "x") if projects and not window else y)
    assert_unchanged(case, gradients=False)
    assert rewrites(case)["separable convolution"] == 1


def random_layer(net, x, channels, pick):
    """Keeps the channels and the size."""
    vector = random(channels, 1, 1)
    layers = [
        lambda: net.conv(x, channels, channels, pick([1, 3]), pick([1, channels])),
        lambda: net.conv(
            x, channels, channels, pick([1, 2, 3, 5]), pick([1, 2, channels]), pads=None, auto_pad="SAME_LOWER"
        ),
        lambda: net.batch_norm(x, channels, training_mode=pick([0, 1])),
        lambda: pick(ACTIVATIONS)(net, x),
        lambda: net(pick(["Add", "Sub", "Mul"]), *pick([(x, vector), (vector, x), (x, random(12))])),
        lambda: net("Div", x, np.abs(vector) + 1),
        lambda: net("PRelu", x, vector),
        lambda: net("AveragePool", x, kernel_shape=[3, 2], auto_pad="SAME_UPPER"),
        lambda: net("Mul", x, net("Sigmoid", net.conv(net("GlobalAveragePool", x), channels, channels))),
        lambda: net("Sub", x, net("Unsqueeze", net("ReduceMean", x, [-2], keepdims=0), [2])),
        lambda: net("Concat", *net("Split", x, axis=1, num_outputs=2, outputs=2)[::-1], axis=-3),
        lambda: net("Slice", net("Pad", x, [0, 0, 2, 0, 0, 0, 0, 1], mode="edge"), [1, 1], [-1, 99], [2, -1]),
        lambda: net("Resize", net("Resize", x, "", np.float32([1, 1, 2, 1])), "", "", [12], axes=[2], mode="linear"),
    ]
    return pick(layers[:1] * 4 + layers)()


@pytest.mark.parametrize("seed", range(40))
def test_random_convolutional_graphs(seed):
    generator = np.random.default_rng(seed)

    def pick(options):
        return options[generator.integers(len(options))]

    channels = pick([4, 18])
    net = Net(x=random(2, channels, 12, 12))
    values = ["x"]
    for _ in range(9):
        joins = generator.random() < 0.2
        values.append(net("Add", values[-1], pick(values)) if joins else random_layer(net, values[-1], channels, pick))
    outputs = dict.fromkeys([net("Identity", values[-1]), net("Identity", pick(values))])
    assert_unchanged(net.case(*outputs, free=pick([(), (0,), (0, 2, 3)])))


def test_a_squeeze_and_excitation_block_stays_channels_last(rewrites):
    net = Net(x=random(2, 6, 9, 9))
    y = net("MaxPool", net.conv("x", 6, 6, 3), kernel_shape=[2, 2])
    gate = net("HardSigmoid", net.conv(net("GlobalAveragePool", y), 6, 6))
    case = net.case(net.conv(net("Concat", net("Mul", y, gate), y, axis=1), 12, 5, 3), free=(0, 2, 3))
    assert_unchanged(case)
    # The mean, the gate, the product and the concatenation.
    assert rewrites(case)["keep channels last"] == 4


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("axes", [[-1], [2, 1], [1]])
def test_layer_normalization_is_recognized(centered, axes, rewrites):
    net = Net(x=random(2, 3, 8))
    x = net("Sub", "x", net("ReduceMean", "x", axes)) if centered else "x"
    root = net("Sqrt", net("Add", net("ReduceMean", net("Pow", x, 2.0), axes), 1e-3))
    y = net("Div", x, root) if centered else net("Mul", x, net("Reciprocal", root))
    scale, bias = random(2, *(3, 8)[-len(axes) :])
    case = net.case(net("Add", net("Mul", scale, y), bias), free=(0,))
    assert_unchanged(case)
    applied = rewrites(case)
    steps = "layer normalization", "scale into normalization", "bias into normalization"
    assert [applied[step] for step in steps] == [0 if axes == [1] else 1] * 3


def heads(net, name, perm=(0, 2, 1, 3)):
    return net("Transpose", name, perm=perm)


SCORES = {
    "scaled after": lambda net: net("Div", net("MatMul", heads(net, "q"), heads(net, "k", (0, 2, 3, 1))), 3.0),
    "scaled before": lambda net: net(
        "MatMul", net("Mul", heads(net, "q"), 0.5), net("Mul", heads(net, heads(net, "k"), (0, 1, 3, 2)), 0.5)
    ),
    "stacked keys": lambda net: net(
        "MatMul",
        heads(net, "q"),
        net("Reshape", heads(net, net("Reshape", heads(net, "k"), [-1, 7, 8]), (0, 2, 1)), [2, 3, 8, 7]),
    ),
}
MASKS = {
    "none": lambda net, scores: scores,
    "keys": lambda net, scores: net("Add", scores, random(2, 1, 1, 7)),
    "queries": lambda net, scores: net("Add", random(5, 1), scores),
    "filled": lambda net, scores: net("Where", ~np.tri(5, 7, dtype=bool), -np.inf, scores),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("scores", SCORES)
def test_attention_is_recognized(scores, mask, rewrites):
    net = Net(q=random(2, 5, 3, 8), k=random(2, 7, 3, 8), v=random(2, 7, 3, 4))
    weights = net("Softmax", MASKS[mask](net, SCORES[scores](net)), axis=3)
    case = net.case(heads(net, net("MatMul", weights, heads(net, "v"))))
    assert_unchanged(case)
    applied = rewrites(case)
    assert applied["attention"] == 1
    assert applied["transposes into attention"] >= 4


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 5, 4), (3, 4, 6), (1, 6, 2), (1, 1, 6)],
        [(1, 1, 4), (1, 4, 1), (3, 6, 2), (1, 5, 6)],
        [(2, 0, 4), (2, 4, 6), (2, 6, 2), (1, 1, 6)],
        [(2, 5, 4), (2, 4, 0), (2, 0, 2), (1, 1, 1)],
    ],
)
def test_attention_broadcasts_as_the_products_do(shapes):
    net = Net(**{name: random(*shape) for name, shape in zip(["q", "k", "v", "mask"], shapes, strict=True)})
    case = net.case(net("MatMul", net("Softmax", net("Add", net("MatMul", "q", "k"), "mask")), "v"), free=(0, 1, 2))
    assert_unchanged(case)


def masked_attention(select, safe, **feed):
    net = Net(**feed)
    scores, hidden = net("MatMul", "q", "k"), np.float32(-np.inf)
    if select:
        weights = net("Softmax", net("Where", "seen", scores, hidden))
    else:
        weights = net("Softmax", net("Add", scores, net("Where", "seen", np.float32(0), hidden)))
    if safe:
        weights = net("Where", net("IsNaN", weights), np.float32(0), weights)
    return net.case(net("MatMul", weights, "v"))


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("select", [False, True])
def test_fused_attention_makes_and_hides_the_nans_that_the_nodes_do(select, safe, rewrites):
    k, seen = random(2, 4, 6), random(2, 5, 6) > -1
    k[0, :, 1], seen[0, :3, 1], seen[1, 2] = np.nan, False, False
    case = masked_attention(select, safe, q=random(2, 5, 4), k=k, v=random(2, 6, 3), seen=seen)
    (y,) = case.run()
    assert_close(y, case.run(optimize=False)[0])
    assert np.isnan(y[0, 0]).any() == (not select and not safe)
    assert np.isnan(y[1, 2]).any() == (not safe)
    assert rewrites(case)["attention"] == 1


@pytest.mark.parametrize("select", [False, True])
def test_a_safe_softmax_has_a_finite_gradient(select):
    seen = np.tri(5, 6, -1, bool)
    masked_attention(select, True, q=random(2, 5, 4), k=random(2, 4, 6), v=random(2, 6, 3), seen=seen).check_gradient(
        ["q", "k", "v"]
    )


def ones_by_keys(net, one):
    length = net("Shape", "q", start=1, end=2)
    return net("Expand", one, net("Concat", length, net("Shape", "k", start=2), axis=0))


def positions(net, name, axis):
    return net("Range", np.int64(0), net("Gather", net("Shape", name), np.int64(axis)), np.int64(1))


LOWEST = float(np.finfo(np.float32).min)
CAUSAL_MASKS = {
    "stored": lambda net: net("Identity", np.where(np.tri(100), 0, -1e9).astype(np.float32)[None]),
    "traced": lambda net: net("Where", net("Equal", net("Trilu", ones_by_keys(net, 1.0), upper=0), 0.0), -np.inf, 0.0),
    "boolean": lambda net: net("Where", net("Trilu", ones_by_keys(net, True), upper=0), 0.0, -np.inf),
    "upper": lambda net: net("Trilu", ones_by_keys(net, LOWEST), np.int64(1)),
    "scaled": lambda net: net("Mul", net("Sub", 1.0, net("Trilu", ones_by_keys(net, 1.0), upper=0)), -1e4),
    "compared": lambda net: net(
        "Where", net("Greater", positions(net, "k", 2), net("Unsqueeze", positions(net, "q", 1), [1])), LOWEST, 0.0
    ),
}
OTHER_MASKS = {
    "shifted": lambda net: net("Trilu", ones_by_keys(net, LOWEST), np.int64(2)),
    "reversed": lambda net: net("Trilu", ones_by_keys(net, LOWEST), np.int64(-1), upper=0),
    "holed": lambda net: net("Identity", np.where(np.tri(100) != np.eye(100, k=-99), 0, -1e9).astype(np.float32)),
    "one row": lambda net: net("Identity", np.where(np.tri(1, 100), 0, -1e9).astype(np.float32)),
}


@pytest.mark.parametrize("free", [(), (1, 2)])
@pytest.mark.parametrize("mask", CAUSAL_MASKS | OTHER_MASKS)
def test_a_causal_mask_becomes_an_attribute(mask, free, rewrites):
    net = Net(q=random(2, 100, 4), k=random(2, 4, 100), v=random(2, 100, 3))
    bias = (CAUSAL_MASKS | OTHER_MASKS)[mask](net)
    case = net.case(net("MatMul", net("Softmax", net("Add", net("MatMul", "q", "k"), bias)), "v"), free=free)
    assert_close(case.run(), case.run(optimize=False))
    dy = random(2, 100, 3)
    assert_close(*(case.gradients(dy, wrt=["q", "k", "v"], optimize=optimize) for optimize in (True, False)), 1e-4)
    is_surely_causal = mask in CAUSAL_MASKS and not (free and mask == "stored")
    assert rewrites(case)["causal mask into attention"] == is_surely_causal
    for name, place in ("k", (0, 0, 99)), ("v", (1, 99, 0)):
        case.feed[name][place] = np.nan
    assert_close(case.run(), case.run(optimize=False))


def traced_group_norm(net, x):
    normalized = net("InstanceNormalization", net("Reshape", x, [0, 4, -1]), np.ones(4, "f"), np.zeros(4, "f"))
    return net("Add", net("Mul", net("Reshape", normalized, net("Shape", x)), random(20, 1, 1)), random(20, 1, 1))


IMAGE_NORMS = {
    "traced": traced_group_norm,
    "groups": lambda net, x: net("GroupNormalization", x, random(20), random(20), num_groups=5),
    "instance": lambda net, x: net("InstanceNormalization", x, random(20), random(20)),
    "batch": lambda net, x: net.batch_norm(x, 20, training_mode=1, outputs=3)[0],
}
GATES = {
    "relu": lambda net, x: net("Relu", x),
    "swish": lambda net, x: net("Mul", x, net("Sigmoid", x)),
    "gelu": lambda net, x: net("Gelu", x),
}


@pytest.mark.parametrize("free", [(), (0, 2, 3)])
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("norm", IMAGE_NORMS)
def test_images_are_normalized_with_their_channels_last(norm, gate, free, rewrites):
    net = Net(x=random(3, 2, 11, 13) + 3)
    case = net.case(net.conv(GATES[gate](net, IMAGE_NORMS[norm](net, net.conv("x", 2, 20))), 20, 3), free=free)
    assert_unchanged(case, gradients=False)
    dy, names = random(3, 3, 11, 13), ["x", *(c.name for c in net.initializers if c.dims and c.dims[0] == 20)][:5]
    found, plain = (case.gradients(dy, wrt=names, optimize=optimize) for optimize in (True, False))
    assert_close(found, plain, 1e-3)
    applied = rewrites(case)
    assert (applied["channels-last groups"], applied["activation into normalization"]) == (norm != "batch", 1)
