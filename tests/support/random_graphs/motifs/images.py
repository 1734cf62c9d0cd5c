"""Convolutions, pooling and resizing."""

import math

import numpy as np

from support.random_graphs.generator import ONE, fixed, is_fixed, size_of
from support.random_graphs.motifs.elementwise import epilogue


def pick_image(g):
    found = [x for x in g.pool if x.is_real and 3 <= x.rank <= 5 and is_fixed(x.dims[1])]
    if found and g.chance(0.85):
        return found[-1] if g.chance(0.7) else g.one_of(found)
    batch = g.dim(0.7) if g.chance(0.5) else fixed(g.between(1, 2))[0]
    return g.fresh([batch, g.dim(0), *[g.dim(0.3) for _ in range(g.one_of([1, 2, 2, 2, 2, 3]))]])


def any_window(g, n, kernel=None):
    """Attributes, mostly of a window that keeps the size."""
    if g.chance(0.55):
        k = kernel or g.one_of([1, 3, 3, 3, 5])
        return {"kernel_shape": [k] * n, "pads": [k // 2] * 2 * n, "strides": [g.one_of([1, 1, 1, 2])] * n}
    kernel = [kernel or g.between(1, 4) for _ in range(n)]
    window = {"kernel_shape": kernel, "strides": [g.between(1, 3) for _ in kernel]}
    if g.chance(0.25):
        return window | {"auto_pad": g.one_of(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    dilations = [g.one_of([1, 1, 1, 2]) for _ in kernel]
    return window | {"pads": [g.between(0, k - 1) for k in kernel * 2], "dilations": dilations}


def convolution(g, x=None, group=None, filters=None, window=None):
    x = x or pick_image(g)
    channels = size_of(x.dims[1])
    group = group or g.one_of([1, 1, 1, channels, *[n for n in (2, 3, 4) if channels % n == 0]])
    filters = filters or (g.one_of([channels, g.one_of(g.sizes)]) if group == 1 else group * g.one_of([1, 1, 2, 3]))
    window = window or any_window(g, x.rank - 2)
    shape = [filters, channels // group, *window["kernel_shape"]]
    w = g.weight(fixed(*shape), math.prod(shape[1:]) ** -0.5, 0.93)
    y = g.op("Conv", x, w, g.weight(fixed(filters)) if g.chance(0.6) else None, group=group, **window)
    return epilogue(g, y, 1) if g.chance(0.7) else y


def separable(g):
    y = x = pick_image(g)
    pointwise = {"kernel_shape": [1] * (x.rank - 2)}
    if g.chance(0.7):
        y = convolution(g, x, 1, g.one_of(g.sizes), pointwise)
    channels = size_of(y.dims[1])
    y = convolution(g, y, channels, channels, any_window(g, y.rank - 2, g.one_of([3, 3, 5])))
    y = convolution(g, y, 1, size_of(x.dims[1]), {"kernel_shape": [1] * (y.rank - 2)})
    return g.add(y, x) if g.chance(0.6) else y


def wide_convolution(g):
    """Large enough for Winograd's method."""
    x = g.pick(4)
    if not is_fixed(x.dims[1]) or x.dims[1][0] < 16:
        x = g.fresh([g.one_of([ONE, (1, 2, 1)]), *fixed(g.between(16, 35)), g.dim(), g.dim()])
    pads = [1] * 4 if g.chance(0.6) else g.random.choices([0, 1, 2], k=4)
    return convolution(g, x, 1, g.one_of([x.dims[1][0], g.between(16, 40)]), {"kernel_shape": [3, 3], "pads": pads})


def deconvolution(g):
    x = pick_image(g)
    channels, n = size_of(x.dims[1]), x.rank - 2
    group, each = g.one_of([1, 1, channels]), g.between(1, 5)
    kernel, strides, dilations = ([g.between(1, top) for _ in range(n)] for top in (3, 2, 2))
    w = g.weight(fixed(channels, each, *kernel), (channels // group) ** -0.5)
    b = g.weight(fixed(each * group)) if g.chance(0.5) else None
    pads, extra = ([g.between(0, k - 1) for k in limits] for limits in (kernel * 2, strides))
    y = g.op(
        "ConvTranspose", x, w, b, group=group, strides=strides, dilations=dilations, pads=pads, output_padding=extra
    )
    return epilogue(g, y, 1)


def pooling(g):
    x, op = pick_image(g), g.one_of(["MaxPool", "AveragePool"] * 2 + ["GlobalAveragePool", "GlobalMaxPool"])
    if op.startswith("Global"):
        y = g.op(op, x)
        return g.mul(x, g.op("Sigmoid", y)) if g.chance(0.5) else y
    window = any_window(g, x.rank - 2)
    if op == "AveragePool":
        window["count_include_pad"] = g.between(0, 1)
        if g.opset < 19:
            window.pop("dilations", None)
    return g.op(op, x, ceil_mode=int("auto_pad" not in window and g.chance(0.3)), **window)


def resize(g):
    x = pick_image(g)
    scales = g.constant(np.array([1, 1, *g.random.choices([1, 2, 2, 3, 0.5], k=x.rank - 2)], np.float32))
    if g.chance(0.5):
        return g.op(
            "Resize",
            x,
            None,
            scales,
            mode="nearest",
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
    places = g.one_of(["half_pixel", "align_corners"])
    return g.op("Resize", x, None, scales, mode="linear", coordinate_transformation_mode=places)


MOTIFS = {convolution: 2, separable: 1, wide_convolution: 1, deconvolution: 1, pooling: 1, resize: 1}
