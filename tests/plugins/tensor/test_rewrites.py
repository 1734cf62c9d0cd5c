"""Random chains of data movement, with known or unknown sizes, against NumPy."""

import numpy as np
import pytest

from support import Text, random


def reshape(x, pick):
    shape = pick([[-1], [0, -1], [-1, 1, x.shape[-1]], list(x.shape[::-1])])
    return "Reshape", [shape], x.reshape([size or x.shape[0] for size in shape])


def flatten(x, pick):
    axis = pick(range(x.ndim + 1))
    return f"Flatten <axis = {axis}>", [], x.reshape(int(np.prod(x.shape[:axis])), -1)


def unsqueeze(x, pick):
    axis = pick(range(-x.ndim - 1, x.ndim + 1))
    return "Unsqueeze", [[axis]], np.expand_dims(x, axis)


def transpose(x, pick):
    perm = np.roll(np.arange(x.ndim)[:: pick([1, -1])], pick(range(x.ndim))).tolist()
    return f"Transpose <perm = {perm}>", [], x.transpose(perm)


def slice_(x, pick):
    axis = pick(range(x.ndim))
    bounds = pick([(0, 2**63 - 1, 1), (0, 99, 2), (-1, -99, -1), (0, 1, 1), (-2, 99, 1)])
    start, end, step = ([bound] for bound in bounds)
    return "Slice", [start, end, [axis], step], x.take(range(x.shape[axis])[slice(*bounds)], axis)


def pad(x, pick):
    before, after, axis = pick([0, 1]), pick([0, 1]), pick(range(x.ndim))
    widths = [(before, after) if k == axis else (0, 0) for k in range(x.ndim)]
    return "Pad", [np.transpose(widths).ravel().tolist()], np.pad(x, widths)


def expand(x, pick):
    shape = [pick([1, 2]) if size == 1 else pick([1, size]) for size in x.shape]
    return "Expand", [shape], x * np.ones(shape, x.dtype)


def tile(x, pick):
    repeats = [pick([1, 1, 1, 2]) for _ in x.shape]
    return "Tile", [repeats], np.tile(x, repeats)


@pytest.mark.parametrize("seed", range(60))
def test_chain(seed):
    generator = np.random.default_rng(seed)

    def pick(options):
        return options[generator.integers(len(options))]

    x = y = random(*(pick([1, 2, 3]) for _ in range(3)))
    sizes = ", ".join(pick([str(size), name]) for size, name in zip(x.shape, "ABC", strict=True))
    lines = []
    for i in range(6):
        op, operands, y = pick([reshape, flatten, unsqueeze, transpose, transpose, slice_, pad, expand, tile])(y, pick)
        names = [f"c{i}_{k}" for k in range(len(operands))]
        lines += [f"{name} = Constant <value_ints = {items}> ()" for name, items in zip(names, operands, strict=True)]
        lines.append(f"v{i + 1} = {op} ({', '.join([f'v{i}', *names])})")
    Text(f"g (float[{sizes}] v0) => (float[] v6) {{ {' '.join(lines)} }}", v0=x).check(y)
