"""Plain references for convolution and pooling, in float64."""

import numpy as np


def windows(x, kernel, strides=None, dilations=None, pads=None, fill=0.0):
    """[N, C, positions..., taps]"""
    axes = len(kernel)
    strides, dilations, pads = strides or [1] * axes, dilations or [1] * axes, pads or [0] * 2 * axes
    padding = [(0, 0), (0, 0), *zip(pads[:axes], pads[axes:], strict=True)]
    padded = np.pad(x.astype(np.float64), padding, constant_values=fill)
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    views = np.lib.stride_tricks.sliding_window_view(padded, extents, tuple(range(2, 2 + axes)))
    views = views[(..., *(slice(None, None, step) for step in [*strides, *dilations]))]
    return views.reshape(*views.shape[: 2 + axes], np.prod(kernel))


def per_channel(vector, rank):
    return vector.reshape(-1, *[1] * (rank - 2))


def conv(x, w, bias=None, group=1, **window):
    patches = np.split(windows(x, w.shape[2:], **window), group, 1)
    filters = np.split(w.reshape(*w.shape[:2], -1), group)
    y = np.concatenate([np.tensordot(p, f, ([1, -1], [1, 2])) for p, f in zip(patches, filters, strict=True)], -1)
    return np.moveaxis(y, -1, 1) + (0 if bias is None else per_channel(bias, x.ndim))
