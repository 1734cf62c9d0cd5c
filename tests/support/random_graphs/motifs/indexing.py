"""Gathers, scatters, reductions and other work along an axis."""

# ruff: noqa: B905

import numpy as np

from support.random_graphs.generator import ONE, Unfit, fixed


def gather(g):
    x, kind = g.tensor(), g.between(0, 3)
    axis = g.axis(x) if g.chance(0.5) else 0
    if kind == 0:
        dims = list(x.dims)
        dims[axis] = g.dim()
        return g.op("GatherElements", x, spread_indices(g, dims, axis, x.dims[axis]), axis=axis)
    dims = [g.dim() for _ in range(g.between(0, 2))]
    if kind == 1:
        depth = g.between(1, min(2, x.rank))
        indices = g.indices(dims + fixed(depth), tuple(map(min, zip(*x.dims[:depth]))))
        g.case.declared.get(indices.name, [0])[-1] = depth  # or the result's rank would be unknown
        return g.op("GatherND", x, indices)
    return g.op("Gather", x, g.indices(dims, x.dims[axis], g.one_of([np.int64, np.int32])), axis=axis)


def spread_indices(g, dims, axis, limit):
    """Often one index for a whole row, expanded as PyTorch's exporter does."""
    if g.chance(0.4):
        return g.indices(dims, limit)
    column = g.indices([dim if i == axis % len(dims) else ONE for i, dim in enumerate(dims)], limit)
    return g.op("Expand", column, g.op("Shape", g.like(dims)))


def combining(g):
    ways = ["none"] + ["add", "add", "add", "mul"] * (g.opset >= 16) + ["max", "min"] * (g.opset >= 18)
    return {"reduction": g.one_of(ways)} if g.opset >= 16 else {}


def scatter(g):
    x, how = g.tensor(), combining(g)
    count = ONE if how.get("reduction", "none") == "none" else g.dim()
    if g.chance(0.5):
        return g.op("ScatterND", x, g.indices([count, ONE], x.dims[0]), g.like([count, *x.dims[1:]]), **how)
    axis, dims = g.axis(x), list(x.dims)
    if g.chance(0.2):
        dims = [tuple(min(size, 2) for size in dim) for dim in dims]
    dims[axis] = count
    return g.op("ScatterElements", x, spread_indices(g, dims, axis, x.dims[axis]), g.like(dims), axis=axis, **how)


def edges(g):
    x, count = g.pick(1, 2, 2, 2, 3), g.dim()
    rows = g.op("Gather", x, g.indices([count], x.dims[0]))
    if g.opset < 16 or g.chance(0.3):
        other = g.like([x.dims[0], *g.broadcasting(x.dims[1:])]) if g.chance(0.5) else x
        if other.rank != x.rank:
            raise Unfit
        pairs = g.mul(rows, g.op("Gather", other, g.indices([ONE if g.chance(0.15) else count], x.dims[0])))
        return g.reduce("ReduceSum", pairs, [g.one_of([1, -1]) if x.rank > 1 else 0], g.between(0, 1))
    if g.chance(0.6):
        rows = g.mul(
            rows,
            g.like([count if g.chance(0.8) else tuple(g.one_of([1, n]) for n in count)] + [ONE] * (x.rank - 1)),
        )
    zeros = g.chance(0.5)
    table = g.op("ConstantOfShape", g.op("Shape", x), value=np.zeros(1)) if zeros else g.like(x.dims)
    if g.chance(0.4):
        return g.op("ScatterND", table, g.indices([count, ONE], x.dims[0]), rows, reduction="add")
    targets = g.op("Expand", g.indices([count] + [ONE] * (x.rank - 1), x.dims[0]), g.op("Shape", rows))
    return g.op("ScatterElements", table, targets, rows, axis=0, reduction="add")


def bags(g):
    table = g.pick(1, 2, 3) if g.chance(0.5) else g.weight([g.dim(0), g.dim(0)])
    indices = g.indices([g.dim() for _ in range(g.between(0, 3))], table.dims[0])
    rows = g.op("Gather", table, indices)
    if rows.rank == 0:
        raise Unfit
    axis = indices.rank - 1 if g.chance(0.8) else g.axis(rows)
    return g.reduce(g.one_of(["ReduceSum", "ReduceMean"]), rows, [axis], g.between(0, 1))


def reduction(g):
    x = g.tensor()
    op = "Reduce" + g.one_of("Sum Sum Mean Mean Max Max Min Prod L1 L2 LogSumExp SumSquare".split())
    keepdims = g.between(0, 1)
    y = g.reduce(op, x, g.axes(x.rank) if g.chance(0.9) else None, keepdims)
    return g.op(g.one_of(["Sub", "Mul"]), x, y) if keepdims and g.chance(0.5) else y


def along_axis(g):
    x = g.tensor()
    op, axis = g.one_of(["Softmax", "Softmax", "LogSoftmax", "CumSum", "TopK", "ArgMax", "Trilu"]), g.axis(x)
    if op == "CumSum":
        return g.op(op, x, g.ints(axis), reverse=g.between(0, 1), exclusive=g.between(0, 1))
    if op == "TopK":
        y, _ = g.op(op, x, g.ints([g.between(1, 2)]), axis=axis, largest=g.between(0, 1), outputs=2)
        return y
    if op == "ArgMax":
        return g.op("GatherElements", x, g.op(op, x, axis=axis, keepdims=1), axis=axis)
    if op == "Trilu":
        if g.opset < 14 or x.rank < 2:
            raise Unfit
        return g.op(op, x, g.ints(g.between(-2, 2)), upper=g.between(0, 1))
    return g.op(op, x, axis=axis)


def filtering(g):
    """The result's size depends on the data."""
    x = g.tensor()
    axis = g.axis(x) if g.chance(0.5) else 0
    keep = g.filled([x.dims[axis]], lambda shape, _: g.numbers.random(shape) < 0.7, 0)
    if g.chance(0.5):
        return g.op("Compress", x, keep, axis=axis)
    return g.op("Gather", x, g.op("Squeeze", g.op("NonZero", keep), g.ints([0])), axis=axis)


MOTIFS = {gather: 1, scatter: 1, edges: 1, bags: 1, reduction: 2, along_axis: 1, filtering: 1}
