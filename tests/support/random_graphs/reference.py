"""Each op in NumPy, with every float a float64. A ValueError refuses operands on which runtimes may differ."""

# ruff: noqa: B905

import functools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def gelu(x, approximate="none"):
    curve = erf(x / 2**0.5) if approximate == "none" else np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))
    return x * (1 + curve) / 2


def log_softmax(x, axis=-1):
    x = x - x.max(axis, keepdims=True, initial=-np.inf)
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def reduction(function):
    def run(x, listed=None, axes=None, keepdims=1):
        axes = axes if listed is None else listed
        return function(x, axis=None if axes is None else tuple(axes), keepdims=bool(keepdims))

    return run


def windows(x, fill, kernel_shape, strides=None, dilations=None, pads=None, auto_pad=None, ceil_mode=0, past=None):
    """[batch, channel, *positions, *kernel]. `past` fills what ceil_mode adds."""
    n = len(kernel_shape)
    strides, dilations, pads = strides or [1] * n, dilations or [1] * n, pads or [0] * 2 * n
    spans = [(k - 1) * d + 1 for k, d in zip(kernel_shape, dilations)]
    edges, extra = [(0, 0)] * 2, [(0, 0)] * 2
    for i, (size, span, stride) in enumerate(zip(x.shape[2:], spans, strides)):
        before, after = pads[i], pads[n + i]
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            total = (-(-size // stride) - 1) * stride + span - size
            if total < 0:
                raise ValueError("runtimes differ on negative padding")
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        room = size + before + after - span
        if size == 0 or room < 0 or (ceil_mode and -(-room // stride) * stride >= size + before):
            raise ValueError("a window is outside the image")
        edges.append((before, after))
        extra.append((0, -room % stride if ceil_mode else 0))
    x = np.pad(x, edges, constant_values=fill)
    if ceil_mode:
        x = np.pad(x, extra, constant_values=fill if past is None else past)
    steps = [slice(None, None, step) for step in (1, 1, *strides, *dilations)]
    return sliding_window_view(x, spans, range(2, n + 2))[tuple(steps)]


def per_channel(v, x):
    return v.reshape(-1, *[1] * (x.ndim - 2))


def conv(x, w, b=None, group=1, kernel_shape=None, **window):
    n = x.ndim - 2
    patches = np.moveaxis(windows(x, 0, w.shape[2:], **window), 1, n + 1)
    rows = patches.reshape(math.prod(patches.shape[: n + 1]), group, w[0].size).swapaxes(0, 1)
    y = (rows @ w.reshape(group, len(w) // group, -1).swapaxes(1, 2)).swapaxes(0, 1)
    y = np.moveaxis(y.reshape(*patches.shape[: n + 1], len(w)), -1, 1)
    return y if b is None else y + per_channel(b, y)


def conv_transpose(x, w, b=None, *, group, strides, dilations, pads, output_padding):
    n = x.ndim - 2
    full = [(s - 1) * t + (k - 1) * d + 1 for s, t, k, d in zip(x.shape[2:], strides, w.shape[2:], dilations)]
    y = np.zeros([len(x), w.shape[1] * group, *np.add(full, output_padding)])
    for at in np.ndindex(w.shape[2:]):
        parts = zip(np.split(x, group, 1), np.split(w[(..., *at)], group))
        part = np.concatenate([np.einsum("nc...,cm->nm...", a, f) for a, f in parts], 1)
        y[
            (
                ...,
                *[slice(k * d, k * d + (s - 1) * t + 1, t) for k, d, s, t in zip(at, dilations, x.shape[2:], strides)],
            )
        ] += part
    if any(pads[i] + pads[n + i] >= y.shape[2 + i] or x.shape[2 + i] == 0 for i in range(n)):
        raise ValueError("nothing is left")
    y = y[(..., *[slice(pads[i], y.shape[2 + i] - pads[n + i]) for i in range(n)])]
    return y if b is None else y + per_channel(b, y)


def average_pool(x, count_include_pad=0, **window):
    axes = tuple(range(2 - x.ndim, 0))
    counts = windows(np.ones((1, 1, *x.shape[2:])), count_include_pad, past=0, **window).sum(axes)
    return windows(x, 0, **window).sum(axes) / counts


def resize(x, _, scales, mode, coordinate_transformation_mode, nearest_mode=None):
    for axis, scale in enumerate(scales):
        size = x.shape[axis]
        if scale == 1:
            continue
        if size * float(scale) % 1 or size * scale < 2:
            raise ValueError("runtimes differ on such sizes")
        at = np.arange(int(size * scale))
        at = {"asymmetric": at / scale, "half_pixel": (at + 0.5) / scale - 0.5}.get(
            coordinate_transformation_mode, at * (size - 1) / (len(at) - 1)
        ).clip(0, size - 1)
        low = at.astype(int)
        part = ((at - low) * (mode == "linear")).reshape(-1, *[1] * (x.ndim - 1 - axis))
        x = x.take(low, axis) * (1 - part) + x.take(np.minimum(low + 1, size - 1), axis) * part
    return x


def layer_norm(x, scale, bias=0, axis=-1):
    if scale.shape != x.shape[axis:]:
        raise ValueError("runtimes differ on scales that broadcast")
    return normalize(x, range(axis % x.ndim, x.ndim), 1e-5) * scale + bias


def normalize(x, axes, epsilon):
    axes = tuple(axes)
    if 0 in [x.shape[axis] for axis in axes]:
        raise ValueError("no statistics")
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def batch_norm(x, scale, bias, mean, var, epsilon=1e-5, training_mode=0):
    if not training_mode:
        return (x - per_channel(mean, x)) * per_channel(scale / np.sqrt(var + epsilon), x) + per_channel(bias, x)
    axes = (0, *range(2, x.ndim))
    y = normalize(x, axes, epsilon) * per_channel(scale, x) + per_channel(bias, x)
    return [y, 0.9 * mean + 0.1 * x.mean(axes), 0.9 * var + 0.1 * x.var(axes)]


def recurrent(op, x, w, r, b=None, lens=None, h0=None, c0=None, p=None, *, hidden_size, direction, layout=0, **more):
    if layout:
        x, h0, c0 = (None if v is None else v.swapaxes(0, 1) for v in (x, h0, c0))
    steps, batch, _ = x.shape
    if steps == 0:
        raise ValueError("runtimes differ on empty sequences")
    n = hidden_size
    y = np.zeros((steps, len(w), batch, n))
    hs, cs = (np.zeros(y.shape[1:]) if v is None else v.copy() for v in (h0, c0))
    for d in range(len(w)):
        wb, rb = (np.zeros(w.shape[1]),) * 2 if b is None else np.split(b[d], 2)
        pi, po, pf = (0, 0, 0) if p is None else np.split(p[d], 3)
        h, c = hs[d], cs[d]
        for t in range(steps)[:: -1 if d or direction == "reverse" else 1]:
            u, v = x[t] @ w[d].T + wb, h @ r[d].T + rb
            s, next_c = u + v, c
            if op == "RNN":
                next_h = np.tanh(s)
            elif op == "GRU":
                z, reset = sigmoid(s[:, :n]), sigmoid(s[:, n : 2 * n])
                old = (
                    reset * v[:, 2 * n :]
                    if more["linear_before_reset"]
                    else (reset * h) @ r[d, 2 * n :].T + rb[2 * n :]
                )
                next_h = (1 - z) * np.tanh(u[:, 2 * n :] + old) + z * h
            else:
                next_c = sigmoid(s[:, 2 * n : 3 * n] + pf * c) * c + sigmoid(s[:, :n] + pi * c) * np.tanh(s[:, 3 * n :])
                next_h = sigmoid(s[:, n : 2 * n] + po * next_c) * np.tanh(next_c)
            running = True if lens is None else (t < lens)[:, None]
            h, c = np.where(running, next_h, h), np.where(running, next_c, c)
            y[t, d] = h * running
        hs[d], cs[d] = h, c
    return [y.transpose(2, 0, 1, 3), hs.swapaxes(0, 1), cs.swapaxes(0, 1)] if layout else [y, hs, cs]


def reshape(x, shape, allowzero=0):
    return x.reshape([x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(shape)])


def slice_(x, starts, ends, axes=None, steps=None):
    index = [slice(None)] * x.ndim
    for i, (start, end) in enumerate(zip(starts, ends)):
        axis, step = i if axes is None else axes[i], 1 if steps is None else steps[i]
        if step < 0 and start < -x.shape[axis]:
            raise ValueError("NumPy and ONNX clamp this differently")
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


def split(x, sizes, axis):
    if sizes.sum() != x.shape[axis] or (sizes < 0).any():
        raise ValueError("the sizes do not add up")
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def pad(x, pads, value=None, axes=None, mode="constant"):
    edges = [(0, 0)] * x.ndim
    for i, axis in enumerate(range(x.ndim) if axes is None else axes):
        edges[axis] = pads[i], pads[len(pads) // 2 + i]
    if any(-min(a, 0) - min(b, 0) > size for (a, b), size in zip(edges, x.shape)):
        raise ValueError("more is cut than there is")
    if mode != "constant" and (x.size == 0 or any(max(edge) >= size for edge, size in zip(edges, x.shape))):
        raise ValueError("too little to repeat")
    x = x[tuple(slice(max(-a, 0), size + min(b, 0)) for (a, b), size in zip(edges, x.shape))]
    fill = {"constant_values": 0 if value is None else value} if mode == "constant" else {}
    return np.pad(x, np.maximum(edges, 0), mode, **fill)


def scatter(x, index, updates, reduction):
    x = x.copy()
    if reduction != "none":
        {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction].at(x, index, updates)
        return x
    counts = np.zeros(x.shape, int)
    np.add.at(counts, index, 1)
    if counts.max(initial=0) > 1:
        raise ValueError("an index repeats")
    x[index] = updates
    return x


def along(indices, axis):
    index = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


def scatter_elements(x, indices, updates, axis=0, reduction="none"):
    if indices.shape != updates.shape:
        raise ValueError("the shapes differ")
    return scatter(x, along(indices, axis), updates, reduction)


def scatter_nd(x, indices, updates, reduction="none"):
    if updates.shape != indices.shape[:-1] + x.shape[indices.shape[-1] :]:
        raise ValueError("the shapes differ")
    return scatter(x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


def gemm(a, b, c=None, alpha=1.0, beta=1.0, transA=0, transB=0):
    y = alpha * (a.T if transA else a) @ (b.T if transB else b)
    return y if c is None else y + beta * np.broadcast_to(c, y.shape)


def top_k(x, k, axis, largest):
    if k[0] > x.shape[axis]:
        raise ValueError("there are too few")
    order = np.argsort(-x if largest else x, axis, kind="stable").take(range(k[0]), axis)
    return [np.take_along_axis(x, order, axis), order]


def cumsum(x, axis, reverse, exclusive):
    y = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    return y - x if exclusive else y


def depth_to_space(x, blocksize):
    n, c, h, w = x.shape
    y = x.reshape(n, 2, 2, c // 4, h, w).transpose(0, 3, 4, 1, 5, 2)
    return y.reshape(n, c // 4, 2 * h, 2 * w)


def attention(q, k, v, mask=None, *, is_causal, scale):
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * scale
    if 0 in scores.shape:
        raise ValueError("runtimes differ on empty sequences")
    scores = scores if mask is None else scores + np.broadcast_to(mask, scores.shape)
    return np.exp(log_softmax(np.where(np.tri(*scores.shape[2:]), scores, -np.inf) if is_causal else scores)) @ v


def product(x, **how):
    if np.maximum(np.abs(x), 1).prod(**how).max(initial=0) > 1e4:
        raise ValueError("in some order, the product overflows")
    return x.prod(**how)


def divide(a, b):
    return a / b if a.dtype == float else np.trunc(a / b).astype(a.dtype)


def on_axis(v, x, axis):
    return v if v.ndim == 0 else v.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def fold(function):
    return lambda *xs: functools.reduce(function, xs)


# They only move or choose elements.
EXACT = {
    "Abs": np.abs,
    "And": np.logical_and,
    "ArgMax": lambda x, axis, keepdims: x.argmax(axis, keepdims=bool(keepdims)),
    "Cast": lambda x, to: x.astype({6: np.int32, 7: np.int64, 9: bool}.get(to, float)),
    "Clip": lambda x, low=None, high=None: x if low is None and high is None else np.clip(x, low, high),
    "Compress": lambda x, keep, axis: x.compress(keep, axis),
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "ConstantOfShape": lambda shape, value: np.full(shape, value[0]),
    "DepthToSpace": depth_to_space,
    "DequantizeLinear": lambda x, scale, zero, axis=1: (
        (x - on_axis(zero, x, axis).astype(float)) * on_axis(scale, x, axis)
    ),
    "Dropout": lambda x: x,
    "Equal": np.equal,
    "MatMulInteger": lambda a, b, a0, b0: (a.astype(np.int32) - a0) @ (b.astype(np.int32) - b0),
    "Mod": np.mod,
    "QuantizeLinear": lambda x, scale, zero: (np.rint(x / scale) + zero).clip(0, 255).astype(np.uint8),
    "Size": lambda x: np.array(x.size),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Flatten": lambda x, axis: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Gather": lambda x, indices, axis=0: x[(slice(None),) * (axis % x.ndim) + (indices,)],
    "GatherElements": lambda x, indices, axis: x[along(indices, axis)],
    "GatherND": lambda x, indices: x[tuple(np.moveaxis(indices, -1, 0))],
    "GlobalMaxPool": lambda x: x.max(tuple(range(2, x.ndim)), keepdims=True),
    "Greater": np.greater,
    "Identity": lambda x: x,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": fold(np.maximum),
    "MaxPool": lambda x, **window: windows(x, -np.inf, **window).max(tuple(range(2 - x.ndim, 0))),
    "Min": fold(np.minimum),
    "Neg": np.negative,
    "NonZero": lambda x: np.array(x.nonzero()),
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pad": pad,
    "Range": np.arange,
    "ReduceMax": reduction(np.max),
    "ReduceMin": reduction(np.min),
    "Relu": lambda x: np.maximum(x, 0),
    "Reshape": reshape,
    "Shape": lambda x: np.array(x.shape, np.int64),
    "Slice": slice_,
    "Split": split,
    "Squeeze": lambda x, axes: x.squeeze(tuple(axes)),
    "Tile": np.tile,
    "TopK": top_k,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Trilu": lambda x, k, upper: (np.triu if upper else np.tril)(x, k),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Where": np.where,
}
# Their rounding error is relative to each element.
RELATIVE = {
    "Add": np.add,
    "Div": divide,
    "Exp": np.exp,
    "LeakyRelu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "Mul": np.multiply,
    "PRelu": lambda x, slope: np.where(x < 0, np.broadcast_to(slope, x.shape) * x, x),
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "ReduceProd": reduction(product),
    "Softmax": lambda x, axis=-1: np.exp(log_softmax(x, axis)),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}
# Their rounding error is relative to the largest element.
ABSOLUTE = {
    "Attention": attention,
    "AveragePool": average_pool,
    "GroupNormalization": lambda x, s, b, num_groups: (
        normalize(x.reshape(len(x), num_groups, -1), [2], 1e-5).reshape(x.shape) * per_channel(s, x) + per_channel(b, x)
    ),
    "RMSNormalization": lambda x, s: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * s,
    "BatchNormalization": batch_norm,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "CumSum": cumsum,
    "Einsum": lambda *xs, equation: np.einsum(equation, *xs),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Erf": erf,
    "Gelu": gelu,
    "Gemm": gemm,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "HardSigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "InstanceNormalization": lambda x, s, b: (
        normalize(x, range(2, x.ndim), 1e-5) * per_channel(s, x) + per_channel(b, x)
    ),
    "LayerNormalization": layer_norm,
    "Log": np.log,
    "LogSoftmax": log_softmax,
    "MatMul": np.matmul,
    "Mean": lambda *xs: sum(xs) / len(xs),
    "ReduceL1": reduction(lambda x, **how: np.abs(x).sum(**how)),
    "ReduceL2": reduction(lambda x, **how: np.sqrt((x * x).sum(**how))),
    "ReduceLogSumExp": reduction(lambda x, **how: np.log(np.exp(x).sum(**how))),
    "ReduceMean": reduction(lambda x, **how: x.sum(**how) / np.ones(x.shape).sum(**how)),
    "ReduceSum": reduction(np.sum),
    "ReduceSumSquare": reduction(lambda x, **how: (x * x).sum(**how)),
    "Resize": resize,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "Sigmoid": sigmoid,
    "Sin": np.sin,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sum": fold(np.add),
    "Tanh": np.tanh,
    **{op: functools.partial(recurrent, op) for op in ("LSTM", "GRU", "RNN")},
}
OPS = EXACT | RELATIVE | ABSOLUTE
