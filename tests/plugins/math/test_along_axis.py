import numpy as np
import pytest

from support import Const, Op, random


@pytest.mark.parametrize("op, formula", [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.uint64])
def test_positions_of_extremes(op, formula, dtype):
    x = random(3, 6, 4, low=0, high=3, dtype=np.int64).astype(dtype)
    Op(op, x, axis=1).check(formula(x, 1, keepdims=True))
    Op(op, x, axis=-1, keepdims=0, select_last_index=1).check(3 - formula(x[..., ::-1], -1))


@pytest.mark.parametrize("axis", [0, 1])
def test_long_searches_with_ties_and_nan(axis):
    x = np.rint(8 * random(301, 150))
    x[random(301, 150) > 2.7] = np.nan
    Op("ArgMax", x, axis=axis, keepdims=0).check(x.argmax(axis))
    last = x.shape[axis] - 1 - np.flip(x, axis).argmin(axis)
    Op("ArgMin", x, axis=axis, keepdims=0, select_last_index=1).check(last)
    order = np.argsort(x, axis, kind="stable").take(range(5), axis)
    Op("TopK", x, [5], axis=axis, largest=0).check_values(None, order)


def test_nan_is_the_extreme():
    Op("ArgMax", [1.0, np.nan, 5.0, np.nan]).check([1])
    Op("ArgMin", [1.0, np.nan, -5.0]).check([1])
    Op("TopK", [1.0, np.nan, np.inf, -0.0, 0.0], [5]).check_values(None, [1, 2, 0, 3, 4])


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [0, 2, 60, 100])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_top_k_is_stable(largest, k, dtype):
    x = random(2, 100, 3, low=-9, high=9, dtype=np.int64).astype(dtype)
    order = np.argsort(-x if largest else x, 1, kind="stable")[:, :k]
    Op("TopK", x, [k], axis=1, largest=largest).check_values(np.take_along_axis(x, order, 1), order)


def test_top_k_gradient():
    x = random(3, 5)
    Op("TopK", x, Const([2])).check(np.sort(x)[:, :-3:-1], None)
    Op("TopK", x, opset=9, k=1, axis=0).check(x.max(0, keepdims=True), None)


@pytest.mark.parametrize("op, formula, identity", [("CumSum", np.cumsum, 0), ("CumProd", np.cumprod, 1)])
@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_scans(op, formula, identity, exclusive, reverse):
    x = random(2, 4, 3)
    x[0, 1, 0] = x[0, 0, 1] = x[0, 2, 1] = x[1, 3, 2] = 0
    ordered = x[:, ::-1] if reverse else x
    y = formula(np.insert(ordered, 0, identity, 1)[:, :-1] if exclusive else ordered, 1)
    Op(op, x, -2, exclusive=exclusive, reverse=reverse).check(y[:, ::-1] if reverse else y)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_large_integer_scans(axis):
    x = random(30, 21, 101, low=-(2**40), high=2**40, dtype=np.int64)
    Op("CumSum", x, np.int32(axis)).check(x.cumsum(axis))


def test_refusals():
    Op("TopK", random(3), [4], outputs=2).refuses("K is 4", "3 elements")
    Op("TopK", random(3), [-1], outputs=2).refuses("K is -1")
    Op("ArgMax", random(0, 2)).refuses("no element")
    Op("CumSum", random(3), 1).refuses("axis 1", "rank 1")
