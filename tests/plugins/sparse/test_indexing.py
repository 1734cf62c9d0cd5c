"""ONNX's gathers and scatters, and Graphcore's reductions by index."""

import numpy as np
import pytest

from support import Const, Op, Text, assert_close, random

REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
SCATTER_REDUCE = "ai.graphcore.ScatterReduce"


def indices_below(limit, *shape, low=0, dtype=np.int64):
    return random(*shape, dtype=dtype, low=low, high=limit)


def places(indices, axis):
    """The coordinates that each index names."""
    coordinates = list(np.indices(indices.shape))
    coordinates[axis] = indices
    return tuple(coordinates)


def scattered(data, where, updates, reduction):
    result = data.copy()
    REDUCTIONS[reduction].at(result, where, updates)
    return result


def reduced(data, indices, size, axis, reduction):
    """ScatterReduce without initial values."""
    where = places(np.broadcast_to(indices, data.shape), axis)
    shape = list(data.shape)
    shape[axis] = size
    start = np.full(shape, reduction == "mul", data.dtype)
    if reduction in ("max", "min"):
        start[where] = data
    return scattered(start, where, data, reduction)


@pytest.mark.parametrize("shape", [(3, 4, 3), (2, 1, 2), (0, 4, 3)])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather_elements(shape, axis):
    data, indices = random(3, 4, 3), indices_below(3, *shape, low=-3, dtype=np.int32)
    Op("GatherElements", data, indices, axis=axis).check(data[places(indices, axis)])


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("shape", "axis"), [((5, 4), 0), ((2, 6), 1), ((5, 1), 0)])
def test_scatter_elements(reduction, shape, axis):
    data, indices, updates = random(3, 4), indices_below(3, *shape, low=-3), random(*shape)
    expected = scattered(data, places(indices, axis), updates, reduction)
    Op("ScatterElements", data, indices, updates, axis=axis, reduction=reduction).check(expected)


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.int64, np.uint64, bool])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_scatter_types(dtype, reduction):
    data, updates = np.array([1, 0, 3]).astype(dtype), np.array([2, -1, 0, 4]).astype(dtype)
    indices = np.array([0, 1, 2, 0])
    expected = scattered(data, indices, updates, reduction)
    Op("ScatterElements", data, indices, updates, reduction=reduction).check_values(expected)


def test_scatter_replaces():
    Op("Scatter", [1.0, 2.0, 3.0], [2, 0], [7.0, 8.0], opset=9).check([8, 2, 7])
    Op("ScatterND", [[1.0, 2.0], [3.0, 4.0]], [[1, -2]], [9.0]).check([[1, 2], [9, 4]])


def test_nan_wins_an_extreme():
    for reduction in ("max", "min"):
        op = Op("ScatterElements", [np.nan, 1.0], [0, 1, 1], [2.0, np.nan, 3.0], reduction=reduction)
        op.check_values([np.nan, np.nan])


def test_gradient_of_a_product_with_zeros():
    Op("ScatterElements", [2.0, 3.0, 0.0], [0, 0, 1, 1, 2], [0.0, 5.0, 0.0, 0.0, 4.0], reduction="mul").check([0, 0, 0])


def test_ties_share_the_gradient_in_onnx_but_not_in_scatter_reduce():
    start, indices, values, dy = [2.0], [0, 0, 0], [2.0, 1.0, 2.0], np.float32([6])
    assert_close(Op("ScatterElements", start, indices, values, reduction="max").gradients(dy), [[2], [2, 0, 2]])
    op = Op(SCATTER_REDUCE, values, indices, start, axis_size=1, reduction="max")
    assert_close(op.gradients(dy), [[6, 0, 6], [6]])


@pytest.mark.parametrize(("axis", "index_shape"), [(0, (5, 1, 1)), (1, (4, 1)), (2, (3,)), (1, (5, 4, 1)), (0, ())])
def test_expanded_indices(axis, index_shape):
    data, indices, updates = random(5, 4, 3), indices_below(3, *index_shape), random(5, 4, 3)
    model = f"""g (float[A, B, C] data, int64{list(index_shape) or ""} indices, float[A, B, C] updates)
        => (float[?, ?, ?] taken, float[?, ?, ?] summed) {{
        shape = Shape(updates)
        spread = Expand(indices, shape)
        taken = GatherElements <axis = {axis}> (data, spread)
        summed = ScatterElements <axis = {axis}, reduction = "add"> (data, spread, updates)
    }}"""
    where = places(np.broadcast_to(indices, updates.shape), axis)
    Text(model, data=data, indices=indices, updates=updates).check(data[where], scattered(data, where, updates, "add"))


def test_constant_indices_with_equal_columns():
    data, indices, updates = random(3, 4), indices_below(3, 5, 1).repeat(4, 1), random(5, 4)
    Op("GatherElements", data, Const(indices)).check(data[indices[:, 0]])
    expected = scattered(data, indices[:, 0], updates, "add")
    Op("ScatterElements", data, Const(indices), updates, reduction="add").check(expected)


@pytest.mark.parametrize("length", [1, 2, 3])
def test_tuples_of_indices(length):
    data, indices = random(3, 4, 3), indices_below(3, 2, 4, length, low=-3)
    where = tuple(np.moveaxis(indices, -1, 0))
    Op("GatherND", data, indices).check(data[where])
    updates = random(*data[where].shape)
    for reduction in REDUCTIONS:
        Op("ScatterND", data, indices, updates, reduction=reduction).check(scattered(data, where, updates, reduction))


def test_gather_nd_in_batches():
    data, indices = random(2, 3, 4, 2), indices_below(4, 2, 3, 5, 1)
    Op("GatherND", data, indices, batch_dims=2).check(np.take_along_axis(data, indices, 2))


def test_refusals():
    data = random(3, 2)
    Op("GatherElements", data, [[3, 0]]).refuses("GatherElements", "3", "out of range")
    Op("GatherElements", data, [[0, 0, 0]]).refuses("[1, 3]", "[3, 2]")
    Op("GatherND", data, [[0, -3]]).refuses("-3", "out of range")
    Op("GatherND", data, [[0, 0, 0]]).refuses("3 indices")
    Op("ScatterElements", data, [[0]], random(1, 2)).refuses("updates", "[1, 2]")
    Op("ScatterND", data, [[0]], random(1, 3)).refuses("updates", "[1, 3]")
    Op(SCATTER_REDUCE, data, [0, -1, 0], axis=0, axis_size=2).refuses("ScatterReduce", "-1", "out of range")
    Op(SCATTER_REDUCE, data, [0], axis=0, axis_size=2).refuses("indices", "1 and 3")
    Op(SCATTER_REDUCE, data, [0, 1], axis_size=2, reduction="mean").refuses("mean")
    Op(SCATTER_REDUCE, data, [[0, 1]] * 3, axis_size=2, group_size=2).refuses("group_size")


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    ("given", "aligned", "groups"),
    [((5,), (5, 1), 1), ((1, 5, 1), (5, 1), 1), ((2, 5, 3), (2, 5, 3), 1), ((2, 5), (2, 5, 1), 2)],
)
def test_scatter_reduce(reduction, given, aligned, groups):
    data, indices, start = random(2, 5, 3), indices_below(3, *given, dtype=np.uint32), random(2, 4, 3)
    spread = np.broadcast_to(indices.reshape(aligned), data.shape)
    attributes = {"axis": 1, "axis_size": 4, "group_size": groups, "reduction": reduction.replace("add", "Sum")}
    Op(SCATTER_REDUCE, data, indices, **attributes).check(reduced(data, spread, 4, 1, reduction))
    Op(SCATTER_REDUCE, data, indices, start, **attributes).check(scattered(start, places(spread, 1), data, reduction))


def test_scatter_reduce_of_a_corner():
    data, indices = random(3, 5), indices_below(4, 2, 3)
    op = Op(SCATTER_REDUCE, data, indices, axis_size=4, enable_index_broadcast=0)
    op.check(reduced(data[:2, :3], indices, 4, 1, "add"))


def test_scatter_reduce_overwrites():
    Op(SCATTER_REDUCE, [1.0, 2.0, 3.0], [2, 0, 2], [7.0, 8.0, 9.0], axis_size=3, reduction="none").check([2, 8, 3])


@pytest.mark.parametrize("reduction", ["add", "max"])
@pytest.mark.parametrize("width", [1, 37])
def test_scatter_reduce_is_the_same_on_any_number_of_threads(reduction, width):
    data, indices = random(9000, width), indices_below(2000, 9000, 1)
    op = Op(SCATTER_REDUCE, data, indices, axis=0, axis_size=2001, reduction=reduction)
    for threads in (1, 2, 3):
        assert_close(op.run(threads=threads)[0], reduced(data, indices, 2001, 0, reduction), 0)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_list_that_is_larger_than_the_caches(reduction):
    data, indices = random(16401, 256, low=0.9, high=1.1), indices_below(40, 16401)
    start = random(41, 256)
    expected = [REDUCTIONS[reduction].reduce([row, *data[indices == k]], dtype=float) for k, row in enumerate(start)]
    op = Op("ScatterND", start, indices[:, None], data, reduction=reduction)
    first = op.run(threads=1)[0]
    assert_close(first, np.array(expected))
    for threads in (2, 3):
        assert_close(op.run(threads=threads)[0], first, 0)


@pytest.mark.parametrize("axis", [1, -1])
def test_grouped_gather(axis):
    data, indices = random(2, 4, 4), indices_below(4, 2, 3, 2, dtype=np.uint32)
    expected = np.stack([group.take(chosen, min(axis, 0)) for group, chosen in zip(data, indices, strict=True)])
    Op("ai.graphcore.GroupedGather", data, indices, axis=axis, group_size=2).check(expected)
