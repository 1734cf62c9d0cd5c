"""Ops that rearrange elements, of which a plan may make views."""

# ruff: noqa: B905

import numpy as np

from support.random_graphs.case import WORLDS
from support.random_graphs.generator import END, ONE, Unfit, fixed, size_of
from support.random_graphs.motifs.elementwise import activation


def transpose(g):
    x = g.tensor()
    axes = list(range(x.rank))
    if x.rank > 2 and g.chance(0.5):
        return g.op("Transpose", x, perm=g.one_of([[0, *axes[2:], 1], [0, axes[-1], *axes[1:-1]]]))
    return g.op("Transpose", x, **({} if g.chance(0.15) else {"perm": g.random.sample(axes, x.rank)}))


def reshape(g):
    x, kind = g.tensor(), g.between(0, 6)
    parts, at = [[i] for i in range(x.rank)], g.between(0, x.rank - 1)
    if kind == 0:
        return g.op("Flatten", x, axis=g.between(-x.rank, x.rank))
    if kind == 1:
        return g.op("Unsqueeze", x, g.ints([g.between(-x.rank - 1, x.rank)]))
    if kind == 2 and ONE in x.dims:
        return g.op("Squeeze", x, g.ints([g.one_of([i for i in range(x.rank) if x.dims[i] == ONE])]))
    if kind == 3:
        return g.reshaped(x, g.random.sample(parts, x.rank))
    if kind == 4 and x.rank == 4 and not any(size % 4 for size in x.dims[1]):
        return g.op("DepthToSpace", x, blocksize=2)
    middle, rest = ([g.one_of([2, 3, 4]), -1], at + 1) if kind == 4 else ([-1], at + 2)
    y = g.reshaped(x, ([0] * at if g.chance(0.5) else parts[:at]) + middle + parts[rest:])
    return g.op("Reshape", activation(g, y) if g.chance(0.5) else y, g.op("Shape", x)) if kind == 6 else y


def concat(g):
    x = g.tensor()
    axis = g.axis(x) if g.chance(0.6) else min(g.between(0, 1), x.rank - 1)
    at = axis % x.rank
    fits = [y for y in g.pool if y.rank == x.rank and y.dims[:at] + y.dims[at + 1 :] == x.dims[:at] + x.dims[at + 1 :]]
    parts = [x]
    for _ in range(g.between(0, 3)):
        dims = [*x.dims[:at], g.dim() if g.chance(0.9) else (0,) * WORLDS, *x.dims[at + 1 :]]
        parts.append(g.one_of(fits) if g.chance(0.6) else activation(g, x) if g.chance(0.5) else g.like(dims))
    g.random.shuffle(parts)
    return g.op("Concat", *parts, axis=axis)


def overlap(g):
    """An op that may work in place reads a whole and a part of it, which a plan may keep in the same memory."""
    width = g.one_of([4, 16, 16, 48, 528, 1040])
    leading = [ONE] * g.between(0, 1)
    x = g.pick(2, 3) if g.chance(0.3) else g.fresh(leading + fixed(g.one_of([1, 1, 2]), width))
    axis = g.one_of([-2, -2, -1])
    x = activation(g, x)
    if g.chance(0.6):
        others = [activation(g, g.like(x.dims)) for _ in range(g.between(1, 2))]
        whole, part = g.op("Concat", *g.random.sample([x, *others], 1 + len(others)), axis=axis), x
        if g.chance(0.3):
            whole = g.op("Concat", whole, g.like(whole.dims), axis=axis)
    else:
        start = g.between(0, 1)
        whole = g.op("Tile", x, g.ints([1] * (x.rank - 2) + [3, 1]))
        part = g.op("Slice", whole, g.ints([start]), g.ints([start + 1]), g.ints([-2]))
    kind = g.between(0, 3)
    if kind == 0 and part.dims[:-1] == whole.dims[:-1]:
        w = g.weight([part.dims[-1], whole.dims[-1]], max(*part.dims[-1], 1) ** -0.5)
        return g.add(g.op("MatMul", part, w), whole)
    if kind == 1 and g.opset >= 16:
        indices = g.indices(part.dims, whole.dims[axis])
        return g.op("ScatterElements", whole, indices, part, axis=axis, reduction="add")
    if kind == 2 and g.opset >= 17 and axis == -2:
        return g.op("LayerNormalization", whole, g.op("Reshape", part, g.ints([-1])))
    return g.arithmetic(g.one_of(["Add", "Sub", "Mul"]), whole, part)


def slicing(g):
    x = g.tensor()
    axes, bounds = g.axes(x.rank) if g.chance(0.7) else [0], []
    for axis in axes:
        size, step = max(x.dims[axis]), g.one_of([1, 1, 1, 1, 2, 3, -1, -2])
        start, end = g.one_of([0, 0, 1, size // 2, -2]), g.one_of([END, END, size, size // 2 + 1, -1])
        bounds.append((start, end, step) if step > 0 else (g.one_of([-1, END, size // 2]), g.one_of([-END, 0]), step))
    starts, ends, steps = zip(*bounds)
    if g.chance(0.15):
        starts = g.filled(fixed(len(axes)), lambda shape, _: g.numbers.integers(0, 3, shape), 0)
    else:
        starts = g.ints(starts)
    steps = g.ints(steps) if set(steps) != {1} or g.chance(0.5) else None
    return g.op("Slice", x, starts, g.ints(ends), g.ints(axes), steps)


def split(g):
    x = g.tensor()
    axis = g.axis(x) if g.chance(0.6) else min(g.between(0, 1), x.rank - 1)
    size = size_of(x.dims[axis])
    cuts = [size // 2] if g.chance(0.5) else sorted(g.between(0, size) for _ in range(g.between(1, 3)))
    parts = g.op("Split", x, g.ints(np.diff([0, *cuts, size])), axis=axis, outputs=len(cuts) + 1)
    if g.chance(0.4):
        return g.op("Concat", *g.random.sample([activation(g, parts[0]), *parts[1:]], len(parts)), axis=axis)
    return g.mul(parts[0], activation(g, parts[1])) if g.chance(0.5) else parts[0]


def pad(g):
    x, mode = g.tensor(), g.one_of(["constant", "constant", "reflect", "edge"])
    axes = g.axes(x.rank) if g.opset >= 18 and g.chance(0.4) else None
    amounts = [0, 0, 0, 1, 2, -1] if mode == "constant" else [0, 0, 1, 2]
    pads = g.ints(g.random.choices(amounts, k=2 * len(axes or x.dims)))
    value = g.constant(0.5) if mode == "constant" and g.chance(0.4) else None
    return g.op("Pad", x, pads, value, axes and g.ints(axes), mode=mode)


def repeat(g):
    x = g.tensor()
    if g.chance(0.3):
        return g.op("Tile", x, g.ints(g.random.choices([1, 1, 1, 2, 3], k=x.rank)))
    if g.chance(0.3):
        return g.add(x, g.op("ConstantOfShape", g.op("Shape", g.pick()), value=np.array([g.one_of([0.0, 1.0])])))
    return g.op("Expand", x, g.op("Shape", g.pick() if g.chance(0.3) else g.like(g.broadcasting(x.dims))))


def computed_size(g, x, axis):
    """A size of x, or arithmetic on it, as a vector of one element."""
    shape = g.op("Shape", x)
    if g.chance(0.5):
        size = g.op("Unsqueeze", g.op("Gather", shape, g.ints(axis)), g.ints([0]))
    else:
        size = g.op("Slice", shape, g.ints([axis]), g.ints([axis + 1 or END]))
    for _ in range(g.one_of([0, 1, 1, 2])):
        op = g.one_of(["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Cast", "Where"])
        if op == "Cast":
            size = g.op(op, g.op(op, size, to=6), to=7)
        elif op == "Where":
            test = g.op(g.one_of(["Equal", "Less", "Greater"]), size, g.ints([g.one_of([-1, 0, 1, 3])]))
            size = g.op(op, test, g.ints([1]), size)
        elif op in ("Div", "Mod") or g.chance(0.7):
            size = g.op(op, size, g.ints([g.between(1, 3)]))
        else:
            size = g.op(op, size, computed_size(g, g.tensor(), g.one_of([0, -1])))
    return size


def sizing(g):
    """Ops whose settings are computed from shapes."""
    x, kind = g.tensor(), g.between(0, 6)
    axis = g.axis(x)
    size = computed_size(g, x if g.chance(0.7) else g.like(x.dims), axis)
    if kind == 0:
        return g.op("Slice", x, *[g.ints([0]), size] if g.chance(0.5) else [size, g.ints([END])], g.ints([axis]))
    if kind == 1:
        return g.op(
            "Gather",
            x,
            g.op("Range", g.ints(0), g.op("Squeeze", size, g.ints([0])), g.ints(1)),
            axis=axis,
        )
    if kind == 2:
        return g.op("Div", x, g.op("Sqrt", g.to_real(size if g.chance(0.7) else g.op("Size", x))))
    if kind == 3:
        amounts = g.op("Concat", g.ints([0] * (2 * x.rank - 1)), size, axis=0)
        return g.op("Pad", x, amounts)
    if kind == 4:
        rest = g.op("Sub", g.op("Gather", g.op("Shape", x), g.ints([axis])), size)
        return g.op("Split", x, g.op("Concat", size, rest, axis=0), axis=axis, outputs=2)
    if any(array[0] < 0 for array in size.arrays):
        raise Unfit
    if kind == 5:
        return g.op("Reshape", x, g.op("Concat", *g.random.sample([size, g.ints([-1])], 2), axis=0))
    shape = g.op("Concat", size, g.ints([-1] * x.rank), axis=0)  # as PyTorch writes expand()
    ones = g.op("ConstantOfShape", g.op("Shape", shape), value=np.array([1]))
    return g.op("Expand", x, g.op("Where", g.op("Equal", shape, g.op("Mul", ones, g.ints(-1))), ones, shape))


MOTIFS = {transpose: 2, reshape: 2, concat: 2, overlap: 2, slicing: 2, split: 1, pad: 1, repeat: 1, sizing: 2}
