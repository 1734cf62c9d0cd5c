"""Products, attention, norms and recurrent layers, as ops and as exporters spell them out."""

# ruff: noqa: B905

import math

import numpy as np

from support.random_graphs.case import WORLDS
from support.random_graphs.generator import ONE, Unfit, fixed, size_of
from support.random_graphs.motifs.elementwise import epilogue


def product(g):
    x = g.tensor()
    if x.rank > 1 and g.chance(0.2):
        x = g.swapped(x)
    on_left = x.rank > 1 and g.chance(0.15)
    inner = x.dims[-2 if on_left else -1]
    batch = g.broadcasting(x.dims[:-2]) if g.chance(0.3) else []
    dims = [inner, g.one_of([inner, g.dim(0.1), g.dim(0.1)])][:: -1 if on_left else 1]
    scale = max(*inner, 1) ** -0.5
    if g.chance(0.06):
        other = g.like([inner], scale)
    elif g.chance(0.3):
        other = g.swapped(g.like(batch + dims[::-1], scale))
    else:
        other = g.like(batch + dims, scale)
    y = g.op("MatMul", *((other, x) if on_left else (x, other)))
    return epilogue(g, y, -1) if y.rank else y


def gemm(g):
    x, trans_a, trans_b = g.pick(2), int(g.chance(0.25)), g.between(0, 1)
    rows, inner = x.dims[:: -1 if trans_a else 1]
    columns = g.one_of([inner, g.dim(0.1)])
    w = g.like([inner, columns][:: -1 if trans_b else 1], max(*inner, 1) ** -0.5)
    c = g.like(g.broadcasting([rows, columns], False)) if g.chance(0.8) else None
    alpha, beta = g.one_of([1.0, 1.0, 0.5, -2.0]), g.one_of([1.0, 1.0, 0.5, 0.0])
    return epilogue(g, g.op("Gemm", x, w, c, transA=trans_a, transB=trans_b, alpha=alpha, beta=beta), -1)


def einsum(g):
    x = g.pick(1, 2, 3, 4)
    dims = dict(zip("abcd", x.dims)) | {"z": g.dim()}
    left = "abcd"[: x.rank]
    right = g.random.sample(sorted(dims), g.between(1, min(3, len(dims))))
    result = [letter for letter in sorted({*left, *right}) if g.chance(0.7)]
    g.random.shuffle(result)
    other = g.like([dims[letter] for letter in right], 0.3)
    return g.op("Einsum", x, other, equation=f"{left},{''.join(right)}->{''.join(result)}")


def quantized(g):
    x = g.tensor()
    if g.case.real != np.float32 or g.depth:
        raise Unfit
    scale, zero = g.constant(1 / 32), g.constant(np.uint8(g.between(100, 140)))
    if g.chance(0.3):
        if any((np.abs(array * 32 % 1 - 0.5) < 1e-3).any() for array in x.arrays):  # it could round either way
            raise Unfit
        return g.op("DequantizeLinear", g.op("QuantizeLinear", x, scale, zero), scale, zero)
    k, n = size_of(x.dims[-1]), g.one_of(g.sizes)
    w = g.constant(g.numbers.integers(-60, 60, (k, n)).astype(np.int8))
    each = [n] * g.between(0, 1)
    zeros, scales = g.numbers.integers(-3, 3, each).astype(np.int8), g.numbers.uniform(0.5, 1, each) / 60
    if g.chance(0.3):
        weights = g.op("DequantizeLinear", w, g.constant(scales), g.constant(zeros), axis=1)
        return epilogue(g, g.op("MatMul", x, weights), -1)
    a = g.filled(x.dims, lambda shape, _: g.numbers.integers(0, 256, shape).astype(np.uint8), 0)
    sums = g.op("Cast", g.op("MatMulInteger", a, w, zero, g.constant(zeros)), to=1, infinite=True)
    return epilogue(g, g.op("Mul", sums, g.constant(scales / 100)), -1)


def attention(g):
    x, heads = g.pick(2, 3, 3, 4), g.between(1, 3)
    if x.rank == 4 and g.opset >= 23 and g.chance(0.7):
        length, shared = g.one_of([x.dims[2], g.dim()]), g.one_of([x.dims[1], ONE])
        k, v = (g.like([x.dims[0], shared, length, depth]) for depth in (x.dims[3], g.dim()))
        mask = g.like([x.dims[2], length]) if g.chance(0.5) else None
        return g.op("Attention", x, k, v, mask, is_causal=g.between(0, 1), scale=0.3)
    splits = x.rank == 3 and g.chance(0.5)
    if splits:
        width, depth = size_of(x.dims[2]), g.one_of([1, 2, 4, 5, 8, 16])
        projected = [g.op("MatMul", x, g.weight(fixed(width, heads * depth), width**-0.5)) for _ in range(3)]
        shape = g.sizes_of(x, [[0], [1], heads, depth]) if g.chance(0.5) else g.ints([0, 0, heads, depth])
        q, k, v = (g.op("Reshape", part, shape) for part in projected)
        q, v = (g.op("Transpose", part, perm=[0, 2, 1, 3]) for part in (q, v))
        direct = g.chance(0.5)
        k = g.op("Transpose", k, perm=[0, 2, 3, 1] if direct else [0, 2, 1, 3])
    else:
        q, length, direct = x, g.one_of([x.dims[-2], g.dim()]), g.chance(0.2)
        batches = [[ONE if g.chance(0.15) else dim for dim in x.dims[:-2]] for _ in range(2)]
        if x.rank > 2 and g.chance(0.2):
            batches[1] = g.broadcasting(x.dims[:-2])
        k = g.like(batches[0] + [length, x.dims[-1]][:: -1 if direct else 1])
        v = g.like(batches[1] + [length, g.one_of([x.dims[-1], g.dim()])])
    if not direct and k.rank == 4 and g.chance(0.3):
        stack = g.op("Transpose", g.reshaped(k, [-1, [2], [3]]), perm=[0, 2, 1])
        k = g.reshaped(stack, [[0], [1], [3], [2]], k)
    elif not direct:
        k = g.swapped(k)
    q, k = (g.scaled(part, g.one_of([0.5, 0.7])) if g.chance(0.3) else part for part in (q, k))
    scores = g.op("MatMul", q, k)
    if g.chance(0.6):
        scores = g.scaled(scores, g.one_of([0.25, 0.35, -0.5]))
    weights = g.op("Softmax", masked(g, scores), axis=g.axis(scores) if g.chance(2 * g.slip) else -1)
    y = g.op("MatMul", weights, v)
    if splits or g.chance(0.3):
        y = g.op(
            "Transpose",
            y,
            perm=[0, 2, 1, 3] if splits else [*g.random.sample(range(y.rank - 1), y.rank - 1), y.rank - 1],
        )
    return g.op("Reshape", y, g.ints([0, 0, heads * depth])) if splits else y


def masked(g, scores):
    kind, dims = g.between(0, 3), g.broadcasting(scores.dims)
    if kind == 0:
        return scores
    if kind == 1 or not dims:
        return g.add(scores, g.like(dims))
    lowest = g.one_of([-np.inf, -np.inf, -1e4, float(np.finfo(np.float16).min)])

    def keep(shape, _):
        kept = g.numbers.random(shape) < 0.6
        kept[..., -1:] = True
        return kept

    if kind == 2:
        mask = g.filled(dims, lambda *at: np.where(keep(*at), 0, lowest))
        return g.op("Add", *g.random.sample([scores, mask], 2), infinite=True)
    if g.chance(0.5):
        return g.op("Where", g.filled(dims, keep), scores, g.constant(lowest), infinite=True)
    return g.op("Where", g.filled(dims, lambda *at: ~keep(*at)), g.constant(lowest), scores, infinite=True)


def spelt_norm(g):
    x = g.tensor()
    count = g.between(1, x.rank) if g.chance(0.25) else 1

    def mean(y):
        axes = [g.one_of([axis, axis + x.rank]) for axis in range(-count, 0)]
        axes = g.axes(y.rank) if g.chance(2 * g.slip) else axes
        return g.reduce("ReduceMean", y, axes, int(not g.chance(g.slip)))

    d = g.op("Sub", x, mean(g.or_other(x))) if g.chance(0.7) else x
    square = g.op("Pow", d, g.constant(2.0)) if g.chance(0.6) else g.op("Mul", d, d)
    epsilon = np.full([1] * (g.between(1, 4) if g.chance(g.slip) else 0), g.one_of([1e-3, 1e-2, 0.5]))
    root = g.op("Sqrt", g.op("Add", *[mean(square), g.constant(epsilon)][:: g.one_of([1, 1, 1, -1])]))
    if g.chance(0.6):
        y = g.op("Div", g.or_other(d), root)
    else:
        y = g.mul(d, g.op("Reciprocal", root) if g.chance(0.5) else g.arithmetic("Div", 1, root))
    for apply in [g.mul, g.add, g.mul][g.chance(0.15) : g.between(1, 3)]:
        y = apply(y, g.like(g.broadcasting(y.dims) if g.chance(0.2) else x.dims[-count:]))
    return y


def norm(g):
    if g.opset < 17 or g.chance(0.3):
        x = g.pick(3, 4)
        inputs = x, g.weight(x.dims[1:2]), g.weight(x.dims[1:2])
        if g.opset >= 21 and g.chance(0.6):
            return g.op("GroupNormalization", *inputs, num_groups=math.gcd(size_of(x.dims[1]), g.between(1, 4)))
        return g.op("InstanceNormalization", *inputs)
    x = g.tensor()
    if g.opset >= 23 and g.chance(0.5) and min(x.dims[-1]) > 0:
        return g.op("RMSNormalization", x, g.like(x.dims[-1:]))
    axis = g.axis(x) if g.chance(0.3) else -1
    bias = g.like(x.dims[axis:]) if g.chance(0.6) else None
    return epilogue(g, g.op("LayerNormalization", x, g.like(x.dims[axis:]), bias, axis=axis), -1)


def recurrence(g):
    x, op = g.pick(3), g.one_of(["LSTM", "LSTM", "GRU", "GRU", "RNN"])
    if g.chance(0.5):
        x = g.op("Transpose", x, perm=[1, 0, 2])
    direction = g.one_of(["forward", "forward", "reverse", "bidirectional", "bidirectional"])
    d, n, width = 1 + (direction == "bidirectional"), g.one_of(g.sizes), size_of(x.dims[2])
    gates, layout = {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * n, int(g.opset >= 14 and g.chance(0.15))
    steps, batch = x.dims[:2][:: -1 if layout else 1]
    if min(steps) == 0:
        raise Unfit

    def state():
        if g.chance(0.4):
            return None
        if g.chance(0.6):
            return g.like([(d,) * WORLDS, batch][:: -1 if layout else 1] + fixed(n))
        shape = g.sizes_of(x, [[0], d, n] if layout else [d, [1], n])
        return g.op("ConstantOfShape", shape, value=np.array([g.one_of([0.0, 0.0, 0.5])]))

    def lengths(shape, world):
        return g.numbers.integers(1, 1 + (min(steps) if world is None else steps[world]), shape).astype(np.int32)

    inputs = [x, g.weight(fixed(d, gates, width), width**-0.5), g.weight(fixed(d, gates, n), n**-0.5)]
    inputs += [g.weight(fixed(d, 2 * gates)) if g.chance(0.7) else None]
    inputs += [g.filled([batch], lengths, 0.2) if g.chance(0.3) else None, state()]
    if op == "LSTM":
        inputs += [state(), g.weight(fixed(d, 3 * n), 0.5) if g.chance(0.15) else None]
    more = ({"linear_before_reset": g.between(0, 1)} if op == "GRU" else {}) | ({"layout": 1} if layout else {})
    y, *states = g.op(op, *inputs, hidden_size=n, direction=direction, outputs=2 + (op == "LSTM"), **more)
    for unused in (value for value in states if g.chance(0.6)):
        g.pool.remove(unused)
    kind = g.between(0, 3)
    if kind == 0:
        return g.op("Transpose", y, perm=[*g.random.sample(range(3), 3), 3])
    if kind == 1 and d == 1:
        y = g.op("Squeeze", y, g.ints([2 if layout else 1]))
    elif kind < 3:
        y = g.op("Reshape", g.op("Transpose", y, perm=[0, 2, 1, 3]), g.ints([0, 0, -1]))
    return g.op("Transpose", y, perm=[1, 0, 2]) if y.rank == 3 and g.chance(0.7) else y


MOTIFS = {product: 2, gemm: 1, einsum: 1, quantized: 1, attention: 2, spelt_norm: 2, norm: 1, recurrence: 2}
