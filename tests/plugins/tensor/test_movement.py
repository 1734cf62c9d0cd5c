"""Transposes, slices, joins and padding."""

import itertools

import numpy as np
import pytest

from support import Const, Op, random

SIZES = [np.uint8, np.float16, np.float32, np.int64]


def numbered(*shape, dtype=np.float32):
    return (np.arange(np.prod(shape)) % 251).reshape(shape).astype(dtype)


@pytest.mark.parametrize("perm", [None, *itertools.permutations(range(3))])
def test_transpose(perm):
    x = random(5, 1, 6)
    Op("Transpose", x, perm=perm).check(x.transpose(perm))


@pytest.mark.parametrize("dtype", SIZES)
@pytest.mark.parametrize("shape", [(3, 67, 130, 5), (2, 3, 1, 9001), (33, 4, 7, 66), (2, 0, 3, 4)])
def test_transpose_in_blocks(shape, dtype):
    x = numbered(*shape, dtype=dtype)
    for perm in itertools.permutations(range(4)):
        np.testing.assert_array_equal(Op("Transpose", x, perm=perm).run()[0], x.transpose(perm))


@pytest.mark.parametrize("perm", [[0, 0], [0, 2], [1, 0, 2]])
def test_transpose_refuses_a_bad_order(perm):
    Op("Transpose", random(2, 3), perm=perm).refuses("perm")


@pytest.mark.parametrize(("shape", "given"), [((3, 1), [2, 1, 9]), ((), [2]), ((2, 3), [1]), ((1, 2), [0, 2])])
def test_expand(shape, given):
    x = random(*shape)
    Op("Expand", x, given).check(x * np.ones(given))


@pytest.mark.parametrize("repeats", [[2, 3], [1, 1], [3, 1], [0, 2]])
def test_tile(repeats):
    x = random(2, 3)
    Op("Tile", x, repeats).check(np.tile(x, repeats))


def test_depth_and_space():
    x = random(2, 8, 2, 3)
    blocks_first = x.reshape(2, 2, 2, 2, 2, 3).transpose(0, 3, 4, 1, 5, 2).reshape(2, 2, 4, 6)
    channels_first = x.reshape(2, 2, 2, 2, 2, 3).transpose(0, 1, 4, 2, 5, 3).reshape(2, 2, 4, 6)
    Op("DepthToSpace", x, blocksize=2).check(blocks_first)
    Op("DepthToSpace", x, blocksize=2, mode="CRD").check(channels_first)
    Op("SpaceToDepth", blocks_first, blocksize=2).check(x)
    Op("SpaceToDepth", x, blocksize=2, fixed=True).refuses("3", "multiple of 2")


def test_reverse_sequence():
    x = random(4, 3, 2)
    y = x.copy()
    y[:, 0], y[:2, 2] = x[::-1, 0], x[1::-1, 2]
    Op("ReverseSequence", x, [4, 0, 2]).check(y)
    Op("ReverseSequence", x.swapaxes(0, 1), [4, 0, 2], batch_axis=0, time_axis=1).check(y.swapaxes(0, 1))
    Op("ReverseSequence", x, [5, 0, 2]).refuses("5", "out of range")


@pytest.mark.parametrize(
    "bounds",
    [
        (1, 4, 1),
        (-2, 2**63 - 1, 1),
        (0, 5, 2),
        (4, -(2**63), -1),
        (9, 0, -2),
        (3, 1, 1),
        (1, 5, 2**63 - 1),
        (3, 0, -(2**63)),
    ],
)
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("wrap", [Const, np.int64])
def test_slice(bounds, axis, wrap):
    x = random(5, 5)
    start, end, step = (wrap([bound]) for bound in bounds)
    Op("Slice", x, start, end, wrap([axis]), step).check(x.take(list(range(5)[slice(*bounds)]), axis))


def test_slice_on_several_axes():
    x = random(3, 4, 5)
    Op("Slice", x, np.int32([1, 1]), np.int32([3, -1])).check(x[1:3, 1:-1])
    Op("Slice", x, opset=9, starts=[1, 0], ends=[4, 1], axes=[2, 0]).check(x[:1, :, 1:4])
    Op("Slice", x, [0], [1], [0], [0]).refuses("step")
    Op("Slice", x, [0, 0], [1, 1], [1, -2]).refuses("twice")
    Op("Slice", x, [0, 0], [1]).refuses("ends")


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concat_and_split(axis):
    x = random(5, 5, 5)
    parts = np.split(x, [2, 2], axis)
    Op("Concat", *parts, axis=axis).check(x)
    Op("Split", x, [2, 0, 3], axis=axis).check(*parts)
    Op("Split", x, opset=11, split=[2, 0, 3], axis=axis).check(*parts)
    Op("Split", x, axis=axis, num_outputs=3).check(*np.split(x, [2, 4], axis))


def test_concat_accepts_an_empty_vector_of_another_rank():
    x = random(2, 3)
    Op("Concat", Const(random(0)), x, x, axis=1).check(np.hstack([x, x]))


def test_concat_and_split_refusals():
    Op("Concat", random(2, 3), random(3, 3), axis=1).refuses("[3, 3]")
    Op("Split", random(5), [2, 2], outputs=2).refuses("[2, 2]", "5")
    Op("Split", random(5), [6, -1], outputs=2).refuses("negative")
    Op("Split", random(5), opset=13, outputs=2).refuses("equal parts")


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("pads", [[1, 2, 0, 2, 0, 0], [0, 19, 3, 17, 8, 2], [0, 0, 0, 0, 0, 0]])
def test_pad(mode, pads):
    x = random(3, 4, 1)
    Op("Pad", x, pads, mode=mode).check(np.pad(x, np.reshape(pads, (2, 3)).T, mode))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_crops_first(mode):
    x = random(4, 5)
    Op("Pad", x, [-1, 2, 1, -1], mode=mode).check(np.pad(x[1:, :-1], [(0, 1), (2, 0)], mode))


def test_pad_with_a_value():
    x = random(2, 3)
    padded = np.pad(x, [(0, 0), (1, 2)], constant_values=7)
    Op("Pad", x, [1, 2], 7.0, [-1]).check(padded)
    Op("Pad", x, opset=10, pads=[0, 1, 0, 2], value=7.0).check(padded)
    Op("Pad", x, [-3, 0, 2, 0], 7.0).check(np.full((1, 3), 7.0))
    Op("Pad", x, [-3, 0, 0, 0]).refuses("crop")
    Op("Pad", x, [1, 1]).refuses("pads", "4")
    Op("Pad", random(0), [1, 1], mode="edge").refuses("empty")


def test_center_crop_pad():
    x = random(5, 2)
    Op("CenterCropPad", x, [2, 5]).check(np.pad(x[1:3], [(0, 0), (1, 2)]))
    Op("CenterCropPad", x, [1], axes=[-1]).check(x[:, :1])
