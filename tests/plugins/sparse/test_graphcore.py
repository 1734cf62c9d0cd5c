"""Windows, packed sequences, ordering and splines."""

import itertools

import numpy as np
import pytest

from support import Op, Text, random


def graphcore(name, *inputs, **attributes):
    return Op(f"ai.graphcore.{name}", *inputs, **attributes)


@pytest.mark.parametrize("part_shape", [(1, 4, 2), (4, 2)])
def test_dynamic_slices(part_shape):
    x, part, offset = random(3, 4, 5), random(*part_shape), np.uint32([3, 1])
    window = {"axes": [-1, 0], "sizes": [2, 1]}
    inside = np.zeros(x.shape, bool)
    inside[1, :, 3:] = True
    placed = np.zeros_like(x)
    placed[1:2, :, 3:] = part
    graphcore("DynamicSlice", x, offset, **window).check(x[1:2, :, 3:])
    graphcore("DynamicSlice", x, offset, part, **window).check(x[1, :, 3:].reshape(part_shape))
    graphcore("DynamicUpdate", x, offset, part, **window).check(np.where(inside, placed, x))
    graphcore("DynamicAdd", x, offset, part, **window).check(x + placed)
    graphcore("DynamicZero", x, offset, **window).check(np.where(inside, 0, x))


@pytest.mark.parametrize("offset", [-1, 3])
def test_a_window_stays_inside(offset):
    graphcore("DynamicSlice", random(4), [offset], axes=[0], sizes=[2]).refuses("DynamicSlice", "out of range")
    graphcore("DynamicAdd", random(4), [offset], random(2), axes=[0], sizes=[2]).refuses("DynamicAdd", str(offset))


def test_window_refusals():
    graphcore("DynamicSlice", random(4), [0, 0], axes=[0], sizes=[2]).refuses("offsets")
    graphcore("DynamicSlice", random(4), [0], axes=[0], sizes=[5]).refuses("[5]", "[4]")
    graphcore("DynamicUpdate", random(4), [0], random(3), axes=[0], sizes=[2]).refuses("[3]", "[2]")


@pytest.mark.parametrize("zero_unused", [0, 1])
def test_sequence_slice(zero_unused):
    source, destination = random(4, 2), random(6, 2)
    expected = destination * (1 - zero_unused)
    expected[4:], expected[:3] = source[1:3], source[:3]
    graphcore("SequenceSlice", source, destination, [2, 0, 3], [1, 0, 0], [4, 0, 0], zeroUnused=zero_unused).check(
        expected
    )


def test_sequence_slice_refusals():
    source, destination = random(4, 2), random(6, 2)
    graphcore("SequenceSlice", source, destination, [2], [3], [0]).refuses("SequenceSlice", "out of range")
    graphcore("SequenceSlice", source, destination, [2, 2], [0, 0], [0, 1]).refuses("row 1", "twice")


PACKED = """g (float[6, 2] data, int32[2] offsets, int32[2] lengths, int32[2] targets) => (float[?, ?] y) {
    y = ai.graphcore.PackedDataBlock <maxSequenceLengths = [3], resultSize = 7, callbackBatchSize = 1,
        callback = running_sum (float[?, ?, ?] rows) => (float[?, ?, ?] sums) {
            axis = Constant <value_int = 1> ()
            sums = CumSum(rows, axis)
        }> (data, offsets, lengths, targets, lengths)
}"""


def test_packed_data_block():
    data, expected = random(6, 2), np.zeros((7, 2))
    expected[4:], expected[:2] = data[:3].cumsum(0), data[4:].cumsum(0)
    places = {"offsets": np.int32([0, 4]), "targets": np.int32([4, 0])}
    Text(PACKED, data=data, lengths=np.int32([3, 2]), **places).check(expected)
    Text(PACKED, data=data, lengths=np.int32([4, 0]), **places).refuses("PackedDataBlock", "length 4")


@pytest.mark.parametrize("count", [0, 1, 2, 7, 8])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_bucketize(count, dtype):
    x = np.arange(-1, 7).astype(dtype).reshape(2, 4)
    boundaries = np.sort(random(count, dtype=np.int32, low=0, high=6)).astype(dtype)
    for right, side in enumerate(["left", "right"]):
        graphcore("Bucketize", x, boundaries, right=right).check(boundaries.searchsorted(x, side).astype(np.int32))


def test_bucketize_needs_ascending_boundaries():
    graphcore("Bucketize", [1.0], [2.0, 1.0]).refuses("ascend")


@pytest.mark.parametrize("descending", [0, 1])
@pytest.mark.parametrize("axis", [0, -1])
def test_sort_is_stable(descending, axis):
    for x in (random(4, 5), random(40, 50, dtype=np.int32, low=0, high=3)):
        order = np.argsort(-x if descending else x, axis, "stable")
        op = graphcore("Sort", x, axis=axis, descending=descending, stable=1)
        op.check(np.take_along_axis(x, order, axis), order.astype(np.int32))


def pieces(degree, f):
    if degree == 1:
        return [1 - f, f]
    if degree == 2:
        return [(1 - f) ** 2 / 2, 0.5 + f - f**2, f**2 / 2]
    return [(1 - f) ** 3 / 6, (3 * f**3 - 6 * f**2 + 4) / 6, (-3 * f**3 + 3 * f**2 + 3 * f + 1) / 6, f**3 / 6]


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_spline_basis(degree):
    pseudo, sizes, is_open = random(5, 2, low=0, high=1), np.int32([5, 4]), np.uint8([1, 0])
    cells, fractions = np.divmod(pseudo.astype(float) * (sizes - degree * is_open), 1)
    heights = np.array(pieces(degree, fractions))
    basis, index = [], []
    for second, first in itertools.product(range(degree + 1), repeat=2):
        basis.append(heights[first, :, 0] * heights[second, :, 1])
        index.append((cells + [first, second]) % sizes @ [1, sizes[0]])
    graphcore("SplineBasis", pseudo, sizes, is_open, degree=degree).check(np.array(basis).T, np.int32(index).T)


@pytest.mark.parametrize(("edges", "outputs"), [(0, 2), (3, 2), (300, 37)])
def test_spline_weighting(edges, outputs):
    x, weight, basis = random(edges, 9), random(6, 9, outputs), random(edges, 4)
    index = random(edges, 4, dtype=np.int32, low=0, high=6)
    expected = np.einsum("es,ei,esio->eo", basis, x, weight[index], dtype=float)
    graphcore("SplineWeighting", x, weight, basis, index).check(expected)


def test_spline_refusals():
    graphcore("SplineBasis", random(1, 1), [3], [1], degree=4, outputs=2).refuses("degree", "4")
    graphcore("SplineWeighting", random(1, 2), random(3, 2, 2), [[1.0]], [[3]]).refuses(
        "SplineWeighting", "out of range"
    )
