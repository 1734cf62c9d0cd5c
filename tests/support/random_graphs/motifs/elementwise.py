"""Elementwise ops, and the chains of them that a product or a convolution absorbs."""

import math

import numpy as np
import onnx

from support.random_graphs.generator import ONE, fixed, size_of


def activation(g, x=None):
    x = x or g.pick()
    op = g.one_of(["Relu", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "Clip", "swish", "gelu", "hard_swish"])
    if op == "swish":
        return g.mul(g.or_other(x), g.op("Sigmoid", g.mul(x, 1.702) if g.chance(0.4) else x))
    if op == "Clip":
        bounds = [g.one_of([0.0, -0.5]), g.one_of([6.0, 0.7])]
        return g.op(op, x, *[g.constant(bound) if g.chance(0.8) else None for bound in bounds])
    if op == "LeakyRelu":
        return g.op(op, x, alpha=g.one_of([0.1, 1.5, -0.3]))
    spelt_out = {"gelu": gelu, "hard_swish": hard_swish}
    return spelt_out[op](g, x) if op in spelt_out else g.op(op, x)


def gelu(g, x=None):
    x, kind = x or g.pick(), g.between(0, 3)
    if kind == 3 and g.opset >= 20:
        return g.op("Gelu", x, approximate=g.one_of(["none", "tanh"]))
    if kind == 1:
        cube = g.arithmetic("Pow", x, 3) if g.chance(0.5) else g.mul(g.mul(x, x), g.or_other(x))
        curve = g.op("Tanh", g.mul(g.add(g.or_other(x), g.mul(cube, 0.044715)), (2 / math.pi) ** 0.5))
    elif kind == 2:
        bracket = g.add(g.mul(g.mul(x, 0.044715), x), 1)
        curve = g.op("Tanh", g.mul(g.mul(g.or_other(x), (2 / math.pi) ** 0.5), bracket))
    else:
        curve = g.op("Erf", g.scaled(g.or_other(x), 0.5**0.5))
    factors = [x, g.add(curve, 1), 0.5]
    g.random.shuffle(factors)
    return g.mul(g.mul(*factors[:2]), factors[2])


def hard_swish(g, x=None):
    x, kind = x or g.pick(), g.between(0, 3)
    if kind == 3 and g.opset >= 14:
        return g.op("HardSwish", x)
    if kind == 0:
        alpha = 0.2 if g.chance(2 * g.slip) else 1 / 6
        return g.mul(x, g.op("HardSigmoid", g.or_other(x), alpha=alpha, beta=0.5))
    gate = g.op("Clip", g.add(g.or_other(x), 3), g.constant(0.0), g.constant(6.0))
    return g.mul(x, g.scaled(gate, 1 / 6)) if kind == 1 else g.scaled(g.mul(x, gate), 1 / 6)


def unary(g):
    x = g.pick()
    op = g.one_of("Abs Neg Erf Exp Elu Sin Softplus Identity Dropout Sqrt Log Reciprocal Pow Cast".split())
    if op in ("Sqrt", "Log", "Reciprocal"):
        x = g.op("Add", g.op("Mul", x, x), g.constant(0.5))
    if op == "Pow":
        power = g.one_of([1, 2, 3, 0, 0.5, -1, -0.5, 1.5])
        base = x if power in (1, 2, 3) else g.op("Add", g.op("Abs", x), g.constant(0.5))
        return g.op(op, base, g.constant(np.full([1] * g.one_of([0, 0, 1, 3]), float(power))))
    if op == "Cast":
        return g.to_real(g.op(op, x, to=onnx.TensorProto.DOUBLE, infinite=True))
    return g.op(op, x)


def binary(g, x=None):
    x, op = x or g.pick(), g.one_of("Add Add Add Sub Mul Mul Div Max Min Sum Mean PRelu".split())
    if op == "Div":
        return g.op(op, x, g.positive(g.broadcasting(x.dims)))
    if op == "PRelu":
        return g.op(op, x, g.like(g.broadcasting(x.dims, False)))
    if op in ("Add", "Sub", "Mul") and g.chance(0.25):
        return g.arithmetic(op, x, g.one_of([1, 1, 0, -1, 0.5, 2]))
    inputs = [x, g.pick() if g.chance(0.25) else g.like(g.broadcasting(x.dims))]
    if op in ("Max", "Min", "Sum", "Mean") and g.chance(0.5):
        inputs.append(g.like(x.dims))
    g.random.shuffle(inputs)
    return g.op(op, *inputs)


def condition(g, x):
    if g.chance(0.3):
        return g.flags(g.broadcasting(x.dims))
    test = g.op(g.one_of(["Greater", "Less", "LessOrEqual"]), x, g.weight(g.broadcasting(x.dims), 0.5))
    if g.chance(0.3):
        return g.op(g.one_of(["And", "Or"]), test, condition(g, x))
    return g.op("Not", test) if g.chance(0.2) else test


def select(g):
    x = g.pick()
    if g.chance(0.3):
        return g.mul(x, g.to_real(condition(g, x)))
    return g.op("Where", condition(g, x), *g.random.sample([x, g.like(g.broadcasting(x.dims))], 2))


def batch_norm(g, x=None):
    x = x or g.pick(2, 3, 4)
    dims = fixed(size_of(x.dims[1]))
    mean, var = (g.constant(g.numbers.uniform(low, 1.5, dims[0][0])) for low in (-1, 0.5))
    inputs = x, g.weight(dims), g.weight(dims), mean, var
    if g.opset < 15 or g.depth or g.chance(0.7):
        return g.op("BatchNormalization", *inputs, epsilon=1e-3)
    y, _, _ = g.op("BatchNormalization", *inputs, epsilon=1e-2, training_mode=1, outputs=3)
    del g.pool[-2:]
    return g.op("Relu", y) if g.chance(0.6) else y


def epilogue(g, y, channel):
    """What products and convolutions absorb, and near misses of it, in any order."""
    for _ in range(g.between(0, 4)):
        kind = g.one_of(["channel", "channel", "number", "residual", "activation", "activation", "other"])
        if kind == "channel":
            axis = g.axis(y) if g.chance(2 * g.slip) else channel
            dims = [dim if i == axis % y.rank else ONE for i, dim in enumerate(y.dims)]
            dims = dims[g.one_of([0, axis % y.rank]) :]
            op = g.one_of(["Add", "Add", "Sub", "Mul", "Div"])
            y = g.arithmetic(op, y, g.positive(dims) if op == "Div" else g.weight(dims))
        elif kind == "number":
            y = g.arithmetic(g.one_of(["Add", "Sub", "Mul", "Div"]), y, g.one_of([0.5, -2, 3]))
        elif kind == "residual":
            y = g.add(y, g.like(y.dims))
        elif kind == "activation":
            y = activation(g, y)
        else:
            y = batch_norm(g, y) if channel == 1 else g.swapped(y) if y.rank > 1 else binary(g, y)
    return y


MOTIFS = {activation: 2, gelu: 1, hard_swish: 1, unary: 1, binary: 3, select: 1, batch_norm: 1}
