"""Picking elements by index or by value."""

import numpy as np
import pytest

from support import Op, assert_close, random


@pytest.mark.parametrize("indices", [2, [1, -1, 1], [[0, 2], [2, -3]], []])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather(indices, axis):
    x = random(3, 4, 3)
    Op("Gather", x, np.int32(indices), axis=axis).check(x.take(np.int32(indices), axis))


@pytest.mark.parametrize("width", [1, 2, 19])
def test_gather_many_rows_on_any_number_of_threads(width):
    table, indices = random(300, width), random(20000, dtype=np.int64, low=-300, high=300)
    dy, expected = random(20000, width), np.zeros_like(table)
    np.add.at(expected, indices, dy)
    for threads in (1, 2, 3):
        assert_close(Op("Gather", table, indices).run(threads=threads)[0], table[indices], 0)
        # The CPU adds an index's rows in their order, and a device in pieces.
        assert_close(Op("Gather", table, indices).gradients(dy, threads=threads, device="cpu")[0], expected, 0)
    assert_close(Op("Gather", table, indices).gradients(dy)[0], expected)


@pytest.mark.parametrize("index", [3, -4, 2**63 - 1, -(2**63)])
def test_gather_checks_its_indices(index):
    Op("Gather", random(3, 2), [0, index]).refuses("Gather", str(index), "out of range")


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 2]), ("circular", [3, 5])])
def test_tensor_scatter(mode, starts):
    cache, update = random(2, 3, 4, 2), random(2, 3, 2, 2)
    expected = cache.copy()
    for sample, start in enumerate(starts):
        expected[sample][:, (start + np.arange(2)) % 4] = update[sample]
    Op("TensorScatter", cache, update, starts, mode=mode).check(expected)


@pytest.mark.parametrize("start", [3, -1])
def test_tensor_scatter_stays_in_the_cache(start):
    Op("TensorScatter", random(1, 4, 2), random(1, 2, 2), [start]).refuses(str(start), "out of range")


@pytest.mark.parametrize("shape", [(7,), (3, 4, 5), (0, 2)])
@pytest.mark.parametrize("dtype", [bool, np.float32, np.int64])
def test_non_zero(shape, dtype):
    x = (random(*shape) > 0).astype(dtype)
    Op("NonZero", x).check(np.array(x.nonzero()))


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_compress(axis):
    x = random(3, 4)
    Op("Compress", x, [True, False, True], axis=axis).check(x.compress([True, False, True], axis))


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint64])
def test_unique(axis, dtype):
    x = random(9, 3, dtype=np.int64, low=-1, high=1).astype(dtype)
    y, firsts, inverse, counts = np.unique(x, True, True, True, axis)
    Op("Unique", x, axis=axis).check(y, firsts, inverse.ravel(), counts, wrt=[])


def test_unique_in_order_of_appearance():
    x = np.float32([2, np.nan, -0.0, 2, 0, np.nan, 1])
    Op("Unique", x, sorted=0).check([2, np.nan, 0, 1], [0, 1, 2, 6], [0, 1, 2, 0, 2, 1, 3], [2, 2, 2, 1], wrt=[])
    Op("Unique", [3.0, 1.0, 2.0]).check([1, 2, 3])
